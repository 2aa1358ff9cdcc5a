"""The parallel work before a scan: visit arrays, Gram entries and a block's scores.

The first two don't depend on the weights, so the host caches them across epochs.
"""

import triton.language as tl

from .layout import (
    BLOCK_SIZE,
    PENDING,
    TICKET_INDEX,
    TILE_SIZE,
    KernelRule,
    Matrix,
    VisitArrays,
    Workspace,
    get_block_visits,
    get_gram_ptr,
    jit,
    load_biases,
)
from .scoring import compute_dot_products, compute_row_norms


@jit
def gather_visits_kernel(
    start: tl.tensor,
    n_visits: tl.tensor,
    X: Matrix,
    visits: VisitArrays,
    order_ptr: tl.tensor,
    has_order: tl.tensor,
    period: tl.tensor,
    epoch_size: tl.tensor,
    labels_ptr: tl.tensor,
    step_sizes_ptr: tl.tensor,
    step_size_stride: tl.tensor,
) -> None:
    """Fill `visits` for `n_visits` visits from `start`, one tile per program.

    Visit v is to row `v % period`, or to `order[v % period]` if `has_order`. The last
    visit is repeated as padding, to the end of the grid.
    """
    offsets = tl.program_id(0).to(tl.int64) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    visit_indices = start + tl.minimum(offsets, n_visits - 1)
    rows = visit_indices % period
    if has_order:
        rows = tl.load(order_ptr + rows)
    step_sizes = tl.load(step_sizes_ptr + rows * step_size_stride)
    norms = compute_row_norms(X, rows, 1.0, step_sizes.dtype, 32)
    tl.store(visits.row_indices + offsets, rows)
    tl.store(visits.labels + offsets, tl.load(labels_ptr + rows))
    tl.store(visits.step_sizes + offsets, step_sizes)
    tl.store(visits.epochs + offsets, visit_indices // epoch_size)
    tl.store(visits.norms + offsets, norms)
    tl.store(visits.update_norms + offsets, step_sizes * norms)


@jit
def compute_gram_kernel(
    n_tiles: tl.tensor,
    n_visits: tl.tensor,
    X: Matrix,
    visits: VisitArrays,
    workspace: Workspace,
    fit_intercept: tl.tensor,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """Fill `workspace.gram`, with one program per pair of a block's `n_tiles` tiles.

    A program does nothing if its source tile comes after its target tile.
    """
    pid = tl.program_id(0)
    source_tile = pid % n_tiles
    tile = pid // n_tiles % n_tiles
    slot = pid // n_tiles // n_tiles
    if (source_tile <= tile) & (slot * BLOCK_SIZE + tile * TILE_SIZE < n_visits):
        block, lanes = get_block_visits(visits, slot), tl.arange(0, TILE_SIZE)
        sources, targets = source_tile * TILE_SIZE + lanes, tile * TILE_SIZE + lanes
        source_rows = tl.load(block.row_indices + sources)
        target_rows = tl.load(block.row_indices + targets)
        step_sizes = tl.load(block.step_sizes + sources)
        dots, _ = compute_dot_products(
            X, source_rows, X, target_rows, step_sizes.dtype, BLOCK_FEATURES
        )
        inverse_norms = 1 / tl.load(block.norms + targets)
        entries = (dots + fit_intercept) * inverse_norms[None, :] * step_sizes[:, None]
        offsets = sources[:, None] * TILE_SIZE + lanes[None, :]
        tl.store(get_gram_ptr(workspace, slot, tile) + offsets, entries)


@jit
def score_block_kernel(
    slot: tl.tensor,
    X: Matrix,
    parameters: Matrix,
    visits: VisitArrays,
    workspace: Workspace,
    rule: KernelRule,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """Fill `workspace.scores` for the block in `slot`, and initialize its scan.

    The grid is (class groups, 1 + row groups). The extra program of each class group
    stores the group's norm bound, and the first also resets the outcomes.
    """
    DTYPE: tl.constexpr = parameters.base_ptr.dtype.element_ty
    class_group, row_pid = tl.program_id(0), tl.program_id(1)
    class_offsets = class_group * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)
    classes = tl.minimum(class_offsets, rule.n_classes - 1)
    biases = load_biases(parameters, classes).to(tl.float64)
    if row_pid == 0:
        norm_bound = tl.max(
            compute_row_norms(parameters, classes, biases, DTYPE, BLOCK_FEATURES)
        )
        tl.store(workspace.norm_bounds + class_group, norm_bound)
        if class_group == 0:
            tl.store(workspace.outcomes + tl.arange(0, BLOCK_SIZE), PENDING)
            tl.store(workspace.outcomes + TICKET_INDEX, 0)
    else:
        block = get_block_visits(visits, slot)
        offsets = (row_pid - 1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        inverse_norms = 1 / tl.load(block.norms + offsets)
        dots, _ = compute_dot_products(
            X,
            tl.load(block.row_indices + offsets),
            parameters,
            classes,
            DTYPE,
            BLOCK_FEATURES,
        )
        score_offsets = (
            offsets // TILE_SIZE * rule.n_classes * TILE_SIZE + offsets % TILE_SIZE
        )[:, None]
        if rule.margin_ptr is not None:
            is_label = (
                tl.load(block.labels + offsets)[:, None] == class_offsets[None, :]
            )
            dots -= tl.where(is_label, tl.load(rule.margin_ptr).to(tl.float64), 0.0)
        tl.store(
            workspace.scores + score_offsets + class_offsets[None, :] * TILE_SIZE,
            (dots + biases[None, :]) * inverse_norms[:, None],
            (class_offsets < rule.n_classes)[None, :],
        )
