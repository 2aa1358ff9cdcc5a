"""A model's weights in the layouts that the dense kernels use."""

import math
from typing import Any, NamedTuple

import numpy as np

from ...._core.weights import LinearModel
from ...._utils.array_api import FLOAT32, FLOAT64, DType, HostArray
from ... import numba_cache
from .. import error_bounds
from ..error_bounds import INT16_RANGE, NORM_FLOOR
from ..simd import signatures
from ..simd.emitter import LANES
from ..simd.memory import allocate_aligned, read_row_vector, round_up_to_multiple
from ..simd.signatures import BOOL_TYPE, FLOAT32_TYPE, INT64_TYPE
from ..simd.vector import (
    Vector,
    disable_unrolling,
    load_vector,
    multiply_add,
    reduce_sum_pairwise,
    splat_scalar,
    store_vector,
    to_float32,
)
from .intrinsics import store_quantized

_MIN_HEADROOM_RATIO = np.float32(1 / 16)
_LARGE_TILE_BYTES = 2**25


class KernelWeights(NamedTuple):
    """A working copy of a model, as a kernel argument."""

    exact: HostArray
    """Shape (n_classes, n_features + 1, zero-padded to whole vectors), in the model's
    dtype. The element at index n_features is the bias."""
    approximate: HostArray
    """The same in float32 or int16, in the layout that `intrinsics` describes. A binary
    model has one column: class 1 minus class 0."""
    quantization: HostArray
    """The quantization step of the int16 weights, and its inverse."""
    average_offset: HostArray
    """`WeightState.average_offset`, shaped like `exact`, or with no rows."""
    scaling: HostArray
    """The shifts and the scales, as two rows as wide as `exact`."""
    inlier_mask: HostArray
    """If `has_outliers`, one row as wide as `exact`: 0 for an outlier feature, else 1.
    """
    has_outliers: bool
    is_binary: bool
    is_int16: bool
    """Whether the approximate weights and the tiles are in the int16 format."""
    n_features: int
    error_factor: Any
    """From `compute_dense_error_factor`. If it is infinite, every row is decided by the
    reference score."""
    margin_error: Any


def make_weights_type(dtype: DType, is_binary: bool | None = None) -> Any:
    """Return the Numba type of `KernelWeights`. A non-None `is_binary` is a literal."""
    exact, approximate = (
        signatures.make_array_type(dtype, 2),
        signatures.make_vector_array_type(3),
    )
    quantization, average_offset = (
        signatures.make_array_type(FLOAT32, 1),
        signatures.make_array_type(FLOAT64, 2),
    )
    arrays = exact, approximate, quantization, average_offset, exact, exact
    binary_type = (
        BOOL_TYPE if is_binary is None else signatures.make_literal_type(is_binary)
    )
    flags = BOOL_TYPE, binary_type, BOOL_TYPE
    return signatures.make_namedtuple_type(
        KernelWeights(*arrays, *flags, INT64_TYPE, FLOAT32_TYPE, FLOAT32_TYPE)
    )


