"""Conversion of sparse matrices of any library and format to validated CSR.

Kernels and SciPy's format conversions use indices without bounds checks, so the
structure of a matrix is validated before either runs.
"""

from typing import Any

import array_api_compat as compat
import numpy as np

from .array_api import Array, HostArray, is_cupy_sparse, is_sparse, to_host


def to_scipy_if_sparse(X: Any) -> Any:
    """Convert a PyTorch or CuPy sparse matrix to SciPy. Return others unchanged.

    Raises
    ------
    TypeError
        If `X` is a sparse type of an unsupported library.
    """
    if compat.is_torch_array(X) and "sparse" in str(X.layout):
        return _from_torch(X.detach())
    if is_cupy_sparse(X):
        return X.get()
    if "sparse" in type(X).__module__.split(".") and not is_sparse(X):
        library = type(X).__module__.partition(".")[0]
        conversion = "X.tocsr()" if library == "sparse" else "X.todense()"
        raise TypeError(
            f"X is a sparse {type(X).__name__} from {library}, but only the sparse "
            "types of SciPy, PyTorch, CuPy and pandas are supported. Convert it with "
            f"{conversion}, or to a scipy.sparse.csr_array."
        )
    return X


def _from_torch(X: Any) -> Any:
    from scipy import sparse

    if (X.ndim, X.sparse_dim()) != (2, 2):
        raise ValueError(
            f"A sparse X must be 2-D and sparse in both dimensions, but it has shape "
            f"{tuple(X.shape)} and {X.sparse_dim()} sparse. Use X.to_dense()."
        )
    layout, shape = str(X.layout)[-3:], tuple(X.shape)
    # `coalesce` would use the unchecked indices, so COO is read uncoalesced.
    values = to_host(X._values() if layout == "coo" else X.values())
    values = values.astype(np.float32) if values.dtype.char == "e" else values
    if layout == "coo":
        return sparse.coo_array((values, tuple(to_host(X._indices()))), shape)
    if layout.endswith("r"):
        arrays = values, to_host(X.col_indices()), to_host(X.crow_indices())
        return getattr(sparse, f"{layout}_array")(arrays, shape)
    transposed_values = values.swapaxes(1, 2) if layout == "bsc" else values
    arrays = transposed_values, to_host(X.row_indices()), to_host(X.ccol_indices())
    transposed = getattr(sparse, f"{layout[:2]}r_array")(arrays, shape[::-1])
    _check_structure(transposed)
    return transposed.T


def as_csr(X: Any) -> Array:
    """Return the SciPy matrix `X` as CSR with sorted, unique and in-range indices.

    `X` is never modified, and is returned itself if it already qualifies. Long double
    values are cast to float64.

    Raises
    ------
    ValueError
        If the index arrays of `X` are inconsistent or out of range.
    """
    _check_structure(X)
    if X.format == "csr" and X.dtype.char != "g" and _is_canonical(X):
        return X
    from scipy import sparse

    converted = X.tocsr()
    if converted is not X:
        _check_structure(converted)
    csr = sparse.csr_array(
        (converted.data, converted.indices, converted.indptr), shape=X.shape
    )
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    if X.format in ("coo", "csr", "csc") and csr.nnz < X.nnz:
        # Sum duplicates in storage order, as `toarray` does. SciPy's index sort is
        # not stable, so it could change the rounding.
        coo = X.tocoo()
        order = np.lexsort((coo.col, coo.row))
        entries = coo.data[order], (coo.row[order], coo.col[order])
        csr = sparse.coo_array(entries, shape=X.shape).tocsr()
    return csr.astype(np.float64) if csr.dtype.char == "g" else csr


def _is_canonical(X: Any) -> bool:
    """Return whether the indices of each row are sorted and unique.

    SciPy's `has_canonical_format` is cached, and so may be stale.
    """
    indices, indptr = X.indices, X.indptr
    if indptr.item(-1) < len(indices):
        return False
    is_increasing = np.empty(len(indices) + 1, bool)
    np.less(indices[:-1], indices[1:], out=is_increasing[1:-1])
    is_increasing.put(indptr, True)
    return bool(np.count_nonzero(is_increasing) == len(is_increasing))


def _check_structure(X: Any) -> None:
    """Raise ValueError if the index arrays of `X` are inconsistent.

    SciPy's `check_format` exists only for some formats, and skips empty matrices.
    """
    n_rows, n_columns = X.shape
    if X.format == "csr":
        _check_compressed(X, n_rows, n_columns)
    elif X.format == "csc":
        _check_compressed(X, n_columns, n_rows)
    elif X.format == "coo":
        for indices, size in zip(X.coords, X.shape, strict=True):
            _validate_invariant(
                indices.shape == X.data.shape, "its index and value counts differ"
            )
            _check_range(indices, size)
    elif X.format == "bsr":
        block_rows, block_columns = X.data.shape[1:]
        _validate_invariant(
            n_rows % block_rows == n_columns % block_columns == 0,
            "its shape is not a multiple of its block size",
        )
        _check_compressed(X, n_rows // block_rows, n_columns // block_columns)
    elif X.format == "lil":
        lengths = [list(map(len, part)) for part in (X.rows, X.data)]
        is_consistent = lengths[0] == lengths[1] and len(X.rows) == n_rows
        _validate_invariant(is_consistent, "its index and value counts differ")
    elif X.format == "dia":
        n_diagonals = len(X.offsets)
        is_consistent = X.data.ndim == 2 and len(X.data) == n_diagonals == len(
            set(X.offsets)
        )
        _validate_invariant(is_consistent, "each diagonal must have one unique offset")


def _check_compressed(X: Any, major_size: int, minor_size: int) -> None:
    indptr, indices = X.indptr, X.indices
    _validate_invariant(
        indptr.shape == (major_size + 1,), "indptr has the wrong length"
    )
    is_invalid = indptr.item(0) or np.count_nonzero(indptr[1:] < indptr[:-1])
    _validate_invariant(not is_invalid, "indptr must start at 0 and be non-decreasing")
    nnz = indptr.item(-1)
    is_consistent = nnz <= len(indices) == len(X.data)
    _validate_invariant(
        is_consistent, "indptr, indices and data differ on the number of entries"
    )
    _check_range(indices[:nnz], minor_size)


def _check_range(indices: HostArray, size: int) -> None:
    is_integer_vector = indices.dtype.kind == "i" and indices.ndim == 1
    _validate_invariant(is_integer_vector, "its indices aren't integers")
    if len(indices):
        low, high = indices.item(indices.argmin()), indices.item(indices.argmax())
        if low < 0 or high >= size:
            _validate_invariant(False, f"indices must be < {size} and not negative")


def _validate_invariant(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(
            f"X is an invalid sparse matrix: {reason}. Check the code that built it."
        )
