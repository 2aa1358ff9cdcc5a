"""Compare the estimators on every installed array library and device.

Perceptron is timed on each engine, beside the installed peers and a naive loop in each
library. Slow ones are timed on the first rows of one epoch, and extrapolated.
MarginPerceptron and HiddenLayerPerceptron are timed with their defaults, beside the
time that a tuned PyTorch loop and scikit-learn need on the same device for the same
accuracy. Every library must give the same model.
No data or peer is required."""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import array_api_compat as compat
import numpy as np
from sklearn.model_selection import train_test_split

from perceptron_xp import Perceptron
from perceptron_xp._utils.array_api import to_host

from . import libraries, peers, time_to_accuracy
from .arguments import create_parser, validate_arguments
from .report import Report, format_value
from .timing import time_call
from .workloads import Workload, make_embedding_split, make_linear_dataset

DEFAULT_SHAPES = [(1000, 16, 3), (20_000, 64, 10), (10_000, 512, 50)]
DEFAULT_ACCURACY_SHAPES = [(20_000, 64, 10)]
ESTIMATORS = ["Perceptron", "MarginPerceptron", "HiddenLayerPerceptron"]
TIME_BUDGET_SECONDS = 0.1
"""The approximate duration of each timing of a slow implementation."""


def run_naive_epoch(X, y, n_classes):
    """Train one epoch in a Python loop. Return weights of (n_classes, n_features)."""
    xp = compat.array_namespace(X)
    options = {"dtype": X.dtype, "device": compat.device(X)}
    weights = xp.zeros((n_classes, X.shape[1]), **options)
    biases = xp.zeros(n_classes, **options)
    for row_index, label in enumerate(y.tolist()):
        x = X[row_index, :]
        if (predicted := int(xp.argmax(weights @ x + biases))) != label:
            if hasattr(weights, "at"):  # JAX arrays are immutable
                weights = weights.at[predicted].add(-x).at[label].add(x)
                biases = biases.at[predicted].add(-1).at[label].add(1)
            else:
                weights[predicted, :] -= x
                weights[label, :] += x
                biases[predicted] -= 1
                biases[label] += 1
    return weights


def extrapolate_fit_time(run_epoch, library, workload):
    """Time `run_epoch` on the first rows, and extrapolate to all rows and epochs.

    Returns the seconds, the result of `run_epoch`, and the number of rows it was given.
    """
    X, y, n_rows = workload.X, workload.y, 64
    while True:
        call = partial(run_epoch, library.from_numpy(X[:n_rows]), y[:n_rows])
        call()  # JAX compiles for each shape
        seconds, _ = time_call(lambda call=call: library.synchronize(call()))
        if seconds > TIME_BUDGET_SECONDS / 4 or n_rows >= len(y):
            total_seconds = seconds * workload.max_iter * len(y) / min(n_rows, len(y))
            return total_seconds, call(), n_rows
        n_rows *= 4


def time_engine(workload, reference, library, engine):
    """Return the fit and predict seconds. Exit if results differ from `reference`."""
    X, y, X_device = workload.X, workload.y, library.from_numpy(workload.X)
    create_model = partial(Perceptron, classes=reference.classes, engine=engine)
    if engine == "portable":
        fit_seconds, model, n_rows = extrapolate_fit_time(
            lambda X, y: create_model(1).fit(X, y), library, workload
        )
        expected = create_model(1, engine="cpu").fit(X[:n_rows], y[:n_rows])
    else:
        fit_seconds, model = library.time_synchronized(
            lambda: create_model(workload.max_iter).fit(X_device, y)
        )
        expected = reference
    is_equal = np.array_equal(to_host(model.weights_), expected.weights_)
    reference.set_params(engine=engine)
    predict_seconds, predictions = library.time_synchronized(
        lambda: reference.predict(X_device)
    )
    reference.set_params(engine="cpu")
    is_equal &= np.array_equal(to_host(predictions), reference.predict(X))
    if not is_equal:
        raise SystemExit(f"{library.name}'s model on {engine} differs from NumPy's.")
    return fit_seconds, predict_seconds


