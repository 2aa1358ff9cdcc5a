"""Rows stay aligned with labels and weights, even if each computation reorders them."""

import re

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from perceptron_xp import Perceptron
from perceptron_xp._dask import alignment
from perceptron_xp.distributed import MixingPerceptron

from .support import ignore_convergence_warnings

pytestmark = ignore_convergence_warnings
parametrize_estimators = pytest.mark.parametrize(
    "estimator_class", [Perceptron, MixingPerceptron]
)
COLUMNS = list("abcd")


def make_table():
    """Return a table where `y` is the argmax of the features, unless `w` is 0."""
    rng = np.random.default_rng(0)
    true_labels, weights = rng.integers(0, 4, 600), rng.integers(0, 3, 600)
    frame = pd.DataFrame(
        np.eye(4)[true_labels] + rng.random((600, 4)) / 10, columns=COLUMNS
    )
    labels = np.where(weights > 0, true_labels, (true_labels + 1) % 4)
    return frame.assign(y=labels, w=weights, key=rng.integers(0, 20, 600))


def make_dask_table():
    return dd.from_pandas(make_table(), npartitions=5)


def make_permuted_array():
    values = da.from_array(make_table()[[*COLUMNS, "y", "w"]].to_numpy(), (120, -1))
    return values.map_blocks(
        lambda b: np.random.default_rng().permutation(b), dtype=float
    )


def make_merged_table():
    keys = dd.from_pandas(pd.DataFrame({"key": range(20), "more": 1}), npartitions=4)
    return make_dask_table().merge(keys, on="key", broadcast=False)


def split_columns(collection):
    if isinstance(collection, da.Array):
        return collection[:, :4], collection[:, 4], collection[:, 5]
    return collection[COLUMNS], collection.y, collection.w


def split_and_scale(collection):
    X, y, w = split_columns(collection)
    return (X - X.mean(axis=0)).astype("f4"), y.astype(int), 2 * w


def rechunk_input(input_index):
    inputs = list(split_columns(make_permuted_array()))
    inputs[input_index] = inputs[input_index].rechunk({0: 600 if input_index else 70})
    return inputs


INPUT_FACTORIES = {
    "merge": lambda: split_columns(make_merged_table()),
    "shuffle": lambda: split_columns(make_dask_table().shuffle("key")),
    "sort_values": lambda: split_columns(make_dask_table().sort_values("key")),
    "set_index": lambda: split_columns(make_dask_table().set_index("key")),
    "sample": lambda: split_columns(
        make_dask_table().map_partitions(lambda p: p.sample(frac=1))
    ),
    "permutation": lambda: split_columns(make_permuted_array()),
    "scaled frame": lambda: split_and_scale(make_merged_table()),
    "scaled array": lambda: split_and_scale(make_permuted_array()),
    "y in one chunk": lambda: rechunk_input(1),
}


@parametrize_estimators
@pytest.mark.parametrize("source", INPUT_FACTORIES)
def test_rows_stay_aligned_in_every_epoch(
    scheduler, small_windows, estimator_class, source
):
    inputs = INPUT_FACTORIES[source]()
    model = estimator_class(20).fit(*inputs)
    assert model.converged_
    assert model.score(*inputs) == 1
    assert model.score(*split_columns(make_table())) > 0.9  # some sources center X


def test_features_chunked_differently_from_labels(scheduler, small_windows):
    X, y, _ = rechunk_input(0)
    expected = Perceptron(20).fit(*split_columns(make_table()))
    assert expected.score(X, y) == expected.score(*split_columns(make_table())[:2])


def test_stale_cluster_results_do_not_misalign_labels(client):
    X, y, w = split_columns(make_permuted_array())
    persisted = client.persist([y, w], optimize_graph=False)
    dask.compute(persisted)
    assert Perceptron(20).fit(X, y, w).score(X, y, w) == 1


@parametrize_estimators
@pytest.mark.parametrize("source", ["merge", "sort_values"])
def test_early_stopping_accepts_merge_and_sort(scheduler, estimator_class, source):
    """These shuffles give the same row order in every epoch of one `fit` call."""
    model = estimator_class(3, early_stopping=True, random_state=0).fit(
        *INPUT_FACTORIES[source]()
    )
    assert model.validation_scores_.max() == 1


@parametrize_estimators
@pytest.mark.parametrize("source", ["sample", "permutation"])
def test_early_stopping_rejects_nondeterministic_row_order(
    scheduler, estimator_class, source
):
    """An unseeded permutation would move validation rows into the training set."""
    model, inputs = (
        estimator_class(3, early_stopping=True, random_state=0),
        INPUT_FACTORIES[source](),
    )
    with pytest.raises(ValueError, match="from one computation to the next"):
        model.fit(*inputs)


def test_early_stopping_on_deterministic_collection_matches_in_memory_fit(scheduler):
    model = Perceptron(3, early_stopping=True, random_state=0)
    expected = model.fit(*split_columns(make_table())).weights_
    inputs = split_columns(make_dask_table().map_partitions(pd.DataFrame.copy))
    np.testing.assert_array_equal(model.fit(*inputs).weights_, expected)


