"""Parsing of labels from table columns, label files and flags.

The classes are integers if every label is an integer, booleans if the labels are
"False" and "True", and otherwise strings.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from .._preprocessing.column_values import (
    BOOLEAN_VALUES,
    MISSING_MARKERS,
    DictionaryColumn,
    TypeHintLevel,
    fold_text,
    normalize_text,
    parse_number,
)
from .._utils.array_api import HostArray
from .._utils.labels import UNKNOWN_CLASS
from . import column_selection
from .messages import format_count
from .readers import Dialect, ReadRequest, TableFile, open_table
from .readers.sniffing import is_numeric_text

UNLABELED = UNKNOWN_CLASS - 1
"""The class index of a test row whose label is missing."""

# Labels such as "007" stay strings, so that predictions keep the leading zeros.
_ZERO_PADDED_PATTERN = re.compile(r"0\d+")


class RawLabels:
    """Dictionary-encoded label strings that are not yet converted to classes.

    Parameters
    ----------
    values : DictionaryColumn
        The label of each row.
    make_error : callable
        `make_error(row, problem)` creates the error for an invalid label.
    decimal_comma : bool, default=False
        Whether numeric labels may use a decimal comma.
    """

    def __init__(
        self,
        values: DictionaryColumn,
        make_error: Callable[[int, str], ValueError],
        decimal_comma: bool = False,
    ) -> None:
        self.texts, self.codes, type_hint = values
        self.make_error, self._decimal_comma = make_error, decimal_comma
        self._is_typed = type_hint > TypeHintLevel.UNTYPED

    @classmethod
    def from_column(
        cls,
        file: TableFile,
        column: int,
        values: DictionaryColumn,
        dialect: Dialect,
        first_row: int = 0,
    ) -> Self:
        """Wrap the labels of a file's `column`, which start at the row `first_row`."""

        def make_error(row: int, problem: str) -> ValueError:
            return file.make_error(row + first_row, column, problem)

        return cls(
            values,
            make_error,
            dialect.decimal_comma or bool(file.decimal_comma_columns),
        )

    def _make_text_error(self, code: int, problem: str) -> ValueError:
        return self.make_error(int(np.argmax(self.codes == code)), problem)

    def infer_classes(self) -> HostArray:
        """Validate the labels and return the classes in order of first appearance."""
        self._validate_texts(range(len(self.texts)))
        unique_texts = list(dict.fromkeys(self.texts))
        if set(unique_texts) == {"False", "True"}:
            return np.array([text == "True" for text in unique_texts])
        integers = [self._parse_integer(text) for text in unique_texts]
        if None in integers or any(map(_ZERO_PADDED_PATTERN.fullmatch, unique_texts)):
            if not self._is_typed:
                self._check_spelling()
                self._check_stray_text()
            return np.array(unique_texts)
        return np.array(list(dict.fromkeys(integers)), np.int64)

    def _parse_number(self, text: str) -> float | None:
        return parse_number(text.replace(",", ".") if self._decimal_comma else text)

    def _check_spelling(self) -> None:
        """Raise if two labels are equal after `fold_text`, which suggests a typo."""
        texts_by_key: dict[str, str] = {}
        for i, text in enumerate(self.texts):
            key = fold_text(text)
            # Short labels, such as "A" and "a", are often different classes.
            if len(key) > 2 and (first := texts_by_key.setdefault(key, text)) != text:
                raise self._make_text_error(
                    i,
                    f"{text!r} looks like the label {first!r}. Use the same spelling "
                    "or, if they are different classes, list all the classes in "
                    "--classes",
                )

    def _check_stray_text(self) -> None:
        """Raise if a label such as "#DIV/0!" occurs once, among recurring numbers."""
        counts = np.bincount(self.codes)
        is_text = np.array([self._parse_number(text) is None for text in self.texts])
        is_stray = is_text.any() and counts[is_text].max() == 1
        if is_stray and (~is_text).sum() > 1 and counts[~is_text].min() > 2:
            code = int(is_text.argmax())
            raise self._make_text_error(
                code,
                f"the label {self.texts[code][:40]!r} occurs only once, among numeric "
                "labels. Correct it or, if it is a class, list all the classes in "
                "--classes",
            )

    def _parse_integer(self, text: str) -> int | None:
        value = self._parse_number(text)
        if value is None or not abs(value) < 2**63:
            return None
        exact = Decimal(text.replace(",", "."))
        return int(exact) if exact == int(exact) else None

    def _validate_texts(self, codes: Sequence[int]) -> None:
        """Raise if the text of any of `codes` is not a valid label.

        Missing and multi-line labels are invalid, as are non-integers if all labels are
        numeric.
        """
        texts_by_code = {i: self.texts[i] for i in codes}
        for i, text in texts_by_code.items():
            if text in (("",) if self._is_typed else MISSING_MARKERS) or "\n" in text:
                raise self._make_text_error(i, _get_invalid_label_reason(text))
        if all(self._parse_number(text) is not None for text in self.texts):
            for i, text in texts_by_code.items():
                if self._parse_integer(text) is None:
                    raise self._make_text_error(i, _get_invalid_label_reason(text))

    def to_class_indices(self, classes: HostArray, *, hint: str | None) -> HostArray:
        """Return each row's index in `classes`.

        If `hint` is set, a label outside `classes` raises an error that ends with it.
        Otherwise such a label maps to `UNKNOWN_CLASS`, or to `UNLABELED` if it is
        missing.
        """
        values = classes.tolist()
        by_value: dict[object, int] = {value: i for i, value in enumerate(values)}
        by_text = {normalize_text(str(value)): i for i, value in enumerate(values)}
        by_boolean = {
            text.lower(): i
            for text, i in by_text.items()
            if text.lower() in BOOLEAN_VALUES
        }
        indices = [
            by_text.get(
                text,
                by_boolean.get(
                    text.lower(), by_value.get(self._parse_integer(text), UNKNOWN_CLASS)
                ),
            )
            for text in self.texts
        ]
        for i, text in enumerate(self.texts):
            if indices[i] == UNKNOWN_CLASS and text in MISSING_MARKERS and not hint:
                indices[i] = UNLABELED
        if unknown_codes := [
            i for i, index in enumerate(indices) if index == UNKNOWN_CLASS
        ]:
            self._validate_texts(unknown_codes)
            if hint:
                problem = (
                    f"{self.texts[unknown_codes[0]][:40]!r} is not among the classes"
                )
                raise self._make_text_error(
                    unknown_codes[0], f"{problem} {values[:10]}. {hint}"
                )
        return np.asarray(np.array(indices, np.int32)[self.codes])


