"""The row-wise part of the mini-batch rule, with its products on int8 tensor cores.

All arrays are C-contiguous, and padded to whole blocks. No program reads what another
program of the same launch writes. A leading integer is the only argument that changes
between launches.
"""

import triton.language as tl

from ...._core import minibatch
from .layout import Matrix, jit, load_features

_CODES_PER_STD = tl.constexpr(float(minibatch.CODES_PER_STD))
_MAX_CODE = tl.constexpr(float(minibatch.MAX_CODE))
_RAMP_LEVELS = tl.constexpr(float(minibatch.RAMP_LEVELS))
_UPDATE_UNIT = tl.constexpr(minibatch.UPDATE_UNIT)
_SHARE_SCALE = tl.constexpr(2**minibatch.SHARE_BITS)
_ROUNDING_OFFSET = tl.constexpr(1.5 * 2**23)
_INFINITY = tl.constexpr(float("inf"))


@jit
def round_half_even(values: tl.tensor) -> tl.tensor:
    """For float32 values of magnitude below 2²²."""
    return (values + _ROUNDING_OFFSET) - _ROUNDING_OFFSET


@jit
def encode_rows_kernel(
    n_rows: tl.tensor,
    X: Matrix,
    row_indices_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    transposed_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    padded_rows: tl.tensor,
    padded_width: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Write the rows' codes in both layouts, as int8 products need. Padding is zero."""
    positions = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    columns = tl.program_id(1).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    rows = tl.load(row_indices_ptr + tl.minimum(positions, n_rows - 1))
    values = load_features(X, rows[:, None], columns[None, :], DTYPE).to(tl.float32)
    if tl.max(tl.where(tl.abs(values) < _INFINITY, 0, 1)):
        tl.store(counts_ptr + 1, 1)
    values = tl.where(columns[None, :] == X.width, 1.0, values) * _CODES_PER_STD
    values = round_half_even(tl.minimum(tl.maximum(values, -_MAX_CODE), _MAX_CODE))
    codes = tl.where(positions[:, None] < n_rows, values, 0.0).to(tl.int8)
    tl.store(codes_ptr + positions[:, None] * padded_width + columns[None, :], codes)
    transposed_offsets = columns[:, None] * padded_rows + positions[None, :]
    tl.store(transposed_ptr + transposed_offsets, tl.trans(codes))


@jit
def multiply_codes_kernel(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    products_ptr: tl.tensor,
    n_left_rows: tl.tensor,
    n_right_rows: tl.tensor,
    depth: tl.tensor,
    split_depth: tl.tensor,
    BLOCK_LEFT: tl.constexpr,
    BLOCK_RIGHT: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """Write left × rightᵀ in int32, once for each `split_depth` of the inner axis."""
    left_rows = tl.program_id(0).to(tl.int64) * BLOCK_LEFT + tl.arange(0, BLOCK_LEFT)
    right_rows = tl.program_id(1).to(tl.int64) * BLOCK_RIGHT + tl.arange(0, BLOCK_RIGHT)
    split = tl.program_id(2).to(tl.int64)
    inner = split * split_depth + tl.arange(0, BLOCK_DEPTH)
    left_ptrs = left_ptr + left_rows[:, None] * depth + inner[None, :]
    right_ptrs = right_ptr + right_rows[None, :] * depth + inner[:, None]
    products = tl.zeros((BLOCK_LEFT, BLOCK_RIGHT), tl.int32)
    for _ in range(0, split_depth, BLOCK_DEPTH):
        left, right = tl.load(left_ptrs), tl.load(right_ptrs)
        products = tl.dot(left, right, products, out_dtype=tl.int32)
        left_ptrs += BLOCK_DEPTH
        right_ptrs += BLOCK_DEPTH
    offsets = (split * n_left_rows + left_rows[:, None]) * n_right_rows
    tl.store(products_ptr + offsets + right_rows[None, :], products)


@jit
def load_scores(
    products_ptr: tl.tensor,
    units_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    classes: tl.tensor,
    offsets: tl.tensor,
) -> tl.tensor:
    products = tl.load(products_ptr + offsets).to(tl.float32)
    return products * tl.load(units_ptr + classes) + tl.load(biases_ptr + classes)


@jit
def compute_squared_ramp(score_gaps: tl.tensor) -> tl.tensor:
    ramp = round_half_even(tl.maximum(score_gaps, -_RAMP_LEVELS)) + _RAMP_LEVELS
    return ramp * ramp


@jit
def compute_coefficients_kernel(
    n_rows: tl.tensor,
    products_ptr: tl.tensor,
    units_ptr: tl.tensor,
    biases_ptr: tl.tensor,
    row_indices_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    padded_classes: tl.tensor,
    padded_rows: tl.tensor,
    BLOCK_CLASSES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """Write each class's update coefficient for some rows, and count their mistakes.

    The three loops find the best score, the total of the ramps, and the shares of it.
    A padding class has the bias −∞.
    """
    positions = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    first_classes = tl.arange(0, BLOCK_CLASSES).to(tl.int64)[:, None]
    maxima = tl.full((BLOCK_CLASSES, BLOCK_ROWS), -_INFINITY, tl.float32)
    for start in range(0, padded_classes, BLOCK_CLASSES):
        classes = first_classes + start
        offsets = classes * padded_rows + positions[None, :]
        scores = load_scores(products_ptr, units_ptr, biases_ptr, classes, offsets)
        maxima = tl.maximum(maxima, scores)
    best = tl.max(maxima, 0)[None, :]

    sums = tl.zeros((BLOCK_CLASSES, BLOCK_ROWS), tl.float32)
    for start in range(0, padded_classes, BLOCK_CLASSES):
        classes = first_classes + start
        offsets = classes * padded_rows + positions[None, :]
        scores = load_scores(products_ptr, units_ptr, biases_ptr, classes, offsets)
        sums += compute_squared_ramp(scores - best)
    totals = tl.maximum(tl.sum(sums, 0).to(tl.int32), 1)
    numerators = tl.full((BLOCK_ROWS,), _UPDATE_UNIT * _SHARE_SCALE, tl.int32)
    factors = (numerators // totals).to(tl.float32) * (1 / _SHARE_SCALE)

    is_row = positions < n_rows
    rows = tl.load(row_indices_ptr + tl.minimum(positions, n_rows - 1))
    labels = tl.where(is_row, tl.load(labels_ptr + rows), -1)[None, :]
    mistakes = tl.zeros((BLOCK_CLASSES, BLOCK_ROWS), tl.int32)
    for start in range(0, padded_classes, BLOCK_CLASSES):
        classes = first_classes + start
        offsets = classes * padded_rows + positions[None, :]
        scores = load_scores(products_ptr, units_ptr, biases_ptr, classes, offsets)
        shares = round_half_even(compute_squared_ramp(scores - best) * factors[None, :])
        coefficients = tl.where(classes == labels, -shares + _UPDATE_UNIT, -shares)
        mistakes += (coefficients > 0).to(tl.int32)
        tl.store(coefficients_ptr + offsets, coefficients.to(tl.int8))
    tl.atomic_add(counts_ptr, tl.sum(mistakes), sem="relaxed")
