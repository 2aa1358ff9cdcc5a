"""Public docstrings have working examples, and document every parameter."""

import doctest
import inspect
import re
from typing import NoReturn

import pytest

from perceptron_xp import (
    HiddenLayerPerceptron,
    MarginPerceptron,
    Perceptron,
    SignPerceptron,
    compile_kernels,
    load,
)

ESTIMATOR_CLASSES = HiddenLayerPerceptron, MarginPerceptron, Perceptron, SignPerceptron
PUBLIC_METHODS = {
    method.__qualname__: method
    for estimator_class in ESTIMATOR_CLASSES
    for name, method in inspect.getmembers(estimator_class, inspect.isroutine)
    if not name.startswith("_") and method.__module__.startswith("perceptron_xp")
}
"""The methods that this package defines, without those inherited from scikit-learn."""


def get_documented_parameters(documented_object):
    """Return the names in the "Parameters" section of a NumPy-style docstring."""
    docstring = inspect.cleandoc(documented_object.__doc__)
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}$", docstring, flags=re.MULTILINE)
    section = dict(zip(parts[::2], parts[1::2], strict=True)).get("Parameters", "")
    entries = re.findall(r"^([\w*][\w*, ]*?)(?: :.*)?$", section, re.MULTILINE)
    return {name.strip(" *") for entry in entries for name in entry.split(",")}


def get_parameter_names(function):
    return inspect.signature(function).parameters.keys() - {"self"}


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_class_docstring_examples_pass(estimator_class):
    """pytest doesn't collect these, because their `__module__` is the package."""
    name = estimator_class.__name__
    examples = doctest.DocTestParser().get_doctest(
        estimator_class.__doc__, {name: estimator_class}, name, None, 0
    )
    n_failed, n_attempted = doctest.DocTestRunner().run(examples)
    assert n_attempted > 0
    assert n_failed == 0


@pytest.mark.parametrize("estimator_class", [Perceptron, SignPerceptron])
def test_class_docstring_documents_every_parameter(estimator_class):
    expected = estimator_class().get_params().keys()
    assert get_documented_parameters(estimator_class) >= expected


@pytest.mark.parametrize(
    ("estimator_class", "base_class"),
    [(MarginPerceptron, Perceptron), (HiddenLayerPerceptron, MarginPerceptron)],
)
def test_subclass_docstring_documents_new_parameters_and_defaults(
    estimator_class, base_class
):
    defaults, base_defaults = estimator_class().get_params(), base_class().get_params()
    expected = {name for name, _ in defaults.items() - base_defaults.items()}
    assert expected
    assert get_documented_parameters(estimator_class) >= expected


def test_public_method_discovery_finds_estimator_interface():
    names = {method.__name__ for method in PUBLIC_METHODS.values()}
    assert names >= {"fit", "from_weights", "predict", "predict_proba", "save", "score"}


@pytest.mark.parametrize(
    "function",
    [*PUBLIC_METHODS.values(), compile_kernels, load],
    ids=lambda function: function.__qualname__,
)
def test_public_function_docstring_documents_every_parameter(function):
    assert function.__doc__
    if inspect.signature(function).return_annotation is NoReturn:
        # An unsupported method ignores its arguments, and documents only its error.
        assert "Raises\n------\n" in inspect.cleandoc(function.__doc__)
    else:
        assert get_documented_parameters(function) == get_parameter_names(function)
