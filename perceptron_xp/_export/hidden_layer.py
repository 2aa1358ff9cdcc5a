"""A hidden layer in the form that the exports evaluate."""

from typing import NamedTuple

import numpy as np

from .._preprocessing.hidden_layer import (
    BIAS_INPUTS,
    MAX_ACTIVATION,
    N_BINS,
    HiddenLayer,
)
from .._utils.array_api import HostArray

COLUMN_FEATURE_SCALE = (MAX_ACTIVATION + 1) / N_BINS
"""The factor from a column's bin index to its output feature, before rounding down."""


class LookupTables(NamedTuple):
    """The arrays of `floor(clip(codes[bins + code_offsets] @ weights + biases))`.

    The values that are binned are `x - slopes * x[references]`, or `x` if those two
    arrays are empty.
    """

    references: HostArray
    """For each column, the int64 index of the column that it is regressed on."""
    slopes: HostArray
    """In the dtype of the layer's `edges`, and 0 for a column that is unchanged."""
    codes: HostArray
    """The int8 code of every bin of every column, flattened."""
    code_offsets: HostArray
    """The int64 index in `codes` of each column's first bin."""
    weights: HostArray
    """Shape (n_columns, n_units), float32."""
    biases: HostArray
    """Shape (n_units,), float32. Their digits sum exactly."""

    @classmethod
    def from_layer(cls, layer: HiddenLayer) -> "LookupTables":
        n_columns = len(layer.columns)
        references, slopes = np.empty(0, np.int64), np.empty(0, layer.edges.dtype)
        if residuals := layer.residuals:
            references = np.arange(n_columns, dtype=np.int64)
            slopes = np.zeros(n_columns, layer.edges.dtype)
            references[residuals.columns] = residuals.references
            slopes[residuals.columns] = residuals.slopes
        return cls(
            references,
            slopes,
            layer.codes.ravel(),
            N_BINS * np.arange(n_columns, dtype=np.int64),
            layer.weights[:n_columns],
            np.array(BIAS_INPUTS, np.float32) @ layer.weights[n_columns:],
        )
