"""The hidden layer in training: fitting it, applying it, and tracking a stream."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from .._config import TrainingConfig
from .._core.moments import EMPTY_MOMENTS, Moments
from .._core.sampling import get_fixed_shuffle
from .._core.scaling import ColumnStatistics, Scaling
from .._core.stream_state import StreamState
from .._core.weights import WeightState
from .._engines import EnginePolicy
from .._engines.base import EpochTrainer, Targets, Trainer, TrainingBatch
from .._fitted_model import EMPTY_BUFFER, TrainingState, WeightOrigin
from .._preprocessing.hidden_layer import MAX_ACTIVATION, N_BINS, HiddenLayer
from .._preprocessing.hidden_layer_init import (
    fit_bin_codes,
    fit_bin_edges,
    make_uniform_bins,
    sample_unit_weights,
)
from .._preprocessing.schema import TableSchema
from .._utils.array_api import (
    FLOAT32,
    ArrayContext,
    DType,
    HostArray,
    is_sparse,
    iter_row_blocks,
    to_dense_host,
)
from .collinearity import fit_residuals
from .dataset import Dataset, MemoryDataset, copy_selected_rows
from .initialization import initialize_weights
from .moments import accumulate_batch_moments
from .plan import TrainingPlan
from .statistics import build_statistics

MIN_STREAM_ROWS = 256
"""A stream's model is linear until it has seen this many rows."""
_SAMPLE_ROWS, _SCALING_SAMPLE_ROWS = 2048, 256
_MIN_DENSITY = 0.005
"""Units read those features of a sparse table that this fraction of its rows have."""
_MIN_CODE_STD = MAX_ACTIVATION / 12
"""A column that varies less, such as a rare flag, is not amplified further."""
_BIN_RANGE_TOLERANCE = 16
"""The factor by which the range of a stream's column may differ from its bins'."""
_PASSTHROUGH_NORM_RATIO = 0.4
"""The mean squared norm of the features that bypass the layer, over the layer's."""
_MIN_ROWS_WITHOUT_SHRINKAGE = 2000
_MIN_MARGIN, _MAX_MARGIN, _MARGIN_TIMES_CLASSES = 0.5, 4.0, 6.0

_MAX_UNIT_ELEMENTS = 2**28
_MAX_OUTPUT_BYTES = 2**30
"""Beyond this, the layer's outputs are recomputed by blocks in each epoch."""
_BLOCK_BYTES = 2**24
_BYTES_PER_SPARSE_ENTRY = 24
"""The most that one output takes while it is being joined to sparse features."""


class LayerLimits(NamedTuple):
    """Bounds on what `fit_hidden_layer` derives from the data."""

    max_units: int
    """For `n_hidden="auto"`."""
    max_shrinkage: float
    """With few rows, the margin widens and the units shrink by up to this factor,
    which keeps the model near a linear one."""
    min_class_ratio: float
    """As in `find_minority_class`."""


def fit_hidden_layer(
    dataset: Dataset,
    state: TrainingState,
    config: TrainingConfig,
    policy: EnginePolicy,
    limits: LayerLimits,
) -> TrainingState:
    """Return `state` with a layer fitted on a sample of `dataset`, and new weights.

    If every feature would bypass the layer, the model stays linear.
    """
    state = state._replace(awaits_hidden_layer=False, replay_buffer=EMPTY_BUFFER)
    model, seed = state.weights.model, state.random_stream.seed
    moments = dataset.accumulate_moments(policy, model.dtype, EMPTY_MOMENTS)
    statistics = ColumnStatistics(moments)
    columns = _select_input_columns(dataset, state.schema, statistics)
    if not len(columns):
        return state

    sample, labels = _sample_rows(dataset, columns, seed)
    sample = sample.astype(model.dtype)
    minima, maxima, _ = statistics.compute_min_max_mean(model.n_features)[:, columns]
    inputs = sample
    if residuals := fit_residuals(sample, labels):
        inputs, replaced = residuals.transform_rows(sample), residuals.columns
        minima[replaced] = inputs[:, replaced].min(axis=0)
        maxima[replaced] = inputs[:, replaced].max(axis=0)
    edges = fit_bin_edges(inputs, minima, maxima)
    codes, coded_sample = fit_bin_codes(inputs, edges)
    n_units = _resolve_n_units(config, state, len(columns), limits.max_units)
    units = sample_unit_weights(
        coded_sample, labels, n_units, np.random.default_rng(seed)
    )
    row_shortage = _MIN_ROWS_WITHOUT_SHRINKAGE / dataset.size
    shrinkage = max(1, min(limits.max_shrinkage, len(columns) / 2, row_shortage))
    margin = max(_MIN_MARGIN, _MARGIN_TIMES_CLASSES / max(2, model.n_classes))
    margin = min(_MAX_MARGIN, shrinkage * margin)
    layer = HiddenLayer(
        model.n_features, columns, edges, codes, units, margin, residuals
    )

    scaling, squared_norm = _fit_output_scaling(
        layer, sample, statistics, bool(config.fit_intercept), shrinkage
    )
    n_outputs = layer.n_output_features
    is_sparse_model = n_outputs > layer.n_quantized_features and config.has_zero_init
    weights = initialize_weights(
        config, n_outputs, state.class_order, FLOAT32, seed, is_sparse_model
    )
    return state._replace(
        weights=weights.with_scaling(scaling).with_averaging(
            state.weights.is_averaging
        ),
        weight_origin=WeightOrigin.INITIALIZED,
        hidden_layer=layer,
        statistics=build_statistics(
            moments, model, config, limits.min_class_ratio, squared_norm
        ),
        calibration=None,
        stream_state=None,
    )


