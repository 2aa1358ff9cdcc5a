"""Engine selection. No other module decides which engine runs a call.

Selection has two levels. `EnginePolicy` maps the estimator's `engine` parameter and the
device of `X` to an engine. That engine may itself delegate:

- `EngineDispatcher` runs each call on the tier (see `jit_runtime`) that is estimated to
  finish first, including the time to compile it.
- `CudaWithFallback` runs the `cuda` engine, and switches to another if a kernel fails.

All engines and tiers give bit-identical results, so a fit may switch between epochs.
"""

import time
from abc import ABC, abstractmethod
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, cast

from .._core.update_rule import UpdateRule
from .._core.weights import LinearModel, WeightState
from .._utils.array_api import (
    Array,
    DType,
    HostArray,
    is_in_host_memory,
    is_on_cpu,
    is_sparse,
    to_host,
)
from . import cost_model, cuda, jit_runtime
from .base import BatchEngine, Engine, KernelError, Trainer, TrainingBatch
from .jit_runtime import KernelKey, Tier
from .portable import PortableEngine
from .portable.minibatch import ArrayBatchEngine

ENGINE_NAMES = ("cpu", "cuda", "portable", "textbook")

_MIN_EPOCH_HORIZON = 8
"""A fit may converge at any epoch, so it is expected to run only for as many more
epochs as it has completed, or for this many if that is more."""
_MAX_WARM_UP_RATIO = 3
"""An epoch that exceeds its estimate by less than this factor is assumed to be slow
because of warm-up, and the estimate is kept."""
_FIT_TO_MOMENTS_RATIO = 20
"""Training takes at least this many times as long as the moments that precede it."""


class Workload(NamedTuple):
    """The size of a fit, which decides whether copying `X` to the host is amortized."""

    n_classes: int
    max_epochs: int


class EnginePolicy(NamedTuple):
    """How to select the engine for each call of a fit or a prediction.

    Attributes
    ----------
    requested : str
        The estimator's `engine` parameter: "auto" or one of `ENGINE_NAMES`.
    host_only : bool
        Whether "auto" must run on the host wherever `X` is. `resolve_for_training`
        sets it.
    """

    requested: str = "auto"
    host_only: bool = False

    def select_engine(
        self,
        X: Array,
        dtype: DType,
        rule: UpdateRule | None = None,
        workload: Workload | None = None,
    ) -> Engine:
        """Return the engine for one call on `X`.

        Parameters
        ----------
        X : array or CSR matrix
            The rows. Only the type, device and size are inspected.
        dtype : dtype
            The model's dtype.
        rule : UpdateRule, optional
            The rule to train by. None selects an engine for prediction or moments.
        workload : Workload, optional
            The size of the fit, if `X` could be copied to the host for all of it.

        Raises
        ------
        ValueError
            If `requested` is not an engine's name, or that engine can't run the call.
        """
        if self.requested != "auto":
            return _get_named_engine(self.requested, X, dtype, rule)
        if self.host_only:
            return _HOST_ENGINE
        return _select_fastest_engine(X, dtype, rule, workload)

    def resolve_for_training(
        self, X: Array, dtype: DType, rule: UpdateRule, workload: Workload | None
    ) -> tuple[str, "EnginePolicy"]:
        """Select the engine of a fit. The parameters are those of `select_engine`.

        Returns
        -------
        name : str
            The name of the engine that trains, for the estimator's `engine_`.
        policy : EnginePolicy
            The policy for the rest of the fit. If "auto" trains on a host copy of `X`,
            the statistics, folds and validation rows are processed on the host too.
        """
        name = _get_engine_name(self.select_engine(X, dtype, rule, workload))
        if self.requested == "auto" and name == "cpu" and not is_on_cpu(X):
            return name, EnginePolicy(host_only=True)
        return name, self

    def resolve_for_minibatch(
        self, X: Array, model: LinearModel, n_visits: int
    ) -> tuple[str, "EnginePolicy"]:
        """As `resolve_for_training`, for a mini-batch fit of `n_visits` row visits.

        "auto" trains on the device of `X`. The first fit of a process doesn't wait for
        Triton's compiler, unless it would take longer than that.
        """
        if self.requested != "auto":
            return _get_engine_name(self.select_engine(X, model.dtype)), self
        if is_on_cpu(X):
            return "cpu", self
        runtime = jit_runtime.RUNTIME
        is_first_fit, runtime.has_run_minibatch = not runtime.has_run_minibatch, True
        if is_first_fit and not cost_model.amortizes_triton(n_visits, model):
            return "portable", EnginePolicy("portable")
        if _select_fastest_engine(X, model.dtype) is _CUDA_ENGINE:
            return "cuda", self
        return "portable", EnginePolicy("portable")

    def create_batch_engine(
        self, batch: TrainingBatch, model: LinearModel, batch_size: int
    ) -> BatchEngine:
        """Return the engine of a mini-batch fit, for up to `batch_size` rows at once.

        Only the shape, the dtype and the scaling of `model` are read.
        """
        X, labels = batch.X, batch.targets.labels
        if self.requested == "cuda":
            return cuda.create_batch_engine(X, labels, model, batch_size)
        if self.requested == "auto" and not is_on_cpu(X):
            try:
                if not _CUDA_ENGINE.get_unsupported_reason(X, model.dtype, None):
                    return cuda.create_batch_engine(X, labels, model, batch_size)
            except KernelError as error:
                jit_runtime.RUNTIME.record_cuda_failure(error)
        elif self.requested != "portable":
            X = to_host(X)
        return ArrayBatchEngine(X, labels, model)

    def for_host_arrays(self) -> "EnginePolicy":
        """Return the policy for NumPy copies of rows, which `cuda` doesn't accept."""
        return EnginePolicy() if self.requested == "cuda" else self


