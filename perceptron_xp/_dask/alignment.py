"""Row alignment: ensuring that each row of `X` gets its own label and weight.

The row order of a Dask collection may differ between computations. So if `X`, `y` and
the weights derive from the same tasks, each chunk of them is computed from one result
of those tasks. Otherwise each must be deterministic: it has no expression that may
reorder rows, and two computations of it agree.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
from dask.task_spec import TaskRef

from .._utils.array_api import HostArray, is_sparse, to_host
from .._utils.validation import as_host_array, as_matrix
from .blocks import CollectionBlocks
from .graph import Dependencies, Ref, TaskGraph, find_reachable

_SHUFFLE = re.compile(r"(shuffle-partition|shuffle-transfer|hash-join-transfer)-\w+")
"""The names of DataFrame shuffle tasks, as they appear in an array derived from one.

A match can only reject a collection. One without a match is still tested for
determinism.
"""


@dataclass(frozen=True)
class RowAlignment:
    """How to compute a chunk of `X` so that it stays aligned with its labels."""

    requires_joint_compute: bool
    """Whether the labels must be recomputed with their rows in every epoch."""
    inputs: set[Any]
    """The keys that are not fused: those that X shares with y or the weights, and those
    that don't depend on a shared key."""

    def fuse_if_needed(self, graph: TaskGraph, ref: Ref) -> Ref:
        """Return `ref`, fused into one task on top of the shared ones if necessary.

        A cluster could otherwise combine a stale `y` with a recomputed `X`.
        """
        return (
            graph.fuse_tasks(ref, self.inputs) if self.requires_joint_compute else ref
        )


def plan_row_alignment(
    graph: TaskGraph,
    lazy_blocks: dict[str, CollectionBlocks],
    in_memory_names: list[str],
) -> RowAlignment:
    """Decide how to compute the Dask inputs so that their rows are aligned.

    Results that all chunks need, such as a column mean, are computed now and cached in
    `graph`. They would otherwise be recomputed for each chunk in each epoch.

    Parameters
    ----------
    graph : TaskGraph
        The tasks of the Dask inputs.
    lazy_blocks : dict
        The blocks of those of "X", "y" and "sample_weight" that are Dask collections.
    in_memory_names : list of str
        The names of the other inputs.

    Raises
    ------
    ValueError
        If one input's row order may change independently of another's.
    """
    dependencies = graph.get_dependencies(
        [ref for blocks in lazy_blocks.values() for ref in blocks.flat_refs]
    )
    keys = {
        name: [ref.key for ref in blocks.flat_refs]
        for name, blocks in lazy_blocks.items()
    }
    task_keys = {
        name: find_reachable(dependencies, own_keys) for name, own_keys in keys.items()
    }
    shuffles = [
        _find_shuffles(task_keys[name]) | lazy_blocks[name].reordered_by
        for name in lazy_blocks
    ]
    shuffles += [set() for _ in in_memory_names]
    if any(names != shuffles[0] for names in shuffles):
        raise _make_alignment_error(
            [*lazy_blocks, *in_memory_names],
            "comes from a shuffle, merge or sort of its own",
        )

    cached_keys = _find_common_tasks(dependencies, lazy_blocks)
    target_names = [name for name in lazy_blocks if name != "X"]
    shared = {
        name: task_keys[name] & task_keys.get("X", set()) for name in target_names
    }
    is_related = bool(target_names) and not in_memory_names and all(shared.values())
    # If only one of two inputs came from a cached result, the other could be reordered
    # without it.
    is_joint = is_related and all(
        shared[name] & find_reachable(dependencies, keys[name], cached_keys)
        == shared[name] & find_reachable(dependencies, keys["X"], cached_keys)
        for name in target_names
    )
    nondeterminism_error = _make_alignment_error(
        [*lazy_blocks, *in_memory_names], "changes from one computation to the next"
    )
    named_refs = [
        (name, ref) for name in target_names for ref in lazy_blocks[name].flat_refs
    ]
    if not is_joint and (shuffles[0] or not _is_deterministic(graph, named_refs)):
        if not is_related:
            raise nondeterminism_error
        cached_keys = {key for own_keys in keys.values() for key in own_keys}
    graph.cache_results(list(map(TaskRef, cached_keys)))
    # Testing all of X would read it twice, so only its first chunk is tested.
    if (
        not is_joint
        and "X" in lazy_blocks
        and not _is_deterministic(graph, _get_first_chunk(lazy_blocks["X"]))
    ):
        raise nondeterminism_error
    return RowAlignment(
        is_joint,
        dependencies.keys()
        - _find_dependents(dependencies, shared.values(), cached_keys),
    )


