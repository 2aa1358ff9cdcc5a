"""Reader for fastText's format: one text per line, with a `__label__NAME` token."""

import re

import polars as pl

from ..._utils.labels import MULTILABEL_HINT
from .columnar import ColumnarFile
from .table_file import InputFile

_LABEL_PATTERN = re.compile(r"(?<!\S)__label__(\S+)")


class FastTextFile(ColumnarFile):
    """A table with the columns "text" and "label". Blank lines are ignored."""

    def __init__(self, source: InputFile, encoding: str) -> None:
        rows: list[tuple[str, str | None]] = []
        line_numbers = []
        for line_number, line in enumerate(source.read_text(encoding).split("\n"), 1):
            labels = set(_LABEL_PATTERN.findall(line))
            if len(labels) > 1:
                raise ValueError(
                    f"{source.name}, line {line_number} has several labels, which only "
                    f"the Python API supports. {MULTILABEL_HINT}"
                )
            if line.strip():
                text = _LABEL_PATTERN.sub("", line).strip()
                rows.append((text, min(labels, default=None)))
                line_numbers.append(line_number)
        frame = pl.LazyFrame(
            rows, {"text": pl.String, "label": pl.String}, orient="row"
        )
        super().__init__(source, frame, "fastText", line_numbers)
