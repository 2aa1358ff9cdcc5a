"""The record's keys for a model's statistics, calibration and stream state."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.calibration import Calibration, SeenRows
from .._core.moments import (
    COUNT,
    MOMENT_FIELDS,
    MinorityClass,
    Moments,
    StepSizeSums,
    TrainingStatistics,
)
from .._core.stream_state import DriftState, StreamState
from .._core.weights import LinearModel
from .._engines import EnginePolicy
from .._engines.base import Targets, TrainingBatch
from .._fitting.moments import flush_pending_batches
from .._utils.array_api import HostArray, is_sparse
from .saved_model import validate_field

type FieldReader = Callable[[str, Any], Any]
"""`read(key, expected_type)` returns a record's value, or raises `ModelFileError`."""


def serialize_statistics(statistics: TrainingStatistics | None) -> dict[str, Any]:
    """Return the keys of the statistics. Without any, "mean_square" is None."""
    values = statistics or TrainingStatistics(False, 1.0)
    minority = values.minority_class
    return {
        "standardized": values.standardized,
        "mean_square": statistics and statistics.mean_squared_norm,
        "weight": values.effective_sample_weight,
        "words": values.has_text_features,
        "rare": minority and [minority.class_index, minority.factor],
    }


def deserialize_statistics(
    read: FieldReader, model: LinearModel
) -> TrainingStatistics | None:
    """Return the statistics of the record that holds `model`."""
    squared_norm, weight = read("mean_square", float | None), read("weight", float)
    if minority := read("rare", list | None) or None:
        minority = MinorityClass(int(minority[0]), float(minority[1]))
    validate_field(
        all(
            map(
                _is_none_or_positive,
                (squared_norm, weight, minority and minority.factor),
            )
        )
        and (not minority or (model.n_classes == 2 and minority.class_index in (0, 1))),
        "'mean_square', 'weight' or 'rare' is out of range",
    )
    is_standardized = read("standardized", bool)
    validate_field(
        (is_standardized and squared_norm) or model.scaling is None,
        "it has a scaling, but no statistics of standardized rows",
    )
    if squared_norm is None:
        return None
    has_text = read("words", bool)
    return TrainingStatistics(is_standardized, squared_norm, weight, has_text, minority)


def serialize_calibration(calibration: Calibration | None) -> dict[str, Any]:
    """Return the keys of the calibration, which are all None without one."""
    seen_rows = calibration and calibration.seen_rows
    return {
        "temperature": calibration and calibration.temperature,
        "offsets": calibration and calibration.offsets,
        "certainty": calibration and calibration.precision,
        "shown": calibration and calibration.provides_probabilities,
        "seen_rows": seen_rows and list(seen_rows),
    }


def deserialize_calibration(read: FieldReader, n_classes: int) -> Calibration | None:
    """Return the calibration of a record with `n_classes` classes."""
    temperature = read("temperature", float | None)
    validate_field(_is_none_or_positive(temperature), "'temperature' is out of range")
    offsets = read("offsets", np.ndarray | None)
    precision = read("certainty", np.ndarray | None)
    for values, size in ((offsets, n_classes), (precision, 2 + 2 * n_classes)):
        validate_field(
            values is None or is_finite_float64(values, (size,)),
            "its calibration doesn't match its classes",
        )
    if temperature is None:
        return None
    seen_rows = None
    if values := read("seen_rows", list | None):
        hashes, is_repeating, logit_gap = values
        seen_rows = SeenRows(hashes, bool(is_repeating), float(logit_gap))
        validate_field(
            hashes.dtype == np.int64 and hashes.ndim == 1 and 0 <= logit_gap < np.inf,
            "'seen_rows' is out of range",
        )
    return Calibration(temperature, offsets, precision, read("shown", bool), seen_rows)


