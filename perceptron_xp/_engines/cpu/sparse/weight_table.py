"""The sparse kernels' working weights, and their transfer from and to a model.

Most text features have weights for few classes. Such a feature has a "list" of up to
LIST_CAPACITY entries, whose approximate form is one cache line: the class indices, and
then the float32 weights. A feature that needs more gets a dense "row", with an element
for every class. In `approximate`, `weights` and `offsets`, all the lists come first and
the rows after them.

`load_weight_table` fills a table from a model's layers, and `export_changes` returns
the changed features as a new layer.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...._core.sparse_weights import SparseLayer, SparseLinearModel
from ...._core.weights import LinearModel
from ...._utils.array_api import FLOAT32, FLOAT64, DType, HostArray
from ...._utils.labels import MAX_WEIGHTS
from ... import numba_cache
from ..simd import signatures
from ..simd.emitter import LANES
from ..simd.memory import allocate_aligned, round_up_to_multiple
from ..simd.signatures import INT32, INT64, INT64_TYPE
from ..simd.vector import (
    compute_abs,
    disable_unrolling,
    find_first_lane,
    load_vector,
    mask_lanes,
    prefetch_element,
    splat_scalar,
    store_vector,
)
from .feature_index import (
    BIAS_SLOT,
    FeatureIndex,
    build_feature_index,
    make_feature_index_type,
)

LIST_CAPACITY = LANES // 2
UNLOADED, LOADED, CHANGED = range(3)
_LIST_LANES = 2**LIST_CAPACITY - 1
_INITIAL_ROW_ELEMENTS = 2**21
_NO_OFFSETS = np.empty(0)
_NO_FEATURES = np.empty(0, INT64)


class WeightTable(NamedTuple):
    """The weights of the features in `index`, as a kernel argument."""

    index: FeatureIndex  # type: ignore[assignment]
    row_numbers: HostArray
    """For each slot, its 1-based row number, or 0 for a list. Last is the row count."""
    max_abs_weights: HostArray
    """For each slot, the largest magnitude that any approximate weight has had."""
    slot_states: HostArray
    """For each slot: UNLOADED, LOADED or CHANGED."""
    approximate: HostArray
    """The weights in float32, and the lists' class indices."""
    weights: HostArray
    """The exact weights, in the model's dtype."""
    offsets: HostArray
    """`WeightState.average_offset`, laid out like `weights`, or empty."""
    scaling: HostArray
    """Each slot's shift and scale, as two rows, or no rows without standardization."""
    centered_features: HostArray
    """The indices of the features that have a shift."""
    n_classes: int
    width: int
    """The length of a row: `n_classes` padded to whole vectors. A list's unused entries
    have class indices >= `width`."""


def make_weight_table_type(dtype: DType) -> Any:
    dtypes = INT32, FLOAT32, np.dtype(np.uint8), FLOAT32, dtype, FLOAT64
    row_numbers, max_abs_weights, slot_states, approximate, weights, offsets = (
        signatures.make_array_type(array_dtype, 1) for array_dtype in dtypes
    )
    scaling, centered_features = (
        signatures.make_array_type(dtype, 2),
        signatures.make_readonly_array_type(INT64, 1),
    )
    arrays = (
        row_numbers,
        max_abs_weights,
        slot_states,
        approximate,
        weights,
        offsets,
        scaling,
        centered_features,
    )
    return signatures.make_namedtuple_type(
        WeightTable(make_feature_index_type(), *arrays, INT64_TYPE, INT64_TYPE)
    )


def _get_centered_features(model: LinearModel) -> HostArray:
    return (
        _NO_FEATURES
        if model.scaling is None
        else model.scaling.select_shifted_columns().columns
    )


