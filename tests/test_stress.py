"""The cpu engine under threads, fork, KeyboardInterrupt and other CPU targets."""

import os
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest

from benchmarks.workloads import make_linear_dataset
from perceptron_xp import Perceptron
from perceptron_xp._engines import base
from perceptron_xp._engines.cpu import kernel_trainer
from perceptron_xp._engines.cpu.dense import dense_trainer

from . import fuzz
from .cases import (
    assert_same_bits,
    assert_same_model,
    ignore_convergence_warnings,
    make_noisy_dataset,
)
from .processes import requires_linux, run_in_subprocess

pytestmark = ignore_convergence_warnings


@pytest.fixture(scope="module")
def large_dataset():
    """A data set large enough for the engine to use several threads."""
    return make_linear_dataset(30_000, 200, 20, noise=0.05)


def fit_and_predict(X, y):
    model = Perceptron(3, average=True, engine="cpu").fit(X, y)
    return model, model.predict(X)


def test_threads_and_joblib_give_identical_results(large_dataset, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        expected, expected_labels = fit_and_predict(*large_dataset)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: fit_and_predict(*large_dataset), range(6)))
        concurrent_labels = list(
            pool.map(expected.predict, np.split(large_dataset[0], 300))
        )
    assert_same_bits(np.concatenate(concurrent_labels), expected_labels)
    results += joblib.Parallel(2)(
        joblib.delayed(fit_and_predict)(*large_dataset) for _ in "ab"
    )
    for model, predicted in results:
        assert_same_model(model, expected)
        assert_same_bits(predicted, expected_labels)


@requires_linux
def test_forked_child_can_fit_after_threaded_fit():
    code = """
    X, y = make_linear_dataset(30_000, 200, 20, noise=0.05)
    def fit_model():
        return Perceptron(3, engine="cpu").fit(X, y).decision_function(X)
    expected = fit_model()
    if not os.fork():
        os._exit(int(not np.array_equal(fit_model(), expected)))
    print(os.wait()[1])
    """
    assert run_in_subprocess(code) == "0"


def test_fit_works_after_the_main_thread_exits():
    code = """
    import threading
    X, y = make_linear_dataset(30_000, 200, 20, noise=0.05)
    def fit_model():
        threading.main_thread().join()
        print(np.array_equal(model.fit(X, y).predict(X), expected))
    model = Perceptron(3, engine="cpu")
    expected = model.fit(X, y).predict(X)
    threading.Thread(target=fit_model).start()
    """
    assert run_in_subprocess(code) == "True"


@requires_linux
def test_thread_count_respects_affinity_and_omp_num_threads():
    code = """
    from perceptron_xp._utils.parallel import get_thread_count
    os.cpu_count, os.sched_getaffinity = lambda: 8, lambda _: {0, 1, 4, 5}
    exists = os.path.exists
    os.path.exists = lambda path: "cgroup" not in str(path) and exists(path)
    for os.environ["OMP_NUM_THREADS"] in "", "1", "3,1", "64", "0":
        print(get_thread_count())
    """
    assert run_in_subprocess(code).split() == ["4", "1", "3", "4", "1"]


@requires_linux
def test_cgroup_quota_limits_the_thread_count():
    code = """
    import builtins, io
    from perceptron_xp._utils.parallel import get_thread_count
    quota, exists, real_open = "/sys/fs/cgroup/cpu.max", os.path.exists, open
    os.cpu_count, os.sched_getaffinity = lambda: 8, lambda _: set(range(8))
    os.path.exists = lambda path: path == quota or exists(path)
    builtins.open = lambda path, *args, **kw: (
        io.StringIO("300000 100000") if path == quota else real_open(path, *args, **kw)
    )
    print(get_thread_count())
    """
    assert run_in_subprocess(code, OMP_NUM_THREADS="") == "3"


