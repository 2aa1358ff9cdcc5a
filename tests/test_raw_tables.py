"""Tables with text, dates and missing values, in the Python API."""

import pickle
import subprocess
import sys
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.multiclass import OneVsRestClassifier

from perceptron_xp import MarginPerceptron, Perceptron, _inference, load
from perceptron_xp._preprocessing import schema as schema_module
from perceptron_xp._preprocessing import schema_inference, tfidf
from perceptron_xp._preprocessing.encoding import encode_features
from perceptron_xp._preprocessing.schema_inference import SchemaOptions, infer_schema
from perceptron_xp._preprocessing.table import as_table
from perceptron_xp._utils.array_api import to_dense_host

from .cases import assert_same_bits, assert_same_model
from .raw_tables import make_random_table, make_text_table
from .test_memory import measure_peak_bytes

TABLE_CONVERTERS = {
    "polars": pl.from_pandas,
    "arrow": lambda X: pa.Table.from_pandas(X, preserve_index=False),
    "arrow record batch": lambda X: pa.RecordBatch.from_pandas(X, preserve_index=False),
    "pandas on arrow": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda X: X.astype(object),
    "dicts": lambda X: X.to_dict("records"),
}
MIXED_TABLE = pd.DataFrame(
    {"size": [1.0, None, 3, 8], "colour": ["red", "blue", None, "red"]}
)
Y = [0, 1, 1, 0]


def encode_table(X, training_table=None, fill_missing=True):
    schema = infer_schema(
        as_table(X if training_table is None else training_table),
        SchemaOptions(fill_missing),
    )
    return schema.get_feature_names(), to_dense_host(encode_features(schema, X))


@pytest.mark.parametrize("seed", range(8))
def test_encoding_is_identical_for_every_table_library(monkeypatch, seed):
    monkeypatch.setattr(schema_module, "_MAX_DENSE_CATEGORIES", seed % 2 * 64)
    monkeypatch.setattr(schema_inference, "MAX_SAMPLED_ROWS", 30)
    X, _ = make_random_table(seed)
    names, expected = encode_table(X)
    for convert in TABLE_CONVERTERS.values():
        assert encode_table(convert(X))[0] == names
        assert_same_bits(encode_table(convert(X))[1], expected)
    schema = infer_schema(as_table(X), SchemaOptions(True))
    single_rows = [encode_features(schema, row) for row in X.to_dict("records")]
    assert_same_bits(np.vstack(list(map(to_dense_host, single_rows))), expected)


def test_feature_names_and_encoded_values():
    names, matrix = encode_table(MIXED_TABLE)
    assert dict(zip(names, matrix.T.tolist(), strict=True)) == {
        "size": [1, 4, 3, 8],
        "colour is missing": [0, 0, 1, 0],
        "colour=blue": [0, 1, 0, 0],
        "colour=red": [1, 0, 0, 1],
        "size is missing": [0, 1, 0, 0],
    }
    model = MarginPerceptron().fit(MIXED_TABLE, Y)
    assert_same_model(model, MarginPerceptron().fit(matrix, Y))
    assert model.get_feature_names_out().tolist() == names
    assert (model.n_features_in_, list(model.feature_names_in_)) == (
        2,
        list(MIXED_TABLE),
    )
    scores = model.decision_function(MIXED_TABLE)
    for rows in (
        MIXED_TABLE.assign(id=0)[["id", "colour", "size"]],
        MIXED_TABLE.to_numpy(),
        matrix,
    ):
        assert_same_bits(model.decision_function(rows), scores)
    assert model.predict(MIXED_TABLE[:0]).shape == (0,)
    with pytest.raises(ValueError, match="missing:\n- colour"):
        model.predict(MIXED_TABLE[["size"]])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (date(1970, 2, 2), {"x": 32, "x.month=2": 1, "x.weekday=1": 1}),
        (
            datetime(1969, 12, 31, 6, tzinfo=UTC),
            {"x": -0.75, "x.month=12": 1, "x.weekday=3": 1, "x.hour=6": 1},
        ),
        (
            "1970-01-01T19:00+01:00",
            {"x": 19 / 24, "x.month=1": 1, "x.weekday=4": 1, "x.hour=19": 1},
        ),
        (time(12), {"x": 0.5, "x.hour=12": 1}),
        (timedelta(minutes=2), {"x": 120}),
        (Decimal("1.5"), {"x": 1.5}),
        (2**60 + 1, {"x": 2.0**60}),
        ("TRUE", {"x": 1}),
        ("007", {"x=007": 1}),
        ([3.0, 4.0], {"x[0]": 3, "x[1]": 4}),
    ],
    ids=str,
)
def test_encoding_of_each_value_type(value, expected):
    rows = [{"x": value, "k": "a"}, {"x": None, "k": "a"}]
    tables = pd.DataFrame(rows), pl.DataFrame(rows), pa.Table.from_pylist(rows)
    for X in (rows, rows[:1], *tables):
        names, matrix = encode_table(X, rows)
        nonzero = {name: v for name, v in zip(names, matrix[0], strict=True) if v}
        assert nonzero == expected | {"k=a": 1}
        assert encode_table(X)[0][0] in names
        assert matrix[1:, names.index("x is missing")].all()


