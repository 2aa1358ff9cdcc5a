"""Column types other than free text, and the features that each one produces.

Encoding has two steps. `parse_value` or `parse_column` converts raw values to numbers,
with NaN for missing values. `compute_entries` then converts one parsed value, or an
array of them, to feature offsets and feature values.
"""

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, ClassVar
from zoneinfo import ZoneInfo

import numpy as np

from .._utils.array_api import HostArray
from .column_values import (
    MISSING_MARKERS,
    ColumnValues,
    DictionaryColumn,
    ErrorHint,
    InvalidValueError,
    ZonedColumn,
    convert_column,
    fold_text,
    format_value,
    parse_number_or_boolean,
)
from .dates import parse_date, parse_time
from .vocabulary import NOT_FOUND, Vocabulary

type FeatureEntries = Sequence[tuple[Any, Any]]
"""Pairs of feature index and value. Each is a scalar, or has one element per row."""
UNSEEN_CATEGORY = NOT_FOUND
"""The parsed value of a category that is not in `CategoricalType.categories`."""
SECONDS_PER_DAY = 86_400
_UNIX_EPOCH = datetime(1970, 1, 1)


@dataclass(frozen=True)
class ColumnType:
    """Base class of the column types. By default a column produces one feature."""

    expected: ClassVar[str]
    """Description of a valid value, for error messages."""

    @property
    def suffixes(self) -> Sequence[str]:
        """The suffix that each feature's name appends to the column name."""
        return [""]

    @property
    def n_features(self) -> int:
        return len(self.suffixes)

    @property
    def name(self) -> str:
        """The type as a value of `column_types`."""
        return "number"

    @property
    def feature_key(self) -> Hashable:
        """Equal for two types if the features of one are a prefix of the other's."""
        return self

    def parse_value(self, value: Any) -> Any:
        """Parse one result of `normalize_value`, or raise `InvalidValueError`."""
        raise NotImplementedError

    def parse_column(self, column: ColumnValues) -> HostArray:
        """Parse a column to float64, calling `parse_value` once per unique value."""
        if isinstance(column := as_text_or_numbers(column), DictionaryColumn):
            unique_values, codes = column.texts, column.codes
        else:
            unique_numbers, codes = np.unique(column, return_inverse=True)
            unique_values = unique_numbers.tolist()
        parsed: list[float] = []
        try:
            parsed.extend(map(self.parse_value, unique_values))
        except InvalidValueError as error:
            raise error.with_row_offset(int(np.argmax(codes == len(parsed)))) from None
        return np.array(parsed, np.float64).take(codes, axis=0)

    def compute_entries(self, parsed: Any) -> FeatureEntries:
        """Return (feature offset, feature value) pairs for a parsed value or array."""
        return [(0, parsed)]

    def _parse_missing_value(
        self, value: Any, hint: ErrorHint = ErrorHint.MATCH_TRAINING
    ) -> float:
        """Return NaN if an unparsable `value` is a missing marker; otherwise raise."""
        if isinstance(value, str | float) and format_value(value) in MISSING_MARKERS:
            return math.nan
        raise InvalidValueError.from_problem(
            f"{value!r:.42} is not {self.expected}", hint
        )


def as_text_or_numbers(column: ColumnValues) -> DictionaryColumn | HostArray:
    """Convert datetimes to strings and reject vectors, for types that take neither."""
    if isinstance(column, DictionaryColumn):
        return column
    if isinstance(column, ZonedColumn):
        column = column.local
    if column.ndim == 2:
        raise InvalidValueError.from_problem(
            "the value is a list", ErrorHint.MATCH_TRAINING
        )
    if column.dtype.kind == "M":
        return as_text_or_numbers(convert_column(column.astype("M8[us]").tolist()))
    return column


def as_dictionary_column(column: ColumnValues) -> DictionaryColumn:
    """Return `column` as a `DictionaryColumn`, formatting numbers and datetimes."""
    if isinstance(column := as_text_or_numbers(column), DictionaryColumn):
        return column
    return DictionaryColumn.from_strings(map(format_value, column.tolist()))


@dataclass(frozen=True)
class IgnoredType(ColumnType):
    """A column that has no features, and is never read."""

    @property
    def suffixes(self) -> Sequence[str]:
        return []

    @property
    def name(self) -> str:
        return "ignore"

    def __reduce__(self) -> str:
        return "IGNORED"  # which keeps its identity on Dask's workers


