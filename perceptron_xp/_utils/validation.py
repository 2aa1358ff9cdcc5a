"""Validation of `X` and `sample_weight`.

`as_matrix` does not scan the values of `X`. Engines detect a non-finite value at no
extra cost while scoring, and only then does `check_finite` locate it.
"""

import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

import array_api_compat as compat
import numpy as np

from .array_api import (
    Array,
    DType,
    HostArray,
    get_dtype_name,
    is_multi_device,
    is_non_numpy_array,
    is_sparse,
    iter_row_blocks,
    promote_narrow_dtype,
    take_rows,
    to_host,
)
from .dataframes import extract_numeric_values, is_dataframe
from .sparse import as_csr, to_scipy_if_sparse


def as_matrix(X: Any) -> Array:
    """Validate `X`, and return it as a 2-D real array or as canonical SciPy CSR.

    A dense array stays in its library and on its device, unless it is distributed over
    several devices, in which case it is copied to the host.

    Raises
    ------
    TypeError
        If `X` has an unsupported type, or non-numeric DataFrame columns.
    ValueError
        If `X` is not 2-D, or does not hold real numbers.
    """
    if type(X) is np.ndarray and X.ndim == 2 and X.dtype.char in "df":
        return X
    if not is_sparse(X):
        if is_dataframe(X) and (X := extract_numeric_values(X)) is None:
            raise TypeError("X must hold real numbers here, but some columns don't.")
        _reject_abstract_array(X)
        X = to_scipy_if_sparse(X)
        X = X if is_sparse(X) else _as_dense(X)
    if X.ndim != 2:
        suggestion = (
            "X.reshape(-1, 1) for one feature, or X.reshape(1, -1) for one row"
            if X.ndim < 2
            else "X.reshape(len(X), -1) to flatten each sample"
        )
        raise ValueError(
            f"X must be 2-D, with a row for each sample, but its shape is "
            f"{tuple(X.shape)}. Reshape your data with {suggestion}."
        )
    dtype = X.dtype
    if dtype.kind == "c" if isinstance(dtype, np.dtype) else "complex" in str(dtype):
        raise ValueError(
            f"Complex data not supported: X has dtype {X.dtype}. "
            "Pass the real and imaginary parts as separate features."
        )
    return as_csr(X) if is_sparse(X) else X


def _reject_abstract_array(X: Any) -> None:
    """Raise for a JAX tracer or a PyTorch meta tensor, which have no values."""
    jax = sys.modules.get("jax")
    if jax and isinstance(X, jax.core.Tracer):
        raise TypeError(
            "X is being traced by jax.jit, vmap or grad, and a model's methods need "
            "its values. In traced code, compute the scores as "
            "X @ model.coef_.T + model.intercept_."
        )
    if compat.is_torch_array(X) and X.is_meta:
        raise ValueError(
            "X is on the meta device, so it has no values. Pass a tensor with data."
        )


def _as_dense(X: Any) -> Array:
    if is_non_numpy_array(X) and not is_multi_device(X):
        return promote_narrow_dtype(X.detach() if compat.is_torch_array(X) else X)
    if isinstance(X, list | tuple):
        _reject_nested_strings(X)
    X = promote_narrow_dtype(
        np.asarray(X) if is_multi_device(X) else as_host_array(X, "X")
    )
    if X.dtype.kind == "O" or X.dtype.char == "g":
        try:
            return X.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise type(error)(f"X must hold real numbers, but: {error}") from None
    if X.dtype.kind not in "biufc" and X.dtype.name != "bfloat16":
        raise ValueError(
            f"X must hold real numbers, but its dtype is {X.dtype}. Convert text to "
            "numbers with X.astype(float), or encode it."
        )
    return X


def _reject_nested_strings(rows: Sequence[Any]) -> None:
    """Raise for a string, since NumPy would pad every element to the longest one."""
    lists = [row if isinstance(row, list | tuple) else (row,) for row in rows]
    if not any(issubclass(t, str | bytes) for t in set(map(type, chain(*lists)))):
        return
    for i, row in enumerate(lists):
        for j, value in enumerate(row):
            if isinstance(value, str | bytes):
                raise ValueError(
                    f"X must hold real numbers, but it has {value[:40]!r} at row {i}, "
                    f"column {j} (counting from 0). Convert text to numbers, or pass "
                    "the rows as a DataFrame or as dicts."
                )


