"""Parsing of dates and times from strings, with the standard library's parsers."""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

FIELD_ORDERS = "dmy", "mdy", "ymd"
"""The orders in which a date such as 01/02/03 may give its day, month and year."""

_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_TIME_PATTERN = re.compile(
    r"(?<!\d)\d\d?:\d\d(?P<seconds>:\d\d(?P<fraction>\.\d+)?)?(?P<half_day> ?[ap]m)?"
    r"(?P<offset> ?(z|[-+]\d\d:?\d\d))?$",
    re.IGNORECASE,
)
_MONTH = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_FIELD, _SEPARATOR = rf"(\d{{4}}|\d\d?|{_MONTH})", r"([-/. ]|[.,] )"
_DATE_PATTERN = re.compile(
    rf"(?:((?:mon|tue|wed|thu|fri|sat|sun)[a-z]*)(,? ))?"
    rf"{_FIELD}{_SEPARATOR}{_FIELD}{_SEPARATOR}{_FIELD}([ T]|, )?",
    re.IGNORECASE,
)
_ZERO_DIGITS = str.maketrans("123456789", "0" * 9)
_MAX_LENGTH = 64


def parse_date(
    text: str, field_order: str | None = None, date_format: str | None = None
) -> datetime | None:
    """Parse a date with an optional time, or return None.

    Parameters
    ----------
    text : str
    field_order : str, optional
        One of `FIELD_ORDERS`. Without it, a spelling that permits several is rejected.
    date_format : str, optional
        A `strptime` format. Of the other spellings, only ISO 8601 is then accepted.
    """
    if date_format and (timestamp := _parse_with_format(text, date_format)):
        return timestamp
    if len(text) > _MAX_LENGTH:
        return None
    if text.endswith((" UTC", " GMT")):
        text = text[:-4] + "Z"
    if _ISO_DATE_PATTERN.match(text):
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    formats = {} if date_format else _derive_formats(text.translate(_ZERO_DIGITS))
    if len(formats) == 1:
        [field_order] = formats
    return _parse_with_format(text, formats.get(field_order or ""))


def parse_time(text: str) -> datetime | None:
    """Parse a time of day as a time on 1970-01-01, or return None."""
    match = _TIME_PATTERN.match(text)
    if not match or match["offset"]:
        return None
    return parse_date(f"1970-01-01 {'0' * (text[1] == ':')}{text}")


def _parse_with_format(text: str, date_format: str | None) -> datetime | None:
    try:
        return datetime.strptime(text, date_format) if date_format else None
    except ValueError:
        return None


@lru_cache(1024)
def _derive_formats(shape: str) -> dict[str, str]:
    """Return the `strptime` format for each field order that `shape` permits.

    `shape` is a value whose digits are all replaced with zeros.
    """
    time = _TIME_PATTERN.search(shape)
    if not (date := _DATE_PATTERN.fullmatch(shape[: time.start()] if time else shape)):
        return {}
    weekday, after_weekday, *parts = date.groups("")
    fields, separators = parts[::2], parts[1::2]
    if separators[0] == "." and "0" in fields and "0000" not in fields:
        return {}  # a version number, such as 1.2.10
    prefix = weekday and ("%a" if len(weekday) == 3 else "%A") + after_weekday
    suffix = _derive_time_format(time) if time else ""
    formats = {}
    for order in FIELD_ORDERS:
        directives = list(map(_get_directive, order, fields))
        if all(directives):
            pairs = zip(directives, separators, strict=True)
            formats[order] = prefix + "".join(map("".join, pairs)) + suffix
    if fields[1].isalpha() and "dmy" in formats:
        return {"dmy": formats["dmy"]}  # 12-Dec-24 starts with its day by convention
    return formats


def _get_directive(role: str, field: str) -> str:
    """Return the directive that reads `field` as a "d", "m" or "y", or else ""."""
    if field.isalpha():
        return ("%b" if len(field) == 3 else "%B") if role == "m" else ""
    if role == "y":
        return {2: "%y", 4: "%Y"}.get(len(field), "")
    return f"%{role}" if len(field) <= 2 else ""


def _derive_time_format(time: re.Match[str]) -> str:
    time_format = "%I:%M" if time["half_day"] else "%H:%M"
    directives = {"seconds": ":%S", "fraction": ".%f", "half_day": "%p", "offset": "%z"}
    for group, directive in directives.items():
        if time[group]:
            time_format += " " * time[group].startswith(" ") + directive
    return time_format
