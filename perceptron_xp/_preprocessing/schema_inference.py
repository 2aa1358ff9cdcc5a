"""Inference of a `TableSchema` from training data, and its revision by further data.

The result does not depend on how the rows of one call are split into chunks.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._utils.array_api import HostArray, is_sparse
from .column_types import (
    IGNORED,
    NUMERIC,
    UNSEEN_CATEGORY,
    CategoricalType,
    ColumnType,
    DatetimeType,
)
from .column_values import ErrorHint, InvalidValueError
from .feature_mapping import place_new_features
from .imputation import (
    MAX_SAMPLED_ROWS,
    ChunkStatistics,
    compute_chunk_statistics,
    compute_column_means,
)
from .schema import TableSchema
from .table import Table
from .tfidf import TfidfEncoder, TokenizationCache
from .type_inference import (
    EMPTY_TYPE,
    MIN_LEVEL_ROWS,
    ColumnSummary,
    TextCounts,
    infer_column_type,
    merge_summaries,
    summarize_column,
)

_MAX_OBSERVED_VALUES = 64
"""In a stream, a string column's type is provisional up to this many unique values."""

type ChunkMapper = Callable[[Callable[[Table, int], Any]], list[Any]]
"""Calls `function(chunk, start_row)` for each chunk, and returns the results."""
type _AnyType = ColumnType | TfidfEncoder


class SchemaOptions(NamedTuple):
    """The parameters of a training call that affect the schema."""

    fill_missing: bool
    column_types: Mapping[Any, str] | None = None
    is_incremental: bool = False
    """Whether the rows are one batch of a stream."""


class ChunkedTable(NamedTuple):
    """A table that is read one chunk at a time."""

    template: Table
    """The table itself, or one with the same columns and no rows."""
    n_rows: int
    map_chunks: ChunkMapper
    """It is called at most twice."""

    @staticmethod
    def from_table(table: Table) -> "ChunkedTable":
        """Wrap an in-memory table as a single chunk."""
        return ChunkedTable(table, table.shape[0], lambda apply: [apply(table, 0)])


class DroppedColumnWarning(UserWarning):
    """No value of a column recurs. `args` is that of an `InvalidValueError`."""

    def __str__(self) -> str:
        return str(InvalidValueError(*self.args))


def infer_schema(
    table: Table,
    options: SchemaOptions,
    previous: TableSchema | None = None,
    column_indices: Sequence[int] | None = None,
) -> TableSchema:
    """Call `infer_schema_from_chunks` for an in-memory table."""
    chunks = ChunkedTable.from_table(table)
    return infer_schema_from_chunks(chunks, options, previous, column_indices)


def infer_schema_from_chunks(
    chunks: ChunkedTable,
    options: SchemaOptions,
    previous: TableSchema | None = None,
    column_indices: Sequence[int] | None = None,
) -> TableSchema:
    """Infer the column types and fill values of a table, or revise those of `previous`.

    Parameters
    ----------
    chunks : ChunkedTable
    options : SchemaOptions
        With `previous`, that schema decides whether missing values are filled.
    previous : TableSchema, optional
        The schema so far. It gains the table's new columns, categories, terms, date
        parts and missing-value indicators, and is returned itself if nothing changes.
    column_indices : sequence of int, optional
        The index in the table of each schema column. By default they are in order.

    Raises
    ------
    ValueError
        If a value does not match its column's type, `options.column_types` names an
        unknown column, or no column has a feature.
    """
    table = chunks.template
    indices = column_indices or range(table.shape[1])
    n_columns, n_previous = len(indices), previous.n_columns if previous else 0
    names = previous.names if previous and n_previous == n_columns else table.names
    schema = replace(
        previous or TableSchema(n_columns),
        n_columns=n_columns,
        names=names,
        has_optional_keys=table.has_absent_keys
        or bool(previous and (previous.has_optional_keys or n_previous < n_columns)),
    )
    if not chunks.n_rows:
        return previous or schema
    if previous:
        options = options._replace(fill_missing=previous.fill_values is not None)
    declared = _resolve_declared_types(options, schema, table)
    if declared or schema.column_types or table.matrix is None:
        schema = _infer_types(chunks, indices, schema, n_previous, declared, options)
    if (options.fill_missing or schema.column_types) and not (
        is_sparse(table.matrix) and schema.is_numeric
    ):
        schema = _add_statistics(chunks, indices, schema, previous, declared, options)
    if n_columns and not schema.n_features:
        raise ValueError(
            "No column of X gives a feature: each is ignored, or has no value that "
            "recurs. Set the type of one to 'text' or 'category' in column_types."
        )
    if previous is None:
        return schema
    if _is_unchanged(previous, schema):
        return previous
    return place_new_features(previous, schema)


