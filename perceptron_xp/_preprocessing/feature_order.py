"""The order of a sparse model's features after its schema has grown.

A schema groups its features by column: the canonical order. Inserting a feature there
would move every later weight, so a sparse model appends it instead, and `FeatureOrder`
maps canonical indices to the model's.
"""

from typing import NamedTuple

import numpy as np

from .._utils.array_api import Array, HostArray, is_sparse


class FeatureOrder(NamedTuple):
    """A permutation of feature indices, as runs of consecutive features."""

    starts: HostArray
    """The canonical index at which each run starts: strictly increasing, from 0."""
    shifts: HostArray
    """For each run, the model's index minus the canonical index."""

    @staticmethod
    def from_runs(starts: HostArray, targets: HostArray) -> "FeatureOrder | None":
        """Create the order that maps each run's start to its target.

        Returns None for the identity.
        """
        order = starts.argsort(kind="stable")
        starts, shifts = starts[order], (targets - starts)[order]
        is_boundary = np.r_[True, shifts[1:] != shifts[:-1]]
        if not shifts.any():
            return None
        return FeatureOrder(starts[is_boundary], shifts[is_boundary])

    def map_indices(self, indices: HostArray) -> HostArray:
        """Return the model's index for each canonical index."""
        runs = self.starts.searchsorted(indices, "right") - 1
        return np.asarray(indices + self.shifts[runs])

    def reorder_columns(self, matrix: Array) -> Array:
        """Return a dense or CSR `matrix` in the model's order. It may be modified."""
        if not is_sparse(matrix):
            return matrix.take(
                self.map_indices(np.arange(matrix.shape[1])).argsort(), 1
            )
        matrix.indices[:] = self.map_indices(matrix.indices)
        matrix.has_sorted_indices = False
        matrix.sort_indices()
        return matrix

    def is_permutation(self, n_features: int) -> bool:
        """Return whether the runs cover each of `n_features` indices exactly once."""
        lengths = np.diff(self.starts, append=n_features)
        if self.starts[0] != 0 or lengths.min() <= 0:
            return False
        order = (targets := self.starts + self.shifts).argsort()
        return np.array_equal(targets[order], lengths[order].cumsum() - lengths[order])
