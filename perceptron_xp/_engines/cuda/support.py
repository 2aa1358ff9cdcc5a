"""Whether the engine can run on an array, and whether the host would be faster.

Importing this module doesn't import Triton.
"""

import os
import shutil
import sys
from functools import cache

import array_api_compat as compat

from ..._core.update_rule import UpdateRule
from ..._utils.array_api import Array, DType, get_dtype_name
from ..base import get_custom_update_reason
from .device import TRITON_TYPE_NAMES, get_cuda_device

_MIN_TRITON_VERSION = (3, 6)
_MIN_COMPUTE_CAPABILITY = 80

# The cost model of `is_host_faster`. The values are rounded from the measurements in
# docs/gpu.md, for data on which a fifth of the visits are mistakes.
_GPU_SECONDS_PER_VISIT = 150e-9
_GPU_SECONDS_PER_FIT = 1e-3
_HOST_SECONDS_PER_VISIT = 20e-9
_HOST_SECONDS_PER_FEATURE = 0.5e-9
_HOST_SECONDS_PER_WEIGHT = 25e-12
_COPY_SECONDS_PER_BYTE = 1 / 5e9
"""An estimate for pageable memory over PCIe. It has not been measured."""
_MAX_COPY_BYTES = 2**30


def get_unsupported_reason(
    X: Array, dtype: DType, rule: UpdateRule | None
) -> str | None:
    """Return why the engine can't train by `rule` (or predict, if None), or None."""
    if reason := get_custom_update_reason(rule):
        return reason
    is_tensor = compat.is_torch_array(X)
    if not (is_tensor or compat.is_cupy_array(X)):
        return (
            f"X is a {type(X).__name__}, but it takes CuPy arrays and PyTorch CUDA "
            "tensors. Convert X, or use engine='auto'."
        )
    if (
        is_tensor
        and not X.is_cuda
        and (X.device.type != "cpu" or not _is_interpreted())
    ):
        return f"X is on {X.device}. Move it to a CUDA device, or use engine='auto'."
    if get_dtype_name(X) not in TRITON_TYPE_NAMES:
        return f"it has no kernel for {X.dtype}. Convert X to float32."
    if is_tensor and not X.is_cuda:
        return None
    if (capability := get_cuda_device(X).capability) < _MIN_COMPUTE_CAPABILITY:
        return (
            f"the GPU has compute capability {capability / 10}, but Triton needs "
            f"{_MIN_COMPUTE_CAPABILITY / 10}. Use engine='auto'."
        )
    return get_setup_problem(X) if sys.platform == "linux" else "Triton needs Linux."


def get_setup_problem(X: Array) -> str | None:
    """Return what the user must install or set for the kernels to run on `X`'s GPU.

    Returns
    -------
    str or None
        None if the kernels can run, and also if no setup would help: `X` is not on a
        GPU, the GPU is too old, or the platform is not Linux.
    """
    is_on_gpu = compat.is_cupy_array(X) or (compat.is_torch_array(X) and X.is_cuda)
    if (
        not is_on_gpu
        or sys.platform != "linux"
        or get_cuda_device(X).capability < _MIN_COMPUTE_CAPABILITY
    ):
        return None
    if reason := _get_triton_problem():
        return reason
    if _is_interpreted():
        return "TRITON_INTERPRET is set, which is for PyTorch CPU tensors. Unset it."
    from . import driver

    return driver.get_load_failure_reason(get_cuda_device(X))


def is_host_faster(X: Array, n_classes: int, max_epochs: int) -> bool:
    """Estimate whether the `cpu` engine would train faster, on a host copy of `X`.

    The GPU's time per visit and per mistake is nearly independent of the model's size,
    while the `cpu` engine's time grows with it. So this holds for small models.
    """
    n_rows, n_features = X.shape
    n_visits = n_rows * min(max_epochs, 10)  # it may converge long before `max_epochs`
    seconds_per_visit = _HOST_SECONDS_PER_VISIT + n_features * (
        _HOST_SECONDS_PER_FEATURE + n_classes * _HOST_SECONDS_PER_WEIGHT
    )
    host_seconds = n_visits * seconds_per_visit + X.nbytes * _COPY_SECONDS_PER_BYTE
    return bool(
        X.nbytes <= _MAX_COPY_BYTES
        and host_seconds < _GPU_SECONDS_PER_FIT + n_visits * _GPU_SECONDS_PER_VISIT
    )


def _is_interpreted() -> bool:
    try:
        from .launcher import IS_INTERPRETED
    except ImportError:
        return False
    return IS_INTERPRETED


@cache
def _get_triton_problem() -> str | None:
    try:
        import triton
    except ImportError as error:
        return f"Triton can't be imported ({error}). Install it: pip install triton."
    if tuple(map(int, triton.__version__.split(".")[:2])) < _MIN_TRITON_VERSION:
        return f"Triton is {triton.__version__}, but it needs 3.6 or later. Upgrade it."
    if not any(map(shutil.which, (os.environ.get("CC", ""), "gcc", "clang"))):
        return "Triton needs a C compiler. Install gcc or clang, or set CC."
    return None
