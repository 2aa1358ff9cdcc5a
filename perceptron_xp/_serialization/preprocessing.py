"""Serialization of the preprocessing steps: the table schema and the hidden layer.

String keys, type tags and list orders here are part of the file format, which
docs/model-files.md describes. They must not follow renames in the code.
"""

from collections import Counter
from typing import Any

import numpy as np

from .._preprocessing.column_types import (
    IGNORED,
    UNSEEN_CATEGORY,
    CategoricalType,
    ColumnType,
    DatetimeType,
    VectorType,
)
from .._preprocessing.column_values import TypeHintLevel
from .._preprocessing.dates import FIELD_ORDERS
from .._preprocessing.feature_order import FeatureOrder
from .._preprocessing.hidden_layer import BIAS_INPUTS, N_BINS, HiddenLayer, Residuals
from .._preprocessing.schema import SourceLayout, TableSchema
from .._preprocessing.table import is_time_zone
from .._preprocessing.tfidf import TfidfEncoder
from .._preprocessing.type_inference import TextCounts
from .._preprocessing.vocabulary import Vocabulary
from .saved_model import make_corruption_error, validate_field
from .training_state import is_strictly_increasing


def serialize_schema(schema: TableSchema) -> dict[str, Any]:
    """Return `schema` as a record of plain values and arrays."""
    return {
        "n_columns": schema.n_columns,
        "names": schema.names,
        "kinds": [
            [j, *_serialize_column_type(column_type)]
            for j, column_type in schema.column_types.items()
        ],
        "fills": schema.fill_values,
        "flagged": schema.indicator_columns,
        "origin": schema.source_layout
        and _serialize_source_layout(schema.source_layout),
        "feature_order": schema.feature_order and list(schema.feature_order),
        "optional_keys": schema.has_optional_keys,
        "fill_counts": schema.fill_counts,
        "observed_values": [
            [j, int(type_hint), dict(counts)]
            for j, (counts, type_hint) in schema.observed_values.items()
        ],
    }


def _serialize_column_type(column_type: ColumnType | TfidfEncoder) -> tuple[Any, ...]:
    if isinstance(column_type, TfidfEncoder):
        terms = column_type.terms
        return (
            "sentences",
            "\n".join(terms),
            terms.weights,
            column_type.has_character_ngrams,
        )
    if isinstance(column_type, CategoricalType):
        return "categories", list(column_type.categories), column_type.pools_rare
    if isinstance(column_type, DatetimeType):
        spelling = (
            column_type.field_order,
            column_type.date_format,
            column_type.time_zone,
        )
        return "dates", column_type.has_date, column_type.has_time, *spelling
    if column_type is IGNORED:
        return ("ignored",)
    assert isinstance(column_type, VectorType)
    return "vectors", column_type.length


def _serialize_source_layout(layout: SourceLayout) -> tuple[Any, ...]:
    return (
        layout.label_name,
        layout.label_index,
        layout.feature_indices,
        layout.n_columns,
        layout.decimal_comma_columns,
        layout.zero_based,
    )


def deserialize_schema(
    record: dict[str, Any] | None, n_features: int
) -> TableSchema | None:
    """Invert `serialize_schema`, and check that the schema yields `n_features`.

    Raises
    ------
    ModelFileError
        If `record` is inconsistent.
    """
    if record is None:
        return None
    n_columns, names, fill_values = (
        int(record["n_columns"]),
        record["names"],
        record["fills"],
    )
    schema = TableSchema(
        n_columns,
        None if names is None else tuple(names),
        {
            int(j): _deserialize_column_type(fields, n_features)
            for j, *fields in record["kinds"]
        },
        None if fill_values is None else np.array(fill_values, np.float64),
        tuple(map(int, record["flagged"])),
        record["origin"] and _deserialize_source_layout(*record["origin"]),
        _deserialize_feature_order(record["feature_order"], n_features),
        bool(record["optional_keys"]),
        None
        if record["fill_counts"] is None
        else np.array(record["fill_counts"], np.int64),
        {
            int(j): TextCounts(
                Counter({str(k): int(n) for k, n in counts.items()}),
                TypeHintLevel(type_hint),
            )
            for j, type_hint, counts in record["observed_values"]
        },
    )
    column_indices = [
        *schema.column_types,
        *schema.indicator_columns,
        *schema.observed_values,
    ]
    counts = schema.fill_counts
    validate_field(
        counts is None or (counts.shape == (n_columns,) and counts.min() >= 0),
        "'fill_counts' doesn't match its schema",
    )
    is_valid = (
        all(0 <= j < n_columns for j in column_indices)
        and schema.n_features == n_features
    )
    has_valid_names = names is None or len(names) == n_columns
    validate_field(
        is_valid and has_valid_names, "its table schema doesn't match its weights"
    )
    if schema.fill_values is not None:
        is_valid = schema.fill_values.shape == (n_columns,) and bool(
            np.isfinite(schema.fill_values).all()
        )
        categorical_columns = [
            j
            for j, column_type in schema.column_types.items()
            if isinstance(column_type, CategoricalType)
        ]
        is_valid = is_valid and set(schema.fill_values[categorical_columns]) <= {
            UNSEEN_CATEGORY,
            0,
        }
        validate_field(is_valid, "its fill values don't match its schema")
    if schema.source_layout and schema.source_layout.n_columns:
        feature_indices, label_index = (
            schema.source_layout.feature_indices,
            schema.source_layout.label_index or 0,
        )
        is_valid = all(
            0 <= j < schema.source_layout.n_columns
            for j in (*feature_indices, label_index)
        )
        validate_field(
            is_valid and len(feature_indices) == n_columns,
            "its column indices are out of range",
        )
    return schema


