"""Loading of features and labels from the files that the flags specify.

Encoding errors are translated to a file location and a hint about the flags.
"""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .._fitted_model import FittedModel
from .._preprocessing.column_types import UNSEEN_CATEGORY, CategoricalType
from .._preprocessing.column_values import (
    MISSING_MARKERS,
    DictionaryColumn,
    ErrorHint,
    TypeHintLevel,
    fold_text,
    normalize_text,
)
from .._preprocessing.encoding import as_dictionary_column, encode_features
from .._preprocessing.schema import SourceLayout, TableSchema
from .._preprocessing.schema_inference import infer_schema
from .._preprocessing.table import Table
from .._preprocessing.tfidf import TfidfEncoder, estimate_mean_word_count
from .._serialization import mlpack
from .._utils.array_api import Array
from .._utils.validation import NonFiniteValueError, RowError
from . import column_selection, label_parsing
from .label_parsing import RawLabels
from .messages import format_count, print_error
from .readers import (
    Dialect,
    ExpectedTable,
    LibsvmFile,
    ReadRequest,
    TableFile,
    open_table,
)
from .readers.sniffing import is_numeric_text

_TEXT_TYPES = CategoricalType | TfidfEncoder
_HEADER_HINT = "Specify whether it is a header with --header yes or --header no"


@dataclass
class FileDataset:
    """The encoded features and raw labels of one table file."""

    file: TableFile
    X: Array
    schema: TableSchema | None
    source_columns: Sequence[int]
    """The file's column index for each schema column."""
    labels: RawLabels | None = None
    is_label_guessed: bool = False


def read_dataset(
    args: Namespace,
    path: Path,
    labels_path: Path | None,
    model: FittedModel | None,
    *,
    is_training: bool,
) -> FileDataset:
    """Read and encode the table at `path`.

    The schema is that of `model`, or is inferred from the table if `model` is None. The
    labels come from `labels_path` if it is set, and otherwise from a table column.
    """
    dialect = Dialect(
        args.header and args.header == "yes",
        args.delimiter,
        args.decimal_comma,
        args.skip_lines,
        args.encoding,
        is_skip_shared=bool(args.training_file and args.test_file),
    )
    if model and args.fill_missing and model.predictor.schema.fill_values is None:
        raise ValueError(
            "--fill_missing takes its values from the training table, and this model "
            "has none. Train a new one with --fill_missing, and save it as .npz."
        )
    file = open_table(path, dialect, _build_expected_table(model) if model else None)
    if isinstance(file, LibsvmFile):
        dataset = _read_libsvm_dataset(args, file, model, dialect)
    else:
        dataset = _read_tabular_dataset(
            args, file, model, dialect, not labels_path, is_training
        )
    n_rows, label_source = (
        dataset.X.shape[0],
        "with labels" if dataset.labels else "no labels",
    )
    if is_training and not n_rows:
        raise ValueError(f"{path} has no rows to train on.")
    if labels_path:
        dataset.labels = label_parsing.read_label_file(
            labels_path, dialect, args.label_column, path, n_rows
        )
        label_source = f"labels in {labels_path}"
    if args.verbose:
        size = (
            f"{format_count(n_rows, 'row')}, "
            f"{format_count(dataset.X.shape[1], 'feature')}"
        )
        print_error(f"{path}: {file.format_description}; {size}, {label_source}.")
    return dataset


def _build_expected_table(model: FittedModel) -> ExpectedTable:
    schema = model.predictor.schema
    known_values = {
        normalize_text(str(label)) for label in model.class_order.labels.tolist()
    }
    for column_type in schema.column_types.values():
        known_values.update(
            column_type.categories if isinstance(column_type, CategoricalType) else ()
        )
    names = frozenset(column_selection.get_string_column_names(schema))
    n_columns = max(
        schema.n_columns, (schema.source_layout or SourceLayout()).n_columns
    )
    return ExpectedTable(
        n_columns, names, known_values - {""}, bool(schema.tfidf_encoders)
    )


