"""The innermost dense loops, written as LLVM IR so that their sums stay in registers.

A tile holds 16 rows feature-major: after a header, line j is the vector of feature j of
each row. Approximate weights have the shape (n_features / 16, n_columns, 16), so that a
group of columns is at fixed offsets from one pointer, and an update still stores whole
vectors. A column holds the weights of one class, or for a binary model the difference
of the two.

The int16 format halves the memory and the multiply-adds. A row's quantization step is
its own norm / INT16_RANGE, and that of all weights is a bound on their norms /
INT16_RANGE. By Cauchy–Schwarz, no sum of products then overflows 32 bits. Two adjacent
features share the 32-bit word that one float32 would fill, so in this format read "pair
of features" for "feature" throughout.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ..simd.emitter import (
    CPU_FEATURES,
    I32,
    I64,
    LANES,
    Emitter,
    define_intrinsic,
    make_constant_vector,
)
from ..simd.vector import VectorType

HAS_INT16_MULTIPLY_ADD = "+avx2" in CPU_FEATURES
"""Whether the processor multiplies and adds int16 pairs in one instruction."""

_I16 = ir.IntType(16)
_INT32_VECTOR = ir.VectorType(I32, LANES)


def _multiply_add_pairs(emitter: Emitter, a: Any, b: Any) -> Any:
    """For each 32-bit word, return the sum of the products of its two int16 halves."""
    builder, int16_vector_type = emitter.builder, ir.VectorType(_I16, 2 * LANES)
    a, b = (
        builder.sext(
            builder.bitcast(words, int16_vector_type), ir.VectorType(I32, 2 * LANES)
        )
        for words in (a, b)
    )
    products = builder.mul(a, b)
    even, odd = (
        emitter.shuffle_vectors(products, products, range(i, 2 * LANES, 2))
        for i in (0, 1)
    )
    return builder.add(even, odd)


def _quantize_values(
    emitter: Emitter, values: Any, inverse_quantization_step: Any
) -> Any:
    """Return words whose low half is the quantized value, rounded to nearest.

    Unlike a float-to-integer cast, this is defined for every input.
    """
    magic_number = make_constant_vector(ir.FloatType(), 1.5 * 2**23)  # its ulp is 1
    return emitter.builder.bitcast(
        emitter.call_vector_intrinsic(
            "fmuladd", values, inverse_quantization_step, magic_number
        ),
        _INT32_VECTOR,
    )


@define_intrinsic(VectorType(types.float32))
def quantize_pair(
    emitter: Emitter, even: Any, odd: Any, inverse_quantization_step: Any
) -> Any:
    """Quantize two float32 lines of a tile into one int16 line."""
    builder = emitter.builder
    low = builder.and_(
        _quantize_values(emitter, even, inverse_quantization_step),
        make_constant_vector(I32, 0xFFFF),
    )
    high = builder.shl(
        _quantize_values(emitter, odd, inverse_quantization_step),
        make_constant_vector(I32, 16),
    )
    return builder.bitcast(builder.or_(low, high), even.type)


@define_intrinsic(types.void)
def store_quantized(
    emitter: Emitter,
    array: Any,
    index: Any,
    values: Any,
    inverse_quantization_step: Any,
) -> None:
    """Quantize 16 float32 values, and store them in the 8 words from `index`."""
    words = _quantize_values(emitter, values, inverse_quantization_step)
    quantized = emitter.builder.trunc(words, ir.VectorType(_I16, LANES))
    emitter.store_vector(
        emitter.get_element_pointer(0, emitter.unpack_indices(1), LANES // 2), quantized
    )


HEADER_LINES = 2
"""The number of lines before a tile's features."""
UNROLL_FACTOR = 4
"""A tile's features are padded with zeros to a multiple of this."""
MAX_GROUP_COLUMNS = 12 if "+avx512f" in CPU_FEATURES else 6
"""The maximum number of columns whose accumulators fit in the registers."""

_FLOAT = ir.FloatType()
_PREFETCH_LINES = 128


