"""Sparse model weights and training state, stored as a stack of immutable layers.

Each training call pushes a layer with the features that it changed. Its cost is thus
independent of the other features, and earlier models remain valid. As in a
log-structured merge tree, a layer is merged into the next older one when it approaches
that layer's size, which keeps the number of layers small.

Dense arrays are built on first access, so the sparse classes can substitute for
`LinearModel` and `WeightState`.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._utils.array_api import DType, HostArray
from .._utils.labels import MAX_WEIGHTS
from .scaling import Scaling
from .weights import (
    LinearModel,
    WeightState,
    check_finite_weights,
    compute_average_weights,
)

_MERGE_RATIO = 6
"""A layer stays separate only if it is this many times larger than the newer one."""
_MIN_LAYER_SIZE = 256
"""Merging a smaller layer is no slower than searching it separately."""


class SparseLayer(NamedTuple):
    """All stored entries of some features, which shadow those in older layers."""

    flat_indices: HostArray
    """`feature * n_classes + class_index`, int64 and strictly increasing. The biases
    are the last feature."""
    weights: HostArray
    offsets: HostArray
    """The entries of `WeightState.average_offset`, or empty without averaging."""

    @classmethod
    def from_dense(
        cls, parameters: HostArray, offsets: HostArray | None = None
    ) -> "SparseLayer":
        """Create a layer of the elements with a nonzero weight or offset."""
        is_nonzero = (
            parameters != 0 if offsets is None else (parameters != 0) | (offsets != 0)
        )
        stored_offsets = np.empty(0) if offsets is None else offsets[is_nonzero]
        return cls(np.flatnonzero(is_nonzero), parameters[is_nonzero], stored_offsets)

    def select_entries(self, selection: HostArray) -> "SparseLayer":
        """Return the entries selected by a boolean mask or an index array."""
        return SparseLayer(
            *(array[selection] if len(array) else array for array in self)
        )


type LayerMerger = Callable[[SparseLayer, SparseLayer, int], SparseLayer]


def merge_layers(newer: SparseLayer, older: SparseLayer, n_classes: int) -> SparseLayer:
    """Return the entries of `newer`, and those of `older` that it doesn't shadow."""
    # Each feature in `newer` shadows a contiguous range of entries in `older`.
    # The cumulative sum of `boundaries` is nonzero inside those ranges.
    row_starts = newer.flat_indices // n_classes * n_classes
    boundaries = np.zeros(len(older.flat_indices) + len(row_starts), np.int8)
    row_starts = np.concatenate(
        [row_starts[:1], row_starts[1:][row_starts[1:] != row_starts[:-1]]]
    )
    starts, stops = (
        older.flat_indices.searchsorted(bounds)
        for bounds in (row_starts, row_starts + n_classes)
    )
    is_nonempty = starts < stops
    boundaries[starts[is_nonempty]] = 1
    boundaries[stops[is_nonempty]] -= 1
    combined = SparseLayer(*map(np.concatenate, zip(older, newer, strict=True)))
    visible = (boundaries.cumsum(dtype=np.int8) == 0).nonzero()[0]
    return combined.select_entries(
        visible[combined.flat_indices[visible].argsort(kind="stable")]
    )


class SparseParameters(NamedTuple):
    """A sparse parameter matrix of shape (n_features + 1, n_classes)."""

    shape: tuple[int, int]
    dtype: DType
    layers: tuple[SparseLayer, ...] = ()
    """Ordered from newest to oldest."""

    def with_layer(self, layer: SparseLayer, merge: LayerMerger) -> "SparseParameters":
        """Return a copy with `layer` pushed, and merged with any small older layers."""
        older_layers = list(self.layers)
        while older_layers and len(older_layers[0].weights) < max(
            _MIN_LAYER_SIZE, _MERGE_RATIO * len(layer.weights)
        ):
            layer = merge(layer, older_layers.pop(0), self.shape[1])
        return SparseParameters(self.shape, self.dtype, (layer, *older_layers))

    def flatten_layers(self) -> SparseLayer:
        """Merge all layers into one, dropping entries of zero weight and offset."""
        empty = SparseLayer(np.empty(0, np.int64), np.empty(0, self.dtype), np.empty(0))
        layer, *older_layers = self.layers or [empty]
        for older in older_layers:
            layer = merge_layers(layer, older, self.shape[1])
        is_nonzero = layer.weights != 0
        if len(layer.offsets):
            is_nonzero |= layer.offsets != 0
        return layer if is_nonzero.all() else layer.select_entries(is_nonzero)