def _deserialize_feature_order(
    arrays: list[Any] | None, n_features: int
) -> FeatureOrder | None:
    if arrays is None:
        return None
    order = FeatureOrder(*(np.array(array, np.int64) for array in arrays))
    validate_field(
        order.starts.shape == order.shifts.shape == (len(order.starts),)
        and order.is_permutation(n_features),
        "'feature_order' isn't a permutation of its features",
    )
    return order


def _deserialize_column_type(
    fields: list[Any], n_features: int
) -> ColumnType | TfidfEncoder:
    match fields:
        case ["ignored"]:
            return IGNORED
        case ["categories", [_, *_] as categories, bool(pools_rare)]:
            return CategoricalType(Vocabulary(map(str, categories)), pools_rare)
        case [
            "dates",
            bool(has_date),
            bool(has_time),
            order,
            str() | None as date_format,
            str() | None as zone,
        ] if order in (None, *FIELD_ORDERS):
            validate_field(
                zone is None or is_time_zone(zone),
                f"its time zone {zone!r} is unknown here",
            )
            return DatetimeType(has_date, has_time, order, date_format, zone)
        case ["vectors", int(length)] if 0 <= length <= n_features:
            return VectorType(length)
        case ["sentences", str(text), np.ndarray() as idf, bool(has_character_ngrams)]:
            terms = tuple(text.split("\n")[: len(idf)])
            is_in_range = ((idf >= 1) & (idf < 100)).all()
            validate_field(
                is_in_range and idf.shape == (len(terms),),
                "its TF-IDF vocabulary is invalid",
            )
            return TfidfEncoder(Vocabulary(terms, idf), has_character_ngrams)
    raise make_corruption_error(f"it has a column of unknown type {fields!r:.40}")


def _deserialize_source_layout(
    label_name: str,
    label_index: int | None,
    feature_indices: Any,
    n_columns: int,
    decimal_comma_columns: Any,
    zero_based: bool,
) -> SourceLayout:
    label_index = None if label_index is None else int(label_index)
    feature_indices, decimal_comma_columns = (
        tuple(map(int, feature_indices)),
        tuple(map(int, decimal_comma_columns)),
    )
    return SourceLayout(
        str(label_name),
        label_index,
        feature_indices,
        int(n_columns),
        decimal_comma_columns,
        bool(zero_based),
    )


def serialize_hidden_layer(layer: HiddenLayer) -> list[Any]:
    """Return `layer` as a list of plain values and arrays."""
    return [
        layer.n_features,
        layer.columns,
        layer.edges,
        layer.codes,
        layer.weights,
        layer.margin,
        *(layer.residuals or ()),
    ]


def deserialize_hidden_layer(
    record: list[Any] | None, n_output_features: int
) -> HiddenLayer | None:
    """Invert `serialize_hidden_layer`, and check the layer's shapes and output size.

    Raises
    ------
    ModelFileError
        If `record` is inconsistent.
    """
    if record is None:
        return None
    n_features, columns, edges, codes, weights, margin, *optional = record
    residuals = Residuals(*optional) if optional else None
    arrays, n_columns = (columns, edges, codes, weights), len(columns)
    layer = HiddenLayer(int(n_features), *arrays, float(margin), residuals)
    validate_field(
        residuals is None
        or (
            is_strictly_increasing(residuals.columns, n_columns)
            and len({part.shape for part in residuals}) == 1
            and is_strictly_increasing(np.unique(residuals.references), n_columns)
            and residuals.slopes.dtype == edges.dtype
            and np.isfinite(residuals.slopes).all()
        ),
        "its hidden layer's residuals don't match its columns",
    )
    shapes = edges.shape, codes.shape, weights.shape[:-1]
    validate_field(
        shapes == ((2, n_columns), (n_columns, N_BINS), (n_columns + len(BIAS_INPUTS),))
        and (edges.dtype.kind, codes.dtype, weights.dtype) == ("f", "i1", "f4")
        and is_strictly_increasing(columns, layer.n_features)
        and layer.n_output_features == n_output_features
        and all(np.isfinite(part).all() for part in (edges, weights, margin)),
        "its hidden layer doesn't match its weights",
    )
    return layer
