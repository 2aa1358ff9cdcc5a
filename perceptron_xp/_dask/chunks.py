"""A Dask `X` as row chunks, each with the matching part of `y` and `sample_weight`.

Rows that are sorted by class can also be repartitioned, to mix the classes.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import array_api_compat as compat
import numpy as np
from dask.task_spec import List

from .._fitting.dataset import concatenate_batches, copy_selected_rows
from .._utils.array_api import (
    Array,
    HostArray,
    is_dask_collection,
    is_sparse,
    to_dense_host,
)
from .._utils.labels import as_label_vector, concatenate_labels
from .._utils.validation import (
    RowError,
    as_host_array,
    as_matrix,
    as_sample_weight,
    check_length,
)
from .alignment import RowAlignment, plan_row_alignment
from .blocks import (
    CollectionBlocks,
    add_collections,
    compute_chunk_sizes,
    make_shape_placeholder,
)
from .graph import Ref, TaskGraph

_MAX_GROUP_CHUNKS = 16
"""The maximum number of chunks that `repartition_rows` interleaves with each other."""
_SKEW_THRESHOLD = 0.1
"""The fraction of rows, beyond sampling noise, that must be in the wrong chunk for
equal class proportions before the rows are repartitioned."""


class RowChunks:
    """The non-empty row chunks of `X`.

    Parameters
    ----------
    X : Dask array or DataFrame
    y, sample_weight : Dask collection or array-like
        Their chunks needn't match those of `X`. `sample_weight` may be None.

    Attributes
    ----------
    graph : TaskGraph
        The tasks of all three inputs.
    X : list of Ref
        Each chunk, with its column blocks concatenated.
    sizes, starts : list of int
        The number of rows in each chunk, and the index of its first row.
    alignment : RowAlignment
        How to compute a chunk so that its rows match its labels.
    """

    def __init__(self, X: Any, y: Any, sample_weight: Any) -> None:
        self.graph = graph = TaskGraph()
        inputs = {"X": X, "y": y, "sample_weight": sample_weight}
        lazy_blocks, self.alignment = _read_collections(graph, inputs)
        nonempty = np.flatnonzero(lazy_blocks["X"].sizes).tolist()
        self.sizes: list[int] = [lazy_blocks["X"].sizes[i] for i in nonempty]
        self.starts: list[int] = np.cumsum([0, *self.sizes])[:-1].tolist()
        self.X = [
            blocks[0] if len(blocks) == 1 else graph.add_task(join_columns, *blocks)
            for blocks in (lazy_blocks["X"].refs[i] for i in nonempty)
        ]
        self._inputs, self._lazy_blocks = inputs, lazy_blocks

    def get_label_and_weight_refs(self) -> list[tuple[Ref, Ref | None]]:
        """Return references to each chunk's labels and weights, as NumPy arrays."""
        (_, y, sample_weight), n_rows = self._inputs.values(), sum(self.sizes)
        if "y" in self._lazy_blocks:
            labels = self._align_chunks("y")
        else:
            check_length(vector := as_label_vector(y), "y", n_rows)
            labels = self._split_array(vector)
        if "sample_weight" in self._lazy_blocks:
            return list(zip(labels, self._align_chunks("sample_weight"), strict=True))
        if (weights := as_sample_weight(sample_weight, n_rows)) is None:
            return [(ref, None) for ref in labels]
        return list(zip(labels, self._split_array(weights), strict=True))

    def _split_array(self, values: HostArray) -> list[Ref]:
        parts = zip(self.starts, self.sizes, strict=True)
        return [
            self.graph.add_constant(values[start : start + size])
            for start, size in parts
        ]

    def _align_chunks(self, name: str) -> list[Ref]:
        """Rechunk the Dask input called `name` to the row chunks of `X`."""
        refs, sizes = self._lazy_blocks[name].refs, self._lazy_blocks[name].sizes
        placeholder = make_shape_placeholder(
            (sum(sizes), *self._inputs[name].shape[1:])
        )
        check_length(
            as_label_vector(placeholder) if name == "y" else placeholder,
            name,
            sum(self.sizes),
        )
        edges, parts = np.cumsum([0, *sizes]), []
        for start, size in zip(self.starts, self.sizes, strict=True):
            first, last = np.searchsorted(edges, [start, start + size - 1], "right") - 1
            nonempty = [i for i in range(first, last + 1) if sizes[i]]
            rows = slice(int(start - edges[first]), int(start - edges[first]) + size)
            pieces, lengths = (
                [refs[i][0] for i in nonempty],
                [sizes[i] for i in nonempty],
            )
            parts.append(self.graph.add_task(_slice_rows, name, rows, lengths, *pieces))
        return parts


def compute_collections(X: Any, y: Any, sample_weight: Any = None) -> list[Any]:
    """Return `[X, y, sample_weight]`, with the Dask collections computed together."""
    graph, inputs = TaskGraph(), {"X": X, "y": y, "sample_weight": sample_weight}
    lazy_blocks, _ = _read_collections(graph, inputs)
    chunk_refs = {
        name: [graph.add_task(_to_host_block, name, *row) for row in blocks.refs]
        for name, blocks in lazy_blocks.items()
    }
    results = iter(graph.compute([ref for refs in chunk_refs.values() for ref in refs]))
    for name, refs in chunk_refs.items():
        inputs[name] = concatenate_labels([next(results) for _ in refs])
    return list(inputs.values())