def as_host_array(values: Any, name: str) -> HostArray:
    """Convert an array-like to NumPy. `name` identifies it in error messages.

    Raises
    ------
    ValueError
        If `values` has masked elements or ragged rows.
    """
    if type(values) is np.ndarray:
        return values
    if hasattr(values, "_mask") and np.ma.isMaskedArray(values) and values.mask.any():
        first_index = tuple(np.argwhere(np.ma.getmaskarray(values))[0].tolist())
        raise ValueError(
            f"{name} has masked elements, the first at {first_index}. Fill them with "
            f"{name}.filled(value), or drop those rows."
        )
    try:
        return to_host(values)
    except ValueError as error:
        raise ValueError(f"{name} can't be read as an array: {error}") from None


def check_not_empty(X: Array) -> None:
    """Raise ValueError if `X` has no rows or no columns."""
    if 0 in X.shape:
        raise ValueError(
            f"X has 0 {'feature' if X.shape[0] else 'sample'}(s) "
            f"(shape={tuple(X.shape)}) while a minimum of 1 is required."
        )


class FeatureCountError(ValueError):
    """`X` doesn't have as many columns as the model's training data."""

    def with_model_name(self, name: str) -> ValueError:
        """Return the error with the estimator's `name`, as scikit-learn words it."""
        return ValueError(str(self).replace("the model", name, 1))


def check_n_features(X: Array, n_features: int) -> None:
    """Raise `FeatureCountError` unless `X` has `n_features` columns."""
    if X.shape[1] != n_features:
        raise FeatureCountError(
            f"X has {X.shape[1]} features, but the model is expecting {n_features} "
            "features as input. Pass the columns that it was trained on."
        )


def check_length(values: HostArray, name: str, n_rows: int) -> None:
    """Raise ValueError unless `values` has shape `(n_rows,)`."""
    if values.shape != (n_rows,):
        raise ValueError(
            f"X has {n_rows} rows, but {name} has shape {values.shape}. "
            "Pass one value for each row."
        )


def as_sample_weight(sample_weight: Any, n_rows: int) -> HostArray | None:
    """Validate `sample_weight`, and return it as a float64 host array, or None.

    A scalar is broadcast to `n_rows`. Weights must be finite and non-negative.
    """
    if sample_weight is None:
        return None
    weights: HostArray = promote_narrow_dtype(
        as_host_array(sample_weight, "sample_weight")
    )
    if weights.dtype.kind not in "biufO" and weights.dtype.name != "bfloat16":
        raise ValueError(f"sample_weight must hold numbers, but it is {weights.dtype}.")
    weights = weights.astype(np.float64, copy=False)
    if weights.ndim == 0:
        weights = np.broadcast_to(weights, n_rows)
    check_length(weights, "sample_weight", n_rows)
    if n_rows and not (weights.min() >= 0 and weights.max() < np.inf):
        row = int(np.argmin((weights >= 0) & (weights < np.inf)))
        raise ValueError(
            f"sample_weight must be finite and not negative, but it is {weights[row]} "
            f"at row {row}. Give a row weight 0 to leave it out."
        )
    return weights


class RowError(ValueError):
    """An error whose `args[1]` is a row index of `X`, or None."""

    def with_row_offset(self, offset: int) -> Self:
        """Return a copy with `offset`, the first row of a block, added to the row."""
        first, row, *other_args = self.args
        return type(self)(first, None if row is None else row + offset, *other_args)


class NonFiniteValueError(RowError):
    """`X` contains NaN or infinity. `args` is `(value, row, column)`."""

    def __str__(self) -> str:
        value, row, column = self.args
        return (
            f"X contains {'NaN' if np.isnan(value) else 'infinity'} at row {row}, "
            f"column {column} (counting from 0). Impute or drop non-finite values."
        )


def check_finite(X: Array) -> None:
    """Raise `NonFiniteValueError` for the first NaN or infinity in `X`, if any."""
    if is_sparse(X):
        for index in np.flatnonzero(~np.isfinite(X.data))[:1]:
            row = int(np.searchsorted(X.indptr, index, side="right")) - 1
            value, column = float(X.data[index]), int(X.indices[index])
            raise NonFiniteValueError(value, row, column) from None
    elif "float" in get_dtype_name(X):
        for rows in iter_row_blocks(X.shape[0], X.shape[1], max_elements=2**24):
            block = take_rows(X, rows)
            xp = np if isinstance(block, np.ndarray) else compat.array_namespace(block)
            if not xp.all(xp.isfinite(block)):
                values = to_host(block)
                row, column = divmod(int(np.argmin(np.isfinite(values))), X.shape[1])
                value = float(values[row, column])
                raise NonFiniteValueError(value, rows.start + row, column) from None


def make_overflow_error(dtype: DType) -> ValueError:
    """Return the error for a finite `X` whose scores or weights overflow `dtype`."""
    return ValueError(
        f"X is finite, but the scores or weights overflow {dtype}. Scale X down, for "
        "example with sklearn.preprocessing.StandardScaler, or lower learning_rate."
    )
