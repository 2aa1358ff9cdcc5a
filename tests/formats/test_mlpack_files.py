"""mlpack's three model formats, compared with files written by mlpack."""

import numpy as np
import pytest

from perceptron_xp import Perceptron, SignPerceptron, load

from .models import DATA_DIRECTORY, X_TEST, Y_STRINGS, X, Y, fit_without_warnings

pytestmark = pytest.mark.parametrize("name", ["model.bin", "model.json", "model.xml"])


def test_predictions_equal_mlpack_predictions(name):
    expected = np.loadtxt(DATA_DIRECTORY / "predictions.csv", dtype=int)
    assert load(DATA_DIRECTORY / name).predict(X_TEST).tolist() == expected.tolist()


def test_saved_bytes_equal_mlpack_file(name, tmp_path):
    fit_without_warnings(Perceptron(100, classes=[5, 3, 7])).save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == (DATA_DIRECTORY / name).read_bytes()


def test_resumed_training_equals_uninterrupted_training(name):
    resumed = fit_without_warnings(
        load(DATA_DIRECTORY / name).set_params(warm_start=True)
    )
    uninterrupted = fit_without_warnings(Perceptron(200, classes=[5, 3, 7]))
    assert resumed.weights_.tolist() == uninterrupted.weights_.tolist()


@pytest.mark.parametrize("scale", [0.1, 1e-60, 1e60])
def test_averaged_weights_round_trip_bit_exactly(name, tmp_path, scale):
    model = fit_without_warnings(Perceptron(3, average=True), X * scale)
    model.save(tmp_path / name)
    assert load(tmp_path / name).weights_.tobytes() == model.weights_.tobytes()


def test_sign_model_round_trip_preserves_tie_breaking(name, tmp_path):
    model = fit_without_warnings(
        SignPerceptron(3, fit_intercept=False), y=(Y == 5).astype(float)
    )
    model.save(tmp_path / name)
    rows = np.vstack([X, np.zeros(4)])
    assert load(tmp_path / name).predict(rows).tolist() == model.predict(rows).tolist()


@pytest.mark.parametrize("labels", [Y_STRINGS, Y - 4, Y == 5, Y.astype("M8[ns]")])
def test_save_rejects_unsupported_labels(name, tmp_path, labels):
    with pytest.raises(ValueError, match=r"non-negative integers.*\.npz"):
        fit_without_warnings(Perceptron(1), y=labels).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
