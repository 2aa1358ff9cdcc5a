"""A `numba.njit` update function runs compiled, and gives the same weights."""

import numba
import numpy as np
import pytest
from scipy.sparse import csr_array

from perceptron_xp import Perceptron

from .cases import assert_same_model, ignore_convergence_warnings, make_noisy_dataset

pytestmark = ignore_convergence_warnings


def update_with_decay(weights, biases, x, predicted, true_class, step):
    """An update that changes every class's weights, and modifies `x` in place."""
    x *= step
    weights = weights - weights / 8
    weights[:, true_class] += x
    biases[0] -= step
    return weights, biases


compiled_update = numba.njit(update_with_decay)


@pytest.mark.parametrize("convert", [np.asarray, np.float32, csr_array])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"classes": [2, 0, 1], "average": True, "learning_rate": 0.3},
        {"shuffle": True, "random_state": 0, "fit_intercept": False},
    ],
)
def test_compiled_update_matches_interpreted_update(convert, options):
    X, y = make_noisy_dataset(60)
    X, weights = convert(X / 10), np.arange(60) % 3
    model = Perceptron(3, update=compiled_update, **options).fit(X, y, weights)
    assert model.engine_ == "textbook"
    expected = Perceptron(3, update=update_with_decay, **options).fit(X, y, weights)
    assert_same_model(model, expected)
    assert model.mistakes_.tolist() == expected.mistakes_.tolist()


def test_wrong_shape_or_uncompiled_update_is_rejected():
    wrong_shape_update = numba.njit(lambda weights, biases, *_: (weights[:1], biases))
    with pytest.raises(ValueError, match=r"update must return \(weights, biases\)"):
        Perceptron(update=wrong_shape_update).fit(*make_noisy_dataset())
    with pytest.raises(ValueError, match=r"compiled with numba\.njit"):
        Perceptron(update=update_with_decay, engine="textbook").fit(
            *make_noisy_dataset()
        )
