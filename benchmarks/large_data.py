"""Memory-mapped and Dask training on 4.3 GB of data. Requires 13 GB of memory."""

import logging
import tempfile
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
from distributed import Client, wait
from sklearn import linear_model
from sklearn.exceptions import ConvergenceWarning

from perceptron_xp import Perceptron
from perceptron_xp.distributed import MixingPerceptron

from .arguments import settings
from .report import Report
from .timing import time_best_call
from .workloads import load_dense_dataset, make_linear_dataset

REQUIRED_DATASETS = ["fashion"]
N_ROWS, N_FEATURES, N_CLASSES, NOISE = 1_075_000, 500, 10, 0.05
N_EPOCHS, N_ROUNDS, N_CHUNKS = 5, 20, 16


def read_rows(path, row_slice):
    return np.array(np.load(path, mmap_mode="r")[row_slice])


def open_dask_array(path, n_rows, n_chunks=None):
    """Open the first `n_rows` lazily, by default in chunks of up to 16,000 rows."""
    n_chunks = n_chunks or -(-n_rows // 16_000)
    row_indices = da.arange(n_rows, chunks=-(-n_rows // n_chunks))
    return row_indices.map_blocks(
        lambda indices: read_rows(path, slice(indices[0], indices[-1] + 1)),
        chunks=(row_indices.chunks[0], N_FEATURES),
        new_axis=1,
        meta=np.empty((0, 0)),
    )


LOADERS = {
    "in memory": lambda path, n_rows: read_rows(path, slice(n_rows)),
    "memory-mapped": lambda path, n_rows: np.load(path, mmap_mode="r")[:n_rows],
    "Dask, no client": open_dask_array,
    "Dask, persisted": lambda path, n_rows: open_dask_array(path, n_rows).persist(),
}


@contextmanager
def track_peak_private_memory():
    """Yield a one-element list with the peak RSS in bytes, less file-backed pages."""
    process, stop_event, peak_bytes = psutil.Process(), threading.Event(), [0]

    def poll_memory():
        while not stop_event.wait(0.01):
            memory = process.memory_info()
            private_bytes = memory.rss - getattr(memory, "shared", 0)
            peak_bytes[0] = max(peak_bytes[0], private_bytes)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield peak_bytes
    finally:
        stop_event.set()
        thread.join()


def measure_fit(loader_name, path, y):
    """Return the seconds, the peak private bytes and the weights of a fit."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    Perceptron(engine="cpu").fit(np.eye(3), range(3))  # loads the kernel
    with track_peak_private_memory() as peak_bytes:
        X = LOADERS[loader_name](path, len(y))
        fit = partial(Perceptron(N_EPOCHS).fit, X, y)
        seconds, model = time_best_call(fit, min_seconds=3)
    return seconds, peak_bytes[0], model.weights_


def measure_fit_in_subprocess(loader_name, path, y):
    if settings.tiny:
        return measure_fit(loader_name, path, y)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(measure_fit, loader_name, path, y).result()


def compare_loaders(path, y):
    results = {name: measure_fit_in_subprocess(name, path, y) for name in LOADERS}
    in_memory_seconds, _, expected_weights = results["in memory"]
    for name, (seconds, peak_bytes, weights) in results.items():
        np.testing.assert_array_equal(weights, expected_weights)
        subset_seconds = measure_fit_in_subprocess(name, path, y[: len(y) // 10])[0]
        yield {
            "X": name,
            "seconds": seconds,
            "speed relative to in memory": in_memory_seconds / seconds,
            "private MB": peak_bytes / 1e6,
            "time relative to 10% of the rows": seconds / subset_seconds,
        }


def measure_dask_reading(path, y):
    """Time Dask reading the chunks on all cores, a lower bound on training time."""
    first_rows = open_dask_array(path, len(y)).map_blocks(lambda X: X[:1].copy())
    seconds, _ = time_best_call(first_rows.compute, min_seconds=3)
    return {"epochs": N_EPOCHS, "seconds": N_EPOCHS * seconds}


@contextmanager
def persist_dataset(path, y, n_workers):
    """Yield X and y, persisted on new worker processes, or locally if `n_workers=0`."""
    X = open_dask_array(path, len(y), N_CHUNKS)
    y = da.from_array(y, X.chunks[:1])
    if not n_workers:
        yield X.persist(), y.persist()
        return
    with Client(
        n_workers=n_workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.ERROR,
    ) as client:
        X, y = client.persist([X, y])
        wait([X, y])
        MixingPerceptron(1, engine="cpu").fit(X, y)  # every worker loads the kernel
        yield X, y


def measure_worker_scaling(path, y):
    times, models = {}, {}
    for n_workers in (1, 2):
        with persist_dataset(path, y, n_workers) as data:
            fit = partial(MixingPerceptron(2 if settings.tiny else N_ROUNDS).fit, *data)
            times[n_workers], models[n_workers] = time_best_call(fit, min_seconds=8)
    np.testing.assert_array_equal(models[1].weights_, models[2].weights_)
    return [
        {"workers": n_workers, "seconds": seconds, "speed-up": times[1] / seconds}
        for n_workers, seconds in times.items()
    ]


def fit_dask_ml(X, y, n_jobs):
    from dask_ml.wrappers import Incremental

    estimator = linear_model.Perceptron(tol=None, shuffle=False, n_jobs=n_jobs)
    model = Incremental(estimator, shuffle_blocks=False)
    for _ in range(N_EPOCHS):
        model.partial_fit(X, y, classes=np.arange(N_CLASSES))
    return model


def compare_with_dask_ml(path, labels):
    rows = []
    for n_workers, scheduler in ((0, "no client"), (2, "two workers")):
        with persist_dataset(path, labels, n_workers) as (X, y):
            peer_results = [
                time_best_call(partial(fit_dask_ml, X, y, n_jobs)) for n_jobs in (1, -1)
            ]
            peer_result = min(peer_results, key=lambda result: result[0])
            results = {"dask-ml Incremental": peer_result}
            for estimator_class in (Perceptron, MixingPerceptron):
                fit = partial(estimator_class(N_EPOCHS).fit, X, y)
                results[estimator_class.__name__] = time_best_call(fit)
            for name, (seconds, model) in results.items():
                is_correct = model.predict(X) == y
                rows.append(
                    {
                        "scheduler": scheduler,
                        "estimator": name,
                        "seconds": seconds,
                        "speed-up": peer_result[0] / seconds,
                        "training accuracy": float(is_correct.mean().compute()),
                    }
                )
    return rows


def measure_mixing_accuracy(data_directory):
    X, y = load_dense_dataset("fashion", data_directory)
    X_test, y_test = load_dense_dataset("fashion", data_directory, "_test")
    shards = da.from_array(X, (len(X) // 8, -1), name=False)
    for epochs in (5, 10, 20):
        sequential_model = Perceptron(epochs, average=True).fit(X, y)
        mixing_model = MixingPerceptron(epochs, average=True).fit(shards, y)
        yield {
            "epochs or rounds": epochs,
            "Perceptron": f"{sequential_model.score(X_test, y_test):.2%}",
            "MixingPerceptron, 8 shards": f"{mixing_model.score(X_test, y_test):.2%}",
        }


def format_size(n_rows):
    gigabytes = n_rows * N_FEATURES * 8 / 1e9
    return f"{n_rows:,} × {N_FEATURES}, {N_CLASSES} classes, {gigabytes:.2g} GB"


def run_suite(tiny):
    n_rows = 640 if tiny else N_ROWS
    X, y = make_linear_dataset(n_rows, N_FEATURES, N_CLASSES, noise=NOISE)
    size, half_size = format_size(n_rows), format_size(n_rows // 2)
    chunking = f"in {N_CHUNKS} persisted chunks"
    with (
        tempfile.TemporaryDirectory(dir=settings.output) as directory,
        Report(settings.output, "large_data") as report,
    ):
        path = Path(directory) / "X.npy"
        np.save(path, X)
        del X
        title = f"{N_EPOCHS} epochs on a file: {size}"
        report.add_rows(title, compare_loaders(path, y))
        report.add_row("Dask read time for that file", measure_dask_reading(path, y))
        title = f"{N_ROUNDS} rounds of mixing: {size}, {chunking}"
        report.add_rows(title, measure_worker_scaling(path, y))
        if find_spec("dask_ml"):
            title = f"{N_EPOCHS} epochs against dask-ml: {half_size}, {chunking}"
            report.add_rows(title, compare_with_dask_ml(path, y[: n_rows // 2]))
        else:
            print("Skipped because it is not installed: dask-ml")
        if settings.data and not tiny:
            title = "Fashion-MNIST test accuracy, averaged"
            report.add_rows(title, measure_mixing_accuracy(settings.data))
