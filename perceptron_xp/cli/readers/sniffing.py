"""Detection of a text table's delimiter, title lines and header from its first rows.

Ambiguous input raises an error instead of being resolved by a guess.
"""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from ..._preprocessing.column_values import (
    MISSING_MARKERS,
    fold_text,
    parse_number,
    parse_number_or_boolean,
)
from ..messages import format_count

type Record = tuple[int, list[str]]
"""The line number and the fields of a row."""

HEAD_ROWS = 20
QUOTED_FIELD = r'"[^"]*+(?:""[^"]*+)*+"'
DELIMITER_NAMES = {
    ";": "semicolons",
    "\t": "tabs",
    ",": "commas",
    "|": "bars",
    " ": "spaces",
}


@dataclass(frozen=True)
class Dialect:
    """The flags for parsing text files. None means that the value is detected."""

    header: bool | None = None
    delimiter: str | None = None
    decimal_comma: bool = False
    skip_lines: int = 0
    encoding: str = "utf-8"
    is_skip_shared: bool = False
    """Whether `skip_lines` applies to two tables, of which one may have no title."""


class ExpectedTable(NamedTuple):
    """Properties of an existing model's training table, which guide detection."""

    n_columns: int
    names: frozenset[str]
    known_values: Collection[str]
    """The model's categories and class labels."""
    has_free_text: bool

    def match_names(self, fields: list[str]) -> list[bool]:
        """Return whether each of `names` is in `fields`, ignoring case and spacing."""
        folded_fields = set(map(fold_text, fields))
        return [fold_text(name) in folded_fields for name in self.names]

    def is_header(self, fields: list[str]) -> bool:
        """Return whether the model has column names, and `fields` contains them all."""
        return bool(self.names) and all(self.match_names(fields))


def is_numeric_text(text: str) -> bool:
    """Return whether `text` is a number with a decimal point or a decimal comma."""
    return parse_number(text.replace(",", ".")) is not None


def has_single_quotes(lines: list[str], delimiter: str) -> bool:
    """Return whether fields are quoted with single quotes only, as Weka writes them."""
    text, boundary = "".join(lines), rf"[{re.escape(delimiter)}\n]"
    return '"' not in text and bool(
        re.search(rf"(^|{boundary}) *'[^'\n]*' *{boundary}", text)
    )


def detect_delimiter(lines: list[str], excluded: str) -> str:
    """Return the most plausible delimiter that is not in `excluded`.

    It must split most rows. A constant field count is preferred, and then more numeric
    fields. Free text contains spaces, so a space qualifies only if it yields numbers.
    """
    quoted_pattern = rf"(?<![^\s,;|])(?:{QUOTED_FIELD}|'[^'\n]*')(?![^\s,;|])"
    unquoted = re.sub(
        quoted_pattern,
        lambda m: "q" if parse_number(m[0][1:-1]) is None else "0",
        "".join(lines),
    )

    def score_delimiter(delimiter: str) -> tuple[bool, bool, int]:
        rows = [
            line.split(delimiter.strip(" ") or None)
            for line in unquoted.split("\n")[:-1]
        ]
        field_counts = [len(fields) for fields in rows]
        n_numeric = sum(is_numeric_text(field) for fields in rows for field in fields)
        splits_most_rows = 2 * field_counts.count(1) < len(rows)
        splits_most_rows = splits_most_rows and (
            delimiter != " " or 2 * n_numeric >= len(rows)
        )
        return splits_most_rows, len(set(field_counts)) == 1, n_numeric

    best = max(
        (candidate for candidate in DELIMITER_NAMES if candidate not in excluded),
        key=score_delimiter,
    )
    return best if score_delimiter(best)[0] else ";" if "," in excluded else ","


def is_data_row(fields: list[str], rows: list[list[str]]) -> bool:
    """Return whether `fields` has no text in a column that is numeric in `rows`."""
    for column, field in enumerate(fields):
        values = [row[column] for row in rows if column < len(row)]
        is_numeric = [is_numeric_text(v) for v in values if v not in MISSING_MARKERS]
        if 2 * sum(is_numeric) > len(is_numeric) and not (
            is_numeric_text(field) or field in MISSING_MARKERS
        ):
            return False
    return not (rows and _is_range_header(fields, rows[0]))


def _has_group_names(rows: list[list[str]]) -> bool:
    """Return whether `rows` start with merged spreadsheet cells above the header."""
    return (
        len(rows) > 2
        and "" in rows[0][1:]
        and all(rows[1][1:])
        and not any(map(is_numeric_text, rows[0] + rows[1]))
        and not is_data_row(rows[1], rows[2:])
    )