def _allocate_weight_table(
    index: FeatureIndex,
    model: LinearModel,
    centered_features: HostArray,
    with_averaging: bool,
) -> WeightTable:
    """Allocate a table, whose weights are uninitialized until `_load_layer`."""
    n_slots, width = len(index.features), round_up_to_multiple(model.n_classes, LANES)
    n_row_elements = min(n_slots, 1 + _INITIAL_ROW_ELEMENTS // width) * width
    scaling = np.empty((0, 0), model.dtype)
    if model.scaling is not None:
        scaling = model.scaling.gather_columns(index.features)
    return WeightTable(
        index,
        np.zeros(n_slots + 1, INT32),
        np.zeros(n_slots, FLOAT32),
        np.zeros(n_slots, np.uint8),
        allocate_aligned((n_slots * LANES + n_row_elements,), FLOAT32),
        np.empty(n_slots * LIST_CAPACITY + n_row_elements, model.dtype),
        np.empty(n_slots * LIST_CAPACITY + n_row_elements)
        if with_averaging
        else _NO_OFFSETS,
        scaling,
        centered_features,
        model.n_classes,
        width,
    )


def grow_weight_table(table: WeightTable) -> WeightTable:
    """Return `table` with twice the row capacity.

    Raises
    ------
    ValueError
        If the rows already hold MAX_WEIGHTS weights.
    """
    n_slots, width = len(table.max_abs_weights), table.width
    row_capacity = (len(table.weights) - n_slots * LIST_CAPACITY) // width
    if row_capacity * table.n_classes >= MAX_WEIGHTS:
        raise ValueError(
            f"More than {row_capacity:,} features have weights for many of the "
            f"{table.n_classes:,} classes, but the limit is 2^31 stored weights. Check "
            "that y holds classes, and not an ID for each row."
        )

    def extend_array(array: HostArray) -> HostArray:
        extended = allocate_aligned(
            (len(array) + min(row_capacity, n_slots - row_capacity) * width,),
            array.dtype,
        )
        extended[: len(array)] = array
        return extended

    offsets = extend_array(table.offsets) if len(table.offsets) else table.offsets
    return table._replace(
        approximate=extend_array(table.approximate),
        weights=extend_array(table.weights),
        offsets=offsets,
    )


@numba_cache.register_inline
def has_row_capacity(table: WeightTable, n_new_rows: int) -> bool:
    """Return whether `n_new_rows` more lists could be converted to rows."""
    n_slots = len(table.max_abs_weights)
    n_rows = min(table.row_numbers[n_slots] + n_new_rows, n_slots)
    return bool(n_slots * LIST_CAPACITY + n_rows * table.width <= len(table.weights))


@numba_cache.register_inline
def get_row_start(table: WeightTable, row_number: int) -> tuple[int, int]:
    """Return the index of a row's first element in `weights` and in `approximate`."""
    n_slots, offset = len(table.max_abs_weights), (row_number - 1) * table.width
    return n_slots * LIST_CAPACITY + offset, n_slots * LANES + offset


@numba_cache.register_inline
def get_list_class(table: WeightTable, slot: int, entry: int) -> int:
    return int(table.approximate[slot * LANES + entry])


@numba_cache.register_inline
def prefetch_weight(table: WeightTable, slot: int, class_index: int) -> None:
    row_number = table.row_numbers[slot]
    weight_index = (
        get_row_start(table, row_number)[0] + class_index
        if row_number
        else slot * LIST_CAPACITY
    )
    prefetch_element(table.weights, (weight_index,))
    if len(table.offsets):
        prefetch_element(table.offsets, (weight_index,))


@numba_cache.register_inline
def find_or_insert_weight(
    table: WeightTable, slot: int, class_index: int
) -> tuple[int, int]:
    """Return a weight's index in `weights` and in `approximate`.

    If the feature's list lacks the class, it gains an entry or is converted to a row.
    The caller must have checked `has_row_capacity`.
    """
    if not table.row_numbers[slot]:
        classes = load_vector(table.approximate, (slot * LANES,))
        match_mask = splat_scalar(np.float32(1)) > compute_abs(
            classes - splat_scalar(np.float32(class_index))
        )
        free_mask = classes > splat_scalar(np.float32(table.width - 1))
        # A list fills from its start, so a matching entry precedes any free one.
        usable_mask = (match_mask | free_mask) & _LIST_LANES
        if usable_mask and table.width > LANES:
            entry = find_first_lane(usable_mask)
            table.approximate[slot * LANES + entry] = class_index
            return slot * LIST_CAPACITY + entry, slot * LANES + LIST_CAPACITY + entry
        _convert_list_to_row(table, slot)
    exact_start, approximate_start = get_row_start(table, table.row_numbers[slot])
    return exact_start + class_index, approximate_start + class_index


@numba_cache.register_inline
def _convert_list_to_row(table: WeightTable, slot: int) -> None:
    """Move a feature's list into a new row."""
    n_slots = len(table.max_abs_weights)
    table.row_numbers[slot] = table.row_numbers[n_slots] = (
        table.row_numbers[n_slots] + 1
    )
    exact_start, approximate_start = get_row_start(table, table.row_numbers[slot])
    zeros = mask_lanes(load_vector(table.approximate, (0,)), 0)
    for class_index in range(0, table.width, LANES):
        disable_unrolling()
        store_vector(table.approximate, (approximate_start + class_index,), zeros)
        store_vector(table.weights, (exact_start + class_index,), zeros)
        if len(table.offsets):
            store_vector(table.offsets, (exact_start + class_index,), zeros)
    for entry in range(LIST_CAPACITY):
        disable_unrolling()
        class_index = get_list_class(table, slot, entry)
        if class_index < table.width:
            table.approximate[approximate_start + class_index] = table.approximate[
                slot * LANES + LIST_CAPACITY + entry
            ]
            table.weights[exact_start + class_index] = table.weights[
                slot * LIST_CAPACITY + entry
            ]
            if len(table.offsets):
                table.offsets[exact_start + class_index] = table.offsets[
                    slot * LIST_CAPACITY + entry
                ]


@numba_cache.register_inline
def set_weight(
    table: WeightTable, slot: int, location: tuple[int, int], weight: Any
) -> None:
    """Store `weight` at a `location` that `find_or_insert_weight` returned."""
    table.weights[location[0]], table.approximate[location[1]] = weight, weight
    magnitude = abs(table.approximate[location[1]])
    table.max_abs_weights[slot] = (
        magnitude
        if not magnitude <= table.max_abs_weights[slot]
        else table.max_abs_weights[slot]
    )


def load_weight_table(
    model: SparseLinearModel, features: HostArray, with_averaging: bool = False
) -> WeightTable:
    """Return a table of `model`'s weights for `features`, which may repeat."""
    centered_features = _get_centered_features(model)
    feature_arrays = (
        (features, centered_features) if len(centered_features) else (features,)
    )
    table = _allocate_weight_table(
        build_feature_index(model.n_features, *feature_arrays),
        model,
        centered_features,
        with_averaging,
    )
    load_layer, layers = (
        _compile_transfer_kernel(_load_layer, model.dtype),
        model.storage.layers,
    )
    feature_starts = np.empty(len(table.max_abs_weights), INT64)
    for layer in layers or [model.storage.flatten_layers()]:
        slot = BIAS_SLOT
        while (
            slot := load_layer(table, layer, model.n_visits, slot, feature_starts)
        ) < len(table.max_abs_weights):
            table = grow_weight_table(table)
    return table


def export_changes(table: WeightTable) -> SparseLayer:
    """Return a layer with the weights of the features that training has changed."""
    slots = np.flatnonzero(table.slot_states == CHANGED)
    slots = slots[table.index.features[slots].argsort()]
    max_entries = (
        len(slots) * LIST_CAPACITY + int(table.row_numbers[-1]) * table.n_classes
    )
    offsets = np.empty(max_entries if len(table.offsets) else 0)
    layer = SparseLayer(
        np.empty(max_entries, INT64),
        np.empty(max_entries, table.weights.dtype),
        offsets,
    )
    count = _compile_transfer_kernel(_export_slots, table.weights.dtype)(
        table, slots, layer
    )
    return truncate_layer(layer, count)


def truncate_layer(layer: SparseLayer, count: int) -> SparseLayer:
    """Shrink a newly allocated `layer` to `count` entries, and return it."""
    for array in layer:
        # Resizing in place is safe, as no other reference to the array exists.
        array.resize(min(count, len(array)), refcheck=False)
    return layer


@numba_cache.register_inline
def _initialize_table(table: WeightTable) -> None:
    """Empty every list, and create the bias row."""
    for slot in range(len(table.max_abs_weights)):
        for entry in range(LIST_CAPACITY):
            table.approximate[slot * LANES + entry] = table.width + entry
            table.approximate[slot * LANES + LIST_CAPACITY + entry] = 0
            table.weights[slot * LIST_CAPACITY + entry] = 0
    for weight_index in range(
        min(len(table.offsets), len(table.max_abs_weights) * LIST_CAPACITY)
    ):
        table.offsets[weight_index] = 0
    _convert_list_to_row(table, BIAS_SLOT)
    for class_index in range(table.n_classes, table.width):  # padding never wins
        table.approximate[get_row_start(table, 1)[1] + class_index] = -np.inf


def _load_layer(
    table: WeightTable,
    layer: SparseLayer,
    visits: int,
    first_slot: int,
    feature_starts: HostArray,
) -> int:
    """Load the slots from `first_slot` onward that no newer layer has loaded.

    If `visits` is not 0, the averaged weights are loaded. Returns the slot at which the
    row capacity ran out, or the number of slots on completion.
    """
    flat_indices, n_classes = layer.flat_indices, table.n_classes
    if not table.row_numbers[BIAS_SLOT]:
        _initialize_table(table)
    if first_slot == BIAS_SLOT:
        _search_feature_starts(table, flat_indices, feature_starts)
    for slot in range(first_slot, len(table.max_abs_weights)):
        if table.slot_states[slot]:
            continue
        if not has_row_capacity(table, 1):
            return slot
        start = table.index.features[slot] * n_classes
        entry = feature_starts[slot]
        needs_row = (
            entry + LIST_CAPACITY < len(flat_indices)
            and flat_indices[entry + LIST_CAPACITY] < start + n_classes
        )
        if needs_row and not table.row_numbers[slot]:
            _convert_list_to_row(table, slot)
        while entry < len(flat_indices) and flat_indices[entry] < start + n_classes:
            location, weight = (
                find_or_insert_weight(table, slot, flat_indices[entry] - start),
                layer.weights[entry],
            )
            if visits:
                weight = table.weights.dtype.type(
                    weight - layer.offsets[entry] / visits
                )
            set_weight(table, slot, location, weight)
            if len(table.offsets):
                table.offsets[location[0]] = layer.offsets[entry]
            table.slot_states[slot], entry = LOADED, entry + 1
    return len(table.max_abs_weights)


@numba_cache.register_inline
def _search_feature_starts(
    table: WeightTable, flat_indices: HostArray, feature_starts: HostArray
) -> None:
    """Find each slot's first entry in `flat_indices` by binary search.

    All searches advance in lockstep, so that their memory reads overlap.
    """
    count = len(flat_indices)
    for slot in range(len(feature_starts)):
        feature_starts[slot] = 0
    while count:
        half = count >> 1
        for slot in range(len(feature_starts)):
            disable_unrolling()
            start = table.index.features[slot] * table.n_classes
            feature_starts[slot] += (count - half) * (
                flat_indices[feature_starts[slot] + half] < start
            )
        count = half


def _export_slots(table: WeightTable, slots: HostArray, layer: SparseLayer) -> int:
    """Write the weights of `slots` to `layer` in order, and return the entry count."""
    count = 0
    for i in range(len(slots)):
        slot, first = slots[i], count
        start = table.index.features[slot] * table.n_classes
        if table.row_numbers[slot]:
            row_start = get_row_start(table, table.row_numbers[slot])[0]
            for class_index in range(table.n_classes):
                disable_unrolling()
                count += _export_entry(
                    table, row_start + class_index, layer, count, start + class_index
                )
            count += count == first  # an all-zero row must shadow older layers
            continue
        list_length = 0
        for entry in range(LIST_CAPACITY):
            list_length += get_list_class(table, slot, entry) < table.width
        for entry in range(list_length):
            class_index, rank = get_list_class(table, slot, entry), 0
            for other in range(LIST_CAPACITY):
                rank += get_list_class(table, slot, other) < class_index
            _export_entry(
                table,
                slot * LIST_CAPACITY + entry,
                layer,
                first + rank,
                start + class_index,
            )
        count += list_length
    return count


@numba_cache.register_inline
def _export_entry(
    table: WeightTable,
    weight_index: int,
    layer: SparseLayer,
    entry: int,
    flat_index: int,
) -> bool:
    """Write one entry of `layer`. Return whether its weight or offset is nonzero."""
    layer.flat_indices[entry], layer.weights[entry] = (
        flat_index,
        table.weights[weight_index],
    )
    is_nonzero: bool = table.weights[weight_index] != 0
    if len(table.offsets):
        layer.offsets[entry] = table.offsets[weight_index]
        is_nonzero |= table.offsets[weight_index] != 0
    return is_nonzero


def make_layer_type(make_array_type: Callable[[DType, int], Any], dtype: DType) -> Any:
    arrays = (make_array_type(item_type, 1) for item_type in (INT64, dtype, FLOAT64))
    return signatures.make_namedtuple_type(SparseLayer(*arrays))


@cache
def _compile_transfer_kernel(function: Callable[..., Any], dtype: DType) -> Any:
    """Compile `function`, which is `_load_layer` or `_export_slots`."""
    make_type = (
        signatures.make_readonly_array_type
        if function is _load_layer
        else signatures.make_array_type
    )
    layer_type = make_layer_type(make_type, dtype)
    indices_type = signatures.make_array_type(INT64, 1)
    if function is _load_layer:
        return numba_cache.compile_kernel(
            _load_layer,
            make_weight_table_type(dtype),
            layer_type,
            INT64_TYPE,
            INT64_TYPE,
            indices_type,
        )
    return numba_cache.compile_kernel(
        _export_slots, make_weight_table_type(dtype), indices_type, layer_type
    )
