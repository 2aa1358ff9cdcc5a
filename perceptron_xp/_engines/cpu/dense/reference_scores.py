"""The reference score of dense rows, in two vector layouts.

`compute_reference_score` scores one class, with a feature in each lane. It resolves the
near-ties that approximate scores cannot decide.

The scoring kernel scores all classes, with a class in each lane. The pairwise sums then
need no shuffles, which is faster unless there are few classes.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...._core.weights import LinearModel
from ...._utils.array_api import DType, HostArray
from ...._utils.parallel import WorkspacePool
from ... import numba_cache
from ..decision_rule import NO_CLASS, NOT_FINITE, TrueClassPenalty, select_better_class
from ..error_bounds import compute_outlier_error
from ..simd import signatures
from ..simd.emitter import LANES
from ..simd.memory import STRIDED_ROWS_TYPE, allocate_aligned
from ..simd.vector import (
    Vector,
    compute_abs,
    disable_unrolling,
    find_first_lane,
    load_vector,
    mask_lanes,
    reduce_sum_pairwise,
    splat_scalar,
    store_vector,
    sum_adjacent_pairs,
)
from .kernel_weights import (
    KernelWeights,
    create_kernel_weights,
    make_weights_type,
    mask_outliers,
    read_scaled_vector,
)
from .tiles import TileScratch


@numba_cache.register_inline
def load_scaled_row(
    X: HostArray, row: int, weights: KernelWeights, terms: HostArray
) -> None:
    """Copy the cast and standardized row of `X` into `terms[0]`."""
    for block in range(weights.approximate.shape[0]):
        disable_unrolling()
        store_vector(
            terms,
            (0, block * LANES),
            read_scaled_vector(X, row, block * LANES, weights),
        )


@numba_cache.register_inline
def compute_reference_score(
    weights: KernelWeights, class_index: int, terms: HostArray
) -> Any:
    """Return one class's score for the row in `terms[0]`, overwriting `terms[1]`.

    Padding with zeros changes no sum.
    """
    count = (weights.n_features + LANES - 1) >> 4
    for j in range(0, count * LANES, LANES):
        disable_unrolling()
        store_vector(
            terms,
            (1, j),
            load_vector(terms, (0, j)) * load_vector(weights.exact, (class_index, j)),
        )
    while count > 1:
        store_vector(
            terms, (1, count * LANES), mask_lanes(load_vector(terms, (0, 0)), 0)
        )
        count = (count + 1) >> 1
        for j in range(0, count * LANES, LANES):
            disable_unrolling()
            left, right = (
                load_vector(terms, (1, 2 * j)),
                load_vector(terms, (1, 2 * j + LANES)),
            )
            store_vector(terms, (1, j), sum_adjacent_pairs(left, right))
    return (
        reduce_sum_pairwise(load_vector(terms, (1, 0)))
        + weights.exact[class_index, weights.n_features]
    )


@numba_cache.register_inline
def _add_outlier_terms(
    weights: KernelWeights, scratch: TileScratch, near_tie: tuple[int, int, Any]
) -> Any:
    """Add the outlier features' terms to the loaded row's approximate scores.

    Returns the cutoff: the score below which a class cannot be the best.
    """
    (lane, best_class, error_bound), scores, terms = (
        near_tie,
        scratch.scores,
        scratch.terms,
    )
    best_score = scores[best_class, lane]
    for j in range(0, weights.n_features, LANES):
        values = load_vector(terms, (0, j))
        outlier_mask = compute_abs(values) > compute_abs(
            mask_outliers(weights, j, values)
        )
        while outlier_mask:
            feature, outlier_mask = (
                j + find_first_lane(outlier_mask),
                outlier_mask & (outlier_mask - 1),
            )
            max_abs_term, best_score = np.float32(0), np.float32(-np.inf)
            for class_index in range(len(weights.exact)):
                term = np.float32(
                    terms[0, feature] * weights.exact[class_index, feature]
                )
                scores[class_index, lane] = score = scores[class_index, lane] + term
                max_abs_term, best_score = (
                    max(max_abs_term, abs(term)),
                    max(best_score, score),
                )
            error_bound += compute_outlier_error(weights.error_factor, max_abs_term)
    return best_score - error_bound


@numba_cache.register_inline
def decide_by_reference_score(
    X: HostArray,
    row: int,
    weights: KernelWeights,
    scratch: TileScratch,
    near_tie: tuple[int, int, Any],
    penalty: TrueClassPenalty,
) -> tuple[int, Any]:
    """Return the best class by reference score (or NOT_FINITE), and its score.

    `near_tie` is (the row's lane, its best class by approximate score, its error
    bound). Only classes within the error bound of the best are candidates.
    """
    load_scaled_row(X, row, weights, scratch.terms)
    lane, approximate_best, error_bound = near_tie
    cutoff = (
        scratch.scores[0 if weights.is_binary else approximate_best, lane] - error_bound
    )
    if weights.has_outliers and not weights.is_binary:
        cutoff = _add_outlier_terms(weights, scratch, near_tie)
    best_class, best_score = NO_CLASS, weights.exact.dtype.type(0)
    for class_index in range(len(weights.exact)):
        if weights.is_binary or not scratch.scores[class_index, lane] < cutoff:
            score = compute_reference_score(weights, class_index, scratch.terms)
            best_class, best_score = select_better_class(
                penalty, best_class, best_score, class_index, score
            )
            if best_class == NOT_FINITE:
                break
    return best_class, best_score


_MAX_UNGROUPED_CLASSES = 3


class ScoringWorkspace(NamedTuple):
    """One thread's weights and working memory for the scoring kernel."""

    weights: KernelWeights
    grouped_weights: HostArray
    """`KernelWeights.exact` with the shape (n_classes / 16, n_features, 16). It is
    empty if there are too few classes to benefit."""
    terms: HostArray
    """As `TileScratch.terms`."""
    block_sums: HostArray
    """One vector of partial scores for each block of 16 features."""


