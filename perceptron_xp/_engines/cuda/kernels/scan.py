"""The sequential part of training: find a block's mistakes, in order.

Each tile of visits has one program of one warp, which needs no barrier. A program
first polls the outcomes of the earlier tiles, and corrects its scores for each mistake
as it appears. It then decides its own visits and publishes their outcomes. An outcome
is one word that changes once, so programs need no other memory ordering.

Programs take their tile from an atomic ticket counter, and wait only for earlier
tickets, whose programs are already running. So they can't deadlock, however few of
them are resident on the GPU at once.
"""

import triton.language as tl

from .. import error_bounds
from .layout import (
    CORRECT,
    INFINITY,
    LAST_EPOCH_INDEX,
    MISTAKE,
    MISTAKE_COUNTS_INDEX,
    NO_INDEX,
    NON_FINITE_INDEX,
    PENDING,
    PREFETCH_SINK_INDEX,
    TICKET_INDEX,
    TILE_SIZE,
    KernelRule,
    Matrix,
    VisitArrays,
    Workspace,
    get_block_visits,
    get_gram_ptr,
    jit,
    jit_noinline,
)
from .scoring import init_top_scores, is_finite, merge_top_scores
from .tile_scores import (
    UNRESOLVED,
    correct_tile_scores,
    load_tile_scores,
    predict_certain_classes,
    store_tile_scores,
)
from .update import ClassUpdates, compute_reference_score, list_class_updates

_SAFE_MAGNITUDE = tl.constexpr(error_bounds.SAFE_MAGNITUDE)
_NORM_FLOOR = tl.constexpr(error_bounds.NORM_FLOOR)
_CLASS_BITS = tl.constexpr(UNRESOLVED.value.bit_length())
_SECTOR_SIZE = tl.constexpr(8)
"""The number of float32 elements in a cache sector, which is fetched as a whole."""
_BLOCK_CLASSES = tl.constexpr(256)
"""The number of class scores that are loaded at once to resolve a near-tie."""


