"""Engine and tier selection under `engine="auto"`, and fallback if a kernel fails."""

import io
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import csr_array

from perceptron_xp import MarginPerceptron, Perceptron, _engines
from perceptron_xp._core.update_rule import UpdateRule
from perceptron_xp._engines import (
    EnginePolicy,
    Workload,
    base,
    cost_model,
    cuda,
    dispatch,
    jit_runtime,
    numba_cache,
)
from perceptron_xp._engines.jit_runtime import JitRuntime, Tier
from perceptron_xp._engines.portable import PortableEngine

from .backends import get_selected_backends
from .cases import (
    assert_same_bits,
    assert_same_model,
    ignore_convergence_warnings,
    make_noisy_dataset,
)
from .processes import PRELUDE, run_in_subprocess

pytestmark = ignore_convergence_warnings
X, y = make_noisy_dataset(100)
X = X / 10


@pytest.fixture(autouse=True)
def runtime(monkeypatch):
    """A `JitRuntime` with no kernel loaded, as in a new process."""
    monkeypatch.setattr(jit_runtime, "RUNTIME", JitRuntime())
    return jit_runtime.RUNTIME


@pytest.fixture
def fake_tiers(monkeypatch, runtime):
    """Interpreted fakes of all three tiers, with an empty disk cache and a fake clock.

    An epoch or a call advances `now` by the tier's `seconds`, and appends the tier's
    name to `used`.
    """
    seconds = {"plain": 0.25, "loops": 0.1, "tuned": 0.01}
    fake_tiers = SimpleNamespace(seconds=seconds, used=[], cached=set(), now=0.0)

    class TimedEngine(PortableEngine):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def record_call(self, result):
            fake_tiers.used.append(self.name)
            fake_tiers.now += seconds[self.name]
            return result

        def create_trainer(self, *args):
            wrapped = super().create_trainer(*args)
            return SimpleNamespace(
                run_epochs=lambda _, *rest: self.record_call(
                    wrapped.run_epochs(1, *rest)
                ),
                get_state=wrapped.get_state,
            )

        def predict(self, *args):
            return self.record_call(super().predict(*args))

    def load_engine(name):
        if name not in fake_tiers.cached and not numba_cache._thread_state.may_compile:
            raise numba_cache._NotCachedError
        fake_tiers.cached.add(name)
        return TimedEngine(name)

    runtime.plain_tier.engine = TimedEngine("plain")
    monkeypatch.setattr(
        jit_runtime, "compile_portable_loop", lambda _: load_engine("loops")
    )
    monkeypatch.setattr(jit_runtime, "warm_up_kernels", lambda _: load_engine("tuned"))
    monkeypatch.setattr(
        dispatch, "time", SimpleNamespace(monotonic=lambda: fake_tiers.now)
    )
    return fake_tiers


def set_epoch_costs(monkeypatch, *seconds):
    monkeypatch.setattr(
        cost_model, "estimate_epoch_cost", lambda *_: cost_model.TierCosts(*seconds)
    )


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_long_fit_switches_to_faster_tiers_between_epochs(
    fake_tiers, runtime, monkeypatch, convert
):
    set_epoch_costs(monkeypatch, 0.01, 0.005, 0.001)  # a large underestimate
    options = {"average": True, "shuffle": True, "random_state": 0}
    model = Perceptron(80, **options).fit(convert(X), y)
    assert list(dict.fromkeys(fake_tiers.used)) == ["plain", "loops", "tuned"]
    assert fake_tiers.used.count("plain") <= 2
    assert fake_tiers.now < runtime.compile_seconds
    monkeypatch.setattr(jit_runtime, "RUNTIME", JitRuntime(may_compile=False))
    assert_same_model(model, Perceptron(80, engine="portable", **options).fit(X, y))


@pytest.mark.parametrize(
    ("seconds", "max_epochs", "expected"),
    [
        ((0.05, 0.01, 0.001), 6, "plain"),
        ((0.05, 0.01, 0.001), 1000, "plain"),  # the fit may converge early
        ((0.5, 0.01, 0.001), 1, "plain"),
        ((0.5, 0.01, 0.001), 6, "loops"),
        ((50, 0.5, 0.1), 6, "loops"),
        ((50, 5, 1), 6, "tuned"),
    ],
)
def test_first_tier_follows_cost_estimate(
    fake_tiers, monkeypatch, seconds, max_epochs, expected
):
    set_epoch_costs(monkeypatch, *seconds)
    Perceptron(max_epochs).fit(np.eye(2), [0, 1])
    assert fake_tiers.used[0] == expected


