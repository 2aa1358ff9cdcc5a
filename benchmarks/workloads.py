"""Dataset generators and loaders, for the benchmarks and the tests."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn import datasets

MAX_ITER = {
    "iris": 1000,
    "digits": 1000,
    "sonar": 20_000,
    "letter": 50,
    "satellite": 200,
    "spam": 200,
    "fashion": 10,
    "separable": 50,
    "manyclass": 5,
    "wide": 3,
}
DEFAULT_WORKLOADS = tuple(name for name in MAX_ITER if name != "wide")
FILE_DATASETS = ("sonar", "letter", "satellite", "spam", "fashion")


@dataclass(frozen=True)
class Workload:
    """A dataset and the maximum number of epochs to train on it."""

    name: str
    X: np.ndarray
    y: np.ndarray
    max_iter: int

    @property
    def classes(self):
        """The labels in order of first appearance, which is mlpack's class order."""
        return self.y[np.sort(np.unique(self.y, return_index=True)[1])]

    @property
    def shape_label(self):
        return f"{self.X.shape[0]:,} × {self.X.shape[1]:,}, {len(self.classes):,}"


def make_linear_dataset(
    n_rows,
    n_features,
    n_classes,
    *,
    min_score_gap=0.0,
    noise=0.0,
    dtype=np.float64,
    seed=0,
):
    """Generate Gaussian rows, labelled by a random linear model.

    The model's scores have unit variance. Rows whose two highest scores differ by less
    than `min_score_gap` are dropped, and a fraction `noise` of the labels is resampled
    uniformly.
    """
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_features), dtype=dtype)
    weights = rng.standard_normal((n_features, n_classes), dtype=dtype)
    scores = X @ (weights / np.linalg.norm(weights, axis=0))
    y = scores.argmax(axis=1)
    if min_score_gap:
        top_scores = np.partition(scores, -2, axis=1)
        has_gap = top_scores[:, -1] - top_scores[:, -2] >= min_score_gap
        X, y = X[has_gap], y[has_gap]
    is_noisy = rng.random(len(y)) < noise
    return X, np.where(is_noisy, rng.integers(0, n_classes, len(y)), y)


def make_embedding_split(n_rows, n_features, n_classes, seed=0):
    """Generate float32 X, y, X_test and y_test that resemble embeddings.

    Classes are overlapping Gaussian clusters, and all features are correlated.
    """
    rng, n_test_rows = np.random.default_rng(seed), min(10_000, n_rows)
    y = rng.permutation(n_rows + n_test_rows) % n_classes
    separation = (1 + 0.5 * np.log(n_classes)) / np.sqrt(n_features)
    centres = separation * rng.normal(size=(n_classes, n_features))
    mixing = rng.normal(size=(n_features, n_features)) * 0.5 / np.sqrt(n_features)
    X = rng.standard_normal((len(y), n_features), np.float32)
    X += centres.astype(np.float32)[y]
    X = X @ (np.eye(n_features) + mixing).astype(np.float32)
    return X[:n_rows], y[:n_rows], X[n_rows:], y[n_rows:]


def with_outlier_feature(X, fraction, seed=0):
    """Copy `X`, with column 3 about 1e6 in `fraction` of the rows and 0 in the rest."""
    rng, X = np.random.default_rng(seed), X.copy()
    X[:, 3] = (rng.random(len(X)) < fraction) * rng.uniform(5e5, 1.5e6, len(X))
    return X


