"""Readers for the table formats of the command line."""

import re
from dataclasses import replace
from pathlib import Path

from .libsvm import LibsvmFile, is_libsvm
from .mapped_arrays import ArrayFile
from .sniffing import Dialect, ExpectedTable
from .table_file import InputFile, ReadRequest, TableFile

__all__ = [
    "Dialect",
    "ExpectedTable",
    "LibsvmFile",
    "ReadRequest",
    "TableFile",
    "open_table",
]

_ARFF_PATTERN = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s*+%[^\r\n]*+)*+\s*@relation\b", re.IGNORECASE
)
# A label token at either end of the first line. If a delimiter separates it from the
# text, the file is a delimited table.
_FASTTEXT_PATTERN = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*+"
    rb"(?:__label__[^\s,;|]+ |[^\t\r\n]*[^\s,;|] +__label__[^\s,;|]+ *[\r\n])"
)
_MLPACK_FORMAT = "an mlpack format"
_UNSUPPORTED_FORMATS = {
    rb"\x89HDF": f"HDF5, {_MLPACK_FORMAT}",
    rb"P[56]\s+(#.*\n\s*)*\d+\s+\d+\s+\d+\s": f"a PGM or PPM image, {_MLPACK_FORMAT}",
    rb"ARMA_(SPM|CUB)": f"an Armadillo sparse matrix or cube, {_MLPACK_FORMAT}",
    rb"PK\x03\x04": "a zip archive or a workbook",
}


def open_table(
    path: Path,
    dialect: Dialect,
    expected: ExpectedTable | None = None,
    *,
    is_label_file: bool = False,
) -> TableFile:
    """Open `path` with the reader that its first bytes or its suffix indicate.

    Polars is imported only for the formats that need it.

    Parameters
    ----------
    path : Path
        A file, a directory of Parquet files, or "-" for standard input.
    dialect : Dialect
        The options for text files.
    expected : ExpectedTable, optional
        Properties of an existing model's table, which guide header detection.
    is_label_file : bool, default=False
        Whether the file contains only labels, and so cannot be LIBSVM or fastText.
    """
    source = InputFile(path)
    prefix, suffix = source.prefix, source.suffix
    if prefix.startswith(b"\x93NUMPY") or suffix == ".npy":
        return ArrayFile.from_npy(source)
    if prefix.startswith(b"ARMA_MAT_BIN"):
        return ArrayFile.from_armadillo(source)
    if prefix.startswith(b"ARMA_MAT_TXT"):
        size = re.match(rb"\S+\s+(\d+)\s+(\d+)", prefix)
        armadillo_dialect = replace(
            dialect, header=False, delimiter=" ", skip_lines=2, is_skip_shared=False
        )
        from .delimited_text import TextFile

        return TextFile(source, armadillo_dialect, n_rows=int(size[1]) if size else -1)
    if (prefix.startswith(b"PAR1") and b"\0" in prefix) or suffix in (
        ".parquet",
        ".pq",
    ):
        from .columnar import ColumnarFile

        return ColumnarFile.from_parquet(source)
    if _ARFF_PATTERN.match(prefix):
        from .arff import ArffFile

        return ArffFile(source, dialect.encoding)
    if not is_label_file and (suffix in (".svm", ".libsvm") or is_libsvm(prefix)):
        return LibsvmFile(source)
    if not (is_label_file or dialect.delimiter) and _FASTTEXT_PATTERN.match(prefix):
        from .fasttext import FastTextFile

        return FastTextFile(source, dialect.encoding)
    format_names = [
        name
        for pattern, name in _UNSUPPORTED_FORMATS.items()
        if re.match(pattern, prefix)
    ]
    if suffix == ".bin" and b"\0" in prefix:
        format_names.append(f"raw binary with no header, {_MLPACK_FORMAT}")
    if format_names:
        raise ValueError(
            f"{path} is {format_names[0]}, which is not supported. "
            "Save the table as CSV."
        )
    from .delimited_text import TextFile

    return TextFile(source, dialect, expected, is_label_file=is_label_file)
