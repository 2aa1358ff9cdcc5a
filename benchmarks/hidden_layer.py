"""HiddenLayerPerceptron against LightGBM and scikit-learn's boosted trees."""

import tracemalloc
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import KFold

from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron

from . import workloads
from .arguments import settings
from .margin_tables import LOGISTIC_PIPELINE
from .report import Report
from .timing import time_best_call, time_call

REQUIRED_DATASETS = workloads.FILE_DATASETS
REQUIRED_LIBRARIES = ["lightgbm"]
TUNED_ON = "chess", "german", "letter", "magic", "phoneme", "sonar", "spam", "splice"
MODEL_NAME = "HiddenLayerPerceptron"
TREE_MODEL_NAMES = "LightGBM", "HistGradientBoosting"


class Measurement(NamedTuple):
    """One model's accuracy on one table, in percent, and its first fold's times."""

    accuracy: float
    fit_seconds: float
    predict_seconds: float


def create_models():
    from lightgbm import LGBMClassifier

    return {
        MODEL_NAME: HiddenLayerPerceptron(),
        "MarginPerceptron": MarginPerceptron(),
        "Logistic regression": LOGISTIC_PIPELINE,
        "LightGBM": LGBMClassifier(verbose=-1),
        "HistGradientBoosting": HistGradientBoostingClassifier(random_state=0),
    }


def cross_validate_model(estimator, X, y, n_folds):
    n_correct, times = 0, ()
    folds = KFold(n_folds, shuffle=True, random_state=settings.seed)
    for train, test in folds.split(X):
        X_train, y_train, X_test, model = X[train], y[train], X[test], clone(estimator)
        if times:
            model.fit(X_train, y_train)
        else:
            calls = (model.fit, (X_train, y_train)), (model.predict, (X_test,))
            times = [
                time_best_call(method, lambda a=arguments: a, min_seconds=0.15)[0]
                for method, arguments in calls
            ]
        n_correct += np.count_nonzero(model.predict(X_test) == y[test])
    return Measurement(100 * n_correct / len(y), *times)


def load_tables(tiny):
    if tiny or not settings.data:
        n_rows = 100 if tiny else 5000
        X, y = workloads.make_linear_dataset(n_rows, 6, 2, seed=settings.seed)
        yield "generated", X, y ^ (X[:, 0] > 0)
        return
    for name in ("sonar", "spam", "satellite", "letter"):
        yield name, *workloads.load_dense_dataset(name, settings.data)
    for subdirectory in ("mixed", "uci"):
        yield from workloads.load_csv_tables(settings.data, subdirectory)


def summarize_results(results):
    """Return mean accuracies and geometric mean speed-ups over the faster tree model.

    `results` has a dict of {model name: Measurement} for each table.
    """
    row = {
        f"{name}, %": fmean(result[name].accuracy for result in results)
        for name in results[0]
    }
    for method in ("fit", "predict"):
        field = f"{method}_seconds"
        row[f"{method} speed-up"] = geometric_mean(
            min(getattr(result[name], field) for name in TREE_MODEL_NAMES)
            / getattr(result[MODEL_NAME], field)
            for result in results
        )
    return row


def plot_accuracy(path, results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    ax = figure.subplots()
    for name in results[0]:
        seconds = geometric_mean(result[name].fit_seconds for result in results)
        point = 1e3 * seconds, fmean(result[name].accuracy for result in results)
        ax.scatter(*point, color="C0" if name.endswith("Perceptron") else "grey")
        offset = 0, -14 if name == "LightGBM" else 7
        ax.annotate(name, point, ha="center", xytext=offset, textcoords="offset points")
    ax.set(xscale="log", xlabel="milliseconds to fit", ylabel="accuracy, %")
    ax.set_title(f"Means over {len(results)} public tables of more than 1,500 rows")
    ax.margins(x=0.2, y=0.2)
    figure.savefig(path, dpi=100)


def measure_large_dataset(dataset_name, X, y, X_test, y_test):
    row = {"data": dataset_name}
    for name in (MODEL_NAME, "LightGBM"):
        seconds, model = time_call(create_models()[name].fit, X, y)
        row |= {f"{name}, %": 100 * model.score(X_test, y_test), f"{name}, s": seconds}
    tracemalloc.start()
    HiddenLayerPerceptron().fit(X, y)
    peak_bytes = tracemalloc.get_traced_memory()[1] + X.nbytes
    tracemalloc.stop()
    return row | {f"{MODEL_NAME}, peak MB including X": peak_bytes / 1e6}


def load_large_datasets(tiny):
    n_train = 300 if tiny else 1_000_000
    rng = np.random.default_rng(settings.seed)
    X = rng.normal(size=(n_train + n_train // 10, 30))
    logits = np.maximum(X @ rng.normal(size=(30, 10)), 0) @ np.resize([1, -1], 10)
    y = logits + rng.logistic(size=len(X)) > 0
    yield f"{n_train:,} × 30", X[:n_train], y[:n_train], X[n_train:], y[n_train:]
    if settings.data and not tiny:
        yield "fashion", *workloads.load_train_test_split(settings.data / "fashion.npz")


def run_suite(tiny):
    results_by_group = {}
    with Report(settings.output, "hidden_layer") as report:
        for table_name, X, y in load_tables(tiny):
            result = {
                name: cross_validate_model(model, X, y, n_folds=2 if tiny else 5)
                for name, model in create_models().items()
            }
            labels = {"table": table_name, "rows": len(y)}
            report.add_row("Tables", labels | summarize_results([result]))
            size = "large" if len(y) > 1500 or tiny else "small"
            split = "tuned on" if table_name in TUNED_ON else "not tuned on"
            for group in (size, f"{size}, {split}"):
                results_by_group.setdefault(group, []).append(result)
        for group, results in sorted(results_by_group.items()):
            labels = {"tables": group, "count": len(results)}
            report.add_row("Means", labels | summarize_results(results))
        plot_accuracy(settings.output / "accuracy.png", results_by_group["large"])
        for dataset in load_large_datasets(tiny):
            report.add_row("Large data", measure_large_dataset(*dataset))
