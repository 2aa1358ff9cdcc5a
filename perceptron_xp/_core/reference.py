"""The reference score, which defines every decision, for any Array API library."""

from typing import Any

from .._utils.array_api import Array


def compute_reference_scores(xp: Any, X: Array, parameters: Array) -> Array:
    """Compute reference scores, bit-identical to `textbook.compute_row_scores`.

    Each product is rounded, adjacent terms are summed pairwise until one remains (an
    odd last term is carried to the next level), and the bias is added last. The
    temporary array has `n_rows * n_features * n_classes` elements.

    Parameters
    ----------
    xp : module
        The Array API namespace of both arrays.
    X : array of shape (n_rows, n_features)
    parameters : array of shape (n_features + 1, n_classes)
        The weights, followed by a row of biases, in the dtype of `X`.

    Returns
    -------
    array of shape (n_rows, n_classes)
    """
    terms = X[:, :, None] * parameters[:-1, :]
    while (n_terms := terms.shape[1]) > 1:
        sums = terms[:, 0 : n_terms - 1 : 2, :] + terms[:, 1::2, :]
        terms = xp.concat([sums, terms[:, -1:, :]], axis=1) if n_terms % 2 else sums
    return terms[:, 0, :] + parameters[-1, :]
