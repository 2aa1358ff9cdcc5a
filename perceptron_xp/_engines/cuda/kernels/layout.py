"""The data structures that kernels exchange, and their memory layout.

A *visit* is one presentation of one row to the update rule. Training splits the visits
into *blocks*, and each block into *tiles*. A block whose norms and Gram entries have
been computed occupies one *slot* of `VisitArrays` and of `Workspace.gram`.

The fields of these named tuples are arrays on the host, and pointers in a kernel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

jit: Callable[[Callable[..., Any]], Any] = triton.jit
jit_noinline: Callable[[Callable[..., Any]], Any] = triton.jit(noinline=True)
"""For a large, rarely called function that would raise its caller's register use."""

BLOCK_SIZE = tl.constexpr(1024)
"""The number of visits between two updates of the stored weights."""
TILE_SIZE = tl.constexpr(32)
"""The number of visits that one program of the scan decides."""
GRAM_SIZE = tl.constexpr(BLOCK_SIZE.value * (BLOCK_SIZE.value + TILE_SIZE.value) // 2)
"""The number of Gram entries per block: the lower triangle, in whole tiles."""

# The values of `Workspace.outcomes`. A mistake is MISTAKE plus the predicted class.
PENDING = tl.constexpr(0)
CORRECT = tl.constexpr(1)
MISTAKE = tl.constexpr(2)
# Two more elements follow the outcomes: the counter that assigns tiles to programs, and
# the target of a store that keeps the compiler from eliminating the prefetch loads.
TICKET_INDEX = tl.constexpr(BLOCK_SIZE.value)
PREFETCH_SINK_INDEX = tl.constexpr(BLOCK_SIZE.value + 1)
OUTCOMES_SIZE = tl.constexpr(BLOCK_SIZE.value + 2)

# Indices into the float64 report that the host reads at the end of `run_epochs`.
NON_FINITE_INDEX = tl.constexpr(0)
"""A flag that is set if a reference score is not finite."""
LAST_EPOCH_INDEX = tl.constexpr(1)
"""The epoch after the latest one with a mistake. Later epochs are skipped."""
MISTAKE_COUNTS_INDEX = tl.constexpr(2)
"""The start of the mistake counts, one per epoch."""

INFINITY = tl.constexpr(float("inf"))
NO_INDEX = tl.constexpr(2**31 - 1)
"""The result of a search for the minimum index, if nothing matches."""


class Matrix(NamedTuple):
    """A strided 2-D array: `X`, or the parameters with one row per class.

    For the parameters, column `width` holds the biases. Strides are in elements.
    """

    base_ptr: Any
    """Not `data_ptr`: Triton treats any object with that attribute as a tensor."""
    row_stride: Any
    column_stride: Any
    width: Any
    scaling_ptr: Any
    """`width` shifts followed by `width` scales, or `tl.constexpr(None)`."""


class VisitArrays(NamedTuple):
    """Arrays with one element per prepared visit, in visit order."""

    row_indices: Any
    labels: Any
    step_sizes: Any
    epochs: Any
    """The visit's epoch, counted from the start of its epoch group."""
    norms: Any
    """‖(x, 1)‖"""
    update_norms: Any
    """step_size·‖(x, 1)‖"""


class Workspace(NamedTuple):
    """Scratch arrays. Scores and Gram entries are divided by the scored row's norm."""

    gram: Any
    """Indexed by [slot, tile, i, j], for visit i up to the tile's end and visit j in
    the tile: the amount that a mistake on i adds to j's score."""
    scores: Any
    """Indexed by [tile, class, visit in the tile]. After the scan, the memory is reused
    for one update list per class."""
    norm_bounds: Any
    """The maximum ‖(w, b)‖ in each group of classes, at the start of the block."""
    update_list: Any
    """One class's update list, for the scan program that is resolving a near-tie."""
    outcomes: Any
    """PENDING, CORRECT or MISTAKE plus a class, for each visit in the block."""


class KernelRule(NamedTuple):
    """The `UpdateRule` as kernel arguments, with `compute_scan_error_factors`."""

    n_classes: Any
    fit_intercept: Any
    tie_is_mistake: Any
    error_factor: Any
    error_per_update: Any
    margin_ptr: Any
    """A pointer to the margin in the model's dtype, or `tl.constexpr(None)`."""


@jit
def get_block_visits(visits: VisitArrays, slot: tl.tensor) -> VisitArrays:
    """Advance every pointer in `visits` to the block in `slot`."""
    offset = slot.to(tl.int64) * BLOCK_SIZE
    return VisitArrays(
        visits.row_indices + offset,
        visits.labels + offset,
        visits.step_sizes + offset,
        visits.epochs + offset,
        visits.norms + offset,
        visits.update_norms + offset,
    )


@jit
def get_gram_ptr(workspace: Workspace, slot: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Return a pointer to the Gram entries of `tile`, for the block in `slot`."""
    n_earlier_pairs = tile * (tile + 1) // 2
    return (
        workspace.gram
        + slot.to(tl.int64) * GRAM_SIZE
        + n_earlier_pairs * (TILE_SIZE * TILE_SIZE)
    )


@jit
def get_element_ptrs(matrix: Matrix, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return pointers, by 64-bit arithmetic. `rows` and `columns` are broadcast."""
    row_ptrs = matrix.base_ptr + rows.to(tl.int64) * matrix.row_stride
    return row_ptrs + columns.to(tl.int64) * matrix.column_stride


@jit
def load_features(
    matrix: Matrix, rows: tl.tensor, columns: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Load elements as `DTYPE` and standardize them. Columns past the last are 0."""
    values = tl.load(
        get_element_ptrs(matrix, rows, columns), columns < matrix.width, other=0
    )
    if values.dtype.is_bf16():
        values = values.to(tl.float32)
    values = values.to(DTYPE)
    if matrix.scaling_ptr is not None:
        shift_ptrs, mask = matrix.scaling_ptr + columns, columns < matrix.width
        values -= tl.load(shift_ptrs, mask, other=0)
        values *= tl.load(shift_ptrs + matrix.width, mask, other=0)
    return values


@jit
def load_biases(parameters: Matrix, classes: tl.tensor) -> tl.tensor:
    return tl.load(get_element_ptrs(parameters, classes, parameters.width))
