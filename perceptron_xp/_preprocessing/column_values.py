"""In-memory representation of a table column, and parsing of its values.

An invalid value raises `InvalidValueError`. The command line translates that error to a
file location and a hint about its flags.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from .._utils.array_api import HostArray
from .._utils.labels import is_missing
from .._utils.validation import RowError


class ErrorHint(Enum):
    """The suggested fix in an `InvalidValueError`, worded for Python callers."""

    FILL_MISSING = "Impute the value, drop the row, or train with fill_missing=True"
    FIX_VALUE = "Fix the value, or set the column's type in column_types"
    DROP_COLUMN = "Convert the column, or set it to 'ignore' in column_types"
    DECLARE_TYPE = "Set it to 'ignore', 'category' or 'text' in column_types"
    DECLARE_FORMAT = "Set the column's format, such as '%d/%m/%Y', in column_types"
    MATCH_TRAINING = (
        "Pass raw values in the same format as the training table, or train with "
        "another type in column_types"
    )


class InvalidValueError(RowError):
    """A table value or column that cannot be encoded.

    `args` is `(problem, row, column, hint, column_name)`. `row` is None if the problem
    concerns the whole column.
    """

    @classmethod
    def from_problem(cls, problem: str, hint: ErrorHint, row: int | None = 0) -> Self:
        """Create the error. `attribute_errors_to_column` adds its column later."""
        return cls(problem, row, None, hint, None)

    def __str__(self) -> str:
        problem, row, column, hint, name = self.args
        row_location = "" if row is None else f" at row {row} (counting from 0)"
        column_label = column if name is None else name
        return (
            f"In column {column_label!r} of X{row_location}, {problem}. {hint.value}."
        )


@contextmanager
def attribute_errors_to_column(column: int, name: object) -> Iterator[None]:
    """Add the `column` index and `name` to an `InvalidValueError` from the block."""
    try:
        yield
    except InvalidValueError as error:
        problem, row, _, hint, _ = error.args
        raise InvalidValueError(problem, row, column, hint, name) from None


MISSING_MARKERS = frozenset(
    ["", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", r"\N"]
)
MAX_EXACT_INTEGER = 2**53
"""float64 rounds larger integers, so they are kept as strings until they are parsed."""
BOOLEAN_VALUES = {"false": 0.0, "true": 1.0}
_QUANTITY_PATTERN = re.compile(
    r"[-+−–(]?\s?[$€£¥₹]?\s?[-−]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?"
    r"(\s?[%$€£¥₹]|\s[^\W\d]{1,4})?[-)]?"
)


class TypeHintLevel(IntEnum):
    """How much type information the data source gives about a string column."""

    UNTYPED = 0
    """None: in a CSV file, numbers and missing values are strings too."""
    STRING = 1
    """The column has a string dtype."""
    CATEGORICAL = 2
    """The column has a categorical dtype."""
    FORCED_TEXT = 3
    """Categorical or free text, even if it parses as numbers (--text_columns)."""


class DictionaryColumn(NamedTuple):
    """A dictionary-encoded string column: row `i` has the value `texts[codes[i]]`.

    A missing value is "". `texts` can contain duplicates, because strings are
    normalized after they are deduplicated.
    """

    texts: list[str]
    codes: HostArray
    type_hint: TypeHintLevel = TypeHintLevel.STRING

    @classmethod
    def from_strings(
        cls, strings: Iterable[str], type_hint: TypeHintLevel = TypeHintLevel.STRING
    ) -> "DictionaryColumn":
        """Encode `strings`, with normalized `texts` in order of first appearance."""
        codes_by_string: dict[str, int] = {}
        codes = [
            codes_by_string.setdefault(string, len(codes_by_string))
            for string in strings
        ]
        return cls(
            list(map(normalize_text, codes_by_string)),
            np.array(codes, np.intp),
            type_hint,
        )

    def find_first_row(self, code: int) -> int:
        """Return the index of the first row whose value is `texts[code]`."""
        return int(np.argmax(self.codes == code))


class ZonedColumn(NamedTuple):
    """Timestamps with a time zone, as two datetime64 arrays."""

    utc: HostArray
    local: HostArray
    time_zone: str | None
    """The IANA name of the zone, if it has one."""


type ColumnValues = DictionaryColumn | ZonedColumn | HostArray
"""The values of one column.

