"""Temperature scaling with per-class offsets, and the resulting probabilities.

The logits are `gain * scores + offsets`, where `gain` is 1 / temperature. Newton's
method minimizes the log loss on the host, without BLAS, whose rounding depends on its
thread count. The Hessian's entries between offsets are dropped and its offset diagonal
is doubled instead, so an iteration costs O(n_rows · n_classes).
"""

from typing import NamedTuple

import numpy as np

from .._utils.array_api import Array, HostArray, get_array_context
from .class_order import ClassOrder

_MAX_ITERATIONS = 40
_TOLERANCE = 0.02
_MAX_NEWTON_STEPS = 0.7, 2.0
"""The maximum change per iteration in log(gain), and in each offset."""
_MIN_LOGIT_GAP = 0.05
"""The minimum mean gap to a row's largest logit, even for uninformative scores."""
_BALANCED_PRIOR_VARIANCE = 0.02
"""The prior variance of the offset of a class of average size."""
_HORIZON_ROWS = 2000
"""The maximum effective number of past rows in a stream's calibration."""

_MAX_COLUMN_MAJOR_CLASSES = 32
"""NumPy reduces slowly along rows this short, unless the array is column-major."""


class SeenRows(NamedTuple):
    """What a stream's calibration needs to recognize and handle a further epoch."""

    hashes: HostArray
    """The smallest int64 hashes of the rows so far, sorted: a uniform sample."""
    is_repeating: bool
    """Whether the latest rows in the sample's range had been seen before."""
    logit_gap: float
    """The mean gap to a row's largest logit, in the latest new rows. 0 if unknown."""


class Calibration(NamedTuple):
    """The fitted mapping from scores to logits."""

    temperature: float
    """The divisor that converts scores to logits."""
    offsets: HostArray | None = None
    """The float64 offset added to each class's bias, in score units."""
    precision: HostArray | None = None
    """The prior for `refine_calibration`, of length `2 + 2 * n_classes`: the weighted
    row count, the second derivative of the loss in log(gain), its mixed derivatives in
    log(gain) and each offset, and its second derivatives in each offset."""
    provides_probabilities: bool = True
    """False if the calibration only supplies `offsets` as a bias correction."""
    seen_rows: SeenRows | None = None

    def with_n_classes(self, n_classes: int) -> "Calibration":
        """Return a copy with zero offsets for new classes, and no `precision`."""
        offsets = self.offsets
        if offsets is not None:
            offsets = np.pad(offsets, (0, n_classes - len(offsets)))
        return self._replace(offsets=offsets, precision=None)


class CalibrationSample(NamedTuple):
    """The scores and labels of rows that the model was not trained on."""

    scores: HostArray
    """Shape (n_rows, n_classes)."""
    labels: HostArray
    """The true class index of each row."""
    weights: HostArray
    """The weight of each row, as an equivalent number of rows."""


@np.errstate(all="ignore")
def compute_calibration(sample: CalibrationSample, with_offsets: bool) -> Calibration:
    """Fit a temperature to `sample` and, if `with_offsets`, an offset per class.

    Offsets have a zero-mean Gaussian prior, whose variance grows as the size of a class
    departs from the mean size. Degenerate scores give a temperature of 1.
    """
    gaps, n_classes = _compute_score_gaps(sample.scores), sample.scores.shape[1]
    if not 0 < (mean_gap := -gaps.mean()) < np.inf:
        return Calibration(1.0)
    counts = np.bincount(sample.labels, sample.weights, n_classes) + 1
    variance = _BALANCED_PRIOR_VARIANCE + np.log(counts / counts.mean()) ** 2
    prior = np.concatenate([np.zeros(2 + n_classes), 1 / variance])
    return _minimize_log_loss(
        gaps, sample, 2 / mean_gap, np.zeros(n_classes), prior, with_offsets
    )


@np.errstate(all="ignore")
def refine_calibration(
    previous: Calibration, sample: CalibrationSample, with_offsets: bool
) -> Calibration:
    """Update `previous` with a new batch, exponentially discounting earlier rows."""
    gaps, n_classes = _compute_score_gaps(sample.scores), sample.scores.shape[1]
    if not 0 < -gaps.mean() < np.inf:
        return previous
    prior = (
        np.zeros(2 + 2 * n_classes)
        if previous.precision is None
        else previous.precision.copy()
    )
    horizon = min(_HORIZON_ROWS, 10 + prior[0] / 2)
    prior[1:] *= horizon / (horizon + len(sample.labels))
    prior[1] += 1
    prior[2 + n_classes :] = np.maximum(prior[2 + n_classes :], 4)
    offsets = (
        np.zeros(n_classes)
        if previous.offsets is None
        else previous.offsets / previous.temperature
    )
    return _minimize_log_loss(
        gaps, sample, 1 / previous.temperature, offsets, prior, with_offsets
    )


def compute_mean_gap(scores: HostArray) -> float:
    """Return the mean gap between a score and its row's largest."""
    return float(-_compute_score_gaps(scores).mean())


def _compute_score_gaps(scores: HostArray) -> HostArray:
    """Return each score minus its row's maximum, with shape (n_classes, n_rows)."""
    gaps = np.array(scores.T, np.float64, order="C")
    gaps -= gaps.max(axis=0)
    return gaps


