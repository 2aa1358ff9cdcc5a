"""Bounds on the difference between an approximate score and the reference score.

Engines rarely compute the reference score. They compute a faster approximation, and a
class whose score gap exceeds the bound is guaranteed to be the reference argmax. Every
row is rescored in every epoch, because few score gaps exceed the change in the weights
between two visits.
"""

import math

import numpy as np

from .._utils.array_api import FLOAT32, DType


def compute_error_factor(
    n_features: int,
    dtype: DType,
    n_roundings: int,
    approximate_dtype: DType,
    has_margin: bool = False,
) -> float:
    """Return `c` such that |approximate − reference score| ≤ c·(‖x‖·‖w‖ + |b|).

    A class whose score gap exceeds 2·c·(‖x‖·max‖w‖ + max|b|) is the reference argmax.

    Parameters
    ----------
    n_features : int
    dtype : numpy.dtype
        The model dtype, in which the reference score is computed.
    n_roundings : int
        The maximum number of roundings, including casts, that any one term of the
        approximate score undergoes.
    approximate_dtype : numpy.dtype
        The dtype of those roundings.
    has_margin : bool
        Whether a margin is subtracted. That rounds both scores once more. The margin is
        a term like the bias, so the caller adds it to |b|.

    Returns
    -------
    float
        `c`, or infinity if the total roundoff is too large for a useful bound.

    Notes
    -----
    A term rounded r times at unit roundoff u has a relative error of at most r·u / (1 −
    r·u), and by Cauchy–Schwarz the magnitudes of the terms sum to at most ‖x‖·‖w‖ +
    |b|. In the reference score a term undergoes one product, one sum per level of the
    pairwise tree, and the bias addition. The errors of the two scores add. The factor
    17/16 covers rounding in the norms and in the bound itself. Underflow is covered by
    `get_norm_floor`.
    """
    n_reference_roundings = (n_features - 1).bit_length() + 2 + has_margin
    n_roundings += has_margin
    total_roundoff = n_reference_roundings * _get_unit_roundoff(
        dtype
    ) + n_roundings * _get_unit_roundoff(approximate_dtype)
    return (
        1.0625 * total_roundoff / (1 - total_roundoff)
        if total_roundoff < 0.03
        else math.inf
    )


def get_norm_floor(narrowest_dtype: DType) -> float:
    """Return the term to add to ‖x‖ and ‖w‖ so that the bound covers underflow.

    Consider float32 on a device that flushes values below 2^-126 to zero. A computed
    norm omits entries below 2^-63, whose total is less than the floor. A flushed entry
    changes a score by 2^-126 times the other vector's entry, far less than
    c·floor·norm. Flushed products and sums total 4·d·2^-126, which is below c·floor²
    for any d < 2^31.
    """
    return 2.0**-32 if narrowest_dtype == FLOAT32 else 2.0**-460


def compute_norm_growth(n_features: int, dtype: DType) -> float:
    """Return the maximum ratio of an exact norm to one accumulated in `dtype`.

    A squared term undergoes at most `n_features` roundings, each with relative error u,
    and the square root halves the relative error.
    """
    return math.exp(n_features * _get_unit_roundoff(dtype))


def _get_unit_roundoff(dtype: DType) -> float:
    return float(np.finfo(dtype).eps) / 2


def compute_margin_error(error_factor: float, margin: float) -> float:
    """Return the term that `margin` adds to a bound of `error_factor` × norms."""
    return error_factor * margin if margin else 0.0
