"""`classes_` and all per-class outputs are sorted. Declared order only breaks ties."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import make_blobs
from sklearn.ensemble import BaggingClassifier
from sklearn.metrics import get_scorer
from sklearn.model_selection import cross_val_predict
from sklearn.multiclass import OneVsRestClassifier

from perceptron_xp import Perceptron, SignPerceptron, load
from perceptron_xp._utils.array_api import get_array_context, to_host

from . import reference
from .cases import assert_same_bits, ignore_convergence_warnings, make_noisy_dataset

pytestmark = ignore_convergence_warnings


def make_separated_blobs(seed, n_classes):
    """Return well-separated classes, and an unsorted permutation of their labels."""
    centers = 8 * np.eye(n_classes, 6)
    X, y = make_blobs(40 * n_classes, centers=centers, random_state=seed)
    order = np.random.default_rng(seed).permutation(n_classes)
    return X, y, order[::-1] if (np.diff(order) > 0).all() else order


def predict_from_scores(scores):
    return scores > 0 if scores.ndim == 1 else scores.argmax(axis=1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("estimator_class", "n_classes"),
    [(SignPerceptron, 2), (Perceptron, 2), (Perceptron, 3), (Perceptron, 5)],
)
def test_sklearn_tools_match_score_columns_to_labels(estimator_class, n_classes, seed):
    X, y, order = make_separated_blobs(seed, n_classes)
    model = estimator_class(20, classes=order)
    for fitted in (
        clone(model).fit(X, y),
        estimator_class().partial_fit(X, y, classes=order),
    ):
        assert fitted.classes_.tolist() == list(range(n_classes))
        assert (
            np.mean(
                predict_from_scores(np.squeeze(X @ fitted.coef_.T + fitted.intercept_))
                == y
            )
            > 0.9
        )
        scorers = (
            ["roc_auc", "average_precision"] if n_classes == 2 else ["top_k_accuracy"]
        )
        assert all(get_scorer(name)(fitted, X, y) > 0.95 for name in scorers)
    score_arrays = [
        cross_val_predict(model, X, y, method="decision_function"),
        CalibratedClassifierCV(model).fit(X, y).predict_proba(X),
        BaggingClassifier(model, random_state=seed).fit(X, y).decision_function(X),
        OneVsRestClassifier(estimator_class(20, classes=[1, 0]))
        .fit(X, y)
        .decision_function(X),
    ]
    assert all(
        np.mean(predict_from_scores(scores) == y) > 0.9 for scores in score_arrays
    )


@pytest.mark.parametrize("estimator_class", [Perceptron, SignPerceptron])
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_mlpack_file_round_trip_preserves_score_order(estimator_class, order, tmp_path):
    X, y, _ = make_separated_blobs(0, 2)
    estimator_class(classes=order).fit(X, y).save(tmp_path / "model.bin")
    assert get_scorer("roc_auc")(load(tmp_path / "model.bin"), X, y) > 0.99


def test_declared_class_order_breaks_ties(backend):
    X, y = make_noisy_dataset(20)
    order, rows = np.array([2, 0, 1]), backend.to_array(X)
    dtype, class_indices = backend.dtypes[-1], np.argsort(order)
    initial_parameters = np.zeros((5, 3), dtype), np.zeros(3, dtype)
    expected = reference.train_multiclass(
        X, class_indices[y], *initial_parameters, [range(20)] * 2
    )
    model = Perceptron(2, classes=order, engine=backend.engine).fit(rows, y)
    assert_same_bits(model.weights_, expected.weights[:, class_indices])
    assert_same_bits(model.biases_, expected.biases[class_indices])
    scores = reference.compute_scores(X, expected.weights, expected.biases)
    assert_same_bits(model.decision_function(rows), scores[:, class_indices])
    assert (
        to_host(model.predict(rows)).tolist() == order[scores.argmax(axis=1)].tolist()
    )


def test_sign_perceptron_predicts_second_declared_class_for_zero_score():
    X, y = [[1.0], [-1.0]], ["a", "b"]
    for classes in (["a", "b"], ["b", "a"]):
        model = SignPerceptron(classes=classes, fit_intercept=False).fit(X, y)
        assert model.weights_.tolist() == [-1]
        assert model.predict([[0.0]]).tolist() == classes[1:]


def test_random_init_draws_weights_in_declared_class_order():
    model = Perceptron(0, classes=[2, 0, 1], init="random", random_state=0)
    parameters = np.random.default_rng(0).random((4, 3))
    assert_same_bits(
        model.fit(np.eye(3), [0, 1, 2]).weights_, parameters[:3, [1, 2, 0]]
    )


def test_custom_init_and_update_use_sorted_class_order(backend):
    update_calls, rows = [], backend.to_array(np.eye(3))
    context, weights = get_array_context(rows), np.diag([1.0, 2, 3])

    def update(weights, biases, x, predicted, true, step):
        update_calls.append((to_host(weights).tolist(), predicted, true))
        return weights, biases + context.to_device(np.float32([0, 0, -9]))

    options = {"init": lambda *_: (weights, [0, 0, 0]), "update": update}
    model = Perceptron(1, classes=list("cab"), **options).fit(rows, list("aca"))
    assert update_calls == [(weights.tolist(), 1, 2)]
    assert to_host(model.biases_).tolist() == [0, 0, -9]
    sign = SignPerceptron(0, classes=[1, 0], init=lambda *_: ([1, 2, 3], 4))
    assert to_host(sign.fit(rows, [0, 1, 0]).weights_).tolist() == [1, 2, 3]
