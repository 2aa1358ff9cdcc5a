"""Train block by block: score it, scan it for mistakes, then apply their updates.

The host enqueues those three kernels for every block of a `run_epochs` call, and
synchronizes once, at the end. Short epochs are concatenated into an *epoch group*, so
that one block holds many of them. `kernels/layout.py` defines visits, blocks and slots.
"""

import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import triton.language as tl

from ..._core.update_rule import UpdateRule
from ..._core.weights import LinearModel, WeightState
from ..._utils.array_api import Array, HostArray, to_host
from ..base import SECONDS_PER_RUN, TrainingBatch
from .device import get_cuda_device
from .error_bounds import compute_scan_error_factors
from .kernels import layout, preparation, scan, update
from .kernels.layout import KernelRule, VisitArrays, Workspace
from .launcher import Launcher
from .operands import (
    Tiling,
    as_kernel_matrix,
    ceil_div,
    compute_tree_depth,
    to_class_major,
    upload_scaling,
)

WORKSPACE_BYTES = 2**26
"""The memory that cached blocks may use in addition to `X.nbytes`."""

_BLOCK_SIZE: int = layout.BLOCK_SIZE.value
_TILE_SIZE: int = layout.TILE_SIZE.value
_GRAM_SIZE: int = layout.GRAM_SIZE.value
_BYTES_PER_BLOCK = 4 * _GRAM_SIZE + 36 * _BLOCK_SIZE
"""One slot's Gram entries and `VisitArrays`."""
_BLOCKS_PER_BATCH = 16
"""The number of blocks that are prepared at once, when they are not cached."""
_FIRST_RUN_VISITS = 2**13
"""The visit budget of the first `run_epochs` call, which has no timing to go by."""

_REGISTER_CLASS_COUNTS = (4, 16, 32)
"""The values of REGISTER_CLASSES for which the scan holds all scores in registers."""
_FEW_CLASSES_TILING = Tiling(
    block_rows=16, block_classes=16, block_features=64, num_warps=4, num_stages=5
)
_MANY_CLASSES_TILING = Tiling(
    block_rows=64, block_classes=64, block_features=32, num_warps=4, num_stages=3
)
_GRAM_BLOCK_FEATURES = 32
# (BLOCK_FEATURES, BLOCK_UPDATES) for `apply_updates_kernel`
_FEW_CLASSES_UPDATE_SHAPE = (32, 16)
_MANY_CLASSES_UPDATE_SHAPE = (512, 1)


@dataclass(frozen=True)
class _Launchers:
    """The kernels of one `run_epochs` call, in launch order."""

    gather_visits: Launcher
    compute_gram: Launcher
    score_block: Launcher
    scan_block: Launcher
    record_losses: Launcher | None
    apply_updates: Launcher


