"""Memory-mapped arrays give the in-memory model, and are never copied whole."""

import tracemalloc

import numpy as np
import pytest
from sklearn.base import clone

from perceptron_xp import MarginPerceptron, Perceptron, SignPerceptron

from .backends import HOST_ENGINES
from .cases import assert_same_bits, make_features

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.parametrize("engine", HOST_ENGINES),
]

LAYOUTS = {
    "float64": lambda X: X,
    "float32": lambda X: X.astype(np.float32),
    "float16": lambda X: X.astype(np.float16),
    "uint8": lambda X: (X > 0).astype(np.uint8),
    "fortran": np.asfortranarray,
    "big-endian": lambda X: X.astype(">f8"),
}
MODELS = [
    Perceptron(3),
    Perceptron(3, average=True, shuffle=True, random_state=0),
    Perceptron(3, early_stopping=True, class_weight="balanced", random_state=0),
    MarginPerceptron(3),
    SignPerceptron(3, sampling="random", random_state=0),
]


def save_and_map(path, values):
    np.save(path, values)
    return np.load(path, mmap_mode="r")


def make_dataset():
    rng = np.random.default_rng(0)
    return make_features(rng, "tenths", 150, 19, np.float64), rng.integers(0, 2, 150)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_memmap_matches_in_memory_training(tmp_path, engine, model, layout):
    X, y = make_dataset()
    arrays = {"X": LAYOUTS[layout](X), "y": y, "weights": np.arange(150) % 4}
    mapped_arrays = [
        save_and_map(tmp_path / f"{name}.npy", array) for name, array in arrays.items()
    ]
    actual = clone(model).set_params(engine=engine).fit(*mapped_arrays)
    expected = clone(model).fit(*arrays.values())
    assert_same_bits(actual.weights_, expected.weights_)
    for method in ("predict", "decision_function"):
        result = getattr(actual, method)(mapped_arrays[0])
        assert type(result) is np.ndarray
        assert_same_bits(result, getattr(expected, method)(arrays["X"]))
    assert actual.score(*mapped_arrays) == expected.score(*arrays.values())


def test_nan_error_reports_its_position(tmp_path, engine):
    X, y = make_dataset()
    X[140, 7] = np.nan
    with pytest.raises(ValueError, match="NaN at row 140, column 7"):
        Perceptron(engine=engine).fit(save_and_map(tmp_path / "X.npy", X), y)


@pytest.fixture(scope="module", params=["<f4", ">f4", "<f2", "fortran"])
def large_dataset(request, tmp_path_factory):
    """A 256 MB memory-mapped X whose first feature determines the class, and y."""
    is_fortran = request.param == "fortran"
    dtype = np.dtype("f4" if is_fortran else request.param)
    path = tmp_path_factory.mktemp("mapped") / "X.npy"
    shape = (2**28 // (1024 * dtype.itemsize), 1024)
    X = np.lib.format.open_memmap(path, "w+", dtype, shape, fortran_order=is_fortran)
    y = np.arange(len(X)) % 2
    X[:, 0] = 6 * y - 3
    del X
    yield np.load(path, mmap_mode="r"), y
    path.unlink()


@pytest.mark.parametrize("shuffle", [pytest.param(False, marks=pytest.mark.long), True])
def test_memory_is_bounded(large_dataset, engine, shuffle):
    X, y = large_dataset
    model = Perceptron(2, shuffle=shuffle, engine=engine)
    model.fit(X[:64], y[:64]).predict(X[:64])  # compile before tracing
    tracemalloc.start()
    try:
        accuracy = model.fit(X, y).score(X, y)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert accuracy == 1
    assert peak < X.nbytes / 4
