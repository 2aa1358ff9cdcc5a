"""Detection and conversion of pandas, Polars and PyArrow DataFrames."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .array_api import FLOAT32, FLOAT64, Array, DType, HostArray

type ColumnNames = tuple[str | int, ...]
_LIBRARIES = "pandas", "polars", "pyarrow"
_ARROW_NUMERIC_PATTERN = re.compile(r"u?int\d+|(half)?float|double|bool")


def _get_library(X: object) -> str | None:
    """Return the library name of a DataFrame, or None for any other object."""
    cls: type = type(X)
    return _get_library_of_type(cls)


@lru_cache(256)
def _get_library_of_type(cls: type) -> str | None:
    if not (hasattr(cls, "columns") and hasattr(cls, "shape")):
        return None
    packages = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return next((name for name in packages if name in _LIBRARIES), None)


def is_dataframe(X: object) -> bool:
    """Return whether `X` is a pandas or Polars DataFrame, or a PyArrow table."""
    return _get_library(X) is not None


def is_series(X: object) -> bool:
    """Return whether `X` is a pandas or Polars Series, or a PyArrow ChunkedArray."""
    library = type(X).__module__.partition(".")[0]
    return library in _LIBRARIES and type(X).__name__ in ("Series", "ChunkedArray")


def get_column_names(X: Any) -> ColumnNames | None:
    """Return the column names of `X`, or None. Non-integer names become strings."""
    if _get_library(X) in ("pandas", "polars"):
        names = X.columns
    elif (names := getattr(X, "column_names", None)) is None:  # a pyarrow.Table
        return None
    names = names.tolist() if hasattr(names, "tolist") else names
    return tuple(name if isinstance(name, int) else str(name) for name in names)


def check_unique_names(names: ColumnNames) -> None:
    """Raise ValueError if a column name occurs more than once."""
    for name, count in Counter(names).most_common(1):
        if count > 1:
            raise ValueError(
                f"X has {count} columns named {name!r}. Give each column its own name."
            )


def check_column_names(
    actual: ColumnNames | None, expected: ColumnNames | None
) -> None:
    """Raise ValueError if the names `actual` differ from the training `expected`.

    The check is skipped if either is None.
    """
    if actual is None or expected is None or actual == expected:
        return
    default_names = tuple(range(len(actual)))
    if default_names in (actual, expected) and set(map(type, actual)) != set(
        map(type, expected)
    ):
        return  # 0..n-1 is pandas's default for unnamed columns
    # scikit-learn's estimator checks match this wording.
    message = "The feature names should match those that were passed during fit.\n"
    unseen = sorted(set(actual) - set(expected), key=str)
    missing = sorted(set(expected) - set(actual), key=str)
    if unseen:
        message += _format_name_list("Feature names unseen at fit time:", unseen)
    if missing:
        message += _format_name_list(
            "Feature names seen at fit time, yet now missing:", missing
        )
    if not unseen and not missing:
        message += "Feature names must be in the same order as they were in fit.\n"
        pairs = zip(actual, expected, strict=False)
        mismatches = [
            f"{actual_name!r} where fit had {expected_name!r}"
            for actual_name, expected_name in pairs
            if actual_name != expected_name
        ]
        message += _format_name_list("X has:", mismatches)
    raise ValueError(message + "Select the training columns, in their order.")


def _format_name_list(title: str, names: Sequence[object]) -> str:
    displayed = [*names[:10], "..."] if len(names) > 10 else names
    return title + "\n" + "".join(f"- {name}\n" for name in displayed)


def slice_dataframe(X: Any, rows: slice) -> Any:
    """Return the rows of the DataFrame `X` at the positions `rows`."""
    return X.iloc[rows] if _get_library(X) == "pandas" else X[rows]


def make_dataframe_like(X: Any, values: HostArray) -> Any:
    """Return `values` as a DataFrame with the type and column names of `X`."""
    constructor = type(X).from_pydict if _get_library(X) == "pyarrow" else type(X)
    names = X.column_names if _get_library(X) == "pyarrow" else X.columns
    return constructor(dict(zip(names, values.T, strict=True)))


def extract_numeric_values(X: Any) -> Array | None:
    """Convert a DataFrame whose columns all have numeric or boolean dtypes.

    Returns
    -------
    ndarray, scipy.sparse.csc_array or None
        The values, with NaN for missing values. CSC if `X` has sparse columns, and None
        if any column is not numeric.
    """
    if _get_library(X) == "polars":
        is_numeric = all(  # NumPy has no 128-bit integers
            (t.is_numeric() and not str(t).endswith("Int128")) or t.to_python() is bool
            for t in set(X.dtypes)
        )
        values = np.asarray(X.to_numpy()) if is_numeric else None
        return None if values is None or values.dtype == object else values
    if _get_library(X) == "pyarrow":
        is_numeric = all(
            map(_ARROW_NUMERIC_PATTERN.fullmatch, map(str, set(X.schema.types)))
        )
        values = np.asarray(X) if is_numeric else None
        return None if values is None or values.dtype == object else values
    dtypes = set(X.dtypes.tolist())
    if dtypes and all(isinstance(t, np.dtype) and t.kind in "biuf" for t in dtypes):
        return np.asarray(X.to_numpy(np.result_type(*dtypes)))
    if not all(dtype.kind in "biuf" for dtype in dtypes):
        return None
    storage_dtypes = (
        getattr(t, "subtype", getattr(t, "numpy_dtype", t)) for t in dtypes
    )
    common_dtype = np.result_type(bool, *storage_dtypes)
    dtype = FLOAT32 if common_dtype.char in "ef" else FLOAT64
    if has_sparse_columns(X):
        return _as_csc([column.array for _, column in X.items()], len(X), dtype)
    return np.asarray(X.to_numpy(dtype, na_value=np.nan))


def has_sparse_columns(X: Any) -> bool:
    """Return whether `X` is a pandas DataFrame with a zero-filled sparse column."""
    return _get_library(X) == "pandas" and any(
        map(_is_zero_filled_sparse, set(X.dtypes.tolist()))
    )


def _is_zero_filled_sparse(dtype: Any) -> bool:
    """Return whether `dtype` is a pandas `SparseDtype` whose `fill_value` is 0."""
    fill_value = getattr(dtype, "fill_value", None)
    return isinstance(fill_value, int | float | np.number | np.bool_) and bool(
        fill_value == 0
    )


def _as_csc(columns: list[Any], n_rows: int, dtype: DType) -> Array:
    from scipy import sparse

    def get_entries(column: Any) -> tuple[HostArray, HostArray]:
        if _is_zero_filled_sparse(column.dtype):
            return column.sp_values.astype(dtype), column.sp_index.indices
        values = column.to_numpy(dtype, na_value=np.nan)
        return values[values != 0], np.flatnonzero(values)

    values, row_indices = zip(*map(get_entries, columns), strict=True)
    entries = np.concatenate(values), np.concatenate(row_indices)
    indptr = np.cumsum([0, *map(len, row_indices)])
    return sparse.csc_array((*entries, indptr), shape=(n_rows, len(columns)))
