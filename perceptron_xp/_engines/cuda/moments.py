"""Accumulate the column sums of `_core/moments.py` on the GPU, reading `X` in place."""

import triton.language as tl

from ..._core import moments
from ..._utils.array_api import Array, DType, HostArray, to_host
from .device import get_cuda_device
from .kernels.layout import Matrix, jit, load_features
from .launcher import Launcher
from .operands import as_kernel_matrix, ceil_div

_BLOCK_COLUMNS = tl.constexpr(32)
_BLOCK_ROWS = tl.constexpr(16)
_UNDERFLOW_SCALE = tl.constexpr(moments.UNDERFLOW_SCALE)


def accumulate_moments(
    X: Array, row_indices: HostArray | None, dtype: DType, sums: HostArray
) -> None:
    """Implement `Engine.accumulate_moments`."""
    device = get_cuda_device(X)
    n_rows = X.shape[0] if row_indices is None else len(row_indices)
    with device.make_current():
        device_indices = (
            tl.constexpr(None)
            if row_indices is None
            else device.copy_to_device(row_indices)
        )
        device_sums = device.copy_to_device(sums)
        triton_dtype = tl.constexpr(getattr(tl, dtype.name))
        args = (
            as_kernel_matrix(device, X),
            device_indices,
            n_rows,
            device_sums,
            triton_dtype,
        )
        launch = Launcher(device, accumulate_moments_kernel, *args, num_warps=1)
        launch((ceil_div(X.shape[1], _BLOCK_COLUMNS.value), 1, 1))
        sums[:] = to_host(device_sums)


@jit
def accumulate_moments_kernel(
    X: Matrix,
    row_indices_ptr: tl.tensor,
    n_rows: tl.tensor,
    sums_ptr: tl.tensor,
    DTYPE: tl.constexpr,
) -> None:
    """Add all rows in order, for `_BLOCK_COLUMNS` columns per program.

    `sums_ptr` is C-contiguous, with one row for each of `moments.MOMENT_FIELDS`.
    """
    columns = tl.program_id(0).to(tl.int64) * _BLOCK_COLUMNS + tl.arange(
        0, _BLOCK_COLUMNS
    )
    ptrs, mask = sums_ptr + columns, columns < X.width
    count, first = tl.load(ptrs, mask), tl.load(ptrs + X.width, mask)
    total = tl.load(ptrs + 2 * X.width, mask)
    squares = tl.load(ptrs + 3 * X.width, mask)
    scaled_squares = tl.load(ptrs + 4 * X.width, mask)
    minimum = tl.load(ptrs + 5 * X.width, mask)
    maximum = tl.load(ptrs + 6 * X.width, mask)
    scale = tl.full((_BLOCK_COLUMNS,), _UNDERFLOW_SCALE, tl.float64)
    for start in range(0, n_rows, _BLOCK_ROWS):
        xs: tl.tuple = ()  # loaded together, to overlap their latencies
        for i in tl.static_range(_BLOCK_ROWS):
            row = tl.minimum(tl.cast(start, tl.int64) + i, n_rows - 1)
            if row_indices_ptr is not None:
                row = tl.load(row_indices_ptr + row)
            xs += (load_features(X, row, columns, DTYPE).to(tl.float64),)
        for i in tl.static_range(_BLOCK_ROWS):
            is_counted = (tl.abs(xs[i]) > 0) & (start + i < n_rows)
            first = tl.where(count > 0, first, xs[i])
            value = tl.where(is_counted, xs[i], first)
            minimum = tl.where(count > 0, tl.minimum(minimum, value), first)
            maximum = tl.where(count > 0, tl.maximum(maximum, value), first)
            count += is_counted.to(tl.float64)
            difference = tl.where(is_counted, xs[i] - first, 0.0)
            total += difference
            squares += difference * difference
            scaled_squares += (difference * scale) * (difference * scale)
    tl.store(ptrs, count, mask)
    tl.store(ptrs + X.width, first, mask)
    tl.store(ptrs + 2 * X.width, total, mask)
    tl.store(ptrs + 3 * X.width, squares, mask)
    tl.store(ptrs + 4 * X.width, scaled_squares, mask)
    tl.store(ptrs + 5 * X.width, minimum, mask)
    tl.store(ptrs + 6 * X.width, maximum, mask)
