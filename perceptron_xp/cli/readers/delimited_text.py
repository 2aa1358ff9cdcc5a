"""Reader for CSV, TSV and whitespace-separated tables, parsed with Polars.

The decimal separator is detected separately for each column.
"""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ..._preprocessing.column_values import (
    MISSING_MARKERS,
    ColumnValues,
    DictionaryColumn,
    TypeHintLevel,
    parse_number,
)
from ..._preprocessing.table import Table
from ..._utils.array_api import FLOAT64, HostArray
from ..messages import format_count, print_error
from . import sniffing
from .columnar import dictionary_encode_series
from .records import RecordParser
from .sniffing import Dialect, ExpectedTable, is_numeric_text
from .table_file import InputFile, ReadRequest, TableFile

_DECIMAL_COMMA_PATTERN = r"^[-+]?\d*,\d+([eE][-+]?\d+)?$"
_DECIMAL_POINT_PATTERN = r"^[-+]?\d*\.\d+([eE][-+]?\d+)?$"
_THOUSANDS_PATTERN = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


class _DecimalCommaDetector(NamedTuple):
    """Detection of the columns that use a decimal comma."""

    is_forced: bool
    """Whether --decimal_comma was passed."""
    training_columns: Collection[int]
    """The columns that had decimal commas in training."""
    delimiter: str
    make_error: Callable[[int, int, str], ValueError]

    def find_columns(self, columns: dict[int, pl.Series]) -> list[int]:
        """Return the keys of `columns` with decimal commas. Raise if ambiguous."""
        columns = {j: values.str.strip_chars() for j, values in columns.items()}
        comma_columns = [
            j
            for j in columns
            if self.is_forced or self._has_decimal_commas(j, columns[j])
        ]
        if comma_columns or (self.training_columns and self.delimiter != ","):
            for j, values in columns.items():
                has_point = values.str.contains(_DECIMAL_POINT_PATTERN)
                if has_point.any() and (
                    j in comma_columns
                    or not _has_unambiguous_separator(values, has_point)
                ):
                    row = has_point.arg_true()[0]
                    raise self.make_error(
                        row,
                        j,
                        f"{values[row]!r} has a point, but this table or the training "
                        "table has decimal commas. Remove it if it is a thousands "
                        "separator",
                    )
        return comma_columns

    def _has_decimal_commas(self, column: int, values: pl.Series) -> bool:
        has_comma = values.str.contains(_DECIMAL_COMMA_PATTERN)
        is_number = has_comma | values.cast(pl.Float64, strict=False).is_not_null()
        if (
            not has_comma.any()
            or 2 * is_number.sum() < (~values.is_in(list(MISSING_MARKERS))).sum()
        ):
            return False
        is_unambiguous = (
            _has_unambiguous_separator(values, has_comma)
            and not values.str.contains(_DECIMAL_POINT_PATTERN).any()
        )
        if self.delimiter != "," and (
            is_unambiguous or column in self.training_columns
        ):
            return True
        row = has_comma.arg_true()[0]
        raise self.make_error(
            row,
            column,
            f"{values[row]!r} has a comma. If that is a decimal comma, pass "
            "--decimal_comma; if it separates thousands, remove it",
        )


def _has_unambiguous_separator(values: pl.Series, has_separator: pl.Series) -> bool:
    """Return whether any value has a separator that can't be a thousands separator."""
    return bool((has_separator & ~values.str.contains(_THOUSANDS_PATTERN)).any())


def _parse_numeric_series(values: pl.Series, has_decimal_commas: bool) -> pl.Series:
    """Parse as Float64, or keep strings if any value is neither numeric nor missing."""
    values = values.str.strip_chars()
    if has_decimal_commas:
        with_points = values.str.replace(",", ".", literal=True)
        values = with_points.zip_with(
            values.str.contains(_DECIMAL_COMMA_PATTERN), values
        )
    numbers = values.cast(pl.Float64, strict=False)
    unparsed = values.filter(numbers.is_null())
    return numbers if unparsed.is_in(list(MISSING_MARKERS)).all() else values


_SEP_LINE_PATTERN = re.compile(r'"?sep=(.)"?\W*?\n', re.IGNORECASE)
# The names that R and pandas give to an index column.
_INDEX_COLUMN_NAMES = ("", "Unnamed: 0")


