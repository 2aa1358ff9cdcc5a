"""Threads process each item once, and all stop after a KeyboardInterrupt."""

import threading
import time

import pytest

from benchmarks.workloads import make_linear_dataset
from perceptron_xp import MarginPerceptron, Perceptron
from perceptron_xp._engines.cpu.dense import dense_trainer
from perceptron_xp._engines.cpu.kernel_trainer import KernelTrainer
from perceptron_xp._utils import parallel

from .cases import ignore_convergence_warnings

pytestmark = ignore_convergence_warnings


class ThreadUnsafeIterator:
    """An iterator with a race in `__next__`, as any may have without the GIL."""

    def __init__(self, count):
        self.count, self.position = count, 0

    def __iter__(self):
        return self

    def __next__(self):
        if (position := self.position) >= self.count:
            raise StopIteration
        time.sleep(0.001)
        self.position = position + 1
        return position


def test_each_item_is_distributed_once():
    items = []
    parallel._distribute_items(items.extend, ThreadUnsafeIterator(50), 4)
    assert sorted(items) == list(range(50))


def test_interrupt_during_startup_joins_started_threads(monkeypatch):
    started = []

    def create_thread_or_interrupt(**options):
        if started:
            raise KeyboardInterrupt
        started.append(threading.Thread(**options))
        return started[0]

    monkeypatch.setattr(parallel, "get_thread_count", lambda: 3)
    for module in parallel, dense_trainer:
        monkeypatch.setattr(module, "MIN_OPERATIONS_PER_THREAD", 1000)
    monkeypatch.setattr(parallel, "Thread", create_thread_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        Perceptron(1, engine="cpu").fit(*make_linear_dataset(2001, 40, 5))
    assert not started[0].is_alive()


def test_interrupt_cancels_calibration_folds(monkeypatch):
    """Without cancellation, a fold would call `run_epochs` 1,000 times."""
    run_epochs, main_thread = KernelTrainer.run_epochs, threading.current_thread()
    barrier, interrupt_sent, later_calls = threading.Barrier(2), threading.Event(), []

    def run_one_epoch(trainer, n_epochs, order, losses):
        if not interrupt_sent.is_set():
            barrier.wait(60)
            if threading.current_thread() is main_thread:
                interrupt_sent.set()
                raise KeyboardInterrupt
            interrupt_sent.wait(60)
        time.sleep(0.005)
        later_calls.append(n_epochs)
        return run_epochs(trainer, 1, order, losses)

    monkeypatch.setattr(parallel, "get_thread_count", lambda: 2)
    model = MarginPerceptron(1000, probability=True, engine="cpu")
    monkeypatch.setattr(KernelTrainer, "run_epochs", run_one_epoch)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*make_linear_dataset(400, 5, 3, noise=0.5))
    assert len(later_calls) < 500
