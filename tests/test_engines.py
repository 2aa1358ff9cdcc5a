"""Every engine on every backend is bit-identical to the reference loop."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from perceptron_xp._engines.cpu import error_bounds

from .cases import (
    DISTRIBUTIONS,
    check_multiclass,
    check_sign_perceptron,
    ignore_convergence_warnings,
    make_random_case,
)

pytestmark = ignore_convergence_warnings


def generate_cases(backend, kind, **shape):
    first_seed = 1000 * DISTRIBUTIONS.index(kind)
    if backend.is_slow:
        # JAX compiles for each new shape, so slow backends get a few small cases.
        shape = {"max_rows": 24, "d": 5, "k": 3} | shape
    for dtype in backend.dtypes:
        for seed in range(first_seed, first_seed + (1 if backend.is_slow else 15)):
            yield make_random_case(
                seed + np.dtype(dtype).itemsize, dtype, kind=kind, **shape
            )


def generate_near_tie_cases(dtype, count):
    """Yield short rows of multiples of 0.1, where rounding often decides the class."""
    for seed in range(count):
        case = make_random_case(
            seed, dtype, 120, "tenths", k=2 + seed % 3, d=3 + seed % 4
        )
        case.sample_weight, case.options["max_iter"] = None, 4
        case.options["fit_intercept"], case.biases = False, 0 * abs(case.biases)
        yield case


@pytest.mark.long_if_slow
def test_near_ties_equal_the_reference(backend):
    for dtype in backend.dtypes:
        for case in generate_near_tie_cases(dtype, 1 if backend.is_slow else 20):
            check_multiclass(case, backend.to_array, backend.engine)


@pytest.mark.long_if_slow(kind=["tenths", "huge"])
@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_multiclass_equals_the_reference(backend, kind):
    for case in generate_cases(backend, kind):
        check_multiclass(case, backend.to_array, backend.engine)


@pytest.mark.long_if_slow(kind=["duplicates"])
@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_sign_perceptron_equals_the_reference(backend, kind):
    for case in generate_cases(backend, kind, k=2):
        check_sign_perceptron(case, backend.to_array, backend.engine)


@pytest.mark.parametrize("engine", ["cpu", "portable"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_sparse_input_gives_the_dense_model(kind, dtype, engine):
    for seed in range(8):
        case = make_random_case(seed, dtype, kind=kind)
        check_multiclass(case, csr_array, engine)
        check_sign_perceptron(
            make_random_case(seed, dtype, kind=kind, k=2), csr_array, engine
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_cases_fail_without_the_near_tie_fallback(monkeypatch, convert, dtype):
    """With a negligible error bound, only exact ties use the reference score."""
    monkeypatch.setattr(error_bounds, "compute_error_factor", lambda *_, **__: 1e-30)
    for name in ("compute_dense_error_factor", "compute_sparse_error_factor"):
        uncached = getattr(error_bounds, name).__wrapped__
        monkeypatch.setattr(error_bounds, name, uncached)

    def check_cases():
        for case in generate_near_tie_cases(dtype, 20):
            check_multiclass(case, convert, "cpu")

    with pytest.raises(AssertionError):
        check_cases()