@requires_linux
@pytest.mark.parametrize("shape", [(50, 3, 3), (30_000, 200, 20)])
def test_keyboard_interrupt_stops_fit_and_leaves_the_model_unchanged(shape):
    code = f"""
    import signal, threading
    X, y = make_linear_dataset(*{shape}, noise=0.5)
    model = Perceptron(1, warm_start=True, engine="cpu").fit(X, y)
    before = model.weights_.copy()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        model.set_params(max_iter=10**15).fit(X, y)
    except KeyboardInterrupt:
        print(np.array_equal(model.weights_, before), threading.active_count())
    """
    assert run_in_subprocess(code) == "True 1"


def test_kernel_call_length_does_not_change_the_model(monkeypatch):
    X, y = make_noisy_dataset(100)
    options = {"average": True, "shuffle": True, "random_state": 0}
    expected = [Perceptron(9, **o, engine="cpu").fit(X, y) for o in ({}, options)]
    monkeypatch.setattr(dense_trainer, "_OPERATIONS_PER_CALL", 1)
    for module in (base, kernel_trainer):
        monkeypatch.setattr(module, "SECONDS_PER_RUN", 0)
    for model in expected:
        assert_same_model(Perceptron(**model.get_params()).fit(X, y), model)


def test_random_cases_match_the_reference():
    assert {"margin", "standardize", "sparse", "batches"} <= fuzz.main(150).keys()


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(9660117, id="averaged_weights_much_larger_than_step"),
        pytest.param(9725065, id="squared_norm_on_text_threshold"),
    ],
)
def test_fuzz_regression_seed(seed):
    assert "standardize" in fuzz.main(1, seed)


@pytest.mark.long
def test_random_cases_with_bounds_checks():
    code = "from tests import fuzz; fuzz.main(3000)"
    assert (
        run_in_subprocess(code, NUMBA_BOUNDSCHECK="1")
        == "3000 cases equal the reference."
    )


def test_bounds_checks_cover_vector_loads():
    code = """
    import numba
    from perceptron_xp._engines.cpu.simd.vector import load_vector, reduce_sum_pairwise
    sum_vector = numba.njit(lambda x, j: reduce_sum_pairwise(load_vector(x, (j,))))
    print(sum_vector(np.ones(20), 4))
    try:
        sum_vector(np.ones(20), 5)
    except IndexError:
        print("raised")
    """
    assert run_in_subprocess(code, NUMBA_BOUNDSCHECK="1").split() == ["16.0", "raised"]


@pytest.mark.long
@pytest.mark.skipif(os.uname().machine != "x86_64", reason="AVX2 is an x86 feature")
def test_random_cases_compiled_for_avx2():
    code = """
    from perceptron_xp._engines.cpu.dense.intrinsics import MAX_GROUP_COLUMNS
    from tests import fuzz
    print(MAX_GROUP_COLUMNS), fuzz.main(3000)
    """
    target = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi,+bmi2",
    }
    assert run_in_subprocess(code, **target) == "6\n3000 cases equal the reference."


@requires_linux
def test_kernels_never_read_outside_x():
    """X is adjacent to unreadable guard pages."""
    code = """
    import ctypes, mmap
    from functools import partial
    Perceptron = partial(Perceptron, engine="cpu")
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 6 * page), np.uint8)
    for start in (0, 5 * page):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
    readable, rng = memory[page : 5 * page], np.random.default_rng(0)
    for dtype in (np.float64, np.uint8):
        elements = readable.view(dtype)
        elements[:] = rng.integers(0, 9, len(elements))
        for n, d in [(2, 1), (3, 3), (15, 16), (16, 17), (17, 31), (33, 32), (35, 47)]:
            for data in (elements[: n * d], elements[-n * d :]):
                rows, y = data.reshape(n, d), np.arange(n) % 3
                for X in (rows, rows[::-1, ::-1], data.reshape(d, n).T):
                    scores = [
                        Perceptron(3).fit(Z, y).decision_function(Z).tolist()
                        + Perceptron(1).fit(Z, y).predict(Z).tolist()
                        for Z in (X, X.copy())
                    ]
                    assert scores[0] == scores[1]
    print("done")
    """
    assert run_in_subprocess(code) == "done"
