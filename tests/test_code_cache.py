"""First calls, and Numba's disk cache when it is empty, corrupt or unwritable."""

import shutil
from pathlib import Path

import pytest

import perceptron_xp

from .cases import ignore_convergence_warnings
from .processes import PRELUDE, run_in_subprocess

pytestmark = ignore_convergence_warnings

# The moments kernel is the fastest to compile. This prints its row count.
MOMENTS_SCRIPT = """
from perceptron_xp._core.moments import COUNT, MOMENT_FIELDS
from perceptron_xp._engines import cpu
sums = np.zeros((len(MOMENT_FIELDS), 1))
cpu.accumulate_moments(np.array([[3.0], [5.0]]), None, np.dtype(float), sums)
print(sums[COUNT, 0])
"""
EXPECTED_ROW_COUNT = "2.0"


def run_with_cache(code, cache_directory):
    return run_in_subprocess(code, PRELUDE, NUMBA_CACHE_DIR=str(cache_directory))


def list_cache_files(cache_directory):
    return sorted(cache_directory.rglob("*.nb?"))


def test_small_calls_do_not_import_numba(tmp_path):
    code = """
    from scipy.sparse import csr_array
    from sklearn import datasets
    from perceptron_xp import MarginPerceptron
    from perceptron_xp._engines import dispatch
    dispatch.time = type("Frozen", (), {"monotonic": float})  # machine-independent
    for name in "iris", "wine", "digits":
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        for rows in X, np.asfortranarray(X, np.float32), csr_array(X[::20]):
            model = MarginPerceptron().fit(rows, y[:: 1 if rows.size == X.size else 20])
            model.predict(rows), model.decision_function(rows)
    print(model.engine_, "numba" in sys.modules)
    """
    assert run_with_cache(code, tmp_path) == "cpu False"


def test_one_compiled_loop_handles_every_dtype_layout_and_option(tmp_path):
    code = """
    from perceptron_xp import MarginPerceptron, SignPerceptron
    from perceptron_xp._engines import dispatch, jit_runtime
    dispatch.time = type("Frozen", (), {"monotonic": float})
    X, y = make_linear_dataset(30_000, 10, 3, noise=0.2)
    MarginPerceptron().fit(X, y).predict(X)
    # The remaining fits must use the compiled loop.
    jit_runtime.RUNTIME.plain_tier.engine.create_trainer = None
    Perceptron(2, shuffle=True).fit(np.asfortranarray(X, np.float32), y)
    SignPerceptron(2, record_loss=True).fit(X.astype(np.int8), y == 0)
    """
    run_with_cache(code, tmp_path)
    kernels = [
        file.name.partition("-")[0].rpartition("_")[0]
        for file in list_cache_files(tmp_path)
    ]
    assert kernels == ["loops.scan_block"] * 2  # the index file and the data file


def test_cached_kernel_is_loaded_immediately_if_numba_is_imported(tmp_path):
    code = """
    import numba
    from perceptron_xp._engines import jit_runtime
    Perceptron(0, standardize=True).fit([[3], [4]], [0, 1])
    key = jit_runtime.KernelKey("accumulate_moments", np.dtype(float), False)
    print(jit_runtime.RUNTIME.get_tuned_tier(key).engine is not None)
    """
    assert run_with_cache(code, tmp_path) == "False"
    assert not list_cache_files(tmp_path)
    assert run_with_cache(MOMENTS_SCRIPT, tmp_path) == EXPECTED_ROW_COUNT
    assert run_with_cache(code, tmp_path) == "True"


