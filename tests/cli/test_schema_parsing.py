"""A test file is parsed with the model's schema, and ambiguous input is an error."""

import io
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import recall_score, roc_auc_score

from perceptron_xp import MarginPerceptron, load
from perceptron_xp.cli import main
from tests.raw_tables import make_text_table

CATEGORICAL_TABLE = "red,big,yes/blue,small,no/red,small,yes/blue,big,no"
NUMERIC_TABLE = "a,b,y/-2,1,lo/2,1,hi/-1,3,lo/1,3,hi"


def write_table(name, table):
    Path(name).write_text(table.replace("/", "\n") + "\n", "utf-8")


@pytest.fixture
def train_and_predict(run_cli):
    """Train on `train`, then predict `test` in a separate command."""

    def train_and_predict(train, test, flags=""):
        write_table("t.csv", train)
        write_table("test.csv", test)
        run_cli(f"-t t.csv -M m.npz {flags}")
        return run_cli("-m m.npz -T test.csv").out.split()

    return train_and_predict


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("red,big/blue,small", ["yes", "no"]),
        ("blue,small", ["no"]),
        ("red,huge/blue,small", ["yes", "no"]),
        ("red,big,yes/blue,small,no", ["yes", "no"]),
    ],
)
def test_categorical_first_row_is_not_treated_as_header(
    train_and_predict, test, expected
):
    assert train_and_predict(CATEGORICAL_TABLE, test) == expected
    assert train_and_predict("colour,size,y/" + CATEGORICAL_TABLE, test) == expected


def test_header_detection_in_categorical_table(train_and_predict, get_cli_error):
    assert train_and_predict(
        "colour,size,y/" + CATEGORICAL_TABLE, "size,colour/big,red"
    ) == ["yes"]
    write_table("test.csv", "shade,bulk/red,big")
    assert "--header yes or --header no" in get_cli_error("-m m.npz -T test.csv")
    write_table(
        "t.csv", "green,tiny,maybe/" + f"{CATEGORICAL_TABLE}/" * 6 + "green,tiny,maybe"
    )
    assert "--header yes or --header no" in get_cli_error("-t t.csv")


@pytest.mark.parametrize(
    "test",
    ["a,b/-2,1/,/2,1", "a,b/-2,1//,/2,1/", "a\tb/-2\t1/\t/2\t1", "-2,/,/2,"],
)
def test_all_missing_row_is_predicted(train_and_predict, test):
    first, _, last = train_and_predict(NUMERIC_TABLE, test, "--fill_missing")
    assert (first, last) == ("lo", "hi")


def test_empty_rows_are_imputed_or_ignored(train_and_predict, run_cli):
    assert len(train_and_predict("a,y/-2,lo/2,hi", "a/-2//2/", "--fill_missing")) == 3
    assert train_and_predict(NUMERIC_TABLE, "a,b/-2,1/,/2,1") == ["lo", "hi"]
    assert "ignored 1 empty row" in run_cli("-m m.npz -T test.csv").err


@pytest.mark.parametrize("flags", ["--ignore_columns rooms", ""])
def test_decimal_comma_is_detected_per_column(get_cli_error, flags):
    write_table("t.csv", "rooms\tincome\ty/1,2\t900\tlo/3\t4,000\thi")
    line = get_cli_error(f"-t t.csv {flags}")
    assert "line 3, column 2 ('income'): '4,000' has a comma" in line


def test_saved_model_stores_number_format(train_and_predict, get_cli_error):
    train = "x;income;y/0,5;300;lo/0,5;4000;hi"
    for test in ("x;income/0,500;4000", "x,income/0.5,4000", "x;income/1,500;4000"):
        assert train_and_predict(train, test, "--accurate") == ["hi"]
    write_table("test.csv", "x;income/1;4.000")
    assert "('income'): '4.000' has a point" in get_cli_error("-m m.npz -T test.csv")
    write_table("test.csv", "x;income/0,5;4,000")
    assert "('income'): '4,000' has a comma" in get_cli_error("-m m.npz -T test.csv")


def test_short_space_delimited_row_is_rejected(get_cli_error):
    write_table("t.csv", "y a b/0  5/1 2 3")
    line = get_cli_error("-t t.csv --fill_missing --label_column y")
    assert "line 2 has 2 fields, but line 1 has 3" in line


@pytest.mark.parametrize("test", ["9,-2,1/-9,2,1", "-2,1/2,1", "9,-2,1,lo/-9,2,1,hi"])
def test_saved_model_stores_column_selection(train_and_predict, test):
    train = "1,-2,1,lo/2,2,1,hi/3,-1,3,lo/4,1,3,hi"
    assert train_and_predict(train, test, "--ignore_columns 1") == ["lo", "hi"]


