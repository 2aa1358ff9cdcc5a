"""The core loop of dense training: deciding a scored tile's rows in order.

After a mistake on row i, row r's scores change in two classes only, by
±step_size·(xᵢ·xᵣ + 1). So the tile's scores are corrected instead of recomputed, and
`X` itself is read only for mistakes and near-ties. A set of rows is a bitmask, with one
bit for each lane.
"""

from typing import Any, NamedTuple

import numpy as np

from ...._utils.array_api import DType, HostArray
from ... import numba_cache
from ..decision_rule import NO_CLASS, NOT_FINITE, make_penalty
from ..error_bounds import compute_row_error_bounds, grow_norm_bound
from ..kernel_trainer import (
    EpochArgs,
    get_row_index,
    get_step_size,
    make_epoch_args_type,
)
from ..simd import signatures
from ..simd.emitter import LANES
from ..simd.memory import CONTIGUOUS_ROWS_TYPE, prefetch_row_vector
from ..simd.vector import (
    ALL_LANES,
    Vector,
    compare_equal,
    disable_unrolling,
    extract_lane,
    find_first_lane,
    load_vector,
    prefetch_element,
    splat_scalar,
    to_int32,
    with_lane,
)
from .kernel_weights import KernelWeights, make_weights_type
from .ranking import rank_classes
from .reference_scores import decide_by_reference_score
from .tiles import (
    LABELS_LINE,
    LOG_PREDICTED,
    LOG_ROW,
    LOG_TRUE,
    LOG_VISITS,
    NORMS_LINE,
    TileScratch,
    compute_gram_row,
    correct_scores,
    load_row_norms,
    make_tile_scratch_type,
)
from .updates import Mistake, apply_binary_updates, apply_multiclass_update

_MAX_PREFETCH_BLOCKS = 8
"""For each row. More requests at once would only overflow the prefetch queue."""


class KernelArgs(NamedTuple):
    """The arguments that the packing and training kernels share."""

    X: HostArray
    epochs: EpochArgs
    weights: KernelWeights
    tiles: HostArray
    scratch: TileScratch


def make_kernel_args_type(dtype: DType, is_binary: bool | None = None) -> Any:
    input_types = (
        CONTIGUOUS_ROWS_TYPE,
        make_epoch_args_type(dtype),
        make_weights_type(dtype, is_binary),
    )
    return signatures.make_namedtuple_type(
        KernelArgs(
            *input_types,
            signatures.make_vector_array_type(3),
            make_tile_scratch_type(dtype),
        )
    )


class TileVisit(NamedTuple):
    """The processing of one tile in one epoch."""

    tile_index: int
    epoch: int
    position: int
    """The position of the tile's first row in the epoch."""
    is_in_cache: bool
    """Whether the tile's rows of X are likely to be in the CPU cache."""


@numba_cache.register_inline
def _get_lane_row_index(epochs: EpochArgs, visit: TileVisit, lane: int) -> int:
    return get_row_index(epochs, visit.epoch, visit.position + lane)


@numba_cache.register_inline
def _prefetch_rows(args: KernelArgs, visit: TileVisit, row_mask: int) -> None:
    while row_mask:
        row = _get_lane_row_index(args.epochs, visit, find_first_lane(row_mask))
        for block in range(min(len(args.weights.approximate), _MAX_PREFETCH_BLOCKS)):
            disable_unrolling()
            prefetch_row_vector(args.X, row, block * LANES)
        # An unaligned row ends in a further cache line.
        prefetch_element(args.X, (row, args.weights.n_features - 1, 0))
        row_mask &= row_mask - 1


@numba_cache.register_inline
def _resolve_near_tie(
    args: KernelArgs, visit: TileVisit, near_tie: tuple[int, int, Any], true_class: int
) -> int:
    """Return `decide_by_reference_score`'s class, and record a mistake's loss."""
    X, epochs, weights, _, scratch = args
    row, penalty = (
        _get_lane_row_index(epochs, visit, near_tie[0]),
        make_penalty(epochs.rule, true_class),
    )
    predicted_class, score = decide_by_reference_score(
        X, row, weights, scratch, near_tie, penalty
    )
    if len(epochs.losses) and predicted_class != true_class:
        epochs.losses[visit.epoch, visit.position + near_tie[0]] = score
    return predicted_class


@numba_cache.register_inline
def _make_mistake(epochs: EpochArgs, visit: TileVisit, lane: int) -> Mistake:
    row = _get_lane_row_index(epochs, visit, lane)
    visits_before = (
        epochs.visits_before + visit.epoch * epochs.epoch_size + visit.position + lane
    )
    return Mistake(row, get_step_size(epochs, row), visits_before)


