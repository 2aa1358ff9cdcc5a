"""How a model's statistics track a stream.

Each window of rows proposes a scaling, and a column adopts it only if its current one
fits badly. Its weights then stay as they are, as weights of the standardized column.
That is correct for a change of units, and harmless for a timestamp. All decisions
depend only on the rows' values and count, so they are the same on every backend.
"""

import math
from functools import partial

import numpy as np

from .._config import TrainingConfig
from .._core.moments import TrainingStatistics
from .._core.scaling import ColumnStatistics, Scaling, make_scaling
from .._core.sparse_weights import SparseLinearModel
from .._core.stream_state import MAX_WINDOW_SIZE, BufferedBatch, StreamState
from .._core.weights import LinearModel
from .._engines import EnginePolicy
from .._engines.base import Targets, TrainingBatch
from .._fitted_model import TrainingState
from .._utils.array_api import DType, HostArray, is_sparse, take_rows, to_host
from .class_weight import reweight_minority_class
from .dataset import Dataset
from .moments import flush_pending_batches
from .negligible_columns import find_negligible_columns
from .outliers import drop_rows
from .row_sample import iter_column_blocks
from .statistics import compute_effective_weight

HORIZON_ROWS = 2048
"""The number of rows over which the margin's statistics are averaged."""
_WINDOW_SIZE_AFTER_CHANGE = 16
"""The rows of the first window after a change. Each further one has twice as many."""
_MAX_BUFFERED_ROW_ELEMENTS = 2**11
"""Longer rows aren't buffered, as their moments cost more than a call's overhead."""

_PROVISIONAL_TOLERANCE = 1.25
"""The factor by which a column's scaling may be off if it rests on few rows."""
_TOLERANCE = 4.0
"""The same for any other column."""
_VARIANCE_DROP_TOLERANCE = 64.0
"""The same for a column whose spread has dropped, but not its magnitude."""
_SAMPLING_ALLOWANCE = 8.0
"""Added to each tolerance, divided by the column's count of non-zero values."""
_MAX_CHANCE_CHANGES = 8
"""More columns than this don't change together by chance."""
_MIN_ROWS_FOR_EVIDENCE = 32
"""Fewer rows show neither what a spike is, nor whether a tiny column matters."""
_MAX_SPIKE_FRACTION = 0.1
"""If more of a batch's rows are far out of range, their columns have changed."""


@np.errstate(all="ignore")
def update_statistics(
    dataset: Dataset,
    state: TrainingState,
    stream: StreamState,
    config: TrainingConfig,
    policy: EnginePolicy,
) -> tuple[Dataset, TrainingState, StreamState]:
    """Add `dataset` to the current window, and revise the statistics if that ends.

    A window ends when it is full, or at once at values that are far out of range.
    Isolated rows with such values are spikes instead. They are left out of the window,
    and have smaller step sizes in the returned dataset.
    """
    assert state.statistics is not None
    model, limit = state.weights.model, _get_outlier_limit(state.statistics)
    next_stream, window = _extend_window(dataset, state, stream, policy)
    if window is None:
        return dataset, state, next_stream
    exceeded = _select_exceeded_columns(window, model.scaling, limit)
    if exceeded is None or stream.n_previous_rows < _MIN_ROWS_FOR_EVIDENCE:
        return dataset, *_close_window(dataset, state, next_stream, config, window)
    measure = partial(_compute_max_deviations, exceeded)
    (spikes,) = (np.concatenate(dataset.map_batches(measure)) > limit).nonzero()
    is_rare = len(spikes) <= _MAX_SPIKE_FRACTION * dataset.size
    if not is_rare and (len(spikes) > 1 or stream.window_size <= stream.n_rows + 1):
        return dataset, *_close_window(dataset, state, next_stream, config, window)
    if is_rare:
        inliers = drop_rows(dataset, spikes)
        stream, window = _extend_window(inliers, state, stream, policy)
        if window is not None:
            state, stream = _close_window(inliers, state, stream, config, window)
    else:  # too few rows to tell, so the next batch ends the window, and decides
        stream = stream._replace(window_size=stream.n_rows + 1)
    dataset = dataset.transform_batches(partial(_damp_spikes, exceeded, limit))
    return dataset, state, stream


def _get_outlier_limit(statistics: TrainingStatistics) -> float:
    """Return the standardized magnitude above which a value is far out of range."""
    return math.sqrt(16 * statistics.mean_squared_norm + 100)


def _select_exceeded_columns(
    window: ColumnStatistics, scaling: Scaling | None, limit: float
) -> Scaling | None:
    """Return the scaling of the dense columns that exceed `limit`, if any do."""
    shift, scale = _gather_scaling(scaling, window.columns)
    minima, maxima = window.compute_extremes() / window.prescale
    exceeds = np.maximum(maxima - shift, shift - minima) * scale > limit
    exceeds &= window.density >= 0.5
    if not exceeds.any():
        return None
    return Scaling(window.columns[exceeds], shift[exceeds], scale[exceeds])