def _get_invalid_label_reason(text: str) -> str:
    if not text:
        return "the label is missing. Add it, or remove the row"
    if text in MISSING_MARKERS:
        return f"{text!r} marks a missing label. If it is a class, list it in --classes"
    if "\n" in text:
        return "the label spans several lines. Check for an unmatched quote"
    return (
        f"{text[:40]} is not a valid label, which must be a string or an integer. "
        "Specify the label column with --label_column, or a labels file with -l"
    )


def parse_flag_labels(texts: Sequence[str], flag: str) -> RawLabels:
    """Wrap labels that are arguments of `flag`, which error messages then name."""
    values = DictionaryColumn.from_strings(texts, TypeHintLevel.UNTYPED)
    return RawLabels(values, lambda _, problem: ValueError(f"{flag}: {problem}."))


def parse_classes_flag(texts: Sequence[str]) -> HostArray:
    """Parse --classes, where a missing marker such as "NA" is an ordinary class."""
    if all(
        parse_number(text) is not None and text not in MISSING_MARKERS for text in texts
    ):
        return parse_flag_labels(texts, "--classes").infer_classes()
    return np.array(list(dict.fromkeys(map(normalize_text, texts))))


def read_label_file(
    path: Path, dialect: Dialect, column: str | None, table_path: Path, n_rows: int
) -> RawLabels:
    """Read the labels for the `n_rows` rows of the table at `table_path`.

    The file has one column or, as mlpack also allows, one row. If it has several
    columns, `column` selects one.
    """
    # The labels file need not repeat the table's title lines or header: the number of
    # labels shows whether it has a header.
    label_dialect = replace(
        dialect, skip_lines=0, header=None if dialect.header else dialect.header
    )
    file = open_table(path, label_dialect, is_label_file=True)
    candidates = column_selection.list_candidate_columns(file)
    if file.n_columns == n_rows > 1 and (row := file.read_single_row()) is not None:
        return RawLabels(row, partial(file.make_error, 0), dialect.decimal_comma)
    if len(candidates) != 1 and not column:
        raise ValueError(
            f"{path} has {format_count(len(candidates), 'column')}, but labels must be "
            f"one column, or one row of {n_rows:,}. Select a column with "
            "--label_column."
        )
    column_index = (
        column_selection.resolve_label_column(file, column or "")
        if len(candidates) != 1
        else candidates[0]
    )
    _, values = file.read_columns(ReadRequest([], column_index))
    assert values
    # A header above string labels is detectable only as one label too many.
    n_labels = len(values.codes)
    has_header = n_labels == n_rows + 1 and not file.names and file.is_header_inferred
    has_header = has_header and (
        _is_first_row_header(values) if dialect.header is None else dialect.header
    )
    if n_labels - has_header != n_rows:
        raise ValueError(
            f"{path} has {format_count(n_labels, 'label')}, but {table_path} has "
            f"{format_count(n_rows, 'row')}. If a header was detected incorrectly, "
            "pass --header."
        )
    if has_header:
        values = DictionaryColumn.from_strings(
            np.array(values.texts, object)[values.codes[1:]], TypeHintLevel.UNTYPED
        )
    return RawLabels.from_column(file, column_index, values, dialect, int(has_header))


def _is_first_row_header(values: DictionaryColumn) -> bool:
    return (
        not is_numeric_text(values.texts[0])
        and np.count_nonzero(values.codes == 0) == 1
    )