def _is_unchanged(old: TableSchema, new: TableSchema) -> bool:
    def get_fields(schema: TableSchema) -> tuple[Any, ...]:
        layout = schema.n_columns, schema.column_types, schema.indicator_columns
        return *layout, schema.has_optional_keys, schema.observed_values

    return get_fields(old) == get_fields(new) and all(
        a is b or np.array_equal(a, b)  # type: ignore[arg-type]
        for a, b in (
            (old.fill_values, new.fill_values),
            (old.fill_counts, new.fill_counts),
        )
    )


def _resolve_declared_types(
    options: SchemaOptions, schema: TableSchema, table: Table
) -> dict[int, str]:
    """Return `options.column_types` by column index. A name precedes an index."""
    if not options.column_types:
        return {}
    indices: dict[Any, int] = {j: j for j in range(schema.n_columns)}
    indices.update((name, j) for j, name in enumerate(schema.names or ()))
    unknown = [key for key in options.column_types if key not in indices]
    if unknown and not (options.is_incremental and table.has_record_rows):
        raise ValueError(
            f"column_types names the column {unknown[0]!r}, but X has the columns "
            f"{list(schema.names or indices)[:20]}. Use one of those, or an index."
        )
    return {indices[k]: v for k, v in options.column_types.items() if k in indices}


def _infer_types(
    chunks: ChunkedTable,
    indices: Sequence[int],
    schema: TableSchema,
    n_previous: int,
    declared: Mapping[int, str],
    options: SchemaOptions,
) -> TableSchema:
    """Return `schema` with each column's type inferred, revised or extended."""
    table, observed = chunks.template, dict(schema.observed_values)
    types: dict[int, _AnyType | None] = {}
    reads_text: dict[int, bool] = {}
    for j in range(schema.n_columns):
        old, name = schema.column_types.get(j, NUMERIC), declared.get(j)
        is_empty = isinstance(old, CategoricalType) and old.is_empty
        is_new = j >= n_previous or is_empty or name not in (None, old.name)
        types[j] = IGNORED if name == "ignore" else None if is_new else old
        has_strings = isinstance(types[j], CategoricalType | TfidfEncoder)
        if name != "ignore" and (is_new or has_strings or j in observed):
            reads_text[j] = has_strings or j in observed or name in ("category", "text")
    requests = [(indices[j], as_text) for j, as_text in reads_text.items()]
    results = (
        chunks.map_chunks(partial(_summarize_columns, requests)) if requests else []
    )
    for j, *summaries in zip(reads_text, *results, strict=True):
        with table.attribute_errors_to(indices[j]):
            types[j], values = _revise_type(
                types[j],
                merge_summaries(summaries),
                observed.pop(j, None),
                declared.get(j),
                options.is_incremental,
                table.tokenization_cache,
            )
        if types[j] is EMPTY_TYPE and not (options.fill_missing or values):
            types[j] = NUMERIC  # so that encoding reports the missing value
        if values:
            observed[j] = values
        if types[j] is IGNORED:
            problem = "no value recurs, as in a column of IDs, so it is ignored"
            name = table.names[indices[j]] if table.names else None
            arguments = problem, None, indices[j], ErrorHint.DECLARE_TYPE, name
            warnings.warn(DroppedColumnWarning(*arguments), stacklevel=2)
    column_types = {
        j: t for j, t in types.items() if t is not None and t is not NUMERIC
    }
    return replace(schema, column_types=column_types, observed_values=observed)


def _summarize_columns(
    requests: Sequence[tuple[int, bool]], table: Table, start_row: int
) -> list[ColumnSummary]:
    summaries = []
    for j, as_text in requests:
        with table.attribute_errors_to(j):
            summaries.append(summarize_column(table[j], as_text))
    return summaries


def _revise_type(
    old: _AnyType | None,
    summary: ColumnSummary,
    observed: TextCounts | None,
    declared: str | None,
    is_incremental: bool,
    cache: TokenizationCache,
) -> tuple[_AnyType, TextCounts | None]:
    """Return a column's type after the rows of `summary`, and the values to remember.

    While the type is provisional, each new value has it inferred again from them all.
    """
    infer = partial(infer_column_type, declared=declared, cache=cache)
    if not isinstance(summary, TextCounts):
        return old or infer(summary, is_incremental=is_incremental), observed
    if old and observed and summary.counts.keys() <= observed.counts.keys():
        return old, observed
    new, values = old, summary
    if observed:
        values = TextCounts(Counter(observed.counts), observed.type_hint)
        values.counts.update(summary.counts)
    is_provisional = bool(observed) or (old is None and is_incremental)
    if old is None or observed:
        new = infer(values, is_incremental=is_provisional)
    assert new is not None
    if old and old.feature_key == new.feature_key:
        new = _extend_type(old, summary.counts, is_incremental, cache)
    has_few_values = len(values.counts) <= _MAX_OBSERVED_VALUES or new is EMPTY_TYPE
    has_values = bool(values.counts.keys() - {""})
    return new, values if is_provisional and has_few_values and has_values else None


