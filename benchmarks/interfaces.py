"""MarginPerceptron's methods on NumPy, PyTorch, pandas and Dask inputs."""

import dask.array as da
import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from perceptron_xp import MarginPerceptron

from .arguments import settings
from .peers import time_best_thread_limit
from .report import Report
from .timing import time_best_call
from .workloads import make_linear_dataset

SHAPES = (700, 12, 3), (300_000, 60, 8)
BATCH_SIZE, N_BATCHES = 32, 20
CONVERTERS = {
    "NumPy": np.asarray,
    "PyTorch": torch.from_numpy,
    "DataFrame": lambda X: pd.DataFrame(X).add_prefix("c"),
    "Dask": lambda X: da.from_array(X, (100_000, -1), name=False),
}


def compute_if_lazy(result):
    return result.compute() if isinstance(result, da.Array) else result


def predict_then_train(model, batches):
    for X, y in batches:
        compute_if_lazy(model.predict(X))
        model.partial_fit(X, y)


def build_calls(convert, X, y, model, calibrated_model, online_model):
    """Return {name: function to time}. Later functions rely on the earlier fits."""
    X_input, n_batches = convert(X), 1 if settings.tiny else N_BATCHES
    slices = [slice(i * BATCH_SIZE, (i + 1) * BATCH_SIZE) for i in range(n_batches)]
    batches = [(convert(X[rows].copy()), y[rows]) for rows in slices]
    online_model.partial_fit(convert(X[:500].copy()), y[:500], classes=np.unique(y))
    stream_name = f"{n_batches} batches of {BATCH_SIZE}"
    return {
        "fit": lambda: model.fit(X_input, y),
        "fit with probabilities": lambda: calibrated_model.fit(X_input, y),
        "predict": lambda: compute_if_lazy(model.predict(X_input)),
        "predict_proba": lambda: compute_if_lazy(
            calibrated_model.predict_proba(X_input)
        ),
        stream_name: lambda: predict_then_train(online_model, batches),
    }


def measure_interfaces(X, y):
    peer = make_pipeline(StandardScaler(), LogisticRegression())
    peer_calls = build_calls(np.asarray, X, y, peer, peer, SGDClassifier(average=True))
    rows = {
        name: {"call": name, "scikit-learn, ms": 1e3 * time_best_thread_limit(call)[0]}
        for name, call in peer_calls.items()
    }
    for interface, convert in CONVERTERS.items():
        models = (MarginPerceptron(probability=flag) for flag in (False, True, False))
        for name, call in build_calls(convert, X, y, *models).items():
            rows[name][f"{interface}, ms"] = 1e3 * time_best_call(call)[0]
    return rows.values()


def run_suite(tiny):
    with Report(settings.output, "interfaces") as report:
        for n_rows, n_features, n_classes in SHAPES[: 1 if tiny else None]:
            X, y = make_linear_dataset(
                n_rows, n_features, n_classes, noise=0.1, seed=settings.seed
            )
            X = X * np.geomspace(0.01, 100, n_features) + 5
            title = f"{n_rows:,} × {n_features}, {n_classes} classes"
            report.add_rows(title, measure_interfaces(X, y))