@np.errstate(all="ignore")
def _compute_max_deviations(scaling: Scaling, batch: TrainingBatch) -> HostArray:
    """Return each selected row's largest standardized magnitude in `scaling`."""
    columns, shift, scale = scaling
    blocks = iter_column_blocks(batch, columns, batch.targets.step_sizes.dtype)
    return np.concatenate([abs((rows - shift) * scale).max(axis=1) for rows in blocks])


def _damp_spikes(scaling: Scaling, limit: float, batch: TrainingBatch) -> TrainingBatch:
    """Shrink the step size of each spike, so that its update is an ordinary row's."""
    targets, deviations = batch.targets, _compute_max_deviations(scaling, batch)
    step_sizes = targets.get_step_sizes(slice(None)).copy()
    step_sizes[targets.get_row_indices()] /= np.where(deviations > limit, deviations, 1)
    return TrainingBatch(
        batch.X, Targets(targets.labels, step_sizes, targets.row_indices)
    )


def _extend_window(
    dataset: Dataset, state: TrainingState, stream: StreamState, policy: EnginePolicy
) -> tuple[StreamState, ColumnStatistics | None]:
    """Return `stream` with `dataset` added, and the window's statistics if it ends."""
    assert state.statistics is not None
    dataset = reweight_minority_class(dataset, state.statistics)
    model, n_rows = state.weights.model, stream.n_rows + dataset.size
    window_ends, pending = n_rows >= stream.window_size, stream.pending_batches
    if not window_ends:
        batches = dataset.map_batches(partial(_buffer_batch, model.dtype))
        limit = _get_outlier_limit(state.statistics)
        window_ends = any(_has_outlier(b, model.scaling, limit) for b in batches)
        pending = (*pending, *batches)
    stream = stream._replace(n_rows=n_rows, pending_batches=pending)
    if window_ends or _has_long_rows(pending[-1]):
        stream = flush_pending_batches(stream, policy, model)
    if not window_ends:
        return stream, None
    moments = stream.moments
    if moments.n_rows < n_rows:
        moments = dataset.accumulate_moments(policy, model.dtype, moments)
    return stream, ColumnStatistics(moments)


