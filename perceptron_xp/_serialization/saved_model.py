"""The contents of a model file, and the errors raised while reading one."""

from dataclasses import dataclass
from typing import Any

from .._fitted_model import FittedModel


@dataclass(frozen=True)
class SavedModel:
    """The contents of a model file."""

    estimator_name: str
    """The estimator's class name."""
    params: dict[str, Any]
    """The constructor arguments. Omitted ones take their defaults."""
    fitted_model: FittedModel


class ModelFileError(ValueError):
    """A file cannot be read. The caller prefixes the message with the file name."""


def make_truncation_error() -> ModelFileError:
    """Return the error for a file that ends prematurely."""
    return ModelFileError("is truncated: it ends before the model does. Copy it again")


def make_corruption_error(reason: object) -> ModelFileError:
    """Return the error for a file of the expected format with invalid contents."""
    return ModelFileError(f"is corrupt: {reason}")


def make_format_error(format_name: str) -> ModelFileError:
    """Return the error for a file of another format. `format_name` has an article."""
    return ModelFileError(f"is not {format_name} model file")


def make_version_error(file_version: int, supported_version: int) -> ModelFileError:
    """Return the error for a file with a newer format version."""
    return ModelFileError(
        f"has format version {file_version}, which is newer than the version "
        f"{supported_version} that this release reads. Upgrade perceptron-xp"
    )


def validate_field(condition: object, reason: str) -> None:
    """Raise a corruption error with `reason` unless `condition` is true."""
    if not condition:
        raise make_corruption_error(reason)
