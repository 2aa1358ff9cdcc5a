"""Seeded random problems, and checks that compare them with the reference loop."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest

from perceptron_xp import Perceptron, SignPerceptron
from perceptron_xp._core.sampling import EpochSchedule, RandomStream, get_fixed_shuffle
from perceptron_xp._fitting import incremental_fit
from perceptron_xp._utils.array_api import to_host

from . import reference

DISTRIBUTIONS = (
    "tenths",
    "gaussian",
    "binary",
    "duplicates",
    "tiny",
    "huge",
    "mixed",
    "sparse",
    "spiky",
)
FEATURE_COUNTS = (1, 2, 3, 5, 8, 15, 16, 17, 31, 33, 64, 65, 130, 257, 300)
CLASS_COUNTS = (2, 2, 2, 3, 3, 4, 5, 7, 10, 11, 13, 17, 26, 40)

ignore_convergence_warnings = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning"
)


def make_noisy_dataset(n_rows=40, n_features=5, n_classes=3, seed=0):
    """Return small integers, exact in every dtype, and non-separable labels."""
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 6, (n_rows, n_features)).astype(np.float64)
    y = np.argmax(
        (X - 2.5) @ rng.normal(size=(n_features, n_classes))
        + rng.normal(size=(n_rows, n_classes)),
        axis=1,
    )
    y[:n_classes], X[1] = np.arange(n_classes), X[0]
    return X, y


def assert_same_model(actual, expected):
    assert_same_bits(actual.coef_, to_host(expected.coef_))
    assert_same_bits(actual.intercept_, to_host(expected.intercept_))
    assert_same_bits(actual.weights_, to_host(expected.weights_))


def make_features(rng, kind, n, d, dtype):
    if kind == "binary":
        return (rng.random((n, d)) < 0.3).astype(dtype)
    X = (
        rng.normal(size=(n, d))
        if kind == "gaussian"
        else rng.integers(-3, 4, (n, d)) / 10
    )
    extreme = 1e60 if dtype == np.float64 else 1e14
    if kind == "duplicates":
        X = X[rng.integers(0, max(1, n // 8), n)]
    elif kind == "tiny":
        X /= extreme
    elif kind == "huge":
        X *= extreme
    elif kind == "mixed":
        X *= 10.0 ** rng.integers(-7, 8, d)
    elif kind == "sparse":
        X *= rng.random((n, d)) < 0.15
    elif kind == "spiky":
        for j in rng.integers(0, d, 2):
            X[:, j] = (rng.random(n) < 0.1) * rng.choice([1e6, -1e6, 1.3e6, 1e-3], n)
    return X.astype(dtype)


def assert_same_bits(actual, expected):
    actual, expected = to_host(actual), np.asarray(expected)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual.tobytes() == expected.tobytes()  # distinguishes 0.0 from -0.0


def make_epoch_orders(sampling, rows, epochs, seed):
    """Return the row indices that each epoch visits."""
    if sampling == "cyclic":
        return [rows] * epochs
    if sampling == "once":
        return [get_fixed_shuffle(rows, len(rows), seed)] * epochs
    schedule = EpochSchedule(sampling, rows, len(rows), RandomStream(seed))
    orders = []
    for _ in range(epochs):
        orders.append(schedule.get_next_orders(1, len(rows))[1][0])
        schedule.advance_epochs(1)
    return orders


@dataclass
class Case:
    X: np.ndarray
    y: np.ndarray
    sample_weight: np.ndarray | None
    weights: np.ndarray
    biases: np.ndarray
    options: dict

    @property
    def step_sizes(self):
        weights = (
            np.ones(len(self.y)) if self.sample_weight is None else self.sample_weight
        )
        return self.options["learning_rate"] * weights

    def get_epoch_orders(self, sampling, epochs):
        rows = np.flatnonzero(self.step_sizes)
        return make_epoch_orders(sampling, rows, epochs, self.options["random_state"])


def make_random_case(seed, dtype, max_rows=90, kind=None, k=None, d=None):
    rng = np.random.default_rng(seed)
    kind = kind or DISTRIBUTIONS[seed % len(DISTRIBUTIONS)]
    n = rng.integers(max_rows // 4 if seed % 5 else 1, max_rows + 1)
    d, k = d or rng.choice(FEATURE_COUNTS), k or rng.choice(CLASS_COUNTS)
    X = make_features(rng, kind, n, d, dtype)
    linear_labels = np.argmax(X @ rng.normal(size=(d, k)), axis=1)
    y = np.where(
        rng.random(n) < rng.choice([0, 0.2, 1]), rng.integers(0, k, n), linear_labels
    )
    sample_weight = None
    if rng.random() < 0.4:
        sample_weight = rng.choice([0, 0.1, 0.3, 1, 2.5], n)
        sample_weight[0] = 1
    fit_intercept = bool(rng.random() < 0.7)
    initial = rng.integers(-2, 3, (d + 1, k)) / 10 * (rng.random() < 0.3)
    initial[-1] *= fit_intercept
    initial = (initial + 0.0).astype(dtype)
    options = {
        "max_iter": int(rng.integers(1, 5)),
        "classes": np.arange(k),
        "learning_rate": float(rng.choice([1, 1, 0.1, 3])),
        "fit_intercept": fit_intercept,
        "shuffle": bool(rng.random() < 0.3),
        "random_state": seed,
    }
    return Case(X, y, sample_weight, initial[:-1], initial[-1], options)


def make_margin_case(seed, dtype, *args, **kwargs):
    """Return a `make_random_case` with a margin, standardisation, or both."""
    case = make_random_case(seed, dtype, *args, **kwargs)
    rng = np.random.default_rng([seed, 2])
    standardize = bool(rng.random() < 0.5)
    margin = float(rng.choice([0.01, 0.25, 1, 30, 0 if standardize else 2]))
    shuffle = "once" if rng.random() < 0.3 else case.options["shuffle"]
    case.options |= {"margin": margin, "standardize": standardize, "shuffle": shuffle}
    if standardize:  # zero initial weights are the same in raw and scaled units
        case.weights = np.zeros_like(case.weights)
        case.biases = np.zeros_like(case.biases)
        while is_on_text_threshold(case.X[case.step_sizes != 0]):
            case.X *= 31 / 32
    return case


def is_on_text_threshold(X):
    """Whether rounding error could decide if `X` is detected as normalised text."""
    _, squared_norm = reference.measure_word_columns(X.astype(np.longdouble))
    return np.isclose(squared_norm, reference.TEXT_SQUARED_NORM_RANGE, rtol=1e-4).any()


def check_training_statistics(case, model):
    """Check the model's statistics, and return the scaled `X` and absolute margin."""
    options, statistics, X = case.options, model._fitted_model.state.statistics, case.X
    if statistics is None:
        assert not options.get("margin")
        assert not options.get("standardize")
        return X, 0
    row_indices = np.flatnonzero(case.step_sizes)
    scaling = model._fitted_model.state.weights.model.scaling
    shift, scale = scaling.to_dense(X.shape[1]) if scaling else (0, 1)
    if options["standardize"]:
        expected = reference.compute_scaling(X[row_indices], options["fit_intercept"])
        labels = case.y[row_indices]
        is_negligible = reference.find_negligible_columns(X[row_indices], labels)
        expected[:, is_negligible] = [[0], [1]]
        np.testing.assert_allclose(scale, expected[1], rtol=1e-5)
        assert np.all(abs(shift - expected[0]) <= 1e-6 * abs(X).max(axis=0))
    X = (X - shift) * scale
    squares = np.sum(X[row_indices].astype(np.float64) ** 2, axis=1) + 1
    assert statistics.mean_squared_norm == pytest.approx(squares.mean(), rel=1e-4)
    sample_weights = case.step_sizes[row_indices] / options["learning_rate"]
    assert statistics.effective_sample_weight == pytest.approx(
        np.average(sample_weights, weights=sample_weights), rel=1e-6
    )
    step = options["learning_rate"] * statistics.effective_sample_weight
    return X, options["margin"] * step * statistics.mean_squared_norm


