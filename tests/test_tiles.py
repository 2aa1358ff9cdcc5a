"""The cpu engine's model is independent of the tile dtype and the packing threads."""

import threading

import numpy as np
import pytest
from sklearn.base import clone

from benchmarks.workloads import make_linear_dataset
from perceptron_xp import Perceptron
from perceptron_xp._core import error_bounds as core_error_bounds
from perceptron_xp._engines.cpu import error_bounds
from perceptron_xp._engines.cpu.dense import dense_trainer, intrinsics, near_ties
from perceptron_xp._utils import parallel

from .cases import (
    DISTRIBUTIONS,
    Case,
    assert_same_model,
    check_multiclass,
    check_sign_perceptron,
    ignore_convergence_warnings,
    make_random_case,
)

pytestmark = ignore_convergence_warnings
UNLIMITED_BUDGET = near_ties.NearTieBudget(cost_per_tie=0.0, saving_per_tile=1.0)


@pytest.fixture
def int16_flags(monkeypatch):
    """The `is_int16` flag of each set of kernel weights that training creates."""
    flags, original = [], dense_trainer.create_kernel_weights

    def record_flag(*args, **kwargs):
        weights = original(*args, **kwargs)
        flags.append(weights.is_int16)
        return weights

    monkeypatch.setattr(dense_trainer, "create_kernel_weights", record_flag)
    return flags


def set_int16_budget(monkeypatch, budget):
    monkeypatch.setattr(dense_trainer, "estimate_int16_budget", lambda *_: budget)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (None, {False}),
        (UNLIMITED_BUDGET, {True}),
        (near_ties.NearTieBudget(cost_per_tie=0.3, saving_per_tile=0.0), {True, False}),
    ],
    ids=["float32", "int16", "int16 then float32"],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_tile_dtype_matches_the_reference(
    monkeypatch, int16_flags, budget, expected, dtype
):
    set_int16_budget(monkeypatch, budget)
    for seed in range(3 * len(DISTRIBUTIONS)):
        d = (16, 17, 31, 32, 47, 130, 600)[seed % 7]
        check_multiclass(make_random_case(seed, dtype, d=d), np.asarray, "cpu")
        check_sign_perceptron(
            make_random_case(seed, dtype, 40, d=d, k=2), np.asfortranarray, "cpu"
        )
    assert set(int16_flags) == expected


@pytest.mark.parametrize("max_copy_bytes", [0, 2**20], ids=["in blocks", "at once"])
@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_strided_x_matches_the_reference(monkeypatch, max_copy_bytes, cache_bytes):
    set_int16_budget(monkeypatch, None)
    monkeypatch.setattr(dense_trainer, "_MAX_COPY_BYTES", max_copy_bytes)
    monkeypatch.setattr(dense_trainer, "_SERIAL_PACK_ELEMENTS", 2**11)
    for module in (dense_trainer, near_ties):
        monkeypatch.setattr(module, "CPU_CACHE_BYTES", cache_bytes)
    for seed in range(16):
        case = make_random_case(seed, np.float64, d=(16, 17, 47, 130)[seed % 4])
        check_multiclass(case, np.asfortranarray, "cpu")
        check_multiclass(case, lambda X: X.repeat(2, axis=1)[:, ::2], "cpu")


def make_case_with_weights(X, y, initial_weights):
    k = initial_weights.shape[1]
    options = {"max_iter": 2, "classes": np.arange(k), "learning_rate": 2.0**-40}
    options |= {"fit_intercept": True, "shuffle": False, "random_state": 1}
    return Case(X, np.array(y), None, initial_weights, np.zeros(k), options)


def make_worst_rounding_case(k, d=64):
    """Each element rounds by almost half a step towards the lower-scoring class."""
    signs = np.resize([1.0, -1.0], d)
    x = 4000 - 0.49 * signs
    x[0] += 30  # x @ signs is then 30 after quantization, but -0.38 before
    x[-2:] = 0
    x[-2:] = np.sqrt((error_bounds.INT16_RANGE**2 - x @ x) / 2)  # quantization step 1
    initial_weights = np.zeros((d, k))
    initial_weights[:, 0], initial_weights[:, 1] = signs, -signs
    return make_case_with_weights(2**10 * x[None, :], [0], initial_weights)


@pytest.mark.parametrize("k", [2, 3])
def test_error_bound_covers_rounding_errors_of_one_sign(monkeypatch, k):
    set_int16_budget(monkeypatch, UNLIMITED_BUDGET)
    check_multiclass(make_worst_rounding_case(k), np.asarray, "cpu")


