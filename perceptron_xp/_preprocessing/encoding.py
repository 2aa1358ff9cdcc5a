"""Encoding of input data as a feature matrix, according to a `TableSchema`."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np

from .._utils.array_api import Array, HostArray, is_sparse, to_dense_host
from .._utils.dataframes import (
    ColumnNames,
    check_column_names,
    check_unique_names,
    is_series,
)
from .._utils.validation import as_matrix, check_finite, check_n_features
from .column_types import IGNORED, FeatureEntries, as_dictionary_column
from .column_values import (
    MAX_EXACT_INTEGER,
    DictionaryColumn,
    ErrorHint,
    InvalidValueError,
    convert_column,
    format_value,
    normalize_text,
    normalize_value,
)
from .schema import TableSchema
from .table import Table, as_records, as_table, convert_records, list_keys
from .tfidf import TokenizedTexts


def encode_table(
    schema: TableSchema, table: Table, column_indices: Sequence[int]
) -> Array:
    """Encode `table` as a dense or CSR feature matrix.

    `column_indices[j]` is the index in `table` of the schema's column `j`.
    """
    return _to_model_order(schema, _encode_columns(schema, table, column_indices))


def _to_model_order(schema: TableSchema, matrix: Array) -> Array:
    order = schema.feature_order
    return order.reorder_columns(matrix) if order else matrix


def _encode_columns(
    schema: TableSchema, table: Table, column_indices: Sequence[int]
) -> Array:
    n_rows, fill_values = table.shape[0], schema.fill_values
    if not n_rows:
        return np.empty((0, schema.n_features))
    entries: list[tuple[Any, Any]] = []
    indicators = []
    for j, column_type, start in schema.non_tfidf_columns:
        with table.attribute_errors_to(column_indices[j]):
            parsed = column_type.parse_column(table[column_indices[j]])
            is_missing = np.isnan(parsed)
            is_row_missing = is_missing if parsed.ndim == 1 else is_missing.any(axis=1)
            if is_row_missing.any():
                if fill_values is None:
                    row = int(is_row_missing.argmax())
                    raise InvalidValueError.from_problem(
                        "the value is missing", ErrorHint.FILL_MISSING, row
                    )
                parsed = np.where(is_missing, fill_values[j], parsed)
        entries += [
            (start + offset, value)
            for offset, value in column_type.compute_entries(parsed)
        ]
        if j in schema.indicator_features:
            indicators.append((schema.indicator_features[j], is_row_missing))
    if not schema.is_sparse:
        return _build_dense_matrix(
            entries + indicators, n_rows, schema.n_non_tfidf_features
        )
    from scipy import sparse

    parts = (
        [
            _build_sparse_matrix(
                entries + indicators, n_rows, schema.n_non_tfidf_features
            )
        ]
        if entries
        else []
    )
    for j, encoder in schema.tfidf_encoders.items():
        with table.attribute_errors_to(column_indices[j]):
            column = as_dictionary_column(table[column_indices[j]])
        # Deduplicate again: normalization can make distinct strings equal.
        texts, unique_codes, _ = DictionaryColumn.from_strings(column.texts)
        tokenized = table.tokenization_cache[tuple(texts), encoder.has_character_ngrams]
        blocks = zip(*encoder.iter_entries(tokenized), strict=True)
        text_indices, features, values = map(np.concatenate, blocks)
        indptr = text_indices.searchsorted(np.arange(len(texts) + 1, dtype=np.int32))
        unique_rows = _build_csr_array(values, features, indptr, len(encoder.terms))
        codes = unique_codes[column.codes]
        is_identity = np.array_equal(codes, np.arange(len(texts)))
        parts.append(unique_rows if is_identity else unique_rows[codes])
    return parts[0] if len(parts) == 1 else sparse.hstack(parts, format="csr")


def _build_dense_matrix(
    entries: FeatureEntries, n_rows: int, n_features: int
) -> HostArray:
    matrix, row_offsets = np.zeros((n_rows, n_features)), np.arange(n_rows) * n_features
    for features, values in entries:
        if np.ndim(features):
            matrix.reshape(-1)[row_offsets + features] = values
        else:
            matrix[:, features] = values
    return matrix


def _build_sparse_matrix(
    entries: FeatureEntries, n_rows: int, n_features: int
) -> Array:
    shape = len(entries), n_rows
    features, values = np.empty(shape, np.int32), np.empty(shape)
    for i, entry in enumerate(entries):
        features[i], values[i] = entry
    indptr = np.arange(n_rows + 1) * len(entries)
    matrix = _build_csr_array(values.T.ravel(), features.T.ravel(), indptr, n_features)
    matrix.eliminate_zeros()
    return matrix


def _build_csr_array(values: Any, features: Any, indptr: Any, n_features: int) -> Array:
    from scipy import sparse

    index_dtype = np.int32 if len(values) < 2**31 else np.int64
    parts = (
        np.asarray(values),
        np.asarray(features, index_dtype),
        np.asarray(indptr, index_dtype),
    )
    return sparse.csr_array(parts, (len(indptr) - 1, n_features))


def encode_record(
    schema: TableSchema, record: Mapping[Any, Any], keys: ColumnNames
) -> Array | None:
    """Encode a single dict, avoiding the per-column NumPy overhead of `encode_table`.

    Returns None if the caller must fall back to `encode_table`, which handles vector
    columns and raises the errors for invalid or missing values.
    """
    features: list[int] = []
    values: list[float] = []
    indicators, fill_values = [], schema.fill_values
    try:
        for j, column_type, start in schema.non_tfidf_columns:
            raw_value = record.get(keys[j])
            if type(raw_value) is not float:
                raw_value = (
                    float(raw_value)
                    if type(raw_value) is int and abs(raw_value) < MAX_EXACT_INTEGER
                    else normalize_value(raw_value)
                )
            parsed = column_type.parse_value(raw_value)
            if isinstance(parsed, np.ndarray):
                return None
            if parsed != parsed:
                if fill_values is None:
                    return None
                parsed = float(fill_values[j])
                indicators += (
                    [schema.indicator_features[j]]
                    if j in schema.indicator_features
                    else []
                )
            for offset, value in column_type.compute_entries(parsed):
                features.append(start + offset)
                values.append(value)
        texts = [normalize_value(record.get(keys[j])) for j in schema.tfidf_encoders]
    except InvalidValueError:
        return None
    features += indicators
    values += [1.0] * len(indicators)
    if not schema.is_sparse:
        row = np.zeros((1, schema.n_non_tfidf_features))
        row.put(features, values)
        return _to_model_order(schema, row)
    start = schema.n_non_tfidf_features
    for text, encoder in zip(texts, schema.tfidf_encoders.values(), strict=True):
        if not isinstance(text, str | float):
            return None
        [(_, term_indices, tfidf_values)] = encoder.iter_entries(
            TokenizedTexts.from_texts(
                [format_value(text)], encoder.has_character_ngrams
            )
        )
        features += (start + term_indices).tolist()
        values += tfidf_values.tolist()
        start += len(encoder.terms)
    return _to_model_order(
        schema, _build_csr_array(values, features, (0, len(values)), start)
    )


def encode_features(schema: TableSchema | None, X: Any) -> Array:
    """Convert user input to the feature matrix of a model.

    Parameters
    ----------
    schema : TableSchema or None
        The schema of the training table. If None, `X` is only converted to a matrix.
    X : array, sparse matrix, dataframe, Table, dict, or list of rows, dicts or texts
        A numeric array with `schema.n_features` columns is treated as already encoded.

    Returns
    -------
    array or sparse matrix of shape (n_rows, schema.n_features)

    Raises
    ------
    ValueError
        If the columns of `X` do not match `schema`, or a value cannot be encoded.
    """
    if schema is None:
        return as_matrix(X)
    if records := _as_schema_records(schema, X):
        return _encode_records(schema, records)
    table = None if is_sparse(X) else as_table(X) or _convert_object_rows(schema, X)
    if table is None:
        X = as_matrix(X)
        if X.shape[1] != schema.n_features:
            check_n_features(X, schema.n_columns)
            check_finite(X)
            table = Table.from_matrix(to_dense_host(X))
            return encode_table(schema, table, range(X.shape[1]))
        return X
    return encode_matched_table(schema, table, _find_column_indices(schema, table))


def encode_matched_table(
    schema: TableSchema, table: Table, column_indices: Sequence[int]
) -> Array:
    """As `encode_table`, but keep the dtype and storage of an all-numeric table."""
    if schema.is_numeric and table.matrix is not None:
        if schema.fill_values is None or not table.has_missing_values:
            return as_matrix(table.matrix)
        return np.where(np.isnan(table.matrix), schema.fill_values, table.matrix)
    return encode_table(schema, table, column_indices)


def match_table_columns(
    schema: TableSchema, X: Any
) -> tuple[Table, Sequence[int]] | None:
    """Return `X` as a table and the index in it of each schema column.

    The new keys of dicts follow as further columns. Returns None if `X` is not tabular,
    or holds dicts and `schema` has no names.
    """
    if records := _as_schema_records(schema, X):
        if not schema.names:
            return None
        keys = list(dict.fromkeys([*schema.names, *list_keys(records)]))
        return convert_records(records, keys), range(len(keys))
    table = None if is_sparse(X) else as_table(X) or _convert_object_rows(schema, X)
    return (table, _find_column_indices(schema, table)) if table else None


def _as_schema_records(
    schema: TableSchema, X: Any
) -> Sequence[Mapping[Any, Any]] | None:
    """As `as_records`, but also accept a row of a pandas DataFrame."""
    names = schema.names if is_series(X) and hasattr(X, "iloc") else None
    if names and all(isinstance(name, str) and name in X.index for name in names):
        return [X.to_dict()]
    return as_records(X)


def _convert_object_rows(schema: TableSchema, X: Any) -> Table | None:
    """Wrap rows of Python objects, such as the result of `DataFrame.to_numpy`."""
    is_sequence = isinstance(X, list | tuple)
    if not schema.column_types or not (is_sequence or isinstance(X, np.ndarray)):
        return None
    rows = np.array(X, object) if is_sequence else X
    if rows.shape[1:] != (schema.n_columns,) or rows.dtype.kind not in "OUT":
        return None
    return Table(None, rows.shape, lambda j: convert_column(rows[:, j].tolist()))


def _find_column_indices(schema: TableSchema, table: Table) -> Sequence[int]:
    """Return the index in `table` of each schema column, matching by name if possible.

    An all-numeric schema requires the training order, as scikit-learn does.
    """
    expected, actual = schema.names, table.names
    if expected and actual and expected != actual:
        indices_by_name = {
            normalize_text(str(name)): j for j, name in enumerate(actual)
        }
        indices = [
            indices_by_name.get(normalize_text(str(name)), -1) for name in expected
        ]
        is_unique_match = len(indices_by_name) == len(actual) and all(
            index >= 0 or schema.column_types.get(j) is IGNORED
            for j, index in enumerate(indices)
        )
        if is_unique_match and (
            indices == list(range(len(actual))) or not schema.is_numeric
        ):
            return indices
        check_unique_names(actual)
        check_column_names(actual, expected)
    check_n_features(table, schema.n_columns)
    return range(schema.n_columns)


def _encode_records(schema: TableSchema, records: Sequence[Mapping[Any, Any]]) -> Array:
    """Encode dicts. Unknown keys are ignored, and absent keys are missing values."""
    if (keys := schema.names) is None:
        raise ValueError(
            "X contains dicts, but the model's training data had no column names. "
            "Pass rows with their values in the training column order."
        )
    input_keys = records[0].keys() if len(records) == 1 else set().union(*records)
    missing_keys = [key for key in keys if key not in input_keys]
    if missing_keys and not schema.has_optional_keys:
        _check_key_spelling(missing_keys, input_keys - set(keys), keys)
    row = encode_record(schema, records[0], keys) if len(records) == 1 else None
    if row is None:
        return encode_table(schema, convert_records(records, keys), range(len(keys)))
    return row


def _check_key_spelling(
    missing_keys: list[Any], unknown_keys: set[Any], keys: ColumnNames
) -> None:
    """Raise if no key matches, or an unknown key resembles one of `missing_keys`."""
    if unknown_keys and len(missing_keys) == len(keys):
        check_column_names(tuple(map(str, unknown_keys)), keys)
    names = {str(key).casefold(): key for key in missing_keys}
    for key in unknown_keys:
        for match in get_close_matches(str(key).casefold(), names, 1, 0.8):
            raise ValueError(
                f"X has the key {key!r}, but lacks the model's {names[match]!r}. Use "
                "the training key or, if that value is missing, pass None for it."
            )
