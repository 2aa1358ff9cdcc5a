"""The Numba types of the kernels' arguments.

A mistake takes only a few dozen cycles, so index arithmetic matters. These array types
therefore do not support negative indices, and make what is known of the layout a
compile-time constant.
"""

import operator
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import lower_builtin, models, register_model

from ...._utils.array_api import FLOAT32
from .emitter import LANES, Emitter

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


class KernelArrayType(types.Array):  # type: ignore[misc]
    """An array type without negative-index wraparound.

    `width` is the length of the last axis, if it is fixed. `adjacent` says that the
    last axis is contiguous. Layout "A" (any strides) is read-only.
    """

    def __init__(
        self, dtype: Any, ndim: int, layout: str, width: int | None, adjacent: bool
    ) -> None:
        self.width, self.adjacent = width, adjacent
        name = f"KernelArray({dtype}, {ndim}, {layout}, {width}, {adjacent})"
        super().__init__(dtype, ndim, layout, readonly=layout == "A", name=name)

    @property
    def key(self) -> Any:
        return self.name

    @property
    def mangling_args(self) -> Any:
        return self.name, ()


register_model(KernelArrayType)(models.ArrayModel)


def _lower_getitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    emitter = Emitter(context, builder, signature, args)
    return builder.load(
        emitter.get_element_pointer(0, emitter.unpack_indices(1), extent=1), align=1
    )


def _lower_setitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    emitter = Emitter(context, builder, signature, args)
    value = context.cast(builder, args[2], emitter.types[2], emitter.types[0].dtype)
    builder.store(
        value, emitter.get_element_pointer(0, emitter.unpack_indices(1), extent=1)
    )
    return context.get_dummy_value()


for _index in (types.Integer, types.BaseTuple):
    lower_builtin(operator.getitem, KernelArrayType, _index)(_lower_getitem)
    lower_builtin(operator.setitem, KernelArrayType, _index, types.Any)(_lower_setitem)


def make_array_type(dtype: Any, ndim: int, width: int | None = None) -> Any:
    """Return the type of a writable C-order array; `width` fixes its last axis."""
    return KernelArrayType(numba.from_dtype(dtype), ndim, "C", width, True)


def make_vector_array_type(ndim: int) -> Any:
    """Return the type of a float32 array whose last axis is one vector."""
    return make_array_type(FLOAT32, ndim, LANES)


def make_readonly_array_type(dtype: Any, ndim: int, adjacent: bool = False) -> Any:
    """Return the type of a strided input array; `adjacent` fixes its last stride."""
    return KernelArrayType(numba.from_dtype(dtype), ndim, "A", None, adjacent)


BOOL_TYPE: Any = types.boolean
INT64_TYPE: Any = types.int64
FLOAT32_TYPE: Any = types.float32
NONE_TYPE: Any = types.none


def make_literal_type(flag: bool) -> Any:
    """Return the type of a compile-time flag, whose untaken branch costs nothing."""
    return types.BooleanLiteral(flag)


def make_namedtuple_type(field_types: Any) -> Any:
    """Return a named tuple's type, from an instance whose fields hold Numba types."""
    return types.NamedTuple(list(field_types), type(field_types))
