"""Detecting concept drift in a stream, and forgetting what was learnt before it."""

from functools import partial

import numpy as np

from .._core.stream_state import DriftState, StreamState
from .._core.weights import LinearModel, WeightState
from .._engines import EnginePolicy
from .._engines.base import TrainingBatch
from .._utils.array_api import HostArray, to_host
from .dataset import Dataset, copy_selected_rows

_CHECK_INTERVAL_ROWS, _ROWS_PER_CALL = 128, 16
"""The rows between two checks, where each call counts as some more rows."""
_MAX_COMPARED_ROWS = 256
_ERROR_RATE_HORIZON = 1000
"""The number of compared rows over which the usual error rate is averaged."""
_LAG_THRESHOLD, _LAG_SLACK = 5.0, 0.01
_ERROR_THRESHOLD, _ERROR_SLACK = 16.0, 0.25
"""Each CUSUM's alarm threshold in errors, and the errors per row that it tolerates."""
_WEIGHT_DECAY = 0.125


def detect_drift(
    dataset: Dataset, weights: WeightState, stream: StreamState, policy: EnginePolicy
) -> tuple[WeightState, StreamState]:
    """Check for drift if a check is due, on rows that have yet to be trained on.

    The average restarts once it makes clearly more errors than the latest weights.
    If its error rate jumps, the weights also decay, so that new updates soon dominate.
    """
    drift = stream.drift_state
    rows_until_check = stream.rows_until_check - dataset.size - _ROWS_PER_CALL
    has_average = weights.is_averaging and weights.n_visits
    if rows_until_check <= 0 and has_average and weights.model.n_classes > 1:
        weights, drift = _update_cusums(dataset, weights, drift, policy)
        rows_until_check = _CHECK_INTERVAL_ROWS
    return weights, stream._replace(
        drift_state=drift, rows_until_check=rows_until_check
    )


def _update_cusums(
    dataset: Dataset, weights: WeightState, drift: DriftState, policy: EnginePolicy
) -> tuple[WeightState, DriftState]:
    models = weights.prediction_model, weights.model
    parts = dataset.map_batches(partial(_find_errors, policy, models))
    is_error = np.concatenate(parts, axis=1)[:, :_MAX_COMPARED_ROWS]
    average_errors, latest_errors = is_error.sum(axis=1).tolist()
    n_rows = is_error.shape[1]
    tolerated_errors = (drift.error_rate + _ERROR_SLACK) * n_rows
    error_cusum = max(0.0, drift.error_cusum + average_errors - tolerated_errors)
    if error_cusum > _ERROR_THRESHOLD:
        return weights.restart_average(_WEIGHT_DECAY), DriftState()
    lag_cusum = max(
        0.0, drift.lag_cusum + average_errors - latest_errors - _LAG_SLACK * n_rows
    )
    if lag_cusum > _LAG_THRESHOLD:
        weights, lag_cusum = weights.restart_average(), 0.0
    n_compared = min(_ERROR_RATE_HORIZON, drift.n_compared_rows + n_rows)
    excess_errors = average_errors - drift.error_rate * n_rows
    error_rate = drift.error_rate + excess_errors / n_compared
    return weights, DriftState(error_rate, error_cusum, lag_cusum, n_compared)


def _find_errors(
    policy: EnginePolicy, models: tuple[LinearModel, ...], batch: TrainingBatch
) -> HostArray:
    """Return, for each model, which of the first rows it misclassifies."""
    if batch.targets.row_indices is not None or batch.targets.size > _MAX_COMPARED_ROWS:
        batch = copy_selected_rows(batch, slice(_MAX_COMPARED_ROWS))
    X, labels = batch.X, batch.targets.labels
    engine = policy.select_engine(X, models[0].dtype)
    return np.array([to_host(engine.predict(X, model)) != labels for model in models])
