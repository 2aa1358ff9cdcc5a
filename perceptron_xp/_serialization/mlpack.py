"""`mlpack_perceptron` model files: an iteration limit, weights, biases and labels."""

import struct
from typing import Any, BinaryIO

import numpy as np

from .._config import MulticlassParameters
from .._core.class_order import ClassOrder
from .._core.weights import LinearModel, WeightState
from .._fitted_model import FittedModel, TrainingState, WeightOrigin
from .._parameters import is_count
from .._utils.array_api import FLOAT64, HostArray
from . import cereal
from .cereal import SHAPE_KEYS, VERSION_KEY, Tree
from .record import validate_model
from .saved_model import (
    SavedModel,
    make_format_error,
    make_truncation_error,
    make_version_error,
    validate_field,
)

SUFFIXES = (".bin", ".json", ".xml")
_FORMAT_NAME = "an mlpack perceptron"
_BINARY_HEADER = struct.Struct("<IIQ")
_BINARY_SHAPE = struct.Struct("<QQQ")


def check_labels(classes: HostArray, advice: str = "Save it as .npz") -> None:
    """Raise ValueError, ending with `advice`, unless all `classes` fit in uint64."""
    for label in classes.tolist():
        is_number = classes.dtype.kind in "iufO" and isinstance(label, int | float)
        if not (is_number and 0 <= label < 2**64):
            raise ValueError(
                f"mlpack's files hold only labels that are non-negative "
                f"integers, but this model has the label {label!r}. {advice}."
            )


def write_model(saved_model: SavedModel, file: BinaryIO, suffix: str) -> None:
    """Write the prediction weights in raw units, with classes in tie-breaking order."""
    classes = saved_model.fitted_model.class_order.labels
    model = saved_model.fitted_model.predictor.to_raw_units(FLOAT64)
    n_features, n_classes = model.weights.shape
    declared_max_iter: Any = saved_model.params.get("max_iter")
    max_iter = min(
        int(
            declared_max_iter
            if is_count(declared_max_iter)
            else MulticlassParameters.max_iter
        ),
        2**64 - 1,
    )
    perceptron = [
        (VERSION_KEY, 0),
        ("maxIterations", max_iter),
        (
            "weights",
            _to_matrix_tree(
                (n_features, n_classes, 0), model.weights.ravel("F").tolist()
            ),
        ),
        ("biases", _to_matrix_tree((n_classes, 1, 1), model.biases.tolist())),
    ]
    labels = _to_matrix_tree(
        (n_classes, 1, 1), [int(label) for label in classes.tolist()]
    )
    tree = [("model", [(VERSION_KEY, 0), ("p", perceptron), ("map", labels)])]
    if suffix == ".bin":
        file.write(cereal.to_binary(tree))
    else:
        encode = cereal.to_json if suffix == ".json" else cereal.to_xml
        file.write(encode(tree).encode())


def _to_matrix_tree(shape: tuple[int, int, int], elements: list[Any]) -> Tree:
    """Return an Armadillo matrix node. `elements` are in column-major order."""
    return [
        *zip(SHAPE_KEYS, shape, strict=True),
        *(("elem", element) for element in elements),
    ]


def detect_suffix(data: bytes) -> str | None:
    """Return the suffix of the mlpack format that `data` starts like, if any."""
    first_byte = data[:64].lstrip()[:1]
    return {b"{": ".json", b"<": ".xml", b"\0": ".bin"}.get(first_byte)


def serialize_binding_model(model: Any) -> bytes | None:
    """Return the binary archive of a model of mlpack's Python binding, or else None."""
    model_type = type(model)
    if model_type.__module__.partition(".")[0] != "mlpack":
        return None
    if model_type.__name__ != "PerceptronModelType":
        raise TypeError(
            f"The mlpack object is a {model_type.__name__}, but only the output_model "
            "of mlpack.perceptron can be loaded."
        )
    return bytes(model.__getstate__())