def _create_parser(
    text: str,
    n_skipped: int,
    dialect: Dialect,
    expected: ExpectedTable | None,
    is_label_file: bool = False,
) -> RecordParser:
    """Detect the delimiter and the quoting of `text` after `n_skipped` lines."""
    text = "".join(text.split("\n", n_skipped)[n_skipped:])
    text += "\n" * (not text.endswith("\n"))
    if sep_line := _SEP_LINE_PATTERN.match(text):
        text, n_skipped = text[sep_line.end() :], n_skipped + sep_line[0].count("\n")
    non_blank_lines = re.finditer(r"(?m)^[^\S\n]*+.+\n", text)
    lines = [line[0] for line in islice(non_blank_lines, sniffing.HEAD_ROWS)]
    has_spaces_in_values = (is_label_file and len(lines) > 1) or bool(
        expected and expected.has_free_text
    )
    excluded = "," * dialect.decimal_comma + " " * has_spaces_in_values
    delimiter: str = dialect.delimiter or (
        sep_line[1] if sep_line else sniffing.detect_delimiter(lines, excluded)
    )
    single_quotes = sniffing.has_single_quotes(lines, delimiter)
    return RecordParser(text, n_skipped + 1, delimiter, single_quotes)


def _limit_skipped_lines(
    text: str, dialect: Dialect, expected: ExpectedTable | None
) -> int:
    """Return `dialect.skip_lines`, or fewer if those lines include a data row.

    The header of such a row is kept too.
    """
    try:
        parser = _create_parser(text, dialect.skip_lines, dialect, expected)
    except ValueError:  # the cut is inside a quoted field, or the file is invalid
        return 0
    rows = [fields for _, fields in parser.read_head()[0]]
    if not rows:
        return 0
    if not sniffing.is_data_row(rows[0], rows[1:]):
        return dialect.skip_lines  # the header is below the skipped lines
    n_columns, has_header = min(map(len, rows)), False
    line_dialect = replace(dialect, delimiter=parser.delimiter)
    for index, line in enumerate(text.split("\n", dialect.skip_lines)[:-1]):
        fields, is_full_width = list[str](), False
        with suppress(ValueError):  # a blank line, or an unmatched quote
            line_parser = _create_parser(line, 0, line_dialect, expected)
            [(_, fields)], [field_count] = line_parser.read_head()
            is_full_width = field_count >= n_columns and len(fields) >= min(
                n_columns, 2
            )
        if is_full_width and sniffing.is_data_row(fields, rows):
            return index - has_header
        has_header = is_full_width and len(fields) >= n_columns > 1
    return dialect.skip_lines