def _read_tabular_dataset(
    args: Namespace,
    file: TableFile,
    model: FittedModel | None,
    dialect: Dialect,
    expects_label: bool,
    is_training: bool,
) -> FileDataset:
    # With a labels file, --label_column refers to that file.
    label_column = None if args.labels_file else args.label_column
    column_options = column_selection.ColumnOptions(
        label_column, args.feature_columns, args.ignore_columns
    )
    if model:
        schema = model.predictor.schema
        selection = column_selection.select_for_fitted_model(
            file, column_options, schema, expects_label=expects_label
        )
        text_indices = (
            j
            for j, column_type in schema.column_types.items()
            if isinstance(column_type, _TEXT_TYPES)
        )
        text_columns = [selection.features[j] for j in text_indices]
        comma_columns = [
            selection.features[j]
            for j in (schema.source_layout or SourceLayout()).decimal_comma_columns
        ]
        allows_missing = (
            schema.fill_values is not None
            or len(schema.tfidf_encoders) == schema.n_columns
        )
    else:
        selection = column_selection.select_for_new_model(
            file, column_options, expects_label=expects_label
        )
        text_columns, comma_columns = (
            column_selection.resolve_columns(file, args.text_columns or ()),
            [],
        )
        allows_missing = args.fill_missing
    keep_empty_rows = allows_missing and not (is_training and expects_label)
    request = ReadRequest(
        selection.features,
        selection.label,
        text_columns,
        comma_columns,
        keep_empty_rows,
        ignore_unnamed_columns=bool(args.feature_columns),
    )
    table, label_values = file.read_columns(request)
    try:
        # The columns are already in schema order, so skip matching by name.
        table.names = None
        if not model:
            table = _force_text_columns(
                table, [c in text_columns for c in selection.features]
            )
            schema = _infer_file_schema(args, file, table, selection)
        X = encode_features(schema, table)
    except RowError as error:
        raise to_file_error(error, file, selection.features) from None
    check_categories(file, selection.features, table, schema, is_new_model=not model)

    dataset = FileDataset(
        file, X, schema, selection.features, None, selection.is_label_guessed
    )
    if label_values and selection.label is not None:
        dataset.labels = RawLabels.from_column(
            file, selection.label, label_values, dialect
        )
        file.format_description += (
            f"; its labels are {file.describe_column(selection.label)}"
        )
        if not (model or label_column or args.classes):
            _check_labels_not_free_text(file, selection.label, label_values)
        if file.is_header_inferred and not file.names and label_values.texts:
            _check_first_label(dataset.labels, model)
        elif file.is_header_inferred and file.names and not model:
            _check_header_not_data(file, selection.label, table, label_values)
    return dataset


def _force_text_columns(table: Table, is_text: list[bool]) -> Table:
    """Return `table` with the --text_columns converted to `FORCED_TEXT` strings."""
    if not any(is_text):
        return table
    return Table(
        None,
        table.shape,
        lambda j: (
            as_dictionary_column(table[j])._replace(type_hint=TypeHintLevel.FORCED_TEXT)
            if is_text[j]
            else table[j]
        ),
    )


def _infer_file_schema(
    args: Namespace,
    file: TableFile,
    table: Table,
    selection: column_selection.ColumnSelection,
) -> TableSchema:
    schema = infer_schema(table, args.fill_missing)
    if (path := args.output_model_file) and path.suffix.lower() in mlpack.SUFFIXES:
        # An mlpack model cannot store missing-value indicator features.
        schema = replace(schema, indicator_columns=())
    names = file.names and tuple(file.names[column] for column in selection.features)
    return replace(
        schema,
        names=names,
        source_layout=column_selection.build_source_layout(file, selection),
    )


def _read_libsvm_dataset(
    args: Namespace, file: LibsvmFile, model: FittedModel | None, dialect: Dialect
) -> FileDataset:
    for flag in ("feature_columns", "ignore_columns", "text_columns", "fill_missing"):
        if getattr(args, flag):
            raise ValueError(f"--{flag} can't apply to {file.path}, a LIBSVM file.")
    model_schema = model.predictor.schema if model else None
    if model_schema and not model_schema.is_numeric:
        raise ValueError(
            "The model was trained on non-numeric columns or missing values, which "
            f"the LIBSVM file {file.path} can't contain."
        )
    layout = (
        model_schema.source_layout
        if model_schema
        else SourceLayout(zero_based=file.has_feature_zero)
    ) or SourceLayout()
    first_index = 0 if layout.zero_based else 1
    X = file.read_features(
        first_index, model_schema.n_columns if model_schema else None
    )
    labels = RawLabels.from_column(file, -1, file.labels, dialect)
    schema = TableSchema(X.shape[1], source_layout=layout)
    return FileDataset(
        file, X, schema, range(first_index, first_index + X.shape[1]), labels
    )


def _check_labels_not_free_text(
    file: TableFile, column: int, labels: DictionaryColumn
) -> None:
    """Raise if the default label column, the last one, contains free text.

    Text datasets often have the labels in their first column.
    """
    is_mostly_unique = 2 * len(labels.texts) > max(len(labels.codes), 40)
    if is_mostly_unique and estimate_mean_word_count(labels.texts) >= 3:
        problem = "it contains free text. Specify the label column with --label_column"
        raise file.make_error(None, column, problem)


