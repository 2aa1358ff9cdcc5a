"""Columns so small beside the others that standardization would only amplify noise."""

import numpy as np

from .._core.scaling import ColumnStatistics
from .._utils.array_api import DType, HostArray
from .dataset import Dataset
from .row_sample import compute_label_association, sample_columns

_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 2048, 2**18
_MIN_ASSOCIATION_SHARE = 0.02
"""A tiny column counts if it has this share of all columns' label association."""


def find_negligible_columns(
    dataset: Dataset, statistics: ColumnStatistics, is_tiny: HostArray, dtype: DType
) -> HostArray:
    """Return the mask `is_tiny`, without the columns that are merely in small units.

    Those say something about the label, and not just a little of what many others say.
    """
    if not is_tiny.any():
        return is_tiny
    is_dense = statistics.density >= 0.5
    columns = statistics.columns[is_dense]
    n_rows = min(_SAMPLE_ROWS, max(256, _SAMPLE_ELEMENTS // len(columns)))
    sample = sample_columns(dataset, columns, dtype, n_rows)
    association = np.zeros(len(is_tiny))
    association[is_dense] = compute_label_association(*sample)
    threshold = _MIN_ASSOCIATION_SHARE * association.cumsum()[-1]
    return np.asarray(is_tiny & (association <= threshold))
