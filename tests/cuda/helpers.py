"""Comparisons with the cpu engine, for problems too large for the reference loop."""

import numpy as np

from perceptron_xp import Perceptron
from perceptron_xp._utils.array_api import to_host

from ..cases import assert_same_bits


def make_clusters(n_rows, n_features, n_classes, *, noise, dtype=np.float64, seed=0):
    """Return well-separated clusters, with a fraction `noise` of random labels."""
    rng = np.random.default_rng(seed)
    y = rng.integers(0, n_classes, n_rows)
    centers = 3 * rng.normal(size=(n_classes, n_features))
    X = centers[y] + rng.normal(size=(n_rows, n_features))
    is_noisy = rng.random(n_rows) < noise
    return X.astype(dtype), np.where(is_noisy, rng.integers(0, n_classes, n_rows), y)


def assert_same_training(actual, expected):
    """Assert that a `cuda` model has the same mistakes and state as a `cpu` model."""
    assert (actual.engine_, expected.engine_) == ("cuda", "cpu")
    assert actual.mistakes_.tolist() == expected.mistakes_.tolist()
    state = actual._fitted_model.state.weights
    expected_state = expected._fitted_model.state.weights
    assert_same_bits(state.model.parameters, expected_state.model.parameters)
    if expected_state.average_offset is not None:
        assert state.n_visits == expected_state.n_visits
        np.testing.assert_array_equal(
            state.average_offset, expected_state.average_offset
        )


def assert_matches_cpu(
    X_device, y, sample_weight=None, estimator_class=Perceptron, **options
):
    """Assert that both engines train and predict identically. Return both models."""
    X = to_host(X_device)
    expected = estimator_class(**options, engine="cpu").fit(X, y, sample_weight)
    actual = estimator_class(**options, engine="cuda").fit(X_device, y, sample_weight)
    assert_same_training(actual, expected)
    assert_same_bits(actual.predict(X_device), expected.predict(X))
    scores = actual.decision_function(X_device[:20])
    assert_same_bits(scores, expected.decision_function(X[:20]))
    return actual, expected
