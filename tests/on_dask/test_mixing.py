"""`MixingPerceptron` compared with a reference loop, and its estimator API."""

import pickle

import dask
import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from perceptron_xp import Perceptron, load
from perceptron_xp._dask import trainers
from perceptron_xp.distributed import MixingPerceptron

from .. import reference
from .support import (
    CHUNK_SIZES,
    assert_same_model,
    ignore_convergence_warnings,
    make_problem,
    make_sample_weights,
    to_dask_array,
)

pytestmark = ignore_convergence_warnings


def train_mixing_reference(X, y, step_sizes, sizes, n_rounds):
    """Return the final and averaged parameters, and the mistake count of each round."""
    parameters = np.zeros((X.shape[1] + 1, y.max() + 1))
    shards = np.split(np.arange(len(X)), np.cumsum(sizes)[:-1])
    shard_weights = [np.count_nonzero(step_sizes[rows]) for rows in shards]
    means, mistakes = [], []
    for _ in range(n_rounds):
        runs = [
            reference.train_multiclass(
                X, y, parameters[:-1], parameters[-1], [rows], step_sizes
            )
            for rows in shards
        ]
        shard_parameters = [np.vstack([run.weights, run.biases]) for run in runs]
        parameters = np.average(shard_parameters, axis=0, weights=shard_weights)
        means.append(
            np.average([run.mean for run in runs], axis=0, weights=shard_weights)
        )
        mistakes.append(sum(run.mistakes[0] for run in runs))
    return parameters, np.mean(means, axis=0), mistakes


@pytest.mark.parametrize("sizes", [CHUNK_SIZES, (6,) * 20])
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize("direct_bytes", [0, 2**20], ids=["tree", "direct"])
def test_matches_reference_loop(scheduler, sizes, average, direct_bytes, monkeypatch):
    monkeypatch.setattr(trainers, "DIRECT_BYTES", direct_bytes)
    (X, y), weights = make_problem(distribution="gaussian"), make_sample_weights()
    last, mean, mistakes = train_mixing_reference(X, y, weights, sizes, 4)
    model = MixingPerceptron(4, average=average).fit(
        to_dask_array(X, sizes), y, weights
    )
    assert model.mistakes_.tolist() == mistakes
    result = np.vstack([model.weights_, model.biases_])
    np.testing.assert_allclose(result, mean if average else last, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_model_is_independent_of_workers_engine_and_storage(client, dtype, monkeypatch):
    monkeypatch.setattr(trainers, "DIRECT_BYTES", 1000)  # direct and tree reduction
    X, y = make_problem(dtype=dtype)
    model = MixingPerceptron(4, average=True, shuffle=True, random_state=0)
    expected = clone(model).fit(to_dask_array(X, 6), y)
    assert expected.weights_.dtype == dtype
    for n_workers in (1, 3):
        with dask.config.set(scheduler="threads", num_workers=n_workers):
            assert_same_model(clone(model).fit(to_dask_array(X, 6), y), expected)
    model.set_params(engine="portable")
    lazy = to_dask_array(X, 6, 4).map_blocks(sparse.csr_array)
    assert_same_model(model.fit(lazy, to_dask_array(y, 50)), expected)
    reseeded = model.set_params(random_state=1).fit(lazy, y)
    assert not np.array_equal(reseeded.weights_, expected.weights_)


def test_single_shard_equals_perceptron():
    X, y = make_problem()
    options = {"average": True, "shuffle": True, "random_state": 0}
    expected = Perceptron(4, **options).fit(X, y)
    for features in (X, to_dask_array(X, -1)):
        assert_same_model(MixingPerceptron(4, **options).fit(features, y), expected)


def test_converges_on_separable_shards_sorted_by_class():
    X, y = make_problem(distribution="binary", noise=0)
    by_class = np.argsort(y)
    X, y = X[by_class], y[by_class]
    model = MixingPerceptron().fit(to_dask_array(X, 30), y)
    assert model.converged_
    assert model.score(to_dask_array(X), y) == 1


def test_early_stopping_keeps_best_round():
    X, y = make_problem()
    model = MixingPerceptron(early_stopping=True, random_state=0).fit(
        to_dask_array(X), y
    )
    best = int(np.argmax(model.validation_scores_)) + 1
    assert model.n_iter_ == best + model.n_iter_no_change
    shorter = clone(model).set_params(max_iter=best).fit(to_dask_array(X), y)
    np.testing.assert_array_equal(model.weights_, shorter.weights_)


def test_training_resumes_after_save_load_and_pickle(tmp_path):
    X, y = make_problem()
    model = MixingPerceptron(2, average=True, shuffle=True, random_state=0)
    uninterrupted = clone(model).set_params(max_iter=5).fit(to_dask_array(X), y)
    model.fit(to_dask_array(X), y).save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz")
    assert type(loaded) is MixingPerceptron
    assert loaded.get_params() == model.get_params()
    loaded.set_params(warm_start=True).fit(to_dask_array(X), y)
    loaded = pickle.loads(pickle.dumps(loaded)).partial_fit(to_dask_array(X), y)
    np.testing.assert_array_equal(loaded.weights_, uninterrupted.weights_)


def test_verbose_prints_progress(capsys):
    X, y = make_problem()
    model = MixingPerceptron(3, verbose=True).fit(to_dask_array(X), y)
    stderr = capsys.readouterr().err
    assert "3/3" in stderr
    assert f"mistakes={model.mistakes_[-1]}" in stderr


def test_margin_and_standardization_use_global_statistics(scheduler):
    X, y = make_problem()
    model = MixingPerceptron(3, standardize=True, margin=1).fit(
        to_dask_array(100 * X + 7), y
    )
    in_memory_model = Perceptron(0, standardize=True).fit(100 * X + 7, y)
    scaling = in_memory_model._fitted_model.state.weights.model.scaling
    rows = scaling.transform_rows(100 * X + 7)
    expected = MixingPerceptron(3, margin=1).fit(to_dask_array(rows), y)
    assert model.mistakes_.tolist() == expected.mistakes_.tolist()
    np.testing.assert_array_equal(
        model.decision_function(100 * X + 7), expected.decision_function(rows)
    )
