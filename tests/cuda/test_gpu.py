"""Tests that need a real GPU."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module

import numpy as np
import pytest

from perceptron_xp import Perceptron, SignPerceptron
from perceptron_xp._engines.cuda import training
from perceptron_xp._utils.array_api import get_array_context, get_dtype_name, to_host

from ..cases import assert_same_bits, ignore_convergence_warnings, make_features
from .helpers import assert_matches_cpu, assert_same_training, make_clusters

pytestmark = ignore_convergence_warnings

INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture
def library(gpu):
    return import_module(gpu.library)


def use_new_stream(library):
    """Return a context with a stream that doesn't synchronize with the default one."""
    if library.__name__ == "torch":
        return library.cuda.stream(library.cuda.Stream())
    return library.cuda.Stream(non_blocking=True)


@contextmanager
def limit_memory(library, extra_bytes):
    """Limit the library's allocator to `extra_bytes` more GPU memory."""
    if library.__name__ == "torch":
        cuda = library.cuda
        cuda.empty_cache()
        fraction = (cuda.memory_reserved() + extra_bytes) / cuda.mem_get_info()[1]
        set_limit = cuda.set_per_process_memory_fraction
        limit, no_limit = fraction, 1.0
    else:
        pool = library.get_default_memory_pool()
        pool.free_all_blocks()
        set_limit = pool.set_limit
        limit, no_limit = pool.total_bytes() + extra_bytes, 0
    set_limit(limit)
    try:
        yield
    finally:
        set_limit(no_limit)


def run_python(code, *arguments, **environment):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | environment, text=True)


def test_auto_selects_cuda_and_results_stay_on_the_gpu(gpu):
    X, y = map(gpu.to_array, make_clusters(500, 8, 3, noise=0.1))
    model = Perceptron(3).fit(X, y).partial_fit(X, y)
    assert model.engine_ == "cuda"
    for result in (model.predict(X), model.decision_function(X), model.weights_):
        assert get_array_context(result) == get_array_context(X)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n_classes", [2, 10, 26, 100])
@pytest.mark.parametrize("distribution", ["gaussian", "tenths", "binary", "mixed"])
def test_many_blocks_with_every_option(gpu, distribution, n_classes, dtype):
    rng = np.random.default_rng(n_classes)
    X, y = (
        make_features(rng, distribution, 5000, 36, dtype),
        rng.integers(0, n_classes, 5000),
    )
    assert_matches_cpu(gpu.to_array(X), y, max_iter=4)
    weights = rng.choice([0, 0.1, 1, 2.5], len(y))
    options = {"shuffle": True, "average": True, "random_state": 0}
    assert_matches_cpu(
        gpu.to_array(X), y, weights, max_iter=3, fit_intercept=False, **options
    )


@pytest.mark.parametrize("sampling", ["cyclic", "shuffle", "random"])
@pytest.mark.parametrize(("n_rows", "n_epochs"), [(150, 300), (3000, 5)])
def test_sign_perceptron_and_loss_curve(gpu, sampling, n_rows, n_epochs):
    X, y = make_clusters(n_rows, 20, 2, noise=0.2)
    options = {"sampling": sampling, "record_loss": True, "random_state": 0}
    actual, expected = assert_matches_cpu(
        gpu.to_array(X), y, estimator_class=SignPerceptron, max_iter=n_epochs, **options
    )
    assert_same_bits(actual.loss_curve_, expected.loss_curve_)


@pytest.mark.parametrize(
    ("n_rows", "n_features", "n_classes"), [(9000, 64, 5000), (300, 70_001, 5)]
)
def test_thousands_of_classes_or_features(gpu, n_rows, n_features, n_classes):
    X, y = make_clusters(n_rows, n_features, n_classes, noise=0.3, dtype=np.float32)
    assert_matches_cpu(gpu.to_array(X), y, max_iter=2)


@pytest.mark.parametrize("dtype", ["bool", "float16", *INTEGER_DTYPES])
def test_every_dtype(gpu, dtype):
    X, y = make_clusters(1500, 16, 5, noise=0.1)
    X = np.maximum(X, 0) if dtype[0] in "bu" else X
    assert_matches_cpu(gpu.to_array((5 * X).astype(dtype)), y, max_iter=2)


