"""`to_onnx` gives a valid graph, which ONNX Runtime evaluates as the model does."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError

from perceptron_xp import HiddenLayerPerceptron, MarginPerceptron, Perceptron, load
from perceptron_xp._export import onnx_model
from perceptron_xp.cli import main

from ..cases import ignore_convergence_warnings
from . import cases

pytestmark = ignore_convergence_warnings
requires_runtime = pytest.mark.requires_peer("onnxruntime")


def create_session(exported):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(
        exported.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


@pytest.fixture(
    params=[pytest.param(create_session, marks=requires_runtime), ReferenceEvaluator],
    ids=["onnxruntime", "reference"],
)
def runtime(request):
    return request.param


def check_export(runtime, model, X, dtype=None):
    exported = model.to_onnx(dtype)
    onnx.checker.check_model(exported, full_check=True)
    assert {node.domain for node in exported.graph.node} == {""}
    features = model.encode_features(X)
    inputs = {exported.graph.input[0].name: features.astype(dtype or features.dtype)}
    labels, values = runtime(exported).run(None, inputs)
    classes = json.loads(exported.metadata_props[0].value)
    class_indices = [classes.index(label) for label in labels.tolist()]
    cases.assert_matches_model(model, X, class_indices, values, values)


@pytest.mark.parametrize("seed", cases.SEEDS)
def test_random_models(runtime, seed):
    check_export(runtime, *cases.make_random_case(seed))


@requires_runtime
@pytest.mark.parametrize("name", cases.RELEASED_MODELS)
def test_released_models(name):
    check_export(create_session, *cases.load_released_case(name))


def test_collinear_columns(runtime):
    check_export(runtime, *cases.make_collinear_case())


@pytest.mark.parametrize("estimator_class", [MarginPerceptron, HiddenLayerPerceptron])
def test_raw_table(runtime, estimator_class):
    table, y = cases.make_raw_table()
    model = estimator_class(max_iter=2, probability=True).fit(table, y)
    check_export(runtime, model, table)
    features = model.encode_features(table)
    assert features.shape == (len(table), len(model.get_feature_names_out()))
    csr_features = model.encode_features(table, sparse=True)
    assert sparse.issparse(csr_features)
    np.testing.assert_array_equal(csr_features.toarray(), features, strict=True)
    assert not hasattr(model, "transform")


@requires_runtime
def test_wrong_width_error_names_the_encoded_features():
    table, y = cases.make_raw_table()
    session = create_session(MarginPerceptron(1).fit(table, y).to_onnx())
    with pytest.raises(Exception, match="dimensions for input: encoded_features"):
        session.run(None, {"encoded_features": np.zeros(table.shape)})


@pytest.mark.parametrize(
    ("label_type", "expected"),
    [
        ("int64", [-4, -1]),
        ("uint64", [2**63, 2**63 + 1]),
        ("bool", [False, True]),
        ("object", [0, 1]),
        ("str", ["é0", "é1"]),
        ("bytes", ["0", "1"]),
        ("enum", ["a", "b"]),
        ("date", ["2020-01-01", "2020-01-02"]),
        ("bigint", [str(10**30), str(10**30 + 1)]),
    ],
)
def test_label_values(runtime, label_type, expected):
    X = np.eye(2)
    model = Perceptron().fit(X, cases.LABEL_TYPES[label_type](np.arange(2)))
    labels = runtime(model.to_onnx()).run(["label"], {"X": X})[0].tolist()
    assert labels == expected
    assert type(labels[0]) is type(expected[0])


def test_ties_follow_the_declared_class_order(runtime):
    model = Perceptron.from_weights(np.ones((1, 3)), np.zeros(3), [5, 9, 2])
    assert runtime(model.to_onnx()).run(["label"], {"X": np.ones((1, 1))})[0] == [5]


def test_large_offsets_keep_their_precision(runtime):
    X, y = load_iris(return_X_y=True)
    X = (X + 1e5).astype(np.float32)
    check_export(runtime, MarginPerceptron(probability=True).fit(X, y), X)


def test_float32_export_of_a_float64_model(runtime):
    X, y = load_iris(return_X_y=True)
    check_export(runtime, MarginPerceptron(probability=True).fit(X, y), X, np.float32)


def test_errors(monkeypatch):
    with pytest.raises(NotFittedError):
        Perceptron().to_onnx()
    model = Perceptron.from_weights(np.eye(2) * 1e300, np.zeros(2), [0, 1])
    with pytest.raises(ValueError, match="must be float32 or float64"):
        model.to_onnx(np.float16)
    with pytest.raises(ValueError, match="overflow float32"):
        model.to_onnx(np.float32)
    with pytest.raises(ValueError, match="NaN at row 0, column 1"):
        model.encode_features([[0, np.nan]])
    monkeypatch.setattr(onnx_model, "_MAX_WEIGHT_BYTES", 40)
    with pytest.raises(ValueError, match="exceed the 2 GiB"):
        model.to_onnx()
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, onnx_model.__name__)
    with pytest.raises(ModuleNotFoundError, match=r"perceptron-xp\[onnx\]"):
        model.to_onnx()


def test_command_line_and_save_write_onnx(tmp_path):
    table, y = cases.make_raw_table()
    table.assign(label=y).to_csv(tmp_path / "table.csv", index=False)
    npz_path, onnx_path = tmp_path / "model.npz", tmp_path / "model.onnx"
    training = ["-t", str(tmp_path / "table.csv"), "--accurate", "--fill_missing"]
    assert main([*training, "-M", str(npz_path)]) == 0
    expected = load(npz_path).to_onnx()
    for arguments in (training, ["-m", str(npz_path)]):
        assert main([*arguments, "-M", str(onnx_path)]) == 0
        assert onnx.load(onnx_path) == expected
        onnx_path.unlink()
    load(npz_path).save(onnx_path)
    assert onnx.load(onnx_path) == expected
    with pytest.raises(ValueError, match="is an ONNX export"):
        load(onnx_path)
