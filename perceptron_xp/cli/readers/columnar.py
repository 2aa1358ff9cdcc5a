"""Reader for tables with typed columns in a Polars frame, such as Parquet files."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import polars as pl

from ..._preprocessing.column_values import (
    DictionaryColumn,
    TypeHintLevel,
    normalize_text,
)
from ..._preprocessing.table import Table, convert_dataframe, convert_series
from .table_file import InputFile, ReadRequest, TableFile

_INDEX_NAME_PATTERN = re.compile(r"__index_level_\d+__|__null_dask_index__")


def dictionary_encode_series(
    column: pl.Series, type_hint: TypeHintLevel
) -> DictionaryColumn:
    """Encode any series as strings, with `texts` in order of first appearance."""
    if column.dtype == pl.Boolean:
        column = column.cast(pl.String).str.to_titlecase()
    elif column.dtype.is_float():
        column = column.fill_nan(None)
    encoded = convert_series(column.cast(pl.String))
    assert isinstance(encoded, DictionaryColumn)
    return encoded._replace(type_hint=type_hint)


class ColumnarFile(TableFile):
    """A typed table. `line_numbers` has each row's line, if the format is text."""

    def __init__(
        self,
        source: InputFile,
        frame: pl.LazyFrame,
        description: str,
        line_numbers: Sequence[int] = (),
    ) -> None:
        super().__init__(source)
        self._line_numbers = line_numbers
        self._frame, self.format_description = frame, description
        with _translate_polars_errors(self.path, description):
            self._raw_names = frame.collect_schema().names()
        self.names, self.n_columns = (
            tuple(map(normalize_text, self._raw_names)),
            len(self._raw_names),
        )

    @classmethod
    def from_parquet(cls, source: InputFile) -> Self:
        """Open a Parquet file, or a directory of parts, possibly Hive-partitioned."""
        path = source.path.resolve()
        parts = _list_parquet_parts(source.path) if path.is_dir() else [path]
        is_partitioned = "=" in str(parts[0].relative_to(path).parent)
        with _translate_polars_errors(source.name, "Parquet"):
            frame = pl.scan_parquet(parts, glob=False, hive_partitioning=is_partitioned)
            pandas_metadata = json.loads(
                pl.read_parquet_metadata(parts[0]).get("pandas", "{}")
            )
        file = cls(source, frame, "Parquet")
        index_names, file.has_column_order = (
            pandas_metadata.get("index_columns", ()),
            not is_partitioned,
        )
        keys = enumerate(file._raw_names)
        file.index_columns = [
            j
            for j, key in keys
            if key in index_names or _INDEX_NAME_PATTERN.fullmatch(key)
        ]
        return file

    def describe_row(self, row: int) -> str:
        if self._line_numbers:
            return f"line {self._line_numbers[row]}"
        return super().describe_row(row)

    def read_columns(
        self, request: ReadRequest
    ) -> tuple[Table, DictionaryColumn | None]:
        features, label = request.features, request.label
        with _translate_polars_errors(self.path, self.format_description):
            table = convert_dataframe(self._frame.select(pl.nth(features)).collect())
            if label is None:
                return table, None
            labels = self._frame.select(pl.nth(label)).collect().to_series()
            return table, dictionary_encode_series(labels, TypeHintLevel.CATEGORICAL)


def _list_parquet_parts(directory: Path) -> list[Path]:
    """List the parts in natural order, excluding Spark's and Dask's metadata files."""

    def get_sort_key(path: Path) -> list[str]:
        return [part.zfill(20) for part in re.split(r"(\d+)", str(path))]

    paths = [
        path
        for path in directory.resolve().rglob("*")
        if path.suffix.lower() in (".parquet", ".pq")
        and path.is_file()
        and not any(p[0] in "._" for p in path.relative_to(directory.resolve()).parts)
    ]
    if not paths:
        raise ValueError(f"{directory} is a directory, but it has no Parquet files.")
    return sorted(paths, key=get_sort_key)


@contextmanager
def _translate_polars_errors(path: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"{path} can't be read as {format_name}: {error}") from None
