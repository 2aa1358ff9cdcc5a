"""Trainers that run epochs over the chunks of a Dask collection.

`SequentialTrainer` passes one model from chunk to chunk. `MixingTrainer` trains on all
chunks in parallel and averages the results. Both run `train_chunk` on the workers.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._core.sampling import (
    ChunkSchedule,
    EpochSchedule,
    RandomStream,
    get_fixed_shuffle,
)
from .._core.update_rule import UpdateRule
from .._core.weights import LinearModel, WeightState
from .._engines import EnginePolicy
from .._engines.base import TrainingBatch
from .._utils.array_api import HostArray, get_array_context
from .graph import Ref, TaskGraph, Tasks

# The limits on one window of `SequentialTrainer`.
WINDOW_BYTES = 2**27
WINDOW_CHUNKS = 64

FAN_IN = 8
"""The number of updates that each task of `MixingTrainer`'s reduction tree sums."""
DIRECT_BYTES = 2**20
"""Copies of the model that total at most this size are sent directly to and from the
workers, since each level of a broadcast or of the tree waits for the scheduler."""


@dataclass(frozen=True)
class WorkerConfig:
    """The options that are sent to workers. The others may be large or unpicklable."""

    engine_policy: EnginePolicy
    rule: UpdateRule
    sampling: str
    seed: int | None
    record_loss: bool = False


@dataclass(frozen=True)
class EpochProgress:
    """The state partway through an epoch, with the mistakes and losses so far."""

    state: WeightState
    n_mistakes: int = 0
    losses: tuple[HostArray, ...] = ()


@dataclass(frozen=True)
class ChunkStep:
    """The visits to one chunk in one epoch."""

    chunk_index: int
    n_visits: int
    n_draws: int
    """The position in the random stream from which the chunk's order is drawn."""
    config: WorkerConfig


def train_chunk(
    step: ChunkStep, batch: TrainingBatch, progress: EpochProgress
) -> EpochProgress:
    """Continue `progress` with the visits of `step` to `batch`. Runs on a worker."""
    config, dtype = step.config, progress.state.model.dtype
    row_indices, size = batch.targets.row_indices, batch.targets.size
    order: HostArray | None
    if config.sampling == "once":
        shuffled = get_fixed_shuffle(row_indices, size, config.seed, step.n_draws)
        order = shuffled[None, : step.n_visits]
    else:
        schedule = EpochSchedule(
            config.sampling, row_indices, size, RandomStream(config.seed, step.n_draws)
        )
        _, order = schedule.get_next_orders(1, step.n_visits)
    chunk_losses = np.zeros((1, step.n_visits), dtype) if config.record_loss else None
    with get_array_context(batch.X).use_device():
        engine = config.engine_policy.select_engine(batch.X, dtype, config.rule)
        trainer = engine.create_trainer(config.rule, batch, progress.state)
        n_mistakes = progress.n_mistakes + int(
            trainer.run_epochs(1, order, chunk_losses)[0]
        )
        losses = (
            progress.losses
            if chunk_losses is None
            else (*progress.losses, chunk_losses[0])
        )
        return EpochProgress(trainer.get_state(), n_mistakes, losses)


@dataclass
class ChunkTrainer(ABC):
    """A `Trainer` that runs one epoch per call, in an order from a `ChunkSchedule`."""

    graph: TaskGraph
    batch_refs: list[Ref]
    """The `TrainingBatch` of each chunk."""
    sizes: HostArray
    """The number of visits to each chunk in a default epoch."""
    chunk_bytes: list[int]
    """The approximate additional memory in use while each chunk is loaded."""
    config: WorkerConfig
    state: WeightState

    @abstractmethod
    def run_epoch(
        self, steps: list[ChunkStep], initial_state: WeightState
    ) -> EpochProgress:
        """Run `steps` from `initial_state`, and return the result of the epoch."""

    def run_epochs(
        self, n_epochs: int, order: HostArray | None, losses: HostArray | None
    ) -> HostArray:
        config = replace(self.config, record_loss=losses is not None)
        if order is None:
            config = replace(config, sampling="cyclic")
            schedule = ChunkSchedule("cyclic", self.sizes, RandomStream())
            _, order = schedule.get_next_orders(1, schedule.size)
        steps = [
            ChunkStep(chunk_index, n_visits, n_draws, config)
            for chunk_index, n_visits, n_draws in order[0].tolist()
        ]
        result = self.run_epoch(steps, self.state)
        self.state = result.state
        if losses is not None:
            losses[0] = np.concatenate(result.losses)
        return np.array([result.n_mistakes], np.int64)

    def get_state(self) -> WeightState:
        return self.state


