"""Validation of output paths, and writers for predictions, probabilities and plots."""

import csv
import io
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import BinaryIO

import numpy as np

from .. import _serialization
from .._fitted_model import FittedModel
from .._preprocessing.column_values import parse_number
from .._serialization import mlpack
from .._serialization.atomic_write import check_writable, open_atomic
from .._utils.array_api import HostArray, iter_row_blocks
from .._utils.labels import as_label_array
from .readers.mapped_arrays import write_armadillo

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".npy", ".parquet", ".bin")
_SUFFIXES_BY_FLAG = {
    "output_model_file": _serialization.SUFFIXES,
    "predictions_file": _TABLE_SUFFIXES,
    "probabilities_file": _TABLE_SUFFIXES,
    "plot_file": (".png", ".svg", ".pdf"),
}
_LIBRARY_BY_SUFFIX = {".parquet": "polars", ".onnx": "onnx"} | dict.fromkeys(
    _SUFFIXES_BY_FLAG["plot_file"], "matplotlib"
)


def check_output_paths(args: Namespace) -> None:
    """Raise before training if an output can't be written or overwrites an input."""
    paths: dict[str, Path] = {
        flag: path for flag, path in vars(args).items() if isinstance(path, Path)
    }
    for flag, suffixes in _SUFFIXES_BY_FLAG.items():
        if not (path := paths.get(flag)):
            continue
        for other in paths.keys() - {flag}:
            updates_model = (flag, other) == ("output_model_file", "input_model_file")
            if _is_same_file(path, paths[other]) and not updates_model:
                raise ValueError(f"--{flag} would overwrite {path}, the --{other}.")
        if (suffix := path.suffix.lower()) not in suffixes:
            raise ValueError(
                f"--{flag} must end in one of {', '.join(suffixes)}, but it is {path}."
            )
        check_writable(path)
        if suffix in _LIBRARY_BY_SUFFIX:
            import_module(_LIBRARY_BY_SUFFIX[suffix])


def _is_same_file(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()


def check_labels_writable(path: Path | None, classes: HostArray) -> None:
    """Raise unless the format of `path` can store the labels in `classes`."""
    if path and path.suffix.lower() == ".bin":
        mlpack.check_labels(classes, "Write the predictions as .csv")


def write_predictions(
    path: Path | None, classes: HostArray, class_indices: HostArray
) -> None:
    """Write `classes[class_indices]`, one per row, to `path` or standard output."""
    if path is None:
        _write_lines(sys.stdout.buffer, classes, class_indices, ",")
        return
    check_labels_writable(path, classes)
    suffix = path.suffix.lower()
    native_labels = _to_native_dtype(classes) if classes.dtype.kind in "OT" else classes
    with open_atomic(path) as file:
        if suffix == ".npy":
            np.save(file, native_labels[class_indices], allow_pickle=False)
        elif suffix == ".bin":
            write_armadillo(file, native_labels.astype(np.uint64)[class_indices, None])
        elif suffix == ".parquet":
            import polars as pl

            pl.Series("prediction", native_labels).gather(
                class_indices
            ).to_frame().write_parquet(file)
        else:
            _write_lines(
                file, classes, class_indices, "\t" if suffix == ".tsv" else ","
            )


def write_probabilities(
    path: Path, classes: HostArray, probabilities: HostArray
) -> None:
    """Write one column per class, named by its label if the format has names."""
    suffix, labels = path.suffix.lower(), classes.tolist()
    with open_atomic(path) as file:
        if suffix == ".npy":
            np.save(file, probabilities, allow_pickle=False)
            return
        if suffix == ".bin":
            write_armadillo(file, probabilities)
            return
        import polars as pl

        table = pl.from_numpy(
            probabilities, list(map(_format_label, labels)), orient="row"
        )
        if suffix == ".parquet":
            table.write_parquet(file)
            return
        delimiter = "\t" if suffix == ".tsv" else ","
        names = (_format_csv_line(label, delimiter)[:-1] for label in labels)
        file.write(delimiter.encode().join(names) + b"\n")
        file.flush()
        table.write_csv(file, include_header=False, separator=delimiter)


def _format_label(label: object) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def _to_native_dtype(labels: HostArray) -> HostArray:
    """Convert object or StringDType labels to a dtype that needs no pickling."""
    values = labels.tolist()
    native_labels = (
        np.array(values)
        if isinstance(values[0], str | bytes)
        else as_label_array(values)
    )
    if native_labels.dtype == object:
        raise ValueError("These labels are too large for 64 bits. Write a .csv file.")
    return native_labels


def _write_lines(
    file: BinaryIO, classes: HostArray, class_indices: HostArray, delimiter: str
) -> None:
    lines = np.array(
        [_format_csv_line(label, delimiter) for label in classes.tolist()], object
    )
    for rows in iter_row_blocks(len(class_indices), 1, max_elements=2**16):
        file.write(b"".join(lines[class_indices[rows]]))


def _format_csv_line(label: object, delimiter: str) -> bytes:
    """Format `label` as a CSV line that is safe to open in a spreadsheet."""
    text = _format_label(label)
    is_formula = (
        text.lstrip().startswith(("=", "+", "-", "@")) and parse_number(text) is None
    )
    if is_formula and text not in ("+", "-"):
        # Prevent formula injection: a spreadsheet displays this instead of running it.
        text = "'" + text
    # In many locales, spreadsheets split at semicolons regardless of the extension.
    needs_quotes = any(separator in text for separator in ";\t\r")
    line = io.StringIO()
    writer = csv.writer(
        line,
        delimiter=delimiter,
        lineterminator="\n",
        quoting=csv.QUOTE_ALL if needs_quotes else csv.QUOTE_MINIMAL,
    )
    writer.writerow([text])
    return line.getvalue().encode()


def write_plot(
    path: Path, fitted_model: FittedModel, rows: tuple[HostArray, HostArray] | None
) -> None:
    """Plot the decision boundary if possible, and otherwise the training curve.

    The boundary requires `rows`, an `(X, y)` pair with two features, and a model that
    did not record per-step losses.
    """
    from matplotlib.figure import Figure

    from .. import plot

    figure = Figure(layout="constrained")
    if rows and rows[0].shape[1] == 2 and fitted_model.history.losses is None:
        plot.decision_boundary(fitted_model, *rows, ax=figure.subplots())
    elif len(fitted_model.history.mistakes):
        plot.loss_curve(fitted_model, ax=figure.subplots())
    else:
        raise ValueError(
            "--plot_file has nothing to draw: the model has no training history, and "
            "a decision boundary requires labeled rows with two features."
        )
    with open_atomic(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
