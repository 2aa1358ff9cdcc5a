"""The mini-batch rule's weight update: preconditioned steps, and their average.

The preconditioner is the inverse of the rows' second moments plus a ridge, as in the
second-order perceptron. LAPACK's result differs between builds, so it is computed here
from exact products.
"""

import math
from typing import NamedTuple

import numpy as np

from .._utils.array_api import Array, ArrayContext, HostArray
from .minibatch import (
    CODES_PER_STD,
    MAX_CODE,
    RAMP_LEVELS,
    UPDATE_UNIT,
    QuantizedWeights,
    get_weight_limit,
)

_RIDGE = 0.5
"""As a multiple of the features' mean square."""
_STEP_PER_ROW = 0.4
"""The change, in margins, that a row's update makes to its own score."""
_MAX_BATCH_STEP = 1.0
"""The limit on the sum of those over a batch, per square root of the class count."""
_MAX_MOMENTUM = 0.85
_FLOAT64_BITS = 53
_UPDATE_BITS = 22
"""A batch's sums are rounded to this many bits before they are preconditioned."""
_MAX_DIRECT_SIZE = 32
_MIN_UNIT = 2.0**-100
"""It keeps the unit of all-zero weights normal in float32."""


class Preconditioner(NamedTuple):
    """A symmetric matrix, as `codes * unit`."""

    codes: HostArray
    unit: float
    mean_squared_norm: float
    """That of the rows, once they are whitened by it."""


def fit_preconditioner(
    gram: HostArray, n_rows: int, fit_intercept: bool
) -> Preconditioner:
    """Return the preconditioner for rows whose codes have the Gram matrix `gram`."""
    width = len(gram)
    size = width if fit_intercept else width - 1
    moments = gram[:size, :size] * (1 / (n_rows * CODES_PER_STD**2))
    ridge = _RIDGE * (math.fsum(moments.diagonal()) / size or 1.0)
    moments[np.diag_indices(size)] += ridge
    factor = _invert_cholesky_factor(moments)
    inverse = np.zeros((width, width))
    inverse[:size, :size] = _multiply_rounded(factor.T, factor)
    squared_norm = max(1.0, size - ridge * math.fsum(inverse.diagonal()))
    n_bits = _FLOAT64_BITS - _UPDATE_BITS - width.bit_length()
    return Preconditioner(*_quantize_matrix(inverse, n_bits), squared_norm)


def _invert_cholesky_factor(matrix: HostArray) -> HostArray:
    """Return the lower triangular W for which WᵀW is the inverse of `matrix`."""
    size, half = len(matrix), len(matrix) // 2
    if size <= _MAX_DIRECT_SIZE:  # Gaussian elimination, in elementwise operations
        work = np.hstack([matrix, np.eye(size)])
        for j, pivot_row in enumerate(work):
            pivot_row /= math.sqrt(pivot_row[j])
            work[j + 1 :] -= pivot_row[j + 1 : size, None] * pivot_row
        return work[:, size:]
    factor = np.zeros((size, size))
    factor[:half, :half] = upper = _invert_cholesky_factor(matrix[:half, :half])
    coupling = _multiply_rounded(matrix[half:, :half], upper.T)
    schur_complement = matrix[half:, half:] - _multiply_rounded(coupling, coupling.T)
    factor[half:, half:] = lower = _invert_cholesky_factor(schur_complement)
    factor[half:, :half] = -_multiply_rounded(lower, _multiply_rounded(coupling, upper))
    return factor


def _multiply_rounded(left: HostArray, right: HostArray) -> HostArray:
    """Round the operands to as many bits as leave their product exact, and multiply."""
    n_bits = (_FLOAT64_BITS - len(right).bit_length()) // 2
    (left, left_unit), (right, right_unit) = (
        _quantize_matrix(m, n_bits) for m in (left, right)
    )
    product: HostArray = left @ right
    product *= left_unit * right_unit
    return product


