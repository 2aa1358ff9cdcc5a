"""An append-only array that moves to a temporary file when it exceeds a budget."""

import io
import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile, gettempdir
from typing import IO

import numpy as np

from .array_api import DType, HostArray, iter_row_blocks


class SpooledArray:
    """Concatenates arrays along their first axis, with NumPy's dtype promotion.

    The file has no name, so it disappears with the last view of it, or with the
    process. Call `close` when done; results of `get_view` stay valid.

    Parameters
    ----------
    max_memory_bytes : int
        The size above which the elements are kept in the file.
    """

    def __init__(self, max_memory_bytes: int) -> None:
        self._max_memory_bytes = max_memory_bytes
        self._file: IO[bytes] = io.BytesIO()
        self._shape: tuple[int, ...] = (0,)
        self._dtype: DType | None = None

    def append(self, rows: HostArray) -> None:
        """Copy `rows`, which must be shaped like the earlier ones, to the end."""
        dtype = np.result_type(rows.dtype, self._dtype or rows.dtype)
        shape = self._shape[0] + len(rows), *rows.shape[1:]
        needs_file = math.prod(shape) * dtype.itemsize > self._max_memory_bytes
        is_in_file = not isinstance(self._file, io.BytesIO)
        with _explain_write_error():
            if dtype != self._dtype or needs_file != is_in_file:
                earlier_rows = self.get_view()
                self.close()
                self._file = TemporaryFile() if needs_file else io.BytesIO()  # noqa: SIM115
                self._write_rows(earlier_rows, dtype)
            self._write_rows(rows, dtype)
        self._shape, self._dtype = shape, dtype

    def get_view(self) -> HostArray:
        """Return all rows without a copy. Nothing may be appended afterwards."""
        if not math.prod(self._shape):
            return np.empty(self._shape, self._dtype)
        if isinstance(self._file, io.BytesIO):
            return np.ndarray(self._shape, self._dtype, self._file.getbuffer())
        mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(self._shape, self._dtype, mapping)

    def close(self) -> None:
        """Release the file descriptor, if there is one."""
        if not isinstance(self._file, io.BytesIO):
            self._file.close()

    def _write_rows(self, rows: HostArray, dtype: DType) -> None:
        for block in iter_row_blocks(len(rows), math.prod(rows.shape[1:])):
            self._file.write(rows[block].astype(dtype, copy=False).tobytes())
        self._file.flush()


@contextmanager
def _explain_write_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.add_note(
            f"The rows exceed the memory budget, and were being written to "
            f"{gettempdir()}. Set TMPDIR to a directory with enough free space."
        )
        raise
