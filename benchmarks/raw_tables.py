"""Mixed-type tables and text, against scikit-learn's preprocessing pipelines."""

import pickle
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from perceptron_xp import MarginPerceptron

from .arguments import settings
from .report import Report
from .timing import time_best_call

TABLE_PIPELINE = make_pipeline(
    make_column_transformer(
        (
            make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    ),
    LogisticRegression(max_iter=1000),
)
TEXT_PIPELINE = make_pipeline(
    TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LinearSVC()
)


def make_mixed_table(n_rows, seed=0):
    """Generate informative numeric (5% missing), categorical and text columns."""
    rng = np.random.default_rng(seed)
    label = rng.integers(4, size=n_rows)
    table = pd.DataFrame(rng.normal(size=(n_rows, 6)) + label[:, None] / 3)
    table = table.add_prefix("n").mask(rng.random(table.shape) < 0.05)
    for j in range(6):
        codes = label + rng.integers(8, size=n_rows)
        table[f"c{j}"] = np.char.add("v", codes.astype(str))
    words = np.minimum(rng.zipf(1.3, (n_rows, 10)), 2000) + label[:, None]
    table["text"] = [" ".join(f"w{word}" for word in row) for row in words.tolist()]
    return table.assign(label=label)


def measure_fit_and_save(name, table, directory):
    X, y = table.drop(columns="label"), table.label
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    accuracy, peer_accuracy = (
        100 * cross_val_score(model, X, y, cv=folds, error_score="raise").mean()
        for model in (MarginPerceptron(), TABLE_PIPELINE)
    )
    path = directory / "model.npz"
    seconds, _ = time_best_call(lambda: MarginPerceptron().fit(X, y).save(path))
    peer_seconds, _ = time_best_call(
        lambda: path.write_bytes(pickle.dumps(clone(TABLE_PIPELINE).fit(X, y)))
    )
    return {
        "table": name,
        "accuracy, %": accuracy,
        "pipeline, %": peer_accuracy,
        "fit and save, ms": seconds * 1e3,
        "pipeline, ms": peer_seconds * 1e3,
        "speed-up": peer_seconds / seconds,
    }


def measure_text_classification(train, test):
    rows = []
    for name, estimator in (
        ("MarginPerceptron", MarginPerceptron()),
        ("tf-idf and LinearSVC", TEXT_PIPELINE),
    ):
        seconds, model = time_best_call(
            lambda estimator=estimator: clone(estimator).fit(train.text, train.label)
        )
        accuracy = 100 * model.score(test.text, test.label)
        rows.append(
            {"model": name, "test accuracy, %": accuracy, "fit, ms": seconds * 1e3}
        )
    baseline = rows[0]["fit, ms"]
    return [row | {"relative time": row["fit, ms"] / baseline} for row in rows]


def measure_record_latency(name, table):
    """Time `predict` on a list of one dict."""
    X = table.drop(columns="label")
    model, records = MarginPerceptron().fit(X, table.label), X[:1].to_dict("records")
    seconds, predictions = time_best_call(lambda: model.predict(records))
    assert predictions.tolist() == model.predict(X[:1]).tolist()
    return {"table": name, "columns": X.shape[1], "predict, µs": seconds * 1e6}


def measure_row_scaling(n_rows):
    rows = []
    for table in (make_mixed_table(n_rows), make_mixed_table(10 * n_rows)):
        X, y, model = table.drop(columns="label"), table.label, MarginPerceptron(6)
        seconds, _ = time_best_call(partial(model.fit, X, y))
        tracemalloc.start()
        model.fit(X, y)
        peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        row = {"rows": len(X), "fit, ms": seconds * 1e3, "peak MB": peak_megabytes}
        rows.append(row)
    small, large = rows
    ratios = {key: large[key] / small[key] for key in ("fit, ms", "peak MB")}
    return [*rows, {"rows": "ratio"} | ratios]


def measure_dataframe_overhead(n_rows):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 100))).add_prefix("n")
    y = (frame.n0 + rng.normal(size=n_rows) > 0).to_numpy()
    for name, X in (("DataFrame", frame), ("DataFrame.to_numpy()", frame.to_numpy())):
        fit_seconds, model = time_best_call(lambda X=X: MarginPerceptron().fit(X, y))
        seconds, _ = time_best_call(partial(model.predict, X))
        yield {"X": name, "fit, ms": fit_seconds * 1e3, "predict, ms": seconds * 1e3}


def load_datasets(n_rows, tiny):
    """Return {name: mixed-type table}, and the text training and test tables."""
    if settings.data and not tiny:
        paths = sorted(settings.data.glob("mixed/*.csv.gz"))
        tables = {path.name.partition(".")[0]: pd.read_csv(path) for path in paths}
        train, test = (
            pd.read_csv(
                settings.data / f"sentences/banking_{split}.csv.gz",
                header=0,
                names=["text", "label"],
            )
            for split in ("train", "test")
        )
    else:
        print("Skipped without --data: the real tables and text")
        tables = {"generated": make_mixed_table(n_rows).drop(columns="text")}
        train, test = (
            make_mixed_table(n_rows, seed)[["text", "label"]] for seed in (0, 1)
        )
    return tables, train, test


def run_suite(tiny):
    n_rows = 200 if tiny else 20_000
    with Report(settings.output, "raw_tables") as report:
        tables, train, test = load_datasets(n_rows, tiny)
        with tempfile.TemporaryDirectory() as directory:
            rows = [
                measure_fit_and_save(name, table, Path(directory))
                for name, table in tables.items()
            ]
        means = {key: fmean(row[key] for row in rows) for key in rows[0] if "%" in key}
        means["speed-up"] = geometric_mean(row["speed-up"] for row in rows)
        rows.append({"table": "mean"} | means)
        report.add_rows("From a DataFrame to a saved model", rows)
        report.add_rows("Text", measure_text_classification(train, test))
        for name, table in (tables | {"text": train}).items():
            report.add_row("Single record", measure_record_latency(name, table))
        report.add_rows("Row scaling, six epochs", measure_row_scaling(n_rows))
        report.add_rows("Numeric DataFrame", measure_dataframe_overhead(5 * n_rows))
