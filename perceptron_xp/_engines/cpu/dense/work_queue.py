"""A lock-free work queue that shares each tile's scoring among threads.

A task is a range of columns (classes). Worker 0 trains. For each tile it marks all
tasks pending, and every worker claims any that are still pending, starting with its
own. So no task waits for a thread that is not running, and a score has the same bits
whichever thread computes it.

The queue is an int64 array with one cache line for each task's state, and a last line
of shared fields.
"""

from typing import Any

import numpy as np
from numba import types

from ...._utils.array_api import HostArray
from ... import numba_cache
from ..simd.emitter import Emitter, define_intrinsic
from ..simd.memory import allocate_aligned
from .intrinsics import MAX_GROUP_COLUMNS

NO_TASK = -1
_DONE, _PENDING, _CLAIMED = range(3)
_TILE_INDEX, _IS_CLOSED = range(2)
"""The fields in the queue's last line."""
_TASKS_PER_WORKER = 4
NO_WORK_QUEUE = np.empty((0, 8), np.int64)
"""For single-threaded training, where one task covers all columns."""


def create_work_queue(n_workers: int) -> HostArray:
    return allocate_aligned(
        (n_workers * _TASKS_PER_WORKER + 1, 8), np.int64, zeros=True
    )


def close_work_queue(work_queue: HostArray) -> None:
    """Make the helper threads return from the kernel."""
    work_queue[-1, _IS_CLOSED] = 1


@numba_cache.register_inline
def claim_next_task(
    work_queue: HostArray, worker_index: int, tile_index: int, finished_task: int
) -> int:
    """Mark `finished_task` done, and claim another, spinning until there is one.

    Worker 0 starts a tile by passing NO_TASK as `finished_task`. It receives NO_TASK
    when all of the tile's tasks are done. Other workers receive it when the queue is
    closed.
    """
    if not len(work_queue):
        return 0 if finished_task == NO_TASK else NO_TASK
    n_tasks = len(work_queue) - 1
    if finished_task != NO_TASK:
        _store_release(work_queue, (finished_task, 0), _DONE)
    elif not worker_index:
        work_queue[n_tasks, _TILE_INDEX] = tile_index
        for task in range(n_tasks):
            _store_release(work_queue, (task, 0), _PENDING)
    while not _load_acquire(work_queue, (n_tasks, _IS_CLOSED)):
        is_busy = False
        for offset in range(n_tasks):
            task = (worker_index * _TASKS_PER_WORKER + offset) % n_tasks
            state = _load_acquire(work_queue, (task, 0))
            if state == _PENDING and _compare_and_swap(
                work_queue, (task, 0), _PENDING, _CLAIMED
            ):
                return task
            is_busy |= state != _DONE
        if not (worker_index or is_busy):
            break
    return NO_TASK


@numba_cache.register_inline
def get_task_range(
    work_queue: HostArray, task: int, tile_index: int, n_columns: int
) -> tuple[int, int, int]:
    """Return a task's (tile index, start column, stop column)."""
    if not len(work_queue):
        return tile_index, 0, n_columns
    columns_per_task = (
        -(-n_columns // (MAX_GROUP_COLUMNS * (len(work_queue) - 1))) * MAX_GROUP_COLUMNS
    )
    return (
        work_queue[-1, _TILE_INDEX],
        min(n_columns, task * columns_per_task),
        min(n_columns, (task + 1) * columns_per_task),
    )


@define_intrinsic(types.void)
def _store_release(emitter: Emitter, array: Any, index: Any, value: Any) -> None:
    emitter.builder.store_atomic(
        emitter.get_int64(2),
        emitter.get_element_pointer(0, emitter.unpack_indices(1), 1),
        "release",
        8,
    )


@define_intrinsic(types.int64)
def _load_acquire(emitter: Emitter, array: Any, index: Any) -> Any:
    return emitter.builder.load_atomic(
        emitter.get_element_pointer(0, emitter.unpack_indices(1), 1), "acquire", 8
    )


@define_intrinsic(types.boolean)
def _compare_and_swap(
    emitter: Emitter, array: Any, index: Any, expected: Any, desired: Any
) -> Any:
    pointer = emitter.get_element_pointer(0, emitter.unpack_indices(1), 1)
    result = emitter.builder.cmpxchg(
        pointer, emitter.get_int64(2), emitter.get_int64(3), "acquire"
    )
    return emitter.builder.extract_value(result, 1)
