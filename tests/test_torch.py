"""PyTorch-specific behavior: gradients, sparse layouts and precision settings."""

import numpy as np
import pytest
import torch

from perceptron_xp import Perceptron

from .backends import get_selected_backends
from .cases import (
    assert_same_model,
    check_multiclass,
    ignore_convergence_warnings,
    make_noisy_dataset,
    make_random_case,
)

pytestmark = ignore_convergence_warnings


@pytest.fixture(
    params=[b for b in get_selected_backends() if b.library == "torch"], ids=str
)
def backend(request):
    return request.param


def test_results_are_detached_from_autograd_graph(backend):
    X, y = make_noisy_dataset(20)
    tensor = backend.to_array(X).requires_grad_() * 1
    weights = backend.to_array(np.ones(20)).requires_grad_()
    model = Perceptron(2, engine=backend.engine).fit(tensor, y, weights)
    assert_same_model(model, Perceptron(2).fit(X, y))
    assert not model.weights_.requires_grad
    assert not model.decision_function(tensor).requires_grad


ignore_sparse_beta_warnings = pytest.mark.filterwarnings(
    "ignore:.*[Ss]parse:UserWarning"
)


@ignore_sparse_beta_warnings
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_sparse_tensors_match_dense(backend, layout, dtype):
    X, y = make_noisy_dataset(20, 6)
    dense = backend.to_array(X * (X > 3)).to(dtype)
    blocks = {"blocksize": (2, 3)} if layout.startswith("b") else {}
    tensor = dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"), **blocks)
    model, expected = Perceptron(2).fit(tensor, y), Perceptron(2).fit(dense, y)
    assert_same_model(model, expected)
    assert model.weights_.device == dense.device
    assert torch.equal(model.predict(tensor), expected.predict(dense))
    assert torch.equal(
        model.decision_function(tensor), expected.decision_function(dense)
    )


@ignore_sparse_beta_warnings
def test_sparse_tensor_is_validated_and_not_densified():
    n_rows, y = 200_000, np.arange(200_000) % 2
    indices = torch.arange(n_rows) * torch.tensor([[1], [10]])
    X = torch.sparse_coo_tensor(indices, torch.ones(n_rows), (n_rows, 10 * n_rows))
    assert Perceptron(5).fit(X, y).score(X, y) == 1
    components = torch.tensor([0, 1, 2]), torch.tensor([0, 10**8]), torch.ones(2)
    for create_tensor in (torch.sparse_csr_tensor, torch.sparse_csc_tensor):
        with pytest.raises(ValueError, match="invalid sparse matrix"):
            Perceptron().fit(
                create_tensor(*components, (2, 2), check_invariants=False), [0, 1]
            )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_matches_float32(backend, dtype):
    X, y = make_noisy_dataset(20)
    X_float8 = backend.to_array(X).to(dtype)
    model = Perceptron(2, engine=backend.engine).fit(
        X_float8, backend.to_array(y).to(dtype)
    )
    expected = Perceptron(2).fit(X.astype(np.float32), y)
    assert_same_model(model, expected)
    assert model.predict(X_float8).tolist() == expected.predict(X).tolist()


def test_device_without_dlpack_support_matches_numpy(monkeypatch):
    def raise_unsupported_device(tensor):
        raise ValueError("Unknown device type xla for Dlpack")

    X, y = make_noisy_dataset(20)
    monkeypatch.setattr(torch.Tensor, "__dlpack_device__", raise_unsupported_device)
    model, expected = Perceptron(2).fit(torch.asarray(X), y), Perceptron(2).fit(X, y)
    assert_same_model(model, expected)
    assert model.predict(torch.asarray(X)).tolist() == expected.predict(X).tolist()
    with pytest.raises(ValueError, match="meta device"):
        model.predict(torch.empty((3, 5), device="meta"))


def test_low_precision_matmul_settings_do_not_affect_results(backend):
    case = make_random_case(1, np.float32, max_rows=40, kind="tenths", k=4, d=64)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(backend.to_array(case.X).device.type, dtype=torch.bfloat16):
            check_multiclass(case, backend.to_array, backend.engine)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_flushing_subnormals_does_not_affect_results(backend):
    """The best score is exactly zero, and the others are well below it."""
    initial_parameters = np.array([[-1.0, -2.0, 0.0]]), np.zeros(3)
    X = backend.to_array([[1.0], [2.0]])
    model = Perceptron(
        classes=range(3), init=lambda *_: initial_parameters, engine=backend.engine
    )
    torch.set_flush_denormal(True)
    try:
        assert model.fit(X, [2, 2]).mistakes_.tolist() == [0]
        assert model.predict(X).tolist() == [2, 2]
    finally:
        torch.set_flush_denormal(False)