@jit
def scan_block_kernel(
    slot: tl.tensor,
    n_visits: tl.tensor,
    first_epoch: tl.tensor,
    X: Matrix,
    parameters: Matrix,
    visits: VisitArrays,
    workspace: Workspace,
    rule: KernelRule,
    report_ptr: tl.tensor,
    n_class_groups: tl.tensor,
    REGISTER_CLASSES: tl.constexpr,
    TREE_DEPTH: tl.constexpr,
) -> None:
    """Fill `workspace.outcomes` for the block in `slot`, and update the report.

    `first_epoch` is the index in the report of the epoch that `visits.epochs` calls 0.
    The weights are not modified.
    """
    tile = tl.atomic_add(workspace.outcomes + TICKET_INDEX, 1, sem="relaxed")
    block = get_block_visits(visits, slot)
    gram_ptr = get_gram_ptr(workspace, slot, tile)
    scores_ptr = workspace.scores + tile * TILE_SIZE * rule.n_classes
    lanes = tl.arange(0, TILE_SIZE)
    offsets = tile * TILE_SIZE + lanes
    # A lane with no visit gets epoch NO_INDEX, which is always after `last_epoch`.
    n_visits = tl.where(tl.load(report_ptr + NON_FINITE_INDEX) == 0, n_visits, 0)
    epochs = tl.load(block.epochs + offsets, offsets < n_visits, other=NO_INDEX)
    labels = tl.load(block.labels + offsets)
    safe_norm = (1 / tl.max(tl.load(block.norms + offsets)) * _SAFE_MAGNITUDE).to(
        tl.float32
    )
    norm_bound = _load_max(workspace.norm_bounds, n_class_groups) + _NORM_FLOOR
    if rule.margin_ptr is not None:
        norm_bound += _compute_margin_term(rule, tl.load(block.norms + offsets))
    last_epoch = (tl.load(report_ptr + LAST_EPOCH_INDEX).to(tl.int64) - first_epoch).to(
        tl.int32
    )
    tile_scores = load_tile_scores(scores_ptr, rule, REGISTER_CLASSES)
    _prefetch_gram(gram_ptr, block.update_norms, tile, workspace)

    tile_scores, n_updates, norm_increase, last_epoch = _apply_earlier_mistakes(
        tile_scores,
        scores_ptr,
        gram_ptr,
        block,
        workspace,
        tile,
        last_epoch,
        REGISTER_CLASSES,
    )

    norm_bound += norm_increase
    update_norms_ptr = block.update_norms + tile * TILE_SIZE
    epochs_ptr = block.epochs + tile * TILE_SIZE
    tile_gram_ptr = gram_ptr + tile * (TILE_SIZE * TILE_SIZE)
    outcome_ptrs = workspace.outcomes + offsets
    outcomes = tl.full((TILE_SIZE,), CORRECT, tl.int32)
    error_bound = _compute_error_bound(rule, norm_bound, n_updates, safe_norm)
    lane, predicted, true_class = _find_possible_mistake(
        tile_scores, error_bound, labels, epochs <= last_epoch, REGISTER_CLASSES
    )
    while lane < TILE_SIZE:
        if predicted == UNRESOLVED:
            store_tile_scores(tile_scores, scores_ptr, rule, REGISTER_CLASSES)
            kernel_args = (X, parameters, block, workspace, rule, report_ptr)
            predicted = _resolve_near_tie(
                kernel_args,
                scores_ptr + lane,
                tile * TILE_SIZE + lane,
                error_bound,
                TREE_DEPTH,
            )
        if predicted == true_class:
            remaining = (lanes > lane) & (epochs <= last_epoch)
            lane, predicted, true_class = _find_possible_mistake(
                tile_scores, error_bound, labels, remaining, REGISTER_CLASSES
            )
        # Certain mistakes have their own inner loop, so that it compiles to tight code.
        while predicted != UNRESOLVED:
            norm_bound += tl.load(update_norms_ptr + lane)
            last_epoch = tl.load(epochs_ptr + lane) + 1
            tile_scores = correct_tile_scores(
                tile_scores,
                scores_ptr,
                tile_gram_ptr + lane * TILE_SIZE,
                predicted,
                true_class,
                REGISTER_CLASSES,
            )
            outcomes = tl.where(lanes == lane, predicted + MISTAKE, outcomes)
            _publish_outcomes(outcome_ptrs, tl.where(lanes <= lane, outcomes, PENDING))
            n_updates += 1
            error_bound = _compute_error_bound(rule, norm_bound, n_updates, safe_norm)
            remaining = (lanes > lane) & (epochs <= last_epoch)
            lane, predicted, true_class = _find_possible_mistake(
                tile_scores, error_bound, labels, remaining, REGISTER_CLASSES
            )
    _publish_outcomes(outcome_ptrs, outcomes)

    is_mistake = outcomes != CORRECT
    tl.atomic_add(
        report_ptr + MISTAKE_COUNTS_INDEX + first_epoch + epochs,
        1.0,
        is_mistake,
        sem="relaxed",
    )
    if tile == tl.num_programs(0) - 1:
        tl.store(report_ptr + LAST_EPOCH_INDEX, first_epoch + last_epoch)


@jit
def _apply_earlier_mistakes(
    tile_scores: tl.tuple,
    scores_ptr: tl.tensor,
    gram_ptr: tl.tensor,
    block: VisitArrays,
    workspace: Workspace,
    tile: tl.tensor,
    last_epoch: tl.tensor,
    REGISTER_CLASSES: tl.constexpr,
) -> tl.tuple:
    """Correct the scores for the earlier tiles' mistakes, in the order they are seen.

    Returns the new `tile_scores`, upper bounds on any one class's number of updates and
    on the sum of their norms, and the new `last_epoch`. Classes in the same bucket
    share their totals, which can only raise the bounds.
    """
    N_BUCKETS: tl.constexpr = 32 if REGISTER_CLASSES else 128
    lanes, buckets = tl.arange(0, TILE_SIZE), tl.arange(0, N_BUCKETS)
    update_counts = tl.zeros((N_BUCKETS,), tl.float32)
    norm_sums = tl.zeros((N_BUCKETS,), tl.float32)
    for start in range(0, tile * TILE_SIZE, TILE_SIZE):
        labels = tl.load(block.labels + start + lanes)
        epochs = tl.load(block.epochs + start + lanes)
        outcomes = tl.full((TILE_SIZE,), PENDING, tl.int32)
        while tl.min(outcomes) == PENDING:
            was_pending = outcomes == PENDING
            outcomes = tl.load(workspace.outcomes + start + lanes, volatile=True)
            is_new_mistake = was_pending & (outcomes >= MISTAKE)
            lane, predicted, true_class = _find_first_lane(
                is_new_mistake, outcomes - MISTAKE, labels
            )
            while lane < TILE_SIZE:
                visit = start + lane
                update_norm = tl.load(block.update_norms + visit)
                tile_scores = correct_tile_scores(
                    tile_scores,
                    scores_ptr,
                    gram_ptr + visit * TILE_SIZE,
                    predicted,
                    true_class,
                    REGISTER_CLASSES,
                )
                is_updated = buckets == (predicted & (N_BUCKETS - 1))
                is_updated |= buckets == (true_class & (N_BUCKETS - 1))
                lane, predicted, true_class = _find_first_lane(
                    is_new_mistake & (lanes > lane), outcomes - MISTAKE, labels
                )
                update_counts += tl.where(is_updated, 1.0, 0.0)
                norm_sums += tl.where(is_updated, update_norm, 0.0)
        last_epoch = tl.max(tl.where(outcomes >= MISTAKE, epochs + 1, last_epoch))
    return (
        tile_scores,
        _reduce_max_nonnegative(update_counts),
        _reduce_max_nonnegative(norm_sums),
        last_epoch,
    )


