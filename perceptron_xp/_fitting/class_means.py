"""`init="auto"`: with many classes of few rows each, start from the class means.

A mistake updates only two classes, so such rows are all memorized long before a class
has been separated from each of the others.
"""

from functools import partial

import numpy as np
from scipy import sparse

from .._core.scaling import Scaling
from .._core.sparse_weights import SparseLayer, SparseWeightState
from .._core.weights import LinearModel, WeightState
from .._engines.base import TrainingBatch
from .._utils.array_api import (
    HostArray,
    is_sparse,
    iter_row_blocks,
    take_rows,
    to_dense_host,
)
from .dataset import Dataset

_MIN_CLASSES = 20
_MIN_COLUMNS_PER_ROW = 4
"""A class has few rows if there are this many centred columns for each of them."""
_MEAN_SCORE_RANGE = 3.0, 10.0
"""A class's initial score for its own mean, in margins: higher with more classes."""
_CODES_PER_STD, _MAX_CODE = 32, 255
"""Values are summed as integers, whose sums are exact and so the same in any order."""
_BLOCK_ELEMENTS = 2**20
_MAX_BLOCK_ROWS = 2**16


def initialize_from_class_means(
    dataset: Dataset, zeros: WeightState, margin: float
) -> WeightState:
    """Return the initial weights, which for most data are the unchanged `zeros`."""
    model, n_classes = zeros.model, zeros.model.n_classes
    if n_classes < _MIN_CLASSES or model.scaling is None:
        return zeros
    centred = model.scaling.select_shifted_columns()
    if _MIN_COLUMNS_PER_ROW * dataset.size > n_classes * len(centred.columns):
        return zeros
    parts = dataset.map_batches(partial(_sum_rows_by_class, centred, n_classes))
    sums, counts = (sum(part[i] for part in parts) for i in range(2))
    means = sums / (_CODES_PER_STD * np.maximum(counts, 1))[:, None]
    norms = np.sqrt(np.square(means).cumsum(axis=1)[:, -1:])
    if not (mean_norm := float(norms.cumsum()[-1]) / np.count_nonzero(counts)):
        return zeros
    mean_score = np.clip(np.sqrt(n_classes) / 3, *_MEAN_SCORE_RANGE) * margin
    gains = mean_score / mean_norm / np.where(norms > 0, norms, 1)
    weights = (means * gains).T.astype(model.dtype) + 0
    if isinstance(zeros, SparseWeightState):
        indices = (centred.columns[:, None] * n_classes + np.arange(n_classes)).ravel()
        offsets = np.zeros(weights.size * zeros.is_averaging)
        return zeros.apply_changes(0, SparseLayer(indices, weights.ravel(), offsets))
    parameters = np.zeros(model.shape, model.dtype)
    parameters[centred.columns] = weights
    return WeightState(LinearModel(parameters, model.scaling), zeros.average_offset)


@np.errstate(all="ignore")
def _sum_rows_by_class(
    centred: Scaling, n_classes: int, batch: TrainingBatch
) -> tuple[HostArray, HostArray]:
    """Return each class's sum of quantized rows, and its row count."""
    X, labels, rows = batch.X, batch.targets.labels, batch.targets.get_row_indices()
    rows = rows[labels[rows].argsort(kind="stable")]
    columns, shift, scale = centred
    sums = np.zeros((n_classes, len(columns)))
    width = len(columns) if is_sparse(X) else X.shape[1]
    row_size = max(width, _BLOCK_ELEMENTS // _MAX_BLOCK_ROWS)
    for part in iter_row_blocks(len(rows), row_size, _BLOCK_ELEMENTS):
        block, block_labels = take_rows(X, rows[part]), labels[rows[part]]
        block = block if is_sparse(X) else to_dense_host(block)
        block = block if len(columns) == X.shape[1] else block[:, columns]
        codes = to_dense_host(block).astype(shift.dtype, copy=False) - shift
        codes *= scale * _CODES_PER_STD
        np.rint(codes.clip(-_MAX_CODE, _MAX_CODE, out=codes), out=codes)
        first, last, n_rows = block_labels[0], block_labels[-1], len(block_labels)
        one_hot = (
            np.ones(n_rows, codes.dtype),
            (block_labels - first, np.arange(n_rows)),
        )
        sums[first : last + 1] += sparse.csr_array(one_hot) @ codes
    return sums, np.bincount(labels[rows], minlength=n_classes)