def _select_fastest_engine(
    X: Array,
    dtype: DType,
    rule: UpdateRule | None = None,
    workload: Workload | None = None,
) -> Engine:
    """Return the engine for `engine="auto"`."""
    if rule and rule.update:
        can_compile = is_in_host_memory(X) and rule.update.is_compiled
        name = "textbook" if can_compile else "portable"
        return _get_named_engine(name, X, dtype, rule)
    if is_on_cpu(X):
        return _HOST_ENGINE
    if not is_in_host_memory(X):
        if workload and hasattr(X, "nbytes") and cuda.is_host_faster(X, *workload):
            return _HOST_ENGINE
        if not _CUDA_ENGINE.get_unsupported_reason(X, dtype, rule):
            return _CUDA_ENGINE
        if problem := cuda.get_setup_problem(X):
            jit_runtime.RUNTIME.warn_slow_fallback(
                f"X is on a GPU, but the cuda engine can't run: {problem}"
            )
    # Without a kernel for the device, training synchronizes with it for every block of
    # rows. Only the matrix products of a wide model amortize that.
    if rule:
        use_device = workload and cost_model.is_wide_model(X, workload.n_classes)
    else:
        use_device = not is_in_host_memory(X)
    if use_device and not _PORTABLE_ENGINE.get_unsupported_reason(X, dtype, rule):
        return _PORTABLE_ENGINE
    return _HOST_ENGINE


def _get_named_engine(
    name: str, X: Array, dtype: DType, rule: UpdateRule | None
) -> Engine:
    if name not in ENGINE_NAMES:
        raise ValueError(
            f"engine must be 'auto' or one of {ENGINE_NAMES}, but it is {name!r}."
        )
    engine = _load_engine(name)
    if reason := engine.get_unsupported_reason(X, dtype, rule):
        raise ValueError(f"engine={name!r} can't run here: {reason}")
    return engine


@cache
def _load_engine(name: str) -> Engine:
    if name == "portable":
        return _PORTABLE_ENGINE
    return cast(Engine, import_module(f".{name}", __package__))


def _get_engine_name(engine: Engine) -> str:
    """Return the public name of an engine that `select_engine` returned."""
    if engine is _HOST_ENGINE:
        return "cpu" if jit_runtime.RUNTIME.may_compile else "portable"
    if engine is _PORTABLE_ENGINE:
        return "portable"
    if engine is _CUDA_ENGINE:
        return "cuda"
    return cast(ModuleType, engine).__name__.rpartition(".")[2]


