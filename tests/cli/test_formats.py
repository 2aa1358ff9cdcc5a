"""Every input format of the same table trains a model identical to mlpack's."""

import gzip
import io
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from perceptron_xp import load
from perceptron_xp.cli import main
from tests.formats.models import DATA_DIRECTORY, X, Y
from tests.processes import requires_linux
from tests.test_memory import measure_peak_bytes

CSV = "".join(",".join(f"{v:g}" for v in row) + "\n" for row in np.c_[X, Y])


def to_armadillo(matrix, type_code="FN008", dtype="<f8"):
    matrix = np.reshape(matrix, (len(matrix), -1))
    size = f"{len(matrix)} {matrix.shape[1]}"
    return f"ARMA_MAT_BIN_{type_code}\n{size}\n".encode() + matrix.astype(
        dtype
    ).tobytes("F")


def to_libsvm(index_base=1, rows=X):
    entries = (
        " ".join(f"{j}:{v:g}" for j, v in enumerate(row, index_base) if v)
        for row in rows
    )
    return "".join(
        f"{y:+} {line} # a row\n" for y, line in zip(Y, entries, strict=True)
    )


ARFF = "@relation wine\n" + "".join(f"@attribute {name} numeric\n" for name in "abcd")
FILES = {
    "t.bin": to_armadillo(np.c_[X, Y]),
    "single.bin": to_armadillo(np.c_[X, Y], "FN004", "<f4"),
    "int16": to_armadillo(np.c_[X, Y], "IS002", "<i2"),
    "t.txt": "ARMA_MAT_TXT_FN008\n60 5\n" + CSV.replace(",", "   "),
    "t.arff": ARFF + "@attribute kind {3,5,7}\n@data\n" + CSV,
    "t.svm": to_libsvm(),
    "a9a": "# A comment\r\n" + to_libsvm().replace("\n", "\r\n"),
    "t.svm.gz": gzip.compress(to_libsvm().encode()),
}


def write_file(name, data):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())


def assert_equals_mlpack_model(name="m.bin"):
    assert Path(name).read_bytes() == Path("model.bin").read_bytes()


@pytest.mark.parametrize("name", FILES)
def test_input_format_trains_mlpack_model(run_cli, name):
    write_file(name, FILES[name])
    assert "(56 of 60 rows)" in run_cli(f"-t {name} -n 100 -M m.bin -T {name}").err
    assert_equals_mlpack_model()


@pytest.mark.parametrize("name", ["t.bin", "t.svm.gz", "t.txt"])
def test_training_from_stdin(run_cli, monkeypatch, name):
    write_file(name, FILES[name])
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(Path(name).read_bytes()))
    )
    run_cli("-t - -n 100 -M m.bin")
    assert_equals_mlpack_model()


def test_subprocess_removes_temporary_input_copy(tmp_path):
    (tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "perceptron_xp", "-t", "-", "-n", "1"]
    environment = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    subprocess.run(
        command,
        input=gzip.compress(CSV.encode()),
        env=environment,
        cwd=DATA_DIRECTORY.parents[2],
        check=True,
    )
    assert not list((tmp_path / "scratch").iterdir())


@requires_linux
def test_training_from_named_pipe(run_cli):
    os.mkfifo("pipe")
    writer = threading.Thread(target=write_file, args=["pipe", CSV], daemon=True)
    writer.start()
    run_cli("-t pipe -n 100 -M m.bin")
    assert_equals_mlpack_model()


@pytest.mark.parametrize("shape", [(60, 1), (1, 60)])
def test_armadillo_labels_and_predictions(run_cli, get_cli_error, shape):
    write_file("x.bin", to_armadillo(X))
    write_file("y.bin", to_armadillo(Y.reshape(shape), "IU008", "<u8"))
    run_cli("-t x.bin -l y.bin -n 100 -M m.bin -T x.bin -P p.bin")
    assert_equals_mlpack_model()
    expected = to_armadillo(load("model.bin").predict(X), "IU008", "<u8")
    assert Path("p.bin").read_bytes() == expected
    assert "as .csv" in get_cli_error("-t iris.csv -T iris.csv -P p.bin")


def test_libsvm_stays_sparse_and_preserves_index_base(run_cli, get_cli_error):
    write_file("wide.svm", to_libsvm().replace(" #", " 2000000000:1 #"))
    run_cli("-t wide.svm -n 5 -M wide.npz")
    assert load("wide.npz").n_features_in_ == 2 * 10**9
    write_file("t.svm", to_libsvm())
    assert "ignored 60 values" in run_cli("-m model.bin -T wide.svm").err
    assert "accuracy" in run_cli("-m wide.npz -T t.svm").err

    rows = X * [0, 1, 1, 1]
    write_file("zero.svm", to_libsvm(0))
    write_file("test.svm", to_libsvm(0, rows))
    predictions = run_cli("-t zero.svm -n 100 -T test.svm").out.split()
    assert list(map(int, predictions)) == load("model.bin").predict(rows).tolist()
    assert "Save it as .npz" in get_cli_error("-t zero.svm -M m.bin")
    assert "has a feature 0" in get_cli_error("-m model.bin -T zero.svm")


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t.h5", b"\x89HDF\r\n\x1a\n", "HDF5, an mlpack format"),
        ("t.pgm", b"P5\n2 2\n255\n\0\1\2\3", "PGM or PPM image, an mlpack format"),
        ("t.bin", X.tobytes(), "raw binary with no header, an mlpack format"),
        ("t.bin", b"ARMA_SPM_BIN_FN008\n", "sparse matrix"),
        ("t.xlsx", b"PK\x03\x04", "workbook"),
        ("t.bin", FILES["t.bin"][:-8], "60 × 5 elements, but it has 2,392 bytes"),
        ("t.bin", to_armadillo(X, "FC016"), "real numbers"),
        ("t.txt", FILES["t.txt"].replace("60 5", "61 5"), "second line"),
        ("t.gz", FILES["t.svm.gz"][:-20], "can't be decompressed"),
        ("t.svm", "1 2:1 1:1\n", "index:value pairs with increasing indices"),
        ("t.svm", "1 1:1\n2 1:nan\n", "row 2, feature 1: the value is missing"),
        ("t.svm", "1 1:1\n0.5 1:2\n", "row 2, its label: 0.5 is not a valid label"),
        ("t.svm", "1 1:1\n3,4 1:1\n", "OneVsRestClassifier"),
    ],
    ids=range(13),
)
def test_unsupported_or_invalid_file_is_rejected(get_cli_error, name, data, message):
    write_file(name, data)
    assert message in get_cli_error(f"-t {name}")


def test_excessive_decompression_ratio_is_rejected(get_cli_error):
    write_file("t.csv.gz", gzip.compress(b"0,0\n" * 2**22) * 60)
    lines = []
    assert (
        measure_peak_bytes(lambda: lines.append(get_cli_error("-t t.csv.gz"))) < 2**24
    )
    assert "decompress it first" in lines[0]


def test_info_flag_prints_help_for_one_flag(capsys, get_cli_error):
    with pytest.raises(SystemExit, match="0"):
        main(["--info", "max_iterations"])
    assert "maximum epochs" in (out := capsys.readouterr().out)
    assert "--sign" not in out
    assert "unknown flag" in get_cli_error("--info momentum")
