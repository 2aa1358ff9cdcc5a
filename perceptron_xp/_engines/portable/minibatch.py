"""The row-wise part of the mini-batch rule, in Array API calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from operator import iadd
from typing import Any

import array_api_compat as compat
import numpy as np

from ..._core.minibatch import (
    CODES_PER_STD,
    FLOAT32_EXACT_LIMIT,
    MAX_CODE,
    RAMP_LEVELS,
    SHARE_BITS,
    UPDATE_UNIT,
    BatchUpdate,
    QuantizedWeights,
)
from ..._core.weights import LinearModel
from ..._utils.array_api import (
    HOST,
    Array,
    ArrayContext,
    HostArray,
    get_array_context,
    iter_row_blocks,
    to_host,
)
from ..._utils.parallel import count_useful_threads, run_jobs

_HOST_BLOCK_ELEMENTS, _DEVICE_BLOCK_ELEMENTS = 2**20, 2**25
"""The codes and scores of one block: they fit the CPU's cache, or fill a GPU."""
_MIN_BLOCK_ROWS = 256
_MAX_SPARSE_DENSITY = 1 / 12
_OPERATIONS_PER_ELEMENT = 64
"""The multiply-adds that take as long as the elementwise work on a code or a score."""


class ArrayBatchEngine:
    """A `BatchEngine` for any array library, on the device of `X`."""

    def __init__(self, X: Array, labels: HostArray, model: LinearModel) -> None:
        self.context = context = get_array_context(X)
        self._X, self._labels = X, context.to_device(labels.astype(np.int64))
        self._dtype = context.get_dtype(model.dtype)
        self._shift, self._scale = (
            context.to_device(values[None, :])
            for values in (
                model.scaling.to_dense(model.n_features)
                if model.scaling
                else np.array([[0], [1]], model.dtype)
            )
        )
        classes = np.arange(model.n_classes)
        self._classes = context.to_device(classes[:, None])
        self._width, self._n_classes = model.shape

    def encode_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return the float32 codes of `rows`, and 1 if a value isn't finite, or 0."""
        context, xp = self.context, self.context.xp
        values = self._X[rows] if context is HOST else xp.take(self._X, rows, axis=0)
        values = xp.astype(values, self._dtype, copy=False)
        values -= self._shift
        values *= self._scale
        values = xp.astype(values, xp.float32, copy=False)
        is_invalid = xp.astype(~xp.all(xp.isfinite(values)), xp.int32)
        constant = xp.ones((rows.shape[0], 1), dtype=xp.float32, device=context.device)
        codes = xp.concat([values, constant], axis=1)
        codes *= CODES_PER_STD
        return _round_within(context, codes, -MAX_CODE, MAX_CODE), is_invalid

    def compute_gram(self, rows: Array) -> Array:
        def compute_block(block_rows: Array) -> Array:
            codes, _ = self.encode_rows(block_rows)
            return self._multiply_exactly(codes.T, codes, MAX_CODE * MAX_CODE)

        return self._sum_blocks(compute_block, iadd, rows, self._width)

    def compute_update(self, rows: Array, weights: QuantizedWeights) -> BatchUpdate:
        compute_block = partial(self._compute_block, weights=weights)
        return self._sum_blocks(
            compute_block, _accumulate_update, rows, self._n_classes
        )

    def _sum_blocks[T](
        self,
        compute_block: Callable[[Array], T],
        accumulate: Callable[[T, T], T],
        rows: Array,
        n_outputs: int,
    ) -> T:
        """Sum the results for equal blocks of `rows`, on several threads for NumPy."""
        n_rows, row_elements = rows.shape[0], self._width + n_outputs
        n_threads, budget = 1, _DEVICE_BLOCK_ELEMENTS
        if self.context is HOST:
            cost = 2 * self._width * n_outputs + _OPERATIONS_PER_ELEMENT * row_elements
            n_threads, budget = (
                count_useful_threads(n_rows * cost),
                _HOST_BLOCK_ELEMENTS,
            )
        max_rows = max(_MIN_BLOCK_ROWS, budget // row_elements)
        n_blocks = n_threads * -(-n_rows // (n_threads * max_rows))
        blocks = list(iter_row_blocks(n_rows, 1, -(-n_rows // n_blocks)))

        @np.errstate(all="ignore")
        def sum_some(some_blocks: list[slice]) -> T:
            with _disable_autocast(self.context):
                return reduce(accumulate, (compute_block(rows[b]) for b in some_blocks))

        n_jobs = min(n_threads, len(blocks))
        jobs = [partial(sum_some, blocks[i::n_jobs]) for i in range(n_jobs)]
        totals: list[T] = run_jobs(jobs, n_jobs)
        return reduce(accumulate, totals)

    def _compute_block(self, rows: Array, weights: QuantizedWeights) -> BatchUpdate:
        xp = self.context.xp
        codes, is_invalid = self.encode_rows(rows)
        scores = weights.codes @ codes.T
        scores *= weights.units
        scores += weights.biases
        scores -= xp.max(scores, axis=0, keepdims=True)
        ramps = _round_within(self.context, scores, -RAMP_LEVELS, 0)
        ramps += RAMP_LEVELS
        ramps *= ramps
        totals = xp.astype(xp.sum(ramps, axis=0, keepdims=True), xp.int32)
        factors = xp.astype((UPDATE_UNIT << SHARE_BITS) // totals, xp.float32)
        ramps *= factors * -(2.0**-SHARE_BITS)
        coefficients = _round_within(self.context, ramps)  # minus each class's share
        labels = xp.take(self._labels, rows)[None, :]
        true_shares = xp.take_along_axis(coefficients, labels, axis=0)
        n_mistakes = xp.sum(
            xp.astype(true_shares > -UPDATE_UNIT, xp.int32), dtype=xp.int32
        )
        if self.context is HOST:
            np.put_along_axis(coefficients, labels, true_shares + UPDATE_UNIT, axis=0)
        else:
            is_true = self._classes == labels
            coefficients = xp.where(is_true, true_shares + UPDATE_UNIT, coefficients)
        if self.context is HOST:
            coefficients = _compress_if_sparse(coefficients)
        sums = self._multiply_exactly(coefficients, codes, MAX_CODE * UPDATE_UNIT)
        return BatchUpdate(sums, xp.stack([n_mistakes, is_invalid]))

    def _multiply_exactly(self, left: Array, right: Array, max_term: int) -> Array:
        """Return `left @ right` in int32, from float32 products that are each exact."""
        xp = self.context.xp
        if right.shape[0] * max_term <= FLOAT32_EXACT_LIMIT:
            return xp.astype(left @ right, xp.int32)
        parts = iter_row_blocks(right.shape[0], max_term, FLOAT32_EXACT_LIMIT)
        products = (xp.astype(left[:, p] @ right[p, :], xp.int32) for p in parts)
        return reduce(iadd, products)


@np.errstate(all="ignore")
def encode_matrix(X: Array, model: LinearModel) -> Array:
    """Return the int8 codes of `X`, without the constant feature, where `X` is.

    Raises
    ------
    FloatingPointError
        If a standardized value is not finite.
    """
    engine = ArrayBatchEngine(X, np.zeros(1, np.int32), model)
    context, blocks = engine.context, []
    for block in iter_row_blocks(X.shape[0], X.shape[1]):
        rows = context.to_device(np.arange(block.start, block.stop))
        codes, is_invalid = engine.encode_rows(rows)
        if to_host(is_invalid):
            raise FloatingPointError
        blocks.append(context.xp.astype(codes[:, :-1], context.xp.int8))
    return context.xp.concat(blocks)


def _compress_if_sparse(matrix: HostArray) -> Array:
    """Return `matrix` as CSR, if few enough values are non-zero to multiply faster."""
    is_nonzero = matrix != 0
    if np.count_nonzero(is_nonzero) > _MAX_SPARSE_DENSITY * matrix.size:
        return matrix
    from scipy.sparse import csr_array

    n_rows, n_columns = matrix.shape
    flat_indices = np.flatnonzero(is_nonzero)
    indptr = flat_indices.searchsorted(np.arange(n_rows + 1) * n_columns)
    entries = matrix.take(flat_indices), flat_indices % n_columns, indptr
    return csr_array(entries, matrix.shape)


def _accumulate_update(total: BatchUpdate, update: BatchUpdate) -> BatchUpdate:
    sums = total.sums
    sums += update.sums
    return BatchUpdate(sums, total.counts + update.counts)


def _round_within(context: ArrayContext, values: Array, *bounds: float) -> Array:
    """Clip to the `bounds`, if any, and round half to even. It may reuse `values`."""
    xp = context.xp
    if context is HOST:  # in place, which the standard has no call for
        return np.rint(
            values.clip(*bounds, out=values) if bounds else values, out=values
        )
    if bounds:
        clip = getattr(values, "clip", None)  # array-api-compat's makes many passes
        values = clip(*bounds) if clip else xp.clip(values, *map(float, bounds))
    return xp.round(values)


def _disable_autocast(context: ArrayContext) -> AbstractContextManager[Any]:
    """PyTorch's autocast would round the products' results to 16 bits."""
    xp = context.xp
    if compat.is_torch_namespace(xp) and xp.amp.is_autocast_available(
        context.device.type
    ):
        manager: AbstractContextManager[Any] = xp.autocast(
            context.device.type, enabled=False
        )
        return manager
    return nullcontext()
