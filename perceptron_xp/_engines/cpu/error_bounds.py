"""Bounds on the difference between approximate scores and the reference score.

Write N for a row's ‖(x, 1)‖, and R for a bound on every class's ‖(w, b)‖. A dense row's
class is certain if its score gap exceeds `compute_dense_error_factor` · N · R, plus
`compute_dense_margin_error` if there is a margin. The constants have little slack:
tests/hard_cases.py holds cases that come close to them.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from ..._core.error_bounds import (
    compute_error_factor,
    compute_margin_error,
    compute_norm_growth,
    get_norm_floor,
)
from ..._utils.array_api import FLOAT32, DType
from .. import numba_cache
from .simd.emitter import LANES
from .simd.vector import TAG_COUNT, Vector, splat_scalar

RUN_LENGTH = 256
"""The terms in one partial sum (a "run"). It keeps a run in the L1 cache, and its
rounding error small."""
INT16_RANGE = 32_700
"""The quantization steps in a norm. It is below 2^15 by more than the norm's rounding
error."""
INT16_MAX_FEATURES = 2**14
MAX_OUTLIER_FEATURES = TAG_COUNT
"""The maximum number of features that approximate scores may exclude."""
NORM_FLOOR = np.float32(get_norm_floor(FLOAT32))
MAX_SAFE_MAGNITUDE = float(np.finfo(np.float32).max) / 8
"""A float32 sum cannot overflow if its terms' absolute values add up to less."""

_MAX_CORRECTIONS = LANES
"""The maximum number of mistakes between scoring a row and deciding it."""
_OVERFLOW_HEADROOM = np.float32(16)
_OUTLIER_OVERFLOW_HEADROOM = np.float32(2 * MAX_OUTLIER_FEATURES)
_SMALLEST_NORMAL = np.finfo(np.float32).tiny
_ROUNDING_SLACK = np.float32(1 + 2**-12)


@cache
def compute_dense_error_factor(
    n_features: int,
    dtype: DType,
    is_binary: bool,
    is_int16: bool,
    has_margin: bool = False,
) -> float:
    """Return the score gap that makes a dense decision certain, divided by N · R.

    It counts the roundings of one term of an approximate score. The casts of x and w,
    the difference of two classes, and the product make four. Then come the sums within
    a run, between its accumulators, and across runs.

    A score correction is such a sum too, for the weights step_size·x, which
    `grow_norm_bound` adds to R; its step size is cast and multiplied. Each correction
    rounds the score once more, and omits the rounding of the exact update. The
    comparison takes two more, and a class tag up to TAG_COUNT units in the last place,
    of two roundoffs each. Sums of int16 products are exact, which leaves ample
    roundings for dequantizing them.

    N and R are themselves summed in float32, so each may be an underestimate.
    """
    sum_roundings = min(n_features, RUN_LENGTH) + 2 + (n_features // RUN_LENGTH + 1)
    decision_roundings = 2 * _MAX_CORRECTIONS + 2 + (0 if is_binary else 2 * TAG_COUNT)
    factor = compute_error_factor(
        n_features,
        dtype,
        4 + sum_roundings + 3 + decision_roundings,
        FLOAT32,
        has_margin,
    )
    norm_underestimate = compute_norm_growth(n_features, FLOAT32) ** 2
    if norm_underestimate > 2:  # more than _OVERFLOW_HEADROOM covers
        return math.inf
    return (
        2
        * norm_underestimate
        * (factor + is_int16 * compute_quantization_error_factor(n_features))
    )


def compute_quantization_error_factor(n_features: int) -> float:
    """Return the term that int16 quantization adds to the error factor.

    Each element is off by at most half a quantization step, so a vector by √n_features
    / 2 steps. That holds for both operands of a product. An extra 1/16 covers the
    product of the two errors.
    """
    return 1.0625 * math.sqrt(n_features) / INT16_RANGE


def compute_dense_margin_error(
    n_features: int, dtype: DType, is_binary: bool, margin: float
) -> float:
    """Return the absolute error that `margin` adds to an approximate score.

    The margin enters the score with the bias, and is not quantized.

    A test can exercise only the infinite case. The margin's rounding can decide only a
    near-tie of the true class, and there the margin is at most 2·N·R. It undergoes none
    of the roundings within a run, so the slack in `compute_dense_error_factor` covers
    it too.
    """
    if margin > MAX_SAFE_MAGNITUDE:
        return math.inf
    return compute_margin_error(
        compute_dense_error_factor(n_features, dtype, is_binary, False, True), margin
    )


@cache
def compute_sparse_error_factor(
    n_features: int, dtype: DType, max_row_length: int
) -> float:
    """Return the score gap that makes a sparse decision certain, divided by Σ|term|.

    A term undergoes two casts and its product, the sums of its run, two sums for each
    run, a margin and the comparison. The bound on Σ|term| is summed in float32, so like
    a norm it may be an underestimate.
    """
    roundings = (
        3 + min(max_row_length, RUN_LENGTH) + 2 * (max_row_length // RUN_LENGTH + 1) + 1
    )
    sum_underestimate = compute_norm_growth(min(2 * max_row_length, 2**26), FLOAT32)
    factor = compute_error_factor(
        n_features, dtype, roundings, FLOAT32, has_margin=True
    )
    return 2 * sum_underestimate * factor if sum_underestimate < 2 else math.inf


@numba_cache.register_inline
def compute_row_error_bounds(
    error_factor: np.float32, norms: Vector, norm_bound: np.float32
) -> Vector:
    """Return the score gap that makes a decision certain, for rows with these `norms`.

    The bound overflows well before any score can, and then no decision is certain.
    """
    return (
        norms
        * splat_scalar(norm_bound * _OVERFLOW_HEADROOM)
        * splat_scalar(error_factor / _OVERFLOW_HEADROOM)
    )


@numba_cache.register_inline
def compute_outlier_error(
    error_factor: np.float32, max_abs_term: np.float32
) -> np.float32:
    """Return what an outlier feature adds to a row's error bound.

    `max_abs_term` bounds the feature's term in every class's score. Each outlier
    feature costs a term one more rounding. While a near-tie is being resolved, the
    roundings that `compute_dense_error_factor` reserves for class tags cover that. This
    bound also overflows before any score can.
    """
    return (
        max_abs_term
        * _OUTLIER_OVERFLOW_HEADROOM
        * (error_factor / _OUTLIER_OVERFLOW_HEADROOM)
    )


@numba_cache.register_inline
def grow_norm_bound(
    norm_bound: Any, step_size: np.float32, row_norm: np.float32
) -> Any:
    """Return a bound on a class's norm after an update by a row of norm `row_norm`.

    It includes slack for the update's rounding, and for a `step_size` that underflowed.
    """
    return norm_bound * _ROUNDING_SLACK + (step_size + _SMALLEST_NORMAL) * row_norm
