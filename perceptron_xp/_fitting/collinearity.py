"""Nearly collinear columns, such as an opening and a closing price.

Their difference is tiny beside either column, so the perceptron would need very many
updates to learn it. Replacing one column by its residual after regression on the other
gives that difference a variance of its own.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from .._core.sampling import get_fixed_shuffle
from .._core.weights import LinearModel, WeightState
from .._engines.base import TrainingBatch
from .._preprocessing.hidden_layer import Residuals
from .._utils.array_api import HOST, HostArray, to_dense_host
from .dataset import Dataset, MemoryDataset
from .plan import TrainingPlan
from .row_sample import compute_label_association, get_sample_positions, sample_columns

_MAX_FEATURES = 256
"""Wider data isn't searched for pairs, whose number is quadratic in the width."""
_MIN_ROWS = 64
_SCREENING_ROWS, _REGRESSION_ROWS, _TRAINING_ROWS = 24, 512, 4096
_MIN_SQUARED_CORRELATION = 0.99
_MIN_RELATIVE_RESIDUAL = 2.0**-14
"""A smaller residual, relative to its column's range, may be rounding error."""
_MIN_ASSOCIATION = 0.02
_N_EPOCHS = 10


class _Pairs(NamedTuple):
    columns: HostArray
    references: HostArray


@np.errstate(all="ignore")
def fit_residuals(values: HostArray, labels: HostArray) -> Residuals | None:
    """Return the residuals that say more about the `labels` than their columns do."""
    if len(values) < _MIN_ROWS or values.shape[1] > _MAX_FEATURES:
        return None
    screened = values[get_sample_positions(len(values), _SCREENING_ROWS)]
    if not (pairs := _find_collinear_pairs(screened)):
        return None
    return _regress_pairs(values, labels, pairs)


def _regress_pairs(
    values: HostArray, labels: HostArray, pairs: _Pairs
) -> Residuals | None:
    dependent, reference = (values[:, part].astype(np.float64) for part in pairs)
    x, y = (part - _sum_rows(part) / len(part) for part in (reference, dependent))
    slopes = _sum_rows(x * y) / _sum_rows(x * x)
    residuals = y - slopes * x
    ratios = _sum_rows(residuals * residuals) / _sum_rows(y * y)
    associations = compute_label_association(np.hstack([residuals, y]), labels)
    of_residuals, of_columns = associations.reshape(2, -1)
    is_kept = (
        (ratios < 1 - _MIN_SQUARED_CORRELATION)
        & (ratios > _MIN_RELATIVE_RESIDUAL * _MIN_RELATIVE_RESIDUAL)
        & (of_residuals > np.maximum(_MIN_ASSOCIATION, of_columns / 2))
    )
    if not is_kept.any():
        return None
    slopes = slopes.astype(values.dtype)
    return Residuals(*(part[is_kept] for part in (*pairs, slopes)))


def _find_collinear_pairs(values: HostArray) -> _Pairs | None:
    """Pair each column with the first one that is nearly collinear with it, if any."""
    codes = values.astype(np.float64)
    codes -= _sum_rows(codes) / len(codes)
    # Integers, so that the matrix product is exact with any BLAS.
    codes = np.rint(codes * (2**12 / abs(codes).max(axis=0)))
    gram = codes.T @ codes
    squares = gram.diagonal()
    is_collinear = gram * gram > _MIN_SQUARED_CORRELATION * squares[:, None] * squares
    if np.count_nonzero(is_collinear) == np.count_nonzero(is_collinear.diagonal()):
        return None
    references = is_collinear.argmax(axis=1)
    (columns,) = ((references < np.arange(len(squares))) & (squares > 0)).nonzero()
    references = references[columns]
    # Flags are collinear in a few rows by chance, and have no small differences.
    is_continuous = np.count_nonzero(np.diff(np.sort(codes[:, columns].T)), axis=1) > 7
    is_kept = is_continuous & (references[:, None] != columns).all(axis=1)
    return _Pairs(columns[is_kept], references[is_kept]) if is_kept.any() else None


def _sum_rows(terms: HostArray) -> HostArray:
    """Sum the rows in order, which rounds identically on every platform."""
    return np.asarray(terms.cumsum(axis=0)[-1])


@np.errstate(all="ignore")
def initialize_from_residuals(
    dataset: Dataset, zeros: WeightState, plan: TrainingPlan
) -> WeightState:
    """Return the initial weights, which for most data are the unchanged `zeros`.

    If there are informative residuals, a model is trained on them in a sample of rows.
    Its weights are converted to weights of the columns themselves, so the epochs that
    follow and any warm start need no transform.
    """
    model, scaling = zeros.model, zeros.model.scaling
    if scaling is None or model.n_features > _MAX_FEATURES or dataset.size < _MIN_ROWS:
        return zeros
    centered = scaling.columns[scaling.shift != 0]
    if len(centered) < 2:
        return zeros
    read_sample = partial(sample_columns, dataset, centered, model.dtype)
    pairs = _find_collinear_pairs(read_sample(_SCREENING_ROWS)[0])
    if not (
        residuals := pairs and _regress_pairs(*read_sample(_REGRESSION_ROWS), pairs)
    ):
        return zeros
    columns, references = centered[residuals.columns], centered[residuals.references]
    scale = scaling.to_dense(model.n_features)[1]
    slopes = residuals.slopes * (scale[columns] / scale[references])
    X, targets, *_ = dataset.copy_rows(
        get_sample_positions(dataset.size, _TRAINING_ROWS)
    )
    rows = scaling.transform_rows(to_dense_host(X).astype(model.dtype))
    rows = Residuals(columns, references, slopes).transform_rows(rows)
    squares = _sum_rows(np.square(rows[:, columns], dtype=np.float64))
    gains = np.sqrt(len(rows) / squares)
    rows[:, columns] *= gains
    sample = MemoryDataset(TrainingBatch(rows, targets), HOST)
    parameters = _train_on_sample(sample, model, plan).astype(np.float64)
    parameters[columns] *= gains[:, None]
    np.subtract.at(parameters, references, slopes[:, None] * parameters[columns])
    initial = LinearModel(parameters.astype(model.dtype) + 0, scaling)
    return WeightState(initial).with_averaging(zeros.is_averaging)


def _train_on_sample(
    sample: MemoryDataset, model: LinearModel, plan: TrainingPlan
) -> HostArray:
    """Return the averaged parameters of a model like `model`, trained from zeros."""
    plan = plan._replace(
        policy=plan.policy.for_host_arrays(), max_epochs=_N_EPOCHS, max_steps=None
    )
    zeros = WeightState(LinearModel(np.zeros(model.shape, model.dtype)))
    trainer = sample.create_trainer(plan, None, zeros.with_averaging(True))
    order = get_fixed_shuffle(None, sample.size, 0)[None]
    for _ in range(_N_EPOCHS):
        trainer.run_epochs(1, order.copy(), None)
    return trainer.get_state().prediction_model.parameters