def make_separate_input_factories(collection):
    X, y, _ = split_columns(collection)
    return {
        "arrays": lambda: (X.to_dask_array(), y.to_dask_array()),
        "y in memory": lambda: (X, y.compute()),
        "X in memory": lambda: (X.compute(), y),
        "weights in memory": lambda: (X, y, np.ones(600)),
    }


@pytest.mark.parametrize(
    "case", ["arrays", "y in memory", "X in memory", "weights in memory"]
)
def test_separately_computed_inputs_of_merge_are_rejected(scheduler, case):
    model, inputs = (
        Perceptron(1).fit(*split_columns(make_table())),
        make_separate_input_factories(make_merged_table())[case](),
    )
    for call in (model.fit, model.score):
        with pytest.raises(ValueError, match=r"can't be aligned.*F\.persist\(\)"):
            call(*inputs)


@pytest.mark.parametrize(
    "case", ["arrays", "y in memory", "X in memory", "weights in memory"]
)
def test_separately_computed_nondeterministic_inputs_are_rejected(scheduler, case):
    collection = make_dask_table().map_partitions(lambda part: part.sample(frac=1))
    with pytest.raises(ValueError, match="can't be aligned"):
        Perceptron(1).fit(*make_separate_input_factories(collection)[case]())


@pytest.mark.parametrize("method", ["disk", "tasks"])
def test_shuffle_is_rejected_regardless_of_task_names(monkeypatch, method):
    monkeypatch.setattr(alignment, "_SHUFFLE", re.compile("no-such-task-name"))
    X, y, _ = split_columns(make_dask_table().shuffle("key", shuffle_method=method))
    with pytest.raises(ValueError, match="comes from a shuffle"):
        Perceptron(1).fit(X, y.compute())


def test_nondeterministic_array_with_in_memory_labels_is_rejected():
    with pytest.raises(ValueError, match="changes from one computation"):
        Perceptron(1).fit(make_permuted_array()[:, :4], make_table().y)


ORDER_PRESERVING_OPERATIONS = {
    "scaled": lambda X: (X - X.mean()) / X.std(),
    "clipped": lambda X: X.assign(a=X.a.clip(upper=2) / X.a.quantile(0.9)),
    "repartitioned": lambda X: X.repartition(npartitions=3),
    "concatenated": lambda X: dd.concat([X.partitions[:2], X.partitions[2:]]),
    "delayed": lambda X: dd.from_delayed(X.to_delayed(), X._meta),
    "mapped": lambda X: X.map_partitions(np.sqrt),
    "running": lambda X: X.assign(e=X.a.cumsum() / 600, f=X.a.shift().fillna(0)),
    "rolling": lambda X: X.assign(e=X.a.rolling(2).mean().fillna(0)),
    "sliced": lambda X: X.loc[:599],
}


@pytest.mark.parametrize("operation", ORDER_PRESERVING_OPERATIONS)
def test_order_preserving_operation_with_in_memory_labels_is_accepted(operation):
    X, y = (
        ORDER_PRESERVING_OPERATIONS[operation](make_dask_table()[COLUMNS]),
        make_table().y,
    )
    expected = Perceptron(2).fit(X.compute(), y).weights_
    np.testing.assert_allclose(Perceptron(2).fit(X, y).weights_, expected, atol=1e-9)


def test_predictions_stay_aligned_with_labels(scheduler):
    model, (X, y, w) = (
        Perceptron(20).fit(*split_columns(make_table())),
        split_columns(make_permuted_array()),
    )
    assert ((model.predict(X) == y) | (w == 0)).all().compute()


def test_only_used_parquet_columns_are_read(tmp_path, monkeypatch):
    make_table().assign(text="long").to_parquet(tmp_path / "table.parquet")
    collection, read_columns, convert = (
        dd.read_parquet(tmp_path),
        set(),
        pd.DataFrame._from_mgr,
    )

    def record_columns(manager, axes):
        read_columns.update(axes[0] if len(axes[1]) == 600 else ())
        return convert(manager, axes)

    monkeypatch.setattr(pd.DataFrame, "_from_mgr", staticmethod(record_columns))
    assert Perceptron(20).fit(*split_columns(collection)).converged_
    assert "a" in read_columns
    assert "text" not in read_columns


def test_label_chunks_with_different_dtypes():
    labels = [np.uint64([2**63 + 1, 2**63 + 2]), np.int64([5, 5])]
    parts = [da.from_delayed(dask.delayed(part), (2,), np.uint64) for part in labels]
    X = np.eye(3)[[0, 1, 2, 2]]
    for size in (2, 4):
        model = Perceptron().fit(da.from_array(X, (size, -1)), da.concatenate(parts))
        assert model.predict(X).tolist() == [2**63 + 1, 2**63 + 2, 5, 5]
