"""`margin` and `standardize` are bit-identical to the reference on every engine."""

import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array

from perceptron_xp import Perceptron
from perceptron_xp._engines.cpu import error_bounds
from perceptron_xp._engines.cpu.dense import dense_trainer

from . import reference
from .cases import (
    DISTRIBUTIONS,
    assert_same_bits,
    assert_same_model,
    check_multiclass,
    ignore_convergence_warnings,
    make_margin_case,
    make_noisy_dataset,
)

pytestmark = ignore_convergence_warnings


@pytest.mark.long_if_slow(distribution=["gaussian", "mixed"])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_random_cases_match_reference(backend, distribution):
    shape = {"max_rows": 24, "d": 5, "k": 3} if backend.is_slow else {}
    for dtype in backend.dtypes:
        first_seed = 1000 * DISTRIBUTIONS.index(distribution) + np.dtype(dtype).itemsize
        for seed in range(first_seed, first_seed + (1 if backend.is_slow else 10)):
            case = make_margin_case(seed, dtype, kind=distribution, **shape)
            check_multiclass(case, backend.to_array, backend.engine)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_sparse_and_fortran_order_cases_match_reference(
    distribution, dtype, monkeypatch
):
    monkeypatch.setattr(dense_trainer, "_MAX_COPY_BYTES", 2**13)
    monkeypatch.setattr(dense_trainer, "_SERIAL_PACK_ELEMENTS", 2**11)
    for seed in range(8):
        for convert in (csr_array, np.asfortranarray):
            check_multiclass(
                make_margin_case(seed, dtype, kind=distribution), convert, "cpu"
            )


def fit_model_and_reference(X, y, initial, convert, engine, margin=1):
    """Run one epoch from `initial`. Return the model and the reference."""
    n_classes = initial.shape[1]
    options = {"classes": range(n_classes), "margin": margin, "engine": engine}
    model = Perceptron(1, init=lambda *_: (initial[:-1], initial[-1]), **options)
    model.fit(convert(X), y)
    absolute_margin = margin * model._fitted_model.state.statistics.mean_squared_norm
    initial = initial.astype(X.dtype)
    expected = reference.train_multiclass(
        X,
        y,
        initial[:-1],
        initial[-1],
        [range(len(X))],
        margin=absolute_margin,
    )
    return model, expected


@pytest.mark.parametrize(("true_class", "n_updates"), [(0, 0), (1, 1)])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_score_gap_equal_to_margin_is_a_tie(backend, n_classes, true_class, n_updates):
    initial = np.zeros((2, n_classes))
    initial[0, true_class], initial[1, 2:] = (
        2.5,
        -9,
    )  # 2 × 2.5 is ‖(2, 1)‖²
    X = np.array([[2]], backend.dtypes[-1])
    model, _ = fit_model_and_reference(
        X, [true_class], initial, backend.to_array, backend.engine
    )
    assert model.mistakes_.tolist() == [n_updates]


def get_converters(backend):
    return [backend.to_array, *[csr_array] * (backend.library == "numpy")]


def fit_with_the_largest_margin(convert, engine):
    """Fit a row whose score overflows only when the margin is subtracted from it."""
    X, initial = np.float32([[1e18]]), np.array([[0, -1e17], [0, 0]])
    margin = 0.9999 * float(np.finfo(np.float32).max) / 1e36
    options = {"classes": [0, 1], "margin": margin, "engine": engine}
    Perceptron(1, init=lambda *_: (initial[:1], initial[1]), **options).fit(
        convert(X), [1]
    )


def test_error_bound_includes_margin_term(backend):
    """Only overflow exposes the term: at a near-tie, the scores bound the margin."""
    for convert in get_converters(backend):
        with pytest.raises(ValueError, match="overflow"):
            fit_with_the_largest_margin(convert, backend.engine)


def test_overflow_is_undetected_without_margin_term(monkeypatch):
    monkeypatch.setattr(error_bounds, "compute_dense_margin_error", lambda *_: 0.0)
    with (
        pytest.raises(pytest.fail.Exception),
        pytest.raises(ValueError, match="overflow"),
    ):
        fit_with_the_largest_margin(np.asarray, "cpu")


def test_score_gaps_within_rounding_of_margin_match_reference(backend):
    for dtype, convert in itertools.product(backend.dtypes, get_converters(backend)):
        for X, y, initial in generate_near_margin_cases(
            dtype, 2 if backend.is_slow else 40
        ):
            model, expected = fit_model_and_reference(
                X, y, initial, convert, backend.engine
            )
            assert_same_bits(model.weights_, expected.weights)


