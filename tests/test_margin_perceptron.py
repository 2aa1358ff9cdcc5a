"""`MarginPerceptron` on unscaled data, probabilities, and `from_weights`."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.datasets import load_digits, load_wine
from sklearn.ensemble import VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.workloads import make_linear_dataset
from perceptron_xp import MarginPerceptron, Perceptron, SignPerceptron, _inference, load
from perceptron_xp._fitting import dataset
from perceptron_xp._utils import parallel
from perceptron_xp._utils.array_api import get_array_context, to_host

from .cases import (
    assert_same_bits,
    assert_same_model,
    ignore_convergence_warnings,
    make_noisy_dataset,
)

WINE = load_wine(return_X_y=True)


def test_equals_perceptron_with_different_defaults():
    model = MarginPerceptron().fit(*WINE)  # emits no ConvergenceWarning
    assert_same_model(model, MarginPerceptron().fit(*WINE))
    params = model.get_params()
    assert params.pop("solver") == "auto"
    assert_same_model(model, Perceptron(**params).fit(*WINE))
    assert list(params) == list(Perceptron().get_params())
    assert not MarginPerceptron(1).fit(*WINE).converged_
    assert (
        model.n_iter_
        > MarginPerceptron().fit(*make_linear_dataset(20_000, 3, 2)).n_iter_
    )


@pytest.mark.parametrize("loader", [load_wine, load_digits])
def test_accuracy_is_close_to_scaled_logistic_regression(loader):
    X, y = loader(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, random_state=0)
    model = MarginPerceptron(probability=True).fit(X, y)
    peer = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y)
    assert model.score(X_test, y_test) > peer.score(X_test, y_test) - 0.025
    losses = [
        log_loss(y_test, fitted.predict_proba(X_test)) for fitted in (model, peer)
    ]
    assert losses[0] < 1.2 * losses[1] + 0.02


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_accuracy_is_robust_to_offsets_and_constant_columns(dtype):
    X, y = make_linear_dataset(3000, 4, 3, min_score_gap=0.1)
    noise = np.resize([0.3, 0.1 + 0.2], len(y))
    X_ill_scaled = np.c_[
        X[:, :3], 1.7e9 + 1e4 * X[:, 3], 0 * y, 0 * y + 1e30, noise
    ].astype(dtype)
    model = MarginPerceptron().fit(X_ill_scaled, y)
    assert (
        model.score(X_ill_scaled, y) > MarginPerceptron().fit(X, y).score(X, y) - 0.01
    )
    manual_scores = X_ill_scaled.astype(float) @ model.coef_.T + model.intercept_
    assert np.mean(manual_scores.argmax(axis=1) == model.predict(X_ill_scaled)) > 0.99
    X_ill_scaled[:, -1] = 0.31
    assert model.score(X_ill_scaled, y) > 0.95


@pytest.mark.parametrize("suffix", [".bin", ".json"])
def test_mlpack_formats_store_weights_in_raw_units(tmp_path, suffix):
    X, y = np.float32(WINE[0]), WINE[1]
    model = MarginPerceptron().fit(X, y)
    model.save(tmp_path / f"model{suffix}")
    scores = load(tmp_path / f"model{suffix}").decision_function(X)
    np.testing.assert_allclose(scores, model.decision_function(X), atol=1e-3)


def test_warm_start_resumes_exactly_after_save(tmp_path):
    MarginPerceptron(3, warm_start=True).fit(*WINE).save(tmp_path / "model.npz")
    resumed = load(tmp_path / "model.npz").fit(*WINE)
    assert_same_model(resumed, MarginPerceptron(6).fit(*WINE))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_probabilities_are_on_input_device_and_agree_with_predict(backend, n_classes):
    X, y = make_noisy_dataset(12, n_classes=n_classes)
    X = X.astype(backend.dtypes[-1])
    rows, options = (
        backend.to_array(X),
        {"probability": True, "classes": [*range(n_classes)][::-1]},
    )
    model = MarginPerceptron(1, **options, engine=backend.engine).fit(rows, y)
    probabilities, log_probabilities = (
        model.predict_proba(rows),
        model.predict_log_proba(rows),
    )
    assert (
        get_array_context(probabilities)
        == get_array_context(log_probabilities)
        == get_array_context(rows)
    )
    expected = MarginPerceptron(1, **options).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(to_host(probabilities), expected, rtol=1e-5)
    np.testing.assert_allclose(np.exp(to_host(log_probabilities)), expected, rtol=1e-5)
    np.testing.assert_allclose(expected.sum(axis=1), 1, rtol=1e-6)
    assert expected.argmax(axis=1).tolist() == to_host(model.predict(rows)).tolist()
    assert model.predict_proba(backend.to_array(X[:0])).shape == (0, n_classes)


def test_probabilities_agree_with_predict_on_a_tie(backend):
    X, y = make_noisy_dataset(12)
    rows = backend.to_array(X)
    options = {"probability": True, "classes": [1, 2, 0], "engine": backend.engine}
    model = MarginPerceptron(0, **options).fit(rows, y)
    for method in (model.predict_proba, model.predict_log_proba):
        assert to_host(method(rows)).argmax(axis=1).tolist() == [1] * 12


@pytest.mark.parametrize(
    "options", [{}, {"early_stopping": True}, {"warm_start": True}]
)
def test_calibration_uses_held_out_rows(options):
    """The model can memorize these rows, but their labels are independent of X."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, 2000)), np.arange(600) % 2
    model = MarginPerceptron(probability=True, **options).fit(X, y).fit(X, y)
    test_probabilities = model.predict_proba(rng.normal(size=(500, 2000)))
    assert test_probabilities.max(axis=1).mean() < 0.62


