"""Packing CSR rows into slots and standardized values, in visit order.

Looking up many rows in one tight loop lets their cache misses overlap, and tells the
scoring loop far in advance which weights to prefetch.
"""

from typing import Any, NamedTuple

import numpy as np

from ...._utils.array_api import Array, DType, HostArray
from ... import numba_cache
from ..simd import signatures
from ..simd.signatures import INT32, INT64
from ..simd.vector import prefetch_element
from .feature_index import ABSENT_SLOT, find_slot, get_index_dtype
from .weight_table import WeightTable

_ENTRIES_PER_BLOCK = 2**12
"""The entries packed at a time, if the whole epoch is not cached."""
_EXTRA_CACHE_BYTES = 2**25
_SENTINEL_FEATURE = 2**62


class CsrArrays(NamedTuple):
    """The arrays of a CSR matrix, as a kernel argument."""

    data: HostArray
    indices: HostArray
    indptr: HostArray

    @classmethod
    def from_matrix(cls, X: Array, dtype: DType) -> "CsrArrays":
        """Cast `X`'s arrays to canonical dtypes, so that few kernels are compiled."""
        data, indices = (
            X.data,
            X.indices.astype(get_index_dtype(X.shape[1]), copy=False),
        )
        if data.dtype != dtype:
            with np.errstate(all="ignore"):
                data = data.astype(dtype)
        return cls(data, indices, X.indptr.astype(INT64, copy=False))

    @property
    def max_row_length(self) -> int:
        """The maximum number of stored entries in one row."""
        lengths = self.indptr[1:] - self.indptr[:-1]
        return int(lengths[lengths.argmax()])


def make_csr_type(dtype: DType, index_dtype: DType) -> Any:
    return signatures.make_namedtuple_type(
        CsrArrays(
            *(
                signatures.make_readonly_array_type(array_dtype, 1)
                for array_dtype in (dtype, index_dtype, INT64)
            )
        )
    )


class PackedRows(NamedTuple):
    """Rows in CSR format, with slots instead of feature indices."""

    slots: HostArray
    values: HostArray
    indptr: HostArray
    """The start of each row's entries, and the end of the last row's."""


def make_packed_rows_type(dtype: DType) -> Any:
    slots, values, indptr = (
        signatures.make_array_type(array_dtype, 1)
        for array_dtype in (INT32, dtype, INT64)
    )
    return signatures.make_namedtuple_type(PackedRows(slots, values, indptr))


def allocate_packed_rows(
    csr: CsrArrays, table: WeightTable, cache_epoch: bool, max_row_length: int
) -> PackedRows:
    """Allocate for a whole epoch, if `cache_epoch` and memory allow, or for a block.

    The limit is the size of a dense float32 X, plus _EXTRA_CACHE_BYTES.
    """
    n_rows, n_centered = len(csr.indptr) - 1, len(table.centered_features)
    n_entries = len(csr.data) + n_rows * n_centered
    n_bytes = n_entries * (4 + table.weights.itemsize)
    cache_epoch = (
        cache_epoch
        and n_bytes <= 4 * n_rows * table.index.n_features + _EXTRA_CACHE_BYTES
    )
    if not cache_epoch and n_entries > _ENTRIES_PER_BLOCK:
        n_rows, n_entries = (
            min(n_rows, _ENTRIES_PER_BLOCK),
            _ENTRIES_PER_BLOCK + max_row_length,
        )
    values = np.empty(n_entries + 1, table.weights.dtype)
    return PackedRows(
        np.empty(n_entries + 1, INT32), values, np.empty(n_rows + 1, INT64)
    )


@numba_cache.register_inline
def pack_rows(
    csr: CsrArrays,
    order: HostArray,
    epoch: int,
    span: tuple[int, int],
    table: WeightTable,
    packed: PackedRows,
) -> int:
    """Pack as many rows as fit, from the epoch positions in `span` (start, stop).

    Returns the row count, or 0 if a value is not finite. `order` and `epoch` are as in
    `EpochArgs`. Features with no slot are omitted.
    """
    (first, stop), end = span, 0
    stop = min(stop, first + len(packed.indptr) - 1)
    packed.indptr[0] = 0
    for position in range(first, stop):
        row = position
        if len(order):
            row = _get_row_and_prefetch(
                csr, order, min(epoch, len(order) - 1), position
            )
        max_entries = (
            csr.indptr[row + 1] - csr.indptr[row] + len(table.centered_features)
        )
        if end + max_entries >= len(packed.slots):
            return position - first
        end = _pack_row(csr, row, table, packed, end)
        if end < 0:
            return 0
        packed.indptr[position - first + 1] = end
    return stop - first


@numba_cache.register_inline
def _get_row_and_prefetch(
    csr: CsrArrays, order: HostArray, epoch: int, position: int
) -> int:
    """Return the row at `position`, and prefetch later rows in two stages.

    A row's `indptr` is prefetched first, and its entries once that has arrived.
    """
    last = order.shape[1] - 1
    prefetch_element(csr.indptr, (order[epoch, min(position + 12, last)],))
    upcoming_row = order[epoch, min(position + 6, last)]
    for entry in range(csr.indptr[upcoming_row], csr.indptr[upcoming_row + 1] + 7, 8):
        prefetch_element(csr.indices, (entry,))
        prefetch_element(csr.data, (entry,))
    return order[epoch, position]  # type: ignore[no-any-return]


@numba_cache.register_inline
def _pack_row(
    csr: CsrArrays, row: int, table: WeightTable, packed: PackedRows, end: int
) -> int:
    """Append a row at `end`. Return the new end, or −1 if a value is not finite.

    A centered feature is packed even if the row does not store it.
    """
    entry, stop, centered_features = (
        csr.indptr[row] + 0,
        csr.indptr[row + 1],
        table.centered_features,
    )
    is_finite, zero = True, packed.values.dtype.type(0)
    for i in range(len(centered_features) + 1):
        next_centered = (
            centered_features[i] if i < len(centered_features) else _SENTINEL_FEATURE
        )
        while entry < stop and csr.indices[entry] < next_centered:
            x = csr.data[entry]
            is_finite &= x - x == 0
            end, entry = (
                _append_entry(table, packed, end, csr.indices[entry], x),
                entry + 1,
            )
        if i < len(centered_features):
            is_stored = entry < stop and csr.indices[entry] == next_centered
            x = csr.data[entry] if is_stored else zero
            end, entry = (
                _append_entry(table, packed, end, next_centered, x),
                entry + is_stored,
            )
    return end if is_finite else -1


@numba_cache.register_inline
def _append_entry(
    table: WeightTable, packed: PackedRows, end: int, feature: int, x: Any
) -> int:
    """Append a standardized value at `end` if `feature` has a slot; return the end."""
    slot = find_slot(table.index, feature)
    if len(table.scaling):
        x = (x - table.scaling[0, slot]) * table.scaling[1, slot]
    packed.slots[end], packed.values[end] = slot, x
    return end + (slot != ABSENT_SLOT)
