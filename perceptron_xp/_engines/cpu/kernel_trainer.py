"""The arguments and the Python driver shared by the dense and sparse trainers.

A "visit" is the processing of one row in one epoch. Within a call of `run_epochs`, its
index is epoch × epoch_size + position in the epoch.
"""

import time
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numba
import numpy as np

from ..._core.update_rule import UpdateRule
from ..._core.weights import WeightState
from ..._utils.array_api import DType, HostArray
from .. import numba_cache
from ..base import SECONDS_PER_RUN, TrainingBatch
from .decision_rule import NOT_FINITE
from .simd import signatures
from .simd.signatures import BOOL_TYPE, INT32, INT64, INT64_TYPE, NONE_TYPE

NO_ORDER = np.empty((0, 0), INT64)


class EpochArgs(NamedTuple):
    """The inputs and outputs of consecutive epochs, as a kernel argument."""

    rule: UpdateRule
    labels: HostArray
    step_sizes: HostArray
    """One for each row, or a single one for all rows."""
    order: HostArray
    """Row indices, of shape (n_epochs, epoch_size). With one row, all epochs share it.
    With no rows, the rows of X are visited in sequence."""
    losses: HostArray
    """Output of shape (n_epochs, epoch_size), or empty if losses are not recorded."""
    mistake_counts: HostArray
    """Output of shape (n_epochs,)."""
    epoch_size: int
    visits_before: int
    """The model's visit count before the first of these epochs."""


def make_epoch_args_type(dtype: DType) -> Any:
    rule = signatures.make_namedtuple_type(
        UpdateRule(BOOL_TYPE, BOOL_TYPE, numba.from_dtype(dtype), NONE_TYPE)
    )
    labels = signatures.make_readonly_array_type(INT32, 1)
    step_sizes, order = (
        signatures.make_readonly_array_type(dtype, 1),
        signatures.make_readonly_array_type(INT64, 2),
    )
    losses, mistake_counts = (
        signatures.make_array_type(dtype, 2),
        signatures.make_array_type(INT64, 1),
    )
    return signatures.make_namedtuple_type(
        EpochArgs(
            rule,
            labels,
            step_sizes,
            order,
            losses,
            mistake_counts,
            INT64_TYPE,
            INT64_TYPE,
        )
    )


@numba_cache.register_inline
def get_row_index(epochs: EpochArgs, epoch: int, position: int) -> int:
    """Return the row that `epoch` visits at `position`, clamped to the epoch's end."""
    order, position = epochs.order, min(position, epochs.epoch_size - 1)
    return order[min(epoch, len(order) - 1), position] if len(order) else position


@numba_cache.register_inline
def get_step_size(epochs: EpochArgs, row: int) -> Any:
    return epochs.step_sizes[min(row, len(epochs.step_sizes) - 1)]


class KernelTrainer(ABC):
    """A `Trainer` that bounds the duration of each kernel call.

    Python can then handle a KeyboardInterrupt between calls.
    """

    visits_per_call: int

    def __init__(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> None:
        self.rule, self.targets = rule, batch.targets
        self.visits, self.dtype = initial_state.n_visits, initial_state.model.dtype

    @abstractmethod
    def run_visits(
        self, epochs: EpochArgs, is_default_order: bool, start: int, stop: int
    ) -> int:
        """Run visits `start` to about `stop`, or until an epoch has no mistake.

        `is_default_order` says that the epochs use the batch's own row order, so that
        packed rows may be cached. Returns the index of the next visit, or NOT_FINITE.
        """

    @abstractmethod
    def get_state(self) -> WeightState: ...

    def run_epochs(
        self, n_epochs: int, order: HostArray | None, losses: HostArray | None
    ) -> HostArray:
        """Run up to `n_epochs` epochs, and return their mistake counts."""
        (labels, step_sizes, row_indices), is_default_order = (
            self.targets,
            order is None,
        )
        epoch_size = self.targets.size if order is None else order.shape[1]
        if order is None:
            order = NO_ORDER if row_indices is None else row_indices[None, :]
        losses = np.empty((0, 0), self.dtype) if losses is None else losses
        mistake_counts = np.zeros(n_epochs, INT64)
        args = EpochArgs(
            self.rule,
            labels,
            step_sizes,
            order,
            losses,
            mistake_counts,
            epoch_size,
            self.visits,
        )
        deadline = time.monotonic() + SECONDS_PER_RUN
        visit, end = 0, n_epochs * epoch_size
        while visit < end:
            stop = min(visit + self.visits_per_call, end)
            visit = self.run_visits(args, is_default_order, visit, stop)
            if visit == NOT_FINITE:
                raise FloatingPointError
            if (
                visit
                and visit % epoch_size == 0
                and not mistake_counts[visit // epoch_size - 1]
            ):
                break
            if time.monotonic() > deadline:
                end = min(end, -(-visit // epoch_size) * epoch_size)
        self.visits += visit
        return np.array(mistake_counts[: visit // epoch_size])
