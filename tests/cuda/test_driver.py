"""Triton's initialization beside a CPU build of PyTorch, with a mock CUDA driver."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import triton
from triton.backends.nvidia import driver as nvidia

from perceptron_xp._engines.cuda import driver


class FakeDevice:
    capability, make_current = 90, nullcontext

    def allocate_empty(self, *_):
        return None


@pytest.fixture(autouse=True)
def _mock_cupy_on_second_gpu(monkeypatch):
    import torch

    runtime = SimpleNamespace(is_hip=False, getDevice=lambda: 1)
    devices = {1: SimpleNamespace(compute_capability="120")}
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, Device=devices.get))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(nvidia, "CudaUtils", object)
    monkeypatch.setattr(triton.runtime.driver, "_active", None)


def test_triton_gets_current_device_from_cupy(monkeypatch):
    launcher_calls = []
    monkeypatch.setattr(
        driver, "Launcher", lambda *args, **_: launcher_calls.append(args)
    )
    assert driver.get_load_failure_reason(FakeDevice()) is None
    assert len(launcher_calls) == 1
    assert triton.runtime.driver.active.get_current_target().arch == 120


def test_kernel_load_failure_is_reported(monkeypatch):
    def raise_load_error(*args, **options):
        raise RuntimeError("device kernel image is invalid")

    monkeypatch.setattr(driver, "Launcher", raise_load_error)
    reason = driver.get_load_failure_reason(FakeDevice())
    assert "kernel image is invalid" in reason
    assert "triton<3.9" in reason
