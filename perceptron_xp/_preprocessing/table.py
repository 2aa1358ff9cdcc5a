"""A uniform column-wise view of dataframes, lists of dicts and lists of texts."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from .._utils.array_api import Array, is_sparse, to_dense_host
from .._utils.dataframes import (
    ColumnNames,
    check_unique_names,
    extract_numeric_values,
    get_column_names,
    is_dataframe,
    is_series,
)
from .._utils.validation import as_matrix
from .column_values import (
    ColumnValues,
    DictionaryColumn,
    TypeHintLevel,
    ZonedColumn,
    attribute_errors_to_column,
    convert_column,
    format_value,
    has_rounded_integers,
    normalize_text,
    normalize_value,
)
from .tfidf import TokenizationCache


class Table:
    """A table whose columns are converted on first access, and then cached.

    Parameters
    ----------
    names : tuple or None
        The column names, if the input has any.
    shape : tuple of int
        `(n_rows, n_columns)`.
    read_column : callable
        Returns the values of the column with a given index.
    matrix : array, optional
        The whole table as a matrix, if all of its columns are numeric.

    Attributes
    ----------
    has_record_rows, has_absent_keys : bool
        Whether the rows are dicts, and whether one of those lacks a column's key.
    """

    def __init__(
        self,
        names: ColumnNames | None,
        shape: tuple[int, int],
        read_column: Callable[[int], ColumnValues],
        matrix: Array | None = None,
    ) -> None:
        self.names, self.shape, self.matrix = names, shape, matrix
        self.has_record_rows = self.has_absent_keys = False
        self._read_column = read_column
        self._column_cache = dict[int, ColumnValues]()
        self.tokenization_cache = TokenizationCache()

    @classmethod
    def from_matrix(cls, matrix: Array, names: ColumnNames | None = None) -> "Table":
        """Wrap a dense or sparse numeric matrix without copying it."""

        def read_column(j: int) -> ColumnValues:
            column = matrix[:, [j]]
            return np.asarray(to_dense_host(column)[:, 0], np.float64)

        return cls(names, matrix.shape, read_column, matrix)

    def __getitem__(self, j: int) -> ColumnValues:
        if j not in self._column_cache:
            with self.attribute_errors_to(j):
                self._column_cache[j] = self._read_column(j)
        return self._column_cache[j]

    @cached_property
    def has_missing_values(self) -> bool:
        """Whether `matrix` is a NumPy array that contains NaN."""
        matrix = self.matrix
        if not (isinstance(matrix, np.ndarray) and matrix.dtype.kind == "f"):
            return False
        return bool(np.isnan(matrix.min(initial=0)))

    def attribute_errors_to(self, j: int) -> AbstractContextManager[None]:
        """Return a context manager that adds column `j` to an `InvalidValueError`."""
        return attribute_errors_to_column(j, self.names and self.names[j])


def as_records(X: Any) -> Sequence[Mapping[Any, Any]] | None:
    """Return `X` as a sequence of dicts if it is one or a single dict, else None."""
    if not isinstance(X, list | tuple):
        return [X] if isinstance(X, Mapping) and not is_sparse(X) else None
    if not (X and isinstance(X[0], Mapping)):
        return None
    for row, record in enumerate(X):
        if not isinstance(record, dict | Mapping):
            raise ValueError(
                f"X is a list of dicts, but it has a {type(record).__name__} at row "
                f"{row}. Pass each row as a dict."
            )
    return X


def as_table(X: Any) -> Table | None:
    """Wrap `X` in a `Table` if it is tabular input.

    Returns
    -------
    Table or None
        None unless `X` is a dataframe, one or more dicts, an array with column names,
        or a single column of strings.
    """
    if isinstance(X, Table):
        return X
    if type(X) is np.ndarray and X.dtype.char in "df":
        return None
    if is_dataframe(X):
        return convert_dataframe(X)
    if isinstance(X, str) or type(X).__name__ == "LazyFrame":
        suggestion = "[X]" if isinstance(X, str) else "X.collect()"
        raise TypeError(f"X is a {type(X).__name__}, not a table. Pass {suggestion}.")
    if records := as_records(X):
        return convert_records(records, list_keys(records))
    if names := get_column_names(X):
        return Table.from_matrix(as_matrix(X), names)
    if is_series(X):
        name = getattr(X, "name", None)
        names = (name,) if name and isinstance(name, str) else None
        with attribute_errors_to_column(0, name):
            values = convert_series(X)
    elif isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.ndim == 1):
        if not isinstance(next((x for x in X if not _is_none_or_nan(x)), 0), str):
            return None
        with attribute_errors_to_column(0, None):
            values = convert_column(list(X))
    else:
        return None
    is_text = isinstance(values, DictionaryColumn)
    return Table(names, (len(X), 1), lambda _: values) if is_text else None


def _is_none_or_nan(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def list_keys(records: Sequence[Mapping[Any, Any]]) -> list[Any]:
    """Return the keys of all `records`, in order of first appearance."""
    return list(dict.fromkeys(key for record in records for key in record))


def convert_records(records: Sequence[Mapping[Any, Any]], keys: Sequence[Any]) -> Table:
    """Return a table with one column per key. An absent key is a missing value."""
    names = tuple(key if isinstance(key, int) else str(key) for key in keys)
    shape = len(records), len(keys)
    table = Table(
        names,
        shape,
        lambda j: convert_column([record.get(keys[j]) for record in records]),
    )
    table.has_record_rows = True
    table.has_absent_keys = min(map(len, records)) < len(keys)
    return table


def convert_dataframe(X: Any) -> Table:
    """Wrap an eager dataframe. An all-numeric one is converted to a matrix."""
    names = get_column_names(X)
    if (matrix := extract_numeric_values(X)) is None:
        frame = _wrap_dataframe(X)
        keys = frame.columns
        return Table(
            names, X.shape, lambda j: convert_series(frame.get_column(keys[j]))
        )
    numbers = Table.from_matrix(matrix)

    def read_column(j: int) -> ColumnValues:
        if isinstance(column := numbers[j], np.ndarray) and has_rounded_integers(
            column
        ):
            frame = _wrap_dataframe(X)
            return convert_series(frame.get_column(frame.columns[j]))
        return column

    return Table(names, matrix.shape, read_column, matrix)


def _wrap_dataframe(X: Any) -> Any:
    check_unique_names(get_column_names(X) or ())
    # Narwhals accepts Arrow tables, but not record batches.
    if type(X).__name__ == "RecordBatch":
        X = sys.modules["pyarrow"].table(X)
    return _import_narwhals().from_native(X, eager_only=True)


@cache
def _import_narwhals() -> Any:
    import narwhals.stable.v2 as nw

    return nw


def convert_series(series: Any) -> ColumnValues:
    """Convert a series of any dataframe library, according to its dtype."""
    nw = _import_narwhals()
    series = nw.from_native(series, series_only=True)
    dtype = series.dtype
    if dtype == nw.String:
        return _dictionary_encode_series(series, TypeHintLevel.STRING)
    if dtype in (nw.Categorical, nw.Enum):
        return _dictionary_encode_series(series, TypeHintLevel.CATEGORICAL)
    if dtype.is_float() or (
        dtype.is_integer() and dtype not in (nw.Int128, nw.UInt128)
    ):
        numbers = np.asarray(series.to_numpy(), np.float64)
        if dtype.is_float() or not has_rounded_integers(numbers):
            return numbers
    if dtype == nw.Boolean and not series.null_count():
        return np.asarray(series.to_numpy(), np.float64)
    if dtype == nw.Datetime and dtype.time_zone:
        utc, local = (
            np.asarray(times.dt.replace_time_zone(None).to_numpy())
            for times in (series.dt.convert_time_zone("UTC"), series)
        )
        return ZonedColumn(
            utc, local, dtype.time_zone if is_time_zone(dtype.time_zone) else None
        )
    if dtype in (nw.Datetime, nw.Date) or (
        dtype == nw.Array and not series.null_count()
    ):
        values = np.asarray(series.to_numpy())
        if values.dtype.kind == "M":
            return values
        if values.ndim == 2 and values.dtype.kind in "biuf":
            return values.astype(np.float64)
    return convert_column(series.to_list())


def is_time_zone(name: str) -> bool:
    """Return whether `name` is "UTC", or a zone in this machine's IANA database."""
    try:
        return name == "UTC" or bool(ZoneInfo(name))
    except (OSError, ValueError, ZoneInfoNotFoundError):
        return False


def _dictionary_encode_series(
    series: Any, type_hint: TypeHintLevel
) -> DictionaryColumn:
    if series.implementation.is_pandas():  # Narwhals has no `factorize`
        codes, uniques = series.to_native().array.factorize(use_na_sentinel=False)
        unique_values = uniques.tolist()
    else:
        nw = _import_narwhals()
        series = series.cast(nw.String).fill_null("")
        unique_values = series.unique(maintain_order=True).to_list()
        indices = list(range(len(unique_values)))
        if unique_values:
            series = series.replace_strict(
                unique_values, indices, return_dtype=nw.Int32
            )
        codes = series.to_numpy() if unique_values else np.empty(0, np.intp)
    texts = [
        normalize_text(str(value))
        if type(value) in (str, int, bool)
        else format_value(normalize_value(value))
        for value in unique_values
    ]
    return DictionaryColumn(texts, codes, type_hint)
