"""mlpack's multiclass perceptron, with the same bits on every array library."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._engines.jit_runtime import compile_kernels
    from ._estimators import (
        HiddenLayerPerceptron,
        MarginPerceptron,
        Perceptron,
        SignPerceptron,
        load,
    )

__version__ = "0.4.0"
__all__ = [
    "HiddenLayerPerceptron",
    "MarginPerceptron",
    "Perceptron",
    "SignPerceptron",
    "compile_kernels",
    "load",
]


def __getattr__(name: str) -> Any:
    # The estimators import scikit-learn, which takes most of a second.
    if name in __all__:
        home = "._engines.jit_runtime" if name == "compile_kernels" else "._estimators"
        return getattr(import_module(home, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
