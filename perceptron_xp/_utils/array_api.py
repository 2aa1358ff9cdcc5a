"""Array library and device detection, and transfers between host and device."""

import mmap
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import array_api_compat as compat
import numpy as np
from numpy.typing import NDArray

type Array = Any
"""An array of any Array API library. A variable named `X` may also be SciPy CSR."""
type HostArray = NDArray[Any]
type DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
BLOCK_ELEMENTS = 2**20
"""Elements per temporary block: enough to amortize call overhead, in little memory."""

_DLPACK_HOST_DEVICES = (1, 3)  # kDLCPU and kDLCUDAHost (pinned memory)
_NARROW_DTYPE_PATTERN = re.compile(r"float[468]_|u?int[1-7]$|qu?int")


@dataclass(frozen=True)
class ArrayContext:
    """An Array API namespace and one of its devices.

    Attributes
    ----------
    xp : module
        The namespace: NumPy itself, or one from `array_api_compat`.
    device : object
        The library's device object, or a replicated sharding for multi-device JAX.
    """

    xp: Any
    device: Any

    def supports_dtype(self, dtype: DType) -> bool:
        """Return whether this library and device support the NumPy `dtype`."""
        if self.xp is np:
            return True
        if compat.is_torch_namespace(self.xp) and dtype.kind == "u":
            return dtype.itemsize == 1  # wider ones exist, but don't support indexing
        if getattr(self.device, "type", None) == "xpu" and dtype == FLOAT64:
            # Some Intel GPUs allocate float64, which is all that `dtypes` tries, but
            # have no instructions for it.
            properties = sys.modules["torch"].xpu.get_device_properties(self.device)
            return bool(properties.has_fp64)
        supported_dtypes = self.xp.__array_namespace_info__().dtypes(device=self.device)
        return dtype.name in supported_dtypes

    def get_dtype(self, dtype: DType) -> Any:
        """Return this library's equivalent of the NumPy `dtype`."""
        return getattr(self.xp, dtype.name)

    def to_device(self, values: HostArray) -> Array:
        """Copy `values` to this device. For NumPy, return them without a copy.

        An unsupported dtype is cast to float32 or int32.
        """
        if self.xp is np:
            return values
        dtype = values.dtype.newbyteorder("=")
        if not self.supports_dtype(dtype):
            dtype = FLOAT32 if dtype.kind == "f" else np.dtype(np.int32)
        return self.to_device_owned(np.array(values, dtype, order="C"))

    def to_device_owned(self, values: HostArray) -> Array:
        """Transfer `values` to this device, without the defensive copy of `to_device`.

        `values` must be C-contiguous, in a supported dtype, and unused afterwards,
        because the result may share its memory.
        """
        if compat.is_jax_namespace(self.xp):  # jax.numpy.asarray is 5 times slower
            return sys.modules["jax"].device_put(values, self.device)
        with self.use_device():
            return self.xp.asarray(values, device=self.device)

    def use_device(self) -> Any:
        """Return a context manager that makes this device current.

        CuPy launches kernels on the current GPU, whichever GPU holds the operands. For
        other libraries this is a no-op.
        """
        if compat.is_cupy_namespace(self.xp):
            return sys.modules["cupy"].cuda.Device(self.device.id)
        return nullcontext()

    def __reduce__(self) -> tuple[Any, ...]:
        # Unpickle as HOST, because a Dask worker may lack this library or device.
        return get_array_context, (np.empty(0),)


HOST = ArrayContext(np, "cpu")


def is_sparse(X: object) -> bool:
    """Return whether `X` is a SciPy sparse array or matrix, without importing SciPy."""
    cls: type = type(X)
    return _is_sparse_type(cls)


@lru_cache(256)
def _is_sparse_type(cls: type) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and issubclass(cls, sparse.sparray | sparse.spmatrix)


def is_non_numpy_array(x: object) -> bool:
    """Return whether `x` is an array of a library other than NumPy."""
    return not isinstance(x, (np.ndarray, np.generic)) and compat.is_array_api_obj(x)


