"""Tied scores, outlier and badly scaled features, and Ctrl-C latency."""

import signal
import time
from contextlib import suppress
from functools import partial

import numpy as np

from perceptron_xp import Perceptron

from .arguments import settings
from .peers import PeerComparison
from .report import Report
from .timing import time_best_call
from .workloads import Workload, make_linear_dataset, with_outlier_feature

REQUIRED_LIBRARIES = ["mlpack"]


def measure_ties(n_rows):
    rng = np.random.default_rng(0)
    for n_features, n_classes in ((8, 2), (64, 10), (512, 30)):
        shape = n_rows, n_features
        datasets = {
            "all zeros": np.zeros(shape),
            "conflicting duplicates": np.tile(
                rng.integers(0, 4, (4, n_features)) / 10, (n_rows // 4, 1)
            ),
            "binary features": (rng.random(shape) < 2 / n_features).astype(np.float64),
        }
        for name, X in datasets.items():
            workload = Workload(name, X, rng.integers(0, n_classes, len(X)), 5)
            fit_row = PeerComparison(workload).fit_row
            milliseconds = fit_row["perceptron_xp, ms"]
            yield {
                "data": name,
                "rows × features, classes": workload.shape_label,
                "perceptron_xp, ms": milliseconds,
                "speed-up over mlpack": fit_row["mlpack, ms"] / milliseconds,
            }


def measure_feature_scales(n_rows, engine, epochs):
    """Yield times relative to the data without outliers. Mistake rates also differ."""
    X, y = make_linear_dataset(n_rows, 200, 50, noise=0.05, seed=5)
    datasets = {
        f"outliers in {percent}% of rows": with_outlier_feature(X, percent / 100)
        for percent in (0, 1, 8)
    }
    datasets |= {"0/1 features": (X > 0.5) * 1.0, "features of scale 1e-4": X * 1e-4}
    model, baseline = Perceptron(epochs, engine=engine), None
    for name, X in datasets.items():
        calls = partial(model.fit, X, y), partial(model.predict, X)
        times = np.array([time_best_call(call)[0] for call in calls])
        baseline = times if baseline is None else baseline
        fit_ratio, predict_ratio = (times / baseline).tolist()
        yield {
            "engine": engine,
            f"{n_rows:,} × 200, 50": name,
            "mistakes, %": 100 * model.mistakes_.mean() / len(y),
            "fit": fit_ratio,
            "predict": predict_ratio,
        }


def measure_interrupt_latency(n_rows, n_signals, max_delay):
    """Yield the maximum latency of `n_signals`, sent within `max_delay` seconds."""
    rng = np.random.default_rng(0)
    noisy, y = make_linear_dataset(n_rows, 500, 200, noise=0.5)
    noisy[1], y[:2] = noisy[0], (0, 1)  # conflicting duplicates prevent convergence
    cases = {
        "small": (noisy[:100, :4], y[:100] % 3, "cpu"),
        "large": (noisy, y, "cpu"),
        "all ties": (0 * noisy, y, "cpu"),
        "Fortran order, two classes": (np.asfortranarray(noisy), y % 2, "cpu"),
        "portable engine": (noisy, y, "portable"),
    }
    for name, (X, labels, engine) in cases.items():
        Perceptron(2, engine=engine).fit(X[:20_000], labels[:20_000])
        latencies = []
        for delay in rng.uniform(max_delay / 10, max_delay, n_signals):
            signal_time = time.perf_counter() + delay
            with suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                Perceptron(10**15, engine=engine).fit(X, labels)
            latencies.append(time.perf_counter() - signal_time)
        assert min(latencies) >= 0, f"the fit {name!r} returned before the signal"
        yield {"fit": name, "maximum latency, ms": 1e3 * max(latencies)}


def run_suite(tiny):
    n_rows = 100 if tiny else 20_000
    with Report(settings.output, "awkward_data") as report:
        report.add_rows("Ties", measure_ties(n_rows))
        for engine, epochs in ("cpu", 10), ("portable", 2):
            rows = measure_feature_scales(n_rows, engine, epochs)
            report.add_rows("Feature scales", rows)
        previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            n_signals, max_delay = (1, 0.05) if tiny else (10, 0.5)
            rows = measure_interrupt_latency(5 * n_rows, n_signals, max_delay)
            report.add_rows("Ctrl-C", rows)
        finally:
            signal.signal(signal.SIGALRM, previous_handler)
