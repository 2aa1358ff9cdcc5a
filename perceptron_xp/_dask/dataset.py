"""Dask collections as training data. Rows, labels and weights stay on the workers.

The three classes implement the interfaces of `_fitting/dataset.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from .._core.moments import Moments
from .._core.sampling import ChunkSchedule, RandomStream
from .._core.weights import WeightState
from .._engines import EnginePolicy
from .._engines.base import Targets, Trainer, TrainingBatch
from .._fitted_model import TrainingState, encode_input
from .._fitting.dataset import concatenate_batches, copy_to_host
from .._fitting.moments import accumulate_batch_moments
from .._fitting.plan import TrainingPlan
from .._fitting.targets import TargetEncoder, count_labels
from .._preprocessing.encoding import encode_features, match_table_columns
from .._preprocessing.schema import TableSchema
from .._preprocessing.schema_inference import (
    ChunkedTable,
    SchemaOptions,
    infer_schema_from_chunks,
)
from .._preprocessing.table import Table, convert_dataframe
from .._utils.array_api import (
    Array,
    ArrayContext,
    DType,
    HostArray,
    call_on_device,
    get_array_context,
)
from .._utils.dataframes import is_dataframe
from .._utils.labels import (
    MAX_CLASSES,
    EncodedLabels,
    check_model_size,
    concatenate_labels,
    encode_labels,
)
from .._utils.validation import (
    NonFiniteValueError,
    as_matrix,
    as_sample_weight,
    check_finite,
    check_not_empty,
)
from .alignment import compute_checksum
from .blocks import make_empty_chunk, make_shape_placeholder
from .chunks import (
    RowChunks,
    check_chunk_shape,
    has_class_skew,
    offset_error_rows,
    repartition_rows,
)
from .graph import Ref, TaskGraph, has_cluster
from .trainers import ChunkTrainer, SequentialTrainer, WorkerConfig, split_into_windows

_MAX_LOCAL_CACHE_BYTES = 2**32


class DaskSource(NamedTuple):
    """A `DataSource` whose `X` is a Dask array or DataFrame."""

    X: Any
    y: Any
    sample_weight: Any = None
    trainer_type: type[ChunkTrainer] = SequentialTrainer

    def load_data(
        self, previous: TrainingState | None, options: SchemaOptions
    ) -> "_LabeledChunks":
        """Read the labels, and add the encoding of X to the graph."""
        empty_chunk = make_empty_chunk(self.X)
        schema = previous.schema if previous else None
        if previous:  # wrong columns are reported before anything is computed
            matrix = encode_input(empty_chunk, schema, previous.n_features)
        chunks = RowChunks(self.X, self.y, self.sample_weight)
        if schema or not previous:
            schema = _infer_schema(chunks, empty_chunk, options, schema)
            matrix = encode_features(schema, empty_chunk)
        n_features = int(matrix.shape[1])
        check_not_empty(make_shape_placeholder((sum(chunks.sizes), n_features)))

        graph, feature_refs = chunks.graph, chunks.X
        if schema and (is_dataframe(empty_chunk) or not schema.is_numeric):
            schema_ref = graph.add_constant(schema)
            feature_refs = [
                graph.add_task(_encode_chunk, schema_ref, ref, start)
                for ref, start in zip(chunks.X, chunks.starts, strict=True)
            ]
        label_inputs = chunks.get_label_and_weight_refs()
        label_refs = [
            graph.add_task(_read_labels, *refs, start, size, n_features)
            for refs, start, size in zip(
                label_inputs, chunks.starts, chunks.sizes, strict=True
            )
        ]
        label_graph = graph.create_branch()
        label_graph.cache_results(label_refs)
        summaries = _compute_each(label_graph, _count_labels, label_refs)
        chunk_labels, chunk_counts = zip(*summaries, strict=True)
        unique_labels, codes = encode_labels(concatenate_labels(chunk_labels))
        counts = np.zeros(len(unique_labels), np.int64)
        np.add.at(counts, codes, np.concatenate(chunk_counts))
        layout = _ChunkLayout(
            chunks,
            feature_refs,
            matrix,
            get_array_context(empty_chunk),
            has_class_skew(chunk_counts, codes, counts),
            self.trainer_type,
        )
        return _LabeledChunks(
            layout, schema, unique_labels, counts, label_graph, label_refs
        )


class _ChunkLayout(NamedTuple):
    """What all datasets that derive from one `DaskSource` have in common."""

    chunks: RowChunks
    feature_refs: list[Ref]
    """Each chunk of X, encoded."""
    matrix: Array
    context: ArrayContext
    has_class_skew: bool
    trainer_type: type[ChunkTrainer]


class _ChunkLabels(NamedTuple):
    """One chunk's labels and weights. A tuple, so that Dask can measure its size."""

    labels: EncodedLabels
    sample_weight: HostArray | None


