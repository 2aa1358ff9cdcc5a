"""Atomic file replacement: readers see either the old file or the complete new one."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def check_writable(path: Path) -> None:
    """Raise the OSError that `open_atomic(path)` would, where that is predictable."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise OSError(errno.ENOENT, "Its directory does not exist", str(path))
    if target.exists() and not target.is_file():
        raise OSError(
            errno.EEXIST, "It is a directory or a device, not a file", str(path)
        )
    modified_paths = [target.parent, target] if target.exists() else [target.parent]
    if not all(os.access(modified_path, os.W_OK) for modified_path in modified_paths):
        raise OSError(errno.EACCES, "It, or its directory, is read-only", str(path))


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` after it is synced to disk.

    If the block raises, `path` is unchanged and the temporary file is removed. An
    existing file's permission bits are preserved.
    """
    check_writable(path)
    target = Path(os.path.realpath(path))  # replace a symlink's target, not the link
    temporary_path = target.with_name(f".perceptron-xp-{os.urandom(6).hex()}.tmp")
    try:
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        error.filename = str(path) if error.errno else None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
