"""The type of one column: declared in `column_types`, or inferred from its values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .column_types import (
    IGNORED,
    NUMERIC,
    CategoricalType,
    ColumnType,
    DatetimeType,
    VectorType,
    as_dictionary_column,
)
from .column_values import (
    BOOLEAN_VALUES,
    MISSING_MARKERS,
    ColumnValues,
    ErrorHint,
    InvalidValueError,
    TypeHintLevel,
    ZonedColumn,
    is_quantity,
)
from .dates import FIELD_ORDERS, parse_date, parse_time
from .tfidf import (
    TfidfEncoder,
    TokenizationCache,
    estimate_mean_word_count,
    needs_character_ngrams,
    sample_texts,
)
from .vocabulary import Vocabulary

MIN_LEVEL_ROWS = 2
"""A level in fewer rows is rare: its weight could only memorize its one row."""
_MAX_LOW_CARDINALITY = 20
_MAX_ORDINAL_LEVELS = 10
_MAX_UNSETTLED_ROWS = 256
"""The rows after which a stream's dates must have settled day against month."""

EMPTY_TYPE = CategoricalType(Vocabulary([""]))
"""The type of a column that has had only missing values."""


class TextCounts(NamedTuple):
    """The number of rows with each string of a column."""

    counts: Counter[str]
    type_hint: TypeHintLevel


type ColumnSummary = TextCounts | ColumnType | None
"""A column's strings, the type that its dtype implies, or None if it has no values."""


def summarize_column(column: ColumnValues, as_text: bool) -> ColumnSummary:
    """Summarize `column`. With `as_text`, numbers and dates are counted as strings."""
    if isinstance(column, ZonedColumn) and not as_text:
        return DatetimeType(time_zone=column.time_zone)
    if isinstance(column, np.ndarray):
        if column.dtype.kind == "f" and column.ndim == 1 and np.isnan(column).all():
            return None
        if not as_text:
            if column.ndim == 2:
                return VectorType(column.shape[1])
            return DatetimeType() if column.dtype.kind == "M" else NUMERIC
    column = as_dictionary_column(column)
    counts: Counter[str] = Counter()
    row_counts = np.bincount(column.codes, minlength=len(column.texts)).tolist()
    for text, row_count in zip(column.texts, row_counts, strict=True):
        counts[text] = counts.get(text, 0) + row_count
    return TextCounts(counts, column.type_hint)


def merge_summaries(summaries: Sequence[ColumnSummary]) -> ColumnSummary:
    """Combine the summaries of a column's chunks. The first counts are modified."""
    for summary in summaries:
        if isinstance(summary, DatetimeType | VectorType):
            return summary
    if not (parts := [part for part in summaries if isinstance(part, TextCounts)]):
        return NUMERIC if NUMERIC in summaries else None
    for part in parts[1:]:
        parts[0].counts.update(part.counts)
    if len(parts) < len(summaries):
        parts[0].counts[""] += 0
    return parts[0]


def infer_column_type(
    summary: ColumnSummary,
    declared: str | None,
    is_incremental: bool,
    cache: TokenizationCache,
) -> ColumnType | TfidfEncoder:
    """Return the type of a column.

    Parameters
    ----------
    summary : ColumnSummary
        It must be `TextCounts` or None if `declared` is "category" or "text".
    declared : str or None
        The column's entry in `column_types`.
    is_incremental : bool
        Whether more rows will follow, so that no level is known to be rare.
    cache : TokenizationCache

    Raises
    ------
    InvalidValueError
        If the order of day and month is ambiguous.
    """
    if declared == "ignore":
        return IGNORED
    if declared == "number":
        return summary if isinstance(summary, VectorType) else NUMERIC
    if declared and "%" in declared:
        return DatetimeType(date_format=declared)
    if not isinstance(summary, TextCounts):
        return (
            DatetimeType() if declared and summary is NUMERIC else summary or EMPTY_TYPE
        )
    counts, type_hint = summary
    texts = [text for text in counts if text not in MISSING_MARKERS]
    if declared == "text":
        return _fit_text_encoder(texts, counts, cache)
    if declared == "date":
        return _infer_date_type(texts, counts, is_incremental) or DatetimeType()
    markers = counts.keys() & MISSING_MARKERS
    if markers and type_hint in (TypeHintLevel.UNTYPED, TypeHintLevel.FORCED_TEXT):
        markers = {""}
    if not texts and markers <= {""}:
        return EMPTY_TYPE
    if texts and not declared:
        if type_hint < TypeHintLevel.FORCED_TEXT and _are_booleans(texts):
            return NUMERIC
        if type_hint < TypeHintLevel.CATEGORICAL:
            if date_type := _infer_date_type(texts, counts, is_incremental):
                return date_type
            if _are_numbers(texts, counts, is_incremental):
                return NUMERIC
        if type_hint != TypeHintLevel.CATEGORICAL and _is_free_text(texts):
            return _fit_text_encoder(texts, counts, cache)
    levels = texts
    if not (declared or is_incremental) and len(texts) > _MAX_LOW_CARDINALITY:
        frequent = [text for text in texts if counts[text] >= MIN_LEVEL_ROWS]
        if not frequent and type_hint < TypeHintLevel.CATEGORICAL:
            return IGNORED
        levels = frequent or texts
    categories = Vocabulary(sorted([*levels, *markers]))
    return CategoricalType(categories, pools_rare=len(levels) < len(texts))


