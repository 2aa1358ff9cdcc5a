"""End-to-end tests of the benchmark commands. No test asserts a speed."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

from benchmarks import backends, libraries, time_to_accuracy
from benchmarks.__main__ import SUITES, main
from benchmarks.arguments import settings
from benchmarks.workloads import make_embedding_split

from .backends import SELECTED_BACKENDS
from .cases import ignore_convergence_warnings, make_noisy_dataset

pytestmark = ignore_convergence_warnings
PNG_SIGNATURE = b"\x89PNG"
REQUIRED_BACKENDS = {
    "first_call": {"torch"},
    "interfaces": {"dask", "torch"},
    "large_data": {"dask"},
    "gpu": {"triton-interpreter"},
}
REQUIRED_PEERS = {
    "awkward_data": ["mlpack"],
    "plain_rule": ["mlpack"],
    "random_shapes": ["mlpack"],
    "small_tables": ["mlpack"],
    "sparse_rows": ["vowpalwabbit"],
}
SUITE_PARAMETERS = [
    pytest.param(name, marks=pytest.mark.requires_peer(*REQUIRED_PEERS.get(name, ())))
    for name in SUITES
]
# The row count of each table under --tiny. Optional libraries add rows and tables.
MIN_ROW_COUNTS = {
    "plain_rule": [2, 2],
    "random_shapes": [3],
    "small_tables": [1],
    "training_options": [2, 2, 2, 2, 2],
    "input_kinds": [7],
    "awkward_data": [9, 10, 5],
    "margin_tables": [2],
    "hard_tables": [2, 3],
    "raw_tables": [2, 2, 2, 3, 2],
    "hidden_layer": [1, 2, 1],
    "streams": [9, 2],
    "first_call": [1, 2, 1],
    "interfaces": [5],
    "sparse_rows": [2, 2, 2, 2, 5, 4, 2],
    "command_line": [4],
    "large_data": [4, 1, 2],
    "gpu": [1, 1, 1, 1, 2, 1],
}
EXPECTED_CHARTS = {"plain_rule": ["plain_rule.png"], "hidden_layer": ["accuracy.png"]}


@pytest.fixture(autouse=True)
def _restore_settings(monkeypatch):
    """Run in the repository root, and undo `main`'s changes to `settings`."""
    monkeypatch.chdir(Path(__file__).parents[1])
    for name, value in vars(settings).items():
        monkeypatch.setattr(settings, name, value)


def make_interpreter_library():
    """Return CPU PyTorch labelled as a GPU library, for Triton's interpreter."""
    import torch

    def sample_normal(shape, dtype):
        return torch.asarray(np.random.default_rng(0).normal(size=shape).astype(dtype))

    return libraries.ArrayLibrary(
        "PyTorch", torch.asarray, gpu_name="interpreter", sample_normal=sample_normal
    )


def read_tables(path):
    return json.loads(path.read_text("utf-8"))["tables"]


def assert_valid_measurements(row):
    """Assert that `row` has floats, and that each is in the range of its column."""
    measurements = {key: value for key, value in row.items() if type(value) is float}
    assert measurements, row
    for column, value in measurements.items():
        if column.endswith("%") and column != "utilization, %":
            assert 0 <= value <= 100, (column, row)
        elif column.endswith("MB"):  # a tiny run may need no new page
            assert 0 <= value < math.inf, (column, row)
        else:
            assert 0 < value < math.inf, (column, row)


@pytest.mark.parametrize("suite", SUITE_PARAMETERS)
def test_suite_writes_and_prints_its_report(suite, tmp_path, capsys, monkeypatch):
    if missing := REQUIRED_BACKENDS.get(suite, set()) - set(SELECTED_BACKENDS):
        pytest.skip(f"requires the backends {sorted(missing)}")
    if suite == "gpu":
        detected = [make_interpreter_library()], {}
        monkeypatch.setattr(libraries, "detect_libraries", lambda: detected)

    main([suite, "--tiny", "--output", str(tmp_path)])

    charts = EXPECTED_CHARTS.get(suite, [])
    filenames = {path.name for path in tmp_path.iterdir()}
    assert filenames == {f"{suite}.json", f"{suite}.md", *charts}
    for filename in charts:
        assert (tmp_path / filename).read_bytes().startswith(PNG_SIGNATURE)
    markdown = (tmp_path / f"{suite}.md").read_text("utf-8")
    assert markdown in capsys.readouterr().out
    tables = read_tables(tmp_path / f"{suite}.json")
    assert len(tables) >= len(MIN_ROW_COUNTS[suite])
    for rows, min_count in zip(tables.values(), MIN_ROW_COUNTS[suite], strict=False):
        assert len(rows) >= min_count, rows
    sections = markdown.split("\n\n## ")[1:]
    for (title, rows), section in zip(tables.items(), sections, strict=True):
        heading, _, _header, _separator, *row_lines = section.splitlines()
        assert (heading, len(row_lines)) == (title, len(rows))
        if title != "GPUs":  # has only names
            for row in rows:
                assert_valid_measurements(row)


