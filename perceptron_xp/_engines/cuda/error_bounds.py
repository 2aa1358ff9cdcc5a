"""Bounds on the difference between this engine's approximate and reference scores.

Products are computed in float64, where tensor cores round as IEEE 754 specifies and no
TF32 setting applies. Write N for ‖(x, 1)‖, and R for a class's ‖(w, b)‖ plus
`NORM_FLOOR`. `compute_error_factor` then bounds the error of an uncorrected score by
c·N·R.

The scan stores scores divided by N, in float32, and corrects them after each mistake.
A mistake updates two classes, each by a vector of norm step_size·‖(x, 1)‖. Add the
norms of a class's updates in this block to its R. That bounds its norm throughout the
block, and so every score it has had. With u for the unit roundoff of the model's dtype
and v for that of float32, the error divided by N is at most the sum of:

    c·R        the reference score, the first approximate score and all Gram entries,
               since each entry is at most its update's norm, and those sum to under R
    v·R        their casts to float32, for the same reason
    u·R        rounding step_size·x, over all the updates
    2v·R       the subtraction and comparison that make the decision
    (u + v)·R  per update: rounding the new weights, and the corrected score

u and v are inflated by 1/16. A block has too few updates for second-order terms to
exceed that slack, which also covers computing R and the bound in float32. Underflow
errors are far less than v·`NORM_FLOOR`. A class whose score gap exceeds twice the bound
is certainly the reference prediction.

A margin M is one more term of the true class's score, so M / N is added to R.

If N·R is less than `SAFE_MAGNITUDE`, neither kind of score overflows. Otherwise, or if
it is NaN, the reference score of every class is computed and checked for finiteness.
"""

import numpy as np

from ..._core.error_bounds import compute_error_factor, get_norm_floor
from ..._utils.array_api import FLOAT32, FLOAT64, DType

SAFE_MAGNITUDE = 2.0**120
NORM_FLOOR = get_norm_floor(FLOAT32)


def compute_gap_factor(
    n_features: int, dtype: DType, has_margin: bool = False
) -> float:
    """Return the gap between uncorrected float64 scores that is decisive, over N·R."""
    # A term is rounded by its product, `n_features` additions, the step size, a
    # division and a subtraction.
    return 2 * compute_error_factor(
        n_features, dtype, n_features + 4, FLOAT64, has_margin
    )


def compute_scan_error_factors(
    n_features: int, dtype: DType, has_margin: bool
) -> tuple[float, float]:
    """Return the scan's decisive score gap over R, and its increase per update."""
    u, v = (1.0625 * float(np.finfo(type_).eps) / 2 for type_ in (dtype, FLOAT32))
    return (
        compute_gap_factor(n_features, dtype, has_margin) + 2 * (u + 3 * v),
        2 * (u + v),
    )
