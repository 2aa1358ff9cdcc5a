"""The dataset and the state before a call's first row: classes and initial weights."""

from typing import Any

import numpy as np

from .._config import TrainingConfig
from .._core import textbook
from .._core.class_order import ClassOrder
from .._core.sampling import RandomStream
from .._core.sparse_weights import SparseWeightState
from .._core.weights import LinearModel, WeightState
from .._engines import EnginePolicy
from .._fitted_model import EMPTY_BUFFER, FittedModel, TrainingState, WeightOrigin
from .._preprocessing.schema_inference import SchemaOptions
from .._utils.array_api import (
    DType,
    HostArray,
    get_array_context,
    infer_model_dtype,
    is_non_numpy_array,
    is_sparse,
    to_host,
)
from .._utils.labels import (
    UNKNOWN_CLASS,
    as_classes,
    check_model_size,
    concatenate_labels,
    find_class_indices,
    preview_labels,
)
from .._utils.validation import as_host_array
from .calibration import score_rows
from .dataset import Dataset, DataSource, LabeledData
from .feature_growth import adopt_schema, scale_new_numbers
from .plan import resolve_margin
from .targets import TargetEncoder, compute_class_weights

_TYPICAL_SCORE_GAP = 1.0
"""In margins, the median gap between a trained model's two best scores."""
_IMPORTED_VISITS = 1000
"""The row visits that imported weights count for in the average."""


def prepare_training(
    source: DataSource,
    config: TrainingConfig,
    previous: TrainingState | None,
    min_classes: int,
    dtype: DType | None = None,
) -> tuple[Dataset, TrainingState]:
    """Load and validate the data, and return it with the state to train from.

    Parameters
    ----------
    source : DataSource
    config : TrainingConfig
    previous : TrainingState or None
        The state to continue from. New labels are added to it as classes.
    min_classes : {1, 2}
        The fewest classes that the model may have.
    dtype : numpy.dtype, optional
        The dtype of a new model. By default it is inferred from `X`.
    """
    options = SchemaOptions(
        config.fill_missing, config.column_types, config.is_incremental
    )
    data = source.load_data(previous, options)
    if config.column_types and data.schema is None:
        raise ValueError(
            "column_types applies to a table, but the training data is an array. Pass "
            "X as a DataFrame or as dicts, or set column_types=None."
        )
    old_schema = previous.schema if previous else None
    previous = previous and adopt_schema(previous, data.schema)
    class_order = _resolve_classes(config, previous, data.unique_labels)
    if (n_classes := len(class_order.labels)) < min_classes:
        check_model_size(data.matrix.shape[1], n_classes)  # which raises
    random_stream = previous.random_stream if previous else RandomStream()
    if config.is_random:
        random_stream = random_stream.with_seed(config.random_state)
    if previous:
        state = _resume_state(previous, config, class_order, random_stream)
    else:
        state = _create_state(data, config, class_order, random_stream, dtype)
    dataset = _encode_dataset(data, state, config)
    if old_schema and not config.is_incremental:
        state = scale_new_numbers(dataset, state, old_schema, config)
    return dataset, state


def _resolve_classes(
    config: TrainingConfig, previous: TrainingState | None, observed: HostArray
) -> ClassOrder:
    """Return the previous classes, then the declared or else the `observed` ones."""
    declared = None if config.classes is None else as_classes(config.classes)
    labels = observed if declared is None else declared
    if previous is None:
        return ClassOrder.from_classes(labels, config.is_sign)
    class_order = previous.class_order
    if declared is None and (previous.has_fixed_classes or class_order.is_sign):
        return class_order
    indices = find_class_indices(class_order.labels, labels, allow_unknown=True)
    n_new = indices.count(UNKNOWN_CLASS)
    omits_classes = len(indices) - n_new < len(class_order.labels)
    if declared is not None and (omits_classes or (n_new and class_order.is_sign)):
        raise ValueError(
            f"classes is {preview_labels(declared)}, but the model was started with "
            f"{preview_labels(class_order.labels)}. Keep all of those, or fit a new "
            "model."
        )
    if not n_new:
        return class_order
    new_labels = labels[np.equal(indices, UNKNOWN_CLASS)]
    all_labels = concatenate_labels([class_order.labels, new_labels])
    return ClassOrder.from_classes(as_classes(all_labels))


