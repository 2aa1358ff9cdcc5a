"""The `textbook` engine: `_core/textbook.py`, compiled with its update function.

It implements training only. Its other methods are those of the `portable` engine.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from .._core import textbook
from .._core.update_rule import UpdateRule
from .._core.weights import LinearModel, WeightState
from .._utils.array_api import (
    Array,
    DType,
    HostArray,
    iter_row_blocks,
    take_rows,
    to_dense_host,
)
from .base import EpochTrainer, TrainingBatch, get_host_memory_reason
from .dispatch import EngineDispatcher

__all__ = [
    "accumulate_moments",
    "compute_scores",
    "create_trainer",
    "get_unsupported_reason",
    "predict",
]

_PRODUCTS_PER_BLOCK = 2**22
_PORTABLE_ENGINE = EngineDispatcher(on_host=False)
accumulate_moments, predict, compute_scores = (
    _PORTABLE_ENGINE.accumulate_moments,
    _PORTABLE_ENGINE.predict,
    _PORTABLE_ENGINE.compute_scores,
)

register_jitable(textbook.find_best_class)
register_jitable(textbook.compute_row_scores)
_run_epoch = numba.njit(textbook.run_epoch)
_simple_weight_update = numba.njit(textbook.simple_weight_update)


def get_unsupported_reason(
    X: Array, dtype: DType, rule: UpdateRule | None
) -> str | None:
    update = rule.update if rule else None
    if update and not (update.is_compiled or numba.config.DISABLE_JIT):
        return "it accepts only an update function that was compiled with numba.njit."
    return get_host_memory_reason(X)


def create_trainer(
    rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
) -> "_TextbookTrainer":
    return _TextbookTrainer(rule, batch, initial_state)


class _TextbookTrainer(EpochTrainer):
    """Stores the class columns in sorted label order, as the update function expects.

    `tie_order` maps each of the model's class indices to its column in `parameters`.
    """

    def __init__(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> None:
        self.rule, self.batch, self.n_visits = rule, batch, initial_state.n_visits
        self.update, sort_order = (
            _simple_weight_update,
            np.arange(initial_state.model.n_classes),
        )
        if rule.update:
            self.update, sort_order = (
                rule.update.function,
                rule.update.class_order.sort_order,
            )
        self.tie_order, self.scaling = (
            np.argsort(sort_order),
            initial_state.model.scaling,
        )
        self.parameters = initial_state.model.parameters.take(sort_order, axis=1)
        average_offset = initial_state.average_offset
        self.average_offset = (
            np.empty((0, 0))
            if average_offset is None
            else average_offset.take(sort_order, axis=1)
        )

    def get_state(self) -> WeightState:
        model = LinearModel(self.parameters.take(self.tie_order, axis=1), self.scaling)
        average_offset = (
            self.average_offset.take(self.tie_order, axis=1)
            if len(self.average_offset)
            else None
        )
        return WeightState(model, average_offset, self.n_visits)

    def run_epoch(self, row_indices: HostArray | None, losses: HostArray | None) -> int:
        X, targets, rule = self.batch.X, self.batch.targets, self.rule
        dtype, train_block = self.parameters.dtype, _compile_block_loop(self.update)
        margin = dtype.type(rule.margin)
        rule_args = self.tie_order, rule.fit_intercept, rule.tie_is_mistake, margin
        n_rows, n_mistakes = (
            targets.size if row_indices is None else len(row_indices),
            0,
        )
        for block_slice in iter_row_blocks(
            n_rows, self.parameters.size, _PRODUCTS_PER_BLOCK
        ):
            block_rows = (
                block_slice if row_indices is None else row_indices[block_slice]
            )
            X_block = np.array(
                to_dense_host(take_rows(X, block_rows)), dtype, order="C"
            )
            # Copies, which the update function may modify. Their types are fixed, so
            # the loop is compiled once.
            block = (
                X_block
                if self.scaling is None
                else self.scaling.transform_rows(X_block),
                self.tie_order[targets.labels[block_rows]],
                np.array(targets.get_step_sizes(block_rows)),
            )
            block_losses = np.zeros(len(X_block), dtype)
            n_mistakes += train_block(
                self.parameters,
                self.average_offset,
                self.n_visits,
                block,
                rule_args,
                block_losses,
            )
            self.n_visits += len(X_block)
            if losses is not None:
                losses[block_slice] = block_losses
        return n_mistakes


@cache
def _compile_block_loop(update: Callable[..., Any]) -> Callable[..., int]:
    """Return a compiled function that trains on one block of rows with `update`."""

    def train_block(
        parameters: HostArray,
        average_offset: HostArray,
        n_visits: int,
        block: tuple[HostArray, HostArray, HostArray],
        rule_args: tuple[HostArray, bool, bool, Any],
        losses: HostArray,
    ) -> int:
        """Train on `block`, and update `average_offset` and `losses` in place."""
        previous, n_mistakes = parameters[: len(average_offset)].astype(np.float64), 0
        for row, loss in _run_epoch(
            parameters[:-1], parameters[-1], *block, update, *rule_args
        ):
            n_mistakes, losses[row] = n_mistakes + 1, loss
            # The update function may have changed any weight.
            for j in range(len(average_offset)):
                for c in range(parameters.shape[1]):
                    average_offset[j, c] += (n_visits + row) * (
                        parameters[j, c] - previous[j, c]
                    )
                    previous[j, c] = parameters[j, c]
        return n_mistakes

    compiled: Callable[..., int] = numba.njit(nogil=True)(train_block)
    return compiled
