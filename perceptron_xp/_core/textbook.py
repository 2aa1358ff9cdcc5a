"""The textbook multiclass perceptron, with mlpack's two policies.

This is plain Python that Numba can also compile. It runs as `engine="textbook"`, and
whenever `update` is a Numba function. The other engines compute bit-identical results
faster.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._utils.array_api import HostArray

# Initialization policies return the initial weights and biases. Like the update
# policy below, they are named after mlpack's classes.


def zero_initialization(
    n_features: int, n_classes: int, rng: Any
) -> tuple[HostArray, HostArray]:
    """Return zero weights and biases."""
    return np.zeros((n_features, n_classes)), np.zeros(n_classes)


def random_initialization(
    n_features: int, n_classes: int, rng: Any
) -> tuple[HostArray, HostArray]:
    """Return weights and biases drawn uniformly from [0, 1)."""
    return rng.random((n_features, n_classes)), rng.random(n_classes)


# The update policy corrects the weights after a mistake.


def simple_weight_update(
    weights: HostArray,
    biases: HostArray,
    x: HostArray,
    predicted: int,
    true: int,
    step: Any,
) -> tuple[HostArray, HostArray]:
    """Move `step * x` from the `predicted` class to the `true` class, in place."""
    weights[:, predicted] -= step * x
    biases[predicted] -= step
    weights[:, true] += step * x
    biases[true] += step
    return weights, biases


def run_epoch(
    weights: HostArray,
    biases: HostArray,
    X: HostArray,
    y: HostArray,
    step_sizes: HostArray,
    update: Callable[..., tuple[HostArray, HostArray]],
    tie_order: HostArray,
    fit_intercept: bool,
    tie_is_mistake: bool,
    margin: Any,
) -> Iterator[tuple[int, Any]]:
    """Visit the rows in order, updating `weights` and `biases` in place.

    Parameters
    ----------
    weights : ndarray of shape (n_features, n_classes)
    biases : ndarray of shape (n_classes,)
    X : ndarray of shape (n_rows, n_features)
    y, step_sizes : ndarray of shape (n_rows,)
        The class index and the step size of each row.
    update : callable
        The update policy, with the signature of `simple_weight_update`.
    tie_order : ndarray of shape (n_classes,)
        Class indices, in decreasing priority for ties.
    fit_intercept, tie_is_mistake, margin
        See `UpdateRule`.

    Yields
    ------
    row : int
        The row index of each mistake.
    score : float
        The score of the incorrectly predicted class.
    """
    terms = np.empty_like(weights)
    for row in range(len(X)):
        scores, true_class = (
            compute_row_scores(weights, biases, X[row], terms),
            int(y[row]),
        )
        scores[true_class] -= margin  # 0 in mlpack's rule
        predicted_class = find_best_class(scores, tie_order)
        if tie_is_mistake and scores[0] == scores[1]:
            predicted_class = 1 - true_class
        if predicted_class != true_class:
            updated = update(
                weights,
                biases.copy(),
                X[row],
                predicted_class,
                true_class,
                step_sizes[row],
            )
            if updated[0].shape != weights.shape or updated[1].shape != biases.shape:
                raise ValueError(
                    "update must return (weights, biases) in their input shapes."
                )
            weights[:] = updated[0]
            if fit_intercept:
                biases[:] = updated[1]
            yield row, scores[predicted_class]


def find_best_class(scores: HostArray, tie_order: HostArray) -> int:
    """Return the argmax of `scores`. Ties go to the class first in `tie_order`.

    Raises `FloatingPointError` if a score is not finite.
    """
    best = tie_order[0]
    for c in tie_order:
        if not np.isfinite(scores[c]):
            raise FloatingPointError
        if scores[c] > scores[best]:
            best = c
    return int(best)


def compute_row_scores(
    weights: HostArray, biases: HostArray, x: HostArray, terms: HostArray
) -> HostArray:
    """Return `x @ weights + biases`, using pairwise summation of the products.

    Rounding decides near-ties, so the summation order is part of the algorithm. `terms`
    is a scratch buffer with the shape of `weights`.
    """
    n_features, n_classes = weights.shape
    for j in range(n_features):
        for c in range(n_classes):
            terms[j, c] = x[j] * weights[j, c]
    stride = 1
    while stride < n_features:
        for j in range(0, n_features - stride, 2 * stride):
            for c in range(n_classes):
                terms[j, c] += terms[j + stride, c]
        stride *= 2
    return biases + terms[0, :]