def _check_first_label(labels: RawLabels, model: FittedModel | None) -> None:
    """Raise if the first row's label suggests that the row is an undetected header.

    A header with numeric feature names, such as years, differs from data only in its
    label field.
    """
    first, counts = labels.texts[0], np.bincount(labels.codes)
    if counts[0] > 1 or is_numeric_text(first) or first in MISSING_MARKERS:
        return
    if model:
        model_labels = (
            normalize_text(str(label)).lower()
            for label in model.class_order.labels.tolist()
        )
        is_suspicious = first.lower() not in model_labels
    else:
        is_suspicious = len(counts) > 2 and bool(counts[1:].min() > 2)
    if is_suspicious:
        raise labels.make_error(
            0, f"the label {first[:40]!r} occurs only in this line. {_HEADER_HINT}"
        )


def _check_header_not_data(
    file: TableFile, column: int, table: Table, labels: DictionaryColumn
) -> None:
    """Raise if the inferred header of an all-text table seems to be a data row.

    Header detection sees only the first rows, but the label may recur much later.
    """
    assert file.names
    is_text_column = (
        isinstance(table[j], DictionaryColumn) for j in range(table.shape[1])
    )
    if file.names[column] in labels.texts and all(is_text_column):
        problem = (
            f"the first line has the label {file.names[column]!r} too. {_HEADER_HINT}"
        )
        raise file.make_error(None, column, problem)


# The command line's wording of each `ErrorHint`.

_HINT_MESSAGES = {
    ErrorHint.FILL_MISSING: (
        "Impute the value, remove the row, or train with --fill_missing"
    ),
    ErrorHint.FIX_VALUE: (
        "If the column isn't a feature, pass it to --label_column or "
        "--ignore_columns; if it is categorical, to --text_columns"
    ),
    ErrorHint.DROP_COLUMN: "Exclude the column with --ignore_columns",
    ErrorHint.DROP_IDENTIFIERS: (
        "Exclude the column with --ignore_columns or, if it is categorical or short "
        "free text, pass it to --text_columns"
    ),
    ErrorHint.MATCH_TRAINING: "Use the same format as the training table",
}


def to_file_error(
    error: RowError, file: TableFile, source_columns: Sequence[int]
) -> ValueError:
    """Translate `error` to a `ValueError` that names the location in `file`.

    `source_columns` has the file's column index for each schema column.
    """
    cause, row, column, *extra_args = error.args
    if not isinstance(error, NonFiniteValueError):
        problem = f"{cause}. {_HINT_MESSAGES[extra_args[0]]}"
    elif np.isnan(cause):
        problem = f"the value is missing. {_HINT_MESSAGES[ErrorHint.FILL_MISSING]}"
    else:
        problem = f"{cause} is not a finite number"
    return file.make_error(row, source_columns[column], problem)


def check_categories(
    file: TableFile,
    source_columns: Sequence[int],
    table: Table,
    schema: TableSchema,
    *,
    is_new_model: bool,
) -> None:
    """Reject likely typos in a new model's categories, and report unseen ones."""
    for j, column_type in schema.column_types.items():
        if not (
            isinstance(column_type, CategoricalType)
            and isinstance(values := table[j], DictionaryColumn)
        ):
            continue
        if is_new_model and values.type_hint == TypeHintLevel.UNTYPED:
            _check_category_spelling(file, source_columns[j], values)
        if unseen := list(
            {
                text[:40]: 0
                for text in values.texts
                if column_type.parse_value(text) == UNSEEN_CATEGORY
            }
        ):
            preview = ", ".join(map(repr, unseen[:5])) + " and more" * (len(unseen) > 5)
            print_error(
                f"note: {file.path}, {file.describe_column(source_columns[j])}: "
                f"categories not seen in training are encoded as all zeros: {preview}."
            )


def _check_category_spelling(
    file: TableFile, column: int, values: DictionaryColumn
) -> None:
    """Raise if two categories are equal after `fold_text`."""
    texts_by_key: dict[str, str] = {}
    for i, text in enumerate(values.texts):
        first = (
            text
            if text in MISSING_MARKERS
            else texts_by_key.setdefault(fold_text(text), text)
        )
        if first != text:
            raise file.make_error(
                values.find_first_row(i),
                column,
                f"{text!r} looks like the category {first!r}. Use the same spelling "
                "or, if they are different categories, pass the column to "
                "--text_columns",
            )
