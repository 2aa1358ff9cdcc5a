"""The native model format: an uncompressed `.npz` with a JSON header.

The header holds the model record and the estimator's parameters. Each array is stored
as a separate archive member, to which the header refers by name.
"""

import io
import json
import math
import zipfile
from collections.abc import Callable, Mapping
from datetime import date, timedelta
from functools import partial
from numbers import Integral, Real
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from .._parameters import UnsavedFunction
from .._utils.array_api import HostArray, to_host
from .._utils.labels import as_numpy_time
from .record import check_version, from_record, get_field, to_record
from .saved_model import (
    SavedModel,
    make_format_error,
    make_truncation_error,
    validate_field,
)

_HEADER_NAME = "perceptron_xp"
_ZIP_MAGIC = b"PK\x03\x04"


def to_json(value: Any, name: str, arrays: dict[str, HostArray]) -> Any:
    """Convert `value` to JSON types, moving arrays out of line.

    Parameters
    ----------
    value : object
        A parameter value or record field. A callable is stored by name only.
    name : str
        The dotted path of `value`, used as its array name and in error messages.
    arrays : dict
        Output: receives each array that the result refers to.
    """
    if type(value) in (str, int):  # fast path: most values of a table schema
        return value
    if isinstance(value, date | timedelta | np.datetime64 | np.timedelta64):
        arrays[name] = np.asarray(as_numpy_time(value))
        return {"array": name}
    if isinstance(value, np.generic):
        value = value.item()
    match value:
        case None | bool() | str():
            return value
        case Integral():
            return int(value)
        case Real():
            return float(value)
        case bytes():
            return {"bytes": value.hex()}
        case list() | tuple() | range():
            return [to_json(v, f"{name}.{i}", arrays) for i, v in enumerate(value)]
        case Mapping():
            return {"dict": to_json(list(value.items()), name, arrays)}
        case np.random.Generator() | np.random.RandomState():
            return None  # the model stores the one seed that was drawn from it
        case UnsavedFunction():
            return {"function": value.name}
        case _ if callable(value):
            return {"function": getattr(value, "__name__", type(value).__name__)}
    array = to_host(value)
    if array.dtype.kind not in "OT":
        arrays[name] = array
        return {"array": name}
    if array.ndim == 0:
        raise TypeError(
            f"A model file can't hold the {type(value).__name__} in {name}. Use "
            "numbers or strings there, or set it to None before saving."
        )
    type_tag = "objects" if array.dtype.kind == "O" else "strings"
    return {type_tag: to_json(array.tolist(), name, arrays)}


def from_json(value: Any, read_array: Callable[[str], HostArray]) -> Any:
    """Invert `to_json`. `read_array` returns an archive member by name."""
    match value:
        case list():
            return [from_json(item, read_array) for item in value]
        case {"bytes": str(hex_digits)}:
            return bytes.fromhex(hex_digits)
        case {"dict": list(pairs)}:
            return dict(from_json(pairs, read_array))
        case {"function": str(name)}:
            return UnsavedFunction(name)
        case {"array": str(name)}:
            return read_array(name)[()]  # a 0-d array becomes a datetime scalar
        case {"objects": list(items)}:
            return np.array(from_json(items, read_array), object)
        case {"strings": list(items)}:
            return np.array(items, np.dtypes.StringDType())
        case dict():
            raise ValueError(f"it has a value of unknown type {list(value)[:3]}")
    return value


def write_model(saved_model: SavedModel, file: BinaryIO) -> None:
    """Write `saved_model` to `file`, with the header as the first member."""
    fields = to_record(saved_model.fitted_model) | {
        "estimator": saved_model.estimator_name
    }
    arrays: dict[str, Any] = {}
    header = {name: to_json(value, name, arrays) for name, value in fields.items()}
    header["params"] = {
        name: to_json(value, f"params.{name}", arrays)
        for name, value in saved_model.params.items()
    }
    np.savez(file, **{_HEADER_NAME: np.array(json.dumps(header).encode()), **arrays})


def read_model(file: BinaryIO, file_size: int) -> SavedModel:
    """Read a model from `file`, whose length `file_size` bounds all allocations."""
    prefix = file.read(64)
    if not _ZIP_MAGIC.startswith(prefix[:4]):
        raise make_format_error("a perceptron_xp")
    if not zipfile.is_zipfile(file):  # the central directory at the end is missing
        raise make_truncation_error()
    with zipfile.ZipFile(file) as archive:
        # The header is the first member, so its name is in `prefix` even if the
        # central directory is corrupt.
        if (
            f"{_HEADER_NAME}.npy" not in archive.namelist()
            and _HEADER_NAME.encode() not in prefix
        ):
            raise make_format_error("a perceptron_xp")
        total_member_size = sum(member.file_size for member in archive.infolist())
        validate_field(
            total_member_size <= file_size,
            "it is compressed, or declares more bytes than it has",
        )
        read_array = partial(_read_array, archive, {})
        header = json.loads(read_array(_HEADER_NAME).item())
        check_version(header)
        params = {
            name: from_json(v, read_array) for name, v in header.pop("params").items()
        }
        record = {name: from_json(value, read_array) for name, value in header.items()}
    return SavedModel(get_field(record, "estimator", str), params, from_record(record))


def _read_array(
    archive: zipfile.ZipFile, cache: dict[str, HostArray], name: str
) -> HostArray:
    """Return the member `name`, after verifying its checksum and declared size."""
    if name not in cache:
        member = archive.getinfo(f"{name}.npy")
        is_uncompressed = member.compress_type == zipfile.ZIP_STORED
        validate_field(
            is_uncompressed and member.compress_size == member.file_size,
            f"{name} is compressed",
        )
        data = io.BytesIO(archive.read(member))
        validate_field(
            npy.read_magic(data) == (1, 0), f"{name} has an unsupported .npy version"
        )
        shape, _, dtype = npy.read_array_header_1_0(data)
        validate_field(
            not dtype.hasobject, f"{name} holds a pickle, which is never loaded"
        )
        has_declared_size = (
            math.prod(shape) * dtype.itemsize == member.file_size - data.tell()
        )
        validate_field(
            has_declared_size and dtype.itemsize,
            f"{name} differs from the size in its header",
        )
        data.seek(0)
        array = npy.read_array(data, allow_pickle=False)
        cache[name] = array.astype(dtype.newbyteorder("="), copy=False)
    return cache[name]
