"""Command-line flags: those of `mlpack_perceptron`, and others in the same style."""

import argparse
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from .._config import ENGINES, MarginParameters, MulticlassParameters, SignParameters
from .._parameters import COLUMN_TYPE_NAMES, is_column_type
from .messages import PROGRAM_NAME, print_error

ESTIMATOR_FLAGS = {
    name: option
    for group in (MulticlassParameters, SignParameters)
    for name, option in group._declarations.items()
    if option.help
} | {"solver": MarginParameters._declarations["solver"]}
"""The estimator parameters that are exposed as flags, by parameter name."""

_DESCRIPTION = """\
Train a perceptron on a table, or predict with one. mlpack_perceptron's commands
work unchanged. Tables are CSV and other delimited text, .npy, Parquet, ARFF,
LIBSVM or Armadillo. They may be compressed, and - is standard input."""
_EXAMPLES = f"""\
examples:
  {PROGRAM_NAME} -t train.csv --label_column species --accurate -M model.npz
  {PROGRAM_NAME} -m model.npz -T test.csv -P predictions.csv"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_error(f"error: {message}. See --help.")
        sys.exit(2)


def _parse_non_negative_int(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a non-negative integer")
    return int(text)


def _parse_delimiter(text: str) -> str:
    character = {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)
    if len(character.encode()) != 1 or character in '"\r\n':
        raise argparse.ArgumentTypeError(
            "expected one ASCII character, 'tab' or 'space'"
        )
    return character


def _parse_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding") from None
    return name


def _parse_column_type(text: str) -> tuple[str, str]:
    column, _, column_type = text.rpartition("=")
    if not (column and is_column_type(column_type)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not COLUMN=TYPE, where TYPE is "
            f"{', '.join(COLUMN_TYPE_NAMES)} or a date format such as %d/%m/%Y"
        )
    return column, column_type


def _add_file_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = partial(
        parser.add_argument_group("files").add_argument, type=Path, metavar="FILE"
    )
    add_argument("-t", "--training_file", help="the table to train on")
    add_argument("-l", "--labels_file", help="training labels (default: last column)")
    add_argument(
        "-m", "--input_model_file", help="model to load; with -t, continue training"
    )
    add_argument(
        "-M", "--output_model_file", help=".npz, .onnx, or mlpack's .bin, .json or .xml"
    )
    add_argument(
        "-T", "--test_file", help="rows to predict; if labeled, print accuracy"
    )
    add_argument("-L", "--test_labels_file", help="test labels, if in a separate file")
    add_argument(
        "-P", "--predictions_file", help="predicted labels (default: standard output)"
    )
    add_argument(
        "--probabilities_file", help="class probabilities, one column per class"
    )
    add_argument("--plot_file", help="decision boundary (2 features) or training curve")


def _add_table_arguments(parser: argparse.ArgumentParser) -> None:
    description = (
        "A COLUMN is a name, a 1-based index, or a range of indices such as 2-5."
    )
    add_argument = parser.add_argument_group("reading tables", description).add_argument
    add_argument("--label_column", metavar="COLUMN", help="default: the last column")
    add_columns_argument = partial(add_argument, nargs="+", metavar="COLUMN")
    add_columns_argument("--feature_columns", help="default: all other columns")
    add_columns_argument("--ignore_columns", help="columns to exclude, such as an ID")
    add_columns_argument(
        "--text_columns", help="treat as categorical or free text, even if numeric"
    )
    add_argument(
        "--column_types",
        nargs="+",
        type=_parse_column_type,
        metavar="COLUMN=TYPE",
        help=f"{', '.join(COLUMN_TYPE_NAMES)} or a date format (default: inferred)",
    )
    add_argument(
        "--fill_missing",
        action="store_true",
        help="impute with the mean, or a missing category",
    )
    add_argument("--header", choices=["yes", "no"], help="whether line 1 is a header")
    add_argument(
        "--delimiter", type=_parse_delimiter, help="one character, 'tab' or 'space'"
    )
    add_argument("--decimal_comma", action="store_true", help="parse 1,5 as 1.5")
    add_argument(
        "--skip_lines",
        type=_parse_non_negative_int,
        default=0,
        metavar="N",
        help="skip the first N lines",
    )
    add_argument(
        "--encoding", type=_parse_encoding, default="utf-8", help="default: utf-8"
    )


def _add_training_arguments(parser: argparse.ArgumentParser) -> None:
    description = "With -m, omitted options keep the model's values."
    add_argument = parser.add_argument_group("training", description).add_argument
    add_argument(
        "-n",
        "--max_iterations",
        type=_parse_non_negative_int,
        metavar="N",
        help=(
            f"maximum epochs (default: {MulticlassParameters.max_iter}; with "
            "--accurate or --hidden, 6 to 20)"
        ),
    )
    model_group = parser.add_argument_group("model").add_mutually_exclusive_group()
    add_estimator_flag = partial(
        model_group.add_argument, dest="estimator", action="store_const"
    )
    accurate_help = "standardize, shuffle, average and use a margin"
    add_estimator_flag("--accurate", const="MarginPerceptron", help=accurate_help)
    hidden_help = "like --accurate, with a hidden layer"
    add_estimator_flag("--hidden", const="HiddenLayerPerceptron", help=hidden_help)
    add_estimator_flag(
        "--sign", const="SignPerceptron", help="train the binary sign perceptron"
    )
    for name, option in ESTIMATOR_FLAGS.items():
        assert option.constraint is not None
        help_text = str(option.help)
        if name not in MarginParameters._declarations:
            help_text = f"with --sign: {help_text}"
        if option.default:
            help_text += (
                f" (default: {'yes' if option.default is True else option.default})"
            )
        argument_options = _get_argument_options(option.constraint.cli_type)
        add_argument(
            f"--{option.flag or name}", dest=name, help=help_text, **argument_options
        )


def _get_argument_options(value_type: Any) -> dict[str, Any]:
    """Return `add_argument` options for a type, or for a collection of choices."""
    options_by_type: dict[Any, dict[str, Any]] = {
        bool: {"action": argparse.BooleanOptionalAction},
        int: {"type": _parse_non_negative_int, "metavar": "N"},
        float: {"type": float, "metavar": "NUMBER"},
        list: {"nargs": "+", "metavar": "LABEL"},
    }
    return options_by_type.get(value_type, {"choices": value_type})


def _add_backend_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument_group("backend").add_argument
    add_argument(
        "--backend", choices=["numpy", "torch", "cupy", "jax"], default="numpy"
    )
    add_argument("--device", help="such as cpu, cuda or cuda:1")
    add_argument(
        "--dtype", choices=["float32", "float64"], help="the precision of a new model"
    )
    add_argument("--engine", choices=ENGINES, default="auto")


def _print_flag_help(parser: argparse.ArgumentParser, flag: str) -> NoReturn:
    """Print the help entry of `flag`, or the whole help if it is empty, and exit."""
    entries = re.split(r"\n(?=  -|\S|\n)", parser.format_help())
    flag_pattern = re.compile(rf"^  (-.*, )?--?{re.escape(flag.lstrip('-'))}\b")
    if flag and not (entries := list(filter(flag_pattern.match, entries))):
        parser.error(f"--info: unknown flag {flag!r}")
    print(*entries, sep="\n")
    sys.exit(0)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse and cross-check the flags. A usage error exits with status 2."""
    parser = _Parser(
        PROGRAM_NAME,
        usage="%(prog)s [-t TABLE] [-m MODEL] [-T TABLE] [options]",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_argument = parser.add_argument
    add_argument(
        "-v", "--verbose", action="store_true", help="report how each table was parsed"
    )
    add_argument(
        "--largest_weights",
        type=_parse_non_negative_int,
        metavar="N",
        help="list the N largest weights per class",
    )
    add_argument(
        "-V", "--version", action="version", version=f"{PROGRAM_NAME} {__version__}"
    )
    for add_group in (
        _add_file_arguments,
        _add_table_arguments,
        _add_training_arguments,
        _add_backend_arguments,
    ):
        add_group(parser)
    add_argument(
        "--info", nargs="?", const="", metavar="FLAG", help="show the help for one flag"
    )
    args = parser.parse_args(argv)
    if args.info is not None:
        _print_flag_help(parser, args.info)
    if list(vars(args).values()).count(Path("-")) > 1:
        parser.error("only one file can be -, which is standard input")

    if not (args.training_file or args.input_model_file):
        parser.error("pass a training table with -t, or a model with -m")
    for flag, required_flag in [
        ("labels_file", "training_file"),
        ("test_labels_file", "test_file"),
        ("predictions_file", "test_file"),
        ("probabilities_file", "test_file"),
    ]:
        if getattr(args, flag) and not getattr(args, required_flag):
            parser.error(f"--{flag} needs --{required_flag}")
    if args.probabilities_file and args.training_file and args.probability is None:
        args.probability = True
    return args
