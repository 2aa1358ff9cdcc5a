"""The `portable` engine, for any array on any device.

Matrix products run on the array's device, through the Array API. Mistakes are found on
the host, by the two loops in `loops.py`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core.update_rule import UpdateRule
from ..._core.weights import LinearModel, WeightState
from ..._utils.array_api import (
    Array,
    DType,
    get_array_context,
    is_sparse,
    iter_row_blocks,
)
from ..base import Trainer, TrainingBatch
from . import loops, prediction, sparse
from .custom_update import CustomUpdateTrainer
from .moments import accumulate_moments
from .training import BlockTrainer


class PortableEngine:
    """An implementation of the `Engine` protocol.

    Parameters
    ----------
    compiled_loop : callable, optional
        The result of `compiled_loops.compile_loop`. The engine must then be given only
        the kind of `X`, dense or sparse, that it was compiled for. By default the loops
        run as Python.
    """

    accumulate_moments = staticmethod(accumulate_moments)

    def __init__(self, compiled_loop: Callable[..., Any] | None = None) -> None:
        self._dense_loop = compiled_loop or loops.scan_block
        self._sparse_loop = compiled_loop or loops.scan_sparse_rows

    @staticmethod
    def get_unsupported_reason(
        X: Array, dtype: DType, rule: UpdateRule | None
    ) -> str | None:
        if get_array_context(X).supports_dtype(dtype):
            return None
        return f"the model is {dtype}, which X's device lacks. Pass X as a NumPy array."

    def create_trainer(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> Trainer:
        if rule.update:
            return CustomUpdateTrainer(rule, batch, initial_state)
        if is_sparse(batch.X):
            return sparse.SparseTrainer(rule, batch, initial_state, self._sparse_loop)
        return BlockTrainer(rule, batch, initial_state, self._dense_loop)

    @np.errstate(all="ignore")
    def predict(self, X: Array, model: LinearModel) -> Array:
        if not is_sparse(X):
            return prediction.evaluate_model(X, model, return_scores=False)
        blocks = iter_row_blocks(X.shape[0], model.n_classes)
        return np.concatenate(
            [self.compute_scores(X[block], model).argmax(axis=1) for block in blocks]
        )

    @np.errstate(all="ignore")
    def compute_scores(self, X: Array, model: LinearModel) -> Array:
        if is_sparse(X):
            return sparse.compute_scores(X, model, self._sparse_loop)
        return prediction.evaluate_model(X, model, return_scores=True)
