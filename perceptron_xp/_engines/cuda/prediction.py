"""Predicted classes and reference scores on the GPU, reading `X` in place.

`predict` launches two kernels. The first decides every row whose approximate score gap
exceeds the error bound. The second resolves the other rows by their reference scores.
"""

from dataclasses import dataclass

import numpy as np
import triton.language as tl

from ..._core.error_bounds import compute_norm_growth
from ..._core.weights import LinearModel
from ..._utils.array_api import Array, to_host
from .device import CudaDevice, get_cuda_device
from .error_bounds import NORM_FLOOR, SAFE_MAGNITUDE, compute_gap_factor
from .kernels.layout import INFINITY, NO_INDEX, Matrix, jit, load_biases, load_features
from .kernels.scoring import (
    compute_dot_products,
    init_top_scores,
    is_finite,
    merge_top_scores,
    sum_pairwise,
)
from .launcher import Launcher
from .operands import (
    Tiling,
    as_kernel_matrix,
    ceil_div,
    compute_tree_depth,
    to_class_major,
    upload_scaling,
)

_FEW_CLASSES_TILING = Tiling(
    block_rows=64, block_classes=16, block_features=16, num_warps=4, num_stages=4
)
_MANY_CLASSES_TILING = Tiling(
    block_rows=64, block_classes=64, block_features=32, num_warps=4, num_stages=3
)
_LEAF_SIZE = tl.constexpr(32)
"""The number of features in one leaf of `sum_pairwise`."""
_BLOCK_SCORES = tl.constexpr(32)
"""The number of reference scores that a program computes at once."""
_BLOCK_RESOLVED_ROWS = tl.constexpr(256)
"""The number of rows that a program of `resolve_near_ties_kernel` checks."""
_UNRESOLVED = tl.constexpr(-1)
"""The class index that marks a near-tie, between the two kernels."""


@dataclass(frozen=True)
class _DeviceModel:
    """A `LinearModel` in GPU memory, with its error bounds."""

    parameters: Matrix
    scaling: Array
    tree_depth: tl.constexpr
    error_bound: float
    """The score gap above which a prediction is certain, for a row of norm 1."""
    safe_norm: float
    """No score overflows for a row whose norm is less than this."""


def _get_device_model(device: CudaDevice, model: LinearModel) -> _DeviceModel:
    """Return `model` on `device`. It is copied on first use, and cached on `model`."""

    @np.errstate(all="ignore")
    def upload_model(model: LinearModel) -> _DeviceModel:
        n_features = model.n_features
        parameters = as_kernel_matrix(
            device, device.copy_to_device(to_class_major(model.parameters)), n_features
        )
        scaling = upload_scaling(device, model)
        device.synchronize_stream()  # later calls may use other streams
        squared_norms = np.einsum(
            "jc,jc->c", model.parameters, model.parameters, dtype=np.float64
        )
        norm_bound = float(np.sqrt(squared_norms.max())) + NORM_FLOOR
        norm_bound = min(
            SAFE_MAGNITUDE, norm_bound * compute_norm_growth(n_features, model.dtype)
        )
        error_bound = compute_gap_factor(n_features, model.dtype) * norm_bound
        tree_depth = compute_tree_depth(n_features, _LEAF_SIZE.value)
        safe_norm = SAFE_MAGNITUDE / max(norm_bound, 1)
        return _DeviceModel(parameters, scaling, tree_depth, error_bound, safe_norm)

    return model.get_cached((__name__, device), upload_model)


def predict(X: Array, model: LinearModel) -> Array:
    """Implement `Engine.predict`. A non-finite score raises FloatingPointError."""
    device, n_rows, n_classes = get_cuda_device(X), X.shape[0], model.n_classes
    tiling = (
        _FEW_CLASSES_TILING
        if n_classes <= 2 * _FEW_CLASSES_TILING.block_classes
        else _MANY_CLASSES_TILING
    )
    with device.make_current():
        device_model = _get_device_model(device, model)
        classes = device.allocate_empty(n_rows, "int64")
        non_finite = device.allocate_empty(1, "int32")
        matrix = as_kernel_matrix(device, X, scaling=device_model.scaling)
        args = (matrix, device_model.parameters, n_rows, n_classes, classes, non_finite)
        bounds = (device_model.error_bound, device_model.safe_norm)
        predict_approximate = Launcher(
            device,
            predict_approximate_kernel,
            *args,
            *bounds,
            *tiling.block_sizes,
            **tiling.launch_options,
        )
        predict_approximate((ceil_div(n_rows, tiling.block_rows), 1, 1))
        resolve_near_ties = Launcher(
            device, resolve_near_ties_kernel, *args, device_model.tree_depth
        )
        resolve_near_ties((ceil_div(n_rows, _BLOCK_RESOLVED_ROWS.value), 1, 1))
        _raise_if_non_finite(non_finite)
    return classes


def compute_scores(X: Array, model: LinearModel) -> Array:
    """Implement `Engine.compute_scores`. A non-finite one raises FloatingPointError."""
    device, n_rows, n_classes = get_cuda_device(X), X.shape[0], model.n_classes
    with device.make_current():
        device_model = _get_device_model(device, model)
        scores = device.allocate_empty((n_rows, n_classes), model.dtype.name)
        non_finite = device.allocate_zeros(1, "int32")
        matrix = as_kernel_matrix(device, X, scaling=device_model.scaling)
        args = (
            matrix,
            device_model.parameters,
            n_rows,
            n_classes,
            scores,
            non_finite,
            device_model.tree_depth,
        )
        launch = Launcher(device, compute_scores_kernel, *args)
        launch((ceil_div(n_rows * n_classes, _BLOCK_SCORES.value), 1, 1))
        _raise_if_non_finite(non_finite)
    return scores


