"""Modules import only lower layers, and heavy libraries are imported lazily."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import perceptron_xp

LAYERS = [
    "_utils _parameters",
    "_config",
    "_core",
    "_preprocessing",
    "_engines",
    "_fitted_model",
    "_export _inference",
    "_fitting",
    "_dask _serialization",
    "_estimators",
    "distributed plot",
    "cli",
    "__main__",
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
HEAVY_LIBRARIES = {
    "sklearn",
    "scipy",
    "numba",
    "onnx",
    "torch",
    "cupy",
    "jax",
    "triton",
    "dask",
    "matplotlib",
    "narwhals",
    "polars",
}


def iter_imported_components(file, package):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                top, component, *_ = f"{module}.{alias.name}".split(".")
                if top == "perceptron_xp" and component != "__version__":
                    yield component


def test_modules_import_only_lower_layers():
    root = Path(perceptron_xp.__file__).parent
    for file in set(root.rglob("*.py")) - {root / "__init__.py"}:
        path = file.relative_to(root.parent).with_suffix("").parts
        for component in set(iter_imported_components(file, ".".join(path[:-1]))) - {
            path[1]
        }:
            assert LEVELS[component] < LEVELS[path[1]], f"{file} imports {component}"


def get_heavy_imports(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    return HEAVY_LIBRARIES & set(
        subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )


def test_package_import_loads_no_heavy_library():
    assert not get_heavy_imports("import perceptron_xp")


def test_training_below_the_estimators_needs_no_scikit_learn():
    code = (
        "from perceptron_xp._config import MulticlassParameters, create_config\n"
        "from perceptron_xp._engines import EnginePolicy\n"
        "from perceptron_xp._fitting import fit_model\n"
        "from perceptron_xp._fitting.dataset import MemorySource\n"
        "from perceptron_xp._inference import count_correct\n"
        "X, y, config = [[0], [1]], [0, 1], create_config(MulticlassParameters())\n"
        "predictor = fit_model(MemorySource(X, y, None), config).predictor\n"
        "assert count_correct(predictor, X, y, None, EnginePolicy('auto')) == (2, 2)"
    )
    assert get_heavy_imports(code) <= {"numba", "scipy"}