def _select_input_columns(
    dataset: Dataset, schema: TableSchema | None, statistics: ColumnStatistics
) -> HostArray:
    """Return the features that units read, which exclude sparse input and terms."""
    X = dataset.matrix
    if schema and not schema.is_numeric:
        columns = schema.get_non_tfidf_features()
    else:
        columns = np.arange(0 if is_sparse(X) else X.shape[1])
    if not is_sparse(X):
        return columns
    frequent = statistics.columns[statistics.density >= _MIN_DENSITY]
    return np.asarray(np.intersect1d(columns, frequent))


def _sample_rows(
    dataset: Dataset, columns: HostArray, seed: int | None
) -> tuple[HostArray, HostArray]:
    """Return `columns` of some random rows, in random order, and their labels."""
    selected = dataset.get_targets().row_indices
    rows = get_fixed_shuffle(selected, dataset.size, seed)[:_SAMPLE_ROWS]
    subset = dataset.select_rows(np.sort(rows))
    blocks, labels = zip(
        *subset.map_batches(partial(_densify_columns, columns)), strict=True
    )
    order = rows.argsort().argsort()
    return np.concatenate(blocks)[order], np.concatenate(labels)[order]


def _densify_columns(
    columns: HostArray, batch: TrainingBatch
) -> tuple[HostArray, HostArray]:
    X, targets, *_ = copy_selected_rows(batch)
    return to_dense_host(X[:, columns] if is_sparse(X) else X), targets.labels


