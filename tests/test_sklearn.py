"""The estimators follow scikit-learn's conventions."""

import numpy as np
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_wine, make_blobs
from sklearn.ensemble import AdaBoostClassifier
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from perceptron_xp import (
    HiddenLayerPerceptron,
    MarginPerceptron,
    Perceptron,
    SignPerceptron,
)
from perceptron_xp.distributed import MixingPerceptron

from .cases import ignore_convergence_warnings, make_noisy_dataset

pytestmark = ignore_convergence_warnings
ESTIMATORS = [
    Perceptron(),
    SignPerceptron(),
    MixingPerceptron(),
    MarginPerceptron(),
    MarginPerceptron(fill_missing=False),
    HiddenLayerPerceptron(),
    HiddenLayerPerceptron(fill_missing=False),
]
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "a weight scales the step size",
    "check_sample_weight_equivalence_on_sparse_data": "a weight scales the step size",
}
NAN_FAILURES = {"check_estimators_pickle": "NaN is imputed in tables, not in arrays"}


def is_array_api_check(check):
    return getattr(check, "func", check).__name__.startswith("check_array_api")


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_estimator_checks(estimator):
    expected = EXPECTED_FAILURES | (NAN_FAILURES if estimator.fill_missing else {})
    failures = {}
    for instance, check in estimator_checks.estimator_checks_generator(estimator):
        if is_array_api_check(check):
            continue
        try:
            check(instance)
        except (AssertionError, ValueError) as error:
            failures[check.func.__name__] = error
    assert failures.keys() == expected.keys(), failures
    estimator_checks.check_dataframe_column_names_consistency("ours", estimator)


@pytest.mark.parametrize(
    "model",
    [
        GridSearchCV(Perceptron(20), {"average": [False, True]}, n_jobs=2),
        CalibratedClassifierCV(Perceptron(20)),
        AdaBoostClassifier(Perceptron(1), n_estimators=10, random_state=0),
    ],
    ids=lambda model: type(model).__name__,
)
def test_meta_estimators(model):
    X, y = load_wine(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X, y, random_state=0)
    assert make_pipeline(StandardScaler(), model).fit(X, y).score(X_test, y_test) > 0.9


@pytest.mark.parametrize(
    ("estimator", "n_classes"), [(Perceptron, 2), (Perceptron, 3), (SignPerceptron, 2)]
)
def test_coef_and_intercept_give_the_scores(estimator, n_classes):
    X, y = make_noisy_dataset(n_classes=n_classes)
    model = estimator(3).fit(X, y)
    assert model.coef_.shape == (1 if n_classes == 2 else n_classes, 5)
    scores = np.squeeze(X @ model.coef_.T + model.intercept_)
    np.testing.assert_array_equal(model.decision_function(X), scores)


def test_accuracy_on_checks_waived_by_poor_score_tag():
    X, y = make_blobs(300, random_state=0)
    X = StandardScaler().fit_transform(X)
    assert Perceptron().fit(X, y).score(X, y) > 0.83
    X, y = make_blobs(centers=3, random_state=0, cluster_std=20)
    X, X_test, y, _ = train_test_split(X, y, test_size=0.5, random_state=0)
    model = Perceptron(class_weight={0: 1000, 1: 0.0001, 2: 0.0001}).fit(X, y)
    assert np.mean(model.predict(X_test) == 0) == 0.84
