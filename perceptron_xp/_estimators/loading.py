"""Estimators from model files."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from .. import _serialization
from .._serialization import ModelFile
from .._utils.array_api import resolve_device
from .base import BasePerceptron


def load(path: ModelFile, device: Any = None) -> BasePerceptron:
    """Open a model that `save`, the command line or mlpack wrote.

    Parameters
    ----------
    path : str, path, binary file object or mlpack model
        A file of ours (`.npz`) or of mlpack's (`.bin`, `.json`, `.xml`), or the
        `output_model` of `mlpack.perceptron`. A file object is read to its end.
    device : device or str, optional
        Where `coef_`, `classes_` and the other fitted arrays are: a device of PyTorch,
        CuPy or JAX, such as `X.device`. A string, such as "cuda" or "cpu", names a
        PyTorch device. By default they are NumPy arrays.

    Returns
    -------
    estimator
        Fitted. It predicts on any backend.

    Raises
    ------
    ValueError
        If the file is truncated, corrupt, not a model or from a newer release.

    Examples
    --------
    >>> from perceptron_xp import Perceptron
    >>> Perceptron().fit([[0], [1]], ["off", "on"]).save("switch.npz")
    >>> load("switch.npz").predict([[0.9]]).tolist()
    ['on']
    """
    context = resolve_device(device)
    saved = _serialization.read_model(path)
    # A file can name only our own classes, so opening one runs no other code.
    name = saved.estimator_name
    module = import_module(
        ".distributed" if name == "MixingPerceptron" else ".", "perceptron_xp"
    )
    estimator: BasePerceptron = getattr(module, name)(**saved.params)
    if estimator.engine == "cuda":
        estimator.engine = "auto"  # which still uses a GPU, but doesn't need one
    estimator._fitted_model = replace(saved.fitted_model, context=context)
    return estimator