def _minimize_log_loss(
    gaps: HostArray,
    sample: CalibrationSample,
    gain: float,
    offsets: HostArray,
    prior: HostArray,
    with_offsets: bool,
) -> Calibration:
    """Minimize the log loss under a Gaussian prior centered on `gain` and `offsets`.

    `prior` has the layout of `Calibration.precision`. `offsets` are in logit units.
    """
    (n_classes, n_rows), labels, weights = gaps.shape, sample.labels, sample.weights
    total_weight = float(weights.sum())
    # Label smoothing, as in Platt scaling. It decreases with the number of rows, and
    # keeps separable data from producing probabilities of 0 and 1.
    smoothing = n_classes / (n_classes - 1) / (prior[0] + total_weight + 2)
    target_gaps = (1 - smoothing) * gaps[
        labels, np.arange(n_rows)
    ] + smoothing * gaps.mean(axis=0)
    target_gap_sum = (target_gaps * weights).sum()
    target_counts = (1 - smoothing) * np.bincount(
        labels, weights, n_classes
    ) + smoothing * total_weight / n_classes
    prior_hessian = prior[1], prior[2 : 2 + n_classes], prior[2 + n_classes :]
    min_log_gain = -np.inf if prior[0] else np.log(_MIN_LOGIT_GAP / -gaps.mean() / gain)
    log_gain_delta, offset_deltas = 0.0, np.zeros(n_classes)
    for _ in range(_MAX_ITERATIONS):
        current_gain = gain * np.exp(log_gain_delta)
        probabilities = np.exp(current_gain * gaps + (offsets + offset_deltas)[:, None])
        probabilities /= probabilities.sum(axis=0)
        mean_gaps = (probabilities * gaps).sum(axis=0)
        centered_logits, soft_counts = (
            current_gain * (gaps - mean_gaps),
            probabilities * weights,
        )
        predicted_counts, weighted_logits = (
            soft_counts.sum(axis=1),
            soft_counts * centered_logits,
        )
        gain_hessian = prior_hessian[0] + (weighted_logits * centered_logits).sum()
        cross_hessian = prior_hessian[1] + weighted_logits.sum(axis=1)
        offset_hessian = prior_hessian[2] + 2 * (
            predicted_counts - (soft_counts * probabilities).sum(axis=1)
        )
        gain_gradient = current_gain * ((mean_gaps * weights).sum() - target_gap_sum)
        gain_gradient += (
            prior_hessian[0] * log_gain_delta + (prior_hessian[1] * offset_deltas).sum()
        )
        offset_gradient = (
            predicted_counts
            - target_counts
            + prior_hessian[1] * log_gain_delta
            + prior_hessian[2] * offset_deltas
        )
        # Eliminate the offsets (Schur complement), and solve for the gain first.
        ratios = cross_hessian / offset_hessian * with_offsets
        curvature = max(gain_hessian - (ratios * cross_hessian).sum(), 1e-9)
        gain_step = ((ratios * offset_gradient).sum() - gain_gradient) / curvature
        gain_step = max(
            min(gain_step, _MAX_NEWTON_STEPS[0]),
            -_MAX_NEWTON_STEPS[0],
            min_log_gain - log_gain_delta,
        )
        offset_steps = (
            -(offset_gradient + cross_hessian * gain_step)
            / offset_hessian
            * with_offsets
        )
        if not np.isfinite(step_norm := abs(offset_steps).max() + abs(gain_step)):
            return Calibration(1 / gain)
        log_gain_delta += gain_step
        offset_deltas += offset_steps.clip(-_MAX_NEWTON_STEPS[1], _MAX_NEWTON_STEPS[1])
        if step_norm < _TOLERANCE:
            break
    temperature = float(np.exp(-log_gain_delta) / gain)
    return Calibration(
        temperature,
        (offsets + offset_deltas) * temperature if with_offsets else None,
        np.concatenate(
            [[prior[0] + total_weight, gain_hessian], cross_hessian, offset_hessian]
        ),
    )


@np.errstate(under="ignore", over="ignore")
def compute_probabilities(
    scores: Array, temperature: float, class_order: ClassOrder, log: bool
) -> Array:
    """Return `softmax(scores / temperature)`, or its logarithm if `log` is true.

    A single positive temperature preserves the ranking of the classes.

    Returns
    -------
    array of shape (n_rows, n_classes)
        On the device of `scores`, with classes in sorted order. The predicted class has
        the strictly largest value, even when scores tie.
    """
    context = get_array_context(scores)
    xp, eps = context.xp, float(context.xp.finfo(scores.dtype).eps)
    if isinstance(scores, np.ndarray) and scores.shape[1] <= _MAX_COLUMN_MAJOR_CLASSES:
        scores = np.asfortranarray(scores)  # see _MAX_COLUMN_MAJOR_CLASSES
    logits = (scores - xp.max(scores, axis=1, keepdims=True)) / temperature
    exponentials = xp.exp(logits)
    normalizer = xp.sum(exponentials, axis=1, keepdims=True)
    row_max = -xp.log(normalizer) if log else 1 / normalizer
    result = logits + row_max if log else exponentials * row_max
    if int(xp.count_nonzero(result >= row_max)) > scores.shape[0]:
        # Some class ties with the predicted one, so lower it slightly.
        predicted = xp.argmax(scores, axis=1, keepdims=True)
        is_other_class = xp.arange(scores.shape[1], device=context.device) != predicted
        result = xp.where(
            is_other_class & (result >= row_max),
            row_max - 2 * eps * xp.abs(row_max),
            result,
        )
    result = class_order.to_sorted_order(result)
    return np.ascontiguousarray(result) if isinstance(result, np.ndarray) else result
