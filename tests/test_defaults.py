"""`MarginPerceptron` on imbalanced, weighted, binary, text and few-shot data."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.datasets import load_digits
from sklearn.ensemble import AdaBoostClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss, roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize

from benchmarks.streams import make_sparse_rows
from perceptron_xp import MarginPerceptron, load
from perceptron_xp._utils.array_api import to_host

from .cases import assert_same_model

X_DIGITS, X_TEST, Y_DIGITS, Y_TEST = train_test_split(
    *load_digits(return_X_y=True), random_state=0
)


def make_imbalanced_dataset(n_rows, threshold=4.5):
    """Return X, y and P(y = 1). A larger `threshold` makes the positive class rarer."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 20))
    score = X[:, :5].sum(axis=1) / 2 - threshold
    return X, score + rng.logistic(size=n_rows) > 0, 1 / (1 + np.exp(-score))


def make_cluster_dataset(n_classes, rows_per_class, n_features, center_scale):
    """Return X and y of Gaussian clusters for training, and of 2,000 test rows."""
    rng = np.random.default_rng(0)
    y = np.arange(n_classes * rows_per_class + 2000) % n_classes
    X = center_scale * rng.normal(size=(n_classes, n_features))[y] + rng.normal(
        size=(len(y), n_features)
    )
    return X[:-2000], y[:-2000], X[-2000:], y[-2000:]


def test_minority_class_probabilities_are_calibrated():
    X, y, true_probabilities = make_imbalanced_dataset(100_000)
    model = MarginPerceptron(probability=True).fit(X[:50_000], y[:50_000])
    predicted, true_probabilities = (
        model.predict_proba(X[50_000:])[:, 1],
        true_probabilities[50_000:],
    )
    top_indices = np.argsort(predicted)[-500:]
    assert predicted[top_indices].mean() == pytest.approx(
        true_probabilities[top_indices].mean(), rel=0.15
    )
    assert predicted.mean() == pytest.approx(true_probabilities.mean(), rel=0.1)


@pytest.mark.parametrize("n_classes", [2, 10])
@pytest.mark.parametrize("convert", [np.array, csr_array])
def test_calibrated_weights_and_scores_are_log_odds(n_classes, convert, tmp_path):
    y = Y_DIGITS if n_classes == 10 else Y_DIGITS == 8
    MarginPerceptron(probability=True).fit(convert(X_DIGITS), y).save(
        tmp_path / "m.npz"
    )
    model = load(tmp_path / "m.npz")
    scores = model.decision_function(convert(X_TEST))
    manual_scores = X_TEST @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(manual_scores.squeeze(), scores, atol=1e-9)
    odds = np.exp(scores if n_classes == 10 else np.c_[0 * scores, scores])
    probabilities = model.predict_proba(X_TEST)
    np.testing.assert_allclose(probabilities, normalize(odds, "l1"), rtol=1e-9)
    assert np.array_equal(probabilities.argmax(axis=1), model.predict(X_TEST))


def test_minority_class_has_high_auc_and_is_not_overpredicted():
    X, y, true_probabilities = make_imbalanced_dataset(24_000, 5)
    model = MarginPerceptron().fit(X[:4000], y[:4000])
    peer = LogisticRegression().fit(X[:4000], y[:4000])
    model_auc, peer_auc = (
        roc_auc_score(y[4000:], m.decision_function(X[4000:])) for m in (model, peer)
    )
    assert model_auc > peer_auc - 0.015
    assert model.predict(X).mean() < np.mean(true_probabilities > 0.5) + 0.003


def test_minority_reweighting_matches_across_backends(backend):
    X, y, _ = make_imbalanced_dataset(40, 2)
    X = X[:, :5].astype(backend.dtypes[-1])
    model = MarginPerceptron(2, engine=backend.engine).fit(backend.to_array(X), y)
    expected = MarginPerceptron(2).fit(csr_array(X), y)
    assert not np.allclose(
        expected.weights_, MarginPerceptron(2, class_weight=None).fit(X, y).weights_
    )
    for name in ("weights_", "biases_"):
        actual = to_host(getattr(model, name))
        np.testing.assert_allclose(actual, getattr(expected, name), rtol=1e-5)


def test_warm_start_with_minority_class_resumes_exactly(tmp_path):
    X, y, _ = make_imbalanced_dataset(2000, 3)
    MarginPerceptron(3, warm_start=True).fit(X, y).save(tmp_path / "m.npz")
    assert_same_model(load(tmp_path / "m.npz").fit(X, y), MarginPerceptron(6).fit(X, y))


def test_balanced_class_weight_preserves_one_vs_rest_f1():
    rng = np.random.default_rng(0)
    Y = rng.random((3000, 12)) < 0.04
    label_features = np.repeat(Y, 30, axis=1) * (rng.random((3000, 360)) < 0.15)
    X = normalize(
        csr_array(
            label_features + (rng.random(label_features.shape) < 0.02), dtype=float
        )
    )
    f1_scores = [
        f1_score(
            Y[2000:], model.fit(X[:2000], Y[:2000]).predict(X[2000:]), average="micro"
        )
        for weights in (None, "balanced")
        for model in [OneVsRestClassifier(MarginPerceptron(class_weight=weights))]
    ]
    assert f1_scores[1] > f1_scores[0] - 0.02


