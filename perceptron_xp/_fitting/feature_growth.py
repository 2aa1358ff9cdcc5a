"""Adapting a trained model to a revised schema: new features, and removed ones."""

from dataclasses import replace

import numpy as np

from .._config import TrainingConfig
from .._core.moments import EMPTY_MOMENTS
from .._core.scaling import ColumnStatistics, Scaling
from .._core.sparse_weights import (
    SparseLayer,
    SparseLinearModel,
    SparseWeightState,
    merge_layers,
)
from .._core.stream_state import StreamState
from .._core.weights import WeightState
from .._engines import EnginePolicy
from .._engines.base import TrainingBatch
from .._fitted_model import ReplayBuffer, TrainingState
from .._preprocessing.feature_mapping import REMOVED_FEATURE, map_feature_indices
from .._preprocessing.hidden_layer import MAX_ACTIVATION, HiddenLayer, Residuals
from .._preprocessing.hidden_layer_init import make_uniform_bins
from .._preprocessing.schema import TableSchema
from .._utils.array_api import HostArray, is_sparse
from .dataset import Dataset
from .moments import flush_pending_batches

_UNIFORM_CODE_STD = MAX_ACTIVATION / 12**0.5
"""The standard deviation of the output for a column that fills its bins evenly."""


def adopt_schema(state: TrainingState, schema: TableSchema | None) -> TrainingState:
    """Return `state` for the features of `schema`. New ones have zero weights."""
    if state.schema is None or schema is None or schema is state.schema:
        return state
    new_indices, n_features = (
        map_feature_indices(state.schema, schema),
        schema.n_features,
    )
    if new_indices is None and n_features == state.n_features:
        return state._replace(schema=schema)
    stream, layer, weights = state.stream_state, state.hidden_layer, state.weights
    # Pending CSR rows have no width, so they stay valid while features are appended.
    if stream and (
        new_indices is not None
        or any(b.columns is None for b in stream.pending_batches)
    ):
        stream = flush_pending_batches(stream, EnginePolicy(), weights.model)
    if stream and new_indices is not None:
        stream = _remap_stream_state(stream, new_indices)
    rows, checkpoint = state.replay_buffer
    if new_indices is None and (
        rows or layer or not isinstance(weights, SparseWeightState)
    ):
        new_indices = np.arange(state.n_features)
    if new_indices is None:
        assert isinstance(weights, SparseWeightState)
        weights = _append_sparse_features(weights, n_features)
    elif layer:
        new_layer = _remap_layer(layer, new_indices, n_features)
        weights = _remap_layer_outputs(weights, layer, new_layer, new_indices)
        layer = new_layer
    else:
        weights = weights.remap_features(new_indices, n_features)
    if rows and new_indices is not None:
        rows = _remap_batch(rows, new_indices, n_features)
    return state._replace(
        weights=weights,
        schema=schema,
        hidden_layer=layer,
        stream_state=stream,
        replay_buffer=ReplayBuffer(
            rows, checkpoint and adopt_schema(checkpoint, schema)
        ),
    )


def _append_sparse_features(weights: SparseWeightState, n_features: int) -> WeightState:
    """Widen `weights` in time that doesn't depend on their size.

    Only the biases move. A new layer holds them, and zeros where they were.
    """
    model, storage = weights.model, weights.model.storage
    old_start, n_classes = model.size - model.n_classes, model.n_classes
    storage = storage._replace(shape=(n_features + 1, n_classes))
    for layer in storage.layers:
        if (first := layer.flat_indices.searchsorted(old_start)) < len(layer.weights):
            indices, *values = (array[first:] for array in layer)
            new_indices = indices + (n_features * n_classes - old_start)
            values = [np.concatenate([np.zeros_like(part), part]) for part in values]
            biases = SparseLayer(np.concatenate([indices, new_indices]), *values)
            storage = storage.with_layer(biases, merge_layers)
            break
    widened = SparseLinearModel(storage, model.scaling)
    return SparseWeightState(widened, weights.is_averaging, weights.n_visits)


def _remap_stream_state(stream: StreamState, new_indices: HostArray) -> StreamState:
    moments, provisional = stream.moments, stream.provisional_columns
    is_kept = (columns := new_indices[moments.columns]) != REMOVED_FEATURE
    moments = moments._replace(columns=columns[is_kept], sums=moments.sums[:, is_kept])
    if provisional is not None:
        provisional = new_indices[provisional]
        provisional = provisional[provisional != REMOVED_FEATURE]
    return stream._replace(moments=moments, provisional_columns=provisional)


def _remap_batch(
    batch: TrainingBatch, new_indices: HostArray, n_features: int
) -> TrainingBatch:
    from scipy import sparse

    kept = np.flatnonzero(new_indices != REMOVED_FEATURE)
    entries = np.ones(len(kept), batch.X.dtype), (kept, new_indices[kept])
    X = batch.X @ sparse.csr_array(entries, (len(new_indices), n_features))
    return batch._replace(X=X.sorted_indices() if is_sparse(X) else X)