@pytest.mark.parametrize(
    "call",
    [lambda model: model.fit(X, y), lambda model: model.predict(X)],
    ids=["fit", "predict"],
)
def test_repeated_calls_amortize_tuned_kernels(fake_tiers, runtime, call):
    model = Perceptron(1).fit(X, y)
    for _ in range(100):
        call(model)
    assert fake_tiers.used[1] == "plain"
    assert fake_tiers.used[-1] == "tuned"
    assert 3 < fake_tiers.now < 1.5 * runtime.compile_seconds


def test_cached_kernel_is_used_immediately(fake_tiers):
    fake_tiers.cached.add("tuned")
    Perceptron(1).fit(X, y).predict(X)
    assert fake_tiers.used == ["tuned", "tuned"]


def test_kernel_cached_later_by_another_process_is_used(fake_tiers):
    Perceptron(1).fit(X, y)
    fake_tiers.cached.add("tuned")
    Perceptron(1).fit(X, y)
    assert fake_tiers.used == ["plain", "tuned"]


def test_portable_engine_never_uses_tuned_kernels(fake_tiers):
    fake_tiers.cached.add("tuned")
    Perceptron(100, engine="portable").fit(X, y).predict(X)
    assert set(fake_tiers.used) == {"plain", "loops"}


def fit_and_predict(convert, engine="auto"):
    model = MarginPerceptron(3, engine=engine).fit(convert(X), y)
    return (
        model.weights_,
        model.predict(convert(X)),
        model.decision_function(convert(X)),
    )


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_numba_failure_falls_back_with_one_warning(monkeypatch, convert):
    def raise_compiler_error(*_):
        attempts.append(1)
        raise OSError("LLVM is broken")

    expected, attempts = fit_and_predict(convert, "portable"), []
    monkeypatch.setattr(jit_runtime, "RUNTIME", JitRuntime(compile_seconds=0))
    monkeypatch.setattr(jit_runtime, "warm_up_kernels", raise_compiler_error)
    monkeypatch.setattr(jit_runtime, "compile_portable_loop", raise_compiler_error)
    with pytest.warns(RuntimeWarning, match="Numba .* LLVM is broken") as warned:
        actual = fit_and_predict(convert)
    assert len([w for w in warned if w.category is RuntimeWarning]) == 1
    # One attempt each for moments, both training tiers, prediction and scores.
    assert len(attempts) == 5
    for pair in zip(actual + fit_and_predict(convert), 2 * expected, strict=True):
        assert_same_bits(*pair)
    assert len(attempts) == 5


@pytest.mark.parametrize(
    "breaking_code",
    [
        "sys.modules['numba'] = None",
        "import numba; numba.core.dispatcher.Dispatcher.compile = None",
    ],
    ids=["import", "compile"],
)
def test_broken_numba_in_new_process(breaking_code):
    code = f"""
    {breaking_code}
    from perceptron_xp._engines import jit_runtime
    jit_runtime.RUNTIME.compile_seconds = 0
    with warnings.catch_warnings(record=True, action="always") as warned:
        model = Perceptron(standardize=True).fit([[3], [4]], [0, 1])
        print(model.predict([[3], [4]]), len(warned))
    try:
        Perceptron(engine="cpu").fit([[3], [4]], [0, 1])
    except (ImportError, TypeError):
        print("a named engine raises")
    """
    assert run_in_subprocess(code, PRELUDE).splitlines() == [
        "[0 1] 1",
        "a named engine raises",
    ]


@pytest.fixture
def fake_gpu(monkeypatch):
    """Treat NumPy arrays as GPU arrays, whose kernels fail after some calls."""
    fake_gpu = SimpleNamespace(calls=[], n_successful_calls=0)

    def wrap_kernel(name, wrapped):
        def call_kernel(*args):
            fake_gpu.calls.append(name)
            if len(fake_gpu.calls) > fake_gpu.n_successful_calls:
                raise base.KernelError("ptxas crashed")
            return wrapped(*args)

        return call_kernel

    def create_trainer(*args):
        wrapped = PortableEngine().create_trainer(*args)
        run_one_epoch = wrap_kernel(
            "train", lambda _, *rest: wrapped.run_epochs(1, *rest)
        )
        return SimpleNamespace(run_epochs=run_one_epoch, get_state=wrapped.get_state)

    for name in "accumulate_moments", "predict", "compute_scores":
        monkeypatch.setattr(
            cuda, name, wrap_kernel(name, getattr(PortableEngine(), name))
        )
    monkeypatch.setattr(cuda, "create_trainer", create_trainer)
    monkeypatch.setattr(cuda, "get_unsupported_reason", lambda *_: None)
    monkeypatch.setattr(_engines, "is_on_cpu", lambda X: False, raising=False)  # shim
    monkeypatch.setattr(dispatch, "is_on_cpu", lambda X: False)
    monkeypatch.setattr(dispatch, "is_in_host_memory", lambda X: False)
    return fake_gpu


