"""Splitting of delimited text into records, with line numbers for error messages."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import polars as pl

from ..._preprocessing.column_values import normalize_text
from .sniffing import HEAD_ROWS, QUOTED_FIELD, Record

_RECORD_PATTERN = re.compile(r'(?:[^"\n]++|"[^"]*+")*+\n')


class RecordParser:
    """Parser of records: one line each, or several if a quoted field has newlines."""

    def __init__(
        self, text: str, first_line: int, delimiter: str, single_quotes: bool
    ) -> None:
        self._text = _normalize_quoting(text, delimiter, single_quotes, first_line)
        self._first_line, self.delimiter = first_line, delimiter

    def read_head(self) -> tuple[list[Record], list[int]]:
        """Parse the first `HEAD_ROWS` non-blank records, without trailing empty fields.

        Also returns their field counts, including empty fields.
        """
        texts_by_line, line = dict[int, str](), self._first_line
        for match in _RECORD_PATTERN.finditer(self._text):
            if match[0].strip(f'{self.delimiter} \t\n"'):
                texts_by_line[line] = match[0]
            line += match[0].count("\n")
            if len(texts_by_line) == HEAD_ROWS:
                break
        field_counts = [
            len(self._split_record(text)) for text in texts_by_line.values()
        ]
        rows = self._parse_text(
            "".join(texts_by_line.values()), [pl.String] * max(field_counts, default=1)
        ).rows()
        head = [[normalize_text(field or "") for field in row] for row in rows]
        for fields in head:
            while len(fields) > 1 and not fields[-1]:
                fields.pop()
        return list(zip(texts_by_line, head, strict=True)), field_counts

    def skip_to_line(self, line: int, *, after: bool) -> None:
        """Drop the records before `line` and, if `after`, the record on `line`."""
        start = 0
        while self._first_line < line + after:
            record = _RECORD_PATTERN.match(self._text, start)
            assert record
            start = record.end()
            self._first_line += record[0].count("\n")
        self._text = self._text[start:]

    def parse_records(
        self, dtypes: Sequence[Any], *, truncate: bool = False
    ) -> pl.DataFrame:
        """Parse every record, including blank ones. `truncate` drops surplus fields."""
        return self._parse_text(self._text, dtypes, truncate)

    def _parse_text(
        self, text: str, dtypes: Sequence[Any], truncate: bool = False
    ) -> pl.DataFrame:
        schema = {str(j): dtype for j, dtype in enumerate(dtypes)}
        # A synthetic header fixes the column count, and prevents Polars from mistaking
        # the first bytes for a compression signature.
        header = self.delimiter.join(f'"{name}"' for name in schema)
        return pl.read_csv(
            f"{header}\n{text}".encode(),
            schema=schema,
            separator=self.delimiter,
            truncate_ragged_lines=truncate,
        )

    @cached_property
    def record_texts(self) -> list[str]:
        """The raw text of each record. Needed only for blank rows and errors."""
        return _RECORD_PATTERN.findall(self._text)

    def get_line_number(self, record: int) -> int:
        return self._first_line + "".join(self.record_texts[:record]).count("\n")

    def _split_record(self, text: str) -> list[str]:
        """Split a record into fields, which keep their quotes and padding."""
        if '"' not in text:
            return text[:-1].split(self.delimiter)
        terminators = re.escape(self.delimiter) + r"\n"
        return re.findall(rf"({QUOTED_FIELD}|[^{terminators}]*)[{terminators}]", text)

    def get_fields(self, record: int) -> list[str]:
        """Return the raw fields of `record`, without trailing empty fields."""
        fields = self._split_record(self.record_texts[record])
        while fields and not fields[-1].strip(' \t"'):
            fields.pop()
        return fields

    def merge_fields(self, records: Sequence[int], column: int, n_columns: int) -> None:
        """Merge the surplus fields of `records` into the field at index `column`."""
        for record in records:
            fields = self.get_fields(record)
            span = slice(column, column + 1 + len(fields) - n_columns)
            parts = (re.sub(r'^"|"\Z', "", field) for field in fields[span])
            fields[span] = [f'"{self.delimiter.join(parts)}"']
            self.record_texts[record] = self.delimiter.join(fields) + "\n"
        self._text = "".join(self.record_texts)


def _is_well_quoted(text: str, quoted_field: str, terminators: str) -> bool:
    """Return whether every quote in `text` belongs to a field that is fully quoted."""
    field = rf"(?<![^{terminators}]){quoted_field}(?=[{terminators}])"
    return '"' not in text or bool(re.fullmatch(rf'(?:[^"]*+{field})*+[^"]*+', text))


def _has_literal_quotes(text: str) -> bool:
    """Return whether a TSV was written without quoting, so that each line is a record.

    Either a field starts with a quote but isn't quoted, or all lines have the same
    number of tabs as the first record.
    """
    quoted_field = rf"(?<![^\t\n]) *{QUOTED_FIELD} *(?=[\t\n])"
    unquoted = re.sub(quoted_field, "q", text).lstrip("\n")
    tab_counts = {line.count("\t") for line in text.split("\n") if line.strip()}
    return bool(re.search(r'(?<![^\t\n])"', unquoted)) or (
        tab_counts == {unquoted.partition("\n")[0].count("\t")} != {0}
    )


def _normalize_quoting(
    text: str, delimiter: str, single_quotes: bool, first_line: int
) -> str:
    """Rewrite `text` for Polars, so that double quotes enclose only entire fields.

    With a space delimiter, runs of whitespace are collapsed. Line numbers are
    preserved.
    """
    if delimiter == " ":
        text = text.replace("\t", " ")
        if text.startswith(" ") or any(run in text for run in ("  ", "\n ", " \n")):
            text = re.sub(rf"({QUOTED_FIELD})|(?<![^ \n]) +| +(?=\n)", r"\1", text)
    terminators, padding = re.escape(delimiter) + r"\n", " *" * (delimiter != " ")
    quoted_field = QUOTED_FIELD
    if delimiter == "\t" and '"' in text and _has_literal_quotes(text):
        quoted_field = QUOTED_FIELD.replace('[^"]', r'[^"\t\n]')
    if not single_quotes and _is_well_quoted(text, quoted_field, terminators):
        return text

    def quote_field(match: re.Match[str]) -> str:
        inner = match["stray"] or match["single"] or ""
        if delimiter != "\t" and inner.lstrip().startswith('"'):
            start = text.rfind("\n", 0, match.start()) + 1
            if text.count('"', start, text.index("\n", start)) % 2:
                line = first_line + text.count("\n", 0, start)
                raise ValueError(
                    f"line {line}: a quoted field does not end with a closing quote."
                )
        return match["double"] or '"' + inner.replace('"', '""') + '"'

    single = r"'(?P<single>[^'\n]*)'" + "(?!)" * (not single_quotes)
    enclosed = rf"(?:(?P<double>{quoted_field})|{single}){padding}(?=[{terminators}])"
    stray = rf'(?P<stray>[^{terminators}"]*+"[^{terminators}]*)'
    return re.sub(
        rf"(?<![^{terminators}])(?:{padding}{enclosed}|{stray})", quote_field, text
    )
