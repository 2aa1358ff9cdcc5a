"""Detection of the installed array libraries and their devices."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import numpy as np

from .timing import time_best_call

GPU_ENGINES = ("cuda", "portable")


@dataclass
class ArrayLibrary:
    """An array library on one device."""

    name: str
    from_numpy: Callable
    engines: tuple[str, ...] = ("cpu", "portable")
    synchronize: Callable = lambda result: result
    """Blocks until `result` is computed."""
    gpu_name: str | None = None
    sample_normal: Callable | None = None
    """GPU only: maps (shape, dtype name) to standard normal values on the device."""

    def time_synchronized(self, function):
        """Return the minimum seconds, including synchronization, and the result."""

        def call_and_synchronize():
            result = function()
            self.synchronize(result)
            return result

        return time_best_call(call_and_synchronize, min_seconds=0.1)


def _load_torch():
    return ArrayLibrary("PyTorch", import_module("torch").asarray)


def _load_jax():
    jax = import_module("jax")
    jax.config.update("jax_enable_x64", True)
    cpu = jax.devices("cpu")[0]
    return ArrayLibrary(
        "JAX", lambda X: jax.device_put(X, cpu), synchronize=jax.block_until_ready
    )


def _load_torch_cuda():
    torch = import_module("torch")
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no CUDA device")
    return ArrayLibrary(
        "PyTorch CUDA",
        from_numpy=lambda X: torch.asarray(X, device="cuda"),
        engines=GPU_ENGINES,
        synchronize=lambda _: torch.cuda.synchronize(),
        gpu_name=torch.cuda.get_device_name(),
        sample_normal=lambda shape, dtype: torch.randn(
            shape, dtype=getattr(torch, dtype), device="cuda"
        ),
    )


def _load_cupy():
    cupy = import_module("cupy")
    device = cupy.cuda.Device()
    return ArrayLibrary(
        "CuPy",
        from_numpy=cupy.asarray,
        engines=GPU_ENGINES,
        synchronize=lambda _: device.synchronize(),
        gpu_name=cupy.cuda.runtime.getDeviceProperties(device.id)["name"].decode(),
        sample_normal=cupy.random.standard_normal,
    )


def detect_libraries():
    """Return the available libraries, NumPy first, and {name: reason} for the rest."""
    available, skip_reasons = [ArrayLibrary("NumPy", np.asarray)], {}
    loaders = {
        "PyTorch": _load_torch,
        "JAX": _load_jax,
        "PyTorch CUDA": _load_torch_cuda,
        "CuPy": _load_cupy,
    }
    for name, load_library in loaders.items():
        try:
            available.append(load_library())
        except (ImportError, RuntimeError) as error:
            skip_reasons[name] = str(error).partition("\n")[0]
    return available, skip_reasons
