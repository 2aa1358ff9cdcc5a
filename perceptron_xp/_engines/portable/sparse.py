"""Train on and score sparse rows, without making a sparse model dense.

Rows are processed in chunks. A chunk's *working set* is a dense float64 matrix with the
parameters of only those features that occur in the chunk.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._core.sparse_weights import SparseLayer, SparseLinearModel, SparseWeightState
from ..._core.update_rule import UpdateRule
from ..._core.weights import (
    LinearModel,
    WeightState,
    check_finite_weights,
    compute_average_weights,
)
from ..._utils.array_api import (
    FLOAT32,
    FLOAT64,
    Array,
    HostArray,
    count_elements_per_row,
)
from ..base import EpochTrainer, TrainingBatch
from .loops import NOT_FINITE, LoopSettings, SparseRows

MAX_WORKING_SET_ELEMENTS = 2**22
_MAX_CHUNK_ENTRIES = 2**20
_MAX_MERGE_KEY = 2**63 - 1
_NO_OFFSETS = np.empty((0, 0))

type RowChunk = tuple[slice, HostArray, SparseRows]
"""A slice of the visits, their sorted feature indices (the bias last), and the rows."""


class SparseTrainer(EpochTrainer):
    """A `Trainer` for CSR rows. `scan_rows` is `scan_sparse_rows`, compiled or not."""

    def __init__(
        self,
        rule: UpdateRule,
        batch: TrainingBatch,
        initial_state: WeightState,
        scan_rows: Callable[..., Any],
    ) -> None:
        self.batch = batch
        self.scan_rows = scan_rows
        self.n_visits = initial_state.n_visits
        self.stored_state = SparseWeightState.from_state(initial_state)
        self.has_changes = False
        is_float32 = initial_state.model.dtype == FLOAT32
        flags = bool(rule.fit_intercept), bool(rule.tie_is_mistake)
        self.settings = LoopSettings(is_float32, *flags, float(rule.margin))
        self.features = np.empty(0, np.int64)
        """The feature index of each row of the working set."""
        self.parameters = self.offsets = _NO_OFFSETS
        self.cached_chunks: list[RowChunk] = []
        """The chunk for the default row order, if a single one covers the epoch."""

    def get_state(self) -> WeightState:
        """Write the working set's changes to `stored_state` as a layer; return it."""
        changes, n_classes = None, self.parameters.shape[1]
        if self.has_changes:
            is_stored = self.parameters != 0
            if self.stored_state.is_averaging:
                is_stored |= self.offsets != 0
            # An all-zero feature needs one entry, to override the older layers.
            is_stored[:, 0] |= ~is_stored.any(axis=1)
            indices = np.flatnonzero(is_stored)
            with np.errstate(all="ignore"):
                weights = self.parameters.take(indices).astype(
                    self.stored_state.model.dtype
                )
            offsets = (
                self.offsets.take(indices)
                if self.stored_state.is_averaging
                else np.empty(0)
            )
            changes = SparseLayer(
                self.features[indices // n_classes] * n_classes + indices % n_classes,
                weights,
                offsets,
            )
        self.stored_state = self.stored_state.apply_changes(self.n_visits, changes)
        self.has_changes = False
        return self.stored_state

    def run_epoch(self, row_indices: HostArray | None, losses: HostArray | None) -> int:
        targets, model, n_mistakes = self.batch.targets, self.stored_state.model, 0
        is_default_order = row_indices is targets.row_indices
        row_indices = targets.get_row_indices() if row_indices is None else row_indices
        cached = self.cached_chunks if is_default_order else []
        for span, features, rows in cached or _iter_chunks(
            self.batch.X, row_indices, model
        ):
            if is_default_order and span == slice(0, len(row_indices)):
                self.cached_chunks = [(span, features, rows)]
            if not np.array_equal(features, self.features):
                state = self.get_state()
                self.parameters, self.offsets = _load_working_set(
                    state.model, features, state.is_averaging
                )
                self.features = features
            indices = row_indices[span]
            chunk_losses = np.zeros((0 if losses is None else len(indices), 1))
            chunk_mistakes = self.scan_rows(
                rows,
                targets.labels[indices].astype(np.int64),
                targets.get_step_sizes(indices).astype(FLOAT64),
                self.parameters,
                self.offsets,
                self.settings,
                self.n_visits,
                *_allocate_sum_stack(model),
                chunk_losses,
            )
            if chunk_mistakes == NOT_FINITE:
                raise FloatingPointError
            if losses is not None:
                losses[span] = chunk_losses[:, 0]
            n_mistakes = n_mistakes + chunk_mistakes
            self.has_changes = self.has_changes or chunk_mistakes > 0
            self.n_visits += len(indices)
        return n_mistakes


def compute_scores(
    X: Array, model: LinearModel, scan_rows: Callable[..., Any]
) -> HostArray:
    """Return the reference scores of CSR rows."""
    scores = np.empty((X.shape[0], model.n_classes))
    no_targets = np.empty(0, np.int64), np.empty(0)
    for span, features, rows in _iter_chunks(X, np.arange(len(scores)), model):
        model_args = (
            *_load_working_set(model, features, False),
            LoopSettings(model.dtype == FLOAT32),
        )
        scan_rows(
            rows, *no_targets, *model_args, 0, *_allocate_sum_stack(model), scores[span]
        )
    check_finite_weights(scores)
    return scores.astype(model.dtype, copy=False)


def _allocate_sum_stack(model: LinearModel) -> tuple[HostArray, HostArray]:
    """Return `sum_stack` and `key_stack` for `scan_sparse_rows`."""
    depth = model.n_features.bit_length() + 2
    return np.empty((depth, model.n_classes)), np.empty(depth, np.int64)


def _iter_chunks(
    X: Array, row_indices: HostArray, model: LinearModel
) -> Iterator[RowChunk]:
    """Split `row_indices` into chunks whose working sets fit the size limit.

    A single row is a chunk even if it exceeds `MAX_WORKING_SET_ELEMENTS`.
    """
    scaling, d = model.scaling, model.n_features
    # The bias, and any column with a shift, need an entry in every row.
    dense_columns = np.array(
        [d] if scaling is None else [*scaling.select_shifted_columns().columns, d]
    )
    start = 0
    chunk_size = 1 + _MAX_CHUNK_ENTRIES // (
        count_elements_per_row(X) + len(dense_columns)
    )
    while start < len(row_indices):
        span = slice(start, min(start + chunk_size, len(row_indices)))
        chunk = _with_explicit_columns(X[row_indices[span]], dense_columns, model)
        columns, indptr = chunk.indices.astype(np.int64), chunk.indptr.astype(np.int64)
        features, slots = np.unique(columns, return_inverse=True)
        size_ratio = len(features) * model.n_classes / MAX_WORKING_SET_ELEMENTS
        if size_ratio > 1 and chunk.shape[0] > 1:
            chunk_size = max(1, int(chunk.shape[0] / size_ratio / 1.5))
            continue
        values = chunk.data.real.astype(model.dtype)
        if scaling is not None:
            shift, scale = scaling.gather_columns(features)
            values = (values - shift[slots]) * scale[slots]
        values[indptr[1:] - 1] = 1
        merge_keys = columns ^ np.roll(columns, -1)
        merge_keys[indptr[1:] - 2] = _MAX_MERGE_KEY - 1  # the bias is added last
        merge_keys[indptr[1:] - 1] = _MAX_MERGE_KEY
        yield (
            span,
            features,
            SparseRows(indptr, values.astype(FLOAT64), slots, merge_keys),
        )
        start = span.stop


