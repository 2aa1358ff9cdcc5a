"""Declared and inferred column types."""

import csv
import io
import pickle
from types import MappingProxyType

import numpy as np
import pandas as pd
import polars as pl
import pytest

from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron, Perceptron, load

from .cases import assert_same_bits, assert_same_model
from .test_memory import measure_peak_bytes

DATE_FORMATS = [
    "%Y/%m/%d",
    "%d %b %Y",
    "%Y/%b/%d",
    "%d.%m.%Y",
    "%m/%d/%Y",
    "%B %d, %Y",
    "%d-%b-%y",
    "%m/%d/%Y %I:%M %p",
    "%a, %d %b %Y %H:%M:%S +0100",
]


def fit_column(values, y=None, **params):
    """Fit on the column "x", beside a numeric one."""
    X = pd.DataFrame({"x": values, "n": np.arange(len(values)) % 3})
    y = np.arange(len(values)) % 2 if y is None else y
    return MarginPerceptron(**params).fit(X, y), X


def test_declared_types_override_inference(tmp_path):
    X = pd.DataFrame(
        {
            "zip": [75001, 10115, 75001, 10115],
            "code": ["01", "02", "03", "04"],
            "word": ["red", "blue", "red", "blue"],
            "day": ["01/02/2024", "03/02/2024", "01/02/2024", "03/02/2024"],
            "stamp": [20240101, 20240102, 20240103, 20240104],
            "id": [{}, {}, {}, {}],
        }
    )
    types = {"zip": "category", "code": "number", "word": "text", "day": "%d/%m/%Y"}
    types |= {"stamp": "%Y%m%d", "id": "ignore"}
    model = MarginPerceptron(column_types=types).fit(X, [0, 1, 0, 1])
    names = set(model.get_feature_names_out())
    assert {"zip=75001", "code", "word:red", "day.month=2", "stamp.weekday=1"} <= names
    model.save(tmp_path / "model.npz")
    for loaded in (load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert loaded.column_types_ == loaded.column_types == types
        for rows in (X.drop(columns="id"), X.to_dict("records")):
            assert_same_bits(loaded.decision_function(rows), model.decision_function(X))
    by_index = MarginPerceptron(column_types=dict(enumerate(types.values())))
    assert_same_model(by_index.fit(X, [0, 1, 0, 1]), model)


@pytest.mark.parametrize(
    ("column_types", "message"),
    [
        ({"x": "string"}, "column_types must be None or a dict"),
        ({"y": "text"}, "column_types names the column 'y'"),
        ({"x": "number"}, "'a' is not a number.*column_types"),
        ({"x": "date"}, "'a' is not a date.*column_types"),
        ({"x": "ignore", "n": "ignore"}, "No column of X gives a feature"),
    ],
)
def test_invalid_column_types_are_rejected(column_types, message):
    with pytest.raises(ValueError, match=message):
        fit_column(["a", "b"], column_types=column_types)


def test_column_types_need_a_table():
    with pytest.raises(ValueError, match="Pass X as a DataFrame"):
        MarginPerceptron(column_types={0: "category"}).fit(np.eye(2), [0, 1])
    assert not hasattr(MarginPerceptron().fit(np.eye(2), [0, 1]), "column_types_")


@pytest.mark.parametrize("first_letter", [0x0E01, 0x0EA1, 0x1780])
def test_scripts_without_spaces_are_text(first_letter):
    """Thai, Lao and Khmer: one word of each unspaced sentence decides its label."""
    rng = np.random.default_rng(0)
    words = [
        "".join(map(chr, first_letter + rng.integers(15, size=4))) for _ in range(60)
    ]
    y = rng.integers(2, size=500)
    texts = ["".join(rng.permutation([words[k], *rng.choice(words[2:], 4)])) for k in y]
    model = MarginPerceptron().fit(texts[:300], y[:300])
    assert model.column_types_ == {0: "text"}
    assert model.score(texts[300:], y[300:]) > 0.95


@pytest.mark.parametrize("repeat_count", [1, 2, 30])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["my card is lost", "my card is lost", "what is the rate"], "text"),
        (
            [f"{a} {b}" for a in "ABCDEF" for b in ("cook", "clerk", "nurse", "vet")],
            "text",
        ),
        (["very good", "very bad"], "category"),
        (["4253", "17"], "number"),
        (["04253", "17"], "category"),
        (["31/12/2024", "01/02/2024"], "date"),
    ],
)
def test_inference_is_independent_of_row_count(values, expected, repeat_count):
    model, _ = fit_column(values * repeat_count)
    assert model.column_types_ == {"x": expected, "n": "number"}