def _fit_text_encoder(
    texts: Sequence[str], counts: Mapping[str, int], cache: TokenizationCache
) -> TfidfEncoder:
    return TfidfEncoder.from_counts(counts, needs_character_ngrams(texts), cache)


def _are_booleans(texts: Sequence[str]) -> bool:
    return all(text.lower() in BOOLEAN_VALUES for text in texts)


def _is_free_text(texts: Sequence[str]) -> bool:
    """Return whether the unique `texts` are free text rather than categories."""
    min_word_count = 1.5 if len(texts) > _MAX_LOW_CARDINALITY else 3
    return estimate_mean_word_count(texts) >= min_word_count


def _are_numbers(
    texts: Sequence[str], counts: Mapping[str, int], is_incremental: bool
) -> bool:
    """Return whether most rows are numbers, and not codes or ordinal levels.

    A majority is enough, so that parsing the column later reports the invalid value.
    """
    numbers = [text for text in texts if not text[0].isalpha() and is_quantity(text)]
    n_rows = sum(map(counts.__getitem__, texts))
    if 2 * sum(map(counts.__getitem__, numbers)) < n_rows:
        return False
    if not all(map(str.isdecimal, numbers)):
        return True
    if any(text[0] == "0" and len(text) > 1 for text in numbers):
        return False
    # Ordinal levels such as "1", "2", "3" and "more" are categorical, unless a
    # non-numeric value is rare enough to be a typo. In a stream, it may yet recur.
    min_count = min(map(counts.__getitem__, set(texts) - set(numbers)), default=0)
    is_typo = min_count < (1 if is_incremental else max(3, n_rows / 4 / len(texts)))
    return is_typo or len(numbers) > _MAX_ORDINAL_LEVELS


def _infer_date_type(
    texts: Sequence[str], counts: Mapping[str, int], is_incremental: bool
) -> ColumnType | None:
    """Return the type of dates or times that most rows parse as, or else None."""
    sample = sample_texts(texts)

    def is_majority(matches: list[str]) -> bool:
        n_matches, n_rows = (sum(map(counts.__getitem__, s)) for s in (matches, sample))
        return 2 * n_matches > n_rows

    if not is_majority(candidates := [text for text in sample if len(text) > 3]):
        return None
    if is_majority([text for text in candidates if parse_time(text)]):
        return DatetimeType(has_date=False, has_time=True)
    if not is_majority([text for text in candidates if _find_field_orders(text)]):
        return None
    # Each value whose spelling is ambiguous votes for the orders that can read it.
    votes, example = Counter[str](), None
    for text in texts:
        if not parse_date(text) and (orders := _find_field_orders(text)):
            votes.update(orders)
            example = example or text
    if example is None:
        return DatetimeType()
    (field_order, n_votes), *others = votes.most_common(2)
    if not others or others[0][1] < n_votes:
        return DatetimeType(field_order=field_order)
    if is_incremental and sum(map(counts.__getitem__, texts)) < _MAX_UNSETTLED_ROWS:
        return EMPTY_TYPE
    problem = f"no date shows the order of day, month and year in {example!r}"
    raise InvalidValueError.from_problem(problem, ErrorHint.DECLARE_FORMAT, None)


def _find_field_orders(text: str) -> list[str]:
    return [order for order in FIELD_ORDERS if parse_date(text, order)]
