"""Test selection by backend and peer library, and the shared fixtures."""

import os
from pathlib import Path

import pytest

from tests.backends import SELECTED_BACKENDS, get_selected_backends
from tests.peers import SKIP_REASONS

os.environ.setdefault("MPLBACKEND", "agg")
if "triton-interpreter" in SELECTED_BACKENDS:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

ROOT = Path(__file__).parent
TRITON_BACKENDS = {"triton-interpreter", "torch-cuda", "cupy"}
# A path is collected if any of its backends is selected. A missing backend then fails.
REQUIRED_BACKENDS = {
    "docs/embeddings.md": {"torch"},
    "docs/jax.md": {"jax"},
    "docs/large-data.md": {"dask"},
    "perceptron_xp/_dask": {"dask"},
    "perceptron_xp/_engines/cuda": TRITON_BACKENDS,
    "perceptron_xp/cli": {"numpy"},
    "perceptron_xp/__main__.py": {"numpy"},
    "perceptron_xp/distributed.py": {"dask"},
    "perceptron_xp/_export/onnx_model.py": {"numpy"},
    "perceptron_xp/_export/torch_module.py": {"torch"},
    "tests/cli": {"numpy"},
    "tests/export/test_data_loader.py": {"torch"},
    "tests/export/test_onnx.py": {"numpy"},
    "tests/export/test_torch_module.py": {"torch"},
    "tests/cuda": TRITON_BACKENDS,
    "tests/on_dask": {"dask"},
    "tests/formats/test_pickles.py": {"numpy"},
    "tests/test_dataframes.py": {"numpy"},
    "tests/test_jax.py": {"jax"},
    "tests/test_mlpack.py": {"numpy"},
    "tests/test_raw_tables.py": {"numpy"},
    "tests/test_torch.py": {"torch", "torch-cuda", "triton-interpreter"},
}


def get_required_backends(path):
    for prefix, backend_names in REQUIRED_BACKENDS.items():
        if path.is_relative_to(ROOT / prefix):
            return backend_names
    return None


def pytest_ignore_collect(collection_path):
    names = get_required_backends(collection_path)
    return True if names and not names.intersection(SELECTED_BACKENDS) else None


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the long tests")


def pytest_configure(config):
    for marker in (
        "long: runs only with --long",
        "long_if_slow(**quick): long on the slowest backends, except for these values",
        "requires_peer(*names): skipped if a peer has no wheel for this Python version",
    ):
        config.addinivalue_line("markers", marker)


def pytest_itemcollected(item):
    if marker := item.get_closest_marker("long_if_slow"):
        params, quick_values = item.callspec.params, marker.kwargs
        is_quick = quick_values and all(
            params[name] in values for name, values in quick_values.items()
        )
        if getattr(params["backend"], "is_very_slow", False) and not is_quick:
            item.add_marker("long")
    for marker in item.iter_markers("requires_peer"):
        for name in SKIP_REASONS.keys() & marker.args:
            item.add_marker(pytest.mark.skip(reason=SKIP_REASONS[name]))


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        if item.get_closest_marker("long") and not config.option.long:
            return False
        # A test that involves no backend runs with the numpy backend.
        return (
            "numpy" in SELECTED_BACKENDS
            or get_required_backends(item.path)
            or "backend" in item.fixturenames
        )

    deselected = [item for item in items if not is_selected(item)]
    config.hook.pytest_deselected(items=deselected)
    items[:] = filter(is_selected, items)


def pytest_terminal_summary(terminalreporter):
    """List the tests that were skipped because a peer has no wheel."""
    lines = sorted(
        f"{report.nodeid}: {reason}"
        for report in terminalreporter.stats.get("skipped", ())
        for reason in SKIP_REASONS.values()
        if reason in report.longreprtext
    )
    if lines:
        terminalreporter.section("skipped on this Python version")
        for line in lines:
            terminalreporter.line(line)
        terminalreporter.line("To run these tests too, use Python 3.14.")


@pytest.fixture(params=get_selected_backends(), ids=str)
def backend(request):
    """Each selected library and device, with each engine that runs there."""
    return request.param


@pytest.fixture(autouse=True)
def _run_doctests_in_temporary_directory(request):
    if isinstance(request.node, pytest.DoctestItem):
        directory = request.getfixturevalue("tmp_path")
        request.getfixturevalue("monkeypatch").chdir(directory)
