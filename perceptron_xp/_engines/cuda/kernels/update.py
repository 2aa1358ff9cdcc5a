"""Replay a block's mistakes on the weights, in order and with the rule's rounding.

A mistake updates two classes: the label's and the predicted one. Classes are
independent, so each program lists one class's updates and then applies them. The same
replay gives the weights, and so the reference score, at any visit inside a block.
"""

from typing import Any, NamedTuple

import triton.language as tl

from .layout import (
    BLOCK_SIZE,
    MISTAKE,
    PENDING,
    KernelRule,
    Matrix,
    VisitArrays,
    Workspace,
    get_block_visits,
    get_element_ptrs,
    jit,
    load_features,
)
from .scoring import sum_pairwise

LEAF_SIZE = tl.constexpr(256)
"""The number of features in one leaf of `sum_pairwise`."""
_BLOCK_OUTCOMES = tl.constexpr(256)
"""The number of outcomes that `list_class_updates` loads at once."""


class ClassUpdates(NamedTuple):
    """The updates to one class, from the start of the block up to some visit.

    No jitted function may return one: Triton 3.6 can't return a named tuple that
    contains `tl.constexpr(None)`, as `X` may.
    """

    X: Any
    block: Any
    fit_intercept: Any
    list_ptr: Any
    """Per update, in order: 2 · visit, plus 1 if the class is the visit's label."""
    count: Any


@jit
def apply_updates_kernel(
    slot: tl.tensor,
    n_visits: tl.tensor,
    n_earlier_visits: tl.tensor,
    X: Matrix,
    parameters: Matrix,
    visits: VisitArrays,
    workspace: Workspace,
    rule: KernelRule,
    average_offset_ptr: tl.tensor,
    BLOCK_FEATURES: tl.constexpr,
    BLOCK_UPDATES: tl.constexpr,
) -> None:
    """Apply the block's updates, to `BLOCK_FEATURES` weights of one class per program.

    `average_offset_ptr` has the layout of `parameters`, or is None without averaging.
    """
    pid = tl.program_id(0)
    class_index = (pid % rule.n_classes).to(tl.int32)
    features = pid // rule.n_classes * BLOCK_FEATURES + tl.arange(0, BLOCK_FEATURES)
    weight_ptrs = get_element_ptrs(parameters, class_index, features)
    mask = features <= X.width
    weights = tl.load(weight_ptrs, mask)
    block = get_block_visits(visits, slot)
    list_ptr, n_updates = _list_updates_after_scan(
        block, workspace, class_index, n_visits
    )
    updates = ClassUpdates(X, block, rule.fit_intercept, list_ptr, n_updates)
    if average_offset_ptr is None:
        weights, _ = _replay_updates(
            updates, features, weights, weights, None, BLOCK_UPDATES
        )
    else:
        average_offset_ptr += (
            class_index.to(tl.int64) * parameters.row_stride + features
        )
        average_offsets = tl.load(average_offset_ptr, mask)
        weights, average_offsets = _replay_updates(
            updates, features, weights, average_offsets, n_earlier_visits, BLOCK_UPDATES
        )
        tl.store(average_offset_ptr, average_offsets, mask)
    tl.store(weight_ptrs, weights, mask)


@jit
def record_losses_kernel(
    slot: tl.tensor,
    first_visit: tl.tensor,
    X: Matrix,
    parameters: Matrix,
    visits: VisitArrays,
    workspace: Workspace,
    rule: KernelRule,
    report_ptr: tl.tensor,
    losses_offset: tl.tensor,
    TREE_DEPTH: tl.constexpr,
) -> None:
    """Store the predicted class's reference score at each mistake.

    There is one program per visit. It must run before `apply_updates_kernel`.
    """
    visit = tl.program_id(0)
    predicted = tl.load(workspace.outcomes + visit) - MISTAKE
    if predicted >= 0:
        block = get_block_visits(visits, slot)
        list_ptr, n_updates = _list_updates_after_scan(
            block, workspace, predicted, visit
        )
        updates = ClassUpdates(X, block, rule.fit_intercept, list_ptr, n_updates)
        loss = compute_reference_score(
            updates, parameters, predicted, visit, TREE_DEPTH
        )
        tl.store(
            report_ptr + losses_offset + first_visit + visit + tl.arange(0, 1), loss
        )


@jit
def list_class_updates(
    block: VisitArrays,
    workspace: Workspace,
    class_index: tl.tensor,
    stop: tl.tensor,
    list_ptr: tl.tensor,
) -> tl.tensor:
    """Write the class's updates before visit `stop` to `list_ptr`, and count them."""
    count = tl.cast(0, tl.int32)
    for start in range(0, stop.to(tl.int32), _BLOCK_OUTCOMES):
        offsets = start + tl.arange(0, _BLOCK_OUTCOMES)
        outcomes = tl.load(
            workspace.outcomes + offsets, offsets < stop, PENDING, volatile=True
        )
        is_positive = (tl.load(block.labels + offsets) == class_index) & (
            outcomes >= MISTAKE
        )
        is_update = (is_positive | (outcomes == class_index + MISTAKE)).to(tl.int32)
        n_new = tl.sum(is_update)
        if n_new:
            positions = count + tl.cumsum(is_update, 0) - 1
            tl.store(
                list_ptr + positions,
                2 * offsets + is_positive.to(tl.int32),
                is_update != 0,
            )
        count += n_new
    tl.debug_barrier()
    return count


