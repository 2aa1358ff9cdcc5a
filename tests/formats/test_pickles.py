"""A pickle contains only the public class and a model file's record."""

import copy
import pickle
import pickletools

import pytest
import skops.io
from sklearn.base import clone

from perceptron_xp import Perceptron, SignPerceptron, load
from perceptron_xp.distributed import MixingPerceptron

from ..processes import run_in_subprocess
from .models import (
    Y_STRINGS,
    X,
    Y,
    fit_without_warnings,
    make_version1_model,
    snapshot_model,
)
from .test_npz import initialize_ones, update_true_class
from .test_released import V1_DIRECTORY, V3_DIRECTORY


def get_pickled_modules(model):
    arguments = (arg for _, arg, _ in pickletools.genops(pickle.dumps(model)))
    return {
        argument for argument in arguments if str(argument).startswith("perceptron_xp")
    }


@pytest.mark.parametrize(
    ("estimator_class", "module"),
    [
        (Perceptron, "perceptron_xp"),
        (SignPerceptron, "perceptron_xp"),
        (MixingPerceptron, "perceptron_xp.distributed"),
    ],
)
def test_pickle_references_only_public_module(estimator_class, module):
    model = fit_without_warnings(
        estimator_class(2, average=True, shuffle=True, early_stopping=True), y=Y == 5
    )
    assert (
        get_pickled_modules(model) == get_pickled_modules(estimator_class()) == {module}
    )
    assert snapshot_model(pickle.loads(pickle.dumps(model))) == snapshot_model(model)


def test_unsaved_function_is_required_after_unpickling(tmp_path):
    fit_without_warnings(Perceptron(1, update=update_true_class)).save(
        tmp_path / "model.npz"
    )
    loaded = load(tmp_path / "model.npz")
    assert get_pickled_modules(loaded) == {"perceptron_xp"}
    with pytest.raises(ValueError, match="update_true_class"):
        pickle.loads(pickle.dumps(loaded)).fit(X, Y)


def assert_requires_custom_init(model):
    """Assert that `model` fits only after `initialize_ones` is set as its `init`."""
    with pytest.raises(ValueError, match=r"initialize_ones.*set_params\(init="):
        model.fit(X, Y)
    fit_without_warnings(model.set_params(init=initialize_ones))
    expected = fit_without_warnings(Perceptron(2, init=initialize_ones))
    assert model.weights_.tobytes() == expected.weights_.tobytes()


def test_pickled_clone_requires_unsaved_init_and_references_no_private_module(tmp_path):
    path = tmp_path / "model.npz"
    fit_without_warnings(Perceptron(2, init=initialize_ones)).save(path)
    cloned = clone(load(path))
    assert get_pickled_modules(cloned) == {"perceptron_xp"}
    assert_requires_custom_init(pickle.loads(pickle.dumps(cloned)))


def test_released_pickled_clone_requires_unsaved_init():
    """The fixture is the pickle of the previous test, as written by release 0.3.0."""
    data = (V3_DIRECTORY / "unsaved_init_clone.pkl").read_bytes()
    assert b"perceptron_xp._solver.parameters" in data
    model = pickle.loads(data)
    assert get_pickled_modules(model) == {"perceptron_xp"}
    assert_requires_custom_init(model)


def test_skops_round_trip():
    model = make_version1_model()
    data = skops.io.dumps(model)
    assert skops.io.get_untrusted_types(data=data) == ["perceptron_xp.Perceptron"]
    loaded = skops.io.loads(data, trusted=["perceptron_xp.Perceptron"])
    assert snapshot_model(loaded) == snapshot_model(model)


def test_newer_record_version_is_rejected():
    state = make_version1_model().__getstate__()
    state["_record"]["version"] = 99
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        Perceptron().__setstate__(state)


@pytest.mark.parametrize("copy_function", [copy.copy, copy.deepcopy])
def test_copy_trains_independently(copy_function):
    model = make_version1_model()
    copied = fit_without_warnings(copy_function(model), X, Y_STRINGS)
    assert snapshot_model(model) == snapshot_model(make_version1_model())
    assert copied.weights_.tobytes() == make_version1_model(10).weights_.tobytes()


@pytest.mark.parametrize("name", ["plain", "sign", "mixing"])
def test_released_pickle_loads_without_prior_import(name):
    path = V1_DIRECTORY / f"{name}.pkl"
    code = (
        f"import pickle; print(pickle.load(open({str(path)!r}, 'rb')).n_features_in_)"
    )
    assert run_in_subprocess(code, "") == "5"


def test_released_pickled_clone_loads_without_prior_import():
    path = V3_DIRECTORY / "unsaved_init_clone.pkl"
    code = f"import pickle; print(pickle.load(open({str(path)!r}, 'rb')).init.name)"
    assert run_in_subprocess(code, "") == "initialize_ones"
