import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from perceptron_xp.cli import main
from tests.formats.models import DATA_DIRECTORY


@pytest.fixture(autouse=True)
def _use_sample_directory(tmp_path, monkeypatch):
    shutil.copytree(DATA_DIRECTORY, tmp_path, dirs_exist_ok=True)
    shutil.copy(Path(__file__).parents[2] / "examples" / "iris.csv", tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsys):
    """Run a command that must exit with status 0, and return its stdout and stderr."""

    def run_cli(command):
        exit_status, (out, err) = main(shlex.split(command)), capsys.readouterr()
        assert exit_status == 0, err
        return SimpleNamespace(out=out, err=err)

    return run_cli


@pytest.fixture
def get_cli_error(capsys):
    """Run a command that must fail, and return its single-line error message."""

    def get_cli_error(command):
        try:
            exit_status = main(shlex.split(command))
        except SystemExit as exit_error:
            exit_status = exit_error.code
        out, err = capsys.readouterr()
        assert exit_status
        assert not out
        [line] = [line for line in err.splitlines() if ": note: " not in line]
        return line

    return get_cli_error
