"""Scores and decisions for one packed CSR row, in time proportional to its entries."""

from typing import Any, NamedTuple

import numpy as np

from ...._utils.array_api import FLOAT32, DType, HostArray
from ... import numba_cache
from .. import error_bounds
from ..decision_rule import NO_CLASS, NOT_FINITE, TrueClassPenalty, select_better_class
from ..error_bounds import MAX_SAFE_MAGNITUDE, NORM_FLOOR, RUN_LENGTH
from ..simd import signatures
from ..simd.emitter import LANES
from ..simd.memory import allocate_aligned
from ..simd.signatures import FLOAT32_TYPE, INT64
from ..simd.vector import (
    ALL_LANES,
    Vector,
    disable_unrolling,
    find_first_lane,
    load_vector,
    mask_lanes,
    multiply_add,
    prefetch_element,
    reduce_max,
    select_if_greater,
    splat_scalar,
    store_vector,
)
from .feature_index import BIAS_SLOT
from .row_packing import (
    CsrArrays,
    PackedRows,
    allocate_packed_rows,
    make_packed_rows_type,
)
from .weight_table import LIST_CAPACITY, WeightTable, get_list_class, get_row_start

_MAX_STACK_DEPTH = 64
_PREFETCH_DISTANCE = 24
"""How many entries ahead the weights are prefetched."""
_SENTINEL_FEATURE = 2**62
# Row indices of `SparseScratch.integers`.
_ROW_STARTS, _LIST_STARTS, _INDEX_XORS = range(3)
# Row indices of `SparseScratch.approximate`.
_APPROXIMATE_SCORES, _PARTIAL_SCORES, _ROW_VALUES, _LIST_VALUES = range(4)
# Row indices of `SparseScratch.exact`.
REFERENCE_SCORES, _SUM_STACK, _EXPANDED_LIST = range(3)


class SparseScratch(NamedTuple):
    """One thread's working memory."""

    packed: PackedRows
    integers: HostArray
    """The starts in `WeightTable.approximate` of a run's dense rows, and of its lists;
    and the XOR of feature indices for each entry of the sum stack."""
    approximate: HostArray
    """The approximate scores; a run's partial scores; and the values of X that multiply
    the run's dense rows, and its lists."""
    exact: HostArray
    """The reference scores; the stack of pending sums; and a list expanded to a vector.
    """
    error_factor: Any
    """From `compute_sparse_error_factor`."""


def make_sparse_scratch_type(dtype: DType) -> Any:
    integers, approximate, exact = (
        signatures.make_array_type(array_dtype, 2)
        for array_dtype in (INT64, FLOAT32, dtype)
    )
    return signatures.make_namedtuple_type(
        SparseScratch(
            make_packed_rows_type(dtype), integers, approximate, exact, FLOAT32_TYPE
        )
    )


def allocate_sparse_scratch(
    csr: CsrArrays, table: WeightTable, cache_epoch: bool = False
) -> SparseScratch:
    dtype, max_row_length = (
        table.weights.dtype,
        csr.max_row_length + len(table.centered_features),
    )
    return SparseScratch(
        allocate_packed_rows(csr, table, cache_epoch, max_row_length),
        np.empty((3, RUN_LENGTH), INT64),
        allocate_aligned(
            (4, max(table.width, RUN_LENGTH) + LANES), FLOAT32, zeros=True
        ),
        np.empty((3, max(table.width, _MAX_STACK_DEPTH * LANES)), dtype),
        error_bounds.compute_sparse_error_factor(
            table.index.n_features, dtype, max_row_length
        ),
    )


@numba_cache.register_inline
def _compute_approximate_scores(
    table: WeightTable, scratch: SparseScratch, row: int, n_rows: int
) -> Any:
    """Compute a row's approximate scores. Return a bound on any class's Σ|term|."""
    (slots, values, indptr), integers, approximate = (
        scratch.packed,
        scratch.integers,
        scratch.approximate,
    )
    bias_start, magnitude_bound = (
        get_row_start(table, 1)[1],
        table.max_abs_weights[BIAS_SLOT] + NORM_FLOOR,
    )
    for class_index in range(0, table.width, LANES):
        disable_unrolling()
        store_vector(
            approximate,
            (_APPROXIMATE_SCORES, class_index),
            load_vector(table.approximate, (bias_start + class_index,)),
        )
    first, stop, last = indptr[row], indptr[row + 1], indptr[n_rows] - 1
    while first < stop:
        n_dense = n_lists = 0
        for i in range(first, min(first + RUN_LENGTH, stop)):
            disable_unrolling()
            upcoming_slot = slots[min(i + _PREFETCH_DISTANCE, last)]
            prefetch_element(table.approximate, (upcoming_slot * LANES,))
            prefetch_element(table.row_numbers, (upcoming_slot,))
            prefetch_element(table.max_abs_weights, (upcoming_slot,))
            slot, x = slots[i], np.float32(values[i])
            magnitude_bound += (abs(x) + NORM_FLOOR) * (
                table.max_abs_weights[slot] + NORM_FLOOR
            )
            # Partition into rows and lists without a branch, which would mispredict.
            start, has_row = (
                get_row_start(table, table.row_numbers[slot])[1],
                table.row_numbers[slot] > 0,
            )
            integers[_ROW_STARTS, n_dense], approximate[_ROW_VALUES, n_dense] = start, x
            integers[_LIST_STARTS, n_lists], approximate[_LIST_VALUES, n_lists] = (
                slot * LANES,
                x,
            )
            n_dense, n_lists = n_dense + has_row, n_lists + 1 - has_row
        _add_row_terms(table, scratch, n_dense)
        if n_lists and table.width > LANES:
            _add_list_terms(table, scratch, n_lists)
        first += RUN_LENGTH
    return magnitude_bound


