"""A sparse model's cost scales with its nonzeros, and it equals the dense model."""

import copy
import pickle
import threading

import numpy as np
import pytest
from scipy import sparse

from benchmarks.workloads import make_ngram_dataset
from perceptron_xp import MarginPerceptron, Perceptron, SignPerceptron, load
from perceptron_xp._core import sparse_weights, weights
from perceptron_xp._engines.cpu.sparse import row_packing, weight_table
from perceptron_xp._engines.portable import sparse as portable_sparse
from perceptron_xp._utils import labels

from .cases import assert_same_bits, assert_same_model, ignore_convergence_warnings
from .test_memory import measure_peak_bytes

pytestmark = ignore_convergence_warnings


def make_bag_of_words(seed, n=300, d=400, k=40, dtype=np.float64):
    """Return a few common features and many rare ones, whose updates often cancel."""
    rng = np.random.default_rng(seed)
    X = (rng.random((n, d)) < 1 / np.arange(1, d + 1)) * rng.choice([1, 1, 0.1], (n, d))
    X = X[:, rng.permutation(d)].astype(dtype)
    y = (X @ rng.normal(size=(d, k)) + rng.normal(size=(n, k)) / 3).argmax(axis=1)
    return X, y


@pytest.mark.parametrize("seed", range(12))
def test_any_split_into_batches_equals_one_dense_epoch(seed, monkeypatch):
    # Force many layers, frequent reallocation and small blocks.
    monkeypatch.setattr(sparse_weights, "_MIN_LAYER_SIZE", 4)
    monkeypatch.setattr(weight_table, "_INITIAL_ROW_ELEMENTS", 0)
    monkeypatch.setattr(row_packing, "_ENTRIES_PER_BLOCK", 20)
    rng, k = np.random.default_rng(seed), (2, 9, 40, 70)[seed % 4]
    X, y = make_bag_of_words(seed, k=k, dtype=(np.float32, np.float64)[seed % 2])
    options = {"classes": rng.permutation(k), "average": seed % 3 > 0}
    options["engine"] = "cpu"
    model, dense = Perceptron(**options), Perceptron(1, **options).fit(X, y)
    for rows in np.split(np.arange(300), np.unique(rng.integers(1, 300, 10 * seed))):
        convert = np.asarray if seed > 7 and rng.random() < 0.1 else sparse.csr_array
        model.partial_fit(convert(X[rows]), y[rows])
    for rows in (slice(0, 1), slice(5, 12), slice(None), slice(1, 3)):
        for method in ("predict", "decision_function"):
            expected = getattr(dense, method)(X[rows])
            assert_same_bits(
                getattr(model, method)(sparse.csr_array(X[rows])), expected
            )
    assert_same_model(model, dense)
    assert_same_bits(model.sparse_coef_.toarray(), np.ascontiguousarray(dense.coef_))


@pytest.mark.parametrize("estimator_class", [Perceptron, MarginPerceptron])
@pytest.mark.parametrize("shuffle", [False, True, "once"])
def test_all_zero_features_do_not_change_the_model(
    estimator_class, shuffle, monkeypatch
):
    """A power-of-two column stride preserves the pairwise summation order."""
    monkeypatch.setattr(weight_table, "_INITIAL_ROW_ELEMENTS", 0)
    X, y = make_bag_of_words(0)
    narrow = sparse.csr_array(X)
    csr_arrays = narrow.data, narrow.indices.astype(np.int64) << 24, narrow.indptr
    wide = sparse.csr_array(csr_arrays, (300, 400 << 24))
    model, dense = (
        estimator_class(3, shuffle=shuffle, random_state=0, engine="cpu").fit(Z, y)
        for Z in (wide, X)
    )
    assert_same_bits(model.decision_function(wide), dense.decision_function(X))
    assert_same_bits(model.intercept_, dense.intercept_)
    coefficients = model.sparse_coef_.tocoo()
    assert_same_bits(
        coefficients.data, dense.coef_[coefficients.row, coefficients.col >> 24]
    )
    assert coefficients.nnz == np.count_nonzero(dense.coef_)
    with pytest.raises(ValueError, match="sparse_coef_"):
        _ = model.coef_


@pytest.mark.parametrize(
    "estimator_class", [Perceptron, SignPerceptron, MarginPerceptron]
)
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_binary_sparse_coef_equals_coef(estimator_class, convert):
    X, y = make_bag_of_words(1, k=2)
    model = estimator_class(2, classes=[1, 0]).fit(convert(X), y)
    assert model.sparse_coef_.format == "csr"
    np.testing.assert_array_equal(model.sparse_coef_.toarray(), model.coef_)


