"""A stream's schema is revised as evidence arrives."""

import pickle
from copy import copy

import numpy as np
import pandas as pd
import pytest

from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron, Perceptron, load
from perceptron_xp._utils.array_api import to_dense_host

from .cases import assert_same_bits
from .raw_tables import make_random_table, make_text_table
from .test_column_types import DATE_FORMATS
from .test_memory import measure_peak_bytes


def train_in_batches(model, X, y, batch_size=50, first_size=None):
    starts = [0, *range(first_size or batch_size, len(y), batch_size)]
    for rows in map(slice, starts, [*starts[1:], len(y)]):
        model.partial_fit(X[rows], y[rows])
    return model


def score_stream(model, X, y, **sizes):
    """Return the accuracy on the last 300 rows, after streaming the others."""
    return train_in_batches(model, X[:-300], y[:-300], **sizes).score(
        X[-300:], y[-300:]
    )


def test_new_key_is_a_new_feature():
    a, b = np.random.default_rng(0).normal(size=(2, 1300)).tolist()
    rows = [{"a": a[i]} | ({"b": b[i]} if i >= 20 else {}) for i in range(1300)]
    model = MarginPerceptron()
    assert score_stream(model, rows, np.greater(b, 0), first_size=20) > 0.95
    assert model.feature_names_in_.tolist() == ["a", "b"]


def test_word_counts():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=900)
    rows = [{("bad", "good")[k]: 1, f"word{rng.integers(40)}": 1} for k in y]
    model = MarginPerceptron()
    assert score_stream(model, rows, y, first_size=1) > 0.98
    assert model.predict([{"good": 1, "word99": 1}, {"bad": 1}]).tolist() == [1, 0]


@pytest.mark.parametrize(
    "first_values", [[None] * 350, ["NA"], ["42"], ["007"], ["none"] * 60]
)
@pytest.mark.parametrize("convert", [float, str])
def test_late_numeric_column(first_values, convert):
    noise, x = np.random.default_rng(0).normal(50, 10, (2, 1600))
    values = [*first_values, *map(convert, x[len(first_values) :].tolist())]
    rows = [
        {"noise": n, "x": value}
        for n, value in zip(noise.tolist(), values, strict=True)
    ]
    model = MarginPerceptron()
    assert score_stream(model, rows, x > 50, first_size=len(first_values)) > 0.94
    assert model.column_types_["x"] == "number"