@pytest.mark.parametrize("factor", [2.0**-600, 2.0**-10, 2.0**40])
def test_scaling_sample_weights_only_rescales_model(factor):
    weights = np.random.default_rng(0).random(len(Y_DIGITS))
    baseline, scaled = (
        MarginPerceptron().fit(X_DIGITS, Y_DIGITS, w)
        for w in (weights, weights * factor)
    )
    np.testing.assert_array_equal(scaled.weights_, baseline.weights_ * factor)


def test_boosting_preserves_accuracy():
    boosted = AdaBoostClassifier(MarginPerceptron(), n_estimators=10, random_state=0)
    assert boosted.fit(X_DIGITS, Y_DIGITS).score(X_TEST, Y_TEST) > 0.945


def test_one_hot_features_are_learned_among_noise_features():
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 200, 8000)
    X, y = np.c_[np.eye(200)[levels], rng.normal(size=(8000, 200))], levels % 2
    assert MarginPerceptron().fit(X[:6000], y[:6000]).score(X[6000:], y[6000:]) > 0.995


@pytest.mark.parametrize(
    ("false_value", "true_value"), [(1, 0), (-1, 1), (2, 1), (0, 1e-3), (5e4, 7e4)]
)
@pytest.mark.parametrize("n_true_rows", [3, 1500])
def test_probabilities_are_invariant_to_binary_feature_encoding(
    false_value, true_value, n_true_rows
):
    X, y, _ = make_imbalanced_dataset(5000, 0)
    is_set, probabilities = np.arange(5000) < n_true_rows, []
    for column in (is_set, np.where(is_set, true_value, false_value)):
        rows = np.c_[X[:, :6], column]
        probabilities.append(
            MarginPerceptron(probability=True).fit(rows, y).predict_proba(rows[:9])
        )
    np.testing.assert_allclose(*probabilities, atol=1e-6)


def test_normalized_text_features_are_not_standardized():
    X, y = make_sparse_rows(500, 0)
    unstandardized = MarginPerceptron(20, standardize=False).fit(X, y)
    assert_same_model(MarginPerceptron().fit(X, y), unstandardized)


@pytest.mark.parametrize(("rows_per_class", "center_scale"), [(1, 0.8), (30, 0.2)])
def test_few_shot_accuracy_and_log_loss(rows_per_class, center_scale):
    X, y, X_test, y_test = make_cluster_dataset(60, rows_per_class, 200, center_scale)
    model = MarginPerceptron(probability=True).fit(X, y)
    peer = LogisticRegression().fit(X, y) if rows_per_class > 1 else None
    is_nearest_mean_correct = (X_test @ normalize(X - X.mean(axis=0)).T).argmax(
        axis=1
    ) % 60 == y_test
    min_accuracy = (
        peer.score(X_test, y_test) if peer else is_nearest_mean_correct.mean() - 0.02
    )
    assert model.score(X_test, y_test) > min_accuracy
    assert log_loss(y_test, model.predict_proba(X_test)) < 0.6 * np.log(60)


def test_class_mean_initialization_matches_across_backends(backend):
    X, y, *_ = make_cluster_dataset(20, 2, 9, 1)
    X = X.astype(backend.dtypes[-1])
    model = MarginPerceptron(1, engine=backend.engine).fit(backend.to_array(X), y)
    expected = MarginPerceptron(1).fit(csr_array(X), y).weights_
    assert not np.allclose(
        expected, MarginPerceptron(1, init="zeros").fit(X, y).weights_
    )
    np.testing.assert_allclose(to_host(model.weights_), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("epochs", [0, 1])
def test_warm_start_calibrates_trained_model(epochs):
    model = MarginPerceptron().fit(X_DIGITS, Y_DIGITS)
    model.set_params(warm_start=True, probability=True, max_iter=epochs)
    probabilities = model.fit(X_DIGITS, Y_DIGITS).predict_proba(X_TEST)
    assert log_loss(Y_TEST, probabilities) < 0.17


@pytest.mark.parametrize("batch_size", [1, 20])
def test_partial_fit_preserves_accuracy_of_imported_weights(batch_size):
    peer = LogisticRegression(max_iter=2000).fit(X_DIGITS, Y_DIGITS)
    model = MarginPerceptron.from_weights(peer.coef_.T, peer.intercept_, peer.classes_)
    with pytest.raises(ValueError, match="max_iter=0 rules out"):
        model.set_params(probability=True, max_iter=0).fit(X_DIGITS, Y_DIGITS)
    model.set_params(probability=False)
    for start in range(0, 50 * batch_size + 50, batch_size):
        rows = slice(start, start + batch_size)
        model.partial_fit(X_DIGITS[rows], Y_DIGITS[rows])
        assert model.score(X_TEST, Y_TEST) > peer.score(X_TEST, Y_TEST) - 0.015


def test_balanced_class_weight_equalizes_recall():
    X, y, _ = make_imbalanced_dataset(20_000)
    predicted = MarginPerceptron(class_weight="balanced").fit(X, y).predict(X)
    assert predicted[y].mean() == pytest.approx(1 - predicted[~y].mean(), abs=0.06)
