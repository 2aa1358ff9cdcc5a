"""Invalid Dask input raises the in-memory error, with row indices relative to X."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import DataConversionWarning

from perceptron_xp import Perceptron, SignPerceptron
from perceptron_xp.distributed import MixingPerceptron

from .support import (
    assert_same_model,
    ignore_convergence_warnings,
    make_problem,
    make_sample_weights,
    to_dask_array,
    with_unknown_chunk_sizes,
)

pytestmark = ignore_convergence_warnings
X, y = make_problem()


def replace_values(values, index, value):
    values = values.astype(float)
    values[index] = value
    return values


@pytest.mark.parametrize(
    "model", [Perceptron(2), Perceptron(2, shuffle=True), MixingPerceptron(2)], ids=repr
)
def test_first_nan_is_reported_and_model_is_unchanged(scheduler, model):
    model = clone(model).set_params(warm_start=True).fit(to_dask_array(X), y)
    initial_fitted_model = model._fitted_model
    invalid_X = to_dask_array(
        replace_values(X, ([64, 119], [5, 0]), np.nan), column_chunks=4
    )
    for call in (model.fit, model.partial_fit):
        with pytest.raises(ValueError, match="NaN at row 64, column 5"):
            call(invalid_X, y)
        assert model._fitted_model is initial_fitted_model


def test_non_finite_value_is_reported_in_predict_and_score(scheduler):
    model, invalid_X = (
        Perceptron(1).fit(X, y),
        to_dask_array(replace_values(X, (64, 5), np.inf), 30),
    )
    with pytest.raises(ValueError, match="infinity at row 64, column 5"):
        model.predict(invalid_X).compute()
    with pytest.raises(ValueError, match="infinity at row 64, column 5"):
        model.score(with_unknown_chunk_sizes(invalid_X), y)
    with pytest.raises(ValueError, match=r"In chunk 2, .* row 4, column 5"):
        model.decision_function(with_unknown_chunk_sizes(invalid_X)).compute()


INVALID_FITS = {
    "nan in a skipped row": {
        "X": replace_values(X, (3, 1), np.nan),
        "w": make_sample_weights(),
    },
    "nan past max_steps": {
        "X": replace_values(X, (99, 1), np.nan),
        "y": y > 0,
        "model": SignPerceptron(max_steps=5),
    },
    "overflow": {"X": X * 1e200},
    "complex": {"X": X + 1j},
    "text": {"X": X.astype(str)},
    "1-D X": {"X": X[:, 0]},
    "3-D X": {"X": X.reshape(120, 3, 3)},
    "no rows": {"X": X[:0], "y": y[:0]},
    "no features": {"X": X[:, :0]},
    "short y": {"y": y[:100]},
    "one-hot y": {"y": np.eye(3)[y]},
    "no y": {"y": None},
    "missing label": {"y": replace_values(y, 77, np.nan)},
    "fractional label": {"y": replace_values(y, 77, 0.5)},
    "one class": {"y": 0 * y},
    "unknown label": {"model": Perceptron(classes=[0, 1])},
    "three classes": {"model": SignPerceptron()},
    "negative weight": {"w": replace_values(make_sample_weights(), 101, -1)},
    "long weights": {"w": np.ones(121)},
    "weights in a column": {"w": np.ones((120, 1))},
    "zero weights": {"w": np.zeros(120)},
    "unknown engine": {"model": Perceptron(engine="gpu")},
}


@pytest.mark.parametrize("case", INVALID_FITS.values(), ids=INVALID_FITS)
def test_fit_errors_equal_in_memory_errors(scheduler, case):
    case = {"X": X, "y": y, "w": None, "model": Perceptron(2)} | case
    model, inputs = clone(case["model"]), [case[name] for name in "Xyw"]
    with pytest.raises((ValueError, TypeError)) as expected:
        model.fit(*inputs)
    lazy = [
        None if values is None else da.from_array(values, size)
        for values, size in zip(inputs, (25, 40, 17), strict=True)
    ]
    with pytest.raises(expected.type) as actual:
        model.fit(*lazy)
    assert str(actual.value) == str(expected.value)
    assert not hasattr(model, "weights_")


def test_mixing_reports_overflow():
    with pytest.raises(ValueError, match="Scale X down"):
        MixingPerceptron(2).fit(to_dask_array(X * 1e200), y)


def test_column_vector_labels_warn():
    with pytest.warns(DataConversionWarning):
        model = Perceptron(2).fit(to_dask_array(X), to_dask_array(y[:, None], 50))
    assert_same_model(model, Perceptron(2).fit(X, y))


def test_id_column_is_rejected():
    with pytest.raises(ValueError, match="not an ID for each row"):
        Perceptron().fit(da.ones((200_000, 1), chunks=-1), da.arange(200_000))


def test_feature_count_mismatch_is_rejected_eagerly():
    model = Perceptron(1).fit(X, y)
    with pytest.raises(ValueError, match="8 features, but Perceptron is expecting 9"):
        model.predict(to_dask_array(X[:, 1:]))
    with pytest.raises(ValueError, match="8 features, but Perceptron is expecting 9"):
        model.partial_fit(to_dask_array(X[:, 1:]), y)


@pytest.mark.parametrize("chunk", [X[:100], X[:, :5]], ids=["rows", "columns"])
def test_chunk_with_undeclared_shape_is_rejected(chunk):
    lazy = da.from_delayed(dask.delayed(chunk), X.shape, X.dtype)
    with pytest.raises(ValueError, match=r"declares a chunk of shape \(120, 9\)"):
        Perceptron(1).fit(lazy, y)


@pytest.mark.parametrize("column_chunks", [-1, 4])
def test_masked_elements_are_rejected(column_chunks):
    lazy = da.ma.masked_greater(to_dask_array(X, 50, column_chunks), 0.25)
    with pytest.raises(ValueError, match="masked elements"):
        Perceptron(1).fit(lazy, y)


def test_delayed_input_is_rejected_without_computing():
    failing_input = dask.delayed(pytest.fail)()
    with pytest.raises(TypeError, match=r"dask\.array\.from_delayed"):
        Perceptron().fit(failing_input, y)
    with pytest.raises(TypeError, match=r"dask\.array\.from_delayed"):
        Perceptron().fit(to_dask_array(X), failing_input)


def test_inputs_with_wrong_dimensions_are_rejected():
    table = dd.from_pandas(pd.DataFrame({"a": y, "b": y.astype(str)}), npartitions=2)
    with pytest.raises(ValueError, match="must be 2-D"):
        Perceptron().fit(table["a"], y)
    with pytest.raises(ValueError, match="1-D array of labels"):
        Perceptron().fit(to_dask_array(X), table)
