"""Prediction on data in memory: labels, scores, probabilities and accuracy.

Every public function takes a `Predictor`, the user's `X` and an `EnginePolicy`, and
returns its result in the library and on the device of `X`.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any, Literal

import numpy as np

from ._core.calibration import compute_probabilities
from ._engines import EnginePolicy
from ._fitted_model import Predictor
from ._utils.array_api import (
    HOST,
    Array,
    ArrayContext,
    HostArray,
    count_elements_per_row,
    get_array_context,
    is_in_host_memory,
    is_sparse,
    iter_row_blocks,
    take_rows,
    to_host,
    view_cpu_tensor,
)
from ._utils.dataframes import has_sparse_columns, is_dataframe, slice_dataframe
from ._utils.labels import encode_labels, select_label_context
from ._utils.parallel import process_row_blocks
from ._utils.validation import (
    RowError,
    as_sample_weight,
    check_finite,
    make_overflow_error,
)

type EngineMethod = Literal["predict", "compute_scores"]
type InferenceFunction = Callable[[Predictor, Any, EnginePolicy], Array]

_MAX_COPIED_ELEMENTS = 2**22
"""The most elements of X that are copied at once."""
_MAX_BLOCK_RESULTS = 2**19
"""The most results that an engine returns at once for X in host memory."""
_MAX_HIDDEN_BLOCK_BYTES = 2**22
_MIN_PARALLEL_SCORES = 2**17
_OPERATIONS_PER_SOFTMAX = 512
"""The multiply-adds that take as long as the softmax of one score."""
_TENSOR_DTYPES = frozenset(
    map(np.dtype, ("?", "u1", "i1", "i2", "i4", "i8", "f4", "f8"))
)


def _run_tensors_as_numpy(function: InferenceFunction) -> InferenceFunction:
    """Make `function` process a CPU tensor as a NumPy view, and wrap its result.

    On a few rows, the generic device handling takes several times as long as scoring.
    """

    @wraps(function)
    def wrapper(predictor: Predictor, X: Any, policy: EnginePolicy) -> Array:
        view = None if policy.requested == "cuda" else view_cpu_tensor(X)
        if view is None:
            return function(predictor, X, policy)
        result = function(predictor, view, policy)
        if result.dtype in _TENSOR_DTYPES:
            return sys.modules["torch"].from_numpy(result)
        context, _, _ = _get_device_labels(predictor, get_array_context(X))
        return context.to_device(result)

    return wrapper


@_run_tensors_as_numpy
def predict_labels(predictor: Predictor, X: Any, policy: EnginePolicy) -> Array:
    """Return each row's label. Labels that X's library can't hold stay in NumPy."""
    if type(X) is np.ndarray or is_sparse(X):
        decode_on_host = predictor.class_order.labels.take
        return _apply_by_blocks("predict", predictor, X, policy, decode_on_host)
    context = HOST

    def decode_labels(indices: Array) -> Array:
        # X is validated by now. A tracer or a meta tensor has no usable device.
        nonlocal context
        input_context = get_array_context(X)
        context, labels, host_labels = _get_device_labels(predictor, input_context)
        if context is HOST or isinstance(indices, np.ndarray):
            return host_labels.take(to_host(indices))
        xp = context.xp
        if indices.dtype != xp.int64 and context.supports_dtype(np.dtype(np.int64)):
            indices = xp.astype(indices, xp.int64)
        return labels[indices]

    result = _apply_by_blocks("predict", predictor, X, policy, decode_labels)
    needs_transfer = context is not HOST and isinstance(result, np.ndarray)
    return context.to_device_owned(result) if needs_transfer else result


def predict_class_indices(
    predictor: Predictor, X: Any, policy: EnginePolicy
) -> HostArray:
    """Return, in NumPy, each row's index into `predictor.class_order.labels`."""
    return to_host(_apply_by_blocks("predict", predictor, X, policy, to_host))


@_run_tensors_as_numpy
def compute_decision_scores(
    predictor: Predictor, X: Any, policy: EnginePolicy
) -> Array:
    """Return the reference scores, or log-odds. Two classes give one for each row."""
    reorder = predictor.class_order.to_sklearn_layout
    scores = _apply_by_blocks("compute_scores", predictor, X, policy, reorder)
    scores = scores[:, 0] if scores.shape[1] == 1 else scores
    if predictor.temperature is not None:
        scores = scores * (1 / predictor.temperature)
    return _move_to_input_device(scores, X)


@_run_tensors_as_numpy
def predict_probabilities(predictor: Predictor, X: Any, policy: EnginePolicy) -> Array:
    """Return each class's probability, in sorted class order."""
    return _apply_softmax(predictor, X, policy, log=False)


@_run_tensors_as_numpy
def predict_log_probabilities(
    predictor: Predictor, X: Any, policy: EnginePolicy
) -> Array:
    """Return the logarithms of `predict_probabilities`."""
    return _apply_softmax(predictor, X, policy, log=True)


