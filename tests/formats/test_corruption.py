"""Loading an invalid model file raises an error that states the cause.

PERCEPTRON_XP_DAMAGED_FILES sets the number of randomly corrupted files to load.
"""

import io
import json
import os
import pickle
import random
import re
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest

from perceptron_xp import Perceptron, load

from .models import DATA_DIRECTORY, X_TEST, snapshot_model

FILE_NAMES = ["version1.npz", "version2.npz", "model.bin", "model.json", "model.xml"]
N_CORRUPT_FILES = int(os.environ.get("PERCEPTRON_XP_DAMAGED_FILES", "600"))
VALID_FILES = {name: (DATA_DIRECTORY / name).read_bytes() for name in FILE_NAMES}
ERROR_PATTERN = "is truncated|is corrupt|is not an? .* model file|newer"


@pytest.fixture
def load_bytes(tmp_path):
    def load_bytes(name, data):
        (tmp_path / name).write_bytes(data)
        return load(tmp_path / name)

    return load_bytes


def make_npz(save=np.savez, **arrays):
    save(data := io.BytesIO(), **arrays)
    return data.getvalue()


def edit_npz(arrays=None, name="version1.npz", **fields):
    """Return file `name` with `arrays` and header `fields` replaced, and valid CRCs."""
    members = dict(np.load(io.BytesIO(VALID_FILES[name])))
    header = json.loads(members["perceptron_xp"].item()) | fields
    members["perceptron_xp"] = np.array(json.dumps(header).encode())
    return make_npz(**members | (arrays or {}))


def edit_sparse_npz(**changes):
    """Return version2.npz with each function in `changes` applied to its array."""
    members = np.load(io.BytesIO(VALID_FILES["version2.npz"]))
    return edit_npz(
        {name: transform(members[name]) for name, transform in changes.items()},
        "version2.npz",
    )


@pytest.mark.parametrize("name", FILE_NAMES)
def test_truncated_file_is_rejected(load_bytes, name):
    valid = VALID_FILES[name].rstrip()
    for size in [0, *range(60, len(valid), 7), len(valid) - 1]:
        with pytest.raises(ValueError, match=f"{name} is truncated"):
            load_bytes(name, valid[:size])


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize(
    "data",
    [
        b"1,2\n3,4\n",
        b'{"a": 1}',
        b"[]",
        b"<a><b/></a>",
        pickle.dumps(1),
        make_npz(X=X_TEST),
    ],
    ids=["csv", "json", "list", "xml", "pickle", "npz"],
)
def test_non_model_file_is_rejected(load_bytes, name, data):
    with pytest.raises(ValueError, match=f"{name} is not an? .* model file"):
        load_bytes(name, data)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("m.npz", edit_npz(version=4, table={"a new kind": 1})),
        ("m.npz", edit_npz(estimator="os.system")),
        ("m.npz", edit_npz(params={"momentum": 1})),
        ("m.bin", b"\1" + VALID_FILES["model.bin"][1:]),
        ("m.json", VALID_FILES["model.json"].replace(b'version": 0', b'version": 1')),
        ("m.xml", VALID_FILES["model.xml"].replace(b"version>0", b"version>1")),
    ],
    ids=range(6),
)
def test_newer_format_is_rejected(load_bytes, name, data):
    with pytest.raises(ValueError, match="newer"):
        load_bytes(name, data)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("m.npz", edit_npz({"table": np.full((5, 3), np.nan)})),
        ("m.npz", edit_npz({"table": np.zeros((5, 3), int)})),
        ("m.npz", edit_npz({"lag": np.zeros((4, 3))})),
        ("m.npz", edit_npz({"classes": np.array([1, 2])})),
        ("m.npz", edit_npz({"classes": np.array([1, 2, 2])})),
        ("m.npz", edit_npz({"classes": np.array([1, 2, 3], object)})),
        ("m.npz", edit_npz(visits=-1)),
        ("m.npz", edit_npz(seed="1")),
        ("m.npz", edit_npz(sign=True)),
        ("m.npz", edit_npz(feature_names=["a"])),
        ("m.npz", edit_sparse_npz(cells=lambda indices: indices[::-1])),
        ("m.npz", edit_sparse_npz(cells=lambda indices: indices + 10**9)),
        ("m.npz", edit_sparse_npz(cells=lambda indices: indices - 10**9)),
        ("m.npz", edit_sparse_npz(cells=lambda indices: indices[1:])),
        ("m.npz", edit_sparse_npz(cells=np.float64)),
        ("m.npz", edit_sparse_npz(lag=lambda lag: lag[1:])),
        ("m.npz", edit_sparse_npz(scaled_columns=lambda columns: columns + 10**9)),
        ("m.npz", edit_sparse_npz(scale=lambda scale: 0 * scale)),
        ("m.npz", edit_sparse_npz(shift=np.float32)),
        ("m.npz", edit_npz(name="version2.npz", n_features=2**63)),
        ("m.npz", edit_npz(name="version2.npz", n_features=3)),
        ("m.npz", edit_npz(name="version2.npz", temperature=0.0)),
        ("m.npz", edit_npz(name="version2.npz", mean_square=None)),
        ("m.bin", VALID_FILES["model.bin"] + b"\0"),
        ("m.json", VALID_FILES["model.json"].replace(b'"elem": 5,', b'"elem": -5,')),
        ("m.json", VALID_FILES["model.json"].replace(b"219.0", b"NaN")),
        (
            "m.json",
            VALID_FILES["model.json"].replace(b'"biases"', b'"biases": {}, "biases"'),
        ),
        ("m.xml", VALID_FILES["model.xml"].replace(b"<elem>219</elem>", b"")),
    ],
    ids=range(28),
)
def test_corrupt_file_is_rejected(load_bytes, name, data):
    with pytest.raises(ValueError, match=f"{name} is corrupt"):
        load_bytes(name, data)


