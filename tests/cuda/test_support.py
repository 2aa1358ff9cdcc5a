"""When the `cuda` engine is selected, and its errors if it can't run. Needs no GPU."""

import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import array_api_compat as compat
import numpy as np
import pytest

from perceptron_xp import Perceptron
from perceptron_xp._core.update_rule import UpdateRule
from perceptron_xp._engines import EnginePolicy, Workload, cuda, dispatch, jit_runtime
from perceptron_xp._utils import array_api, validation
from perceptron_xp._utils.array_api import ArrayContext


def test_cuda_engine_rejects_host_arrays():
    with pytest.raises(ValueError, match="ndarray, but it takes CuPy arrays"):
        Perceptron(engine="cuda").fit(np.eye(2), [0, 1])


def test_importing_cuda_engine_loads_no_gpu_library():
    code = """
import sys, perceptron_xp._engines.cuda
print({"triton", "torch", "cupy"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"set()"


class FakeGpuArray:
    """The attributes of a CUDA tensor that engine selection reads."""

    def __init__(self, n_rows, n_features):
        self.shape, self.nbytes = (n_rows, n_features), 8 * n_rows * n_features

    def __dlpack_device__(self):
        return 2, 0


def resolve_engine_name(X, workload):
    policy = EnginePolicy()
    return policy.resolve_for_training(X, np.dtype(float), UpdateRule(), workload)[0]


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_classes", "max_epochs", "expected"),
    [
        (150, 4, 3, 1000, "cpu"),
        (20_000, 16, 26, 50, "cpu"),
        (4601, 57, 2, 200, "cpu"),
        (185_001, 100, 10, 50, "cpu"),
        (60_000, 784, 10, 10, "cuda"),
        (20_000, 512, 100, 5, "cuda"),
        (185_001, 100, 10, 1, "cuda"),  # one epoch doesn't amortize the copy
        (10**8, 16, 2, 50, "cuda"),  # too large to copy
    ],
)
def test_auto_trains_small_models_on_host(
    monkeypatch, n_rows, n_features, n_classes, max_epochs, expected
):
    monkeypatch.setattr(cuda, "get_unsupported_reason", lambda *_: None)
    X = FakeGpuArray(n_rows, n_features)
    assert resolve_engine_name(X, Workload(n_classes, max_epochs)) == expected
    prediction_engine = EnginePolicy().select_engine(X, np.dtype(float))
    assert isinstance(prediction_engine, dispatch.CudaWithFallback)


def test_auto_warns_once_about_fixable_setup_problem(monkeypatch):
    X, workload = FakeGpuArray(60_000, 784), Workload(10, 10)
    monkeypatch.setattr(jit_runtime, "RUNTIME", jit_runtime.JitRuntime())
    monkeypatch.setattr(
        cuda, "get_unsupported_reason", lambda *_: "the GPU is too old."
    )
    assert resolve_engine_name(X, workload) == "cpu"  # any warning would raise
    monkeypatch.setattr(cuda, "get_setup_problem", lambda X: "Install Triton.")
    with pytest.warns(RuntimeWarning, match="can't run: Install Triton"):
        assert resolve_engine_name(X, workload) == "cpu"
    assert resolve_engine_name(X, workload) == "cpu"


def patch_all_imports(monkeypatch, function, replacement):
    """Replace `function` in every loaded module of the package that has it."""
    for name, module in list(sys.modules.items()):
        is_own_module = name.startswith("perceptron_xp.")
        if is_own_module and vars(module).get(function.__name__) is function:
            monkeypatch.setattr(module, function.__name__, replacement)


def test_calls_on_cupy_array_make_its_device_current(monkeypatch):
    device_stack, recorded_devices = [0], []

    @contextmanager
    def use_device(index):
        device_stack.append(index)
        yield
        device_stack.pop()

    class FakeCupyArray:
        device, shape = SimpleNamespace(id=1), (2, 2)

    def record_current_device(*args, **options):
        recorded_devices.append(device_stack[-1])
        raise LookupError

    cupy = SimpleNamespace(
        __name__="cupy",
        cuda=SimpleNamespace(Device=use_device),
        asarray=record_current_device,
    )
    model, context = (
        Perceptron().fit(np.eye(2), [0, 1]),
        ArrayContext(cupy, FakeCupyArray.device),
    )
    monkeypatch.setattr(array_api, "get_array_context", lambda X: context)
    patch_all_imports(monkeypatch, validation.as_matrix, record_current_device)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(compat, "is_cupy_array", lambda X: isinstance(X, FakeCupyArray))
    monkeypatch.setattr(compat, "is_cupy_namespace", lambda xp: xp is cupy)
    calls = [
        model.predict,
        model.decision_function,
        lambda X: context.to_device_owned(np.eye(2)),
    ]
    calls += [
        partial(call, y=[0, 1]) for call in (model.fit, model.partial_fit, model.score)
    ]
    for call in calls:
        device_stack[:] = [0]
        with pytest.raises(LookupError):
            call(FakeCupyArray())
    assert recorded_devices == [1] * 6
