"""Model files: the native `.npz` format, mlpack's, and ONNX for writing only."""

import io
import os
from pathlib import Path
from typing import IO, Any, BinaryIO

from .._config import ESTIMATOR_PARAMETERS
from .._preprocessing.schema import TableSchema
from .._utils.array_api import HostArray
from . import mlpack, npz
from .atomic_write import open_atomic
from .saved_model import ModelFileError, SavedModel, make_corruption_error

__all__ = [
    "SUFFIXES",
    "ModelFile",
    "SavedModel",
    "check_format_supports",
    "read_model",
    "write_model",
]

type ModelFile = str | os.PathLike[str] | IO[bytes]

SUFFIXES = (".npz", ".onnx", *mlpack.SUFFIXES)


def check_format_supports(
    path: Path, classes: HostArray, schema: TableSchema | None, has_hidden_layer: bool
) -> None:
    """Raise ValueError unless the format of `path` can store such a model.

    Parameters
    ----------
    path : Path
    classes : ndarray
        The class labels. mlpack's formats store only non-negative integers.
    schema : TableSchema or None
        The input schema. mlpack's formats support only plain numeric features.
    has_hidden_layer : bool
        mlpack's formats store only linear models.
    """
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(
            f"A model file's name must end in .npz, or in .bin, .json or .xml for "
            f"mlpack's formats, or in .onnx, but it is {path}."
        )
    if suffix in mlpack.SUFFIXES:
        if has_hidden_layer:
            raise ValueError(
                "mlpack's files hold a linear model, but this one has a hidden layer. "
                "Save it as .npz."
            )
        is_zero_based = (
            schema and schema.source_layout and schema.source_layout.zero_based
        )
        if schema and (is_zero_based or not schema.is_numeric):
            unsupported = (
                "zero-based feature indices"
                if is_zero_based
                else "categories, text, dates or missing-value indicators"
            )
            raise ValueError(
                f"mlpack's model files can't hold the {unsupported} that this model "
                "needs. Save it as .npz."
            )
        mlpack.check_labels(classes)


def write_model(saved_model: SavedModel, target: ModelFile) -> None:
    """Write `saved_model` in the format given by the suffix of `target`.

    A path is replaced atomically. A file object without a known suffix gets `.npz`.
    """
    if isinstance(target, str | os.PathLike):
        path = Path(target)
    else:
        _check_binary_file(target, "write")
        path = Path(str(getattr(target, "name", "")))
        path = path if path.suffix.lower() in SUFFIXES else Path("model.npz")
    fitted_model = saved_model.fitted_model
    check_format_supports(
        path,
        fitted_model.class_order.labels,
        fitted_model.state.schema,
        bool(fitted_model.state.hidden_layer),
    )
    if isinstance(target, str | os.PathLike):
        with open_atomic(path) as file:
            _write_format(saved_model, file, path.suffix.lower())
    else:
        # Buffered, so that `target` needs no `seek`, and an error leaves it unchanged.
        _write_format(saved_model, buffer := io.BytesIO(), path.suffix.lower())
        target.write(buffer.getvalue())


def _write_format(saved_model: SavedModel, file: BinaryIO, suffix: str) -> None:
    if suffix == ".onnx":
        from .._export.onnx_model import build_onnx_model

        onnx_model = build_onnx_model(saved_model.fitted_model.predictor)
        file.write(onnx_model.SerializeToString())
    elif suffix in mlpack.SUFFIXES:
        mlpack.write_model(saved_model, file, suffix)
    else:
        npz.write_model(saved_model, file)


def _check_binary_file(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError(
            f"A model file is binary, but this one is open in text mode. Open it with "
            f"mode '{method[0]}b'."
        )
    if not hasattr(file, method):
        alternative = ""
        if method == "read":
            alternative = (
                " Wrap bytes in io.BytesIO. From mlpack's binding, pass "
                "result['output_model']."
            )
        raise TypeError(
            f"path must be a path or a binary file object, but it is a "
            f"{type(file).__name__}.{alternative}"
        )


def read_model(source: ModelFile) -> SavedModel:
    """Read a model from a path, a file object or a model of mlpack's Python binding.

    For a path, any suffix other than mlpack's is read as `.npz`. A file object is read
    from its current position to its end, and its content determines the format.

    Raises
    ------
    ValueError
        If the file is truncated, corrupt, of another format, or from a newer release.
    """
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        with path.open("rb") as file:
            return _read_format(file, path.suffix.lower(), str(path))
    if (data := mlpack.serialize_binding_model(source)) is not None:
        return _read_format(io.BytesIO(data), ".bin", "The mlpack model")
    _check_binary_file(source, "read")
    if not (data := source.read()):
        raise ValueError(
            "The file object is empty, or positioned at its end. After writing to it, "
            "call seek(0)."
        )
    suffix = mlpack.detect_suffix(data) or ".npz"
    return _read_format(io.BytesIO(data), suffix, "The file object")


def _read_format(file: BinaryIO, suffix: str, name: str) -> SavedModel:
    """Read `file` in the format of `suffix`. `name` identifies it in errors."""
    if suffix == ".onnx":
        raise ValueError(
            f"{name} is an ONNX export, which only an ONNX runtime reads. Save the "
            "model as .npz to load it again."
        )
    try:
        if suffix in mlpack.SUFFIXES:
            saved_model = mlpack.read_model(file, suffix)
        else:
            file_size = file.seek(0, os.SEEK_END)
            file.seek(0)
            saved_model = npz.read_model(file, file_size)
    except ModelFileError as error:
        raise ValueError(f"{name} {error}.") from None
    except MemoryError:
        raise
    except Exception as error:  # parsers raise arbitrary types for invalid input
        reason = f"{type(error).__name__}: {error}".rstrip(".")
        raise ValueError(f"{name} {make_corruption_error(reason[:200])}.") from error
    parameter_class = ESTIMATOR_PARAMETERS.get(saved_model.estimator_name)
    if (
        parameter_class is None
        or not saved_model.params.keys() <= parameter_class._declarations.keys()
    ):
        raise ValueError(
            f"{name} holds a {saved_model.estimator_name}, or parameters of one, that "
            "this release doesn't know. If a newer one wrote it, upgrade perceptron-xp."
        )
    return saved_model
