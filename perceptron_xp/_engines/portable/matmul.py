"""Matrix products whose error bound holds under any of a device's precision modes."""

from typing import Any

from ..._utils.array_api import FLOAT32, FLOAT64, HOST, Array, ArrayContext, to_host

_SPLIT_FACTOR = 2.0**16 + 1
"""Splits a float32 into its 8 leading bits and the remainder (Veltkamp's method)."""
_SPLIT_ROUNDINGS = 2**11
"""The error of splitting, as an equivalent number of float32 roundings."""


class MatrixMultiplier:
    """Approximates a·bᵀ as `multiply_operands(prepare_left(a), prepare_right(b))`.

    NumPy's products are as precise as their dtype. A device may truncate float32
    operands to TF32 or bfloat16, so float64 is used there. If the device lacks float64,
    each operand is split into a high part that is exact in bfloat16, and a low part
    2^-8 as large. Truncating the low parts, and omitting their product, then gives a
    relative error of less than 2^-13 per term.

    Parameters
    ----------
    context : ArrayContext
        The library and device of the operands.
    width : int
        The number of columns of `a` and `b`.
    float32_on_host : bool
        Whether to multiply in float32, instead of float64, if `context` is the host.
    """

    def __init__(
        self, context: ArrayContext, width: int, float32_on_host: bool
    ) -> None:
        self.context = context
        self.xp = context.xp
        self.splits_operands = not context.supports_dtype(FLOAT64)
        use_float32 = self.splits_operands or (float32_on_host and context is HOST)
        self.dtype = FLOAT32 if use_float32 else FLOAT64
        self._device_dtype = context.get_dtype(self.dtype)
        # Tensor cores may also truncate their sums, which counts as two roundings.
        self.n_roundings = (
            _SPLIT_ROUNDINGS + 6 * width if self.splits_operands else width
        )
        """The maximum number of roundings to `dtype` that one term goes through."""

    def prepare_left(self, rows: Array) -> Array:
        return self._prepare_operand(rows, (0, 0, 1))

    def prepare_right(self, rows: Array) -> Array:
        return self._prepare_operand(rows, (0, 1, 0)).T

    def _prepare_operand(self, rows: Array, part_order: tuple[int, ...]) -> Array:
        """Cast `rows`, or concatenate its high (0) and low (1) parts in this order."""
        if not self.splits_operands:
            return self.xp.astype(rows, self._device_dtype, copy=False)
        scaled = rows * _SPLIT_FACTOR
        high = scaled - (scaled - rows)
        parts = high, rows - high
        return self.xp.concat([parts[i] for i in part_order], axis=1)

    def multiply_operands(self, left: Array, right: Array) -> Any:
        product = left @ right
        if product.dtype == left.dtype:
            return product
        # `torch.autocast` lowered the precision, so multiply on the host instead.
        return self.context.to_device(to_host(left) @ to_host(right))
