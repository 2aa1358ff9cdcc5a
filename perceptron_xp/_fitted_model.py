"""The immutable result of training: a `TrainingState`, and the `Predictor` of it."""

from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, NamedTuple

import array_api_compat as compat
import numpy as np

from ._core.calibration import Calibration
from ._core.class_order import ClassOrder
from ._core.moments import TrainingStatistics
from ._core.sampling import RandomStream
from ._core.stream_state import StreamState
from ._core.weights import LinearModel, WeightState
from ._engines.base import TrainingBatch
from ._preprocessing.encoding import encode_features
from ._preprocessing.hidden_layer import HiddenLayer
from ._preprocessing.schema import TableSchema
from ._preprocessing.table import as_table
from ._utils.array_api import (
    HOST,
    Array,
    ArrayContext,
    DType,
    HostArray,
    get_dtype_name,
    is_sparse,
)
from ._utils.validation import as_matrix

type StopReason = Literal["converged", "max_iter", "max_steps", "early_stopping"]


class History(NamedTuple):
    """What happened in the latest training call."""

    mistakes: HostArray = np.empty(0, np.int64)
    """The number of mistakes in each epoch."""
    stop_reason: StopReason = "max_iter"
    losses: HostArray | None = None
    """The loss of each row visit, with `record_loss`."""
    validation_scores: HostArray | None = None
    """The validation accuracy after each epoch, with `early_stopping`."""
    engine: str | None = None
    """The name of the engine that trained. None before the first training call."""
    is_incremental: bool = False
    """Whether the call was `partial_fit`."""
    solver: str = "sequential"


class WeightOrigin(Enum):
    """Where the current weights come from."""

    INITIALIZED = auto()
    """From the `init` parameter, in the call that is running."""
    IMPORTED = auto()
    """From `from_weights` or an mlpack file. They have not been trained since."""
    TRAINED = auto()


class ReplayBuffer(NamedTuple):
    """A stream's first rows, kept until they suffice for a layer or for statistics."""

    rows: TrainingBatch | None = None
    """Their features and targets, in host memory."""
    checkpoint: "TrainingState | None" = None
    """The state that a replay starts from. None if it starts from a new layer."""


EMPTY_BUFFER = ReplayBuffer()


class TrainingState(NamedTuple):
    """All that is needed to continue training.

    Each fitting step returns a new one, so a call that fails leaves the model intact.
    """

    weights: WeightState
    class_order: ClassOrder
    weight_origin: WeightOrigin
    history: History = History()
    random_stream: RandomStream = RandomStream()
    has_fixed_classes: bool = False
    """Whether the classes were declared, so that any other label is an error."""
    schema: TableSchema | None = None
    """The schema of the training table. None if `X` was an array."""
    hidden_layer: HiddenLayer | None = None
    awaits_hidden_layer: bool = False
    """Whether the model is linear only until it has seen enough rows for a layer."""
    statistics: TrainingStatistics | None = None
    calibration: Calibration | None = None
    stream_state: StreamState | None = None
    replay_buffer: ReplayBuffer = EMPTY_BUFFER

    @property
    def n_features(self) -> int:
        """The width of the encoded rows, before any hidden layer."""
        return (self.hidden_layer or self.weights.model).n_features

    @property
    def is_warm_start(self) -> bool:
        """Whether the weights are from before the call that is running."""
        return self.weight_origin is not WeightOrigin.INITIALIZED


class Predictor(NamedTuple):
    """All that is needed to predict."""

    model: LinearModel
    """The weights, averaged if requested, with the calibration's bias offsets."""
    class_order: ClassOrder
    schema: TableSchema
    hidden_layer: HiddenLayer | None
    temperature: float | None
    """The divisor that turns scores into log-odds. None without probabilities."""

    def encode_features(self, X: Any) -> Array:
        """Return `X` as a feature matrix, or raise if its columns don't match."""
        return encode_input(X, self.schema, self.schema.n_features)

    def for_encoded_rows(self) -> "Predictor":
        """Return the predictor that takes results of `encode_features`."""
        return self._replace(schema=TableSchema(self.schema.n_features))

    def get_raw_model(self) -> LinearModel:
        """Return the cached `to_raw_units` in the model's own dtype.

        Raises
        ------
        AttributeError
            If there is a hidden layer, so that `hasattr(estimator, "coef_")` is False.
        """
        if self.hidden_layer:
            raise AttributeError(
                "A model with a hidden layer has no weights for its columns. To rank "
                "those, use scikit-learn's permutation_importance, or MarginPerceptron."
            )
        model = self.model
        if model.scaling is None and self.temperature is None:
            return model
        key = "raw", self.temperature
        return model.get_cached(key, lambda _: self.to_raw_units(model.dtype))

    def to_raw_units(self, dtype: DType) -> LinearModel:
        """Return the model for unscaled rows, in log-odds if it is calibrated."""
        model = self.model
        if self.temperature is not None:
            model = model.scale_parameters(1 / self.temperature)
        return model.to_raw_units(dtype)


@dataclass(frozen=True, eq=False)
class FittedModel:
    """What a fitted estimator holds."""

    state: TrainingState
    context: ArrayContext = HOST
    """The library and device of the latest training data, and of fitted attributes."""

    @property
    def class_order(self) -> ClassOrder:
        return self.state.class_order

    @property
    def history(self) -> History:
        return self.state.history

    @cached_property
    def predictor(self) -> Predictor:
        """Built on first use, because averaging costs as much as the model is large."""
        state, temperature = self.state, None
        model = averaged = state.weights.prediction_model
        if calibration := state.calibration:
            if calibration.offsets is not None:
                model = averaged.with_bias_offsets(calibration.offsets)
            if calibration.provides_probabilities:
                temperature = calibration.temperature
        schema = state.schema or TableSchema(state.n_features)
        return Predictor(
            model, state.class_order, schema, state.hidden_layer, temperature
        )

    def __deepcopy__(self, memo: object) -> "FittedModel":
        return self


def encode_input(X: Any, schema: TableSchema | None, n_features: int) -> Array:
    """Return `X` as a matrix for a trained model.

    Parameters
    ----------
    X : array or table
    schema : TableSchema or None
        That of the training table. None if the model was trained on an array.
    n_features : int
        The width of the encoded rows.
    """
    if schema and schema.n_columns == n_features and not schema.is_numeric:
        _reject_ambiguous_array(X)
    if type(X) is np.ndarray and X.shape[1:] == (n_features,) and X.dtype.char in "df":
        return X
    if is_sparse(X) and X.shape[1:] == (n_features,):
        return as_matrix(X)
    return encode_features(schema or TableSchema(n_features), X)


def _reject_ambiguous_array(X: Any) -> None:
    """For a table that has as many columns as features, though they differ."""
    if not is_sparse(X) and as_table(X) is None:
        with suppress(TypeError, ValueError):  # rows with strings are raw
            X = as_matrix(X)
        if compat.is_array_api_obj(X) and get_dtype_name(X)[:3] not in ("obj", "str"):
            raise ValueError(
                "X is an array of numbers, which could hold either the columns of the "
                "training table or their encoded features, as those are equal in "
                "number. Pass a DataFrame of the columns, or the features as a sparse "
                "matrix."
            )
