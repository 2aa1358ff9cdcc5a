"""The cuda engine, against the cpu engine, the peers and GPU memory bandwidth."""

import operator
from functools import partial

import numpy as np

from perceptron_xp import Perceptron
from perceptron_xp._utils.array_api import to_host

from . import libraries, peers, workloads
from .arguments import settings
from .report import Report
from .timing import time_best_call

REQUIRED_DATASETS = workloads.FILE_DATASETS
PEER_WORKLOADS = ("fashion", "wide", "tiny")
PEER_ROWS = 4000
"""On "wide", peers run one epoch over this many rows, and the time is extrapolated."""
SWEEP_ROWS = (1000, 10_000, 100_000)
SWEEP_SHAPES = ((16, 2), (128, 10), (512, 10), (2048, 10), (128, 100), (512, 100))
SWEEP_EPOCHS = 5
BANDWIDTH_BYTES = 2**32
BANDWIDTH_SHAPES = ((784, 2), (784, 10), (784, 16), (128, 10), (4096, 10))


def compare_with_cpu(workload, gpu_libraries):
    """Return report rows for `fit` and for `predict`, and the cpu engine's model.

    Asserts that every GPU library gives the cpu engine's weights and predictions.
    """
    X, y = workload.X, workload.y
    create_model = partial(Perceptron, workload.max_iter, classes=workload.classes)
    create_model(engine="cpu").fit(X[:100], y[:100]).predict(X[:100])  # compiles
    seconds, cpu_model = time_best_call(
        lambda: create_model(engine="cpu").fit(X, y), min_seconds=0.1
    )
    fit_row = {"cpu, ms": 1e3 * seconds}
    seconds, expected = time_best_call(lambda: cpu_model.predict(X), min_seconds=0.1)
    predict_row = {"cpu, ms": 1e3 * seconds}
    for library in gpu_libraries:
        X_device = library.from_numpy(X)
        fit = partial(create_model(engine="cuda").fit, X_device, y)
        seconds, model = library.time_synchronized(fit)
        fit_row[f"{library.name}, ms"] = 1e3 * seconds
        predict = partial(model.predict, X_device)
        seconds, predictions = library.time_synchronized(predict)
        predict_row[f"{library.name}, ms"] = 1e3 * seconds
        assert np.array_equal(to_host(model.weights_), cpu_model.weights_)
        assert np.array_equal(to_host(predictions), expected)
    for row in (fit_row, predict_row):
        row["speed-up"] = row["cpu, ms"] / get_slowest_time(row, gpu_libraries)
    return fit_row, predict_row, cpu_model


def get_slowest_time(row, gpu_libraries):
    return max(row[f"{library.name}, ms"] for library in gpu_libraries)


def measure_peers(workload, cuda_milliseconds, epochs):
    """Yield a report row for each installed peer."""
    X, y, scale = workload.X, workload.y, 1
    if workload.name == "wide":
        scale = epochs * len(y) / PEER_ROWS
        X, y, epochs = X[:PEER_ROWS], y[:PEER_ROWS], 1
    timers = {"mlpack": peers.time_mlpack_fit} if peers.has_mlpack() else {}
    for name, time_fit in (timers | {"scikit-learn": peers.time_sklearn_fit}).items():
        peer_milliseconds = 1e3 * scale * time_fit(X, y, epochs)[0]
        yield {
            "workload": workload.name,
            "peer": name,
            "peer timed on": f"{len(y):,} rows × {epochs}",
            "peer, total ms": peer_milliseconds,
            "cuda, ms": cuda_milliseconds,
            "speed-up": peer_milliseconds / cuda_milliseconds,
        }


def measure_workloads(report, gpu_libraries, tiny):
    for workload in workloads.load_workloads(settings.data, tiny, workloads.MAX_ITER):
        fit_row, predict_row, model = compare_with_cpu(workload, gpu_libraries)
        labels = {
            "workload": workload.name,
            "rows × features, classes": workload.shape_label,
        }
        counts = {"epochs": model.n_iter_, "mistakes": int(model.mistakes_.sum())}
        report.add_row("fit", labels | counts | fit_row)
        report.add_row("predict", labels | predict_row)
        if workload.name in PEER_WORKLOADS:
            milliseconds = get_slowest_time(fit_row, gpu_libraries)
            rows = measure_peers(workload, milliseconds, model.n_iter_)
            report.add_rows("fit, against the peers", rows)


def sweep_sizes(library, shapes, row_counts):
    for n_features, n_classes in shapes:
        X, y = workloads.make_linear_dataset(
            max(row_counts), n_features, n_classes, noise=0.1, dtype=np.float32
        )
        for n_rows in row_counts:
            workload = workloads.Workload("", X[:n_rows], y[:n_rows], SWEEP_EPOCHS)
            fit_row, predict_row, _ = compare_with_cpu(workload, [library])
            row = {"rows × features, classes": workload.shape_label}
            row |= {f"fit: {column}": value for column, value in fit_row.items()}
            yield row | {"predict: speed-up": predict_row["speed-up"]}


def measure_bandwidth(library, shapes, n_bytes):
    """Compare the read bandwidth of `predict` with a copy's read + write bandwidth."""
    source = library.sample_normal((n_bytes // 4,), "float32")
    target = library.sample_normal((n_bytes // 4,), "float32")
    copy = partial(operator.setitem, target, ..., source)
    copy_bandwidth = 2 * source.nbytes / library.time_synchronized(copy)[0]
    for dtype in ("float32", "float64"):
        for n_features, n_classes in shapes:
            n_rows = n_bytes // (n_features * np.dtype(dtype).itemsize)
            X = library.sample_normal((n_rows, n_features), dtype)
            y = np.arange(min(n_rows, 2000)) % n_classes
            model = Perceptron(1).fit(X[:2000], y)
            seconds, predictions = library.time_synchronized(partial(model.predict, X))
            expected = model.predict(to_host(X[-2000:]))
            assert np.array_equal(to_host(predictions[-2000:]), expected)
            yield {
                "rows × features, classes": f"{n_rows:,} × {n_features:,}, {n_classes}",
                "dtype": dtype,
                "ms": 1e3 * seconds,
                "GB/s": X.nbytes / seconds / 1e9,
                "copy, GB/s": copy_bandwidth / 1e9,
                "utilization, %": 100 * X.nbytes / seconds / copy_bandwidth,
            }


def run_suite(tiny):
    available, _ = libraries.detect_libraries()
    if not (gpu_libraries := [library for library in available if library.gpu_name]):
        raise SystemExit("Neither PyTorch nor CuPy finds a CUDA device.")
    bandwidth_sizes = ([(8, 2)], 256) if tiny else (BANDWIDTH_SHAPES, BANDWIDTH_BYTES)
    sweep = ([(4, 2)], [4]) if tiny else (SWEEP_SHAPES, SWEEP_ROWS)
    with Report(settings.output, "gpu") as report:
        for library in gpu_libraries:
            report.add_row("GPUs", {"library": library.name, "GPU": library.gpu_name})
        measure_workloads(report, gpu_libraries, tiny)
        library = gpu_libraries[0]
        title = f"predict against memory bandwidth, on {library.name}"
        report.add_rows(title, measure_bandwidth(library, *bandwidth_sizes))
        title = f"Sizes: float32, {SWEEP_EPOCHS} epochs, 10% random labels"
        report.add_rows(title, sweep_sizes(library, *sweep))
