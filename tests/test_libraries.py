"""Behaviour that depends on the libraries that users combine the estimators with."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_selection import SelectFromModel
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr, get_tags

from perceptron_xp import (
    HiddenLayerPerceptron,
    MarginPerceptron,
    Perceptron,
    SignPerceptron,
)
from perceptron_xp._utils.array_api import FLOAT32, FLOAT64, ArrayContext

from .backends import SELECTED_BACKENDS

ESTIMATOR_TYPES = [Perceptron, MarginPerceptron, HiddenLayerPerceptron, SignPerceptron]


def fit_hashed_model(n_features):
    entries = np.ones(3), ([0, 1, 2], [0, 5, n_features - 1])
    return MarginPerceptron().fit(sparse.csr_array(entries, (3, n_features)), [0, 1, 2])


@pytest.mark.parametrize("n_features", [2**24, 2**31])
def test_displaying_a_hashed_model_builds_no_dense_weights_or_names(n_features):
    model = fit_hashed_model(n_features)
    assert {"classes_", "predict"} <= set(dir(model))
    for displayed in (model, make_pipeline(model)):
        assert len(estimator_html_repr(displayed)) < 200_000
    assert "parameters" not in vars(model._raw_model)  # the cached dense array
    with pytest.raises(ValueError, match="Pass input_features"):
        model.get_feature_names_out()


def test_dir_lists_the_available_attributes_of_a_small_model():
    names = set(dir(fit_hashed_model(8)))
    assert {"coef_", "weights_", "intercept_"} <= names
    assert not {"predict_proba", "validation_scores_"} & names


@pytest.mark.parametrize("estimator_type", ESTIMATOR_TYPES)
def test_errors_name_the_estimator_class(estimator_type):
    name = estimator_type.__name__
    with pytest.raises(TypeError, match=rf"^{name}\.__init__\(\) got an unexpected"):
        estimator_type(alpha=1)
    model = estimator_type().fit([[0, 1], [1, 0]], [0, 1])
    for call in (model.predict, lambda X: model.partial_fit(X, [0])):
        with pytest.raises(ValueError, match=f"but {name} is expecting 2 features"):
            call([[0, 1, 2]])


def test_a_subclass_keeps_its_own_constructor():
    class Custom(MarginPerceptron):
        def __init__(self, extra=1):
            super().__init__(max_iter=3)
            self.extra = extra

    class Derived(Custom):
        pass

    assert (Derived(2).extra, Derived().max_iter) == (2, 3)


@pytest.mark.parametrize("fill_missing", [False, True])
def test_tags_follow_the_parameters(fill_missing):
    tags = get_tags(Perceptron(fill_missing=fill_missing))
    assert tags.input_tags.allow_nan is fill_missing
    assert tags.array_api_support


def test_select_from_model_takes_a_dataframe_with_nan():
    values = np.random.default_rng(0).normal(size=(300, 4))
    complete, y = pd.DataFrame(values, columns=list("abcd")), values[:, 0] > 0
    incomplete = complete.assign(b=complete.b.where(complete.index % 7 > 0))
    selector = SelectFromModel(MarginPerceptron()).fit(complete, y)
    np.testing.assert_array_equal(selector.transform(incomplete), values[:, :1])
    # Missing values in training add indicator features, after those of the columns.
    selector.set_params(importance_getter=lambda m: m.coef_[:, : m.n_features_in_])
    selected = selector.fit(incomplete, y).transform(incomplete)
    np.testing.assert_array_equal(selected, values[:, :1])


@pytest.mark.parametrize("has_fp64", [False, True])
def test_an_intel_gpu_is_asked_whether_it_has_float64(has_fp64, monkeypatch):
    properties = SimpleNamespace(has_fp64=has_fp64)
    xpu = SimpleNamespace(get_device_properties=lambda device: properties)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(xpu=xpu))
    allocatable = SimpleNamespace(dtypes=lambda device: {"float32", "float64"})
    xp = type(sys)("fake_namespace")
    xp.__array_namespace_info__ = lambda: allocatable
    context = ArrayContext(xp, SimpleNamespace(type="xpu"))
    assert context.supports_dtype(FLOAT64) is has_fp64
    assert context.supports_dtype(FLOAT32)


ARRAY_API_CHECKS = """
import sys, warnings
from sklearn.utils.estimator_checks import estimator_checks_generator
import perceptron_xp

warnings.simplefilter("ignore")
namespace, device = sys.argv[1:]
n_checks = 0
for prefix in ("", "Sign", "Margin", "HiddenLayer"):
    estimator_type = getattr(perceptron_xp, f"{prefix}Perceptron")
    for estimator, check in estimator_checks_generator(estimator_type()):
        contexts = [v for k, v in check.keywords.items() if k.endswith("ns_and_device")]
        allowed = {("numpy", "None"), (namespace, device)}
        if contexts and {(c[0], str(c[1])) for c in contexts} <= allowed:
            check(estimator)
            n_checks += contexts[0][0] == namespace
print(n_checks)
"""


ARRAY_API_CONTEXTS = {
    "numpy": ("numpy", "None"),
    "torch": ("torch", "cpu"),
    "torch-cuda": ("torch", "cuda"),
    "cupy": ("cupy", "None"),
}


@pytest.mark.parametrize(
    "backend", [n for n in ARRAY_API_CONTEXTS if n in SELECTED_BACKENDS]
)
def test_scikit_learn_array_api_checks(backend):
    """The check that forbids predicting in another library than `fit`'s is left out.

    SciPy reads SCIPY_ARRAY_API on import, so the checks run in a new process.
    """
    command = [sys.executable, "-c", ARRAY_API_CHECKS, *ARRAY_API_CONTEXTS[backend]]
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    assert int(subprocess.check_output(command, env=environment)) >= 4
