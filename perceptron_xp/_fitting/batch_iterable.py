"""Training data that is an iterable of batches, such as a PyTorch `DataLoader`.

The batches are read once and concatenated. Every epoch therefore sees the same rows in
the same order, even if the iterable shuffles or augments them.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import chain
from typing import Any

import numpy as np

from .._preprocessing.table import as_records, as_table
from .._utils.array_api import (
    HOST,
    Array,
    ArrayContext,
    get_array_context,
    infer_model_dtype,
    is_memory_mapped,
    is_on_cpu,
    is_sparse,
    to_dense_host,
    to_host,
)
from .._utils.dataframes import is_dataframe
from .._utils.labels import as_label_vector, concatenate_labels
from .._utils.spooled_array import SpooledArray
from .._utils.validation import as_matrix, as_sample_weight, check_length
from .dataset import MemorySource


def is_batch_iterable(X: Any) -> bool:
    """Return whether `X`, which was passed without `y`, may hold batches."""
    if isinstance(X, list | tuple):
        return bool(X) and _is_batch(X[0]) and _is_sized_collection(X[0][0])
    if hasattr(X, "shape") or isinstance(X, str | bytes | Mapping):
        return False
    return isinstance(X, Iterable)


def _is_batch(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) in (2, 3)


def _is_sized_collection(X: object) -> bool:
    return isinstance(X, list | tuple) or bool(getattr(X, "shape", ()))


def read_batches(
    batches: Iterable[Any], max_memory_bytes: int, verbose: bool
) -> tuple[MemorySource, ArrayContext]:
    """Concatenate batches of `(X, y)` or `(X, y, sample_weight)`.

    Parameters
    ----------
    batches : iterable
    max_memory_bytes : int
        Matrices that total more are kept in a memory-mapped temporary file. Raw tables
        stay in memory, because their schema is inferred from all rows.
    verbose : bool
        Whether to show a progress bar.

    Returns
    -------
    source : MemorySource
    context : ArrayContext
        The library and device of the first batch, which `source` may not be on.
    """
    if verbose:
        from tqdm.auto import tqdm

        batches = tqdm(batches, desc="Reading", unit="batch")
    labels, weights, row_counts = [], [], []
    with closing(_FeatureBuffer(max_memory_bytes)) as features:
        for index, batch in enumerate(batches):
            try:
                X, y, sample_weight = _unpack_batch(batch)
                row_counts.append(n_rows := features.append(X))
                check_length(label_vector := as_label_vector(y), "y", n_rows)
                batch_weights = as_sample_weight(sample_weight, n_rows)
            except (TypeError, ValueError) as error:
                error_type = TypeError if isinstance(error, TypeError) else ValueError
                raise error_type(f"Batch {index} (counting from 0): {error}") from None
            # These are copied, because an iterable may reuse its buffers.
            is_list = isinstance(y, list | tuple) and label_vector.dtype == object
            if n_rows:
                labels.append(label_vector.tolist() if is_list else label_vector.copy())
            weights.append(None if batch_weights is None else batch_weights.copy())
        if not labels:
            raise ValueError(
                "X yielded no batch with rows. If it is an iterator that was already "
                "consumed, pass a new one."
            )
        X = features.concatenate()
    source = MemorySource(X, _join_labels(labels), _join_weights(weights, row_counts))
    return source, features.context


def _unpack_batch(batch: Any) -> tuple[Any, Any, Any]:
    if not _is_batch(batch):
        size = f" of {len(batch)}" if isinstance(batch, list | tuple) else ""
        raise TypeError(
            "without y, X must yield (X, y) or (X, y, sample_weight), but it yielded "
            f"a {type(batch).__name__}{size}. Convert the batches with a generator, as "
            "in fit((batch['x'], batch['y']) for batch in loader)."
        )
    return batch[0], batch[1], batch[2] if len(batch) == 3 else None


def _join_labels(parts: list[Any]) -> Any:
    if all(isinstance(part, list) for part in parts):
        return list(chain.from_iterable(parts))
    return concatenate_labels(list(map(as_label_vector, parts)))


def _join_weights(parts: list[Any], row_counts: list[int]) -> Any:
    if all(part is None for part in parts):
        return None
    pairs = zip(parts, row_counts, strict=True)
    return np.concatenate([np.ones(n) if part is None else part for part, n in pairs])


class _FeatureBuffer:
    """Collects the `X` of each batch, in the format of the first one with rows."""

    def __init__(self, max_memory_bytes: int) -> None:
        self.context = HOST
        self._first: Any = None
        self._tables: list[Any] = []
        self._dense_rows = SpooledArray(max_memory_bytes)
        self._csr_arrays = [SpooledArray(max_memory_bytes // 3) for _ in range(3)]
        """The values, the column indices, and the number of entries in each row."""

    def append(self, X: Any) -> int:
        """Add the rows of `X`, and return their number."""
        if isinstance(X, list | tuple) and not X:
            return 0
        if table := as_table(X):
            self._tables.append(X if is_dataframe(X) else list(as_records(X) or X))
            n_rows = table.shape[0]
        else:
            matrix = as_matrix(X)
            if n_rows := int(matrix.shape[0]):
                if self._first is None:
                    self._first, self.context = matrix, get_array_context(X)
                self._append_matrix(matrix)
        if self._tables and (
            self._first is not None
            or type(self._tables[-1]) is not type(self._tables[0])
        ):
            raise TypeError(
                f"X is a {type(X).__name__}, unlike in earlier batches. Yield only "
                "arrays, only DataFrames, or only lists of dicts or texts."
            )
        return n_rows

    def _append_matrix(self, X: Array) -> None:
        if X.shape[1] != self._first.shape[1]:
            raise ValueError(
                f"X has {X.shape[1]} features, but earlier batches have "
                f"{self._first.shape[1]}. Yield the same columns in every batch."
            )
        if not is_sparse(self._first):
            rows = to_dense_host(X)
            if infer_model_dtype(rows) != (dtype := infer_model_dtype(X)):
                rows = rows.astype(dtype)  # integers on a device without float64
            self._dense_rows.append(rows)
            return
        from scipy import sparse

        X = X if is_sparse(X) else sparse.csr_array(to_host(X))
        parts = X.data, X.indices, np.diff(X.indptr)
        for array, part in zip(self._csr_arrays, parts, strict=True):
            array.append(part)

    def concatenate(self) -> Any:
        """Return all rows. Dense ones return to their GPU if they fit the budget."""
        if self._tables:
            return _concatenate_tables(self._tables)
        if not is_sparse(self._first):
            X = self._dense_rows.get_view()
            stays_on_host = is_on_cpu(self._first) or is_memory_mapped(X)
            return X if stays_on_host else self.context.to_device(X)
        from scipy import sparse

        values, columns, row_sizes = (array.get_view() for array in self._csr_arrays)
        index_dtype = columns.dtype if len(values) < 2**31 else np.int64
        indptr = np.cumulative_sum(row_sizes, dtype=index_dtype, include_initial=True)
        shape = len(row_sizes), self._first.shape[1]
        return sparse.csr_array((values, columns, indptr), shape)

    def close(self) -> None:
        for array in (self._dense_rows, *self._csr_arrays):
            array.close()


def _concatenate_tables(tables: list[Any]) -> Any:
    if not is_dataframe(tables[0]):
        return list(chain.from_iterable(tables))
    import narwhals as nw

    frames = [nw.from_native(table, eager_only=True) for table in tables]
    return nw.concat(frames, how="vertical").to_native()
