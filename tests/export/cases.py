"""Fitted models with input rows, and the comparison of an export with its model."""

import json
import pickle
from enum import Enum
from functools import cache
from io import BytesIO

import numpy as np
import pandas as pd
from scipy import sparse

from perceptron_xp import (
    HiddenLayerPerceptron,
    MarginPerceptron,
    Perceptron,
    SignPerceptron,
    load,
)

from ..formats.test_released import RELEASED_DIRECTORY, load_v3_data

Letter = Enum("Letter", {name.upper(): name for name in "abcdefg"}, type=str)
LABEL_TYPES = {
    "int64": lambda y: 3 * y - 4,
    "uint8": lambda y: y.astype(np.uint8),
    "uint64": lambda y: y.astype(np.uint64) + np.uint64(2**63),
    "float32": lambda y: y.astype(np.float32),
    "str": lambda y: np.array([f"é{i}" for i in y]),
    "bytes": lambda y: y.astype("S1"),
    "object": lambda y: y.astype(object),
    "bigint": lambda y: y.astype(object) + 10**30,
    "enum": lambda y: [list(Letter)[i] for i in y],
    "date": lambda y: np.datetime64("2020-01-01") + y.astype("m8[D]"),
    "bool": lambda y: y > 0,
}
ESTIMATORS = Perceptron, MarginPerceptron, HiddenLayerPerceptron, SignPerceptron
RELEASED_MODELS = sorted(
    str(path.relative_to(RELEASED_DIRECTORY))
    for suffix in ("npz", "pkl")
    for path in RELEASED_DIRECTORY.glob(f"v*/*.{suffix}")
    if path.with_suffix(".npz").exists()  # a pickle alone is an unfitted estimator
)
# The two lengths are coprime, so these seeds give each pair once.
SEEDS = range(len(ESTIMATORS) * len(LABEL_TYPES))


@cache
def make_random_case(seed):
    """Return a fitted estimator with random options, and rows to predict."""
    rng = np.random.default_rng(seed)
    estimator_class = ESTIMATORS[seed % len(ESTIMATORS)]
    label_type = list(LABEL_TYPES)[seed % len(LABEL_TYPES)]
    is_sign = estimator_class is SignPerceptron
    n_classes = 2 if is_sign else rng.choice([2, 3, 7])
    n_features = rng.choice([1, 5, 40])
    class_indices = np.arange(200) % n_classes
    X = rng.normal(size=(n_classes, n_features))[class_indices]
    X = (X + rng.normal(size=X.shape) + 3) * rng.choice([1, 10], n_features)
    X = X.astype(rng.choice(["float16", "float32", "float64", "int32"]))
    y = LABEL_TYPES[label_type](class_indices)
    params = {"max_iter": 2, "random_state": 0, "average": bool(rng.integers(2))}
    if not is_sign:
        params["probability"] = bool(rng.integers(2))
    if estimator_class is HiddenLayerPerceptron:
        params["n_hidden"] = 32
    if label_type != "enum" and rng.integers(2):
        params["classes"] = rng.permutation(np.unique(y))
    model = estimator_class(**params).fit(X[:140], y[:140])
    if rng.integers(2):
        model.save(file := BytesIO())
        model = load(BytesIO(file.getvalue()))
    return model, X[140:]


def load_released_case(name):
    """Return a model that an earlier release saved, and rows to predict."""
    path = RELEASED_DIRECTORY / name
    model = load(path) if path.suffix == ".npz" else pickle.loads(path.read_bytes())
    if path.parent.name == "v3":
        return model, load_v3_data(path.stem, row_count=60)[0]
    if path.stem == "table":
        table = pd.read_csv(path.with_name("table.csv"))
        return model, table[list(model.feature_names_in_)]
    X = np.array(json.loads(path.with_name("expected.json").read_text())["X"])
    return model, sparse.csr_array(X) if path.stem.startswith("sparse") else X


def make_collinear_case():
    """Return a hidden-layer model of two nearly equal columns, and rows to predict."""
    rng = np.random.default_rng(0)
    X = rng.uniform(10, 1000, (2000, 1)) + rng.normal(size=(2000, 2))
    model = HiddenLayerPerceptron(n_hidden=32, max_iter=2, probability=True)
    return model.fit(X, X[:, 0] > X[:, 1]), X[:200]


def make_raw_table(n_rows=300):
    """Return a table of four columns with every kind of feature, and its labels."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=n_rows)
    words = np.array([f"word{i}" for i in range(30)])
    columns = {
        "amount": np.where(rng.random(n_rows) < 0.1, np.nan, y + rng.random(n_rows)),
        "colour": rng.choice(["red", "green", "blue"], n_rows),
        "day": np.datetime64("2024-01-01")
        + rng.integers(900, size=n_rows).astype("m8[D]"),
        "text": [" ".join([*rng.choice(words, 7), words[label]]) for label in y],
    }
    return pd.DataFrame(columns), y


def assert_matches_model(model, X, class_indices, scores=None, probabilities=None):
    """Compare an export's results. Only near-ties may get another label."""
    expected_scores = np.asarray(model.decision_function(X), np.float64)
    if expected_scores.ndim == 1:
        expected_scores = np.outer(expected_scores, [0, 1])
    tolerance = 1e-4 * abs(expected_scores).max()
    second_best, best = np.sort(expected_scores)[:, -2:].T
    is_decided = best - second_best > tolerance
    assert is_decided.mean() > 0.5
    np.testing.assert_array_equal(
        model.classes_[class_indices][is_decided], model.predict(X)[is_decided]
    )
    if hasattr(model, "predict_proba"):
        expected = model.predict_proba(X)
        np.testing.assert_allclose(probabilities, expected, rtol=0, atol=1e-4)
    elif len(model.classes_) > 2:
        np.testing.assert_allclose(scores, expected_scores, rtol=0, atol=tolerance)
    else:
        assert scores.shape == expected_scores.shape
