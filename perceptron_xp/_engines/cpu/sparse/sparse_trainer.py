"""Training on CSR rows: the kernel and its driver."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ...._core.sparse_weights import SparseWeightState
from ...._core.update_rule import UpdateRule
from ...._core.weights import WeightState
from ...._utils.array_api import DType
from ... import numba_cache
from ...base import TrainingBatch
from ..decision_rule import NOT_FINITE, make_penalty
from ..kernel_trainer import (
    EpochArgs,
    KernelTrainer,
    get_row_index,
    get_step_size,
    make_epoch_args_type,
)
from ..simd.signatures import INT64_TYPE
from ..simd.vector import disable_unrolling, prefetch_element
from . import weight_table
from .feature_index import BIAS_SLOT
from .layer_merge import compile_layer_merger
from .row_packing import CsrArrays, PackedRows, make_csr_type, pack_rows
from .row_scores import (
    REFERENCE_SCORES,
    SparseScratch,
    allocate_sparse_scratch,
    classify_row,
    make_sparse_scratch_type,
)
from .weight_table import (
    CHANGED,
    WeightTable,
    find_or_insert_weight,
    grow_weight_table,
    has_row_capacity,
    make_weight_table_type,
    prefetch_weight,
    set_weight,
)

_WEIGHT_READS_PER_CALL = 2**27


def _train_on_rows(
    csr: CsrArrays,
    epochs: EpochArgs,
    table: WeightTable,
    scratch: SparseScratch,
    visit: int,
    stop: int,
    n_packed: int,
) -> tuple[int, int, bool]:
    """As `KernelTrainer.run_visits`, given `n_packed` rows cached from an epoch start.

    Returns the next visit, the new `n_packed`, and whether it stopped because `table`
    has no row capacity left.
    """
    (epoch, position), first_packed, is_table_full = (
        divmod(visit, epochs.epoch_size),
        0,
        False,
    )
    while visit < stop:
        if not first_packed <= position < first_packed + n_packed:
            first_packed, span = position, (position, epochs.epoch_size)
            n_packed = pack_rows(csr, epochs.order, epoch, span, table, scratch.packed)
            if not n_packed:
                return NOT_FINITE, 0, False
        row, packed_row = (
            get_row_index(epochs, epoch, position),
            position - first_packed,
        )
        prefetch_element(epochs.labels, (get_row_index(epochs, epoch, position + 8),))
        true_class, records_losses = epochs.labels[row], len(epochs.losses) > 0
        predicted_class = classify_row(
            table,
            scratch,
            packed_row,
            n_packed,
            make_penalty(epochs.rule, true_class),
            records_losses,
        )
        if predicted_class == NOT_FINITE:
            return NOT_FINITE, 0, False
        if predicted_class != true_class:
            entry_range = (
                scratch.packed.indptr[packed_row],
                scratch.packed.indptr[packed_row + 1],
            )
            is_table_full = not has_row_capacity(table, entry_range[1] - entry_range[0])
            if is_table_full:
                break
            step_size, visits_before = (
                get_step_size(epochs, row),
                epochs.visits_before + visit,
            )
            classes = predicted_class, true_class
            _apply_update(
                table,
                scratch.packed,
                entry_range,
                epochs.rule,
                classes,
                step_size,
                visits_before,
            )
            epochs.mistake_counts[epoch] += 1
            if len(epochs.losses):
                epochs.losses[epoch, position] = scratch.exact[
                    REFERENCE_SCORES, predicted_class
                ]
        visit, position = visit + 1, position + 1
        if position == epochs.epoch_size:
            if not epochs.mistake_counts[epoch]:
                break
            epoch, position, n_packed = (
                epoch + 1,
                0,
                n_packed * (len(epochs.order) <= 1),
            )
    return visit, n_packed * (first_packed == 0), is_table_full


@numba_cache.register_inline
def _apply_update(
    table: WeightTable,
    packed: PackedRows,
    entry_range: tuple[int, int],
    rule: UpdateRule,
    classes: tuple[int, int],
    step_size: Any,
    visits_before: int,
) -> None:
    """Apply one mistake on the packed entries in `entry_range` (start, stop).

    `classes` is (predicted, true).
    """
    start, stop = entry_range
    for i in range(start, stop):
        disable_unrolling()
        prefetch_weight(table, packed.slots[i], classes[0])
        prefetch_weight(table, packed.slots[i], classes[1])
    for i in range(start, stop + rule.fit_intercept):
        slot = packed.slots[i] if i < stop else BIAS_SLOT
        delta = step_size * packed.values[i] if i < stop else step_size
        table.slot_states[slot] = CHANGED
        for side in range(2):
            location = find_or_insert_weight(
                table, slot, classes[1] if side else classes[0]
            )
            delta = -delta
            old_weight = table.weights[location[0]]
            set_weight(table, slot, location, old_weight + delta)
            if len(table.offsets):
                rounded_delta = np.float64(old_weight + delta) - np.float64(old_weight)
                table.offsets[location[0]] += np.float64(visits_before) * rounded_delta


@cache
def _compile_training_kernel(dtype: DType, index_dtype: DType) -> Callable[..., Any]:
    input_types = (
        make_csr_type(dtype, index_dtype),
        make_epoch_args_type(dtype),
        make_weight_table_type(dtype),
    )
    return numba_cache.compile_kernel(
        _train_on_rows, *input_types, make_sparse_scratch_type(dtype), *[INT64_TYPE] * 3
    )


class SparseTrainer(KernelTrainer):
    """The trainer for a CSR `X`."""

    def __init__(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> None:
        super().__init__(rule, batch, initial_state)
        self.csr, self.has_changes, self.n_packed = (
            CsrArrays.from_matrix(batch.X, self.dtype),
            False,
            0,
        )
        self.kernel = _compile_training_kernel(self.dtype, self.csr.indices.dtype)
        self.initial_state = SparseWeightState.from_state(initial_state)
        self.table = weight_table.load_weight_table(
            self.initial_state.model, self.csr.indices, initial_state.is_averaging
        )
        self.scratch = allocate_sparse_scratch(self.csr, self.table, batch.may_repeat)
        entries_per_row = len(self.csr.data) // len(self.csr.indptr) + len(
            self.table.centered_features
        )
        self.visits_per_call = 1 + _WEIGHT_READS_PER_CALL // (
            (entries_per_row + 4) * (self.table.width + 64)
        )

    def run_visits(
        self, epochs: EpochArgs, is_default_order: bool, start: int, stop: int
    ) -> int:
        while True:
            kernel_args = self.csr, epochs, self.table, self.scratch
            start, n_packed, is_table_full = self.kernel(
                *kernel_args, start, stop, self.n_packed * is_default_order
            )
            self.n_packed = n_packed * is_default_order
            if not is_table_full:
                self.has_changes = self.has_changes or bool(epochs.mistake_counts[0])
                return int(start)
            self.table = grow_weight_table(self.table)

    def get_state(self) -> WeightState:
        changes = weight_table.export_changes(self.table) if self.has_changes else None
        merge = compile_layer_merger(self.dtype)
        return self.initial_state.apply_changes(self.visits, changes, merge)
