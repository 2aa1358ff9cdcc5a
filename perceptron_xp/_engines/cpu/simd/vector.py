"""A vector of 16 numbers as one Numba value, in target-independent LLVM IR.

`+`, `-`, `*` and `/` round lane by lane and are never fused. A comparison returns a
bitmask: an integer with one bit for each lane. LLVM maps a vector to the registers that
the processor has. With NUMBA_BOUNDSCHECK=1, every load and store is checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from .emitter import (
    BITMASK_TYPE,
    I32,
    I64,
    LANES,
    Emitter,
    define_intrinsic,
    make_constant_vector,
)

ALL_LANES = 2**LANES - 1
TAG_COUNT = 32
"""The number of distinct tags that `with_tag` can store in a float's low bits."""
type Vector = Any
_INT32_VECTOR = ir.VectorType(I32, LANES)


class VectorType(types.Type):  # type: ignore[misc]
    """The Numba type of a vector of `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, LANES))


register_model(VectorType)(_VectorModel)


def _get_first_type(first: Any, *others: Any) -> Any:
    return first


def _define_operator(
    python_operator: Any, emit_ir: Callable[..., Any], return_type: Any = None
) -> None:
    def infer_type(a: Any, b: Any) -> Any:
        return (return_type or a) if isinstance(a, VectorType) and a == b else None

    type_callable(python_operator)(lambda context: infer_type)
    lower_builtin(python_operator, VectorType, VectorType)(
        lambda context, builder, signature, args: emit_ir(builder, *args)
    )


def _to_bitmask(builder: Any, vector_mask: Any) -> Any:
    return builder.zext(builder.bitcast(vector_mask, BITMASK_TYPE), I64)


def _compare_greater(builder: Any, a: Any, b: Any) -> Any:
    return _to_bitmask(builder, builder.fcmp_ordered(">", a, b))  # NaN gives 0


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
_define_operator(operator.gt, _compare_greater, types.int64)


@define_intrinsic(lambda array, index: VectorType(array.dtype))
def load_vector(emitter: Emitter, array: Any, index: Any) -> Any:
    """Load 16 elements of a C-order array, starting at the tuple `index`."""
    return emitter.load_vector(
        emitter.get_element_pointer(0, emitter.unpack_indices(1)),
        emitter.context.get_value_type(emitter.types[0].dtype),
    )


@define_intrinsic(types.void)
def store_vector(emitter: Emitter, array: Any, index: Any, value: Any) -> None:
    """Store a vector at the tuple `index`, rounded to the array's dtype."""
    element_type = emitter.context.get_value_type(emitter.types[0].dtype)
    emitter.store_vector(
        emitter.get_element_pointer(0, emitter.unpack_indices(1)),
        emitter.convert_precision(value, element_type),
    )


@define_intrinsic(VectorType)
def splat_scalar(emitter: Emitter, value: Any) -> Any:
    """Broadcast `value` to every lane."""
    return emitter.splat_scalar(value)


@define_intrinsic(VectorType(types.float32))
def to_float32(emitter: Emitter, value: Any) -> Any:
    return emitter.convert_precision(value, ir.FloatType())


@define_intrinsic(VectorType(types.float64))
def to_float64(emitter: Emitter, value: Any) -> Any:
    return emitter.convert_precision(value, ir.DoubleType())


