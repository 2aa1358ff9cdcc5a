"""Keeping outliers and sentinel values out of the statistics and the updates.

A few extreme values dominate a column's variance, so that standardization maps all its
other values to one number. With a scale that fits those others, one update by an
extreme row would instead overwrite the column's weights. So `fit` trains on neither.
"""

from functools import partial

import numpy as np

from .._core.moments import EMPTY_MOMENTS
from .._core.scaling import ColumnStatistics
from .._engines import EnginePolicy
from .._engines.base import TrainingBatch
from .._utils.array_api import DType, HostArray
from .dataset import Dataset
from .row_sample import (
    compute_label_association,
    get_chance_association,
    iter_column_blocks,
    sample_columns,
)

_SAMPLE_ROWS, _MAX_COLUMNS = 512, 1024
_VALUES_PER_TAIL = 20
"""A column's central range omits one in this many values at each end."""
_FENCE_DISTANCE = 5.0
"""Outliers lie this many central ranges beyond the central range."""
_MIN_INFLATION = 4.0
"""The factor by which outliers must exceed the spread of a column's other values."""
_MAX_EXCLUDED_FRACTION = 0.2


def exclude_outliers(
    dataset: Dataset, policy: EnginePolicy, dtype: DType
) -> tuple[Dataset, ColumnStatistics]:
    """Return `dataset` without its rows with outliers, and the statistics of the rest.

    Most data has none, which its statistics or a sample show without another pass.
    """
    statistics = compute_column_statistics(dataset, policy, dtype)
    positions = _find_outlier_rows(dataset, statistics, dtype)
    if not len(positions):
        return dataset, statistics
    dataset = drop_rows(dataset, positions)
    return dataset, compute_column_statistics(dataset, policy, dtype)


def compute_column_statistics(
    dataset: Dataset, policy: EnginePolicy, dtype: DType
) -> ColumnStatistics:
    """Return the statistics of all selected rows, cast to `dtype`."""
    return ColumnStatistics(dataset.accumulate_moments(policy, dtype, EMPTY_MOMENTS))


def drop_rows(dataset: Dataset, positions: HostArray) -> Dataset:
    """Return `dataset` without the selected rows at `positions`."""
    rows = dataset.get_targets().get_row_indices()
    return dataset.select_rows(np.delete(rows, positions))


@np.errstate(all="ignore")
def _find_outlier_rows(
    dataset: Dataset, statistics: ColumnStatistics, dtype: DType
) -> HostArray:
    """Return the positions of the rows to exclude, possibly with repeats."""
    none = np.empty(0, np.int64)
    has_several_values = statistics.nonzero_min < statistics.nonzero_max
    (indices,) = (statistics.find_heavy_tailed_columns() & has_several_values).nonzero()
    if not len(indices):
        return none
    min_density = _VALUES_PER_TAIL / min(dataset.size, _SAMPLE_ROWS)
    indices = indices[statistics.density[indices] >= min_density][:_MAX_COLUMNS]
    if not len(indices):
        return none
    columns = statistics.columns[indices]
    values, labels = sample_columns(dataset, columns, dtype, _SAMPLE_ROWS)
    low, high = _compute_central_ranges(values, statistics.density[indices] < 0.5)
    width = high - low
    # About four standard deviations span a central range.
    is_inflated = (statistics.spread[indices] > _MIN_INFLATION * width / 4) & (
        width > 0
    )
    if not is_inflated.any():
        return none
    fences = np.array([low - _FENCE_DISTANCE * width, high + _FENCE_DISTANCE * width])
    central_values = values.clip(low, high)[:, is_inflated]
    find = partial(_find_outliers, columns[is_inflated], fences[:, is_inflated], dtype)
    parts = dataset.map_batches(find)
    starts = np.cumsum([0, *(size for size, _ in parts)])
    positions, outlier_columns = np.hstack(
        [np.add(pairs, [[starts[i]], [0]]) for i, (_, pairs) in enumerate(parts)]
    )
    if not len(positions):
        return none
    targets = dataset.get_targets()
    all_labels = targets.labels[targets.get_row_indices()]
    benefits = compute_label_association(central_values, labels)
    is_selected = _select_columns(benefits, all_labels, positions, outlier_columns)
    return np.asarray(positions[is_selected[outlier_columns]])


def _compute_central_ranges(
    values: HostArray, is_mostly_zero: HostArray
) -> tuple[HostArray, HostArray]:
    """Return each column's 5th and 95th percentile.

    For a mostly zero column, they are those of its nonzero values, extended to 0.
    """
    is_skipped = (values == 0) & is_mostly_zero
    ordered = np.sort(np.where(is_skipped, np.inf, values), axis=0).astype(np.float64)
    counts = len(values) - np.count_nonzero(is_skipped, axis=0)
    n_trimmed, columns = counts // _VALUES_PER_TAIL, np.arange(len(counts))
    low, high = ordered[n_trimmed, columns], ordered[counts - 1 - n_trimmed, columns]
    zero_or_nan = np.where(is_mostly_zero, 0, np.nan)
    return np.fmin(low, zero_or_nan), np.fmax(high, zero_or_nan)


def _find_outliers(
    columns: HostArray, fences: HostArray, dtype: DType, batch: TrainingBatch
) -> tuple[int, HostArray]:
    """Return the row count, and each outlier's position and index into `columns`."""
    pairs, start = [], 0
    for block in iter_column_blocks(batch, columns, dtype):
        positions, indices = ((block < fences[0]) | (block > fences[1])).nonzero()
        pairs.append(np.array([positions + start, indices]))
        start += len(block)
    return start, np.hstack(pairs)


def _select_columns(
    benefits: HostArray, labels: HostArray, positions: HostArray, columns: HostArray
) -> HostArray:
    """Return a mask of the columns whose outliers are worth excluding.

    Once a column's scale fits its central values, that column alone decides the
    prediction for a row with an outlier. So the `benefits`, which are the central
    values' associations with the label, must outweigh both the fraction of such rows
    and what being an outlier says about the label, as with fraudulent amounts.
    """
    n_rows, n_columns, class_counts = len(labels), len(benefits), np.bincount(labels)
    counts = np.bincount(columns, minlength=n_columns)
    pairs, pair_counts = np.unique(
        labels[positions].astype(np.int64) * n_columns + columns, return_counts=True
    )
    terms = pair_counts**2 / class_counts[pairs // n_columns]
    fractions = counts / n_rows
    between = np.bincount(pairs % n_columns, terms, n_columns) - counts * fractions
    costs = fractions + between / np.maximum(counts * (1 - fractions), 1)
    allowance = get_chance_association(class_counts) + 1 / _SAMPLE_ROWS
    is_selected = costs < np.minimum(benefits + allowance, 1)
    order = counts.argsort(kind="stable")
    totals = (counts * is_selected)[order].cumsum()
    is_selected[order] &= totals <= _MAX_EXCLUDED_FRACTION * n_rows
    return np.asarray(is_selected)
