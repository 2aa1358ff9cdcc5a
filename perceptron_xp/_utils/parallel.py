"""Thread-level parallelism. No thread outlives its call, so `fork` is safe.

Each update depends on the previous one, so a fit searches for mistakes on one thread.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, cached_property, partial
from threading import Event, Lock, Thread
from typing import Any

import numpy as np

from .array_api import DType, HostArray, iter_row_blocks

MIN_OPERATIONS_PER_THREAD = 2**25
"""The multiply-adds that amortize starting a thread: about a third of a millisecond."""
_CALLS_PER_TRIAL = 16
"""`AdaptiveWorkers` retries the slower mode once in this many calls."""

_cancel_event: ContextVar[Event | None] = ContextVar("cancel_event", default=None)


class _CancelledError(Exception):
    """The work was cancelled by a KeyboardInterrupt or another thread's failure."""


def raise_if_cancelled() -> None:
    """Abort the current job after a KeyboardInterrupt or another thread's failure.

    Long jobs call this periodically, as only the main thread receives the interrupt.
    """
    if (cancel_event := _cancel_event.get()) and cancel_event.is_set():
        raise _CancelledError


def get_thread_count() -> int:
    """Return the number of cores available to the process, at most OMP_NUM_THREADS."""
    affinity = getattr(os, "sched_getaffinity", None)
    n_cores = _get_cpu_quota(len(affinity(0)) if affinity else 0)
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(1, min(n_cores, int(setting))) if setting.isdecimal() else n_cores


@cache
def _get_cpu_quota(affinity_size: int) -> int:
    """Return joblib's CPU count, cached by `affinity_size` as it reads cgroup files."""
    import joblib

    return int(joblib.cpu_count())


def count_useful_threads(n_operations: int) -> int:
    """Return how many threads `n_operations` multiply-adds amortize, at least 1."""
    max_threads = n_operations // MIN_OPERATIONS_PER_THREAD
    return min(max_threads, get_thread_count()) if max_threads > 1 else 1