def make_ngram_dataset(
    n_rows=20_000, n_features=18_000_000, entries_per_row=13, n_classes=1000, seed=0
):
    """Generate CSR rows with 3 class-specific features each; the rest are random."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_rows) % n_classes
    columns = rng.integers(0, n_features, (n_rows, entries_per_row))
    class_features = rng.integers(0, n_features, (n_classes, 20))
    columns[:, :3] = class_features[y[:, None], rng.integers(0, 20, (n_rows, 3))]
    coordinates = np.arange(n_rows).repeat(entries_per_row), columns.ravel()
    values = np.ones(n_rows * entries_per_row)
    return sparse.csr_array((values, coordinates), (n_rows, n_features)), y


def get_available_names(data_directory, names=DEFAULT_WORKLOADS):
    """Return the `names` that can be loaded, and print the others."""
    if data_directory is not None:
        return list(names)
    if missing := [name for name in names if name in FILE_DATASETS]:
        print(f"Skipped without --data: {', '.join(missing)}")
    return [name for name in names if name not in FILE_DATASETS]


def load_dense_dataset(name, data_directory, suffix=""):
    """Load `X` and `y` from `name`.npz. `suffix="_test"` selects the test split."""
    with np.load(Path(data_directory) / f"{name}.npz") as file:
        X, y = file[f"X{suffix}"].astype(np.float64), file[f"y{suffix}"]
    return (X / 255 if name == "fashion" else X), y


def load_sparse_dataset(name, data_directory, suffix=""):
    """Like `load_dense_dataset`, for a file that stores `X` as CSR arrays."""
    with np.load(Path(data_directory) / f"{name}.npz") as file:
        *csr_arrays, shape = (
            file[f"X{suffix}_{key}"] for key in ("data", "indices", "indptr", "shape")
        )
        return sparse.csr_array(tuple(csr_arrays), tuple(shape)), file[f"y{suffix}"]


def load_train_test_split(path):
    """Load `X`, `y`, `X_test` and `y_test` from an .npz file, unconverted."""
    with np.load(path) as file:
        return [file[name] for name in ("X", "y", "X_test", "y_test")]


def load_workload(name, data_directory=None):
    """Load or generate the workload `name`, a key of `MAX_ITER`."""
    if name in FILE_DATASETS:
        X, y = load_dense_dataset(name, data_directory)
    elif name == "separable":
        X, y = make_linear_dataset(200_000, 100, 10, min_score_gap=0.05)
    elif name == "manyclass":
        X, y = make_linear_dataset(20_000, 512, 100, noise=0.1)
    elif name == "wide":
        X, y = make_linear_dataset(200_000, 2048, 1000, noise=0.1, dtype=np.float32)
    else:
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    if y.dtype.kind not in "iu":
        y = np.unique(y, return_inverse=True)[1]
    return Workload(name, np.ascontiguousarray(X), y.astype(np.int64), MAX_ITER[name])


def load_workloads(data_directory, tiny, names=DEFAULT_WORKLOADS):
    """Yield each available workload in `names`, or one minimal workload if `tiny`."""
    if tiny:
        yield Workload("tiny", *make_linear_dataset(40, 5, 3, noise=0.1), 2)
        return
    for name in get_available_names(data_directory, names):
        yield load_workload(name, data_directory)


def load_unscaled_tables(data_directory):
    """Yield (name, X, y) for four scikit-learn datasets and the numeric data files."""
    for name in ("iris", "wine", "breast_cancer", "digits"):
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)
    if data_directory is None:
        return
    for name in ("sonar", "spam", "satellite", "letter"):
        X, y = load_dense_dataset(name, data_directory)
        yield name, X, np.unique(y, return_inverse=True)[1]
    yield from load_uci_tables(data_directory)


def load_uci_tables(data_directory):
    """Yield (name, X, y) for each all-numeric table in the subdirectory "uci"."""
    for path in sorted(Path(data_directory, "uci").glob("*")):
        try:
            values = np.loadtxt(path, delimiter=",")
        except ValueError:
            print(f"Skipped because it has non-numeric values: {path.name}")
        else:
            X = np.ascontiguousarray(values[:, :-1])
            yield path.stem, X, values[:, -1].astype(int)


def load_csv_tables(data_directory, subdirectory):
    """Yield (name, X, y), with text one-hot encoded and missing values imputed."""
    import pandas as pd

    uci_options = {"sep": r",|\s+", "engine": "python", "header": None}
    options = uci_options if subdirectory == "uci" else {}
    for path in sorted(Path(data_directory, subdirectory).glob("*")):
        table = pd.read_csv(path, na_values="?", **options)
        if path.suffix == ".data":  # the first column is an ID
            table = table.iloc[:, 1:]
        X = pd.get_dummies(table.iloc[:, :-1]).astype(float)
        y = np.unique(table.iloc[:, -1].astype(str), return_inverse=True)[1]
        X = np.ascontiguousarray(X.fillna(X.mean()).fillna(0))
        yield path.name.partition(".")[0], X, y