def time_naive_loop(workload, reference, library):
    run_epoch = partial(run_naive_epoch, n_classes=len(reference.classes_))
    fit_seconds, _, _ = extrapolate_fit_time(run_epoch, library, workload)
    arrays = workload.X, np.array(reference.weights_), np.array(reference.biases_)
    X, weights, biases = map(library.from_numpy, arrays)
    xp = compat.array_namespace(X)
    predict_seconds, _ = library.time_synchronized(
        lambda: xp.argmax(X @ weights + biases, axis=1)
    )
    return fit_seconds, predict_seconds


def time_peer(workload, time_fit, time_predict):
    fit_seconds, model = time_fit(workload.X, workload.y, workload.max_iter)
    return fit_seconds, time_predict(model, workload.X)[0]


def iter_implementations(workload, array_libraries, skip_reasons):
    """Yield (name, is_extrapolated, measure). `measure()` times fit and predict."""
    reference = Perceptron(workload.max_iter, classes=workload.classes, engine="cpu")
    reference.fit(workload.X, workload.y)
    workload = Workload(workload.name, workload.X, workload.y, reference.n_iter_)
    for library in array_libraries:
        for engine in library.engines:
            measure = partial(time_engine, workload, reference, library, engine)
            yield f"{library.name}, {engine} engine", engine == "portable", measure
        measure = partial(time_naive_loop, workload, reference, library)
        yield f"{library.name}, naive loop", True, measure
    timers = peers.time_sklearn_fit, peers.time_sklearn_predict
    yield "scikit-learn", False, partial(time_peer, workload, *timers)
    if "mlpack" not in skip_reasons:
        timers = peers.time_mlpack_fit, peers.time_mlpack_predict
        yield "mlpack", False, partial(time_peer, workload, *timers)


def plot_times(path, tables):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(tables) + 2, 8), layout="constrained")
    grid = figure.subplots(2, len(tables), squeeze=False, sharey=True)
    for axes, (title, rows) in zip(grid.T, tables.items(), strict=True):
        names = [row["implementation"] for row in rows]
        colors = ["C0" if "engine" in name else "C7" for name in names]
        for ax, column in zip(axes, ("fit, ms", "predict, ms"), strict=True):
            times = [row[column] for row in rows]
            bars = ax.barh(names, times, color=colors, log=True)
            ax.bar_label(bars, list(map(format_value, times)), padding=2)
            ax.set(xlabel=column, xlim=(min(times) / 2, max(times) * 8))
            ax.set_title(title, size="medium", parse_math=False)
    grid[0, 0].invert_yaxis()
    figure.savefig(path, dpi=100)


def parse_positive_int(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def load_file(parser, path):
    """Return X and y, and the file's test split or None. Labels become indices."""
    try:
        with np.load(path) as file:
            X, y = file["X"], file["y"]
            test = (file["X_test"], file["y_test"]) if "X_test" in file else None
        classes = Perceptron(0).fit(X, y).classes_  # which validates X and y
    except (KeyError, OSError, TypeError, ValueError) as error:
        parser.error(f"invalid data; expected arrays X and y: {error}")
    return X, classes.searchsorted(y), test and (test[0], classes.searchsorted(test[1]))


def build_workloads(parser, arguments):
    """Return the data on which `Perceptron` is timed."""
    if arguments.file:
        datasets = [load_file(parser, arguments.file)[:2]]
    else:
        shapes = arguments.shape or DEFAULT_SHAPES
        datasets = [make_linear_dataset(*shape, noise=0.05) for shape in shapes]
    try:
        for X, y in datasets:
            Perceptron(0).fit(X, y)
    except ValueError as error:
        parser.error(f"invalid data; expected arrays X and y: {error}")
    dtype = arguments.dtype or "float64"
    return [
        Workload(
            "",
            np.array(X, dtype),
            np.unique(y, return_inverse=True)[1],
            arguments.epochs,
        )
        for X, y in datasets
    ]


def iter_splits(parser, arguments):
    """Yield the training and held-out rows for the time to an accuracy."""
    if arguments.file:
        X, y, test = load_file(parser, arguments.file)
        if not test:
            X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=0)
            test = X_test, y_test
        splits = [(X, y, *test)]
    else:
        shapes = arguments.shape or DEFAULT_ACCURACY_SHAPES
        splits = (make_embedding_split(*shape) for shape in shapes)
    convert = partial(np.asarray, dtype=arguments.dtype or "float32")
    for X, y, X_test, y_test in splits:
        yield time_to_accuracy.Split(convert(X), y, convert(X_test), y_test)


