"""The entry point of `partial_fit`: one epoch over one batch of a stream."""

import math

from .._config import TrainingConfig
from .._core.calibration import Calibration
from .._core.moments import TrainingStatistics
from .._core.stream_state import MAX_WINDOW_SIZE, StreamState
from .._engines import EnginePolicy
from .._engines.base import TrainingBatch
from .._fitted_model import (
    EMPTY_BUFFER,
    FittedModel,
    History,
    ReplayBuffer,
    TrainingState,
    WeightOrigin,
)
from .calibration import record_seen_rows, train_and_calibrate, update_calibration
from .dataset import (
    Dataset,
    DataSource,
    MemoryDataset,
    concatenate_batches,
    copy_to_host,
)
from .drift import detect_drift
from .epoch_loop import train_weights
from .feature_growth import quantize_late_columns
from .hidden_layer import (
    MIN_STREAM_ROWS,
    LayerLimits,
    apply_hidden_layer,
    fit_hidden_layer,
    update_bin_edges,
)
from .initialization import prepare_training, rescale_imported_weights
from .plan import resolve_engine_policy, resolve_plan
from .statistics import (
    explain_non_finite,
    fit_statistics,
    has_raw_unit_weights,
    needs_statistics,
    select_inliers,
)
from .stream_statistics import HORIZON_ROWS, update_statistics

_AUTO_MARGIN_SCALE = 0.5
"""A single epoch is too short to reach a wide margin."""
_MIN_CLASS_RATIO = math.inf
"""One batch doesn't show which class is the minority, so none is reweighted."""
_LAYER_LIMITS = LayerLimits(
    max_units=1024, max_shrinkage=1.0, min_class_ratio=_MIN_CLASS_RATIO
)
_MIN_ROWS_FOR_STATISTICS = 64
_MIN_ROWS_FOR_OFFSETS = 64


def partial_fit_model(
    source: DataSource, config: TrainingConfig, previous: FittedModel | None
) -> FittedModel:
    """Train for one epoch on the rows of `source`.

    Parameters
    ----------
    source : DataSource
    config : TrainingConfig
        From `create_incremental_config`.
    previous : FittedModel or None
        The model to continue from. None starts a stream.

    Returns
    -------
    FittedModel
    """
    previous_state = previous.state if previous else None
    may_add_classes = config.classes is None and not config.is_sign
    min_classes = 1 if previous or may_add_classes else 2
    batch, state = prepare_training(source, config, previous_state, min_classes)
    if not batch.size:
        if previous:
            return previous
        history = History(engine=resolve_engine_policy(batch, state, config)[0])
        state = state._replace(history=history, weight_origin=WeightOrigin.TRAINED)
        return FittedModel(state, batch.context)
    try:
        dataset = batch
        if state.awaits_hidden_layer:
            dataset, state = _replay_for_hidden_layer(batch, state, config)
        elif state.hidden_layer:
            state = quantize_late_columns(batch, state, EnginePolicy(config.engine))
            state = update_bin_edges(batch, state, EnginePolicy(config.engine))
        elif state.is_warm_start and (
            state.replay_buffer.checkpoint or needs_statistics(state, config)
        ):
            dataset, state = _replay_for_statistics(batch, state)
        return FittedModel(_train_state(dataset, state, config), batch.context)
    except FloatingPointError:
        raise explain_non_finite(batch, state) from None


def _train_state(
    dataset: Dataset, state: TrainingState, config: TrainingConfig
) -> TrainingState:
    dataset = apply_hidden_layer(dataset, state.hidden_layer)
    engine_name, policy = resolve_engine_policy(dataset, state, config)
    if needs_statistics(state, config):
        dataset, state = _start_statistics(dataset, state, config, policy)
    elif state.statistics:
        dataset, state = _track_stream(dataset, state, config, policy)
    plan = resolve_plan(dataset, state, config, policy, _AUTO_MARGIN_SCALE)
    has_minority_class = state.statistics and state.statistics.minority_class
    calibration: Calibration | None
    if state.calibration and (config.probability or has_minority_class):
        calibration = update_calibration(dataset, state, config, policy)
        result = train_weights(dataset, state, plan)
    else:
        seen_rows = record_seen_rows(dataset, None) if config.probability else None
        result, calibration = train_and_calibrate(
            dataset, state, config, plan, None, _MIN_ROWS_FOR_OFFSETS, seen_rows
        )
    history = result.history._replace(engine=engine_name, is_incremental=True)
    return result.build_state(state, history, calibration, state.replay_buffer)


