"""A fixed, quantized ReLU layer that is applied before the trained weights.

Each input value is assigned to one of its column's bins, and replaced by that bin's
code, a small integer. A unit's weights are 7-bit integers times one power of two, and
its terms sum to less than 2^24 times that power. A float32 matrix product is therefore
exact in any summation order, even if its operands are truncated to TF32 or bfloat16,
and every backend computes identical features.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .._utils.array_api import (
    HOST,
    Array,
    ArrayContext,
    HostArray,
    get_array_context,
    is_on_cpu,
    is_sparse,
    iter_row_blocks,
    take_rows,
    to_dense_host,
    to_host,
)

N_BINS = 1024
MAX_CODE, MAX_UNIT_WEIGHT, MAX_UNIT_INPUTS = 63, 127, 1024
BIAS_INPUTS = 1, 2**8, 2**16
"""Constant inputs, which represent a bias as three base-256 digits."""
MAX_ACTIVATION = 255

_HOST_BLOCK_ELEMENTS, _DEVICE_BLOCK_ELEMENTS = 2**16, 2**24


class Residuals(NamedTuple):
    """The transform `x[columns] -= slopes * x[references]`, for collinear columns."""

    columns: HostArray
    """Sorted indices, none of which is in `references`."""
    references: HostArray
    slopes: HostArray

    def transform_rows(self, X: Array) -> Array:
        """Return a transformed copy of dense `X`, in the dtype of `slopes`."""
        context = get_array_context(X)
        references = np.arange(X.shape[1])
        slopes = np.zeros(X.shape[1], self.slopes.dtype)
        references[self.columns], slopes[self.columns] = self.references, self.slopes
        X = context.xp.astype(X, context.get_dtype(slopes.dtype), copy=False)
        reference_values = context.xp.take(X, context.to_device(references), axis=1)
        return X - context.to_device(slopes) * reference_values


@dataclass(frozen=True, eq=False)
class HiddenLayer:
    """An immutable hidden layer.

    Its output has one uint8 feature for each of `columns`, then one for each unit, and
    then the `passthrough_columns` unchanged.
    """

    n_features: int
    """The number of input features."""
    columns: HostArray
    """The sorted indices of the input columns that the units read."""
    edges: HostArray
    """Shape (2, len(columns)): the first bin's lower edge, and 1 / bin width."""
    codes: HostArray
    """The int8 code of each bin, with shape (len(columns), N_BINS)."""
    weights: HostArray
    """Shape (len(columns) + len(BIAS_INPUTS), n_units), float32."""
    margin: float
    """The value of `margin="auto"` for a model trained on this layer's output."""
    residuals: Residuals | None = None
    """Applied before binning. Its indices are positions in `columns`."""
    _device_cache: dict[Any, list[Array]] = field(default_factory=dict, init=False)

    @property
    def n_quantized_features(self) -> int:
        """The number of uint8 output features."""
        return len(self.columns) + int(self.weights.shape[1])

    @property
    def n_output_features(self) -> int:
        return self.n_quantized_features + self.n_features - len(self.columns)

    @property
    def passthrough_columns(self) -> HostArray:
        """The indices of the input columns that bypass the units."""
        return np.delete(np.arange(self.n_features), self.columns)

    def __reduce__(self) -> tuple[Any, ...]:
        return HiddenLayer, self.get_fields()

    def get_fields(self) -> tuple[Any, ...]:
        """Return the constructor arguments."""
        arrays = self.columns, self.edges, self.codes, self.weights
        return self.n_features, *arrays, self.margin, self.residuals

    def transform_rows(self, X: Array) -> Array:
        """Compute the output features of `X`.

        Returns
        -------
        array of shape (n_rows, n_output_features)
            uint8 on the device of `X`, or float32 CSR if there are
            `passthrough_columns`.

        Raises
        ------
        FloatingPointError
            If one of `columns` has a non-finite value.
        """
        if len(self.columns) == self.n_features:
            return self.compute_quantized_features(X)
        from scipy import sparse

        X = X if is_sparse(X) else sparse.csr_array(to_host(X))
        parts = (
            sparse.csr_array(self.compute_quantized_features(X[:, self.columns])),
            X[:, self.passthrough_columns],
        )
        return sparse.hstack(parts, "csr", np.float32)

    def compute_quantized_features(self, X: Array) -> Array:
        """Return the uint8 features, on the device of `X`, which has only `columns`."""
        context, n_columns = get_array_context(X), len(self.columns)
        if not is_on_cpu(X) and context.supports_dtype(self.edges.dtype):
            xp, blocks = (
                context.xp,
                iter_row_blocks(
                    X.shape[0], self.n_quantized_features, _DEVICE_BLOCK_ELEMENTS
                ),
            )
            pairs = (self._transform_block(context, X[rows, :]) for rows in blocks)
            parts = ([xp.astype(part, xp.uint8) for part in pair] for pair in pairs)
            return xp.concat([xp.concat(pair, axis=1) for pair in parts])
        X = X if is_sparse(X) else to_host(X)
        result = np.empty((X.shape[0], self.n_quantized_features), np.uint8)
        # Blocks fit in the CPU cache, unless the weights already exceed it.
        max_elements = max(_HOST_BLOCK_ELEMENTS, self.weights.size)
        for rows in iter_row_blocks(
            len(result), self.n_quantized_features, max_elements
        ):
            block = to_dense_host(take_rows(X, rows))
            result[rows, :n_columns], result[rows, n_columns:] = self._transform_block(
                HOST, block
            )
        return result if context is HOST else context.to_device_owned(result)

    @np.errstate(all="ignore")
    def _transform_block(self, context: ArrayContext, X: Array) -> tuple[Array, Array]:
        """Return the column features and unit activations, before the uint8 cast."""
        xp, key = context.xp, (context.xp.__name__, str(context.device))
        if key not in self._device_cache:
            code_offsets, bias_inputs = (
                N_BINS * np.arange(len(self.columns)),
                np.array(BIAS_INPUTS, np.float32),
            )
            codes = self.codes.astype(np.float32).ravel()
            arrays = self.edges, code_offsets, codes, bias_inputs, self.weights
            self._device_cache[key] = list(map(context.to_device, arrays))
        edges, code_offsets, codes, bias_inputs, weights = self._device_cache[key]
        X = self.residuals.transform_rows(X) if self.residuals else X
        bins = compute_bin_coordinates(xp, X, edges)
        input_codes = xp.take(
            codes, xp.reshape(xp.astype(bins, code_offsets.dtype) + code_offsets, (-1,))
        )
        constants = xp.broadcast_to(bias_inputs, (X.shape[0], len(BIAS_INPUTS)))
        inputs = xp.concat([xp.reshape(input_codes, X.shape), constants], axis=1)
        activations = inputs @ weights
        if activations.dtype != inputs.dtype:  # torch.autocast rounded the result
            activations = context.to_device(to_host(inputs) @ self.weights)
        activations = (
            activations.clip(0, MAX_ACTIVATION, activations)
            if context is HOST
            else xp.clip(activations, 0.0, MAX_ACTIVATION)
        )
        return bins * ((MAX_ACTIVATION + 1) / N_BINS), activations


def compute_bin_coordinates(xp: Any, X: Array, edges: Array) -> Array:
    """Return each value's fractional bin coordinate, whose floor is its bin index.

    Raises FloatingPointError if `X` has a non-finite value.
    """
    values = xp.astype(X, edges.dtype, copy=False)
    if not xp.all(xp.isfinite(values)):
        raise FloatingPointError
    return xp.clip((values - edges[0, :]) * edges[1, :], 0.0, N_BINS - 1.0)
