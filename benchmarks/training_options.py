"""The sign rule, shuffling, averaging and custom updates, against scikit-learn."""

import numba
import numpy as np
from sklearn import linear_model

from perceptron_xp import Perceptron, SignPerceptron

from .arguments import settings
from .peers import make_sklearn_row, time_sklearn_fit
from .report import Report
from .timing import time_best_call
from .workloads import FILE_DATASETS, load_workloads

REQUIRED_DATASETS = FILE_DATASETS


def compare_fit(model, peer, X, y):
    """`peer` runs `model.n_iter_` epochs, which is below `max_iter` on convergence."""
    seconds, _ = time_best_call(lambda: model.fit(X, y))
    peer_seconds, _ = time_sklearn_fit(X, y, model.n_iter_, peer)
    return make_sklearn_row(seconds, peer_seconds)


def compare_variants(workload):
    X, y, epochs = workload.X, workload.y, workload.max_iter
    averaging_peer = linear_model.SGDClassifier(
        loss="perceptron",
        penalty=None,
        learning_rate="constant",
        eta0=1,
        average=True,
        shuffle=False,
    )
    shuffling_model = Perceptron(epochs, shuffle=True, random_state=0)
    shuffling_peer = linear_model.Perceptron(shuffle=True)
    cases = {
        "Sign perceptron": (SignPerceptron(epochs), None, X, y % 2),
        "Shuffling": (shuffling_model, shuffling_peer, X, y),
        "Averaging": (Perceptron(epochs, average=True), averaging_peer, X, y),
    }
    return {title: compare_fit(*case) for title, case in cases.items()}


def measure_shuffle_overhead(workload):
    """Compare times per epoch, since the two fits may converge at different epochs."""
    order = np.random.default_rng(0).permutation(len(workload.y))
    X, y, times = workload.X[order], workload.y[order], {}
    for column, shuffle in ("pre-shuffled, µs", False), ("shuffle=True, µs", True):
        model = Perceptron(workload.max_iter, shuffle=shuffle, random_state=0)
        seconds, _ = time_best_call(lambda model=model: model.fit(X, y))
        times[column] = 1e6 * seconds / model.n_iter_
    return times | {"ratio": times["shuffle=True, µs"] / times["pre-shuffled, µs"]}


def apply_normalized_update(weights, biases, x, predicted, true, step):
    step /= np.sum(x * x) + 1
    weights[:, predicted] -= step * x
    weights[:, true] += step * x
    biases[predicted] -= step
    biases[true] += step
    return weights, biases


def measure_custom_update(workload):
    """`X` is rounded, so that `np.sum` is exact in any summation order."""
    X, y, times, weights = workload.X.round(), workload.y, [], []
    for update in (apply_normalized_update, numba.njit(apply_normalized_update)):
        model = Perceptron(5, update=update)
        times.append(time_best_call(lambda model=model: model.fit(X, y))[0])
        weights.append(model.weights_)
    assert np.array_equal(*weights)
    python_seconds, numba_seconds = times
    return {
        "Python, ms": python_seconds * 1e3,
        "numba.njit, ms": numba_seconds * 1e3,
        "speed-up": python_seconds / numba_seconds,
    }


def run_suite(tiny):
    with Report(settings.output, "training_options") as report:
        for workload in load_workloads(settings.data, tiny):
            label = {"workload": workload.name}
            for title, row in compare_variants(workload).items():
                report.add_row(title, label | row)
            row = measure_shuffle_overhead(workload)
            report.add_row("Shuffle overhead per epoch", label | row)
            if workload.name in ("digits", "letter", "tiny"):
                row = measure_custom_update(workload)
                report.add_row("Custom update, 5 epochs", label | row)
        for title, rows in report.tables.items():
            column = "ratio" if "ratio" in rows[0] else "speed-up"
            report.add_geometric_mean(title, column)
