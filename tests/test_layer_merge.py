"""Both implementations of the merge of sparse layers, against dense arrays."""

import numpy as np
import pytest

from perceptron_xp._core.sparse_weights import SparseLayer, merge_layers
from perceptron_xp._engines.cpu.sparse.layer_merge import compile_layer_merger


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_averaging", [False, True])
def test_newer_features_shadow_older_ones(dtype, is_averaging):
    rng = np.random.default_rng(0)

    def make_layer(weights):
        offsets = 3 * weights.astype(np.float64) if is_averaging else None
        return SparseLayer.from_dense(weights, offsets)

    for _ in range(100):
        shape = 2, rng.integers(1, 12), rng.integers(1, 6)
        is_stored = rng.random(shape) < rng.choice([0, 0.2, 0.9], (2, 1, 1))
        newer, older = (rng.normal(size=shape) * is_stored).astype(dtype)
        expected = make_layer(np.where(newer.any(axis=1, keepdims=True), newer, older))
        for merge in merge_layers, compile_layer_merger(np.dtype(dtype)):
            merged = merge(make_layer(newer), make_layer(older), int(shape[2]))
            for actual_array, expected_array in zip(merged, expected, strict=True):
                np.testing.assert_array_equal(actual_array, expected_array, strict=True)
