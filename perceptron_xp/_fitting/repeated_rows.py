"""Recognizing repeated rows, which are no evidence for calibration once learnt."""

import numpy as np

from .._engines.base import TrainingBatch
from .._utils.array_api import (
    HostArray,
    count_elements_per_row,
    is_sparse,
    iter_row_blocks,
)
from .dataset import Dataset, copy_to_host

_BLOCK_ELEMENTS = 2**18
_MIN_NONZERO_VALUES = 8
"""Rows with fewer nonzero values recur by chance, in new data as in training data."""
_MAX_ROWS_PER_FEATURE = 32
"""With more rows for each feature, a linear model can't memorize rows."""


def hash_rows(dataset: Dataset) -> HostArray:
    """Return an int64 hash of each selected row, or 0 if it may recur by chance.

    It depends only on the row's values in float32, and not on how they are stored.
    """
    return np.concatenate(dataset.map_batches(_hash_batch))


@np.errstate(all="ignore")
def _hash_batch(batch: TrainingBatch) -> HostArray:
    parts, row_size = [], count_elements_per_row(batch.X)
    for rows in iter_row_blocks(batch.targets.size, row_size, _BLOCK_ELEMENTS):
        X = copy_to_host(batch, rows).X
        values = (X.data if is_sparse(X) else X).astype(np.float32) + np.float32(0)
        bits = values.view(np.int32).astype(np.int64)
        if is_sparse(X):
            terms = np.array([bits * _hash_integers(X.indices), bits != 0])
            totals = np.pad(terms.cumsum(axis=1), ((0, 0), (1, 0)))
            hashes, counts = np.diff(totals[:, X.indptr])
        else:
            hashes = bits @ _hash_integers(np.arange(X.shape[1]))
            counts = np.count_nonzero(values, axis=1)
        parts.append(np.where(counts < _MIN_NONZERO_VALUES, 0, _hash_integers(hashes)))
    return np.concatenate(parts)


def _hash_integers(values: HostArray) -> HostArray:
    """Return odd int64 hashes, by the finalizer of SplitMix64."""
    state = values.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state = (state ^ (state >> shift)) * np.uint64(multiplier)
    return np.asarray((state ^ (state >> 31)) | 1).view(np.int64)


def find_first_copies(
    dataset: Dataset, labels: HostArray, n_features: int
) -> HostArray | None:
    """Return the position of each selected row's first copy, or None without copies.

    If equal rows often have different `labels`, they are separate observations.
    """
    if dataset.size > _MAX_ROWS_PER_FEATURE * n_features:
        return None
    hashes, positions = hash_rows(dataset), np.arange(dataset.size)
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    first = np.where(hashes == 0, positions, first[inverse])
    n_copies = np.count_nonzero(first != positions)
    if 10 * np.count_nonzero(labels[first] != labels) >= n_copies:
        return None
    return np.where(labels[first] == labels, first, positions)