def _quantize_matrix(values: HostArray, n_bits: int) -> tuple[HostArray, float]:
    """Return integers of magnitude at most 2^n_bits, and their unit."""
    unit = math.ldexp(max(values.max(), -values.min(), _MIN_UNIT), -n_bits)
    codes = values * (1 / unit)
    return np.rint(codes, out=codes), unit


class StepRule(NamedTuple):
    """The constants of a step, which is `size * preconditioned sums + momentum * the
    previous step`."""

    size: float
    momentum: float


def compute_step_rule(
    preconditioner: Preconditioner,
    batch_size: int,
    n_classes: int,
    relative_step_size: float,
) -> StepRule:
    """Return the step rule, for `relative_step_size` times the default step.

    Each row is meant to contribute a fixed step, as in the sequential rule. But too
    large a step for the whole batch overshoots. So that is limited, and momentum
    spreads the remainder over the following steps.
    """
    per_row = relative_step_size * _STEP_PER_ROW / preconditioner.mean_squared_norm
    limited = min(per_row, _MAX_BATCH_STEP * math.sqrt(n_classes) / batch_size)
    levels_per_code = RAMP_LEVELS / (UPDATE_UNIT * CODES_PER_STD**2)
    momentum = min(_MAX_MOMENTUM, 1 - limited / per_row)
    return StepRule(limited * levels_per_code * preconditioner.unit, momentum)


class MinibatchOptimizer:
    """The float64 weights of some classes, and their running average.

    No method waits for the device.

    Parameters
    ----------
    context : ArrayContext
        Where it computes. It must have float64.
    weights : NumPy array of shape (n_classes, n_features + 1)
        The initial weights, in levels per code.
    preconditioner : array of shape (n_features + 1, n_features + 1)
        `Preconditioner.codes`, in `context`.
    step_rule : StepRule
    batch_size : int
    """

    def __init__(
        self,
        context: ArrayContext,
        weights: HostArray,
        preconditioner: Array,
        step_rule: StepRule,
        batch_size: int,
    ) -> None:
        self._xp, self._preconditioner = context.xp, preconditioner
        self._weights = context.to_device(weights.copy())
        self._weighted_sum, self._total_weight = self._xp.zeros_like(self._weights), 0
        self._n_steps = 0
        max_sum = MAX_CODE * UPDATE_UNIT * batch_size
        self._sum_unit = 2.0 ** max(0, max_sum.bit_length() - _UPDATE_BITS)
        self._step_size = step_rule.size * self._sum_unit
        self._momentum, self._last_step = step_rule.momentum, 0.0
        n_features = weights.shape[1] - 1
        self._limit = get_weight_limit(n_features)
        self._feature_mask = context.to_device(np.append(np.ones(n_features), 0.0))

    def quantize_weights(self) -> QuantizedWeights:
        """Return the latest weights, with a unit for each class."""
        xp = self._xp
        codes = self._weights * self._feature_mask
        units = xp.max(xp.abs(codes), axis=1, keepdims=True) * (1 / self._limit)
        units += _MIN_UNIT
        codes *= 1 / units
        biases = self._weights[:, -1:] * CODES_PER_STD
        return QuantizedWeights(
            *(xp.astype(a, xp.float32) for a in (xp.round(codes), units, biases))
        )

    def apply_update(self, sums: Array) -> None:
        """Take one step, given these classes' rows of `BatchUpdate.sums`."""
        xp = self._xp
        rounded = xp.astype(sums, xp.float64)
        rounded *= 1 / self._sum_unit
        step = xp.round(rounded) @ self._preconditioner
        step *= self._step_size
        if self._momentum:
            step += self._last_step * self._momentum
            self._last_step = step
        self._weights += step
        # Step t counts t² times, so the average is of use after any number of steps.
        self._n_steps += 1
        self._weighted_sum += self._weights * self._n_steps**2
        self._total_weight += self._n_steps**2

    def compute_average(self) -> Array:
        """Return the average weights, after at least one step."""
        return self._weighted_sum * (1 / self._total_weight)
