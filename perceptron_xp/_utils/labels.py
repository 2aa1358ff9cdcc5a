"""Lossless encoding of labels as class indices, and limits on the model size."""

from collections.abc import Hashable, Sequence
from datetime import date, timedelta
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .array_api import (
    HOST,
    ArrayContext,
    HostArray,
    is_sparse,
    iter_row_blocks,
    promote_narrow_dtype,
    to_host,
)
from .dataframes import is_series
from .validation import as_host_array, check_length

MAX_CLASSES = 100_000
MAX_WEIGHTS = 2**31
UNKNOWN_CLASS = -1
_ATTOSECONDS = {
    unit: 1000**power
    for power, unit in enumerate(("as", "fs", "ps", "ns", "us", "ms", "s"))
} | {"m": 60 * 10**18, "h": 3600 * 10**18, "D": 86_400 * 10**18, "W": 604_800 * 10**18}

_INDEX_BLOCK_SIZE = 2**15
"""Indexing is done in blocks, because NumPy first copies an index array to intp."""
_MAX_FIXED_WIDTH = 100
"""NumPy pads strings to the longest one, so longer labels stay Python objects."""
MULTILABEL_HINT = (
    "For several labels in a row, wrap the estimator in scikit-learn's "
    "OneVsRestClassifier, and give that a 0/1 column for each label."
)


def as_numpy_time(label: Any) -> Any:
    """Convert a Python or pandas date or duration to NumPy. Return others unchanged."""
    if not isinstance(label, date | timedelta):
        return label
    numpy_type = np.datetime64 if isinstance(label, date) else np.timedelta64
    # Only pandas's `asm8` preserves nanoseconds.
    return label.asm8 if hasattr(label, "asm8") else numpy_type(label)


def make_label_key(label: Any) -> Hashable:
    """Return a hashable key that is equal for equal labels.

    The key of a date or duration does not depend on its time unit.
    """
    label = as_numpy_time(label)
    if not isinstance(label, np.datetime64 | np.timedelta64):
        return label if isinstance(label, Hashable) else label.item()
    if np.datetime_data(label.dtype)[0] in ("Y", "M"):
        label = label.astype("M8[D]" if label.dtype.kind == "M" else "m8[s]")
    unit, count = np.datetime_data(label.dtype)
    attoseconds_per_tick = count * _ATTOSECONDS.get(unit, 1)
    return label.dtype.kind, int(label.view(np.int64)) * attoseconds_per_tick


def make_label_keys(labels: HostArray) -> list[Any]:
    """Return the `make_label_key` of each element of `labels`."""
    return list(
        map(make_label_key, labels) if labels.dtype.kind in "mM" else labels.tolist()
    )


def find_class_indices(
    classes: HostArray, labels: HostArray, *, allow_unknown: bool = False
) -> list[int]:
    """Return the index in `classes` of each of `labels`. Intended for short arrays.

    Parameters
    ----------
    classes, labels : ndarray
    allow_unknown : bool
        Whether a label that is absent from `classes`, but has the same type, gives
        `UNKNOWN_CLASS` instead of an error.

    Raises
    ------
    ValueError
        If a label is absent from `classes`, and that is not allowed.
    """
    class_keys, label_keys = make_label_keys(classes), make_label_keys(labels)
    if len(label_keys) == 1 and label_keys[0] in class_keys:
        return [class_keys.index(label_keys[0])]
    index_by_key = dict(zip(class_keys, range(len(class_keys)), strict=True))
    class_indices = [index_by_key.get(key, UNKNOWN_CLASS) for key in label_keys]
    if UNKNOWN_CLASS in class_indices and not (
        allow_unknown and _get_label_type(labels) == _get_label_type(classes)
    ):
        unknown = labels[np.equal(class_indices, UNKNOWN_CLASS)]
        raise ValueError(
            f"y holds the labels {preview_labels(unknown)}, which are not among the "
            f"classes {preview_labels(classes)}. Use labels of the same type and, if "
            "you pass `classes`, list every class there."
        )
    return class_indices


def _get_label_type(labels: HostArray) -> tuple[bool, ...]:
    types = str, bytes, np.datetime64, np.timedelta64
    return tuple(isinstance(labels[0], label_type) for label_type in types)


def preview_labels(labels: HostArray) -> list[Any]:
    """Return the first 20 labels in sorted order, for an error message."""
    preview = np.sort(labels)[:20]
    return list(
        (preview.astype(str) if preview.dtype.kind in "mM" else preview).tolist()
    )


def check_model_size(n_features: int, n_classes: int, sparse: bool = False) -> None:
    """Raise ValueError for fewer than two classes, or too many classes or weights.

    A `sparse` model is exempt from `MAX_WEIGHTS` here. It stores only nonzero weights,
    whose number is checked as it grows.
    """
    if n_classes < 2:
        raise ValueError(
            "Training needs at least two classes, but there is only one class. If "
            "more will come later, list them in `classes`, or use partial_fit."
        )
    max_weights = 2**62 if sparse else MAX_WEIGHTS
    if n_classes > MAX_CLASSES or n_features * n_classes > max_weights:
        raise ValueError(
            f"y has {n_classes:,} classes and X has {n_features:,} features, but the "
            f"limits are {MAX_CLASSES:,} classes and 2^31 weights. Check that y holds "
            "classes, and not an ID for each row."
        )


