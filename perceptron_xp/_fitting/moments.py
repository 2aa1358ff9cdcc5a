"""Accumulating the per-column sums from which the statistics are computed."""

from itertools import groupby

import numpy as np

from .._core.moments import MOMENT_FIELDS, Moments
from .._core.stream_state import StreamState
from .._core.weights import LinearModel
from .._engines import EnginePolicy
from .._engines.base import Targets, TrainingBatch
from .._utils.array_api import DType, is_sparse

_MAX_COLUMNS_PER_ENTRY = 4
"""With more columns for each stored entry, only the columns that occur get sums."""


def accumulate_batch_moments(
    policy: EnginePolicy, batch: TrainingBatch, dtype: DType, moments: Moments
) -> Moments:
    """Return `moments` with the selected rows of `batch` added, cast to `dtype`."""
    X, (labels, step_sizes, row_indices) = batch.X, batch.targets
    if is_sparse(X) and X.shape[1] > _MAX_COLUMNS_PER_ENTRY * X.nnz:
        occurring = np.concatenate([X.indices, moments.columns, [0]])
        columns, compact = np.unique(occurring, return_inverse=True)
        X = type(X)((X.data, compact[: X.nnz], X.indptr), (X.shape[0], len(columns)))
    else:
        columns = np.arange(X.shape[1])
    sums = np.zeros((len(MOMENT_FIELDS), len(columns)))
    if moments.n_rows:
        sums[:, columns.searchsorted(moments.columns)] = moments.sums
    policy.select_engine(X, dtype).accumulate_moments(X, row_indices, dtype, sums)
    if row_indices is not None:
        labels = labels[row_indices]
        step_sizes = step_sizes[row_indices] if len(step_sizes) > 1 else step_sizes
    step_size_sums = moments.step_size_sums.add_rows(labels, step_sizes)
    return Moments(moments.n_rows + len(labels), columns, sums, step_size_sums)


def flush_pending_batches(
    stream: StreamState, policy: EnginePolicy, model: LinearModel
) -> StreamState:
    """Return `stream` with its pending batches added to its moments."""
    moments, policy = stream.moments, policy.for_host_arrays()
    for is_dense, group in groupby(stream.pending_batches, lambda b: b.columns is None):
        fields = list(zip(*group, strict=True))[: 2 if is_dense else 4]
        step_sizes, X, *sparse_fields = map(np.concatenate, fields)
        if sparse_fields:
            from scipy.sparse import csr_array

            columns, row_lengths = sparse_fields
            indptr = np.concatenate([[0], row_lengths.cumsum()])
            X = csr_array((X, columns, indptr), (len(step_sizes), model.n_features))
        targets = Targets(np.zeros(len(step_sizes), np.int32), step_sizes)
        batch = TrainingBatch(X, targets)
        moments = accumulate_batch_moments(policy, batch, model.dtype, moments)
    return stream._replace(moments=moments, pending_batches=())
