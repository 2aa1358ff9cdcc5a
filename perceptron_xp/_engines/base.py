"""The interface of an engine, which trains on rows and scores them.

Every decision is the one that the reference score (`_core/reference.py`) gives after
`X` is cast to the model's dtype and standardized by the model's scaling. If any class's
reference score for a visited row is not finite, the engine raises `FloatingPointError`,
and the caller diagnoses the cause. An engine never modifies `X` or a model.

A *visit* is one presentation of a row to the update rule. A *default epoch* visits each
row in `Targets.row_indices` once, in order.
"""

import time
from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol

import numpy as np

from .._core.minibatch import BatchUpdate, QuantizedWeights
from .._core.update_rule import UpdateRule
from .._core.weights import LinearModel, WeightState
from .._utils.array_api import (
    Array,
    ArrayContext,
    DType,
    HostArray,
    get_array_context,
    is_in_host_memory,
)

SECONDS_PER_RUN = 0.1
"""The approximate time after which `Trainer.run_epochs` returns to its caller."""


class KernelError(RuntimeError):
    """A kernel failed to compile or load, before it had modified any state."""


class Targets(NamedTuple):
    """The labels and step sizes of the rows of `X`, and the rows to train on."""

    labels: HostArray
    """The class index of each row, int32."""
    step_sizes: HostArray
    """In the model's dtype: one per row, or a single value for all rows."""
    row_indices: HostArray | None = None
    """The rows of a default epoch, int64. None means all rows."""

    @property
    def size(self) -> int:
        """The number of visits in a default epoch."""
        return len(self.labels if self.row_indices is None else self.row_indices)

    def get_row_indices(self) -> HostArray:
        """Return `row_indices`, with None expanded to all rows."""
        return (
            np.arange(len(self.labels))
            if self.row_indices is None
            else self.row_indices
        )

    def get_step_sizes(self, row_indices: HostArray | slice) -> HostArray:
        """Return one step size for each of `row_indices`."""
        return np.broadcast_to(self.step_sizes, len(self.labels))[row_indices]


class TrainingBatch(NamedTuple):
    """The rows to train on, with their targets. There is at least one row."""

    X: Array
    """Of shape (n_rows, n_features): dense with any real dtype and strides, or
    canonical CSR. The values have not been checked for finiteness."""
    targets: Targets
    may_repeat: bool = False
    """A hint that the default epoch may run more than once."""
    max_epochs: int = 1
    """A hint of how many epochs will run."""


class Trainer(Protocol):
    """One training run, which owns a working copy of the weight state."""

    def run_epochs(
        self, n_epochs: int, order: HostArray | None, losses: HostArray | None
    ) -> HostArray:
        """Run up to `n_epochs` epochs.

        It stops after an epoch with no mistake. It also returns after any epoch once
        about `SECONDS_PER_RUN` have elapsed, and allows a KeyboardInterrupt as often.

        Parameters
        ----------
        n_epochs : int
            The maximum number of epochs.
        order : int64 ndarray of shape (n_epochs, n_visits) in C order, or None
            The row indices that each epoch visits, possibly with repeats. None
            requests default epochs.
        losses : ndarray of shape (n_epochs, n_visits), or None
            Zeros in the model's dtype. At each visit that is a mistake, it receives
            the reference score of the predicted class.

        Returns
        -------
        int64 ndarray
            The number of mistakes in each epoch that ran.
        """

    def get_state(self) -> WeightState:
        """Return a snapshot of the weight state, which later epochs don't modify."""


class EpochTrainer(ABC):
    """The base class of a `Trainer` that returns to Python after every epoch."""

    batch: TrainingBatch

    @abstractmethod
    def run_epoch(self, row_indices: HostArray | None, losses: HostArray | None) -> int:
        """Visit `row_indices`, or all rows if None, and return the mistake count."""

    @np.errstate(all="ignore")
    def run_epochs(
        self, n_epochs: int, order: HostArray | None, losses: HostArray | None
    ) -> HostArray:
        deadline = time.monotonic() + SECONDS_PER_RUN
        mistakes: list[int] = []
        for epoch in range(n_epochs):
            row_indices = (
                self.batch.targets.row_indices if order is None else order[epoch]
            )
            mistakes.append(
                self.run_epoch(row_indices, None if losses is None else losses[epoch])
            )
            if not mistakes[-1] or time.monotonic() > deadline:
                break
        return np.array(mistakes, np.int64)


class BatchEngine(Protocol):
    """The sums over rows that the mini-batch solver needs. See `_core/minibatch.py`.

    `rows` are increasing indices, perhaps with repeats. All arrays are in `context`,
    and no method waits for its device.
    """

    @property
    def context(self) -> ArrayContext: ...

    def compute_gram(self, rows: Array) -> Array:
        """Return the int32 Gram matrix of the columns of the rows' codes."""

    def compute_update(self, rows: Array, weights: QuantizedWeights) -> BatchUpdate:
        """Score the rows by `weights`, and return the sum of their updates."""


class Engine(Protocol):
    """A module or object that trains and scores.

    Results are NumPy arrays, or arrays in the namespace and on the device of `X`.
    """

    def get_unsupported_reason(
        self, X: Array, dtype: DType, rule: UpdateRule | None
    ) -> str | None:
        """Return why the engine can't train on `X` by `rule`, or None if it can.

        If `rule` is None, the question is whether it can predict. `dtype` is the
        model's dtype.
        """

    def create_trainer(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> Trainer:
        """Return a trainer that applies `rule` to `batch`, from `initial_state`."""

    def accumulate_moments(
        self, X: Array, row_indices: HostArray | None, dtype: DType, sums: HostArray
    ) -> None:
        """Add rows of `X`, cast to `dtype`, to `sums` in place.

        `row_indices` selects the rows, and None means all. `sums` is laid out as
        `Moments.sums`, with a column for every feature of `X`.
        """

    def predict(self, X: Array, model: LinearModel) -> Array:
        """Return the class index of each row. `X` has at least one row."""

    def compute_scores(self, X: Array, model: LinearModel) -> Array:
        """Return the (n_rows, n_classes) reference scores. `X` has at least one row."""


def get_host_memory_reason(X: Array) -> str | None:
    """Return the unsupported reason of a host engine if `X` is on another device."""
    if is_in_host_memory(X):
        return None
    device = get_array_context(X).device
    return f"X is on {device}. Move it to host memory, or use engine='auto'."


def get_custom_update_reason(rule: UpdateRule | None) -> str | None:
    """Return the unsupported reason of a kernel engine if `rule.update` is set."""
    if rule is None or rule.update is None:
        return None
    return "only engine='portable' and 'textbook' accept a custom update function."