def count_title_rows(
    head: list[Record], first_field_count: int, expected: ExpectedTable | None
) -> int:
    """Return the number of title rows: rows with too few fields above a header.

    Such rows directly above data raise `ValueError`, unless they look like data too.
    `first_field_count` includes the first row's trailing empty fields.
    """
    if expected and (
        any(field in expected.known_values for field in head[0][1])
        or (expected.has_free_text and expected.is_header(head[0][1]))
    ):
        return 0
    n_columns = Counter(
        len(fields) for _, fields in reversed(head[len(head) // 2 :])
    ).most_common(1)[0][0]
    n_titles = next(i for i, (_, fields) in enumerate(head) if len(fields) >= n_columns)
    n_titles += _has_group_names([fields for _, fields in head[n_titles:]])
    (line, first), first_full_row = head[0], head[n_titles]
    if not n_titles:
        return 0
    rows_below = [fields for _, fields in head[n_titles + 1 :]]
    is_all_text = not any(
        is_numeric_text(field) or field in MISSING_MARKERS
        for field in first_full_row[1][1:]
    )
    has_numbers_below = any(
        is_numeric_text(field) for fields in rows_below for field in fields
    )
    if (
        is_all_text
        and (has_numbers_below or len(first) == 1 < n_columns - 1)
        and has_header(head[n_titles:], expected)
    ):
        return n_titles
    if all(is_numeric_text(field) or field in MISSING_MARKERS for field in first) or (
        len(first) > 1 and any(map(is_numeric_text, first))
    ):
        return 0  # a data row whose last fields are missing
    is_ragged = len({len(fields) for _, fields in head[1:]}) > 1
    has_words = any(" " in field for _, fields in head[1:] for field in fields)
    if len(first) > 1 and has_words and (is_ragged or first_field_count >= n_columns):
        return 0  # a header above text with unquoted delimiters
    mismatch = (
        f"line {line} has {format_count(len(first), 'value')}, but the rows have "
        f"{n_columns}."
    )
    skip_flag = f"--skip_lines {first_full_row[0] - 1}"
    if len(first) == 1 or not any(map(is_numeric_text, first_full_row[1])):
        raise ValueError(
            f"{mismatch} If it is a title above the table, pass {skip_flag}."
        )
    raise ValueError(
        f"{mismatch} If the header omits an index column, as R's does, pass "
        f"{skip_flag} --ignore_columns 1. If it is a title, pass {skip_flag}. If "
        "numbers have decimal commas, save the table with semicolons and pass "
        "--decimal_comma."
    )


def has_header(head: list[Record], expected: ExpectedTable | None) -> bool:
    """Return whether the first row of `head` is a header, or raise if ambiguous.

    The main evidence is non-numeric fields in columns that are numeric in later rows.
    """
    (line, first), rest = head[0], [fields for _, fields in head[1:]]
    if expected and expected.is_header(first):
        return True
    if not rest and (not expected or any(map(is_numeric_text, first))):
        return not any(map(is_numeric_text, first))
    above_numbers = {
        column: field
        for column, field in enumerate(first)
        if any(column < len(row) and is_numeric_text(row[column]) for row in rest)
    }
    text_columns = [
        column
        for column, field in above_numbers.items()
        if not (is_numeric_text(field) or field in MISSING_MARKERS)
    ]
    # A value that recurs in its column is a label, not a column name.
    has_recurring_value = any(
        field == name != ""
        for row in rest
        if row != head[0][1]
        for field, name in zip(row, first, strict=False)
    )
    if text_columns and not (
        has_recurring_value or any(map(is_numeric_text, above_numbers.values()))
    ):
        return True
    if text_columns:
        raise ValueError(
            f"line {line}, column {text_columns[0] + 1}: "
            f"{first[text_columns[0]][:40]!r} is not a number, but the line looks like "
            "data. If it is a header, pass --header yes; if it is a title, "
            "--skip_lines."
        )
    if rest and _is_range_header(first, rest[0]):
        if not first[0]:
            return True
        raise ValueError(
            f"line {line} is 0, 1, ..., like the header that pandas writes for unnamed "
            "columns. Specify whether it is a header with --header yes or --header no."
        )
    if rest and not first[0] and rest[0][0] in ("0", "1"):
        above_numbers.pop(0)  # an index column, as R and pandas write it
    if above_numbers or has_recurring_value:
        return False
    # Without numeric columns, the first row is a header if none of its values recurs.
    return _is_header_for_model(head[0], expected) if expected else len(first) > 1


def _is_header_for_model(record: Record, expected: ExpectedTable) -> bool:
    """Return whether an all-text `record` is a header, given the model's table."""
    line, fields = record
    has_free_text = expected.has_free_text and any(
        field.count(" ") > 1 for field in fields
    )
    if has_free_text or any(
        field in expected.known_values or parse_number_or_boolean(field) is not None
        for field in fields
    ):
        return False
    if not any(expected.match_names(fields)):
        raise ValueError(
            f"line {line} has neither the model's column names nor its categories or "
            "labels. Specify whether it is a header with --header yes or --header no."
        )
    return True


def _is_range_header(first: list[str], second: list[str]) -> bool:
    """Return whether `first` is 0, 1, 2, ..., apart from an index or label column."""
    fields = first[not first[0] :]
    run_length = next(
        (i for i, field in enumerate(fields) if field != str(i)), len(fields)
    )
    has_fractions = any("." in field for field in second)
    return run_length >= max(len(fields) - 1, 2 if has_fractions else 3)
