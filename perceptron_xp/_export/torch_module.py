"""A `Predictor` as a PyTorch module that maps features to logits."""

import math
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._core.weights import LinearModel
from .._fitted_model import Predictor
from .._preprocessing.hidden_layer import MAX_ACTIVATION, N_BINS, HiddenLayer
from .._utils.array_api import FLOAT64, HostArray
from . import describe_raw_table_input
from .hidden_layer import COLUMN_FEATURE_SCALE, LookupTables

_DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16
_MAX_FLOAT16_NORM = 8.0
"""Weights of this Euclidean norm give a finite float16 score for any row whose norm,
after standardization, is below 8,000."""
_MAX_OMITTED_WEIGHT_FRACTION = 0.01
"""The most of the squared standardized weights that a narrow dtype may omit."""


def build_torch_module(predictor: Predictor, device: Any, dtype: Any) -> nn.Module:
    """Return the module that `BasePerceptron.to_torch` documents."""
    if dtype is None:
        dtype = getattr(torch, predictor.model.dtype.name)
    if dtype not in _DTYPES:
        raise ValueError(
            f"dtype must be one of {', '.join(map(str, _DTYPES))}, but it is {dtype!r}."
        )
    module: nn.Module = _build_output_layer(predictor, dtype)
    if predictor.hidden_layer:
        hidden = QuantizedHiddenLayer(predictor.hidden_layer).to(dtype)
        module = nn.Sequential(OrderedDict(hidden=hidden, output=module))
    advice = describe_raw_table_input(predictor)
    if advice or predictor.hidden_layer:
        check: Any = FeatureCountCheck(predictor.schema.n_features, advice or "")
        module.register_forward_pre_hook(check)
    return module.to(device)


def _build_output_layer(predictor: Predictor, dtype: torch.dtype) -> nn.Linear:
    """Return the trained weights, with the scaling and the temperature folded in."""
    raw_parameters = predictor.to_raw_units(FLOAT64).parameters.astype(np.float64)
    if dtype == torch.float16 and predictor.temperature is None:
        raw_parameters *= _compute_float16_factor(predictor.model.parameters)
    raw_parameters = predictor.class_order.to_sorted_order(raw_parameters)
    weights, biases = raw_parameters[:-1], raw_parameters[-1]
    rounded_weights = torch.from_numpy(weights).to(dtype)
    overflowing = np.flatnonzero(~rounded_weights.isfinite().all(dim=1).numpy())
    if len(overflowing):
        _check_features_omissible(predictor.model, overflowing, dtype)
        rounded_weights[overflowing] = 0
    if scaling := predictor.model.scaling:
        # This cancels the error of the weights at the mean of each feature.
        errors = weights - rounded_weights.double().numpy()
        biases = biases + scaling.shift @ errors[scaling.columns]
    rounded_biases = torch.from_numpy(biases).to(dtype)
    if not rounded_biases.isfinite().all():
        raise ValueError(
            f"The biases overflow {dtype}. Center the features and fit again, or pass "
            "a dtype with a wider range, such as torch.float32."
        )
    # On the meta device, the initialization doesn't advance the global generator.
    layer = nn.Linear(len(weights), len(biases), device="meta")
    layer.weight = nn.Parameter(rounded_weights.T.contiguous())
    layer.bias = nn.Parameter(rounded_biases.clone())
    return layer


@np.errstate(all="ignore")
def _check_features_omissible(
    model: LinearModel, features: HostArray, dtype: torch.dtype
) -> None:
    """Raise ValueError unless replacing `features` by their means changes little.

    Their weights overflow `dtype` because their values are so small that they underflow
    it, as in the unused dimensions of some embeddings.
    """
    squares = np.square(model.weights, dtype=np.float64).sum(axis=1)
    fraction = squares[features].sum() / squares.sum()
    if model.scaling is None or not fraction <= _MAX_OMITTED_WEIGHT_FRACTION:
        raise ValueError(
            f"The weights of the features {features[:10].tolist()} overflow {dtype}. "
            "Rescale those features and fit again, or pass a dtype with a wider range."
        )


def _compute_float16_factor(parameters: HostArray) -> float:
    """Return the largest power of two, up to 1, that meets `_MAX_FLOAT16_NORM`.

    The scale of uncalibrated scores is arbitrary, and often beyond float16's range.
    """
    norm = float(np.linalg.norm(parameters.astype(np.float64), axis=0).max())
    return 2.0 ** -math.ceil(math.log2(max(1.0, norm / _MAX_FLOAT16_NORM)))


class FeatureCountCheck(NamedTuple):
    """A forward pre-hook that rejects input of another width."""

    n_features: int
    advice: str

    def __call__(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].shape[-1] != self.n_features:
            raise ValueError(
                f"X has {inputs[0].shape[-1]} features, but the module is expecting "
                f"{self.n_features} features as input. {self.advice}".rstrip()
            )


class QuantizedHiddenLayer(nn.Module):
    """`HiddenLayer.transform_rows` for input of any dtype. It has no parameters.

    The bin edges and slopes are stored as integers of the same bits, so that a cast of
    the module to half precision leaves every value in its bin.
    """

    columns: Tensor
    passthrough_columns: Tensor
    edges: Tensor
    references: Tensor
    slopes: Tensor
    codes: Tensor
    code_offsets: Tensor
    weights: Tensor
    biases: Tensor

    def __init__(self, layer: HiddenLayer) -> None:
        super().__init__()
        self.edge_dtype: torch.dtype = getattr(torch, layer.edges.dtype.name)
        buffers = LookupTables.from_layer(layer)._asdict() | {
            "columns": layer.columns.astype(np.int64),
            "passthrough_columns": layer.passthrough_columns,
            "edges": layer.edges,
        }
        for name in ("edges", "slopes"):
            buffers[name] = buffers[name].view(f"i{layer.edges.itemsize}")
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(np.array(values, order="C")))

    def forward(self, X: Tensor) -> Tensor:
        """Map shape (..., n_features) to the layer's features, in its dtype."""
        dtype, edges = self.weights.dtype, self.edges.view(self.edge_dtype)
        has_passthrough = self.passthrough_columns.numel() > 0
        values = (X[..., self.columns] if has_passthrough else X).to(edges.dtype)
        if self.references.numel() > 0:
            slopes = self.slopes.view(self.edge_dtype)
            values = values - slopes * values[..., self.references]
        bins = ((values - edges[0]) * edges[1]).clamp(0, N_BINS - 1)
        # A NaN gets a valid index, and reaches the logits through its column feature.
        codes = self.codes[bins.nan_to_num().long() + self.code_offsets]
        activations = nn.functional.linear(codes.to(dtype), self.weights.T, self.biases)
        parts = [
            (bins * COLUMN_FEATURE_SCALE).floor(),
            activations.clamp(0, MAX_ACTIVATION).floor(),
            *([X[..., self.passthrough_columns]] if has_passthrough else []),
        ]
        return torch.cat([part.to(dtype) for part in parts], dim=-1)
