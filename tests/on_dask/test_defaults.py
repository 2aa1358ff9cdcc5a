"""`MarginPerceptron`'s defaults are independent of the chunking."""

import dask.array as da
import numpy as np
import pytest
from scipy.sparse import csr_array

from benchmarks.workloads import make_linear_dataset
from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron

from ..cases import assert_same_model
from ..test_defaults import make_cluster_dataset, make_imbalanced_dataset


@pytest.mark.parametrize(("n_chunks", "convert"), [(10, np.array), (20, csr_array)])
def test_accuracy_on_rows_sorted_by_class(n_chunks, convert):
    X, y = make_linear_dataset(10_000, 10, 5, noise=0.2)
    X, y = X[np.argsort(y)], np.sort(y)
    lazy_X = da.from_array(X, (len(y) // n_chunks, -1)).map_blocks(convert)
    accuracy = MarginPerceptron(3).fit(lazy_X, y).score(X, y)
    assert accuracy > MarginPerceptron(3).fit(X, y).score(X, y) - 0.01


@pytest.mark.parametrize(
    "data", [make_imbalanced_dataset(500, 3), make_cluster_dataset(20, 3, 30, 1)]
)
def test_sample_weights_rare_classes_and_class_means_match_in_memory_fit(data):
    X, y = data[:2]
    weights = np.random.default_rng(0).integers(0, 4, len(y)) / 4
    dask_model, in_memory_model = (
        MarginPerceptron(2, shuffle=False).fit(rows, y, weights)
        for rows in (da.from_array(X, (23, -1)), X)
    )
    assert_same_model(dask_model, in_memory_model)


def test_partial_fit_on_dask_batches_matches_in_memory_stream():
    X, y = make_linear_dataset(900, 4, 3, noise=0.1)
    X[500:, 0] *= 1000
    dask_model, in_memory_model = (
        MarginPerceptron(shuffle=False, probability=True) for _ in range(2)
    )
    for rows in map(slice, range(0, 900, 150), range(150, 901, 150)):
        dask_model.partial_fit(da.from_array(X[rows], (40, -1)), y[rows])
        in_memory_model.partial_fit(X[rows], y[rows])
    assert_same_model(dask_model, in_memory_model)


def test_hidden_layer_matches_in_memory_fit():
    X, y = make_linear_dataset(900, 4, 3, noise=0.1)
    rows = da.from_array(X, (200, -1))
    dask_model, in_memory_model = (
        HiddenLayerPerceptron(32, shuffle=False).fit(Z, y) for Z in (rows, X)
    )
    result = dask_model.decision_function(rows).compute()
    np.testing.assert_array_equal(result, in_memory_model.decision_function(X))
