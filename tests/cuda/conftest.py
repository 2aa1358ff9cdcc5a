"""Tests of the cuda engine. Each file is collected only for a backend that runs it."""

import pytest

from perceptron_xp._engines import cuda
from tests.backends import SELECTED_BACKENDS, get_selected_backends

CUDA_BACKENDS = [
    backend for backend in get_selected_backends() if backend.engine == "cuda"
]
GPU_BACKENDS = [backend for backend in CUDA_BACKENDS if not backend.is_slow]

collect_ignore = []
if not CUDA_BACKENDS:
    collect_ignore += ["test_kernels.py", "test_minibatch.py"]
if "triton-interpreter" not in SELECTED_BACKENDS:
    collect_ignore += ["test_driver.py", "test_ptx.py", "compile_ptx.py"]
if not GPU_BACKENDS:
    collect_ignore += ["test_gpu.py"]


@pytest.fixture(params=CUDA_BACKENDS, ids=str)
def backend(request):
    """Each selected library with the cuda engine, in the interpreter or on a GPU."""
    return request.param


@pytest.fixture(params=GPU_BACKENDS, ids=str)
def gpu(request, monkeypatch):
    """Each selected library on a real GPU. `auto` uses it even for small models."""
    monkeypatch.setattr(cuda, "is_host_faster", lambda *_: False)
    return request.param