def _replay_for_hidden_layer(
    batch: Dataset, state: TrainingState, config: TrainingConfig
) -> tuple[Dataset, TrainingState]:
    """Buffer the batch or, once there are enough rows, fit the layer on them all.

    Returns the rows to train on, and the state to start from.
    """
    dataset = batch
    if state.replay_buffer.rows or batch.size < MIN_STREAM_ROWS:
        rows = _append_to_buffer(state.replay_buffer, batch)
        if rows.targets.size < MIN_STREAM_ROWS:
            return batch, state._replace(replay_buffer=ReplayBuffer(rows))
        dataset = MemoryDataset.from_host_batch(rows, batch.context)
    policy = EnginePolicy(config.engine)
    return dataset, fit_hidden_layer(dataset, state, config, policy, _LAYER_LIMITS)


def _append_to_buffer(buffer: ReplayBuffer, batch: Dataset) -> TrainingBatch:
    buffered = [buffer.rows] if buffer.rows else []
    return concatenate_batches([*buffered, *batch.map_batches(copy_to_host)])


def _replay_for_statistics(
    batch: Dataset, state: TrainingState
) -> tuple[Dataset, TrainingState]:
    """Return the rows and the state with which trained weights get statistics.

    A few rows give poor statistics. So until there are enough, each call returns to
    the weights from before the first, and trains on all the rows so far.
    """
    buffer = state.replay_buffer
    if not buffer.rows and batch.size >= _MIN_ROWS_FOR_STATISTICS:
        return batch, state
    checkpoint, rows = buffer.checkpoint or state, _append_to_buffer(buffer, batch)
    dataset = MemoryDataset.from_host_batch(rows, batch.context)
    is_enough = dataset.size >= _MIN_ROWS_FOR_STATISTICS
    buffer = EMPTY_BUFFER if is_enough else ReplayBuffer(rows, checkpoint)
    return dataset, checkpoint._replace(schema=state.schema, replay_buffer=buffer)


def _start_statistics(
    dataset: Dataset, state: TrainingState, config: TrainingConfig, policy: EnginePolicy
) -> tuple[Dataset, TrainingState]:
    """Take a stream's first statistics. Those of a short batch are provisional."""
    n_rows = dataset.size
    is_provisional = (
        (config.standardize or config.margin)
        and n_rows < MAX_WINDOW_SIZE
        and not has_raw_unit_weights(state, config)
    )
    if is_provisional and n_rows < _MIN_ROWS_FOR_STATISTICS:
        # The batch is just the first window of the stream.
        state = state._replace(
            statistics=TrainingStatistics(bool(config.standardize), 1.0),
            stream_state=StreamState(0, 1, None),
        )
        return _track_stream(dataset, state, config, policy)
    dataset, columns = select_inliers(dataset, state, config, policy)
    state = fit_statistics(dataset, state, config, policy, _MIN_CLASS_RATIO, columns)
    if is_provisional:
        window_size = min(MAX_WINDOW_SIZE, 2 * n_rows)
        stream = StreamState(n_rows, window_size, None)
        return dataset, state._replace(stream_state=stream)
    state = rescale_imported_weights(dataset, state, config, policy, _AUTO_MARGIN_SCALE)
    return dataset, state


def _track_stream(
    dataset: Dataset, state: TrainingState, config: TrainingConfig, policy: EnginePolicy
) -> tuple[Dataset, TrainingState]:
    """Adapt the statistics and the average to the batch, before training on it."""
    stream = state.stream_state or StreamState(HORIZON_ROWS)
    if not state.hidden_layer:  # whose outputs are bounded
        dataset, state, stream = update_statistics(
            dataset, state, stream, config, policy
        )
    weights, stream = detect_drift(dataset, state.weights, stream, policy)
    return dataset, state._replace(weights=weights, stream_state=stream)
