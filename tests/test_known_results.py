"""Expected results from textbook examples and from mlpack's C++ class."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_iris

from perceptron_xp import Perceptron, SignPerceptron
from perceptron_xp._utils.array_api import to_host

from .cases import assert_same_bits, ignore_convergence_warnings

DATA_DIRECTORY = Path(__file__).parent / "data"
CLASS_CASES = json.loads((DATA_DIRECTORY / "mlpack_class_cases.json").read_text())
TEXTBOOK_POINTS = [[3.0, 3.0], [4.0, 3.0], [1.0, 1.0]]


def test_multiclass_rule_matches_textbook_example(backend):
    model = Perceptron(10, engine=backend.engine).fit(
        backend.to_array(TEXTBOOK_POINTS), [1, 1, 0]
    )
    assert to_host(model.weights_).tolist() == [[-1, 1], [-1, 1]]
    assert to_host(model.biases_).tolist() == [3, -3]
    assert to_host(model.predict(backend.to_array([[5.0, 2.0]]))).tolist() == [1]


@pytest.mark.long_if_slow
def test_sign_rule_matches_textbook_example(backend):
    model = SignPerceptron(engine=backend.engine)
    model.fit(backend.to_array(TEXTBOOK_POINTS), [1, 1, -1])
    assert to_host(model.weights_).tolist() == [1, 1]
    assert (model.bias_, model.mistakes_.sum()) == (-3, 7)
    boundary_point = backend.to_array([[1.0, 2.0]])
    assert to_host(model.predict(boundary_point)).tolist() == [1]


def test_separates_two_points_with_one_feature():
    assert Perceptron().fit([[3], [4]], [0, 1]).score([[3], [4]], [0, 1]) == 1


@ignore_convergence_warnings
@pytest.mark.parametrize("engine", ["cpu", "portable"])
@pytest.mark.parametrize("case", CLASS_CASES, ids=lambda case: case["name"])
def test_weights_match_mlpack_cpp_class(case, engine):
    initial_parameters = case.get("initial_weights"), case.get("initial_biases")
    model = Perceptron(
        case["max_iter"],
        classes=range(case["n_classes"]),
        init="zeros"
        if initial_parameters[0] is None
        else lambda *_: initial_parameters,
        engine=engine,
    )
    model.fit(case["X"], case["y"], case.get("sample_weight"))
    assert_same_bits(model.weights_, np.array(case["weights"], float))
    assert_same_bits(model.biases_, np.array(case["biases"], float))


def test_sonar_converges_at_same_epoch_as_mlpack():
    with np.load(DATA_DIRECTORY / "sonar.npz") as sonar:
        model = Perceptron(300_000, classes=["R", "M"]).fit(sonar["X"], sonar["y"])
    assert model.converged_
    assert (model.n_iter_, model.mistakes_.sum()) == (276_347, 2_728_780)


def test_random_sampling_separates_setosa():
    X, y = load_iris(return_X_y=True)
    X, y = X[:, :2], y == 0
    options = {"sampling": "random", "max_steps": 60_000, "learning_rate": 0.001}
    models = [
        SignPerceptron(**options, init="random", random_state=seed)
        for seed in range(20)
    ]
    assert np.median([model.fit(X, y).score(X, y) for model in models]) >= 0.99
