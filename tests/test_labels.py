"""Labels keep their values and types through training, or are rejected."""

import enum

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import DataConversionWarning

from perceptron_xp import Perceptron, SignPerceptron, load
from perceptron_xp._utils.array_api import to_host

X = np.eye(3)[[0, 1, 2, 0]]


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["é", "b", "a"]),
        np.array(["c", "b", "a"], object),
        np.array(["c", "b", "a"], "T"),
        np.array([b"c", b"b", b"a"]),
        np.array([True, False, True]),
        np.array([5, -1, 100], np.int8),
        np.array([7, 2**62 + 1, -(2**62)]),
        np.array([2**64 - 1, 0, 2**63], np.uint64),
        np.array([7, 300, 2], np.uint16),
        np.array([7, 3, 2], ">i4"),
        np.array([3.0, -1.0, 1e15]),
        np.array([3, 1, 2], np.float32),
        np.array([3, 1, 2], object),
        np.array(["2020", "1999", "2001"], "M8[Y]"),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_predict_preserves_label_values_and_dtype(backend, labels):
    y, X_backend = labels[[0, 1, 2, 0]], backend.to_array(X)
    model = Perceptron(5, engine=backend.engine).fit(X_backend, y)
    assert to_host(model.predict(X_backend)).tolist() == y.tolist()
    assert to_host(model.classes_).tolist() == sorted(set(y.tolist()))
    assert model.score(X_backend, y) == 1
    if backend.library == "numpy":
        assert model.predict(X_backend).dtype == y.dtype


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([0.2, 0.7, 1.5, 1], "continuous. y holds 0.2"),
        ([0, 1, np.inf, 1], "continuous. y holds inf"),
        ([0, 1, np.nan, 1], "missing label .* at row 2"),
        (["a", None, "b", "a"], "missing label .* at row 1"),
        (["a", "b", "b", np.nan], "missing label .* at row 3"),
        (["a", 1, "b", "a"], "int and str"),
        (np.array(["a", 1, "b", "a"], object), "int and str"),
        ([1j, 0, 1, 0], "Unknown label type"),
        (np.ma.masked_equal([0, 1, 2, 1], 2), "masked elements"),
        (X, r"one-hot, pass y.argmax\(axis=1\)"),
        ([1, 1, 1, 1], "only one class"),
        (None, "y is None"),
    ],
)
def test_invalid_labels_are_rejected(y, message):
    with pytest.raises(ValueError, match=message):
        Perceptron().fit(X, y)


@pytest.mark.parametrize("convert", [np.array, list])
def test_column_vector_labels_warn(convert):
    with pytest.warns(DataConversionWarning, match="column-vector"):
        model = Perceptron().fit(X, convert([[0], [1], [2], [0]]))
    assert model.predict(X).tolist() == [0, 1, 2, 0]


def test_classes_sets_tie_order_and_declares_absent_classes():
    model = Perceptron(0, classes=["z", "b", "a"]).fit(X, list("abab"))
    assert model.classes_.tolist() == ["a", "b", "z"]
    assert model.predict(X).tolist() == ["z"] * 4  # all scores tie
    with pytest.raises(ValueError, match=r"repeats \['a'\]"):
        Perceptron(classes=list("aba")).fit(X, list("abab"))


def test_partial_fit_accepts_single_class_batch():
    model = Perceptron().partial_fit(X, [1] * 4, classes=[0, 1])
    assert model.partial_fit(X, [1] * 4).score(X, [1] * 4) == 1


def test_continued_training_rejects_only_undeclared_labels():
    model = Perceptron(warm_start=True, classes=[0, 1, 2]).fit(X, [0, 1, 2, 0])
    for call in (model.fit, model.partial_fit):
        with pytest.raises(ValueError, match=r"labels \[7\].*classes \[0, 1, 2\]"):
            call(X, [0, 1, 7, 0])
    model = Perceptron(warm_start=True).fit(X, [0, 1, 2, 0]).fit(X, [0, 1, 7, 0])
    assert model.classes_.tolist() == [0, 1, 2, 7]


def test_score_handles_unknown_labels_weights_and_invalid_input():
    model = Perceptron().fit(X, [0, 1, 2, 0])
    assert model.score(X, [0, 1, 9, 0]) == 0.75
    assert model.score(X, [0, 1, 9, 0], sample_weight=[1, 0, 2, 1]) == 0.5
    with pytest.raises(ValueError, match="labels of the same type"):
        model.score(X, ["0", "1", "2", "0"])
    with pytest.raises(ValueError, match="nothing to score"):
        model.score(X[:0], [])


