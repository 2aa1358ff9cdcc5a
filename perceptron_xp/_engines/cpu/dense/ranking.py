"""Each row's best class by approximate score, and its gap to the second best.

A score carries its class index as a tag in its low bits, so that `max` alone finds both
the score and the class.
"""

import numpy as np

from ...._utils.array_api import HostArray
from ... import numba_cache
from ..simd.vector import (
    TAG_COUNT,
    Vector,
    compute_abs,
    disable_unrolling,
    extract_tags,
    load_vector,
    make_dependent_zero,
    select_if_greater,
    splat_scalar,
    store_vector,
    with_tag,
)
from .kernel_weights import KernelWeights

CLASS_GROUP_SIZE = TAG_COUNT
"""Classes are ranked in groups of this size. A mistake re-ranks at most two groups."""

_NEGATIVE_INFINITY = np.float32(-np.inf)


@numba_cache.register_inline
def rank_classes(
    scores: HostArray, weights: KernelWeights, changed_classes: tuple[int, int]
) -> tuple[Vector, Vector]:
    """Return each row's best class and score gap.

    `changed_classes` are the only classes whose scores changed since the last call, or
    (NO_CLASS, NO_CLASS) to rank all. A row's class is meaningless if one of its scores
    is not finite.
    """
    zeros, ones = splat_scalar(np.int32(0)), splat_scalar(np.int32(1))
    if weights.is_binary:
        difference = load_vector(scores, (0, 0))
        return select_if_greater(
            difference, splat_scalar(np.float32(0)), ones, zeros
        ), compute_abs(difference)
    n_columns = weights.approximate.shape[1]
    # A score load that is speculated ahead of its correction costs a pipeline flush.
    start = make_dependent_zero(changed_classes[0] + changed_classes[1])
    if n_columns <= CLASS_GROUP_SIZE:
        best, second = _find_top_two(scores, start, n_columns)
        return extract_tags(best, 0), _compute_score_gap(best, second)
    best, second, best_classes = (
        splat_scalar(_NEGATIVE_INFINITY),
        splat_scalar(_NEGATIVE_INFINITY),
        zeros,
    )
    for group in range((n_columns + CLASS_GROUP_SIZE - 1) // CLASS_GROUP_SIZE):
        disable_unrolling()
        first, result_line = start + group * CLASS_GROUP_SIZE, n_columns + 2 * group
        if (
            changed_classes[0] < 0
            or group == changed_classes[0] // CLASS_GROUP_SIZE
            or group == changed_classes[1] // CLASS_GROUP_SIZE
        ):
            group_best, group_second = _find_top_two(
                scores, first, min(CLASS_GROUP_SIZE, n_columns - first)
            )
            store_vector(scores, (result_line, 0), group_best)
            store_vector(scores, (result_line + 1, 0), group_second)
        group_best, group_second = (
            load_vector(scores, (result_line, 0)),
            load_vector(scores, (result_line + 1, 0)),
        )
        best_classes = select_if_greater(
            group_best, best, extract_tags(group_best, first), best_classes
        )
        best, second = _merge_top_two(best, second, group_best, group_second)
    return best_classes, _compute_score_gap(best, second)


@numba_cache.register_inline
def _compute_score_gap(best: Vector, second: Vector) -> Vector:
    """Return best − second, capped at |best|.

    A best score of zero gets no gap, as flushing subnormals would erase its tag.
    """
    return _select_min(best - second, compute_abs(best))


@numba_cache.register_inline
def _find_top_two(scores: HostArray, first: int, count: int) -> tuple[Vector, Vector]:
    """Return the top two tagged scores of `count` classes from `first`.

    Classes are merged in pairs, which shortens the dependency chain.
    """
    best = second = splat_scalar(_NEGATIVE_INFINITY)
    if count & 1:
        best = with_tag(load_vector(scores, (first + count - 1, 0)), count - 1)
    for pair in range(count >> 1):
        disable_unrolling()
        a = with_tag(load_vector(scores, (first + 2 * pair, 0)), 2 * pair)
        b = with_tag(load_vector(scores, (first + 2 * pair + 1, 0)), 2 * pair + 1)
        best, second = _merge_top_two(
            best, second, _select_max(a, b), _select_min(a, b)
        )
    return best, second


@numba_cache.register_inline
def _merge_top_two(
    best: Vector, second: Vector, other_best: Vector, other_second: Vector
) -> tuple[Vector, Vector]:
    return _select_max(other_best, best), _select_max(
        _select_max(other_second, _select_min(other_best, best)), second
    )


@numba_cache.register_inline
def _select_max(a: Vector, b: Vector) -> Vector:
    return select_if_greater(a, b, a, b)


@numba_cache.register_inline
def _select_min(a: Vector, b: Vector) -> Vector:
    return select_if_greater(b, a, a, b)
