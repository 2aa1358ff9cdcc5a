"""`class_weight="auto"` and `"balanced"` for the minority of two classes.

With few rows of one class, the widest margin ignores it, and the weights then rank rows
by chance. With step sizes that balance the classes, the majority is learnt too slowly.
So training uses step sizes between the two. Bias offsets then restore the balance that
was requested.
"""

import math
from functools import partial

import numpy as np

from .._core.calibration import Calibration, CalibrationSample, compute_calibration
from .._core.moments import MinorityClass, StepSizeSums, TrainingStatistics
from .._core.weights import LinearModel
from .._engines import EnginePolicy
from .._engines.base import Targets, TrainingBatch
from .._utils.array_api import HostArray
from .dataset import Dataset, apply_to_selected_rows

_N_BINS, _BINS_PER_MARGIN = 1024, 16


def find_minority_class(
    totals: StepSizeSums, min_class_ratio: float, has_text_features: bool
) -> MinorityClass | None:
    """Return the class with 1/r of the other's rows, if r is `min_class_ratio` or more.

    Its factor makes its step sizes r^¾ times the other's, or √r with text features,
    which need more updates to be learnt. Rows of unequal weight count as fewer.
    """
    if not min(totals.squares) > 0:
        return None
    pairs = list(zip(totals.sums, totals.squares, strict=True))
    step_sizes = [square / total for total, square in pairs]
    n_rows = [total / size for total, size in zip(totals.sums, step_sizes, strict=True)]
    minority, majority = (0, 1) if n_rows[0] < n_rows[1] else (1, 0)
    if n_rows[majority] < min_class_ratio * n_rows[minority]:
        return None
    # A square root is correctly rounded on every platform, which a power is not.
    root = math.sqrt(n_rows[majority] / n_rows[minority])
    ratio = root * (1 if has_text_features else math.sqrt(root))
    return MinorityClass(minority, ratio * step_sizes[majority] / step_sizes[minority])


def reweight_minority_class(
    dataset: Dataset, statistics: TrainingStatistics | None
) -> Dataset:
    """Return `dataset` with the step sizes of any minority class multiplied."""
    if not (statistics and statistics.minority_class):
        return dataset
    return dataset.transform_batches(
        partial(_reweight_batch, statistics.minority_class)
    )


def fit_bias_correction(
    dataset: Dataset, policy: EnginePolicy, model: LinearModel, margin: float
) -> Calibration:
    """Fit the bias offsets that undo the reweighting, on the unweighted `dataset`."""
    bin_width = margin / _BINS_PER_MARGIN
    histograms = dataset.map_batches(partial(_bin_score_gaps, policy, model, bin_width))
    counts = np.sum(histograms, axis=0)
    (occupied,) = counts.nonzero()
    labels, bins = np.divmod(occupied, _N_BINS)
    scores = np.column_stack([0 * bins, (bins + 0.5 - _N_BINS // 2) * bin_width])
    weights = counts[occupied] * (dataset.size / counts.sum())
    calibration = compute_calibration(CalibrationSample(scores, labels, weights), True)
    return calibration._replace(provides_probabilities=False)


def _reweight_batch(minority: MinorityClass, batch: TrainingBatch) -> TrainingBatch:
    labels, step_sizes, row_indices = batch.targets
    factors = np.ones(2, step_sizes.dtype)
    factors[minority.class_index] = minority.factor
    with np.errstate(over="ignore"):
        step_sizes = step_sizes * factors[labels]
    return TrainingBatch(batch.X, Targets(labels, step_sizes, row_indices))


def _bin_score_gaps(
    policy: EnginePolicy, model: LinearModel, bin_width: float, batch: TrainingBatch
) -> HostArray:
    """For each class, sum the step sizes in each bin of score 1 minus score 0."""
    scores = apply_to_selected_rows("compute_scores", policy, model, batch)
    gaps = (scores[:, 1].astype(np.float64) - scores[:, 0]) / bin_width + _N_BINS // 2
    targets = batch.targets
    rows = slice(None) if targets.row_indices is None else targets.row_indices
    bins = gaps.clip(0, _N_BINS - 1).astype(np.intp) + _N_BINS * targets.labels[rows]
    step_sizes = targets.get_step_sizes(rows) if len(targets.step_sizes) > 1 else None
    return np.bincount(bins, step_sizes, 2 * _N_BINS)