def check_multiclass(case, convert, engine):
    """Assert that training, averaging, scores and predictions match the reference."""
    options = case.options | {"init": lambda *_: (case.weights, case.biases)}
    sampling = {False: "cyclic", True: "shuffle", "once": "once"}[options["shuffle"]]
    X, average = convert(case.X), options["random_state"] % 3 == 0
    model = Perceptron(**options, average=average, engine=engine)
    model.fit(X, case.y, case.sample_weight)
    rows, margin = check_training_statistics(case, model)
    expected = reference.train_multiclass(
        rows,
        case.y,
        case.weights,
        case.biases,
        case.get_epoch_orders(sampling, options["max_iter"]),
        case.step_sizes,
        options["fit_intercept"],
        margin,
    )
    assert model.engine_ == engine
    assert model.mistakes_.tolist() == expected.mistakes
    assert model.converged_ == (expected.mistakes[-1] == 0)
    latest_model = model._fitted_model.state.weights.model
    assert_same_bits(latest_model.weights, expected.weights)
    assert_same_bits(latest_model.biases, expected.biases)

    weights, biases = to_host(model.weights_), to_host(model.biases_)
    if options.get("standardize"):
        prediction_model = model._fitted_model.state.weights.prediction_model
        weights, biases = prediction_model.weights, prediction_model.biases
    if average:
        size = np.abs(rows).max(axis=0) * case.step_sizes.max() + np.abs(case.weights.T)
        # The rounding error of a mean is proportional to the weights that it sums.
        size = size + np.maximum(abs(expected.weights), abs(expected.mean[:-1])).T
        tolerance = 1000 * float(np.finfo(case.X.dtype).eps)
        assert np.all(np.abs(weights - expected.mean[:-1]) <= tolerance * size.T)
        assert biases == pytest.approx(
            expected.mean[-1], rel=tolerance, abs=10 * tolerance
        )
    scores = reference.compute_scores(rows, weights, biases)
    np.testing.assert_array_equal(to_host(model.predict(X)), scores.argmax(axis=1))
    is_binary = scores.shape[1] == 2
    expected_scores = scores[:, 1] - scores[:, 0] if is_binary else scores
    assert_same_bits(model.decision_function(X), expected_scores)