def test_sign_perceptron_requires_two_classes():
    with pytest.raises(ValueError, match=r"3 classes. Use Perceptron"):
        SignPerceptron().fit(X, [0, 1, 2, 0])
    model = SignPerceptron(classes=["yes", "no"]).fit(X, ["no", "yes", "yes", "no"])
    assert (model.decision_function(X) > 0).tolist() == [False, True, True, False]


@pytest.mark.parametrize(("n_rows", "n_features"), [(100_001, 1), (50_000, 50_000)])
def test_id_column_is_rejected_before_allocation(n_rows, n_features):
    with pytest.raises(ValueError, match="not an ID for each row"):
        Perceptron().fit(np.broadcast_to(1.0, (n_rows, n_features)), np.arange(n_rows))


class Label(str, enum.Enum):  # noqa: UP042 (StrEnum's members print as their values)
    FIRST = "a"
    FIRST_BUT_ONE = "b"
    LAST = "c"


class Level(enum.IntEnum):
    LOW, MIDDLE, HIGH = 1, 2, 3


@pytest.mark.parametrize(
    "labels",
    [
        list(Label),
        list(Level),
        [2**63 + 1, 2**63 + 2, 5],
        [2**63 + 1, 2**63 + 2, -5],
        [2**70, 2**70 + 1, 0],
        [2**53 + 1, 2**53, 1.0],
        [np.uint64(2**63 + 1), np.uint64(2**63 + 2), np.int64(5)],
        ["a", "a\0", "a\0\0"],
        [b"a", b"a\0", b"b"],
    ],
    ids=repr,
)
@pytest.mark.parametrize("declare_classes", [False, True])
def test_distinct_list_labels_are_not_merged(
    backend, labels, declare_classes, tmp_path
):
    y, X_backend = [*labels, labels[0]], backend.to_array(X)
    options = {
        "classes": labels if declare_classes else None,
        "class_weight": {labels[1]: 2},
    }
    model = Perceptron(9, **options, engine=backend.engine).fit(X_backend, y)
    assert to_host(model.classes_).tolist() == sorted(labels)
    assert to_host(model.predict(X_backend)).tolist() == y
    assert model.score(X_backend, tuple(y)) == 1
    assert model.score(X_backend, [y[1], *y[1:]]) == 0.75
    model.save(tmp_path / "model.npz")
    loaded = load(tmp_path / "model.npz").set_params(engine="auto")
    assert loaded.partial_fit(X, y).predict(X).tolist() == y


def test_column_vector_preserves_enum_members():
    with pytest.warns(DataConversionWarning):
        model = Perceptron().fit(np.eye(3), [[label] for label in Label])
    assert [label.name for label in model.predict(np.eye(3))] == list(Label.__members__)


@pytest.mark.parametrize("kind", ["M8", "m8"])
@pytest.mark.parametrize("fit_unit", ["D", "s", "ns"])
@pytest.mark.parametrize("input_unit", ["D", "us", "ns"])
def test_datetime_labels_match_across_units(kind, fit_unit, input_unit, tmp_path):
    days = np.array([7, 3, 9000, 7], f"{kind}[D]")
    y, y_other_unit = (
        days.astype(f"{kind}[{fit_unit}]"),
        days.astype(f"{kind}[{input_unit}]"),
    )
    expected = Perceptron(class_weight={3: 2}).fit(X, [7, 3, 9000, 7]).weights_
    for key in (y_other_unit[1], days[1].item(), pd.Series(y)[1]):
        model = Perceptron(class_weight={key: 2}).fit(X, y)
        np.testing.assert_array_equal(model.weights_, expected)
        model.save(tmp_path / "model.npz")
        loaded = load(tmp_path / "model.npz")
        assert (
            loaded.partial_fit(X, y_other_unit, classes=y_other_unit[:3]).score(
                X, y_other_unit
            )
            == 1
        )
    assert model.score(X, y_other_unit + np.timedelta64(1, "ns")) == 0


@pytest.mark.parametrize(
    "y", [np.array([0, 1, 2, 0], "M8[ns]"), [b"0", b"1", b"2", b"0"]]
)
def test_score_rejects_labels_of_another_type(y):
    with pytest.raises(ValueError, match="labels of the same type"):
        Perceptron().fit(X, [0, 1, 2, 0]).score(X, y)
