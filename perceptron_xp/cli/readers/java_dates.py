"""Parsing of dates by a Java `SimpleDateFormat` pattern, as ARFF files declare them."""

import re
from collections.abc import Callable
from datetime import UTC, datetime

_DIRECTIVES = {
    "yy|YY": "%y",
    "y+|Y+": "%Y",
    "M{4,}|L{4,}": "%B",
    "MMM|LLL": "%b",
    "M+|L+": "%m",
    "d+": "%d",
    "D+": "%j",
    "E{4,}": "%A",
    "E+": "%a",
    "u+": "%u",
    "a+": "%p",
    "H+": "%H",
    "h+": "%I",
    "m+": "%M",
    "s+": "%S",
    "S+": "%f",
    "z+|Z+|X+": "%z",
}
"""The `strptime` directive for each pattern field. The first full match applies."""

_ZONES_BY_OFFSET = {
    "-1000": "HST",
    "-0900": "AKST",
    "-0800": "PST AKDT",
    "-0700": "MST PDT",
    "-0600": "CST MDT",
    "-0500": "EST CDT",
    "-0400": "EDT",
    "+0000": "UTC GMT WET",
    "+0100": "CET BST WEST",
    "+0200": "EET CEST",
    "+0300": "MSK EEST",
    "+0800": "HKT SGT AWST",
    "+0900": "JST KST",
    "+1000": "AEST",
    "+1100": "AEDT",
    "+1200": "NZST",
    "+1300": "NZDT",
}
_ZONE_OFFSETS = {
    zone: offset for offset, zones in _ZONES_BY_OFFSET.items() for zone in zones.split()
}
_ZONE_NAME_PATTERN = re.compile(
    rf"(?<![A-Za-z])({'|'.join(_ZONE_OFFSETS)})(?![A-Za-z])"
)
_LEAP_YEAR, _DEFAULT_YEAR = 1904, 1900


def create_date_parser(pattern: str) -> Callable[[str], datetime]:
    """Return a function that parses a date, and converts a zoned one to naive UTC.

    Parameters
    ----------
    pattern : str
        A `SimpleDateFormat` pattern, or "" for ISO 8601.

    Raises
    ------
    ValueError
        If `pattern` has an unsupported or repeated field.
    """
    date_format, directives = _translate_pattern(pattern)
    has_zone = "%z" in directives
    lacks_year = "%d" in directives and directives.isdisjoint({"%y", "%Y"})

    def parse_date(text: str) -> datetime:
        if has_zone:
            text = _normalize_zone(text)
        if not pattern:
            timestamp = datetime.fromisoformat(text)
        elif lacks_year:
            # Python 3.15 rejects a day without a year. The default has no February 29.
            timestamp = datetime.strptime(f"{_LEAP_YEAR} {text}", f"%Y {date_format}")
            day = min(timestamp.day, 28) if timestamp.month == 2 else timestamp.day
            timestamp = timestamp.replace(year=_DEFAULT_YEAR, day=day)
        else:
            timestamp = datetime.strptime(text, date_format)
        if timestamp.tzinfo:
            return timestamp.astimezone(UTC).replace(tzinfo=None)
        return timestamp

    return parse_date


def _translate_pattern(pattern: str) -> tuple[str, set[str]]:
    """Return the `strptime` format for `pattern`, and the set of its directives."""
    directives = set[str]()

    def translate_token(match: re.Match[str]) -> str:
        token = match[0]
        if token.startswith("'"):
            return token[1:-1].replace("''", "'") or "'"
        directive = next(
            (code for field, code in _DIRECTIVES.items() if re.fullmatch(field, token)),
            None,
        )
        if directive is None or directive in directives:
            raise ValueError(
                f"the field {token!r} of the date pattern {pattern!r} is "
                f"{'repeated' if directive else 'not supported'}. Write the dates in "
                "ISO 8601, and remove the pattern"
            )
        directives.add(directive)
        return directive

    token_pattern = r"'(?:[^']|'')*'|([A-Za-z])\1*"
    date_format = re.sub(token_pattern, translate_token, pattern.replace("%", "%%"))
    return date_format, directives


def _normalize_zone(text: str) -> str:
    """Rewrite a zone such as "PST", "GMT+1:00" or "+01" as an offset for `%z`."""
    text = re.sub(
        r"(?:GMT|UTC)([-+])(\d\d?):?(\d\d)?\b",
        lambda match: f"{match[1]}{match[2]:0>2}{match[3] or '00'}",
        text,
    )
    text = re.sub(r"(:[\d.]+ ?[-+]\d\d)$", r"\g<1>00", text)
    return _ZONE_NAME_PATTERN.sub(lambda match: _ZONE_OFFSETS[match[1]], text)