@numba_cache.register_inline
def _log_mistake(
    scratch: TileScratch,
    is_binary: bool,
    i: int,
    mistake: Mistake,
    classes: tuple[int, int],
) -> int:
    """Write entry `i` of the mistake log, and return the new number of entries."""
    mistake_log, step_sizes = scratch.mistake_log, scratch.step_sizes
    mistake_log[i, LOG_ROW], mistake_log[i, LOG_VISITS] = (
        mistake.row,
        mistake.visits_before,
    )
    if is_binary:
        step_sizes[i] = mistake.step_size * np.float32(classes[1] - classes[0])
    else:
        step_sizes[i], (mistake_log[i, LOG_PREDICTED], mistake_log[i, LOG_TRUE]) = (
            mistake.step_size,
            classes,
        )
    return i + 1


@numba_cache.register_inline
def _apply_logged_mistakes(args: KernelArgs, n_logged: int) -> None:
    """Update the weights for the first `n_logged` entries of the mistake log."""
    X, epochs, weights, _, scratch = args
    mistake_log, fit_intercept = scratch.mistake_log, epochs.rule.fit_intercept
    if weights.is_binary and n_logged:
        apply_binary_updates(weights, X, scratch, n_logged, fit_intercept)
    for i in range(0 if weights.is_binary else n_logged):
        mistake = Mistake(
            mistake_log[i, LOG_ROW], scratch.step_sizes[i], mistake_log[i, LOG_VISITS]
        )
        classes = mistake_log[i, LOG_PREDICTED], mistake_log[i, LOG_TRUE]
        next_row = mistake_log[min(i + 1, n_logged - 1), LOG_ROW]
        apply_multiclass_update(weights, X, mistake, next_row, classes, fit_intercept)


_SENTINEL_BIT = 1 << LANES
"""The bit after the last lane, which terminates a search of a bitmask."""


class Screening(NamedTuple):
    """The decisions that the approximate scores give for a tile's rows."""

    best_classes: Vector
    error_bounds: Vector
    uncertain_mask: int
    """The rows that need the reference score, for a decision or for their loss."""
    mistake_mask: int
    """The rows whose best class is not their true class."""


@numba_cache.register_inline
def _screen_rows(
    args: KernelArgs, tile_index: int, norm_bound: Any, changed_classes: tuple[int, int]
) -> Screening:
    tiles = args.tiles
    best_classes, score_gaps = rank_classes(
        args.scratch.scores, args.weights, changed_classes
    )
    norms, outlier_mask = load_row_norms(tiles, tile_index)
    error_bounds = compute_row_error_bounds(
        args.weights.error_factor, norms, norm_bound
    )
    error_bounds = error_bounds + splat_scalar(args.weights.margin_error)
    labels, zero = (
        load_vector(tiles, (tile_index, LABELS_LINE, 0)),
        splat_scalar(np.float32(0)),
    )
    if args.weights.is_binary:  # avoids a data dependency on best_classes
        mistake_mask = (load_vector(args.scratch.scores, (0, 0)) > zero) ^ (
            labels > zero
        )
    else:
        mistake_mask = compare_equal(best_classes, to_int32(labels)) ^ ALL_LANES
    uncertain_mask = (
        ~(score_gaps > error_bounds)
        | outlier_mask
        | (mistake_mask if len(args.epochs.losses) else 0)
    )
    return Screening(best_classes, error_bounds, uncertain_mask, mistake_mask)