def _create_state(
    data: LabeledData,
    config: TrainingConfig,
    class_order: ClassOrder,
    random_stream: RandomStream,
    dtype: DType | None,
) -> TrainingState:
    matrix, n_features = data.matrix, int(data.matrix.shape[1])
    has_sparse_weights = is_sparse(matrix) and config.has_zero_init
    # A stream that starts with one class needs room for a second.
    check_model_size(n_features, max(2, len(class_order.labels)), has_sparse_weights)
    weights = initialize_weights(
        config,
        n_features,
        class_order,
        dtype or infer_model_dtype(matrix),
        random_stream.seed,
        has_sparse_weights,
    )
    return TrainingState(
        weights.with_averaging(bool(config.average)),
        class_order,
        WeightOrigin.INITIALIZED,
        random_stream=random_stream,
        has_fixed_classes=config.classes is not None,
        schema=data.schema,
        awaits_hidden_layer=bool(config.n_hidden),
    )


def _resume_state(
    state: TrainingState,
    config: TrainingConfig,
    class_order: ClassOrder,
    random_stream: RandomStream,
) -> TrainingState:
    if class_order is not state.class_order:
        state = _add_classes(state, class_order)
    return state._replace(
        weights=state.weights.with_averaging(bool(config.average)),
        random_stream=random_stream,
        has_fixed_classes=state.has_fixed_classes or config.classes is not None,
    )


def _add_classes(state: TrainingState, class_order: ClassOrder) -> TrainingState:
    weights, statistics, buffer = state.weights, state.statistics, state.replay_buffer
    n_features, n_classes = weights.model.n_features, len(class_order.labels)
    check_model_size(n_features, n_classes, isinstance(weights, SparseWeightState))
    return state._replace(
        weights=weights.with_n_classes(n_classes),
        class_order=class_order,
        statistics=statistics and statistics._replace(minority_class=None),
        calibration=state.calibration and state.calibration.with_n_classes(n_classes),
        replay_buffer=EMPTY_BUFFER if buffer.checkpoint else buffer,
    )


def _encode_dataset(
    data: LabeledData, state: TrainingState, config: TrainingConfig
) -> Dataset:
    """Encode the targets, and validate any rows that training may not visit."""
    classes, dtype = state.class_order.labels, state.weights.model.dtype
    class_weights = None
    if config.class_weight is not None:
        counts = _count_class_rows(data, classes)
        class_weights = compute_class_weights(config.class_weight, classes, counts)
    encoder = TargetEncoder(classes, config.learning_rate, class_weights, dtype)
    dataset = data.encode_targets(encoder)
    if dataset.size < data.n_rows or not config.visits_every_row:
        dataset.check_finite()
    if not dataset.size:
        has_weight = True if class_weights is None else class_weights
        if np.logical_and(_count_class_rows(data, classes), has_weight).any():
            raise ValueError(
                "learning_rate × sample_weight × class_weight rounds to zero in "
                f"{dtype}, so nothing would be learnt. Raise learning_rate or the "
                "weights."
            )
    return dataset


def _count_class_rows(data: LabeledData, classes: HostArray) -> HostArray:
    counts = np.zeros(len(classes), np.int64)
    counts[find_class_indices(classes, data.unique_labels)] = data.count_labels()
    return counts


