"""Selection of the feature columns and the label column of a table file."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .._preprocessing.column_values import normalize_text
from .._preprocessing.schema import SourceLayout, TableSchema
from .messages import format_count, print_error
from .readers import TableFile

_RANGE_PATTERN = re.compile(r"(\d+)(?:-(\d+))?")


@dataclass(frozen=True)
class ColumnOptions:
    """The values of --label_column, --feature_columns and --ignore_columns."""

    label: str | None = None
    features: Sequence[str] | None = None
    ignored: Sequence[str] | None = None


@dataclass(frozen=True)
class ColumnSelection:
    """The file's 0-based column indices for the features and the label."""

    features: list[int]
    label: int | None
    is_label_guessed: bool = False
    """Whether `label` was chosen only because it is the last unused column."""


def find_columns(file: TableFile, column: str) -> list[int]:
    """Return the indices for a column name, 1-based number or range; [] if none."""
    if file.find_name(column):
        return _resolve_names(file, [column])
    if match := _RANGE_PATTERN.fullmatch(column):
        first, last = int(match[1]), int(match[2] or match[1])
        if 1 <= first <= last <= file.n_columns:
            return list(range(first - 1, last))
    return []


def resolve_columns(file: TableFile, columns: Sequence[str]) -> list[int]:
    """Return the unique indices of `columns`, or raise if one does not exist.

    Each element of `columns` may itself be a comma-separated list.
    """
    resolved = []
    for column in columns:
        for part in [column] if find_columns(file, column) else column.split(","):
            if not (indices := find_columns(file, part)):
                raise _make_missing_column_error(file, part)
            resolved += indices
    return list(dict.fromkeys(resolved))


def resolve_label_column(file: TableFile, column: str) -> int:
    first, *others = resolve_columns(file, [column])
    if others:
        raise ValueError(f"--label_column takes one column, but it is {column!r}.")
    return first


def _resolve_names(file: TableFile, names: Sequence[str]) -> list[int]:
    names_by_index: dict[int, str] = {}
    for name in map(normalize_text, names):
        indices = file.find_name(name)
        if len(indices) > 1:
            raise ValueError(
                f"{file.path} has {len(indices)} columns named {name!r}. Rename them."
            )
        # One column can't serve two names that differ only in case.
        if not indices or names_by_index.setdefault(indices[0], name) != name:
            raise _make_missing_column_error(file, name)
    return [file.find_name(name)[0] for name in names]


def _make_missing_column_error(file: TableFile, column: str) -> ValueError:
    detail = f"It has no header, and {format_count(file.n_columns, 'column')}"
    if file.names:
        detail = f"Its header has {', '.join(map(repr, file.names[:12]))}"
        detail += " and more" * (file.n_columns > 12)
    return ValueError(f"{file.path} has no column {column!r}. {detail}.")


def list_candidate_columns(file: TableFile, ignored: Sequence[int] = ()) -> list[int]:
    """Return the indices of the columns that are neither ignored nor index columns."""
    excluded = {*ignored, *file.index_columns}
    return [column for column in range(file.n_columns) if column not in excluded]


def select_for_new_model(
    file: TableFile, options: ColumnOptions, *, expects_label: bool
) -> ColumnSelection:
    """Select the columns for training a new model.

    By default the label is the last candidate column that is not a requested feature,
    and the features are all other candidates. `expects_label` is False if the labels
    are in a separate file.
    """
    candidates = list_candidate_columns(
        file, resolve_columns(file, options.ignored or ())
    )
    features = resolve_columns(file, options.features or ())
    label = None
    if expects_label and not (file.has_column_order or options.label):
        raise ValueError(
            f"{file.path} stores partition columns in its directory names, so it has "
            "no last column. Specify the label column with --label_column."
        )
    if expects_label:
        others = sorted(set(candidates) - set(features))
        last = others[-1] if others else file.n_columns - 1
        label = resolve_label_column(file, options.label) if options.label else last
    if label in features:
        raise ValueError(
            f"{file.path}, {file.describe_column(label or 0)} can't be both a "
            "feature and the label column. Specify the labels with --label_column or "
            "-l."
        )
    features = features or [column for column in candidates if column != label]
    if not features:
        raise ValueError(
            f"{file.path} has no column left for features, out of "
            f"{format_count(file.n_columns, 'column')}. If the delimiter was detected "
            "incorrectly, pass --delimiter."
        )
    if file.names:
        # Raises if a feature's name is duplicated.
        _resolve_names(file, [file.names[column] for column in features])
    for column in set(file.index_columns) - {label, *features}:
        name = file.describe_column(column)
        print_error(f"note: {file.path}: ignored {name}, which is an index column.")
    return ColumnSelection(features, label)


