"""Data, clusters and comparisons that the Dask tests share."""

import logging
from contextlib import contextmanager

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

from perceptron_xp._utils.array_api import to_host

from ..cases import assert_same_bits, make_features

CHUNK_SIZES = (7, 0, 30, 1, 52, 0, 30)
"""Uneven chunk sizes, including 0, for the 120 rows of `make_problem`."""

ignore_convergence_warnings = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning"
)


@contextmanager
def start_local_cluster(n_workers=2):
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers, threads_per_worker=1, silence_logs=logging.CRITICAL, **settings
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def make_problem(
    n_classes=3, dtype=np.float64, noise=0.15, distribution="tenths", seed=0
):
    """Return `X` of shape (120, 9) and `y`, with many near-ties between scores."""
    rng = np.random.default_rng(seed)
    X = make_features(rng, distribution, 120, 9, dtype)
    true_labels = np.argmax(X @ rng.normal(size=(9, n_classes)), axis=1)
    return X, np.where(
        rng.random(120) < noise, rng.integers(0, n_classes, 120), true_labels
    )


def make_sample_weights():
    """Sample weights for `make_problem`. Those of the first chunk are all zero."""
    weights = np.random.default_rng(1).choice([0, 0.1, 1, 2.5], 120)
    weights[:7] = 0
    return weights


def to_dask_array(X, row_chunks=CHUNK_SIZES, column_chunks=-1):
    return da.from_array(X, chunks=(row_chunks, column_chunks)[: X.ndim])


def with_unknown_chunk_sizes(array):
    """Return a Dask array with the values of `array` and NaN row chunk sizes."""
    return array[da.ones(len(array), dtype=bool, chunks=array.chunks[:1])]


def assert_same_model(actual, expected):
    assert_same_bits(actual.weights_, expected.weights_)
    assert_same_bits(actual.intercept_, expected.intercept_)
    np.testing.assert_array_equal(
        to_host(actual.classes_), expected.classes_, strict=True
    )
    assert actual.mistakes_.tolist() == expected.mistakes_.tolist()
    assert actual.converged_ == expected.converged_
    for name in ("loss_curve_", "validation_scores_"):
        if hasattr(expected, name):
            assert_same_bits(getattr(actual, name), getattr(expected, name))
