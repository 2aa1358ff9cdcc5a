"""Boundary cases of tiles, blocks and summation trees, sized for the interpreter."""

import numpy as np
import pytest

from perceptron_xp import Perceptron, SignPerceptron
from perceptron_xp._engines.cuda import training
from perceptron_xp._engines.cuda.kernels import scan
from perceptron_xp._engines.cuda.kernels.layout import BLOCK_SIZE, TILE_SIZE

from ..cases import (
    assert_same_bits,
    check_multiclass,
    ignore_convergence_warnings,
    make_random_case,
)
from ..test_margin import fit_with_the_largest_margin
from .helpers import assert_matches_cpu, make_clusters

pytestmark = ignore_convergence_warnings


@pytest.mark.parametrize("n_classes", [2, 5, 17, 70])
def test_later_tiles_are_corrected_for_earlier_mistakes(backend, n_classes):
    X, y = make_clusters(
        2 * TILE_SIZE.value + 5, 8, min(n_classes, 6), noise=0.1, dtype=np.float32
    )
    y = y * (n_classes - 1) // y.max()  # use every class group
    options = {"max_iter": 1, "classes": np.arange(n_classes), "init": "random"}
    assert_matches_cpu(backend.to_array(X), y, **options, random_state=0)


@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.long_if_slow
def test_epochs_that_span_several_blocks(backend, monkeypatch, is_cached):
    if not is_cached:
        monkeypatch.setattr(training, "WORKSPACE_BYTES", 0)
        monkeypatch.setattr(training, "_BLOCKS_PER_BATCH", 1)
    X, y = make_clusters(BLOCK_SIZE.value + 40, 8, 3, noise=0)
    y[[BLOCK_SIZE.value - 3, BLOCK_SIZE.value + 30]] ^= 1
    model, _ = assert_matches_cpu(backend.to_array(X), y % 3, max_iter=2, average=True)
    assert model.mistakes_.all()


def test_training_stops_at_an_epoch_without_mistakes_inside_a_block(backend):
    X, y = make_clusters(12, 4, 3, noise=0)
    model, _ = assert_matches_cpu(backend.to_array(X), y, max_iter=30, average=True)
    assert model.converged_
    assert model.n_iter_ < 30


def test_random_sampling_continues_after_an_epoch_without_mistakes(backend):
    X, y = make_clusters(4, 3, 2, noise=0.5, seed=5)
    options = {"sampling": "random", "record_loss": True, "random_state": 10}
    actual, expected = assert_matches_cpu(
        backend.to_array(X), y, estimator_class=SignPerceptron, max_iter=8, **options
    )
    assert 0 in actual.mistakes_[:-1]
    assert_same_bits(actual.loss_curve_, expected.loss_curve_)


@pytest.mark.parametrize("n_features", [1, 33, 256, 257, 700])
def test_summation_trees_of_every_depth(backend, n_features):
    case = make_random_case(3, np.float32, 6, "duplicates", 3, n_features)
    case.options["max_iter"] = 2
    check_multiclass(case, backend.to_array, "cuda")


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16"])
def test_other_dtypes_are_cast_on_load(backend, dtype):
    X, y = make_clusters(10, 4, 3, noise=0.2)
    assert_matches_cpu(backend.to_array(np.maximum(X, 0).astype(dtype)), y, max_iter=1)


@pytest.mark.parametrize(
    "make_view",
    [lambda X: X.T, lambda X: X[:, ::2], lambda X: X[:, 1:9], lambda X: X[::2]],
)
def test_strided_views_are_read_in_place(backend, make_view):
    X = make_view(backend.to_array(make_clusters(12, 12, 3, noise=0)[0]))
    assert_matches_cpu(X, np.arange(len(X)) % 3, max_iter=1)


@pytest.mark.parametrize("n_classes", [3, 40])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_is_reported(backend, n_classes, value):
    X, y = make_clusters(6, 4, 3, noise=0)
    options = {"classes": np.arange(n_classes), "init": "random", "random_state": 0}
    model = Perceptron(1, **options, engine="cuda").fit(backend.to_array(X), y)
    X[4, 2] = value
    for method in (lambda X: model.fit(X, y), model.predict, model.decision_function):
        with pytest.raises(ValueError, match="row 4, column 2"):
            method(backend.to_array(X))


@pytest.mark.long_if_slow
def test_cases_fail_without_the_near_tie_fallback(backend, monkeypatch):
    monkeypatch.setattr(training, "compute_scan_error_factors", lambda *_: (0.0, 0.0))

    def check_cases():
        for seed in range(20):
            case = make_random_case(seed, np.float64, 60, "tenths", 3, 3)
            case.options["fit_intercept"], case.biases = False, 0 * abs(case.biases)
            check_multiclass(case, backend.to_array, "cuda")

    with pytest.raises(AssertionError):
        check_cases()


def test_overflow_is_undetected_without_the_margin_term(backend, monkeypatch):
    if not backend.is_slow:
        pytest.skip("patching a device function doesn't affect a compiled kernel")
    monkeypatch.setattr(scan, "_compute_margin_term", lambda *_: 0.0)
    with (
        pytest.raises(pytest.fail.Exception),
        pytest.raises(ValueError, match="overflow"),
    ):
        fit_with_the_largest_margin(backend.to_array, "cuda")