def test_library_specific_views(gpu, library):
    X, y = make_clusters(1500, 16, 5, noise=0.1, dtype=np.float32)
    X = gpu.to_array(X)
    if gpu.library == "torch":
        views = [
            X.bfloat16(),
            library.complex(X, X).conj().imag,
            X[:1].expand(1500, 16),
        ]
    else:
        views = [X[::-1], X[:, ::-1], library.broadcast_to(X[:1], X.shape)]
    for view in views:
        assert_matches_cpu(view, y, max_iter=2)


def test_later_input_is_cast_to_the_models_dtype(gpu):
    X, y = make_clusters(1500, 16, 5, noise=0.1)
    actual, expected = assert_matches_cpu(
        gpu.to_array(X.astype(np.float32)), y, max_iter=1
    )
    X_device = gpu.to_array(X)
    assert_same_training(actual.partial_fit(X_device, y), expected.partial_fit(X, y))
    assert get_dtype_name(actual.weights_) == "float32"
    assert_same_bits(actual.decision_function(X_device), expected.decision_function(X))


def test_more_than_two_to_the_31_elements(gpu):
    """Only the last rows have a sample weight, and their offsets exceed 32 bits."""
    tail, y = make_clusters(3000, 1024, 4, noise=0.2)
    tail, n_rows = np.clip(8 * tail, -100, 100).astype(np.int8), 2**21 + 3000
    context = get_array_context(gpu.to_array(tail))
    X = context.xp.zeros((n_rows, 1024), dtype=context.xp.int8, device=context.device)
    X[-len(y) :] = gpu.to_array(tail)
    padding = (n_rows - len(y), 0)
    actual = Perceptron(2).fit(X, np.pad(y, padding), np.pad(np.ones(len(y)), padding))
    expected = Perceptron(2).fit(tail, y)
    assert_same_training(actual, expected)
    assert_same_bits(actual.predict(X)[-len(y) :], expected.predict(tail))
    scores = actual.decision_function(X)[-len(y) :]
    assert_same_bits(scores, expected.decision_function(tail))


def test_work_is_ordered_with_the_current_stream(gpu, library):
    X, y = make_clusters(3000, 16, 5, noise=0.1)
    expected = Perceptron(2).fit(X, y)
    # Compile the kernels first, so that compilation doesn't hide a race.
    Perceptron(2).fit(gpu.to_array(X), y).predict(gpu.to_array(X))
    with use_new_stream(library):
        source, busy_work = gpu.to_array(X), gpu.to_array(np.ones(2**24))

        def make_delayed_copy():
            """Return a copy of X that holds NaN until a long queue of work has run."""
            delayed = source * np.nan
            for _ in range(500):
                busy_work[...] += 1
            delayed[...] = source
            return delayed

        actual = Perceptron(2).fit(make_delayed_copy(), y)
        assert_same_training(actual, expected)
        actual.predict(source)
        assert_same_bits(actual.predict(make_delayed_copy()), expected.predict(X))


def test_threads_share_the_gpu(gpu, library):
    X, y = make_clusters(20_000, 16, 5, noise=0.2)

    def fit_on_new_stream(_):
        with use_new_stream(library):
            return Perceptron(3).fit(gpu.to_array(X), y)

    with ThreadPoolExecutor(6) as pool:
        for actual in pool.map(fit_on_new_stream, range(12)):
            assert_same_training(actual, Perceptron(3).fit(X, y))


def test_tf32_settings_change_nothing(gpu, tmp_path):
    X = make_features(np.random.default_rng(0), "tenths", 3000, 64, np.float32)
    np.save(tmp_path / "X.npy", X)
    code = """
import sys, numpy as np, torch
from perceptron_xp import Perceptron
from tests.backends import Backend
torch.set_float32_matmul_precision("medium")
X = Backend(sys.argv[1], "cuda").to_array(np.load(sys.argv[2]))
with torch.autocast("cuda"):
    model = Perceptron(2, engine="cuda").fit(X, np.arange(len(X)) % 7)
    print(model.engine_, model.weights_.tolist(), model.predict(X).tolist())
"""
    environment = {"CUPY_TF32": "1", "TRITON_F32_DEFAULT": "tf32"}
    output = run_python(code, gpu.variant, tmp_path / "X.npy", **environment)
    model = Perceptron(2).fit(X, np.arange(len(X)) % 7)
    assert output == f"cuda {model.weights_.tolist()} {model.predict(X).tolist()}\n"