def _raise_if_non_finite(non_finite: Array) -> None:
    if to_host(non_finite)[0]:
        raise FloatingPointError


@jit
def predict_approximate_kernel(
    X: Matrix,
    parameters: Matrix,
    n_rows: tl.tensor,
    n_classes: tl.tensor,
    classes_ptr: tl.tensor,
    non_finite_ptr: tl.tensor,
    error_bound: tl.tensor,
    safe_norm: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> None:
    """Store each row's class, or `_UNRESOLVED`, and clear the non-finite flag."""
    DTYPE: tl.constexpr = parameters.base_ptr.dtype.element_ty
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    rows = tl.minimum(offsets, n_rows - 1)
    top_scores = init_top_scores(BLOCK_ROWS, tl.float64)
    squared_norms = tl.zeros((BLOCK_ROWS,), tl.float64)
    for first_class in range(0, n_classes.to(tl.int32), BLOCK_CLASSES):
        class_offsets = first_class + tl.arange(0, BLOCK_CLASSES)
        classes = tl.minimum(class_offsets, n_classes - 1)
        scores, squared_norms = compute_dot_products(
            X, rows, parameters, classes, DTYPE, BLOCK_FEATURES
        )
        scores += load_biases(parameters, classes).to(tl.float64)[None, :]
        scores = tl.where((class_offsets < n_classes)[None, :], scores, -INFINITY)
        top_scores = merge_top_scores(top_scores, scores, class_offsets, 1)
    best_score, best_class, runner_up_bound = top_scores
    norms = tl.sqrt(squared_norms + 1)
    is_certain = (norms < safe_norm) & (
        best_score - runner_up_bound > error_bound * norms
    )
    tl.store(
        classes_ptr + offsets,
        tl.where(is_certain, best_class, _UNRESOLVED),
        offsets < n_rows,
    )
    if tl.program_id(0) == 0:
        tl.store(non_finite_ptr, 0)


@jit
def resolve_near_ties_kernel(
    X: Matrix,
    parameters: Matrix,
    n_rows: tl.tensor,
    n_classes: tl.tensor,
    classes_ptr: tl.tensor,
    non_finite_ptr: tl.tensor,
    TREE_DEPTH: tl.constexpr,
) -> None:
    """Replace each `_UNRESOLVED` by the class with the best reference score."""
    start = tl.program_id(0).to(tl.int64) * _BLOCK_RESOLVED_ROWS
    lanes = tl.arange(0, _BLOCK_RESOLVED_ROWS)
    predicted = tl.load(classes_ptr + start + lanes, start + lanes < n_rows, other=0)
    unresolved = tl.where(predicted == _UNRESOLVED, lanes, NO_INDEX)
    lane = tl.min(unresolved)
    while lane != NO_INDEX:
        rows = start + lane + tl.zeros((_BLOCK_SCORES,), tl.int64)
        top_scores = init_top_scores(1, parameters.base_ptr.dtype.element_ty)
        for first_class in range(0, n_classes.to(tl.int32), _BLOCK_SCORES):
            # Padding repeats the last class's score, and loses the tie by its index.
            class_offsets = first_class + tl.arange(0, _BLOCK_SCORES)
            classes = tl.minimum(class_offsets, n_classes - 1)
            scores = _compute_reference_scores(
                X, parameters, rows, classes, non_finite_ptr, TREE_DEPTH
            )
            top_scores = merge_top_scores(top_scores, scores[:, None], class_offsets, 0)
        tl.store(classes_ptr + start + lane, tl.max(top_scores[1]))
        lane = tl.min(tl.where(unresolved > lane, unresolved, NO_INDEX))


@jit
def compute_scores_kernel(
    X: Matrix,
    parameters: Matrix,
    n_rows: tl.tensor,
    n_classes: tl.tensor,
    scores_ptr: tl.tensor,
    non_finite_ptr: tl.tensor,
    TREE_DEPTH: tl.constexpr,
) -> None:
    """Store `_BLOCK_SCORES` consecutive elements of the score matrix per program."""
    offsets = tl.program_id(0).to(tl.int64) * _BLOCK_SCORES + tl.arange(
        0, _BLOCK_SCORES
    )
    indices = tl.minimum(offsets, n_rows.to(tl.int64) * n_classes - 1)
    scores = _compute_reference_scores(
        X,
        parameters,
        indices // n_classes,
        indices % n_classes,
        non_finite_ptr,
        TREE_DEPTH,
    )
    tl.store(scores_ptr + offsets, scores, offsets == indices)


@jit
def _compute_reference_scores(
    X: Matrix,
    parameters: Matrix,
    rows: tl.tensor,
    classes: tl.tensor,
    non_finite_ptr: tl.tensor,
    TREE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Score each pair (rows[i], classes[i]), and flag any score that is not finite."""
    biases, start = load_biases(parameters, classes), tl.cast(0, tl.int64)
    operands = (X, parameters, rows[:, None], classes[:, None])
    scores = (
        sum_pairwise(
            _compute_score_terms,
            operands,
            start,
            X.width,
            biases,
            _LEAF_SIZE,
            TREE_DEPTH,
        )
        + biases
    )
    tl.store(non_finite_ptr + tl.zeros_like(classes), 1, ~is_finite(scores))
    return scores


@jit
def _compute_score_terms(operands: tl.tuple, features: tl.tensor) -> tl.tensor:
    X, parameters, rows, classes = operands
    DTYPE: tl.constexpr = parameters.base_ptr.dtype.element_ty
    return load_features(X, rows, features, DTYPE) * load_features(
        parameters, classes, features, DTYPE
    )
