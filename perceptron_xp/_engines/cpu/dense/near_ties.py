"""Limiting the cost of near-ties, by the choice of tile format and of features.

The trained model is the same whatever is chosen here.

int16 tiles save time on every tile, but cause more near-ties. How many more depends on
the data, so the kernel accumulates their cost in excess of the savings
(`NearTieBudget`), and training continues in float32 if that reaches 1.

An outlier feature is nearly always zero, and otherwise very large. Its weights dominate
the norm, and so would inflate the error bound of every row, though they add nothing to
most rows' scores. So approximate scores exclude such features, and the few rows in
which one is nonzero are decided by the reference score.
"""

import math
from typing import NamedTuple

import numpy as np

from ...._core.weights import LinearModel
from ...._utils.array_api import HostArray
from ..error_bounds import INT16_MAX_FEATURES, MAX_OUTLIER_FEATURES
from ..simd.emitter import LANES
from . import intrinsics

CPU_CACHE_BYTES = 2**24
"""Data up to this size is assumed to stay in the processor's cache."""
_TIES_PER_OUTLIER_CHECK = 2000
_MIN_CYCLES_SAVED = 32
"""The saving for each tile below which int16 is not tried."""


class NearTieBudget(NamedTuple):
    """Times, as fractions of the excess cost at which the trainer changes its tiles."""

    cost_per_tie: float
    saving_per_tile: float
    """Subtracted from the accumulated cost for each tile that is scanned."""


def make_float32_budget(multiplier: int) -> NearTieBudget:
    """Return the budget for float32 tiles, scaled up by `multiplier`.

    It lasts while fewer than half the tiles have a near-tie. When it is exhausted, the
    trainer checks for outlier features.
    """
    return NearTieBudget(
        1 / (_TIES_PER_OUTLIER_CHECK * multiplier),
        0.5 / (_TIES_PER_OUTLIER_CHECK * multiplier),
    )


def estimate_int16_budget(
    n_rows: int, n_features: int, n_classes: int, caches_tiles: bool
) -> NearTieBudget | None:
    """Return the budget for int16 tiles, or None if they are unlikely to be faster.

    Estimates are in cycles, from an AVX-512 processor. Only their ratios matter.
    """
    # Near-ties increase with n_features, and only a large n_classes compensates.
    if not intrinsics.HAS_INT16_MULTIPLY_ADD or not LANES <= n_features <= min(
        1024 + 64 * n_classes, INT16_MAX_FEATURES
    ):
        return None
    float32_bytes = 4 * n_rows * n_features
    exceeds_cpu_cache = caches_tiles and float32_bytes > CPU_CACHE_BYTES
    # Cached int16 tiles are half as many bytes to read. Uncached ones pack slower.
    memory_saving = 3 if exceeds_cpu_cache else 0.6 if float32_bytes > 2**16 else 0.2
    cycles_saved = n_features * (
        (1 if n_classes == 2 else n_classes) / 4
        + (memory_saving if caches_tiles else -0.6)
    )
    if cycles_saved < _MIN_CYCLES_SAVED:
        return None
    tie_cycles = n_classes + (
        600 + 2 * n_features if exceeds_cpu_cache else 350 + n_features
    )
    # The first rows tie often, and a change of format discards the packed tiles.
    max_excess_cycles = 200 * tie_cycles + n_rows * n_features / 8

    return NearTieBudget(
        tie_cycles / max_excess_cycles, cycles_saved / max_excess_cycles
    )


NO_OUTLIER_FEATURES: tuple[int, ...] = ()
_OUTLIER_WEIGHT_RATIO = 8
"""A weight is large if it exceeds this multiple of the norm of a class whose weights
all have the median magnitude."""
_MAX_OUTLIER_ROW_FRACTION = 0.3
"""The maximum fraction of rows with a nonzero outlier feature."""
_SAMPLE_FRACTIONS = np.arange(128) * ((5**0.5 - 1) / 2) % 1
"""Relative row positions. Golden-ratio steps do not alias with periodic data."""


def find_outlier_features(X: HostArray, model: LinearModel) -> tuple[int, ...]:
    """Return the features to exclude from approximate scores, from a sample of `X`.

    A model that standardizes its input has none.
    """
    if model.scaling or not len(
        candidates := model.get_cached(__name__, _find_large_weight_features)
    ):
        return NO_OUTLIER_FEATURES
    sample = X[(_SAMPLE_FRACTIONS * len(X)).astype(np.int64)[:, None], candidates]
    is_nonzero = sample != 0
    is_rare = is_nonzero.mean(axis=0) <= _MAX_OUTLIER_ROW_FRACTION
    if is_nonzero[:, is_rare].any(axis=1).mean() > _MAX_OUTLIER_ROW_FRACTION:
        return NO_OUTLIER_FEATURES
    return tuple(candidates[is_rare].tolist())


@np.errstate(all="ignore")
def _find_large_weight_features(model: LinearModel) -> HostArray:
    """Return the sorted indices of up to MAX_OUTLIER_FEATURES with large weights."""
    magnitudes = np.maximum(model.parameters.max(axis=1), -model.parameters.min(axis=1))
    nonzero = magnitudes[magnitudes > 0]
    if not len(nonzero):
        return np.empty(0, np.int64)
    median = np.partition(nonzero, middle := (len(nonzero) - 1) // 2)[middle]
    large = np.flatnonzero(
        magnitudes[:-1] > _OUTLIER_WEIGHT_RATIO * math.sqrt(len(nonzero)) * median
    )
    return np.sort(large[np.argsort(magnitudes[large])[-MAX_OUTLIER_FEATURES:]])
