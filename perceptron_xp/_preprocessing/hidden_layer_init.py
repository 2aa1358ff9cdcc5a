"""Initialization of a hidden layer's bins, codes and units from a sample of rows.

All matrix products here have integer operands, and so are exact with any BLAS.
"""

import numpy as np

from .._utils.array_api import DType, HostArray
from .hidden_layer import (
    BIAS_INPUTS,
    MAX_ACTIVATION,
    MAX_CODE,
    MAX_UNIT_INPUTS,
    MAX_UNIT_WEIGHT,
    N_BINS,
    compute_bin_coordinates,
)

_ROWS_PER_OUTLIER = 500
"""One row in this many is trimmed from each tail, before the range is widened."""
_CODES_PER_DEVIATION = 26
_N_NEIGHBORS, _N_CANDIDATES = 64, 8
_MAX_SPARSE_INPUTS = 8
_UNIT_TYPE_BOUNDARIES = 1 / 6, 2 / 6, 4 / 6
"""The cumulative fractions that separate the unit types of `sample_unit_weights`."""
_DEVIATION_SAMPLE_SIZE = 256


@np.errstate(all="ignore")
def fit_bin_edges(
    sample: HostArray, minimum: HostArray, maximum: HostArray
) -> HostArray:
    """Return `HiddenLayer.edges` for columns with the given `minimum` and `maximum`.

    The bins are limited to a range around most of a column's distinct values in
    `sample`, so that neither a long tail nor a sentinel such as −9999 compresses those
    into one bin. A column that is nearly constant in `sample` keeps its full range.
    """
    sorted_sample, n_trimmed = np.sort(sample, axis=0), len(sample) // _ROWS_PER_OUTLIER
    ranks = np.diff(sorted_sample, axis=0, prepend=sorted_sample[:1]) != 0
    ranks, columns = ranks.cumsum(axis=0, dtype=np.int16), np.arange(sample.shape[1])
    n_trimmed_ranks = (ranks[-1] + 1) // 10
    inner_rows = [
        (ranks >= rank).argmax(axis=0)
        for rank in (n_trimmed_ranks, ranks[-1] - n_trimmed_ranks)
    ]
    for low, high, widening in (
        (sorted_sample[n_trimmed], sorted_sample[-1 - n_trimmed], 0.25),
        (
            sorted_sample[inner_rows[0], columns],
            sorted_sample[inner_rows[1], columns],
            3,
        ),
    ):
        padding = np.where(low < high, (high / 2 - low / 2) * (2 * widening), np.inf)
        minimum, maximum = (
            np.maximum(low - padding, minimum),
            np.minimum(high + padding, maximum),
        )
    return make_uniform_bins(minimum, maximum, sample.dtype)


@np.errstate(all="ignore")
def make_uniform_bins(low: HostArray, high: HostArray, dtype: DType) -> HostArray:
    """Return `HiddenLayer.edges` for equal-width bins from `low` to `high`."""
    inverse_width = ((N_BINS - 0.5) / 2 / (high / 2 - low / 2)).astype(dtype)
    return np.array(
        [low, np.where(np.isfinite(inverse_width), inverse_width, 0)], dtype
    )


@np.errstate(all="ignore")
def fit_bin_codes(sample: HostArray, edges: HostArray) -> tuple[HostArray, HostArray]:
    """Return `HiddenLayer.codes`, and `sample` with each value replaced by its code.

    A code is the mean of a normalized rank and a clipped z-score, or ±1 in a two-valued
    column, multiplied by `_CODES_PER_DEVIATION` and rounded.
    """
    (n_rows, n_columns), bins = (
        sample.shape,
        compute_bin_coordinates(np, sample, edges).astype(np.intp),
    )
    flat_indices = bins + N_BINS * np.arange(n_columns)
    counts = np.bincount(flat_indices.ravel(), minlength=n_columns * N_BINS).reshape(
        n_columns, N_BINS
    )
    bin_indices = np.arange(N_BINS, dtype=np.float32)
    mean, deviation = (
        v[:, None].astype(np.float32) for v in (bins.mean(0), bins.std(0))
    )
    ranks = (2 * counts.cumsum(axis=1) - counts - n_rows).astype(np.float32) * (
        3**0.5 / n_rows
    )
    codes = (ranks + ((bin_indices - mean) / (deviation + 1)).clip(-3, 3)) / 2
    codes[~counts[:, 1:-1].any(axis=1)] = bin_indices * (2 / N_BINS) - 1
    codes = np.rint(codes * _CODES_PER_DEVIATION).clip(-MAX_CODE, MAX_CODE)
    return codes.astype(np.int8), codes.take(flat_indices)