def is_dask_collection(x: object) -> bool:
    """Return whether `x` is a Dask collection, without importing Dask."""
    if "dask" not in sys.modules or not hasattr(x, "__dask_graph__"):
        return False
    return bool(sys.modules["dask"].is_dask_collection(x))


def is_cupy_sparse(x: object) -> bool:
    """Return whether `x` is a CuPy sparse matrix, without importing CuPy."""
    return type(x).__module__.startswith("cupyx.scipy.sparse")


def is_multi_device(x: Array) -> bool:
    """Return whether `x` is a JAX array sharded or replicated over several devices."""
    return compat.is_jax_array(x) and len(x.devices()) > 1


def get_array_context(x: Any) -> ArrayContext:
    """Return the library and device on which results for `x` are created.

    Lists, DataFrames, NumPy arrays and SciPy matrices all give `HOST`.
    """
    if isinstance(x, np.ndarray) or is_sparse(x):
        return HOST
    if not is_non_numpy_array(x):
        return get_array_context(x.data) if is_cupy_sparse(x) else HOST
    device = compat.device(x)
    if is_multi_device(x):
        # Results differ from `x` in shape, so they are replicated on every device.
        sharding = sys.modules["jax"].sharding
        mesh = getattr(device, "mesh", None) or sharding.Mesh(list(x.devices()), "all")
        device = sharding.NamedSharding(mesh, sharding.PartitionSpec())
    return ArrayContext(compat.array_namespace(x), device)


def resolve_device(device: Any) -> ArrayContext:
    """Return the context of a library's device object, or of a PyTorch device name.

    None gives `HOST`, and so does "cpu" if PyTorch is not installed.

    Raises
    ------
    ValueError
        If `device` is not a device, or is not available.
    """
    if device is None or (device == "cpu" and not find_spec("torch")):
        return HOST
    package = type(device).__module__.partition(".")[0]
    library = "torch" if isinstance(device, str) else package.replace("jaxlib", "jax")
    try:
        if library == "cupy":
            with device:
                return get_array_context(import_module(library).zeros(1))
        xp = import_module("jax.numpy" if library == "jax" else library)
        return get_array_context(xp.zeros(1, device=device))
    except Exception as error:  # each library raises its own types
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ValueError(
            f"device={device!r} can't be used: {reason}. Pass the device of an array, "
            "such as X.device, or the name of an available PyTorch device."
        ) from error


def call_on_device[T](X: Any, function: Callable[..., T], *args: Any) -> T:
    """Return `function(*args)`, called with the GPU of a CuPy `X` as current device."""
    if "cupy" not in sys.modules or not (compat.is_cupy_array(X) or is_cupy_sparse(X)):
        return function(*args)
    with get_array_context(X).use_device():
        return function(*args)


def is_in_host_memory(x: Array) -> bool:
    """Return whether `x` is stored in host memory, pinned or not."""
    if isinstance(x, np.ndarray) or is_sparse(x):
        return True
    try:
        return x.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
    except (AttributeError, BufferError, ValueError):  # device unknown to DLPack
        return False


def is_on_cpu(x: Array) -> bool:
    """Return whether `x` is in host memory and its library computes on the CPU."""
    if isinstance(x, np.ndarray) or is_sparse(x):
        return True
    return is_in_host_memory(x) and "cpu" in str(compat.device(x)).lower()


def is_memory_mapped(x: object) -> bool:
    """Return whether `x` is a view of a memory-mapped file."""
    while isinstance(x, np.ndarray):
        x = x.base
    return isinstance(x, mmap.mmap)


def get_dtype_name(x: Array) -> str:
    """Return the NumPy-style name of `x.dtype`, such as "float32" or "bfloat16"."""
    if isinstance(x.dtype, np.dtype):
        return str(x.dtype.type.__name__ if x.dtype.kind == "f" else x.dtype.name)
    return str(x.dtype).rpartition(".")[2]


