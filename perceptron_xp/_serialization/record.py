"""A fitted model as a versioned record of plain values, for files and pickles alike.

Every key is a literal, so no rename in the code can change the format.
docs/model-files.md defines the keys.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from .._core.class_order import ClassOrder
from .._core.sampling import RandomStream
from .._core.scaling import Scaling
from .._core.sparse_weights import (
    SparseLayer,
    SparseLinearModel,
    SparseParameters,
    SparseWeightState,
)
from .._core.weights import LinearModel, WeightState
from .._fitted_model import (
    FittedModel,
    History,
    ReplayBuffer,
    TrainingState,
    WeightOrigin,
)
from .._preprocessing.schema import TableSchema
from .._utils.array_api import DType
from .._utils.labels import as_classes
from .migrations import upgrade_record
from .preprocessing import (
    deserialize_hidden_layer,
    deserialize_schema,
    serialize_hidden_layer,
    serialize_schema,
)
from .saved_model import make_corruption_error, make_version_error, validate_field
from .training_state import (
    FieldReader,
    deserialize_calibration,
    deserialize_replay_rows,
    deserialize_statistics,
    deserialize_stream_state,
    is_finite_float64,
    is_strictly_increasing,
    serialize_calibration,
    serialize_replay_rows,
    serialize_statistics,
    serialize_stream_state,
)

FORMAT_VERSION = 4
_MAX_ALWAYS_DENSE_SIZE = 256
_STOP_REASONS = "converged", "max_iter", "max_steps", "early_stopping"


def to_record(fitted_model: FittedModel) -> dict[str, Any]:
    """Return the record of the current format version."""
    state = fitted_model.state
    weights, history, schema = state.weights, state.history, state.schema
    scaled_columns, shift, scale = weights.model.scaling or (None, None, None)
    stream, layer = state.stream_state, state.hidden_layer
    rows, checkpoint = state.replay_buffer
    return {
        "version": FORMAT_VERSION,
        "sign": state.class_order.is_sign,
        **_serialize_weights(weights),
        "classes": state.class_order.declared_classes,
        "feature_names": schema and schema.names,
        "visits": weights.n_visits,
        "seed": state.random_stream.seed,
        "draws": state.random_stream.n_draws,
        "engine": history.engine,
        "ending": history.stop_reason,
        "batch": history.is_incremental,
        "mistakes": history.mistakes,
        "losses": history.losses,
        "validation_scores": history.validation_scores,
        "scaled_columns": scaled_columns,
        "shift": shift,
        "scale": scale,
        **serialize_statistics(state.statistics),
        **serialize_calibration(state.calibration),
        "window": stream and serialize_stream_state(stream, weights.model),
        "closed": state.has_fixed_classes,
        "hidden": layer and serialize_hidden_layer(layer),
        "awaits_layer": state.awaits_hidden_layer,
        "inputs": schema and serialize_schema(schema),
        "replay_rows": rows and serialize_replay_rows(rows),
        "replay_checkpoint": checkpoint and to_record(FittedModel(checkpoint)),
    }


def _serialize_weights(state: WeightState) -> dict[str, Any]:
    """Return dense arrays, or only their non-zero entries if that is smaller."""
    model, layer = state.model, None
    arrays: list[Any]
    if isinstance(state, SparseWeightState):
        layer = state.model.storage.flatten_layers()
        arrays, n_entries = [], len(layer.weights)
    else:
        arrays = [model.parameters, state.average_offset][: 1 + state.is_averaging]
        n_entries = max(int(np.count_nonzero(a)) for a in arrays if a is not None)
    entry_bytes = model.dtype.itemsize + 8 * state.is_averaging
    is_dense_smaller = n_entries * (entry_bytes + 8) >= model.size * entry_bytes
    if model.size <= _MAX_ALWAYS_DENSE_SIZE or is_dense_smaller:
        flat_indices, weights, offsets = None, model.parameters, state.average_offset
    else:
        flat_indices, weights, offsets = layer or SparseLayer.from_dense(*arrays)
    return {
        "n_features": model.n_features,
        "cells": flat_indices,
        "table": weights,
        "lag": offsets if state.is_averaging else None,
    }


def check_version(record: Mapping[str, Any]) -> None:
    """Raise `ModelFileError` if the record is from a newer release."""
    if record["version"] > FORMAT_VERSION:
        raise make_version_error(record["version"], FORMAT_VERSION)


def get_field(record: Mapping[str, Any], key: str, expected_type: Any) -> Any:
    """Return `record[key]` if it has `expected_type`, and is no negative integer."""
    value = record[key]
    if not isinstance(value, expected_type) or (type(value) is int and value < 0):
        raise make_corruption_error(f"its {key} is {value!r:.40}")
    return value


def from_record(record: Mapping[str, Any]) -> FittedModel:
    """Return the model of a record of any released version.

    Raises
    ------
    ModelFileError
        For values that training can't have produced, since engines don't check them.
    """
    check_version(record)
    read = partial(get_field, upgrade_record(record))
    classes = np.asarray(read("classes", np.ndarray))
    class_order = ClassOrder.from_classes(classes, read("sign", bool))
    weights = _deserialize_weights(read, len(classes))
    model, history = weights.model, _deserialize_history(read)
    layer = deserialize_hidden_layer(read("hidden", list | None), model.n_features)
    stream = read("window", list | None)
    state = TrainingState(
        weights,
        class_order,
        WeightOrigin.IMPORTED if history.engine is None else WeightOrigin.TRAINED,
        history=history,
        random_stream=RandomStream(read("seed", int | None), read("draws", int)),
        has_fixed_classes=read("closed", bool),
        schema=_read_schema(read, (layer or model).n_features),
        hidden_layer=layer,
        awaits_hidden_layer=read("awaits_layer", bool),
        statistics=deserialize_statistics(read, model),
        calibration=deserialize_calibration(read, model.n_classes),
        stream_state=stream and deserialize_stream_state(stream, model.n_features),
    )
    state = state._replace(replay_buffer=_read_replay_buffer(read, state))
    return validate_model(FittedModel(state))


def _read_replay_buffer(read: FieldReader, state: TrainingState) -> ReplayBuffer:
    model = state.weights.model
    rows, record = (
        read("replay_rows", list | None),
        read("replay_checkpoint", dict | None),
    )
    checkpoint = from_record(record).state if record else None
    validate_field(
        checkpoint is None or checkpoint.weights.model.shape == model.shape,
        "'replay_checkpoint' doesn't match its weights",
    )
    return ReplayBuffer(
        deserialize_replay_rows(rows, model) if rows else None, checkpoint
    )


def _deserialize_history(read: FieldReader) -> History:
    stop_reason = read("ending", object)
    validate_field(stop_reason in _STOP_REASONS, f"'ending' is none of {_STOP_REASONS}")
    return History(
        read("mistakes", np.ndarray),
        stop_reason,
        read("losses", np.ndarray | None),
        read("validation_scores", np.ndarray | None),
        read("engine", str | None),
        read("batch", bool),
    )


def _read_schema(read: FieldReader, n_features: int) -> TableSchema | None:
    """Versions 1 and 2 have only "feature_names" for a table of numbers."""
    schema = deserialize_schema(read("inputs", dict | None), n_features)
    if (names := read("feature_names", list | tuple | None)) is None:
        return schema
    validate_field(
        len(names) in (n_features, schema and schema.n_columns),
        "the length of 'feature_names' doesn't match its weights",
    )
    return schema or TableSchema(n_features, tuple(names))


def _deserialize_weights(read: FieldReader, n_classes: int) -> WeightState:
    weights, offsets = (
        np.asarray(read("table", np.ndarray)),
        read("lag", np.ndarray | None),
    )
    shape, n_visits = (read("n_features", int) + 1, n_classes), read("visits", int)
    validate_field(n_visits < 2**63, "'visits' is too large")
    validate_field(
        weights.dtype in ("f4", "f8") and np.isfinite(weights).all(),
        "its weights aren't all finite",
    )
    validate_field(
        offsets is None or is_finite_float64(offsets, weights.shape),
        "'lag' isn't a finite float64 array of the shape of its weights",
    )
    scaling = _deserialize_scaling(read, shape[0] - 1, weights.dtype)
    if (flat_indices := read("cells", np.ndarray | None)) is None:
        validate_field(
            weights.shape == shape, "its labels and weights differ in number"
        )
        return WeightState(LinearModel(weights, scaling), offsets, n_visits)
    size = math.prod(shape)
    validate_field(
        flat_indices.shape == weights.shape
        and size < 2**63
        and is_strictly_increasing(flat_indices, size),
        f"'cells' isn't one index for each weight, strictly increasing in [0, {size})",
    )
    layer = SparseLayer(
        flat_indices, weights, np.empty(0) if offsets is None else offsets
    )
    model = SparseLinearModel(SparseParameters(shape, weights.dtype, (layer,)), scaling)
    return SparseWeightState(model, offsets is not None, n_visits)


def _deserialize_scaling(
    read: FieldReader, n_features: int, dtype: DType
) -> Scaling | None:
    if (columns := read("scaled_columns", np.ndarray | None)) is None:
        return None
    shift, scale = read("shift", np.ndarray), read("scale", np.ndarray)
    for values in (shift, scale):
        validate_field(
            (values.shape, values.dtype) == (columns.shape, dtype)
            and np.isfinite(values).all(),
            "'shift' or 'scale' doesn't match 'scaled_columns' and its weights",
        )
    validate_field(
        len(columns)
        and is_strictly_increasing(columns, n_features)
        and scale.min() > 0,
        "'scaled_columns' or 'scale' is out of range",
    )
    return Scaling(columns, shift, scale)


def validate_model(fitted_model: FittedModel) -> FittedModel:
    """Return `fitted_model` after the checks that apply to every file format."""
    state = fitted_model.state
    model, labels = state.weights.model, state.class_order.labels
    may_add_classes = state.history.is_incremental and not state.has_fixed_classes
    validate_field(
        model.n_features and model.n_classes >= (1 if may_add_classes else 2),
        "it has no features, or fewer than two classes",
    )
    validate_field(labels.ndim == 1, "its labels aren't a list")
    as_classes(labels)
    return fitted_model
