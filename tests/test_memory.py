"""Calls stay within the memory limits in docs/backends.md."""

import tracemalloc

import numpy as np
import pytest
from scipy.sparse import csr_array

from benchmarks.workloads import make_linear_dataset
from perceptron_xp import MarginPerceptron, Perceptron
from perceptron_xp._engines.cpu.dense import dense_trainer

from .cases import assert_same_model, ignore_convergence_warnings
from .processes import requires_linux, run_in_subprocess

pytestmark = ignore_convergence_warnings


def measure_peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("n", "d", "k"), [(400_000, 5, 3), (40_000, 200, 50)])
@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_fit_and_predict_stay_within_the_memory_limits(n, d, k, dtype):
    X, y = make_linear_dataset(n, d, k)
    X, model = abs(X * 9).astype(dtype), Perceptron(2, engine="cpu")
    model.fit(X, y).predict(X[:5])  # compile before tracing
    # Two fits, because the first one's tiles must be freed as soon as it ends.
    assert (
        measure_peak_bytes(lambda: model.fit(X, y).fit(X, y)) < 4 * n * (d + 24) + 4e6
    )
    assert measure_peak_bytes(lambda: model.predict(X)) < 16 * n + 2e6


def test_large_fortran_array_is_copied_in_blocks(monkeypatch):
    monkeypatch.setattr(dense_trainer, "_MAX_COPY_BYTES", 2**20)
    X, y = make_linear_dataset(20_000, 200, 5, noise=0.5)
    X_fortran, model = np.asfortranarray(X), Perceptron(4, engine="cpu")
    assert_same_model(model.fit(X_fortran, y), Perceptron(4, engine="cpu").fit(X, y))
    assert (
        measure_peak_bytes(lambda: model.fit(X_fortran, y))
        < 4 * len(X) * (200 + 24) + 4e6
    )


@requires_linux
def test_oversized_model_is_rejected_before_allocation():
    """Either model would take more than 16 GB."""
    code = """
    import resource
    Perceptron().fit([[0], [1]], [0, 1])
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, resource.RLIM_INFINITY))
    for n, d, k in (200_000, 10_000, 200_000), (1000, 3_000_000, 1000):
        try:
            Perceptron().fit(np.broadcast_to(1.0, (n, d)), np.arange(n) % k)
        except ValueError as error:
            print("the limits are" in str(error))
    """
    assert run_in_subprocess(code).split() == ["True", "True"]


def test_one_long_string_label_does_not_inflate_memory():
    n = 200_000
    X, y = np.ones((n, 2)), ["a", "b"] * (n // 2 - 1) + ["a", "c" * 1000]
    model = Perceptron(1, engine="cpu").fit(X, y)
    model.predict(X[:5])
    assert measure_peak_bytes(lambda: model.fit(X, y).score(X, y)) < 4 * n * (2 + 24)
    assert measure_peak_bytes(lambda: model.predict(X)) < 16 * n + 2e6


def test_memory_for_wide_rows_is_proportional_to_the_model():
    X = np.random.default_rng(0).standard_normal((4, 4_000_000), np.float32)
    y, model_bytes = [0, 1, 0, 1], 2 * X[0].nbytes
    Perceptron(1, engine="cpu").fit(X[:, :9], y).predict(X[:1, :9])
    model = Perceptron(2, engine="cpu").fit(X, y)
    assert measure_peak_bytes(lambda: model.predict(X[:1])) < 4 * model_bytes
    assert model.predict(X).tolist() == y
    assert_same_model(model, Perceptron(2, engine="portable").fit(X, y))
    early_stopping_model = Perceptron(
        3, early_stopping=True, validation_fraction=0.5, random_state=0, engine="cpu"
    )
    assert measure_peak_bytes(lambda: early_stopping_model.fit(X, y)) < 11 * model_bytes


@pytest.mark.parametrize("method", ["predict", "decision_function"])
def test_inference_allocates_little_beyond_its_result(method):
    model = Perceptron(engine="cpu").fit(np.float32([[0], [1]]), np.int8([3, 7]))
    X, call = np.tile(np.float32([[0], [1]]), (5 * 10**6, 1)), getattr(model, method)
    expected = np.tile(call(X[:2]), 5 * 10**6)
    assert measure_peak_bytes(lambda: call(X)) < expected.nbytes + 1e7
    np.testing.assert_array_equal(call(X), expected, strict=True)
    X[-3] = np.nan
    with pytest.raises(ValueError, match="NaN at row 9999997"):
        call(X)


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_standardising_makes_no_copy_of_x(convert):
    X, y = make_linear_dataset(40_000, 200, 5)
    X, model = convert(X + 3), MarginPerceptron(2, engine="cpu")
    model.fit(X, y).predict(X[:99])
    # Checking that sparse indices are sorted takes one byte per entry.
    is_sparse = convert is csr_array
    assert measure_peak_bytes(lambda: model.fit(X, y)) < 4 * len(y) * (200 + 24) + 4e6
    assert (
        measure_peak_bytes(lambda: model.predict(X))
        < len(y) * (16 + 200 * is_sparse) + 2e6
    )