def test_compile_kernels_covers_every_call():
    """This uses the suite's disk cache, as an empty one takes a minute to fill."""
    code = """
    from itertools import product
    from scipy.sparse import csc_array
    from perceptron_xp import MarginPerceptron, compile_kernels
    from perceptron_xp._engines import numba_cache, jit_runtime
    compile_kernels()
    numba_cache.compile_kernel = jit_runtime.RUNTIME.plain_tier.engine = None
    warnings.simplefilter("error")
    forms = np.asarray, np.asfortranarray, csc_array
    for dtype, convert, k in product(("f4", "f8", "i2"), forms, (2, 40)):
        X, y = make_linear_dataset(400, 40, k)
        X = convert((9 * X).astype(dtype))
        model = MarginPerceptron(2, probability=True, shuffle=True).fit(X, y)
        model.predict(X), model.predict_proba(X[:1])
        MarginPerceptron(1, engine="portable", standardize=False, margin=0).fit(X, y)
    print("done")
    """
    assert run_in_subprocess(code, PRELUDE) == "done"


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_corrupt_cache_file_is_replaced(tmp_path, suffix):
    assert run_with_cache(MOMENTS_SCRIPT, tmp_path) == EXPECTED_ROW_COUNT
    sizes = {file: file.stat().st_size for file in tmp_path.rglob(f"*{suffix}")}
    assert sizes
    for file, size in sizes.items():
        file.write_bytes(file.read_bytes()[: 0 if suffix == ".nbi" else size // 2])
    for _ in range(2):
        assert run_with_cache(MOMENTS_SCRIPT, tmp_path) == EXPECTED_ROW_COUNT
    assert all(file.stat().st_size > 0.9 * size for file, size in sizes.items())


def test_cache_write_failure_is_ignored(tmp_path):
    disk_full_script = """
def raise_error(*args):
    raise OSError(28, "No space left on device")
os.replace = raise_error
"""
    assert (
        run_with_cache(disk_full_script + MOMENTS_SCRIPT, tmp_path)
        == EXPECTED_ROW_COUNT
    )


def test_kernels_compile_without_writable_cache_directory():
    code = f"""
    import tempfile
    def raise_error(*args, **kwargs):
        raise PermissionError("read-only file system")
    tempfile.TemporaryFile = raise_error  # Numba's test of a directory
    import numba
    try:
        numba.njit(cache=True)(make_linear_dataset)
    except RuntimeError:
        exec({MOMENTS_SCRIPT!r})
    """
    assert run_in_subprocess(code, PRELUDE) == EXPECTED_ROW_COUNT


def test_engines_run_with_jit_disabled():
    code = """
    for engine in "auto", "textbook":
        model = Perceptron(engine=engine).fit([[3], [4]], [0, 1])
        print(model.predict([[3], [4]]), model.engine_)
    """
    lines = run_in_subprocess(code, PRELUDE, NUMBA_DISABLE_JIT="1").splitlines()
    assert lines == [f"[0 1] {engine}" for engine in ("portable", "textbook")]


def test_cache_key_depends_only_on_kernel_source_files(tmp_path):
    package = tmp_path / "perceptron_xp"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(perceptron_xp.__file__).parent, package, ignore=ignored)
    code = f"""
    import sys
    from pathlib import Path
    sys.path.insert(0, {str(tmp_path)!r})
    from perceptron_xp._engines import numba_cache
    from perceptron_xp._engines.cpu.dense.dense_trainer import _train_on_tiles
    from perceptron_xp._engines.portable.loops import scan_block
    def get_kernel_names():
        numba_cache._compute_build_fingerprint.cache_clear()
        numba_cache._create_dispatcher.cache_clear()
        kernels = _train_on_tiles, scan_block
        return [numba_cache._create_dispatcher(k, ()).__qualname__ for k in kernels]
    package = Path({str(package)!r})
    for file in package.rglob("*.py"):
        before = get_kernel_names()
        file.write_bytes(file.read_bytes() + b"# changed")
        after = get_kernel_names()
        for engine, old, new in zip(("cpu", "portable"), before, after):
            if old != new:
                print(engine, file.relative_to(package).as_posix())
    """
    cpu_files = [
        file.relative_to(package) for file in package.glob("_engines/cpu/**/*.py")
    ]
    core_modules = ("error_bounds", "sparse_weights", "update_rule", "moments")
    assert set(run_in_subprocess(code, "").splitlines()) == {
        *(f"cpu {file.as_posix()}" for file in cpu_files),
        *(f"cpu _core/{name}.py" for name in core_modules),
        *(f"{engine} _engines/numba_cache.py" for engine in ("cpu", "portable")),
        *(
            f"portable _engines/portable/{name}.py"
            for name in ("loops", "compiled_loops")
        ),
    }


def test_source_pattern_without_match_raises(monkeypatch):
    from perceptron_xp._engines import numba_cache

    monkeypatch.setitem(numba_cache._SOURCES, "cpu", ("numba_cache.py", "missing.py"))
    with pytest.raises(FileNotFoundError, match=r"'missing\.py'"):
        numba_cache._compute_build_fingerprint.__wrapped__("cpu")