class TextFile(TableFile):
    """A delimited text file. See `open_table` for `dialect` and `expected`.

    If `is_label_file`, a space is not a delimiter unless the file has only one line.
    `n_rows` is the row count that an Armadillo text header declares.
    """

    dtype = FLOAT64
    _record_indices: HostArray | None = None
    """The record index of each row, if blank records were dropped."""
    _header_width = 0
    """The header's field count, including trailing empty fields."""

    def __init__(
        self,
        source: InputFile,
        dialect: Dialect,
        expected: ExpectedTable | None = None,
        *,
        is_label_file: bool = False,
        n_rows: int | None = None,
    ) -> None:
        super().__init__(source)
        self._dialect, self._declared_n_rows = dialect, n_rows
        text, n_skipped = source.read_text(dialect.encoding), dialect.skip_lines
        if n_skipped and dialect.is_skip_shared:
            n_skipped = _limit_skipped_lines(text, dialect, expected)
            if n_skipped < dialect.skip_lines:
                print_error(
                    f"note: {self.path}: --skip_lines stops at line {n_skipped + 1}, "
                    "where the table starts."
                )
        try:
            self._parser = _create_parser(
                text, n_skipped, dialect, expected, is_label_file
            )
            self._detect_layout(expected, is_label_file)
        except ValueError as error:
            raise ValueError(f"{self.path}, {error}") from None

    def _detect_layout(
        self, expected: ExpectedTable | None, is_label_file: bool
    ) -> None:
        """Set the column count and names, and skip the title rows and the header."""
        head, field_counts = self._parser.read_head()
        if not head:
            raise ValueError("line 1: the file has no rows.")
        n_titles = sniffing.count_title_rows(head, field_counts[0], expected)
        head = head[n_titles:]
        has_header, (self._widest_line, first) = self._dialect.header, head[0]
        self.n_columns, self.is_header_inferred = len(first), has_header is None
        if has_header is None and not (is_label_file and len(head) == 1):
            has_header = sniffing.has_header(head, expected)
        if has_header:
            self.names, self._header_width = tuple(first), field_counts[n_titles]
            named = (
                j for j, name in enumerate(first) if name not in _INDEX_COLUMN_NAMES
            )
            self.index_columns = range(next(named, 0))
        else:
            first_rows = head if expected else head[:3]
            self._widest_line, widest = max(first_rows, key=lambda row: len(row[1]))
            # The model's last columns may be empty in all of the first rows.
            self.n_columns = max(
                len(widest), min(*field_counts, expected.n_columns if expected else 0)
            )
        if has_header or n_titles:
            self._parser.skip_to_line(head[0][0], after=bool(has_header))
        self._head = [fields for _, fields in head[bool(has_header) :]]
        delimiter = self._parser.delimiter
        delimiter_name = sniffing.DELIMITER_NAMES.get(delimiter, repr(delimiter))
        self.format_description = f"text with {'a' if has_header else 'no'} header"
        self.format_description += " under a title" * bool(n_titles)
        self.format_description += f", separated by {delimiter_name}" * (
            self.n_columns > 1
        )

    def describe_row(self, row: int) -> str:
        record = row if self._record_indices is None else int(self._record_indices[row])
        return f"line {self._parser.get_line_number(record)}"

    def read_single_row(self) -> DictionaryColumn | None:
        is_single_row = len(self._head) == 1 and not self.names
        return (
            DictionaryColumn.from_strings(self._head[0], TypeHintLevel.UNTYPED)
            if is_single_row
            else None
        )

    def read_columns(
        self, request: ReadRequest
    ) -> tuple[Table, DictionaryColumn | None]:
        numeric_columns = [
            j
            for j in request.features
            if j not in request.text_columns
            and 2 * self._count_non_numeric(j) <= len(self._head)
        ]
        parse_as_strings = self._dialect.decimal_comma or request.decimal_comma_columns
        rows = self._drop_blank_rows(
            self._parse_rows([] if parse_as_strings else numeric_columns, request),
            request,
        )
        if self._declared_n_rows not in (None, len(rows)):
            raise ValueError(
                f"{self.path} has {format_count(len(rows), 'row')}, which differs from "
                "the row count in its second line. Copy it again."
            )
        columns = rows.get_columns()
        unparsed = {
            j: columns[j] for j in numeric_columns if columns[j].dtype == pl.String
        }
        detector = _DecimalCommaDetector(
            self._dialect.decimal_comma,
            request.decimal_comma_columns,
            self._parser.delimiter,
            self.make_error,
        )
        self.decimal_comma_columns = detector.find_columns(unparsed)
        self.format_description += ", with decimal commas" * bool(
            self.decimal_comma_columns
        )
        for j, values in unparsed.items():
            columns[j] = _parse_numeric_series(values, j in self.decimal_comma_columns)
        features = [columns[j] for j in request.features]
        label = None if request.label is None else columns[request.label]
        labels = (
            None
            if label is None
            else dictionary_encode_series(label, TypeHintLevel.UNTYPED)
        )
        if features and pl.String not in {column.dtype for column in features}:
            is_all_int16 = all(column.dtype == pl.Int16 for column in features)
            matrix = pl.DataFrame(features).to_numpy(order="c")
            dtype = np.float32 if is_all_int16 else np.float64
            return Table.from_matrix(matrix.astype(dtype, copy=False)), labels

        def read_column(j: int) -> ColumnValues:
            if features[j].dtype == pl.String:
                return dictionary_encode_series(features[j], TypeHintLevel.UNTYPED)
            return features[j].cast(pl.Float64).to_numpy()

        return Table(None, (len(rows), len(features)), read_column), labels

    def _count_non_numeric(self, column: int) -> int:
        fields = (row[column] for row in self._head if column < len(row))
        return sum(
            not (field in MISSING_MARKERS or is_numeric_text(field)) for field in fields
        )

    def _parse_rows(
        self, numeric_columns: list[int], request: ReadRequest
    ) -> pl.DataFrame:
        """Parse all records, with numeric dtypes where possible to save memory.

        Tries Int16 or Float64 for `numeric_columns`, then Float64 only, then strings.
        """
        string_dtypes, tried = [pl.String] * self.n_columns, []
        wide_dtypes: list[Any] = list(string_dtypes)
        narrow_dtypes = list(wide_dtypes)
        for j in numeric_columns:
            fields = [row[j] for row in self._head if j < len(row) and row[j]]
            if any("," in field for field in fields):
                # Keep strings, to detect decimal points mixed with decimal commas.
                wide_dtypes = narrow_dtypes = list(string_dtypes)
                break
            if all(parse_number(field) is not None for field in fields):
                fits_int16 = all(
                    field.isdecimal() and len(field) < 4 for field in fields
                )
                wide_dtypes[j], narrow_dtypes[j] = (
                    pl.Float64,
                    pl.Int16 if fits_int16 else pl.Float64,
                )
        for dtypes in (narrow_dtypes, wide_dtypes, string_dtypes):
            if dtypes not in tried:
                tried.append(dtypes)
                with suppress(pl.exceptions.PolarsError):
                    rows = self._parser.parse_records(dtypes)
                    if self._parser.delimiter != " " or not rows[:, -1].has_nulls():
                        return rows
        self._merge_unquoted_text(request)
        self._check_field_counts(request)
        return self._parser.parse_records(string_dtypes, truncate=True)

    def _merge_unquoted_text(self, request: ReadRequest) -> None:
        """Merge surplus fields into the only feature, if it is free text.

        Any column but the labels must be numeric, so that no other can have caused the
        surplus. A label after the text must also occur in a record without a surplus.
        """
        parser, label, n_columns = self._parser, request.label, self.n_columns
        non_numeric = [
            j for j in range(n_columns) if j != label and self._count_non_numeric(j)
        ]
        if len(non_numeric) != 1 or non_numeric != list(request.features):
            return
        [column] = non_numeric
        head_texts = (" ".join(row[column : column + 1]) for row in self._head)
        if parser.delimiter in " \t" or not any(" " in text for text in head_texts):
            return
        rows = [parser.get_fields(i) for i in range(len(parser.record_texts))]
        records = [i for i, row in enumerate(rows) if len(row) > n_columns]
        if label is not None and label > column:
            labels = {row[label].strip(' "') for row in rows if len(row) == n_columns}
            records = [
                i for i in records if rows[i][label - n_columns].strip(' "') in labels
            ]
        parser.merge_fields(records, column, n_columns)

    def _check_field_counts(self, request: ReadRequest) -> None:
        """Raise for a record with too many fields, or too few if space-delimited.

        A short space-delimited record does not show which of its fields is missing.
        """
        parser, is_space_delimited = self._parser, self._parser.delimiter == " "
        for i in range(len(parser.record_texts)):
            n_fields = len(parser.get_fields(i))
            if self.n_columns < n_fields <= self._header_width:
                if request.ignore_unnamed_columns:
                    continue
                raise ValueError(
                    f"{self.path}, line {parser.get_line_number(i)} has a value in "
                    f"column {n_fields}, which has no name in the header. Quote any "
                    "value that contains the delimiter, or select the columns with "
                    "--label_column and --feature_columns."
                )
            if n_fields > self.n_columns:
                hint = "Quote any value that contains the delimiter"
            elif is_space_delimited and 0 < n_fields < self.n_columns:
                hint = "Write NA for a missing value"
            else:
                continue
            raise ValueError(
                f"{self.path}, line {parser.get_line_number(i)} has "
                f"{format_count(n_fields, 'field')}, but line {self._widest_line} has "
                f"{max(self.n_columns, self._header_width):,}. {hint}."
            )

    def _drop_blank_rows(
        self, rows: pl.DataFrame, request: ReadRequest
    ) -> pl.DataFrame:
        """Drop blank lines and, unless `request.keep_empty_rows`, rows of empty fields.

        In a one-column table, a blank line before the last value is a row of empty
        fields.
        """
        is_empty = pl.repeat(True, len(rows), eager=True)
        for column in reversed(rows.get_columns()):
            if column.dtype == pl.String:
                is_empty &= column.fill_null("").str.strip_chars() == ""
            else:
                is_empty &= column.is_null()
            if not is_empty.any():
                return rows
        keep, n_empty_rows = ~is_empty.to_numpy(), 0
        last_non_empty = max(np.flatnonzero(keep)[-1:].tolist(), default=-1)
        for i in is_empty.arg_true():
            if self._parser.record_texts[i].strip(" \n") or (
                self.n_columns == 1 and i < last_non_empty
            ):
                keep[i], n_empty_rows = (
                    request.keep_empty_rows,
                    n_empty_rows + (i < last_non_empty),
                )
        if n_empty_rows and not request.keep_empty_rows and request.label is None:
            print_error(
                f"note: {self.path}: ignored {format_count(n_empty_rows, 'empty row')}."
            )
        self._record_indices = np.flatnonzero(keep)
        return rows.filter(keep)