def _read_collections(
    graph: TaskGraph, inputs: dict[str, Any]
) -> tuple[dict[str, CollectionBlocks], RowAlignment]:
    weights = inputs["sample_weight"]
    if weights is None or np.isscalar(weights) or getattr(weights, "ndim", 1) == 0:
        inputs = {"X": inputs["X"], "y": inputs["y"]}
    lazy_blocks = add_collections(
        graph, {name: v for name, v in inputs.items() if is_dask_collection(v)}
    )
    alignment = plan_row_alignment(
        graph, lazy_blocks, [name for name in inputs if name not in lazy_blocks]
    )
    compute_chunk_sizes(graph, list(lazy_blocks.values()))
    return lazy_blocks, alignment


def check_chunk_shape(
    name: str, actual_shape: tuple[int, ...], declared_shape: tuple[int, ...]
) -> None:
    """Raise ValueError unless a computed chunk has the shape its array declares."""
    if actual_shape != declared_shape:
        raise ValueError(
            f"{name} declares a chunk of shape {declared_shape}, but the computed "
            f"chunk has shape {actual_shape}. Correct the `chunks` or `shape` that "
            f"{name} was built with or, if it changes from one computation to the "
            "next, persist it."
        )


@contextmanager
def offset_error_rows(start: int) -> Iterator[None]:
    """Add `start` to the row index in any error that is raised about a chunk."""
    try:
        yield
    except RowError as error:
        raise error.with_row_offset(start) from None
    except ValueError as error:
        row_pattern = re.compile(r"(?<= at row )\d+")
        error.args = (
            row_pattern.sub(lambda match: str(start + int(match[0])), str(error)),
        )
        raise


def join_columns(*blocks: Any) -> Array:
    """Concatenate the column blocks of one row chunk."""
    if len(blocks) == 1:
        return blocks[0]
    parts = [as_matrix(block) for block in blocks]
    if any(map(is_sparse, parts)):
        from scipy import sparse

        return sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")
    return compat.array_namespace(*parts).concat(parts, axis=1)


def _to_host_block(name: str, *blocks: Any) -> HostArray:
    if name != "X":
        return np.hstack([as_host_array(block, name) for block in blocks])
    return to_dense_host(as_matrix(join_columns(*blocks)))


def _slice_rows(name: str, rows: slice, lengths: list[int], *blocks: Any) -> HostArray:
    parts = [as_host_array(block, name) for block in blocks]
    for part, length in zip(parts, lengths, strict=True):
        check_chunk_shape(name, part.shape[:1], (length,))
    return (parts[0] if len(parts) == 1 else concatenate_labels(parts))[rows]


def has_class_skew(
    counts: Sequence[HostArray], class_indices: HostArray, class_totals: HostArray
) -> bool:
    """Return whether class proportions differ between chunks beyond the threshold.

    Parameters
    ----------
    counts : sequence of ndarray
        For each chunk, the row count of each class that it contains.
    class_indices : ndarray
        The class of each element of the concatenated `counts`.
    class_totals : ndarray
        The row count of each class in all chunks.
    """
    if not (n_rows := class_totals.sum()):
        return False
    sizes = np.array([part.sum() for part in counts])
    expected_counts = np.repeat(sizes, list(map(len, counts))) * (
        class_totals[class_indices] / n_rows
    )
    surplus = np.maximum(np.concatenate(counts) - expected_counts, 0).sum()
    sampling_noise = np.sqrt(sizes * len(class_totals)).sum() / 2
    return bool(surplus > sampling_noise + _SKEW_THRESHOLD * n_rows)


def repartition_rows(
    graph: TaskGraph, batch_refs: list[Ref], sizes: HostArray
) -> tuple[list[Ref], HostArray]:
    """Interleave the rows of distant chunks, for data that is sorted by class.

    Shuffling within each chunk would train on one class at a time. Chunks from across
    the data are therefore grouped, and each group is split round-robin into as many new
    chunks. That may read a chunk once for each new chunk of its group, so it is done
    only if `has_class_skew`.

    Parameters
    ----------
    graph : TaskGraph
        The graph to which the new tasks are added.
    batch_refs : list of Ref
        The `TrainingBatch` of each chunk.
    sizes : ndarray
        The number of selected rows in each batch. Other rows are dropped.

    Returns
    -------
    batch_refs, sizes
        The same for the new chunks.
    """
    nonempty = np.flatnonzero(sizes)
    n_groups = -(-len(nonempty) // _MAX_GROUP_CHUNKS)
    new_refs, new_sizes = [], []
    for group in (nonempty[first::n_groups].tolist() for first in range(n_groups)):
        for offset in range(len(group)):
            stride = slice(offset, None, len(group))
            counts = {chunk: len(range(sizes[chunk])[stride]) for chunk in group}
            if source_chunks := [chunk for chunk in group if counts[chunk]]:
                parts = [
                    graph.add_task(copy_selected_rows, batch_refs[chunk], stride)
                    for chunk in source_chunks
                ]
                new_refs.append(graph.add_task(concatenate_batches, List(*parts)))
                new_sizes.append(sum(counts.values()))
    return new_refs, np.array(new_sizes)
