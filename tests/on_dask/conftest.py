"""Schedulers for the tests: Dask's threads, and a cluster of processes on loopback."""

import pytest

from perceptron_xp._dask import trainers

from .support import start_local_cluster


@pytest.fixture(scope="package")
def _shared_client():
    with start_local_cluster() as client:
        yield client


@pytest.fixture
def client(_shared_client):
    """A client with two worker processes, set as the current scheduler for the test."""
    with _shared_client.as_current():
        yield _shared_client


@pytest.fixture(params=["threads", "cluster"])
def scheduler(request):
    if request.param == "cluster":
        request.getfixturevalue("client")


@pytest.fixture
def small_windows(monkeypatch):
    """Load one chunk at a time, as with production-size chunks."""
    monkeypatch.setattr(trainers, "WINDOW_BYTES", 1)
