"""Text, tagging and online learning, against scikit-learn and Vowpal Wabbit."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn import linear_model
from sklearn.svm import LinearSVC
from vowpalwabbit import Workspace

from perceptron_xp import MarginPerceptron, Perceptron, load

from .arguments import settings
from .peers import make_sklearn_row, time_sklearn_fit, time_sklearn_predict
from .report import Report
from .timing import time_best_call, time_call
from .workloads import load_sparse_dataset, make_ngram_dataset

REQUIRED_DATASETS = ("banking", "clinc", "tagger")
N_EPOCHS = 10
VW_EPOCHS = 5


def format_vw_lines(X, y):
    """Yield the rows in Vowpal Wabbit's text format, whose labels start at 1."""
    for row_index, label in enumerate(y):
        span = slice(*X.indptr[row_index : row_index + 2])
        entries = zip(X.indices[span].tolist(), X.data[span].tolist(), strict=True)
        yield f"{label + 1} | {' '.join(f'{j}:{value:.6g}' for j, value in entries)}"


def format_vw_options(X, n_classes):
    """Request enough hash bits that no two weights collide."""
    n_bits = (X.shape[1] - 1).bit_length() + (n_classes - 1).bit_length()
    return f"--oaa {n_classes} -b {n_bits} --quiet"


def measure_vowpal_wabbit(X, y, X_test, y_test):
    """Return the seconds and the accuracy. It reads shuffled rows from a cache file."""
    order = np.random.default_rng(0).permutation(len(y))
    with tempfile.TemporaryDirectory() as directory:
        text_path = Path(directory, "train.vw")
        text_path.write_text("\n".join(format_vw_lines(X[order], y[order])) + "\n")
        options = format_vw_options(X, int(y.max()) + 1)
        options += f" --cache_file {Path(directory, 'train.cache')} --holdout_off"
        Workspace(f"{options} -d {text_path}").finish()
        seconds, model = time_call(Workspace, f"{options} --passes {VW_EPOCHS}")
        test_lines = format_vw_lines(X_test, 0 * y_test)
        predictions = [model.predict(line) - 1 for line in test_lines]
        model.finish()
    return seconds, float(np.mean(predictions == y_test))


def compare_margin_perceptron(X, y, X_test, y_test):
    seconds, model = time_best_call(lambda: MarginPerceptron().fit(X, y), min_seconds=1)
    svc_seconds, svc = time_best_call(lambda: LinearSVC().fit(X, y))
    vw_seconds, vw_accuracy = measure_vowpal_wabbit(X, y, X_test, y_test)
    return {
        "accuracy, %": 100 * model.score(X_test, y_test),
        "LinearSVC, %": 100 * svc.score(X_test, y_test),
        "Vowpal Wabbit, %": 100 * vw_accuracy,
        "perceptron_xp, s": seconds,
        "LinearSVC, s": svc_seconds,
        "Vowpal Wabbit, s": vw_seconds,
        "speed-up": min(svc_seconds, vw_seconds) / seconds,
    }


def compare_perceptron(X, y, shuffle):
    """Return a report row, the fitted model and the fitted scikit-learn model."""
    model = Perceptron(N_EPOCHS, shuffle=shuffle, random_state=0)
    seconds, _ = time_best_call(lambda: model.fit(X, y))
    peer = linear_model.Perceptron(shuffle=shuffle)
    peer_seconds, peer = time_sklearn_fit(X, y, model.n_iter_, peer)
    return make_sklearn_row(seconds, peer_seconds), model, peer


def time_online_step(model, X, y, n_rows):
    """Return the mean seconds of `predict` plus `partial_fit` on one unseen row."""
    rows = [(X[i : i + 1], y[i : i + 1]) for i in range(n_rows)]

    def predict_then_train(batches):
        for x, label in batches:
            model.predict(x)
            model.partial_fit(x, label)

    n_warmup = n_rows // 10
    predict_then_train(rows[:n_warmup])
    return time_call(predict_then_train, rows[n_warmup:])[0] / (n_rows - n_warmup)


