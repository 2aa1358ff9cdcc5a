"""Accumulate the column sums of `_core/moments.py`.

The Array API has no sum with a fixed order, so this runs in NumPy, on the host.
"""

import numpy as np

from ..._core.moments import (
    COUNT,
    FIRST,
    MAXIMUM,
    MINIMUM,
    SCALED_SQUARES,
    SQUARES,
    SUM,
    UNDERFLOW_SCALE,
    UNDERFLOW_THRESHOLD,
)
from ..._utils.array_api import (
    Array,
    DType,
    HostArray,
    count_elements_per_row,
    is_sparse,
    iter_row_blocks,
    take_rows,
    to_host,
)

_BLOCK_ELEMENTS = 2**16


@np.errstate(all="ignore")
def accumulate_moments(
    X: Array, row_indices: HostArray | None, dtype: DType, sums: HostArray
) -> None:
    """Implement `Engine.accumulate_moments`."""
    n_rows = X.shape[0] if row_indices is None else len(row_indices)
    for span in iter_row_blocks(n_rows, count_elements_per_row(X), _BLOCK_ELEMENTS):
        block = take_rows(X, span if row_indices is None else row_indices[span])
        if is_sparse(X):
            _accumulate_sparse(block.data.astype(dtype), block.indices, sums)
        else:
            _accumulate_dense(to_host(block).astype(dtype, copy=False), sums)


def _accumulate_dense(rows: HostArray, sums: HostArray) -> None:
    values, is_nonzero = np.array(rows, np.float64, order="C"), rows != 0
    if len(new := np.flatnonzero(sums[COUNT] == 0)):
        first_values = values[is_nonzero[:, new].argmax(axis=0), new]
        sums[FIRST, new] = sums[MINIMUM, new] = sums[MAXIMUM, new] = first_values
    sums[COUNT] += np.add.reduce(is_nonzero.view(np.uint8), axis=0, dtype=np.int32)
    if not is_nonzero.all():
        values += ~is_nonzero * sums[FIRST]  # a value equal to FIRST changes no sum
    np.minimum(sums[MINIMUM], values.min(axis=0), out=sums[MINIMUM])
    np.maximum(sums[MAXIMUM], values.max(axis=0), out=sums[MAXIMUM])
    values -= sums[FIRST]
    sums[SQUARES] = _sum_sequentially(sums[SQUARES], values * values)
    if len(
        tiny_columns := np.flatnonzero(
            np.maximum(sums[MAXIMUM], -sums[MINIMUM]) <= UNDERFLOW_THRESHOLD
        )
    ):
        sums[SCALED_SQUARES, tiny_columns] = _sum_sequentially(
            sums[SCALED_SQUARES, tiny_columns],
            (values[:, tiny_columns] * UNDERFLOW_SCALE) ** 2,
        )
    sums[SUM] = _sum_sequentially(sums[SUM], values)


def _sum_sequentially(initial: HostArray, terms: HostArray) -> HostArray:
    """Add the rows of `terms` to `initial`, in order. It overwrites `terms[0]`.

    NumPy uses pairwise summation only along a contiguous axis. That is axis 0 if there
    is one column, so that case uses `cumsum`.
    """
    terms[0] += initial
    if terms.shape[1] > 1:
        return np.asarray(np.ascontiguousarray(terms).sum(axis=0))
    return np.asarray(terms.cumsum(axis=0)[-1])


def _accumulate_sparse(values: HostArray, columns: HostArray, sums: HostArray) -> None:
    values, columns = values[values != 0].astype(np.float64), columns[values != 0]
    is_new = sums[COUNT, columns] == 0
    new, firsts = np.unique(columns[is_new], return_index=True)
    sums[FIRST, new] = sums[MINIMUM, new] = sums[MAXIMUM, new] = values[is_new][firsts]
    differences = values - sums[FIRST, columns]
    np.add.at(sums[COUNT], columns, 1.0)
    np.add.at(sums[SUM], columns, differences)
    np.add.at(sums[SQUARES], columns, differences * differences)
    np.add.at(sums[SCALED_SQUARES], columns, (differences * UNDERFLOW_SCALE) ** 2)
    np.minimum.at(sums[MINIMUM], columns, values)
    np.maximum.at(sums[MAXIMUM], columns, values)
