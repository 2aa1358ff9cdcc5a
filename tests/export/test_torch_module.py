"""`to_torch` gives a module that computes the model's logits with PyTorch's tools."""

import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits, load_wine

from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron, Perceptron

from ..cases import ignore_convergence_warnings
from . import cases

pytestmark = ignore_convergence_warnings


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return torch.tensor(X[:600], dtype=torch.float32), torch.tensor(y[:600])


@pytest.fixture(
    scope="module",
    params=[
        MarginPerceptron(2),
        HiddenLayerPerceptron(max_iter=2, n_hidden=128),
        HiddenLayerPerceptron(max_iter=2, n_hidden=128, probability=True),
    ],
    ids=["linear", "hidden", "calibrated"],
)
def model(request, digits):
    return request.param.fit(*digits)


def check_export(model, X):
    module = model.to_torch()
    is_linear = hasattr(model, "coef_")
    assert type(module) is (torch.nn.Linear if is_linear else torch.nn.Sequential)
    logits = module(torch.from_numpy(model.encode_features(X))).detach()
    results = logits.argmax(1), logits, logits.softmax(1)
    cases.assert_matches_model(model, X, *(result.numpy() for result in results))


@pytest.mark.parametrize("seed", cases.SEEDS)
def test_random_models(seed):
    check_export(*cases.make_random_case(seed))


@pytest.mark.parametrize("name", cases.RELEASED_MODELS)
def test_released_models(name):
    check_export(*cases.load_released_case(name))


def test_collinear_columns():
    check_export(*cases.make_collinear_case())


@pytest.mark.parametrize("estimator_class", [MarginPerceptron, HiddenLayerPerceptron])
def test_raw_table(estimator_class):
    table, y = cases.make_raw_table()
    model = estimator_class(max_iter=2, probability=True).fit(table, y)
    check_export(model, table)
    module = pickle.loads(pickle.dumps(model.to_torch()))
    with pytest.raises(ValueError, match=r"X has 4 features.*encode_features\(X\)"):
        module(torch.zeros(table.shape))
    features = torch.from_numpy(model.encode_features(table))
    exported = torch.export.export(module, (features,)).module()
    assert torch.equal(exported(features), module(features))


def test_state_dict_holds_the_whole_model(model, digits, tmp_path):
    X, _ = digits
    save_file(model.to_torch().state_dict(), tmp_path / "model.safetensors")
    module = model.to_torch()
    for tensor in module.state_dict().values():
        tensor.zero_()
    module.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(module(X), model.to_torch()(X))
    assert torch.equal(module(X).argmax(1), model.predict(X))


def test_export_and_compile(model, digits):
    X, module = digits[0], model.to_torch()
    dynamic_shapes = ({0: torch.export.Dim("n_rows")},)
    program = torch.export.export(module, (X[:5],), dynamic_shapes=dynamic_shapes)
    assert torch.equal(program.module()(X), module(X))
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    assert torch.equal(compiled(X), module(X))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # within Inductor
def test_compile_with_inductor(model, digits):
    X, module = digits[0], model.to_torch()
    with torch.no_grad():
        compiled = torch.compile(module, fullgraph=True)
        torch.testing.assert_close(compiled(X), module(X), rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(model, digits, dtype):
    X, _ = digits
    for module in (model.to_torch(dtype=dtype), model.to_torch().to(dtype)):
        logits = module(X.to(dtype))
        assert logits.dtype == dtype
        assert (logits.argmax(1) == model.predict(X)).float().mean() > 0.99


def test_float16_scores_do_not_overflow():
    X, y = load_digits(return_X_y=True)
    model = Perceptron(5).fit(16 * X[:500], y[:500])
    assert model.decision_function(16 * X).max() > torch.finfo(torch.float16).max
    logits = model.to_torch(dtype=torch.float16)(torch.tensor(16 * X).half())
    assert np.mean(logits.argmax(1).numpy() == model.predict(16 * X)) > 0.99


def test_features_that_underflow_float16(digits):
    X, y = digits[0] / 16, digits[1]
    X[:, 0] = 1e-33 * torch.randn(len(X), generator=torch.Generator().manual_seed(0))
    model = MarginPerceptron().fit(X, y)
    logits = model.to_torch(dtype=torch.float16)(X.half())
    assert (logits.argmax(1) == model.predict(X)).float().mean() > 0.99
    model.fit(X, X[:, 0] > 0)
    with pytest.raises(ValueError, match=r"features \[0\] overflow torch.float16"):
        model.to_torch(dtype=torch.float16)


def test_fine_tuning_changes_only_the_module(digits):
    X, y = digits
    model = MarginPerceptron(1, probability=True).fit(X[:100], y[:100])
    expected_scores, rng_state = model.decision_function(X), torch.get_rng_state()
    module, losses = model.to_torch(), []
    assert torch.equal(torch.get_rng_state(), rng_state)
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3)
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(module(X), y))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert torch.equal(model.decision_function(X), expected_scores)


def test_device_leading_dimensions_and_nan(model, digits):
    X, module = digits[0][:6].clone(), model.to_torch()
    tensors = model.to_torch("meta").state_dict().values()
    assert {tensor.device.type for tensor in tensors} == {"meta"}
    assert module(X.reshape(2, 3, 64)).shape == (2, 3, 10)
    X[1, 20] = torch.nan
    assert module(X).isnan().all(dim=1).tolist() == [i == 1 for i in range(6)]


def test_errors():
    model = Perceptron.from_weights(np.diag([1, 1e300]), np.zeros(2), [0, 1])
    with pytest.raises(ValueError, match=r"features \[1\] overflow torch.float32"):
        model.to_torch(dtype=torch.float32)
    with pytest.raises(ValueError, match="dtype must be one of"):
        model.to_torch(dtype=torch.int8)
    X, y = load_wine(return_X_y=True)
    with pytest.raises(ValueError, match="biases overflow"):
        MarginPerceptron().fit(X + 1e9, y).to_torch(dtype=torch.float16)
