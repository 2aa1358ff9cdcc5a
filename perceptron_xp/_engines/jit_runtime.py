"""The engines' process-wide state: which kernels are loaded, and when to compile more.

A call on the host can run on three tiers, which give bit-identical results:

- plain: the `portable` engine, with its inner loops interpreted;
- loops: the `portable` engine, with those loops compiled by Numba;
- tuned: the kernels of the `cpu` engine.

A tier that is not loaded accumulates the seconds that it would have saved this process.
It is compiled once those, plus the estimated saving on the current call, exceed its
compile time. As in the ski-rental problem, no process then takes much more than twice
as long as the best choice in hindsight.

All mutable state is in `RUNTIME`. Read it as `jit_runtime.RUNTIME` at each use, so that
a test can replace it: `monkeypatch.setattr(jit_runtime, "RUNTIME", JitRuntime())`.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from itertools import product
from threading import Lock, RLock, Timer
from typing import Any, NamedTuple

import numpy as np

from .._core.moments import MOMENT_FIELDS
from .._core.sparse_weights import SparseWeightState
from .._core.update_rule import UpdateRule
from .._core.weights import LinearModel, WeightState
from .._utils.array_api import FLOAT32, FLOAT64, DType
from .base import Engine, Targets, TrainingBatch
from .portable import PortableEngine

# Compile times, as fractions of `JitRuntime.compile_seconds`.
_TUNED_COMPILE_COSTS = {
    "train": 1,
    "predict": 0.6,
    "compute_scores": 0.4,
    "accumulate_moments": 0.2,
}
_LOOP_COMPILE_COST = 0.18
_NUMBA_IMPORT_SECONDS = 0.35
"""The time to import Numba and load a first kernel from the disk cache."""
_NOTICE_DELAY_SECONDS = 2.0
_COMPILE_NOTICE = (
    "perceptron_xp is compiling a kernel. That takes some seconds, and the result is "
    "cached for later runs."
)
# These guard Numba and stderr, which all runtimes in a process share.
_LOAD_LOCK = RLock()
_NOTICE_LOCK = Lock()


class KernelKey(NamedTuple):
    """The properties of a call that determine which tuned kernels it needs."""

    method: str
    """The name of an `Engine` method, or "train"."""
    dtype: DType
    is_sparse: bool
    is_binary: bool = False
    """Whether the call trains two classes on dense rows."""
    needs_int64_indices: bool = False
    """Whether `X` is sparse with 2^31 features or more."""


class Tier:
    """A lazily loaded engine, with the statistics that decide when to load it.

    Parameters
    ----------
    load_engine : callable
        Returns the engine, after compiling its kernels or reading them from disk.
    compile_cost : float
        The compile time, as a fraction of `JitRuntime.compile_seconds`.
    """

    def __init__(self, load_engine: Callable[[], Engine], compile_cost: float) -> None:
        self.load_engine, self.compile_cost = load_engine, compile_cost
        self.engine: Engine | None = None
        self.has_failed = False
        self.missed_savings = 0.0
        """The seconds that this tier would have saved so far."""
        self.next_cache_check = 0.0
        """The value of `missed_savings` at which to check the disk cache again."""


class JitRuntime:
    """The tiers, compiler failures and issued warnings of one process.

    Parameters
    ----------
    may_compile : bool, optional
        Whether "auto" and "portable" may load Numba kernels. By default, they may
        unless NUMBA_DISABLE_JIT is set.
    compile_seconds : float, default=6.0
        The estimated time to compile the tuned training kernels. With 0, every call
        compiles its fastest tier.

    Attributes
    ----------
    plain_tier : Tier
        The tier that needs no compiler, and is always loaded.
    get_loop_tier, get_tuned_tier : callable
        Return the one tier for a value of `is_sparse`, and for a `KernelKey`.
    has_cuda_failed : bool
        Whether a Triton kernel has failed under `engine="auto"`.
    has_run_minibatch : bool
        Whether the mini-batch solver has run on a device under `engine="auto"`.
    """

    def __init__(
        self, may_compile: bool | None = None, compile_seconds: float = 6.0
    ) -> None:
        if may_compile is None:
            may_compile = os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")
        self.may_compile, self.compile_seconds = may_compile, compile_seconds
        self.plain_tier = Tier(PortableEngine, 0)
        self.plain_tier.engine = PortableEngine()
        self.get_loop_tier = cache(_create_loop_tier)
        self.get_tuned_tier = cache(_create_tuned_tier)
        self.has_cuda_failed = self.has_run_minibatch = False
        self._failed_compilers: set[str] = set()
        self._warned_causes: set[str] = set()

    def select_tier(self, costs: dict[Tier, float], work_ratio: float = 1) -> Tier:
        """Return the fastest loaded tier, after loading any whose cost is amortized.

        Parameters
        ----------
        costs : dict
            The estimated seconds of the call on each candidate tier, of which at least
            one is loaded.
        work_ratio : float, default=1
            The ratio of all the work that would benefit from Numba to this call.
        """
        best = min((tier for tier in costs if tier.engine), key=costs.__getitem__)
        savings = {
            tier: tier.missed_savings + costs[best] - costs[tier]
            for tier in sorted(costs, key=costs.__getitem__)
            if costs[tier] < costs[best] and self.may_compile and not tier.has_failed
        }
        if not savings:
            return best
        if (
            "numba" in sys.modules
            or work_ratio * max(savings.values()) > _NUMBA_IMPORT_SECONDS
        ):
            for tier in savings:
                if tier.missed_savings >= tier.next_cache_check:
                    # Retry with backoff, as another thread or process may compile it.
                    tier.next_cache_check = 2 * tier.missed_savings + 0.02
                    self.load_tier(tier, cached_only=True)
                if tier.engine or tier.has_failed:
                    return self.select_tier(costs, work_ratio)
        net_savings = {
            tier: seconds - tier.compile_cost * self.compile_seconds
            for tier, seconds in savings.items()
        }
        tier = max(net_savings, key=net_savings.__getitem__)
        if net_savings[tier] <= 0:
            return best
        self.load_tier(tier)
        return self.select_tier(costs, work_ratio)

    def load_tier(self, tier: Tier, cached_only: bool = False) -> None:
        """Set `tier.engine`, or warn and set `tier.has_failed` if Numba raises.

        With `cached_only`, a tier that is not in the disk cache stays unloaded.
        """
        with _LOAD_LOCK, announce_compilation():
            try:
                from . import numba_cache

                if cached_only:
                    tier.engine = numba_cache.call_if_cached(tier.load_engine)
                else:
                    tier.engine = tier.load_engine()
            except Exception as error:  # a broken Numba or LLVM can raise anything
                tier.has_failed = True
                self._warn_compiler_failure("Numba", error)

    def record_cuda_failure(self, error: Exception) -> None:
        """Stop "auto" from selecting the `cuda` engine, and warn about `error`."""
        self.has_cuda_failed = True
        self._warn_compiler_failure("Triton", error)

    def warn_slow_fallback(self, cause: str) -> None:
        """Issue a RuntimeWarning that a slower engine is used, once per `cause`."""
        if cause not in self._warned_causes:
            message = f"{cause} The results are the same, but take longer."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._warned_causes.add(cause)

    def _warn_compiler_failure(self, compiler: str, error: Exception) -> None:
        """Warn once per compiler, as its other kernels are likely to fail too."""
        if compiler not in self._failed_compilers:
            self._failed_compilers.add(compiler)
            self.warn_slow_fallback(
                f"A {compiler} kernel failed to compile or load "
                f"({type(error).__name__}: {str(error).strip()[:500]})."
            )


def record_elapsed_time(
    elapsed: float, costs: dict[Tier, float], used_tier: Tier
) -> None:
    """Credit each faster tier with the part of `elapsed` that it would have saved."""
    for tier in costs:
        if costs[tier] < costs[used_tier]:
            tier.missed_savings += max(0, elapsed - costs[tier])


def _create_loop_tier(is_sparse: bool) -> Tier:
    return Tier(partial(compile_portable_loop, is_sparse), _LOOP_COMPILE_COST)


def _create_tuned_tier(key: KernelKey) -> Tier:
    return Tier(partial(warm_up_kernels, key), _TUNED_COMPILE_COSTS[key.method])


def compile_portable_loop(is_sparse: bool) -> Engine:
    """Return a `portable` engine whose dense or sparse inner loop is compiled."""
    from .portable import compiled_loops

    return PortableEngine(compiled_loops.compile_loop(is_sparse))


def warm_up_kernels(key: KernelKey) -> Engine:
    """Load the kernels for `key` with a one-row call, and return the `cpu` engine."""
    from . import cpu

    X: Any = np.ones((1, 1), key.dtype)
    n_classes = 2 if key.is_binary else 3
    state = WeightState(LinearModel(np.zeros((2, n_classes), key.dtype)))
    if key.is_sparse:
        from scipy.sparse import csr_array

        n_features = 2**31 if key.needs_int64_indices else 1
        X = csr_array((X[0], [0], [0, 1]), (1, n_features))
        state = SparseWeightState.create_zeros((n_features + 1, 3), key.dtype)
    if key.method == "train":
        targets = Targets(np.ones(1, np.int32), np.ones(1, key.dtype))
        trainer = cpu.create_trainer(UpdateRule(), TrainingBatch(X, targets), state)
        trainer.run_epochs(1, None, None)
        trainer.get_state()
    elif key.method == "accumulate_moments":
        cpu.accumulate_moments(X, None, key.dtype, np.zeros((len(MOMENT_FIELDS), 1)))
    else:
        getattr(cpu, key.method)(X, state.model)
    return cpu


def compile_kernels() -> None:
    """Compile the CPU kernels now, so that no later process waits for the compiler.

    The kernels cover dense and sparse input of every dtype and layout, with every
    option, and are written to Numba's disk cache. That takes about a minute. A process
    that calls this later loads them from the cache, and then runs every call at full
    speed.
    """
    dtypes = FLOAT32, FLOAT64
    combinations = product(_TUNED_COMPILE_COSTS, dtypes, (False, True))
    keys = [KernelKey(*fields) for fields in combinations]
    keys += [KernelKey("train", dtype, False, is_binary=True) for dtype in dtypes]
    tiers = [RUNTIME.get_loop_tier(is_sparse) for is_sparse in (False, True)]
    tiers += map(RUNTIME.get_tuned_tier, keys)
    with _LOAD_LOCK, announce_compilation():
        for tier in tiers:
            tier.engine = tier.load_engine()


@contextmanager
def announce_compilation() -> Iterator[None]:
    """Print a notice if the block takes long and stderr is a terminal.

    Nested and concurrent blocks share the notice of the first.
    """
    with ExitStack() as stack:
        # stderr may be None or closed, and starting a thread may fail.
        with suppress(AttributeError, ValueError, RuntimeError):
            if sys.stderr.isatty() and _NOTICE_LOCK.acquire(blocking=False):
                stack.callback(_NOTICE_LOCK.release)
                options = {"file": sys.stderr}
                timer = Timer(_NOTICE_DELAY_SECONDS, print, [_COMPILE_NOTICE], options)
                timer.start()
                stack.callback(timer.join)
                stack.callback(timer.cancel)
        yield


RUNTIME = JitRuntime()
