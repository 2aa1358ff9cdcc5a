"""Outliers, negligible and collinear columns, and sparse activations."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_digits

from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron, load
from perceptron_xp._utils.array_api import to_host

ESTIMATORS = [MarginPerceptron, HiddenLayerPerceptron]


def make_table(n_rows, seed=0, n_features=5):
    X = np.random.default_rng(seed).normal(size=(n_rows, n_features))
    return X, 2 * X[:, 0] + X[:, 1:].sum(axis=1) / 2 > 0


def make_prices(n_rows):
    rng = np.random.default_rng(0)
    opening = rng.uniform(10, 1000, n_rows)
    closing = opening + 5 * rng.normal(size=n_rows)
    X = np.column_stack([opening, closing, rng.normal(size=(n_rows, 5))])
    return X, closing > opening


def score_held_out(model, X, y):
    half = len(y) // 2
    return model.fit(X[:half], y[:half]).score(X[half:], y[half:])


def train_stream(model, X, y, batch_size):
    for start in range(0, len(y), batch_size):
        model.partial_fit(X[start : start + batch_size], y[start : start + batch_size])
    return model


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("n_outliers", [1, 20, 60])
@pytest.mark.parametrize("value", [999999, -9999])
def test_outliers_do_not_reduce_accuracy(estimator, n_outliers, value):
    X, y = make_table(4000)
    X[:n_outliers, 0] = value
    assert score_held_out(estimator(), X, y) > 0.97


def test_sentinel_dates_do_not_reduce_accuracy():
    pd = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    days = rng.integers(3650, size=4000)
    dates = np.datetime64("2015-01-01", "s") + days.astype("timedelta64[D]")
    dates[::100] = np.datetime64("9999-12-31")
    table = pd.DataFrame({"date": dates, "noise": rng.normal(size=4000)})
    assert score_held_out(MarginPerceptron(), table, days > 1600) > 0.97


def test_outliers_that_identify_a_class_are_trained_on():
    X, _ = make_table(4000)
    y = np.arange(4000) % 50 == 0
    X[y, 0] = 1000
    assert score_held_out(MarginPerceptron(), X, y) == 1


@pytest.mark.parametrize("batch_size", [1, 50])
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_spike_does_not_reduce_stream_accuracy(estimator, batch_size):
    X, y = make_table(4400)
    X[3000, 0] = 999
    model = train_stream(estimator(), X[:3000], y[:3000], 50)
    for start in range(3000, 3400, 50):
        rows = slice(start, start + 50)
        train_stream(model, X[rows], y[rows], batch_size)
        assert model.score(X[3400:], y[3400:]) > 0.96


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_negligible_column_is_not_amplified(is_stream):
    rng = np.random.default_rng(0)
    X, y = load_digits(return_X_y=True)
    X = (X / 16).astype(np.float32)
    X[:, 0] = 1e-33 * rng.normal(size=len(X))
    model = MarginPerceptron()
    train_stream(model, X, y, 50) if is_stream else model.fit(X, y)
    assert np.isfinite(model.coef_.astype(np.float16)).all()
    noisy = X + (1e-8 * rng.normal(size=X.shape)).astype(np.float32)
    assert np.array_equal(model.predict(noisy), model.predict(X))
    assert model.score(X, y) > 0.9


@pytest.mark.parametrize("batch_size", [1, 50, 1000])
def test_a_column_in_small_units_still_counts(batch_size):
    X, y = make_table(2000)
    X[:, 0] *= 1e-20
    assert score_held_out(MarginPerceptron(), X, y) > 0.97
    model = train_stream(MarginPerceptron(), X[:1000], y[:1000], batch_size)
    assert model.score(X[1000:], y[1000:]) > 0.95


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_the_difference_of_collinear_columns_is_learnt(estimator, tmp_path):
    X, y = make_prices(10_000)
    model = estimator()
    assert score_held_out(model, X, y) > 0.98
    model.save(tmp_path / "model.npz")
    for copy in load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert np.array_equal(copy.decision_function(X), model.decision_function(X))


def test_top_k_activations_keep_their_relative_magnitudes():
    rng = np.random.default_rng(0)
    X, y = np.zeros((2000, 4000)), rng.integers(5, size=2000)
    for row, label in zip(X, y, strict=True):
        row[rng.choice(4000, 30, replace=False)] = rng.exponential(size=30)
        row[20 * label + rng.choice(20, 2, replace=False)] = 1 + rng.exponential(size=2)
    assert score_held_out(MarginPerceptron(), sparse.csr_array(X), y) > 0.96


def make_irregular_table(dtype):
    """Return collinear columns beside one with an outlier and a negligible one."""
    X, y = make_prices(150)
    X[7, 2], X[:, 3] = 999999, 1e-20 * X[:, 3]
    return X.astype(dtype), y


@pytest.mark.long_if_slow
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_backend_trains_the_same_model(backend, estimator):
    X, y = make_irregular_table(backend.dtypes[-1])
    expected = estimator(max_iter=2).fit(X, y).partial_fit(X[:20], y[:20])
    model = estimator(max_iter=2, engine=backend.engine).fit(backend.to_array(X), y)
    model.partial_fit(backend.to_array(X[:20]), y[:20])
    scores = to_host(model.decision_function(backend.to_array(X)))
    np.testing.assert_allclose(scores, expected.decision_function(X), rtol=1e-5)


def test_sparse_rows_and_warm_starts_train_the_same_model():
    X, y = make_irregular_table(np.float64)
    y[::10] ^= True
    expected = MarginPerceptron(max_iter=6, average=False).fit(X, y)
    model = MarginPerceptron(max_iter=3, average=False, warm_start=True)
    model.fit(sparse.csr_array(X), y).fit(X, y)
    assert np.array_equal(model.coef_, expected.coef_)


def perturb_table(X, perturbation, rng):
    X, column = X.copy(), rng.integers(X.shape[1])
    match perturbation:
        case "outlier":
            X[rng.integers(2000), column] = rng.choice([-1, 1]) * 10 ** rng.uniform(
                3, 12
            )
        case "constant":
            return np.column_stack([X, np.full(len(X), rng.normal() * 1e6)])
        case "negligible":
            return np.column_stack([X, 1e-30 * rng.normal(size=len(X))])
        case "units":
            X[:, column] *= 10 ** rng.uniform(-12, 12)
    return X


@pytest.mark.parametrize("perturbation", ["outlier", "constant", "negligible", "units"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.long) for s in range(1, 12))]
)
def test_a_perturbation_does_not_change_accuracy(seed, perturbation):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4000, rng.integers(3, 12)))
    scores = X @ rng.normal(size=(X.shape[1], rng.integers(2, 5)))
    y = (scores + 0.3 * rng.gumbel(size=scores.shape)).argmax(axis=1)
    X = (X + rng.normal(size=X.shape[1])) * rng.lognormal(size=X.shape[1])
    expected = score_held_out(MarginPerceptron(), X, y)
    X = perturb_table(X, perturbation, rng)
    accuracy = score_held_out(MarginPerceptron(), X, y)
    assert abs(accuracy - expected) <= 0.02
    for batch_size in 1, 50, 1000:
        model = train_stream(MarginPerceptron(), X[:2000], y[:2000], batch_size)
        assert model.score(X[2000:], y[2000:]) >= accuracy - 0.03


def test_an_excessive_n_hidden_is_refused():
    with pytest.raises(ValueError, match="n_hidden=1000000000 is too large"):
        HiddenLayerPerceptron(n_hidden=10**9).fit(*make_table(50))
