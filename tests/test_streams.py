"""`partial_fit` on streams that start small, change scale, drift and add classes."""

import pickle
from copy import copy

import numpy as np
import pytest
from scipy.sparse import csr_array
from sklearn.metrics import log_loss

from benchmarks.streams import make_dense_rows, make_sparse_rows, make_stream
from perceptron_xp import (
    HiddenLayerPerceptron,
    MarginPerceptron,
    Perceptron,
    SignPerceptron,
    load,
)
from perceptron_xp._utils.array_api import to_host

from .cases import assert_same_model


def train_on_stream(model, X, y, batch_size, first_batch_size=None):
    """Predict each batch but the first, then train on it.

    Returns the model, and whether each prediction was correct.
    """
    edges = [0, *range(first_batch_size or batch_size, len(y), batch_size), len(y)]
    is_correct = []
    for rows in map(slice, edges, edges[1:]):
        if rows.start:
            is_correct.append(model.predict(X[rows]) == y[rows])
        model.partial_fit(X[rows], y[rows])
    return model, np.concatenate(is_correct)


def make_separable_dataset(n_rows, seed=0):
    X = np.random.default_rng(seed).normal(size=(n_rows, 6))
    return X, X @ [2, -1, 1, 0.5, 0, 0] > 0


@pytest.mark.parametrize(
    "make_column",
    [
        lambda time, rng: (time >= 50) * rng.normal(50_000, 5000, len(time)),
        lambda time, rng: (time >= 3000) * rng.normal(50_000, 5000, len(time)),
        lambda time, rng: (time < 3000) * rng.normal(50_000, 50, len(time)),
        lambda time, rng: time,
        lambda time, rng: 1.7e9 + 60 * time,
        lambda time, rng: np.exp(time / 300) * rng.random(len(time)),
        lambda time, rng: np.where(time == 5000, 1e9, rng.normal(size=len(time))),
    ],
    ids=[
        "becomes_nonzero",
        "becomes_nonzero_late",
        "becomes_zero",
        "counter",
        "timestamp",
        "exponential",
        "outlier",
    ],
)
def test_scale_change_in_uninformative_column_preserves_accuracy(make_column):
    X, y = make_separable_dataset(8000)
    X[:, -1] = make_column(np.arange(len(y)), np.random.default_rng(1))
    for batch_size in (10, 50):
        assert (
            train_on_stream(MarginPerceptron(), X, y, batch_size)[1][-4000:].mean()
            > 0.975
        )


@pytest.mark.parametrize("factor", [1e3, 1e-3])
@pytest.mark.parametrize("batch_size", [1, 50])
def test_adapts_to_scale_change_in_informative_column(factor, batch_size):
    X, y = make_separable_dataset(4000)
    X[1500:, 0] *= factor
    assert (
        train_on_stream(MarginPerceptron(), X, y, batch_size)[1][-1000:].mean() > 0.96
    )


def test_text_accuracy_is_robust_to_first_batch_size():
    X, y = make_sparse_rows(3000, 0)
    accuracies = [
        train_on_stream(MarginPerceptron(), X, y, 100, first_batch_size)[1][
            -2000:
        ].mean()
        for first_batch_size in (1, 10, 300)
    ]
    unscaled = train_on_stream(MarginPerceptron(standardize=False), X, y, 100)[1][
        -2000:
    ].mean()
    assert min(accuracies) > unscaled - 0.03


def test_recovers_from_concept_drift():
    X, y = make_separable_dataset(14_000)
    y[10_000:] = X[10_000:, 4] > X[10_000:, 0]
    assert train_on_stream(MarginPerceptron(), X, y, 50)[1][-4000:].mean() > 0.94


def test_average_is_not_reset_on_stationary_stream():
    X, y = make_dense_rows(10_000, 0)
    averaged, latest = (
        train_on_stream(MarginPerceptron(average=average), X, y, 50)[1]
        for average in (True, False)
    )
    assert averaged.mean() > latest.mean() + 0.005


@pytest.mark.parametrize("classes", [None, range(5)])
def test_learns_classes_that_appear_late(classes):
    X, y = make_stream("new classes", make_dense_rows, 10_000, 0)
    model, is_correct = train_on_stream(MarginPerceptron(classes=classes), X, y, 50)
    assert model.classes_.tolist() == [0, 1, 2, 3, 4]
    assert is_correct[-4500:-3500][y[-4500:-3500] > 2].mean() > 0.8


