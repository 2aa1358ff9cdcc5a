"""The decision rule on reference scores, shared by the dense and sparse kernels."""

from typing import Any, NamedTuple

import numpy as np

from ..._core.update_rule import UpdateRule
from .. import numba_cache

NOT_FINITE = -2
"""Returned by kernels instead of an index or a count if a score is NaN or infinite."""
NO_CLASS = -1


class TrueClassPenalty(NamedTuple):
    """The margin and tie-breaking that the update rule applies to the true class."""

    true_class: int
    margin: Any
    tie_is_mistake: bool


@numba_cache.register_inline
def make_penalty(rule: UpdateRule, true_class: int) -> TrueClassPenalty:
    """Return the penalty for a training row of class `true_class`."""
    return TrueClassPenalty(true_class, rule.margin, rule.tie_is_mistake)


@numba_cache.register_inline
def make_empty_penalty() -> TrueClassPenalty:
    """Return the penalty for prediction, where no class is penalized."""
    return TrueClassPenalty(NO_CLASS, np.float32(0), False)


@numba_cache.register_inline
def select_better_class(
    penalty: TrueClassPenalty,
    best_class: int,
    best_score: Any,
    class_index: int,
    score: Any,
) -> tuple[int, Any]:
    """Perform one step of an argmax over classes in increasing index order.

    `best_class` is NO_CLASS at first. Returns the better of `best_class` and
    `class_index` with its penalized score, or NOT_FINITE if that of `class_index` is
    not finite.
    """
    if penalty.margin and class_index == penalty.true_class:
        score -= penalty.margin
    if not np.isfinite(score):
        return NOT_FINITE, score
    wins_tie = (
        penalty.tie_is_mistake
        and best_class == penalty.true_class
        and score == best_score
    )
    return (
        (class_index, score)
        if best_class == NO_CLASS or score > best_score or wins_tie
        else (best_class, best_score)
    )
