"""Tiles of 16 rows: packing them, and computing and correcting approximate scores.

`tiles` has the shape (n_tiles, n_lines, 16). A line is a vector with one value for each
of the tile's rows, so nothing here adds across lanes. Each tile has a header, and then
its features in the layout that `intrinsics` describes.
"""

from typing import Any, NamedTuple

import numpy as np

from ...._utils.array_api import FLOAT32, DType, HostArray
from ... import numba_cache
from ..error_bounds import INT16_RANGE, RUN_LENGTH
from ..simd import signatures
from ..simd.emitter import LANES
from ..simd.memory import (
    allocate_aligned,
    is_column_major,
    prefetch_row_vector,
    read_column_vector,
    read_row_vector,
    round_up_to_multiple,
)
from ..simd.signatures import INT64
from ..simd.vector import (
    Vector,
    compute_abs,
    compute_sqrt,
    disable_unrolling,
    load_vector,
    make_index_range,
    mask_lanes,
    multiply_add,
    prefetch_element,
    select_if_greater,
    splat_scalar,
    store_vector,
    to_float32,
)
from .intrinsics import (
    HEADER_LINES,
    MAX_GROUP_COLUMNS,
    UNROLL_FACTOR,
    add_products,
    compute_row_products,
    quantize_pair,
    transpose_block,
)
from .kernel_weights import KernelWeights, mask_outliers, read_scaled_vector
from .ranking import CLASS_GROUP_SIZE

NORMS_LINE, LABELS_LINE = range(HEADER_LINES)
"""The header lines, with each row's ‖(x, 1)‖ and class index. A negative norm marks a
row with a nonzero outlier feature. Its quantization step is then negative too, which
leaves its scores unchanged."""
LOG_ROW, LOG_VISITS, LOG_PREDICTED, LOG_TRUE = _LOG_FIELDS = range(4)
"""The columns of `TileScratch.mistake_log`."""
_INVERSE_INT16_RANGE = np.float32(1 / INT16_RANGE)


class TileScratch(NamedTuple):
    """One thread's working memory."""

    row_indices: HostArray
    """The 16 rows of the tile being packed, then the 16 of the next tile."""
    mistake_log: HostArray
    """The mistakes whose weight updates are pending."""
    step_sizes: HostArray
    """The step size of each logged mistake."""
    transpose_buffer: HostArray
    staging_tile: HostArray
    """One float32 tile, before it is quantized to int16."""
    scores: HostArray
    """A line for each column of approximate weights, then each class group's top two.
    """
    terms: HostArray
    """For the reference score, in the model's dtype: a row of X, and its products."""
    norm_bounds: HostArray
    """For each class, a running bound on ‖(w, b)‖."""


def make_tile_scratch_type(dtype: DType) -> Any:
    lines, staging_tile = (
        signatures.make_vector_array_type(2),
        signatures.make_vector_array_type(3),
    )
    index_arrays = (
        signatures.make_array_type(INT64, 1),
        signatures.make_array_type(INT64, 2, len(_LOG_FIELDS)),
    )
    step_sizes, terms = (
        signatures.make_array_type(dtype, 1),
        signatures.make_array_type(dtype, 2),
    )
    norm_bounds = signatures.make_array_type(FLOAT32, 1)
    return signatures.make_namedtuple_type(
        TileScratch(
            *index_arrays, step_sizes, lines, staging_tile, lines, terms, norm_bounds
        )
    )


