"""Launch the mini-batch kernels. The results equal those of `portable/minibatch.py`."""

from collections.abc import Callable
from functools import partial, reduce
from operator import iadd

import numpy as np
import triton
import triton.language as tl

from ..._core.minibatch import BatchUpdate, QuantizedWeights
from ..._core.weights import LinearModel
from ..._utils.array_api import Array, HostArray, get_array_context, iter_row_blocks
from ..portable.minibatch import ArrayBatchEngine
from .device import get_cuda_device
from .kernels import minibatch as kernels
from .launcher import Aligned, Launcher
from .operands import as_kernel_matrix, ceil_div, upload_scaling

_TILE_SIZE = 128
"""Rows and features are padded to a multiple of this."""
_MIN_CLASS_TILE_SIZE = 32
_ENCODE_BLOCK_SIZE = 64
_COEFFICIENT_BLOCK_CLASSES, _COEFFICIENT_BLOCK_ROWS = 32, 64
_MIN_PROGRAMS = 256
"""The product over a block's rows is split until it has about this many programs."""
_WORKSPACE_BYTES = 2**29


class CudaBatchEngine:
    """A `BatchEngine` of Triton kernels, for batches of up to `batch_size` rows.

    It is tied to the device and the stream that are current when it is created.
    """

    def __init__(
        self, X: Array, labels: HostArray, model: LinearModel, batch_size: int
    ) -> None:
        self.context = get_array_context(X)
        self.compute_gram = ArrayBatchEngine(X, labels[:1], model).compute_gram
        self._device = device = get_cuda_device(X)
        self._width, self._n_classes = model.shape
        class_tile = triton.next_power_of_2(model.n_classes)
        self._class_tile = min(_TILE_SIZE, max(_MIN_CLASS_TILE_SIZE, class_tile))
        n_classes = _round_up(model.n_classes, self._class_tile)
        width = _round_up(self._width, _TILE_SIZE)
        max_rows = max(_TILE_SIZE, _WORKSPACE_BYTES // (5 * n_classes + 2 * width))
        self._block_size = ceil_div(batch_size, ceil_div(batch_size, max_rows))
        n_tiles = n_classes // self._class_tile * (width // _TILE_SIZE)
        n_splits = min(
            ceil_div(_MIN_PROGRAMS, n_tiles), ceil_div(self._block_size, _TILE_SIZE)
        )
        n_rows = _round_up(self._block_size, n_splits * _TILE_SIZE)

        self._row_indices = device.allocate_empty(n_rows, "int64")
        self._weight_codes = device.allocate_zeros((n_classes, width), "int8")
        self._units = device.allocate_zeros((n_classes, 1), "float32")
        self._biases = device.copy_to_device(
            np.full((n_classes, 1), -np.inf, np.float32)
        )
        self._counts = device.allocate_zeros(2, "int32")
        self._split_sums = device.allocate_empty((n_splits, n_classes, width), "int32")
        codes = device.allocate_empty((n_rows, width), "int8")
        transposed_codes = device.allocate_empty((width, n_rows), "int8")
        products = device.allocate_empty((1, n_classes, n_rows), "int32")
        coefficients = device.allocate_empty((n_classes, n_rows), "int8")

        encode = Launcher(
            device,
            kernels.encode_rows_kernel,
            as_kernel_matrix(device, X, scaling=upload_scaling(device, model)),
            self._row_indices,
            *map(_mark_aligned, (codes, transposed_codes, self._counts, n_rows, width)),
            tl.constexpr(getattr(tl, model.dtype.name)),
            tl.constexpr(_ENCODE_BLOCK_SIZE),
        )
        compute_coefficients = Launcher(
            device,
            kernels.compute_coefficients_kernel,
            *map(
                _mark_aligned, (products, self._units, self._biases, self._row_indices)
            ),
            device.copy_to_device(labels),
            *map(_mark_aligned, (coefficients, self._counts, n_classes, n_rows)),
            tl.constexpr(_COEFFICIENT_BLOCK_CLASSES),
            tl.constexpr(_COEFFICIENT_BLOCK_ROWS),
        )
        encode_grid = n_rows // _ENCODE_BLOCK_SIZE, width // _ENCODE_BLOCK_SIZE, 1
        self._encode_rows = partial(encode, encode_grid)
        self._score_rows = self._bind_product(self._weight_codes, codes, products)
        coefficient_grid = n_rows // _COEFFICIENT_BLOCK_ROWS, 1, 1
        self._compute_coefficients = partial(compute_coefficients, coefficient_grid)
        self._sum_rows = self._bind_product(
            coefficients, transposed_codes, self._split_sums
        )

    def _bind_product(
        self, left: Array, right: Array, products: Array
    ) -> Callable[[], None]:
        n_splits, n_left_rows, n_right_rows = products.shape
        depth = left.shape[1]
        sizes = n_left_rows, n_right_rows, depth, depth // n_splits
        launch = Launcher(
            self._device,
            kernels.multiply_codes_kernel,
            *map(_mark_aligned, (left, right, products, *sizes)),
            *map(tl.constexpr, (self._class_tile, _TILE_SIZE, _TILE_SIZE)),
            num_warps=4,
            num_stages=3,
        )
        grid = n_left_rows // self._class_tile, n_right_rows // _TILE_SIZE, n_splits
        return partial(launch, grid)

    def compute_update(self, rows: Array, weights: QuantizedWeights) -> BatchUpdate:
        xp, n_classes, width = self.context.xp, self._n_classes, self._width
        self._weight_codes[:n_classes, :width] = weights.codes
        self._units[:n_classes], self._biases[:n_classes] = (
            weights.units,
            weights.biases,
        )
        self._counts[:] = 0
        block_sums = []
        for block in iter_row_blocks(rows.shape[0], 1, self._block_size):
            n_rows = block.stop - block.start
            self._row_indices[:n_rows] = rows[block]
            self._encode_rows(n_rows)
            self._score_rows()
            self._compute_coefficients(n_rows)
            self._sum_rows()
            block_sums.append(xp.sum(self._split_sums, axis=0, dtype=xp.int32))
            block_sums = [reduce(iadd, block_sums)]
        return BatchUpdate(block_sums[0][:n_classes, :width], self._counts + 0)


def _round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def _mark_aligned(value: Array | int) -> Aligned:
    """Mark a new array's address, or a padded size, as a multiple of 16."""
    return Aligned(value, 16)