def count_correct(
    predictor: Predictor, X: Any, y: Any, sample_weight: Any, policy: EnginePolicy
) -> tuple[float, float]:
    """Return the total weight of the correctly predicted rows, and of all rows."""
    predicted = predict_class_indices(predictor, X, policy)
    expected = encode_labels(y, len(predicted)).to_class_indices(
        predictor.class_order.labels, allow_unknown=True
    )
    is_correct = predicted == expected
    weights = as_sample_weight(sample_weight, len(predicted))
    if weights is None:
        return float(np.count_nonzero(is_correct)), float(len(is_correct))
    return float(weights[is_correct].sum()), float(weights.sum())


def compute_accuracy(correct_weight: float, total_weight: float) -> float:
    """Return the accuracy for a result of `count_correct`."""
    if not total_weight:
        raise ValueError(
            "There is nothing to score: X has no rows, or every sample_weight is zero."
        )
    return correct_weight / total_weight


def _apply_softmax(
    predictor: Predictor, X: Any, policy: EnginePolicy, log: bool
) -> Array:
    if predictor.temperature is None:
        raise ValueError(
            "This model was fitted without probability=True. Set that, and fit again."
        )
    softmax = partial(
        compute_probabilities,
        temperature=predictor.temperature,
        class_order=predictor.class_order,
        log=log,
    )

    def convert_scores(scores: Array) -> Array:
        if not isinstance(scores, np.ndarray) or scores.size < _MIN_PARALLEL_SCORES:
            return softmax(scores)

        def convert_blocks(blocks: Iterator[slice]) -> None:  # which fit the cache
            for rows in blocks:
                scores[rows] = softmax(scores[rows])

        row_cost = scores.shape[1] * _OPERATIONS_PER_SOFTMAX
        process_row_blocks(convert_blocks, len(scores), row_cost)
        return scores

    result = _apply_by_blocks("compute_scores", predictor, X, policy, convert_scores)
    return _move_to_input_device(result, X)


def _move_to_input_device(result: Array, X: Any) -> Array:
    if isinstance(result, np.ndarray) and type(X) is not np.ndarray:
        return get_array_context(X).to_device(result)
    return result


def _get_device_labels(
    predictor: Predictor, context: ArrayContext
) -> tuple[ArrayContext, Array, HostArray]:
    """Return a context that can hold the labels, the labels there, and a host copy."""

    def upload_labels(_: object) -> tuple[ArrayContext, Array, HostArray]:
        label_context = select_label_context(predictor.class_order.labels, context)
        labels = label_context.to_device(predictor.class_order.labels)
        return label_context, labels, to_host(labels)

    key = (__name__, context.xp.__name__, str(context.device))
    return predictor.model.get_cached(key, upload_labels)


def _apply_by_blocks(
    method: EngineMethod,
    predictor: Predictor,
    X: Any,
    policy: EnginePolicy,
    postprocess: Callable[[Array], Array],
) -> Array:
    """Encode `X`, call the engine's `method`, and `postprocess` its result.

    Large inputs go by blocks of rows, so that only the final result must fit in memory.
    """
    encodes_blocks = (
        type(X) is not np.ndarray
        and is_dataframe(X)
        and X.shape[0] * X.shape[1] > _MAX_COPIED_ELEMENTS
        and not has_sparse_columns(X)
    )
    if not encodes_blocks:
        X = predictor.encode_features(X)
    n_rows, layer = X.shape[0], predictor.hidden_layer
    results_per_row = 1 if method == "predict" else predictor.model.n_classes
    block_size = _MAX_BLOCK_RESULTS // results_per_row
    if layer:
        hidden_rows = _MAX_HIDDEN_BLOCK_BYTES // layer.n_quantized_features
        block_size = min(block_size, max(1, hidden_rows))
    if not encodes_blocks and (
        n_rows <= block_size or not (is_in_host_memory(X) or layer)
    ):
        return postprocess(_call_engine(method, predictor, X, policy))
    if encodes_blocks or is_sparse(X):  # their blocks are copies
        copied_rows = _MAX_COPIED_ELEMENTS // max(1, count_elements_per_row(X))
        block_size = min(block_size, copied_rows)
    result = None
    for rows in iter_row_blocks(n_rows, 1, block_size):
        try:
            if encodes_blocks:
                block = predictor.encode_features(slice_dataframe(X, rows))
            else:
                block = take_rows(X, rows)
            part = to_host(postprocess(_call_engine(method, predictor, block, policy)))
        except RowError as error:
            raise error.with_row_offset(rows.start) from None
        if result is None:
            result = np.empty((n_rows, *part.shape[1:]), part.dtype)
        result[rows] = part
    return result


def _call_engine(
    method: EngineMethod, predictor: Predictor, X: Array, policy: EnginePolicy
) -> Array:
    model, layer = predictor.model, predictor.hidden_layer
    engine = policy.select_engine(X, model.dtype)
    if X.shape[0] == 0 or model.n_classes == 1:
        check_finite(X)
        if method == "predict":
            return np.zeros(X.shape[0], np.intp)
        return np.zeros((X.shape[0], model.n_classes), model.dtype)
    try:
        return getattr(engine, method)(layer.transform_rows(X) if layer else X, model)
    except FloatingPointError:
        check_finite(X)
        raise make_overflow_error(model.dtype) from None
