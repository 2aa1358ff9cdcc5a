"""The public estimators. No lower layer imports scikit-learn."""

from .._serialization.migrations import register_legacy_modules
from .loading import load
from .multiclass import HiddenLayerPerceptron, MarginPerceptron, Perceptron
from .sign import SignPerceptron

__all__ = [
    "HiddenLayerPerceptron",
    "MarginPerceptron",
    "Perceptron",
    "SignPerceptron",
    "load",
]

register_legacy_modules()