def create_scoring_workspaces(model: LinearModel) -> WorkspacePool[ScoringWorkspace]:
    """Return a pool of workspaces that share one copy of `model`'s weights."""
    weights, dtype = (
        model.get_cached(create_kernel_weights, create_kernel_weights),
        model.dtype,
    )
    n_classes, width = weights.exact.shape
    n_groups = -(-n_classes // LANES) if n_classes > _MAX_UNGROUPED_CLASSES else 0
    grouped_weights = allocate_aligned((n_groups, width, LANES), dtype, zeros=True)
    for group, first in zip(grouped_weights, range(0, n_classes, LANES), strict=False):
        group[:, : n_classes - first] = weights.exact[first : first + LANES].T

    def create_workspace() -> ScoringWorkspace:
        block_sums = allocate_aligned((width // LANES if n_groups else 0, LANES), dtype)
        return ScoringWorkspace(
            weights,
            grouped_weights,
            allocate_aligned((2, width + LANES), dtype),
            block_sums,
        )

    return WorkspacePool(create_workspace)


@cache
def compile_scoring_kernel(dtype: DType) -> Callable[..., bool]:
    grouped_weights, block_sums = (
        signatures.make_array_type(dtype, ndim, LANES) for ndim in (3, 2)
    )
    matrix_type = signatures.make_array_type(dtype, 2)
    workspace = ScoringWorkspace(
        make_weights_type(dtype), grouped_weights, matrix_type, block_sums
    )
    return numba_cache.compile_kernel(
        _score_rows,
        STRIDED_ROWS_TYPE,
        signatures.make_namedtuple_type(workspace),
        matrix_type,
    )


def _score_rows(X: HostArray, workspace: ScoringWorkspace, output: HostArray) -> bool:
    """Fill `output` with the reference scores. Return False if one is not finite."""
    is_finite, n_classes = True, output.shape[1]
    for row in range(len(X)):
        load_scaled_row(X, row, workspace.weights, workspace.terms)
        for class_index in range(0 if len(workspace.grouped_weights) else n_classes):
            output[row, class_index] = compute_reference_score(
                workspace.weights, class_index, workspace.terms
            )
            is_finite &= np.isfinite(output[row, class_index])
        for group in range(len(workspace.grouped_weights)):
            store_vector(workspace.terms, (1, 0), _score_class_group(workspace, group))
            for lane in range(min(LANES, n_classes - group * LANES)):
                disable_unrolling()
                output[row, group * LANES + lane] = score = workspace.terms[1, lane]
                is_finite &= np.isfinite(score)
    return is_finite


@numba_cache.register_inline
def _score_class_group(workspace: ScoringWorkspace, group: int) -> Vector:
    """Return the reference scores of 16 classes for the row in `workspace.terms[0]`."""
    (_, grouped_weights, x, block_sums), n_features = (
        workspace,
        workspace.weights.n_features,
    )
    count = (n_features + LANES - 1) >> 4
    for block in range(count):
        disable_unrolling()
        j = block * LANES
        block_sum = _sum_eight_terms(grouped_weights, group, x, j) + _sum_eight_terms(
            grouped_weights, group, x, j + 8
        )
        store_vector(block_sums, (block, 0), block_sum)
    while count > 1:
        for i in range(count >> 1):
            disable_unrolling()
            store_vector(
                block_sums,
                (i, 0),
                load_vector(block_sums, (2 * i, 0))
                + load_vector(block_sums, (2 * i + 1, 0)),
            )
        if count & 1:
            store_vector(
                block_sums, (count >> 1, 0), load_vector(block_sums, (count - 1, 0))
            )
        count = (count + 1) >> 1
    return load_vector(block_sums, (0, 0)) + load_vector(
        grouped_weights, (group, n_features, 0)
    )


@numba_cache.register_inline
def _sum_eight_terms(
    grouped_weights: HostArray, group: int, x: HostArray, j: int
) -> Vector:
    first = _sum_two_terms(grouped_weights, group, x, j) + _sum_two_terms(
        grouped_weights, group, x, j + 2
    )
    return first + (
        _sum_two_terms(grouped_weights, group, x, j + 4)
        + _sum_two_terms(grouped_weights, group, x, j + 6)
    )


@numba_cache.register_inline
def _sum_two_terms(
    grouped_weights: HostArray, group: int, x: HostArray, j: int
) -> Vector:
    first = splat_scalar(x[0, j]) * load_vector(grouped_weights, (group, j, 0))
    return first + splat_scalar(x[0, j + 1]) * load_vector(
        grouped_weights, (group, j + 1, 0)
    )
