"""End-to-end commands produce the same results as mlpack and the estimators."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from perceptron_xp import MarginPerceptron, Perceptron, SignPerceptron, load
from tests.backends import SELECTED_BACKENDS
from tests.formats.models import DATA_DIRECTORY, X_TEST, X, Y, fit_without_warnings

WINE_FLAGS = "-t train.csv -l labels.csv"


@pytest.mark.parametrize("name", ["model.bin", "model.json", "model.xml"])
def test_output_files_equal_mlpack_output(run_cli, name):
    run_cli(f"{WINE_FLAGS} -n 100 -T test.csv -P p.csv -M our_{name}")
    assert Path(f"our_{name}").read_bytes() == Path(name).read_bytes()
    assert Path("p.csv").read_text() == Path("predictions.csv").read_text()
    assert run_cli(f"-m {name} -T test.csv").out == Path("predictions.csv").read_text()


@pytest.mark.parametrize(
    "library", sorted({"numpy", "torch", "jax", "cupy"} & {*SELECTED_BACKENDS})
)
def test_output_is_identical_on_every_backend(run_cli, library):
    result = run_cli(f"{WINE_FLAGS} -n 100 -T test.csv -M m.bin --backend {library}")
    assert Path("m.bin").read_bytes() == Path("model.bin").read_bytes()
    assert result.out == Path("predictions.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "params"),
    [
        ("--average --shuffle --seed 1", {"average": True, "shuffle": True}),
        (
            "--init random --seed 1 --no-fit_intercept",
            {"init": "random", "fit_intercept": False},
        ),
        (
            "--learning_rate .1 --class_weight 3=2",
            {"learning_rate": 0.1, "class_weight": {3: 2}},
        ),
        (
            "--early_stopping --seed 1 --class_weight balanced",
            {"early_stopping": True, "class_weight": "balanced"},
        ),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_training_flags_match_estimator_parameters(run_cli, flags, params, dtype):
    run_cli(f"{WINE_FLAGS} -n 9 {flags} --dtype {dtype} -M m.npz")
    expected = Perceptron(9, classes=[5, 3, 7], random_state=1, **params)
    fit_without_warnings(expected, X.astype(dtype))
    assert load("m.npz").weights_.tobytes() == expected.weights_.tobytes()


def test_sign_flag_matches_sign_perceptron(run_cli):
    y = np.where(Y == 5, 1, -1)
    np.save("y.npy", y)
    flags = "--sign --sampling random --seed 2 --max_steps 200 --record_loss"
    run_cli(f"-t train.csv -l y.npy {flags} -M m.npz")
    options = {"sampling": "random", "random_state": 2, "max_steps": 200}
    expected = fit_without_warnings(SignPerceptron(record_loss=True, **options), y=y)
    assert load("m.npz").loss_curve_.tolist() == expected.loss_curve_.tolist()
    assert load("m.npz").weights_.tolist() == expected.weights_.tolist()


@pytest.mark.parametrize(
    ("name", "flags"), [("m.bin", ""), ("m.npz", "--average --shuffle --seed 3")]
)
def test_resumed_training_equals_uninterrupted_training(run_cli, name, flags):
    run_cli(f"{WINE_FLAGS} -n 20 {flags} -M uninterrupted.npz")
    run_cli(f"{WINE_FLAGS} -n 10 {flags} -M {name}")
    run_cli(f"{WINE_FLAGS} -n 10 -m {name} -M {name}")
    assert load(name).weights_.tobytes() == load("uninterrupted.npz").weights_.tobytes()


def test_subprocess_prints_accuracy_without_importing_sklearn():
    command = [sys.executable, "-X", "importtime", "-m", "perceptron_xp"]
    command += ["-t", Path("iris.csv").resolve(), "--average"]
    process = subprocess.run(
        command, cwd=DATA_DIRECTORY.parents[2], capture_output=True, text=True
    )
    rows = pl.read_csv("iris.csv")
    features, labels = rows.drop("species"), rows["species"]
    accuracy = fit_without_warnings(Perceptron(average=True), features, labels).score(
        features, labels
    )
    assert f"Training accuracy: {accuracy:.2%}" in process.stdout
    assert "sklearn" not in process.stderr


def test_test_file_columns_are_matched_by_name(run_cli):
    trained = run_cli("-t iris.csv -M m.npz -T iris.csv")
    assert "Test accuracy: 97.33% (146 of 150 rows)" in trained.err
    rows = pl.read_csv("iris.csv").with_row_index("id")
    rows.select(rows.columns[::-1]).write_csv("reversed.csv")
    rows.drop("species").write_parquet("unlabeled.parquet")
    assert run_cli("-m m.npz -T reversed.csv").out == trained.out
    unlabeled = run_cli("-m m.npz -T unlabeled.parquet")
    assert unlabeled.out == trained.out
    assert "accuracy" not in unlabeled.err


def test_saved_model_stores_label_column_index(run_cli):
    np.savetxt("first.csv", np.c_[Y, X], delimiter=",")
    run_cli("-t first.csv --label_column 1 -n 100 -M m.npz")
    assert "(56 of 60 rows)" in run_cli("-m m.npz -T first.csv").err


@pytest.mark.parametrize("suffix", [".npy", ".parquet", ".tsv"])
def test_prediction_output_formats(run_cli, suffix):
    run_cli(f"-m model.bin -T test.csv -P p{suffix}")
    read = {".npy": np.load, ".parquet": pl.read_parquet, ".tsv": np.loadtxt}[suffix]
    assert (
        np.ravel(read(f"p{suffix}")).tolist() == np.loadtxt("predictions.csv").tolist()
    )


@pytest.mark.parametrize(
    ("label", "expected_field"),
    [
        ("=1+1", "'=1+1"),
        ("@x", "'@x"),
        ("-1", "-1"),
        ("007", "007"),
        ("a;=1", '"a;=1"'),
    ],
)
def test_output_labels_are_escaped_for_spreadsheets(run_cli, label, expected_field):
    Path("t.csv").write_text(f"x,y\n0,{label}\n1,2\n")
    assert run_cli("-t t.csv -T t.csv").out == f"{expected_field}\n2\n"


@pytest.mark.parametrize(
    ("columns", "text"), [("1-4", "epoch"), ("petal_length petal_width", "petal_width")]
)
def test_plot_file_has_axis_label(run_cli, columns, text):
    run_cli(f"-t iris.csv -n 5 --feature_columns {columns} --plot_file p.svg")
    assert text in Path("p.svg").read_text()


@pytest.mark.parametrize("label_index", [0, 100, 200])
def test_npy_input_is_memory_mapped(run_cli, label_index):
    rng = np.random.default_rng(0)
    features, y = rng.random((60_000, 200)), rng.integers(3, size=60_000)
    np.save("big.npy", np.insert(features, label_index, y, axis=1))
    command = f"-t big.npy -T big.npy --label_column {label_index + 1}"
    command += " -n 1 --classes 0 1 2 --engine cpu"
    run_cli(command)  # exclude JIT compilation from the measurement
    tracemalloc.start()
    try:
        result = run_cli(f"{command} -M m.npz")
        assert tracemalloc.get_traced_memory()[1] < features.nbytes / 2
    finally:
        tracemalloc.stop()
    expected = fit_without_warnings(Perceptron(1), features, y)
    assert load("m.npz").weights_.tobytes() == expected.weights_.tobytes()
    assert result.out.split() == list(map(str, expected.predict(features)))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("-T test.csv", "with -t, or a model with -m"),
        (f"{WINE_FLAGS} -n -1", "non-negative integer"),
        (f"{WINE_FLAGS} -P p.csv", "needs --test_file"),
        (f"{WINE_FLAGS} --learning_rate 0", "above 0"),
        (f"{WINE_FLAGS} --max_steps 5", "needs --sign"),
        (f"{WINE_FLAGS} --sign", "binary"),
        (f"{WINE_FLAGS} --device cuda", "--backend"),
        (f"{WINE_FLAGS} --classes 3 5", "labels.csv, line"),
        ("-t absent.csv", "absent.csv: No such file"),
        ("-t .", "directory"),
        ("-t iris.csv --encoding hex", "not a text encoding"),
        ("-m model.bin --plot_file p.png", "nothing to draw"),
        ("-t test.csv -l labels.csv", "60 labels, but test.csv has 20 rows"),
        ("-t iris.csv --label_column kind", "no column 'kind'"),
        ("-t iris.csv -M m.bin", "Save it as .npz"),
        ("-m iris.csv", "not a perceptron_xp model"),
        ("-m model.bin -T labels.csv", "takes 4 features"),
        ("-m model.bin -t iris.csv", "'setosa' is not among"),
        ("-t absent.csv -M nowhere/m.npz", "directory does not exist"),
        ("-t absent.csv -M m.pkl", "must end in"),
        (f"{WINE_FLAGS} -T test.csv -P ./test.csv", "would overwrite"),
        (f"{WINE_FLAGS} -T test.csv -P link.csv", "would overwrite"),
    ],
)
def test_invalid_command_prints_one_line_and_modifies_no_file(
    get_cli_error, command, message
):
    Path("link.csv").symlink_to("labels.csv")
    initial_contents = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in get_cli_error(command)
    assert {path: path.read_bytes() for path in Path().iterdir()} == initial_contents


def test_accurate_flag_matches_margin_perceptron(run_cli):
    result = run_cli(
        f"{WINE_FLAGS} --accurate -M m.npz -T test.csv --probabilities_file p.csv"
    )
    assert "converged" not in result.err
    expected, model = MarginPerceptron(probability=True).fit(X, Y), load("m.npz")
    assert type(model) is MarginPerceptron
    assert model.weights_.tobytes() == expected.weights_.tobytes()
    probabilities = expected.predict_proba(X_TEST)
    assert pl.read_csv("p.csv").columns == ["3", "5", "7"]
    run_cli("-m m.npz -T test.csv --probabilities_file p.npy")
    run_cli("-m m.npz -T test.csv --probabilities_file p.parquet")
    for actual in (
        pl.read_csv("p.csv"),
        np.load("p.npy"),
        pl.read_parquet("p.parquet"),
    ):
        np.testing.assert_array_equal(actual, probabilities)


def test_margin_and_standardize_flags(run_cli, get_cli_error):
    run_cli(f"{WINE_FLAGS} -n 5 --margin 0.5 --standardize -M m.npz")
    expected = fit_without_warnings(
        Perceptron(5, classes=[5, 3, 7], margin=0.5, standardize=True)
    )
    assert load("m.npz").weights_.tobytes() == expected.weights_.tobytes()
    assert "--probability" in get_cli_error(
        "-m m.npz -T test.csv --probabilities_file p.csv"
    )
    assert "is incompatible with --sign" in get_cli_error(
        f"{WINE_FLAGS} --sign --margin 1"
    )


def test_summary_reports_convergence_and_suggests_flags(run_cli):
    assert "--accurate may do better, or --shuffle" in run_cli(f"{WINE_FLAGS} -n 2").out
    Path("t.csv").write_text("3,3,1\n4,3,1\n1,1,0\n")
    assert "converged (the last weights converged" in run_cli("-t t.csv --average").out
