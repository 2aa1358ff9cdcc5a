"""Host samples of a dataset's columns, and their association with the labels.

A sample depends only on the number of selected rows. It is therefore the same for any
seed, backend, storage and chunking.
"""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from .._engines.base import TrainingBatch
from .._utils.array_api import (
    Array,
    DType,
    HostArray,
    count_elements_per_row,
    is_sparse,
    iter_row_blocks,
    take_rows,
    to_dense_host,
)
from .dataset import Dataset

_BLOCK_ELEMENTS = 2**20
_GOLDEN_RATIO_32 = 2654435769
"""2^32 divided by the golden ratio, whose multiples modulo 2^32 have no period."""


@lru_cache(8)
def get_sample_positions(n_rows: int, max_rows: int) -> HostArray:
    """Return one position in each of `max_rows` equal ranges of `range(n_rows)`.

    The result is cached, and must not be modified.
    """
    if n_rows <= max_rows:
        return np.arange(n_rows)
    bounds = np.arange(max_rows + 1) * n_rows // max_rows
    fractions = np.arange(max_rows) * _GOLDEN_RATIO_32 % 2**32
    return np.asarray(bounds[:-1] + (fractions * np.diff(bounds) >> 32))


def sample_columns(
    dataset: Dataset, columns: HostArray, dtype: DType, max_rows: int
) -> tuple[HostArray, HostArray]:
    """Return the dense `columns` of at most `max_rows` rows, and the rows' labels."""
    batch = dataset.copy_rows(get_sample_positions(dataset.size, max_rows))
    return _take_columns(batch.X, columns, dtype), batch.targets.labels


def iter_column_blocks(
    batch: TrainingBatch, columns: HostArray, dtype: DType
) -> Iterator[HostArray]:
    """Yield the dense `columns` of all selected rows, in blocks on the host."""
    row_size = max(len(columns), count_elements_per_row(batch.X))
    rows = batch.targets.row_indices
    for part in iter_row_blocks(batch.targets.size, row_size, _BLOCK_ELEMENTS):
        block = take_rows(batch.X, part if rows is None else rows[part])
        yield _take_columns(block, columns, dtype)


def _take_columns(X: Array, columns: HostArray, dtype: DType) -> HostArray:
    if len(columns) < X.shape[1]:
        X = (X if is_sparse(X) else to_dense_host(X))[:, columns]
    return to_dense_host(X).astype(dtype, copy=False)


@np.errstate(all="ignore")
def compute_label_association(values: HostArray, labels: HostArray) -> HostArray:
    """Return the fraction of each column's variance that the labels clearly explain.

    This is the correlation ratio η², minus a bound on its value for independent
    labels, and at least 0. The sums are of integers, and so exact in any order.
    """
    counts = np.bincount(labels)
    counts = counts[counts > 0]
    codes = values[labels.argsort(kind="stable")].astype(np.float64, copy=False)
    codes -= codes[0].copy()
    ranges = np.maximum(codes.max(axis=0), -codes.min(axis=0))
    codes /= np.where(ranges > 0, ranges / 2**10, 1)
    np.rint(codes, out=codes)
    sums = np.add.reduceat(codes, counts.cumsum() - counts)
    correction = sums.sum(axis=0) ** 2 / len(labels)
    between = (sums * sums / counts[:, None]).cumsum(axis=0)[-1] - correction
    total = np.maximum(np.einsum("ij,ij->j", codes, codes) - correction, 1)
    return np.asarray(np.maximum(between / total - get_chance_association(counts), 0))


def get_chance_association(class_counts: HostArray) -> float:
    """Return about the 99.8th percentile of η² for a column independent of the labels.

    η² times the row count is then χ²-distributed.
    """
    degrees = np.count_nonzero(class_counts) - 1
    return float((degrees + 3 * np.sqrt(2 * degrees) + 4.5) / class_counts.sum())
