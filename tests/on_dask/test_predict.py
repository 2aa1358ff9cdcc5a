"""Predictions on Dask arrays are lazy, and equal those in memory."""

import gc

import dask.array as da
import numpy as np
import pytest

from perceptron_xp import Perceptron, SignPerceptron
from perceptron_xp.distributed import MixingPerceptron

from ..backends import SELECTED_BACKENDS
from ..cases import assert_same_bits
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


@pytest.mark.parametrize(
    ("estimator_class", "n_classes"),
    [(Perceptron, 3), (Perceptron, 2), (SignPerceptron, 2)],
)
@pytest.mark.parametrize("sizes_known", [True, False])
def test_results_equal_in_memory_results(
    scheduler, estimator_class, n_classes, sizes_known
):
    X, y = make_problem(n_classes=n_classes, dtype=np.float32)
    y = np.array(["no", "yes", "maybe"])[y]
    model = estimator_class(3, average=True).fit(X, y)
    lazy = (
        to_dask_array(X, CHUNK_SIZES, 4)
        if sizes_known
        else with_unknown_chunk_sizes(to_dask_array(X, CHUNK_SIZES, 4))
    )
    for method in (model.predict, model.decision_function):
        result, expected = method(lazy), method(X)
        assert isinstance(result, da.Array)
        assert (result.dtype, result.shape[1:]) == (expected.dtype, expected.shape[1:])
        assert_same_bits(result.compute(), expected)
    assert model.score(lazy, y) == model.score(X, y)
    weighted = model.score(
        lazy, to_dask_array(y, 33), to_dask_array(make_sample_weights(), 50)
    )
    assert weighted == pytest.approx(
        model.score(X, y, make_sample_weights()), rel=1e-14
    )


def test_prediction_is_lazy_and_unaffected_by_later_fit():
    X, y = make_problem()
    model, read_sizes = Perceptron(3).fit(X, y), []

    def record_read(chunk):
        read_sizes.append(len(chunk))
        return chunk

    lazy = model.predict(to_dask_array(X, 40).map_blocks(record_read, meta=X[:0]))
    expected = model.predict(X)
    model.fit(X, 2 - y)
    assert read_sizes == []
    np.testing.assert_array_equal(lazy[:40].compute(), expected[:40])
    assert read_sizes == [40]


def test_empty_input():
    X, y = make_problem()
    model, empty = Perceptron(1).fit(X, y), to_dask_array(X)[:0]
    assert model.predict(empty).compute().shape == (0,)
    assert model.decision_function(empty).compute().shape == (0, 3)
    with pytest.raises(ValueError, match="nothing to score"):
        model.score(empty, y[:0])


def test_prediction_runs_on_workers_that_store_chunks(client):
    X, y = make_problem()
    model, workers = Perceptron(1).fit(X, y), list(client.nthreads())
    halves = [
        client.persist(to_dask_array(half, 30), workers=[worker])
        for half, worker in zip(np.split(X, 2), workers, strict=True)
    ]
    lazy = model.predict(da.concatenate(halves))
    del halves  # the prediction graph must keep the futures alive
    gc.collect()
    lazy = client.persist(lazy)
    np.testing.assert_array_equal(lazy.compute(), model.predict(X))
    chunk_workers = client.who_has(client.futures_of(lazy)).values()
    assert {worker for addresses in chunk_workers for worker in addresses} == set(
        workers
    )


@pytest.mark.skipif("cupy" not in SELECTED_BACKENDS, reason="needs the cupy backend")
@pytest.mark.parametrize("estimator_class", [Perceptron, MixingPerceptron])
def test_cupy_chunks(estimator_class):
    import cupy

    X, y = make_problem()
    on_host = to_dask_array(X, 50, 4)
    lazy_X, lazy_y = (
        a.map_blocks(cupy.asarray) for a in (on_host, to_dask_array(y, 33))
    )
    model = estimator_class(3).fit(lazy_X, lazy_y)
    expected = estimator_class(3).fit(on_host, y)
    assert model.engine_ == "cuda"
    assert isinstance(model.weights_, cupy.ndarray)
    assert_same_model(model, expected)
    result = model.predict(lazy_X).compute()
    assert isinstance(result, cupy.ndarray)
    assert_same_bits(result, expected.predict(X))
    assert model.score(lazy_X, lazy_y) == expected.score(X, y)