class BlockTrainer:
    """A `Trainer` that keeps its working copy of the weights in GPU memory."""

    def __init__(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> None:
        self.rule, self.batch, self.n_visits = rule, batch, initial_state.n_visits
        labels, step_sizes, row_indices = batch.targets
        self.device = device = get_cuda_device(batch.X)
        self.n_features = initial_state.model.n_features
        self.n_classes = initial_state.model.n_classes
        self.dtype = initial_state.model.dtype
        self.scaling = initial_state.model.scaling
        self.register_classes = next(
            (count for count in _REGISTER_CLASS_COUNTS if count >= self.n_classes), 0
        )
        self.tiling = (
            _FEW_CLASSES_TILING if self.register_classes else _MANY_CLASSES_TILING
        )
        self.n_class_groups = ceil_div(self.n_classes, self.tiling.block_classes)
        self.update_shape = (
            _FEW_CLASSES_UPDATE_SHAPE
            if self.register_classes
            else _MANY_CLASSES_UPDATE_SHAPE
        )
        self.max_visits_per_run = _FIRST_RUN_VISITS
        self.n_slots = 0
        self.n_cached_visits = 0
        """The number of visits, in the default row order, that are already prepared."""
        with device.make_current():
            self.X = as_kernel_matrix(
                device, batch.X, scaling=upload_scaling(device, initial_state.model)
            )
            self.margin = tl.constexpr(None)
            if rule.margin:
                self.margin = device.copy_to_device(np.array([rule.margin], self.dtype))
            self.parameters = device.copy_to_device(
                to_class_major(initial_state.model.parameters)
            )
            offset = initial_state.average_offset
            self.average_offset = (
                None
                if offset is None
                else device.copy_to_device(to_class_major(offset))
            )
            self.labels = device.copy_to_device(labels)
            self.step_stride = int(len(step_sizes) > 1)
            self.step_sizes = device.copy_to_device(step_sizes)
            self.row_indices = (
                None if row_indices is None else device.copy_to_device(row_indices)
            )

    def get_state(self) -> WeightState:
        """Return a host copy of the current state."""

        def copy_to_host(class_major: Array) -> HostArray:
            return np.array(to_host(class_major)[:, : self.n_features + 1]).T

        with self.device.make_current():
            offset = (
                None
                if self.average_offset is None
                else copy_to_host(self.average_offset)
            )
            return WeightState(
                LinearModel(copy_to_host(self.parameters), self.scaling),
                offset,
                self.n_visits,
            )

    def run_epochs(
        self, n_epochs: int, order: HostArray | None, losses: HostArray | None
    ) -> HostArray:
        """Implement `Trainer.run_epochs`.

        Enqueued work can't be interrupted, so `n_epochs` is first limited to what
        should take `SECONDS_PER_RUN`, at the previous call's throughput.
        """
        device, start_time = self.device, time.monotonic()
        epoch_size = self.batch.targets.size if order is None else order.shape[1]
        n_epochs = min(n_epochs, max(1, self.max_visits_per_run // epoch_size))
        with device.make_current():
            # The losses follow the report in one buffer, so one transfer fetches both.
            report_size = layout.MISTAKE_COUNTS_INDEX.value + n_epochs
            n_losses = 0 if losses is None else n_epochs * epoch_size
            report = device.allocate_zeros(report_size + n_losses, "float64")
            self._enqueue_epochs(
                n_epochs, epoch_size, order, report, report_size if n_losses else 0
            )
            result = to_host(report)
        if result[layout.NON_FINITE_INDEX.value]:
            raise FloatingPointError
        n_completed = min(n_epochs, int(result[layout.LAST_EPOCH_INDEX.value]) + 1)
        if losses is not None:
            losses[:n_epochs] = result[report_size:].reshape(n_epochs, epoch_size)
        self.n_visits += n_completed * epoch_size
        growth = SECONDS_PER_RUN / max(time.monotonic() - start_time, 1e-6)
        self.max_visits_per_run = int(n_epochs * epoch_size * min(8, growth))
        return result[layout.MISTAKE_COUNTS_INDEX.value :][:n_completed].astype(
            np.int64
        )

    def _enqueue_epochs(
        self,
        n_epochs: int,
        epoch_size: int,
        order: HostArray | None,
        report: Array,
        losses_offset: int,
    ) -> None:
        """Enqueue the epochs as groups, which all have the same sequence of rows.

        `losses_offset` is the index of the losses in `report`, or 0 to record none.
        """
        if order is None:
            row_indices, period = self.row_indices, epoch_size
            group_epochs = min(n_epochs, max(1, _BLOCK_SIZE // epoch_size))
        else:
            row_indices = self.device.copy_to_device(order[:n_epochs])
            period = n_epochs * epoch_size
            group_epochs = n_epochs
        can_cache = self._allocate_workspace(
            group_epochs * epoch_size, order is None and self.batch.may_repeat
        )
        launchers = self._create_launchers(
            row_indices, period, epoch_size, report, losses_offset
        )
        capacity = self.n_slots * _BLOCK_SIZE
        for first_epoch in range(0, n_epochs, group_epochs):
            group_size = min(group_epochs, n_epochs - first_epoch) * epoch_size
            for start in range(0, group_size, capacity):
                n_visits = min(capacity, group_size - start)
                if not (can_cache and self.n_cached_visits >= n_visits):
                    self._enqueue_preparation(launchers, start, n_visits)
                    self.n_cached_visits = n_visits if can_cache else 0
                for slot, offset in enumerate(range(0, n_visits, _BLOCK_SIZE)):
                    first_visit = first_epoch * epoch_size + start + offset
                    self._enqueue_block(
                        launchers,
                        slot,
                        min(_BLOCK_SIZE, n_visits - offset),
                        first_epoch,
                        first_visit,
                    )

    def _enqueue_preparation(
        self, launchers: _Launchers, start: int, n_visits: int
    ) -> None:
        """Fill the slots with `n_visits` visits, from `start` in the epoch group."""
        n_padded = n_visits + -n_visits % max(_TILE_SIZE, self.tiling.block_rows)
        launchers.gather_visits((n_padded // _TILE_SIZE, 1, 1), start, n_visits)
        n_tiles = ceil_div(min(n_visits, _BLOCK_SIZE), _TILE_SIZE)
        launchers.compute_gram(
            (n_tiles * n_tiles * ceil_div(n_visits, _BLOCK_SIZE), 1, 1),
            n_tiles,
            n_visits,
        )

    def _enqueue_block(
        self,
        launchers: _Launchers,
        slot: int,
        n_visits: int,
        first_epoch: int,
        first_visit: int,
    ) -> None:
        """Train on the block in `slot`. The `first_*` count from this run's start."""
        n_tiles = ceil_div(n_visits, _TILE_SIZE)
        n_row_groups = ceil_div(n_visits, self.tiling.block_rows)
        launchers.score_block((self.n_class_groups, 1 + n_row_groups, 1), slot)
        launchers.scan_block((n_tiles, 1, 1), slot, n_visits, first_epoch)
        if launchers.record_losses:
            launchers.record_losses((n_visits, 1, 1), slot, first_visit)
        n_feature_groups = ceil_div(self.n_features + 1, self.update_shape[0])
        launchers.apply_updates(
            (self.n_classes * n_feature_groups, 1, 1),
            slot,
            n_visits,
            self.n_visits + first_visit,
        )

    def _allocate_workspace(self, group_size: int, may_repeat: bool) -> bool:
        """Allocate slots for an epoch group, and return whether it can be cached."""
        device = self.device
        X = self.batch.X
        n_blocks = ceil_div(group_size, _BLOCK_SIZE)
        is_within_budget = n_blocks * _BYTES_PER_BLOCK <= X.nbytes + WORKSPACE_BYTES
        n_slots = (
            n_blocks
            if may_repeat and is_within_budget
            else min(n_blocks, _BLOCKS_PER_BATCH)
        )
        if n_slots > self.n_slots:
            self.n_slots, self.n_cached_visits = n_slots, 0
            dtypes = VisitArrays(
                "int64", "int32", self.dtype.name, "int32", "float64", "float32"
            )
            self.visit_arrays = VisitArrays(
                *(
                    device.allocate_empty(n_slots * _BLOCK_SIZE, dtype)
                    for dtype in dtypes
                )
            )
            self.workspace = Workspace(
                gram=device.allocate_empty(n_slots * _GRAM_SIZE, "float32"),
                scores=device.allocate_empty(self.n_classes * _BLOCK_SIZE, "float32"),
                norm_bounds=device.allocate_empty(self.n_class_groups, "float32"),
                update_list=device.allocate_empty(_BLOCK_SIZE, "int32"),
                outcomes=device.allocate_empty(layout.OUTCOMES_SIZE.value, "int32"),
            )
        return may_repeat and n_blocks <= self.n_slots

    def _create_launchers(
        self,
        row_indices: Array,
        period: int,
        epoch_size: int,
        report: Array,
        losses_offset: int,
    ) -> _Launchers:
        device = self.device
        X = self.X
        visits = self.visit_arrays
        workspace = self.workspace
        n_features, n_classes, constexpr = self.n_features, self.n_classes, tl.constexpr
        parameters = as_kernel_matrix(device, self.parameters, n_features)
        register_classes = constexpr(self.register_classes)
        tree_depth = compute_tree_depth(n_features, update.LEAF_SIZE.value)
        flags = int(self.rule.fit_intercept), int(self.rule.tie_is_mistake)
        error_factors = compute_scan_error_factors(
            n_features, self.dtype, bool(self.rule.margin)
        )
        rule = KernelRule(n_classes, *flags, *error_factors, self.margin)
        # With `has_order` 0, `order_ptr` is never read, so any int64 array will do.
        order_args = (
            (visits.row_indices, 0) if row_indices is None else (row_indices, 1)
        )
        gather_args = (
            *order_args,
            period,
            epoch_size,
            self.labels,
            self.step_sizes,
            self.step_stride,
        )
        common_args = (X, parameters, visits, workspace, rule)
        average_offset = (
            constexpr(None) if self.average_offset is None else self.average_offset
        )
        gram_args = (
            X,
            visits,
            workspace,
            rule.fit_intercept,
            constexpr(_GRAM_BLOCK_FEATURES),
        )
        bind_kernel, tiling = partial(Launcher, device), self.tiling
        # With its default register limit, ptxas spills in the scan's inner loop.
        bind_one_warp_kernel = partial(bind_kernel, num_warps=1, max_registers=255)
        return _Launchers(
            bind_kernel(preparation.gather_visits_kernel, X, visits, *gather_args),
            bind_kernel(preparation.compute_gram_kernel, *gram_args, num_stages=3),
            bind_kernel(
                preparation.score_block_kernel,
                *common_args,
                *tiling.block_sizes,
                **tiling.launch_options,
            ),
            bind_one_warp_kernel(
                scan.scan_block_kernel,
                *common_args,
                report,
                self.n_class_groups,
                register_classes,
                tree_depth,
            ),
            bind_one_warp_kernel(
                update.record_losses_kernel,
                *common_args,
                report,
                losses_offset,
                tree_depth,
            )
            if losses_offset
            else None,
            bind_one_warp_kernel(
                update.apply_updates_kernel,
                *common_args,
                average_offset,
                *map(constexpr, self.update_shape),
            ),
        )