def compare_online_learning(X, y):
    """Time single-row steps, after training on the first half of the rows."""
    half, classes, times = len(y) // 2, np.unique(y), {}
    max_rows = min(half, 10_000)
    for name, model, n_rows in [
        ("scikit-learn Perceptron", linear_model.Perceptron(), min(max_rows, 50)),
        ("Perceptron", Perceptron(), max_rows),
        ("Perceptron(average=True)", Perceptron(average=True), max_rows),
        ("MarginPerceptron", MarginPerceptron(), max_rows),
    ]:
        model.partial_fit(X[:half], y[:half], classes=classes)
        times[name] = time_online_step(model, X[half:], y[half:], n_rows)
    model = Workspace(format_vw_options(X, len(classes)))
    lines = list(format_vw_lines(X[half:], y[half : half + max_rows]))
    seconds, _ = time_call(
        lambda: [(model.predict(line), model.learn(line)) for line in lines]
    )
    times["Vowpal Wabbit, from text"] = seconds / len(lines)
    baseline = times["scikit-learn Perceptron"]
    return [
        {"model": name, "µs": seconds * 1e6, "speed-up": baseline / seconds}
        for name, seconds in times.items()
    ]


def sweep_feature_counts(X, y):
    """Time single-row steps, with the features hashed to different dimensions."""
    half = len(y) // 2
    for n_bits in (10, 14, 18, 22):
        columns = X.indices.astype(np.int64) * 2_654_435_761 % 2**n_bits
        csr_arrays = X.data.copy(), columns.astype(np.int32), X.indptr.copy()
        X_hashed = sparse.csr_array(csr_arrays, (len(y), 2**n_bits))
        X_hashed.sum_duplicates()
        model = Perceptron(average=True).partial_fit(X_hashed[:half], y[:half])
        seconds = time_online_step(model, X_hashed[half:], y[half:], min(half, 5000))
        yield {"features": f"2^{n_bits}", "µs": seconds * 1e6}


def print_wide_model_metrics(estimator_class, n_rows):
    """Run in a subprocess of `measure_wide_models`, to isolate the peak memory."""
    X, y = make_ngram_dataset(n_rows)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.npz")
        seconds, model = time_call(estimator_class().fit, X, y)
        model.save(path)
        accuracy = load(path).score(X, y)
        bytes_per_weight = path.stat().st_size / model.sparse_coef_.nnz
    # Unlike ru_maxrss, VmHWM isn't inherited from the parent process.
    status = Path("/proc/self/status").read_text()
    peak_megabytes = int(status.split("VmHWM:")[1].split()[0]) / 1e3
    print(seconds, 100 * accuracy, bytes_per_weight, peak_megabytes)


def measure_wide_models(n_rows):
    columns = "first fit, s", "training accuracy, %", "file bytes per weight", "peak MB"
    for name in ("Perceptron", "MarginPerceptron"):
        code = f"from {__name__} import *; print_wide_model_metrics({name}, {n_rows})"
        values = subprocess.check_output([sys.executable, "-c", code]).split()
        yield {"model": name} | dict(zip(columns, map(float, values), strict=True))


def load_datasets(tiny):
    """Yield (name, X, y, X_test, y_test)."""
    if tiny:
        X, y = make_ngram_dataset(60, 500, n_classes=3)
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
        yield "tiny", X, y, X, y
    elif not settings.data:
        print(f"Skipped without --data: {', '.join(REQUIRED_DATASETS)}")
    else:
        for name in REQUIRED_DATASETS:
            train = load_sparse_dataset(name, settings.data)
            yield name, *train, *load_sparse_dataset(name, settings.data, "_test")


def run_suite(tiny):
    with Report(settings.output, "sparse_rows") as report:
        for name, X, y, X_test, y_test in load_datasets(tiny):
            classes, y = np.unique(y, return_inverse=True)
            y_test = np.searchsorted(classes, y_test)
            row = compare_margin_perceptron(X, y, X_test, y_test)
            report.add_row("MarginPerceptron()", {"data": name} | row)
            for shuffle in (False, True):
                row, model, peer = compare_perceptron(X, y, shuffle)
                title = f"Perceptron({N_EPOCHS}, shuffle={shuffle})"
                report.add_row(title, {"data": name} | row)
            seconds, _ = time_best_call(model.predict, lambda X=X: (X,))
            row = make_sklearn_row(seconds, time_sklearn_predict(peer, X)[0])
            report.add_row("predict", {"data": name} | row)
        for title in list(report.tables):
            report.add_geometric_mean(title)
        if report.tables:  # use the last dataset
            title = f"One row of {name}: predict, then partial_fit"
            report.add_rows(title, compare_online_learning(X, y))
            title = "Perceptron(average=True), by feature count"
            report.add_rows(title, sweep_feature_counts(X, y))
        n_rows = 20 if tiny else 20_000
        title = f"{n_rows:,} rows, 18 million features, {min(n_rows, 1000):,} classes"
        report.add_rows(title, measure_wide_models(n_rows))
