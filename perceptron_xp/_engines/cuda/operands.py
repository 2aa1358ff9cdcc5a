"""Convert `X`, the model's parameters and launch settings to kernel arguments."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import triton.language as tl

from ..._core.weights import LinearModel
from ..._utils.array_api import Array, HostArray
from .device import CudaDevice
from .kernels.layout import Matrix
from .launcher import Aligned

# The alignment that lets the compiler vectorize loads.
_ALIGNMENT_BYTES = 16
_ALIGNMENT_ELEMENTS = 4


@dataclass(frozen=True)
class Tiling:
    """The block sizes and launch options of a kernel that multiplies matrices."""

    block_rows: int
    block_classes: int
    block_features: int
    num_warps: int
    num_stages: int

    @cached_property
    def block_sizes(self) -> tuple[tl.constexpr, ...]:
        """The arguments BLOCK_ROWS, BLOCK_CLASSES and BLOCK_FEATURES."""
        return tuple(
            map(
                tl.constexpr, (self.block_rows, self.block_classes, self.block_features)
            )
        )

    @property
    def launch_options(self) -> dict[str, Any]:
        """Keyword arguments for `Launcher`."""
        return {"num_warps": self.num_warps, "num_stages": self.num_stages}


def as_kernel_matrix(
    device: CudaDevice, X: Array, width: int | None = None, scaling: Array = None
) -> Matrix:
    """Describe the first `width` columns of `X` (default: all), without a copy.

    `scaling` is the result of `upload_scaling`. Alignment hints are added if they hold.
    """
    X, (row_stride, column_stride) = device.as_loadable(X)
    width = X.shape[1] if width is None else width
    scaling = tl.constexpr(None) if scaling is None else scaling
    misaligned = row_stride % _ALIGNMENT_ELEMENTS or width % _ALIGNMENT_ELEMENTS
    if column_stride != 1 or misaligned or device.get_address(X) % _ALIGNMENT_BYTES:
        return Matrix(X, row_stride, column_stride, width, scaling)
    return Matrix(
        Aligned(X, _ALIGNMENT_BYTES),
        Aligned(row_stride, _ALIGNMENT_ELEMENTS),
        tl.constexpr(1),
        Aligned(width, _ALIGNMENT_ELEMENTS),
        scaling,
    )


def upload_scaling(device: CudaDevice, model: LinearModel) -> Array:
    """Copy the model's shifts and scales to `device`. Return None if it has none."""
    return model.scaling and device.copy_to_device(
        model.scaling.to_dense(model.n_features)
    )


def to_class_major(parameters: HostArray) -> HostArray:
    """Transpose (n_features + 1, n_classes) parameters, and pad rows for alignment."""
    width, n_classes = parameters.shape
    padded = np.zeros(
        (n_classes, width + -width % _ALIGNMENT_ELEMENTS), parameters.dtype
    )
    padded[:, :width] = parameters.T
    return padded


def compute_tree_depth(n_features: int, leaf_size: int) -> tl.constexpr:
    """Return a `TREE_DEPTH` with which `sum_pairwise` covers `n_features`.

    Extra levels don't change the sum, so it is rounded up to compile fewer variants.
    """
    depth = ((n_features - 1) // leaf_size).bit_length()
    return tl.constexpr(depth + -depth % 4)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
