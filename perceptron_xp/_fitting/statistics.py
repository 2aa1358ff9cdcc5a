"""A model's first statistics: its scaling, and what its margin is measured in."""

from .._config import TrainingConfig
from .._core.moments import MinorityClass, Moments, TrainingStatistics
from .._core.scaling import ColumnStatistics, make_scaling
from .._core.weights import LinearModel
from .._engines import EnginePolicy
from .._fitted_model import TrainingState
from .._utils.array_api import DType
from .._utils.validation import make_overflow_error
from .class_weight import find_minority_class
from .dataset import Dataset
from .negligible_columns import find_negligible_columns
from .outliers import compute_column_statistics, exclude_outliers
from .targets import is_safe_learning_rate


def needs_statistics(state: TrainingState, config: TrainingConfig) -> bool:
    """Return whether `state` lacks statistics for `config`, or has other ones."""
    if state.statistics is None:
        return bool(config.standardize or config.margin)
    if state.statistics.minority_class and not config.reweights_minority_class:
        return True
    return state.statistics.standardized != config.standardize


def has_raw_unit_weights(state: TrainingState, config: TrainingConfig) -> bool:
    """Return whether the weights must be converted when the scaling changes.

    Zero and random initial weights are meant for standardized rows, and stay as is.
    """
    return state.is_warm_start or callable(config.init)


def select_inliers(
    dataset: Dataset, state: TrainingState, config: TrainingConfig, policy: EnginePolicy
) -> tuple[Dataset, ColumnStatistics | None]:
    """Return the rows to train on, and their statistics if those were computed.

    Only a linear model that standardizes is affected by outliers.
    """
    if not config.standardize or state.hidden_layer:
        return dataset, None
    return exclude_outliers(dataset, policy, state.weights.model.dtype)


def fit_statistics(
    dataset: Dataset,
    state: TrainingState,
    config: TrainingConfig,
    policy: EnginePolicy,
    min_class_ratio: float,
    columns: ColumnStatistics | None = None,
) -> TrainingState:
    """Return `state` with the statistics of `dataset`, and in the units they give.

    If `config` needs none, the statistics and the scaling are dropped.
    `min_class_ratio` is as in `find_minority_class`. Rows with outliers are ignored.
    `columns` saves a pass, if `select_inliers` returned it with `dataset`.
    """
    weights, model = state.weights, state.weights.model
    if not (config.standardize or config.margin):
        weights = weights.convert_units(None)
        return state._replace(weights=weights, statistics=None, stream_state=None)
    if columns is None:
        dataset, columns = select_inliers(dataset, state, config, policy)
    columns = columns or compute_column_statistics(dataset, policy, model.dtype)
    scaling, has_text = None, False
    if config.standardize:
        shift, scale, _, has_text = columns.propose_scaling(
            model.dtype, config.fit_intercept
        )
        is_tiny = columns.find_tiny_columns()
        is_negligible = find_negligible_columns(dataset, columns, is_tiny, model.dtype)
        shift[is_negligible], scale[is_negligible] = 0, 1
        scaling = make_scaling(columns.columns, shift, scale)
        squared_norm = columns.compute_mean_squared_norm(shift, scale)
    else:
        squared_norm = columns.compute_mean_squared_norm(0.0, 1.0)
    if has_raw_unit_weights(state, config):
        weights = weights.convert_units(scaling)
    else:
        weights = weights.with_scaling(scaling)
    statistics = build_statistics(
        columns.moments, model, config, min_class_ratio, squared_norm, has_text
    )
    return state._replace(weights=weights, statistics=statistics, stream_state=None)


def build_statistics(
    moments: Moments,
    model: LinearModel,
    config: TrainingConfig,
    min_class_ratio: float,
    mean_squared_norm: float,
    has_text_features: bool = False,
) -> TrainingStatistics:
    """Complete the statistics with those of the step sizes in `moments`."""
    minority_class = None
    if config.reweights_minority_class and model.n_classes == 2:
        minority_class = find_minority_class(
            moments.step_size_sums, min_class_ratio, has_text_features
        )
    return TrainingStatistics(
        bool(config.standardize),
        mean_squared_norm,
        compute_effective_weight(moments, config, model.dtype, minority_class),
        has_text_features,
        minority_class,
    )


def compute_effective_weight(
    moments: Moments,
    config: TrainingConfig,
    dtype: DType,
    minority_class: MinorityClass | None = None,
) -> float:
    """Return the typical step size over the learning rate, as `dtype` rounds that."""
    rate = float(config.learning_rate)
    rate = float(dtype.type(rate)) if is_safe_learning_rate(rate) else rate
    return moments.step_size_sums.compute_weighted_mean(minority_class) / rate


def explain_non_finite(dataset: Dataset, state: TrainingState) -> Exception:
    """Find the cause of a `FloatingPointError` in training.

    Raises `NonFiniteValueError` if `X` has a NaN or an infinity, and else returns the
    error for an overflow.
    """
    dataset.check_finite()
    return make_overflow_error(state.weights.model.dtype)
