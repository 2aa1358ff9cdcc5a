"""The training data: its interfaces, and their implementation for data in memory.

A `DataSource` holds the user's arguments. Loading it gives `LabeledData`, whose labels
determine the classes. Encoding those gives the immutable `Dataset` that is trained on.
`_dask/dataset.py` implements the same three interfaces for chunked collections.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from .._core.moments import Moments
from .._core.sampling import EpochSchedule, RandomStream, get_fixed_shuffle
from .._core.weights import LinearModel, WeightState
from .._engines import EnginePolicy, Workload
from .._engines.base import Targets, Trainer, TrainingBatch
from .._fitted_model import TrainingState, encode_input
from .._inference import EngineMethod
from .._preprocessing.encoding import (
    encode_features,
    encode_matched_table,
    match_table_columns,
)
from .._preprocessing.schema import TableSchema
from .._preprocessing.schema_inference import SchemaOptions, infer_schema
from .._preprocessing.table import as_table
from .._utils import parallel
from .._utils.array_api import (
    Array,
    ArrayContext,
    DType,
    HostArray,
    count_elements_per_row,
    get_array_context,
    is_in_host_memory,
    is_sparse,
    iter_row_blocks,
    take_rows,
    to_host,
)
from .._utils.labels import EncodedLabels, encode_labels
from .._utils.validation import as_sample_weight, check_finite, check_not_empty
from .moments import accumulate_batch_moments
from .plan import TrainingPlan
from .targets import TargetEncoder, count_labels

_MIN_PARALLEL_OPERATIONS = 2**24
_PARALLEL_FIT_BYTES = 2**26
"""The memory budget for the packed rows of all concurrent fits but the first."""
_SCORING_BLOCK_ELEMENTS = 2**22


class Dataset(Protocol):
    """Feature rows with their targets, of which some are selected for training."""

    @property
    def matrix(self) -> Array:
        """The features or, for chunked data, a chunk like them without rows."""

    @property
    def size(self) -> int:
        """The number of selected rows: at first, all whose step size is not zero."""

    @property
    def context(self) -> ArrayContext:
        """The library and device of the user's `X`."""

    def check_finite(self) -> None:
        """Read every row, and raise `NonFiniteValueError` for the first bad value."""

    def get_targets(self) -> Targets:
        """Return the targets of all rows, on the host."""

    def select_rows(self, row_indices: HostArray) -> Self:
        """Return the same data with only the increasing `row_indices` selected."""

    def copy_rows(self, positions: HostArray) -> TrainingBatch:
        """Return a host copy of the selected rows at the increasing `positions`."""

    def transform_batches(
        self, transform: Callable[[TrainingBatch], TrainingBatch], row_bytes: int = 0
    ) -> Self:
        """Return the same rows with other step sizes, or other features.

        `row_bytes` is the size of a row of new features, if `transform` makes any.
        """

    def map_batches[T](self, function: Callable[[TrainingBatch], T]) -> list[T]:
        """Return the result of `function` for each chunk with selected rows."""

    def get_resident_batch(self) -> TrainingBatch | None:
        """Return the only batch, if all the features are in one array."""

    def cache_batches(
        self, transform: Callable[[TrainingBatch], TrainingBatch], row_bytes: int
    ) -> Self | None:
        """As `transform_batches`, but computed once. None if X is as fast to read."""

    def accumulate_moments(
        self, policy: EnginePolicy, dtype: DType, moments: Moments
    ) -> Moments:
        """Return `moments` with the selected rows added, in order."""

    def get_workload(self, n_classes: int, max_epochs: int) -> Workload | None:
        """Return the fit's size, if X could be copied to the host for all of it."""

    def create_schedule(
        self, sampling: str, random_stream: RandomStream
    ) -> tuple[Self, EpochSchedule]:
        """Return the rows as the trainer takes them, and their order in each epoch."""

    def create_trainer(
        self, plan: TrainingPlan, seed: int | None, weights: WeightState
    ) -> Trainer:
        """Return a trainer that starts from `weights`."""

    def run_fits(
        self, fits: list[Callable[[], Any]], plan: TrainingPlan, n_classes: int
    ) -> list[Any]:
        """Return the results of some fits on these rows, run in parallel if faster."""


