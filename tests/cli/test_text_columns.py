"""Categorical columns are one-hot encoded, and missing values can be imputed."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from perceptron_xp import Perceptron, load
from perceptron_xp._preprocessing import schema
from tests.formats.models import fit_without_warnings

BODY = (
    "red,1.5,S,a\nblue,2,M,b\ndark green,3,S,b\nred,4,M,a\nblue,5,S,b\n=1+1,6,S,=A1\n"
)
CANONICAL = "colour,size,fit,kind\n" + BODY
FRAME = pl.read_csv(CANONICAL.encode())
FEATURE_NAMES = ["colour==1+1", "colour=blue", "colour=dark green", "colour=red"]
FEATURE_NAMES += ["size", "fit=M", "fit=S"]


def encode_one_hot(table, names=FEATURE_NAMES):
    dummies = pd.get_dummies(table, prefix_sep="=").rename(columns=str)
    return dummies.reindex(columns=names, fill_value=0)


@pytest.fixture
def train_model(run_cli):
    def train_model(table, flags=""):
        Path("t.csv").write_bytes(table if isinstance(table, bytes) else table.encode())
        run_cli(f"-t t.csv -n 9 -M m.npz {flags}")
        return load("m.npz")

    return train_model


def assert_equals_one_hot_model(model):
    rows = FRAME.to_pandas()
    expected = fit_without_warnings(
        Perceptron(9, classes=["a", "b", "=A1"]), encode_one_hot(rows), rows.kind
    )
    assert model.weights_.tolist() == expected.weights_.tolist()


@pytest.mark.parametrize(
    "table",
    [
        CANONICAL,
        BODY,
        CANONICAL.replace(",", " , ").replace("\n", " \r\n"),
        CANONICAL.replace("red", '"red"', 1),
        CANONICAL.replace("red", "'red'"),
        CANONICAL.replace(",", ";").replace(".", ","),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("max_dense_categories", [0, 99])
def test_dialects_train_same_one_hot_model(
    train_model, monkeypatch, table, max_dense_categories
):
    monkeypatch.setattr(schema, "_MAX_DENSE_CATEGORIES", max_dense_categories)
    assert_equals_one_hot_model(train_model(table))


def test_parquet_and_arff_train_same_one_hot_model(run_cli):
    FRAME.with_columns(pl.col("fit").cast(pl.Categorical)).write_parquet("t.parquet")
    header = "@relation r\n@attribute colour {red,blue,'dark green',=1+1}\n"
    header += (
        "@attribute size numeric\n@attribute fit {S,M}\n@attribute kind {a,b,=A1}\n"
    )
    Path("t.arff").write_text(header + "@data\n" + BODY)
    for name in ("t.parquet", "t.arff"):
        run_cli(f"-t {name} -n 9 -M m.npz")
        assert_equals_one_hot_model(load("m.npz"))


def test_prediction_with_absent_and_unseen_categories(train_model, run_cli):
    model = train_model(CANONICAL)
    assert model.get_feature_names_out().tolist() == FEATURE_NAMES
    Path("test.csv").write_text("fit,size,colour\nM,9,pink\nS,-4,RED\nS,0,pink\n")
    rows = pd.read_csv("test.csv").replace("RED", "red")
    pickle.loads(pickle.dumps(model)).save("resaved.npz")
    result = run_cli("-m resaved.npz -T test.csv -P p.npy")
    assert (
        np.load("p.npy").tolist()
        == model.predict(encode_one_hot(rows).to_numpy(float)).tolist()
    )
    note = "categories not seen in training are encoded as all zeros: 'pink'."
    assert f"column 3 ('colour'): {note}" in result.err


@pytest.mark.parametrize("table", [CANONICAL, BODY])
def test_python_api_predicts_raw_table(train_model, run_cli, table):
    model = train_model(table)
    X = pd.read_csv("t.csv", header=0 if table == CANONICAL else None).iloc[:, :3]
    run_cli("-m m.npz -T t.csv -P p.npy")
    assert model.predict(X).tolist() == np.load("p.npy").tolist()
    with pytest.raises(ValueError, match="Pass raw values"):
        model.predict(encode_one_hot(X, X.columns))
    with pytest.raises(ValueError, match="can't hold the categories"):
        model.save("m.bin")


def test_formula_labels_are_escaped_in_output(train_model, run_cli):
    train_model(CANONICAL, "-T t.csv -P p.csv --probabilities_file q.csv")
    assert Path("q.csv").read_text().startswith("'=A1,a,b\n")
    assert not any(line.startswith("=") for line in Path("p.csv").read_text().split())


def make_csv(*values):
    return "x,y,kind\n" + "".join(
        f"{value},{i},{i % 2}\n" for i, value in enumerate(values)
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (make_csv(1, 2, "oops", 2, 1), "line 4, column 1 ('x'): 'oops' is not"),
        (make_csv("$5", "$6", "$5", "$5"), "line 2, column 1 ('x'): '$5' is"),
        (make_csv("5%", "6%", "5%", "5%"), "'5%' is not a number"),
        (make_csv("No", "no", "No", "yes"), "line 3, column 1 ('x'): 'no' looks"),
    ],
    ids=range(4),
)
def test_ambiguous_categorical_column_requires_flag(
    train_model, get_cli_error, table, message
):
    Path("t.csv").write_text(table)
    assert message in (line := get_cli_error("-t t.csv"))
    assert "--column_types" in line
    for flag in ("--column_types x=category", "--text_columns x"):
        assert train_model(table, flag).column_types_["x"] == "category"


def test_numeric_column_with_leading_strings_is_rejected(get_cli_error):
    Path("t.csv").write_text(make_csv(*["unknown"] * 25, *range(40)))
    assert "line 2, column 1 ('x'): 'unknown' is not a number" in get_cli_error(
        "-t t.csv --header yes"
    )


def test_fill_missing_imputes_values(train_model, run_cli, get_cli_error):
    incomplete_table = (
        CANONICAL.replace("blue,2", "?,2")
        .replace("red,4", "red, NA")
        .replace("3,S", ",S")
    )
    Path("t.csv").write_text(incomplete_table)
    line = get_cli_error("-t t.csv")
    assert "line 3, column 1 ('colour'): the value is missing" in line
    assert "--fill_missing" in line
    rows = FRAME.to_pandas()
    rows.loc[1, "colour"], rows.loc[[2, 3], "size"] = "", (1.5 + 2 + 5 + 6) / 4
    rows["size_missing"] = rows.index.isin([2, 3])
    names = ["colour=", *FEATURE_NAMES, "size_missing"]
    expected = fit_without_warnings(
        Perceptron(9, classes=["a", "b", "=A1"]), encode_one_hot(rows, names), rows.kind
    )
    model = train_model(incomplete_table, "--fill_missing")
    assert model.weights_.tolist() == expected.weights_.tolist()
    run_cli("-m m.npz -T t.csv -P p.npy")  # the model stores the fill values
    assert (
        np.load("p.npy").tolist()
        == expected.predict(encode_one_hot(rows, names)).tolist()
    )
    assert "Train a new one" in get_cli_error("-m model.bin -T test.csv --fill_missing")


def test_many_categories_are_accepted(train_model):
    model = train_model(make_csv(*(f"n{i // 2}" for i in range(20_002))))
    assert len(model.get_feature_names_out()) == 10_001 + 1


def test_imputed_model_saves_in_mlpack_format(run_cli):
    Path("t.csv").write_text(make_csv(1, "", 3, 8))
    run_cli("-t t.csv --fill_missing -n 5 -M m.bin")
    expected = fit_without_warnings(
        Perceptron(5), [[1, 0], [4, 1], [3, 2], [8, 3]], [0, 1, 0, 1]
    )
    assert load("m.bin").weights_.tolist() == expected.weights_.tolist()
