"""Models are bit-identical to mlpack's. The benchmarks check other real data sets."""

import numpy as np
import pytest

from benchmarks import peers, workloads
from perceptron_xp import Perceptron

from .cases import assert_same_bits, ignore_convergence_warnings
from .test_known_results import DATA_DIRECTORY


@ignore_convergence_warnings
@pytest.mark.requires_peer("mlpack")
@pytest.mark.parametrize("name", ["iris", "digits", "sonar", "separable", "manyclass"])
def test_weights_and_predictions_match_mlpack(name):
    import mlpack

    workload = workloads.load_workload(name, DATA_DIRECTORY)
    X, y = workload.X, workload.y
    trained = mlpack.perceptron(
        training=X.copy(), labels=y.copy(), max_iterations=workload.max_iter
    )
    weights, biases = peers.get_mlpack_weights(trained["output_model"])
    model = Perceptron(workload.max_iter, classes=workload.classes).fit(X, y)
    order = np.argsort(workload.classes)
    assert_same_bits(model.weights_, weights[:, order])
    assert_same_bits(model.biases_, biases[order])
    rows = X + np.random.default_rng(0).normal(scale=0.1, size=X.shape)
    expected = mlpack.perceptron(input_model=trained["output_model"], test=rows.copy())
    np.testing.assert_array_equal(model.predict(rows), expected["predictions"])