def _emit_dot_products(
    emitter: Emitter,
    is_int16: bool,
    span: tuple[Any, Any, Any],
    n_columns: int,
    get_factor_pointer: Callable[[Any, int], Any],
    feature_stride: int,
    prefetch: bool = False,
) -> list[Any]:
    """For each column, emit the sum over features of a tile's line times a scalar.

    `span` is (pointer to the tile's first feature line, start feature, stop feature).
    `get_factor_pointer(j, unroll_count)` points at column 0's scalar for feature j. It
    is called once for every `unroll_count` features, in order, starting from a multiple
    of 16.
    """
    builder, (lines, start, stop) = emitter.builder, span
    element_type, add = (I32, builder.add) if is_int16 else (_FLOAT, builder.fadd)

    def emit_multiply_add(x: Any, w: Any, total: Any) -> Any:
        if is_int16:
            return add(total, _multiply_add_pairs(emitter, x, w))
        return emitter.call_vector_intrinsic("fmuladd", x, w, total)

    # With few columns, several accumulators each hide the latency of the additions.
    n_accumulators = next(n for n in (4, 2, 1) if n * n_columns <= MAX_GROUP_COLUMNS)
    accumulators = [
        [
            cgutils.alloca_once_value(builder, make_constant_vector(element_type, 0))
            for _ in range(n_accumulators)
        ]
        for _ in range(n_columns)
    ]
    unroll_count = max(n_accumulators, 2)  # more would only add compile time
    with cgutils.for_range_slice(builder, start, stop, I64(unroll_count)) as (j, _):
        line = builder.gep(lines, [builder.mul(j, I64(LANES))])
        factor_pointer = builder.bitcast(
            get_factor_pointer(j, unroll_count), element_type.as_pointer()
        )
        for i in range(unroll_count):
            x = emitter.load_vector(builder.gep(line, [I64(i * LANES)]), element_type)
            if prefetch:
                emitter.prefetch_address(
                    builder.gep(line, [I64((i + _PREFETCH_LINES) * LANES)])
                )
            for column in range(n_columns):
                offset = I64(column * LANES + i * feature_stride)
                w = emitter.splat_scalar(
                    builder.load(builder.gep(factor_pointer, [offset]))
                )
                total = accumulators[column][i % n_accumulators]
                builder.store(emit_multiply_add(x, w, builder.load(total)), total)
    totals = [[builder.load(total) for total in column] for column in accumulators]
    while len(totals[0]) > 1:
        totals = [
            list(map(add, partial_sums[::2], partial_sums[1::2]))
            for partial_sums in totals
        ]
    float_vector_type = ir.VectorType(_FLOAT, LANES)
    return [
        builder.sitofp(total, float_vector_type) if is_int16 else total
        for (total,) in totals
    ]


def _branch_on_int16(emitter: Emitter, flag: Any) -> Iterator[bool]:
    """Emit the caller's loop body twice: for `flag` true (int16), then for false."""
    with emitter.builder.if_else(flag) as branches:
        for is_int16, branch in zip((True, False), branches, strict=True):
            with branch:
                yield is_int16


def _get_feature_pointer(emitter: Emitter, tile_index: Any, stop: Any) -> Any:
    """Bounds-check `stop` features of a tile in argument 0, and point at the first."""
    emitter.get_element_pointer(
        0, [tile_index, emitter.builder.add(stop, I64(HEADER_LINES - 1)), I64(0)]
    )
    return emitter.get_element_pointer(0, [tile_index, I64(HEADER_LINES), I64(0)])