def test_worst_rounding_fails_with_a_third_of_the_bound(monkeypatch):
    set_int16_budget(monkeypatch, UNLIMITED_BUDGET)
    compute_factor = error_bounds.compute_quantization_error_factor
    monkeypatch.setattr(
        error_bounds,
        "compute_quantization_error_factor",
        lambda d: compute_factor(d) / 3,
    )
    uncached = error_bounds.compute_dense_error_factor.__wrapped__
    monkeypatch.setattr(error_bounds, "compute_dense_error_factor", uncached)
    with pytest.raises(AssertionError):
        check_multiclass(make_worst_rounding_case(2), np.asarray, "cpu")


@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("d", [16, error_bounds.INT16_MAX_FEATURES])
def test_largest_quantized_values_and_sums_do_not_overflow(monkeypatch, k, d):
    """Rows and weights are parallel, and lie along one axis or evenly along all."""
    set_int16_budget(monkeypatch, UNLIMITED_BUDGET)
    for direction in (np.eye(1, d)[0], np.ones(d)):
        X = 1e6 * np.outer([1, -1, 1, -1], direction)
        initial_weights = np.outer(direction, [1, -1, 0][:k])
        check_multiclass(
            make_case_with_weights(X, [0, 1, 1, 0], initial_weights), np.asarray, "cpu"
        )


@pytest.mark.skipif(
    not intrinsics.HAS_INT16_MULTIPLY_ADD, reason="int16 tiles are selected only on x86"
)
@pytest.mark.parametrize(("scale", "expected"), [(1, [True]), (1e-3, [True, False])])
def test_int16_tiles_fall_back_only_after_frequent_near_ties(
    int16_flags, scale, expected
):
    X, y = make_linear_dataset(3000, 60, 10, min_score_gap=0.2)
    Perceptron(20, engine="cpu").fit(X * scale, y)
    assert int16_flags == expected


@pytest.mark.parametrize("n_threads", [2, 4])
@pytest.mark.parametrize("cost_per_tie", [0.0, 0.05])
@pytest.mark.parametrize(
    "options", [{"max_iter": 3}, {"max_iter": 1}, {"max_iter": 3, "shuffle": True}]
)
def test_parallel_packing_does_not_change_the_model(
    monkeypatch, n_threads, cost_per_tie, options
):
    X, y = make_linear_dataset(2001, 40, 5, noise=0.1)
    model, threads = Perceptron(**options, random_state=0, engine="cpu"), []

    def create_thread(**kwargs):
        threads.append(threading.Thread(**kwargs))
        return threads[-1]

    set_int16_budget(monkeypatch, near_ties.NearTieBudget(cost_per_tie, 1e-9))
    monkeypatch.setattr(parallel, "get_thread_count", lambda: n_threads)
    monkeypatch.setattr(parallel, "Thread", create_thread)
    for module in (dense_trainer, parallel):
        monkeypatch.setattr(module, "MIN_OPERATIONS_PER_THREAD", 1000)
    monkeypatch.setattr(dense_trainer, "_PARALLEL_PACK_ELEMENTS", 2**16)
    monkeypatch.setattr(dense_trainer, "_OPERATIONS_PER_CALL", 500_000)
    for sample_weight in (None, np.arange(len(y)) % 5):
        expected = clone(model).set_params(engine="textbook").fit(X, y, sample_weight)
        assert_same_model(model.fit(X, y, sample_weight), expected)
    assert threads
    X[900, 7] = np.nan
    with pytest.raises(ValueError, match="NaN at row 900, column 7"):
        model.fit(X, y)


def test_error_bound_covers_an_underestimated_norm(monkeypatch):
    """In a float32 running sum, the first square absorbs all the others."""
    d = 2**22
    x = np.full(d, 0.99 * 2**-12, np.float32)
    x[0] = 1024
    x[1:] *= 1024
    underestimate = np.linalg.norm(x.astype(float)) / np.sqrt(np.cumsum(x * x)[-1])
    assert underestimate > 1.1
    compute_factor = error_bounds.compute_dense_error_factor.__wrapped__
    full_factor = compute_factor(d, x.dtype, False, False)
    for module in (core_error_bounds, error_bounds):
        monkeypatch.setattr(module, "compute_norm_growth", lambda *_: 1)
    assert full_factor >= underestimate**2 * compute_factor(d, x.dtype, False, False)
