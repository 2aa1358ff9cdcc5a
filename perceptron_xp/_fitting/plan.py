"""From a `TrainingConfig` and the data to a `TrainingPlan`, with no "auto" left."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._config import TrainingConfig
from .._core.update_rule import CustomUpdate, UpdateRule
from .._engines import EnginePolicy
from .._fitted_model import TrainingState

if TYPE_CHECKING:
    from .dataset import Dataset

_MIN_EPOCHS, _MIN_SLOW_EPOCHS, _MIN_MINIBATCH_EPOCHS = 6, 12, 2
_MAX_FLOAT = {size: float(np.finfo(f"f{size}").max) for size in (4, 8)}


class TrainingPlan(NamedTuple):
    """Everything that the epoch loop and its trainers need to know."""

    rule: UpdateRule
    policy: EnginePolicy
    max_epochs: int
    sampling: str
    max_steps: int | None
    n_iter_no_change: int
    record_loss: bool
    verbose: bool
    may_start_from_means: bool
    """Whether new weights may start from the class means, for `init="auto"`."""
    solver: str
    relative_step_size: float
    """For the mini-batch solver: a narrower margin means a larger step."""


def resolve_engine_policy(
    dataset: "Dataset", state: TrainingState, config: TrainingConfig
) -> tuple[str, EnginePolicy]:
    """Return the training engine's name, and the policy for the rest of the call."""
    model = state.weights.model
    max_epochs = _resolve_max_epochs(config, dataset.size, _MIN_EPOCHS)
    return EnginePolicy(config.engine).resolve_for_training(
        dataset.matrix,
        model.dtype,
        _create_rule(state, config, 0.0),
        dataset.get_workload(model.n_classes, max_epochs),
    )


def resolve_minibatch_policy(
    dataset: "Dataset", state: TrainingState, config: TrainingConfig
) -> tuple[str, EnginePolicy]:
    """As `resolve_engine_policy`, for the mini-batch solver."""
    max_epochs = _resolve_max_epochs(config, dataset.size, _MIN_MINIBATCH_EPOCHS)
    return EnginePolicy(config.engine).resolve_for_minibatch(
        dataset.matrix, state.weights.model, max_epochs * dataset.size
    )


def resolve_plan(
    dataset: "Dataset",
    state: TrainingState,
    config: TrainingConfig,
    policy: EnginePolicy,
    auto_margin_scale: float,
    solver: str = "sequential",
) -> TrainingPlan:
    """Resolve the parameters that depend on the data.

    Parameters
    ----------
    dataset : Dataset
        The rows to train on.
    state : TrainingState
        With statistics, if `config` needs them.
    config : TrainingConfig
    policy : EnginePolicy
        From `resolve_engine_policy`.
    auto_margin_scale : float
        The factor on a linear model's `margin="auto"`.
    solver : {"sequential", "minibatch"}
    """
    learns_slowly = bool(
        (state.statistics and state.statistics.has_text_features)
        or (state.hidden_layer and state.weights.model.n_classes > 2)
    )
    margin = resolve_margin(state, config, auto_margin_scale) if config.margin else 0.0
    min_epochs, relative_step_size = (
        (_MIN_SLOW_EPOCHS if learns_slowly else _MIN_EPOCHS),
        1.0,
    )
    if solver == "minibatch":
        min_epochs = _MIN_MINIBATCH_EPOCHS
        if config.margin != "auto":
            relative_step_size = _get_auto_margin(state, 1.0) / float(config.margin)
    return TrainingPlan(
        _create_rule(state, config, margin),
        policy,
        _resolve_max_epochs(config, dataset.size, min_epochs),
        config.sampling,
        config.max_steps,
        config.n_iter_no_change,
        config.record_loss,
        config.verbose,
        config.init == "auto" and margin > 0 and solver == "sequential",
        solver,
        relative_step_size,
    )


def resolve_margin(
    state: TrainingState, config: TrainingConfig, auto_margin_scale: float
) -> float:
    """Return the margin in score units, rounded to the model's dtype.

    Raises
    ------
    FloatingPointError
        If it overflows that dtype.
    """
    statistics, model = state.statistics, state.weights.model
    assert statistics is not None
    step_size = float(config.learning_rate) * statistics.effective_sample_weight
    if config.margin == "auto":
        relative_margin = _get_auto_margin(state, auto_margin_scale)
    else:
        relative_margin = float(config.margin)
    margin = relative_margin * step_size * statistics.mean_squared_norm
    if not margin <= _MAX_FLOAT[model.dtype.itemsize]:
        raise FloatingPointError
    return float(model.dtype.type(margin))


def _get_auto_margin(state: TrainingState, linear_scale: float) -> float:
    if state.hidden_layer:
        return state.hidden_layer.margin
    return (4 if state.weights.model.n_classes == 2 else 2) * linear_scale


def _resolve_max_epochs(config: TrainingConfig, n_rows: int, min_epochs: int) -> int:
    """For `max_iter="auto"`: the more rows there are, the fewer epochs they need."""
    if config.max_iter != "auto":
        return int(config.max_iter)
    return min(20, max(min_epochs, round(500 / max(1, n_rows) ** 0.5)))


def _create_rule(
    state: TrainingState, config: TrainingConfig, margin: float
) -> UpdateRule:
    update = config.update and CustomUpdate(config.update, state.class_order)
    return UpdateRule(bool(config.fit_intercept), config.is_sign, margin, update)