@numba_cache.register_inline
def scan_tile(
    args: KernelArgs, visit: TileVisit, norm_bound: Any
) -> tuple[int, int, Any]:
    """Decide a scored tile's rows in order, and apply its mistakes.

    Returns the mistake count (or NOT_FINITE), the near-tie count and the new norm
    bound. Later rows need only their scores corrected, so weight updates may be
    deferred until a near-tie needs the weights or the tile ends.
    """
    tiles, tile_index, is_binary = args.tiles, visit.tile_index, args.weights.is_binary
    screening = _screen_rows(args, tile_index, norm_bound, (NO_CLASS, NO_CLASS))
    if not (screening.uncertain_mask | screening.mistake_mask) & ALL_LANES:
        return 0, 0, norm_bound
    pending_mask = ALL_LANES >> max(0, visit.position + LANES - args.epochs.epoch_size)
    fit_intercept = args.epochs.rule.fit_intercept
    # A uniform step size avoids a data dependency on the row index.
    first_step_size, has_uniform_step = (
        np.float32(args.epochs.step_sizes[0]),
        len(args.epochs.step_sizes) == 1,
    )
    n_ties = n_mistakes = n_logged = prefetched_mask = 0
    while True:
        # Process the mistakes that precede the first uncertain row.
        while True:
            if not visit.is_in_cache:
                _prefetch_rows(
                    args,
                    visit,
                    pending_mask
                    & (screening.uncertain_mask | screening.mistake_mask)
                    & ~prefetched_mask,
                )
                prefetched_mask |= screening.uncertain_mask | screening.mistake_mask
            stop_mask = pending_mask & screening.mistake_mask | _SENTINEL_BIT
            if (pending_mask & screening.uncertain_mask | _SENTINEL_BIT) & (
                stop_mask ^ (stop_mask - 1)
            ):
                break
            lane = find_first_lane(stop_mask)
            pending_mask, n_mistakes = pending_mask & -2 << lane, n_mistakes + 1
            true_class = int(tiles[tile_index, LABELS_LINE, lane])
            classes = (
                1 - true_class
                if is_binary
                else int(extract_lane(screening.best_classes, lane)),
                true_class,
            )
            mistake = _make_mistake(args.epochs, visit, lane)
            step_size = (
                first_step_size if has_uniform_step else np.float32(mistake.step_size)
            )
            row_norm = abs(tiles[tile_index, NORMS_LINE, lane])
            gram_row = compute_gram_row(
                tiles, tile_index, lane, args.weights, fit_intercept
            )
            correct_scores(
                args.scratch.scores, args.weights, classes, step_size, gram_row
            )
            norm_bound = _update_norm_bounds(
                args.scratch.norm_bounds,
                is_binary,
                norm_bound,
                classes,
                step_size,
                row_norm,
            )
            screening = _screen_rows(args, tile_index, norm_bound, classes)
            if visit.is_in_cache and not is_binary:  # overlaps with _screen_rows
                apply_multiclass_update(
                    args.weights, args.X, mistake, mistake.row, classes, fit_intercept
                )
            else:
                n_logged = _log_mistake(
                    args.scratch, is_binary, n_logged, mistake, classes
                )

        _apply_logged_mistakes(args, n_logged)
        n_logged = 0
        if not pending_mask & screening.uncertain_mask:
            break

        # Decide the first uncertain row by its reference scores.
        lane = find_first_lane(pending_mask & screening.uncertain_mask)
        near_tie = (
            lane,
            int(extract_lane(screening.best_classes, lane)),
            extract_lane(screening.error_bounds, lane),
        )
        true_class = int(tiles[tile_index, LABELS_LINE, lane])
        predicted_class = _resolve_near_tie(args, visit, near_tie, true_class)
        if predicted_class == NOT_FINITE:
            return NOT_FINITE, n_ties, norm_bound
        screening = _with_resolved_lane(screening, lane, predicted_class, true_class)
        # A row scored for its loss or for an outlier feature is not a near-tie.
        is_for_loss = len(args.epochs.losses) and predicted_class != true_class
        n_ties += tiles[tile_index, NORMS_LINE, lane] > 0 and not is_for_loss

    return n_mistakes, n_ties, norm_bound


@numba_cache.register_inline
def _with_resolved_lane(
    screening: Screening, lane: int, predicted_class: int, true_class: int
) -> Screening:
    """Return `screening` with `lane` marked certain, as `predicted_class`."""
    best_classes, other_lanes = (
        with_lane(screening.best_classes, lane, predicted_class),
        ~(1 << lane),
    )
    mistake_mask = (
        screening.mistake_mask & other_lanes | (predicted_class != true_class) << lane
    )
    return Screening(
        best_classes,
        screening.error_bounds,
        screening.uncertain_mask & other_lanes,
        mistake_mask,
    )


@numba_cache.register_inline
def _update_norm_bounds(
    class_norm_bounds: HostArray,
    is_binary: bool,
    norm_bound: Any,
    classes: tuple[int, int],
    step_size: Any,
    row_norm: Any,
) -> Any:
    """Return the norm bound after an update.

    With three or more classes, it is the maximum of `class_norm_bounds`, which is
    updated in place.
    """
    if is_binary:
        return grow_norm_bound(norm_bound, step_size, row_norm)
    for class_index in classes:
        class_norm_bounds[class_index] = grow_norm_bound(
            class_norm_bounds[class_index], step_size, row_norm
        )
        norm_bound = max(norm_bound, class_norm_bounds[class_index])
    return norm_bound