@numba_cache.register_inline
def _add_row_terms(table: WeightTable, scratch: SparseScratch, count: int) -> None:
    """Add the terms of `count` features with dense rows to the approximate scores.

    While four vectors of classes remain, four accumulators hide the addition latency.
    """
    integers, approximate, zeros, class_index = (
        scratch.integers,
        scratch.approximate,
        splat_scalar(np.float32(0)),
        0,
    )
    while class_index + 4 * LANES <= table.width:
        first = second = third = fourth = zeros
        for i in range(count):
            disable_unrolling()
            start, x = (
                integers[_ROW_STARTS, i] + class_index,
                splat_scalar(approximate[_ROW_VALUES, i]),
            )
            first = multiply_add(x, load_vector(table.approximate, (start,)), first)
            second = multiply_add(
                x, load_vector(table.approximate, (start + LANES,)), second
            )
            third = multiply_add(
                x, load_vector(table.approximate, (start + 2 * LANES,)), third
            )
            fourth = multiply_add(
                x, load_vector(table.approximate, (start + 3 * LANES,)), fourth
            )
        for total in (first, second, third, fourth):
            _add_to_scores(approximate, class_index, total)
            class_index += LANES
    while class_index < table.width:
        total = zeros
        for i in range(count):
            disable_unrolling()
            weights = load_vector(
                table.approximate, (integers[_ROW_STARTS, i] + class_index,)
            )
            total = multiply_add(
                splat_scalar(approximate[_ROW_VALUES, i]), weights, total
            )
        _add_to_scores(approximate, class_index, total)
        class_index += LANES


@numba_cache.register_inline
def _add_list_terms(table: WeightTable, scratch: SparseScratch, count: int) -> None:
    """Add the terms of `count` features with lists to the approximate scores."""
    approximate = scratch.approximate
    for i in range(count):
        disable_unrolling()
        start, x = scratch.integers[_LIST_STARTS, i], approximate[_LIST_VALUES, i]
        for entry in range(LIST_CAPACITY):
            class_index = int(table.approximate[start + entry])
            approximate[_PARTIAL_SCORES, class_index] += (
                x * table.approximate[start + LIST_CAPACITY + entry]
            )
    for class_index in range(0, table.width, LANES):
        disable_unrolling()
        _add_to_scores(
            approximate,
            class_index,
            load_vector(approximate, (_PARTIAL_SCORES, class_index)),
        )
        store_vector(
            approximate, (_PARTIAL_SCORES, class_index), splat_scalar(np.float32(0))
        )


@numba_cache.register_inline
def _add_to_scores(
    approximate: HostArray, class_index: int, partial_scores: Vector
) -> None:
    store_vector(
        approximate,
        (_APPROXIMATE_SCORES, class_index),
        load_vector(approximate, (_APPROXIMATE_SCORES, class_index)) + partial_scores,
    )


@numba_cache.register_inline
def compute_reference_scores(
    table: WeightTable, scratch: SparseScratch, row: int, first_class: int
) -> None:
    """Compute a packed row's reference scores for the 16 classes from `first_class`.

    Zeros change no sum, so only the stored terms are added, in the order of the
    pairwise tree. Two consecutive terms are joined at the level of the highest bit in
    which their feature indices differ, so a stack of pending sums needs only the XOR of
    those indices.
    """
    (slots, values, indptr), features = scratch.packed, table.index.features
    integers, exact = scratch.integers, scratch.exact
    biases = load_vector(table.weights, (get_row_start(table, 1)[0] + first_class,))
    total, depth = mask_lanes(biases, 0), 0
    for i in range(indptr[row], indptr[row + 1]):
        total = splat_scalar(values[i]) * _load_slot_weights(
            table, slots[i], first_class, exact
        )
        next_feature = (
            features[slots[i + 1]] if i + 1 < indptr[row + 1] else _SENTINEL_FEATURE
        )
        index_xor = features[slots[i]] ^ next_feature
        while depth and integers[_INDEX_XORS, depth - 1] < index_xor:
            depth -= 1
            total = load_vector(exact, (_SUM_STACK, depth * LANES)) + total
        store_vector(exact, (_SUM_STACK, depth * LANES), total)
        integers[_INDEX_XORS, depth] = index_xor
        depth += 1
    store_vector(exact, (REFERENCE_SCORES, first_class), total + biases)


