"""Applying mistakes to the exact weights, the approximate weights and the average."""

from typing import Any, NamedTuple

import numpy as np

from ...._utils.array_api import HostArray
from ... import numba_cache
from ..simd.emitter import LANES
from ..simd.memory import prefetch_row_vector
from ..simd.vector import (
    Vector,
    disable_unrolling,
    load_vector,
    mask_lanes,
    splat_scalar,
    store_vector,
    to_float64,
)
from .kernel_weights import KernelWeights, read_scaled_vector, store_approximate_weights
from .tiles import LOG_ROW, LOG_VISITS, TileScratch

_PREFETCH_DISTANCE = 256
"""How many elements ahead to prefetch, in total over the rows being read."""


class Mistake(NamedTuple):
    row: int
    step_size: Any
    visits_before: int
    """The model's visit count before this mistake."""


@numba_cache.register_inline_if("is_binary", False)
def apply_multiclass_update(
    weights: KernelWeights,
    X: HostArray,
    mistake: Mistake,
    next_row: int,
    classes: tuple[int, int],
    fit_intercept: bool,
) -> None:
    """Apply one mistake to a model with three or more classes, prefetching `next_row`.

    `classes` is (predicted, true).
    """
    exact, (predicted_class, true_class) = weights.exact, classes
    step_sizes, inverse_quantization_step = (
        splat_scalar(mistake.step_size),
        splat_scalar(weights.quantization[1]),
    )
    last_prefetch = max(0, weights.n_features - LANES)  # stay within this row
    for block in range(len(weights.approximate)):
        disable_unrolling()
        j = block * LANES
        prefetch_row_vector(X, mistake.row, min(j + _PREFETCH_DISTANCE, last_prefetch))
        prefetch_row_vector(X, next_row, j)
        delta = step_sizes * read_scaled_vector(X, mistake.row, j, weights)
        if block == len(weights.approximate) - 1:
            delta = delta + mask_lanes(
                step_sizes, _get_bias_mask(weights, fit_intercept)
            )
        before = (
            load_vector(exact, (predicted_class, j)),
            load_vector(exact, (true_class, j)),
        )
        predicted_weights, true_weights = _update_block(
            weights, (classes, j), before, delta, mistake.visits_before
        )
        store_vector(exact, (predicted_class, j), predicted_weights)
        store_vector(exact, (true_class, j), true_weights)
        store_approximate_weights(
            weights,
            block,
            predicted_class,
            predicted_weights,
            inverse_quantization_step,
        )
        store_approximate_weights(
            weights, block, true_class, true_weights, inverse_quantization_step
        )


@numba_cache.register_inline_if("is_binary")
def apply_binary_updates(
    weights: KernelWeights,
    X: HostArray,
    scratch: TileScratch,
    n_logged: int,
    fit_intercept: bool,
) -> None:
    """Apply all logged mistakes to a binary model, keeping each block in registers.

    A logged step size is negative if class 0 is the true class.
    """
    exact, mistake_log, step_sizes = (
        weights.exact,
        scratch.mistake_log,
        scratch.step_sizes,
    )
    last_block = len(weights.approximate) - 1
    inverse_quantization_step, one = (
        splat_scalar(weights.quantization[1]),
        splat_scalar(exact.dtype.type(1)),
    )
    last_prefetch = max(0, weights.n_features - LANES)
    for block in range(last_block + 1):
        disable_unrolling()
        j = block * LANES
        bias = mask_lanes(
            one, _get_bias_mask(weights, fit_intercept and block == last_block)
        )
        pair = load_vector(exact, (0, j)), load_vector(exact, (1, j))
        for i in range(n_logged):
            disable_unrolling()
            prefetch_row_vector(
                X,
                mistake_log[i, LOG_ROW],
                min(j + _PREFETCH_DISTANCE // 4, last_prefetch),
            )
            delta = splat_scalar(step_sizes[i]) * (
                read_scaled_vector(X, mistake_log[i, LOG_ROW], j, weights) + bias
            )
            pair = _update_block(
                weights, ((0, 1), j), pair, delta, mistake_log[i, LOG_VISITS]
            )
        store_vector(exact, (0, j), pair[0])
        store_vector(exact, (1, j), pair[1])
        store_approximate_weights(
            weights, block, 0, pair[1] - pair[0], inverse_quantization_step
        )


@numba_cache.register_inline
def _get_bias_mask(weights: KernelWeights, has_bias: bool) -> int:
    """Return the bitmask of the bias's lane in the last block, or 0 without a bias."""
    return has_bias << (weights.n_features & (LANES - 1))


@numba_cache.register_inline
def _update_block(
    weights: KernelWeights,
    location: tuple[tuple[int, int], int],
    before: tuple[Vector, Vector],
    delta: Vector,
    visits_before: int,
) -> tuple[Vector, Vector]:
    """Return `(before[0] - delta, before[1] + delta)`, and update the average.

    `location` is ((predicted class, true class), first feature of the block).
    """
    after = before[0] - delta, before[1] + delta
    if weights.average_offset.shape[0]:
        (classes, j), visit_counts = location, splat_scalar(np.float64(visits_before))
        _update_average_offset(
            weights.average_offset, (classes[0], j), visit_counts, before[0], after[0]
        )
        _update_average_offset(
            weights.average_offset, (classes[1], j), visit_counts, before[1], after[1]
        )
    return after


@numba_cache.register_inline
def _update_average_offset(
    average_offset: HostArray,
    index: tuple[int, int],
    visits_before: Vector,
    old: Vector,
    new: Vector,
) -> None:
    store_vector(
        average_offset,
        index,
        load_vector(average_offset, index)
        + visits_before * (to_float64(new) - to_float64(old)),
    )
