"""Command-line arguments that the benchmarks share, and their validation."""

import argparse
import warnings
from importlib.util import find_spec
from pathlib import Path

from sklearn.exceptions import ConvergenceWarning

settings = argparse.Namespace(
    data=None,
    output=Path("benchmarks/results"),
    seed=0,
    tiny=False,
    mlpack="mlpack_perceptron",
)
"""The parsed arguments of `python -m benchmarks`, which the suites read."""


def create_parser(module_name, description):
    """Create a parser with --output, and silence ConvergenceWarning."""
    parser = argparse.ArgumentParser(
        f"python -m {module_name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--output",
        type=Path,
        default=settings.output,
        metavar="DIRECTORY",
        help="output directory, updated after each result (default: %(default)s)",
    )
    warnings.simplefilter("ignore", ConvergenceWarning)
    return parser


def validate_arguments(parser, arguments, filenames=(), libraries=()):
    """Exit unless --data has `filenames` and `libraries` are installed.

    Also creates the --output directory, so that it can't fail after a long run.
    """
    if directory := getattr(arguments, "data", None):
        if not directory.is_dir():
            parser.error(f"--data {directory} is not a directory")
        if missing := sorted({n for n in filenames if not (directory / n).exists()}):
            parser.error(f"--data {directory} is missing {', '.join(missing)}")
    if missing := sorted({name for name in libraries if not find_spec(name)}):
        parser.error(
            f"missing libraries: pip install {' '.join(missing).replace('_', '-')}. "
            "python -m benchmarks.backends requires no peer library and no data"
        )
    try:
        arguments.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output {arguments.output}: {error.strerror}")
