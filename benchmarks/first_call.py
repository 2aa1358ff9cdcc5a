"""Cold-start latency, the portable engine, and core scaling of a wide model."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import numpy as np
from sklearn import datasets

from perceptron_xp import MarginPerceptron, Perceptron

from . import workloads
from .arguments import settings
from .report import Report
from .timing import time_best_call

REQUIRED_DATASETS = ["letter", "fashion", "banking", "satellite", "spam"]
REQUIRED_LIBRARIES = ["torch"]

SCRIPT_TEMPLATE = """
import sys, time, warnings
import joblib
from sklearn.linear_model import LogisticRegression, Perceptron, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
warnings.simplefilter("ignore")
X, y = joblib.load(sys.argv[1])
{setup}
start = time.perf_counter()
{statement}
print(time.perf_counter() - start)
"""
IMPORT_STATEMENT = "import perceptron_xp as p"
PIPELINE_TEMPLATE = "make_pipeline(StandardScaler(with_mean=not hasattr(X, 'nnz')), {})"
PEERS_BY_MODEL = {
    "MarginPerceptron()": [
        PIPELINE_TEMPLATE.format("LogisticRegression()"),
        PIPELINE_TEMPLATE.format("SGDClassifier(random_state=0)"),
    ],
    "Perceptron(100)": ["Perceptron(max_iter=100, tol=None, shuffle=False)"],
}
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def time_in_subprocess(statement, data_path, setup="", timeout=None, **environment):
    """Time `statement` after importing scikit-learn, loading X and y, and `setup`."""
    script = SCRIPT_TEMPLATE.format(statement=statement, setup=setup)
    output = subprocess.check_output(
        [sys.executable, "-c", script, data_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | environment,
        timeout=timeout,
    )
    return float(output)


def time_fastest_peer(peers, data_path):
    """Return the minimum seconds. A peer times out 5 seconds after the best so far."""
    times = []
    for peer in peers:
        statement = f"{peer}.fit(X, y).predict(X)"
        timeout = 5 + min(times) if times else None
        with suppress(subprocess.TimeoutExpired):
            times.append(time_in_subprocess(statement, data_path, timeout=timeout))
    return min(times)


def load_datasets(tiny):
    """Yield (name, X, y) for `measure_first_calls`."""
    if tiny:
        yield "tiny", *workloads.make_linear_dataset(40, 5, 3)
        return
    for name in "iris", "wine", "digits":
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)
    if not settings.data:
        print("Skipped without --data: magic, letter, banking and fashion")
        return
    if (magic_path := settings.data / "mixed" / "magic.csv.gz").exists():
        fields = np.loadtxt(magic_path, str, delimiter=",", skiprows=1)
        yield "magic", fields[:, :-1].astype(float), fields[:, -1]
    else:
        print(f"Skipped because {magic_path} is missing: magic")
    yield "letter", *workloads.load_dense_dataset("letter", settings.data)
    yield "banking", *workloads.load_sparse_dataset("banking", settings.data)
    yield "fashion", *workloads.load_dense_dataset("fashion", settings.data)


def measure_first_calls(report, data_path, tiny):
    for name, X, y in load_datasets(tiny):
        joblib.dump((X, y), data_path)
        for model in PEERS_BY_MODEL if name == "letter" else ["MarginPerceptron()"]:
            statement = f"{IMPORT_STATEMENT}; p.{model}.fit(X, y).predict(X)"
            row = {"data": name, "model": model}
            with TemporaryDirectory() as cache_directory:
                for column in ("empty Numba cache", "second run"):
                    row[column] = time_in_subprocess(
                        statement, data_path, NUMBA_CACHE_DIR=cache_directory
                    )
            if not tiny:
                row["precompiled"] = time_in_subprocess(statement, data_path)
            row["scikit-learn"] = time_fastest_peer(PEERS_BY_MODEL[model], data_path)
            report.add_row("Seconds to fit and predict in a new process", row)


def measure_portable_engine(report, tiny):
    import torch

    title = "Fit time of the portable engine, relative to the cpu engine"
    cases = [
        (workload.name, workload.X, workload.y, workload.max_iter)
        for workload in workloads.load_workloads(settings.data, tiny)
    ]
    if settings.data and not tiny:
        cases += [(*table, 100) for table in workloads.load_uci_tables(settings.data)]
    columns = {
        f"{estimator_class.__name__}, {library}": (estimator_class, convert)
        for estimator_class in (Perceptron, MarginPerceptron)
        for library, convert in (("NumPy", np.asarray), ("PyTorch", torch.asarray))
    }
    for name, X, y, epochs in cases:
        if tiny or len(X) > 3000:
            row = {
                column: measure_slowdown(estimator_class, convert(X), y, epochs)
                for column, (estimator_class, convert) in columns.items()
            }
            report.add_row(title, {"data": name} | row)
    report.add_geometric_mean(title, *columns)


def measure_slowdown(estimator_class, X, y, epochs):
    options = {"max_iter": epochs} if estimator_class is Perceptron else {}
    (portable_seconds, portable_model), (cpu_seconds, cpu_model) = (
        time_best_call(lambda e=engine: estimator_class(engine=e, **options).fit(X, y))
        for engine in ("portable", "cpu")
    )
    if not np.array_equal(portable_model.mistakes_, cpu_model.mistakes_):
        raise SystemExit("The portable engine's model differs from the cpu engine's.")
    return portable_seconds / cpu_seconds


def measure_core_scaling(report, data_path, tiny):
    n_rows, n_features, n_classes = (60, 8, 6) if tiny else (90_000, 768, 1000)
    rng = np.random.default_rng(settings.seed)
    y = rng.permutation(n_rows) % n_classes
    centers = rng.standard_normal((n_classes, n_features), np.float32)
    joblib.dump(
        (0.16 * centers[y] + rng.standard_normal((n_rows, n_features), np.float32), y),
        data_path,
    )
    title = (
        f"Seconds for a warm fit of {n_rows:,} × {n_features}, {n_classes:,} classes"
    )
    setup = IMPORT_STATEMENT if tiny else f"{IMPORT_STATEMENT}; p.compile_kernels()"
    max_cores = 1 if tiny else joblib.cpu_count()
    for n_cores in [count for count in (1, 2, 16, 64) if count <= max_cores]:
        environment = dict.fromkeys(THREAD_VARIABLES, str(n_cores))
        row = {"cores": n_cores}
        for engine in ["auto"] if tiny else ["auto", "cpu", "portable"]:
            statement = f"p.MarginPerceptron(engine={engine!r}).fit(X, y)"
            row[engine] = time_in_subprocess(
                statement, data_path, f"{setup}; {statement}", **environment
            )
        report.add_row(title, row)


def run_suite(tiny):
    with (
        Report(settings.output, "first_call") as report,
        TemporaryDirectory() as directory,
    ):
        data_path = Path(directory, "data.joblib")
        measure_first_calls(report, data_path, tiny)
        measure_portable_engine(report, tiny)
        measure_core_scaling(report, data_path, tiny)
