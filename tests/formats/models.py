"""Datasets, models and comparisons shared by the serialization tests."""

import warnings
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array
from sklearn.exceptions import ConvergenceWarning

from perceptron_xp import MarginPerceptron, Perceptron

DATA_DIRECTORY = Path(__file__).parent / "data"
X = np.loadtxt(DATA_DIRECTORY / "train.csv", delimiter=",")
Y = np.loadtxt(DATA_DIRECTORY / "labels.csv", dtype=np.int64)
X_TEST = np.loadtxt(DATA_DIRECTORY / "test.csv", delimiter=",")
Y_STRINGS = np.array(["barolo", "grignolino", "barbéra"])[(Y - 3) // 2]
X_WIDE = csr_array(np.c_[X, np.zeros((60, 200))])


def fit_without_warnings(model, X=X, y=Y):
    """Fit `model`, ignoring `ConvergenceWarning`: Wine is not linearly separable."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(X, y)


def make_version1_model(epochs=5):
    """Return a fitted model, which equals version1.npz if `epochs` is 5."""
    model = Perceptron(
        epochs,
        average=True,
        shuffle=True,
        random_state=7,
        class_weight={"barolo": 2.0},
        warm_start=True,
        engine="portable",
    )
    return fit_without_warnings(model, X, Y_STRINGS)


def snapshot_model(model):
    """Return the state of a fitted estimator, for a bitwise comparison with `==`."""
    state, predictor = model._fitted_model.state, model._fitted_model.predictor
    weights, history, labels = state.weights, state.history, state.class_order.labels
    arrays = (
        weights.model.parameters,
        weights.average_offset,
        history.mistakes,
        history.losses,
        history.validation_scores,
    )
    return (
        type(model),
        repr(model.get_params()),
        [None if a is None else (a.dtype, a.shape, a.tobytes()) for a in arrays],
        (labels.dtype, [(type(label), label) for label in labels.tolist()]),
        (weights.n_visits, state.random_stream),
        (predictor.schema.names, state.class_order.is_sign),
        (state.statistics, predictor.temperature),
        [array.tobytes() for array in weights.model.scaling or ()],
        (history.engine, history.stop_reason, history.is_incremental),
    )


def make_version2_model(epochs=3):
    """Return a sparse, standardized, calibrated model: version2.npz for 3 `epochs`."""
    model = MarginPerceptron(epochs, margin=1.0, probability=True, warm_start=True)
    return model.fit(X_WIDE, Y_STRINGS)