@np.errstate(all="ignore")
def sample_unit_weights(
    rows: HostArray, labels: HostArray, n_units: int, rng: np.random.Generator
) -> HostArray:
    """Return `HiddenLayer.weights` for `n_units` units, from `rows` of bin codes.

    There are four types of unit. The first has a few random weights of ±1, and its
    hyperplane passes through a row. The others bisect a row and a nearby row of another
    class: on all columns, on a few columns in which the two differ most, or on those
    few columns with weights of ±1.
    """
    n_columns, importance = rows.shape[1], _compute_importance(rows, labels)
    first, second = (
        rows[row_indices]
        for row_indices in _sample_boundary_pairs(rows, labels, n_units, rng)
    )
    random_end, dense_end, sparse_end = (
        int(fraction * n_units) for fraction in _UNIT_TYPE_BOUNDARIES
    )
    second[:random_end] = first[:random_end]  # so that the midpoint is a training row
    weights = first - second
    weights[:random_end] = rng.choice([-1, 1], (random_end, n_columns))
    priorities = (
        abs(weights) * importance * rng.random((n_units, n_columns), np.float32)
    )
    n_extra_inputs = rng.integers(_MAX_SPARSE_INPUTS, size=n_units)
    n_extra_inputs[random_end:dense_end] = MAX_UNIT_INPUTS - 1
    thresholds = np.sort(priorities, axis=1)[
        np.arange(n_units), np.maximum(n_columns - 1 - n_extra_inputs, 0)
    ]
    weights *= priorities >= thresholds[:, None]
    weights[sparse_end:] = np.sign(weights[sparse_end:])
    weights[random_end:sparse_end] *= np.sqrt(importance)
    return _quantize_units(weights, (first + second) / 2, rows[:_DEVIATION_SAMPLE_SIZE])


def _compute_importance(rows: HostArray, labels: HostArray) -> HostArray:
    """Score each column by the separation of its class means, from about 0.2 to 1."""
    order = labels.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(labels[order], prepend=-1))
    class_sizes = np.diff(starts, append=len(rows))[:, None]
    means = np.add.reduceat(rows[order], starts) / class_sizes - rows.mean(axis=0)
    separation = np.sqrt((means * means * class_sizes).sum(axis=0))
    root = np.sqrt(separation / max(separation.max(), 1) + 0.1)
    return np.asarray(root * np.sqrt(root), np.float32)


def _sample_boundary_pairs(
    rows: HostArray, labels: HostArray, n_units: int, rng: np.random.Generator
) -> tuple[HostArray, HostArray]:
    """Return two index arrays: rows near a class boundary, and their partners.

    Each partner is a nearby row of another class.
    """
    candidates, neighbors = (
        rng.integers(len(rows), size=n) for n in (2 * n_units, _N_NEIGHBORS)
    )
    rows_float64 = rows.astype(np.float64)
    squared_norms = (rows_float64 * rows_float64).sum(axis=1)
    distances = (
        squared_norms[:, None]
        - 2 * (rows_float64 @ rows_float64[neighbors].T)
        + squared_norms[neighbors]
    )
    # Large penalties exclude duplicate rows (2^40) and the unwanted class (2^50).
    distances = np.where(distances > 0, distances, 2.0**40)
    is_same_class = labels[:, None] == labels[neighbors]
    other_class_distances = distances + is_same_class * 2.0**50
    ratios = other_class_distances.min(axis=1) / (
        distances + ~is_same_class * 2.0**50
    ).min(axis=1)
    keys = ratios[candidates] * rng.uniform(0.25, 2, len(candidates))
    first = candidates[np.sort(keys.argsort(kind="stable")[:n_units])]
    partners = rng.integers(len(rows), size=(n_units, _N_CANDIDATES))
    partner_distances = np.array(
        [
            ((rows_float64[first] - rows_float64[partner]) ** 2).sum(axis=1)
            for partner in partners.T
        ]
    ).T
    partner_distances += (labels[partners] == labels[first, None]) * 2.0**50
    return first, partners[np.arange(n_units), partner_distances.argmin(axis=1)]


def _quantize_units(
    weights: HostArray, points: HostArray, rows: HostArray
) -> HostArray:
    """Quantize `weights`, and add biases that put each hyperplane through its point.

    Each unit becomes integers times a power of two, scaled so that one standard
    deviation of its activation on `rows` is `MAX_ACTIVATION`.
    """
    max_abs = np.maximum(abs(weights).max(axis=1, keepdims=True), 2.0**-10)
    integers = np.rint(weights * (MAX_UNIT_WEIGHT / max_abs))
    deviation = np.maximum(
        (integers @ rows.T).std(axis=1, keepdims=True), MAX_UNIT_WEIGHT
    )
    fraction, exponent = np.frexp(MAX_ACTIVATION / deviation)
    integers = np.rint(integers * fraction)
    bias = -np.rint((integers * points).sum(axis=1, keepdims=True, dtype=np.float64))
    digits = np.sign(bias) * (abs(bias) // BIAS_INPUTS % BIAS_INPUTS[1])
    units = np.ldexp(np.hstack([integers, digits]), exponent)
    return np.ascontiguousarray(units.T, np.float32) + 0  # turns -0.0 into 0.0
