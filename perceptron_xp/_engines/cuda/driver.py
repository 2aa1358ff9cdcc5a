"""Initialize Triton's driver, and check that a kernel loads on a GPU."""

import sys
from functools import cache
from typing import Any

import triton
import triton.language as tl

from .device import CudaDevice
from .kernels.layout import jit
from .launcher import Launcher


@cache
def get_load_failure_reason(device: CudaDevice) -> str | None:
    """Return the reason why no kernel can run on `device`, or None.

    It loads a probe kernel, because compilation succeeds even where loading fails.
    """
    try:
        with device.make_current():
            _configure_driver_for_cupy()
            backend = triton.runtime.driver.active.get_current_target().backend
            if backend != "cuda":
                return f"the GPU's Triton backend is {backend}, not CUDA."
            Launcher(
                device, _probe_kernel, device.allocate_empty(1, "int32"), num_warps=1
            )
    except Exception as error:  # a failed build or load can raise almost anything
        return (
            f"Triton {triton.__version__} can't load a kernel ({error}). It needs "
            "Python's headers, and from 3.9 a driver for CUDA 13: with a CUDA 12 "
            "driver, install 'triton<3.9'."
        )
    return None


@jit
def _probe_kernel(output_ptr: tl.tensor) -> None:
    tl.store(output_ptr, 0)


def _configure_driver_for_cupy() -> None:
    """Make Triton query CuPy for the current device, if PyTorch has no CUDA support."""
    from triton.backends.nvidia.driver import CudaDriver

    cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
    if (
        cupy is None
        or (torch and torch.cuda.is_available())
        or cupy.cuda.runtime.is_hip
    ):
        return

    def get_capability(index: int) -> tuple[int, int]:
        return divmod(int(cupy.cuda.Device(index).compute_capability), 10)

    driver: Any = CudaDriver()
    driver.get_current_device = cupy.cuda.runtime.getDevice
    driver.get_device_capability = get_capability
    triton.runtime.driver.set_active(driver)