class SparseLinearModel(LinearModel):
    """A `LinearModel` that stores only nonzero weights.

    Parameters
    ----------
    storage : SparseParameters
    scaling : Scaling or None
    n_visits : int
        If nonzero, the model's weights are the average over this many visits. Otherwise
        they are the latest weights in `storage`.
    """

    def __init__(
        self, storage: SparseParameters, scaling: Scaling | None, n_visits: int = 0
    ) -> None:
        self.storage, self.n_visits = storage, n_visits
        self._set_metadata(storage.shape, storage.dtype, scaling)

    @classmethod
    def from_model(cls, model: LinearModel) -> "SparseLinearModel":
        """Return `model` in sparse form. The conversion is cached on `model`."""
        if isinstance(model, SparseLinearModel):
            return model
        return model.get_cached(
            __name__, lambda _: SparseWeightState.from_state(WeightState(model)).model
        )

    def get_entries(self) -> tuple[HostArray, HostArray]:
        """Return the flat indices of the stored entries, and their weights."""
        flat_indices, weights, offsets = self.storage.flatten_layers()
        return flat_indices, compute_average_weights(
            weights, offsets, self.n_visits
        ) if self.n_visits else weights

    @cached_property
    def parameters(self) -> HostArray:  # type: ignore[override]
        """The dense matrix. Raises ValueError if it would exceed `MAX_WEIGHTS`."""
        return _to_dense(self.storage.shape, *self.get_entries())

    @property
    def biases(self) -> HostArray:
        biases, bias_start = (
            np.zeros(self.n_classes, self.dtype),
            self.size - self.n_classes,
        )
        for flat_indices, weights, offsets in self.storage.layers:
            if (start := flat_indices.searchsorted(bias_start)) < len(flat_indices):
                values = weights[start:]
                if self.n_visits:
                    values = compute_average_weights(
                        values, offsets[start:], self.n_visits
                    )
                biases[flat_indices[start:] - bias_start] = values
                break
        return biases

    def with_bias_offsets(self, offsets: HostArray) -> LinearModel:
        n_classes, layers = self.n_classes, self.storage.layers
        is_averaging = any(len(layer.offsets) for layer in layers)
        biases = (self.biases + offsets).astype(self.dtype)
        bias_layer = SparseLayer(
            np.arange(self.size - n_classes, self.size),
            biases,
            np.zeros(n_classes * is_averaging),
        )
        storage = self.storage._replace(layers=(bias_layer, *layers))
        return SparseLinearModel(storage, self.scaling, self.n_visits * is_averaging)

    def scale_parameters(self, factor: float) -> LinearModel:
        flat_indices, weights = self.get_entries()
        layer = SparseLayer(flat_indices, weights * factor, np.empty(0))
        return SparseLinearModel(self.storage._replace(layers=(layer,)), self.scaling)

    def to_raw_units(self, dtype: DType) -> LinearModel:
        if self.scaling is None:
            return self
        (flat_indices, weights), n_classes = self.get_entries(), self.n_classes
        # Only shifted columns affect the biases, so only their rows are densified.
        shifted = self.scaling.select_shifted_columns()
        dense_rows = self._gather_rows(
            np.r_[shifted.columns, self.n_features], flat_indices, weights
        )
        compact_scaling = shifted._replace(columns=np.arange(len(shifted.columns)))
        biases = compact_scaling.to_raw_units(dense_rows, dtype)[-1]
        n_weights = flat_indices.searchsorted(self.n_features * n_classes)
        scales = self.scaling.gather_columns(flat_indices[:n_weights] // n_classes)[
            1
        ].astype(np.float64)
        raw_layer = SparseLayer(
            np.r_[
                flat_indices[:n_weights],
                self.n_features * n_classes + np.arange(n_classes),
            ],
            np.r_[(weights[:n_weights] * scales).astype(dtype), biases],
            np.empty(0),
        )
        return SparseLinearModel(
            SparseParameters(self.storage.shape, dtype, (raw_layer,)), None
        )

    def _gather_rows(
        self, features: HostArray, flat_indices: HostArray, weights: HostArray
    ) -> HostArray:
        """Return the dense parameter rows of `features`, which must be sorted."""
        rows, class_indices = np.divmod(flat_indices, self.n_classes)
        is_selected = np.isin(rows, features)
        result = np.zeros((len(features), self.n_classes), self.dtype)
        result[features.searchsorted(rows[is_selected]), class_indices[is_selected]] = (
            weights[is_selected]
        )
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseLinearModel, (self.storage, self.scaling, self.n_visits)


