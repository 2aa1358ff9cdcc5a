"""One interface to the memory, devices and streams of CuPy and PyTorch.

Memory comes from the caller's allocator and work goes to the caller's current stream,
so both are ordered with the caller's other queued work.
"""

import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Protocol

import array_api_compat as compat
import numpy as np

from ..._utils.array_api import Array, HostArray

TRITON_TYPE_NAMES = {
    "bool": "u8",
    "bfloat16": "bf16",
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
}
"""Triton's name for each dtype that the kernels can load."""


class CudaDevice(Hashable, Protocol):
    """One GPU, accessed through one array library."""

    capability: int
    """The compute capability times 10, such as 90 for 9.0."""

    def make_current(self) -> AbstractContextManager[Any]:
        """Return a context in which this device is current, as other methods need."""

    def get_stream_handle(self) -> int:
        """Return the CUDA handle of the current stream."""

    def allocate_empty(self, shape: int | tuple[int, ...], dtype: str) -> Array: ...

    def allocate_zeros(self, shape: int | tuple[int, ...], dtype: str) -> Array: ...

    def copy_to_device(self, values: HostArray) -> Array:
        """Return a C-contiguous copy, without synchronizing the stream."""

    def synchronize_stream(self) -> None:
        """Block until the current stream is idle."""

    def get_address(self, array: Array) -> int: ...

    def as_loadable(self, X: Array) -> tuple[Array, tuple[int, ...]]:
        """Return `X` in a form that a kernel can load, and its strides in elements."""


class _TorchDevice:
    def __init__(self, device: Any) -> None:
        self.torch, self.device = sys.modules["torch"], device
        self.is_cuda = device.type == "cuda"  # False under Triton's interpreter
        cuda = self.torch.cuda
        major, minor = cuda.get_device_capability(device) if self.is_cuda else (0, 0)
        self.capability: int = 10 * major + minor

    def make_current(self) -> Any:
        return self.torch.cuda.device(self.device) if self.is_cuda else nullcontext()

    def get_stream_handle(self) -> int:
        return int(self.torch.cuda.current_stream(self.device).cuda_stream)

    def allocate_empty(self, shape: int | tuple[int, ...], dtype: str) -> Array:
        torch_dtype = getattr(self.torch, dtype)
        return self.torch.empty(shape, dtype=torch_dtype, device=self.device)

    def allocate_zeros(self, shape: int | tuple[int, ...], dtype: str) -> Array:
        return self.allocate_empty(shape, dtype).zero_()

    def copy_to_device(self, values: HostArray) -> Array:
        # CUDA stages pageable memory before it returns, so `source` may be freed.
        source = self.torch.from_numpy(np.array(values, order="C"))
        return source.to(self.device, non_blocking=True)

    def synchronize_stream(self) -> None:
        if self.is_cuda:
            self.torch.cuda.current_stream(self.device).synchronize()

    def get_address(self, array: Array) -> int:
        return int(array.data_ptr())

    def as_loadable(self, X: Array) -> tuple[Array, tuple[int, ...]]:
        X = X.view(self.torch.uint8) if X.dtype == self.torch.bool else X.resolve_neg()
        return X, X.stride()


class _CupyDevice:
    def __init__(self, index: int) -> None:
        self.cupy, self.index = sys.modules["cupy"], index
        self.capability = int(self.make_current().compute_capability)

    def make_current(self) -> Any:
        return self.cupy.cuda.Device(self.index)

    def get_stream_handle(self) -> int:
        return int(self.cupy.cuda.get_current_stream().ptr)

    def allocate_empty(self, shape: int | tuple[int, ...], dtype: str) -> Array:
        return self.cupy.empty(shape, dtype)

    def allocate_zeros(self, shape: int | tuple[int, ...], dtype: str) -> Array:
        return self.cupy.zeros(shape, dtype)

    def copy_to_device(self, values: HostArray) -> Array:
        return self.cupy.asarray(values, order="C")

    def synchronize_stream(self) -> None:
        self.cupy.cuda.get_current_stream().synchronize()

    def get_address(self, array: Array) -> int:
        return int(array.data.ptr)

    def as_loadable(self, X: Array) -> tuple[Array, tuple[int, ...]]:
        return X, tuple(stride // X.itemsize for stride in X.strides)


_get_torch_device, _get_cupy_device = cache(_TorchDevice), cache(_CupyDevice)


def get_cuda_device(X: Array) -> CudaDevice:
    """Return the device of a PyTorch tensor or CuPy array. Instances are cached."""
    if compat.is_torch_array(X):
        return _get_torch_device(X.device)
    return _get_cupy_device(X.device.id)
