"""Results use the library and device of X, and models work across backends."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from perceptron_xp import Perceptron, _inference
from perceptron_xp._engines import base, cuda, dispatch
from perceptron_xp._fitting import dataset
from perceptron_xp._utils import array_api
from perceptron_xp._utils.array_api import get_array_context, is_in_host_memory, to_host

from . import reference
from .backends import get_selected_backends
from .cases import (
    assert_same_bits,
    assert_same_model,
    ignore_convergence_warnings,
    make_noisy_dataset,
)

pytestmark = ignore_convergence_warnings
LIBRARIES = {backend.variant: backend for backend in get_selected_backends()}
X, y = make_noisy_dataset(20)
X = (X / 10).astype(np.float32)


def test_results_use_the_array_context_of_x(backend):
    X_device = backend.to_array(X)
    weights = np.arange(20) % 3
    expected = Perceptron(2).fit(X, y, weights)
    for convert in (backend.to_array, np.asarray, np.ndarray.tolist):
        model = Perceptron(2, engine=backend.engine)
        assert_same_model(model.fit(X_device, convert(y), convert(weights)), expected)
        assert model.score(X_device, convert(y)) == expected.score(X, y)
    results = [
        model.predict(X_device),
        model.decision_function(X_device),
        model.classes_,
    ]
    for result in (
        *results,
        model.weights_,
        model.biases_,
        model.coef_,
        model.intercept_,
    ):
        assert get_array_context(result) == get_array_context(X_device)


def test_model_predicts_on_another_backend(backend):
    X_device = backend.to_array(X)
    device_model = (
        Perceptron(2, engine=backend.engine).fit(X_device, y).set_params(engine="auto")
    )
    host_model = Perceptron(2).fit(X, y)
    assert isinstance(device_model.predict(X), np.ndarray)
    assert_same_bits(host_model.predict(X_device), device_model.predict(X))
    float64_model = Perceptron(2).fit(X.astype(np.float64), y)
    assert_same_bits(float64_model.predict(X_device), float64_model.predict(X))


def test_auto_selects_a_tuned_engine(backend, monkeypatch):
    X_device = backend.to_array(X)
    assert Perceptron(1).fit(X_device, y).engine_ == "cpu"  # because the model is small
    monkeypatch.setattr(cuda, "is_host_faster", lambda *_: False)
    expected = "cpu" if is_in_host_memory(X_device) else "cuda"
    assert Perceptron(1).fit(X_device, y).engine_ == expected


def test_unsupported_device_trains_on_the_host(backend, monkeypatch):
    X_device, expected = backend.to_array(X), Perceptron(2).fit(X, y)
    for module in (array_api, base, dataset, dispatch, _inference):
        monkeypatch.setattr(module, "is_in_host_memory", lambda X: False)
    monkeypatch.setattr(cuda, "get_unsupported_reason", lambda *_: "no Triton")
    monkeypatch.setattr(cuda, "get_setup_problem", lambda X: None)
    model = Perceptron(2).fit(X_device, y)
    assert model.engine_ == "cpu"
    assert_same_model(model, expected)
    assert_same_bits(model.predict(X_device), expected.predict(X))
    for engine, reason in (("cpu", "X is on"), ("cuda", "no Triton")):
        with pytest.raises(
            ValueError, match=f"engine='{engine}' can't run here: {reason}"
        ):
            Perceptron(engine=engine).fit(X_device, y)


@pytest.mark.parametrize("backend", LIBRARIES.values(), ids=LIBRARIES)
def test_pickle_loads_with_only_numpy(backend):
    X_device = backend.to_array(X)
    model = Perceptron(2, classes=backend.to_array([2, 1, 0]), average=True)
    predicted = to_host(model.fit(X_device, y).predict(X_device))
    script = (
        "import pickle, sys\n"
        "model, X = pickle.load(sys.stdin.buffer)\n"
        "print(model.set_params(engine='portable').predict(X).tolist())\n"
        "assert not {'torch', 'cupy', 'jax', 'array_api_strict'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", script]
    output = subprocess.check_output(command, input=pickle.dumps((model, X)))
    assert output.decode().strip() == str(predicted.tolist())


def test_model_shares_no_memory_with_attributes_or_input(backend):
    X_device, labels = backend.to_array(X), y.copy()
    classes = np.arange(3)
    model = Perceptron(2, classes=classes, engine=backend.engine).fit(X_device, labels)
    before = to_host(model.predict(X_device)).copy()
    labels[:] = classes[:] = 0
    for attribute in map(to_host, (model.weights_, model.classes_)):
        if attribute.flags.writeable:
            attribute[...] = 0
    assert_same_bits(model.predict(X_device), before)
    assert_same_bits(X_device, X)


def test_custom_update_receives_arrays_of_the_backend(backend):
    """The custom update changes only the true class."""

    def reward_true_class(weights, biases, x, predicted, true_class, step):
        assert get_array_context(weights) == get_array_context(x) == context
        assert predicted != true_class
        one_hot_step = context.to_device(
            np.eye(3, dtype=np.float32)[true_class] * np.float32(step)
        )
        return weights + x[:, None] * one_hot_step, biases + one_hot_step

    X_device = backend.to_array(X)
    context = get_array_context(X_device)
    model = Perceptron(1, update=reward_true_class, learning_rate=2, average=True).fit(
        X_device, y
    )
    weights, biases, total = np.zeros((5, 3), "f4"), np.zeros(3, "f4"), 0
    for x, true_class in zip(X, y, strict=True):
        if reference.compute_row_scores(x, weights, biases).argmax() != true_class:
            weights[:, true_class] += 2 * x
            biases[true_class] += 2
        total += weights
    assert model.engine_ == "portable"
    assert_same_bits(model._fitted_model.state.weights.model.weights, weights)
    np.testing.assert_allclose(to_host(model.weights_), total / 20, rtol=1e-5)
