"""`HiddenLayerPerceptron`: accuracy, streams, and identical results across backends."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.datasets import make_moons
from sklearn.metrics import log_loss

from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron, load
from perceptron_xp._fitting import hidden_layer
from perceptron_xp._preprocessing.hidden_layer import BIAS_INPUTS
from perceptron_xp._utils.array_api import get_array_context, to_host

from .cases import assert_same_bits


def make_xor_dataset(n_rows, n_features=2, seed=0):
    X = np.random.default_rng(seed).uniform(-1, 1, (n_rows, n_features))
    return X, (X[:, 0] > 0) ^ (X[:, 1] > 0)


X, Y = make_xor_dataset(1500, 4)
X_TEST, Y_TEST = make_xor_dataset(500, 4, seed=1)


def assert_same_scores(model, other, rows=X_TEST):
    assert_same_bits(model.decision_function(rows), other.decision_function(rows))


def test_learns_xor_and_two_moons():
    gate = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert HiddenLayerPerceptron().fit(*gate).score(*gate) == 1
    assert HiddenLayerPerceptron().fit(X, Y).score(X_TEST, Y_TEST) > 0.93
    rows, labels = make_moons(600, noise=0.1, random_state=0)
    model = HiddenLayerPerceptron().fit(rows[:300], labels[:300])
    assert model.score(rows[300:], labels[300:]) > 0.98


@pytest.mark.parametrize(("offset", "factor"), [(1.7e9, 100), (0, 1e-200), (0, 1e100)])
def test_accuracy_is_robust_to_scale_outliers_and_constant_columns(offset, factor):
    rows, test_rows = (
        np.c_[offset + factor * Z, 0 * Z, 0 * Z + 7] for Z in (X, X_TEST)
    )
    rows[0, 0] = offset + 1e12 * factor
    assert HiddenLayerPerceptron().fit(rows, Y).score(test_rows, Y_TEST) > 0.93


def test_scores_are_bit_identical_across_backends(backend):
    rows, y = X[:40].astype(backend.dtypes[-1]), Y[:40]
    expected = HiddenLayerPerceptron(8, max_iter=2).fit(rows, y)
    model = HiddenLayerPerceptron(8, max_iter=2, engine=backend.engine)
    backend_rows = backend.to_array(rows)
    scores = model.fit(backend_rows, y).decision_function(backend_rows)
    assert get_array_context(scores) == get_array_context(backend_rows)
    assert_same_bits(to_host(scores), expected.decision_function(rows))


def test_layer_products_are_exact_in_bfloat16():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(200, 1100)) + 9 * (np.arange(200) % 2)[:, None]
    layer = (
        HiddenLayerPerceptron(60, max_iter=1)
        .fit(rows, np.arange(200) % 2)
        ._fitted_model.state.hidden_layer
    )
    assert not (layer.weights.view(np.uint32) & 0xFFFF).any()
    for unit in layer.weights.T.astype(float):
        quantization_step = min(
            2.0**e for e in range(-30, 9) if (unit % 2.0 ** (e + 1)).any()
        )
        assert (
            abs(unit) @ np.r_[np.full(1100, 63), BIAS_INPUTS]
            < 2**24 * quantization_step
        )


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"probability": True}])
def test_recomputed_layer_outputs_give_same_model(monkeypatch, options):
    weights = np.arange(len(Y)) % 3
    expected = HiddenLayerPerceptron(64, max_iter=3, **options).fit(X, Y, weights)
    monkeypatch.setattr(hidden_layer, "_MAX_OUTPUT_BYTES", 0)
    monkeypatch.setattr(hidden_layer, "_BLOCK_BYTES", 20_000)
    assert_same_scores(
        HiddenLayerPerceptron(64, max_iter=3, **options).fit(X, Y, weights), expected
    )


def test_peak_memory_stays_within_budget(monkeypatch):
    rows, y = make_xor_dataset(40_000)
    model = HiddenLayerPerceptron(1024, max_iter=1)
    model.fit(rows, y).predict(rows)  # so that nothing is compiled below
    monkeypatch.setattr(hidden_layer, "_MAX_OUTPUT_BYTES", 2**20)
    monkeypatch.setattr(hidden_layer, "_BLOCK_BYTES", 2**20)
    tracemalloc.start()
    try:
        model.fit(rows, y).predict(rows)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.6 * 1024 * len(rows)


def test_restored_model_predicts_and_resumes_training(tmp_path):
    model = HiddenLayerPerceptron(64, max_iter=2, warm_start=True).fit(X, Y)
    model.save(tmp_path / "model.npz")
    uninterrupted = HiddenLayerPerceptron(64, max_iter=4).fit(X, Y)
    for restored in (load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))):
        assert type(restored) is HiddenLayerPerceptron
        assert_same_scores(restored, model)
        assert_same_scores(restored.fit(X, Y), uninterrupted)


def test_linear_only_attributes_and_formats_raise(tmp_path):
    model = HiddenLayerPerceptron(8).fit(X, Y)
    for name in ("coef_", "intercept_", "weights_", "sparse_coef_"):
        with pytest.raises(AttributeError, match="hidden layer"):
            getattr(model, name)
    with pytest.raises(ValueError, match="hidden layer"):
        model.save(tmp_path / "model.bin")
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match="MarginPerceptron"):
        HiddenLayerPerceptron.from_weights(np.eye(2), [0, 0], [0, 1])


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_non_finite_value_error_reports_row_and_column(invalid_value):
    rows = X.copy()
    rows[7, 2] = invalid_value
    with pytest.raises(ValueError, match="row 7, column 2"):
        HiddenLayerPerceptron(8).fit(rows, Y)
    with pytest.raises(ValueError, match="row 7, column 2"):
        HiddenLayerPerceptron(8).fit(X, Y).predict(rows)


def test_supports_probabilities_and_class_weights():
    model = HiddenLayerPerceptron(probability=True).fit(X, Y)
    assert log_loss(Y_TEST, model.predict_proba(X_TEST)) < 0.12
    noisy = Y ^ (np.arange(len(Y)) % 3 == 0)
    biased = HiddenLayerPerceptron(class_weight={True: 5, False: 1}).fit(X, noisy)
    assert biased.predict(X_TEST).mean() > 0.9


@pytest.mark.parametrize("batch_size", [1, 100, 500])
def test_partial_fit_fits_layer_for_any_batch_size(batch_size):
    model = HiddenLayerPerceptron(128, probability=batch_size > 1)
    for start in range(0, len(Y), batch_size):
        model.partial_fit(X[start : start + batch_size], Y[start : start + batch_size])
        if start == 100:
            model = pickle.loads(pickle.dumps(model))
    assert model.score(X_TEST, Y_TEST) > 0.85


def test_sparse_input_bypasses_layer():
    model, linear = (
        estimator_class().fit(csr_array(X), Y)
        for estimator_class in (HiddenLayerPerceptron, MarginPerceptron)
    )
    assert_same_bits(model.coef_, linear.coef_)
    dense = HiddenLayerPerceptron(8).fit(X, Y)
    assert_same_bits(dense.decision_function(csr_array(X)), dense.decision_function(X))


def test_raw_table_model_combines_hidden_units_and_text_features(tmp_path):
    rng = np.random.default_rng(0)
    rows, xor_labels = make_xor_dataset(2000)
    topic, filler = rng.integers(0, 2, 2000), rng.integers(0, 50, (2000, 4))
    text = [
        f"w{a} w{b} {('good', 'invalid_value')[t]}{c % 5} w{d}"
        for t, (a, b, c, d) in zip(topic, filler, strict=True)
    ]
    table = pd.DataFrame({"a": rows[:, 0], "b": np.where(rows[:, 1] > 0, "up", "down")})
    table["text"], table["nullable"] = (
        text,
        np.where(filler[:, 0] < 9, np.nan, filler[:, 1]),
    )
    y = 2 * topic + xor_labels
    HiddenLayerPerceptron().fit(table[:1500], y[:1500]).save(tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    assert model.score(table[1500:], y[1500:]) > 0.9
    assert model.predict(table[:1].to_dict("records")) == model.predict(table[:1])
    assert model.n_features_in_ == 4


@pytest.mark.parametrize("change", ["becomes_nonzero", "shrinks", "grows", "shifts"])
def test_partial_fit_adapts_to_column_distribution_change(change):
    rows = np.random.default_rng(0).normal(size=(6000, 4))
    y = rows[:, 0] + rows[:, 1] > 0
    if change == "becomes_nonzero":
        rows[:300, 0] = 0
    else:
        rows[1000:, 0] *= {"shrinks": 1e-3, "grows": 1e3}.get(change, 1)
        rows[1000:, 0] += 100 * (change == "shifts")
    model = HiddenLayerPerceptron(64)
    for start in range(0, 5000, 50):
        model.partial_fit(rows[start : start + 50], y[start : start + 50])
    assert model.score(rows[5000:], y[5000:]) > 0.93


def test_layer_is_fitted_despite_pickling_between_small_batches():
    model = HiddenLayerPerceptron(128)
    for start in range(0, len(Y), 100):
        model.partial_fit(X[start : start + 100], Y[start : start + 100])
        model = pickle.loads(pickle.dumps(model))
    assert model.score(X_TEST, Y_TEST) > 0.85


@pytest.mark.parametrize("missing_fraction", [0.005, 0.3])
def test_missing_value_sentinel_does_not_collapse_column_bins(missing_fraction):
    rows = X.copy()
    rows[np.random.default_rng(0).random(len(X)) < missing_fraction, 0] = -99_999
    assert HiddenLayerPerceptron().fit(rows, Y).score(X_TEST, Y_TEST) > 0.9


def test_accuracy_on_noisy_labels_is_close_to_linear_model():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(13_000, 20))
    y = rows[:, :5].sum(axis=1) / 2 + rng.logistic(size=len(rows)) > 0
    hidden_accuracy, linear_accuracy = (
        estimator_class().fit(rows[:3000], y[:3000]).score(rows[3000:], y[3000:])
        for estimator_class in (HiddenLayerPerceptron, MarginPerceptron)
    )
    assert hidden_accuracy > linear_accuracy - 0.02
