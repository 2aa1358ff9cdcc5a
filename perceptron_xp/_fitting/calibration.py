"""Calibration, on the scores of rows that the model has not been trained on."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from .._config import TrainingConfig
from .._core.calibration import (
    Calibration,
    CalibrationSample,
    SeenRows,
    compute_calibration,
    compute_mean_gap,
    refine_calibration,
)
from .._core.sampling import RandomStream, make_stratified_folds
from .._core.sparse_weights import SparseWeightState
from .._core.weights import LinearModel
from .._engines import EnginePolicy
from .._engines.base import TrainingBatch
from .._fitted_model import TrainingState, WeightOrigin
from .._utils.array_api import HostArray
from .class_weight import fit_bias_correction
from .dataset import Dataset, apply_to_selected_rows
from .epoch_loop import TrainingResult, ValidationSet, train_weights
from .plan import TrainingPlan
from .repeated_rows import find_first_copies, hash_rows
from .row_sample import get_sample_positions

_MIN_FOLDS = 2
_SUFFICIENT_ROWS, _SUFFICIENT_MINORITY_ROWS = 2000, 600
"""No more folds are run than hold out this many rows in all, and this many outside the
most frequent class."""
_MAX_PREVIOUS_EPOCHS = 100
_MAX_SCORES, _MIN_SCORED_ROWS = 2**19, 16
"""Rows are sampled to give at most this many scores, which bounds the memory."""
_MIN_ROWS_PER_CLASS = 20
"""With fewer scored rows in the mean class, offsets would mostly fit noise."""
_MAX_SEEN_HASHES = 1024
_GAP_HORIZON_ROWS = 200


def train_and_calibrate(
    dataset: Dataset,
    state: TrainingState,
    config: TrainingConfig,
    plan: TrainingPlan,
    validation_set: ValidationSet | None,
    min_rows_for_offsets: int,
    seen_rows: SeenRows | None = None,
) -> tuple[TrainingResult, Calibration | None]:
    """Train the weights, and fit a new calibration if the model needs one.

    With `probability`, the calibration comes from the `validation_set`, or else from
    folds that are trained beside the model. It has bias offsets only if it rests on
    at least `min_rows_for_offsets` rows. Without `probability`, it only undoes the
    reweighting of a minority class. Any `seen_rows` are kept in the result, for
    `update_calibration`.
    """
    train_model = partial(train_weights, dataset, state, plan, validation_set)
    if not config.probability:
        result = train_model()
        if not (state.statistics and state.statistics.minority_class):
            return result, None
        model, margin = result.weights.prediction_model, plan.rule.margin
        return result, fit_bias_correction(dataset, plan.policy, model, margin)

    fold_fits = [] if validation_set else _create_fold_fits(dataset, state, plan)
    n_classes = state.weights.model.n_classes
    result, *samples = dataset.run_fits([train_model, *fold_fits], plan, n_classes)
    if not samples:  # without a validation set, no class has a row to hold out
        scored = validation_set.dataset if validation_set else dataset
        samples = [score_rows(scored, plan.policy, result.weights.prediction_model)]
    scores, labels, step_sizes = _concatenate_samples(samples)
    sample = CalibrationSample(scores, labels, step_sizes / step_sizes.mean())
    fits_offsets = bool(config.fit_intercept) and len(labels) >= min_rows_for_offsets
    fits_offsets &= n_classes == 2 or len(labels) >= _MIN_ROWS_PER_CLASS * n_classes
    calibration = compute_calibration(sample, fits_offsets)
    if seen_rows:
        logit_gap = compute_mean_gap(scores) / calibration.temperature
        calibration = calibration._replace(
            seen_rows=seen_rows._replace(logit_gap=logit_gap)
        )
    return result, calibration


def update_calibration(
    dataset: Dataset, state: TrainingState, config: TrainingConfig, policy: EnginePolicy
) -> Calibration:
    """Refine the calibration of `state` with rows that it has yet to be trained on.

    The scores of rows that it was trained on before are too good. With those, the
    temperature only follows the growth of the scores.
    """
    previous = state.calibration
    assert previous is not None
    model, statistics = state.weights.prediction_model, state.statistics
    scores, labels, step_sizes = score_rows(dataset, policy, model)
    seen_rows, mean_gap = None, compute_mean_gap(scores)
    if config.probability:
        seen_rows = record_seen_rows(dataset, previous.seen_rows)
    rate = len(labels) / (len(labels) + _GAP_HORIZON_ROWS)
    if seen_rows and seen_rows.is_repeating and seen_rows.logit_gap and mean_gap:
        growth = mean_gap / seen_rows.logit_gap / previous.temperature
        temperature = previous.temperature * (1 + rate * (growth - 1))
        return previous._replace(temperature=temperature, seen_rows=seen_rows)
    typical_step_size = float(step_sizes.mean())
    if statistics and not statistics.minority_class:
        typical_step_size = statistics.effective_sample_weight * config.learning_rate
    sample = CalibrationSample(scores, labels, step_sizes / typical_step_size)
    refined = refine_calibration(previous, sample, bool(config.fit_intercept))
    if seen_rows:
        logit_gap = mean_gap / refined.temperature
        logit_gap += (1 - rate) * ((seen_rows.logit_gap or logit_gap) - logit_gap)
        seen_rows = seen_rows._replace(logit_gap=logit_gap)
    return refined._replace(
        provides_probabilities=bool(config.probability), seen_rows=seen_rows
    )


def record_seen_rows(dataset: Dataset, seen_rows: SeenRows | None) -> SeenRows:
    """Return `seen_rows` with those of `dataset`, and whether most were seen before."""
    known, is_repeating, logit_gap = seen_rows or (np.empty(0, np.int64), False, 0.0)
    hashes = hash_rows(dataset)
    hashes = hashes[hashes != 0]
    if len(known) == _MAX_SEEN_HASHES:
        hashes = hashes[hashes <= known[-1]]
    if len(hashes):
        is_repeating = 2 * int(np.isin(hashes, known).sum()) > len(hashes)
        known = np.union1d(known, hashes)[:_MAX_SEEN_HASHES]
    return SeenRows(known, is_repeating, logit_gap)


def score_rows(
    dataset: Dataset, policy: EnginePolicy, model: LinearModel
) -> CalibrationSample:
    """Return the selected rows' scores and labels, weighted by their step sizes.

    If there would be too many scores, they are those of a sample of the rows.
    """
    if dataset.size > (
        max_rows := max(_MIN_SCORED_ROWS, _MAX_SCORES // model.n_classes)
    ):
        rows = dataset.get_targets().get_row_indices()
        dataset = dataset.select_rows(rows[get_sample_positions(len(rows), max_rows)])
    samples = dataset.map_batches(partial(_score_batch, policy, model))
    return _concatenate_samples(samples)


def _score_batch(
    policy: EnginePolicy, model: LinearModel, batch: TrainingBatch
) -> CalibrationSample:
    targets = batch.targets
    rows = slice(None) if targets.row_indices is None else targets.row_indices
    step_sizes = targets.get_step_sizes(rows).astype(np.float64)
    scores = apply_to_selected_rows("compute_scores", policy, model, batch)
    return CalibrationSample(scores, targets.labels[rows], step_sizes)


def _concatenate_samples(samples: Sequence[CalibrationSample]) -> CalibrationSample:
    if len(samples) == 1:
        return samples[0]
    return CalibrationSample(*map(np.concatenate, zip(*samples, strict=True)))


def _create_fold_fits(
    dataset: Dataset, state: TrainingState, plan: TrainingPlan
) -> list[Callable[[], CalibrationSample]]:
    """Return, for each fold, a fit of a similar model that scores the held-out rows."""
    max_epochs, weights = plan.max_epochs, state.weights
    if state.is_warm_start:  # these weights have seen the rows that a fold holds out
        if weights.is_averaging:
            previous_epochs = weights.n_visits // dataset.size
        else:
            previous_epochs = len(state.history.mistakes)
        max_epochs += min(previous_epochs, _MAX_PREVIOUS_EPOCHS)
        if not max_epochs:
            raise ValueError(
                "probability=True calibrates by training models like this one, which "
                "max_iter=0 rules out. Raise it, or use CalibratedClassifierCV."
            )
        model = weights.model
        zeros = SparseWeightState.create_zeros(model.shape, model.dtype)
        zeros = zeros.with_scaling(model.scaling).with_averaging(weights.is_averaging)
        state = state._replace(weights=zeros, weight_origin=WeightOrigin.INITIALIZED)
    fold_plan = plan._replace(max_epochs=max_epochs, verbose=False)
    return [
        partial(_fit_and_score_fold, dataset, state, fold_plan, *fold)
        for fold in _split_folds(dataset, state.random_stream, weights.model.n_features)
    ]


def _fit_and_score_fold(
    dataset: Dataset,
    state: TrainingState,
    plan: TrainingPlan,
    training_rows: HostArray,
    held_out_rows: HostArray,
) -> CalibrationSample:
    result = train_weights(dataset.select_rows(training_rows), state, plan)
    model = result.weights.prediction_model
    return score_rows(dataset.select_rows(held_out_rows), plan.policy, model)


def _split_folds(
    dataset: Dataset, random_stream: RandomStream, n_features: int
) -> list[tuple[HostArray, HostArray]]:
    """Return the training rows and the held-out rows of each fold that is run.

    All copies of a row are in the same fold.
    """
    targets = dataset.get_targets()
    labels, rows = targets.labels, targets.get_row_indices()
    first = find_first_copies(dataset, labels[rows], n_features)
    if first is None:
        return _split_rows(labels, rows, random_stream)
    first_rows = rows[first]
    return [
        (rows[np.isin(first_rows, training)], rows[np.isin(first_rows, held_out)])
        for training, held_out in _split_rows(
            labels, np.unique(first_rows), random_stream
        )
    ]


def _split_rows(
    labels: HostArray, rows: HostArray, random_stream: RandomStream
) -> list[tuple[HostArray, HostArray]]:
    n_rows, counts = len(rows), np.bincount(labels[rows])
    n_minority_rows = max(1, n_rows - int(counts.max()))
    n_sufficient = max(
        _SUFFICIENT_ROWS, _SUFFICIENT_MINORITY_ROWS * n_rows // n_minority_rows
    )
    n_folds = max(_MIN_FOLDS, n_rows // n_sufficient)
    n_used_folds = min(n_folds, -(-n_sufficient * n_folds // n_rows))
    folds = make_stratified_folds(labels, rows, n_folds, n_used_folds, random_stream)
    # A class's only row can't be held out, as the fold would then lack the class.
    return [
        (np.sort(np.concatenate([training, held_out[is_only]])), held_out[~is_only])
        for training, held_out in folds
        if not (is_only := counts[labels[held_out]] == 1).all()
    ]