IGNORED = IgnoredType()


@dataclass(frozen=True)
class NumericType(ColumnType):
    """A numeric or boolean column, which is used as a single feature."""

    expected = "a number"

    def __reduce__(self) -> str:
        return "NUMERIC"  # which keeps its identity on Dask's workers

    def parse_value(self, value: Any) -> float:
        number = parse_number_or_boolean(value) if isinstance(value, str) else value
        if not isinstance(number, float):
            return self._parse_missing_value(value, ErrorHint.FIX_VALUE)
        if math.isinf(number):
            raise InvalidValueError.from_problem(
                f"{value!r:.42} is not a finite number", ErrorHint.FIX_VALUE
            )
        return number

    def parse_column(self, column: ColumnValues) -> HostArray:
        if (
            isinstance(column := as_text_or_numbers(column), DictionaryColumn)
            or np.isinf(column).any()
        ):
            return super().parse_column(column)
        return column


NUMERIC = NumericType()


@dataclass(frozen=True)
class CategoricalType(ColumnType):
    """A one-hot encoded column. The category "" represents missing values.

    A value parses to its index in `categories`, or to `UNSEEN_CATEGORY`.
    """

    categories: Vocabulary
    pools_rare: bool = False
    """Whether all other values share the first feature. If not, they are all zeros."""
    expected = "one of the column's categories"

    @property
    def suffixes(self) -> Sequence[str]:
        levels = (f"={level}" if level else " is missing" for level in self.categories)
        return [*[" is rare"] * self.pools_rare, *levels]

    @property
    def n_features(self) -> int:
        return self.pools_rare + len(self.categories)

    @property
    def name(self) -> str:
        return "category"

    @property
    def feature_key(self) -> Hashable:
        return self.name, self.pools_rare, self.is_empty

    @property
    def is_empty(self) -> bool:
        """Whether the column has had only missing values."""
        return len(self.categories) == 1 and self.has_missing_category

    @property
    def has_missing_category(self) -> bool:
        return next(iter(self.categories)) == ""

    def parse_value(self, value: Any) -> float:
        if not isinstance(value, str):
            is_number = isinstance(value, float) and value == value
            if not (is_number and (self.is_empty or self._has_numeric_category())):
                return self._parse_missing_value(value)
            value = format_value(value)
        if value and (index := self.categories.find_index(value)) != NOT_FOUND:
            return index
        if value in MISSING_MARKERS:
            return math.nan
        for alias in _get_aliases(value)[:2]:
            if indices := self.categories.find_by_alias(alias, _get_aliases):
                return indices[0] if len(indices) == 1 else UNSEEN_CATEGORY
        return UNSEEN_CATEGORY

    def _has_numeric_category(self) -> bool:
        return bool(self.categories.find_by_alias(float, _get_aliases, max_count=1))

    def compute_entries(self, parsed: Any) -> FeatureEntries:
        if self.pools_rare:
            return [(np.int64(parsed + 1), 1.0)]
        if isinstance(parsed, np.ndarray):
            return [(np.maximum(parsed, 0).astype(np.intp), parsed >= 0)]
        return [(int(parsed), 1.0)] if parsed >= 0 else []


def _get_aliases(category: str) -> list[Hashable]:
    """Return the folded text and, for a number, its exact value and `float`."""
    if (number := parse_number_or_boolean(category)) is None:
        return [fold_text(category)] if category else []
    is_integer = math.isfinite(number) and category.lstrip("+-").isdecimal()
    return [fold_text(category), Decimal(category) if is_integer else number, float]