def test_first_row_at_midnight():
    hours = np.r_[0, np.random.default_rng(0).integers(24 * 300, size=1500)]
    X = pd.DataFrame({"time": np.datetime64("2024-01-01T00:00:00") + hours * 3600})
    assert (
        score_stream(MarginPerceptron(), X, hours % 24 // 6 == 2, first_size=1) > 0.97
    )


def test_fill_value_follows_the_stream():
    X = pd.DataFrame({"x": np.r_[0, np.random.default_rng(0).normal(50, 5, 500)]})
    model = train_in_batches(MarginPerceptron(), X, np.arange(501) % 2, first_size=1)
    scores = model.decision_function([{"x": None}, {"x": X.x.mean()}])
    assert scores[0] == pytest.approx(scores[1])


def test_ambiguous_dates_wait_for_evidence():
    days = pd.Series(pd.date_range("2024-01-01", periods=20))
    X, y = pd.DataFrame({"day": days.dt.strftime("%d/%m/%Y")}), np.arange(20) % 2
    assert train_in_batches(MarginPerceptron(), X, y, 1).column_types_ == {
        "day": "date"
    }
    with pytest.raises(ValueError, match=r"order of day, month and year.*column_types"):
        train_in_batches(
            MarginPerceptron(), pd.concat([X[:12]] * 30), np.arange(360) % 2
        )


@pytest.mark.parametrize("early_price", [0.0, None])
def test_hidden_layer_learns_a_late_price(early_price):
    X = make_text_table(2300, 0)[["text"]]
    price = np.random.default_rng(1).uniform(100, 1000, len(X))
    X["price"] = [early_price] * 350 + price[350:].tolist()
    assert score_stream(HiddenLayerPerceptron(), X, price > 550) > 0.96


@pytest.mark.parametrize("start", ["hidden layer", "linear", "statistics"])
def test_checkpoint_after_each_batch_changes_nothing(start, tmp_path):
    X, y = make_random_table(0, 290 if start == "hidden layer" else 90, min_columns=9)
    rows, y = X.to_dict("records"), y.to_numpy()
    model = (
        HiddenLayerPerceptron(128) if start == "hidden layer" else MarginPerceptron()
    )
    if start == "statistics":
        model = Perceptron(fill_missing=True).partial_fit(rows[-10:], y[-10:])
        model.set_params(standardize=True)
    restored = copy(model)
    for i in range(0, len(y), 10):
        model.partial_fit(rows[i : i + 10], y[i : i + 10])
        restored.partial_fit(rows[i : i + 10], y[i : i + 10]).save(tmp_path / "m.npz")
        restored = (
            load(tmp_path / "m.npz") if i % 20 else pickle.loads(pickle.dumps(restored))
        )
    assert_same_bits(restored.decision_function(X), model.decision_function(X))
    assert hasattr(restored, "coef_") == (start != "hidden layer")
    with np.load(tmp_path / "m.npz") as file:
        assert not any(name.startswith("replay") for name in file)


@pytest.mark.parametrize("seed", range(3))
def test_weights_stay_with_their_named_features(seed):
    """Through new terms, levels, keys and changes of type, on sparse weights."""
    X, y = make_random_table(seed, 60, min_columns=9)
    rows = X.assign(title=make_text_table(60, 9).text).to_dict("records")
    rows[:8] = [{"text": row["text"] or "a b c", "size": "none"} for row in rows[:8]]
    model, expected = Perceptron(classes=[0, 1], fill_missing=True), {}
    y, bias = (y == "card").to_numpy(int), 0
    for row, label in zip(rows, y, strict=True):
        model.partial_fit(row, [label])
        names = model.get_feature_names_out()
        x = to_dense_host(model._predictor.encode_features(row))[0]
        weights = np.array([expected.get(name, 0.0) for name in names])
        step = 2 * (label - int(weights @ x + bias > 0))
        expected, bias = dict(zip(names, weights + step * x, strict=True)), bias + step
        np.testing.assert_allclose(model.coef_[0], list(expected.values()), atol=1e-6)


@pytest.mark.parametrize("estimator", [MarginPerceptron, HiddenLayerPerceptron])
def test_warm_start_standardizes_a_new_column(estimator):
    x, price = np.random.default_rng(0).normal(size=(2, 900))
    X, y = pd.DataFrame({"x": x, "price": 5e4 + 1e3 * price}), x + price > 0
    model = estimator(warm_start=True).fit(X[:100].assign(price=None), y[:100])
    assert model.fit(X[:600], y[:600]).score(X[600:], y[600:]) > 0.93


def test_hidden_layer_survives_the_removal_of_its_inputs():
    table = make_text_table(900, 0)
    texts = ["none"] * 300 + table.text[300:].tolist()
    model = HiddenLayerPerceptron(128)
    assert score_stream(model, texts, table.topic.to_numpy()) > 0.9
    assert pickle.loads(pickle.dumps(model)).column_types_ == {0: "text"}


def test_copies_grow_independently():
    first = MarginPerceptron().partial_fit(["a b c", "d e f"], [0, 1])
    second = copy(first)
    first.partial_fit(["g h i"], [0])
    assert "x0:g" not in second.partial_fit(["j k l"], [1]).get_feature_names_out()
    assert "x0:j" not in first.get_feature_names_out()
    assert second.predict(["j k l"]).tolist() == [1]


def test_step_memory_is_independent_of_vocabulary_size():
    def make_batch(start, stop):
        texts = [f"a{i} b{i} c{i} d{i}" for i in range(start, stop)]
        return pd.DataFrame({"title": texts, "body": texts}), np.arange(start, stop) % 2

    model = MarginPerceptron().partial_fit(*make_batch(0, 8000))
    batches = [make_batch(i, i + 5) for i in range(8000, 8035, 5)]
    peaks = [measure_peak_bytes(lambda b=b: model.partial_fit(*b)) for b in batches]
    # Any array with an int32 for each term would exceed this.
    assert np.median(peaks) < 4 * len(model.get_feature_names_out())


def make_linear_table(seed, row_count):
    rng = np.random.default_rng(seed)
    X = make_text_table(row_count, seed)
    numbers, levels = rng.normal(size=(row_count, 3)), rng.integers(6, size=row_count)
    days = pd.Series(
        np.datetime64("2020-01-01", "s") + 86400 * rng.integers(999, size=row_count)
    )
    score = numbers @ rng.normal(size=3) + rng.normal(size=6)[levels]
    score += 1.5 * (days.dt.day_of_week > 4) + (X.pop("topic") == "card")
    X[["a", "b", "c"]] = numbers * 10.0 ** rng.integers(-3, 5, 3) + 7
    X["a"] = X.a.mask(rng.random(row_count) < 0.05)
    X = X.assign(level=np.char.add("v", levels.astype(str)), day=days)
    return X, (score > score.median()).to_numpy()


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(s, marks=pytest.mark.long) for s in (1, 2))]
)
@pytest.mark.parametrize(
    "batch_size", [*(pytest.param(n, marks=pytest.mark.long) for n in (1, 50)), 1000]
)
def test_stream_ends_near_fit_in_any_date_spelling(seed, batch_size):
    """A stream is one epoch, which needs many rows to approach `fit` without noise."""
    X, y = make_linear_table(seed, 14_000)
    expected = MarginPerceptron().fit(X[2000:], y[2000:]).score(X[:2000], y[:2000])
    X["day"] = X.day.dt.strftime(DATE_FORMATS[3 + seed])
    rows = X[2000:].to_dict("records") if batch_size < 1000 else X[2000:]
    model = train_in_batches(MarginPerceptron(), rows, y[2000:], batch_size)
    assert model.score(X[:2000], y[:2000]) > expected - 0.03