@pytest.mark.parametrize("estimator_class", [Perceptron, MarginPerceptron])
@pytest.mark.parametrize("convert", [np.array, csr_array])
def test_stream_can_start_with_single_row(estimator_class, convert, tmp_path):
    rows = convert(np.eye(3))
    estimator_class(probability=True).partial_fit(rows[:1], ["m"]).save(
        tmp_path / "one.npz"
    )
    model = load(tmp_path / "one.npz")
    assert model.predict(rows).tolist() == ["m"] * 3
    assert model.predict_proba(rows).tolist() == [[1]] * 3
    for _ in range(20):
        for i, label in enumerate(["m", "zebra", "a"]):
            model.partial_fit(rows[i : i + 1], [label])
    assert model.classes_.tolist() == ["a", "m", "zebra"]
    assert model.predict(rows).tolist() == ["m", "zebra", "a"]
    assert model.coef_.shape == model.sparse_coef_.shape == (3, 3)


@pytest.mark.parametrize("convert", [np.array, csr_array])
def test_added_class_has_zero_weights_and_loses_ties(convert):
    X, y = make_dense_rows(300, 0)
    is_initial_class = np.isin(y, [1, 3])
    extended = Perceptron(average=True).partial_fit(
        convert(X[is_initial_class]), y[is_initial_class]
    )
    extended.partial_fit(convert(X), y)
    initial = Perceptron().partial_fit(X[is_initial_class], y[is_initial_class])
    parameters = np.pad(
        np.vstack([initial.weights_, initial.biases_]), [(0, 0), (0, 3)]
    )
    expected = Perceptron.from_weights(parameters[:-1], parameters[-1], [1, 3, 0, 2, 4])
    extended.set_params(average=False).partial_fit(convert(X), y)
    assert_same_model(extended, expected.partial_fit(X, y).partial_fit(X, y))


def test_partial_fit_rejects_undeclared_label_until_declared():
    model = MarginPerceptron().partial_fit([[0], [1]], [0, 1], classes=[0, 1])
    model = pickle.loads(pickle.dumps(model))
    with pytest.raises(ValueError, match=r"labels \[2\], which are not among"):
        model.partial_fit([[2]], [2])
    with pytest.raises(ValueError, match="Keep all of those"):
        model.partial_fit([[2]], [2], classes=[1, 2])
    assert len(model.partial_fit([[2]], [2], classes=[0, 1, 2]).classes_) == 3


def test_partial_fit_rejects_other_label_type_and_third_sign_class():
    with pytest.raises(ValueError, match="same type"):
        Perceptron().partial_fit([[0], [1]], [0, 1]).partial_fit([[1]], ["1"])
    with pytest.raises(ValueError, match="not among"):
        SignPerceptron().partial_fit([[0], [1]], [0, 1]).partial_fit([[1]], [2])


@pytest.mark.parametrize(
    ("batch_size", "first_batch_size"), [(1, 1), (50, 50), (50, 1000)]
)
def test_probabilities_are_calibrated_online(batch_size, first_batch_size):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 4))
    true_probabilities = 1 / (1 + np.exp(2 - X @ [2, 1, 0, 0]))
    y = rng.random(len(X)) < true_probabilities
    model, _ = train_on_stream(
        MarginPerceptron(probability=True),
        X[:3000],
        y[:3000],
        batch_size,
        first_batch_size,
    )
    probabilities = model.predict_proba(X[3000:])
    assert (
        log_loss(y[3000:], probabilities)
        < log_loss(y[3000:], true_probabilities[3000:]) + 0.015
    )
    assert np.array_equal(probabilities.argmax(axis=1), model.predict(X[3000:]))


def make_rescaled_stream(n_rows=700):
    X, y = make_stream("rescaled", make_dense_rows, n_rows, 0)
    X[np.random.default_rng(0).random(X.shape) < np.linspace(0, 1, 20)] = 0
    return X, y


def test_stream_weights_match_across_backends(backend):
    X, y = make_rescaled_stream(60)
    X = X.astype(backend.dtypes[-1])
    model = MarginPerceptron(engine=backend.engine)
    for rows in map(slice, range(0, 60, 12), range(12, 61, 12)):
        model.partial_fit(backend.to_array(X[rows]), y[rows])
    expected = train_on_stream(MarginPerceptron(), X, y, 12)[0]
    np.testing.assert_allclose(to_host(model.weights_), expected.weights_, rtol=1e-5)


