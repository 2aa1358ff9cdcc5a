"""The mini-batch solver as a `Trainer`, over any `Dataset`."""

from collections.abc import Callable
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from .._config import TrainingConfig
from .._core.minibatch import (
    CODES_PER_STD,
    RAMP_LEVELS,
    SAMPLE_SIZE,
    BatchUpdate,
    QuantizedWeights,
    count_steps,
    draw_batches,
    resample_by_weight,
)
from .._core.minibatch_optimizer import (
    MinibatchOptimizer,
    compute_step_rule,
    fit_preconditioner,
)
from .._core.moments import EMPTY_MOMENTS, StepSizeSums
from .._core.sampling import MINIBATCH_SUBSTREAM, RandomStream
from .._core.scaling import Scaling
from .._core.sparse_weights import SparseLinearModel, SparseParameters
from .._core.weights import LinearModel, WeightState
from .._engines import EnginePolicy
from .._engines.base import BatchEngine, TrainingBatch
from .._engines.portable.minibatch import encode_matrix
from .._fitted_model import TrainingState
from .._utils import parallel
from .._utils.array_api import (
    FLOAT32,
    FLOAT64,
    HOST,
    Array,
    ArrayContext,
    HostArray,
    is_on_cpu,
    iter_row_blocks,
    to_host,
)
from .dataset import Dataset
from .plan import TrainingPlan
from .statistics import build_statistics, fit_statistics

_LEVELS_PER_MARGIN = RAMP_LEVELS