class _LabeledChunks(NamedTuple):
    layout: _ChunkLayout
    schema: TableSchema | None
    unique_labels: HostArray
    label_counts: HostArray
    label_graph: TaskGraph
    """It keeps the results of `label_refs` on the workers while this object lives."""
    label_refs: list[Ref]

    @property
    def matrix(self) -> Array:
        return self.layout.matrix

    @property
    def n_rows(self) -> int:
        return sum(self.layout.chunks.sizes)

    def count_labels(self) -> HostArray:
        return self.label_counts

    def encode_targets(self, encoder: TargetEncoder) -> "DaskDataset":
        chunks, n_features = self.layout.chunks, int(self.matrix.shape[1])
        graph = chunks.graph.create_branch()
        encoder_ref = chunks.graph.add_constant(encoder)
        target_refs = [
            chunks.graph.add_task(_encode_targets, encoder_ref, ref)
            for ref in self.label_refs
        ]
        persisted = self.label_graph.persist(target_refs)
        self.label_graph.include_tasks(persisted)
        sizes = _compute_each(self.label_graph, _count_selected_rows, target_refs)
        if not chunks.alignment.requires_joint_compute:
            graph.include_tasks(persisted)
        batch_refs = [
            graph.add_task(_make_batch, *inputs, n_features)
            for inputs in zip(self.layout.feature_refs, target_refs, sizes, strict=True)
        ]
        batch_refs = [chunks.alignment.fuse_if_needed(graph, r) for r in batch_refs]
        return DaskDataset(
            self.layout, graph, batch_refs, target_refs, np.array(sizes, np.int64)
        )


