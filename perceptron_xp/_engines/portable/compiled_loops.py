"""Compile `loops.py` with Numba. No other module of this engine imports Numba.

The vectorized helpers at the end of `loops.py` are overloaded here with scalar loops.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from ..._utils.array_api import HostArray
from .. import numba_cache
from . import loops
from .loops import SAFE_MAGNITUDE, DenseBlock, DenseWeights, LoopSettings, SparseRows

numba_cache.register_inline(loops.round_to_dtype)
numba_cache.register_inline(loops.resolve_near_tie)


@numba_cache.register_overload(loops.iter_indices)
def _iter_indices(start: int, stop: int) -> range:
    # A provably non-negative index lets LLVM drop Numba's wraparound check.
    return range(start if start > 0 else 0, stop)


@numba_cache.register_overload(loops.find_possible_mistake)
def _find_possible_mistake(
    scores: HostArray,
    labels: HostArray,
    norms: HostArray,
    settings: LoopSettings,
    max_norm_bound: float,
    start: int,
) -> int:
    for row in loops.iter_indices(start, len(labels)):
        magnitude, n_candidates = norms[row] * max_norm_bound, 0
        min_gap = settings.gap_factor * magnitude + settings.margin
        cutoff = np.float32(scores[row, labels[row]] - min_gap)
        for c in range(scores.shape[1]):
            n_candidates += scores[row, c] >= cutoff
        if n_candidates != 1 or not magnitude < SAFE_MAGNITUDE:
            return int(row)
    return len(labels)


@numba_cache.register_overload(loops.find_top_class)
def _find_top_class(scores: HostArray, tolerance: float) -> tuple[int, int]:
    best_class, best_score, n_candidates = 0, scores[0], 0
    for c in range(len(scores)):
        if scores[c] > best_score:
            best_class, best_score = c, scores[c]
    for c in range(len(scores)):
        n_candidates += scores[c] >= best_score - tolerance
    return best_class, n_candidates


@numba_cache.register_overload(loops.is_finite)
def _is_finite(scores: HostArray) -> bool:
    all_finite = True
    for c in range(len(scores)):
        all_finite &= scores[c] - scores[c] == 0
    return all_finite


@cache
def compile_loop(is_sparse: bool) -> Callable[..., Any]:
    """Compile one loop, or load it from the disk cache.

    Returns
    -------
    callable
        `loops.scan_sparse_rows` if `is_sparse`, and otherwise `loops.scan_block`. It
        does not check the types of its arguments.
    """
    int64, float64, boolean = types.int64, types.float64, types.boolean
    indices, vector, matrix = int64[::1], float64[::1], float64[:, ::1]
    matrix32 = types.float32[:, ::1]
    settings = types.NamedTuple(
        [boolean, boolean, boolean, float64, float64], LoopSettings
    )
    if is_sparse:
        rows = types.NamedTuple([indices, vector, indices, indices], SparseRows)
        leading_types = rows, indices, vector, matrix, matrix, settings, int64
        return numba_cache.compile_kernel(
            loops.scan_sparse_rows, *leading_types, matrix, indices, matrix
        )
    block = types.NamedTuple(
        [matrix32, vector, matrix32, indices, vector, indices], DenseBlock
    )
    weights = types.NamedTuple(
        [matrix, matrix32, matrix, vector, matrix, matrix], DenseWeights
    )
    return numba_cache.compile_kernel(
        loops.scan_block,
        block,
        matrix,
        matrix32,
        weights,
        settings,
        float64,
        int64,
        vector,
    )
