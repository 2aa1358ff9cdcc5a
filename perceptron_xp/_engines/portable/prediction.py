"""Predicted classes and reference scores of dense rows, by blocks, on their device."""

import math

import numpy as np

from ..._core.error_bounds import compute_error_factor, get_norm_floor
from ..._core.reference import compute_reference_scores
from ..._core.weights import LinearModel
from ..._utils.array_api import (
    HOST,
    Array,
    ArrayContext,
    get_array_context,
    is_on_cpu,
    iter_row_blocks,
    to_host,
)
from .matmul import MatrixMultiplier

_HOST_BLOCK_ELEMENTS = 2**17
"""The target size of a block on the host, so that it stays in the CPU cache."""
_MIN_BLOCK_ROWS = 256
"""With fewer rows, reading the weights dominates the time of a matrix product."""


class _DeviceModel:
    """A `LinearModel` on a device, with the error bound of its approximate scores."""

    def __init__(self, context: ArrayContext, model: LinearModel) -> None:
        self.context, self.xp, n_features = context, context.xp, model.n_features
        self.dtype = context.get_dtype(model.dtype)
        self.parameters = context.to_device(model.parameters)
        self.scaling = model.scaling and context.to_device(
            model.scaling.to_dense(n_features)
        )
        self.multiplier = multiplier = MatrixMultiplier(
            context, n_features, float32_on_host=False
        )
        self.approximate_dtype = context.get_dtype(multiplier.dtype)
        self.weights = multiplier.prepare_right(self.parameters[:-1, :].T)
        self.biases = self.xp.astype(self.parameters[-1, :], self.approximate_dtype)
        n_roundings = multiplier.n_roundings + 4
        self.gap_factor = 2 * compute_error_factor(
            n_features, model.dtype, n_roundings, multiplier.dtype
        )
        self.safe_magnitude = float(np.finfo(model.dtype).max) / 8

        # A score's magnitude is bounded by Σ |x_j|·max_c |w_jc|. A product of norms
        # would do too, but one column's large weights would loosen it for every row.
        floor = get_norm_floor(model.dtype)
        magnitudes = (
            np.abs(model.parameters).max(axis=1).astype(multiplier.dtype) + floor
        )
        self.weight_magnitudes = context.to_device(magnitudes[:-1])
        self.min_magnitude = float(magnitudes[-1] + floor * magnitudes.sum())
        width = max(model.shape)
        host_rows = max(
            _HOST_BLOCK_ELEMENTS // width, min(_MIN_BLOCK_ROWS, 2**20 // width)
        )
        self.rows_per_block = host_rows if context is HOST else 2**20 // width

    def standardize_rows(self, rows: Array) -> Array:
        rows = self.xp.astype(rows, self.dtype, copy=False)
        if self.scaling is None:
            return rows
        return (rows - self.scaling[0, :]) * self.scaling[1, :]

    def compute_reference_scores(self, rows: Array) -> Array:
        """Score standardized rows. A non-finite score raises FloatingPointError."""
        xp, parameters = self.xp, self.parameters
        blocks = iter_row_blocks(rows.shape[0], math.prod(parameters.shape))
        scores = xp.concat(
            [
                compute_reference_scores(xp, rows[block, :], parameters)
                for block in blocks
            ]
        )
        if not xp.all(xp.isfinite(scores)):
            raise FloatingPointError
        return scores

    def predict_classes(self, rows: Array) -> Array:
        """Classify standardized rows, using reference scores only for near-ties."""
        xp, multiplier = self.xp, self.multiplier
        terms = xp.abs(xp.astype(rows, self.approximate_dtype, copy=False))
        terms *= self.weight_magnitudes
        magnitudes = xp.sum(terms, axis=1) + self.min_magnitude
        scores = (
            multiplier.multiply_operands(multiplier.prepare_left(rows), self.weights)
            + self.biases
        )
        if not (
            xp.all(magnitudes < self.safe_magnitude) and xp.all(xp.isfinite(scores))
        ):
            return xp.argmax(self.compute_reference_scores(rows), axis=1)
        cutoffs = xp.max(scores, axis=1) - self.gap_factor * magnitudes
        is_near_tie = xp.count_nonzero(scores >= cutoffs[:, None], axis=1) > 1
        classes = xp.argmax(scores, axis=1)
        if not xp.any(is_near_tie):
            return classes
        resolved = xp.argmax(self.compute_reference_scores(rows[is_near_tie]), axis=1)
        # `classes[is_near_tie] = resolved`, for libraries whose arrays are immutable.
        ranks = xp.cumulative_sum(xp.astype(is_near_tie, classes.dtype)) - 1
        return xp.where(
            is_near_tie, xp.take(resolved, xp.clip(ranks, 0, None)), classes
        )


def evaluate_model(X: Array, model: LinearModel, return_scores: bool) -> Array:
    """Return the reference scores if `return_scores`, and otherwise class indices."""
    context, X = (HOST, to_host(X)) if is_on_cpu(X) else (get_array_context(X), X)
    key = (__name__, context.xp.__name__, str(context.device))
    device_model = model.get_cached(key, lambda model: _DeviceModel(context, model))
    evaluate_block = (
        device_model.compute_reference_scores
        if return_scores
        else device_model.predict_classes
    )
    blocks = iter_row_blocks(X.shape[0], 1, device_model.rows_per_block)
    return context.xp.concat(
        [evaluate_block(device_model.standardize_rows(X[block, :])) for block in blocks]
    )
