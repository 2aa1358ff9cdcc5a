"""Every table dialect trains the canonical table's model or gives a specific error."""

import bz2
import gzip
import lzma
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from perceptron_xp import load
from perceptron_xp.cli.readers import Dialect, ReadRequest, open_table

HEADER = "größe,b,kind\n"
BODY = "1.5,2,é\n-3,4.1,x\n5,6e0,é\n0.25,-8,x\n9,1,z\n"
CANONICAL = HEADER + BODY
AMBIGUOUS_COMMAS = "größe;b;kind\n1,500;2;é\n-3;4,100;x\n5;6;é\n25e-2;-8;x\n9;1;z\n"
FRAME = pl.read_csv(CANONICAL.encode())


def map_lines(transform, table=CANONICAL):
    return "".join(
        transform(i, line) + "\n" for i, line in enumerate(table.splitlines())
    )


@pytest.fixture
def train_model(run_cli):
    def train_model(flags):
        run_cli(f"{flags} -n 3 -M m.npz")
        model = load("m.npz")
        return model.classes_.tolist(), model.weights_.tolist(), model.biases_.tolist()

    return train_model


@pytest.fixture
def expected_model(train_model):
    Path("canonical.csv").write_text(CANONICAL, "utf-8")
    return train_model("-t canonical.csv")


def write_table(table):
    Path("t.csv").write_bytes(table if isinstance(table, bytes) else table.encode())


DIALECTS = {
    "no-header": BODY,
    "semicolons": CANONICAL.replace(",", ";"),
    "tabs": CANONICAL.replace(",", "\t"),
    "aligned": map_lines(lambda _, line: "  " + line.replace(",", "   ")),
    "bom": "\ufeff" + BODY,
    "crlf": CANONICAL.replace("\n", "\r\n"),
    "cr": CANONICAL.replace("\n", "\r"),
    "no-last-newline": CANONICAL.strip(),
    "blank-rows": "\n" + CANONICAL.replace("x\n", "x\n\n,,\n  \n"),
    "spaces": CANONICAL.replace(",", " , ").replace("\n", " \n"),
    "quotes": map_lines(lambda _, line: '"' + line.replace(",", '", "') + '"'),
    "trailing-comma": CANONICAL.replace("\n", ",\n"),
    "combining-accent": CANONICAL.replace("é", "e\u0301", 1),
    "decimal-commas": CANONICAL.replace(",", ";").replace(".", ","),
    "title": "My data\nExported,2 May\n\n" + CANONICAL,
    "title-in-fields": "2024,,\n,,\n" + CANONICAL,
    "sep-line": "sep=:\r\n" + CANONICAL.replace(",", ":"),
    "single-quotes": map_lines(lambda _, line: "'" + line.replace(",", "','") + "'"),
    "gzip": gzip.compress(CANONICAL.encode()),
    "bzip2": bz2.compress(CANONICAL.encode(), 1),
    "xz": lzma.compress(CANONICAL.encode()),
    "arff": "% Made up\n@RELATION r\n@attribute größe numeric\n@attribute b real\n"
    "@attribute kind {z, x, é}\n\n@data\n" + BODY,
    "row-names": map_lines(lambda i, line: f'"{i or ""}",{line}'),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_is_detected_without_flags(train_model, expected_model, dialect):
    write_table(DIALECTS[dialect])
    assert train_model("-t t.csv") == expected_model


@pytest.mark.parametrize(
    ("table", "flags"),
    [
        (AMBIGUOUS_COMMAS, "--decimal_comma"),
        ("My data,,\n" + BODY, "--skip_lines 1"),
        (CANONICAL.encode("cp1252"), "--encoding cp1252"),
        (CANONICAL.encode("utf-16"), "--encoding utf-16"),
        ("0,1,kind\n" + BODY, "--header yes"),
        ("a,2020,kind\n" + BODY, "--header yes"),
        (
            HEADER + map_lines(lambda i, line: f"{i},{line}", BODY),
            "--skip_lines 1 --ignore_columns 1",
        ),
    ],
    ids=range(7),
)
def test_ambiguous_dialect_error_names_required_flag(
    train_model, expected_model, get_cli_error, table, flags
):
    write_table(table)
    assert flags in get_cli_error("-t t.csv")
    assert train_model(f"-t t.csv {flags}") == expected_model


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CANONICAL + "\n1,,x\n", "t.csv, line 8, column 2 ('b'): the value is missing"),
        (CANONICAL + "#N/A,1,x\n", "line 7, column 1 ('größe'): the value is missing"),
        ("#N/A,1,x\n" + BODY, "line 1, column 1: the value is missing"),
        ("oops,1,x\n" + BODY, "line 1, column 1: 'oops' is not a number"),
        (
            "2019,2020,kind\n" + BODY * 3,
            "line 1, column 3: the label 'kind' occurs only in this line",
        ),
        (CANONICAL + "1,1_0,x\n", "line 7, column 2 ('b'): '1_0' is not a number"),
        (CANONICAL + "1,1e999,x\n", "line 7, column 2 ('b'): inf is not a finite"),
        (CANONICAL + "1,2\n", "line 7, column 3 ('kind'): the label is missing"),
        (CANONICAL + "\n1,2,NA\n", "line 8, column 3 ('kind'): 'NA' marks a missing"),
        (CANONICAL + "1,2,x,3\n1,2,x\n", "line 7 has 4 fields"),
        (CANONICAL + '1,2,"x\n1,2,x\n', "line 7: a quoted field does not end"),
        (
            CANONICAL + "1,2,Red\n1,2,red\n",
            "line 8, column 3 ('kind'): 'red' looks like",
        ),
        ("1,2,3\n1,2,0.5\n", "line 2, column 3: 0.5 is not a valid label"),
        ("a,a,y\n" + BODY, "2 columns named 'a'"),
        ("", "has no rows"),
    ],
    ids=range(15),
)
def test_invalid_field_error_reports_line_and_column(get_cli_error, table, message):
    write_table(table)
    assert message in get_cli_error("-t t.csv")


