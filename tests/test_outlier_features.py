"""An outlier feature, mostly zero and otherwise huge, causes no near-ties."""

import numpy as np
import pytest

from benchmarks.workloads import make_linear_dataset, with_outlier_feature
from perceptron_xp import Perceptron
from perceptron_xp._engines.cpu.dense import (
    dense_prediction,
    dense_trainer,
    kernel_weights,
    near_ties,
    reference_scores,
)
from perceptron_xp._engines.cpu.dense.near_ties import NearTieBudget

from . import reference
from .cases import (
    assert_same_model,
    check_multiclass,
    check_sign_perceptron,
    ignore_convergence_warnings,
    make_random_case,
)

pytestmark = ignore_convergence_warnings


@pytest.fixture
def recorded_outliers(monkeypatch):
    """The outlier features of each `create_kernel_weights` result, in call order."""
    outliers, original = [], kernel_weights.create_kernel_weights

    def record_outliers(*args, **kwargs):
        weights = original(*args, **kwargs)
        columns = (
            np.flatnonzero(weights.inlier_mask[0] == 0) if weights.has_outliers else []
        )
        outliers.append(list(columns))
        return weights

    for module in (dense_prediction, dense_trainer, kernel_weights, reference_scores):
        monkeypatch.setattr(module, "create_kernel_weights", record_outliers)
    return outliers


def force_outlier_features(monkeypatch, columns):
    """Treat `columns` as outliers in prediction, and in training after a near-tie."""
    for module in (dense_prediction, dense_trainer, near_ties):
        monkeypatch.setattr(module, "find_outlier_features", lambda *_: columns)
    monkeypatch.setattr(near_ties, "_TIES_PER_OUTLIER_CHECK", 0.1)
    monkeypatch.setattr(dense_prediction, "_OUTLIER_CHECK_MIN_PRODUCTS", 0)
    monkeypatch.setattr(dense_prediction, "_OUTLIER_CHECK_MIN_ROWS", 0)


@pytest.mark.parametrize(
    "int16_budget", [None, NearTieBudget(1.0, 0.0)], ids=["float32", "int16"]
)
@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray])
def test_any_choice_of_outlier_features_matches_the_reference(
    monkeypatch, recorded_outliers, int16_budget, convert
):
    monkeypatch.setattr(dense_trainer, "estimate_int16_budget", lambda *_: int16_budget)
    monkeypatch.setattr(dense_trainer, "_MAX_COPY_BYTES", 0)
    for seed in range(27):
        d = (17, 31, 47, 130)[seed % 4]
        kind = ("spiky", "sparse", "mixed")[seed % 3]
        case = make_random_case(seed, np.float64, d=d, kind=kind, k=3 + seed)
        largest = abs(case.X).max(axis=0).argsort()[-1 - seed % 5 :]
        force_outlier_features(monkeypatch, tuple(sorted(largest.tolist())))
        check_multiclass(case, convert, "cpu")
        if convert is np.asarray:
            check_sign_perceptron(
                make_random_case(seed, np.float64, 40, kind, 2, d), convert, "cpu"
            )
    assert sum(map(bool, recorded_outliers)) > 40


def predict_on_cpu(weights, biases, X):
    model = Perceptron.from_weights(weights, biases, range(len(biases)))
    return model.set_params(engine="cpu").predict(np.array(X)).tolist()


def test_outlier_terms_beyond_float32_precision_decide_the_class(monkeypatch):
    """The outlier terms sum to 1, which float32 loses, leaving class 1 0.5 lower."""
    force_outlier_features(monkeypatch, (0, 1))
    weights = np.array([[0, 2.0**30 + 1, 0], [0, -(2.0**30), 0], [0.5, 0, -1]])
    assert predict_on_cpu(weights, np.zeros(3), [[1.0, 1, 1], [0, 0, 1]]) == [1, 0]
    weights[0, 1] = 1e300  # the matching feature value underflows float32
    assert predict_on_cpu(weights, np.zeros(3), [[1e-290, 0, 1], [0, 0, 1]]) == [1, 0]


@pytest.mark.parametrize(
    ("outlier", "message"), [(np.nan, "NaN"), (np.inf, "inf"), (1e300, "overflow")]
)
def test_non_finite_outlier_term_is_rejected(monkeypatch, outlier, message):
    force_outlier_features(monkeypatch, (0,))
    weights = np.array([[0, 0, -1e10], [1, 0, 0]])
    with pytest.raises(ValueError, match=message):
        predict_on_cpu(weights, np.zeros(3), [[0, 1], [outlier, 1]])


@pytest.mark.parametrize(("density", "expected"), [(0.01, [3]), (0.08, [3]), (1, [])])
def test_cpu_engine_detects_outlier_features(recorded_outliers, density, expected):
    X, y = make_linear_dataset(4000, 60, 10, noise=0.05)
    X = with_outlier_feature(X, density)
    model = Perceptron(3, engine="cpu").fit(X, y)
    assert recorded_outliers[-1] == expected
    assert_same_model(model, Perceptron(3, engine="textbook").fit(X, y))
    scores = reference.compute_scores(X, model.weights_, model.biases_)
    np.testing.assert_array_equal(model.predict(X), scores.argmax(axis=1))
    assert recorded_outliers[-1] == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_portable_engine_matches_the_reference(dtype):
    X, y = make_linear_dataset(2000, 60, 10, noise=0.05)
    X = with_outlier_feature(X, 0.04).astype(dtype)
    model = Perceptron(1, engine="portable").fit(X, y)
    scores = reference.compute_scores(X, model.weights_, model.biases_)
    np.testing.assert_array_equal(model.predict(X), scores.argmax(axis=1))
    assert_same_model(model, Perceptron(1, engine="textbook").fit(X, y))


@pytest.mark.parametrize("dtype", [">f8", "f2"])
def test_outliers_are_detected_in_dtypes_that_numba_lacks(recorded_outliers, dtype):
    X, y = make_linear_dataset(4000, 60, 10, noise=0.05)
    X = (with_outlier_feature(X, 0.02) / 100).astype(dtype)
    model = Perceptron(1, fit_intercept=False, engine="portable").fit(X, y)
    expected = model.predict(X)
    np.testing.assert_array_equal(model.set_params(engine="cpu").predict(X), expected)
    assert recorded_outliers[-1] == [3]