def test_help_describes_each_suite(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert set(SUITES) <= {words[0] for words in lines if len(words) > 4}


@pytest.fixture
def numpy_library(monkeypatch):
    """The only array library that `benchmarks.backends` detects."""
    library = libraries.ArrayLibrary("NumPy", np.asarray)
    skip_reasons = {"CuPy": "no GPU", "mlpack": "not installed"}
    monkeypatch.setattr(
        libraries, "detect_libraries", lambda: ([library], skip_reasons)
    )
    return library


@pytest.fixture
def backends_argv(tmp_path, monkeypatch):
    """Arguments that run `benchmarks.backends` on a small file with string labels."""
    monkeypatch.setattr(settings, "tiny", True)
    X, y = make_noisy_dataset()
    np.savez(tmp_path / "data.npz", X=X, y=np.array(list("abc"))[y])
    return ["--file", str(tmp_path / "data.npz"), "--output", str(tmp_path)]


@pytest.mark.usefixtures("numpy_library")
def test_backends_writes_markdown_json_and_chart(backends_argv, tmp_path, capsys):
    backends.main(backends_argv)
    tables = read_tables(tmp_path / "backends.json")
    timed_rows, accuracy_rows, skipped_rows = tables.values()
    assert [row["implementation"] for row in accuracy_rows] == [
        "NumPy, MarginPerceptron",
        "NumPy, HiddenLayerPerceptron",
        "NumPy, LogisticRegression",
    ]
    assert [row["implementation"] for row in timed_rows] == [
        "NumPy, cpu engine",
        "NumPy, portable engine",
        "NumPy, naive loop",
        "scikit-learn",
    ]
    for row in timed_rows + accuracy_rows:
        assert_valid_measurements(row)
    assert {"name": "CuPy", "reason": "no GPU"} in skipped_rows
    assert (tmp_path / "backends.md").read_text("utf-8") in capsys.readouterr().out
    assert (tmp_path / "backends.png").read_bytes().startswith(PNG_SIGNATURE)


@pytest.mark.parametrize("backend", {"torch"} & set(SELECTED_BACKENDS))
def test_the_torch_loop_is_tuned_until_it_reaches_the_target(backend, monkeypatch):
    monkeypatch.setattr(time_to_accuracy, "STEPS_PER_EPOCH", [4])
    available = {each.name: each for each in libraries.detect_libraries()[0]}
    library = available["PyTorch"]
    arrays = map(library.from_numpy, make_embedding_split(400, 8, 3))
    split = time_to_accuracy.Split(*arrays)
    [(_, reached)] = time_to_accuracy.iter_peers(library, split, 0.6, 60)
    assert reached.accuracy >= 0.6
    [(_, best)] = time_to_accuracy.iter_peers(library, split, 1.1, 0)
    assert best.settings.startswith("n_epochs=1,")


def test_backends_fails_if_a_model_differs(backends_argv, numpy_library):
    numpy_library.from_numpy = lambda X: X + 1
    with pytest.raises(SystemExit, match="differs from NumPy's"):
        backends.main(backends_argv)


@pytest.mark.parametrize(
    ("entry_point", "arguments", "expected_message"),
    [
        (main, "plain_rule --data absent", "absent is not a directory"),
        (main, "random_shapes margin_tables --data docs", "is missing fashion.npz"),
        (main, "absent", "invalid choice"),
        (backends.main, "--file absent.npz", "expected arrays X and y"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_output(
    entry_point, arguments, expected_message, tmp_path, capsys
):
    with pytest.raises(SystemExit, match="2"):
        entry_point([*arguments.split(), "--output", str(tmp_path)])
    assert expected_message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