@pytest.mark.parametrize(
    "labels",
    [
        "é\nx\né\nx\nz\n",
        "kind\né\nx\né\nx\nz\n",
        "é,x,é,x,z\n",
        ",k\n0,é\n1,x\n2,é\n3,x\n4,z\n",
    ],
)
def test_labels_file_layouts(train_model, expected_model, labels):
    FRAME.drop("kind").write_csv("x.csv")
    write_table(labels)
    assert train_model("-t x.csv -l t.csv") == expected_model


def test_parquet_and_npy_tables(train_model, expected_model, get_cli_error):
    FRAME.with_row_index().select(
        pl.exclude("index"), __index_level_0__="index"
    ).write_parquet("t.parquet")
    assert train_model("-t t.parquet") == expected_model
    features = FRAME.drop("kind").to_numpy().copy()
    np.save("x.npy", features)
    np.save("y.npy", FRAME["kind"].to_list())
    assert train_model("-t x.npy -l y.npy") == expected_model
    features[3, 1] = np.nan
    np.save("x.npy", features)
    assert "x.npy, row 4, column 2: the value is missing" in get_cli_error(
        "-t x.npy -l y.npy"
    )
    for name in ("x.npy", "t.parquet"):
        Path(name).write_bytes(Path(name).read_bytes()[:-9])
        assert name in get_cli_error(f"-t {name}")


def test_float_parsing_is_bit_exact():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 4)) * 10.0 ** rng.integers(-300, 300, (300, 4))
    values[:100] = rng.integers(
        256, size=(100, 4)
    )  # the first rows suggest a small integer dtype
    for separator in (",", " , "):
        np.savetxt("t.csv", values, "%.17g", separator)
        table, _ = open_table(Path("t.csv"), Dialect()).read_columns(
            ReadRequest([2, 0, 1])
        )
        assert table.matrix.tobytes() == values[:, [2, 0, 1]].tobytes()
