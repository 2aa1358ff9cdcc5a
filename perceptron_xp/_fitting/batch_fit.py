"""The entry point of `fit`: training on a whole data set."""

from .._config import TrainingConfig
from .._engines import EnginePolicy
from .._fitted_model import EMPTY_BUFFER, FittedModel, History, TrainingState
from .._utils.array_api import DType
from .calibration import train_and_calibrate
from .dataset import Dataset, DataSource
from .epoch_loop import split_validation
from .hidden_layer import LayerLimits, apply_hidden_layer, fit_hidden_layer
from .initialization import prepare_training, rescale_imported_weights
from .minibatch import fit_sample_statistics
from .plan import resolve_engine_policy, resolve_minibatch_policy, resolve_plan
from .solver_selection import resolve_solver
from .statistics import (
    explain_non_finite,
    fit_statistics,
    needs_statistics,
    select_inliers,
)

_AUTO_MARGIN_SCALE = 1.0
_MAX_UNITS, _MAX_SHRINKAGE = 4096, 3.0
_MIN_CLASS_RATIO = 4.0
"""The imbalance from which the minority of two classes is reweighted."""


def fit_model(
    source: DataSource,
    config: TrainingConfig,
    previous: FittedModel | None = None,
    dtype: DType | None = None,
) -> FittedModel:
    """Train on all rows of `source`.

    Parameters
    ----------
    source : DataSource
    config : TrainingConfig
        From `create_config`.
    previous : FittedModel, optional
        The model to continue from. By default a new one is initialized.
    dtype : numpy.dtype, optional
        The dtype of a new model. By default it is inferred from `X`.

    Returns
    -------
    FittedModel
    """
    previous_state = previous.state if previous else None
    dataset, state = prepare_training(
        source, config, previous_state, min_classes=2, dtype=dtype
    )
    if not dataset.size:
        raise ValueError(
            "Every row has weight zero, so there is nothing to train on. Give some "
            "row a sample_weight and class_weight above zero."
        )
    try:
        if state.awaits_hidden_layer:
            max_units = min(_MAX_UNITS, dataset.size + 256)
            limits = LayerLimits(max_units, _MAX_SHRINKAGE, _MIN_CLASS_RATIO)
            policy = EnginePolicy(config.engine)
            state = fit_hidden_layer(dataset, state, config, policy, limits)
        trained = _train_state(dataset, state, config)
    except FloatingPointError:
        raise explain_non_finite(dataset, state) from None
    if (
        _confirms_convergence(state.history, trained.history)
        and trained.statistics == state.statistics
    ):
        trained = trained._replace(
            weights=state.weights, random_stream=state.random_stream
        )
    return FittedModel(trained, dataset.context)


def _train_state(
    dataset: Dataset, state: TrainingState, config: TrainingConfig
) -> TrainingState:
    dataset = apply_hidden_layer(dataset, state.hidden_layer)
    solver, columns = resolve_solver(dataset, state, config), None
    if solver == "minibatch":  # which clips outliers
        engine_name, policy = resolve_minibatch_policy(dataset, state, config)
    else:
        engine_name, policy = resolve_engine_policy(dataset, state, config)
        dataset, columns = select_inliers(dataset, state, config, policy)
    dataset, validation_set = split_validation(dataset, state, config, policy)
    if needs_statistics(state, config):
        arguments = dataset, state, config, policy, _MIN_CLASS_RATIO
        if solver == "minibatch":
            state = fit_sample_statistics(*arguments)
        else:
            state = fit_statistics(*arguments, None if validation_set else columns)
        state = rescale_imported_weights(
            dataset, state, config, policy, _AUTO_MARGIN_SCALE
        )
    plan = resolve_plan(dataset, state, config, policy, _AUTO_MARGIN_SCALE, solver)
    result, calibration = train_and_calibrate(
        dataset, state, config, plan, validation_set, min_rows_for_offsets=0
    )
    history = result.history._replace(engine=engine_name, solver=solver)
    return result.build_state(state, history, calibration, EMPTY_BUFFER)


def _confirms_convergence(previous: History, latest: History) -> bool:
    """Return whether a warm start only confirmed that training had already converged.

    An uninterrupted fit would not have run that epoch, so it must not be averaged in.
    One batch without mistakes says nothing about the rest of a stream.
    """
    both_converged = previous.stop_reason == latest.stop_reason == "converged"
    return both_converged and not previous.is_incremental and not latest.mistakes.any()
