"""Training on Dask collections gives a model bit-identical to the in-memory one."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone

from benchmarks.workloads import make_ngram_dataset
from perceptron_xp import MarginPerceptron, Perceptron, SignPerceptron
from perceptron_xp._core.sampling import ChunkSchedule, RandomStream

from .support import (
    CHUNK_SIZES,
    assert_same_model,
    ignore_convergence_warnings,
    make_problem,
    make_sample_weights,
    to_dask_array,
    with_unknown_chunk_sizes,
)

pytestmark = ignore_convergence_warnings


def apply_half_update(weights, biases, x, predicted, true, step):
    weights[:, true] += step * x / 2
    biases[predicted] -= step
    return weights, biases


MODELS = [
    Perceptron(3),
    Perceptron(0),
    Perceptron(3, average=True, learning_rate=0.1),
    Perceptron(3, classes=[2, 7, 0, 1], fit_intercept=False),
    Perceptron(3, class_weight="balanced", init="random", random_state=1),
    Perceptron(3, class_weight={0: 0, 1: 0.3}),
    Perceptron(3, update=apply_half_update, average=True),
    Perceptron(20, early_stopping=True, n_iter_no_change=2, random_state=2),
    SignPerceptron(3, record_loss=True, average=True),
    SignPerceptron(9, record_loss=True, max_steps=170),
    SignPerceptron(4, early_stopping=True, validation_fraction=0.3, random_state=0),
]


def assert_matches_in_memory_fit(
    model, X, y, lazy_X, lazy_y, weights=None, lazy_weights=None
):
    result = clone(model).fit(lazy_X, lazy_y, lazy_weights)
    expected = clone(model).fit(X, y, weights)
    assert_same_model(result, expected)
    assert result.engine_ == expected.engine_
    return result


@pytest.mark.parametrize("model", MODELS, ids=lambda m: repr(m).split("=<")[0])
@pytest.mark.parametrize("weighted", [False, True])
def test_parameters_match_in_memory_fit(scheduler, model, weighted):
    X, y = make_problem(n_classes=2 if isinstance(model, SignPerceptron) else 3)
    weights = (
        (make_sample_weights(), to_dask_array(make_sample_weights(), 50))
        if weighted
        else ()
    )
    assert_matches_in_memory_fit(
        model, X, y, to_dask_array(X), to_dask_array(y, (0, 13, 0, 100, 7)), *weights
    )


def test_single_chunk_windows_match_in_memory_fit(scheduler, small_windows):
    X, y = make_problem(n_classes=2)
    assert_matches_in_memory_fit(
        SignPerceptron(3, average=True, record_loss=True), X, y, to_dask_array(X), y
    )


@pytest.mark.parametrize(
    "chunks", [(1, -1), (120, 9), (50, 4), (CHUNK_SIZES, (2, 0, 7))]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("engine", ["cpu", "portable"])
def test_chunking_does_not_change_model(chunks, dtype, engine):
    X, y = make_problem(dtype=dtype)
    assert_matches_in_memory_fit(
        Perceptron(3, average=True, engine=engine), X, y, to_dask_array(X, *chunks), y
    )


def test_unknown_chunk_sizes_are_computed_without_mutating_input(scheduler):
    X, y = make_problem()
    lazy = [
        with_unknown_chunk_sizes(a)
        for a in (to_dask_array(X, CHUNK_SIZES, 4), to_dask_array(y, 11))
    ]
    weights = make_sample_weights()
    assert_matches_in_memory_fit(
        Perceptron(2),
        X,
        y,
        *lazy,
        weights,
        with_unknown_chunk_sizes(to_dask_array(weights, 70)),
    )
    assert np.isnan(lazy[0].shape[0])


def test_unknown_feature_count():
    X, y = make_problem()
    lazy = to_dask_array(X, 50, 4)[:, da.arange(9, chunks=4) != 2]
    assert_matches_in_memory_fit(Perceptron(2), np.delete(X, 2, axis=1), y, lazy, y)


@pytest.mark.parametrize("columns", [-1, 4])
@pytest.mark.parametrize("sparse_type", [sparse.csr_array, sparse.coo_matrix])
def test_sparse_chunks(scheduler, sparse_type, columns):
    X, y = make_problem(distribution="sparse")
    lazy = to_dask_array(X, 50, columns).map_blocks(sparse_type)
    model = assert_matches_in_memory_fit(Perceptron(3, average=True), X, y, lazy, y)
    np.testing.assert_array_equal(model.predict(lazy).compute(), model.predict(X))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, bool])
def test_integer_half_and_boolean_dtypes(dtype):
    X, y = make_problem(distribution="binary")
    assert_matches_in_memory_fit(
        Perceptron(2), X.astype(dtype), y, to_dask_array(X.astype(dtype)), y
    )


@pytest.mark.parametrize("dtype", [str, object])
def test_string_labels_sorted_by_class(dtype):
    X, y = make_problem()
    y = np.array(["b", "ccc", "a"], dtype)[np.sort(y)]
    assert_matches_in_memory_fit(
        Perceptron(2, class_weight={"a": 2}),
        X,
        y,
        to_dask_array(X),
        to_dask_array(y, 17),
    )


def test_list_labels_and_scalar_sample_weight():
    X, y = make_problem()
    assert_matches_in_memory_fit(
        Perceptron(2), X, y, to_dask_array(X), y.tolist(), 0.3, 0.3
    )


def test_dask_labels_with_in_memory_features():
    X, y = make_problem()
    assert_matches_in_memory_fit(
        Perceptron(2),
        X,
        y,
        X,
        to_dask_array(y),
        make_sample_weights(),
        to_dask_array(make_sample_weights()),
    )


@pytest.mark.parametrize("labels", ["str", "category"])
def test_dataframes(scheduler, labels):
    X, y = make_problem()
    table = pd.DataFrame(X, columns=list("abcdefghi"))
    table["y"] = pd.Series(np.array(["u", "v", "w"])[y], dtype=labels)
    table["w"] = make_sample_weights()
    lazy, names = dd.from_pandas(table, npartitions=5), list("abcdefghi")
    inputs = table[names], table["y"], lazy[names], lazy["y"], table["w"], lazy["w"]
    model = assert_matches_in_memory_fit(Perceptron(2), *inputs)
    assert model.feature_names_in_.tolist() == names
    result = model.predict(lazy[names]).compute()
    np.testing.assert_array_equal(result, model.predict(table[names]))
    assert model.score(lazy[names], lazy["y"]) == model.score(X, table["y"])
    with pytest.raises(ValueError, match="same order"):
        model.predict(lazy[names[::-1]])


def test_warm_start_after_convergence_preserves_weights(scheduler):
    X, y = make_problem(noise=0, distribution="binary", n_classes=2)
    model = assert_matches_in_memory_fit(
        Perceptron(average=True, warm_start=True), X, y, to_dask_array(X), y
    )
    assert model.converged_
    weights = model.weights_
    np.testing.assert_array_equal(model.fit(to_dask_array(X), y).weights_, weights)


def test_training_continues_across_in_memory_and_dask_input():
    X, y = make_problem()
    model = (
        Perceptron(2, average=True, warm_start=True).fit(X, y).fit(to_dask_array(X), y)
    )
    model.partial_fit(to_dask_array(X[:50], 20), y[:50])
    model.partial_fit(to_dask_array(X), y, sample_weight=da.zeros(120))
    model.partial_fit(to_dask_array(X[50:], 20), y[50:])
    expected = Perceptron(5, average=True).fit(X, y)
    np.testing.assert_array_equal(model.weights_, expected.weights_)


@pytest.mark.parametrize("sampling", ["shuffle", "random"])
def test_random_sampling_of_single_chunk_matches_in_memory_fit(sampling):
    X, y = make_problem(n_classes=2, noise=0, distribution="binary")
    model = SignPerceptron(sampling=sampling, random_state=3, record_loss=True)
    weights = make_sample_weights()
    assert assert_matches_in_memory_fit(
        model, X, y, to_dask_array(X, -1), y, weights, weights
    ).converged_


def test_shuffle_permutes_chunks_and_rows_within_chunks():
    visited_rows = []

    def record_visit(weights, biases, x, predicted, true, step):
        visited_rows.append(int(x[0]))
        return weights, biases

    model = Perceptron(
        2, classes=[0, 1], shuffle=True, random_state=0, update=record_visit
    )
    model.fit(to_dask_array(np.arange(60.0)[:, None], 10), np.ones(60, int))
    epochs = np.reshape(visited_rows, (2, 6, 10))
    for epoch in epochs:
        assert sorted(epoch.ravel()) == list(range(60))
        assert np.ptp(epoch // 10, axis=1).max() == 0
    assert epochs[0, :, 0].tolist() != epochs[1, :, 0].tolist()
    assert len({tuple(rows % 10) for rows in epochs.reshape(12, 10)}) == 12
    assert len({tuple(epoch[:, 0] // 10) for epoch in epochs}) == 2


def test_partial_epoch_ends_within_chunk():
    schedule = ChunkSchedule("cyclic", np.array([4, 0, 5, 6]), RandomStream())
    assert schedule.get_next_orders(9, 7)[1][0, :, :2].tolist() == [[0, 4], [2, 3]]


def test_shuffled_warm_start_equals_uninterrupted_training(scheduler):
    X, y = make_problem()
    model = Perceptron(2, shuffle=True, average=True, warm_start=True, random_state=5)
    uninterrupted = clone(model).set_params(max_iter=4).fit(to_dask_array(X), y)
    model.fit(to_dask_array(X), y).fit(to_dask_array(X), y)
    np.testing.assert_array_equal(model.weights_, uninterrupted.weights_)


def make_delayed_array(load_chunk, X, size):
    parts = [
        da.from_delayed(dask.delayed(load_chunk)(i), (size, X.shape[1]), X.dtype)
        for i in range(len(X) // size)
    ]
    return da.concatenate(parts)


def test_at_most_two_windows_are_in_memory(small_windows):
    X, y = make_problem()
    chunks, live_chunk_counts = [], []

    def load_chunk(i):
        chunk = X[4 * i : 4 * i + 4].copy()
        chunks.append(weakref.ref(chunk))
        live_chunk_counts.append(sum(chunk_ref() is not None for chunk_ref in chunks))
        return chunk

    assert_matches_in_memory_fit(
        Perceptron(2), X, y, make_delayed_array(load_chunk, X, 4), y
    )
    assert len(chunks) == 2 * 30 + 2  # the determinism check loads chunk 0 twice
    assert max(live_chunk_counts) <= 3  # a thread may release one chunk late


def test_next_chunk_is_prefetched_during_training(small_windows):
    X = np.arange(4.0)[:, None]
    loading, training = ([threading.Event() for _ in X] for _ in range(2))

    def load_chunk(i):
        loading[i].set()
        assert i == 0 or training[i - 1].wait(60)
        return X[i : i + 1]

    def update(weights, biases, x, predicted, true, step):
        i = int(x[0])
        training[i].set()
        assert i == 3 or loading[i + 1].wait(60)
        return weights, biases

    model = Perceptron(1, classes=[0, 1], update=update)
    with dask.config.set(num_workers=2):
        model.fit(make_delayed_array(load_chunk, X, 1), np.ones(4, int))
    assert model.mistakes_.tolist() == [4]


def test_shared_dependency_is_computed_once(small_windows):
    X, y = make_problem()
    loaded_indices = []

    def load_chunk(i):
        loaded_indices.append(i)
        return X[12 * i : 12 * i + 12]

    lazy = make_delayed_array(load_chunk, X, 12)
    assert_matches_in_memory_fit(
        Perceptron(3), X - X.max(axis=0), y, lazy - lazy.max(axis=0), y
    )
    assert np.bincount(loaded_indices).tolist() == [1 + 2 + 3] + [1 + 3] * 9


@pytest.mark.parametrize("method", ["tasks", "p2p"])
def test_rechunked_input_on_cluster(client, small_windows, method):
    X, y = make_problem()
    lazy = to_dask_array(X, 120, 2).rechunk((25, -1), method=method)
    assert_matches_in_memory_fit(Perceptron(3), X, y, lazy, y)


def test_persisted_input_on_cluster(client):
    X, y = make_problem()
    lazy = client.persist([to_dask_array(X), to_dask_array(y, 50)])
    assert_matches_in_memory_fit(Perceptron(3, average=True), X, y, *lazy)
    assert_matches_in_memory_fit(Perceptron(3), 2 * X, y, 2 * lazy[0], lazy[1])


def test_scattered_input_on_cluster(client):
    X, y = make_problem()
    futures = client.scatter(np.split(X, 4))
    lazy = da.concatenate([da.from_delayed(f, (30, 9), X.dtype) for f in futures])
    assert_matches_in_memory_fit(Perceptron(3), X, y, lazy, y)


@pytest.mark.parametrize("name", ["synchronous", "processes"])
def test_synchronous_and_process_schedulers(name):
    X, y = make_problem()
    # A pool of threads gets the pickling of processes without their start-up.
    with ThreadPoolExecutor(1) as pool, dask.config.set(scheduler=name, pool=pool):
        assert_matches_in_memory_fit(
            Perceptron(2), X, y, to_dask_array(X), to_dask_array(y)
        )


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("rows", [CHUNK_SIZES, 120, 11])
def test_margin_standardization_and_probabilities_match_in_memory_fit(
    scheduler, small_windows, convert, rows
):
    X, y = make_problem()
    X = (X + 100) * (np.random.default_rng(0).random(X.shape) < np.linspace(0.2, 1, 9))
    lazy, weights = to_dask_array(X, rows).map_blocks(convert), make_sample_weights()
    shuffle = "once" if rows == 120 else False
    model = MarginPerceptron(2, shuffle=shuffle, probability=True)
    result = assert_matches_in_memory_fit(model, X, y, lazy, y, weights, weights)
    expected = clone(model).fit(X, y, weights).predict_proba(X)
    np.testing.assert_array_equal(result.predict_proba(lazy).compute(), expected)


def test_shuffle_once_preserves_order_across_warm_starts():
    X, y = make_problem()
    model = (
        MarginPerceptron(2, warm_start=True)
        .fit(to_dask_array(X), y)
        .fit(to_dask_array(X), y)
    )
    np.testing.assert_array_equal(
        model.weights_, MarginPerceptron(4).fit(to_dask_array(X), y).weights_
    )


def test_sparse_chunks_too_wide_for_dense_model():
    X, y = make_ngram_dataset(600, n_classes=200)
    parts = [dask.delayed(X[i : i + 200]) for i in (0, 200, 400)]
    lazy = da.concatenate(
        [da.from_delayed(p, (200, X.shape[1]), meta=X[:0]) for p in parts]
    )
    result, expected = (Perceptron(3, margin=1).fit(rows, y) for rows in (lazy, X))
    assert not (result.sparse_coef_ != expected.sparse_coef_).nnz
    assert result.score(lazy, y) == expected.score(X, y)
