"""Process time and memory of the CLI, against mlpack_perceptron, on Linux."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from .arguments import settings
from .report import Report

REQUIRED_DATASETS = ["fashion"]
REQUIRED_LIBRARIES = ["polars"]
CLI_COMMAND = [sys.executable, "-m", "perceptron_xp"]
IRIS_PATH = Path(__file__).parents[1] / "examples" / "iris.csv"
LAUNCHER_SCRIPT = """
import os, subprocess, sys, time
start = time.perf_counter()
with subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL) as process:
    _, status, usage = os.wait4(process.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)
sys.exit(bool(status))
"""


def convert_npz_to_csv(npz_path, csv_path):
    with np.load(npz_path) as file:
        np.savetxt(csv_path, np.column_stack([file["X"], file["y"]]), "%d", ",")


def write_generated_files(directory, n_rows):
    """Write text.csv, which has categorical columns, and rows.svm, a LIBSVM file."""
    import polars as pl

    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(6, n_rows)).round(3)
    codes = rng.integers(0, 20, (8, n_rows))
    categories = np.array([f"kind-{c}" for c in "abcdefghijklmnopqrst"])[codes]
    y = (numbers[0] + codes[0] / 10 > 1).astype(int)
    columns = {f"c{j}": column for j, column in enumerate([*numbers, *categories, y])}
    pl.DataFrame(columns).write_csv(directory / "text.csv")
    shape = n_rows // 5, 2**20
    X = sparse.random_array(shape, density=40 / 2**20, format="csr", rng=rng)
    dump_svmlight_file(
        X.sign(), y[: shape[0]], str(directory / "rows.svm"), zero_based=False
    )


def measure_command(name, command, n_runs):
    """Return the minimum time and maximum memory. Of several runs, one is a warm-up.

    A child inherits its parent's peak RSS, so a small launcher runs `command`.
    """
    launcher = [sys.executable, "-c", LAUNCHER_SCRIPT, *command]
    outputs = [subprocess.check_output(launcher).split() for _ in range(n_runs)]
    seconds, peak_megabytes = np.array(outputs[1:] or outputs, float).T.tolist()
    return {"command": name, "seconds": min(seconds), "peak MB": max(peak_megabytes)}


def measure_fashion_mnist(directory, n_runs):
    csv_path = directory / "x.csv"
    model_path, mlpack_model_path = directory / "a.bin", directory / "b.bin"
    convert_npz_to_csv(settings.data / "fashion.npz", csv_path)
    flags = ["-t", csv_path, "-n", "10", "-M"]
    yield measure_command("Fashion-MNIST", [*CLI_COMMAND, *flags, model_path], n_runs)
    if not shutil.which(settings.mlpack):
        print(f"Skipped because --mlpack is not an executable: {settings.mlpack}")
        return
    command = [settings.mlpack, *flags, mlpack_model_path]
    yield measure_command("Fashion-MNIST, mlpack", command, n_runs)
    if model_path.read_bytes() != mlpack_model_path.read_bytes():
        raise SystemExit("The Fashion-MNIST model file differs from mlpack's.")


def run_suite(tiny):
    n_rows, n_runs = (100, 1) if tiny else (1_000_000, 6)
    with (
        tempfile.TemporaryDirectory() as directory_name,
        Report(settings.output, "command_line") as report,
    ):
        directory, train = Path(directory_name), [*CLI_COMMAND, "--accurate", "-t"]
        write_generated_files(directory, n_rows)
        csv_name = f"{n_rows:,} rows, 6 numeric and 8 categorical columns"
        libsvm_name = f"LIBSVM, {n_rows // 5:,} rows of 40 entries"
        for name, command in {
            "`--help`": [*CLI_COMMAND, "--help"],
            "iris": [*CLI_COMMAND, "-t", IRIS_PATH],
            csv_name: [*train, directory / "text.csv"],
            libsvm_name: [*train, directory / "rows.svm"],
        }.items():
            report.add_row("Processes", measure_command(name, command, n_runs))
        if settings.data:
            report.add_rows("Processes", measure_fashion_mnist(directory, n_runs))
        else:
            print("Skipped without --data: fashion")