@jit
def _list_updates_after_scan(
    block: VisitArrays, workspace: Workspace, class_index: tl.tensor, stop: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the class's update list and its length, reusing `workspace.scores`.

    Programs with the same class share one list, and write identical values to it.
    """
    list_ptr = workspace.scores.to(tl.pointer_type(tl.int32)) + class_index * BLOCK_SIZE
    return list_ptr, list_class_updates(block, workspace, class_index, stop, list_ptr)


@jit
def compute_reference_score(
    updates: ClassUpdates,
    parameters: Matrix,
    class_index: tl.tensor,
    visit: tl.tensor,
    TREE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Return the class's reference score at `visit`, with shape (1,).

    `updates` must list exactly the class's updates before `visit`.
    """
    bias = _load_updated_weights(
        updates, parameters, class_index, parameters.width + tl.zeros((1,), tl.int64)
    )
    operands = (
        updates,
        parameters,
        class_index,
        tl.load(updates.block.row_indices + visit),
    )
    start = tl.cast(0, tl.int64)
    return (
        sum_pairwise(
            _compute_score_terms,
            operands,
            start,
            parameters.width,
            bias,
            LEAF_SIZE,
            TREE_DEPTH,
        )
        + bias
    )


@jit
def _compute_score_terms(operands: tl.tuple, features: tl.tensor) -> tl.tensor:
    updates, parameters, class_index, row = operands
    x = load_features(updates.X, row, features, parameters.base_ptr.dtype.element_ty)
    return x * _load_updated_weights(updates, parameters, class_index, features)


@jit
def _load_updated_weights(
    updates: ClassUpdates,
    parameters: Matrix,
    class_index: tl.tensor,
    features: tl.tensor,
) -> tl.tensor:
    weights = tl.load(
        get_element_ptrs(parameters, class_index, features),
        features <= parameters.width,
    )
    return _replay_updates(updates, features, weights, weights, None, 4)[0]


@jit
def _replay_updates(
    updates: ClassUpdates,
    features: tl.tensor,
    weights: tl.tensor,
    average_offsets: tl.tensor,
    n_earlier_visits: tl.tensor,
    BLOCK_UPDATES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return `weights` and `average_offsets` after applying `updates` in order.

    `average_offsets` is returned unchanged if `n_earlier_visits` is None.
    """
    initial_weights, initial_offsets = weights, average_offsets
    n_grouped = updates.count - updates.count % BLOCK_UPDATES
    for start in range(0, n_grouped, BLOCK_UPDATES):
        weights, average_offsets = _apply_update_group(
            updates,
            start,
            features,
            weights,
            average_offsets,
            n_earlier_visits,
            BLOCK_UPDATES,
        )
    for start in range(n_grouped, updates.count):
        weights, average_offsets = _apply_update_group(
            updates, start, features, weights, average_offsets, n_earlier_visits, 1
        )
    is_trainable = features < updates.X.width + updates.fit_intercept
    return (
        tl.where(is_trainable, weights, initial_weights),
        tl.where(is_trainable, average_offsets, initial_offsets),
    )


@jit
def _apply_update_group(
    updates: ClassUpdates,
    start: tl.tensor,
    features: tl.tensor,
    weights: tl.tensor,
    average_offsets: tl.tensor,
    n_earlier_visits: tl.tensor,
    BLOCK_UPDATES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Apply `BLOCK_UPDATES` updates, from index `start` of the list.

    Each level of dependent loads is issued for the whole group, to overlap latencies.
    """
    X, block = updates.X, updates.block
    entries: tl.tuple = ()
    rows: tl.tuple = ()
    xs: tl.tuple = ()
    for i in tl.static_range(BLOCK_UPDATES):
        entries += (tl.load(updates.list_ptr + start + i),)
    for i in tl.static_range(BLOCK_UPDATES):
        rows += (tl.load(block.row_indices + (entries[i] >> 1)),)
    for i in tl.static_range(BLOCK_UPDATES):
        xs += (load_features(X, rows[i], features, weights.dtype),)
    for i in tl.static_range(BLOCK_UPDATES):
        signed_step = tl.load(block.step_sizes + (entries[i] >> 1)) * (
            2 * (entries[i] & 1) - 1
        )
        updated = weights + signed_step * tl.where(features == X.width, 1.0, xs[i])
        if n_earlier_visits is not None:
            visit = (n_earlier_visits.to(tl.int64) + (entries[i] >> 1)).to(tl.float64)
            average_offsets += visit * (updated.to(tl.float64) - weights.to(tl.float64))
        weights = updated
    return weights, average_offsets
