"""The epoch loop: when to stop, what to record, and which epoch's weights to keep."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._config import TrainingConfig
from .._core.calibration import Calibration
from .._core.sampling import EpochSchedule, RandomStream, make_validation_split
from .._core.weights import LinearModel, WeightState
from .._engines import EnginePolicy
from .._engines.base import Trainer
from .._fitted_model import (
    History,
    ReplayBuffer,
    StopReason,
    TrainingState,
    WeightOrigin,
)
from .._utils.array_api import HostArray
from .._utils.parallel import raise_if_cancelled
from .class_means import initialize_from_class_means
from .class_weight import reweight_minority_class
from .collinearity import initialize_from_residuals
from .dataset import Dataset, apply_to_selected_rows
from .minibatch import MinibatchTrainer
from .plan import TrainingPlan

_MAX_EPOCHS_PER_CALL = 2**14
_MAX_LOSSES_PER_CALL = 2**20


class TrainingResult(NamedTuple):
    """What the epochs of one fit produce."""

    weights: WeightState
    history: History
    random_stream: RandomStream

    def build_state(
        self,
        start: TrainingState,
        history: History,
        calibration: Calibration | None,
        replay_buffer: ReplayBuffer,
    ) -> TrainingState:
        """Return the state after the call that trained from `start`."""
        return start._replace(
            weights=self.weights,
            weight_origin=WeightOrigin.TRAINED,
            history=history,
            random_stream=self.random_stream,
            calibration=calibration,
            replay_buffer=replay_buffer,
        )


class ValidationSet(NamedTuple):
    """The rows that early stopping scores. Each is weighted by its step size."""

    dataset: Dataset
    labels: HostArray
    weights: HostArray
    policy: EnginePolicy

    def compute_accuracy(self, model: LinearModel) -> float:
        # On a copy, so that the best model doesn't also keep the engine's cache.
        predict = partial(apply_to_selected_rows, "predict", self.policy, copy(model))
        predicted = np.concatenate(self.dataset.map_batches(predict))
        return float(np.average(predicted == self.labels, weights=self.weights))


def split_validation(
    dataset: Dataset, state: TrainingState, config: TrainingConfig, policy: EnginePolicy
) -> tuple[Dataset, ValidationSet | None]:
    """Return the rows to train on and, with `early_stopping`, those to validate on."""
    if not config.early_stopping:
        return dataset, None
    targets = dataset.get_targets()
    training_rows, validation_rows = make_validation_split(
        targets.labels,
        targets.row_indices,
        config.validation_fraction,
        state.random_stream,
    )
    return dataset.select_rows(training_rows), ValidationSet(
        dataset.select_rows(validation_rows),
        targets.labels[validation_rows],
        targets.get_step_sizes(validation_rows).astype(np.float64),
        policy,
    )


def train_weights(
    dataset: Dataset,
    state: TrainingState,
    plan: TrainingPlan,
    validation_set: ValidationSet | None = None,
) -> TrainingResult:
    """Train the weights of `state` on `dataset`.

    With a `validation_set`, the result has the weights of the first best epoch. After
    a warm start, an epoch must also beat the weights that the call started with.

    Raises
    ------
    FloatingPointError
        If a score or a weight is not finite.
    """
    weights, random_stream = state.weights, state.random_stream
    if weights.model.n_classes == 1:  # the start of a stream, which makes no mistake
        dataset.check_finite()
        history = History(np.zeros(1, np.int64), "converged")
        return TrainingResult(weights, history, random_stream)
    best_score = -np.inf
    dataset = reweight_minority_class(dataset, state.statistics)
    if not state.is_warm_start:
        if plan.may_start_from_means and plan.max_epochs:
            weights = initialize_from_class_means(dataset, weights, plan.rule.margin)
            if weights is state.weights and not state.hidden_layer:
                weights = initialize_from_residuals(dataset, weights, plan)
    elif validation_set:
        best_score = validation_set.compute_accuracy(weights.prediction_model)
    create_trainer: Callable[[WeightState], Trainer]
    if plan.solver == "minibatch":  # which draws its own orders
        schedule = EpochSchedule("cyclic", None, dataset.size, random_stream)
        create_trainer = partial(MinibatchTrainer, dataset, plan, random_stream.seed)
    else:
        dataset, schedule = dataset.create_schedule(plan.sampling, random_stream)
        create_trainer = partial(dataset.create_trainer, plan, random_stream.seed)
    weights, history = _run_epochs(
        create_trainer, weights, schedule, plan, validation_set, best_score
    )
    weights.check_finite()  # the last updates may overflow without any score showing it
    return TrainingResult(weights, history, schedule.random_stream)


def _run_epochs(
    create_trainer: Callable[[WeightState], Trainer],
    start: WeightState,
    schedule: EpochSchedule,
    plan: TrainingPlan,
    validation_set: ValidationSet | None,
    best_score: float,
) -> tuple[WeightState, History]:
    """Run until an epoch has no mistake, a limit is reached or validation stalls."""
    trainer, dtype = create_trainer(start), start.model.dtype
    all_mistakes, all_losses = [np.empty(0, np.int64)], [np.empty(0, dtype)]
    scores: list[float] = []
    best_weights, best_epoch, epoch = start, 0, 0
    stop_reason: StopReason = "max_iter"

    with open_progress_bar(plan.verbose, plan.max_epochs, "epoch") as progress_bar:
        while epoch < plan.max_epochs:
            n_epochs, n_visits = _size_next_call(plan, epoch, schedule.size)
            if not n_visits:
                stop_reason = "max_steps"
                break
            n_epochs = 1 if validation_set else n_epochs
            n_epochs, order = schedule.get_next_orders(n_epochs, n_visits)
            losses = np.zeros((n_epochs, n_visits), dtype) if plan.record_loss else None
            raise_if_cancelled()
            mistakes = trainer.run_epochs(n_epochs, order, losses)
            schedule.advance_epochs(len(mistakes))
            epoch += len(mistakes)
            all_mistakes.append(mistakes)
            if losses is not None:
                all_losses.append(losses[: len(mistakes)].flatten())
            if progress_bar is not None:
                progress_bar.set_postfix(mistakes=int(mistakes[-1]), refresh=False)
                progress_bar.update(len(mistakes))

            if validation_set:
                weights = trainer.get_state()
                scores.append(validation_set.compute_accuracy(weights.prediction_model))
                if scores[-1] > best_score:
                    best_weights, best_epoch, best_score = weights, epoch, scores[-1]
            if not mistakes[-1]:
                # An epoch that may have missed a row proves nothing, so a temporary
                # trainer then checks every row.
                is_complete = n_visits == schedule.size and plan.sampling != "random"
                if is_complete or not _count_mistakes(create_trainer, trainer):
                    stop_reason = "converged"
                    break
            if validation_set and epoch - best_epoch >= plan.n_iter_no_change:
                stop_reason = "early_stopping"
                break

    history = History(
        np.concatenate(all_mistakes),
        stop_reason,
        np.concatenate(all_losses) if plan.record_loss else None,
        np.array(scores) if validation_set else None,
    )
    return (best_weights if validation_set else trainer.get_state()), history


def _count_mistakes(
    create_trainer: Callable[[WeightState], Trainer], trainer: Trainer
) -> int:
    return int(create_trainer(trainer.get_state()).run_epochs(1, None, None)[0])


def _size_next_call(plan: TrainingPlan, epoch: int, n_rows: int) -> tuple[int, int]:
    """Return the most epochs to request from the trainer, and the visits in each."""
    n_epochs = min(plan.max_epochs - epoch, _MAX_EPOCHS_PER_CALL)
    if plan.record_loss:
        n_epochs = min(n_epochs, max(1, _MAX_LOSSES_PER_CALL // n_rows))
    if plan.max_steps is None:
        return n_epochs, n_rows
    remaining_steps = max(0, int(plan.max_steps) - epoch * n_rows)
    if remaining_steps < n_rows:
        return 1, remaining_steps
    return min(n_epochs, remaining_steps // n_rows), n_rows


def open_progress_bar(
    verbose: bool, total: int, unit: str
) -> AbstractContextManager[Any]:
    """Return a context manager that gives a tqdm bar, or None unless `verbose`."""
    if not verbose:
        return nullcontext()
    from tqdm.auto import tqdm

    progress_bar: AbstractContextManager[Any] = tqdm(
        total=total, desc="Training", unit=unit
    )
    return progress_bar