@dataclass(frozen=True, eq=False)
class DaskDataset:
    """A `Dataset` with one `TrainingBatch` in a task graph for each chunk of rows."""

    layout: _ChunkLayout
    graph: TaskGraph
    batch_refs: list[Ref]
    target_refs: list[Ref] | None
    """The batches' targets, if they can be computed without X."""
    sizes: HostArray
    """The number of selected rows in each batch."""
    copied_row_bytes: int = 0
    """The size of a row, if the batches are computed copies of X's chunks."""
    row_indices: HostArray | None = None
    """The rows that `select_rows` selected. None means all of nonzero step size."""

    @property
    def matrix(self) -> Array:
        return self.layout.matrix

    @property
    def context(self) -> ArrayContext:
        return self.layout.context

    @property
    def size(self) -> int:
        return int(self.sizes.sum())

    def check_finite(self) -> None:
        refs, starts = self.layout.feature_refs, self.layout.chunks.starts
        for error in _compute_each(self.graph, _find_non_finite, refs, starts):
            if error:
                raise error

    def get_targets(self) -> Targets:
        """As in `Dataset`. From now on, a chunk that changes raises an error."""
        if self.layout.chunks.alignment.requires_joint_compute:
            results = _compute_each(
                self.graph, _get_checksummed_targets, self.batch_refs
            )
            parts, checksums = zip(*results, strict=True)
            # In place, because the caller goes on to select rows of this dataset.
            self.batch_refs[:] = [
                self.graph.add_task(_check_unchanged, *pair)
                for pair in zip(self.batch_refs, checksums, strict=True)
            ]
        elif self.target_refs is None:
            parts = tuple(_compute_each(self.graph, _get_targets, self.batch_refs))
        else:
            parts = tuple(self.graph.compute(self.target_refs))
        step_sizes = np.concatenate([p.get_step_sizes(slice(None)) for p in parts])
        labels = np.concatenate([part.labels for part in parts])
        rows = self.row_indices
        rows = np.flatnonzero(step_sizes) if rows is None else rows
        return Targets(labels, step_sizes, rows)

    def select_rows(self, row_indices: HostArray) -> Self:
        graph, starts = self.graph.create_branch(), self.layout.chunks.starts
        parts = np.split(row_indices, np.searchsorted(row_indices, starts[1:]))
        index_refs = [
            graph.add_constant(part - start)
            for part, start in zip(parts, starts, strict=True)
        ]
        graph.cache_results(index_refs)
        batch_refs = [
            graph.add_task(_select_rows, *refs)
            for refs in zip(self.batch_refs, index_refs, strict=True)
        ]
        sizes = np.array(list(map(len, parts)))
        selected = replace(self, graph=graph, batch_refs=batch_refs, sizes=sizes)
        return replace(selected, row_indices=row_indices)

    def copy_rows(self, positions: HostArray) -> TrainingBatch:
        graph, starts = self.graph.create_branch(), self.sizes.cumsum() - self.sizes
        parts = np.split(positions, np.searchsorted(positions, starts[1:]))
        refs = [
            graph.add_task(_copy_rows, ref, graph.add_constant(part - start))
            for ref, part, start in zip(self.batch_refs, parts, starts, strict=True)
            if len(part)
        ]
        return concatenate_batches(graph.compute(refs))

    def transform_batches(
        self, transform: Callable[[TrainingBatch], TrainingBatch], row_bytes: int = 0
    ) -> Self:
        graph = self.graph.create_branch()
        function_ref = graph.add_constant(transform)
        return replace(
            self,
            graph=graph,
            batch_refs=[
                graph.add_task(_call_on_batch, function_ref, ref)
                for ref in self.batch_refs
            ],
            target_refs=None,
            copied_row_bytes=row_bytes or self.copied_row_bytes,
        )

    def map_batches[T](self, function: Callable[[TrainingBatch], T]) -> list[T]:
        graph = self.graph.create_branch()
        function_ref = graph.add_constant(function)
        refs = [self.batch_refs[i] for i in np.flatnonzero(self.sizes)]
        return graph.compute(
            [graph.add_task(_call_on_batch, function_ref, ref) for ref in refs]
        )

    def get_resident_batch(self) -> None:
        return None

    def cache_batches(
        self, transform: Callable[[TrainingBatch], TrainingBatch], row_bytes: int
    ) -> Self | None:
        n_bytes = sum(self.layout.chunks.sizes) * row_bytes
        if n_bytes > _MAX_LOCAL_CACHE_BYTES and not has_cluster():  # which can spill
            return None
        dataset = self.transform_batches(transform, row_bytes)
        dataset.graph.cache_results(dataset.batch_refs)
        return dataset

    def accumulate_moments(
        self, policy: EnginePolicy, dtype: DType, moments: Moments
    ) -> Moments:
        chunk_indices = np.flatnonzero(self.sizes).tolist()
        for window in split_into_windows(chunk_indices, self._estimate_load_bytes()):
            graph = self.graph.create_branch()
            ref: Any = graph.add_constant(moments)
            for batch_ref in (self.batch_refs[i] for i in window):
                ref = graph.add_task(_accumulate_moments, policy, batch_ref, dtype, ref)
            [moments] = graph.compute([ref])
        return moments

    def get_workload(self, n_classes: int, max_epochs: int) -> None:
        return None

    def create_schedule(
        self, sampling: str, random_stream: RandomStream
    ) -> tuple[Self, ChunkSchedule]:
        dataset = self
        if self.layout.has_class_skew and sampling != "cyclic":
            graph = self.graph.create_branch()
            batch_refs, sizes = repartition_rows(graph, self.batch_refs, self.sizes)
            dataset = replace(
                self,
                graph=graph,
                batch_refs=batch_refs,
                sizes=sizes,
                copied_row_bytes=self._row_bytes,
            )
        return dataset, ChunkSchedule(sampling, dataset.sizes, random_stream)

    def create_trainer(
        self, plan: TrainingPlan, seed: int | None, weights: WeightState
    ) -> Trainer:
        config = WorkerConfig(plan.policy, plan.rule, plan.sampling, seed)
        load_bytes = self._estimate_load_bytes()
        return self.layout.trainer_type(
            self.graph, self.batch_refs, self.sizes, load_bytes, config, weights
        )

    def run_fits(
        self, fits: list[Callable[[], Any]], plan: TrainingPlan, n_classes: int
    ) -> list[Any]:
        return [fit() for fit in fits]  # in parallel, each would load its own chunks

    @property
    def _row_bytes(self) -> int:
        itemsize = getattr(self.matrix.dtype, "itemsize", 8)
        return self.copied_row_bytes or int(self.matrix.shape[1]) * itemsize

    def _estimate_load_bytes(self) -> list[int]:
        """Return the memory that computing each batch takes."""
        chunks = self.layout.chunks
        if self.copied_row_bytes:
            return list((self.sizes * self._row_bytes).tolist())
        return [
            0 if chunks.graph.is_on_cluster(ref) else size * self._row_bytes
            for ref, size in zip(chunks.X, chunks.sizes, strict=True)
        ]