def test_out_of_memory_leaves_the_model_unchanged(gpu, library):
    X, y = make_clusters(30_000, 512, 5, noise=0.1)
    X_device, expected = gpu.to_array(X), Perceptron(2, warm_start=True).fit(X, y)
    model = Perceptron(2, warm_start=True).fit(X_device, y)
    # Allocators cache freed memory per stream, so a new stream has none to reuse.
    with (
        use_new_stream(library),
        limit_memory(library, 2**22),
        pytest.raises(Exception, match=r"(?i)out of memory"),
    ):
        model.fit(X_device, y)
    assert_same_training(model, expected)
    assert_same_training(model.fit(X_device, y), expected.fit(X, y))


@pytest.mark.parametrize("n_features", [16, 512])
def test_memory_stays_within_the_documented_limits(gpu, library, n_features):
    X, y = make_clusters(100_000, n_features, 5, noise=0.1, dtype=np.float32)
    X_device, allocator_slack = gpu.to_array(X), 24 * 2**20
    with limit_memory(library, X.nbytes + training.WORKSPACE_BYTES + allocator_slack):
        model = Perceptron(2).fit(X_device, y)
    with limit_memory(library, allocator_slack):
        predictions = model.predict(X_device)
    assert_same_bits(predictions, Perceptron(2).fit(X, y).predict(X))


@pytest.mark.parametrize("shuffle", [False, True])
def test_host_synchronizes_at_most_once_per_epoch(gpu, shuffle):
    """The profiler sees every CUDA call in the process, whichever library makes it."""
    import torch

    X, y = make_clusters(40_000, 16, 5, noise=0.1)
    X = gpu.to_array(X)

    def count_synchronizations(n_epochs):
        model = Perceptron(n_epochs, shuffle=shuffle, random_state=0)
        activities = [torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=activities, acc_events=True) as profile:
            model.fit(X, y)
        names = [event.name for event in profile.events()]
        assert "scan_block_kernel" in names
        return sum("Synchronize" in name or name == "cudaMemcpy" for name in names)

    count_synchronizations(1)
    assert 0 < count_synchronizations(9) - count_synchronizations(1) <= 8


def test_pickle_loads_without_a_gpu(gpu, tmp_path):
    X, y = make_clusters(500, 8, 3, noise=0.1)
    model = Perceptron(3).fit(gpu.to_array(X), gpu.to_array(y))
    expected = to_host(model.predict(gpu.to_array(X))).tolist()
    (tmp_path / "model").write_bytes(pickle.dumps((model, X)))
    code = """
import pickle, sys
model, X = pickle.load(open(sys.argv[1], "rb"))
print(model.predict(X).tolist(), {"torch", "cupy", "triton"} & set(sys.modules))
"""
    output = run_python(code, tmp_path / "model", CUDA_VISIBLE_DEVICES="")
    assert output == f"{expected} set()\n"


@pytest.mark.parametrize(
    ("break_triton", "reason"),
    [
        ("sys.modules['triton'] = None", "Triton can't be imported"),
        ("os.environ.update(PATH='', CC='')", "needs a C compiler"),
    ],
)
def test_without_triton_the_cpu_gives_the_same_model(gpu, break_triton, reason):
    code = f"""
import os, sys
from perceptron_xp import Perceptron
from tests.backends import Backend
from tests.cuda.helpers import make_clusters
X, y = make_clusters(500, 8, 3, noise=0.1)
X = Backend(sys.argv[1], "cuda").to_array(X)
{break_triton}
model = Perceptron(3).fit(X, y)
labels = model.predict(X)
print(model.engine_, type(labels) is type(X), model.weights_.tolist(), labels.tolist())
try:
    Perceptron(engine="cuda").fit(X, y)
except ValueError as error:
    print(error)
"""
    result, error = run_python(code, gpu.variant).splitlines()
    X, y = make_clusters(500, 8, 3, noise=0.1)
    model = Perceptron(3).fit(X, y)
    assert result == f"cpu True {model.weights_.tolist()} {model.predict(X).tolist()}"
    assert reason in error
