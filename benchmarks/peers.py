"""Timing of the peer libraries, mlpack and scikit-learn, and comparisons with them.

Each peer is timed at its fastest thread setting. The `time_*` functions return the
seconds and the result.
"""

import os
import warnings
from functools import cache
from importlib.util import find_spec

import numpy as np
from numba.core.codegen import get_host_cpu_features
from sklearn import linear_model
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from perceptron_xp import Perceptron

from .timing import time_best_call

THREAD_LIMITS = (1, None)


def has_mlpack():
    return find_spec("mlpack") is not None


@cache
def import_mlpack():
    """Import mlpack with OPENBLAS_CORETYPE set.

    Its bundled OpenBLAS otherwise selects a slow kernel on newer processors.
    """
    features = get_host_cpu_features()
    if "+avx2" in features:
        core_type = "SkylakeX" if "+avx512f" in features else "Haswell"
        os.environ.setdefault("OPENBLAS_CORETYPE", core_type)
    import mlpack

    return mlpack


def time_best_thread_limit(function, setup=tuple):
    results = []
    for thread_limit in THREAD_LIMITS:
        with threadpool_limits(thread_limit):
            results.append(time_best_call(function, setup, min_seconds=0.2))
    return min(results, key=lambda result: result[0])


def time_mlpack_fit(X, y, max_iter):
    train = import_mlpack().perceptron
    seconds, result = time_best_thread_limit(
        lambda X, y: train(training=X, labels=y, max_iterations=max_iter),
        lambda: (X.astype(np.float64), y.copy()),  # mlpack may modify its arguments
    )
    return seconds, result["output_model"]


def time_mlpack_predict(model, X):
    # Each result references the model, and freeing a result would free the model.
    results = []

    def predict(X):
        results.append(import_mlpack().perceptron(input_model=model, test=X))
        return results[-1]["predictions"]

    return time_best_thread_limit(predict, lambda: (X.astype(np.float64),))


def get_mlpack_weights(model):
    """Return the weights, of shape (n_features, n_classes), and the biases."""
    parameters = model.get_cpp_params()["PerceptronModel"]["p"]
    return np.array(parameters["weights"]).T, np.ravel(parameters["biases"])


def time_sklearn_fit(X, y, max_iter, estimator=None, sample_weight=None):
    """Time `estimator.fit` with the faster of n_jobs=1 and n_jobs=-1."""
    if estimator is None:
        estimator = linear_model.Perceptron(shuffle=False)

    def fit(model):
        # Its threads can reset the warning filters, and printing would then slow it.
        with warnings.catch_warnings():
            return model.fit(X, y, sample_weight=sample_weight)

    results = []
    for n_jobs in (1, -1):
        model = clone(estimator).set_params(max_iter=max_iter, tol=None, n_jobs=n_jobs)
        results.append(time_best_call(fit, lambda m=model: (m,), min_seconds=0.2))
    return min(results, key=lambda result: result[0])


def time_sklearn_predict(model, X):
    return time_best_thread_limit(lambda: model.predict(X))


def make_peers_row(seconds, mlpack_seconds, sklearn_seconds):
    return {
        "mlpack, ms": mlpack_seconds * 1e3,
        "scikit-learn, ms": sklearn_seconds * 1e3,
        "perceptron_xp, ms": seconds * 1e3,
        "speed-up": min(mlpack_seconds, sklearn_seconds) / seconds,
    }


def make_sklearn_row(seconds, sklearn_seconds):
    return {
        "scikit-learn, ms": sklearn_seconds * 1e3,
        "perceptron_xp, ms": seconds * 1e3,
        "speed-up": sklearn_seconds / seconds,
    }


class PeerComparison:
    """Timed fits of one workload by perceptron_xp, mlpack and scikit-learn.

    `fit_row` has the times. `matches_mlpack` is true if the weights and biases equal
    mlpack's exactly.
    """

    def __init__(self, workload):
        X, y, max_iter = workload.X, workload.y, workload.max_iter
        self.X, classes = X, workload.classes
        seconds, self.model = time_best_call(
            lambda: Perceptron(max_iter, classes=classes).fit(X, y)
        )
        mlpack_seconds, self.mlpack_model = time_mlpack_fit(X, y, max_iter)
        sklearn_seconds, self.sklearn_model = time_sklearn_fit(X, y, self.model.n_iter_)
        self.fit_row = make_peers_row(seconds, mlpack_seconds, sklearn_seconds)
        weights, biases = get_mlpack_weights(self.mlpack_model)
        order = classes.argsort()
        weights_match = np.array_equal(self.model.weights_, weights[:, order])
        biases_match = np.array_equal(self.model.biases_, biases[order])
        self.matches_mlpack = weights_match and biases_match
        self.mistake_rate = self.model.mistakes_.mean() / len(y)

    def compare_predictions(self):
        """Time `predict` on the three models, and return a report row."""
        seconds, predictions = time_best_call(lambda: self.model.predict(self.X))
        mlpack_seconds, expected = time_mlpack_predict(self.mlpack_model, self.X)
        sklearn_seconds, _ = time_sklearn_predict(self.sklearn_model, self.X)
        if self.matches_mlpack:
            # mlpack's BLAS may round a near-tie differently.
            agreement = np.mean(predictions == expected)
            assert agreement > 0.999, "predictions differ from mlpack's"
        return make_peers_row(seconds, mlpack_seconds, sklearn_seconds)


def compare_with_peers(workload):
    """Return a report row for `workload`, and assert that the model equals mlpack's."""
    comparison = PeerComparison(workload)
    assert comparison.matches_mlpack, (
        f"the weights for {workload.shape_label} differ from mlpack's"
    )
    return {
        "rows × features, classes": workload.shape_label,
        "epochs": comparison.model.n_iter_,
        "mistakes, %": 100 * comparison.mistake_rate,
        **comparison.fit_row,
        "predict speed-up": comparison.compare_predictions()["speed-up"],
    }
