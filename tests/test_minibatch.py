"""The mini-batch solver: its arithmetic on every backend, and its parameters."""

import pickle
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import make_moons
from sklearn.metrics import log_loss, roc_auc_score
from threadpoolctl import threadpool_info

from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron, load
from perceptron_xp._core import minibatch, minibatch_optimizer
from perceptron_xp._core.minibatch import QuantizedWeights
from perceptron_xp._core.scaling import Scaling
from perceptron_xp._core.weights import LinearModel
from perceptron_xp._engines import EnginePolicy
from perceptron_xp._engines.base import Targets, TrainingBatch
from perceptron_xp._engines.portable import minibatch as array_engine
from perceptron_xp._fitting import hidden_layer, solver_selection
from perceptron_xp._fitting import minibatch as trainer_module
from perceptron_xp._utils import parallel
from perceptron_xp._utils.array_api import to_host

from . import minibatch_reference as reference
from .cases import assert_same_bits


def make_clusters(n_rows, n_features, n_classes, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(n_rows) % n_classes
    centres = rng.normal(size=(n_classes, n_features)) * 2.5 / n_features**0.5
    return (centres[y] + rng.normal(size=(n_rows, n_features)) + 3).astype(dtype), y


def fit_minibatch(X, y, sample_weight=None, estimator=MarginPerceptron, **params):
    return estimator(solver="minibatch", **params).fit(X, y, sample_weight)


def get_parameters(model):
    return model._fitted_model.state.weights.model.parameters


def create_engine(backend, X, labels, n_classes, scaling=None):
    model = LinearModel(np.zeros((X.shape[1] + 1, n_classes), X.dtype), scaling)
    batch = TrainingBatch(backend.to_array(X), Targets(np.int32(labels), np.ones(1)))
    return EnginePolicy(backend.engine).create_batch_engine(batch, model, len(X))


def compute_update(engine, rows, codes, units, biases):
    to_device = engine.context.to_device
    fields = codes, np.reshape(units, (-1, 1)), np.reshape(biases, (-1, 1))
    weights = QuantizedWeights(*(to_device(np.float32(field)) for field in fields))
    sums, counts = engine.compute_update(to_device(rows), weights)
    return to_host(sums).tolist(), to_host(counts).tolist()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.long_if_slow(seed=[0])
def test_a_batch_update_equals_the_reference(backend, seed):
    rng = np.random.default_rng(seed)
    dtype = backend.dtypes[seed % len(backend.dtypes)]
    n_features, n_classes = [(5, 40), (130, 2), (1, 3), (16, 131), (127, 7), (33, 17)][
        seed
    ]
    X = (rng.integers(-600, 600, (140, n_features)) / 64).astype(dtype)  # with ties
    labels, rows = rng.integers(0, n_classes, 140), np.sort(rng.integers(0, 140, 135))
    shift, scale = rng.choice([0.5, 1, 0.3], (2, n_features)).astype(dtype)
    weights = rng.normal(size=(n_classes, n_features + 1)) * 10 ** -rng.uniform(0.5, 2)
    classes = [reference.quantize_class(row.tolist()) for row in weights]
    codes = [reference.encode_row(row, shift, scale) for row in X[rows]]
    sums, n_mistakes = reference.compute_update(codes, labels[rows].tolist(), classes)

    scaling = Scaling(np.arange(n_features), shift, scale)
    engine = create_engine(backend, X, labels, n_classes, scaling)
    fields = zip(*classes, strict=True)
    assert compute_update(engine, rows, *fields) == (sums, [n_mistakes, 0])
    gram = engine.compute_gram(engine.context.to_device(rows))
    np.testing.assert_array_equal(to_host(gram), np.transpose(codes) @ codes)


@pytest.mark.long_if_slow
def test_sums_of_the_largest_codes_are_exact(backend):
    """The sums are odd and above 2²⁴, so one float32 product would round them."""
    n_rows = 4201
    X = np.full((n_rows, 2), 1e9, np.float32)
    X[0, 0] = 1 / 16
    engine = create_engine(backend, X, np.zeros(n_rows), 3)
    rows = np.arange(n_rows)
    # Equal scores give each of three classes a share of 21.
    sums, _ = compute_update(engine, rows, np.zeros((3, 3)), [1] * 3, [0] * 3)
    total = 127 * (n_rows - 1) + 1
    assert [class_sums[0] for class_sums in sums] == [
        43 * total,
        -21 * total,
        -21 * total,
    ]
    gram = to_host(engine.compute_gram(engine.context.to_device(rows)))
    assert gram[0, 0] == 127**2 * (n_rows - 1) + 1


@pytest.mark.long_if_slow
@pytest.mark.parametrize("n_features", [1040, 2047])
def test_scores_of_the_largest_codes_are_exact(backend, n_features):
    """Class 1 leads by 1 in a sum just below 2²⁴, and a bias cancels the rest."""
    limit = minibatch.get_weight_limit(n_features)
    X = np.full((1, n_features), 1e9, np.float32)
    X[0, -1] = 1 / 16
    codes = np.full((2, n_features + 1), limit)
    codes[:, -1], codes[0, -2] = 0, limit - 1
    classes = [(row.tolist(), np.float32(8), np.float32(0)) for row in codes]
    row_codes = [127] * (n_features - 1) + [1, 16]
    assert 2**24 * 0.98 < codes[1] @ row_codes <= 2**24
    expected, _ = reference.compute_update([row_codes], [1], classes)
    assert expected[0][-2] == -11  # the share of a class that is 8 levels behind
    engine = create_engine(backend, X, [1], 2)
    assert (
        compute_update(engine, np.arange(1), *zip(*classes, strict=True))[0] == expected
    )


def test_the_integer_limits_leave_every_sum_exact():
    assert minibatch.MAX_CODE * minibatch.UPDATE_UNIT * minibatch.MAX_BATCH_SIZE < 2**31
    assert minibatch.MAX_CODE**2 * minibatch.SAMPLE_SIZE < 2**31
    assert minibatch.RAMP_LEVELS**2 * minibatch.MAX_CLASSES < 2**24
    assert minibatch.UPDATE_UNIT << minibatch.SHARE_BITS < 2**24
    n_rows = 10**9
    assert -(-n_rows // minibatch.count_steps(n_rows)) <= minibatch.MAX_BATCH_SIZE


@pytest.mark.parametrize(("n_rows", "n_classes"), [(70, 4), (20_000, 2)])
def test_a_fit_equals_the_reference(monkeypatch, n_rows, n_classes):
    recorded = defaultdict(list)

    def record_result(function, *args):
        recorded[function.__name__].append(result := function(*args))
        return result

    for name in ("draw_batches", "fit_preconditioner", "compute_step_rule"):
        spy = partial(record_result, getattr(trainer_module, name))
        monkeypatch.setattr(trainer_module, name, spy)
    X, y = make_clusters(n_rows, 3, n_classes, np.float64)
    model = fit_minibatch(X, y, max_iter=2)
    state = model._fitted_model.state
    shift, scale = state.weights.model.scaling.to_dense(3)
    [preconditioner], [step_rule] = (
        recorded["fit_preconditioner"],
        recorded["compute_step_rule"],
    )
    assert bool(step_rule.momentum) == (n_rows > 70)
    average, mistakes = reference.train_weights(
        [reference.encode_row(row, shift, scale) for row in X],
        y.tolist(),
        n_classes,
        np.concatenate(recorded["draw_batches"][-2:]),
        preconditioner.codes,
        *step_rule,
    )
    margin = (4 if n_classes == 2 else 2) * state.statistics.mean_squared_norm
    assert_same_bits(get_parameters(model), average.T * (margin * 16 / 15) + 0)
    assert (
        model.mistakes_.tolist() == np.reshape(mistakes, (2, -1)).sum(axis=1).tolist()
    )


@pytest.mark.parametrize(("width", "correlation"), [(2, 0), (40, 0.9), (301, 1)])
def test_the_preconditioner_inverts_the_second_moments(width, correlation):
    rng = np.random.default_rng(0)
    rows = (1 - correlation) * rng.normal(size=(500, width))
    codes = np.rint(16 * (rows + correlation * rng.normal(size=(500, 1))))
    result = minibatch_optimizer.fit_preconditioner(codes.T @ codes, 500, True)
    moments = codes.T @ codes / (500 * 16**2)
    moments += 0.5 * moments.diagonal().mean() * np.eye(width)
    eigenvalues = np.linalg.eigvals(result.codes * result.unit @ moments)
    np.testing.assert_allclose(eigenvalues, 1, atol=0.01)
    assert np.abs(result.codes).max() * 2**22 * width <= 2**53


def test_rounded_products_are_exact_in_the_worst_case():
    left = np.ones((2, 4095))
    left[:, ::3] = 1 - 2.0**-20
    expected = sum(int(value * 2**20) ** 2 for value in left[0]) / 2**40
    assert minibatch_optimizer._multiply_rounded(left, left.T)[0, 0] == expected


@pytest.mark.parametrize("n_rows", [1, 5, 64, 1000])
def test_batches_are_increasing_and_cover_every_row(n_rows):
    n_steps = minibatch.count_steps(n_rows)
    batches = minibatch.draw_batches(n_rows, n_steps, np.random.PCG64(0), n_steps)
    assert set(batches.flat) == set(range(n_rows))
    assert batches.size < n_rows + n_steps
    assert (np.diff(batches) >= 0).all()


def test_resampling_repeats_rows_in_proportion_to_their_weights():
    weights = np.random.default_rng(0).exponential(size=1000) ** 2
    counts = np.bincount(
        minibatch.resample_by_weight(weights, np.random.PCG64(0)), None, 1000
    )
    assert np.abs(counts - weights / weights.mean()).max() < 1


@pytest.mark.parametrize("variant", ["plain", "weighted", "hidden"])
@pytest.mark.long_if_slow
def test_every_backend_gives_the_same_bits(backend, monkeypatch, variant):
    monkeypatch.setattr(minibatch, "_MIN_STEPS_PER_EPOCH", 3)
    X, y = make_clusters(400, 6, 5, backend.dtypes[-1 if variant == "plain" else 0])
    params = {"max_iter": 2}
    if variant == "weighted":
        params |= {"sample_weight": np.arange(400) % 4, "fit_intercept": False}
    elif variant == "hidden":
        params |= {"estimator": HiddenLayerPerceptron, "n_hidden": 16}
    expected = fit_minibatch(X, y, **params)
    actual = fit_minibatch(backend.to_array(X), y, engine=backend.engine, **params)
    assert (actual.solver_, actual.engine_) == ("minibatch", backend.engine)
    assert_same_bits(get_parameters(actual), get_parameters(expected))
    assert actual.mistakes_.tolist() == expected.mistakes_.tolist()


@pytest.mark.long_if_slow
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_value_outside_the_sample_is_reported(backend, monkeypatch, value):
    monkeypatch.setattr(minibatch, "_MIN_STEPS_PER_EPOCH", 2)
    monkeypatch.setattr(trainer_module, "draw_sample", lambda *_: np.arange(50))
    X, y = make_clusters(100, 4, 3)
    X[77, 2] = value
    with pytest.raises(ValueError, match="row 77, column 2"):
        fit_minibatch(backend.to_array(X), y, engine=backend.engine)


def test_threads_blocks_and_storage_change_no_bit(monkeypatch, tmp_path):
    X, y = make_clusters(6000, 20, 90, np.float16)
    blas_settings = threadpool_info()
    expected = get_parameters(fit_minibatch(np.float32(X), y, max_iter=2))
    np.save(tmp_path / "X.npy", np.asfortranarray(X))
    monkeypatch.setattr(parallel, "MIN_OPERATIONS_PER_THREAD", 1)
    monkeypatch.setattr(parallel, "get_thread_count", lambda: 3)
    monkeypatch.setattr(array_engine, "_HOST_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(array_engine, "_MIN_BLOCK_ROWS", 17)
    monkeypatch.setattr(array_engine, "_MAX_SPARSE_DENSITY", 1)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_same_bits(get_parameters(fit_minibatch(mapped, y, max_iter=2)), expected)
    assert threadpool_info()[: len(blas_settings)] == blas_settings


def test_a_hidden_layer_gives_the_same_bits_by_blocks(monkeypatch):
    X, y = make_moons(1500, noise=0.15, random_state=0)
    params = {"estimator": HiddenLayerPerceptron, "n_hidden": 64, "max_iter": 3}
    expected = fit_minibatch(X, y, **params)
    assert expected.score(X, y) > 0.97
    monkeypatch.setattr(hidden_layer, "_MAX_OUTPUT_BYTES", 0)
    monkeypatch.setattr(hidden_layer, "_BLOCK_BYTES", 2000)
    assert_same_bits(
        get_parameters(fit_minibatch(X, y, **params)), get_parameters(expected)
    )


@pytest.fixture(scope="module")
def split():
    X, y = make_clusters(24_000, 24, 12)
    return X[:20_000], y[:20_000], X[20_000:], y[20_000:]


@pytest.mark.parametrize("is_sorted", [False, True])
def test_it_is_as_accurate_as_the_sequential_solver(split, is_sorted):
    X, y, *test = split
    order = y.argsort() if is_sorted else slice(None)
    expected = MarginPerceptron(solver="sequential").fit(X, y).score(*test)
    assert fit_minibatch(X[order], y[order]).score(*test) > expected - 0.005


def test_weights_shift_the_predictions(split):
    X, y, X_test, _ = split
    rates = [
        np.mean(fit_minibatch(X, y, **params).predict(X_test) == 0)
        for params in (
            {},
            {"class_weight": {0: 10}},
            {"sample_weight": 1 + 9 * (y == 0)},
        )
    ]
    assert rates[1] == rates[2] > 1.5 * rates[0]


def test_a_minority_class_is_ranked_well_and_not_overpredicted(split):
    X, y, X_test, y_test = split
    is_kept = (y > 0) | (np.arange(len(y)) % 8 == 0)
    models = [
        MarginPerceptron(solver=solver).fit(X[is_kept], y[is_kept] == 0)
        for solver in ("sequential", "minibatch")
    ]
    expected, actual = (
        roc_auc_score(y_test == 0, m.decision_function(X_test)) for m in models
    )
    assert actual > expected - 0.005
    assert models[1].predict(X[is_kept]).mean() < np.mean(y[is_kept] == 0)


def test_probabilities_are_calibrated(split):
    X, y, X_test, y_test = split
    expected, actual = (
        log_loss(
            y_test,
            MarginPerceptron(solver=solver, probability=True)
            .fit(X, y)
            .predict_proba(X_test),
        )
        for solver in ("sequential", "minibatch")
    )
    assert actual < expected + 0.01


def test_early_stopping_keeps_the_best_epoch(split, capsys):
    params = {"early_stopping": True, "n_iter_no_change": 2}
    model = fit_minibatch(*split[:2], max_iter=50, verbose=True, **params)
    best_epoch = model.validation_scores_.argmax() + 1
    assert model.n_iter_ == best_epoch + 2
    assert f"{model.n_iter_}/50" in capsys.readouterr().err
    shorter = fit_minibatch(*split[:2], max_iter=best_epoch, **params)
    assert_same_bits(get_parameters(model), get_parameters(shorter))


def test_training_continues_alike_after_a_save(split, tmp_path):
    X, y, *test = split
    model = fit_minibatch(X, y, max_iter=1, warm_start=True)
    accuracy = model.score(*test)
    model.save(tmp_path / "model.npz")
    copies = load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))
    for each in (model, *copies):
        assert each.solver_ == "minibatch"
        assert each.fit(X, y).score(*test) > accuracy - 0.003
        assert each.partial_fit(X[:2000], y[:2000]).solver_ == "sequential"
        assert each.score(*test) > accuracy - 0.005
        assert_same_bits(each.coef_, model.coef_)


def test_an_interrupt_leaves_the_model_and_the_blas_setting(split, monkeypatch):
    model, blas_settings = fit_minibatch(*split[:2], max_iter=1), threadpool_info()
    expected = model.coef_

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(
        trainer_module.MinibatchOptimizer, "apply_update", raise_interrupt
    )
    with pytest.raises(KeyboardInterrupt):
        model.fit(*split[:2])
    assert_same_bits(model.coef_, expected)
    assert threadpool_info() == blas_settings


@pytest.mark.parametrize(
    ("params", "convert", "reason"),
    [
        ({"margin": 0}, np.asarray, "margin above 0"),
        ({"average": False}, np.asarray, "average=True"),
        ({"standardize": False}, np.asarray, "standardize=True"),
        ({"shuffle": False}, np.asarray, "shuffle is False"),
        ({"update": lambda w, b, *_: (w, b)}, np.asarray, "custom update"),
        ({}, sparse.csr_array, "dense features"),
    ],
)
def test_an_unsupported_parameter_selects_the_sequential_solver(
    monkeypatch, params, convert, reason
):
    monkeypatch.setattr(solver_selection, "_is_minibatch_faster", lambda *_: True)
    X, y = make_clusters(60, 4, 3)
    assert MarginPerceptron(1).fit(X, y).solver_ == "minibatch"
    assert MarginPerceptron(1, **params).fit(convert(X), y).solver_ == "sequential"
    with pytest.raises(ValueError, match=f"solver='minibatch' .*{reason}"):
        fit_minibatch(convert(X), y, **params)


def test_auto_selects_by_shape_and_keeps_warm_starts_exact():
    X, y = make_clusters(50_000, 96, 900)
    assert MarginPerceptron(0).fit(X, y).solver_ == "minibatch"
    assert MarginPerceptron(0).fit(X, y % 3).solver_ == "sequential"
    assert MarginPerceptron(0).fit(X[:2000], y[:2000]).solver_ == "sequential"
    assert MarginPerceptron(0, warm_start=True).fit(X, y).solver_ == "sequential"
