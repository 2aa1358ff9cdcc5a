"""Kernels that accumulate the per-feature sums of `_core/moments.py`."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from ..._core.moments import (
    COUNT,
    FIRST,
    MAXIMUM,
    MINIMUM,
    SCALED_SQUARES,
    SQUARES,
    SUM,
    UNDERFLOW_SCALE,
)
from ..._utils.array_api import (
    FLOAT64,
    Array,
    DType,
    HostArray,
    count_elements_per_row,
    is_sparse,
    iter_row_blocks,
    take_rows,
    to_host,
)
from .. import numba_cache
from .simd import signatures
from .simd.emitter import LANES
from .simd.memory import (
    STRIDED_ROWS_TYPE,
    as_bytes,
    read_row_vector,
    round_up_to_multiple,
)
from .simd.vector import (
    compute_abs,
    load_vector,
    select_if_greater,
    splat_scalar,
    store_vector,
    to_float64,
)

_ROWS_PER_BLOCK = 32


def _accumulate_dense_moments(
    X: HostArray, dtype_array: HostArray, sums: HostArray
) -> None:
    """Add the rows of `X` to `sums`, 16 features at a time.

    `X` is a byte view, which is read in the dtype of `dtype_array`.
    """
    zero, one, scale = (
        splat_scalar(0.0),
        splat_scalar(1.0),
        splat_scalar(UNDERFLOW_SCALE),
    )
    for block_start in range(0, len(X), _ROWS_PER_BLOCK):
        for j in range(0, X.shape[1], LANES):
            count, first = load_vector(sums, (COUNT, j)), load_vector(sums, (FIRST, j))
            total, squares = (
                load_vector(sums, (SUM, j)),
                load_vector(sums, (SQUARES, j)),
            )
            scaled_squares = load_vector(sums, (SCALED_SQUARES, j))
            minimum, maximum = (
                load_vector(sums, (MINIMUM, j)),
                load_vector(sums, (MAXIMUM, j)),
            )
            for row in range(block_start, min(block_start + _ROWS_PER_BLOCK, len(X))):
                x = to_float64(read_row_vector(X, row, j, dtype_array))
                first = select_if_greater(count, zero, first, x)
                value = select_if_greater(compute_abs(x), zero, x, first)
                minimum = select_if_greater(
                    count, zero, select_if_greater(minimum, value, value, minimum), x
                )
                maximum = select_if_greater(
                    count, zero, select_if_greater(value, maximum, value, maximum), x
                )
                count = select_if_greater(compute_abs(x), zero, count + one, count)
                deviation, scaled_deviation = (
                    value - first,
                    (value - first) * scale,
                )
                total, squares, scaled_squares = (
                    total + deviation,
                    squares + deviation * deviation,
                    scaled_squares + scaled_deviation * scaled_deviation,
                )
            for sum_index, result in enumerate(
                (count, first, total, squares, scaled_squares, minimum, maximum)
            ):
                store_vector(sums, (sum_index, j), result)


def _accumulate_sparse_moments(
    values: HostArray, feature_indices: HostArray, sums: HostArray
) -> None:
    """Add CSR entries to `sums`, which is transposed: one row for each feature."""
    for i in range(len(values)):
        x, j = values[i], feature_indices[i]
        if x:
            if not sums[j, COUNT]:
                sums[j, FIRST] = sums[j, MINIMUM] = sums[j, MAXIMUM] = x
            deviation = x - sums[j, FIRST]
            sums[j, COUNT] += 1
            sums[j, SUM] += deviation
            sums[j, SQUARES] += deviation * deviation
            sums[j, SCALED_SQUARES] += (deviation * UNDERFLOW_SCALE) * (
                deviation * UNDERFLOW_SCALE
            )
            sums[j, MINIMUM], sums[j, MAXIMUM] = (
                min(sums[j, MINIMUM], x),
                max(sums[j, MAXIMUM], x),
            )


@cache
def _compile_moments_kernel(dtype: DType | None) -> Callable[..., None]:
    """Compile the dense kernel for `dtype`, or the sparse kernel if `dtype` is None."""
    sums_type = signatures.make_array_type(FLOAT64, 2)
    if dtype is not None:
        return numba_cache.compile_kernel(
            _accumulate_dense_moments,
            STRIDED_ROWS_TYPE,
            signatures.make_array_type(dtype, 1),
            sums_type,
        )
    entry_types = (
        signatures.make_readonly_array_type(FLOAT64, 1),
        signatures.make_readonly_array_type(signatures.INT64, 1),
    )
    return numba_cache.compile_kernel(
        _accumulate_sparse_moments, *entry_types, sums_type
    )


@np.errstate(all="ignore")
def accumulate_moments(
    X: Array, row_indices: HostArray | None, dtype: DType, sums: HostArray
) -> None:
    """Add rows of `X` to `sums`, in place.

    Parameters
    ----------
    X : dense array or CSR matrix of shape (n_rows, n_features)
    row_indices : ndarray or None
        The rows to add. None means all.
    dtype : dtype
        The dtype to which values are cast before they are summed in float64.
    sums : ndarray
        `Moments.sums`, for all the features of `X`.
    """
    (n_rows, n_features), is_csr = X.shape, is_sparse(X)
    kernel, X = (
        _compile_moments_kernel(None if is_csr else dtype),
        X if is_csr else to_host(X),
    )
    kernel_sums = np.zeros(
        (n_features, len(sums))
        if is_csr
        else (len(sums), round_up_to_multiple(n_features, LANES))
    )
    sums_view = kernel_sums.T if is_csr else kernel_sums[:, :n_features]
    sums_view[:] = sums
    for block_slice in iter_row_blocks(
        n_rows if row_indices is None else len(row_indices),
        count_elements_per_row(X),
        2**18,
    ):
        is_whole_matrix = row_indices is None and block_slice == slice(0, n_rows)
        block: Any = (
            X
            if is_whole_matrix
            else take_rows(
                X, block_slice if row_indices is None else row_indices[block_slice]
            )
        )
        if is_csr:
            values = block.data.astype(dtype, copy=False).astype(FLOAT64, copy=False)
            kernel(values, block.indices.astype(np.int64), kernel_sums)
        else:
            kernel(as_bytes(block, dtype), np.empty(0, dtype), kernel_sums)
    sums[:] = sums_view