def select_label_context(classes: HostArray, context: ArrayContext) -> ArrayContext:
    """Return `context` if it can represent `classes` exactly, and otherwise `HOST`."""
    if context is HOST or classes.dtype.kind not in "biuf":
        return HOST
    with np.errstate(all="ignore"):
        round_trip = to_host(context.to_device(classes))
    return context if round_trip.tolist() == classes.tolist() else HOST


class EncodedLabels(NamedTuple):
    """Factorized labels: the label of row `i` is `unique_labels[codes[i]]`."""

    unique_labels: HostArray
    """The distinct labels, sorted."""
    codes: HostArray
    """One int32 index into `unique_labels` per row."""

    def to_class_indices(
        self, classes: HostArray, *, allow_unknown: bool = False
    ) -> HostArray:
        """Return each row's index in `classes`. See `find_class_indices`."""
        if classes is self.unique_labels:
            return self.codes
        class_indices = find_class_indices(
            classes, self.unique_labels, allow_unknown=allow_unknown
        )
        if class_indices == list(range(len(class_indices))):
            return self.codes
        return _remap_codes(self.codes, np.array(class_indices, np.int32))


def encode_labels(y: Any, n_rows: int | None = None, name: str = "y") -> EncodedLabels:
    """Validate and factorize labels.

    Parameters
    ----------
    y : array-like of shape (n_rows,) or (n_rows, 1)
    n_rows : int, optional
        The required length of `y`.
    name : str
        The name of the argument in error messages.

    Raises
    ------
    ValueError
        If `y` has the wrong shape, or missing, continuous or mixed-type labels.
    """
    labels = as_label_vector(y, name)
    if n_rows is not None:
        check_length(labels, name, n_rows)
    kind = labels.dtype.kind
    if kind in "OT":
        values, codes = _factorize_objects(labels, name)
        if isinstance(y, list | tuple):
            return EncodedLabels(as_label_array(values), codes)
        return EncodedLabels(np.array(values, labels.dtype), codes)
    if len(labels) == 1 and kind in "biuSU":  # fast path for online learning
        return EncodedLabels(labels.copy(), np.zeros(1, np.int32))
    if kind in "biuf" and len(labels) and (encoded := _factorize_small_range(labels)):
        return encoded
    unique_labels = np.unique(labels)
    if kind in "fcmM" and (unique_labels != unique_labels).any():
        raise _make_missing_label_error(name, int(np.argmax(labels != labels)))
    if kind in "fc":
        _check_label_values(unique_labels.tolist(), name)
    return EncodedLabels(
        unique_labels, np.searchsorted(unique_labels, labels).astype(np.int32)
    )


def as_label_vector(y: Any, name: str = "y") -> HostArray:
    """Return `y` as a 1-D NumPy array, with dtype object if another could be lossy."""
    if y is None:
        raise ValueError("This call requires y to be passed, but the target y is None.")
    if is_series(y) and str(getattr(y, "dtype", "")).endswith("Int128"):
        y = y.to_list()  # NumPy has no 128-bit integers
    if isinstance(y, list | tuple | range):
        labels = _from_list(y, name)
    else:
        labels = y if is_sparse(y) else as_host_array(y, name)
    if is_sparse(y) or labels.ndim == 0 or labels.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"{name} must be a dense 1-D array of labels, but it is a "
            f"{type(y).__name__} of shape {labels.shape}. {MULTILABEL_HINT} If each "
            f"row has one and it is one-hot, pass {name}.argmax(axis=1)."
        )
    if labels.dtype.isbuiltin == 2:  # an ml_dtypes type from JAX, such as bfloat16
        labels = promote_narrow_dtype(labels)
        labels = labels if labels.dtype.kind == "i" else labels.astype(np.float32)
    return labels.reshape(-1)


def _from_list(y: Sequence[Any], name: str) -> HostArray:
    """Convert a sequence of labels without loss.

    `np.array` would convert mixed labels to strings, pad strings, and round large
    integers.
    """
    types = set(map(type, y))
    if types & {list, tuple}:
        types = set(map(type, np.array(y, object).flat))
    if types & {list, tuple, set}:
        raise ValueError(f"{name} holds lists of labels. {MULTILABEL_HINT}")
    if not any(issubclass(label_type, str | bytes) for label_type in types):
        labels = as_host_array(y, name)
        if labels.dtype.kind != "f" or not (abs(labels) >= 2**53).any():
            return labels
    return np.array(y, object)