def build_parser():
    parser = create_parser("benchmarks.backends", __doc__)
    data_source = parser.add_mutually_exclusive_group()
    data_source.add_argument(
        "--shape",
        type=parse_positive_int,
        nargs=3,
        action="append",
        metavar=("ROWS", "FEATURES", "CLASSES"),
        help="shape of a generated dataset; may be repeated",
    )
    data_source.add_argument("--file", type=Path, help=".npz file with arrays X and y")
    parser.add_argument(
        "--epochs",
        type=parse_positive_int,
        default=5,
        help="for Perceptron (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "float64"],
        help="default: float64 for Perceptron, as in mlpack, and else float32",
    )
    parser.add_argument(
        "--estimator", choices=ESTIMATORS, action="append", help="default: all"
    )
    parser.add_argument(
        "--gpu_only", action="store_true", help="leave out the libraries on the CPU"
    )
    parser.add_argument(
        "--peer_seconds",
        type=parse_positive_int,
        default=15,
        help="how long a peer's hyperparameters are searched (default: %(default)s)",
    )
    return parser


def main(argv=None):
    parser = build_parser()
    arguments = parser.parse_args(argv)
    validate_arguments(parser, arguments)
    names = arguments.estimator or ESTIMATORS
    workloads = build_workloads(parser, arguments) if "Perceptron" in names else []
    available, skip_reasons = libraries.detect_libraries()
    if arguments.gpu_only:
        available = [library for library in available if library.gpu_name]
        if not available:
            parser.error("--gpu_only, but neither PyTorch nor CuPy finds a CUDA device")
    for name in ("mlpack", "matplotlib"):
        if not find_spec(name):
            skip_reasons[name] = "not installed"

    with Report(arguments.output, "backends") as report:
        for workload in workloads:
            title = f"{workload.shape_label} classes, {arguments.epochs} epochs"
            implementations = iter_implementations(workload, available, skip_reasons)
            for name, is_extrapolated, measure in implementations:
                try:
                    fit_seconds, predict_seconds = measure()
                except ValueError as error:  # the engine doesn't support this input
                    skip_reasons[name] = str(error)
                    continue
                row = {
                    "implementation": name,
                    "fit, ms": fit_seconds * 1e3,
                    "predict, ms": predict_seconds * 1e3,
                    "fit is extrapolated": "yes" if is_extrapolated else "",
                }
                report.add_row(title, row)
        if workloads and "matplotlib" not in skip_reasons:
            plot_times(arguments.output / "backends.png", report.tables)
        names = [name for name in names if name != "Perceptron"]
        for split in iter_splits(parser, arguments) if names else ():
            shape_label = Workload("", split.X, split.y, 0).shape_label
            rows = time_to_accuracy.iter_rows(
                split, names, available, arguments.peer_seconds
            )
            report.add_rows(f"Time to an accuracy: {shape_label} classes", rows)
        for name, reason in skip_reasons.items():
            report.add_row("Skipped", {"name": name, "reason": reason})


if __name__ == "__main__":
    main()