@define_intrinsic(types.void)
def add_products(
    emitter: Emitter,
    tiles: Any,
    span: Any,
    approximate_weights: Any,
    group: Any,
    scores: Any,
    is_int16: Any,
    scale: Any,
) -> None:
    """Add `scale` times the tile's dot products to the scores of a group of columns.

    `span` is (tile index, start feature, stop feature), and `group` is (first column,
    count), with count <= MAX_GROUP_COLUMNS.
    """
    builder = emitter.builder
    tile_index, start, stop = emitter.unpack_indices(1)
    first, count = emitter.unpack_indices(3)
    span = _get_feature_pointer(emitter, tile_index, stop), start, stop
    last = builder.sub(builder.add(first, count), I64(1))
    emitter.get_element_pointer(
        2, [builder.lshr(builder.sub(stop, I64(1)), I64(4)), last, I64(0)]
    )
    emitter.get_element_pointer(4, [last, I64(0)])
    weights = emitter.get_element_pointer(
        2, [builder.lshr(start, I64(4)), first, I64(0)]
    )
    scores = emitter.get_element_pointer(4, [first, I64(0)])
    cursor = cgutils.alloca_once_value(builder, weights)
    block_stride = builder.mul(emitter.unpack_array(2)[1][1], I64(LANES))

    def get_factor_pointer(j: Any, count: int) -> Any:
        pointer, last_offset = builder.load(cursor), I64(LANES - count)
        is_block_end = builder.icmp_signed(
            "==", builder.and_(j, last_offset), last_offset
        )
        increment = builder.select(
            is_block_end, builder.sub(block_stride, last_offset), I64(count)
        )
        builder.store(builder.gep(pointer, [increment]), cursor)
        return pointer

    for use_int16 in _branch_on_int16(emitter, is_int16):
        exit_block = builder.append_basic_block("done")
        switch = builder.switch(count, exit_block)
        for n_columns in range(1, MAX_GROUP_COLUMNS + 1):
            case_block = builder.append_basic_block(f"columns{n_columns}")
            switch.add_case(I64(n_columns), case_block)
            builder.position_at_end(case_block)
            totals = _emit_dot_products(
                emitter,
                use_int16,
                span,
                n_columns,
                get_factor_pointer,
                1,
                prefetch=True,
            )
            for column, total in enumerate(totals):
                score = builder.gep(scores, [I64(column * LANES)])
                total = emitter.call_vector_intrinsic(
                    "fmuladd", total, scale, emitter.load_vector(score, _FLOAT)
                )
                emitter.store_vector(score, total)
            builder.branch(exit_block)
        builder.position_at_end(exit_block)


@define_intrinsic(VectorType(types.float32))
def compute_row_products(
    emitter: Emitter, tiles: Any, span: Any, lane: Any, is_int16: Any
) -> Any:
    """Return the dot products of the row in `lane` with all 16 rows of its tile.

    `span` is (tile index, start feature, stop feature).
    """
    builder = emitter.builder
    tile_index, start, stop = emitter.unpack_indices(1)
    lines, lane = _get_feature_pointer(emitter, tile_index, stop), emitter.get_int64(2)
    emitter.check_bounds(lane, I64(LANES))

    def get_factor_pointer(j: Any, count: int) -> Any:
        return builder.gep(lines, [builder.add(builder.mul(j, I64(LANES)), lane)])

    result = cgutils.alloca_once(builder, ir.VectorType(_FLOAT, LANES))
    for use_int16 in _branch_on_int16(emitter, is_int16):
        (total,) = _emit_dot_products(
            emitter, use_int16, (lines, start, stop), 1, get_factor_pointer, LANES
        )
        builder.store(total, result)
    return builder.load(result)


@define_intrinsic(VectorType(types.float32))
def transpose_block(emitter: Emitter, block: Any, tiles: Any, span: Any) -> Any:
    """Store a 16 × 16 block's columns as tile lines; return its rows' sums of squares.

    `span` is (tile index, start line, stop line). Both lines are even, and no line from
    the stop onward is written.
    """
    builder = emitter.builder
    tile_index, start, stop = emitter.unpack_indices(2)
    rows = [
        emitter.load_vector(emitter.get_element_pointer(0, [I64(i), I64(0)]), _FLOAT)
        for i in range(LANES)
    ]
    for bit in (8, 4, 2, 1):  # swap this bit between the row and column indices
        low = [j + (LANES - bit) * bool(j & bit) for j in range(LANES)]
        high = [j + bit for j in low]
        for i in (i for i in range(LANES) if not i & bit):
            a, b = rows[i], rows[i + bit]
            rows[i], rows[i + bit] = (
                emitter.shuffle_vectors(a, b, low),
                emitter.shuffle_vectors(a, b, high),
            )

    squares = cgutils.alloca_once_value(builder, make_constant_vector(_FLOAT, 0.0))
    for first in range(0, LANES, 2):
        line = builder.add(start, I64(first))
        with builder.if_then(builder.icmp_signed("<", line, stop), likely=True):
            partial_squares = make_constant_vector(_FLOAT, 0.0)
            for i, values in enumerate(rows[first : first + 2]):
                emitter.store_vector(
                    emitter.get_element_pointer(
                        1, [tile_index, builder.add(line, I64(i)), I64(0)]
                    ),
                    values,
                )
                partial_squares = emitter.call_vector_intrinsic(
                    "fmuladd", values, values, partial_squares
                )
            builder.store(builder.fadd(builder.load(squares), partial_squares), squares)
    return builder.load(squares)
