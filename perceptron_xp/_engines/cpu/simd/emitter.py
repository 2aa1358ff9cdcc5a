"""Helpers for writing Numba intrinsics, the functions that emit LLVM IR directly."""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic as numba_intrinsic

LANES = 16
"""The number of elements in a vector."""
CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2]
"""The LLVM feature string of the processor that kernels are compiled for."""
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
BITMASK_TYPE = ir.IntType(LANES)
VECTOR_MASK_TYPE = ir.VectorType(ir.IntType(1), LANES)


class Emitter:
    """An LLVM IR builder, with the arguments of the intrinsic being emitted.

    Methods that take `arg_index` refer to the intrinsic's argument at that index, not
    counting the emitter itself.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, args: Any) -> None:
        self.context, self.builder = context, builder
        self.types, self.args = signature.args, args

    def get_int64(self, arg_index: int) -> Any:
        """Return an integer argument, cast to int64."""
        value, numba_type = self.args[arg_index], self.types[arg_index]
        return self.context.cast(self.builder, value, numba_type, types.int64)

    def unpack_array(self, arg_index: int) -> tuple[Any, list[Any], list[Any]]:
        """Return an array argument's data pointer, shape and strides.

        What a `KernelArrayType` fixes at compile time is returned as constants.
        """
        array_class = self.context.make_array(self.types[arg_index])
        array = array_class(self.context, self.builder, self.args[arg_index])
        shape = cgutils.unpack_tuple(self.builder, array.shape)
        strides = cgutils.unpack_tuple(self.builder, array.strides)
        numba_type = self.types[arg_index]
        if getattr(numba_type, "width", None):
            shape[-1] = I64(numba_type.width)
        if getattr(numba_type, "adjacent", False):
            strides[-1] = I64(self.context.get_abi_sizeof(array.data.type.pointee))
        return array.data, shape, strides

    def compute_byte_address(self, data: Any, indices: Any, strides: Any) -> Any:
        """Return `data` + Σ index · stride as a byte pointer, with no bounds check."""
        pointer = self.builder.bitcast(data, I8.as_pointer())
        for index, stride in zip(indices, strides, strict=True):
            pointer = self.builder.gep(pointer, [self.builder.mul(index, stride)])
        return pointer

    def check_bounds(self, index: Any, size: Any) -> None:
        """Emit a check that 0 <= `index` < `size`, if NUMBA_BOUNDSCHECK is set."""
        if config.BOUNDSCHECK:
            cgutils.do_boundscheck(self.context, self.builder, index, size)

    def get_element_pointer(
        self, arg_index: int, indices: Sequence[Any], extent: int = LANES
    ) -> Any:
        """Return a pointer to `extent` consecutive elements on an array's last axis."""
        data, shape, strides = self.unpack_array(arg_index)
        for index, size in zip(indices, shape, strict=True):
            self.check_bounds(index, size)
        self.check_bounds(self.builder.add(indices[-1], I64(extent - 1)), shape[-1])
        layout = self.types[arg_index].layout
        return cgutils.get_item_pointer2(
            self.context, self.builder, data, shape, strides, layout, indices
        )

    def unpack_indices(self, arg_index: int) -> list[Any]:
        """Return an integer or tuple argument as a list of int64 values."""
        if isinstance(self.types[arg_index], types.Integer):
            return [self.get_int64(arg_index)]
        values = cgutils.unpack_tuple(self.builder, self.args[arg_index])
        pairs = zip(values, self.types[arg_index], strict=True)
        return [self.context.cast(self.builder, v, t, types.int64) for v, t in pairs]

    def load_vector(self, pointer: Any, element_type: Any) -> Any:
        vector_type = ir.VectorType(element_type, LANES)
        pointer = self.builder.bitcast(pointer, vector_type.as_pointer())
        return self.builder.load(pointer, align=1, typ=vector_type)

    def store_vector(self, pointer: Any, value: Any) -> None:
        pointer = self.builder.bitcast(pointer, value.type.as_pointer())
        self.builder.store(value, pointer, align=1)

    def shuffle_vectors(self, a: Any, b: Any, lane_indices: Iterable[int]) -> Any:
        return self.builder.shuffle_vector(
            a, b, make_constant_vector(I32, list(lane_indices))
        )

    def splat_scalar(self, value: Any) -> Any:
        empty = ir.VectorType(value.type, LANES)(ir.Undefined)
        first = self.builder.insert_element(empty, value, I32(0))
        return self.shuffle_vectors(first, empty, [0] * LANES)

    def to_vector_mask(self, bitmask: Any) -> Any:
        """Convert an integer with one bit for each lane to a vector of i1."""
        return self.builder.bitcast(
            self.builder.trunc(bitmask, BITMASK_TYPE), VECTOR_MASK_TYPE
        )

    def call_function(self, name: str, return_type: Any, *args: Any) -> Any:
        signature = ir.FunctionType(return_type, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, args)

    def call_vector_intrinsic(self, name: str, *args: Any) -> Any:
        """Call `llvm.<name>`, whose result has the type of the first argument."""
        vector_type = args[0].type
        return self.call_function(
            f"llvm.{name}.{get_type_suffix(vector_type)}", vector_type, *args
        )

    def convert_precision(self, value: Any, element_type: Any) -> Any:
        """Extend or truncate a float vector to `element_type`."""
        if value.type.element == element_type:
            return value
        widen = isinstance(element_type, ir.DoubleType)
        convert = self.builder.fpext if widen else self.builder.fptrunc
        return convert(value, ir.VectorType(element_type, LANES))

    def prefetch_address(self, pointer: Any, locality: int = 3) -> None:
        pointer = self.builder.bitcast(pointer, I8.as_pointer())
        hints = I32(0), I32(locality), I32(1)
        self.call_function("llvm.prefetch.p0", ir.VoidType(), pointer, *hints)


def make_constant_vector(element_type: Any, values: Any) -> Any:
    """Return a constant vector from a list, or from one number for all lanes."""
    values = values if isinstance(values, list) else [values] * LANES
    return ir.VectorType(element_type, len(values))(values)


def get_type_suffix(vector_type: Any) -> str:
    """Return the suffix of an overloaded LLVM intrinsic's name, such as "v16f32"."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def define_intrinsic(return_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit_ir(emitter, *arguments) -> IR` callable in kernels, without `emitter`.

    `return_type` is a Numba type, or a function from the argument types to one.
    """

    def decorate(emit_ir: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = emit_ir(Emitter(context, builder, signature, args), *args)
            return context.get_dummy_value() if value is None else value

        def infer_signature(context: Any, *args: Any) -> Any:
            inferred_type = (
                return_type
                if isinstance(return_type, types.Type)
                else return_type(*args)
            )
            return inferred_type(*args), generate_code

        # Numba reads the name and the number of arguments from the function.
        return numba_intrinsic(wraps(emit_ir)(infer_signature))

    return decorate
