"""`fit` on an iterable of batches gives the model of the concatenated rows."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import config_context

from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron, Perceptron
from perceptron_xp._utils import spooled_array
from perceptron_xp._utils.array_api import get_array_context, to_host

from .cases import assert_same_bits, ignore_convergence_warnings, make_noisy_dataset

pytestmark = ignore_convergence_warnings
SLICES = slice(0, 0), slice(0, 1), slice(1, 30), slice(30, 30), slice(30, None)


@pytest.fixture(params=[1024, 0.001], ids=["in-memory", "in-file"])
def working_memory(request):
    with config_context(working_memory=request.param):
        yield


def split_rows(*arrays):
    return [tuple(array[rows] for array in arrays) for rows in SLICES]


@pytest.mark.usefixtures("working_memory")
def test_batches_on_each_backend(backend):
    X, y = make_noisy_dataset()
    X = X.astype(np.float32)
    batches = [tuple(map(backend.to_array, batch)) for batch in split_rows(X, y)]
    model = MarginPerceptron(2).fit(batches)
    assert_same_bits(to_host(model.weights_), MarginPerceptron(2).fit(X, y).weights_)
    assert get_array_context(model.weights_) == get_array_context(batches[0][0])


@pytest.mark.usefixtures("working_memory")
@pytest.mark.parametrize("convert", [np.array, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("estimator_class", [MarginPerceptron, HiddenLayerPerceptron])
def test_formats_with_weights(estimator_class, convert):
    X, y = make_noisy_dataset()
    X, y, weights = convert(X), np.char.mod("class %d", y), np.arange(len(y)) % 3
    model = estimator_class(max_iter=2, probability=True).fit(split_rows(X, y, weights))
    expected = estimator_class(max_iter=2, probability=True).fit(X, y, weights)
    assert_same_bits(model.decision_function(X), expected.decision_function(X))
    assert model.classes_.tolist() == expected.classes_.tolist()


def test_lists_of_dicts():
    rows = [{"size": i % 7, "colour": "abc"[i % 3]} for i in range(60)]
    y = [i % 3 for i in range(60)]
    model = MarginPerceptron().fit(split_rows(rows, y))
    assert_same_bits(model.coef_, MarginPerceptron().fit(rows, y).coef_)


@pytest.mark.usefixtures("working_memory")
def test_dtypes_are_promoted_and_reused_buffers_are_copied():
    X, y = make_noisy_dataset(60)
    X = np.concatenate([X[:40].round(), X[40:60] + 0.1])

    def generate_batches():
        labels = np.empty(20, int)
        for start, dtype in ((0, np.int8), (20, np.float32), (40, np.float64)):
            labels[:] = y[start : start + 20]
            yield X[start : start + 20].astype(dtype), labels

    model = MarginPerceptron().fit(generate_batches())
    assert_same_bits(model.coef_, MarginPerceptron().fit(X, y).coef_)


def test_memory_stays_within_the_budget():
    rows = np.random.default_rng(0).random((500, 1000), np.float32)
    batches = [(rows, np.arange(500) % 2)] * 30  # 60 MB
    Perceptron(1, engine="portable").fit(*batches[0])  # imports
    tracemalloc.start()
    try:
        with config_context(working_memory=4):
            Perceptron(1, engine="portable").fit(batches)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20e6


def test_verbose_shows_the_batches(capsys):
    MarginPerceptron(verbose=True).fit(split_rows(*make_noisy_dataset()))
    assert "Reading: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("second_batch", "message"),
    [
        (([[1, 2, 3]], [0]), "Batch 1 .* 3 features, but earlier batches have 2"),
        (([[1, 2]], [0, 1]), "Batch 1 .* X has 1 rows, but y has shape"),
        (([1, 2], [0]), "Batch 1 .* must be 2-D"),
        ({"x": [[1, 2]], "y": [0]}, "Batch 1 .* yielded a dict"),
        ((pd.DataFrame([[1, 2]]), [0]), "Batch 1 .* unlike in earlier batches"),
        (([[1, np.nan]], [0]), "NaN at row 2, column 1"),
    ],
)
def test_invalid_batch(second_batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Perceptron().fit([(np.eye(2), [0, 1]), second_batch])


def test_invalid_arguments():
    with pytest.raises(ValueError, match="yielded no batch"):
        Perceptron().fit(iter([]))
    with pytest.raises(ValueError, match=r"Yield batches of \(X, y, sample_weight\)"):
        Perceptron().fit([(np.eye(2), [0, 1])], sample_weight=[1, 1])
    for X in (np.eye(2), [[0, 1], [1, 0]], pd.DataFrame(np.eye(2))):
        with pytest.raises(ValueError, match="requires y to be passed"):
            Perceptron().fit(X)


def test_write_error_names_the_setting(monkeypatch):
    def fail_to_create():
        raise OSError("No space left on device")

    monkeypatch.setattr(spooled_array, "TemporaryFile", fail_to_create)
    with config_context(working_memory=0), pytest.raises(OSError, match="Set TMPDIR"):
        Perceptron().fit([(np.eye(2), [0, 1])])