def test_probabilities_are_calibrated_and_independent_of_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9000, 3))
    true_probabilities = 1 / (1 + np.exp(-X @ [2, 1, 0]))
    y = rng.random(9000) < true_probabilities
    model = MarginPerceptron(probability=True).fit(X, y)
    assert np.abs(model.predict_proba(X)[:, 1] - true_probabilities).mean() < 0.025
    monkeypatch.setattr(dataset, "_MIN_PARALLEL_OPERATIONS", 0)
    threaded = MarginPerceptron(probability=True).fit(csr_array(X), y)
    assert_same_bits(threaded.predict_proba(X), model.predict_proba(X))


def test_supports_soft_voting_and_probability_scorers():
    model = MarginPerceptron(probability=True)
    voting = VotingClassifier(
        [("perceptron", model), ("bayes", GaussianNB())], voting="soft"
    )
    assert cross_val_score(voting, *WINE).mean() > 0.95
    assert cross_val_score(model, *WINE, scoring="roc_auc_ovr").mean() > 0.99
    assert cross_val_score(model, *WINE, scoring="neg_log_loss").mean() > -0.15


def test_predict_proba_requires_fit_with_probability():
    model = MarginPerceptron().fit(*WINE)
    assert not hasattr(model, "predict_proba")
    with pytest.raises(ValueError, match="fitted without probability=True"):
        model.set_params(probability=True).predict_proba(WINE[0])


@ignore_convergence_warnings
def test_from_weights_predicts_and_continues_training(backend):
    X, y = make_noisy_dataset(20)
    rows, order = backend.to_array(X), [2, 0, 1]
    expected = Perceptron(1, classes=order).fit(X.astype(backend.dtypes[-1]), y)
    arguments = (
        backend.to_array(expected.weights_[:, order]),
        backend.to_array(expected.biases_[order]),
    )
    model = Perceptron.from_weights(
        *arguments, order, max_iter=1, engine=backend.engine
    )
    assert_same_model(model, expected)
    assert get_array_context(model.weights_) == get_array_context(rows)
    assert to_host(model.predict(rows)).tolist() == expected.predict(X).tolist()
    assert_same_model(model.fit(rows, y), expected.partial_fit(X, y))


def test_from_weights_supports_sign_and_margin_perceptrons():
    sign = SignPerceptron.from_weights([1, 1], -3, ["no", "yes"])
    assert sign.predict([[1, 1], [1, 2]]).tolist() == ["no", "yes"]
    trained = MarginPerceptron().fit(*WINE)
    model = MarginPerceptron.from_weights(trained.weights_, trained.biases_, [0, 1, 2])
    np.testing.assert_allclose(
        model.partial_fit(*WINE).weights_, trained.weights_, atol=30
    )
    assert model.score(*WINE) > 0.98


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.ones((3, 5)), np.ones(3), range(3)), "a row for each feature"),
        ((np.full((5, 3), np.nan), np.ones(3), range(3)), "finite"),
        ((np.ones((5, 3)), np.ones(3), [1, 1, 2]), "distinct"),
        ((np.ones((5, 1)), np.ones(1), [1]), "two classes"),
    ],
)
def test_from_weights_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        Perceptron.from_weights(*arguments)


@pytest.mark.parametrize("scale", [1e-100, 1e-160, 1e-300])
def test_columns_whose_squares_underflow_are_standardized(scale):
    X, y = load_wine(return_X_y=True)
    assert MarginPerceptron().fit(X * scale, y).score(X * scale, y) > 0.95


@pytest.mark.parametrize("method", ["predict_proba", "predict_log_proba"])
def test_parallel_softmax_matches_serial(monkeypatch, method):
    X, y = load_wine(return_X_y=True)
    model = MarginPerceptron(probability=True, classes=[2, 0, 1]).fit(X, y)
    expected = getattr(model, method)(X)
    monkeypatch.setattr(_inference, "_MIN_PARALLEL_SCORES", 0)
    monkeypatch.setattr(parallel, "MIN_OPERATIONS_PER_THREAD", 1)
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 2)
    actual = getattr(model, method)(X)
    np.testing.assert_array_equal(actual, expected)
    assert actual.flags.c_contiguous
    assert expected.flags.c_contiguous
