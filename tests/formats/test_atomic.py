"""An interrupted save leaves the existing file intact."""

import subprocess
import sys

import pytest

from perceptron_xp import load

from .models import DATA_DIRECTORY

OLD_CONTENTS = b"the old model"


def run_save_script(code, path):
    path.write_bytes(OLD_CONTENTS)
    command = [sys.executable, "-B", "-c", code, path, DATA_DIRECTORY / "model.bin"]
    return subprocess.run(
        command, cwd=DATA_DIRECTORY.parents[2], capture_output=True, text=True
    )


@pytest.mark.parametrize("suffix", [".npz", ".json"])
def test_write_error_preserves_existing_file(tmp_path, suffix):
    code = """if True:
        import resource, sys
        from perceptron_xp import _serialization
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        _serialization.write_model(_serialization.read_model(sys.argv[2]), sys.argv[1])
    """
    path = tmp_path / f"model{suffix}"
    assert f"File too large: '{path}'" in run_save_script(code, path).stderr
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [OLD_CONTENTS]


def test_sigkill_during_write_preserves_existing_file(tmp_path):
    code = """if True:
        import os, pathlib, sys
        from perceptron_xp._serialization.atomic_write import open_atomic
        with open_atomic(pathlib.Path(sys.argv[1])) as file:
            file.write(bytes(100_000))
            os.kill(os.getpid(), 9)
    """
    assert run_save_script(code, tmp_path / "model.npz").returncode == -9
    assert (tmp_path / "model.npz").read_bytes() == OLD_CONTENTS


def test_save_preserves_permissions_and_symlink(tmp_path):
    target, link = tmp_path / "target.bin", tmp_path / "link.bin"
    target.touch(0o600)
    link.symlink_to(target)
    load(DATA_DIRECTORY / "model.bin").save(link)
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600
    assert target.read_bytes() == (DATA_DIRECTORY / "model.bin").read_bytes()