@pytest.mark.parametrize("date_format", DATE_FORMATS)
def test_date_spellings_give_the_same_model(date_format):
    days = pd.Series(pd.date_range("2023-11-01", periods=250).repeat(2))
    y = (days.dt.day_of_week > 4).to_numpy()
    expected, _ = fit_column(days[:400], y[:400])
    model, _ = fit_column(days[:400].dt.strftime(date_format), y[:400])
    assert_same_model(model, expected)
    later = pd.DataFrame({"x": days[400:].dt.strftime(date_format), "n": 0})
    assert model.score(later, y[400:]) == 1


def test_ambiguous_dates_are_rejected():
    with pytest.raises(ValueError, match=r"column 'x'.*'01/02/2024'.*column_types"):
        fit_column(["01/02/2024", "03/04/2024"] * 5)


def test_hours_are_local():
    naive = pd.Series(pd.date_range("2024-01-01", periods=480, freq="h"))
    zoned, y = naive.dt.tz_localize("Asia/Tokyo"), (naive.dt.hour < 9).to_numpy()
    naive_model, X = fit_column(naive, y)
    zoned_model, _ = fit_column(zoned, y)
    assert_same_model(zoned_model, naive_model)
    for times in (zoned, zoned.astype(str)):
        assert naive_model.score(X.assign(x=times), y) == 1
    for times in (zoned.dt.tz_convert("UTC"), zoned.dt.tz_convert("UTC").astype(str)):
        assert zoned_model.score(X.assign(x=times), y) == 1


def test_rows_from_dict_reader_are_numbers():
    amounts = np.random.default_rng(0).integers(1, 9000, 300)
    text = "amount,zip\n" + "".join(f"{a},0{a % 3}\n" for a in amounts)
    rows = list(csv.DictReader(io.StringIO(text)))
    model = MarginPerceptron().fit(rows[:200], amounts[:200] > 4000)
    assert model.column_types_ == {"amount": "number", "zip": "category"}
    assert model.score(rows[200:], amounts[200:] > 4000) > 0.95


@pytest.mark.parametrize("row_count", [500, 4000, 6000])
def test_rare_levels_are_pooled(row_count):
    tails = pd.Series(np.random.default_rng(0).integers(3000, size=row_count)).map(
        "N{}".format
    )
    is_rare = (tails.map(tails.value_counts()) == 1).to_numpy()
    model, _ = fit_column(tails, is_rare)
    assert model.column_types_["x"] == "category"
    levels = [f"x={tail}" for tail in sorted(set(tails[~is_rare]))]
    assert model.get_feature_names_out().tolist() == ["x is rare", *levels, "n"]
    assert model.predict({"x": "unseen", "n": 0}).tolist() == [True]


def test_column_without_frequent_level_is_dropped():
    with pytest.warns(UserWarning, match="column 'x'.*ignored.*column_types"):
        model, X = fit_column([f"id{i}" for i in range(30)])
    assert model.column_types_["x"] == "ignore"
    assert_same_model(model, MarginPerceptron().fit(X[["n"]], np.arange(30) % 2))


def test_categorical_with_30000_levels():
    levels = np.arange(30_000)
    X, y = pd.DataFrame({"x": pd.Categorical(levels)}), levels % 2
    streamed = MarginPerceptron()
    for start in range(0, len(y), 6000):
        streamed.partial_fit(X[start : start + 6000], y[start : start + 6000])
    assert len(streamed.get_feature_names_out()) == 30_000
    assert MarginPerceptron().fit(X, y).score(X, y) > 0.99


