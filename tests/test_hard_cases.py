"""Worst cases for the error bounds match the reference, including its overflows."""

from itertools import islice

import numpy as np
import pytest
from scipy.sparse import csr_array

from perceptron_xp import Perceptron, SignPerceptron
from perceptron_xp._engines.cpu import error_bounds
from perceptron_xp._engines.cpu.dense.intrinsics import HAS_INT16_MULTIPLY_ADD

from . import reference
from .cases import ignore_convergence_warnings
from .hard_cases import CASE_GENERATORS, generate_quantization_cases

pytestmark = ignore_convergence_warnings
CODE_PATHS = {
    "cpu": ("cpu", np.asarray),
    "sparse": ("cpu", csr_array),
    "portable": ("portable", np.asarray),
}
MAX_ELEMENTS = 40_000


@np.errstate(all="ignore")
def run_reference(case):
    W, b = case.W.astype(case.dtype) + 0, case.b.astype(case.dtype) + 0
    orders, arguments = [range(len(case.X))] * case.epochs, (case.steps, case.intercept)
    if case.sign:
        result = reference.train_sign(
            case.X, 2 * case.y - 1, W[:, 0], b[0], orders, *arguments
        )
        W, b = result.weights[:, None], result.bias
    else:
        result = reference.train_multiclass(case.X, case.y, W, b, orders, *arguments)
        W, b = result.weights, result.biases
    scores = reference.compute_scores(case.X, W, b)
    return W, scores[:, 0] >= 0 if case.sign else scores.argmax(axis=1)


def run_estimator(case, engine, convert):
    estimator_class, k = (SignPerceptron, 2) if case.sign else (Perceptron, len(case.b))
    options = {"warm_start": True, "fit_intercept": case.intercept, "engine": engine}
    model = estimator_class(
        0, classes=range(k), init=lambda *_: (case.W, case.b), **options
    )
    model.fit(
        np.zeros((1, case.X.shape[1]), case.dtype), [0]
    )  # fixes the model's dtype
    model.set_params(max_iter=case.epochs).fit(convert(case.X), case.y, case.steps)
    return model.weights_, model.predict(convert(case.X))


def capture_outcome(run, *args):
    try:
        weights, predicted = run(*args)
    except (OverflowError, ValueError) as error:
        if isinstance(error, ValueError) and "overflow" not in str(error):
            raise
        return "overflow"
    return weights.tobytes(), predicted.astype(int).tolist()


def find_mismatches(generator, code_paths, stride):
    cases = islice(enumerate(generator(np.random.default_rng(0))), 0, None, stride)
    small_cases = [
        (i, case) for i, case in cases if max(case.X.size, case.W.size) <= MAX_ELEMENTS
    ]
    assert small_cases
    expected = {i: capture_outcome(run_reference, case) for i, case in small_cases}
    return [
        (i, code_path)
        for i, case in small_cases
        for code_path in code_paths
        if capture_outcome(run_estimator, case, *CODE_PATHS[code_path]) != expected[i]
    ]


@pytest.mark.parametrize(
    "generator", CASE_GENERATORS, ids=lambda generator: generator.__name__
)
def test_hard_cases_match_the_reference(generator):
    assert not find_mismatches(generator, CODE_PATHS, stride=3)


@pytest.mark.skipif(
    not HAS_INT16_MULTIPLY_ADD, reason="int16 tiles are selected only on x86"
)
def test_quantization_cases_fail_with_80_percent_of_the_bound(monkeypatch):
    compute_factor = error_bounds.compute_dense_error_factor
    monkeypatch.setattr(
        error_bounds,
        "compute_dense_error_factor",
        lambda *shape: 0.8 * compute_factor(*shape),
    )
    assert find_mismatches(generate_quantization_cases, ["cpu"], stride=1)
