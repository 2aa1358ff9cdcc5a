"""Dense model weights and training state, as immutable NumPy values on the host."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any

import numpy as np

from .._utils.array_api import DType, HostArray
from .scaling import Scaling


class LinearModel:
    """Immutable weights and biases.

    Parameters
    ----------
    parameters : ndarray of shape (n_features + 1, n_classes)
        In any memory order, and made read-only here. The last row holds the biases: the
        weights of a constant feature equal to 1.
    scaling : Scaling, optional
        If set, `parameters` apply to standardized rows. Engines standardize each row as
        they read it.
    """

    parameters: HostArray

    def __init__(self, parameters: HostArray, scaling: Scaling | None = None) -> None:
        parameters.setflags(write=False)
        self.parameters = parameters
        self._set_metadata(parameters.shape, parameters.dtype, scaling)

    def _set_metadata(self, shape: Any, dtype: DType, scaling: Scaling | None) -> None:
        self.n_features: int = shape[0] - 1
        self.n_classes: int = shape[1]
        self.shape: tuple[int, int] = shape
        self.size: int = shape[0] * shape[1]
        self.dtype, self.scaling = dtype, scaling
        self._cache: dict[Hashable, Any] = {}

    @property
    def weights(self) -> HostArray:
        return self.parameters[:-1]

    @property
    def biases(self) -> HostArray:
        return np.asarray(self.parameters[-1])

    def to_raw_units(self, dtype: DType) -> "LinearModel":
        """Return a model without `scaling` that has the same scores up to rounding."""
        if self.scaling is None:
            return self
        return LinearModel(self.scaling.to_raw_units(self.parameters, dtype))

    def with_bias_offsets(self, offsets: HostArray) -> "LinearModel":
        """Return a copy with `offsets` added to the biases."""
        parameters = self.parameters.copy()
        parameters[-1] += offsets
        return LinearModel(parameters, self.scaling)

    def scale_parameters(self, factor: float) -> "LinearModel":
        """Return a copy with all weights and biases multiplied by `factor`."""
        return LinearModel(self.parameters * factor, self.scaling)

    def get_cached[T](self, key: Hashable, factory: Callable[[Any], T]) -> T:
        """Return `factory(self)`, computed once per `key`.

        Engines cache their own representation of the weights here.
        """
        if key not in self._cache:
            self._cache[key] = factory(self)
        value: T = self._cache[key]
        return value

    def is_cached(self, key: Hashable) -> bool:
        """Return whether `get_cached` has stored a value for `key`."""
        return key in self._cache

    def __reduce__(self) -> tuple[Any, ...]:
        """Exclude the cache from pickles and copies."""
        return LinearModel, (self.parameters, self.scaling)


class WeightState:
    """The immutable state from which an engine continues training.

    Parameters
    ----------
    model : LinearModel
        The latest weights.
    average_offset : float64 ndarray of shape `model.shape`, optional
        The accumulator for weight averaging, or None without averaging.
    n_visits : int
        The number of row visits so far. Meaningful only with averaging.

    Notes
    -----
    Averaging has no per-row cost. When a mistake changes a weight after `n_visits`
    earlier visits, `n_visits * (new - old)` is added to its element of
    `average_offset`, with each operation rounded in float64.
    """

    def __init__(
        self,
        model: LinearModel,
        average_offset: HostArray | None = None,
        n_visits: int = 0,
    ) -> None:
        self.model, self._average_offset, self.n_visits = (
            model,
            average_offset,
            n_visits,
        )
        self.is_averaging = average_offset is not None

    @property
    def average_offset(self) -> HostArray | None:
        return self._average_offset

    def with_averaging(self, enabled: bool) -> "WeightState":
        """Return this state with averaging started, continued or discarded."""
        if enabled == self.is_averaging:
            return self
        return WeightState(self.model, np.zeros(self.model.shape) if enabled else None)

    def with_scaling(self, scaling: Scaling | None) -> "WeightState":
        """Return a state with `scaling` replaced and the parameter values unchanged."""
        return WeightState(
            LinearModel(self.model.parameters, scaling),
            self.average_offset,
            self.n_visits,
        )

    def convert_units(self, scaling: Scaling | None) -> "WeightState":
        """Return a state for `scaling` that has the same scores up to rounding.

        `average_offset` is linear in the weights, so it is converted in the same way.
        """
        old_scaling = self.model.scaling

        def convert_array(parameters: HostArray) -> HostArray:
            raw = (
                parameters
                if old_scaling is None
                else old_scaling.to_raw_units(parameters, np.dtype(np.float64))
            )
            return (raw if scaling is None else scaling.from_raw_units(raw)).astype(
                parameters.dtype
            )

        offset = (
            None if self.average_offset is None else convert_array(self.average_offset)
        )
        return WeightState(
            LinearModel(convert_array(self.model.parameters), scaling),
            offset,
            self.n_visits,
        )

    def with_n_classes(self, n_classes: int) -> "WeightState":
        """Return a state extended to `n_classes`, with zero weights for new classes."""
        padding = (0, 0), (0, n_classes - self.model.n_classes)
        offset = self.average_offset
        model = LinearModel(np.pad(self.model.parameters, padding), self.model.scaling)
        return WeightState(
            model, None if offset is None else np.pad(offset, padding), self.n_visits
        )

    def remap_features(self, new_indices: HostArray, n_features: int) -> "WeightState":
        """Return a state of `n_features`, with feature `j` at `new_indices[j]`.

        An index of −1 drops the feature. New features have zero weights.
        """
        targets = np.append(new_indices, n_features)

        def remap_rows(parameters: HostArray) -> HostArray:
            result = np.zeros((n_features + 1, parameters.shape[1]), parameters.dtype)
            result[targets[targets >= 0]] = parameters[targets >= 0]
            return result

        scaling, offset = self.model.scaling, self.average_offset
        model = LinearModel(
            remap_rows(self.model.parameters),
            scaling and scaling.remap_features(new_indices),
        )
        return WeightState(
            model, None if offset is None else remap_rows(offset), self.n_visits
        )

    def restart_average(self, factor: float = 1.0, n_visits: int = 0) -> "WeightState":
        """Return the latest weights times `factor`, with the average reset to them.

        The new average counts as `n_visits` visits.
        """
        offset = np.zeros(self.model.shape) if self.is_averaging else None
        return WeightState(self.model.scale_parameters(factor), offset, n_visits)

    def check_finite(self) -> None:
        """Raise FloatingPointError if a weight or an average offset is not finite."""
        check_finite_weights(self.model.parameters, self.average_offset)

    @cached_property
    def prediction_model(self) -> LinearModel:
        """The averaged weights when averaging, and otherwise the latest weights."""
        if self.average_offset is None or self.n_visits == 0:
            return self.model
        parameters = compute_average_weights(
            self.model.parameters, self.average_offset, self.n_visits
        )
        return LinearModel(parameters, self.model.scaling)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightState, (self.model, self.average_offset, self.n_visits)


def compute_average_weights(
    weights: HostArray, offsets: HostArray, n_visits: int
) -> HostArray:
    """Return the mean of each weight over `n_visits`. See `WeightState`."""
    return (weights - offsets / n_visits).astype(weights.dtype, copy=False)


def check_finite_weights(*arrays: HostArray | None) -> None:
    """Raise FloatingPointError if any of `arrays` has a non-finite element."""
    for array in arrays:
        if array is not None and np.count_nonzero(np.isfinite(array)) < array.size:
            raise FloatingPointError
