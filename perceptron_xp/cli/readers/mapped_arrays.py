"""Memory-mapped `.npy` and Armadillo matrices, which may be larger than RAM."""

import re
import tempfile
from tokenize import TokenError
from typing import BinaryIO

import numpy as np

from ..._preprocessing.column_values import (
    DictionaryColumn,
    TypeHintLevel,
    normalize_text,
)
from ..._preprocessing.table import Table
from ..._utils.array_api import FLOAT64, HostArray, iter_row_blocks
from .table_file import InputFile, ReadRequest, TableFile

_ARMADILLO_HEADER_PATTERN = re.compile(
    rb"ARMA_MAT_BIN_(FN00[48]|I[SU]00[1248])\s+(\d+) (\d+)\n"
)
_ARMADILLO_KINDS = {"FN": "f", "IS": "i", "IU": "u"}


def write_armadillo(file: BinaryIO, matrix: HostArray) -> None:
    """Write `matrix` in Armadillo's binary format as float64 or uint64, like mlpack."""
    code, dtype = ("FN", "<f8") if matrix.dtype.kind == "f" else ("IU", "<u8")
    file.write(f"ARMA_MAT_BIN_{code}008\n{len(matrix)} {matrix.shape[1]}\n".encode())
    file.write(matrix.astype(dtype).tobytes("F"))


def dictionary_encode_array(array: HostArray) -> DictionaryColumn:
    """Encode a 1-D array as strings, with `texts` in order of first appearance."""
    unique_values = np.unique(array)
    codes = np.searchsorted(unique_values, array)
    first_rows = np.full(len(unique_values), len(array))
    np.minimum.at(first_rows, codes, np.arange(len(array)))
    order = first_rows.argsort()
    texts = [normalize_text(str(value)) for value in unique_values[order].tolist()]
    return DictionaryColumn(
        texts, order.argsort().astype(np.int32)[codes], TypeHintLevel.UNTYPED
    )


class ArrayFile(TableFile):
    def __init__(self, source: InputFile, array: HostArray) -> None:
        super().__init__(source)
        if array.ndim not in (1, 2) or array.dtype.kind not in "biufU":
            raise ValueError(
                f"{self.path} contains an array of {array.dtype} with shape "
                f"{array.shape}, but a table must be a matrix of real numbers with one "
                "row per sample."
            )
        self._matrix = array[:, None] if array.ndim == 1 else array
        self.n_columns = self._matrix.shape[1]
        self.format_description = f"a memory-mapped array of {array.dtype}"

    @classmethod
    def from_npy(cls, source: InputFile) -> "ArrayFile":
        try:
            array = np.asarray(np.lib.format.open_memmap(source.path, "r"))
        except (OverflowError, SyntaxError, TokenError, TypeError, ValueError) as error:
            raise ValueError(
                f"{source.name} is not a valid .npy file of numbers or strings: "
                f"{error}."
            ) from None
        return cls(source, array)

    @classmethod
    def from_armadillo(cls, source: InputFile) -> "ArrayFile":
        if not (header := _ARMADILLO_HEADER_PATTERN.match(source.prefix)):
            raise ValueError(
                f"{source.name} is not an Armadillo matrix of real numbers."
            )
        code, shape = header[1].decode(), (int(header[2]), int(header[3]))
        dtype = np.dtype(f"<{_ARMADILLO_KINDS[code[:2]]}{code[-1]}")
        size = source.path.stat().st_size - header.end()
        if not 0 < size == shape[0] * shape[1] * dtype.itemsize:
            raise ValueError(
                f"{source.name} is an Armadillo matrix of {shape[0]:,} × {shape[1]:,} "
                f"elements, but it has {size:,} bytes of data. Copy it again."
            )
        array = np.memmap(source.path, dtype, "r", header.end(), shape, "F")
        table = cls(source, np.asarray(array))
        table.dtype = FLOAT64  # mlpack reads every matrix as float64
        return table

    def read_columns(
        self, request: ReadRequest
    ) -> tuple[Table, DictionaryColumn | None]:
        if request.features and self._matrix.dtype.kind == "U":
            raise ValueError(
                f"{self.path} contains strings, but features must be numbers."
            )
        table = Table.from_matrix(self._select_columns(list(request.features)))
        if request.label is None:
            return table, None
        return table, dictionary_encode_array(self._matrix[:, request.label].copy())

    def read_single_row(self) -> DictionaryColumn | None:
        return (
            dictionary_encode_array(self._matrix[0]) if len(self._matrix) == 1 else None
        )

    def _select_columns(self, indices: list[int]) -> HostArray:
        """Return a view if `indices` are consecutive, or else a memory-mapped copy."""
        matrix, first = self._matrix, min(indices, default=0)
        if indices == list(range(first, first + len(indices))) or not len(matrix):
            return matrix[:, first : first + len(indices)]
        with tempfile.TemporaryFile() as file:
            for rows in iter_row_blocks(len(matrix), self.n_columns):
                file.write(matrix[rows].take(indices, axis=1).tobytes())
            file.flush()
            shape = (len(matrix), len(indices))
            return np.asarray(np.memmap(file, matrix.dtype, "r", shape=shape))
