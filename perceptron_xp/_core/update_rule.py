"""The configuration of the update rule, which every engine receives."""

from collections.abc import Callable
from typing import Any, NamedTuple

from .._utils.array_api import Array
from .class_order import ClassOrder

type UpdateFunction = Callable[
    [Array, Array, Array, int, int, float], tuple[Array, Array]
]
"""`(weights, biases, x, predicted, true, step) -> (weights, biases)`"""


class CustomUpdate(NamedTuple):
    """A user's `update` function, which receives the classes in sorted order."""

    function: UpdateFunction
    class_order: ClassOrder

    @property
    def is_compiled(self) -> bool:
        """Whether `function` was compiled with `numba.njit`."""
        options: dict[str, Any] = getattr(self.function, "targetoptions", {})
        return bool(options.get("nopython"))


class UpdateRule(NamedTuple):
    """What counts as a mistake, and how weights are updated. Defaults match mlpack."""

    fit_intercept: bool = True
    """If False, the biases are included in scores but never updated."""
    tie_is_mistake: bool = False
    """For two classes only: whether a tie predicts the incorrect class."""
    margin: float = 0.0
    """Subtracted from the true class's score. Exact in the model dtype."""
    update: CustomUpdate | None = None
    """Replaces `textbook.simple_weight_update`."""
