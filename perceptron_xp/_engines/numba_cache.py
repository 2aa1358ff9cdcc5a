"""Compilation and disk caching of Numba kernels, and decorators for their helpers.

A kernel is a plain function that `compile_kernel` compiles for one signature. The
functions that it calls are registered with `register_inline` or one of its variants.
"""

import gc
import hashlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any, cast

import numba
from numba.core.registry import cpu_target
from numba.extending import overload, register_jitable

from .jit_runtime import announce_compilation

UNSUPPORTED_REASON = (
    "NUMBA_DISABLE_JIT is set. Unset it." if numba.config.DISABLE_JIT else None
)

# Kernels allocate nothing, so they don't need Numba's reference counting.
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
}
_SOURCES = {
    "cpu": (
        "numba_cache.py",
        "cpu/**/*.py",
        *(
            f"../_core/{name}.py"
            for name in ("error_bounds", "sparse_weights", "update_rule", "moments")
        ),
    ),
    "portable": ("numba_cache.py", "portable/loops.py", "portable/compiled_loops.py"),
}
"""Glob patterns of the files from which each engine's kernels take code, record types
or constants. A change in any of them invalidates that engine's cached kernels."""


def register_inline[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from kernels, into which it is inlined."""
    # Unlike `njit`, this doesn't recompile the function for each literal argument.
    return cast(F, register_jitable(forceinline=True, **_OPTIONS)(function))


def register_overload[F: Callable[..., Any]](
    python_function: Callable[..., Any],
) -> Callable[[F], F]:
    """Return a decorator for the replacement of `python_function` in kernels."""

    def register(function: F) -> F:
        options = {"forceinline": True, **_OPTIONS}
        overload(python_function, options, strict=False)(lambda *args: function)
        return function

    return register


def register_inline_if[F: Callable[..., Any]](
    flag: str, expected: bool = True
) -> Callable[[F], F]:
    """Like `register_inline`, for a function that is compiled only if a flag is set.

    Numba would otherwise compile the calls that a constant flag rules out, which slows
    down the first call of the kernel. The decorated function must return None.

    Parameters
    ----------
    flag : str
        The name of a literal field of the function's first argument, a named tuple.
    expected : bool, default=True
        The value of the field for which the function runs. Otherwise it is a no-op.
    """

    def register(function: F) -> F:
        def select_implementation(*args: Any) -> Callable[..., None]:
            flag_value = args[0][args[0].fields.index(flag)].literal_value
            return function if flag_value == expected else lambda *args: None

        overload(function, {"forceinline": True, **_OPTIONS}, strict=False)(
            select_implementation
        )
        return function

    return register


class _NotCachedError(Exception):
    """Aborts `call_if_cached` at a kernel that is not in the cache."""


class _ThreadState(threading.local):
    may_compile = True


_thread_state = _ThreadState()


def call_if_cached[T](function: Callable[[], T]) -> T | None:
    """Return `function()`, or None if it would have to compile a kernel."""
    try:
        _thread_state.may_compile = False
        return function()
    except _NotCachedError:
        return None
    finally:
        _thread_state.may_compile = True


def compile_kernel[F: Callable[..., Any]](kernel: F, *argument_types: Any) -> F:
    """Compile `kernel` for `argument_types`, or load it from the disk cache.

    Returns
    -------
    callable
        The compiled entry point. It bypasses Numba's type dispatch, which takes longer
        than a small prediction, and so does not check the types of its arguments.
    """
    dispatcher = _create_dispatcher(kernel, argument_types)
    if not (
        _thread_state.may_compile
        or dispatcher.signatures
        or _list_cache_files(dispatcher)
    ):
        raise _NotCachedError
    with _pause_garbage_collector(), announce_compilation():
        try:
            return cast(F, dispatcher.compile(argument_types))
        except Exception:  # a corrupt cache file can raise anything
            for file in _list_cache_files(dispatcher):
                with suppress(OSError):
                    file.unlink()
        # If only the write to the cache failed, the dispatcher has the machine code.
        if not dispatcher.signatures:
            dispatcher = _create_dispatcher(
                kernel, argument_types, use_disk_cache=False
            )
        return cast(F, dispatcher.compile(argument_types))


@cache  # also keeps alive the machine code that a dispatcher owns
def _create_dispatcher(
    kernel: Any, argument_types: Any, use_disk_cache: bool = True
) -> Any:
    # Numba detects changes only in the kernel's own file, and processes that cache two
    # signatures under one name can confuse them. A unique name per build and signature
    # prevents both.
    engine = "portable" if ".portable." in kernel.__module__ else "cpu"
    digest = hashlib.sha256(
        f"{_compute_build_fingerprint(engine)} {argument_types}".encode()
    ).hexdigest()
    renamed_kernel = FunctionType(kernel.__code__, kernel.__globals__)
    renamed_kernel.__qualname__ = f"{kernel.__name__}_{digest[:16]}"
    try:
        return numba.njit(cache=use_disk_cache, **_OPTIONS)(renamed_kernel)
    except RuntimeError:  # no cache directory is writable
        return numba.njit(**_OPTIONS)(renamed_kernel)


def _list_cache_files(dispatcher: Any) -> list[Path]:
    cache_directory = dispatcher.stats.cache_path
    return (
        list(Path(cache_directory).glob(f"*{dispatcher.__qualname__}*.nb?"))
        if cache_directory
        else []
    )


def _list_source_files(engine: str) -> list[Path]:
    """Return the sorted files that match the patterns in `_SOURCES[engine]`."""
    directory = Path(__file__).parent
    files: list[Path] = []
    for pattern in _SOURCES[engine]:
        matches = list(directory.glob(pattern))
        if not matches:  # edits to a renamed file wouldn't invalidate the cache
            raise FileNotFoundError(
                f"The pattern {pattern!r} in _SOURCES[{engine!r}] matches no file in "
                f"{directory}."
            )
        files += matches
    return sorted(files)


@cache
def _compute_build_fingerprint(engine: str) -> str:
    """Identify all that a kernel's machine code depends on, except its signature."""
    files = _list_source_files(engine)
    source_digest = hashlib.sha256(
        b"".join(file.read_bytes() for file in files)
    ).hexdigest()
    cpu_target_id = cpu_target.target_context.codegen().magic_tuple()
    toolchain = sys.version_info[:2], numba.__version__, numba.config.BOUNDSCHECK
    return f"{source_digest} {cpu_target_id} {toolchain}"


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Disable the garbage collector, which is slow on the compiler's many objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
