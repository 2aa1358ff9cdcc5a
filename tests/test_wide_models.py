"""Scoring a wide model on worker threads gives bit-identical results."""

import numpy as np
import pytest

from perceptron_xp import Perceptron
from perceptron_xp._engines.cpu.dense import dense_trainer
from perceptron_xp._utils import parallel

from .cases import (
    check_multiclass,
    ignore_convergence_warnings,
    make_margin_case,
    make_noisy_dataset,
)

pytestmark = ignore_convergence_warnings


@pytest.fixture
def thread_counts(monkeypatch):
    """Force up to three threads per kernel call, and record each call's count."""
    counts, run_jobs = [], parallel.run_jobs
    monkeypatch.setattr(dense_trainer, "_CLASSES_PER_WORKER", 1)
    monkeypatch.setattr(dense_trainer, "_WEIGHTS_PER_WORKER", 1)
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 3)
    monkeypatch.setattr(
        parallel.AdaptiveWorkers, "_should_use_workers", lambda self: True
    )
    monkeypatch.setattr(
        parallel,
        "run_jobs",
        lambda jobs, count: counts.append(count) or run_jobs(jobs, count),
    )
    return counts


@pytest.mark.parametrize("k", [3, 13, 40, 170])
def test_parallel_scores_match_the_reference(thread_counts, k):
    for seed in range(6):
        case = make_margin_case(
            seed, (np.float32, np.float64)[seed % 2], 400, k=k, d=33
        )
        check_multiclass(case, np.asarray, "cpu")
    assert set(thread_counts) == {3}


def test_a_binary_model_never_has_workers(monkeypatch):
    """Its kernel has one score column, which every task would write at once."""
    monkeypatch.setattr(dense_trainer, "_WEIGHTS_PER_WORKER", 1)
    monkeypatch.delattr(parallel, "AdaptiveWorkers")
    X, y = make_noisy_dataset(200, n_classes=2)
    assert Perceptron(2, engine="cpu").fit(X, y).n_iter_ == 2


def test_error_stops_the_workers(thread_counts):
    X, y = make_noisy_dataset(200, n_classes=5)
    X[150, 1] = np.nan
    with pytest.raises(ValueError, match="row 150"):
        Perceptron(engine="cpu").fit(X, y)
    assert thread_counts


def test_workers_are_rarely_used_if_slower_than_serial(monkeypatch):
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 2)
    clock, workers = [0], parallel.AdaptiveWorkers(2)
    monkeypatch.setattr(parallel.time, "perf_counter", lambda: clock[0])

    def advance_clock(seconds):
        clock[0] += seconds
        return seconds

    durations = [
        workers.run_kernel(
            lambda worker_index: advance_clock(5 * (worker_index == 0)),
            int,
            lambda: advance_clock(1),
            1,
        )
        for _ in range(64)
    ]
    assert 1 <= durations.count(5) <= 5
