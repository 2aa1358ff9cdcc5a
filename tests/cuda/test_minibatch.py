"""The mini-batch solver on the cuda engine: its blocks, launches and transfers."""

from collections import Counter

import numpy as np
import pytest
import torch

from perceptron_xp._core import minibatch as core
from perceptron_xp._core.weights import LinearModel
from perceptron_xp._engines.cuda import launcher, minibatch
from perceptron_xp._engines.cuda.device import get_cuda_device
from perceptron_xp._utils.array_api import ArrayContext

from ..cases import assert_same_bits
from ..test_minibatch import fit_minibatch, get_parameters, make_clusters


@pytest.mark.long_if_slow
def test_a_batch_of_several_blocks_gives_the_same_bits(backend, monkeypatch):
    monkeypatch.setattr(core, "_MIN_STEPS_PER_EPOCH", 2)
    monkeypatch.setattr(minibatch, "_WORKSPACE_BYTES", 1)
    X, y = make_clusters(601, 6, 4, np.float16)
    actual = fit_minibatch(backend.to_array(X), y, max_iter=1, engine="cuda")
    assert_same_bits(
        get_parameters(actual), get_parameters(fit_minibatch(X, y, max_iter=1))
    )


def test_a_step_is_four_launches_and_no_transfer(backend, monkeypatch):
    counts = Counter()

    def count_calls(owner, name, key):
        function = getattr(owner, name)

        def call_and_count(*args, **kwargs):
            counts[key] += 1
            if key == "uploads":
                counts["uploaded_bytes"] += args[1].nbytes
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, call_and_count)

    X, y = make_clusters(100, 4, 3)
    X = backend.to_array(X)
    count_calls(launcher.Launcher, "__call__", "launches")
    count_calls(ArrayContext, "to_device_owned", "uploads")
    if backend.library == "torch":
        for name in ("numpy", "item", "tolist", "__bool__", "__int__", "__float__"):
            count_calls(torch.Tensor, name, "downloads")

    def count_fit(n_steps, n_epochs):
        counts.clear()
        monkeypatch.setattr(core, "_MIN_STEPS_PER_EPOCH", n_steps)
        fit_minibatch(X, y, max_iter=n_epochs, engine="cuda")
        return counts.copy()

    baseline = count_fit(1, 1)
    assert count_fit(4, 1) - baseline == {"launches": 3 * 4}
    per_epoch = count_fit(1, 2) - baseline
    assert per_epoch <= Counter(launches=4, uploads=1, uploaded_bytes=800, downloads=1)


def test_the_workspace_is_five_bytes_per_score_and_two_per_code(backend, monkeypatch):
    X, sizes = backend.to_array(np.zeros((1, 768), np.float32)), []
    device = get_cuda_device(X)
    allocate_empty = device.allocate_empty

    def record_allocation(shape, dtype):
        sizes.append(np.prod(shape) * np.dtype(dtype).itemsize)
        return allocate_empty(shape, dtype)

    monkeypatch.setattr(device, "allocate_empty", record_allocation)
    model = LinearModel(np.zeros((769, 1000), np.float32))
    minibatch.CudaBatchEngine(X, np.zeros(1, np.int32), model, 40_000)
    assert 1 <= sum(sizes) / (40_000 * (5 * 1024 + 2 * 896)) < 1.1


@pytest.mark.parametrize("engine", ["cuda", "portable"])
@pytest.mark.long_if_slow(engine=["portable"])
def test_reduced_precision_settings_change_no_bit(backend, monkeypatch, engine):
    monkeypatch.setattr(core, "_MIN_STEPS_PER_EPOCH", 2)
    X, y = make_clusters(300, 40, 20)
    X = torch.asarray(X).bfloat16()
    expected = fit_minibatch(X.float().numpy(), y, max_iter=1)
    X = X if backend.is_slow else X.cuda()
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(X.device.type):
            actual = fit_minibatch(X, y, max_iter=1, engine=engine)
    finally:
        torch.set_float32_matmul_precision(precision)
    assert_same_bits(get_parameters(actual), get_parameters(expected))