def test_resaving_in_python_preserves_column_selection(train_and_predict, run_cli):
    assert train_and_predict(
        "lo,1,-2/hi,2,2", "7,-2", "--label_column 1 --ignore_columns 2"
    )
    load("m.npz").save("resaved.npz")
    write_table("test.csv", "lo,7,-2/hi,-7,2")
    assert "100.00% (2 of 2" in run_cli("-m resaved.npz -T test.csv").err


ROWS = pd.DataFrame({"store": [7, 3, 9, 4], "a": [-2.0, 2, -1, 1], "y": [0, 1, 0, 1]})


def write_pandas_index():
    ROWS.set_index("store").to_parquet("t.parquet")


def write_dask_partitions(rows, n_partitions):
    Path("parts").mkdir()
    rows = rows.rename_axis("__null_dask_index__")
    for i, part in enumerate(np.array_split(np.arange(len(rows)), n_partitions)):
        rows.iloc[part].to_parquet(f"parts/part.{i}.parquet", index=True)
    for name in ("_metadata", "_common_metadata"):
        pq.write_metadata(pq.read_schema("parts/part.0.parquet"), f"parts/{name}")


def write_dask_index():
    write_dask_partitions(ROWS[["a", "y"]], 1)
    Path("parts/part.0.parquet").rename("t.parquet")


def write_index_before_labels():
    ROWS[["a"]].set_axis(ROWS.store.to_numpy()).to_parquet("t.parquet")
    rows = pl.read_parquet("t.parquet").with_columns(y=ROWS.y.to_numpy())
    rows.write_parquet("t.parquet")


@pytest.mark.parametrize(
    "write_parquet", [write_pandas_index, write_dask_index, write_index_before_labels]
)
def test_parquet_index_column_is_ignored(run_cli, write_parquet):
    write_parquet()
    assert "is an index column" in run_cli("-t t.parquet -M m.npz").err
    assert load("m.npz").feature_names_in_.tolist() == ["a"]
    assert load("m.npz").classes_.tolist() == [0, 1]


def test_directory_of_parquet_partitions(run_cli, get_cli_error):
    rows = pd.DataFrame({"a": np.arange(24) % 5 - 2.5}).assign(y=lambda f: f.a > 0)
    write_dask_partitions(rows, 12)
    assert run_cli("-t parts -T parts").out.split() == list(map(str, rows.y))
    rows.assign(y=rows.y.map({True: "hi", False: "lo"})).to_parquet(
        "partitioned", partition_cols=["y"]
    )
    assert "--label_column" in get_cli_error("-t partitioned")
    assert "(24 of 24 rows)" in run_cli("-t partitioned --label_column y").out


def test_boolean_columns_match_across_formats(run_cli):
    rows = pd.DataFrame({"flag": [True, False] * 2, "y": [True, False] * 2})
    rows.to_parquet("t.parquet")
    rows.to_csv("pandas.csv", index=False)
    pl.from_pandas(rows).write_csv("polars.csv")
    for train in ("t.parquet", "pandas.csv", "polars.csv"):
        run_cli(f"-t {train} -M m.npz")
        assert load("m.npz").get_feature_names_out().tolist() == ["flag"]
        for test in ("t.parquet", "pandas.csv", "polars.csv"):
            assert "100.00% (4 of 4" in run_cli(f"-m m.npz -T {test}").err
    run_cli("-t pandas.csv -M m.npz")
    assert load("m.npz").score(rows[["flag"]], rows.y) == 1


def test_typed_file_values_are_not_reinterpreted(run_cli):
    rows = {"area": ["NA", "EU", None, "eu"] * 2, "y": ["hid", "hId", "NA", "hId"] * 2}
    pl.DataFrame(rows).write_parquet("t.parquet")
    header = "@relation r/@attribute area {NA,EU,eu}/@attribute y {hid,hId,NA}/@data"
    write_table("t.arff", header + "/NA,hid/EU,hId/?,NA/eu,hId" * 2)
    for name in ("t.parquet", "t.arff"):
        output = run_cli(f"-t {name} --fill_missing -M m.npz -T {name}").out
        assert output.split() == rows["y"]
        names = ["area is missing", "area=EU", "area=NA", "area=eu"]
        assert load("m.npz").get_feature_names_out().tolist() == names


def test_date_time_and_list_columns(run_cli):
    write_table("t.csv", "day,at,y/2024-01-06,9:30,rest/2024-01-08,12:30:05,work")
    run_cli("-t t.csv -M m.npz")
    names = load("m.npz").get_feature_names_out().tolist()
    assert {"day", "day.weekday=6", "day.month=1", "at", "at.hour=9"} < set(names)
    rows = {"v": [[1.0, 0.0], [0.0, 1.0]], "y": ["a", "b"]}
    pl.DataFrame(rows, {"v": pl.Array(float, 2), "y": str}).write_parquet("t.parquet")
    assert run_cli("-t t.parquet -T t.parquet -M m.npz").out.split() == ["a", "b"]
    assert load("m.npz").get_feature_names_out().tolist() == ["v[0]", "v[1]"]