An array is datetime64, or float64 with NaN for missing values. It is 2-D for a column
of vectors.
"""


def normalize_text(text: str) -> str:
    """Strip surrounding whitespace and apply Unicode NFC normalization."""
    text = text.strip()
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def fold_text(text: str) -> str:
    """Return a key that ignores case, spacing, Unicode form and trailing periods."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def parse_number(text: str) -> float | None:
    """Parse `text` as a float, or return None if it is not a number."""
    try:
        return None if "_" in text else float(text)  # float() accepts "1_000"
    except ValueError:
        return None


def parse_number_or_boolean(text: str) -> float | None:
    """Like `parse_number`, but also parse "true" as 1 and "false" as 0, in any case."""
    value = parse_number(text)
    return BOOLEAN_VALUES.get(text.lower()) if value is None else value


def is_quantity(text: str) -> bool:
    """Return whether `text` is a number, allowing for units and digit separators."""
    return parse_number(text) is not None or bool(_QUANTITY_PATTERN.fullmatch(text))


def normalize_value(value: Any) -> Any:
    """Convert a Python value to a string, a float (NaN if missing) or a sequence.

    Durations become seconds. Dates, times and integers that float64 would round become
    strings. An unsupported type raises `InvalidValueError`.
    """
    if isinstance(value, Enum):
        return normalize_value(value.value)
    if isinstance(value, str):
        return normalize_text(value)
    if isinstance(value, list | tuple | np.ndarray):
        return value
    if is_missing(value):
        return math.nan
    if isinstance(value, timedelta | np.timedelta64):
        return float(np.timedelta64(value) / np.timedelta64(1, "s"))
    if isinstance(value, int | np.integer) and abs(int(value)) >= MAX_EXACT_INTEGER:
        return str(value)
    if isinstance(value, float | int | Real | Decimal | np.bool_):
        return float(value)
    is_pandas_scalar = type(value).__name__ in ("Interval", "Period")
    if is_pandas_scalar or isinstance(value, date | time | np.datetime64):
        return str(value)
    raise InvalidValueError.from_problem(
        f"a {type(value).__name__} can't be a feature", ErrorHint.DROP_COLUMN
    )


def format_value(value: Any) -> str:
    """Format a normalized value as a string: an integer without ".0", NaN as ""."""
    if isinstance(value, str):
        return value
    return str(value).removesuffix(".0") if value == value else ""


def has_rounded_integers(numbers: HostArray) -> bool:
    """Return whether float64 `numbers` may differ from the integers they came from."""
    return bool(np.count_nonzero(abs(numbers) >= MAX_EXACT_INTEGER))


def convert_column(values: Sequence[Any]) -> ColumnValues:
    """Convert a sequence of Python values to an array or a `DictionaryColumn`."""
    value_types = set(map(type, values))
    if value_types <= {float, int, bool, type(None)}:
        numbers = np.array(values, np.float64)
        if int not in value_types or not has_rounded_integers(numbers):
            return numbers
    if value_types == {str}:
        return DictionaryColumn.from_strings(values)
    normalized: list[Any] = []
    try:
        normalized.extend(map(normalize_value, values))
    except InvalidValueError as error:
        raise error.with_row_offset(len(normalized)) from None
    value_types = set(map(type, normalized))
    if value_types == {float}:
        return np.array(normalized)
    return (
        DictionaryColumn.from_strings(map(format_value, normalized))
        if value_types <= {float, str}
        else _stack_vectors(normalized)
    )


def _stack_vectors(values: list[Any]) -> HostArray:
    """Stack equal-length sequences as matrix rows. A missing value is a row of NaN."""
    length = next(len(value) for value in values if not isinstance(value, float | str))
    matrix = np.full((len(values), length), np.nan)
    for row, value in enumerate(values):
        try:
            if not (isinstance(value, float) and math.isnan(value)):
                matrix[row] = np.array(value, np.float64).reshape(length)
        except (TypeError, ValueError):
            problem = f"{value!r:.40} is not a list of {length} numbers"
            raise InvalidValueError.from_problem(
                problem, ErrorHint.DROP_COLUMN, row
            ) from None
    return matrix
