"""The `perceptron-xp` command.

To start quickly, it bypasses the estimators and imports scikit-learn only to parse
LIBSVM files.
"""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from .arguments import parse_arguments
from .messages import format_error, print_error


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command.

    Parameters
    ----------
    argv : sequence of str, default=None
        The arguments, without the program name. If None, `sys.argv` is used and the
        garbage collector is tuned for a short-lived process.

    Returns
    -------
    int
        The exit status: 0 on success, 1 after an error, 130 after Ctrl-C, or 141 after
        a broken pipe. A usage error raises `SystemExit(2)` instead.
    """
    args = parse_arguments(argv)
    if argv is None:
        # Running as the main program. Numba creates many objects that live until exit,
        # and garbage collection passes over them would be a large part of a short run.
        gc.set_threshold(500_000)
        atexit.register(gc.freeze)
    try:
        # Imported after argument parsing, so that --help does not wait for it.
        from .runner import run_command

        run_command(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print_error("interrupted")
        return 130
    except BrokenPipeError:
        # For example after `| head`. Redirect stdout, as Python flushes it at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MemoryError, ModuleNotFoundError, OSError, ValueError) as error:
        print_error(f"error: {format_error(error)}")
        return 1
    return 0
