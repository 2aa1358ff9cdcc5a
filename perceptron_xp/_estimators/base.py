"""What the estimators share: scikit-learn's interface around a `FittedModel`."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, cast

import array_api_compat as compat
import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning, DataConversionWarning

from .. import _inference, _serialization
from .._config import (
    ESTIMATOR_PARAMETERS,
    CommonParameters,
    TrainingConfig,
    create_config,
    create_incremental_config,
)
from .._engines import EnginePolicy
from .._export import convert_features, get_input_dtype
from .._fitted_model import History
from .._fitting import fit_model, partial_fit_model
from .._fitting.batch_iterable import is_batch_iterable, read_batches
from .._fitting.dataset import DataSource, MemorySource
from .._fitting.initialization import import_weights
from .._inference import InferenceFunction
from .._serialization import ModelFile
from .._serialization.pickles import from_pickle_state, to_pickle_state
from .._utils.array_api import Array, ArrayContext, call_on_device, is_dask_collection
from .._utils.dataframes import is_dataframe
from .._utils.labels import (
    UNKNOWN_CLASS,
    as_classes,
    concatenate_labels,
    find_class_indices,
    make_label_keys,
    preview_labels,
)
from .._utils.validation import FeatureCountError, NonFiniteValueError
from .attributes import FittedAttributes
from .training_lock import get_training_lock

if TYPE_CHECKING:
    import onnx
    import torch


class BasePerceptron(FittedAttributes, ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """Base class of the estimators.

    Each also inherits from a `CommonParameters` class, which gives its constructor.
    """

    classes: Any
    engine: str
    fill_missing: bool

    @classmethod
    def from_weights(
        cls, weights: Any, biases: Any, classes: Any, **params: Any
    ) -> Self:
        """Create a fitted model from weights, to predict or to continue training.

        Parameters
        ----------
        weights : array of shape (n_features, n_classes)
            In any library. The model has their dtype. `SignPerceptron` takes a vector.
        biases : array of shape (n_classes,)
            One for each column of `weights`.
        classes : array of shape (n_classes,)
            The label of each column. Of columns that tie, the first wins.
        **params
            Other constructor parameters. `warm_start` defaults to True.

        Returns
        -------
        estimator
        """
        model = cls(**{"warm_start": True, "classes": classes} | params)
        model._fitted_model = import_weights(weights, biases, classes, model._is_sign)
        return model

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train until an epoch has no mistake, or for `max_iter` epochs.

        Parameters
        ----------
        X : array of shape (n_samples, n_features)
            Any Array API array, a SciPy sparse array or nested lists, of numbers. Or
            a raw table, which may also have categories, dates, sentences and missing
            values: a pandas, Polars or Arrow frame, a list of dicts, or one column of
            text. A Dask array or DataFrame is read one chunk at a time.

            Without `y`, an iterable of `(X, y)` or `(X, y, sample_weight)` batches,
            such as a PyTorch `DataLoader`. It is read once, and gives the model of the
            concatenated rows. Arrays that exceed scikit-learn's `working_memory` in
            total are kept in a temporary file.
        y : array of shape (n_samples,)
            Labels: integers, booleans or strings.
        sample_weight : array of shape (n_samples,), optional
            Scales each row's step size. A row of weight 0 is skipped.

        Returns
        -------
        self
        """
        parameters = cast(CommonParameters, self)
        config = create_config(parameters)
        batch_context = None
        if y is None and is_batch_iterable(X):
            (X, y, sample_weight, *_), batch_context = _read_batches(
                X, sample_weight, config
            )
        source = self._create_source(X, y, sample_weight)
        with get_training_lock(self):
            previous = self._fitted_model if config.warm_start else None
            fitted_model = self._call_with_input(X, fit_model, source, config, previous)
            _warn_if_column_vector(y)
            if parameters._expects_convergence:
                _warn_if_not_converged(fitted_model.history, config)
            if batch_context:
                fitted_model = replace(fitted_model, context=batch_context)
            self._fitted_model = fitted_model
        return self

    def partial_fit(
        self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Train for one epoch on a batch, from the current weights.

        Calls from several threads run one at a time.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.
        classes : array of shape (n_classes,), optional
            Every class, in tie-breaking order. Other labels are then rejected, until
            a call lists more. Without it, classes are added as they occur.

        Returns
        -------
        self
        """
        classes = _merge_classes(self.classes, classes)
        config = create_incremental_config(cast(CommonParameters, self), classes)
        source = self._create_source(X, y, sample_weight)
        with get_training_lock(self):
            fitted_model = self._call_with_input(
                X, partial_fit_model, source, config, self._fitted_model
            )
            _warn_if_column_vector(y)
            self._fitted_model = fitted_model
        return self

    def predict(self, X: Any) -> Array:
        """Predict each row's label.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)
            Any input that `fit` takes, with the columns of the training data.

        Returns
        -------
        array of shape (n_samples,)
            In the library and on the device of `X`. String labels are in NumPy. A Dask
            `X` gives a lazy Dask array.
        """
        return self._apply_model(_inference.predict_labels, X)

    def decision_function(self, X: Any) -> Array:
        """Compute the scores that `predict` decides by, bit for bit on every backend.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)
            As in `predict`.

        Returns
        -------
        array of shape (n_samples, n_classes)
            A column for each of `classes_`, in the library and on the device of `X`.
            With two classes the shape is (n_samples,), and a positive score means
            `classes_[1]`.
        """
        return self._apply_model(_inference.compute_decision_scores, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy of `predict`.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_features)
            As in `predict`.
        y : array of shape (n_samples,)
            The true labels. One that is not in `classes_` counts as an error.
        sample_weight : array of shape (n_samples,), optional
            Each row's weight in the mean.

        Returns
        -------
        float
        """
        if is_dask_collection(X):
            count_correct = import_dask_support().count_correct
        else:
            count_correct = _inference.count_correct
            X, y, sample_weight = compute_inputs(X, y, sample_weight)
        arguments = self._predictor, X, y, sample_weight, EnginePolicy(self.engine)
        return _inference.compute_accuracy(
            *self._call_with_input(X, count_correct, *arguments)
        )

    def encode_features(self, X: Any, *, sparse: bool = False) -> Array:
        """Compute the features that `to_torch` and `to_onnx` take for a raw table.

        Parameters
        ----------
        X : array or table of shape (n_samples, n_columns)
            As in `predict`.
        sparse : bool, default=False
            Return a SciPy CSR array, which takes far less memory for text.

        Returns
        -------
        array of shape (n_samples, n_features)
            In the dtype that the exports take by default, with a column for each of
            `get_feature_names_out`. It precedes standardization and any hidden layer.
            A table gives a NumPy array, and an array stays on its device.
        """
        X, _, _ = compute_inputs(X, None, None)
        features = self._call_with_input(X, self._predictor.encode_features, X)
        return convert_features(features, get_input_dtype(self._predictor), sparse)

    def to_torch(self, device: Any = None, dtype: Any = None) -> "torch.nn.Module":
        """Export the model as a PyTorch module that maps rows to logits.

        Its output has a column for each of `classes_`, even with two classes. With
        `probability=True` the softmax of that is `predict_proba`. For a model of a raw
        table, its input is the result of `encode_features`.

        Parameters
        ----------
        device : torch.device or str, optional
            By default that of the training data if it was a tensor, or else the CPU.
        dtype : torch.dtype, optional
            float64, float32, bfloat16 or float16. By default the model's dtype. In
            float16, the logits of a model without probabilities are divided by a power
            of two, so that they don't overflow.

        Returns
        -------
        torch.nn.Module
            A copy of the model: a `torch.nn.Linear`, or else a `torch.nn.Sequential`
            of a fixed layer `hidden` and a `torch.nn.Linear` named `output`.

        Raises
        ------
        ValueError
            If weights overflow `dtype`. Standardized features whose values underflow it
            are instead replaced by their means, if they carry at most 1% of the squared
            weights.
        """
        from .._export.torch_module import build_torch_module

        context = self._get_fitted_model().context
        if device is None and compat.is_torch_namespace(context.xp):
            device = context.device
        return build_torch_module(self._predictor, device, dtype)

    def to_onnx(self, dtype: Any = None) -> "onnx.ModelProto":
        """Export the model as an ONNX graph. It needs the extra `onnx`.

        Its input is `X` or, for a model of a raw table, `encoded_features`: the result
        of `encode_features`. Its first output is `label`. Its last is `probabilities`
        with `probability=True`, and otherwise `scores`, with a column for each of
        `classes_`. Labels that are neither numbers nor booleans become strings.

        Parameters
        ----------
        dtype : {numpy.float32, numpy.float64}, optional
            The dtype of the input. By default that of `encode_features`: float32 if
            the training data was float32 or narrower, and otherwise float64.

        Returns
        -------
        onnx.ModelProto
            Standard operators of opset 17, for any number of rows.
        """
        from .._export.onnx_model import build_onnx_model

        return build_onnx_model(self._predictor, dtype)

    def save(self, path: ModelFile) -> None:
        """Write the model to a file that `perceptron_xp.load` reads.

        Parameters
        ----------
        path : str, path or binary file object
            The extension selects the format. `.npz` holds all that is needed to
            predict and to continue training. `.bin`, `.json` and `.xml` are mlpack's
            formats, which hold only weights and labels. `.onnx` holds `to_onnx`,
            and can't be loaded. An existing file is replaced only once the new one is
            complete. A file object gets `.npz`, unless its `name` has another of these
            extensions, and is left open.

        Raises
        ------
        ValueError
            If the extension is unknown, or its format can't hold this model.
        """
        # A user's subclass is saved as the class of ours that it extends.
        name = next(
            base.__name__
            for base in type(self).__mro__
            if base.__name__ in ESTIMATOR_PARAMETERS
            and base.__module__.startswith("perceptron_xp")
        )
        params = {k: getattr(self, k) for k in ESTIMATOR_PARAMETERS[name]._declarations}
        saved_model = _serialization.SavedModel(name, params, self._get_fitted_model())
        _serialization.write_model(saved_model, path)

    def _create_source(self, X: Any, y: Any, sample_weight: Any) -> DataSource:
        if is_dask_collection(X):
            source: DataSource = import_dask_support().DaskSource(X, y, sample_weight)
            return source
        return MemorySource(*compute_inputs(X, y, sample_weight))

    def _apply_model(self, function: InferenceFunction, X: Any) -> Array:
        predictor, policy = self._predictor, EnginePolicy(self.engine)
        if is_dask_collection(X):
            apply_lazily = import_dask_support().apply_lazily
            return self._call_with_input(
                X, apply_lazily, function, predictor, X, policy
            )
        schema = predictor.schema
        if schema.fill_values is not None and schema.is_numeric and is_dataframe(X):
            # Engines detect a NaN at no cost, which saves a search for missing values.
            with suppress(NonFiniteValueError):
                strict = predictor._replace(schema=replace(schema, fill_values=None))
                return self._call_with_input(X, function, strict, X, policy)
        return self._call_with_input(X, function, predictor, X, policy)

    def _call_with_input[T](self, X: Any, function: Callable[..., T], *args: Any) -> T:
        """Call `function` on the device of `X`, and name this class in its errors."""
        try:
            return call_on_device(X, function, *args)
        except FeatureCountError as error:
            raise error.with_model_name(type(self).__name__) from None

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted_model is not None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = bool(self.fill_missing)  # in tables
        tags.array_api_support = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return to_pickle_state(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(from_pickle_state(state))

    # Unlike a pickle, a copy keeps its arrays on their device.

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(self.__dict__)
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = duplicate = object.__new__(type(self))
        duplicate.__dict__.update(deepcopy(self.__dict__, memo))
        return duplicate


def import_dask_support() -> Any:
    """Import `_dask`. Only lazy input needs it, so all else works without Dask."""
    from .. import _dask

    return _dask


def compute_inputs(X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
    """Return the three arguments, with any Dask collections computed together."""
    if any(map(is_dask_collection, (X, y, sample_weight))):
        dask_support = import_dask_support()
        X, y, sample_weight = dask_support.compute_collections(X, y, sample_weight)
    return X, y, sample_weight


def _read_batches(
    batches: Any, sample_weight: Any, config: TrainingConfig
) -> tuple[MemorySource, ArrayContext]:
    if sample_weight is not None:
        raise ValueError(
            "sample_weight can't be passed beside an iterable of batches, whose order "
            "may vary. Yield batches of (X, y, sample_weight)."
        )
    max_memory_bytes = int(get_config()["working_memory"] * 2**20)
    return read_batches(batches, max_memory_bytes, config.verbose)


def _merge_classes(declared: Any, passed: Any) -> Any:
    """Return the estimator's `classes`, then any further ones of `partial_fit`."""
    if declared is None or passed is None:
        return passed if declared is None else declared
    declared, passed = as_classes(declared), as_classes(passed)
    if not set(make_label_keys(declared)) <= set(make_label_keys(passed)):
        raise ValueError(
            f"partial_fit was given the classes {preview_labels(passed)}, but the "
            f"estimator's are {preview_labels(declared)}. Pass them to only one."
        )
    indices = find_class_indices(declared, passed, allow_unknown=True)
    is_new = np.equal(indices, UNKNOWN_CLASS)
    return concatenate_labels([declared, passed[is_new]]) if is_new.any() else declared


def _warn_if_column_vector(y: Any) -> None:
    is_nested = isinstance(y, (list, tuple)) and np.ndim(y[0]) == 1
    if is_nested or len(getattr(y, "shape", ())) == 2:
        warnings.warn(
            "A column-vector y was passed when a 1d array was expected. "
            "Pass y with shape (n_samples,), for example y.ravel().",
            DataConversionWarning,
            stacklevel=3,
        )


def _warn_if_not_converged(history: History, config: TrainingConfig) -> None:
    if history.stop_reason != "max_iter" or config.max_iter in (0, "auto"):
        return
    advice = ["scale the features", "raise max_iter"]
    if config.sampling == "cyclic":
        advice.insert(0, "set shuffle=True if the rows are sorted by class")
    if not config.average:
        advice.append("set average=True for noisy data")
    warnings.warn(
        f"Training had not converged after max_iter={config.max_iter} epochs; the "
        f"last had {history.mistakes[-1]} mistakes. You can "
        f"{', '.join(advice[:-1])}, or {advice[-1]}. Or use MarginPerceptron, which "
        "is made for data that is not linearly separable.",
        ConvergenceWarning,
        stacklevel=3,
    )