class SparseWeightState(WeightState):
    """A `WeightState` whose average offsets are stored in `model.storage`."""

    model: SparseLinearModel

    def __init__(
        self, model: SparseLinearModel, is_averaging: bool = False, n_visits: int = 0
    ) -> None:
        super().__init__(model, None, n_visits)
        self.is_averaging = is_averaging

    @classmethod
    def create_zeros(cls, shape: tuple[int, int], dtype: DType) -> WeightState:
        """Create a state with all-zero weights and no stored entries."""
        return cls(SparseLinearModel(SparseParameters(shape, dtype), None))

    @classmethod
    def from_state(cls, state: WeightState) -> "SparseWeightState":
        """Return `state` in sparse form."""
        if isinstance(state, SparseWeightState):
            return state
        model = state.model
        layer = SparseLayer.from_dense(model.parameters, state.average_offset)
        storage = SparseParameters(model.shape, model.dtype, (layer,))
        return cls(
            SparseLinearModel(storage, model.scaling),
            state.is_averaging,
            state.n_visits,
        )

    @property
    def average_offset(self) -> HostArray | None:
        if self.is_averaging and self._average_offset is None:
            flat_indices, _, offsets = self.model.storage.flatten_layers()
            self._average_offset = _to_dense(
                self.model.storage.shape, flat_indices, offsets
            )
        return self._average_offset

    def with_averaging(self, enabled: bool) -> WeightState:
        if enabled == self.is_averaging:
            return self
        layer = self.model.storage.flatten_layers()
        return self._with_single_layer(
            layer._replace(offsets=np.zeros(len(layer.weights) * enabled)), enabled
        )

    def with_n_classes(self, n_classes: int) -> WeightState:
        layer = self.model.storage.flatten_layers()
        features, class_indices = np.divmod(layer.flat_indices, self.model.n_classes)
        layer = layer._replace(flat_indices=features * n_classes + class_indices)
        return self._with_single_layer(
            layer, self.is_averaging, self.n_visits, n_classes
        )

    def remap_features(self, new_indices: HostArray, n_features: int) -> WeightState:
        old_model, n_classes = self.model, self.model.n_classes
        targets = np.append(new_indices, n_features)
        index_shifts, layers = (targets - np.arange(len(targets))) * n_classes, []
        for layer in old_model.storage.layers:
            features = layer.flat_indices // n_classes
            layer = layer._replace(
                flat_indices=layer.flat_indices + index_shifts[features]
            )
            layers.append(
                layer
                if targets.min() >= 0
                else layer.select_entries(targets[features] >= 0)
            )
        storage = SparseParameters(
            (n_features + 1, n_classes), old_model.dtype, tuple(layers)
        )
        model = SparseLinearModel(
            storage, old_model.scaling and old_model.scaling.remap_features(new_indices)
        )
        return SparseWeightState(model, self.is_averaging, self.n_visits)

    def restart_average(self, factor: float = 1.0, n_visits: int = 0) -> WeightState:
        flat_indices, weights, offsets = self.model.storage.flatten_layers()
        layer = SparseLayer(flat_indices, weights * factor, np.zeros(len(offsets)))
        return self._with_single_layer(layer, self.is_averaging, n_visits)

    def _with_single_layer(
        self,
        layer: SparseLayer,
        is_averaging: bool,
        n_visits: int = 0,
        n_classes: int = 0,
    ) -> WeightState:
        old_model, layers = self.model, (layer,) if len(layer.weights) else ()
        storage = SparseParameters(
            (old_model.shape[0], n_classes or old_model.n_classes),
            old_model.dtype,
            layers,
        )
        return SparseWeightState(
            SparseLinearModel(storage, old_model.scaling), is_averaging, n_visits
        )

    def with_scaling(self, scaling: Scaling | None) -> WeightState:
        model = SparseLinearModel(self.model.storage, scaling)
        return SparseWeightState(model, self.is_averaging, self.n_visits)

    def convert_units(self, scaling: Scaling | None) -> WeightState:
        is_empty = not self.model.storage.layers
        if is_empty or scaling is self.model.scaling is None:
            return self.with_scaling(scaling)
        return super().convert_units(scaling)

    def check_finite(self) -> None:
        """Do nothing: `apply_changes` checks entries as they are stored."""

    @cached_property
    def prediction_model(self) -> LinearModel:
        if not (self.is_averaging and self.n_visits):
            return self.model
        return SparseLinearModel(self.model.storage, self.model.scaling, self.n_visits)

    def apply_changes(
        self,
        n_visits: int,
        changes: SparseLayer | None,
        merge: LayerMerger = merge_layers,
    ) -> "SparseWeightState":
        """Return the state after `n_visits` visits in total, with `changes` pushed.

        An engine may pass a faster equivalent of `merge_layers` as `merge`.

        Raises
        ------
        FloatingPointError
            If `changes` has a non-finite weight or offset.
        """
        model = self.model
        if changes is not None:
            check_finite_weights(changes.weights, changes.offsets)
            storage = model.storage.with_layer(changes, merge)
            model = SparseLinearModel(storage, model.scaling)
        return SparseWeightState(model, self.is_averaging, n_visits)

    def __reduce__(self) -> tuple[Any, ...]:
        return SparseWeightState, (self.model, self.is_averaging, self.n_visits)


def _to_dense(
    shape: tuple[int, int], flat_indices: HostArray, values: HostArray
) -> HostArray:
    if (shape[0] - 1) * shape[1] > MAX_WEIGHTS:
        raise ValueError(
            f"The model has {shape[0] - 1:,} features and {shape[1]:,} classes, which "
            "is more than the 2^31 weights that a dense array may have. Read them from "
            "sparse_coef_, save them as .npz, and train or predict with a sparse X, "
            "on the cpu engine and without mixing."
        )
    parameters = np.zeros(shape, values.dtype)
    parameters.reshape(-1)[flat_indices] = values
    parameters.setflags(write=False)
    return parameters
