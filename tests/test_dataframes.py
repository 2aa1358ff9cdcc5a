"""pandas and Polars DataFrames as input."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from perceptron_xp import Perceptron, _inference

from .cases import (
    assert_same_bits,
    assert_same_model,
    ignore_convergence_warnings,
    make_noisy_dataset,
)
from .test_memory import measure_peak_bytes

pytestmark = ignore_convergence_warnings
X, y = make_noisy_dataset()
COLUMN_NAMES = list("abcde")


@pytest.fixture(params=[pd, pl], ids=["pandas", "polars"])
def make_dataframe(request):
    return lambda X, names=COLUMN_NAMES: request.param.DataFrame(
        dict(zip(names, X.T, strict=True))
    )


def test_dataframe_is_equivalent_to_its_array(make_dataframe, monkeypatch):
    monkeypatch.setattr(_inference, "_MAX_COPIED_ELEMENTS", 35)
    model, expected = Perceptron(3).fit(make_dataframe(X), y), Perceptron(3).fit(X, y)
    assert_same_model(model, expected)
    assert model.feature_names_in_.tolist() == COLUMN_NAMES
    assert_same_bits(
        model.decision_function(make_dataframe(X)), expected.decision_function(X)
    )
    assert_same_bits(model.predict(X), expected.predict(make_dataframe(X)))
    assert model.predict(make_dataframe(X[:0])).shape == (0,)
    X_with_nan = X.copy()
    X_with_nan[30, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 30, column 1"):
        model.predict(make_dataframe(X_with_nan))


def test_column_mismatch_error_names_columns(make_dataframe):
    model = Perceptron(3).fit(make_dataframe(X), y)
    for call in (model.predict, lambda X: model.partial_fit(X, y)):
        with pytest.raises(ValueError, match="'b' where fit had 'a'"):
            call(make_dataframe(X, list("bacde")))
        with pytest.raises(ValueError, match=r"(?s)unseen.*- z.*missing.*- e"):
            call(make_dataframe(X, list("abcdz")))


def test_reordered_integer_column_names_are_rejected():
    model = Perceptron(3).fit(pd.DataFrame(X), y)
    assert not hasattr(model, "feature_names_in_")
    with pytest.raises(ValueError, match="1 where fit had 0"):
        model.predict(pd.DataFrame(X)[[1, 0, 2, 3, 4]])


def test_mixed_and_nullable_columns():
    dtypes = dict(
        zip(COLUMN_NAMES, ["Int64", "float32", "uint8", "Float64", object], strict=True)
    )
    frame = pd.DataFrame(X, columns=COLUMN_NAMES).astype(dtypes)
    assert_same_model(Perceptron(3).fit(frame, y), Perceptron(3).fit(X, y))
    frame.loc[4, "a"] = pd.NA
    with pytest.raises(ValueError, match=r"'a' of X at row 4.*fill_missing=True"):
        Perceptron().fit(frame, y)


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_boolean_column_is_numeric(library):
    columns = {"n": [1.5, 2.0], "flag": [True, False]}
    model = Perceptron(2).fit(library.DataFrame(columns), [0, 1])
    assert_same_model(model, Perceptron(2).fit([[1.5, 1], [2, 0]], [0, 1]))


@pytest.mark.parametrize(
    "make_series",
    [
        lambda v: pd.Series(v, dtype="category"),
        lambda v: pd.Series(v, dtype="string"),
        lambda v: pl.Series(v, dtype=pl.Categorical),
    ],
)
def test_categorical_and_string_label_columns(make_series):
    model = Perceptron().fit(np.eye(3), make_series(["b", "a", "c"]))
    assert model.predict(np.eye(3)).tolist() == ["b", "a", "c"]
    with pytest.raises(ValueError, match=r"missing label .* at row 1"):
        model.fit(np.eye(3), make_series(["b", None, "c"]))


@pytest.mark.parametrize(
    "dtypes",
    [
        [pd.SparseDtype(float, 0)] * 5,
        [pd.SparseDtype(np.float32, 0)] * 5,
        [pd.SparseDtype(float)] * 5,
        [pd.SparseDtype(int), pd.SparseDtype(float, 2), "Int64", float, "uint8"],
    ],
    ids=["zeros", "float32", "nan fill value", "mixed"],
)
def test_sparse_columns_are_equivalent_to_dense(dtypes):
    frame = pd.DataFrame(X, columns=COLUMN_NAMES).astype(
        dict(zip(COLUMN_NAMES, dtypes, strict=True))
    )
    dense = X.astype(np.float32 if "32" in str(dtypes[0]) else np.float64)
    model, expected = Perceptron(3).fit(frame, y), Perceptron(3).fit(dense, y)
    assert_same_model(model, expected)
    assert_same_bits(model.decision_function(frame), expected.decision_function(dense))


def test_sparse_columns_are_not_densified():
    n_rows = 200_000
    column = pd.arrays.SparseArray(
        np.arange(n_rows) == 1, dtype=pd.SparseDtype(float, 0)
    )
    frame, labels = (
        pd.DataFrame(dict.fromkeys(range(500), column)),
        np.arange(n_rows) == 1,
    )
    model = Perceptron(5, engine="cpu").fit(frame, labels)
    assert (
        measure_peak_bytes(lambda: model.fit(frame, labels).predict(frame))
        < 100 * n_rows
    )
    assert model.score(frame, labels) == 1
