"""Data transfer, task cleanup and worker failure on a distributed cluster."""

import os
import pickle
import signal
import time

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import wait
from sklearn.base import clone

from perceptron_xp import Perceptron
from perceptron_xp.distributed import MixingPerceptron

from .support import (
    assert_same_model,
    ignore_convergence_warnings,
    make_problem,
    start_local_cluster,
    to_dask_array,
)

pytestmark = ignore_convergence_warnings
parametrize_estimators = pytest.mark.parametrize(
    "estimator_class", [Perceptron, MixingPerceptron]
)


def wait_until(predicate):
    """Poll `predicate`, and return whether it was true within a 60-second timeout."""
    for _ in range(1200):
        if predicate():
            return True
        time.sleep(0.05)
    return False


def make_crashing_loader(counter_directory):
    """Return a chunk loader that kills its worker process once, in the third epoch."""
    test_pid = os.getpid()

    def load_chunk(chunk, block_id):
        if block_id == (2, 0):
            load_count = len(list(counter_directory.iterdir()))
            (counter_directory / str(load_count)).touch()
            if load_count == 2 and os.getpid() != test_pid:
                os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    return load_chunk


@parametrize_estimators
def test_killed_worker_does_not_change_model(estimator_class, tmp_path, small_windows):
    X, y = make_problem()
    model = estimator_class(5, average=True, shuffle=True, random_state=0)
    expected = clone(model).fit(to_dask_array(X, 20), y)
    lazy_X = to_dask_array(X, 20).map_blocks(make_crashing_loader(tmp_path), meta=X[:0])
    with start_local_cluster() as client, client.as_current():
        initial_workers = set(client.nthreads())
        model.fit(lazy_X, y)
        assert len(initial_workers - set(client.nthreads())) == 1
        # A cluster can hang if it is closed while a worker is restarting.
        assert wait_until(lambda: len(client.nthreads()) == 2)
    assert_same_model(model, expected)


def persist_random_dataset(client):
    """Return eight chunks of 1.6 MB and their labels, generated on the workers."""
    X = da.random.default_rng(0).normal(size=(160_000, 10), chunks=(20_000, -1))
    return client.persist([X, (X[:, 0] > 0.5).astype(int)])


@parametrize_estimators
def test_rows_and_labels_are_not_gathered_to_client(
    client, estimator_class, monkeypatch
):
    X, y = persist_random_dataset(client)
    sizes, gather = [], client.gather

    def gather_and_record_size(*args, **kwargs):
        results = gather(*args, **kwargs)
        sizes.append(len(pickle.dumps(results)))
        return results

    monkeypatch.setattr(client, "gather", gather_and_record_size)
    model = estimator_class(3, average=True).fit(X, y)
    assert model.score(X, y) > 0.9
    assert len(sizes) > model.n_iter_
    assert max(sizes) < 10_000  # under a byte for each row of one chunk


def test_workers_transfer_model_but_not_chunks(client):
    X, y = persist_random_dataset(client)
    wait([X, y])
    client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
    Perceptron(3).fit(X, y)
    logs = client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log))
    transferred_keys = [
        key for log in logs.values() for entry in log for key in entry["keys"]
    ]
    assert any("train_chunk" in key for key in transferred_keys)
    assert not set(transferred_keys) & set(dask.core.flatten(X.__dask_keys__()))


@parametrize_estimators
def test_fit_releases_all_cluster_tasks(estimator_class):
    X, y = make_problem()
    with start_local_cluster(1) as client, client.as_current():
        model = estimator_class(2, early_stopping=True).fit(to_dask_array(X), y)
        assert wait_until(lambda: not client.cluster.scheduler.tasks)
    assert np.any(model.weights_)