def _buffer_batch(dtype: DType, batch: TrainingBatch) -> BufferedBatch:
    X, (_, step_sizes, rows) = batch.X, batch.targets
    if rows is not None:
        X, step_sizes = take_rows(X, rows), batch.targets.get_step_sizes(rows)
    step_sizes = step_sizes.repeat(X.shape[0] // len(step_sizes))
    if not is_sparse(X):
        return BufferedBatch(step_sizes, to_host(X).astype(dtype))
    row_lengths = X.indptr[1:] - X.indptr[:-1]
    return BufferedBatch(
        step_sizes, X.data.astype(dtype), X.indices.copy(), row_lengths
    )


def _has_long_rows(batch: BufferedBatch) -> bool:
    return batch.values.size > _MAX_BUFFERED_ROW_ELEMENTS * len(batch.step_sizes)


def _has_outlier(batch: BufferedBatch, scaling: Scaling | None, limit: float) -> bool:
    """Return whether a non-zero value exceeds `limit` once it is standardized."""
    values = batch.values
    if scaling is not None and batch.columns is None:
        values = scaling.transform_rows(values)
    elif scaling is not None and batch.columns is not None:
        shift, scale = scaling.gather_columns(batch.columns)
        values = (values - shift) * scale
    is_outlier = abs(values) > limit
    return bool(np.count_nonzero(is_outlier) and batch.values[is_outlier].any())


def _close_window(
    dataset: Dataset,
    state: TrainingState,
    stream: StreamState,
    config: TrainingConfig,
    window: ColumnStatistics,
) -> tuple[TrainingState, StreamState]:
    """Return `state` with the statistics that a window gives, and the next window.

    `dataset` is the window's last batch.
    """
    moments = window.moments
    weights, statistics, n_rows = state.weights, state.statistics, moments.n_rows
    assert statistics is not None
    model, provisional = weights.model, stream.provisional_columns
    scaling, changed = model.scaling, np.empty(0, int)
    if config.standardize:
        is_negligible = window.find_tiny_columns()
        # Without evidence, a new stream standardizes a tiny column like any other.
        is_negligible &= (
            dataset.size >= _MIN_ROWS_FOR_EVIDENCE or provisional is not None
        )
        if is_negligible.any():
            is_negligible &= _gather_scaling(scaling, window.columns)[1] == 1
            is_negligible = find_negligible_columns(
                dataset, window, is_negligible, model.dtype
            )
        scaling, changed = _revise_scaling(
            window, is_negligible, model, provisional, config.fit_intercept
        )
    shift, scale = _gather_scaling(scaling, window.columns)
    squared_norm = window.compute_mean_squared_norm(shift, scale)
    n_total_rows = stream.n_previous_rows + n_rows
    retention = 1 - n_rows / min(n_total_rows, HORIZON_ROWS + n_rows)
    if scaling is model.scaling:
        squared_norm += retention * (statistics.mean_squared_norm - squared_norm)
    else:
        weights = weights.with_scaling(scaling)
    sample_weight = compute_effective_weight(moments, config, model.dtype)
    sample_weight += retention * (statistics.effective_sample_weight - sample_weight)
    statistics = statistics._replace(
        mean_squared_norm=squared_norm, effective_sample_weight=sample_weight
    )

    window_size = min(MAX_WINDOW_SIZE, max(stream.window_size, 2 * n_rows))
    # A timestamp changes in every window, which is no reason to keep them short.
    if provisional is not None and not np.isin(changed, provisional).all():
        window_size = _WINDOW_SIZE_AFTER_CHANGE
    if n_rows >= MAX_WINDOW_SIZE:
        provisional = np.empty(0, np.int64)
    if provisional is not None:
        provisional = np.union1d(provisional, changed)
    next_stream = StreamState(
        n_total_rows,
        window_size,
        provisional,
        stream.drift_state,
        stream.rows_until_check,
    )
    return state._replace(weights=weights, statistics=statistics), next_stream


def _revise_scaling(
    window: ColumnStatistics,
    is_negligible: HostArray,
    model: LinearModel,
    provisional: HostArray | None,
    with_centering: bool,
) -> tuple[Scaling | None, HostArray]:
    """Return the scaling from now on, and the columns whose old one was far off.

    `provisional` lists the columns whose scaling rests on few rows. None means all.
    """
    old, columns, dtype = model.scaling, window.columns, model.dtype
    n_rows = window.moments.n_rows
    new_shift, new_scale, is_constant, _ = window.propose_scaling(dtype, with_centering)
    shift, scale = _gather_scaling(old, columns)
    growth, displacement = scale / new_scale, abs(new_shift - shift) * scale
    is_provisional = np.True_ if provisional is None else np.isin(columns, provisional)
    # Rows of one class vary less than all rows do, so the magnitude of a column that
    # is not provisional has to drop as well.
    magnitude_drop = np.hypot(shift, 1 / scale) / np.hypot(new_shift, 1 / new_scale)
    shrinkage = np.where(
        is_provisional,
        1 / growth,
        magnitude_drop + _TOLERANCE / _VARIANCE_DROP_TOLERANCE / growth,
    )
    scale_error = np.where(is_constant, 0, np.maximum(growth, shrinkage))
    error = np.maximum(1 + displacement, scale_error)
    error -= _SAMPLING_ALLOWANCE / window.nonzero_count
    error[is_negligible] = 0
    adopts = error > np.where(is_provisional, _PROVISIONAL_TOLERANCE, _TOLERANCE)
    changed = columns[error > _TOLERANCE]
    revisions = [Scaling(columns[adopts], new_shift[adopts], new_scale[adopts])]
    if old is not None:
        # A shifted column that is now all zeros would stay far from zero.
        is_far = abs(old.shift) * old.scale > _TOLERANCE + _SAMPLING_ALLOWANCE / n_rows
        shifted = old.columns[old.shift != 0 if provisional is None else is_far]
        revisions.append(_make_unshifted(np.setdiff1d(shifted, columns), 1.0, dtype))
    if len(changed) > max(_MAX_CHANCE_CHANGES, 0.9 * len(columns)):
        # All the units have changed, so also those of the columns yet to recur.
        flat_indices, _ = SparseLinearModel.from_model(model).get_entries()
        weighted = flat_indices // model.n_classes
        absent = np.setdiff1d(weighted[weighted < model.n_features], columns)
        scales = _gather_scaling(old, absent)[1] / np.median(growth)
        revisions.append(_make_unshifted(absent, scales, dtype))
    if not any(len(revision.columns) for revision in revisions):
        return old, changed
    revisions += [old] if old else []
    fields = [np.concatenate(parts) for parts in zip(*revisions, strict=True)]
    first_occurrence = np.unique(fields[0], return_index=True)[1]
    return make_scaling(*(field[first_occurrence] for field in fields)), changed


def _make_unshifted(
    columns: HostArray, scale: HostArray | float, dtype: DType
) -> Scaling:
    limits = np.finfo(dtype)
    scales = np.full(len(columns), np.clip(scale, limits.tiny, limits.max), dtype)
    return Scaling(columns, np.zeros_like(scales), scales)


def _gather_scaling(scaling: Scaling | None, columns: HostArray) -> HostArray:
    """Return the shifts and the scales of `columns`, as two float64 rows."""
    if scaling is None:
        return np.repeat([[0.0], [1.0]], len(columns), axis=1)
    return scaling.gather_columns(columns).astype(np.float64)
