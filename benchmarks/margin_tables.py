"""MarginPerceptron on unscaled tables, against logistic regression and an SVM."""

from itertools import islice
from statistics import fmean, geometric_mean

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from perceptron_xp import MarginPerceptron

from .arguments import settings
from .peers import time_best_thread_limit
from .report import Report
from .timing import time_best_call
from .workloads import FILE_DATASETS, load_train_test_split, load_unscaled_tables

REQUIRED_DATASETS = FILE_DATASETS
LOGISTIC_PIPELINE = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
SVC_PIPELINE = make_pipeline(StandardScaler(), LinearSVC())


def cross_validate_model(estimator, X, y):
    """Return the accuracy in percent and the log loss, over five folds."""
    classes = np.unique(y)
    probabilities = np.zeros((len(y), len(classes)))
    for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
        model = clone(estimator).fit(X[train], y[train])
        class_indices = np.searchsorted(classes, model.classes_)
        probabilities[np.ix_(test, class_indices)] = model.predict_proba(X[test])
    accuracy = np.mean(classes[probabilities.argmax(axis=1)] == y)
    return 100 * accuracy, log_loss(y, probabilities)


def measure_table(name, X, y):
    accuracy, loss = cross_validate_model(MarginPerceptron(probability=True), X, y)
    peer_accuracy, peer_loss = cross_validate_model(LOGISTIC_PIPELINE, X, y)
    seconds, _ = time_best_call(lambda: MarginPerceptron().fit(X, y))
    calibrated_seconds, _ = time_best_call(
        lambda: MarginPerceptron(probability=True).fit(X, y)
    )
    peer_seconds = min(
        time_best_thread_limit(lambda peer=peer: peer.fit(X, y))[0]
        for peer in (LOGISTIC_PIPELINE, SVC_PIPELINE)
    )
    return {
        "table": name,
        "rows": len(y),
        "accuracy, %": float(accuracy),
        "logistic, %": float(peer_accuracy),
        "log loss / logistic's": loss / peer_loss,
        "fit, ms": seconds * 1e3,
        "speed-up": peer_seconds / seconds,
        "probability=True / fit": calibrated_seconds / seconds,
    }


def compute_means(rows):
    """Return arithmetic means of percentages, and geometric means of other metrics."""
    means = {"table": "mean"}
    for column in list(rows[0])[2:]:
        compute_mean = fmean if column.endswith("%") else geometric_mean
        means[column] = compute_mean(row[column] for row in rows)
    return means


def measure_fashion_mnist(data_directory):
    X, y, X_test, y_test = load_train_test_split(data_directory / "fashion.npz")
    seconds, model = time_best_call(lambda: MarginPerceptron().fit(X, y))
    X_scaled = X / 255  # excluded from the peer's time
    peer_seconds, peer = time_best_thread_limit(
        lambda: LogisticRegression().fit(X_scaled, y)
    )
    return {
        "test accuracy, %": 100 * model.score(X_test, y_test),
        "logistic, %": 100 * peer.score(X_test / 255, y_test),
        "fit, ms": seconds * 1e3,
        "logistic, ms": peer_seconds * 1e3,
        "speed-up": peer_seconds / seconds,
    }


def run_suite(tiny):
    with Report(settings.output, "margin_tables") as report:
        title = "Unscaled tables (means of ratios are geometric)"
        tables = islice(load_unscaled_tables(settings.data), 1 if tiny else None)
        report.add_rows(title, (measure_table(*table) for table in tables))
        report.add_row(title, compute_means(report.tables[title]))
        if settings.data and not tiny:
            row = measure_fashion_mnist(settings.data)
            report.add_row("Fashion-MNIST from uint8", row)
