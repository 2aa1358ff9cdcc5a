"""MarginPerceptron's accuracy on imbalanced classes and in few-shot learning."""

from statistics import fmean

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

from perceptron_xp import MarginPerceptron

from .arguments import settings
from .margin_tables import LOGISTIC_PIPELINE
from .report import Report
from .workloads import load_csv_tables, load_train_test_split, make_linear_dataset


def measure_auc(name, X, y, n_repeats):
    folds = RepeatedStratifiedKFold(n_repeats=n_repeats, random_state=settings.seed)
    auc, peer_auc = (
        100 * cross_val_score(model, X, y, cv=folds, scoring="roc_auc").mean()
        for model in (MarginPerceptron(), LOGISTIC_PIPELINE)
    )
    return {"table": name, "AUC, %": auc, "logistic, %": peer_auc}


def measure_few_shot_accuracy(rows_per_class, X, y, X_test, y_test):
    """Train on `rows_per_class` random rows of each class, or on all if it is None."""
    rng = np.random.default_rng(settings.seed)
    indices_by_class = (np.flatnonzero(y == label) for label in np.unique(y))
    row_indices = np.concatenate(
        [rng.permutation(indices)[:rows_per_class] for indices in indices_by_class]
    )
    accuracy, peer_accuracy = (
        100 * model.fit(X[row_indices], y[row_indices]).score(X_test, y_test)
        for model in (MarginPerceptron(), LogisticRegression(alpha=0.01, max_iter=1000))
    )
    return {
        "rows per class": rows_per_class or "all",
        "accuracy, %": accuracy,
        "logistic, %": peer_accuracy,
    }


def load_embeddings(tiny):
    path = settings.data and settings.data / "embeddings.npz"
    if path and path.exists() and not tiny:
        return load_train_test_split(path)
    print("Using generated embeddings instead of embeddings.npz in --data")
    X, y = make_linear_dataset(400 if tiny else 6000, 100, 20, seed=settings.seed)
    return X[::2] / 10, y[::2], X[1::2] / 10, y[1::2]


def run_suite(tiny):
    if settings.data and not tiny:
        tables = load_csv_tables(settings.data, "imbalanced")
    else:
        X, y = make_linear_dataset(500, 5, 10, noise=0.2, seed=settings.seed)
        tables = [("generated", X, y == 0)]
    embeddings = load_embeddings(tiny)
    n_repeats, row_counts = (1, (20, None)) if tiny else (3, (1, 5, 20, None))
    with Report(settings.output, "hard_tables") as report:
        for title, rows in {
            "Imbalanced classes": [measure_auc(*table, n_repeats) for table in tables],
            "Embeddings": [
                measure_few_shot_accuracy(count, *embeddings) for count in row_counts
            ],
        }.items():
            label_column, *columns = rows[0]
            means = {column: fmean(row[column] for row in rows) for column in columns}
            report.add_rows(title, [*rows, {label_column: "mean"} | means])
