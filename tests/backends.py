"""The array libraries, devices and engines that tests run on.

PERCEPTRON_XP_BACKENDS, a comma-separated list of the names below, selects them. nox
installs by the same names. A selected backend that can't be imported fails its tests.
"""

import os
from dataclasses import dataclass
from functools import partial

import numpy as np

HOST_ENGINES = ("cpu", "portable")
GPU_ENGINES = ("cuda", "portable")

# name: {variant: engines}
BACKENDS = {
    "numpy": {"numpy": (*HOST_ENGINES, "textbook")},
    "torch": {"torch": HOST_ENGINES},
    "jax": {"jax": HOST_ENGINES},
    "array-api-strict": {
        "strict:CPU_DEVICE": ("portable",),
        "strict:device1": HOST_ENGINES,
        "strict:no_float64": HOST_ENGINES,
    },
    "triton-interpreter": {"torch": ("cuda",)},
    "torch-cuda": {"torch:cuda": GPU_ENGINES},
    "cupy": {"cupy": GPU_ENGINES},
    "dask": {},  # has tests of its own
}
SELECTED_BACKENDS = os.environ.get("PERCEPTRON_XP_BACKENDS", "numpy").split(",")


@dataclass(frozen=True)
class Backend:
    variant: str
    engine: str

    def __str__(self):
        return f"{self.variant}-{self.engine}"

    @property
    def library(self):
        return self.variant.partition(":")[0]

    @property
    def dtypes(self):
        """The float dtypes that the device supports."""
        lacks_float64 = self.variant == "strict:no_float64"
        return (np.float32,) if lacks_float64 else (np.float32, np.float64)

    @property
    def is_slow(self):
        """Whether each array call or launch is so slow that tests should be small."""
        interpreted = self.engine == "cuda" and self.variant == "torch"
        return interpreted or (self.engine == "portable" and self.library != "numpy")

    @property
    def is_very_slow(self):
        """Whether even a small fit takes a second, to interpret or to compile."""
        return self.is_slow and (self.engine == "cuda" or self.library == "jax")

    def to_array(self, values):
        """Return `values` in this library and on this device."""
        values = np.array(values)
        if values.dtype == np.float64 and np.float64 not in self.dtypes:
            values = values.astype(np.float32)
        return self._get_converter()(values)

    def _get_converter(self):
        device = self.variant.partition(":")[2]
        if self.library == "torch":
            import torch

            return partial(torch.asarray, device=device or "cpu")
        if self.library == "cupy":
            import cupy

            return cupy.asarray
        if self.library == "jax":
            import jax

            jax.config.update("jax_enable_x64", True)
            return partial(jax.device_put, device=jax.devices("cpu")[0])
        if self.library == "strict":
            import array_api_strict as xp

            return partial(xp.asarray, device=xp.Device(device))
        return _set_read_only


def _set_read_only(values):
    values.setflags(write=False)
    return values


def get_selected_backends():
    return [
        Backend(variant, engine)
        for name in SELECTED_BACKENDS
        for variant, engines in BACKENDS[name].items()
        for engine in engines
    ]