def as_label_array(values: list[Any]) -> HostArray:
    """Return `values` in NumPy's inferred dtype, or as objects if that is lossy."""
    strings = [value for value in values if isinstance(value, str | bytes)]
    string_types = (str, bytes, np.str_, np.bytes_)
    if all(
        type(string) in string_types and len(string) <= _MAX_FIXED_WIDTH
        for string in strings
    ):
        scalars = [v.item() if isinstance(v, np.generic) else v for v in values]
        fits_uint64 = not strings and all(
            type(v) is int and 0 <= v < 2**64 for v in scalars
        )
        needs_uint64 = fits_uint64 and max(scalars, default=0) >= 2**63
        array = np.array(scalars, np.uint64 if needs_uint64 else None)
        if array.tolist() == scalars:
            return array
    return np.array(values, object)


def as_classes(classes: Any) -> HostArray:
    """Validate the `classes` argument, and return it as an array in the same order."""
    is_simple_array = (
        type(classes) is np.ndarray
        and classes.ndim == 1
        and classes.dtype.kind in "biuU"
    )
    if is_simple_array and len(set(classes.tolist())) == len(
        classes
    ):  # needs no further validation
        return np.array(classes)
    unique_labels, codes = encode_labels(classes, name="classes")
    if len(unique_labels) < len(codes):
        repeated = unique_labels[np.bincount(codes) > 1].tolist()
        raise ValueError(f"classes must be distinct, but it repeats {repeated[:10]}.")
    return unique_labels.take(codes)


def concatenate_labels(parts: Sequence[HostArray]) -> HostArray:
    """Concatenate label arrays, whose dtypes may differ, without loss."""
    if len({part.dtype.kind for part in parts}) == 1:
        return np.concatenate(parts)
    return as_label_vector([label for part in parts for label in part.tolist()])


def _factorize_small_range(labels: HostArray) -> EncodedLabels | None:
    """Factorize integer values by direct indexing, which is faster than sorting.

    Returns None if the values are not integers, or their range is too wide.
    """
    low, high = float(labels[labels.argmin()]), float(labels[labels.argmax()])
    if not (-(2**30) < low <= high < min(2**30, low + 1024 + len(labels))):
        return None
    codes = labels.astype(np.int32)
    if labels.dtype.kind == "f" and (codes != labels).any():
        return None
    if low:
        codes -= int(low)
    is_present = np.zeros(int(high - low) + 1, bool)
    for rows in iter_row_blocks(len(codes), 1, _INDEX_BLOCK_SIZE):
        is_present[codes[rows].astype(np.intp)] = True
        if is_present[is_present.argmin()]:
            break
    offsets = is_present.nonzero()[0]
    if len(offsets) < len(is_present):
        codes = _remap_codes(codes, is_present.cumsum(dtype=np.int32) - 1)
    return EncodedLabels((offsets + int(low)).astype(labels.dtype), codes)


def _remap_codes(codes: HostArray, mapping: HostArray) -> HostArray:
    """Return `mapping[codes]`."""
    if len(codes) <= _INDEX_BLOCK_SIZE:
        return mapping.take(codes)
    result = np.empty_like(codes)
    for rows in iter_row_blocks(len(codes), 1, _INDEX_BLOCK_SIZE):
        result[rows] = mapping.take(codes[rows])
    return result


def _factorize_objects(labels: HostArray, name: str) -> tuple[list[Any], HostArray]:
    values = labels.tolist()
    try:
        unique_values = set(values)
    except TypeError as error:
        raise ValueError(
            f"Unknown label type in {name}: {error}. {MULTILABEL_HINT}"
        ) from None
    if any(map(is_missing, unique_values)):
        raise _make_missing_label_error(name, list(map(is_missing, values)).index(True))
    _check_label_values(list(unique_values), name)
    code_by_value = {value: i for i, value in enumerate(sorted(unique_values))}
    codes = np.fromiter(map(code_by_value.__getitem__, values), np.int32, len(values))
    return list(code_by_value), codes


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN, NaT or `pd.NA`."""
    # `pd.NA == pd.NA` is NA, which is neither True nor False.
    equals_itself: object = value == value
    return value is None or not (equals_itself is True or equals_itself is np.True_)


def _make_missing_label_error(name: str, row: int) -> ValueError:
    return ValueError(
        f"{name} has a missing label (NaN or None) at row {row}. Drop or label it."
    )


def _check_label_values(values: list[Any], name: str) -> None:
    """Raise ValueError unless `values` are all strings or all integer-valued."""
    if any(
        all(isinstance(v, string_type) for v in values) for string_type in (str, bytes)
    ):
        return
    if not all(isinstance(value, Real | np.bool_) for value in values):
        types = sorted({type(value).__name__ for value in values})
        raise ValueError(
            f"Unknown label type: {name} holds {' and '.join(types)}. Labels must be "
            "all strings or all integers."
        )
    for value in values:
        if value in (np.inf, -np.inf) or value != int(value):
            raise ValueError(
                f"Unknown label type: continuous. {name} holds {value}, but a class "
                "label is an integer or a string. Round or bin the values, or use a "
                "regressor."
            )
