"""Compile a kernel for the types of its arguments, and launch it on the current stream.

This replaces `kernel[grid](...)`, which would use PyTorch's stream even for CuPy, take
longer than a small kernel runs, and recompile whenever an integer argument became 1 or
a multiple of 16. Arguments are positional. Only a `tl.constexpr` or an `Aligned`
argument specializes a kernel.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ..._utils.array_api import get_dtype_name
from ..base import KernelError
from ..jit_runtime import announce_compilation
from .device import TRITON_TYPE_NAMES, CudaDevice

IS_INTERPRETED: bool = triton.knobs.runtime.interpret

type Grid = tuple[int, int, int]

_TRITON_LOCK = threading.Lock()
"""Neither loading a kernel nor interpreting one is thread-safe."""


@dataclass(frozen=True)
class Aligned:
    """A hint that an integer, or an array's address, is divisible by `multiple_of`."""

    value: Any
    multiple_of: int


class ArgumentSpec(NamedTuple):
    """Everything that the compiler is told about one argument."""

    type: str
    multiple_of: int = 1
    constant: Any = None


_INTEGER_SPEC, _FLOAT_SPEC = ArgumentSpec("i64"), ArgumentSpec("fp32")
_POINTER_SPECS: dict[Any, ArgumentSpec] = {}
"""A cache, by the array library's dtype."""


class KernelVariant(NamedTuple):
    """A kernel with its signature and compiler options. It is the compilation key."""

    kernel: Any
    argument_specs: tuple[Any, ...]
    """For each argument, an `ArgumentSpec` or a named tuple of them."""
    num_warps: int
    num_stages: int
    max_registers: int | None
    """The limit per thread. None leaves it to ptxas."""

    def compile(self, capability: int) -> Any:
        """Compile for a compute capability, such as 90. This needs no GPU."""
        leaves = list(_iter_leaf_specs(self.argument_specs))
        source = ASTSource(
            self.kernel,
            dict(
                zip(
                    self.kernel.arg_names,
                    _get_type_names(self.argument_specs),
                    strict=True,
                )
            ),
            {path: spec.constant for path, spec in leaves if spec.type == "constexpr"},
            {
                path: [["tt.divisibility", spec.multiple_of]]
                for path, spec in leaves
                if spec.multiple_of > 1
            },
        )
        options = {
            "num_warps": self.num_warps,
            "num_stages": self.num_stages,
            "enable_fp_fusion": False,  # the update rule rounds every product
            "maxnreg": self.max_registers,
        }
        return triton.compile(source, GPUTarget("cuda", capability, 32), options)


class Launcher:
    """A compiled kernel, with its trailing arguments bound.

    Call it with a grid and the remaining, leading arguments, which must be integers. It
    is tied to the device and stream that are current when it is created.
    """

    def __init__(
        self,
        device: CudaDevice,
        kernel: Any,
        *bound_args: Any,
        num_warps: int = 4,
        num_stages: int = 1,
        max_registers: int | None = None,
    ) -> None:
        self._bound_args = bound_args  # keeps the arrays alive
        specs, values = _split_argument(device, bound_args)
        leading_specs = (_INTEGER_SPEC,) * (len(kernel.arg_names) - len(bound_args))
        variant = KernelVariant(
            kernel, leading_specs + specs, num_warps, num_stages, max_registers
        )
        self._launch = _create_launch_function(device, variant, values)

    def __call__(self, grid: Grid, *leading_args: int) -> None:
        self._launch(grid, leading_args)


def _split_argument(device: CudaDevice, argument: Any) -> tuple[Any, Any]:
    """Return an argument's `ArgumentSpec` and launch value. A tuple gives tuples."""
    if isinstance(argument, int):
        return _INTEGER_SPEC, argument
    if isinstance(argument, tuple):
        specs, values = zip(
            *[_split_argument(device, item) for item in argument], strict=True
        )
        return _make_tuple_like(argument, specs), _make_tuple_like(argument, values)
    if isinstance(argument, Aligned):
        spec, value = _split_argument(device, argument.value)
        return ArgumentSpec(spec.type, argument.multiple_of), value
    if isinstance(argument, tl.constexpr):
        return ArgumentSpec("constexpr", 1, argument.value), argument.value
    if isinstance(argument, float):
        return _FLOAT_SPEC, argument
    if argument.dtype not in _POINTER_SPECS:
        _POINTER_SPECS[argument.dtype] = ArgumentSpec(
            "*" + TRITON_TYPE_NAMES[get_dtype_name(argument)]
        )
    return (
        _POINTER_SPECS[argument.dtype],
        argument if IS_INTERPRETED else device.get_address(argument),
    )


def _create_launch_function(
    device: CudaDevice, variant: KernelVariant, bound_args: tuple[Any, ...]
) -> Callable[[Grid, tuple[int, ...]], Any]:
    """Compile and load `variant`, and return a function of (grid, leading_args)."""
    if IS_INTERPRETED:
        return partial(_run_in_interpreter, variant.kernel, bound_args)
    with _TRITON_LOCK:
        try:
            compiled = _compile_cached(device, variant)
            run = compiled.run  # the first access loads it onto the current device
        except Exception as error:
            raise KernelError(f"Triton failed on a kernel: {error}") from error
    # No launch metadata and no hooks: they would double the cost of a launch.
    no_hooks = None, None, None
    handles = (
        device.get_stream_handle(),
        compiled.function,
        compiled.packed_metadata,
        *no_hooks,
    )
    return lambda grid, leading_args: run(*grid, *handles, *leading_args, *bound_args)


@cache
def _compile_cached(device: CudaDevice, variant: KernelVariant) -> Any:
    with announce_compilation():
        return variant.compile(device.capability)


def _run_in_interpreter(
    kernel: Any, bound_args: tuple[Any, ...], grid: Grid, leading_args: tuple[int, ...]
) -> None:
    # The interpreter runs on NumPy, which emits warnings where a GPU is silent.
    with _TRITON_LOCK, warnings.catch_warnings(action="ignore"):
        kernel[grid](*leading_args, *bound_args)


def _make_tuple_like(template: tuple[Any, ...], items: Any) -> Any:
    """Return `items` as a tuple of the same type as `template`, named or not."""
    return tuple.__new__(type(template), items)


def _get_type_names(specs: Any) -> Any:
    return (
        specs.type
        if isinstance(specs, ArgumentSpec)
        else _make_tuple_like(specs, map(_get_type_names, specs))
    )


def _iter_leaf_specs(
    specs: Any, path: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], ArgumentSpec]]:
    """Yield each `ArgumentSpec` in nested tuples, with its path of indices."""
    if isinstance(specs, ArgumentSpec):
        yield path, specs
    else:
        for i, item in enumerate(specs):
            yield from _iter_leaf_specs(item, (*path, i))