def _with_explicit_columns(
    chunk: Array, columns: HostArray, model: LinearModel
) -> Array:
    """Return `chunk` with a bias column, and a stored entry in each of `columns`.

    SciPy drops explicit zeros from a sum, so this adds 1j. Use the result's real part.
    """
    n_rows, csr_type = chunk.shape[0], type(chunk)
    shape, indptr = (n_rows, model.n_features + 1), np.arange(n_rows + 1) * len(columns)
    placeholders = csr_type(
        (np.full(indptr[-1], 1j), np.tile(columns, n_rows), indptr), shape
    )
    values = chunk.data.astype(model.dtype, copy=False)
    return csr_type((values, chunk.indices, chunk.indptr), shape) + placeholders


def _load_working_set(
    model: LinearModel, features: HostArray, is_averaging: bool
) -> tuple[HostArray, HostArray]:
    """Return the parameters of `features` and, if `is_averaging`, their offsets."""
    if not isinstance(model, SparseLinearModel):
        return np.array(model.parameters[features], FLOAT64, order="C"), _NO_OFFSETS
    n_classes, slots = model.n_classes, np.arange(len(features))
    parameters = np.zeros((len(features), n_classes))
    offsets = np.zeros(parameters.shape) if is_averaging else _NO_OFFSETS
    # Each feature comes from the first layer that has it. `slots` are those not found.
    for layer in model.storage.layers:
        starts = layer.flat_indices.searchsorted(features[slots] * n_classes)
        counts = (
            layer.flat_indices.searchsorted((features[slots] + 1) * n_classes) - starts
        )
        shifts = (starts + counts - counts.cumsum()).repeat(counts)
        flat_indices, weights, layer_offsets = layer.select_entries(
            shifts + np.arange(len(shifts))
        )
        index = slots.repeat(counts), flat_indices % n_classes
        parameters[index] = (
            compute_average_weights(weights, layer_offsets, model.n_visits)
            if model.n_visits
            else weights
        )
        if is_averaging:
            offsets[index] = layer_offsets
        slots = slots[counts == 0]
    return parameters, offsets
