"""Estimates of a call's time on each tier. They affect speed, but never a result.

The coefficients are nanoseconds per row on one Zen 5 core, with a third of the rows
misclassified. `d` is the number of stored elements per row, plus one for the bias, and
`k` is the number of classes.
"""

from typing import NamedTuple

from .._core.weights import LinearModel
from .._utils import parallel
from .._utils.array_api import Array, count_elements_per_row, is_sparse
from .portable.sparse import MAX_WORKING_SET_ELEMENTS

_SECONDS_PER_NANOSECOND = 1e-9
# The minimum numbers of classes, weights and rows for `is_wide_model`.
_WIDE_CLASSES, _WIDE_WEIGHTS, _WIDE_ROWS = 2**7, 2**16, 2**12
_ARRAY_SECONDS_PER_WEIGHT = 2e-13
"""For each row visit of the mini-batch solver's Array API calls, on an H100."""
_TRITON_COMPILE_SECONDS = 4.0


class TierCosts(NamedTuple):
    """Estimated seconds on each of the tiers that `jit_runtime` describes."""

    plain: float
    loops: float
    tuned: float


def is_wide_model(X: Array, n_classes: int) -> bool:
    """Return whether training is dominated by matrix products, which parallelize."""
    if n_classes < _WIDE_CLASSES or is_sparse(X):
        return False
    return bool(X.shape[0] >= _WIDE_ROWS and X.shape[1] * n_classes >= _WIDE_WEIGHTS)


def estimate_epoch_cost(X: Array, n_visits: int, model: LinearModel) -> TierCosts:
    """Estimate the time of an epoch that visits `n_visits` rows of `X`."""
    d, k = count_elements_per_row(X) + 1.0, model.n_classes
    if is_sparse(X):
        loops = 150 + d * (40 + k)
        # A working set above this limit is reloaded in every epoch.
        if min(X.shape[1], n_visits * d) * k > MAX_WORKING_SET_ELEMENTS:
            loops += 10 * k * min(d, 4 * X.shape[1] / n_visits)
        visit_costs = loops + 8000 + 2500 * d, loops, 30 + d * (4 + 0.08 * k)
    else:
        speedup = parallel.get_thread_count() ** 0.85 if is_wide_model(X, k) else 1
        loops = 100 + 1.5 * (d + k) + 0.011 * d * (k + 64) / speedup
        visit_costs = (
            loops + 12_000 + 4 * d,
            loops,
            20 + 0.3 * d + 0.0055 * d * k / speedup,
        )
    plain, loops, tuned = (
        n_visits * _SECONDS_PER_NANOSECOND * cost for cost in visit_costs
    )
    return TierCosts(plain + 6e-5, loops + 3e-5, tuned)


def estimate_call_cost(method: str, X: Array, n_rows: int, n_classes: int) -> TierCosts:
    """Estimate the time of an `Engine` method on `n_rows` rows of `X`.

    `method` is "predict", "compute_scores" or "accumulate_moments". Of these, only
    sparse scoring has a loop to compile, so `loops` equals `plain` for the others.
    """
    d = count_elements_per_row(X) + 1.0
    if method == "accumulate_moments":
        plain = loops = d * (50 if is_sparse(X) else 3)
        tuned = d * (5 if is_sparse(X) else 0.5)
    elif is_sparse(X):
        loops = d * (40 + 1.5 * n_classes)
        plain, tuned = loops + 2500 * d, d * (5 + 0.2 * n_classes)
    elif method == "predict":
        plain = loops = 100 + 2 * (d + n_classes) + 0.025 * d * n_classes
        tuned = 5 + 0.3 * d + 0.012 * d * n_classes
    else:
        plain = loops = 50 + d * (4 + 0.8 * n_classes)
        tuned = 10 + d * (0.5 + 0.06 * n_classes)
    scale = n_rows * _SECONDS_PER_NANOSECOND
    return TierCosts(plain * scale + 1e-4, loops * scale + 1e-4, tuned * scale)


def amortizes_triton(n_visits: int, model: LinearModel) -> bool:
    """Return whether one mini-batch fit on a GPU saves the time to compile kernels."""
    return n_visits * model.size * _ARRAY_SECONDS_PER_WEIGHT > _TRITON_COMPILE_SECONDS