def generate_near_margin_cases(dtype, n_cases):
    """Yield single rows whose score gap is within a few ULPs of the margin."""
    rng = np.random.default_rng(0)
    for _ in range(n_cases):
        x, n_classes = rng.normal(size=7).astype(dtype), rng.choice([2, 3, 40])
        initial = np.vstack([rng.normal(size=(7, n_classes)), np.full(n_classes, -99)])
        scores = x @ initial[:-1]
        score_gap = (x @ x + 1) * (1 + rng.integers(-4, 5) * np.finfo(dtype).eps)
        initial[-1, :2] = -scores[0], score_gap - scores[1]
        yield x[None, :], [1], initial


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_statistics_match_for_sparse_and_dense_input(backend, dtype):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(70, 35)) + 100) * (
        rng.random((70, 35)) < np.linspace(0, 1, 35)
    )
    X, y = X.astype(backend.dtypes[0 if dtype is np.float32 else -1]), np.arange(70) % 2
    weights = np.arange(70) % 7
    options = {"max_iter": 0, "standardize": True}
    expected = Perceptron(**options).fit(csr_array(X), y, weights)._fitted_model.state
    actual = (
        Perceptron(**options, engine=backend.engine)
        .fit(backend.to_array(X), y, weights)
        ._fitted_model.state
    )
    assert actual.statistics == expected.statistics
    for pair in zip(
        actual.weights.model.scaling, expected.weights.model.scaling, strict=True
    ):
        assert_same_bits(*pair)


ILL_SCALED_COLUMNS = {
    "tiny": lambda rng: rng.normal(size=(60, 5)) * 1e-170,
    "offset": lambda rng: np.float32(1.6e7 + rng.integers(0, 4, (60, 5))),
}


@pytest.mark.parametrize("columns", ILL_SCALED_COLUMNS)
def test_mean_squared_norm_is_computed_on_standardized_rows(backend, columns):
    X = ILL_SCALED_COLUMNS[columns](np.random.default_rng(0))
    X = X.astype(X.dtype if X.dtype in backend.dtypes else np.float32)
    for convert in get_converters(backend):
        model = Perceptron(0, margin=1, standardize=True, engine=backend.engine)
        state = model.fit(convert(X), np.arange(60) % 2)._fitted_model.state
        scaling = state.weights.model.scaling
        shift, scale = scaling.to_dense(5) if scaling else (0, 1)
        squared_norms = np.sum(((X - shift) * scale).astype(float) ** 2, axis=1) + 1
        assert state.statistics.mean_squared_norm == pytest.approx(
            squared_norms.mean(), rel=1e-5
        )


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_fitted_weights_are_in_raw_units(convert, n_classes, fit_intercept):
    X, y = make_noisy_dataset(n_classes=n_classes)
    X = X * [1e-3, 1, 1e3, 0, 7] * (X > [-1, -1, -1, -1, 3]) + [5, 0, -1e4, 3, 0]
    options = {"standardize": True, "average": True, "fit_intercept": fit_intercept}
    model = Perceptron(3, classes=[*range(n_classes)][::-1], **options).fit(
        convert(X), y
    )
    scores = np.squeeze(X @ model.coef_.T + model.intercept_)
    np.testing.assert_allclose(model.decision_function(X), scores, atol=1e-9)
    assert model.intercept_.any() == fit_intercept
    assert_same_model(model, Perceptron(**model.get_params()).fit(X, y))


def test_custom_initial_weights_are_in_raw_units():
    X, y = make_noisy_dataset()
    weights, biases = np.arange(15.0).reshape(5, 3), [1, 2, 3]
    model = Perceptron(0, standardize=True, init=lambda *_: (weights, biases)).fit(X, y)
    np.testing.assert_allclose(model.weights_, weights, atol=1e-12)
    np.testing.assert_allclose(model.decision_function(X), X @ weights + biases)


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_toggling_standardize_preserves_scores(convert):
    X, y = make_noisy_dataset()
    model = Perceptron(2, average=True, warm_start=True).fit(convert(X), y)
    expected_scores = model.decision_function(X)
    for standardize in (True, False):
        model.set_params(max_iter=0, standardize=standardize).fit(convert(X), y)
        np.testing.assert_allclose(
            model.decision_function(X), expected_scores, atol=1e-9
        )


@pytest.mark.parametrize("options", [{"margin": 1}, {"standardize": True}])
def test_non_finite_value_error_reports_row_and_column(backend, options):
    X, y = make_noisy_dataset(20)
    for invalid_value in (np.nan, np.inf):
        X[7, 2] = invalid_value
        with pytest.raises(ValueError, match="at row 7, column 2"):
            Perceptron(1, **options, engine=backend.engine).fit(backend.to_array(X), y)