class LabeledData(Protocol):
    """Features whose labels have been read, but not yet mapped to classes."""

    @property
    def matrix(self) -> Array:
        """As `Dataset.matrix`."""

    @property
    def n_rows(self) -> int: ...

    @property
    def schema(self) -> TableSchema | None:
        """The schema that encoded the features. None if `X` is an array."""

    @property
    def unique_labels(self) -> HostArray:
        """The labels that occur, sorted."""

    def count_labels(self) -> HostArray:
        """Return, for each of `unique_labels`, its rows of non-zero sample weight."""

    def encode_targets(self, encoder: TargetEncoder) -> Dataset: ...


class DataSource(Protocol):
    """The `X`, `y` and `sample_weight` of one training call, not yet validated."""

    def load_data(
        self, previous: TrainingState | None, options: SchemaOptions
    ) -> LabeledData:
        """Validate the arguments, and encode `X`.

        A table's schema is inferred or, with `previous`, revised.
        """


class MemorySource(NamedTuple):
    """A `DataSource` of arrays or tables in memory, on any device."""

    X: Any
    y: Any
    sample_weight: Any = None
    schema: TableSchema | None = None
    """If set, `X` holds the features that it has already encoded."""

    def load_data(
        self, previous: TrainingState | None, options: SchemaOptions
    ) -> LabeledData:
        X, schema = self.X, self.schema or (previous.schema if previous else None)
        if self.schema:
            matrix = encode_input(X, None, self.schema.n_features)
        elif schema and (matched := match_table_columns(schema, X)):
            table, column_indices = matched
            schema = infer_schema(table, options, schema, column_indices)
            matrix = encode_matched_table(schema, table, column_indices)
        elif previous:
            matrix = encode_input(X, schema, previous.n_features)
        else:
            if new_table := as_table(X):
                X, schema = new_table, infer_schema(new_table, options)
            matrix = encode_features(schema, X)
        check_not_empty(matrix)
        n_rows = matrix.shape[0]
        labels = encode_labels(self.y, n_rows)
        sample_weight = as_sample_weight(self.sample_weight, n_rows)
        context = get_array_context(X)
        return _LabeledArrays(matrix, n_rows, schema, labels, sample_weight, context)


class _LabeledArrays(NamedTuple):
    matrix: Array
    n_rows: int
    schema: TableSchema | None
    labels: EncodedLabels
    sample_weight: HostArray | None
    context: ArrayContext

    @property
    def unique_labels(self) -> HostArray:
        return self.labels.unique_labels

    def count_labels(self) -> HostArray:
        return count_labels(self.labels, self.sample_weight)

    def encode_targets(self, encoder: TargetEncoder) -> Dataset:
        targets = encoder.encode_targets(self.labels, self.sample_weight)
        return MemoryDataset(TrainingBatch(self.matrix, targets), self.context)


