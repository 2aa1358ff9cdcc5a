"""Running Python code in a subprocess."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="uses Linux system calls"
)
PRELUDE = """
import os, sys, warnings
import numpy as np
from benchmarks.workloads import make_linear_dataset
from perceptron_xp import Perceptron
warnings.simplefilter("ignore")
"""


def run_in_subprocess(code, prelude=PRELUDE, **environment):
    """Run `code` in a new process, and return its stripped stdout."""
    result = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        env=os.environ | environment,
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