def _infer_schema(
    chunks: RowChunks,
    empty_chunk: Any,
    options: SchemaOptions,
    previous: TableSchema | None,
) -> TableSchema | None:
    if not is_dataframe(empty_chunk):
        return previous

    def map_tables(function: Callable[[Table, int], Any]) -> list[Any]:
        columns = [function] * len(chunks.X), chunks.X, chunks.starts
        return _compute_each(chunks.graph, _call_on_table, *columns)

    matched = previous and match_table_columns(previous, empty_chunk)
    table, column_indices = matched or (convert_dataframe(empty_chunk), None)
    chunked = ChunkedTable(table, sum(chunks.sizes), map_tables)
    return infer_schema_from_chunks(chunked, options, previous, column_indices)


def _compute_each(
    graph: TaskGraph, function: Callable[..., Any], *arguments: list[Any]
) -> list[Any]:
    """Compute `function` on the workers, as the built-in `map` would call it."""
    graph = graph.create_branch()
    return graph.compute(
        [graph.add_task(function, *row) for row in zip(*arguments, strict=True)]
    )


# The functions below run on the workers. `start` is the index of a chunk's first row.


def _call_on_table(
    function: Callable[[Table, int], Any], chunk: Any, start: int
) -> Any:
    with offset_error_rows(start):
        return function(convert_dataframe(chunk), start)


def _encode_chunk(schema: TableSchema, chunk: Any, start: int) -> Array:
    with offset_error_rows(start):
        return encode_features(schema, chunk)


def _read_labels(
    y: HostArray, weights: HostArray | None, start: int, n_rows: int, n_features: int
) -> _ChunkLabels:
    with offset_error_rows(start):
        labels = encode_labels(y, n_rows)
        sample_weight = as_sample_weight(weights, n_rows)
    if (n_classes := len(labels.unique_labels)) > MAX_CLASSES:
        check_model_size(n_features, n_classes)  # before IDs are sent to the client
    return _ChunkLabels(labels, sample_weight)


def _count_labels(chunk: _ChunkLabels) -> tuple[HostArray, HostArray]:
    return chunk.labels.unique_labels, count_labels(*chunk)


def _encode_targets(encoder: TargetEncoder, chunk: _ChunkLabels) -> Targets:
    return encoder.encode_targets(*chunk)


def _count_selected_rows(targets: Targets) -> int:
    return targets.size


def _make_batch(
    chunk: Any, targets: Targets, expected_size: int, n_features: int
) -> TrainingBatch:
    if targets.size != expected_size:
        raise _make_instability_error(
            "the rows that have a weight must stay in their chunks"
        )
    X = as_matrix(chunk)
    check_chunk_shape("X", tuple(X.shape), (len(targets.labels), n_features))
    return TrainingBatch(X, targets)


def _get_targets(batch: TrainingBatch) -> Targets:
    return batch.targets


def _get_checksummed_targets(batch: TrainingBatch) -> tuple[Targets, int]:
    targets = batch.targets
    return targets, compute_checksum(batch.X, targets.labels, targets.step_sizes)


def _check_unchanged(batch: TrainingBatch, expected_checksum: int) -> TrainingBatch:
    if _get_checksummed_targets(batch)[1] != expected_checksum:
        raise _make_instability_error("held-out rows must stay held out")
    return batch


def _make_instability_error(requirement: str) -> ValueError:
    return ValueError(
        "The rows of X and y change from one computation to the next, but "
        f"{requirement}. Call F = F.persist() before you take them from it, or write "
        "it to a file."
    )


def _select_rows(batch: TrainingBatch, row_indices: HostArray) -> TrainingBatch:
    return batch._replace(targets=batch.targets._replace(row_indices=row_indices))


def _copy_rows(batch: TrainingBatch, positions: HostArray) -> TrainingBatch:
    return call_on_device(batch.X, copy_to_host, batch, positions)


def _accumulate_moments(
    policy: EnginePolicy, batch: TrainingBatch, dtype: DType, moments: Moments
) -> Moments:
    arguments = policy, batch, dtype, moments
    return call_on_device(batch.X, accumulate_batch_moments, *arguments)


def _call_on_batch[T](
    function: Callable[[TrainingBatch], T], batch: TrainingBatch
) -> T:
    return call_on_device(batch.X, function, batch)


def _find_non_finite(chunk: Any, start: int) -> NonFiniteValueError | None:
    # Returned and not raised, so that the first row is reported, whichever worker is
    # the fastest.
    try:
        check_finite(as_matrix(chunk))
    except NonFiniteValueError as error:
        return error.with_row_offset(start)
    return None
