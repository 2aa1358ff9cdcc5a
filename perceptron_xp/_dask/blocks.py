"""Dask arrays and DataFrames as blocks of one task graph, with common tasks shared.

If optimized separately, `F[columns]` and `F.y` would each duplicate the tasks of `F`.
"""

# mypy: allow-untyped-calls
# (Dask annotates only some of its functions.)

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import array_api_compat as compat
import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import TaskRef

from .._utils.array_api import HostArray, is_non_numpy_array, is_sparse
from .._utils.dataframes import is_dataframe
from .._utils.labels import as_label_vector
from .._utils.validation import as_matrix
from .graph import Ref, TaskGraph

# Dask's DataFrame expression types are private, so these are allowlists of their names.
# A type that is new, renamed or from another library is treated as unsafe.
_DETERMINISTIC = {"Elemwise", "Filter", "FromGraph", "FromPandas", "ReadParquet"}
"""Expressions whose rows are deterministic, unless they call a user's function."""
_ORDER_PRESERVING = {
    "Blockwise",
    "BroadcastJoin",
    "CreateOverlappingPartitions",
    "CumulativeFinalize",
    "DelayedsExpr",
    "GroupByCumulativeFinalizer",
    "IO",
    "Partitions",
    "Repartition",
    "ResolveOverlappingDivisions",
    "SeriesQuantile",
    "StackPartition",
    "TreeReduce",
    "_DelayedExpr",
}
"""Expressions whose row order doesn't depend on which task finishes first."""


@dataclass
class CollectionBlocks:
    """The blocks of a Dask collection, grouped into row chunks."""

    refs: list[list[Ref]]
    """For each row chunk, its column blocks."""
    sizes: list[Any]
    """The number of rows in each chunk, or NaN where it is unknown."""
    reordered_by: frozenset[str] = frozenset()
    """The names of a DataFrame's expressions that are not known to preserve order."""

    @property
    def flat_refs(self) -> list[Ref]:
        return [ref for row in self.refs for ref in row]


def add_collections(
    graph: TaskGraph, collections: dict[str, Any]
) -> dict[str, CollectionBlocks]:
    """Add the tasks of `collections` to `graph`, and return their blocks by name."""
    for name, collection in collections.items():
        _check_collection_type(collection, name)
    blocks_by_name = {
        n: get_array_blocks(v)
        for n, v in collections.items()
        if isinstance(v, da.Array)
    }
    arrays = [
        collection
        for collection in collections.values()
        if isinstance(collection, da.Array)
    ]
    if arrays:
        merged = HighLevelGraph.merge(*(array.__dask_graph__() for array in arrays))
        keys = [array.__dask_keys__() for array in arrays]
        graph.include_tasks(dict(da.Array.__dask_optimize__(merged, keys)))
        # Optimization drops a persisted array's futures, which keep its chunks alive.
        for layer in merged.layers.values():
            if layer.is_materialized():
                graph.include_tasks(
                    {k: v for k, v in layer.items() if isinstance(v, TaskRef)}
                )
    frames = {name: v for name, v in collections.items() if not isinstance(v, da.Array)}
    can_optimize = not _has_shared_reordering(list(frames.values()))
    for name, frame in frames.items():
        partitions = frame.to_delayed(optimize_graph=can_optimize)
        graph.include_tasks(dict(partitions[0].dask))  # they all have the same graph
        refs = [[TaskRef(partition.key)] for partition in partitions]
        blocks_by_name[name] = CollectionBlocks(
            refs, [math.nan] * len(partitions), _find_reordering_expressions(frame)
        )
    return blocks_by_name


def _check_collection_type(collection: Any, name: str) -> None:
    if hasattr(type(collection), "to_dask_array"):
        return
    if not isinstance(collection, da.Array):
        raise TypeError(
            f"{name} is a lazy {type(collection).__name__}, but of Dask's collections "
            "only arrays, DataFrames and Series are supported. Convert it with "
            f"dask.array.from_delayed, or with {name}.data if it is from xarray."
        )
    if collection.ndim == 0 or (name == "X" and collection.ndim != 2):
        raise_shape_error = as_matrix if name == "X" else as_label_vector
        raise_shape_error(make_shape_placeholder(collection.shape))


def get_array_blocks(collection: Any) -> CollectionBlocks:
    """Return the blocks of a Dask array."""
    keys = np.ndindex(collection.numblocks)
    refs = [TaskRef((collection.name, *index)) for index in keys]
    width = len(refs) // collection.numblocks[0]
    rows = [refs[i : i + width] for i in range(0, len(refs), width)]
    return CollectionBlocks(rows, list(collection.chunks[0]))


def _has_shared_reordering(frames: list[Any]) -> bool:
    """Return whether two of `frames` share an expression that may reorder rows."""
    use_counts = Counter(
        name
        for frame in frames
        for name in {
            e._name for e in frame.expr.walk() if not _is_deterministic_expression(e)
        }
    )
    return any(count > 1 for count in use_counts.values())


def _is_deterministic_expression(expression: Any) -> bool:
    calls_function = any(
        callable(x) and not isinstance(x, type) for x in expression.operands
    )
    return _is_known_expression(expression, _DETERMINISTIC) and not calls_function


def _find_reordering_expressions(frame: Any) -> frozenset[str]:
    expressions = frame.expr.lower_completely().walk()
    return frozenset(
        expression._name
        for expression in expressions
        if not _is_known_expression(expression, _ORDER_PRESERVING)
    )


def _is_known_expression(expression: Any, type_names: set[str]) -> bool:
    expression_type = type(expression)
    return expression_type.__module__.startswith("dask.") and any(
        base.__name__ in type_names for base in expression_type.__mro__
    )


def compute_chunk_sizes(
    graph: TaskGraph, collections: Sequence[CollectionBlocks]
) -> None:
    """Fill in the unknown `sizes` of `collections`, in a single computation."""
    graph = graph.create_branch()
    unknown = [
        (blocks, i)
        for blocks in collections
        for i, size in enumerate(blocks.sizes)
        if math.isnan(size)
    ]
    counts = [graph.add_task(_count_rows, blocks.refs[i][0]) for blocks, i in unknown]
    for (blocks, i), size in zip(unknown, graph.compute(counts), strict=True):
        blocks.sizes[i] = size


def make_empty_chunk(X: Any) -> Any:
    """Return a chunk of `X` with no rows. A DataFrame's columns may have any dtype."""
    _check_collection_type(X, "X")
    meta = X._meta  # Dask's documented placeholder for a chunk
    if not isinstance(X, da.Array):
        if not is_dataframe(meta):
            as_matrix(meta)  # raises for a Series
        return meta
    if math.isnan(width := X.shape[1]):
        width = X.copy().compute_chunk_sizes().shape[1]
    if is_sparse(meta):
        return type(meta)((0, width), dtype=X.dtype)
    if not is_non_numpy_array(meta):
        return np.empty((0, width), X.dtype)
    xp = compat.array_namespace(as_matrix(meta))
    return xp.empty((0, width), dtype=meta.dtype, device=compat.device(meta))


def make_shape_placeholder(shape: Sequence[Any]) -> HostArray:
    """Return a zero-stride array of `shape` for validation. Unknown sizes become 0."""
    known_shape = [
        int(size) if isinstance(size, int | np.integer) else 0 for size in shape
    ]
    return np.broadcast_to(0.0, known_shape)


def _count_rows(block: Any) -> int:
    return int(block.shape[0])
