"""Memory access: aligned allocation, and vector loads from the user's `X` in place.

A kernel takes `X` as a byte view of shape (n_rows, n_features, itemsize). So one
compiled kernel reads both the model's dtype and single bytes (uint8 or bool). Any other
dtype is converted first.
"""

import ctypes
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ...._utils.array_api import DType, HostArray
from . import signatures
from .emitter import (
    I8,
    I32,
    I64,
    LANES,
    Emitter,
    define_intrinsic,
    get_type_suffix,
    make_constant_vector,
)
from .vector import VectorType

CACHE_LINE_BYTES = 64


def allocate_aligned(
    shape: tuple[int, ...], dtype: Any, *, zeros: bool = False
) -> HostArray:
    """Allocate an array aligned to a cache line, so that no vector straddles two."""
    buffer = (np.zeros if zeros else np.empty)(
        math.prod(shape) + CACHE_LINE_BYTES, dtype
    )
    # This is faster than buffer.ctypes.data.
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
    return np.ndarray(shape, dtype, buffer, -address % CACHE_LINE_BYTES)


def round_up_to_multiple(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


BYTE = np.dtype(np.uint8)
CONTIGUOUS_ROWS_TYPE, STRIDED_ROWS_TYPE = (
    signatures.make_readonly_array_type(BYTE, 3, flag) for flag in (True, False)
)
"""The Numba types of a byte view of `X`: with contiguous rows, and with any strides."""


def get_input_dtype(X: HostArray, dtype: DType) -> DType:
    """Return the dtype in which kernels read `X`, for a model of dtype `dtype`."""
    return X.dtype if X.dtype.char in "B?" else dtype


def as_bytes(X: HostArray, dtype: DType) -> HostArray:
    """Return the byte view of `X`, converted to `get_input_dtype` if needed."""
    if X.dtype != get_input_dtype(X, dtype):
        with np.errstate(all="ignore"):
            X = X.astype(dtype)
    return X[:, :, None].view(BYTE)


@define_intrinsic(lambda X, row, column, dtype_array: VectorType(dtype_array.dtype))
def read_row_vector(
    emitter: Emitter, X: Any, row: Any, column: Any, dtype_array: Any
) -> Any:
    """Load `X[row, column : column + 16]` as `dtype_array.dtype`, zero-padded."""
    return _emit_read(emitter, axis=1)


@define_intrinsic(lambda X, row, column, dtype_array: VectorType(dtype_array.dtype))
def read_column_vector(
    emitter: Emitter, X: Any, row: Any, column: Any, dtype_array: Any
) -> Any:
    """Load `X[row : row + 16, column]` as `dtype_array.dtype`, zero-padded."""
    return _emit_read(emitter, axis=0)


@define_intrinsic(types.boolean)
def is_column_major(emitter: Emitter, X: Any) -> Any:
    """Return whether the elements of a column of `X` are contiguous."""
    if emitter.types[0].adjacent:
        return cgutils.false_bit
    _, shape, strides = emitter.unpack_array(0)
    return emitter.builder.icmp_signed("==", strides[0], shape[2])


@define_intrinsic(types.void)
def prefetch_row_vector(emitter: Emitter, X: Any, row: Any, column: Any) -> None:
    """Prefetch the elements that `read_row_vector` loads for the same arguments."""
    data, _, strides = emitter.unpack_array(0)
    start = emitter.compute_byte_address(
        data, (emitter.get_int64(1), emitter.get_int64(2)), strides[:2]
    )
    for lane in (0, CACHE_LINE_BYTES // 8):
        emitter.prefetch_address(
            emitter.compute_byte_address(start, [I64(lane)], strides[1:2])
        )


def _emit_read(emitter: Emitter, axis: int) -> Any:
    """Emit the body of `read_row_vector` (`axis` 1) or `read_column_vector` (0)."""
    builder, index = emitter.builder, (emitter.get_int64(1), emitter.get_int64(2))
    data, shape, strides = emitter.unpack_array(0)
    emitter.check_bounds(index[1 - axis], shape[1 - axis])
    emitter.check_bounds(index[axis], builder.add(shape[axis], I64(1)))
    start = emitter.compute_byte_address(data, index, strides[:2])
    span = start, builder.sub(shape[axis], index[axis]), strides[axis]
    is_contiguous = builder.icmp_signed("==", strides[axis], shape[2])
    is_contiguous = cgutils.true_bit if emitter.types[0].adjacent else is_contiguous
    vector_type = ir.VectorType(
        emitter.context.get_value_type(emitter.types[3].dtype), LANES
    )
    result = cgutils.alloca_once(builder, vector_type)
    with builder.if_else(builder.icmp_signed("==", shape[2], I64(1))) as (
        byte_branch,
        float_branch,
    ):
        with byte_branch:
            builder.store(
                builder.uitofp(
                    _emit_load(emitter, span, I8, is_contiguous), vector_type
                ),
                result,
            )
        with float_branch:
            builder.store(
                _emit_load(emitter, span, vector_type.element, is_contiguous), result
            )
    return builder.load(result)


def _emit_load(
    emitter: Emitter, span: tuple[Any, Any, Any], element_type: Any, is_contiguous: Any
) -> Any:
    """Emit a zero-padded load. `span` is (address, remaining elements, byte stride)."""
    builder, (start, n_remaining, stride) = emitter.builder, span
    vector_type = ir.VectorType(element_type, LANES)
    result = cgutils.alloca_once(builder, vector_type)
    is_full_vector = builder.and_(
        is_contiguous, builder.icmp_signed(">=", n_remaining, I64(LANES))
    )
    with builder.if_else(is_full_vector) as (full_branch, partial_branch):
        with full_branch:
            builder.store(emitter.load_vector(start, element_type), result)
        with (
            partial_branch,
            builder.if_else(is_contiguous) as (masked_branch, gather_branch),
        ):
            with masked_branch:
                pointer = builder.bitcast(start, vector_type.as_pointer())
                arguments = (
                    pointer,
                    I32(1),
                    _make_prefix_mask(emitter, n_remaining),
                    vector_type(None),
                )
                name = f"llvm.masked.load.{get_type_suffix(vector_type)}.p0"
                builder.store(
                    emitter.call_function(name, vector_type, *arguments), result
                )
            with gather_branch:
                builder.store(
                    _emit_gather(emitter, start, element_type, n_remaining, stride),
                    result,
                )
    return builder.load(result)


def _emit_gather(
    emitter: Emitter, start: Any, element_type: Any, n_remaining: Any, stride: Any
) -> Any:
    """Emit a strided load as a scalar loop, which is faster than a hardware gather."""
    builder, zeros = emitter.builder, ir.VectorType(element_type, LANES)(None)
    buffer = cgutils.alloca_once_value(builder, zeros)
    count = builder.select(
        builder.icmp_signed("<", n_remaining, I64(LANES)), n_remaining, I64(LANES)
    )
    with cgutils.for_range(builder, count) as loop:
        source = emitter.compute_byte_address(start, [loop.index], [stride])
        value = builder.load(
            builder.bitcast(source, element_type.as_pointer()), align=1
        )
        lanes = builder.bitcast(buffer, element_type.as_pointer())
        builder.store(value, builder.gep(lanes, [loop.index]))
    return builder.load(buffer)


def _make_prefix_mask(emitter: Emitter, count: Any) -> Any:
    """Return a vector mask that selects the first `count` lanes."""
    lane_indices = make_constant_vector(I32, list(range(LANES)))
    return emitter.builder.icmp_signed(
        "<", lane_indices, emitter.splat_scalar(emitter.builder.trunc(count, I32))
    )
