"""The column types of a training table, and the resulting feature layout."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from .._utils.array_api import HostArray
from .._utils.dataframes import ColumnNames
from .column_types import IGNORED, NUMERIC, CategoricalType, ColumnType
from .feature_order import FeatureOrder
from .tfidf import TfidfEncoder
from .type_inference import TextCounts

_MAX_DENSE_CATEGORIES = 64
"""The maximum number of one-hot zeros per row for a dense feature matrix."""


class SourceLayout(NamedTuple):
    """Column indices in the command line's training file, excluding index columns."""

    label_name: str = ""
    label_index: int | None = None
    feature_indices: tuple[int, ...] = ()
    n_columns: int = 0
    """0 if unknown. `label_index` is then the number of features before the label."""
    decimal_comma_columns: tuple[int, ...] = ()
    """Indices of the schema columns that were written with decimal commas."""
    zero_based: bool = False
    """Whether the feature indices of a LIBSVM file started at 0."""


@dataclass(frozen=True, eq=False)
class TableSchema:
    """The mapping from a table's columns to a model's features.

    In canonical order, the features are in three groups: those of the non-tf-idf
    columns, the missing-value indicators, and the tf-idf features. Feature indices here
    are canonical unless stated otherwise.
    """

    n_columns: int
    names: ColumnNames | None = None
    column_types: Mapping[int, ColumnType | TfidfEncoder] = field(default_factory=dict)
    """Types by column index, in increasing order. Unlisted columns are numeric."""
    fill_values: HostArray | None = None
    """The parsed value to impute for each column. If None, a missing value raises."""
    indicator_columns: tuple[int, ...] = ()
    """Indices of the columns that have a 0/1 missing-value indicator feature."""
    source_layout: SourceLayout | None = None
    feature_order: FeatureOrder | None = None
    """The model's order of the features, or None if it is canonical."""
    has_optional_keys: bool = False
    """Whether training saw dicts with differing keys, so that any key may be absent."""
    fill_counts: HostArray | None = None
    """In a stream, the number of values behind each of `fill_values`."""
    observed_values: Mapping[int, TextCounts] = field(default_factory=dict)
    """In a stream, the strings so far of each column whose type is provisional."""

    @property
    def is_numeric(self) -> bool:
        """Whether every column is numeric and produces exactly one feature."""
        return not (self.column_types or self.indicator_columns or self.feature_order)

    @cached_property
    def tfidf_encoders(self) -> dict[int, TfidfEncoder]:
        """The encoders of the free-text columns, by column index."""
        return {
            j: column_type
            for j, column_type in self.column_types.items()
            if isinstance(column_type, TfidfEncoder)
        }

    @cached_property
    def non_tfidf_columns(self) -> list[tuple[int, ColumnType, int]]:
        """The (index, type, first feature index) of each used non-tf-idf column."""
        all_types = (
            (j, self.column_types.get(j, NUMERIC)) for j in range(self.n_columns)
        )
        non_tfidf_types = {
            j: column_type
            for j, column_type in all_types
            if isinstance(column_type, ColumnType) and column_type is not IGNORED
        }
        starts = accumulate(
            (column_type.n_features for column_type in non_tfidf_types.values()),
            initial=0,
        )
        return list(
            zip(non_tfidf_types, non_tfidf_types.values(), starts, strict=False)
        )

    @cached_property
    def n_non_tfidf_features(self) -> int:
        """The number of features before the first tf-idf feature."""
        feature_counts = (
            column_type.n_features
            for column_type in self.column_types.values()
            if isinstance(column_type, ColumnType)
        )
        return (
            self.n_columns
            - len(self.column_types)
            + sum(feature_counts)
            + len(self.indicator_columns)
        )

    @cached_property
    def indicator_features(self) -> dict[int, int]:
        """The indicator's feature index for each of `indicator_columns`."""
        first = self.n_non_tfidf_features - len(self.indicator_columns)
        return {j: feature for feature, j in enumerate(self.indicator_columns, first)}

    @cached_property
    def n_features(self) -> int:
        return self.n_non_tfidf_features + sum(
            len(encoder.terms) for encoder in self.tfidf_encoders.values()
        )

    @cached_property
    def is_sparse(self) -> bool:
        """Whether the table is encoded as a CSR matrix instead of a dense one."""
        categorical_types = (
            column_type
            for column_type in self.column_types.values()
            if isinstance(column_type, CategoricalType)
        )
        n_zeros_per_row = sum(
            column_type.n_features - 1 for column_type in categorical_types
        )
        return bool(self.tfidf_encoders) or n_zeros_per_row > _MAX_DENSE_CATEGORIES

    @cached_property
    def feature_groups(self) -> dict[Hashable, tuple[int, int]]:
        """The (first index, length) of the features of each column and indicator.

        A group has the same key in two schemas if its features have the same meaning.
        """
        groups: dict[Hashable, tuple[int, int]] = {
            (j, column_type.feature_key): (start, column_type.n_features)
            for j, column_type, start in self.non_tfidf_columns
        }
        groups.update((j, (start, 1)) for j, start in self.indicator_features.items())
        start = self.n_non_tfidf_features
        for j, encoder in self.tfidf_encoders.items():
            groups[j, encoder.feature_key] = start, encoder.n_features
            start += encoder.n_features
        return groups

    def to_model_indices(self, features: HostArray) -> HostArray:
        """Return the model's index for each of the canonical indices `features`."""
        order = self.feature_order
        return order.map_indices(features) if order else features

    def get_non_tfidf_features(self) -> HostArray:
        """Return the model's indices of all but the tf-idf features, sorted."""
        return np.sort(self.to_model_indices(np.arange(self.n_non_tfidf_features)))

    def get_numeric_features(self) -> HostArray:
        """Return the model's indices of the features that are not 0/1 or tf-idf."""
        features = [
            start + offset
            for _, column_type, start in self.non_tfidf_columns
            if not isinstance(column_type, CategoricalType)
            for offset in range(getattr(column_type, "length", 1))
        ]
        return self.to_model_indices(np.array(features, np.int64))

    def get_type_names(self) -> dict[str | int, str]:
        """Return each column's type as in `column_types`, by name or else by index."""
        return {
            key: self.column_types.get(j, NUMERIC).name
            for j, key in enumerate(self.names or range(self.n_columns))
        }

    def get_feature_names(self, names: ColumnNames | None = None) -> list[str]:
        """Return the names in the model's order. `names` overrides the column names."""
        names = names or self.names or tuple(f"x{j}" for j in range(self.n_columns))
        parts = [
            (j, column_type.suffixes) for j, column_type, _ in self.non_tfidf_columns
        ]
        parts += [(j, [" is missing"]) for j in self.indicator_columns]
        parts += [
            (j, column_type.suffixes) for j, column_type in self.tfidf_encoders.items()
        ]
        features = [f"{names[j]}{end}" for j, suffixes in parts for end in suffixes]
        order = self.to_model_indices(np.arange(len(features))).argsort(kind="stable")
        return [features[i] for i in order.tolist()]