def serialize_stream_state(stream: StreamState, model: LinearModel) -> list[Any]:
    """Return the value of "window", which holds sums and never rows."""
    moments = flush_pending_batches(stream, EnginePolicy("portable"), model).moments
    drift, steps = stream.drift_state, moments.step_size_sums
    is_used = moments.sums[COUNT] > 0
    return [
        stream.n_previous_rows,
        stream.window_size,
        stream.provisional_columns,
        [drift.error_rate, drift.error_cusum, drift.lag_cusum, drift.n_compared_rows],
        stream.rows_until_check,
        moments.n_rows,
        moments.columns[is_used],
        moments.sums[:, is_used],
        np.array([steps.first, *steps.sums, *steps.squares]),
    ]


def deserialize_stream_state(values: list[Any], n_features: int) -> StreamState:
    """Invert `serialize_stream_state`."""
    n_previous, window_size, provisional, drift, until_check, *moment_values = values
    n_rows, columns, sums, steps = moment_values
    validate_field(
        min(n_previous, window_size - 1, n_rows) >= 0
        and (provisional is None or is_strictly_increasing(provisional, n_features))
        and is_strictly_increasing(columns, n_features)
        and sums.shape == (len(MOMENT_FIELDS), len(columns))
        and sums.dtype == np.float64
        and is_finite_float64(steps, (5,)),
        "'window' is out of range",
    )
    first_step, *totals = steps.tolist()
    step_size_sums = StepSizeSums(first_step, tuple(totals[:2]), tuple(totals[2:]))
    error_rate, error_cusum, lag_cusum, n_compared_rows = map(float, drift)
    return StreamState(
        n_previous_rows=int(n_previous),
        window_size=int(window_size),
        provisional_columns=provisional,
        drift_state=DriftState(error_rate, error_cusum, lag_cusum, n_compared_rows),
        rows_until_check=int(until_check),
        n_rows=int(n_rows),
        moments=Moments(int(n_rows), columns, sums, step_size_sums),
    )


def serialize_replay_rows(rows: TrainingBatch) -> list[Any]:
    """Return the value of "replay_rows": the targets, then a dense or a CSR matrix."""
    X, targets = rows.X, rows.targets
    matrix = [X.data, X.indices, X.indptr] if is_sparse(X) else [X]
    return [targets.labels, targets.step_sizes, *matrix]


def deserialize_replay_rows(values: list[Any], model: LinearModel) -> TrainingBatch:
    """Invert `serialize_replay_rows`, for the record that holds `model`."""
    labels, step_sizes, X, *csr_indices = values
    shape = len(labels), model.n_features
    is_valid = X.dtype.kind in "biuf" and np.isfinite(X).all()
    if csr_indices:
        from scipy import sparse

        X = sparse.csr_array((X, *csr_indices), shape)
        X.check_format()
        is_valid = is_valid and X.has_canonical_format
    validate_field(
        is_valid
        and X.shape == shape
        and labels.shape == step_sizes.shape == shape[:1]
        and (labels.dtype, step_sizes.dtype) == (np.int32, model.dtype)
        and 0 <= labels.min() <= labels.max() < model.n_classes
        and 0 < step_sizes.min() <= step_sizes.max() < np.inf,
        "'replay_rows' doesn't match its weights",
    )
    return TrainingBatch(X, Targets(labels, step_sizes))


def _is_none_or_positive(value: Any) -> bool:
    return value is None or bool(0 < value < np.inf)


def is_finite_float64(values: HostArray, shape: tuple[int, ...]) -> bool:
    """Return whether `values` is a finite float64 array of `shape`."""
    has_layout = values.shape == shape and values.dtype == np.float64
    return has_layout and bool(np.isfinite(values).all())


def is_strictly_increasing(indices: HostArray, stop: int) -> bool:
    """Return whether `indices` is a strictly increasing int64 vector in [0, stop)."""
    if indices.ndim != 1 or indices.dtype != np.int64:
        return False
    is_in_range = not len(indices) or 0 <= indices[0] <= indices[-1] < stop
    return bool(is_in_range and (indices[:-1] < indices[1:]).all())
