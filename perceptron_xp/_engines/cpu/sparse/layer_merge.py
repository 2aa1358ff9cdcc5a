"""A compiled `merge_layers`, as merging is a large part of a small `partial_fit`."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ...._core.sparse_weights import LayerMerger, SparseLayer
from ...._utils.array_api import DType
from ... import numba_cache
from ..simd import signatures
from ..simd.signatures import INT64, INT64_TYPE
from .weight_table import make_layer_type, truncate_layer


def _merge_entries(
    newer: SparseLayer, older: SparseLayer, n_classes: int, merged: SparseLayer
) -> int:
    """Write the visible entries to `merged` in order, and return their count."""
    count, older_entry, n_older = 0, 0, len(older.flat_indices)
    for entry in range(len(newer.flat_indices)):
        start = newer.flat_indices[entry] // n_classes * n_classes
        while (
            older_entry < n_older
            and older.flat_indices[older_entry] < start + n_classes
        ):
            _copy_entry(older, older_entry, merged, count)
            # An entry of the same feature is shadowed: the next one overwrites it.
            count += older.flat_indices[older_entry] < start
            older_entry += 1
        _copy_entry(newer, entry, merged, count)
        count += 1
    for entry in range(older_entry, n_older):
        _copy_entry(older, entry, merged, count)
        count += 1
    return count


@numba_cache.register_inline
def _copy_entry(
    source: SparseLayer, source_entry: int, target: SparseLayer, target_entry: int
) -> None:
    target.flat_indices[target_entry] = source.flat_indices[source_entry]
    target.weights[target_entry] = source.weights[source_entry]
    if len(source.offsets):
        target.offsets[target_entry] = source.offsets[source_entry]


@cache
def compile_layer_merger(dtype: DType) -> LayerMerger:
    """Return the equivalent of `merge_layers` for weights of `dtype`."""
    input_type = make_layer_type(signatures.make_readonly_array_type, dtype)
    output_type = make_layer_type(signatures.make_array_type, dtype)
    kernel: Callable[..., int] = numba_cache.compile_kernel(
        _merge_entries, input_type, input_type, INT64_TYPE, output_type
    )

    def merge_layers(
        newer: SparseLayer, older: SparseLayer, n_classes: int
    ) -> SparseLayer:
        size = len(newer.weights) + len(older.weights)
        offsets = np.empty(size if len(newer.offsets) or len(older.offsets) else 0)
        merged = SparseLayer(np.empty(size, INT64), np.empty(size, dtype), offsets)
        return truncate_layer(merged, kernel(newer, older, n_classes, merged))

    return merge_layers