class SequentialTrainer(ChunkTrainer):
    """The sequential perceptron: the model passes from each chunk to the next.

    If a whole epoch were submitted at once, idle workers would load chunks faster than
    the model can visit them, until memory ran out. So Dask gets one window of chunks
    to train on, and only the next window to prefetch.
    """

    _loaded_chunks: Tasks | None = None
    """The chunks of the latest window. With a single window, they are loaded once."""

    def run_epoch(
        self, steps: list[ChunkStep], initial_state: WeightState
    ) -> EpochProgress:
        step_by_chunk = {step.chunk_index: step for step in steps}
        windows = [
            [step_by_chunk[chunk_index] for chunk_index in window]
            for window in split_into_windows(list(step_by_chunk), self.chunk_bytes)
        ]
        self._loaded_chunks = self.graph.create_branch(self._loaded_chunks).persist(
            self._get_batch_refs(windows[0])
        )
        result = EpochProgress(initial_state)
        losses: list[HostArray] = []
        for window, next_window in pairwise([*windows, []]):
            result = self._train_window(window, next_window, replace(result, losses=()))
            losses += result.losses
        return replace(result, losses=tuple(losses))

    def _train_window(
        self,
        window: list[ChunkStep],
        next_window: list[ChunkStep],
        progress: EpochProgress,
    ) -> EpochProgress:
        graph = self.graph.create_branch(self._loaded_chunks)
        progress_ref: Any = progress
        for step, batch in zip(window, self._get_batch_refs(window), strict=True):
            progress_ref = graph.add_task(train_chunk, step, batch, progress_ref)
        if next_window:
            self._loaded_chunks = graph.persist(
                [progress_ref, *self._get_batch_refs(next_window)]
            )
            graph.include_tasks(
                {progress_ref.key: self._loaded_chunks.pop(progress_ref.key)}
            )
        # The model is fetched after each window, so a lost worker costs one window.
        result: EpochProgress = graph.compute([progress_ref])[0]
        return result

    def _get_batch_refs(self, window: list[ChunkStep]) -> list[Ref]:
        return [self.batch_refs[step.chunk_index] for step in window]


def split_into_windows(
    chunk_indices: list[int], chunk_bytes: list[int]
) -> Iterator[list[int]]:
    """Yield runs of `chunk_indices` that fit in `WINDOW_BYTES` and `WINDOW_CHUNKS`."""
    window: list[int] = []
    total_bytes = 0
    for chunk_index in chunk_indices:
        if window and (
            total_bytes + chunk_bytes[chunk_index] > WINDOW_BYTES
            or len(window) == WINDOW_CHUNKS
        ):
            yield window
            window, total_bytes = [], 0
        window.append(chunk_index)
        total_bytes += chunk_bytes[chunk_index]
    yield window


class _ShardUpdate(NamedTuple):
    """The combined contribution of one or more shards to an epoch."""

    parameter_delta: HostArray
    average_offset: HostArray | None
    n_mistakes: int


class MixingTrainer(ChunkTrainer):
    """Iterative parameter mixing: all shards train from one model, then are averaged.

    Each chunk is a shard, weighted by its fraction of the visits. Sums are in float64,
    over a tree that depends only on the chunking and the model's size, so the result is
    bit-identical for any number and timing of workers.
    """

    def run_epoch(
        self, steps: list[ChunkStep], initial_state: WeightState
    ) -> EpochProgress:
        graph = self.graph.create_branch()
        n_visits = sum(step.n_visits for step in steps)
        steps = sorted(steps, key=lambda step: step.chunk_index)
        shards = [(step, self.batch_refs[step.chunk_index]) for step in steps]
        if len(shards) == 1:  # no averaging, and so no rounding error
            progress_ref = graph.add_task(
                train_chunk, *shards[0], EpochProgress(initial_state)
            )
            result: EpochProgress = graph.compute([progress_ref])[0]
            return result
        max_direct_copies = max(
            1, DIRECT_BYTES // initial_state.model.parameters.nbytes
        )
        model = (
            initial_state.model
            if len(shards) <= max_direct_copies
            else graph.add_constant(initial_state.model)
        )
        is_averaged = initial_state.average_offset is not None
        level = [
            graph.add_task(_train_shard, *shard, model, is_averaged, n_visits)
            for shard in shards
        ]
        while len(level) > max_direct_copies:
            group_starts = range(0, len(level), FAN_IN)
            level = [
                graph.add_task(_sum_updates, *level[i : i + FAN_IN])
                for i in group_starts
            ]
        update = _sum_updates(*graph.compute(level))
        return EpochProgress(
            _apply_mixed_update(initial_state, update, n_visits), update.n_mistakes
        )


def _train_shard(
    step: ChunkStep,
    batch: TrainingBatch,
    model: LinearModel,
    is_averaged: bool,
    total_visits: int,
) -> _ShardUpdate:
    initial_progress = EpochProgress(WeightState(model).with_averaging(is_averaged))
    result = train_chunk(step, batch, initial_progress)
    with np.errstate(all="ignore"):
        delta = np.subtract(
            result.state.model.parameters, model.parameters, dtype=np.float64
        )
        return _ShardUpdate(
            step.n_visits / total_visits * delta,
            result.state.average_offset,
            result.n_mistakes,
        )


@np.errstate(all="ignore")
def _sum_updates(total: _ShardUpdate, *others: _ShardUpdate) -> _ShardUpdate:
    for parameter_delta, average_offset, n_mistakes in others:
        average_offset = (
            None if average_offset is None else total.average_offset + average_offset
        )
        total = _ShardUpdate(
            total.parameter_delta + parameter_delta,
            average_offset,
            total.n_mistakes + n_mistakes,
        )
    return total


@np.errstate(all="ignore")
def _apply_mixed_update(
    initial_state: WeightState, update: _ShardUpdate, n_visits: int
) -> WeightState:
    """Return the state after an epoch, averaged over every visit on every shard.

    The sum of a shard's weights over its visits is `n_visits * weights - offset`. The
    first terms of all shards add up to the epoch's `n_visits` times the mixed weights.
    So the offsets add, and the mixed change enters the offset as a single update would:
    multiplied by the number of earlier visits.
    """
    previous = initial_state.model.parameters
    model = LinearModel(
        (previous + update.parameter_delta).astype(previous.dtype),
        initial_state.model.scaling,
    )
    if initial_state.average_offset is None or update.average_offset is None:
        return WeightState(model)
    delta = np.subtract(model.parameters, previous, dtype=np.float64)
    average_offset = (
        initial_state.average_offset
        + initial_state.n_visits * delta
        + update.average_offset
    )
    return WeightState(model, average_offset, initial_state.n_visits + n_visits)