class _BlasLimit:
    """Limits the BLAS to one thread while any thread is inside the context.

    The setting is global, so overlapping threadpoolctl contexts could leave it changed.
    """

    def __init__(self) -> None:
        self._lock, self._depth = Lock(), 0
        self._limiter: Any = None

    @cached_property
    def _controller(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._limiter = self._controller.limit(limits=1, user_api="blas")
            self._depth += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._limiter.restore_original_limits()


SINGLE_THREADED_BLAS = _BlasLimit()
"""The context for code whose own threads call the BLAS."""


def process_row_blocks(
    function: Callable[[Iterator[slice]], None], n_rows: int, operations_per_row: int
) -> None:
    """Distribute blocks of rows over as many threads as the work amortizes.

    Parameters
    ----------
    function : callable
        Called once per thread, with an iterator of row slices from a shared queue.
    n_rows : int
        The number of rows, which the slices cover exactly once.
    operations_per_row : int
        The approximate cost of a row, in multiply-adds.
    """
    n_operations = n_rows * operations_per_row
    if n_operations < 2 * MIN_OPERATIONS_PER_THREAD or n_rows <= 16:
        return function(iter([slice(0, n_rows)]))
    n_threads = count_useful_threads(n_operations)
    # Blocks are whole 16-row tiles, and small enough to balance the load and to respond
    # to a KeyboardInterrupt.
    block_size = min(
        n_rows // (4 * n_threads), 8 * MIN_OPERATIONS_PER_THREAD // operations_per_row
    )
    blocks = list(
        iter_row_blocks(n_rows, 1, max_elements=max(1, block_size // 16) * 16)
    )
    return _distribute_items(function, blocks, n_threads)


def copy_matrix(X: HostArray, dtype: DType) -> HostArray:
    """Return a C-contiguous copy of `X` in `dtype`, using threads if it is large."""
    copy = np.empty(X.shape, dtype)

    @np.errstate(all="ignore")
    def copy_blocks(blocks: Iterator[slice]) -> None:
        for rows in blocks:
            copy[rows] = X[rows]

    process_row_blocks(copy_blocks, len(X), 128 * X.shape[1])
    return copy


class WorkspacePool[T]:
    """Per-thread scratch memory for `process_row_blocks`, reused between calls.

    Parameters
    ----------
    create_workspace : callable
        Allocates a workspace when none is idle.
    *workspaces
        Existing workspaces, which are used first.
    """

    def __init__(self, create_workspace: Callable[[], T], *workspaces: T) -> None:
        self._create_workspace, self._idle_workspaces = (
            create_workspace,
            list(workspaces),
        )

    def process_row_blocks(
        self,
        function: Callable[[T, slice], object],
        n_rows: int,
        operations_per_row: int,
    ) -> None:
        """Call `function(workspace, rows)` for each block, with its own workspace."""

        def process_blocks(blocks: Iterator[slice]) -> None:
            try:
                workspace = self._idle_workspaces.pop()
            except IndexError:
                workspace = self._create_workspace()
            for rows in blocks:
                function(workspace, rows)
            self._idle_workspaces.append(workspace)

        process_row_blocks(process_blocks, n_rows, operations_per_row)


def run_jobs(jobs: Sequence[Callable[[], Any]], max_threads: int) -> list[Any]:
    """Run `jobs` on up to `max_threads` threads, and return their results in order.

    The first exception cancels the other jobs, and is re-raised.
    """
    results: list[Any] = [None] * len(jobs)

    def run_indexed_jobs(job_indices: Iterator[int]) -> None:
        for i in job_indices:
            results[i] = jobs[i]()

    _distribute_items(
        run_indexed_jobs,
        range(len(jobs)),
        min(len(jobs), max_threads, get_thread_count()),
    )
    return results


class AdaptiveWorkers:
    """Worker threads that spin-wait beside a kernel, used only while that is faster.

    Parameters
    ----------
    max_workers : int
        The maximum of `n_workers`, which includes the main worker. Inside another
        parallel call, `n_workers` is 1.
    """

    def __init__(self, max_workers: int) -> None:
        self.n_workers = (
            1 if _cancel_event.get() else min(max_workers, get_thread_count())
        )
        self._n_calls = 0
        self._seconds_per_visit = [0.0, 0.0]
        """Recent timings: without workers, and with them."""

    def run_kernel[T](
        self,
        run_worker: Callable[[int], T],
        stop_workers: Callable[[], None],
        run_serial: Callable[[], T],
        n_visits: int,
    ) -> T:
        """Run a kernel with or without workers, depending on the recent timings.

        Parameters
        ----------
        run_worker : callable
            Called concurrently with each worker index. Worker 0 gives the result.
        stop_workers : callable
            Called once worker 0 has returned or raised.
        run_serial : callable
            The single-threaded alternative.
        n_visits : int
            The amount of work, by which the timing is divided.
        """

        def run_main_worker() -> T:
            try:
                return run_worker(0)
            finally:
                stop_workers()

        use_workers = self._should_use_workers()
        jobs: list[Callable[[], T]] = [run_main_worker]
        jobs += [
            partial(run_worker, worker_index)
            for worker_index in range(1, self.n_workers)
        ]
        start_time = time.perf_counter()
        result: T = run_jobs(jobs, self.n_workers)[0] if use_workers else run_serial()
        elapsed, previous = (
            (time.perf_counter() - start_time) / n_visits,
            self._seconds_per_visit[use_workers],
        )
        self._seconds_per_visit[use_workers] = min(
            elapsed, (elapsed + previous) / 2 if previous else elapsed
        )
        return result

    def _should_use_workers(self) -> bool:
        self._n_calls += 1
        is_trial = self._n_calls % _CALLS_PER_TRIAL == 0
        return (
            self.n_workers > 1
            and (self._seconds_per_visit[1] < self._seconds_per_visit[0]) != is_trial
        )


def _distribute_items[T](
    function: Callable[[Iterator[T]], None], items: Iterable[T], n_threads: int
) -> None:
    """Call `function` on `n_threads` threads, which share one iterator of `items`.

    The calling thread is one of them. They are plain threads, because executors reject
    work once the main thread has exited.
    """
    iterator, lock, cancel_event = iter(items), Lock(), Event()
    errors: list[BaseException] = []
    threads = []

    def iter_items() -> Iterator[T]:
        while not cancel_event.is_set():
            with lock:
                item = next(iterator, None)
            if item is None:
                return
            yield item

    def run_worker() -> None:
        token = _cancel_event.set(cancel_event)
        try:
            function(iter_items())
        except BaseException as error:
            errors.append(error)
            cancel_event.set()
        finally:
            _cancel_event.reset(token)

    try:
        with suppress(RuntimeError):  # no more threads can be started
            for _ in range(n_threads - 1):
                (thread := Thread(target=run_worker)).start()
                threads.append(thread)
        run_worker()
        for thread in threads:
            thread.join()
    finally:
        cancel_event.set()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