def read_model(file: BinaryIO, suffix: str) -> SavedModel:
    """Read an mlpack model as a `Perceptron`. `suffix` selects the encoding."""
    data = file.read()
    if suffix == ".bin":
        max_iter, weights, biases, labels = _from_binary(data)
    else:
        parse = cereal.from_json if suffix == ".json" else cereal.from_xml
        max_iter, weights, biases, labels = _from_tree(parse(data))
    vector_shape = (weights.shape[1], 1)
    validate_field(
        biases.shape == labels.shape == vector_shape,
        "its weights, biases and labels differ in size",
    )
    classes = labels[:, 0].astype(np.int64 if (labels < 2**63).all() else np.uint64)
    state = WeightState(LinearModel(np.vstack([weights, biases.T])))
    validate_field(
        np.isfinite(state.model.parameters).all(), "its weights aren't all finite"
    )
    fitted_model = validate_model(
        FittedModel(TrainingState(state, ClassOrder(classes), WeightOrigin.IMPORTED))
    )
    params = {"max_iter": max_iter, "classes": classes.tolist()}
    return SavedModel("Perceptron", params, fitted_model)


def _check_versions(*versions: int) -> None:
    if any(versions):
        raise make_version_error(max(versions), 0)


def _from_binary(data: bytes) -> tuple[int, HostArray, HostArray, HostArray]:
    """Return `(max_iter, weights, biases, labels)` from a binary archive."""
    offset = 0

    def read_bytes(size: int) -> memoryview:
        nonlocal offset
        if size > len(data) - offset:
            raise make_truncation_error()
        offset += size
        return memoryview(data)[offset - size : offset]

    def read_matrix(dtype: str, vec_state: int) -> HostArray:
        n_rows, n_columns, actual_vec_state = _BINARY_SHAPE.unpack(
            read_bytes(_BINARY_SHAPE.size)
        )
        # The format has no magic number, so it is detected by plausible values.
        if actual_vec_state != vec_state or max(n_rows, n_columns) > 2**31:
            raise make_format_error(_FORMAT_NAME)
        return (
            np.frombuffer(read_bytes(8 * n_rows * n_columns), dtype)
            .reshape(n_columns, n_rows)
            .T
        )

    if any(data[1:4] + data[5:8]):  # both version numbers are below 256
        raise make_format_error(_FORMAT_NAME)
    *versions, max_iter = _BINARY_HEADER.unpack(read_bytes(_BINARY_HEADER.size))
    _check_versions(*versions)
    fields = (
        max_iter,
        read_matrix("<f8", 0),
        read_matrix("<f8", 1),
        read_matrix("<u8", 1),
    )
    validate_field(offset == len(data), "there are bytes after the model")
    return fields


def _from_tree(tree: Any) -> tuple[int, HostArray, HostArray, HostArray]:
    """Return `(max_iter, weights, biases, labels)` from a JSON or XML tree."""
    try:
        [(_, members)] = tree  # mlpack's CLI and bindings use different root names
        model = dict(members)
        perceptron = dict(model["p"])
    except (KeyError, TypeError, ValueError):
        raise make_format_error(_FORMAT_NAME) from None
    _check_versions(int(model[VERSION_KEY]), int(perceptron[VERSION_KEY]))
    validate_field(
        len(members) == 3 and len(model["p"]) == 4, "a field is missing or repeated"
    )
    return (
        int(perceptron["maxIterations"]),
        _from_matrix_tree(perceptron["weights"], np.float64),
        _from_matrix_tree(perceptron["biases"], np.float64),
        _from_matrix_tree(model["map"], np.uint64),
    )


def _from_matrix_tree(tree: Tree, dtype: type) -> HostArray:
    members = dict(tree)
    n_rows, n_columns = int(members["n_rows"]), int(members["n_cols"])
    elements = [element for name, element in tree if name == "elem"]
    has_declared_size = (
        min(n_rows, n_columns) >= 0 and len(elements) == n_rows * n_columns
    )
    validate_field(has_declared_size, "a matrix differs from its declared size")
    return np.array(elements, dtype).reshape(n_columns, n_rows).T
