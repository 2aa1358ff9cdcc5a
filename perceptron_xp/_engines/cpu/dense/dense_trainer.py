"""Training on dense rows: the packing kernel, the training kernel and their driver.

`DenseTrainer` owns the kernels' memory. It packs the tiles that are about to be
visited, caches them between epochs if the row order repeats, and calls the training
kernel, which scores and scans each tile.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types

from ...._core.update_rule import UpdateRule
from ...._core.weights import LinearModel, WeightState
from ...._utils import parallel
from ...._utils.array_api import DType, HostArray, is_memory_mapped, to_host
from ...._utils.parallel import MIN_OPERATIONS_PER_THREAD, WorkspacePool
from ... import numba_cache
from ...base import TrainingBatch
from ..decision_rule import NOT_FINITE
from ..kernel_trainer import (
    NO_ORDER,
    EpochArgs,
    KernelTrainer,
    get_row_index,
    get_step_size,
)
from ..simd.emitter import LANES
from ..simd.memory import as_bytes, get_input_dtype
from ..simd.signatures import INT64_TYPE
from ..simd.vector import disable_unrolling
from .kernel_weights import create_kernel_weights, refresh_approximate_weights
from .near_ties import (
    CPU_CACHE_BYTES,
    NO_OUTLIER_FEATURES,
    NearTieBudget,
    estimate_int16_budget,
    find_outlier_features,
    make_float32_budget,
)
from .scan import KernelArgs, TileVisit, make_kernel_args_type, scan_tile
from .tiles import (
    LABELS_LINE,
    NORMS_LINE,
    allocate_tile_scratch,
    allocate_tiles,
    pack_tile,
    score_tile,
    select_tile_rows,
)
from .work_queue import (
    NO_TASK,
    NO_WORK_QUEUE,
    claim_next_task,
    close_work_queue,
    create_work_queue,
    get_task_range,
)

_PACKING_COST_PER_ELEMENT = 48
"""The number of multiply-adds that take as long as packing one element."""


def _count_tiles_before(epoch_size: int, visit: int) -> int:
    """Return the number of tiles that start before `visit`, counted over all epochs."""
    epoch, position = divmod(visit, epoch_size)
    return epoch * -(-epoch_size // LANES) + -(-position // LANES)


def _pack_tile_range(args: KernelArgs, first_tile: int, start: int, stop: int) -> None:
    """The kernel of `_pack_tiles`, for one thread."""
    X, epochs, weights, tiles, scratch = args
    epoch, position = divmod(
        (first_tile + start) * LANES, (epochs.epoch_size + LANES - 1) & -LANES
    )
    for tile_index in range(start, stop):
        select_tile_rows(scratch, position, epochs.epoch_size)
        for lane in range(2 * LANES if len(epochs.order) else 0):
            disable_unrolling()
            scratch.row_indices[lane] = get_row_index(
                epochs, epoch, scratch.row_indices[lane]
            )
        for lane in range(LANES):
            tiles[tile_index, LABELS_LINE, lane] = epochs.labels[
                scratch.row_indices[lane]
            ]
        pack_tile(X, weights, scratch, tiles, tile_index)
        position += LANES
        if position >= epochs.epoch_size:
            epoch, position = epoch + 1, 0


@cache
def _compile_packing_kernel(dtype: DType) -> Callable[..., None]:
    return numba_cache.compile_kernel(
        _pack_tile_range,
        make_kernel_args_type(dtype),
        INT64_TYPE,
        INT64_TYPE,
        INT64_TYPE,
    )


def _pack_tiles(args: KernelArgs, first_tile: int, start: int, stop: int) -> None:
    """Fill `args.tiles[start:stop]`, on several threads if that amortizes them.

    `first_tile` is the index of `args.tiles[0]`, counted over all epochs.
    """
    kernel = _compile_packing_kernel(args.weights.exact.dtype)
    cost_per_tile = _PACKING_COST_PER_ELEMENT * LANES * (args.X.shape[1] + LANES)
    if cost_per_tile * (stop - start) < MIN_OPERATIONS_PER_THREAD:
        return kernel(args, first_tile, start, stop)
    workspaces = WorkspacePool(
        lambda: args._replace(scratch=allocate_tile_scratch(args.weights)), args
    )
    return workspaces.process_row_blocks(
        lambda workspace, block: kernel(
            workspace, first_tile, start + block.start, start + block.stop
        ),
        stop - start,
        cost_per_tile,
    )


_UPDATES_PER_REFRESH = np.float32(16)
"""About how many updates a class can take between two refreshes."""


def _train_on_tiles(
    args: KernelArgs,
    visit: int,
    stop: int,
    use_cached_tiles: bool,
    is_in_cache: bool,
    budget: NearTieBudget,
    tie_cost: float,
    work_queue: HostArray,
    worker_index: int,
) -> tuple[int, float]:
    """As `KernelTrainer.run_visits`, but also stop once `tie_cost` reaches 1.

    Returns the next visit and the new `tie_cost`. If `use_cached_tiles`, `args.tiles`
    covers a whole epoch; otherwise it starts at `visit`. A worker whose `worker_index`
    is not 0 only computes scores.
    """
    epochs = args.epochs
    epoch, position = divmod(visit, epochs.epoch_size)
    tile_index, epoch_mistakes = (
        (position >> 4) * use_cached_tiles,
        epochs.mistake_counts[epoch],
    )
    norm_bound, norm_limit = np.float32(0), np.float32(-1)
    end = min(epochs.epoch_size, stop - epoch * epochs.epoch_size)
    while position < end:
        if norm_bound > norm_limit and not worker_index:
            norm_bound, norm_limit = _refresh_norm_bounds(
                args, tile_index, get_row_index(epochs, epoch, position)
            )
        task = claim_next_task(work_queue, worker_index, tile_index, NO_TASK)
        while task != NO_TASK:
            task_range = get_task_range(
                work_queue, task, tile_index, args.weights.approximate.shape[1]
            )
            score_tile(
                args.tiles,
                task_range,
                args.weights,
                args.scratch.scores,
                epochs.rule.margin,
            )
            task = claim_next_task(work_queue, worker_index, tile_index, task)
        if worker_index:
            break
        tile_visit = TileVisit(tile_index, epoch, position, is_in_cache)
        n_mistakes, n_ties, norm_bound = scan_tile(args, tile_visit, norm_bound)
        tie_cost -= budget.saving_per_tile
        if n_mistakes == NOT_FINITE:
            return NOT_FINITE, tie_cost
        if n_mistakes:
            epochs.mistake_counts[epoch] = epoch_mistakes = epoch_mistakes + n_mistakes
        if n_ties and (epoch or epoch_mistakes):  # zero weights tie in any format
            tie_cost = max(tie_cost, 0.0) + n_ties * budget.cost_per_tie
            end = 0 if tie_cost >= 1 else end
        tile_index, position = tile_index + 1, position + LANES
        if position >= epochs.epoch_size:
            epoch, position = epoch + 1, 0
            if not epoch_mistakes or tie_cost >= 1:
                break
            tile_index, epoch_mistakes = tile_index * (not use_cached_tiles), 0
            end = min(epochs.epoch_size, stop - epoch * epochs.epoch_size)
    return int(epoch * epochs.epoch_size + position), tie_cost


@numba_cache.register_inline
def _refresh_norm_bounds(
    args: KernelArgs, tile_index: int, row: int
) -> tuple[Any, Any]:
    """Refresh the approximate weights, with headroom for updates like `row`'s.

    `row` is the first row of the tile. Returns the norm bound and its growth limit.
    """
    update_norm = np.float32(get_step_size(args.epochs, row)) * abs(
        args.tiles[tile_index, NORMS_LINE, 0]
    )
    norm_bound, norm_limit = refresh_approximate_weights(
        args.weights, _UPDATES_PER_REFRESH * update_norm
    )
    for class_index in range(len(args.scratch.norm_bounds)):
        args.scratch.norm_bounds[class_index] = norm_bound
    return norm_bound, norm_limit


@cache
def _compile_training_kernel(
    dtype: DType, is_binary: bool
) -> Callable[..., tuple[int, float]]:
    budget_type = types.NamedUniTuple(
        types.float64, len(NearTieBudget._fields), NearTieBudget
    )
    args_type, int_type, bool_type = (
        make_kernel_args_type(dtype, is_binary),
        types.int64,
        types.boolean,
    )
    budget_types, worker_types = (
        (budget_type, types.float64),
        (int_type[:, ::1], int_type),
    )
    return numba_cache.compile_kernel(
        _train_on_tiles,
        args_type,
        int_type,
        int_type,
        bool_type,
        bool_type,
        *budget_types,
        *worker_types,
    )


_OPERATIONS_PER_CALL = 2**30
_CLASSES_PER_WORKER, _WEIGHTS_PER_WORKER = 48, 2**17
_SERIAL_PACK_ELEMENTS, _PARALLEL_PACK_ELEMENTS = 2**16, 2**20
"""The elements packed at a time if tiles are not cached: on one core, and on more."""
_MAX_TILE_CACHE_BYTES = 2**28
"""Cached tiles may take this much memory, or as much as X if that is more."""
_SMALL_FILE_BYTES, _MAX_COPY_BYTES = 2**26, 2**30
"""X is never copied whole if it is memory-mapped and over the first size, or if the
copy would exceed the second."""


class DenseTrainer(KernelTrainer):
    """The trainer for a dense `X`."""

    def __init__(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> None:
        super().__init__(rule, batch, initial_state)
        X, n_classes = to_host(batch.X), initial_state.model.n_classes
        input_dtype, n_features = get_input_dtype(X, self.dtype), X.shape[1]
        is_large_file = X.nbytes > _SMALL_FILE_BYTES and is_memory_mapped(X)
        is_readable = X.dtype == input_dtype and X.strides[1] == X.itemsize
        may_copy = (
            not is_large_file and X.size * input_dtype.itemsize <= _MAX_COPY_BYTES
        )
        self.X = (
            parallel.copy_matrix(X, input_dtype) if may_copy and not is_readable else X
        )
        self.X_bytes = as_bytes(self.X, self.dtype) if is_readable or may_copy else None
        tiles_fit = self.X_bytes is not None and 4 * X.size <= max(
            X.nbytes, _MAX_TILE_CACHE_BYTES
        )
        self.caches_tiles = batch.may_repeat and tiles_fit and not is_large_file
        packs_in_parallel = (
            X.size > _PARALLEL_PACK_ELEMENTS and parallel.get_thread_count() > 1
        )
        elements_per_call = (
            _PARALLEL_PACK_ELEMENTS if packs_in_parallel else _SERIAL_PACK_ELEMENTS
        )
        self.tiles_per_call = max(
            1, elements_per_call // (LANES * (n_features + LANES))
        )
        self.visits_per_call = max(
            LANES, _OPERATIONS_PER_CALL // ((n_features + LANES) * (n_classes + 8))
        )
        self.kernel = _compile_training_kernel(self.dtype, n_classes == 2)
        max_workers = min(
            n_classes // _CLASSES_PER_WORKER,
            n_features * n_classes // _WEIGHTS_PER_WORKER,
        )
        self.workers = (
            parallel.AdaptiveWorkers(max_workers) if max_workers > 1 else None
        )
        self.scaling, self.budget_multiplier = initial_state.model.scaling, 1
        self._reset_layout(
            initial_state,
            estimate_int16_budget(
                self.targets.size, n_features, n_classes, self.caches_tiles
            ),
            NO_OUTLIER_FEATURES,
        )

    def _reset_layout(
        self,
        state: WeightState,
        int16_budget: NearTieBudget | None,
        outlier_features: tuple[int, ...],
    ) -> None:
        """Rebuild the working weights from `state`, and discard the cached tiles.

        The tile format is float32 if `int16_budget` is None.
        """
        self.budget, self.tie_cost = (
            int16_budget or make_float32_budget(self.budget_multiplier),
            0.0,
        )
        self.weights = create_kernel_weights(
            state.model,
            state.average_offset,
            self.rule.margin,
            outlier_features,
            bool(int16_budget),
        )
        self.outlier_features, self.scratch = (
            outlier_features,
            allocate_tile_scratch(self.weights),
        )
        self.tiles, self.n_cached_tiles = np.empty(0), 0

    def _reduce_near_ties(self) -> None:
        """Respond to an exhausted near-tie budget.

        Exclude newly found outlier features; failing that, switch from int16 to
        float32; failing that, continue with a larger budget.
        """
        state, int16_budget = (
            self.get_state(),
            self.budget if self.weights.is_int16 else None,
        )
        outlier_features = find_outlier_features(self.X, state.model)
        self.budget_multiplier *= 4
        if set(outlier_features) > set(self.outlier_features):
            self._reset_layout(state, int16_budget, outlier_features)
        elif int16_budget:
            self._reset_layout(state, None, self.outlier_features)
        else:
            self.budget, self.tie_cost = (
                make_float32_budget(self.budget_multiplier),
                0.0,
            )

    def run_visits(
        self, epochs: EpochArgs, is_default_order: bool, start: int, stop: int
    ) -> int:
        if self.tie_cost >= 1:
            self._reduce_near_ties()
        if self.X_bytes is not None:
            return self._run_kernel(
                self.X_bytes,
                epochs,
                start,
                stop,
                is_default_order and self.caches_tiles,
            )
        # X is too large to copy whole: run a copy of the next rows as its own epoch.
        epoch, position = divmod(start, epochs.epoch_size)
        n_visits = min(
            stop - start, epochs.epoch_size - position, self.tiles_per_call * LANES
        )
        positions = slice(position, position + n_visits)
        row_indices = (
            epochs.order[epoch % len(epochs.order), positions]
            if len(epochs.order)
            else positions
        )
        X_block = parallel.copy_matrix(
            self.X[row_indices], get_input_dtype(self.X, self.dtype)
        )
        targets = (
            epochs.labels[row_indices],
            self.targets.get_step_sizes(row_indices),
            NO_ORDER,
        )
        outputs = (
            epochs.losses[epoch : epoch + 1, positions],
            epochs.mistake_counts[epoch:],
        )
        block_epoch = EpochArgs(
            self.rule, *targets, *outputs, n_visits, self.visits + start
        )
        n_visited = self._run_kernel(
            as_bytes(X_block, self.dtype), block_epoch, 0, n_visits, False
        )
        return n_visited if n_visited == NOT_FINITE else start + n_visited

    def _run_kernel(
        self,
        X: HostArray,
        epochs: EpochArgs,
        start: int,
        stop: int,
        use_cached_tiles: bool,
    ) -> int:
        """Pack and train on the next tiles. Return the next visit, or NOT_FINITE."""
        epoch_size, tiles_per_epoch = (
            epochs.epoch_size,
            _count_tiles_before(epochs.epoch_size, epochs.epoch_size),
        )
        first_tile, stop_tile = (
            0 if use_cached_tiles else _count_tiles_before(epoch_size, start),
            _count_tiles_before(epoch_size, stop),
        )
        n_tiles = min(
            stop_tile - first_tile,
            tiles_per_epoch if use_cached_tiles else self.tiles_per_call,
        )
        if len(self.tiles) < (
            capacity := tiles_per_epoch if use_cached_tiles else n_tiles
        ):
            self.tiles, self.n_cached_tiles = allocate_tiles(capacity, self.weights), 0
        args = KernelArgs(X, epochs, self.weights, self.tiles, self.scratch)
        if (n_packed := self.n_cached_tiles * use_cached_tiles) < n_tiles:
            _pack_tiles(args, first_tile, n_packed, n_tiles)
            self.n_cached_tiles = n_tiles * use_cached_tiles
        if not use_cached_tiles:
            epoch, tile_index = divmod(first_tile + n_tiles, tiles_per_epoch)
            stop = epoch * epoch_size + tile_index * LANES
        is_in_cache = X.nbytes <= CPU_CACHE_BYTES
        kernel_args = (
            args,
            start,
            stop,
            use_cached_tiles,
            is_in_cache,
            self.budget,
            self.tie_cost,
        )
        if self.workers is None:
            visit, self.tie_cost = self.kernel(*kernel_args, NO_WORK_QUEUE, 0)
            return visit
        work_queue = create_work_queue(self.workers.n_workers)
        run_worker, stop_workers = (
            partial(self.kernel, *kernel_args, work_queue),
            partial(close_work_queue, work_queue),
        )
        run_serial = partial(self.kernel, *kernel_args, NO_WORK_QUEUE, 0)
        visit, self.tie_cost = self.workers.run_kernel(
            run_worker, stop_workers, run_serial, stop - start
        )
        return visit

    def get_state(self) -> WeightState:
        n_parameters, padded_offset = self.X.shape[1] + 1, self.weights.average_offset
        model = LinearModel(self.weights.exact[:, :n_parameters].copy().T, self.scaling)
        average_offset = (
            padded_offset[:, :n_parameters].copy().T if len(padded_offset) else None
        )
        return WeightState(model, average_offset, self.visits)