@dataclass(frozen=True)
class DatetimeType(ColumnType):
    """A date, timestamp or time-of-day column.

    A value parses to the whole seconds from 1970-01-01 00:00 to its local time.
    The features are the days since the epoch, then the one-hot month and weekday if
    `has_date`, then the one-hot hour if `has_time`.
    """

    has_date: bool = True
    """False for a time-of-day column."""
    has_time: bool = False
    """Whether there are features for the hour."""
    field_order: str | None = None
    date_format: str | None = None
    """These two are as in `parse_date`."""
    time_zone: str | None = None
    """The zone to which zoned values are converted. If None, each keeps its own."""
    expected = "a date or time such as 2024-12-31 23:59"

    @property
    def suffixes(self) -> Sequence[str]:
        months = [f".month={i}" for i in range(1, 13)]
        weekdays = [f".weekday={i}" for i in range(1, 8)]
        hours = [f".hour={i}" for i in range(24)]
        return ["", *(months + weekdays) * self.has_date, *hours * self.has_time]

    @property
    def n_features(self) -> int:
        return 1 + 19 * self.has_date + 24 * self.has_time

    @property
    def name(self) -> str:
        return self.date_format or "date"

    @property
    def feature_key(self) -> Hashable:
        return self.name, self.has_date, self.field_order

    def parse_timestamp(self, text: str) -> float | None:
        """Parse `text` to seconds, or return None."""
        if self.has_date:
            timestamp = parse_date(text, self.field_order, self.date_format)
        else:
            timestamp = parse_time(text)
        return None if timestamp is None else self._to_seconds(timestamp)

    def _to_seconds(self, timestamp: datetime) -> float:
        offset = timestamp.utcoffset()
        elapsed = timestamp.replace(tzinfo=None) - _UNIX_EPOCH
        if offset is not None and self.time_zone == "UTC":
            elapsed -= offset
        elif offset is not None and self.time_zone:
            with suppress(OverflowError):  # at the very ends of the calendar
                local = timestamp.astimezone(ZoneInfo(self.time_zone))
                elapsed = local.replace(tzinfo=None) - _UNIX_EPOCH
        return float(elapsed // timedelta(seconds=1))

    def parse_value(self, value: Any) -> float:
        if self.date_format and isinstance(value, float):  # such as 20241231
            value = format_value(value)
        seconds = self.parse_timestamp(value) if isinstance(value, str) else None
        return self._parse_missing_value(value) if seconds is None else seconds

    def parse_column(self, column: ColumnValues) -> HostArray:
        if isinstance(column, ZonedColumn):
            if self.time_zone in (None, column.time_zone, "UTC"):
                column = column.utc if self.time_zone == "UTC" else column.local
            else:
                times = column.utc.astype("M8[s]").tolist()
                column = convert_column([t and t.replace(tzinfo=UTC) for t in times])
        if (
            not isinstance(column, np.ndarray)
            or column.dtype.kind != "M"
            or not self.has_date
        ):
            return super().parse_column(column)
        seconds = column.astype("M8[s]") - np.datetime64(0, "s")
        return np.asarray(seconds / np.timedelta64(1, "s"))

    def compute_entries(self, seconds: Any) -> FeatureEntries:
        # Offsets: 0 is the day count, 1-12 the month, 13-19 the weekday (1970-01-01 was
        # a Thursday, hence + 3), and the last 24 are the hour.
        hours, entries = (
            np.int64(seconds // 3600),
            [(np.int64(0), seconds / SECONDS_PER_DAY)],
        )
        if self.has_date:
            months = hours.astype("M8[h]").astype("M8[M]").astype(np.int64)
            entries += [(1 + months % 12, 1.0), (13 + (hours // 24 + 3) % 7, 1.0)]
        if self.has_time:
            entries.append((1 + 19 * self.has_date + hours % 24, 1.0))
        return entries


@dataclass(frozen=True)
class VectorType(ColumnType):
    """A column of fixed-length lists, such as embeddings: one feature per element."""

    length: int
    expected = "a list of finite numbers of the same length as in training"

    @property
    def suffixes(self) -> Sequence[str]:
        return [f"[{i}]" for i in range(self.length)]

    def parse_value(self, value: Any) -> HostArray:
        if isinstance(value, str | float):
            return np.full(self.length, self._parse_missing_value(value))
        return np.asarray(self.parse_column(convert_column([value]))[0])

    def parse_column(self, column: ColumnValues) -> HostArray:
        if not isinstance(column, np.ndarray) or column.ndim == 1:
            return super().parse_column(column)
        is_invalid = np.isinf(column).any(axis=1) | (column.shape[1] != self.length)
        for row in np.flatnonzero(is_invalid)[:1].tolist():
            raise InvalidValueError.from_problem(
                f"the value is not {self.expected}", ErrorHint.MATCH_TRAINING, row
            )
        return column

    def compute_entries(self, parsed: Any) -> FeatureEntries:
        return list(enumerate(parsed.T))
