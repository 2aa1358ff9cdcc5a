"""The effect and validation of each parameter, and exact resumption of training."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from perceptron_xp import Perceptron, SignPerceptron
from perceptron_xp._core import sampling as sampling_module
from perceptron_xp._core.sampling import RandomStream, make_validation_split
from perceptron_xp._engines import base
from perceptron_xp._engines.cpu import kernel_trainer
from perceptron_xp._engines.cpu.dense import dense_trainer
from perceptron_xp._utils.array_api import to_host

from . import reference
from .cases import (
    assert_same_bits,
    assert_same_model,
    ignore_convergence_warnings,
    make_epoch_orders,
    make_noisy_dataset,
)

pytestmark = ignore_convergence_warnings
X, y = make_noisy_dataset(60)
X = X / 10


@pytest.mark.parametrize("estimator_class", [Perceptron, SignPerceptron])
def test_warm_start_and_full_batches_resume_exactly(backend, estimator_class):
    rows, labels = backend.to_array(X[:20]), y[:20] % 2
    options = {"shuffle": True, "average": True, "random_state": 3, "init": "random"}
    options["engine"] = backend.engine
    uninterrupted = estimator_class(4, **options).fit(rows, labels)
    resumed = estimator_class(2, **options, warm_start=True).fit(rows, labels)
    assert_same_model(
        pickle.loads(pickle.dumps(resumed)).fit(rows, labels), uninterrupted
    )
    resumed.partial_fit(rows, labels).partial_fit(rows, labels)
    assert_same_model(resumed, uninterrupted)


def test_batches_of_any_size_equal_one_epoch(backend):
    model = Perceptron(average=True, classes=range(3), engine=backend.engine)
    for rows in np.split(np.arange(40), [1, 2, 19, 35]):
        model.partial_fit(backend.to_array(X[rows]), y[rows])
    uninterrupted = Perceptron(1, average=True, engine=backend.engine)
    assert_same_model(model, uninterrupted.fit(backend.to_array(X[:40]), y[:40]))


def test_warm_start_after_convergence_leaves_model_unchanged():
    rows, labels = np.eye(3), [0, 1, 2]
    model = Perceptron(10, average=True, warm_start=True).fit(rows, labels)
    assert model.fit(rows, labels).converged_
    assert_same_model(model, Perceptron(20, average=True).fit(rows, labels))


def test_unseeded_model_keeps_its_random_stream():
    model = Perceptron(2, shuffle=True, warm_start=True).fit(X, y).fit(X, y)
    seed = model._fitted_model.state.random_stream.seed
    assert_same_model(model, Perceptron(4, shuffle=True, random_state=seed).fit(X, y))
    assert (
        Perceptron(1, shuffle=True).fit(X, y)._fitted_model.state.random_stream.seed
        != seed
    )


@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState])
def test_random_state_accepts_generators(generator):
    models = [Perceptron(2, shuffle=True, random_state=generator(s)) for s in (0, 0, 1)]
    first, repeated, other = (model.fit(X, y) for model in models)
    assert_same_model(first, repeated)
    assert not np.array_equal(first.weights_, other.weights_)


def test_shuffles_are_uniform_permutations():
    orders = np.array(make_epoch_orders("shuffle", np.arange(3), 3000, seed=0))
    distinct, counts = np.unique(orders, axis=0, return_counts=True)
    assert (np.sort(distinct) == [0, 1, 2]).all()
    assert counts.tolist() == pytest.approx([500] * 6, abs=80)


def test_float32_average_is_accurate_over_many_visits():
    rows = np.tile(np.float32([[0.1], [0.7], [0.3], [0.7]]), (2500, 1))
    labels = np.tile([0, 1, 0, 1], 2500)
    labels[-3] = 0  # so that it never converges
    model = Perceptron(10_000, average=True).fit(rows, labels)
    assert model._fitted_model.state.weights.n_visits == 10**8
    # Repeat the run one epoch at a time, and sum each epoch's mean in float64.
    total, incremental = 0.0, Perceptron(classes=[0, 1])
    for _ in range(10_000):
        incremental.set_params(average=True).partial_fit(rows, labels)
        fitted_model = incremental._fitted_model
        weights = fitted_model.state.weights
        total += weights.model.parameters - weights.average_offset / weights.n_visits
        state = fitted_model.state._replace(weights=weights.with_averaging(False))
        incremental._fitted_model = replace(fitted_model, state=state)
    np.testing.assert_allclose(model.weights_, total[:-1] / 10_000, rtol=2e-7)


def test_non_convergence_warns():
    with pytest.warns(
        ConvergenceWarning, match="shuffle=True.*scale the.*average=True"
    ):
        model = Perceptron(np.int64(5)).fit(X, y)
    assert (model.converged_, model.n_iter_) == (False, 5)


@pytest.mark.filterwarnings("error")
def test_zero_epochs_return_initial_weights():
    model = Perceptron(0, init="random", random_state=0).fit(X, y)
    parameters = np.random.default_rng(0).random((6, 3))
    assert_same_bits(model.weights_, parameters[:5])
    assert_same_bits(model.biases_, parameters[5])
    assert (model.n_iter_, model.converged_) == (0, False)


def test_zero_weight_rows_are_skipped():
    rows, labels = [[1.0], [2.0], [2.0]], [0, 1, 0]
    model = Perceptron(average=True).fit(rows, labels, sample_weight=[1, 1, 0])
    assert model.converged_
    assert_same_model(model, Perceptron(average=True).fit(rows[:2], labels[:2]))
    before = model._fitted_model
    assert (
        model.partial_fit(rows, labels, sample_weight=[0, 0, 0])._fitted_model is before
    )


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "-1.0 at row 1"),
        ([1, 1, np.nan], "nan at row 2"),
        ([np.inf, 1, 1], "inf at row 0"),
        ([0, 0, 0], "Every row has weight zero"),
        ([1, 1], r"3 rows, but sample_weight has shape \(2,\)"),
        (["1", "1", "1"], "must hold numbers"),
    ],
)
def test_invalid_sample_weight_raises(weights, message):
    with pytest.raises(ValueError, match=message):
        Perceptron().fit(np.eye(3), [0, 1, 2], weights)


def test_class_weight_scales_step_size():
    def make_fit_method(**options):
        return Perceptron(3, learning_rate=0.3, **options).fit

    assert_same_model(
        make_fit_method(class_weight={1: 2.5})(X, y),
        make_fit_method()(X, y, np.where(y == 1, 2.5, 1)),
    )
    balanced = (len(y) / (3 * np.bincount(y)))[y]
    assert_same_model(
        make_fit_method(class_weight="balanced")(X, y),
        make_fit_method()(X, y, balanced),
    )
    with pytest.raises(ValueError, match=r"class_weight names \['1'\]"):
        make_fit_method(class_weight={"1": 2})(X, y)


def test_early_stopping_keeps_the_best_epoch(backend):
    rows = X.astype(backend.dtypes[-1])
    options = {"validation_fraction": 0.3, "n_iter_no_change": 2, "random_state": 1}
    model = Perceptron(early_stopping=True, **options, engine=backend.engine)
    scores = model.fit(backend.to_array(rows), y).validation_scores_
    best_epoch = scores.argmax() + 1
    assert model.n_iter_ == len(scores) == best_epoch + 2
    train_indices, validation_indices = make_validation_split(
        y, None, 0.3, RandomStream(1)
    )
    assert sorted([*train_indices, *validation_indices]) == list(range(60))
    assert np.bincount(y[validation_indices]) == pytest.approx(
        0.3 * np.bincount(y), abs=1.5
    )
    expected = Perceptron(best_epoch).fit(rows[train_indices], y[train_indices])
    assert_same_model(model, expected)
    assert scores.max() == expected.score(
        rows[validation_indices], y[validation_indices]
    )


@pytest.mark.parametrize("max_steps", [0, 1, 59, 60, 150])
def test_max_steps_counts_row_visits(max_steps):
    model = SignPerceptron(max_steps=max_steps, record_loss=True).fit(X, y % 2)
    order = [np.arange(max_steps) % 60]
    expected = reference.train_sign(X, 2 * (y % 2) - 1, np.zeros(5), 0, order)
    assert_same_bits(model.weights_, expected.weights)
    assert_same_bits(model.loss_curve_, expected.losses)


def test_random_sampling_converges_only_when_all_rows_are_correct():
    rows, labels = np.linspace(-1, 1, 30)[:, None], np.arange(30) >= 20
    n_unconverged_error_free_runs = 0
    for seed in range(20):
        model = SignPerceptron(sampling="random", random_state=seed).fit(rows, labels)
        assert model.converged_
        assert model.score(rows, labels) == 1
        n_unconverged_error_free_runs += 0 in model.mistakes_[:-1]
    assert n_unconverged_error_free_runs


def test_progress_bar_requires_verbose(capsys):
    Perceptron(7, verbose=True).fit(X, y)
    assert "7/7" in capsys.readouterr().err
    Perceptron(7).fit(X, y)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_iter", -1),
        ("max_iter", 2.5),
        ("max_iter", True),
        ("learning_rate", 0),
        ("learning_rate", np.nan),
        ("init", "ones"),
        ("init", lambda *_: (np.zeros((3, 5)), np.zeros(3))),
        ("init", lambda *_: (np.full((5, 3), np.nan), np.zeros(3))),
        ("update", "simple"),
        ("update", lambda weights, *_: weights),
        ("average", 10),
        ("shuffle", "no"),
        ("warm_start", "no"),
        ("class_weight", {0: -1}),
        ("class_weight", "even"),
        ("validation_fraction", 1),
        ("n_iter_no_change", 0),
        ("random_state", -1),
        ("engine", "gpu"),
    ],
)
def test_invalid_parameter_error_names_parameter(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        Perceptron(**{name: value}).fit(X, y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Perceptron(early_stopping=True), "early_stopping can't apply"),
        (Perceptron(class_weight="balanced"), "needs all the labels"),
        (Perceptron(update=print, engine="cpu"), "only engine='portable'"),
        (Perceptron(engine="cuda"), "engine='cuda' can't run here"),
        (SignPerceptron(shuffle=True, sampling="random"), "contradicts"),
    ],
)
def test_partial_fit_rejects_inapplicable_parameters(model, message):
    with pytest.raises(ValueError, match=message):
        model.partial_fit(X, y % 2)


def test_warm_start_with_early_stopping_keeps_best_weights(backend):
    rows, n_unimproved = backend.to_array(X.astype(backend.dtypes[-1])), 0
    for seed in range(2 if backend.is_slow else 8):
        options = {
            "early_stopping": True,
            "validation_fraction": 0.3,
            "warm_start": True,
        }
        model = Perceptron(3, **options, random_state=seed, engine=backend.engine)
        best_score, weights = (
            model.fit(rows, y).validation_scores_.max(),
            model.weights_,
        )
        if (
            model.set_params(max_iter=1).fit(rows, y).validation_scores_[0]
            <= best_score
        ):
            assert_same_bits(model.weights_, to_host(weights))
            n_unimproved += 1
        else:
            assert not np.array_equal(to_host(model.weights_), to_host(weights))
    assert n_unimproved


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"learning_rate": 1e-50}, None),
        ({}, 1e-50),
        ({"class_weight": {0: 1e-50, 1: 0}}, 1),
    ],
)
def test_step_sizes_that_round_to_zero_raise(backend, method, options, weights):
    model = Perceptron(**options, engine=backend.engine)
    with pytest.raises(ValueError, match="rounds to zero in float32"):
        getattr(model, method)(
            backend.to_array(X.astype(np.float32)), y % 2, sample_weight=weights
        )


def test_converged_refers_to_last_weights():
    points, labels = [[3, 3], [4, 3], [1, 1]], [1, 1, 0]
    model = Perceptron(average=True).fit(points, labels)
    assert (model.converged_, model.predict(points).tolist()) == (True, [1, 1, 1])
    assert "last weights" in Perceptron.converged_.__doc__


@pytest.mark.parametrize("name", ["coef_", "intercept_", "weights_"])
@pytest.mark.parametrize("estimator_class", [Perceptron, SignPerceptron])
def test_assigning_weights_error_suggests_from_weights(estimator_class, name):
    with pytest.raises(TypeError, match=f"{name} can't be assigned.*from_weights"):
        setattr(estimator_class(1).fit(X, y % 2), name, 0)


@pytest.mark.parametrize("sampling", ["shuffle", "random"])
@pytest.mark.parametrize("seconds", [0, 10], ids=["short_deadline", "long_deadline"])
def test_row_orders_are_independent_of_draw_size(monkeypatch, sampling, seconds):
    """Row orders consume the random stream sequentially, for any draw size."""
    (X, y), rows = make_noisy_dataset(50, n_classes=2), np.arange(1, 50)
    monkeypatch.setattr(sampling_module, "_VISITS_PER_DRAW", 400)
    for module in (base, kernel_trainer):
        monkeypatch.setattr(module, "SECONDS_PER_RUN", seconds)
    monkeypatch.setattr(dense_trainer, "_OPERATIONS_PER_CALL", 1)
    options = {"random_state": 4, "warm_start": True, "engine": "cpu"}
    model = SignPerceptron(30, sampling=sampling, **options)
    for _ in range(2):
        model.fit(X, y, np.arange(50) > 0)
    random_bits = np.random.PCG64([4, 1]).random_raw((60, len(rows)))
    shuffled = np.argsort(random_bits >> np.uint64(6), kind="stable")
    orders = rows[
        shuffled if sampling == "shuffle" else random_bits % np.uint64(len(rows))
    ]
    expected = reference.train_sign(X, 2 * y - 1, np.zeros(5), 0, orders)
    assert model.mistakes_.tolist() == expected.mistakes[30:]
    np.testing.assert_array_equal(model.weights_, expected.weights)