def test_large_integer_categories_match():
    ids, y = 2**60 + np.arange(40) % 4, np.arange(40) % 4
    X = pd.DataFrame({"id": ids})
    declared = MarginPerceptron(column_types={"id": "category"}).fit(X, y)
    for model in (declared, MarginPerceptron().fit(X.astype("category"), y)):
        for rows in (X, pl.from_pandas(X), X.to_dict("records")):
            assert model.score(rows, y) == 1
        assert model.predict({"id": 2**60 + 3}).tolist() == [3]


def test_arrow_backed_float32_beside_int16_gives_float32():
    X = pd.DataFrame({"a": np.float32([1, 2, 3, 4]), "b": np.int16([4, 1, 3, 2])})
    expected = MarginPerceptron().fit(X, [0, 0, 1, 1])
    arrow = X.astype({"a": "float32[pyarrow]", "b": "int16[pyarrow]"})
    assert expected.coef_.dtype == np.float32
    for table in (arrow, pl.from_pandas(X)):
        assert_same_model(MarginPerceptron().fit(table, [0, 0, 1, 1]), expected)


@pytest.mark.parametrize("columns", [["n"], ["n", "kind"]])
def test_unusual_containers_are_accepted(columns):
    X, y = (
        pl.DataFrame({"n": [1, 2, 8, 9], "kind": list("abab")})[columns],
        [0, 0, 1, 1],
    )
    expected = MarginPerceptron().fit(X, y)
    model = MarginPerceptron().fit(
        X.cast({"n": pl.Int128}), pl.Series(y, dtype=pl.Int128)
    )
    assert_same_model(model, expected)
    for row in (MappingProxyType(X.row(3, named=True)), X.to_pandas().iloc[3]):
        assert_same_bits(model.decision_function(row), model.decision_function(X[3:]))


def test_duplicate_column_names_are_rejected():
    X = pd.DataFrame([[1, "a"], [2, "b"]], columns=["x", "x"])
    with pytest.raises(ValueError, match="2 columns named 'x'"):
        MarginPerceptron().fit(X, [0, 1])


def test_long_string_in_nested_list_is_rejected_without_padding():
    rows = [[1.0, 2.0]] * 19_999 + [[1.0, "x" * 100_000]]

    def fit_rows():
        with pytest.raises(ValueError, match="row 19999, column 1"):
            Perceptron().fit(rows, np.arange(20_000) % 2)

    assert measure_peak_bytes(fit_rows) < 10**7


def test_an_array_that_could_be_columns_or_features_is_rejected():
    values = np.random.default_rng(0).normal(size=(60, 3))
    values[::5, 1] = np.nan
    table, y = pd.DataFrame(values, columns=["id", "a", "b"]), values[:, 2] > 0
    model = MarginPerceptron(column_types={"id": "ignore"}).fit(table, y)
    assert model.get_feature_names_out().tolist() == ["a", "b", "a is missing"]
    for rows in (values[1:3], values[1:3].tolist()):
        with pytest.raises(ValueError, match="either the columns"):
            model.predict(rows)
    features = model.encode_features(table, sparse=True)
    assert model.predict(features).tolist() == model.predict(table).tolist()


def test_a_layer_keeps_its_residuals_when_an_earlier_column_appears():
    rng = np.random.default_rng(0)
    opening = rng.uniform(10, 1000, 3000)
    closing = opening + 5 * rng.normal(size=3000)
    late = np.where(np.arange(3000) < 1000, 0, rng.normal(size=3000))
    table = pd.DataFrame({"late": late, "opening": opening, "closing": closing})
    table["note"] = rng.choice(["the day was calm", "the day was very busy"], 3000)
    y, model = closing > opening, HiddenLayerPerceptron(column_types={"note": "text"})
    model.partial_fit(table[:1000], y[:1000])
    assert model._fitted_model.state.hidden_layer.residuals.columns.tolist() == [1]
    model.partial_fit(table[1000:2000], y[1000:2000])
    assert model._fitted_model.state.hidden_layer.residuals.columns.tolist() == [2]
    assert model.score(table[2000:], y[2000:]) > 0.95