@pytest.mark.parametrize("estimator_class", [Perceptron, MarginPerceptron])
def test_model_with_18_million_features_stays_small(estimator_class, tmp_path):
    X, y = make_ngram_dataset(4000)
    model, path = estimator_class(3, engine="cpu"), tmp_path / "model.npz"
    model.fit(X[:2000], y[:2000]).predict(X)
    assert measure_peak_bytes(lambda: model.fit(X, y).save(path)) < 2e8
    for size in (path.stat().st_size, len(pickle.dumps(model))):
        assert size < 32 * model.sparse_coef_.nnz + 20_000
    for loaded in (load(path), pickle.loads(pickle.dumps(model))):
        assert_same_bits(
            loaded.decision_function(X[:99]), model.decision_function(X[:99])
        )
        assert loaded.score(X, y) > 0.95
    model_copy = load(path).partial_fit(X, y[::-1])
    assert not (
        model_copy.sparse_coef_ != model.partial_fit(X, y[::-1]).sparse_coef_
    ).nnz


@pytest.mark.parametrize("average", [False, True])
def test_single_row_calls_do_not_copy_a_large_model(average):
    X, y = make_ngram_dataset()
    model = Perceptron(average=average, engine="cpu")
    model.partial_fit(X[:19_000], y[:19_000], range(1000))
    rows = [(X[i : i + 1], y[i : i + 1]) for i in range(19_000, 19_020)]

    def process_rows():
        for x, label in rows:
            model.predict(x)
            model.partial_fit(x, label)

    process_rows()
    rows = [(x, (label + 1) % 1000) for x, label in rows]
    assert measure_peak_bytes(process_rows) < 1e6 < 8 * model.sparse_coef_.nnz


def test_failed_calls_and_returned_arrays_are_isolated_from_the_model(monkeypatch):
    X, y = make_bag_of_words(2)
    rows = sparse.csr_array(X)
    model = Perceptron(average=True, classes=range(40)).partial_fit(rows[:150], y[:150])
    model_copy, returned_weights = copy.copy(model), model.weights_
    before = returned_weights.copy()
    with pytest.raises(ValueError, match="NaN at row 149"):
        model.partial_fit(sparse.csr_array(np.r_[X[150:299], X[:1] * np.nan]), y[150:])

    def raise_interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        for module in (sparse_weights, portable_sparse, weights):
            patch.setattr(module, "check_finite_weights", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.partial_fit(rows[150:], y[150:])
    assert_same_bits(model.decision_function(rows), model_copy.decision_function(rows))
    model.partial_fit(rows[150:], y[150:])
    assert_same_bits(returned_weights, before)
    assert_same_bits(model_copy.weights_, before)
    assert_same_model(model_copy.partial_fit(rows[150:], y[150:]), model)


def test_concurrent_prediction_sees_a_consistent_model():
    X, y = make_bag_of_words(3)
    rows = sparse.csr_array(X)
    model = Perceptron(average=True, classes=range(40)).partial_fit(rows[:1], y[:1])
    valid_scores, observed_scores = {model.decision_function(rows[:9]).tobytes()}, set()
    done = threading.Event()

    def predict_until_done():
        while not done.is_set():
            observed_scores.add(model.decision_function(rows[:9]).tobytes())

    reader_thread = threading.Thread(target=predict_until_done)
    reader_thread.start()
    try:
        for i in range(1, 300):
            model.partial_fit(rows[i : i + 1], y[i : i + 1])
            valid_scores.add(model.decision_function(rows[:9]).tobytes())
    finally:
        done.set()
        reader_thread.join()
    assert len(observed_scores) > 1
    assert observed_scores <= valid_scores


@pytest.mark.parametrize("method", ["predict", "decision_function"])
@pytest.mark.parametrize("engine", ["auto", "cpu", "portable"])
def test_scaled_feature_without_weights_overflows_as_in_dense_input(engine, method):
    """The error is raised whether or not an earlier call cached the whole model."""
    X, y = np.zeros((40, 3), np.float32), np.arange(40) % 2
    X[np.arange(40), y], X[39, 2] = 1, 1e-20
    rows, overflowing_row = sparse.csr_array(X), np.float32([[1, 0, 1e20]])
    model = Perceptron(standardize=True, engine=engine).fit(rows, y)
    assert 2 not in model.sparse_coef_.indices
    call = getattr(model, method)
    for convert in (sparse.csr_array, sparse.csr_array, np.asarray):
        with pytest.raises(ValueError, match="overflow"):
            call(convert(overflowing_row))
        call(rows)


def test_weight_limit_counts_stored_weights(monkeypatch):
    X, y = make_bag_of_words(4)
    for module in (labels, sparse_weights, weight_table):
        monkeypatch.setattr(module, "MAX_WEIGHTS", 200)
    monkeypatch.setattr(weight_table, "_INITIAL_ROW_ELEMENTS", 0)
    with pytest.raises(ValueError, match="stored weights"):
        Perceptron(engine="cpu").fit(sparse.csr_array(X), y)