@jit
def _find_possible_mistake(
    tile_scores: tl.tuple,
    error_bound: tl.tensor,
    labels: tl.tensor,
    mask: tl.tensor,
    REGISTER_CLASSES: tl.constexpr,
) -> tl.tuple:
    """Apply `_find_first_lane` to the visits in `mask` that aren't provably correct."""
    predicted = predict_certain_classes(tile_scores, error_bound, REGISTER_CLASSES)
    return _find_first_lane(mask & (predicted != labels), predicted, labels)


@jit
def _find_first_lane(
    mask: tl.tensor, predicted: tl.tensor, labels: tl.tensor
) -> tl.tuple:
    """Return the first lane in `mask`, its predicted class and its label.

    If `mask` is all false, the lane exceeds TILE_SIZE and both classes are UNRESOLVED.
    """
    lane_bits = tl.where(mask, tl.arange(0, TILE_SIZE) << _CLASS_BITS, NO_INDEX)
    predicted_key = tl.min(lane_bits | predicted & UNRESOLVED)
    label_key = tl.min(lane_bits | labels)
    return (
        predicted_key >> _CLASS_BITS,
        predicted_key & UNRESOLVED,
        label_key & UNRESOLVED,
    )


@jit
def _resolve_near_tie(
    kernel_args: tl.tuple,
    scores_ptr: tl.tensor,
    visit: tl.tensor,
    error_bound: tl.tensor,
    TREE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return the class predicted at `visit`. `scores_ptr` points to its first score.

    The runner-up bound in registers may be loose, so the approximate scores are checked
    again before any reference score is computed.
    """
    X, parameters, block, workspace, rule, report_ptr = kernel_args
    top_scores = init_top_scores(1, tl.float32)
    for first_class in range(0, rule.n_classes.to(tl.int32), _BLOCK_CLASSES):
        classes, scores = _load_class_scores(scores_ptr, first_class, rule)
        top_scores = merge_top_scores(top_scores, scores[:, None], classes, 0)
    best_score, best_class, runner_up_bound = top_scores
    cutoff = tl.max(best_score) - error_bound
    predicted = tl.max(best_class)
    if ~(tl.max(runner_up_bound) < cutoff) | (error_bound == INFINITY):
        predicted = _select_by_reference_score(
            X,
            parameters,
            block,
            workspace,
            rule,
            report_ptr,
            scores_ptr,
            visit,
            cutoff,
            TREE_DEPTH,
        )
    return predicted


@jit_noinline
def _select_by_reference_score(
    X: Matrix,
    parameters: Matrix,
    block: VisitArrays,
    workspace: Workspace,
    rule: KernelRule,
    report_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    visit: tl.tensor,
    cutoff: tl.tensor,
    TREE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return the candidate class with the best reference score.

    A class is a candidate unless its approximate score is less than `cutoff`.
    """
    label = tl.load(block.labels + visit)
    best_score = tl.full((), -INFINITY, parameters.base_ptr.dtype.element_ty)
    predicted = label
    for first_class in range(0, rule.n_classes.to(tl.int32), _BLOCK_CLASSES):
        classes, scores = _load_class_scores(scores_ptr, first_class, rule)
        candidates = tl.where(
            ~(scores < cutoff) & (classes < rule.n_classes), classes, NO_INDEX
        )
        candidate = tl.min(candidates)
        while candidate != NO_INDEX:
            n_updates = list_class_updates(
                block, workspace, candidate, visit, workspace.update_list
            )
            updates = ClassUpdates(
                X, block, rule.fit_intercept, workspace.update_list, n_updates
            )
            score = tl.sum(
                compute_reference_score(
                    updates, parameters, candidate, visit, TREE_DEPTH
                )
            )
            if rule.margin_ptr is not None:
                score -= tl.where(candidate == label, tl.load(rule.margin_ptr), 0.0)
            if ~is_finite(score):
                tl.store(report_ptr + NON_FINITE_INDEX, 1)
            wins_tie = (rule.tie_is_mistake != 0) & (candidate != label)
            if (score > best_score) | ((score == best_score) & wins_tie):
                best_score, predicted = score, candidate
            candidate = tl.min(tl.where(candidates > candidate, candidates, NO_INDEX))
    return predicted


@jit
def _load_class_scores(
    scores_ptr: tl.tensor, first_class: tl.tensor, rule: KernelRule
) -> tuple[tl.tensor, tl.tensor]:
    """Return `_BLOCK_CLASSES` class indices, and one visit's scores for them."""
    classes = first_class + tl.arange(0, _BLOCK_CLASSES)
    return classes, tl.load(
        scores_ptr + classes * TILE_SIZE, classes < rule.n_classes, -INFINITY
    )


@jit
def _compute_error_bound(
    rule: KernelRule, norm_bound: tl.tensor, n_updates: tl.tensor, safe_norm: tl.tensor
) -> tl.tensor:
    """Return the score gap above which a decision is certain. See `error_bounds`."""
    error_bound = norm_bound * (rule.error_factor + n_updates * rule.error_per_update)
    return tl.where(norm_bound < safe_norm, error_bound, INFINITY)


@jit
def _compute_margin_term(rule: KernelRule, norms: tl.tensor) -> tl.tensor:
    """Return the maximum, over rows with these `norms`, of M / N in `error_bounds`."""
    term = tl.load(rule.margin_ptr).to(tl.float64) / tl.min(norms)
    return term.to(tl.float32)


@jit
def _publish_outcomes(outcome_ptrs: tl.tensor, outcomes: tl.tensor) -> None:
    tl.atomic_max(outcome_ptrs, outcomes, sem="relaxed")


@jit
def _prefetch_gram(
    gram_ptr: tl.tensor,
    update_norms_ptr: tl.tensor,
    tile: tl.tensor,
    workspace: Workspace,
) -> None:
    """Load what score corrections will read into the L1 cache, before it is needed."""
    sectors = tl.arange(0, TILE_SIZE * TILE_SIZE // _SECTOR_SIZE) * _SECTOR_SIZE
    total = tl.zeros(sectors.shape, tl.float32)
    for start in range(0, (tile + 1) * TILE_SIZE * TILE_SIZE, TILE_SIZE * TILE_SIZE):
        total += tl.load(gram_ptr + start + sectors)
    total += tl.load(
        update_norms_ptr + sectors, sectors < (tile + 1) * TILE_SIZE, other=0
    )
    # The compiler eliminates a load whose value is unused.
    tl.store(
        workspace.outcomes + PREFETCH_SINK_INDEX,
        tl.max(total.to(tl.int32, bitcast=True)),
    )


@jit
def _load_max(values_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return the maximum of `count` non-negative float32 values in memory."""
    lanes, maxima = tl.arange(0, 32), tl.zeros((32,), tl.float32)
    for start in range(0, count, 32):
        maxima = tl.maximum(
            maxima, tl.load(values_ptr + start + lanes, start + lanes < count, 0)
        )
    return _reduce_max_nonnegative(maxima)


@jit
def _reduce_max_nonnegative(values: tl.tensor) -> tl.tensor:
    """Return the maximum of non-negative floats: one instruction, as integers."""
    return tl.max(values.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