@numba_cache.register_inline
def _load_slot_weights(
    table: WeightTable, slot: int, first_class: int, exact: HostArray
) -> Vector:
    """Return a feature's exact weights for the 16 classes from `first_class`."""
    if table.row_numbers[slot]:
        return load_vector(
            table.weights,
            (get_row_start(table, table.row_numbers[slot])[0] + first_class,),
        )
    store_vector(exact, (_EXPANDED_LIST, 0), splat_scalar(np.float32(0)))
    for entry in range(LIST_CAPACITY):
        lane = get_list_class(table, slot, entry) - first_class
        lane = lane if 0 <= lane < LANES else LANES
        exact[_EXPANDED_LIST, lane] = table.weights[slot * LIST_CAPACITY + entry]
    return load_vector(exact, (_EXPANDED_LIST, 0))


@numba_cache.register_inline
def classify_row(
    table: WeightTable,
    scratch: SparseScratch,
    row: int,
    n_rows: int,
    penalty: TrueClassPenalty,
    needs_reference_score: bool,
) -> int:
    """Return the best class by reference score, or NOT_FINITE.

    `row` is an index among the `n_rows` packed rows. If `needs_reference_score`, that
    class's score is computed into `scratch.exact` even when there is no near-tie.
    """
    magnitude_bound, approximate = (
        _compute_approximate_scores(table, scratch, row, n_rows),
        scratch.approximate,
    )
    if penalty.margin:
        approximate[_APPROXIMATE_SCORES, penalty.true_class] -= np.float32(
            penalty.margin
        )
        magnitude_bound += np.float32(penalty.margin)
    best_scores = load_vector(approximate, (_APPROXIMATE_SCORES, 0))
    for class_index in range(LANES, table.width, LANES):
        disable_unrolling()
        best_scores = select_if_greater(
            best_scores,
            load_vector(approximate, (_APPROXIMATE_SCORES, class_index)),
            best_scores,
            load_vector(approximate, (_APPROXIMATE_SCORES, class_index)),
        )
    error_bound = (
        scratch.error_factor * magnitude_bound
        if magnitude_bound < MAX_SAFE_MAGNITUDE
        else np.float32(np.inf)
    )
    cutoff = splat_scalar(reduce_max(best_scores) - error_bound)
    best_class, n_candidates = NO_CLASS, 0
    for class_index in range(0, table.width, LANES):
        disable_unrolling()
        candidate_mask = ALL_LANES & ~(
            cutoff > load_vector(approximate, (_APPROXIMATE_SCORES, class_index))
        )
        best_class = (
            class_index + find_first_lane(candidate_mask | 1 << LANES)
            if candidate_mask
            else best_class
        )
        n_candidates += (candidate_mask != 0) + (
            candidate_mask & (candidate_mask - 1) != 0
        )
    if n_candidates == 1 and not needs_reference_score:
        return best_class
    return _resolve_near_tie(table, scratch, row, penalty, cutoff)


@numba_cache.register_inline
def _resolve_near_tie(
    table: WeightTable,
    scratch: SparseScratch,
    row: int,
    penalty: TrueClassPenalty,
    cutoff: Vector,
) -> int:
    """As `classify_row`, among classes not scored below `cutoff`."""
    best_class, best_score = NO_CLASS, scratch.exact.dtype.type(0)
    for first_class in range(0, table.width, LANES):
        class_mask = ALL_LANES >> max(0, first_class + LANES - table.n_classes)
        candidate_mask = class_mask & ~(
            cutoff
            > load_vector(scratch.approximate, (_APPROXIMATE_SCORES, first_class))
        )
        if candidate_mask:
            compute_reference_scores(table, scratch, row, first_class)
        while candidate_mask:
            class_index = first_class + find_first_lane(candidate_mask)
            best_class, best_score = select_better_class(
                penalty,
                best_class,
                best_score,
                class_index,
                scratch.exact[REFERENCE_SCORES, class_index],
            )
            if best_class == NOT_FINITE:
                return NOT_FINITE
            candidate_mask &= candidate_mask - 1
    return best_class