def draw_sample(rows: HostArray | None, n_rows: int, seed: int | None) -> HostArray:
    """Return about `SAMPLE_SIZE` of the increasing `rows`, or of `range(n_rows)`."""
    bit_generator = RandomStream(seed).create_bit_generator(MINIBATCH_SUBSTREAM)
    [positions] = draw_batches(n_rows, -(-n_rows // SAMPLE_SIZE), bit_generator, 1)
    return np.asarray(positions if rows is None else rows[positions])


def fit_sample_statistics(
    dataset: Dataset,
    state: TrainingState,
    config: TrainingConfig,
    policy: EnginePolicy,
    min_class_ratio: float,
) -> TrainingState:
    """As `fit_statistics`, but with the columns' statistics from a sample of rows.

    Sums that run through all rows in order would take longer than the fit on a GPU.
    """
    labels, step_sizes, rows = targets = dataset.get_targets()
    sample = draw_sample(rows, dataset.size, state.random_stream.seed)
    if policy.requested == "auto" and is_on_cpu(dataset.matrix):
        policy = EnginePolicy("portable")  # as a sample doesn't amortize loading Numba
    state = fit_statistics(
        dataset.select_rows(sample), state, config, policy, min_class_ratio
    )
    assert state.statistics is not None
    if rows is not None:
        labels, step_sizes = labels[rows], targets.get_step_sizes(rows)
    totals = StepSizeSums().add_rows(labels, step_sizes)
    statistics = build_statistics(
        EMPTY_MOMENTS._replace(step_size_sums=totals),
        state.weights.model,
        config,
        min_class_ratio,
        state.statistics.mean_squared_norm,
        state.statistics.has_text_features,
    )
    return state._replace(statistics=statistics)


class MinibatchTrainer:
    """A `Trainer` that runs one epoch of mini-batches in each call.

    The host waits for a device once for the preconditioner, and once for each epoch.
    """

    def __init__(
        self, dataset: Dataset, plan: TrainingPlan, seed: int | None, start: WeightState
    ) -> None:
        self._start, self._n_rows, self._n_visits = start, dataset.size, start.n_visits
        model, targets = start.prediction_model, dataset.get_targets()
        self._selected_rows, self._row_weights = targets.row_indices, None
        if targets.step_sizes.min() < targets.step_sizes.max():
            self._row_weights = targets.get_step_sizes(targets.get_row_indices())
            dataset.check_finite()  # as resampling may leave rows out
        bit_generator = RandomStream(seed).create_bit_generator(MINIBATCH_SUBSTREAM)
        self._bit_generator = bit_generator.jumped().advance(start.n_visits)
        self._n_steps = count_steps(dataset.size)
        batch_size = -(-dataset.size // self._n_steps)
        if batch := dataset.get_resident_batch():
            self._engine = plan.policy.create_batch_engine(batch, model, batch_size)
        else:
            self._engine = _ChunkedBatchEngine(dataset, plan.policy, model)

        sample = draw_sample(self._draw_visits(), dataset.size, seed)
        engine_context = self._engine.context
        with parallel.SINGLE_THREADED_BLAS:
            gram = to_host(self._engine.compute_gram(engine_context.to_device(sample)))
        preconditioner = fit_preconditioner(gram, len(sample), plan.rule.fit_intercept)
        step_rule = compute_step_rule(
            preconditioner, batch_size, model.n_classes, plan.relative_step_size
        )
        # Weights are in score units per standardized value, or in levels per code.
        self._unit = plan.rule.margin * CODES_PER_STD / _LEVELS_PER_MARGIN
        weights = model.parameters.T.astype(np.float64) * (1 / self._unit)

        has_float64 = engine_context.supports_dtype(FLOAT64)
        self._context = context = engine_context if has_float64 else HOST
        # Classes are updated independently, so on the host each thread takes some.
        n_operations = weights.size * weights.shape[1] * 4
        n_threads = (
            parallel.count_useful_threads(n_operations) if context is HOST else 1
        )
        slice_size = -(-model.n_classes // n_threads)
        self._class_slices = list(iter_row_blocks(model.n_classes, 1, slice_size))
        codes = context.to_device(preconditioner.codes)
        self._optimizers = [
            MinibatchOptimizer(context, weights[classes], codes, step_rule, batch_size)
            for classes in self._class_slices
        ]

    def _draw_visits(self) -> HostArray | None:
        """Return an epoch's increasing rows, repeated by weight. None means all."""
        if self._row_weights is None:
            return self._selected_rows
        positions = resample_by_weight(self._row_weights, self._bit_generator)
        rows = self._selected_rows
        return positions if rows is None else np.asarray(rows[positions])

    def run_epochs(
        self, n_epochs: int, order: HostArray | None, losses: HostArray | None
    ) -> HostArray:
        """Run one epoch, in an order of its own, and return its count of mistakes."""
        visits, n_steps, engine = self._draw_visits(), self._n_steps, self._engine
        positions = draw_batches(self._n_rows, n_steps, self._bit_generator, n_steps)
        batches = engine.context.to_device_owned(
            positions if visits is None else visits[positions]
        )
        all_counts = []
        with parallel.SINGLE_THREADED_BLAS:
            weights = self._join_weights(
                [o.quantize_weights() for o in self._optimizers]
            )
            for step in range(n_steps):
                parallel.raise_if_cancelled()
                sums, counts = engine.compute_update(batches[step, :], weights)
                all_counts.append(counts)
                weights = self._take_step(
                    _move_array(sums, engine.context, self._context)
                )
        counts = to_host(engine.context.xp.stack(all_counts)).sum(
            axis=0, dtype=np.int64
        )
        if counts[1]:
            raise FloatingPointError
        self._n_visits += self._n_rows
        return np.asarray(counts[:1])

    def _take_step(self, sums: Array) -> QuantizedWeights:
        @np.errstate(all="ignore")
        def update_classes(optimizer: MinibatchOptimizer, classes: slice) -> Any:
            optimizer.apply_update(sums[classes, :])
            return optimizer.quantize_weights()

        pairs = zip(self._optimizers, self._class_slices, strict=True)
        jobs: list[Callable[[], Any]] = [partial(update_classes, *p) for p in pairs]
        return self._join_weights(parallel.run_jobs(jobs, len(jobs)))

    def _join_weights(self, parts: list[QuantizedWeights]) -> QuantizedWeights:
        fields = (
            parts[0]
            if len(parts) == 1
            else map(np.concatenate, zip(*parts, strict=True))
        )
        contexts = self._context, self._engine.context
        return QuantizedWeights(*(_move_array(field, *contexts) for field in fields))

    @np.errstate(all="ignore")
    def get_state(self) -> WeightState:
        """Return the average as the latest weights, which have stood for all visits."""
        if self._n_visits == self._start.n_visits:
            return self._start
        model = self._start.model
        average = np.concatenate(
            [to_host(o.compute_average()) for o in self._optimizers]
        )
        parameters = np.array((average * self._unit).T, model.dtype, order="C")
        parameters += 0  # which turns −0.0, whose sign depends on the BLAS, into 0.0
        trained = LinearModel(parameters, model.scaling)
        return WeightState(trained, np.zeros(model.shape), self._n_visits)


def _move_array(array: Array, source: ArrayContext, target: ArrayContext) -> Array:
    return array if source is target else target.to_device(to_host(array))


class _ChunkedBatchEngine:
    """A `BatchEngine` that adds up the integer results of a dataset's chunks."""

    context = HOST

    def __init__(
        self, dataset: Dataset, policy: EnginePolicy, model: LinearModel
    ) -> None:
        # Workers need the model's shape and scaling, but not its weights.
        self._model = SparseLinearModel(
            SparseParameters(model.shape, model.dtype), model.scaling
        )
        self._dataset, self._policy = dataset, policy
        n_features = model.n_features
        if codes := dataset.cache_batches(
            partial(_encode_batch, self._model), n_features
        ):
            # This scaling encodes a code as itself.
            scale = np.full(n_features, 1 / CODES_PER_STD, FLOAT32)
            scaling = Scaling(np.arange(n_features), np.zeros_like(scale), scale)
            self._model = SparseLinearModel(
                SparseParameters(model.shape, FLOAT32), scaling
            )
            self._dataset = codes

    def compute_gram(self, rows: HostArray) -> HostArray:
        function = partial(_compute_chunk_gram, self._policy, self._model)
        return reduce(add, self._dataset.select_rows(rows).map_batches(function))

    def compute_update(self, rows: HostArray, weights: QuantizedWeights) -> BatchUpdate:
        function = partial(_compute_chunk_update, self._policy, self._model, weights)
        updates = self._dataset.select_rows(rows).map_batches(function)
        return BatchUpdate(*(reduce(add, f) for f in zip(*updates, strict=True)))


def _encode_batch(model: LinearModel, batch: TrainingBatch) -> TrainingBatch:
    return TrainingBatch(encode_matrix(batch.X, model), batch.targets)


def _open_chunk(
    policy: EnginePolicy, model: LinearModel, batch: TrainingBatch
) -> tuple[BatchEngine, Array]:
    engine = policy.create_batch_engine(batch, model, batch.targets.size)
    return engine, engine.context.to_device(batch.targets.get_row_indices())


def _compute_chunk_gram(
    policy: EnginePolicy, model: LinearModel, batch: TrainingBatch
) -> HostArray:
    engine, rows = _open_chunk(policy, model, batch)
    return to_host(engine.compute_gram(rows))


def _compute_chunk_update(
    policy: EnginePolicy,
    model: LinearModel,
    weights: QuantizedWeights,
    batch: TrainingBatch,
) -> BatchUpdate:
    engine, rows = _open_chunk(policy, model, batch)
    weights = QuantizedWeights(*map(engine.context.to_device, weights))
    return BatchUpdate(*map(to_host, engine.compute_update(rows, weights)))
