"""The correspondence between the features of a schema and those of its revision."""

from dataclasses import replace

import numpy as np

from .._utils.array_api import HostArray
from .feature_order import FeatureOrder
from .schema import TableSchema

REMOVED_FEATURE = -1


def _appends_features(old: TableSchema, new: TableSchema) -> bool:
    """A dense model keeps the canonical order, since each step costs its whole size."""
    return new.is_sparse or old.feature_order is not None


def place_new_features(old: TableSchema, new: TableSchema) -> TableSchema:
    """Return `new` with a feature order that preserves the order of `old`'s."""
    if not _appends_features(old, new):
        return new
    old_groups, order = old.feature_groups, old.feature_order
    group_starts = [start for start, size in old_groups.values() if size]
    old_starts = np.union1d(order.starts if order else [0], np.array(group_starts, int))
    starts, targets = (
        _map_canonical_indices(old, new, old_starts),
        old.to_model_indices(old_starts),
    )
    removed = _find_removed_features(old, new)
    is_kept = starts != REMOVED_FEATURE
    starts, targets = (
        starts[is_kept],
        (targets - removed.searchsorted(targets))[is_kept],
    )
    n_placed, runs = old.n_features - len(removed), []
    for key, (start, size) in new.feature_groups.items():
        if size > (old_size := old_groups.get(key, (0, 0))[1]):
            runs.append((start + old_size, n_placed))
            n_placed += size - old_size
    starts, targets = np.hstack(
        [[starts, targets], np.array(runs, int).reshape(-1, 2).T]
    )
    return replace(new, feature_order=FeatureOrder.from_runs(starts, targets))


def map_feature_indices(old: TableSchema, new: TableSchema) -> HostArray | None:
    """Return each old feature's index in `new`, or `REMOVED_FEATURE`, in model order.

    Returns None if every feature keeps its index.
    """
    if old.feature_groups == new.feature_groups or (
        _appends_features(old, new) and not len(_find_removed_features(old, new))
    ):
        return None
    features = np.arange(old.n_features)
    indices = _map_canonical_indices(old, new, features)
    is_kept = indices != REMOVED_FEATURE
    indices[is_kept] = new.to_model_indices(indices[is_kept])
    return np.asarray(indices[old.to_model_indices(features).argsort()])


def _map_canonical_indices(
    old: TableSchema, new: TableSchema, indices: HostArray
) -> HostArray:
    old_starts, new_starts = np.array(
        [
            (start, new.feature_groups.get(key, (REMOVED_FEATURE,))[0])
            for key, (start, _) in old.feature_groups.items()
        ]
    ).T
    groups = old_starts.searchsorted(indices, "right") - 1
    mapped = indices + (new_starts - old_starts)[groups]
    return np.where(new_starts[groups] == REMOVED_FEATURE, REMOVED_FEATURE, mapped)


def _find_removed_features(old: TableSchema, new: TableSchema) -> HostArray:
    """Return the old model's sorted indices of the features that `new` lacks."""
    ranges = [
        np.arange(start, start + size)
        for key, (start, size) in old.feature_groups.items()
        if key not in new.feature_groups
    ]
    return np.sort(old.to_model_indices(np.concatenate([np.arange(0), *ranges])))
