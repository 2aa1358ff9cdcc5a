"""Conversion of a `Predictor` to other frameworks.

`torch_module` imports PyTorch and `onnx_model` imports onnx, so each is imported only
when it is used.
"""

from .._fitted_model import Predictor
from .._utils.array_api import (
    FLOAT32,
    Array,
    DType,
    get_array_context,
    is_sparse,
    to_host,
)
from .._utils.validation import check_finite


def get_input_dtype(predictor: Predictor) -> DType:
    """Return the dtype to which `predictor` casts its input features."""
    layer = predictor.hidden_layer
    return layer.edges.dtype if layer else predictor.model.dtype


def convert_features(X: Array, dtype: DType, as_sparse: bool) -> Array:
    """Return the feature matrix `X` in `dtype`: as CSR, or else dense on its device."""
    check_finite(X)  # which an exported model can't do
    if as_sparse:
        from scipy import sparse

        return sparse.csr_array(
            X if is_sparse(X) else to_host(X).astype(dtype), dtype=dtype
        )
    if is_sparse(X):
        return X.astype(dtype, copy=False).toarray()
    context = get_array_context(X)
    dtype = dtype if context.supports_dtype(dtype) else FLOAT32
    return context.xp.astype(X, context.get_dtype(dtype))


def describe_raw_table_input(predictor: Predictor) -> str | None:
    """Return what an export takes in place of a raw table, or None for plain rows."""
    schema = predictor.schema
    if schema.is_numeric:
        return None
    return (
        f"The model was trained on a raw table of {schema.n_columns} columns, and its "
        f"export takes the {schema.n_features} encoded features. Pass the result of "
        "the estimator's encode_features(X)."
    )