def test_categorical_dtype_is_one_hot_encoded():
    X = pd.DataFrame({"bin": pd.cut([1, 9], [0, 5, 10]), "id": pd.Categorical([7, 3])})
    names, matrix = encode_table(X)
    assert names == ["bin=(0, 5]", "bin=(5, 10]", "id=3", "id=7"]
    assert_same_bits(encode_table(X.astype({"id": float}), X)[1], matrix)


def test_infinity_is_not_treated_as_missing():
    with pytest.raises(ValueError, match=r"at row 1 .* inf is not a finite"):
        MarginPerceptron().fit(pd.DataFrame({"a": [None, np.inf, None, None]}), Y)


def test_schema_inference_does_not_require_polars():
    code = (
        "import sys; sys.modules['polars'] = None\n"
        "import pandas as pd\n"
        "from perceptron_xp._preprocessing import schema_inference, table\n"
        "X = table.as_table(pd.DataFrame({'a': ['u', 'v'], 'b': [1, None]}))\n"
        "options = schema_inference.SchemaOptions(True)\n"
        "assert schema_inference.infer_schema(X, options).n_non_tfidf_features == 4"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_free_text_is_tfidf_encoded_after_other_features(monkeypatch):
    monkeypatch.setattr(tfidf, "_TEXTS_PER_BLOCK", 64)
    rows = make_text_table(200, 0)
    vectorizer = TfidfVectorizer(
        ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+"
    )
    expected = vectorizer.fit_transform(rows.text).toarray()
    X = rows.assign(n=np.r_[np.nan, 1:200])
    schema = infer_schema(as_table(X), SchemaOptions(True))
    names, matrix = schema.get_feature_names(), encode_features(schema, X)
    assert (matrix.format, schema.n_non_tfidf_features) == ("csr", 5)
    assert names[5:] == [f"text:{term}" for term in vectorizer.get_feature_names_out()]
    np.testing.assert_allclose(matrix.toarray()[:, 5:], expected, rtol=1e-6)


def test_single_free_text_column(tmp_path):
    train, test = make_text_table(300, 0), make_text_table(100, 1)
    model = MarginPerceptron().fit(train[["text"]], train.topic)
    assert model.score(test, test.topic) > 0.9
    for convert in (pd.Series, pl.Series, list, np.array):
        column_model = MarginPerceptron().fit(convert(train.text.tolist()), train.topic)
        assert_same_model(column_model, model)
        assert_same_bits(
            model.decision_function(convert(test.text.tolist())),
            model.decision_function(test),
        )
    assert model.predict(["", "unheard of", None]).shape == (3,)
    assert "x0:卡 丢" in encode_table(["我的卡丢了怎么办", "利率是多少钱呢"])[0]


def test_tfidf_encoding_stays_sparse():
    texts = [f"a{i} b{i} c{i} d{i}" for i in range(3000)]
    schema = infer_schema(as_table(texts), SchemaOptions(True))
    dense_bytes = 8 * len(texts) * schema.n_features
    assert measure_peak_bytes(lambda: encode_features(schema, texts)) < dense_bytes / 50


def test_saved_model_preserves_schema(tmp_path):
    X, y = make_random_table(0, min_columns=9)
    X["v"] = list(np.eye(80)[:, :3])
    model = MarginPerceptron().fit(X, y)
    model.save(tmp_path / "m.npz")
    assert b"_preprocessing" not in pickle.dumps(model)
    for loaded in (load(tmp_path / "m.npz"), pickle.loads(pickle.dumps(model))):
        assert_same_bits(loaded.decision_function(X), model.decision_function(X))
        assert list(loaded.get_feature_names_out()) == list(
            model.get_feature_names_out()
        )


def test_prediction_from_dicts():
    model = MarginPerceptron().fit(MIXED_TABLE, Y)
    expected = model.decision_function([{"size": None, "colour": "red"}])
    for row in ({"colour": "RED ", "id": 7}, {"size": "?", "colour": "red"}):
        assert_same_bits(model.decision_function([row]), expected)
        assert_same_bits(model.decision_function([row, row])[:1], expected)
    for rows, message in [
        ([{"Size": 1, "colour": "red"}], "key 'Size', but lacks the model's 'size'"),
        ([{"weight": 1}], "unseen at fit time:\n- weight"),
        ([{"size": "big"}], r"'size' of X at row 0 .* 'big' is not a number"),
        ([{"size": 1}, {"size": np.inf}], r"'size' of X at row 1 .* not a finite"),
        ([{"size": 1}, {"colour": {}}], r"'colour' of X at row 1 .* a dict can't"),
        ([{"colour": 0}], "0.0 is not one of the column's categories"),
        ([{"size": 1}, 3], "int at row 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(rows)
    with pytest.raises(ValueError, match="had no column names"):
        MarginPerceptron().fit(np.eye(4), Y).predict([{"size": 1}])


def test_partial_fit_preserves_schema_without_new_categories():
    X, y = make_random_table(1, min_columns=9)
    rows, (_, matrix) = X.to_dict("records"), encode_table(X, X[:60])
    model, expected = Perceptron(fill_missing=True), Perceptron()
    with pytest.warns(ConvergenceWarning):  # after `fit`, the fill values are final
        model.set_params(max_iter=1).fit(rows[:60], y[:60])
    expected.partial_fit(matrix[:60], y[:60])
    for batch in (slice(5, 6), slice(10, 50)):
        model.partial_fit(rows[batch], y[batch])
        expected.partial_fit(matrix[batch], y[batch])
    assert_same_model(model, expected)
    with pytest.raises(ValueError, match="not a number"):
        model.partial_fit([rows[0] | {"size": "oops"}], y[:1])
    assert_same_model(model, expected)


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, TABLE_CONVERTERS["polars"], TABLE_CONVERTERS["arrow"]]
)
def test_missing_numeric_values(monkeypatch, convert):
    monkeypatch.setattr(_inference, "_MAX_COPIED_ELEMENTS", 4)
    complete = pd.DataFrame({"a": [1.0, 4, 3, 8], "b": [0.0, 1, 1, 0]})
    incomplete = complete.mask(complete == 4)
    model = MarginPerceptron().fit(convert(complete), Y)
    assert_same_model(model, MarginPerceptron().fit(complete.to_numpy(), Y))
    assert_same_bits(
        model.decision_function(convert(incomplete)), model.decision_function(complete)
    )
    indicator_model = MarginPerceptron().fit(convert(incomplete), Y)
    assert_same_bits(
        indicator_model.decision_function(complete.to_numpy()),
        indicator_model.decision_function(complete),
    )
    for call in (
        lambda: model.predict(incomplete.to_numpy()),
        lambda: indicator_model.predict(incomplete.to_numpy()),
        lambda: MarginPerceptron().fit(incomplete.to_numpy(), Y),
        lambda: MarginPerceptron(fill_missing=False).fit(convert(incomplete), Y),
        lambda: Perceptron().fit(convert(incomplete), Y),
    ):
        with pytest.raises(ValueError, match="NaN at row 1, column 0"):
            call()


def test_all_missing_column_does_not_affect_scores():
    model = MarginPerceptron().fit(MIXED_TABLE.assign(note=None), Y)
    scores = [
        model.decision_function(MIXED_TABLE.assign(note=v)) for v in ("word", 1e9)
    ]
    assert_same_bits(*scores)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"{i} May 2024 10:00" for i in range(30)], "at row 0 .* is not a date"),
        ([*map(str, range(29)), "oops"], "at row 29 .* 'oops' is not a number"),
        (["1", "2"] * 14 + ["oops", "1"], "at row 28 .* 'oops' is not a number"),
        (["2024-01-01"] * 29 + ["2024-13-01"], "at row 29 .* is not a date"),
        ([[1, 2]] * 29 + [[1]], "at row 29 .* not a list of 2 numbers"),
        (["a"] * 29 + [None], "at row 29 .* missing.*fill_missing=True"),
    ],
    ids=range(6),
)
def test_invalid_column_is_rejected(values, message):
    X, y = pd.DataFrame({"n": range(30), "x": values}), np.arange(30) % 2
    with pytest.raises(ValueError, match=f"column 'x' of X.*{message}"):
        Perceptron().fit(X, y)
    if isinstance(values[0], str):
        assert MarginPerceptron().fit(X.astype({"x": "category"}), y).n_iter_


def test_error_in_later_block_reports_global_row_index(monkeypatch):
    monkeypatch.setattr(_inference, "_MAX_COPIED_ELEMENTS", 4)
    with pytest.raises(ValueError, match="at row 3 "):
        MarginPerceptron().fit(MIXED_TABLE, Y).predict(
            MIXED_TABLE.assign(size=["1", "2", "3", "x"])
        )


def test_multilabel_target_requires_one_vs_rest():
    rows = make_text_table(200, 0)
    multilabel = np.c_[rows.text.str.contains("card"), rows.text.str.contains("today")]
    for y in (multilabel, [[0, 1], [1]] * 100, pd.Series([{"a"}, {"a", "b"}] * 100)):
        with pytest.raises(ValueError, match="OneVsRestClassifier"):
            MarginPerceptron().fit(rows[["text"]], y)
    model = OneVsRestClassifier(MarginPerceptron()).fit(rows[["text"]], multilabel)
    assert model.score(rows[["text"]], multilabel) > 0.95
