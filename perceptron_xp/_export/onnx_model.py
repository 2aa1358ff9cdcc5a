"""A `Predictor` as an ONNX graph of standard operators, which mirrors its steps."""

import json
from typing import Any

import numpy as np

from .. import __version__
from .._fitted_model import Predictor
from .._preprocessing.hidden_layer import MAX_ACTIVATION, N_BINS, HiddenLayer
from .._utils.array_api import FLOAT32, FLOAT64, DType, HostArray
from .._utils.labels import as_label_array
from . import describe_raw_table_input, get_input_dtype
from .hidden_layer import COLUMN_FEATURE_SCALE, LookupTables

try:
    import onnx
    from onnx import helper, numpy_helper
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ONNX export needs the onnx package. Run: pip install 'perceptron-xp[onnx]'",
        name=error.name,
    ) from None

_OPSET_VERSION, _IR_VERSION = 17, 8
"""Those of onnx 1.12, so that older runtimes accept the model."""
_MAX_WEIGHT_BYTES = 2**31 - 2**27
"""Protocol Buffers limits a message to 2 GiB, of which the rest needs a part."""


class _GraphBuilder:
    """Collects nodes, and the constants that they read."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add_node(
        self, operator: str, *inputs: Any, output: str = "", **attributes: Any
    ) -> str:
        """Append a node, and return its output's name.

        Each of `inputs` is the name of a value, or a NumPy array or scalar.
        """
        name = f"{operator}_{len(self.nodes)}"
        input_names = [
            value if isinstance(value, str) else self._add_constant(value)
            for value in inputs
        ]
        outputs = [output or name]
        self.nodes.append(
            helper.make_node(operator, input_names, outputs, name, **attributes)
        )
        return outputs[0]

    def add_cast(self, value: str, dtype: DType) -> str:
        return self.add_node("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def add_clipped_floor(self, value: str, maximum: int, dtype: DType) -> str:
        """Append `floor(clip(value, 0, maximum))` for a `value` of `dtype`."""
        clipped = self.add_node("Clip", value, dtype.type(0), dtype.type(maximum))
        return self.add_node("Floor", clipped)

    def _add_constant(self, values: Any) -> str:
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(values), name))
        return name


def build_onnx_model(predictor: Predictor, dtype: Any = None) -> onnx.ModelProto:
    """Return the model that `BasePerceptron.to_onnx` documents."""
    if dtype not in (None, np.float32, np.float64, "float32", "float64"):
        raise ValueError(f"dtype must be float32 or float64, but it is {dtype!r}.")
    input_dtype = get_input_dtype(predictor) if dtype is None else np.dtype(dtype)
    model, layer = predictor.model, predictor.hidden_layer
    score_dtype = model.dtype if layer else input_dtype
    if model.size * score_dtype.itemsize > _MAX_WEIGHT_BYTES:
        raise ValueError(
            f"The model has {model.size:,} dense weights, which exceed the 2 GiB of an "
            "ONNX file. Train on fewer features, or save it as .npz."
        )
    graph, advice = _GraphBuilder(), describe_raw_table_input(predictor)
    # A runtime's error for a wrong width names the input.
    input_name = features = "encoded_features" if advice else "X"
    if layer:
        features = _add_hidden_layer(graph, layer, features, input_dtype)
    scores = _add_scores(graph, predictor, features, score_dtype)

    # The scores are in tie-breaking order, and ArgMax returns the first maximum.
    class_order = predictor.class_order
    labels = _to_onnx_labels(class_order.labels)
    class_indices = graph.add_node("ArgMax", scores, axis=1, keepdims=0)
    graph.add_node("Gather", labels, class_indices, output="label")
    if not class_order.is_sorted:
        sort_order = class_order.sort_order.astype(np.int64)
        scores = graph.add_node("Gather", scores, sort_order, axis=1)
    if predictor.temperature is None:
        last_output = graph.add_node("Identity", scores, output="scores")
    else:
        logits = graph.add_node("Div", scores, score_dtype.type(predictor.temperature))
        last_output = graph.add_node("Softmax", logits, output="probabilities", axis=1)

    onnx_model = helper.make_model(
        helper.make_graph(
            graph.nodes,
            "perceptron",
            [_describe_rows(input_name, input_dtype, predictor.schema.n_features)],
            [
                _describe_rows("label", labels.dtype),
                _describe_rows(last_output, score_dtype, model.n_classes),
            ],
            graph.initializers,
        ),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET_VERSION)],
        producer_name="perceptron-xp",
        producer_version=__version__,
        doc_string=advice or "",
    )
    classes = labels[class_order.sort_order].tolist()
    helper.set_model_props(onnx_model, {"classes": json.dumps(classes)})
    return onnx_model


def _describe_rows(name: str, dtype: DType, *row_shape: int) -> onnx.ValueInfoProto:
    """Declare a graph input or output that has any number of rows."""
    element_type = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_tensor_value_info(name, element_type, ["n_rows", *row_shape])


def _add_hidden_layer(
    graph: _GraphBuilder, layer: HiddenLayer, X: str, dtype: DType
) -> str:
    """Append `layer.transform_rows` for an `X` of `dtype`. The result is float32."""
    tables, values = LookupTables.from_layer(layer), X
    passthrough_columns = layer.passthrough_columns.astype(np.int64)
    if len(passthrough_columns):
        values = graph.add_node("Gather", X, layer.columns.astype(np.int64), axis=1)
    if len(tables.references):
        references = graph.add_node("Gather", values, tables.references, axis=1)
        fitted = graph.add_node(
            "Mul", references, _cast_constants(tables.slopes, dtype)
        )
        values = graph.add_node("Sub", values, fitted)
    coordinates = _add_standardization(graph, values, layer.edges, dtype)
    bins = graph.add_cast(
        graph.add_clipped_floor(coordinates, N_BINS - 1, dtype), FLOAT32
    )
    bin_indices = graph.add_cast(bins, tables.code_offsets.dtype)
    code_indices = graph.add_node("Add", bin_indices, tables.code_offsets)
    codes = graph.add_cast(
        graph.add_node("Gather", tables.codes, code_indices), FLOAT32
    )
    activations = graph.add_node("Gemm", codes, tables.weights, tables.biases)
    scaled_bins = graph.add_node("Mul", bins, np.float32(COLUMN_FEATURE_SCALE))
    parts = [
        graph.add_node("Floor", scaled_bins),
        graph.add_clipped_floor(activations, MAX_ACTIVATION, FLOAT32),
    ]
    if len(passthrough_columns):
        passthrough = graph.add_node("Gather", X, passthrough_columns, axis=1)
        parts.append(graph.add_cast(passthrough, FLOAT32))
    return graph.add_node("Concat", *parts, axis=1)


def _add_scores(
    graph: _GraphBuilder, predictor: Predictor, features: str, dtype: DType
) -> str:
    """Append the linear model. Its scaling stays a separate step, for precision."""
    model = predictor.model
    if model.scaling:
        shift_and_scale = model.scaling.to_dense(model.n_features)
        features = _add_standardization(graph, features, shift_and_scale, dtype)
    parameters = _cast_constants(model.parameters, dtype)
    return graph.add_node("Gemm", features, parameters[:-1], parameters[-1])


def _add_standardization(
    graph: _GraphBuilder, values: str, shift_and_scale: HostArray, dtype: DType
) -> str:
    shift, scale = _cast_constants(shift_and_scale, dtype)
    return graph.add_node("Mul", graph.add_node("Sub", values, shift), scale)


@np.errstate(over="ignore")
def _cast_constants(values: HostArray, dtype: DType) -> HostArray:
    result = values.astype(dtype, copy=False)
    if not np.isfinite(result).all():
        raise ValueError(f"The model's values overflow {dtype}. Pass dtype={FLOAT64}.")
    return result


def _to_onnx_labels(labels: HostArray) -> HostArray:
    """Return `labels` as numbers if an ONNX type holds them, and else as strings."""
    if labels.dtype.kind == "O":
        labels = as_label_array(labels.tolist())
    if labels.dtype.kind in "biuf" and labels.itemsize <= 8:
        return labels.astype(labels.dtype.newbyteorder("="))
    return np.array([_format_label(label) for label in labels], object)


def _format_label(label: object) -> str:
    if isinstance(label, str):  # `str` of an enum member would give its name
        label = label.encode(errors="backslashreplace")
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    return str(label)