def _extend_type(
    column_type: _AnyType,
    counts: Mapping[str, int],
    is_incremental: bool,
    cache: TokenizationCache,
) -> _AnyType:
    """Return `column_type` with the new categories or terms of `counts` appended."""
    if isinstance(column_type, TfidfEncoder):
        return column_type.with_new_terms(counts, cache)
    if not isinstance(column_type, CategoricalType):
        return column_type
    min_rows = MIN_LEVEL_ROWS if column_type.pools_rare and not is_incremental else 1
    new_levels = sorted(
        text
        for text, row_count in counts.items()
        if row_count >= min_rows and column_type.parse_value(text) == UNSEEN_CATEGORY
    )
    if not new_levels:
        return column_type
    return replace(
        column_type, categories=column_type.categories.with_strings(new_levels)
    )


def _add_statistics(
    chunks: ChunkedTable,
    indices: Sequence[int],
    schema: TableSchema,
    previous: TableSchema | None,
    declared: Mapping[int, str],
    options: SchemaOptions,
) -> TableSchema:
    """Return `schema` with its date parts, fill values and indicators up to date."""
    has_fill = options.fill_missing
    fill_values, counts = _carry_over_fill_values(previous, schema)
    if previous and schema.is_numeric and chunks.template.matrix is not None:
        is_complete = (
            chunks.template.shape[0] and not chunks.template.has_missing_values
        )
        if is_complete and counts.min() >= MAX_SAMPLED_ROWS:
            return schema
    types, columns = dict(schema.column_types), []
    parsed_types: dict[int, ColumnType] = {}
    for j, table_index in enumerate(indices):
        column_type = types.get(j, NUMERIC)
        if isinstance(column_type, CategoricalType):
            fill_values[j] = 0 if column_type.has_missing_category else UNSEEN_CATEGORY
            # Only a column that had no missing value at first needs an indicator.
            if not (previous and has_fill) or column_type.has_missing_category:
                continue
        if isinstance(column_type, ColumnType) and column_type is not IGNORED:
            columns.append(j)
            parsed_types[table_index] = column_type
    if not columns:
        return replace(
            schema,
            fill_values=fill_values if has_fill else None,
            fill_counts=None,
            indicator_columns=(),
        )
    stride = -(-chunks.n_rows // MAX_SAMPLED_ROWS)
    statistics: list[ChunkStatistics] = chunks.map_chunks(
        partial(compute_chunk_statistics, parsed_types, stride)
    )
    for i in set[int]().union(*(chunk.time_columns for chunk in statistics)):
        if isinstance(date_type := types[columns[i]], DatetimeType):
            types[columns[i]] = replace(date_type, has_time=True)
    if not has_fill:
        return replace(schema, column_types=types)

    means, n_values = compute_column_means(statistics)
    has_missing = np.any([chunk.has_missing for chunk in statistics], axis=0)
    indicators = set(schema.indicator_columns).intersection(columns)
    for i, j in enumerate(columns):
        if isinstance(types.get(j), CategoricalType):
            counts[j] = MAX_SAMPLED_ROWS
        elif n_values[i] and counts[j] < MAX_SAMPLED_ROWS:
            counts[j] += n_values[i]
            fill_values[j] += (means[i] - fill_values[j]) * (n_values[i] / counts[j])
        elif not counts[j] and j not in declared:
            types[j], has_missing[i] = EMPTY_TYPE, False  # its type is still unknown
        if has_missing[i]:
            indicators.add(j)
    fill_values[~np.isfinite(fill_values)] = 0
    return replace(
        schema,
        column_types=dict(sorted(types.items())),
        fill_values=fill_values,
        fill_counts=counts if options.is_incremental else None,
        indicator_columns=tuple(sorted(indicators)),
    )


def _carry_over_fill_values(
    previous: TableSchema | None, schema: TableSchema
) -> tuple[HostArray, HostArray]:
    """Return the fill values so far, and their counts: zeros for a changed type."""
    fill_values, counts = (
        np.zeros(schema.n_columns),
        np.zeros(schema.n_columns, np.int64),
    )
    if previous and previous.fill_values is not None:
        fill_values[: previous.n_columns] = previous.fill_values
        old_counts = previous.fill_counts
        counts[: previous.n_columns] = (
            MAX_SAMPLED_ROWS if old_counts is None else old_counts
        )
        for j in {*previous.column_types, *schema.column_types}:
            old, new = (s.column_types.get(j, NUMERIC) for s in (previous, schema))
            if old.feature_key != new.feature_key:
                fill_values[j] = counts[j] = 0
    return fill_values, counts
