"""A hash table that assigns each feature a slot, in order of first appearance."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...._utils.array_api import DType, HostArray
from ... import numba_cache
from ..simd import signatures
from ..simd.signatures import INT32, INT64, INT64_TYPE

ABSENT_SLOT, BIAS_SLOT = 0, 1
"""The slot of every feature that is not in the index, and the slot of the biases."""

_LOW_BITS_MULTIPLIER = 0x9E3779B1
_HIGH_BITS_MULTIPLIER = 0x2545F4914F6CDD1D


class FeatureIndex(NamedTuple):
    """A map from feature index to slot, by open addressing with linear probing."""

    buckets: HostArray
    """2^bits entries, each a slot or ABSENT_SLOT."""
    features: HostArray
    """The feature in each slot."""
    bits: int
    n_features: int


def get_index_dtype(n_features: int) -> DType:
    return INT32 if n_features < 2**31 else INT64


def make_feature_index_type() -> Any:
    arrays = signatures.make_array_type(INT32, 1), signatures.make_array_type(INT64, 1)
    return signatures.make_namedtuple_type(
        FeatureIndex(*arrays, INT64_TYPE, INT64_TYPE)
    )


def build_feature_index(n_features: int, *feature_arrays: HostArray) -> FeatureIndex:
    """Return an index of the features in `feature_arrays`, which may repeat."""
    max_features = min(n_features, sum(map(len, feature_arrays)))
    bits = min(n_features - 1, 2 * max_features).bit_length()
    features = np.empty(max_features + 2, INT64)
    index, n_slots = (
        FeatureIndex(np.zeros(2**bits, INT32), features, bits, n_features),
        2,
    )
    for feature_array in feature_arrays:
        feature_array = feature_array.astype(get_index_dtype(n_features), copy=False)
        n_slots = _compile_insert_kernel(feature_array.dtype)(
            index, feature_array, n_slots
        )
    return FeatureIndex(index.buckets, features[:n_slots], bits, n_features)


@numba_cache.register_inline
def _find_bucket(index: FeatureIndex, feature: int) -> int:
    """Return the bucket that holds `feature`, or the empty one where it belongs.

    With at least as many buckets as features, the bucket is the feature index itself.
    """
    mask = len(index.buckets) - 1
    if index.n_features <= mask + 1:
        return feature
    bucket = (
        feature * _LOW_BITS_MULTIPLIER
        + ((feature >> index.bits) * _HIGH_BITS_MULTIPLIER >> 24)
    ) & mask
    while index.buckets[bucket] and index.features[index.buckets[bucket]] != feature:
        bucket = (bucket + 1) & mask
    return bucket


@numba_cache.register_inline
def find_slot(index: FeatureIndex, feature: int) -> int:
    """Return the slot of `feature`, or ABSENT_SLOT."""
    return int(index.buckets[_find_bucket(index, feature)])


def _insert_features(index: FeatureIndex, features: HostArray, n_slots: int) -> int:
    """Assign slots from `n_slots` onward to new `features`; return the new count."""
    index.features[ABSENT_SLOT], index.features[BIAS_SLOT] = -1, index.n_features
    for i in range(len(features)):
        feature = int(features[i])
        bucket = _find_bucket(index, feature)
        if index.buckets[bucket] == ABSENT_SLOT:
            index.buckets[bucket], index.features[n_slots] = n_slots, feature
            n_slots += 1
    return n_slots


@cache
def _compile_insert_kernel(dtype: DType) -> Callable[..., int]:
    return numba_cache.compile_kernel(
        _insert_features,
        make_feature_index_type(),
        signatures.make_readonly_array_type(dtype, 1),
        INT64_TYPE,
    )