def _remap_layer(
    layer: HiddenLayer, new_indices: HostArray, n_features: int
) -> HiddenLayer:
    """Return `layer` without its removed inputs. New features bypass it."""
    columns = new_indices[layer.columns]
    removed = np.flatnonzero(columns == REMOVED_FEATURE)
    layer = replace(layer, n_features=n_features, columns=np.delete(columns, removed))
    if not len(removed):
        return layer
    new_positions = np.cumsum(columns != REMOVED_FEATURE) - 1
    new_positions[removed] = REMOVED_FEATURE
    return replace(
        layer,
        residuals=_remap_residuals(layer.residuals, new_positions),
        edges=np.delete(layer.edges, removed, axis=1),
        codes=np.delete(layer.codes, removed, axis=0),
        weights=np.delete(layer.weights, removed, axis=0),
    )


def _remap_residuals(
    residuals: Residuals | None, new_positions: HostArray
) -> Residuals | None:
    """Follow the layer's inputs to `new_positions`. Pairs that lose one go too."""
    if residuals is None:
        return None
    columns, references = (
        new_positions[residuals.columns],
        new_positions[residuals.references],
    )
    is_kept = (columns != REMOVED_FEATURE) & (references != REMOVED_FEATURE)
    if not is_kept.any():
        return None
    return Residuals(columns[is_kept], references[is_kept], residuals.slopes[is_kept])


def _get_output_indices(layer: HiddenLayer) -> HostArray:
    """Return the index of the layer's output for each of its input features."""
    outputs = np.empty(layer.n_features, np.int64)
    outputs[layer.columns] = np.arange(len(layer.columns))
    outputs[layer.passthrough_columns] = np.arange(
        layer.n_quantized_features, layer.n_output_features
    )
    return outputs


def _remap_layer_outputs(
    weights: WeightState, old: HiddenLayer, new: HiddenLayer, new_indices: HostArray
) -> WeightState:
    """Move `weights` from the outputs of `old` to those of `new`, by input feature."""
    outputs = np.arange(old.n_output_features) + len(new.columns) - len(old.columns)
    targets = np.append(_get_output_indices(new), REMOVED_FEATURE)
    outputs[_get_output_indices(old)] = targets[new_indices]
    return weights.remap_features(outputs, new.n_output_features)


def scale_new_numbers(
    dataset: Dataset,
    state: TrainingState,
    old_schema: TableSchema,
    config: TrainingConfig,
) -> TrainingState:
    """Prepare a warm start to standardize the numeric features that `old_schema` lacks.

    A stream needs no such step, as its statistics follow its rows.
    """
    schema = state.schema
    if schema is None or schema is old_schema or not config.standardize:
        return state
    if len(schema.get_numeric_features()) <= len(old_schema.get_numeric_features()):
        return state
    if state.hidden_layer:
        return quantize_late_columns(dataset, state, EnginePolicy(config.engine))
    return state._replace(statistics=None)  # so that they are fitted again


@np.errstate(all="ignore")
def quantize_late_columns(
    dataset: Dataset, state: TrainingState, policy: EnginePolicy
) -> TrainingState:
    """Give bins to the numeric features that bypass the layer and occur in `dataset`.

    They were absent or zero when the layer was fitted, and would otherwise stay in raw
    units. The layer's units don't read them.
    """
    schema, layer = state.schema, state.hidden_layer
    if not (schema and layer) or len(layer.columns) == layer.n_features:
        return state
    if not len(columns := np.setdiff1d(schema.get_numeric_features(), layer.columns)):
        return state
    moments = dataset.accumulate_moments(policy, layer.edges.dtype, EMPTY_MOMENTS)
    statistics = ColumnStatistics(moments)
    if not len(columns := np.intersect1d(columns, statistics.columns)):
        return state
    low, high, _ = statistics.compute_min_max_mean(layer.n_features)[:, columns]
    padding = abs(high) * (low == high)
    edges = make_uniform_bins(low - padding, high + padding, layer.edges.dtype)
    positions = layer.columns.searchsorted(columns)
    new_columns = np.insert(layer.columns, positions, columns)
    new_positions = new_columns.searchsorted(layer.columns)
    new_layer = replace(
        layer,
        columns=new_columns,
        residuals=_remap_residuals(layer.residuals, new_positions),
        edges=np.insert(layer.edges, positions, edges, axis=1),
        codes=np.insert(layer.codes, positions, 0, axis=0),
        weights=np.insert(layer.weights, positions, 0, axis=0),
    )
    new_indices = np.arange(layer.n_features)
    new_indices[columns] = REMOVED_FEATURE
    weights = _remap_layer_outputs(state.weights, layer, new_layer, new_indices)
    scaling, outputs = weights.model.scaling, positions + np.arange(len(columns))
    assert scaling is not None
    positions = scaling.columns.searchsorted(outputs)
    scaling = Scaling(
        np.insert(scaling.columns, positions, outputs),
        np.insert(scaling.shift, positions, MAX_ACTIVATION / 2 * scaling.shift.any()),
        np.insert(scaling.scale, positions, 1 / _UNIFORM_CODE_STD),
    )
    return state._replace(hidden_layer=new_layer, weights=weights.with_scaling(scaling))