def create_kernel_weights(
    model: LinearModel,
    average_offset: HostArray | None = None,
    margin: float = 0.0,
    outlier_features: tuple[int, ...] = (),
    is_int16: bool = False,
) -> KernelWeights:
    """Copy `model` into the kernels' layout.

    The approximate weights are uninitialized until `refresh_approximate_weights`.
    """
    n_features, n_classes = model.n_features, model.n_classes
    width = round_up_to_multiple(n_features + 1, LANES)

    def transpose_and_pad(parameters: HostArray) -> HostArray:
        rows = allocate_aligned((n_classes, width), parameters.dtype, zeros=True)
        rows[:, : n_features + 1] = parameters.T
        return rows

    approximate = allocate_aligned(
        (width // LANES, 1 if n_classes == 2 else n_classes, LANES), FLOAT32
    )
    average_offset = (
        np.empty((0, width))
        if average_offset is None
        else transpose_and_pad(average_offset)
    )
    arrays = (
        transpose_and_pad(model.parameters),
        approximate,
        np.empty(2, FLOAT32),
        average_offset,
    )
    error_factor = error_bounds.compute_dense_error_factor(
        n_features, model.dtype, n_classes == 2, is_int16, bool(margin)
    )
    if 4 * LANES * n_features > max(
        _LARGE_TILE_BYTES, 2 * model.size * model.dtype.itemsize
    ):
        error_factor = math.inf  # a tile would far exceed the model and the CPU cache
    scaling = (
        np.zeros((2, width), model.dtype)
        if model.scaling is None
        else model.scaling.to_dense(width)
    )
    scaling[1, : n_features * (model.scaling is None)] = 1
    margin_error = margin and error_bounds.compute_dense_margin_error(
        n_features, model.dtype, n_classes == 2, margin
    )
    inlier_mask = arrays[0]
    if outlier_features:
        inlier_mask = np.ones((1, width), model.dtype)
        inlier_mask[0, outlier_features] = 0
    flags = bool(outlier_features), n_classes == 2, is_int16
    return KernelWeights(
        *arrays, scaling, inlier_mask, *flags, n_features, error_factor, margin_error
    )


@numba_cache.register_inline
def read_scaled_vector(
    X: HostArray, row: int, j: int, weights: KernelWeights
) -> Vector:
    """Load 16 features of a row from `j`, in the model's dtype and standardized."""
    values = read_row_vector(X, row, j, weights.exact)
    return (values - load_vector(weights.scaling, (0, j))) * load_vector(
        weights.scaling, (1, j)
    )


@numba_cache.register_inline
def mask_outliers(weights: KernelWeights, j: int, values: Vector) -> Vector:
    """Zero the outlier features among the 16 from `j`. Non-finite values become NaN."""
    return (
        values * load_vector(weights.inlier_mask, (0, j))
        if weights.has_outliers
        else values
    )


@numba_cache.register_inline
def refresh_approximate_weights(
    weights: KernelWeights, headroom: Any
) -> tuple[Any, Any]:
    """Recompute the approximate weights. Return a norm bound and its growth limit.

    The bound exceeds every class's ‖(w, b)‖, and may grow by about `headroom` before
    the next refresh. The quantization step is sized for norm + headroom, which adds as
    much error as a bound of norm + headroom / 2. int16 weights need at least two
    blocks, so that one is free to hold the biases in float32.
    """
    exact, max_squared_norm = weights.exact, np.float32(0)
    for class_index in range(exact.shape[0]):
        squares = splat_scalar(np.float32(0))
        for block in range(len(weights.approximate)):
            disable_unrolling()
            j = block * LANES
            w = to_float32(
                mask_outliers(weights, j, load_vector(exact, (class_index, j)))
            )
            squares = multiply_add(w, w, squares)
        squared_norm = reduce_sum_pairwise(squares)
        if not squared_norm <= max_squared_norm:
            max_squared_norm = (
                squared_norm if squared_norm == squared_norm else np.float32(np.inf)
            )
    norm = np.sqrt(max_squared_norm) + NORM_FLOOR
    max_headroom = norm * np.float32(1 if weights.is_int16 else 32)
    headroom *= np.float32(1 if weights.is_int16 else 4)  # float32 rarely ties
    headroom = (
        max(headroom, norm * _MIN_HEADROOM_RATIO)
        if headroom < max_headroom
        else max_headroom
    )
    quantization_step = (norm + headroom) * np.float32(
        (1 + weights.is_binary) / INT16_RANGE
    )
    weights.quantization[0], weights.quantization[1] = (
        quantization_step,
        np.float32(1) / quantization_step,
    )
    inverse_quantization_step = splat_scalar(weights.quantization[1])
    for class_index in range(weights.approximate.shape[1]):
        for block in range(len(weights.approximate)):
            disable_unrolling()
            w = load_vector(exact, (class_index, block * LANES))
            if weights.is_binary:
                w = load_vector(exact, (1, block * LANES)) - w
            store_approximate_weights(
                weights, block, class_index, w, inverse_quantization_step
            )
    norm_bound = norm + headroom * np.float32(0.5 * weights.is_int16)
    return norm_bound, norm_bound + headroom


@numba_cache.register_inline
def store_approximate_weights(
    weights: KernelWeights,
    block: int,
    column: int,
    exact: Vector,
    inverse_quantization_step: Vector,
) -> None:
    """Convert one block of exact weights, and store it in `weights.approximate`."""
    values = to_float32(mask_outliers(weights, block * LANES, exact))
    if weights.is_int16:
        index = block >> 1, column, (block & 1) * (LANES // 2)
        store_quantized(weights.approximate, index, values, inverse_quantization_step)
    # The last block holds the bias, which is float32 in both formats.
    if not weights.is_int16 or block == len(weights.approximate) - 1:
        store_vector(weights.approximate, (block, column, 0), values)