@define_intrinsic(_get_first_type)
def multiply_add(emitter: Emitter, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, fused if that is faster. For approximate scores only."""
    return emitter.call_vector_intrinsic("fmuladd", a, b, c)


@define_intrinsic(_get_first_type)
def compute_abs(emitter: Emitter, value: Any) -> Any:
    return emitter.call_vector_intrinsic("fabs", value)


@define_intrinsic(_get_first_type)
def compute_sqrt(emitter: Emitter, value: Any) -> Any:
    return emitter.call_vector_intrinsic("sqrt", value)


@define_intrinsic(lambda a, b, if_true, if_false: if_true)
def select_if_greater(
    emitter: Emitter, a: Any, b: Any, if_true: Any, if_false: Any
) -> Any:
    """Return `if_true` in the lanes where `a > b`, and `if_false` in the others."""
    return emitter.builder.select(
        emitter.builder.fcmp_ordered(">", a, b), if_true, if_false
    )


@define_intrinsic(_get_first_type)
def with_tag(emitter: Emitter, value: Any, tag: Any) -> Any:
    """Replace the low bits of each float32 lane with `tag`, which is < TAG_COUNT."""
    builder = emitter.builder
    high_bits = builder.and_(
        builder.bitcast(value, _INT32_VECTOR), make_constant_vector(I32, -TAG_COUNT)
    )
    # Broadcasting from memory is faster than from a register.
    all_tags = ir.ArrayType(I32, TAG_COUNT)(list(range(TAG_COUNT)))
    tag_table = emitter.context.insert_unique_const(builder.module, "tags", all_tags)
    tags = emitter.splat_scalar(
        builder.load(builder.gep(tag_table, [I64(0), emitter.get_int64(1)]))
    )
    # The fence keeps LLVM from treating later minima and maxima as integer selects.
    return emitter.call_vector_intrinsic(
        "arithmetic.fence", builder.bitcast(builder.or_(high_bits, tags), value.type)
    )


@define_intrinsic(VectorType(types.int32))
def extract_tags(emitter: Emitter, value: Any, offset: Any) -> Any:
    """Return each lane's tag (see `with_tag`) plus `offset`."""
    builder = emitter.builder
    tags = builder.and_(
        builder.bitcast(value, _INT32_VECTOR), make_constant_vector(I32, TAG_COUNT - 1)
    )
    return builder.add(
        tags, emitter.splat_scalar(builder.trunc(emitter.get_int64(1), I32))
    )


@define_intrinsic(VectorType(types.int32))
def to_int32(emitter: Emitter, value: Any) -> Any:
    return emitter.builder.fptosi(value, _INT32_VECTOR)


@define_intrinsic(VectorType(types.int64))
def make_index_range(emitter: Emitter, first: Any, last: Any) -> Any:
    """Return first, first + 1, …, first + 15, each clamped to at most `last`."""
    indices = emitter.builder.add(
        emitter.splat_scalar(emitter.get_int64(0)),
        make_constant_vector(I64, list(range(LANES))),
    )
    return emitter.call_vector_intrinsic(
        "smin", indices, emitter.splat_scalar(emitter.get_int64(1))
    )


@define_intrinsic(types.int64)
def compare_equal(emitter: Emitter, a: Any, b: Any) -> Any:
    """Return the bitmask of the lanes in which two integer vectors are equal."""
    return _to_bitmask(emitter.builder, emitter.builder.icmp_signed("==", a, b))


@define_intrinsic(_get_first_type)
def mask_lanes(emitter: Emitter, value: Any, bitmask: Any) -> Any:
    """Return `value` in the lanes that `bitmask` selects, and zero in the others."""
    return emitter.builder.select(
        emitter.to_vector_mask(emitter.get_int64(1)), value, value.type(None)
    )


@define_intrinsic(lambda value, index: value.dtype)
def extract_lane(emitter: Emitter, value: Any, index: Any) -> Any:
    emitter.check_bounds(emitter.get_int64(1), I64(LANES))
    return emitter.builder.extract_element(value, emitter.get_int64(1))


@define_intrinsic(_get_first_type)
def with_lane(emitter: Emitter, value: Any, index: Any, scalar: Any) -> Any:
    """Return `value` with lane `index` replaced by `scalar`."""
    scalar = emitter.context.cast(
        emitter.builder, scalar, emitter.types[2], emitter.types[0].dtype
    )
    vector_mask = emitter.to_vector_mask(
        emitter.builder.shl(I64(1), emitter.get_int64(1))
    )
    return emitter.builder.select(vector_mask, emitter.splat_scalar(scalar), value)


@define_intrinsic(types.int64)
def find_first_lane(emitter: Emitter, bitmask: Any) -> Any:
    """Return the index of the lowest set bit. `bitmask` must not be zero."""
    return emitter.builder.cttz(emitter.get_int64(0), ir.IntType(1)(1))


@define_intrinsic(types.int64)
def make_dependent_zero(emitter: Emitter, value: Any) -> Any:
    """Return zero, with a data dependency on `value` that LLVM cannot remove."""
    value = emitter.get_int64(0)
    opaque_copy = emitter.builder.asm(
        ir.FunctionType(I64, [I64]), "", "=r,0", [value], side_effect=False
    )
    return emitter.builder.sub(opaque_copy, value)


@define_intrinsic(types.void)
def disable_unrolling(emitter: Emitter) -> None:
    """Prevent unrolling of the enclosing loop, which is too short to amortize it."""
    empty_asm = ir.InlineAsm(
        ir.FunctionType(ir.VoidType(), []), "", "", side_effect=True
    )
    emitter.builder.call(empty_asm, [], attrs=["convergent"])


def _emit_pair_sums(emitter: Emitter, a: Any, b: Any) -> Any:
    even, odd = (
        emitter.shuffle_vectors(a, b, range(i, 2 * a.type.count, 2)) for i in (0, 1)
    )
    return emitter.builder.fadd(even, odd)


@define_intrinsic(_get_first_type)
def sum_adjacent_pairs(emitter: Emitter, a: Any, b: Any) -> Any:
    """Return the sums of lanes 0+1, 2+3, … of the concatenation of `a` and `b`."""
    return _emit_pair_sums(emitter, a, b)


@define_intrinsic(lambda value: value.dtype)
def reduce_sum_pairwise(emitter: Emitter, value: Any) -> Any:
    """Sum the lanes in a balanced tree of adjacent pairs."""
    while (count := value.type.count) > 1:
        halves = range(count // 2), range(count // 2, count)
        value = _emit_pair_sums(
            emitter, *(emitter.shuffle_vectors(value, value, half) for half in halves)
        )
    return emitter.builder.extract_element(value, I32(0))


@define_intrinsic(lambda value: value.dtype)
def reduce_max(emitter: Emitter, value: Any) -> Any:
    """Return the maximum lane. If a lane is NaN, the result may be any lane."""
    while (count := value.type.count) > 1:
        halves = range(count // 2), range(count // 2, count)
        a, b = (emitter.shuffle_vectors(value, value, half) for half in halves)
        value = emitter.builder.select(emitter.builder.fcmp_ordered(">", a, b), a, b)
    return emitter.builder.extract_element(value, I32(0))


@define_intrinsic(types.void)
def prefetch_element(emitter: Emitter, array: Any, index: Any) -> None:
    """Prefetch the cache line of `array[index]`. `index` may be out of bounds."""
    data, _, strides = emitter.unpack_array(0)
    emitter.prefetch_address(
        emitter.compute_byte_address(data, emitter.unpack_indices(1), strides)
    )