def _resolve_n_units(
    config: TrainingConfig, state: TrainingState, n_columns: int, max_units: int
) -> int:
    model = state.weights.model
    if config.n_hidden != "auto":
        # Choosing a unit takes a row of temporaries for each column and sampled row.
        unit_size = max(n_columns, model.n_classes, _SCALING_SAMPLE_ROWS)
        if int(config.n_hidden) > (limit := _MAX_UNIT_ELEMENTS // unit_size):
            raise ValueError(
                f"n_hidden={config.n_hidden} is too large: the limit for {n_columns:,} "
                f"columns and {model.n_classes:,} classes is {limit:,} units. Lower "
                "it, or use n_hidden='auto'."
            )
        return int(config.n_hidden)
    n_units = max(512 * math.sqrt(model.n_classes / 2), 5 * n_columns)
    if n_columns < model.n_features:  # beside sparse features, a unit costs far more
        max_units = 256
    return 128 * round(min(n_units, max_units) / 128)


def _fit_output_scaling(
    layer: HiddenLayer,
    sample: HostArray,
    statistics: ColumnStatistics,
    with_centering: bool,
    shrinkage: float,
) -> tuple[Scaling, float]:
    """Return the scaling of the layer's outputs, and their mean squared norm.

    Column codes are standardized, and units span at most 1. The features that bypass
    the layer get a fixed fraction of their squared norm.
    """
    n_columns, n_quantized = len(layer.columns), layer.n_quantized_features
    outputs = layer.compute_quantized_features(sample[:_SCALING_SAMPLE_ROWS])
    outputs = outputs.astype(np.float32)
    shift = outputs.mean(axis=0) * with_centering
    squares = np.square(outputs - shift).mean(axis=0)
    scale = np.full(n_quantized, 1 / (MAX_ACTIVATION * shrinkage), np.float32)
    scale[:n_columns] = 1 / np.maximum(np.sqrt(squares[:n_columns]), _MIN_CODE_STD)
    squared_norm = float((squares * scale * scale).sum())
    scaling = Scaling(np.arange(n_quantized), shift, scale)
    bypasses = ~np.isin(statistics.columns, layer.columns)
    if not bypasses.any():
        return scaling, 1 + squared_norm
    scale = statistics.propose_scaling(FLOAT32, with_centering=False).scale * bypasses
    added_norm = max(1, _PASSTHROUGH_NORM_RATIO * squared_norm)
    scale *= math.sqrt(
        added_norm / (statistics.compute_mean_squared_norm(0.0, scale) - 1)
    )
    offsets = layer.passthrough_columns.searchsorted(statistics.columns[bypasses])
    passthrough = n_quantized + offsets, 0 * scale[bypasses], scale[bypasses]
    fields = map(np.concatenate, zip(scaling, passthrough, strict=True))
    return Scaling(*fields), 1 + squared_norm + added_norm


@np.errstate(all="ignore")
def update_bin_edges(
    dataset: Dataset, state: TrainingState, policy: EnginePolicy
) -> TrainingState:
    """Give new bins to each column that has left its bins, or shrunk into a few.

    As with a stream's scaling, the weights stay as they are.
    """
    layer, stream = state.hidden_layer, state.stream_state or StreamState(0)
    assert layer is not None
    moments = dataset.accumulate_moments(policy, layer.edges.dtype, stream.moments)
    if moments.n_rows < MIN_STREAM_ROWS:
        stream = stream._replace(n_rows=moments.n_rows, moments=moments)
        return state._replace(stream_state=stream)
    window = ColumnStatistics(moments)
    ranges = window.compute_min_max_mean(layer.n_features)
    minima, maxima, means = ranges[:, layer.columns]
    starts, bins_per_unit = layer.edges
    is_outside = abs((means - starts) * bins_per_unit / N_BINS - 0.5) > 0.75
    span = (maxima - minima) * bins_per_unit / N_BINS
    has_wrong_span = (span < 1 / _BIN_RANGE_TOLERANCE) | (span > _BIN_RANGE_TOLERANCE)
    needs_bins = (minima < maxima) & (is_outside | has_wrong_span)
    # A spike is clipped by the bins as they are. A lasting change fills later windows.
    has_spike = window.columns[window.find_heavy_tailed_columns()]
    needs_bins &= ~np.isin(layer.columns, has_spike)
    if layer.residuals:  # whose ranges the moments don't show
        needs_bins[layer.residuals.columns] = False
    if needs_bins.any():
        new_edges = make_uniform_bins(minima, maxima, starts.dtype)
        layer = replace(layer, edges=np.where(needs_bins, new_edges, layer.edges))
    stream = stream._replace(n_rows=0, moments=EMPTY_MOMENTS)
    return state._replace(hidden_layer=layer, stream_state=stream)


def apply_hidden_layer(dataset: Dataset, layer: HiddenLayer | None) -> Dataset:
    """Return the outputs of `layer` for `dataset`, or `dataset` without a layer."""
    if layer is None:
        return dataset
    row_bytes = _estimate_row_bytes(layer)
    if (
        isinstance(dataset, MemoryDataset)
        and dataset.matrix.shape[0] * row_bytes > _MAX_OUTPUT_BYTES
    ):
        return _BlockwiseDataset(dataset.batch, dataset.context, layer)
    return dataset.transform_batches(partial(_transform_batch, layer), row_bytes)


def _estimate_row_bytes(layer: HiddenLayer) -> int:
    is_dense = layer.n_output_features == layer.n_quantized_features
    return layer.n_quantized_features * (1 if is_dense else _BYTES_PER_SPARSE_ENTRY)


def _transform_batch(layer: HiddenLayer, batch: TrainingBatch) -> TrainingBatch:
    labels, step_sizes, row_indices = batch.targets
    with np.errstate(over="ignore"):
        step_sizes = step_sizes.astype(FLOAT32, copy=False)
    targets = Targets(labels, step_sizes, row_indices)
    return TrainingBatch(layer.transform_rows(batch.X), targets)


class _BlockwiseDataset(MemoryDataset):
    """Holds the layer's inputs, and computes its outputs for a block at a time."""

    def __init__(
        self, batch: TrainingBatch, context: ArrayContext, layer: HiddenLayer
    ) -> None:
        super().__init__(batch, context)
        self._layer = layer

    def _with_batch(self, batch: TrainingBatch) -> Self:
        return type(self)(batch, self.context, self._layer)

    def iter_blocks(self) -> Iterator[TrainingBatch]:
        row_bytes = _estimate_row_bytes(self._layer)
        for part in iter_row_blocks(self.size, row_bytes, _BLOCK_BYTES):
            yield _transform_batch(self._layer, copy_selected_rows(self.batch, part))

    def map_batches[T](self, function: Callable[[TrainingBatch], T]) -> list[T]:
        return list(map(function, self.iter_blocks()))

    def get_resident_batch(self) -> None:
        return None

    def accumulate_moments(
        self, policy: EnginePolicy, dtype: DType, moments: Moments
    ) -> Moments:
        for block in self.iter_blocks():
            moments = accumulate_batch_moments(policy, block, dtype, moments)
        return moments

    def create_trainer(
        self, plan: TrainingPlan, seed: int | None, weights: WeightState
    ) -> Trainer:
        return _BlockwiseTrainer(self, plan, weights)


class _BlockwiseTrainer(EpochTrainer):
    def __init__(
        self, dataset: _BlockwiseDataset, plan: TrainingPlan, weights: WeightState
    ) -> None:
        self.batch = dataset.batch
        self._dataset, self._plan, self._weights = dataset, plan, weights

    def run_epoch(self, row_indices: HostArray | None, losses: HostArray | None) -> int:
        dataset, rule, n_mistakes = self._dataset, self._plan.rule, 0
        if row_indices is not None:
            dataset = dataset.select_rows(row_indices)
        for block in dataset.iter_blocks():
            engine = self._plan.policy.select_engine(block.X, FLOAT32, rule)
            trainer = engine.create_trainer(rule, block, self._weights)
            n_mistakes += int(trainer.run_epochs(1, None, None)[0])
            self._weights = trainer.get_state()
        return n_mistakes

    def get_state(self) -> WeightState:
        return self._weights
