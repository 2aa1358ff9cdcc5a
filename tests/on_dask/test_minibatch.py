"""The mini-batch solver gives one machine's model, for any chunking."""

import dask.array as da
import numpy as np
import pytest

from perceptron_xp._core import minibatch
from perceptron_xp._dask import dataset

from ..cases import assert_same_bits
from ..test_minibatch import fit_minibatch, make_clusters


@pytest.fixture(autouse=True)
def _take_few_steps(monkeypatch):
    monkeypatch.setattr(minibatch, "_MIN_STEPS_PER_EPOCH", 4)


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"sample_weight": np.arange(500) % 3, "early_stopping": True},
        {"class_weight": "balanced"},
    ],
    ids=["plain", "weighted", "minority"],
)
def test_the_model_equals_that_in_memory(scheduler, params):
    X, y = make_clusters(500, 6, 4, np.float64)
    X, y = X[y.argsort()], np.sort(y)
    if "class_weight" in params:
        y = np.arange(500) < 60
    expected = fit_minibatch(X, y, max_iter=2, **params)
    lazy = da.from_array(X, chunks=((3, 0, 290, 207), 4))
    actual = fit_minibatch(lazy, y, max_iter=2, **params)
    assert_same_bits(actual.coef_, expected.coef_)
    assert actual.mistakes_.tolist() == expected.mistakes_.tolist()


def test_chunks_are_encoded_once_unless_they_exceed_the_budget(monkeypatch):
    X, y = make_clusters(500, 6, 4)
    reads = []
    lazy = da.from_array(X, chunks=(500, -1))
    lazy = lazy.map_blocks(lambda chunk: reads.append(1) or chunk, meta=X[:0])

    def fit_and_count_reads(max_iter):
        reads.clear()
        return fit_minibatch(lazy, y, max_iter=max_iter).coef_, len(reads)

    expected, n_reads = fit_and_count_reads(3)
    assert fit_and_count_reads(1)[1] == n_reads
    monkeypatch.setattr(dataset, "_MAX_LOCAL_CACHE_BYTES", 0)
    actual, n_uncached_reads = fit_and_count_reads(3)
    assert n_uncached_reads >= n_reads + 3 * 4
    assert_same_bits(actual, expected)