def check_partial_fit(case, convert, engine):
    """Assert that each batch is one reference epoch, with the updated statistics."""
    rng, (n, d) = np.random.default_rng(case.options["random_state"]), case.X.shape
    weights = np.ones(n) if case.sample_weight is None else case.sample_weight
    batch_stops = sorted({n, *rng.integers(1, n + 1, 4)})
    options = case.options | {"shuffle": False, "engine": engine}
    model = Perceptron(**options, init=lambda *_: (case.weights, case.biases))
    initial, shift, scale = (case.weights, case.biases), 0, 1
    for rows in map(slice, [0, *batch_stops], batch_stops):
        with mock.patch.object(
            incremental_fit, "resolve_plan", wraps=incremental_fit.resolve_plan
        ) as spy:
            model.partial_fit(convert(case.X[rows]), case.y[rows], None, weights[rows])
        step_sizes = case.step_sizes.copy()
        if spy.called:
            targets = spy.call_args.args[0].get_targets()
            step_sizes[rows] = targets.get_step_sizes(slice(None))
        for i in np.flatnonzero(~np.isclose(step_sizes, case.step_sizes, atol=0)):
            # Only a spike's step size changes: it is divided by the spike's magnitude.
            divisor = case.step_sizes[i] / step_sizes[i]
            magnitudes = abs((case.X[i] - shift) * scale)
            assert divisor > 10
            assert np.isclose(magnitudes, divisor, rtol=1e-4).any()
        state = model._fitted_model.state
        latest_model, statistics = state.weights.model, state.statistics
        shift, scale = (
            latest_model.scaling.to_dense(d) if latest_model.scaling else (0, 1)
        )
        margin = 0
        if statistics:
            step = options["learning_rate"] * statistics.effective_sample_weight
            margin = options["margin"] * step * statistics.mean_squared_norm
        arguments = [range(n)[rows]], step_sizes, options["fit_intercept"], margin
        expected = reference.train_multiclass(
            (case.X - shift) * scale, case.y, *initial, *arguments
        )
        initial = expected.weights, expected.biases
        assert_same_bits(latest_model.weights, expected.weights)
        assert_same_bits(latest_model.biases, expected.biases)


def check_sign_perceptron(case, convert, engine):
    """Assert that `SignPerceptron` matches the reference, including its losses."""
    w, b = case.weights[:, 0], case.biases[0]
    sampling = ("cyclic", "shuffle", "random")[case.options["random_state"] % 3]
    options = case.options | {"init": lambda *_: (w, b), "shuffle": False}
    X = convert(case.X)
    model = SignPerceptron(
        **options, sampling=sampling, record_loss=True, engine=engine
    )
    model.fit(X, case.y, case.sample_weight)
    orders = case.get_epoch_orders(sampling, model.n_iter_)
    expected = reference.train_sign(
        case.X, 2 * case.y - 1, w, b, orders, case.step_sizes, options["fit_intercept"]
    )
    assert model.mistakes_.tolist() == expected.mistakes
    assert_same_bits(model.weights_, expected.weights)
    assert model.bias_ == expected.bias
    assert_same_bits(model.loss_curve_, expected.losses)
    weight_column = expected.weights[:, None]
    scores = reference.compute_scores(case.X, weight_column, expected.bias)[:, 0]
    np.testing.assert_array_equal(to_host(model.predict(X)), scores >= 0)
    if model.converged_:
        assert np.all(((2 * case.y - 1) * scores > 0)[case.step_sizes > 0])
    else:
        assert model.n_iter_ == options["max_iter"]
