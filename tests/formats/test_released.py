"""Model files and pickles of released versions load, predict and continue training."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from perceptron_xp import load
from perceptron_xp.cli import main

from ..cases import assert_same_bits, ignore_convergence_warnings

RELEASED_DIRECTORY = Path(__file__).parents[1] / "data" / "released"
V1_DIRECTORY = RELEASED_DIRECTORY / "v1"
V2_DIRECTORY = RELEASED_DIRECTORY / "v2"
V3_DIRECTORY = RELEASED_DIRECTORY / "v3"
EXPECTED_1 = json.loads((V1_DIRECTORY / "expected.json").read_text())
EXPECTED_2 = json.loads((V2_DIRECTORY / "expected.json").read_text())
EXPECTED_3 = json.loads((V3_DIRECTORY / "expected.json").read_text())
V3_EXPECTED_ROW_COUNT = 60


def load_model(path):
    return load(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())


def assert_matches_expected(model, X, expected):
    assert model.predict(X).tolist() == expected["predict"]
    if isinstance(expected["weights"], list):
        assert model.weights_.tolist() == expected["weights"]
    else:
        labels = map(str, model.classes_.tolist())
        assert (
            dict(zip(labels, model.weights_.T.tolist(), strict=True))
            == expected["weights"]
        )


@ignore_convergence_warnings
@pytest.mark.parametrize("suffix", [".npz", ".pkl"])
@pytest.mark.parametrize("name", EXPECTED_1["models"])
def test_version_1_model_predicts_and_continues_training(name, suffix):
    path, expected = V1_DIRECTORY / f"{name}{suffix}", EXPECTED_1["models"][name]
    model = load_model(path)
    X = np.array(EXPECTED_1["X"], np.float32 if name == "sparse32" else np.float64)
    if name == "averaged":
        X = pd.DataFrame(X, columns=[f"c{j}" for j in range(5)])
    for loaded in (pickle.loads(pickle.dumps(model)), model):
        assert_matches_expected(loaded, X, expected["saved"])
        assert_matches_expected(loaded.fit(X, expected["y"]), X, expected["after_fit"])


@ignore_convergence_warnings
@pytest.mark.parametrize("suffix", [".npz", ".pkl"])
@pytest.mark.parametrize("name", EXPECTED_2["models"])
def test_version_2_model_predicts_and_continues_training(name, suffix):
    path, expected = V2_DIRECTORY / f"{name}{suffix}", EXPECTED_2["models"][name]
    model = load_model(path)
    X = (sparse.csr_array if name == "sparse" else np.array)(EXPECTED_2["X"])
    for loaded in (pickle.loads(pickle.dumps(model)), model):
        assert loaded.predict(X).tolist() == expected["predict"]
        if "predict_proba" in expected:
            probabilities = loaded.predict_proba(X)
            np.testing.assert_allclose(
                probabilities, expected["predict_proba"], rtol=1e-12
            )
        else:
            assert loaded.weights_.tolist() == expected["weights"]
        loaded.fit(X, expected["y"])
        if name in ("plain", "sign", "sparse"):  # the others' training may change
            assert loaded.weights_.tolist() == expected["weights_after_fit"]


def test_version_2_table_model_predicts(tmp_path, capsys):
    load(V2_DIRECTORY / "table.npz").save(tmp_path / "resaved.npz")
    table = pd.read_csv(V2_DIRECTORY / "table.csv")
    X = table.drop(columns="kind")
    for path in (V2_DIRECTORY / "table.npz", tmp_path / "resaved.npz"):
        assert main(["-m", str(path), "-T", str(V2_DIRECTORY / "table.csv")]) == 0
        out, err = capsys.readouterr()
        assert out.split() == EXPECTED_2["table"]
        assert "Test accuracy" in err
        assert "note" not in err
        model = load(path)
        for rows in (X, table, X.to_dict("records")):
            assert model.predict(rows).tolist() == EXPECTED_2["table"]


def load_v3_data(name, row_count=None):
    """`X` and `y` in the input format that expected.json gives for the model `name`."""
    expected = EXPECTED_3["models"][name]
    table = pd.read_csv(V3_DIRECTORY / "table.csv").iloc[:row_count]
    dense = table[["a", "b", "c"]].to_numpy()
    inputs = {
        "table": table.drop(columns=["label", "rare"]),
        "dense": dense,
        "sparse": sparse.csr_array(dense * (abs(dense) > 0.5)),
    }
    return inputs[expected["input"]], table[expected["target"]].to_numpy()


@pytest.mark.parametrize("suffix", [".npz", ".pkl"])
@pytest.mark.parametrize("name", EXPECTED_3["models"])
def test_version_3_model_predicts(name, suffix, tmp_path):
    model = load_model(V3_DIRECTORY / f"{name}{suffix}")
    expected = EXPECTED_3["models"][name]
    X, _ = load_v3_data(name, V3_EXPECTED_ROW_COUNT)
    model.save(tmp_path / "resaved.npz")
    copies = pickle.loads(pickle.dumps(model)), load(tmp_path / "resaved.npz")
    for loaded in (model, *copies):
        assert loaded.predict(X).tolist() == expected["predict"]
        assert loaded.decision_function(X).tolist() == expected["decision_function"]
        if "predict_proba" in expected:
            probabilities = loaded.predict_proba(X)
            tolerance = 100 * np.finfo(probabilities.dtype).eps  # exp varies by CPU
            np.testing.assert_allclose(
                probabilities, expected["predict_proba"], rtol=tolerance
            )


@ignore_convergence_warnings
@pytest.mark.parametrize("method", ["partial_fit", "fit"])
@pytest.mark.parametrize("name", EXPECTED_3["models"])
def test_version_3_model_continues_training(name, method, tmp_path):
    """The file, the pickle and a resaved file all train to the same model."""
    X, y = load_v3_data(name)
    models = [
        load_model(V3_DIRECTORY / f"{name}{suffix}") for suffix in (".npz", ".pkl")
    ]
    models[0].save(tmp_path / "resaved.npz")
    models.append(load(tmp_path / "resaved.npz"))
    initial_scores = models[0].decision_function(X)
    initial_accuracy = models[0].score(X, y)
    for model in models:
        getattr(model, method)(X, y)
        assert_same_bits(model.decision_function(X), models[0].decision_function(X))
    assert models[0].score(X, y) >= initial_accuracy - 0.1
    if method == "partial_fit":
        assert not np.array_equal(models[0].decision_function(X), initial_scores)
