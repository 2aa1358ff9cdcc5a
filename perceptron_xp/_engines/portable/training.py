"""Train on dense rows, by blocks.

Two matrix products, on X's device, give a block's approximate scores and its Gram
matrix. `loops.scan_block` then finds and applies the mistakes, on the host. Blocks are
prepared a *chunk* at a time, and cached for as long as the row order repeats.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core.error_bounds import (
    compute_error_factor,
    compute_norm_growth,
    get_norm_floor,
)
from ..._core.update_rule import UpdateRule
from ..._core.weights import LinearModel, WeightState
from ..._utils.array_api import (
    FLOAT32,
    FLOAT64,
    HOST,
    Array,
    HostArray,
    get_array_context,
    is_memory_mapped,
    is_on_cpu,
    iter_row_blocks,
    take_rows,
    to_host,
)
from ..base import EpochTrainer, TrainingBatch
from .loops import NOT_FINITE, DenseBlock, DenseWeights, LoopSettings
from .matmul import MatrixMultiplier

_ROWS_PER_BLOCK, _ROWS_PER_WIDE_BLOCK = 96, 256
_WIDE_MODEL_SIZE = 2**17
"""The number of parameters from which `_ROWS_PER_WIDE_BLOCK` applies."""
_MAX_BLOCK_ELEMENTS = 2**22
_CHUNK_ELEMENTS = 2**18
"""The target size of the rows and Gram matrices that are prepared together."""
_EXTRA_CACHE_BYTES = 2**26
"""The memory that cached blocks may use in addition to a float32 copy of X."""
_MAX_NORM_BOUND_GROWTH = 1.5
"""The factor by which the weights' norm bound may grow before it is recomputed."""
_MAX_SAFE_NORM = 1e18
"""The dot product of two rows with smaller norms can't overflow float32."""
_EMPTY_MATRIX = np.empty((0, 0))


def compute_gap_factor(
    model: LinearModel, product_roundings: int, rows_per_block: int
) -> float:
    """Return `LoopSettings.gap_factor`.

    The absolute values of a score's terms sum to at most ‖(x, 1)‖ times the class's
    `DenseWeights.norm_bounds`. Besides `product_roundings`, a term is rounded twice for
    each earlier mistake in the block: once in the corrected score, and once in the
    weight that the correction represents. Twelve more roundings cover the casts, the
    step size and the comparison.

    The margin needs no term of its own. It is subtracted last, so the rounding error is
    relative to the reduced score, and a score near the best is no larger in magnitude
    than the sum of the best score's absolute terms.
    """
    n_roundings = product_roundings + 2 * rows_per_block + 12
    return 2 * compute_error_factor(
        model.n_features, model.dtype, n_roundings, FLOAT32, True
    )


