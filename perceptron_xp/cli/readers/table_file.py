"""The input file abstraction, and the base class of the table readers."""

import re
import shutil
import stat
import sys
import tempfile
import weakref
from collections.abc import Collection, Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import IO, NamedTuple

from ..._preprocessing.column_values import DictionaryColumn, fold_text, normalize_text
from ..._preprocessing.table import Table
from ..._utils.array_api import DType

MIN_DECOMPRESSION_LIMIT_BYTES = 2**28
MAX_COMPRESSION_RATIO = 250
"""The limit on decompressed / compressed size, above the minimum limit in bytes."""

_COMPRESSION_MODULES = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d1AY": "bz2",
    rb"\xfd7zXZ\0": "lzma",
    # A Zstandard frame, or the skippable frame that pzstd writes first.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": "compression.zstd",
}
_PREFIX_BYTES = 2**20


class InputFile:
    """A rereadable, uncompressed view of an input.

    Standard input, pipes and compressed files are copied to a temporary file.

    Attributes
    ----------
    name : Path
        The path that the user passed, for messages.
    path : Path
        The path to read from.
    prefix : bytes
        The first bytes of the content, for format detection.
    suffix : str
        The lowercase file extension, excluding that of the compression.
    """

    def __init__(self, name: Path) -> None:
        self.name = self.path = name
        if str(name) == "-":
            self._copy_stream(sys.stdin.buffer)
        elif name.is_dir():
            self.prefix, self.suffix = b"", ".parquet"
            return
        elif not stat.S_ISREG(name.stat().st_mode):
            with name.open("rb") as pipe:
                self._copy_stream(pipe)
        self.prefix, self.suffix = self._read_prefix(), name.suffix.lower()
        for signature, module_name in _COMPRESSION_MODULES.items():
            if re.match(signature, self.prefix):
                self._decompress_file(module_name)
                self.prefix, self.suffix = (
                    self._read_prefix(),
                    Path(name.stem).suffix.lower(),
                )

    def read_text(self, encoding: str) -> str:
        """Return the content with universal newlines and without a byte-order mark."""
        try:
            return self.path.read_text(encoding).removeprefix("\ufeff")
        except UnicodeError:
            raise ValueError(
                f"{self.name} is not {encoding} text. Specify its encoding, as in "
                "--encoding cp1252 or --encoding utf-16. If it is a workbook, save "
                "the table as CSV."
            ) from None

    def _read_prefix(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(_PREFIX_BYTES)

    def _create_temporary_file(self) -> IO[bytes]:
        """Point `path` at a new file, which is deleted when `self` is finalized."""
        file = tempfile.NamedTemporaryFile(prefix="perceptron-xp-", delete=False)  # noqa: SIM115
        self.path = Path(file.name)
        weakref.finalize(self, self.path.unlink, missing_ok=True)
        return file

    def _copy_stream(self, stream: IO[bytes]) -> None:
        with self._create_temporary_file() as file:
            shutil.copyfileobj(stream, file)

    def _decompress_file(self, module_name: str) -> None:
        limit = max(
            MIN_DECOMPRESSION_LIMIT_BYTES,
            MAX_COMPRESSION_RATIO * self.path.stat().st_size,
        )
        with (
            import_module(module_name).open(self.path) as compressed,
            self._create_temporary_file() as file,
        ):
            while file.tell() <= limit:
                try:
                    block = compressed.read(2**20)
                except Exception as error:
                    # Each module raises its own exception types.
                    raise ValueError(
                        f"{self.name} can't be decompressed: {error}."
                    ) from None
                if not block:
                    return
                file.write(block)
        raise ValueError(
            f"{self.name} decompresses to more than {limit / 1e6:,.0f} MB, which is "
            f"over {MAX_COMPRESSION_RATIO} times its size. If that is expected, "
            "decompress it first."
        )


class ReadRequest(NamedTuple):
    """The columns to read, as 0-based indices in the file."""

    features: Sequence[int]
    label: int | None = None
    text_columns: Collection[int] = ()
    """Columns to keep as strings, even if they parse as numbers."""
    decimal_comma_columns: Collection[int] = ()
    """Columns that had decimal commas in training."""
    keep_empty_rows: bool = False
    """Whether to keep rows in which every field is empty."""
    ignore_unnamed_columns: bool = False
    """Whether to accept values under a header's trailing empty fields."""


class TableFile:
    """Base class of the readers. Construction detects the columns and the header."""

    n_columns = 0
    names: tuple[str, ...] | None = None
    """The column names, if there is a header. An unnamed column has ""."""
    index_columns: Collection[int] = ()
    """The columns that contain a row index, as pandas and R write it."""
    decimal_comma_columns: Collection[int] = ()
    """The columns that were read with decimal commas."""
    dtype: DType | None = None
    """The default dtype of a new model. If None, it follows the matrix's dtype."""
    is_header_inferred = False
    has_column_order = True
    """False for partitioned Parquet, where the original column order is lost."""
    format_description: str
    """The detected format, for --verbose."""

    def __init__(self, source: InputFile) -> None:
        self.source, self.path = source, source.name

    def read_columns(
        self, request: ReadRequest
    ) -> tuple[Table, DictionaryColumn | None]:
        """Return the feature columns, and the label column as strings if requested."""
        raise ValueError(f"{self.path} has no columns to choose from.")

    def read_single_row(self) -> DictionaryColumn | None:
        """Return the fields as strings if the file is one row with no header."""
        return None

    def find_name(self, name: str) -> list[int]:
        """Return the indices of the columns named `name`.

        Case and spacing are ignored, unless a column has exactly that name.
        """
        name, names = normalize_text(name), self.names or ()
        matches = self._columns_by_folded_name.get(fold_text(name), [])
        return [column for column in matches if names[column] == name] or matches

    @cached_property
    def _columns_by_folded_name(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for column, name in enumerate(self.names or ()):
            columns.setdefault(fold_text(name), []).append(column)
        return columns

    def describe_row(self, row: int) -> str:
        return f"row {row + 1}"

    def describe_column(self, column: int) -> str:
        name = f" ({self.names[column]!r})" if self.names and self.names[column] else ""
        return f"column {column + 1}{name}"

    def make_error(self, row: int | None, column: int, problem: str) -> ValueError:
        """Create the error for one value, or for the whole column if `row` is None."""
        row_location = "" if row is None else f"{self.describe_row(row)}, "
        return ValueError(
            f"{self.path}, {row_location}{self.describe_column(column)}: {problem}."
        )