@pytest.mark.parametrize(
    ("n_successful_calls", "failing_method"),
    [
        (0, "accumulate_moments"),
        (1, "train"),
        (2, "train"),
        (4, "predict"),
        (5, "compute_scores"),
    ],
)
def test_triton_failure_falls_back_with_one_warning(
    fake_gpu, monkeypatch, n_successful_calls, failing_method
):
    monkeypatch.setattr(cuda, "is_host_faster", lambda *_: False)
    fake_gpu.n_successful_calls, expected = (
        n_successful_calls,
        fit_and_predict(np.asarray, "portable"),
    )
    with pytest.warns(RuntimeWarning, match="Triton .* ptxas crashed") as warned:
        actual = fit_and_predict(np.asarray)
    assert len([w for w in warned if w.category is RuntimeWarning]) == 1
    for pair in zip(actual + fit_and_predict(np.asarray), 2 * expected, strict=True):
        assert_same_bits(*pair)
    assert fake_gpu.calls[n_successful_calls:] == [failing_method]
    with pytest.raises(base.KernelError):
        fit_and_predict(np.asarray, "cuda")


@pytest.mark.parametrize(
    "backend", [b for b in get_selected_backends() if b.engine == "cuda"], ids=str
)
def test_triton_compile_error_becomes_kernel_error(backend, monkeypatch):
    from perceptron_xp._engines.cuda import launcher

    monkeypatch.setattr(launcher, "IS_INTERPRETED", False)
    monkeypatch.setattr(launcher, "_compile_cached", lambda *_: 1 / 0)
    with pytest.raises(base.KernelError, match="division by zero"):
        launcher._create_launch_function(None, None, ())


def test_triton_import_error_becomes_kernel_error(monkeypatch):
    monkeypatch.setattr(
        cuda, "_import_kernel_module", cuda._import_kernel_module.__wrapped__
    )
    monkeypatch.setitem(sys.modules, f"{cuda.__name__}.prediction", None)
    with pytest.raises(base.KernelError, match="can't load the kernels"):
        cuda.predict(X, None)


@pytest.mark.parametrize("option", ["probability", "early_stopping"])
def test_small_fit_on_gpu_launches_no_kernel(fake_gpu, option):
    model = MarginPerceptron(**{option: True}).fit(X, y)
    assert (model.engine_, model.engine, fake_gpu.calls) == ("cpu", "auto", [])


@pytest.mark.parametrize("name", dispatch.ENGINE_NAMES)
def test_named_policy_resolves_to_itself(fake_gpu, name):
    policy = EnginePolicy(name)
    resolved = policy.resolve_for_training(X, X.dtype, UpdateRule(), Workload(3, 10))
    assert resolved == (name, policy)


def test_policy_stays_on_host_after_training_on_host_copy(fake_gpu):
    auto, workload = EnginePolicy(), Workload(3, 10)
    name, policy = auto.resolve_for_training(X, X.dtype, UpdateRule(), workload)
    assert (name, policy) == ("cpu", EnginePolicy(host_only=True))
    assert isinstance(auto.select_engine(X, X.dtype), dispatch.CudaWithFallback)
    assert policy.select_engine(X, X.dtype).on_host


def test_policy_for_host_arrays_replaces_only_cuda():
    assert EnginePolicy("cuda").for_host_arrays() == EnginePolicy()
    for policy in EnginePolicy(), EnginePolicy(host_only=True), EnginePolicy("cpu"):
        assert policy.for_host_arrays() == policy


def test_unknown_engine_name_raises():
    with pytest.raises(ValueError, match=r"engine must be 'auto' or .* 'gpu'"):
        EnginePolicy("gpu").select_engine(X, X.dtype)


@pytest.mark.parametrize(
    ("is_terminal", "delay", "n_notices"), [(True, 0, 1), (True, 600, 0), (False, 0, 0)]
)
def test_slow_compilation_is_announced_on_terminal(
    monkeypatch, runtime, is_terminal, delay, n_notices
):
    def compile_slowly():
        with jit_runtime.announce_compilation():
            while n_notices and not stderr.getvalue():
                time.sleep(0.01)
            time.sleep(0.05)

    stderr, n_threads = io.StringIO(), threading.active_count()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(jit_runtime, "_NOTICE_DELAY_SECONDS", delay)
    runtime.load_tier(Tier(compile_slowly, 1))
    assert stderr.getvalue().count("is compiling") == n_notices
    assert threading.active_count() == n_threads
