"""Class indices and reference scores of CSR rows, multithreaded for large inputs."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba import types

from ...._core.sparse_weights import SparseLinearModel
from ...._core.weights import LinearModel
from ...._utils.array_api import Array, DType, HostArray
from ...._utils.parallel import WorkspacePool
from ... import numba_cache
from ..decision_rule import NOT_FINITE, make_empty_penalty
from ..kernel_trainer import NO_ORDER
from ..simd import signatures
from ..simd.emitter import LANES
from ..simd.signatures import INT64, INT64_TYPE
from . import weight_table
from .row_packing import CsrArrays, make_csr_type, pack_rows
from .row_scores import (
    REFERENCE_SCORES,
    SparseScratch,
    allocate_sparse_scratch,
    classify_row,
    compute_reference_scores,
    make_sparse_scratch_type,
)
from .weight_table import WeightTable, make_weight_table_type

_NO_CLASSES = np.empty(0, INT64)
_FULL_LOAD_WEIGHTS_PER_ENTRY = 32
"""The whole model is loaded and cached if it has at most this many stored weights for
each stored entry of X."""


def _predict_rows(
    csr: CsrArrays,
    order: HostArray,
    table: WeightTable,
    scratch: SparseScratch,
    outputs: tuple[HostArray, HostArray],
    start: int,
    stop: int,
) -> bool:
    """Fill `outputs`, which is (class indices, scores), for rows `start` to `stop`.

    The scores are filled only if the array of class indices is empty. Returns False if
    a score is not finite.
    """
    classes, scores = outputs
    while start < stop:
        n_packed = pack_rows(csr, order, 0, (start, stop), table, scratch.packed)
        is_finite = n_packed > 0
        for packed_row in range(n_packed if len(classes) else 0):
            classes[start + packed_row] = classify_row(
                table, scratch, packed_row, n_packed, make_empty_penalty(), False
            )
            is_finite &= classes[start + packed_row] != NOT_FINITE
        for packed_row in range(0 if len(classes) else n_packed):
            for class_index in range(0, table.width, LANES):
                compute_reference_scores(table, scratch, packed_row, class_index)
            for class_index in range(table.n_classes):
                scores[start + packed_row, class_index] = scratch.exact[
                    REFERENCE_SCORES, class_index
                ]
                is_finite &= np.isfinite(scratch.exact[REFERENCE_SCORES, class_index])
        if not is_finite:
            return False
        start += n_packed
    return True


@cache
def _compile_prediction_kernel(dtype: DType, index_dtype: DType) -> Callable[..., bool]:
    outputs_type = types.Tuple(
        [signatures.make_array_type(INT64, 1), signatures.make_array_type(dtype, 2)]
    )
    input_types = (
        make_csr_type(dtype, index_dtype),
        signatures.make_readonly_array_type(INT64, 2),
        make_weight_table_type(dtype),
    )
    return numba_cache.compile_kernel(
        _predict_rows,
        *input_types,
        make_sparse_scratch_type(dtype),
        outputs_type,
        INT64_TYPE,
        INT64_TYPE,
    )


def _load_full_table(model: SparseLinearModel) -> WeightTable:
    """Load all features with weights, and all scaled ones, as those may overflow."""
    feature_arrays = [
        np.empty(0, INT64) if model.scaling is None else model.scaling.columns
    ]
    for layer in model.storage.layers:
        features = layer.flat_indices // model.n_classes
        feature_arrays.append(features[np.diff(features, append=model.n_features) > 0])
    return weight_table.load_weight_table(model, np.concatenate(feature_arrays))


def fill_sparse_output(X: Array, model: LinearModel, output: HostArray) -> None:
    """Fill `output` with class indices if it is 1-D, or reference scores if 2-D."""
    csr, returns_scores = CsrArrays.from_matrix(X, model.dtype), output.ndim == 2
    kernel, model = (
        _compile_prediction_kernel(model.dtype, csr.indices.dtype),
        SparseLinearModel.from_model(model),
    )
    outputs = (
        (_NO_CLASSES, output)
        if returns_scores
        else (output, np.empty((0, 0), model.dtype))
    )
    n_weights = sum(len(layer.weights) for layer in model.storage.layers)
    is_large_input = (
        len(output) > LANES
        and _FULL_LOAD_WEIGHTS_PER_ENTRY * len(csr.data) >= n_weights
    )
    if is_large_input or model.is_cached(__name__):
        table = model.get_cached(__name__, _load_full_table)
    else:
        table = weight_table.load_weight_table(model, csr.indices)

    def fill_rows(scratch: SparseScratch, block: slice) -> None:
        if not kernel(csr, NO_ORDER, table, scratch, outputs, block.start, block.stop):
            raise FloatingPointError

    # Looking up a feature's weights costs as much as 256 multiply-adds.
    entries_per_row = len(csr.data) // len(output) + len(table.centered_features) + 4
    workspaces = WorkspacePool(lambda: allocate_sparse_scratch(csr, table))
    workspaces.process_row_blocks(
        fill_rows,
        len(output),
        entries_per_row * (256 + (16 if returns_scores else 2) * table.width),
    )