def promote_narrow_dtype(x: Array) -> Array:
    """Cast floats under 16 bits and integers under 8 bits to a dtype engines read.

    The cast is exact: floats become bfloat16 and integers int8. Quantized PyTorch
    tensors are dequantized. An array of any other dtype is returned unchanged.

    Raises
    ------
    TypeError
        If `x` is a PyTorch tensor of a sub-byte dtype, which PyTorch cannot cast.
    """
    name = get_dtype_name(x)
    if not _NARROW_DTYPE_PATTERN.match(name):
        return x
    if compat.is_torch_array(x):
        if name.startswith("q"):
            return x.dequantize()
        if not name.startswith("float8"):
            raise TypeError(
                f"PyTorch can't convert the elements of a {x.dtype} tensor. "
                "Unpack them into a standard PyTorch dtype."
            )
        return x.bfloat16()
    return x.astype("bfloat16" if name.startswith("float") else "int8")


def infer_model_dtype(X: Array) -> DType:
    """Return the dtype, float32 or float64, of a model first trained on `X`."""
    if get_dtype_name(X) in ("float32", "float16", "bfloat16"):
        return FLOAT32
    return FLOAT64 if get_array_context(X).supports_dtype(FLOAT64) else FLOAT32


def to_host(x: Any) -> HostArray:
    """Return `x` as a NumPy array, without a copy where possible.

    A bfloat16 array of another library is converted to float32.
    """
    if type(x) is np.ndarray or not is_non_numpy_array(x):
        return np.asarray(x)
    x = promote_narrow_dtype(x)
    if get_dtype_name(x) == "bfloat16":
        xp = compat.array_namespace(x)
        x = xp.astype(x, xp.float32)
    if compat.is_torch_array(x):
        return np.asarray(x.numpy(force=True))
    if compat.is_cupy_array(x):
        return np.asarray(x.get())
    if compat.is_jax_array(x) or not hasattr(x, "__dlpack__"):
        return np.asarray(x)
    return (
        np.from_dlpack(x) if is_in_host_memory(x) else np.from_dlpack(x, device="cpu")
    )


def view_cpu_tensor(x: object) -> HostArray | None:
    """Return a NumPy view of a dense float32 or float64 CPU tensor, and else None."""
    torch = sys.modules.get("torch")
    if torch is None or type(x) is not torch.Tensor:
        return None
    tensor: Any = x
    is_float = tensor.dtype is torch.float32 or tensor.dtype is torch.float64
    if not (is_float and tensor.is_cpu and tensor.layout is torch.strided):
        return None
    view: HostArray = tensor.numpy(force=True)
    return view


def to_dense_host(X: Array) -> HostArray:
    """Return `X`, which may be SciPy sparse, as a dense NumPy array."""
    return np.asarray(X.toarray()) if is_sparse(X) else to_host(X)


def take_rows(X: Array, rows: slice | HostArray) -> Array:
    """Return `X[rows]` on the device of `X`, for a slice or a host index array."""
    if isinstance(X, np.ndarray) or is_sparse(X):
        return X[rows]
    if isinstance(rows, slice):
        return X[rows, :]
    context = get_array_context(X)
    return context.xp.take(X, context.to_device(rows.astype(np.int64)), axis=0)


def iter_row_blocks(
    n_rows: int, row_size: int, max_elements: int = BLOCK_ELEMENTS
) -> Iterator[slice]:
    """Yield row slices that each cover at most `max_elements` elements, or one row.

    `row_size` is the number of elements per row. If `n_rows` is 0, one empty slice is
    yielded.
    """
    block_rows = max(1, max_elements // max(1, row_size))
    for start in range(0, max(1, n_rows), block_rows):
        yield slice(start, min(start + block_rows, n_rows))


def count_elements_per_row(X: Array) -> int:
    """Return the mean number of stored elements per row, rounded down."""
    return int(X.nnz // max(1, X.shape[0]) if is_sparse(X) else X.shape[1])
