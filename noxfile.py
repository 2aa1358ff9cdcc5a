"""`nox` runs the quick checks, and `nox -t long` the rest. `nox --list` shows all."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import nox

# uv, from `pip install "nox[uv]"`, installs PyTorch minutes faster than pip does.
nox.options.default_venv_backend = "uv|venv"
ROOT = Path(__file__).parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
MINIMUM_PYTHON = PROJECT["requires-python"].removeprefix(">=")

MYPY_REQUIREMENT = "mypy~=2.5"
TEST_REQUIREMENTS = ["-e", ".[plot]", "pandas", "pytest", "pytest-xdist"]
# The peers with a marker have no wheels for Python 3.15. See tests/peers.py.
PEER_REQUIREMENTS = [
    "lightgbm",
    "mlpack; python_version < '3.15'",
    "onnxruntime; python_version < '3.15'",
    "river",
    "vowpalwabbit; python_version < '3.15'",
]
# Requirements by backend name, as defined in tests/backends.py.
CPU_BACKENDS = {
    "numpy": ["-e", ".[cli,onnx]", "pyarrow", "skops", *PEER_REQUIREMENTS],
    "torch": ["-e", ".[onnx]", "safetensors", "torch"],
    "jax": ["jax"],
    "array-api-strict": ["array-api-strict"],
    "triton-interpreter": ["torch", "triton"],
    "dask": ["-e", ".[dask]", "pyarrow"],
}
GPU_BACKENDS = {"torch-cuda": ["-e", ".[torch-cuda]"], "cupy": ["-e", ".[cuda13]"]}
# A subset of the suite that exercises every dependency, for the `oldest` session.
MINIMUM_VERSION_TESTS = [
    "README.md",
    "tests/cli",
    "tests/export/test_onnx.py",
    "tests/formats/test_released.py",
    "tests/on_dask/test_alignment.py",
    "tests/on_dask/test_predict.py",
    "tests/test_backends.py",
    "tests/test_class_order.py",
    "tests/test_defaults.py",
    "tests/test_hidden_layer.py",
    "tests/test_labels.py",
    "tests/test_margin_perceptron.py",
    "tests/test_custom_update.py",
    "tests/test_plot.py",
    "tests/test_raw_tables.py",
    "tests/test_sparse_models.py",
    "tests/test_streams.py",
]


def has_gpu():
    executable = shutil.which("nvidia-smi")
    if executable is None:
        return False
    return subprocess.run([executable, "-L"], capture_output=True).returncode == 0


def install_backends(session, *backends):
    requirements = [
        requirement
        for name in backends
        for requirement in (CPU_BACKENDS | GPU_BACKENDS)[name]
    ]
    # Byte-compiling every installed module is slower than compiling on import.
    session.install("--no-compile", *TEST_REQUIREMENTS, *requirements)


def run_pytest(session, backends, *default_arguments):
    """Run two workers, which share compiled kernels through the code cache."""
    worker_options = "-n", "2", "--dist", "worksteal"
    # Without cached bytecode, each subprocess would recompile the modules it imports.
    env = {"PERCEPTRON_XP_BACKENDS": ",".join(backends), "PYTHONDONTWRITEBYTECODE": ""}
    arguments = session.posargs or default_arguments
    session.run("pytest", *worker_options, *arguments, env=env)


def get_minimum_pins(*extras):
    """Pin each dependency of the package and of `extras` to its lower bound."""
    groups = [PROJECT["optional-dependencies"][name] for name in extras]
    return [
        requirement.replace(">=", "==", 1)
        for group in (PROJECT["dependencies"], *groups)
        for requirement in group
    ]


def skip_unless_minimum_python(session):
    version = session.python or "{}.{}".format(*sys.version_info)
    if MINIMUM_PYTHON not in version:
        session.skip(
            f"the minimum dependency versions have no wheels for Python {version}; "
            f"run this session on Python {MINIMUM_PYTHON}"
        )


@nox.session
def lint(session):
    """Check the style of all code."""
    session.install("ruff~=0.17.9")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def tests(session):
    """Check the types, and test all backends that need no GPU, in one environment."""
    install_backends(session, *CPU_BACKENDS)
    if not session.posargs:
        session.install(MYPY_REQUIREMENT)
        session.run("mypy")
    run_pytest(session, CPU_BACKENDS)


@nox.session
@nox.parametrize("name", [nox.param(name, id=name) for name in GPU_BACKENDS])
def gpu(session, name):
    """Test one GPU backend."""
    if not has_gpu():
        session.skip(f"{name} needs an NVIDIA GPU, and nvidia-smi finds none")
    install_backends(session, name)
    run_pytest(session, [name], "--long", "-n", "0")


@nox.session(default=False)
def types(session):
    """Run only mypy, in strict mode."""
    install_backends(session, *CPU_BACKENDS)
    session.install(MYPY_REQUIREMENT)
    session.run("mypy")


@nox.session(default=False)
@nox.parametrize(
    "name",
    [
        nox.param(name, id=name, tags=["long"] if name == "numpy" else [])
        for name in CPU_BACKENDS
    ],
)
def backend(session, name):
    """Test one backend in isolation. Backend-independent tests run with numpy."""
    install_backends(session, name)
    run_pytest(session, [name])


@nox.session(default=False, tags=["long"])
def long_tests(session):
    """Run the long tests, such as fuzzing under bounds checks and for AVX2."""
    install_backends(session, *CPU_BACKENDS)
    run_pytest(session, CPU_BACKENDS, "--long", "-m", "long")


@nox.session(default=False, tags=["long"])
@nox.parametrize("version", [nox.param(v, id=v) for v in ("oldest", "newest")])
def triton(session, version):
    """Compile every GPU kernel ahead of time, on the minimum or the latest Triton."""
    requirement = "triton"
    if version == "oldest":
        skip_unless_minimum_python(session)
        pins = get_minimum_pins("torch-cuda")
        (requirement,) = [pin for pin in pins if pin.startswith("triton")]
    install_backends(session, "torch")
    session.install("--upgrade", requirement)
    run_pytest(
        session, ["triton-interpreter"], "--long", "tests/cuda/test_ptx.py", "-n", "0"
    )


@nox.session(default=False, tags=["long"])
def oldest(session):
    """Test the minimum dependency versions that pyproject.toml allows."""
    skip_unless_minimum_python(session)
    pins = get_minimum_pins("cli", "dask", "onnx", "plot")
    # The first releases of pandas and PyArrow with wheels for Python 3.14.
    pins += ["pandas==2.3.3", "pyarrow==22.0.0"]
    pins += ["onnxruntime"]  # which only runs the exported models
    session.install("--only-binary", ":all:", *pins, "pytest", "pytest-xdist")
    session.install("-e", ".")
    run_pytest(session, ["numpy", "dask"], *MINIMUM_VERSION_TESTS)


@nox.session(default=False, tags=["long"])
def docs(session):
    """Build the manual into build/manual. A warning is an error."""
    session.install("-e", ".[dask,plot]", "sphinx", "myst-parser", "furo")
    session.run("sphinx-build", "-W", "--keep-going", "-E", "docs", "build/manual")


@nox.session(default=False, tags=["long"], venv_backend="venv")
def package(session):
    """Install with pip from the wheel and from a git URL; run the README's examples."""
    working_directory = Path(session.create_tmp()).resolve()
    output_directory = working_directory / "dist"
    shutil.rmtree(output_directory, ignore_errors=True)
    session.install("build")
    session.run(
        "python", "-m", "build", "--wheel", "--outdir", output_directory, silent=True
    )
    (wheel,) = output_directory.glob("*.whl")
    import_check = "import perceptron_xp as p; assert 'site-packages' in p.__file__"
    session.chdir(working_directory)
    for source in (wheel, f"git+{ROOT.resolve().as_uri()}"):
        session.install("--no-compile", str(source))
        session.run("python", "-I", "-c", import_check)
        session.run("python", "-I", "-m", "doctest", ROOT / "README.md")
        session.run("python", "-m", "pip", "uninstall", "-qy", "perceptron-xp")
    # Install the `cli` extra last, so that the examples above run without any extra.
    session.install("--no-compile", f"{wheel}[cli]")
    training_file = ROOT / "examples" / "iris.csv"
    session.run("perceptron-xp", "-t", training_file, "--accurate", "-M", "iris.npz")


@nox.session(default=False)
def benchmarks(session):
    """Run `python -m benchmarks` with the peers installed, forwarding the arguments."""
    libraries = "dask-ml", "jax", "pandas", "pyarrow", "torch"
    session.install("-e", ".[cli,dask,plot]", *PEER_REQUIREMENTS, *libraries)
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session(default=False, tags=["long"])
def extras(session):
    """Check that each GPU extra resolves to wheels, without installing it."""
    for extra in ("cuda12", "cuda13", "torch-cuda"):
        requirements = PROJECT["optional-dependencies"][extra]
        session.install("--dry-run", "--only-binary", ":all:", *requirements)
