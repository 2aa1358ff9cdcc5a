"""The state that `partial_fit` keeps about the most recent rows of a stream."""

from typing import NamedTuple

import numpy as np

from .._utils.array_api import HostArray
from .moments import EMPTY_MOMENTS, Moments

MAX_WINDOW_SIZE = 512
"""The number of rows between statistics updates once a stream is stationary."""


class BufferedBatch(NamedTuple):
    """A copy of a small batch, buffered because per-call moment updates are slow."""

    step_sizes: HostArray
    """One step size per row."""
    values: HostArray
    """The dense rows, or the `data` array of CSR rows."""
    columns: HostArray | None = None
    """The CSR `indices`, or None for dense rows."""
    row_lengths: HostArray | None = None
    """The number of stored entries in each CSR row, or None for dense rows."""


class DriftState(NamedTuple):
    """Drift detector state: the averaged model's errors on rows before training."""

    error_rate: float = 1.0
    """The running mean of the averaged model's error rate."""
    error_cusum: float = 0.0
    """The CUSUM of its errors in excess of `error_rate`."""
    lag_cusum: float = 0.0
    """The CUSUM of its errors in excess of those of the latest weights."""
    n_compared_rows: float = 0.0
    """The effective number of rows behind `error_rate`."""


class StreamState(NamedTuple):
    """The current window of rows, at whose end the statistics are re-estimated."""

    n_previous_rows: int
    """The number of rows before this window."""
    window_size: int = MAX_WINDOW_SIZE
    """The value of `n_rows` at which this window ends."""
    provisional_columns: HostArray | None = np.empty(0, np.int64)
    """The columns whose scaling was estimated from few rows. None means all."""
    drift_state: DriftState = DriftState()
    rows_until_check: int = 0
    """Rows until the next drift check. Each call also counts as several rows."""
    n_rows: int = 0
    """The number of rows in this window so far, including `pending_batches`."""
    moments: Moments = EMPTY_MOMENTS
    pending_batches: tuple[BufferedBatch, ...] = ()
    """The rows that are not yet accumulated in `moments`."""
