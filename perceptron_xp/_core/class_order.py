"""The mapping between class labels and the class indices that engines use.

Engines resolve ties to the lowest class index. Indices therefore follow the order in
which the classes were declared, while all public results are in sorted label order.

The sign perceptron is stored as the two-class model (w, −w). Its positive class, the
second one declared, has index 0, and is therefore predicted for a score of zero.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._utils.array_api import Array, HostArray, get_array_context


@dataclass(frozen=True, eq=False)
class ClassOrder:
    """The order of a model's classes, and conversions to and from sorted order."""

    labels: HostArray
    """The label of each class index."""
    is_sign: bool = False
    """Whether the model is a sign perceptron, whose `labels` are reversed."""

    @classmethod
    def from_classes(cls, classes: HostArray, is_sign: bool = False) -> "ClassOrder":
        """Create the order for `classes`, which are in declared order."""
        if is_sign and len(classes) > 2:
            raise ValueError(
                f"Only binary classification is supported by SignPerceptron, but there "
                f"are {len(classes)} classes. Use Perceptron, which takes any number."
            )
        return cls(classes[::-1].copy() if is_sign else classes, is_sign)

    @property
    def declared_classes(self) -> HostArray:
        """The labels in declared order."""
        return self.labels[::-1] if self.is_sign else self.labels

    @cached_property
    def sort_order(self) -> HostArray:
        """The class indices, ordered by label: `argsort(labels)`."""
        return np.argsort(self.labels)

    @property
    def sorted_labels(self) -> HostArray:
        """A sorted copy of the labels."""
        return np.asarray(self.labels[self.sort_order])

    @cached_property
    def ranks(self) -> HostArray:
        """The position of each class index in sorted order."""
        return np.argsort(self.sort_order)

    @cached_property
    def is_sorted(self) -> bool:
        """Whether class indices already follow sorted label order."""
        return bool((self.sort_order[:-1] < self.sort_order[1:]).all())

    @property
    def n_free_classes(self) -> int:
        """The number of independent weight vectors that initial weights must supply."""
        return 1 if self.is_sign else len(self.labels)

    def from_declared_order(self, parameters: HostArray) -> HostArray:
        """Return model parameters from `n_free_classes` columns in declared order."""
        return np.hstack([parameters, -parameters]) if self.is_sign else parameters

    def from_sorted_order(self, parameters: HostArray) -> HostArray:
        """Return model parameters from `n_free_classes` columns in sorted order."""
        expanded = np.hstack([-parameters, parameters]) if self.is_sign else parameters
        return expanded[:, self.ranks]

    def to_sorted_order(self, values: Array) -> Array:
        """Permute the columns of scores or weights into sorted label order."""
        if self.is_sorted:
            return values
        context = get_array_context(values)
        return context.xp.take(values, context.to_device(self.sort_order), axis=1)

    def to_sklearn_layout(self, values: Array) -> Array:
        """Convert scores or weights to the layout of scikit-learn's linear models.

        This is `to_sorted_order`, except that two classes give a single column, in
        which positive values favor the second class.
        """
        if len(self.labels) != 2:
            return self.to_sorted_order(values)
        negative, positive = (slice(c, c + 1) for c in self.sort_order.tolist())
        return (
            values[:, positive]
            if self.is_sign
            else values[:, positive] - values[:, negative]
        )
