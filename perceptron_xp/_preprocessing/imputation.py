"""The statistics of parsed columns: their means, missing values and times of day."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._utils.array_api import HostArray, is_sparse
from .column_types import NUMERIC, SECONDS_PER_DAY, ColumnType, DatetimeType
from .table import Table

MAX_SAMPLED_ROWS = 4096
"""The number of values after which a column's mean is precise enough to impute."""


class ChunkStatistics(NamedTuple):
    """Statistics of some columns of one chunk."""

    sample: HostArray
    """Evenly spaced rows, transposed to shape (n_columns, n_sampled_rows)."""
    has_missing: HostArray
    first_values: HostArray
    """The first non-missing value of each column, or NaN."""
    time_columns: set[int]
    """Indices, among those columns, of the dates with a time other than midnight."""


def compute_chunk_statistics(
    column_types: Mapping[int, ColumnType], stride: int, table: Table, start_row: int
) -> ChunkStatistics:
    """Compute the statistics of the columns in `column_types`, for one chunk.

    The sample has the rows whose index in the whole table is a multiple of `stride`.
    """
    time_columns, n_columns = set(), len(column_types)
    is_whole_matrix = list(column_types.items()) == [
        (j, NUMERIC) for j in range(table.shape[1])
    ]
    if table.matrix is None or is_sparse(table.matrix) or not is_whole_matrix:
        matrix = np.empty((table.shape[0], n_columns), order="F")
        for i, (j, column_type) in enumerate(column_types.items()):
            with table.attribute_errors_to(j):
                parsed = column_type.parse_column(table[j])
            # A vector reduces to 0, or NaN if missing, so it is imputed with zeros.
            matrix[:, i] = parsed if parsed.ndim == 1 else (parsed * 0).sum(axis=1)
            is_date = isinstance(column_type, DatetimeType)
            if is_date and (parsed % SECONDS_PER_DAY > 0).any():
                time_columns.add(i)
        table = Table.from_matrix(matrix)
    values: Any = table.matrix
    sample = values[-start_row % stride :: stride].T
    if not table.has_missing_values:
        has_missing = np.zeros(n_columns, bool)
        return ChunkStatistics(sample, has_missing, values[0].copy(), time_columns)
    is_missing = np.isnan(values)
    first_values = values[is_missing.argmin(axis=0), np.arange(n_columns)]
    return ChunkStatistics(sample, is_missing.any(axis=0), first_values, time_columns)


@np.errstate(all="ignore")
def compute_column_means(
    statistics: list[ChunkStatistics],
) -> tuple[HostArray, HostArray]:
    """Return the mean of each column's finite sampled values, and their number.

    Without any, fall back to the column's first non-missing value.
    """
    samples = [chunk.sample for chunk in statistics]
    sample = samples[0] if len(statistics) == 1 else np.hstack(samples)
    # A fixed memory layout makes the summation order independent of the chunking.
    sample = np.ascontiguousarray(sample, np.float64)
    means, counts = sample.mean(axis=1), np.full(len(sample), sample.shape[1])
    for i in np.flatnonzero(~np.isfinite(means)):
        values = sample[i][np.isfinite(sample[i])]
        if not len(values):
            values = np.array([chunk.first_values[i] for chunk in statistics], float)
            values = values[~np.isnan(values)][:1]
        means[i], counts[i] = (values / len(values)).sum(), len(values)
    return means, counts
