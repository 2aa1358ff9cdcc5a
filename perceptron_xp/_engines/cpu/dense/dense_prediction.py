"""Class indices and reference scores of dense rows, multithreaded for large inputs."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ...._core.weights import LinearModel
from ...._utils.array_api import BLOCK_ELEMENTS, Array, DType, HostArray, to_host
from ...._utils.parallel import WorkspacePool
from ... import numba_cache
from ..decision_rule import NO_CLASS, NOT_FINITE, make_empty_penalty
from ..error_bounds import compute_row_error_bounds
from ..simd import signatures
from ..simd.emitter import LANES
from ..simd.memory import STRIDED_ROWS_TYPE, as_bytes
from ..simd.signatures import FLOAT32_TYPE, INT64
from ..simd.vector import ALL_LANES, extract_lane
from . import reference_scores
from .kernel_weights import (
    KernelWeights,
    create_kernel_weights,
    make_weights_type,
    refresh_approximate_weights,
)
from .near_ties import NO_OUTLIER_FEATURES, find_outlier_features
from .ranking import rank_classes
from .reference_scores import decide_by_reference_score
from .tiles import (
    TileScratch,
    allocate_tile_scratch,
    allocate_tiles,
    load_row_norms,
    make_tile_scratch_type,
    pack_tile,
    score_tile,
    select_tile_rows,
)

_OUTLIER_CHECK_MIN_PRODUCTS = 2**21
_OUTLIER_CHECK_MIN_ROWS = 256
"""Below either minimum, checking for outlier features costs more than it saves."""


class PredictionWorkspace(NamedTuple):
    """One thread's weights and working memory for `_classify_rows`."""

    weights: KernelWeights
    norm_bound: np.float32
    scratch: TileScratch
    tile: HostArray


def _classify_rows(
    X: HostArray, workspace: PredictionWorkspace, output: HostArray
) -> bool:
    """Fill `output` with each row's class. Return False if a score is not finite."""
    (weights, norm_bound, scratch, tile), n_rows = workspace, len(X)
    for first in range(0, n_rows, LANES):
        select_tile_rows(scratch, first, n_rows)
        pack_tile(X, weights, scratch, tile, 0)
        score_tile(
            tile,
            (0, 0, weights.approximate.shape[1]),
            weights,
            scratch.scores,
            np.float32(0),
        )
        best_classes, score_gaps = rank_classes(
            scratch.scores, weights, (NO_CLASS, NO_CLASS)
        )
        norms, outlier_mask = load_row_norms(tile, 0)
        error_bounds = compute_row_error_bounds(weights.error_factor, norms, norm_bound)
        certain_mask = (score_gaps > error_bounds) & ~outlier_mask
        if certain_mask == ALL_LANES and first + LANES <= n_rows:
            for lane in range(LANES):
                output[first + lane] = extract_lane(best_classes, lane)
            continue
        for lane in range(min(LANES, n_rows - first)):
            best_class = int(extract_lane(best_classes, lane))
            if not (certain_mask >> lane) & 1:
                near_tie = lane, best_class, extract_lane(error_bounds, lane)
                best_class, _ = decide_by_reference_score(
                    X, first + lane, weights, scratch, near_tie, make_empty_penalty()
                )
                if best_class == NOT_FINITE:
                    return False
            output[first + lane] = best_class
    return True


def _initialize_weights(weights: KernelWeights) -> Any:
    """Compute the approximate weights, and return their norm bound."""
    return refresh_approximate_weights(weights, np.float32(0))[0]


@cache
def _compile_prediction_kernels(
    dtype: DType,
) -> tuple[Callable[..., Any], Callable[..., bool]]:
    """Return the compiled `_initialize_weights` and `_classify_rows`."""
    weights, output = make_weights_type(dtype), signatures.make_array_type(INT64, 1)
    workspace = PredictionWorkspace(
        weights,
        FLOAT32_TYPE,
        make_tile_scratch_type(dtype),
        signatures.make_vector_array_type(3),
    )
    classify_rows = numba_cache.compile_kernel(
        _classify_rows,
        STRIDED_ROWS_TYPE,
        signatures.make_namedtuple_type(workspace),
        output,
    )
    return numba_cache.compile_kernel(_initialize_weights, weights), classify_rows


def _create_prediction_workspaces(
    model: LinearModel, outlier_features: tuple[int, ...]
) -> WorkspacePool[PredictionWorkspace]:
    weights = (
        create_kernel_weights(model, outlier_features=outlier_features)
        if outlier_features
        else model.get_cached(create_kernel_weights, create_kernel_weights)
    )
    norm_bound = _compile_prediction_kernels(model.dtype)[0](weights)
    return WorkspacePool(
        lambda: PredictionWorkspace(
            weights,
            norm_bound,
            allocate_tile_scratch(weights),
            allocate_tiles(1, weights),
        )
    )


def fill_dense_output(X: Array, model: LinearModel, output: HostArray) -> None:
    """Fill `output` with class indices if it is 1-D, or reference scores if 2-D."""
    X, n_classes = to_host(X), model.n_classes
    workspaces: WorkspacePool[Any]
    if output.ndim == 2:
        kernel, cost_per_element = (
            reference_scores.compile_scoring_kernel(model.dtype),
            4 * n_classes + 48,
        )
        workspaces = model.get_cached(
            reference_scores, reference_scores.create_scoring_workspaces
        )
    else:
        kernel, cost_per_element = (
            _compile_prediction_kernels(model.dtype)[1],
            n_classes + 16,
        )
        checks_outliers = (
            len(X) > _OUTLIER_CHECK_MIN_ROWS
            and len(X) * model.size > _OUTLIER_CHECK_MIN_PRODUCTS
        )
        outlier_features = (
            find_outlier_features(X, model) if checks_outliers else NO_OUTLIER_FEATURES
        )
        workspaces = model.get_cached(
            (__name__, outlier_features),
            partial(_create_prediction_workspaces, outlier_features=outlier_features),
        )

    # Rows of another dtype are copied, so the block size bounds the memory.
    rows_per_block = LANES * max(1, BLOCK_ELEMENTS // (LANES * model.n_features))

    def fill_rows(workspace: Any, rows: slice) -> None:
        for start in range(rows.start, rows.stop, rows_per_block):
            block = slice(start, min(start + rows_per_block, rows.stop))
            if not kernel(as_bytes(X[block], model.dtype), workspace, output[block]):
                raise FloatingPointError

    workspaces.process_row_blocks(
        fill_rows, len(X), (model.n_features + LANES) * cost_per_element
    )
