"""Reader for LIBSVM files, which produces a sparse matrix."""

import re
from typing import Any

from ..._utils.array_api import FLOAT64, Array
from ..._utils.labels import MULTILABEL_HINT
from ..messages import format_count, print_error
from .mapped_arrays import dictionary_encode_array
from .table_file import InputFile, TableFile

_LABELS = rb"[-+]?[.\d]+(?:[eE][-+]?\d+)?(?:,\d+)*"
# Comments and rows without entries may come first. The matched row may be truncated at
# the end of the file's prefix.
_FIRST_ENTRIES_PATTERN = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:(?:%s)?[ \t\r]*(?:#[^\n]*)?\n)*+" % _LABELS
    + rb"[ \t]*%s(?:[ \t]+(?:\d+|qid):[-+.\w]+)+[ \t]*(?:[#\r\n]|\S*\Z)" % _LABELS
)
_TIME_TABLE_PATTERN = re.compile(rb"(?:[^:\n]*\s[012]?\d:[0-5]\d\s*\n)++[^\n]*")


def is_libsvm(prefix: bytes) -> bool:
    """Return whether a file that starts with `prefix` is in LIBSVM format.

    Rows of a number and a time of day, such as "1 12:30", are a text table instead.
    """
    return bool(
        _FIRST_ENTRIES_PATTERN.match(prefix)
        and not _TIME_TABLE_PATTERN.fullmatch(prefix)
    )


class LibsvmFile(TableFile):
    format_description = "LIBSVM"
    dtype = FLOAT64

    def __init__(self, source: InputFile) -> None:
        from sklearn.datasets import load_svmlight_file

        super().__init__(source)
        if re.search(rb"(?m)^\d+(,\d+)+\s", source.prefix):
            raise ValueError(
                f"{self.path} has rows with several labels, which only the Python API "
                f"supports. {MULTILABEL_HINT}"
            )
        try:
            with source.path.open("rb") as file:
                file.seek(3 * source.prefix.startswith(b"\xef\xbb\xbf"))
                self._matrix, labels = load_svmlight_file(file, zero_based=True)
        except (OverflowError, ValueError) as error:
            raise ValueError(
                f"{self.path} can't be read as LIBSVM, in which a line is one label "
                f"followed by index:value pairs with increasing indices: {error}"
            ) from None
        self.labels = dictionary_encode_array(labels)
        self.has_feature_zero = bool(self._matrix.indices.min(initial=1) == 0)

    def describe_column(self, column: int) -> str:
        return "its label" if column < 0 else f"feature {column}"

    def read_features(self, first_index: int, n_features: int | None) -> Array:
        """Return the features from `first_index`, which is 0 or 1, as a CSR matrix.

        The matrix is padded or truncated to `n_features` columns, unless that is None.
        """
        matrix: Any = self._matrix
        if first_index and self.has_feature_zero:
            raise ValueError(
                f"{self.path} has a feature 0, but the model's feature indices start "
                "at 1."
            )
        stop = max(matrix.shape[1], first_index + (n_features or 1))
        X = type(matrix)(
            (matrix.data, matrix.indices - first_index, matrix.indptr),
            (matrix.shape[0], stop - first_index),
        )
        if n_features is None or n_features == X.shape[1]:
            return X
        truncated = X[:, :n_features]
        print_error(
            f"note: {self.path}: ignored "
            f"{format_count(X.nnz - truncated.nnz, 'value')} of "
            f"features beyond the model's {n_features:,}."
        )
        return truncated