class BlockTrainer(EpochTrainer):
    """A `Trainer` for dense rows. `scan_block` is that of `loops`, compiled or not."""

    @np.errstate(all="ignore")
    def __init__(
        self,
        rule: UpdateRule,
        batch: TrainingBatch,
        initial_state: WeightState,
        scan_block: Callable[..., Any],
    ) -> None:
        model = initial_state.model
        offset = initial_state.average_offset
        n_rows, d = batch.X.shape
        self.batch = batch
        self.scan_block = scan_block
        self.n_visits = initial_state.n_visits
        self.dtype, self.scaling = model.dtype, model.scaling
        self.context = HOST if is_on_cpu(batch.X) else get_array_context(batch.X)
        self.X = to_host(batch.X) if self.context is HOST else batch.X
        self.multiplier = MatrixMultiplier(self.context, d + 1, float32_on_host=True)
        block_rows = (
            _ROWS_PER_WIDE_BLOCK if model.size >= _WIDE_MODEL_SIZE else _ROWS_PER_BLOCK
        )
        self.rows_per_block = block_rows = max(
            1, min(block_rows, _MAX_BLOCK_ELEMENTS // max(model.shape))
        )
        self.rows_per_chunk = block_rows * max(
            1, _CHUNK_ELEMENTS // (block_rows * (d + block_rows))
        )

        is_float32 = model.dtype == FLOAT32
        gap_factor = compute_gap_factor(model, self.multiplier.n_roundings, block_rows)
        flags = bool(rule.fit_intercept), bool(rule.tie_is_mistake)
        self.settings = LoopSettings(is_float32, *flags, float(rule.margin), gap_factor)
        self.weights = DenseWeights(
            np.array(model.parameters.T, FLOAT64, order="C"),
            np.array(model.parameters.T, FLOAT32, order="C"),
            _EMPTY_MATRIX if offset is None else np.array(offset.T, FLOAT64, order="C"),
            np.empty(model.n_classes),
            np.array([np.zeros(d), np.ones(d)]),
            np.ones((2, d + 1)),
        )
        if model.scaling is not None:
            self.weights.scaling[:] = model.scaling.to_dense(d)
        # These initial values make the first block compute the norms.
        self.max_norm_bound, self.norm_bound_limit = math.inf, 0.0
        self.device_weights: Array = None

        self.raw_rows = _EMPTY_MATRIX if is_float32 else None
        """All of X in float64, for `scan_block`, or None to convert it by chunks."""
        if self.context is HOST and not is_float32:
            is_c_float64 = self.X.dtype == FLOAT64 and self.X.flags.c_contiguous
            if (
                is_c_float64 and self.X.flags.aligned
            ) or 32 * n_rows * d <= _EXTRA_CACHE_BYTES:
                self.raw_rows = self.X = np.require(self.X, FLOAT64, ["C", "A"])
        cache_bytes = _EXTRA_CACHE_BYTES + 4 * n_rows * d
        cache_bytes = (
            _EXTRA_CACHE_BYTES // 2 if is_memory_mapped(self.X) else cache_bytes
        )
        n_copies = 1 if self.context is HOST else 4  # a device's operands are larger
        self.max_cached_visits = (
            cache_bytes // (4 * (n_copies * d + block_rows + 9))
            if batch.may_repeat
            else 0
        )
        self.cached_blocks: dict[int, list[tuple[DenseBlock, Array]]] = {}
        """The prepared chunks of the default row order, by their first visit."""

    def get_state(self) -> WeightState:
        exact, offsets = self.weights.exact, self.weights.offsets
        with np.errstate(all="ignore"):
            model = LinearModel(exact.astype(self.dtype).T, self.scaling)
        return WeightState(
            model, offsets.copy().T if len(offsets) else None, self.n_visits
        )

    def run_epoch(self, row_indices: HostArray | None, losses: HostArray | None) -> int:
        targets, n_mistakes = self.batch.targets, 0
        is_default_order = row_indices is targets.row_indices
        epoch_size = targets.size if row_indices is None else len(row_indices)
        for span in iter_row_blocks(epoch_size, 1, self.rows_per_chunk):
            indices = span if row_indices is None else row_indices[span]
            blocks = self.cached_blocks.get(span.start) if is_default_order else None
            raw_rows = self.raw_rows
            if blocks is None or raw_rows is None:
                chunk = to_host(take_rows(self.X, indices))
                chunk = np.require(chunk, self.dtype, ["C", "A"])
                raw_rows = chunk if raw_rows is None else raw_rows
                blocks = blocks or self._prepare_blocks(chunk, indices)
                if is_default_order and span.stop <= self.max_cached_visits:
                    self.cached_blocks[span.start] = blocks
            for i, (block, device_rows) in enumerate(blocks):
                block_losses = np.zeros(0 if losses is None else len(block.labels))
                n_mistakes += self._train_block(
                    block, device_rows, raw_rows, block_losses
                )
                if losses is not None:
                    losses[span][i * self.rows_per_block :][: len(block_losses)] = (
                        block_losses
                    )
        return n_mistakes

    def _prepare_blocks(
        self, chunk: HostArray, indices: slice | HostArray
    ) -> list[tuple[DenseBlock, Array]]:
        """Split `chunk`, which is `X[indices]`, into (block, left operand) pairs."""
        n_rows, d = chunk.shape
        targets = self.batch.targets
        multiplier = self.multiplier
        rows = np.ones((n_rows, d + 1), FLOAT32)
        if self.scaling is not None:
            shift, scale = self.weights.scaling.astype(self.dtype)
            chunk = chunk - shift
            chunk *= scale
        rows[:, :d] = chunk
        norms = _compute_norm_bounds(rows)
        norms[norms > _MAX_SAFE_NORM] = math.inf
        updates = rows.copy()
        updates[:, d] = self.settings.fit_intercept
        labels = targets.labels[indices].astype(np.int64)
        step_sizes = targets.get_step_sizes(indices).astype(FLOAT64)
        raw_indices = np.arange(n_rows)
        if self.raw_rows is not None:
            raw_indices = (
                raw_indices + indices.start
                if isinstance(indices, slice)
                else indices.copy()
            )
        blocks = []
        for span in iter_row_blocks(n_rows, 1, self.rows_per_block):
            device_rows = multiplier.prepare_left(self.context.to_device(rows[span]))
            gram = self._multiply_to_host(
                device_rows,
                multiplier.prepare_right(self.context.to_device(updates[span])),
            )
            block = DenseBlock(
                rows[span],
                norms[span],
                gram,
                labels[span],
                step_sizes[span],
                raw_indices[span],
            )
            blocks.append((block, device_rows))
        return blocks

    def _train_block(
        self,
        block: DenseBlock,
        device_rows: Array,
        raw_rows: HostArray,
        losses: HostArray,
    ) -> int:
        """Score and scan one block, and return its number of mistakes."""
        weights = self.weights
        if not self.max_norm_bound <= self.norm_bound_limit:
            weights.norm_bounds[:] = _compute_norm_bounds(weights.approximate)
            self.max_norm_bound = float(weights.norm_bounds.max())
            self.norm_bound_limit = _MAX_NORM_BOUND_GROWTH * self.max_norm_bound
        if self.device_weights is None:
            self.device_weights = self.multiplier.prepare_right(
                self.context.to_device(weights.approximate)
            )
        scores = self._multiply_to_host(device_rows, self.device_weights)
        n_mistakes, self.max_norm_bound = self.scan_block(
            block,
            raw_rows,
            scores,
            weights,
            self.settings,
            self.max_norm_bound,
            self.n_visits,
            losses,
        )
        if n_mistakes == NOT_FINITE:
            raise FloatingPointError
        # On the host, `device_weights` is a view, so it is never stale.
        if n_mistakes and self.context is not HOST:
            self.device_weights = None
        self.n_visits += len(scores)
        return int(n_mistakes)

    def _multiply_to_host(self, left: Array, right: Array) -> HostArray:
        if self.context is HOST:
            return np.asarray(left @ right)
        return np.array(
            to_host(self.multiplier.multiply_operands(left, right)), FLOAT32, order="C"
        )


def _compute_norm_bounds(rows: HostArray) -> HostArray:
    """Return upper bounds on the norms of float32 `rows`, before they were rounded."""
    norms = np.sqrt(np.vecdot(rows, rows), dtype=FLOAT64) + get_norm_floor(FLOAT32)
    return np.asarray(norms * compute_norm_growth(rows.shape[1] + 2, FLOAT32))
