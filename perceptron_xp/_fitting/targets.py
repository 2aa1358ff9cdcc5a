"""From labels and weights to what engines take: class indices and step sizes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._engines.base import Targets
from .._utils.array_api import DType, HostArray
from .._utils.labels import (
    EncodedLabels,
    make_label_key,
    make_label_keys,
    preview_labels,
)


class TargetEncoder(NamedTuple):
    """Turns labels and sample weights into `Targets`, alike for each chunk of rows."""

    classes: HostArray
    """The label of each class index."""
    learning_rate: float
    class_weights: HostArray | None
    dtype: DType

    def encode_targets(
        self, labels: EncodedLabels, sample_weight: HostArray | None
    ) -> Targets:
        """Multiply each step size in float64, from the left, and round it to `dtype`.

        Rows whose step size is zero are not selected.
        """
        class_indices = labels.to_class_indices(self.classes)
        is_unweighted = sample_weight is self.class_weights is None
        if is_unweighted and is_safe_learning_rate(self.learning_rate):
            step_size = np.array([float(self.learning_rate)], self.dtype)
            return Targets(class_indices, step_size)
        product = np.array([self.learning_rate], np.float64)
        with np.errstate(all="ignore"):
            if sample_weight is not None:
                product = product * sample_weight
            if self.class_weights is not None:
                product = product * self.class_weights[class_indices]
            step_sizes = product.astype(self.dtype, copy=False)
        if not step_sizes[step_sizes.argmax()] < np.inf:
            raise ValueError(
                f"learning_rate × sample_weight × class_weight overflows {self.dtype}. "
                "Scale the weights down."
            )
        has_zeros = not step_sizes[step_sizes.argmin()] > 0
        row_indices = np.flatnonzero(step_sizes) if has_zeros else None
        return Targets(class_indices, step_sizes, row_indices)


def is_safe_learning_rate(learning_rate: float) -> bool:
    """Return whether it neither overflows nor underflows in any model dtype."""
    return 1e-30 < learning_rate < 1e30


def count_labels(labels: EncodedLabels, sample_weight: HostArray | None) -> HostArray:
    """Return, for each unique label, the number of its rows with a weight above 0."""
    codes = labels.codes if sample_weight is None else labels.codes[sample_weight > 0]
    return np.bincount(codes, minlength=len(labels.unique_labels))


def compute_class_weights(
    class_weight: Mapping[Any, float] | str, classes: HostArray, counts: HostArray
) -> HostArray:
    """Return each class's weight for a dict or "balanced", given its row `counts`."""
    if not isinstance(class_weight, Mapping):
        divisors = max(1, np.count_nonzero(counts)) * np.maximum(counts, 1)
        return np.asarray(counts.sum() / divisors)
    class_keys = make_label_keys(classes)
    weights = {make_label_key(label): w for label, w in class_weight.items()}
    known = set(class_keys)
    unknown = [label for label in class_weight if make_label_key(label) not in known]
    # A cross-validation fold may lack a class, so extra keys are an error only if
    # they leave a class without a weight.
    if unknown and not known <= set(weights):
        raise ValueError(
            f"class_weight names {unknown[:10]}, which are not among the classes "
            f"{preview_labels(classes)}. Use the labels of y as its keys."
        )
    return np.array([weights.get(key, 1.0) for key in class_keys], np.float64)