def _find_dependents(
    dependencies: Dependencies, sources: Iterable[set[Any]], cached_keys: set[Any]
) -> set[Any]:
    """Return the other keys that depend on `sources`, except through `cached_keys`."""
    dependents: Dependencies = {key: set() for key in dependencies}
    for key, direct_keys in dependencies.items():
        for dependency in direct_keys:
            dependents[dependency].add(key)
    shared = set[Any]().union(*sources)
    return find_reachable(dependents, shared, cached_keys) - shared


def _find_shuffles(keys: set[Any]) -> set[str]:
    names = {str(key[0] if isinstance(key, tuple) else key) for key in keys}
    return {match[0] for name in names if (match := _SHUFFLE.search(name))}


def _find_common_tasks(
    dependencies: Dependencies, lazy_blocks: dict[str, CollectionBlocks]
) -> set[Any]:
    """Return the most downstream keys that both the first and last chunk need."""
    if "X" not in lazy_blocks or len(lazy_blocks["X"].refs) < 2:
        return set()
    ends: dict[Any, set[int]] = defaultdict(set)
    for end in (0, -1):
        for blocks in lazy_blocks.values():
            for ref in blocks.refs[end]:
                ends[ref.key].add(end)
    common = set()
    for key in reversed(list(TopologicalSorter(dependencies).static_order())):
        if len(ends[key]) == 2:
            common.add(key)
        else:
            for dependency in dependencies[key]:
                ends[dependency] |= ends[key]
    return common


def _is_deterministic(graph: TaskGraph, named_refs: list[tuple[str, Ref]]) -> bool:
    """Return whether two computations of `named_refs` give the same values."""
    named_refs = [
        named_ref for named_ref in named_refs if graph.get_dependencies([named_ref[1]])
    ]

    def compute_checksums() -> list[int]:
        branch = graph.create_branch()
        return branch.compute(
            [
                branch.add_task(_compute_block_checksum, *named_ref)
                for named_ref in named_refs
            ]
        )

    return compute_checksums() == compute_checksums()


def _get_first_chunk(X: CollectionBlocks) -> list[tuple[str, Ref]]:
    nonempty = (refs for refs, size in zip(X.refs, X.sizes, strict=True) if size != 0)
    return [("X", ref) for ref in next(nonempty, [])]


def _compute_block_checksum(name: str, block: Any) -> int:
    return compute_checksum(
        as_matrix(block) if name == "X" else as_host_array(block, name)
    )


def compute_checksum(*arrays: Any) -> int:
    """Return an order-sensitive CRC-32 of the values of `arrays`."""
    checksum = 0
    for array in arrays:
        if is_sparse(array):
            values: HostArray = np.array(
                compute_checksum(array.data, array.indices, array.indptr)
            )
        elif (values := to_host(array)).dtype.kind in "OT":
            values = np.frombuffer(repr(values.tolist()).encode(), np.uint8)
        checksum = zlib.crc32(np.ravel(values).view(np.uint8).data, checksum)
    return checksum


def _make_alignment_error(names: list[str], reason: str) -> ValueError:
    return ValueError(
        f"The rows of {' and '.join(sorted(names))} can't be aligned, because one "
        f"of them {reason}, and so has no fixed order. Pass columns of one lazy "
        "collection, as in fit(F[columns], F.y), or call F = F.persist() before you "
        "select them from it."
    )