@pytest.mark.parametrize(
    "test", ["a,b,y/-2,1,/2,1,", "a,b,y/-2,1,?/2,1,?", "-2,1,?/2,1,?", "-2,1,/2,1,"]
)
def test_unlabeled_test_rows_report_no_accuracy(train_and_predict, run_cli, test):
    assert train_and_predict(NUMERIC_TABLE, test) == ["lo", "hi"]
    assert "accuracy" not in run_cli("-m m.npz -T test.csv").err


def test_accuracy_counts_only_labeled_rows(train_and_predict, run_cli):
    assert train_and_predict(NUMERIC_TABLE, "a,b,y/-2,1,?/2,1,hi") == ["lo", "hi"]
    assert "(1 of 1 row); 1 row had no label" in run_cli("-m m.npz -T test.csv").err


@pytest.mark.parametrize(
    ("table", "n_features"),
    [
        ("x^2,y" + "/1.25,0/2.5,1" * 2**17, 1),
        ("0 12:30/1 13:45/0 12:10", 25),
        ("0,2024-01-01 12:30/1,2024-01-02 13:45", 44),
        ("1 # comment/0 1:1 2:1/1 2:3", 2),
    ],
    ids=range(4),
)
def test_format_detection_of_ambiguous_files(run_cli, table, n_features):
    write_table("t", table)
    run_cli(f"-t t -n 1 -M m.npz {'--label_column 1' * table.startswith('0')}")
    assert load("m.npz").coef_.shape[1] == n_features


@pytest.mark.parametrize("flags", ["", "--text_columns text"])
def test_free_text_column_matches_estimator(run_cli, flags):
    train, test = make_text_table(300, 0), make_text_table(60, 1)
    train.loc[0, "text"] = 'I paid 2 or 3 "fees", at 12 5\no\'clock'
    train.to_csv("t.csv", index=False)
    test.to_csv("test.csv", index=False)
    test.text.to_csv("headerless.csv", index=False, header=False)
    result = run_cli(f"-t t.csv --accurate -M m.npz -T test.csv {flags}")
    assert np.mean(result.out.split() == test.topic) > 0.9
    assert run_cli("-m m.npz -T headerless.csv").out == result.out
    expected = MarginPerceptron().fit(train[["text"]], train.topic)
    assert load("m.npz").weights_.tobytes() == expected.weights_.tobytes()
    lines = run_cli("-m m.npz --largest_weights 3").out.splitlines()
    assert any(s.startswith("  card: text:") and s.count("+") == 3 for s in lines)


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
def test_delimiters_in_free_text_do_not_split_fields(run_cli, delimiter):
    texts = ["so I am 5, 6 or 7 years old", "and you are 1, 2 or 3 days late"]
    pd.DataFrame({"t": texts, "y": ["a", "b"]}).to_csv(
        "t.csv", sep=delimiter, index=False
    )
    assert run_cli("-t t.csv -T t.csv").out.split() == ["a", "b"]


def test_free_text_label_column_is_rejected(run_cli, get_cli_error):
    make_text_table(60, 0)[["topic", "text"]].to_csv("t.csv", index=False)
    assert "('text'): it contains free text" in get_cli_error("-t t.csv")
    assert "3 classes" in run_cli("-t t.csv --label_column topic").out


def test_summary_escapes_non_ascii_for_ascii_stdout(monkeypatch):
    write_table("t.csv", "a,y/-1,é/1,x")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["-t", "t.csv"]) == 0
    assert rb"\xe9 100.00%" in sys.stdout.buffer.getvalue()


def test_python_model_ignores_extra_test_column(run_cli):
    MarginPerceptron().fit(ROWS[["a"]], ROWS.y).save("m.npz")
    ROWS[["a", "store"]].to_csv("test.csv", index=False)
    result = run_cli("-m m.npz -T test.csv")
    assert result.out.split() == list(map(str, ROWS.y))
    assert "accuracy" not in result.err


def test_summary_metrics_match_sklearn(run_cli):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"a": rng.integers(5, size=200), "b": rng.integers(2, size=200)}
    )
    y = np.where(rows.a + rng.normal(size=200) > 2.5, "sick", "well")
    rows.assign(y=y).to_csv("t.csv", index=False)
    for flags in ("-n 3 --average --classes well sick", "--sign -n 3", "--accurate"):
        out = run_cli(f"-t t.csv -M m.npz --largest_weights 1 {flags}").out
        model = load("m.npz")
        sick, well = recall_score(y, model.predict(rows), average=None)
        assert f"Majority class: {np.mean(y == 'well'):.2%} (well)" in out
        assert f"Recall: sick {sick:.2%}, well {well:.2%}" in out
        assert f"AUC: {roc_auc_score(y, model.decision_function(rows)):.4f}" in out
        assert "  sick: a +" in out
