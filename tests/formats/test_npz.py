"""The .npz format preserves the complete estimator state."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from perceptron_xp import MarginPerceptron, Perceptron, SignPerceptron, load
from perceptron_xp._utils.array_api import to_host

from .models import (
    DATA_DIRECTORY,
    X_TEST,
    X_WIDE,
    Y_STRINGS,
    X,
    Y,
    fit_without_warnings,
    make_version1_model,
    make_version2_model,
    snapshot_model,
)

CLASS_INDICES = (Y - 3) // 2


@pytest.fixture
def save_and_load(tmp_path):
    def save_and_load(model):
        model.save(tmp_path / "model.npz")
        return load(tmp_path / "model.npz")

    return save_and_load


@pytest.mark.parametrize(
    "labels",
    [
        np.array([-5, 0, 9], np.int8),
        np.array([0, 1, 2**64 - 1], np.uint64),
        np.array([1.0, 2.0, 4.0], np.float32),
        np.array([True, False, True]),
        np.array(["1", "é", "=x"]),
        np.array(["1", "é", "x\0"], object),
        np.array(["a", "b", "c"], np.dtypes.StringDType()),
        np.array([b"a", b"\xff", b"c"]),
        np.array([b"a", b"\xff", b"c"], object),
        np.array([1, 2**70, -3], object),
        np.array(["2020-01-01", "2021-01-01", "2022-01-01"], "M8[D]"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_round_trip_preserves_label_type(save_and_load, labels):
    model = fit_without_warnings(Perceptron(3), y=labels[CLASS_INDICES])
    loaded = save_and_load(model)
    assert snapshot_model(loaded) == snapshot_model(model)
    assert loaded.predict(X_TEST).tolist() == model.predict(X_TEST).tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "model",
    [
        Perceptron(4, classes=[7, 3, 9], init="random", random_state=1),
        Perceptron(4, classes=np.array([7, 3]), class_weight={3: 0.1, 7: 2}),
        Perceptron(9, early_stopping=True, average=True, fit_intercept=False),
        MarginPerceptron(probability=True),
        SignPerceptron(sampling="random", max_steps=99, record_loss=True),
    ],
    ids=["random-init", "class-weight", "early-stopping", "margin", "sign"],
)
def test_round_trip_preserves_parameters_and_history(save_and_load, model, dtype):
    fit_without_warnings(model, X.astype(dtype), np.where(Y == 5, 3, Y))
    assert snapshot_model(save_and_load(model)) == snapshot_model(model)


@pytest.mark.parametrize("estimator_class", [Perceptron, SignPerceptron])
@pytest.mark.parametrize(
    "make_random_state", [int, np.random.default_rng, np.random.RandomState]
)
def test_resumed_training_equals_uninterrupted_training(
    save_and_load, estimator_class, make_random_state
):
    def fit_model(epochs):
        options = {"shuffle": True, "average": True, "warm_start": True}
        return fit_without_warnings(
            estimator_class(epochs, random_state=make_random_state(3), **options),
            y=Y == 5,
        )

    resumed = fit_without_warnings(save_and_load(fit_model(10)), y=Y == 5)
    assert resumed.weights_.tobytes() == fit_model(20).weights_.tobytes()


def test_loaded_model_validates_feature_names(save_and_load):
    class Table:  # the subset of Arrow's Table interface that fit uses
        def __init__(self, names):
            self.column_names = list(names)

        def __array__(self, dtype=None, copy=None):
            return X

    loaded = save_and_load(fit_without_warnings(Perceptron(2), Table("abcé")))
    assert loaded.feature_names_in_.tolist() == list("abcé")
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(Table("bacé"))


def test_model_from_any_backend_loads_as_numpy(backend, tmp_path):
    model = Perceptron(2, classes=backend.to_array([7, 5, 3]), engine=backend.engine)
    fit_without_warnings(model, backend.to_array(X), backend.to_array(Y)).save(
        tmp_path / "m.npz"
    )
    loaded = load(tmp_path / "m.npz")
    assert type(loaded.weights_) is type(loaded.classes) is np.ndarray
    expected = to_host(model.predict(backend.to_array(X_TEST)))
    assert loaded.predict(X_TEST).tolist() == expected.tolist()


def test_read_model_imports_no_heavy_library():
    code = (
        "import sys; from perceptron_xp import _serialization;"
        "_serialization.read_model(sys.argv[1]);"
        "print({'sklearn', 'numba', 'torch', 'cupy', 'jax'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, DATA_DIRECTORY / "version1.npz"]
    output = subprocess.check_output(command, cwd=DATA_DIRECTORY.parents[2], text=True)
    assert output.strip() == "set()"


def initialize_ones(n_features, n_classes, rng):
    return np.ones((n_features, n_classes)), np.ones(n_classes)


def update_true_class(weights, biases, x, predicted, true, step):
    weights[:, true] += step * x
    return weights, biases


@pytest.mark.parametrize(
    ("name", "function"), [("init", initialize_ones), ("update", update_true_class)]
)
def test_custom_function_is_required_to_resume_training(save_and_load, name, function):
    model = fit_without_warnings(Perceptron(2, **{name: function}))
    loaded = save_and_load(save_and_load(model))
    assert loaded.predict(X).tolist() == model.predict(X).tolist()
    with pytest.raises(ValueError, match=rf"{function.__name__}.*set_params\({name}="):
        loaded.partial_fit(X, Y)
    loaded.set_params(**{name: function}).partial_fit(X, Y)
    assert loaded.weights_.tobytes() == model.partial_fit(X, Y).weights_.tobytes()


def test_subclass_loads_as_its_base_class(save_and_load):
    class CustomPerceptron(Perceptron):
        def __init__(self, colour="red"):
            super().__init__(2)
            self.colour = colour

    assert snapshot_model(
        save_and_load(fit_without_warnings(CustomPerceptron()))
    ) == snapshot_model(fit_without_warnings(Perceptron(2)))


def test_version_1_loads_and_resumes_training():
    loaded = load(DATA_DIRECTORY / "version1.npz")
    assert snapshot_model(loaded) == snapshot_model(make_version1_model())
    resumed = fit_without_warnings(loaded, X, Y_STRINGS)
    assert resumed.weights_.tobytes() == make_version1_model(10).weights_.tobytes()


def test_version_2_loads_and_resumes_training():
    loaded, expected = load(DATA_DIRECTORY / "version2.npz"), make_version2_model()
    assert np.array_equal(loaded.predict(X_WIDE), expected.predict(X_WIDE))
    resumed = loaded.fit(X_WIDE, Y_STRINGS)
    assert resumed.weights_.tobytes() == make_version2_model(6).weights_.tobytes()


def test_failed_save_leaves_no_file(tmp_path):
    with pytest.raises(NotFittedError):
        Perceptron().save(tmp_path / "m.npz")
    model = fit_without_warnings(Perceptron(1))
    with pytest.raises(ValueError, match=r"must end in \.npz"):
        model.save(tmp_path / "m.csv")
    with pytest.raises(FileNotFoundError, match="directory"):
        model.save(tmp_path / "absent" / "m.npz")
    with pytest.raises(TypeError, match=r"SimpleNamespace in params\.verbose"):
        model.set_params(verbose=SimpleNamespace()).save(tmp_path / "m.npz")
    assert not list(tmp_path.iterdir())
