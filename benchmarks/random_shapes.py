"""Perceptron on 30 random shapes and mistake rates, against mlpack and scikit-learn."""

import numpy as np

from .arguments import settings
from .peers import compare_with_peers
from .report import Report
from .workloads import Workload, make_linear_dataset

REQUIRED_LIBRARIES = ["mlpack"]
N_SHAPES = 30
MAX_BYTES = 4e8
MAX_MULTIPLY_ADDS = 3e9
"""The operation budget of one fit, so that the peers finish in about two seconds."""


def sample_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_workload(rng, max_multiply_adds):
    while True:
        n_rows = round(sample_log_uniform(rng, 100, 1e6))
        n_features = round(sample_log_uniform(rng, 2, 5000))
        n_classes = round(sample_log_uniform(rng, 1.5, 1000))
        epoch_cost = n_rows * (n_features + 50) * n_classes
        epochs = int(min(max_multiply_adds / epoch_cost, 3e6 / n_rows, 200))
        n_bytes = 8 * n_rows * max(n_features, n_classes)
        if epochs >= 3 and n_bytes < MAX_BYTES and 4 * n_classes < n_rows:
            break
    # The clusters are well separated, so `noise` determines the mistake rate.
    noise = sample_log_uniform(rng, 0.0005, 0.5)
    X, y = make_linear_dataset(n_rows, n_features, n_classes, seed=rng.integers(2**32))
    centers = rng.standard_normal((n_classes, n_features))
    X += 8 * centers[y] / np.linalg.norm(centers, axis=1)[y, None]
    y = np.where(rng.random(n_rows) < noise, rng.integers(0, n_classes, n_rows), y)
    return Workload("", X, y, epochs)


def run_suite(tiny):
    rng = np.random.default_rng(settings.seed)
    title = f"Sorted by speed-up, seed {settings.seed}"
    with Report(settings.output, "random_shapes") as report:
        for _ in range(2 if tiny else N_SHAPES):
            workload = sample_workload(rng, 1e6 if tiny else MAX_MULTIPLY_ADDS)
            report.add_row(title, compare_with_peers(workload))
        report.tables[title].sort(key=lambda row: row["speed-up"])
        report.add_geometric_mean(title, "speed-up", "predict speed-up")
