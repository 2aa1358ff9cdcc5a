"""Models and predictions are identical across file formats and the Python API."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron, load
from perceptron_xp.cli import training
from tests.raw_tables import make_random_table


def quote_value(value):
    return "'" + str(value).replace("'", r"\'") + "'"


def write_arff(table, path):
    lines = ["@relation random"]
    for name, column in table.items():
        arff_type = "string" if name == "text" else "numeric"
        if column.dtype.kind == "M":
            arff_type = "date 'yyyy-MM-dd HH:mm:ss'"
        elif column.dtype.kind not in "if" and name != "text":
            arff_type = "{" + ",".join(map(quote_value, column.dropna().unique())) + "}"
        lines.append(f"@attribute {quote_value(name)} {arff_type}")
    lines.append("@data")
    for row in table.itertuples(index=False):
        lines.append(
            ",".join("?" if pd.isna(value) else quote_value(value) for value in row)
        )
    Path(path).write_text("\n".join(lines), "utf-8")


@pytest.mark.parametrize("seed", range(12))
def test_random_table_trains_same_model_in_every_format(run_cli, seed):
    X, y = make_random_table(seed, 120)
    table = X.assign(topic=y)
    for name, rows in (("train", table[:90]), ("test", table[90:])):
        rows.to_csv(f"{name}.csv", index=False)
        pl.from_pandas(rows).write_csv(f"{name}.tsv", separator="\t", null_value="NA")
        rows.to_parquet(f"{name}.parquet", index=False)
        write_arff(rows, f"{name}.arff")
    model = MarginPerceptron(probability=True).fit(X[:90], y[:90])
    model.save("python.npz")
    expected = model.predict_proba(X[90:])
    for suffix in ("csv", "tsv", "parquet", "arff"):
        run_cli(f"-t train.{suffix} --accurate --fill_missing --probability -M m.npz")
        assert load("m.npz").weights_.tobytes() == model.weights_.tobytes()
        assert load("m.npz").predict_proba(X[90:]).tobytes() == expected.tobytes()
        result = run_cli(f"-m python.npz -T test.{suffix} --probabilities_file p.npy")
        assert result.out.split() == model.predict(X[90:]).tolist()
        assert np.load("p.npy").tobytes() == expected.tobytes()


def test_hidden_flag_matches_hidden_layer_perceptron(run_cli):
    table = pd.read_csv("iris.csv")
    X, y = table.iloc[:, :-1], table.iloc[:, -1]
    model = HiddenLayerPerceptron(probability=True).fit(X, y)
    assert "hidden units" in run_cli("-t iris.csv --hidden --probability -M m.npz").out
    saved, expected = load("m.npz"), model.predict_proba(X)
    assert type(saved) is HiddenLayerPerceptron
    assert saved.predict_proba(X).tobytes() == expected.tobytes()
    result = run_cli("-m m.npz -T iris.csv --probabilities_file p.npy")
    assert result.out.split() == model.predict(X).tolist()
    assert np.load("p.npy").tobytes() == expected.tobytes()


@pytest.mark.parametrize("model_flags", ["--hidden", "-m hidden.npz"])
@pytest.mark.parametrize(
    "flags", ["--largest_weights 2", "-M m.bin", "-M m.json", "-M m.xml"]
)
def test_linear_only_flags_are_rejected_before_training(
    run_cli, get_cli_error, monkeypatch, model_flags, flags
):
    Path("xor.csv").write_text("a,b,y\n" + "0,0,0\n0,1,1\n1,0,1\n1,1,0\n" * 5)
    run_cli("-t xor.csv --hidden -M hidden.npz")
    monkeypatch.setattr(
        training, "fit_model", lambda *_, **__: pytest.fail("fit_model was called.")
    )
    assert "has a hidden layer" in get_cli_error(f"-t xor.csv {model_flags} {flags}")
    assert not list(Path().glob("m.*"))
