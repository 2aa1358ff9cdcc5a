"""A Dask task graph that is built and computed incrementally.

Dask's collections optimize their whole graph on every `compute`, so computing n chunks
one at a time would take O(n²). Here, a computation touches only the tasks it needs.
"""

# mypy: allow-untyped-calls
# (Dask annotates only some of its functions.)

from collections import ChainMap
from collections.abc import Callable, Container, Iterable, MutableMapping, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import dask.array as da
import dask.core
from dask.base import get_scheduler
from dask.optimization import cull
from dask.task_spec import DataNode, Task, TaskRef
from dask.utils import funcname

type Ref = TaskRef
"""A reference to a task's result, which replaces it in another task's arguments."""
type Tasks = MutableMapping[Any, Any]
type Dependencies = dict[Any, set[Any]]
"""For each key, the keys of its task's direct dependencies."""


class _TaskLayers(ChainMap[Any, Any]):
    def __missing__(self, key: Any) -> Ref:
        return TaskRef(key)  # a future inside a task, which only the cluster knows


class TaskGraph:
    """Layered tasks for the current scheduler: the client's if any, else threads."""

    def __init__(self, *layers: Tasks) -> None:
        self._tasks = _TaskLayers({}, *layers)

    def create_branch(self, extra_tasks: Tasks | None = None) -> "TaskGraph":
        """Return a child graph that sees these tasks and `extra_tasks`.

        Tasks and results that are added to the child are released with it.
        """
        return TaskGraph(extra_tasks or {}, *self._tasks.maps)

    def include_tasks(self, tasks: Tasks) -> None:
        self._tasks.update(tasks)

    def add_task(self, function: Callable[..., Any], *args: Any) -> Ref:
        """Add the call `function(*args)`, and return a reference to its result."""
        key = f"{funcname(function).strip('_')}-{uuid4().hex}"
        self._tasks[key] = Task(key, function, *args)
        return TaskRef(key)

    def add_constant(self, value: Any) -> Ref:
        """Add a value that is sent to the workers once, however many tasks use it."""
        key = f"constant-{uuid4().hex}"
        self._tasks[key] = DataNode(key, value)
        return TaskRef(key)

    def compute(self, refs: Sequence[Ref], **scheduler_options: Any) -> list[Any]:
        """Compute `refs`, and return their results to the calling process."""
        if not refs:
            return []
        keys, scheduler = [ref.key for ref in refs], get_scheduler(cls=da.Array)
        return list(scheduler(cull(self._tasks, keys)[0], keys, **scheduler_options))

    def persist(self, refs: Sequence[Ref]) -> Tasks:
        """Start computing `refs`, and return graph entries that hold their results.

        On a cluster, the results stay on the workers while the entries are referenced,
        and Dask recomputes them if a worker is lost.
        """
        results = self.compute(refs, sync=False)
        return {
            ref.key: result
            if isinstance(result, TaskRef)
            else DataNode(ref.key, result)
            for ref, result in zip(refs, results, strict=True)
        }

    def cache_results(self, refs: Sequence[Ref]) -> None:
        """Compute `refs` together, and keep the results for the graph's lifetime."""
        self.include_tasks(self.persist(refs))

    def is_on_cluster(self, ref: Ref) -> bool:
        """Return whether `ref` is a future, as a persisted collection's chunks are."""
        return isinstance(self._tasks[ref.key], TaskRef)

    def get_dependencies(self, refs: Sequence[Ref]) -> Dependencies:
        """Return the tasks that `refs` need, excluding constants and futures."""
        tasks, dependencies = cull(self._tasks, [ref.key for ref in refs])
        task_keys = {
            key
            for key, task in tasks.items()
            if isinstance(task, Task)
            or dask.core.istask(task)
            or set(dependencies[key]) - {key}
        }
        return {key: task_keys.intersection(dependencies[key]) for key in task_keys}

    def fuse_tasks(self, ref: Ref, boundary_keys: Container[Any]) -> Ref:
        """Fuse `ref` and its dependencies, up to `boundary_keys`, into one task."""
        fused_keys = find_reachable(
            self.get_dependencies([ref]), [ref.key], boundary_keys
        )
        tasks, dependencies = cull(self._tasks, [ref.key])
        inputs = list(
            {other for key in fused_keys for other in dependencies[key]} - fused_keys
        )
        # A function is opaque to Dask, so it can't schedule these tasks separately.
        fused_function = partial(
            _run_inline, {k: tasks[k] for k in fused_keys}, ref.key, inputs
        )
        return self.add_task(fused_function, *map(TaskRef, inputs))


def has_cluster() -> bool:
    """Return whether the current scheduler is that of a `distributed.Client`."""
    return hasattr(getattr(get_scheduler(cls=da.Array), "__self__", None), "scheduler")


def find_reachable(
    dependencies: Dependencies, keys: Iterable[Any], stop_keys: Container[Any] = ()
) -> set[Any]:
    """Return `keys` and their transitive dependencies, stopping before `stop_keys`."""
    reachable, pending = set(), list(keys)
    while pending:
        if (
            (key := pending.pop()) in dependencies
            and key not in reachable
            and key not in stop_keys
        ):
            reachable.add(key)
            pending += dependencies[key]
    return reachable


def _run_inline(tasks: Tasks, output_key: Any, inputs: list[Any], *values: Any) -> Any:
    return dask.core.get(
        tasks, output_key, cache=dict(zip(inputs, values, strict=True))
    )