def make_npz_with_oversized_shape():
    data = io.BytesIO()
    valid = zipfile.ZipFile(io.BytesIO(VALID_FILES["version1.npz"]))
    with zipfile.ZipFile(data, "w") as archive:
        for name in valid.namelist():
            member = valid.read(name).replace(b"(5, 3), }       ", b"(50000000, 3), }")
            archive.writestr(name, member)
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("m.npz", make_npz_with_oversized_shape()),
        ("m.npz", make_npz(np.savez_compressed, perceptron_xp=np.zeros(2**19))),
        ("m.bin", struct.pack("<IIQQQQ", 0, 0, 1, 50_000_000, 3, 0)),
        ("m.json", VALID_FILES["model.json"].replace(b'"4"', b'"50000000"')),
        ("m.xml", VALID_FILES["model.xml"].replace(b">4<", b">50000000<")),
    ],
    ids=range(5),
)
def test_declared_sizes_are_checked_before_allocation(load_bytes, name, data):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"is corrupt|is truncated"):
            load_bytes(name, data)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_sparse_model_allocation_is_independent_of_n_features(load_bytes):
    tracemalloc.start()
    try:
        model = load_bytes("m.npz", edit_npz(name="version2.npz", n_features=10**15))
        with pytest.raises(ValueError, match="sparse_coef_"):
            model.coef_  # noqa: B018
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "changes",
    [
        {"n_columns": 3},
        {"names": ["a"]},
        {"kinds": [[5, "categories", ["u", "v"]]]},
        {"kinds": [[0, "categories", []]]},
        {"kinds": [[0, "vectors", 10**12]]},
        {"kinds": [[0, "shapes"]]},
        {"fills": [1.0]},
        {"fills": [7.0, 0.0]},
        {"flagged": [2]},
        {"origin": ["y", 2, [0, 9], 3, [], False]},
    ],
    ids=str,
)
def test_corrupt_schema_is_rejected(load_bytes, tmp_path, changes):
    rows = [{"a": "u", "b": 1}, {"a": "v", "b": None}]
    Perceptron(fill_missing=True).fit(rows, [0, 1]).save(tmp_path / "valid.npz")
    members = dict(np.load(tmp_path / "valid.npz"))
    header = json.loads(members["perceptron_xp"].item())
    inputs = dict(header["inputs"]["dict"]) | changes
    header["inputs"]["dict"] = list(inputs.items())
    members["perceptron_xp"] = np.array(json.dumps(header).encode())
    with pytest.raises(ValueError, match="is corrupt"):
        load_bytes("m.npz", make_npz(**members))


def corrupt_bytes(valid, rng):
    data = bytearray(valid)
    for _ in range(rng.choice([1, 1, 1, 2, 8])):
        offset, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 4, 8, 64])
        span = slice(offset, offset + size)
        match rng.randrange(7):
            case 0 | 1:
                data[offset : offset + 1] = [
                    b ^ 1 << rng.randrange(8) for b in data[span][:1]
                ]
            case 2:
                data[span] = rng.randbytes(size)
            case 3:
                data[span] = rng.choice([b"\0", b"\xff", b"9"]) * size
            case 4:
                data[offset:offset] = data[span]
            case 5:
                del data[span]
            case 6:
                del data[offset:]
    return bytes(data)


def parse_elements(text):
    elements = re.findall(rb'(?:"elem":|<elem>)([^,<}]+)', text)
    return [float(element) for element in elements]


@pytest.mark.parametrize("name", FILE_NAMES)
def test_random_corruption(load_bytes, tmp_path, name):
    """A corrupted .npz file raises or loads as the original model.

    mlpack's formats have no checksum, so they raise or load exactly the values in the
    corrupted file.
    """
    rng, original = random.Random(name), snapshot_model(load(DATA_DIRECTORY / name))
    errors = []
    for _ in range(N_CORRUPT_FILES // len(FILE_NAMES)):
        data = corrupt_bytes(VALID_FILES[name], rng)
        try:
            model = load_bytes(name, data)
        except ValueError as error:
            errors.append(str(error))
            continue
        if name.endswith(".npz"):
            assert snapshot_model(model) == original
        elif name == "model.bin":
            model.save(tmp_path / "resaved.bin")
            assert (tmp_path / "resaved.bin").read_bytes() == data
        else:
            order = np.searchsorted(model.classes_, model.classes)
            parts = model.weights_.T, model.biases_, model.classes_
            values = [value for part in parts for value in part[order].flat]
            assert list(map(float, values)) == parse_elements(data)
    assert errors
    assert [error for error in errors if not re.search(ERROR_PATTERN, error)] == []
