"""Overhead of other dtypes, layouts and libraries, relative to C-order float64."""

import numpy as np
import pandas as pd

from perceptron_xp import Perceptron

from .arguments import settings
from .libraries import detect_libraries
from .report import Report
from .timing import time_best_call
from .workloads import make_linear_dataset

SIZES = (5000, 40, 5, 50), (60_000, 400, 10, 10)
"""Tuples of (n_rows, n_features, n_classes, epochs)."""


def measure_input_types(n_rows, n_features, n_classes, epochs):
    """Return each input type's fit and predict times, relative to C-order float64."""
    X, y = make_linear_dataset(n_rows, n_features, n_classes, noise=0.03)
    X = np.clip(np.round(X * 2 + 4), 0, 255)  # exact in every dtype below
    converters = {
        "float64": np.asarray,
        "float32": lambda X: X.astype(np.float32),
        "uint8": lambda X: X.astype(np.uint8),
        "Fortran order": np.asfortranarray,
        "strided rows": lambda X: X.repeat(2, axis=0)[::2],
        "strided columns": lambda X: X.repeat(2, axis=1)[:, ::2],
        "DataFrame": pd.DataFrame,
        **{
            library.name: library.from_numpy
            for library in detect_libraries()[0][1:]
            if "cpu" in library.engines
        },
        "sample weights": np.asarray,
    }
    times = {}
    for name, convert in converters.items():
        X_input, model = convert(X), Perceptron(epochs)
        weights = 1 + np.arange(n_rows) % 3 if name == "sample weights" else None
        times[name] = (
            time_best_call(model.fit, lambda X=X_input, w=weights: (X, y, w))[0],
            time_best_call(model.predict, lambda X=X_input: (X,))[0],
        )
    fit_baseline, predict_baseline = times.pop("float64")
    shape_label = f"{n_rows:,} × {n_features}, {n_classes}"
    return {
        name: {
            f"fit, {shape_label}": fit_seconds / fit_baseline,
            f"predict, {shape_label}": predict_seconds / predict_baseline,
        }
        for name, (fit_seconds, predict_seconds) in times.items()
    }


def run_suite(tiny):
    sizes = [(40, 5, 3, 2)] if tiny else SIZES
    results = [measure_input_types(*size) for size in sizes]
    with Report(settings.output, "input_kinds") as report:
        for name in results[0]:
            row = {"input": name}
            for result in results:
                row |= result[name]
            report.add_row("Time relative to C-order float64", row)
