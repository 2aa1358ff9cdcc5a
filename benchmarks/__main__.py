"""The entry point of the benchmark suites: `python -m benchmarks SUITE`."""

import ast
from importlib import import_module
from pathlib import Path

from perceptron_xp import compile_kernels

from .arguments import create_parser, settings, validate_arguments

SUITES = (
    "plain_rule",
    "random_shapes",
    "small_tables",
    "training_options",
    "input_kinds",
    "awkward_data",
    "margin_tables",
    "hard_tables",
    "raw_tables",
    "hidden_layer",
    "streams",
    "first_call",
    "interfaces",
    "sparse_rows",
    "command_line",
    "large_data",
    "gpu",
)
"""The suite modules. Each has a one-line docstring and `run_suite(tiny)`, and may list
`REQUIRED_DATASETS` (.npz files in --data) and lazily imported `REQUIRED_LIBRARIES`."""


def build_description():
    """Build the --help text. Suites are parsed, not imported: a peer may be missing."""
    lines = ["Benchmark perceptron_xp against its peers. Use an idle machine.", ""]
    lines.append("suites:")
    for name in SUITES:
        source = Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8")
        summary = ast.get_docstring(ast.parse(source)).splitlines()[0]
        lines.append(f"  {name:18}{summary}")
    footer = "Each takes minutes. To compare array libraries, run benchmarks.backends."
    return "\n".join([*lines, "", footer])


def import_suite(parser, name):
    try:
        return import_module(f".{name}", __package__)
    except ModuleNotFoundError as error:
        return parser.error(f"suite {name} requires the library {error.name}")


def main(argv=None):
    parser = create_parser("benchmarks", build_description())
    parser.add_argument("suites", nargs="+", choices=SUITES, metavar="SUITE")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIRECTORY",
        help="dataset directory; see docs/performance.md",
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="random seed for generated data and shapes"
    )
    parser.add_argument(
        "--tiny", action="store_true", help="run a smoke test on minimal data"
    )
    parser.add_argument(
        "--mlpack",
        default=settings.mlpack,
        metavar="PROGRAM",
        help="mlpack executable for the command_line suite (default: %(default)s)",
    )
    vars(settings).update(vars(parser.parse_args(argv)))
    suites = [import_suite(parser, name) for name in settings.suites]
    datasets, libraries = (
        [name for suite in suites for name in getattr(suite, attribute, ())]
        for attribute in ("REQUIRED_DATASETS", "REQUIRED_LIBRARIES")
    )
    filenames = [f"{name}.npz" for name in datasets]
    validate_arguments(parser, settings, filenames, libraries)
    if not settings.tiny:
        compile_kernels()
    for suite in suites:
        suite.run_suite(settings.tiny)


if __name__ == "__main__":
    main()
