"""Formatting of single-line diagnostics for standard error."""

import sys

PROGRAM_NAME = "perceptron-xp"
_PIP_REQUIREMENTS = {
    "onnx": "'perceptron-xp[onnx]'",
    "polars": "'perceptron-xp[cli]'",
    "matplotlib": "'perceptron-xp[plot]'",
}


def print_error(message: str) -> None:
    """Print an error or a note to standard error, collapsed to one line."""
    print(f"{PROGRAM_NAME}:", *message.split(), file=sys.stderr)


def format_error(error: Exception) -> str:
    """Return the user-facing message for `error`, with a fix where one is known."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, ModuleNotFoundError) and error.name:
        name = error.name.partition(".")[0]
        return (
            f"{name} is required. Run: pip install {_PIP_REQUIREMENTS.get(name, name)}"
        )
    if isinstance(error, MemoryError):
        return f"out of memory. Use a .npy table, which is memory-mapped. {error}"
    return str(error)


def format_count(count: int, noun: str, plural_suffix: str = "s") -> str:
    """Format `count` with a singular or plural `noun`, as in "1,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"