def initialize_weights(
    config: TrainingConfig,
    n_features: int,
    class_order: ClassOrder,
    dtype: DType,
    seed: int | None,
    is_sparse_model: bool,
) -> WeightState:
    """Return the weights that `config.init` specifies. Only zeros can be sparse."""
    if config.has_zero_init:  # the same in any class order
        shape = n_features + 1, len(class_order.labels)
        if is_sparse_model:
            return SparseWeightState.create_zeros(shape, dtype)
        return WeightState(LinearModel(np.zeros(shape, dtype)))
    shape, rng = (n_features, class_order.n_free_classes), np.random.default_rng(seed)
    if callable(config.init):
        stacked = _stack_parameters(config.init(*shape, rng), shape, "init must return")
        parameters = class_order.from_sorted_order(stacked)
    else:
        stacked = np.vstack(textbook.random_initialization(*shape, rng))
        parameters = class_order.from_declared_order(stacked)
    if not config.fit_intercept:
        parameters[-1] = 0
    return _to_weight_state(parameters, dtype, "init must return")


def import_weights(
    weights: Any, biases: Any, classes: Any, is_sign: bool
) -> FittedModel:
    """Return a model of the user's weights, whose columns follow `classes`."""
    class_order = ClassOrder.from_classes(as_classes(classes), is_sign)
    context = get_array_context(weights)
    if not is_non_numpy_array(weights):
        weights = as_host_array(weights, "weights")
    n_features = weights.shape[0] if weights.ndim else 0
    check_model_size(n_features, len(class_order.labels))
    stacked = _stack_parameters(
        (weights, biases),
        (max(1, n_features), class_order.n_free_classes),
        "from_weights takes a row for each feature and a column for each class:",
    )
    parameters, dtype = (
        class_order.from_declared_order(stacked),
        infer_model_dtype(weights),
    )
    weight_state = _to_weight_state(parameters, dtype, "from_weights takes")
    state = TrainingState(weight_state, class_order, WeightOrigin.IMPORTED)
    return FittedModel(state, context)


def rescale_imported_weights(
    dataset: Dataset,
    state: TrainingState,
    config: TrainingConfig,
    policy: EnginePolicy,
    auto_margin_scale: float,
) -> TrainingState:
    """Scale imported weights up to the margin, so that a few updates don't undo them.

    Any other `state` is returned as is. `auto_margin_scale` is as in `resolve_plan`.
    """
    is_imported = state.weight_origin is WeightOrigin.IMPORTED
    if not (is_imported and config.margin and config.max_iter):
        return state
    best_two = np.sort(score_rows(dataset, policy, state.weights.model).scores)[:, -2:]
    if not (score_gap := float(np.median(best_two[:, -1] - best_two[:, 0]))):
        return state
    gain, margin = 1.0, resolve_margin(state, config, auto_margin_scale)
    while 2 * gain * score_gap <= _TYPICAL_SCORE_GAP * margin:
        gain *= 2  # a power of two, so that no weight is rounded
    return state._replace(weights=state.weights.restart_average(gain, _IMPORTED_VISITS))


def _stack_parameters(
    pair: Any, weights_shape: tuple[int, int], error_prefix: str
) -> HostArray:
    """Return the user's (weights, biases) as one float64 array, biases last."""
    n_features, n_columns = weights_shape
    parts = pair if isinstance(pair, tuple | list) else [pair]
    arrays = [to_host(part) for part in parts]
    shapes, expected = [array.shape for array in arrays], [weights_shape, (n_columns,)]
    if shapes != expected and not (n_columns == 1 and shapes == [(n_features,), ()]):
        raise ValueError(
            f"{error_prefix} (weights, biases) with shapes {expected}, but that is a "
            f"{type(pair).__name__} with shapes {shapes}."
        )
    return np.vstack([part.reshape(-1, n_columns) for part in arrays], dtype=np.float64)


def _to_weight_state(
    parameters: HostArray, dtype: DType, error_prefix: str
) -> WeightState:
    with np.errstate(over="ignore"):
        parameters = parameters.astype(dtype)
    if not np.isfinite(parameters).all():
        raise ValueError(f"{error_prefix} values that are finite in {dtype}.")
    # Adding zero turns −0.0 into 0.0, as a dense update does but a sparse one doesn't.
    return WeightState(LinearModel(parameters + 0))