def allocate_tile_scratch(weights: KernelWeights) -> TileScratch:
    (n_classes, width), dtype = weights.exact.shape, weights.exact.dtype
    n_staging_lines = (
        weights.is_int16 * round_up_to_multiple(weights.n_features, 2 * UNROLL_FACTOR)
        + HEADER_LINES
    )
    lines = allocate_aligned(
        (
            LANES
            + n_staging_lines
            + n_classes
            + 2 * (n_classes // CLASS_GROUP_SIZE + 1),
            LANES,
        ),
        FLOAT32,
    )
    transpose_buffer, staging_tile = (
        lines[:LANES],
        lines[None, LANES : LANES + n_staging_lines],
    )
    terms = allocate_aligned((2, width + LANES), dtype)
    index_arrays = (
        np.empty(2 * LANES, INT64),
        np.empty((LANES, len(_LOG_FIELDS)), INT64),
    )
    step_sizes, scores = np.empty(LANES, dtype), lines[LANES + n_staging_lines :]
    return TileScratch(
        *index_arrays,
        step_sizes,
        transpose_buffer,
        staging_tile,
        scores,
        terms,
        np.empty(n_classes, FLOAT32),
    )


def allocate_tiles(n_tiles: int, weights: KernelWeights) -> HostArray:
    """Allocate tiles. They have no feature lines if the error factor is infinite."""
    n_lines = (
        -(-weights.n_features >> weights.is_int16)
        if weights.error_factor < np.inf
        else 0
    )
    return allocate_aligned(
        (n_tiles, round_up_to_multiple(n_lines, UNROLL_FACTOR) + HEADER_LINES, LANES),
        FLOAT32,
    )


@numba_cache.register_inline
def select_tile_rows(scratch: TileScratch, first: int, n_rows: int) -> None:
    """Select consecutive rows from `first` for `pack_tile`, clamped to `n_rows` − 1."""
    store_vector(scratch.row_indices, (0,), make_index_range(first, n_rows - 1))
    store_vector(
        scratch.row_indices, (LANES,), make_index_range(first + LANES, n_rows - 1)
    )


@numba_cache.register_inline
def pack_tile(
    X: HostArray,
    weights: KernelWeights,
    scratch: TileScratch,
    tiles: HostArray,
    tile_index: int,
) -> None:
    """Fill a tile from `scratch.row_indices`, and prefetch the next tile's rows."""
    by_column = is_column_major(X)
    for lane in range(1, LANES):
        by_column = (
            by_column and scratch.row_indices[lane] == scratch.row_indices[0] + lane
        )
    float_tiles, float_tile_index = (
        (scratch.staging_tile, 0) if weights.is_int16 else (tiles, tile_index)
    )
    if by_column:
        squares, outlier_mask = _copy_columns(
            X, weights, scratch.row_indices[0], float_tiles, float_tile_index
        )
    else:
        squares, outlier_mask = _transpose_rows(
            X, weights, scratch, float_tiles, float_tile_index
        )
    # Scaled by 4, so that a norm overflows before any Gram matrix entry can.
    quadrupled_norms = compute_sqrt(
        (squares + splat_scalar(np.float32(1))) * splat_scalar(np.float32(16))
    )
    quadrupled_norms = mask_lanes(quadrupled_norms, ~outlier_mask) - mask_lanes(
        quadrupled_norms, outlier_mask
    )
    store_vector(
        tiles,
        (tile_index, NORMS_LINE, 0),
        quadrupled_norms * splat_scalar(np.float32(0.25)),
    )
    if weights.is_int16:
        inverse_quantization_step = (
            splat_scalar(np.float32(4 * INT16_RANGE)) / quadrupled_norms
        )
        for j in range(tiles.shape[1] - HEADER_LINES):
            disable_unrolling()
            even = load_vector(float_tiles, (0, HEADER_LINES + 2 * j, 0))
            odd = load_vector(float_tiles, (0, HEADER_LINES + 2 * j + 1, 0))
            store_vector(
                tiles,
                (tile_index, HEADER_LINES + j, 0),
                quantize_pair(even, odd, inverse_quantization_step),
            )


@numba_cache.register_inline
def _transpose_rows(
    X: HostArray,
    weights: KernelWeights,
    scratch: TileScratch,
    tiles: HostArray,
    tile_index: int,
) -> tuple[Vector, int]:
    """Fill a tile's feature lines from rows of `X`.

    Returns each row's sum of squares, and the bitmask of rows with a nonzero outlier
    feature.
    """
    row_indices, transpose_buffer, stop = (
        scratch.row_indices,
        scratch.transpose_buffer,
        tiles.shape[1],
    )
    squares, outlier_mask = splat_scalar(np.float32(0)), 0
    for j in range(0, stop - HEADER_LINES, LANES):
        shift, scale = (
            load_vector(weights.scaling, (0, j)),
            load_vector(weights.scaling, (1, j)),
        )
        for lane in range(LANES):
            values = read_row_vector(X, row_indices[lane], j, weights.exact)
            store_vector(transpose_buffer, (lane, 0), (values - shift) * scale)
            prefetch_row_vector(X, row_indices[LANES + lane], j)
        for lane in range(LANES * weights.has_outliers):
            disable_unrolling()
            values = read_scaled_vector(X, row_indices[lane], j, weights)
            inlier_values = mask_outliers(weights, j, values)
            outlier_mask |= (
                (compute_abs(values) > compute_abs(inlier_values)) != 0
            ) << lane
            store_vector(transpose_buffer, (lane, 0), inlier_values)
        squares = squares + transpose_block(
            transpose_buffer, tiles, (tile_index, HEADER_LINES + j, stop)
        )
    return squares, outlier_mask


@numba_cache.register_inline
def _copy_columns(
    X: HostArray, weights: KernelWeights, row: int, tiles: HostArray, tile_index: int
) -> tuple[Vector, int]:
    """As `_transpose_rows`, for 16 consecutive rows of a column-major `X`."""
    squares, outlier_mask = splat_scalar(np.float32(0)), 0
    for j in range(tiles.shape[1] - HEADER_LINES):
        disable_unrolling()
        line = splat_scalar(np.float32(0))
        if j < X.shape[1]:
            values = read_column_vector(X, row, j, weights.exact) - splat_scalar(
                weights.scaling[0, j]
            )
            inlier_values = values = values * splat_scalar(weights.scaling[1, j])
            if weights.has_outliers:
                inlier_values = values * splat_scalar(weights.inlier_mask[0, j])
                outlier_mask |= compute_abs(values) > compute_abs(inlier_values)
            line = to_float32(inlier_values)
        prefetch_element(X, (row + 2 * LANES, j, 0))
        prefetch_element(X, (row + 2 * LANES + LANES // 2, j, 0))
        store_vector(tiles, (tile_index, HEADER_LINES + j, 0), line)
        squares = multiply_add(line, line, squares)
    return squares, outlier_mask


@numba_cache.register_inline
def load_row_norms(tiles: HostArray, tile_index: int) -> tuple[Vector, int]:
    """Return the rows' norms, and the bitmask of rows with a nonzero outlier."""
    norms = load_vector(tiles, (tile_index, NORMS_LINE, 0))
    return compute_abs(norms), splat_scalar(np.float32(0)) > norms


@numba_cache.register_inline
def _compute_dequantization_scale(
    tiles: HostArray, tile_index: int, weights: KernelWeights, quantization_step: Any
) -> Vector:
    """Return each row's factor from an int16 dot product to a score; 1 for float32.

    `quantization_step` is that of the product's other operand.
    """
    if weights.is_int16:
        return load_vector(tiles, (tile_index, NORMS_LINE, 0)) * splat_scalar(
            quantization_step * _INVERSE_INT16_RANGE
        )
    return splat_scalar(np.float32(1))


@numba_cache.register_inline
def _compute_margins(
    tiles: HostArray,
    tile_index: int,
    column: int,
    weights: KernelWeights,
    margin: Vector,
) -> Vector:
    """Return what to subtract from a column's scores: `margin` for the true class."""
    labels, zero = (
        load_vector(tiles, (tile_index, LABELS_LINE, 0)),
        splat_scalar(np.float32(0)),
    )
    if weights.is_binary:
        return select_if_greater(labels, zero, margin, zero - margin)
    return select_if_greater(
        compute_abs(labels - splat_scalar(np.float32(column))), zero, zero, margin
    )


@numba_cache.register_inline
def score_tile(
    tiles: HostArray,
    task_range: tuple[int, int, int],
    weights: KernelWeights,
    scores: HostArray,
    margin: Any,
) -> None:
    """Compute a tile's approximate scores, including biases and the margin.

    `task_range` is (tile index, start column, stop column).
    """
    approximate, n_features, is_int16 = (
        weights.approximate,
        weights.n_features,
        weights.is_int16,
    )
    tile_index, start_column, stop_column = (
        (task_range[0], 0, 1) if weights.is_binary else task_range
    )
    for column in range(start_column, stop_column):
        disable_unrolling()
        store_vector(
            scores,
            (column, 0),
            splat_scalar(
                approximate[n_features >> 4, column, n_features & (LANES - 1)]
            ),
        )
    for column in range(start_column, stop_column if margin else 0):
        disable_unrolling()
        margins = _compute_margins(
            tiles, tile_index, column, weights, splat_scalar(np.float32(margin))
        )
        store_vector(scores, (column, 0), load_vector(scores, (column, 0)) - margins)
    scale = _compute_dequantization_scale(
        tiles, tile_index, weights, weights.quantization[0]
    )
    start, stop = 0, tiles.shape[1] - HEADER_LINES
    while start < stop:
        span = (tile_index, start, min(start + RUN_LENGTH, stop))
        first = start_column
        while first < stop_column:
            n_remaining = stop_column - first
            # Split the last two groups evenly, because a small one is inefficient.
            count = (
                n_remaining
                if n_remaining <= MAX_GROUP_COLUMNS
                else min(MAX_GROUP_COLUMNS, (n_remaining + 1) >> 1)
            )
            add_products(
                tiles, span, approximate, (first, count), scores, is_int16, scale
            )
            first += count
        start += RUN_LENGTH


@numba_cache.register_inline
def compute_gram_row(
    tiles: HostArray,
    tile_index: int,
    lane: int,
    weights: KernelWeights,
    fit_intercept: bool,
) -> Vector:
    """Return each row's score change for a unit step along the row in `lane`.

    A binary model's single score changes twice as much, towards that row's class.
    """
    total = splat_scalar(np.float32(fit_intercept))
    scale = _compute_dequantization_scale(
        tiles,
        tile_index,
        weights,
        tiles[tile_index, NORMS_LINE, lane] * _INVERSE_INT16_RANGE,
    )
    if weights.is_binary:
        signed_factor = splat_scalar(
            tiles[tile_index, LABELS_LINE, lane] * np.float32(4) - np.float32(2)
        )
        total, scale = total * signed_factor, scale * signed_factor
    start, stop = 0, tiles.shape[1] - HEADER_LINES
    while start < stop:
        span = tile_index, start, min(start + RUN_LENGTH, stop)
        products = compute_row_products(tiles, span, lane, weights.is_int16)
        total = multiply_add(products, scale, total)
        start += RUN_LENGTH
    return total


@numba_cache.register_inline
def correct_scores(
    scores: HostArray,
    weights: KernelWeights,
    classes: tuple[int, int],
    step_size: Any,
    gram_row: Vector,
) -> None:
    """Correct the tile's scores for a mistake. `classes` is (predicted, true)."""
    predicted_class, true_class = classes
    if weights.is_binary:
        store_vector(
            scores,
            (0, 0),
            multiply_add(
                splat_scalar(step_size), gram_row, load_vector(scores, (0, 0))
            ),
        )
    else:
        predicted_scores, true_scores = (
            load_vector(scores, (predicted_class, 0)),
            load_vector(scores, (true_class, 0)),
        )
        store_vector(
            scores,
            (predicted_class, 0),
            multiply_add(splat_scalar(-step_size), gram_row, predicted_scores),
        )
        store_vector(
            scores,
            (true_class, 0),
            multiply_add(splat_scalar(step_size), gram_row, true_scores),
        )
