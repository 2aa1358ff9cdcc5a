"""The mini-batch rule: its integer formats, its batches, and what engines compute.

Every matrix product has integer operands, and a sum that its dtype holds exactly. So
the result doesn't depend on the summation order, the BLAS or TF32. All else is
elementwise IEEE arithmetic. docs/algorithm.md defines the rule, and proves the bounds.

Arrays are class-major. A row of codes has one more element than the model has features:
a constant, whose weight is the bias.
"""

from typing import NamedTuple

import numpy as np

from .._utils.array_api import Array, HostArray

CODES_PER_STD = 16
"""The code of a standardized value of 1, and so also of the constant feature."""
MAX_CODE = 127
RAMP_LEVELS = 15
"""Scores are in levels. Classes within this many of the best score are candidates."""
UPDATE_UNIT = 64
"""The multiple of a row that its class gains, and that the candidates lose in all."""
SHARE_BITS = 17
"""The fraction bits of the factor that turns squared levels into shares."""

FLOAT32_EXACT_LIMIT = 2**24
"""float32 holds every integer up to this."""
MAX_BATCH_SIZE = 2**18
"""MAX_CODE × UPDATE_UNIT times this many rows is less than 2³¹."""
MAX_CLASSES = 2**16
"""RAMP_LEVELS² times this many classes is less than FLOAT32_EXACT_LIMIT."""
MAX_FEATURES = 2**13 - 1
"""The limit of the preconditioner, whose cost is cubic in the features."""
SAMPLE_SIZE = 2**13
"""The rows from which the statistics and the preconditioner are computed."""

_MIN_STEPS_PER_EPOCH = 32


class QuantizedWeights(NamedTuple):
    """A row's scores are `(codes @ row_codes) * units + biases`, in float32."""

    codes: Array
    """(n_classes, n_features + 1) integers, in float32. The last column is zero."""
    units: Array
    """(n_classes, 1)"""
    biases: Array
    """(n_classes, 1)"""


class BatchUpdate(NamedTuple):
    """The sums over the rows of one mini-batch, in int32."""

    sums: Array
    """(n_classes, n_features + 1): each row's codes times its update coefficients."""
    counts: Array
    """The rows with an update, and a count that is 0 unless a value wasn't finite."""


def get_weight_limit(n_features: int) -> int:
    """Return the largest weight code for which every score's sum is exact."""
    return min(MAX_CODE, FLOAT32_EXACT_LIMIT // (MAX_CODE * n_features))


def count_steps(n_rows: int) -> int:
    """Return the number of mini-batches in an epoch."""
    return max(min(n_rows, _MIN_STEPS_PER_EPOCH), -(-n_rows // MAX_BATCH_SIZE))


def draw_batches(
    n_rows: int, n_batches: int, bit_generator: "np.random.PCG64", n_drawn: int
) -> HostArray:
    """Split `range(n_rows)` into random batches, and return the first `n_drawn`.

    Each run of `n_batches` rows gives one row to each batch, by a random rotation. So
    a batch is increasing, and stratified whatever the rows are sorted by. If the last
    run is incomplete, it is moved back to overlap the one before.
    """
    starts = np.minimum(np.arange(0, n_rows, n_batches), n_rows - n_batches)
    rotations = bit_generator.random_raw(len(starts)) % np.uint64(n_batches)
    offsets = np.tile(np.arange(n_batches), 2)
    windows = np.lib.stride_tricks.sliding_window_view(offsets, n_batches)[:n_drawn]
    batches = windows.take(rotations.view(np.int64), axis=1)
    batches += starts
    if n_rows % n_batches:
        batches[:, -2:].sort(axis=1)
    return batches


def resample_by_weight(
    weights: HostArray, bit_generator: "np.random.PCG64"
) -> HostArray:
    """Return as many increasing indices as `weights`, each in proportion to its own.

    This is systematic resampling: a count is its expected value, rounded up or down.
    """
    bounds = np.cumsum(weights, dtype=np.float64)
    phase = (int(bit_generator.random_raw()) >> 11) * 2.0**-53
    points = (np.arange(len(bounds)) + phase) * (bounds[-1] / len(bounds))
    return np.asarray(bounds[:-1].searchsorted(points, side="right"))