class _DelegatingEngine(ABC):
    """An engine that forwards every stateless call to another engine."""

    @abstractmethod
    def _delegate_call(self, method: str, dtype: DType, X: Array, *args: Any) -> Array:
        """Return `engine.method(X, *args)` for some engine and a model of `dtype`."""

    def accumulate_moments(
        self, X: Array, row_indices: HostArray | None, dtype: DType, sums: HostArray
    ) -> None:
        self._delegate_call("accumulate_moments", dtype, X, row_indices, dtype, sums)

    def predict(self, X: Array, model: LinearModel) -> Array:
        return self._delegate_call("predict", model.dtype, X, model)

    def compute_scores(self, X: Array, model: LinearModel) -> Array:
        return self._delegate_call("compute_scores", model.dtype, X, model)


class _DelegatingTrainer:
    """A trainer that can move its state to another engine between epochs."""

    def __init__(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> None:
        self._rule, self._batch, self._initial_state = rule, batch, initial_state
        self._trainer: Trainer | None = None

    def get_state(self) -> WeightState:
        return self._trainer.get_state() if self._trainer else self._initial_state

    def _switch_engine(self, engine: Engine) -> Trainer:
        """Continue from the current state on `engine`, and return its trainer."""
        self._trainer = engine.create_trainer(self._rule, self._batch, self.get_state())
        return self._trainer


class EngineDispatcher(_DelegatingEngine):
    """An engine that runs each call on the tier that is estimated to finish first.

    Parameters
    ----------
    on_host : bool
        If True, this is the `cpu` engine as "auto" runs it: it may use all three tiers,
        and copies `X` to the host. If False, it is the `portable` engine, which never
        uses the tuned tier and leaves `X` on its device.
    """

    def __init__(self, on_host: bool) -> None:
        self.on_host = on_host

    def get_unsupported_reason(
        self, X: Array, dtype: DType, rule: UpdateRule | None
    ) -> str | None:
        if self.on_host:
            return None
        return PortableEngine.get_unsupported_reason(X, dtype, rule)

    def create_trainer(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> Trainer:
        if rule.update:
            return PortableEngine().create_trainer(rule, batch, initial_state)
        if not self.on_host:
            return _TieredTrainer(None, rule, batch, initial_state)
        model = initial_state.model
        tuned = _get_tuned_tier("train", batch.X, model.dtype, model.n_classes == 2)
        if tuned.engine:
            return tuned.engine.create_trainer(rule, batch, initial_state)
        batch = batch._replace(X=_move_to_cpu(batch.X))
        return _TieredTrainer(tuned, rule, batch, initial_state)

    def _delegate_call(self, method: str, dtype: DType, X: Array, *args: Any) -> Array:
        tuned = _get_tuned_tier(method, X, dtype) if self.on_host else None
        if tuned and tuned.engine:
            return getattr(tuned.engine, method)(X, *args)
        if method == "accumulate_moments":
            row_indices = args[0]
            n_rows = X.shape[0] if row_indices is None else len(row_indices)
            n_classes, work_ratio = 0, _FIT_TO_MOMENTS_RATIO
        else:
            model = args[0]
            n_rows, n_classes, work_ratio = X.shape[0], model.n_classes, 1
        estimate = cost_model.estimate_call_cost(method, X, n_rows, n_classes)
        costs = _map_tiers_to_costs(estimate, X, tuned)
        tier = jit_runtime.RUNTIME.select_tier(costs, work_ratio)
        start_time = time.monotonic()
        result = getattr(tier.engine, method)(_move_to_cpu(X) if tuned else X, *args)
        jit_runtime.record_elapsed_time(time.monotonic() - start_time, costs, tier)
        return result


class _TieredTrainer(_DelegatingTrainer):
    """A trainer that moves to a faster tier once compiling that is amortized."""

    def __init__(
        self,
        tuned: Tier | None,
        rule: UpdateRule,
        batch: TrainingBatch,
        initial_state: WeightState,
    ) -> None:
        super().__init__(rule, batch, initial_state)
        X, n_visits = batch.X, batch.targets.size
        estimate = cost_model.estimate_epoch_cost(X, n_visits, initial_state.model)
        self._estimated_costs = _map_tiers_to_costs(estimate, X, tuned)
        self._epoch_costs = dict(self._estimated_costs)
        """Seconds per epoch on each tier: the estimate, until it has been measured."""
        self._tiers = list(self._estimated_costs)
        """The current tier, followed by the faster ones."""
        self._n_completed = 0

    def run_epochs(
        self, n_epochs: int, order: HostArray | None, losses: HostArray | None
    ) -> HostArray:
        n_remaining = max(1, self._batch.max_epochs - self._n_completed)
        horizon = min(n_remaining, max(_MIN_EPOCH_HORIZON, self._n_completed))
        costs = {t: horizon * self._epoch_costs[t] for t in self._tiers}
        tier = jit_runtime.RUNTIME.select_tier(costs)
        start_time, trainer = time.monotonic(), self._trainer
        if tier is not self._tiers[0] or not trainer:
            assert tier.engine is not None
            trainer = self._switch_engine(tier.engine)
            del self._tiers[: self._tiers.index(tier)]
        mistakes = trainer.run_epochs(n_epochs, order, losses)
        self._record_epochs(tier, len(mistakes), time.monotonic() - start_time)
        return mistakes

    def _record_epochs(self, tier: Tier, n_epochs: int, elapsed: float) -> None:
        self._n_completed += n_epochs
        estimated, measured = self._estimated_costs[tier], elapsed / n_epochs
        is_warm_up = estimated < measured < _MAX_WARM_UP_RATIO * estimated
        self._epoch_costs[tier] = estimated if is_warm_up else measured
        costs = {t: n_epochs * cost for t, cost in self._epoch_costs.items()}
        jit_runtime.record_elapsed_time(elapsed, costs, tier)


def _get_tuned_tier(
    method: str, X: Array, dtype: DType, is_binary: bool = False
) -> Tier:
    if is_sparse(X):
        key = KernelKey(method, dtype, True, False, X.shape[1] >= 2**31)
    else:
        key = KernelKey(method, dtype, False, is_binary)
    return jit_runtime.RUNTIME.get_tuned_tier(key)


def _map_tiers_to_costs(
    estimate: cost_model.TierCosts, X: Array, tuned: Tier | None
) -> dict[Tier, float]:
    """Return the estimated seconds of each candidate tier, the plain one first."""
    runtime = jit_runtime.RUNTIME
    costs = {runtime.plain_tier: estimate.plain}
    if estimate.loops < estimate.plain:
        costs[runtime.get_loop_tier(is_sparse(X))] = estimate.loops
    if tuned:
        costs[tuned] = estimate.tuned
    return costs


def _move_to_cpu(X: Array) -> Array:
    return X if is_on_cpu(X) else to_host(X)


class CudaWithFallback(_DelegatingEngine):
    """The `cuda` engine as "auto" runs it.

    After a `KernelError`, the call continues on the next fastest engine, and "auto"
    doesn't select `cuda` again in this process.
    """

    def get_unsupported_reason(
        self, X: Array, dtype: DType, rule: UpdateRule | None
    ) -> str | None:
        if jit_runtime.RUNTIME.has_cuda_failed:
            return "a kernel has failed."
        return cuda.get_unsupported_reason(X, dtype, rule)

    def create_trainer(
        self, rule: UpdateRule, batch: TrainingBatch, initial_state: WeightState
    ) -> Trainer:
        return _FallbackTrainer(rule, batch, initial_state)

    def _delegate_call(self, method: str, dtype: DType, X: Array, *args: Any) -> Array:
        try:
            return getattr(cuda, method)(X, *args)
        except KernelError as error:
            jit_runtime.RUNTIME.record_cuda_failure(error)
        return getattr(_select_fastest_engine(X, dtype), method)(X, *args)


class _FallbackTrainer(_DelegatingTrainer):
    """A `cuda` trainer that continues on another engine after a `KernelError`."""

    def run_epochs(
        self, n_epochs: int, order: HostArray | None, losses: HostArray | None
    ) -> HostArray:
        try:
            trainer = self._trainer or self._switch_engine(cuda)
            return trainer.run_epochs(n_epochs, order, losses)
        except KernelError as error:
            jit_runtime.RUNTIME.record_cuda_failure(error)
        batch, model = self._batch, self._initial_state.model
        workload = Workload(model.n_classes, batch.max_epochs)
        engine = _select_fastest_engine(batch.X, model.dtype, self._rule, workload)
        return self._switch_engine(engine).run_epochs(n_epochs, order, losses)


# These are stateless: all mutable state is in `jit_runtime.RUNTIME`.
_HOST_ENGINE: Engine = EngineDispatcher(on_host=True)
_PORTABLE_ENGINE: Engine = EngineDispatcher(on_host=False)
_CUDA_ENGINE: Engine = CudaWithFallback()
