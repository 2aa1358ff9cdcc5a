"""The "cpu" engine: Numba SIMD kernels for arrays in host memory.

This module implements the `Engine` protocol, and dispatches to `dense` or `sparse` by
the format of `X`. Both decide a row by approximate float32 or int16 scores if the score
gap exceeds a proven bound (`error_bounds`), and otherwise by the reference score.
"""

import numpy as np

from ..._core.update_rule import UpdateRule
from ..._core.weights import LinearModel, WeightState
from ..._utils.array_api import Array, DType, HostArray, is_sparse
from .. import numba_cache
from ..base import (
    Trainer,
    TrainingBatch,
    get_custom_update_reason,
    get_host_memory_reason,
)
from .dense.dense_prediction import fill_dense_output
from .dense.dense_trainer import DenseTrainer
from .moments import accumulate_moments
from .sparse.sparse_prediction import fill_sparse_output
from .sparse.sparse_trainer import SparseTrainer

__all__ = [
    "accumulate_moments",
    "compute_scores",
    "create_trainer",
    "get_unsupported_reason",
    "predict",
]


def get_unsupported_reason(
    X: Array, dtype: DType, rule: UpdateRule | None
) -> str | None:
    """Return why this engine cannot train by `rule` (predict, if None), or None."""
    return (
        get_custom_update_reason(rule)
        or get_host_memory_reason(X)
        or numba_cache.UNSUPPORTED_REASON
    )


def create_trainer(
    rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
) -> Trainer:
    """Return a trainer for `batch`, with a working copy of `initial_state`."""
    trainer_class = SparseTrainer if is_sparse(batch.X) else DenseTrainer
    return trainer_class(rule, batch, initial_state)


def predict(X: Array, model: LinearModel) -> HostArray:
    """Return the int64 class index of each row of `X`.

    Raises
    ------
    FloatingPointError
        If a reference score is not finite.
    """
    return _fill_output(X, model, np.empty(X.shape[0], np.int64))


def compute_scores(X: Array, model: LinearModel) -> HostArray:
    """Return the reference scores, of shape (n_rows, n_classes).

    Raises
    ------
    FloatingPointError
        If a reference score is not finite.
    """
    return _fill_output(X, model, np.empty((X.shape[0], model.n_classes), model.dtype))


def _fill_output(X: Array, model: LinearModel, output: HostArray) -> HostArray:
    (fill_sparse_output if is_sparse(X) else fill_dense_output)(X, model, output)
    return output