def build_source_layout(file: TableFile, selection: ColumnSelection) -> SourceLayout:
    """Return the column layout that a new model stores for reading later files."""
    label = selection.label
    used = {
        *list_candidate_columns(file),
        *selection.features,
        *([] if label is None else [label]),
    }
    layout_indices = {column: i for i, column in enumerate(sorted(used))}
    return SourceLayout(
        file.names[label] if file.names and label is not None else "",
        None if label is None else layout_indices[label],
        tuple(layout_indices[column] for column in selection.features),
        len(layout_indices),
        tuple(
            j
            for j, column in enumerate(selection.features)
            if column in file.decimal_comma_columns
        ),
    )


def get_string_column_names(schema: TableSchema) -> list[str]:
    """Return the normalized column names if all are strings, and otherwise []."""
    names = [
        normalize_text(name) for name in schema.names or () if isinstance(name, str)
    ]
    return names if len(names) == schema.n_columns else []


def select_for_fitted_model(
    file: TableFile, options: ColumnOptions, schema: TableSchema, *, expects_label: bool
) -> ColumnSelection:
    """Select the columns for an existing model.

    Features are matched by name if both `file` and `schema` have names, and otherwise
    by index. A test table may omit the label column and the columns that training
    ignored.
    """
    ignored = [
        index
        for column in options.ignored or ()
        for part in [column, *column.split(",")]
        for index in find_columns(file, part)
    ]
    candidates, features = list_candidate_columns(file, ignored), None
    names, layout = (
        get_string_column_names(schema),
        schema.source_layout or SourceLayout(),
    )
    if names and file.names:
        features = _resolve_names(file, names)
    elif not (options.features or options.label or ignored) and (
        stored_selection := _select_by_source_layout(candidates, layout, expects_label)
    ):
        return stored_selection
    elif file.n_columns == schema.n_columns and not (file.names or options.features):
        features = list(range(file.n_columns))
    elif options.features:
        features = resolve_columns(file, options.features)
    elif len(candidates) == schema.n_columns:
        features = candidates
    unused_columns = (
        candidates if features is None else sorted(set(candidates) - set(features))
    )

    label, is_label_guessed = None, False
    if expects_label and unused_columns:
        label, is_label_guessed = _find_label_column(
            unused_columns, file, options, schema
        )
    if features is None:
        features = [column for column in candidates if column != label]
    if len(features) != schema.n_columns:
        raise ValueError(
            f"{file.path} has {format_count(file.n_columns, 'column')}, but the "
            f"model takes {format_count(schema.n_columns, 'feature')}, with or without "
            "a label. Select them with --feature_columns or --ignore_columns."
        )
    if file.names and not names and not options.features:
        print_error(
            f"note: the model has no feature names, so the columns of {file.path} are "
            "matched by index."
        )
    if is_label_guessed and label is not None:
        print_error(
            f"note: {file.path}: using {file.describe_column(label)} as the label "
            "column."
        )
    return ColumnSelection(features, label, is_label_guessed)


def _select_by_source_layout(
    candidates: list[int], layout: SourceLayout, expects_label: bool
) -> ColumnSelection | None:
    """Apply the training file's `layout`, with or without its label column.

    Returns None if the number of `candidates` fits neither case.
    """
    label = layout.label_index
    if label is not None and len(candidates) == layout.n_columns - 1:
        return ColumnSelection(
            [candidates[j - (j > label)] for j in layout.feature_indices], None
        )
    if len(candidates) != layout.n_columns:
        return None
    label = candidates[label] if expects_label and label is not None else None
    return ColumnSelection([candidates[j] for j in layout.feature_indices], label)


def _find_label_column(
    unused_columns: list[int],
    file: TableFile,
    options: ColumnOptions,
    schema: TableSchema,
) -> tuple[int | None, bool]:
    """Return the label column's index or None, and whether it is only a guess."""
    name, index, features, n_columns, *_ = schema.source_layout or SourceLayout()
    if n_columns and index is not None:
        index = sum(column < index for column in features)
    if options.label and normalize_text(options.label) != name:
        return resolve_label_column(file, options.label), False
    if name and file.names:
        is_present = not set(file.find_name(name)).isdisjoint(unused_columns)
        return (_resolve_names(file, [name])[0] if is_present else None), False
    if index is not None and 0 <= index < len(unused_columns) == schema.n_columns + 1:
        return unused_columns[index], False
    return unused_columns[-1], True