class MemoryDataset:
    """A `Dataset` that is one batch in memory, on any device."""

    def __init__(self, batch: TrainingBatch, context: ArrayContext) -> None:
        self.batch, self.context = batch, context
        self.matrix, self.size = batch.X, batch.targets.size

    @staticmethod
    def from_host_batch(batch: TrainingBatch, context: ArrayContext) -> "MemoryDataset":
        """Wrap a result of `copy_to_host`, and move dense rows to `context`."""
        X, targets, *_ = batch
        X = X if is_sparse(X) else context.to_device(X)
        return MemoryDataset(TrainingBatch(X, targets), context)

    def _with_batch(self, batch: TrainingBatch) -> Self:
        return type(self)(batch, self.context)

    def check_finite(self) -> None:
        check_finite(self.matrix)

    def get_targets(self) -> Targets:
        return self.batch.targets

    def select_rows(self, row_indices: HostArray) -> Self:
        labels, step_sizes, _ = self.batch.targets
        targets = Targets(labels, step_sizes, row_indices)
        return self._with_batch(TrainingBatch(self.matrix, targets))

    def copy_rows(self, positions: HostArray) -> TrainingBatch:
        return copy_to_host(self.batch, positions)

    def transform_batches(
        self, transform: Callable[[TrainingBatch], TrainingBatch], row_bytes: int = 0
    ) -> Self:
        return self._with_batch(transform(self.batch))

    def map_batches[T](self, function: Callable[[TrainingBatch], T]) -> list[T]:
        return [function(self.batch)]

    def get_resident_batch(self) -> TrainingBatch | None:
        return self.batch

    def cache_batches(
        self, transform: Callable[[TrainingBatch], TrainingBatch], row_bytes: int
    ) -> None:
        return None

    def accumulate_moments(
        self, policy: EnginePolicy, dtype: DType, moments: Moments
    ) -> Moments:
        return accumulate_batch_moments(policy, self.batch, dtype, moments)

    def get_workload(self, n_classes: int, max_epochs: int) -> Workload:
        return Workload(n_classes, max_epochs)

    def create_schedule(
        self, sampling: str, random_stream: RandomStream
    ) -> tuple[Self, EpochSchedule]:
        dataset, row_indices = self, self.batch.targets.row_indices
        if sampling == "once":  # as a cyclic order, whose packed rows an engine caches
            if self.size > 1:
                seed = random_stream.seed
                row_indices = get_fixed_shuffle(row_indices, self.size, seed)
                dataset = self.select_rows(row_indices)
            sampling = "cyclic"
        return dataset, EpochSchedule(sampling, row_indices, self.size, random_stream)

    def create_trainer(
        self, plan: TrainingPlan, seed: int | None, weights: WeightState
    ) -> Trainer:
        n_epochs = min(plan.max_epochs, (plan.max_steps or math.inf) / self.size)
        may_repeat = plan.sampling in ("cyclic", "once") and n_epochs > 1
        X, model = self.matrix, weights.model
        batch = TrainingBatch(X, self.batch.targets, may_repeat, math.ceil(n_epochs))
        workload = Workload(model.n_classes, plan.max_epochs)
        engine = plan.policy.select_engine(X, model.dtype, plan.rule, workload)
        return engine.create_trainer(plan.rule, batch, weights)

    def run_fits(
        self, fits: list[Callable[[], Any]], plan: TrainingPlan, n_classes: int
    ) -> list[Any]:
        X = self.matrix
        n_elements = self.size * count_elements_per_row(X)
        n_operations = (n_elements + 64 * self.size) * plan.max_epochs * (n_classes + 8)
        is_cpu_engine = plan.policy in (EnginePolicy("auto"), EnginePolicy("cpu"))
        is_on_cpu = is_cpu_engine and is_in_host_memory(X)
        is_serial = plan.rule.update or plan.solver == "minibatch"  # which has threads
        if not is_on_cpu or is_serial or n_operations < _MIN_PARALLEL_OPERATIONS:
            return [fit() for fit in fits]
        max_parallel = 1 + _PARALLEL_FIT_BYTES // (4 * n_elements + 1)
        return parallel.run_jobs(fits, len(fits) if is_sparse(X) else max_parallel)


def apply_to_selected_rows(
    method: EngineMethod, policy: EnginePolicy, model: LinearModel, batch: TrainingBatch
) -> HostArray:
    """Return the engine's predictions or scores for the selected rows, on the host."""
    X, row_indices = batch.X, batch.targets.row_indices
    apply_model = getattr(policy.select_engine(X, model.dtype), method)
    if model.n_classes == 1 and method == "compute_scores":  # the start of a stream
        return np.zeros((batch.targets.size, 1))
    if row_indices is None:
        return to_host(apply_model(X, model))
    row_size = count_elements_per_row(X)
    blocks = iter_row_blocks(len(row_indices), row_size, _SCORING_BLOCK_ELEMENTS)
    return np.concatenate(
        [to_host(apply_model(take_rows(X, row_indices[b]), model)) for b in blocks]
    )


def copy_selected_rows(
    batch: TrainingBatch, part: slice | HostArray = slice(None)
) -> TrainingBatch:
    """Return a copy of the selected rows, or of a `part` of them."""
    targets = batch.targets
    rows = targets.get_row_indices()[part]
    copied_targets = Targets(targets.labels[rows], targets.get_step_sizes(rows))
    return TrainingBatch(take_rows(batch.X, rows), copied_targets)


def copy_to_host(
    batch: TrainingBatch, part: slice | HostArray = slice(None)
) -> TrainingBatch:
    """Return a copy of the selected rows, or of a `part` of them, in host memory."""
    X, targets, *_ = copy_selected_rows(batch, part)
    return TrainingBatch(X if is_sparse(X) else to_host(X), targets)


def concatenate_batches(batches: Sequence[TrainingBatch]) -> TrainingBatch:
    """Concatenate results of `copy_selected_rows`."""
    blocks = [batch.X for batch in batches]
    labels = np.concatenate([batch.targets.labels for batch in batches])
    step_sizes = np.concatenate([batch.targets.step_sizes for batch in batches])
    if any(map(is_sparse, blocks)):
        from scipy import sparse

        X = sparse.vstack(list(map(sparse.csr_array, blocks)), format="csr")
    else:
        X = get_array_context(blocks[0]).xp.concat(blocks)
    return TrainingBatch(X, Targets(labels, step_sizes))