@pytest.mark.parametrize("batch_size", [1, 7, 600])
def test_sparse_input_and_pickling_give_same_model(batch_size):
    X, y = make_rescaled_stream()
    dense, sparse = (MarginPerceptron(probability=True) for _ in range(2))
    for start in range(0, len(y), batch_size):
        rows = slice(start, start + batch_size)
        dense.partial_fit(X[rows], y[rows])
        sparse.partial_fit(csr_array(X[rows]), y[rows])
        if start % 11 == 0:
            sparse = pickle.loads(pickle.dumps(sparse))
    assert_same_model(sparse, dense)


def test_failed_call_and_reused_input_buffer_do_not_affect_model():
    X, y = make_separable_dataset(600)
    model, buffer = MarginPerceptron(), np.empty((3, 6))
    for start in range(0, 600, 3):
        buffer[:] = X[start : start + 3]
        model.partial_fit(buffer, y[start : start + 3])
        buffer[1, 2] = np.nan if start % 2 else np.inf
        with pytest.raises(ValueError, match="row 1"):
            model.partial_fit(buffer, [True, False, True])
    assert_same_model(model, train_on_stream(MarginPerceptron(), X, y, 3)[0])


def make_ticket_dicts(n_rows):
    """Return dicts whose first rows lack most words, categories and missing values.

    The very first has no value for "x".
    """
    rng = np.random.default_rng(0)
    rows, labels = (
        [{"x": None, "category": "a", "text": "where is my card", "z": 1.0}],
        [0],
    )
    for i in range(n_rows):
        x, category = rng.normal(), rng.choice(list("ab" if i < 300 else "abcdef"))
        sentiment, z = rng.integers(2), None if i > 300 and i % 5 == 0 else rng.normal()
        word = ("good", "bad")[sentiment] + "er" * (i > 300)
        text = f"this is {word} stuff w{rng.integers(30)}"
        rows.append({"x": x, "category": category, "text": text, "z": z})
        labels.append(4 * (x > 0) + 2 * (category in "ace") + sentiment)
    return rows, np.array(labels)


@pytest.mark.parametrize("estimator_class", [MarginPerceptron, HiddenLayerPerceptron])
def test_dict_stream_adds_new_features(estimator_class, tmp_path):
    rows, y = make_ticket_dicts(2000)
    early_model = train_on_stream(
        estimator_class(), rows[:41], y[:41], 4, first_batch_size=1
    )[0]
    early_model.save(tmp_path / "early.npz")
    expected, model = early_model.predict(rows[:9]), copy(early_model)
    train_on_stream(model, rows[41:1700], y[41:1700], 20)[0].save(
        tmp_path / "model.npz"
    )
    model = load(tmp_path / "model.npz")
    names = set(model.get_feature_names_out())
    assert {"x", "category=f", "text:bader stuff", "z is missing"} <= names
    assert model.score(rows[1700:], y[1700:]) > 0.85
    for unchanged in (early_model, load(tmp_path / "early.npz")):
        assert np.array_equal(unchanged.predict(rows[:9]), expected)


def test_added_features_preserve_existing_weights():
    initial_rows = [{"a": a, "b": b, "x": x} for a, b, x in ("pu1", "qv2", "pv4")]
    model = MarginPerceptron().fit(initial_rows * 5, [0, 1, 1] * 5)
    expected = model.decision_function(initial_rows)
    new_rows = [{"a": "n", "b": "w", "x": None}]
    model.partial_fit(new_rows, [0], sample_weight=[1e-200])
    assert {"a=n", "b=w"} <= set(model.get_feature_names_out())
    np.testing.assert_allclose(
        model.decision_function(initial_rows), expected, rtol=0.05
    )


def test_stream_preserves_minority_class_rate_and_can_enable_probabilities():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 10))
    log_odds = X[:, :3].sum(axis=1) * 1.5 - 5
    y = log_odds + rng.logistic(size=len(X)) > 0
    model = train_on_stream(
        MarginPerceptron().fit(X[:300], y[:300]), X[300:], y[300:], 50
    )[0]
    assert model.predict(X).mean() == pytest.approx(np.mean(log_odds > 0), rel=0.4)
    model.set_params(probability=True).partial_fit(X[:1], y[:1])
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.3)
