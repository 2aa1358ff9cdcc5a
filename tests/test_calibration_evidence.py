"""Calibration on repeated rows, small classes and very many classes."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss

from perceptron_xp import MarginPerceptron
from perceptron_xp._utils.array_api import to_host


@pytest.mark.parametrize("batch_size", [50, 2000])
def test_further_epochs_of_partial_fit_stay_calibrated(batch_size):
    X, y = make_classification(3000, 300, n_informative=30, n_classes=8, random_state=4)
    model = MarginPerceptron(probability=True)
    for _ in range(10):
        for start in range(0, 2000, batch_size):
            rows = slice(start, start + batch_size)
            model.partial_fit(X[rows], y[rows])
        model = pickle.loads(pickle.dumps(model))
    assert log_loss(y[2000:], model.predict_proba(X[2000:])) < 1.9


def make_repeated_rows(n_rows, n_features):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n_rows, n_features)), rng.integers(2, size=n_rows)
    return np.tile(X, (4, 1)), np.tile(y, 4)


def test_copies_of_a_row_do_not_raise_confidence():
    model = MarginPerceptron(probability=True).fit(*make_repeated_rows(300, 200))
    X_test = np.random.default_rng(1).normal(size=(1000, 200))
    assert model.predict_proba(X_test).max(axis=1).mean() < 0.57


@pytest.mark.long_if_slow
def test_copies_are_found_on_every_backend(backend):
    X, y = make_repeated_rows(20, 10)
    X = X.astype(backend.dtypes[-1])
    options = {"probability": True, "max_iter": 2}
    expected = MarginPerceptron(**options).fit(sparse.csr_array(X), y).predict_proba(X)
    model = MarginPerceptron(engine=backend.engine, **options)
    X = backend.to_array(X)
    probabilities = to_host(model.fit(X, y).predict_proba(X))
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)


def test_calibration_of_small_classes_costs_no_accuracy():
    X, y = make_classification(
        2150, 20, n_informative=15, n_classes=15, n_clusters_per_class=1, random_state=0
    )
    plain, calibrated = (
        MarginPerceptron(probability=probability).fit(X[:150], y[:150])
        for probability in (False, True)
    )
    assert calibrated.score(X[150:], y[150:]) >= plain.score(X[150:], y[150:]) - 0.002


@pytest.mark.parametrize(
    ("method", "n_rows", "n_classes"),
    [
        ("partial_fit", 20_000, 300),
        pytest.param("partial_fit", 100_000, 300, marks=pytest.mark.long),
        pytest.param("fit", 30_000, 15_000, marks=pytest.mark.long),
    ],
)
def test_calibration_memory_is_bounded(method, n_rows, n_classes):
    X = np.random.default_rng(0).normal(size=(n_rows, 8))
    y = np.arange(n_rows) % n_classes
    model = MarginPerceptron(probability=True, max_iter=1)
    train = getattr(model, method)
    train(X[:900], y[:900])
    tracemalloc.start()
    try:
        train(X, y)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * n_rows * (8 + 24) + 100e6
