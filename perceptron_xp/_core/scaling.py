"""Feature standardization: a shift and a scale per column, and how they are chosen.

docs/algorithm.md tabulates the rules. They depend only on a column's values, never on
its dtype or on whether it is stored dense or sparse.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._utils.array_api import DType, HostArray
from .moments import COUNT, UNDERFLOW_SCALE, UNDERFLOW_THRESHOLD, Moments

_ROUNDING_FACTOR = 1 - 2.0**-20
"""A relative tolerance for rounding error in the sums."""
_MAX_GAIN = 3.0
"""The maximum extra scale factor for infrequent columns. See `_compute_gains`."""
_MIN_TEXT_COLUMNS = 32
_TEXT_SQUARED_NORM_RANGE = 0.5, 8.0
"""The accepted mean squared row norm of text columns. Each normalized text adds 1."""
_MIN_POOLED_COLUMNS, _MAX_POOLED_DENSITY, _MAX_POOLED_RATIO = 256, 0.1, 4.0
"""See `_pool_divisors`."""
_TINY_RATIO = 2.0**-19
"""A column is tiny below this fraction of both 1 and the median column's magnitude."""


class Scaling(NamedTuple):
    """The transform `(x - shift) * scale`, rounded twice in the model dtype."""

    columns: HostArray
    """The sorted int64 indices of transformed columns. Others have shift 0, scale 1."""
    shift: HostArray
    scale: HostArray

    def to_dense(self, n_features: int) -> HostArray:
        """Return all shifts and scales, as an array of shape (2, n_features)."""
        dense = np.zeros((2, n_features), self.shift.dtype)
        dense[1] = 1
        n_columns = len(self.columns)
        selection = (
            slice(n_columns) if self.columns[-1] == n_columns - 1 else self.columns
        )
        dense[0, selection], dense[1, selection] = self.shift, self.scale
        return dense

    def gather_columns(self, columns: HostArray) -> HostArray:
        """Return the shifts and scales of `columns`, with shape (2, len(columns))."""
        n_features = (
            1 + max(int(columns[columns.argmax()]), int(self.columns[-1]))
            if len(columns)
            else 0
        )
        if 0 < n_features < 16 * len(columns):  # faster than a binary search per column
            return self.to_dense(n_features).take(columns, axis=1)
        indices = self.columns.searchsorted(columns)
        is_transformed = self.columns.take(indices, mode="clip") == columns
        shift, scale = (part.take(indices, mode="clip") for part in self[1:])
        return np.array(
            [np.where(is_transformed, shift, 0), np.where(is_transformed, scale, 1)]
        )

    def remap_features(self, new_indices: HostArray) -> "Scaling | None":
        """Move column `j` to `new_indices[j]`, or drop it if that is −1.

        `new_indices` must preserve order. Returns None if no column remains.
        """
        is_kept = (columns := new_indices[self.columns]) >= 0
        return (
            Scaling(columns[is_kept], self.shift[is_kept], self.scale[is_kept])
            if is_kept.any()
            else None
        )

    def select_shifted_columns(self) -> "Scaling":
        """Keep only the columns with a nonzero shift, which don't preserve zeros."""
        return Scaling(*(part[self.shift != 0] for part in self))

    def transform_rows(self, rows: HostArray) -> HostArray:
        """Return standardized copies of dense `rows`."""
        shift, scale = self.to_dense(rows.shape[1])
        return np.asarray((rows - shift) * scale)

    @np.errstate(all="ignore")
    def to_raw_units(self, parameters: HostArray, dtype: DType) -> HostArray:
        """Convert `parameters` for standardized rows to parameters for raw rows.

        The biases are computed from the weights after rounding to `dtype`, because
        large shifts would amplify that rounding error.
        """
        raw = parameters.astype(dtype)
        raw[self.columns] = parameters[self.columns] * self.scale[:, None].astype(
            np.float64
        )
        raw[-1] = parameters[-1] - self._compute_shift_scores(raw)
        return raw

    @np.errstate(all="ignore")
    def from_raw_units(self, raw: HostArray) -> HostArray:
        """Invert `to_raw_units`, in float64."""
        parameters = raw.astype(np.float64)
        parameters[self.columns] /= self.scale[:, None]
        parameters[-1] += self._compute_shift_scores(raw)
        return parameters

    def _compute_shift_scores(self, raw: HostArray) -> HostArray:
        """Return `shift @ raw[columns]`, summed sequentially in float64."""
        terms = raw[self.columns] * self.shift[:, None].astype(np.float64)
        return np.asarray(terms.cumsum(axis=0)[-1:].sum(axis=0))


class ScalingProposal(NamedTuple):
    """A shift and a scale for each of `ColumnStatistics.columns`."""

    shift: HostArray
    scale: HostArray
    is_constant: HostArray
    has_text_features: bool


class ColumnStatistics:
    """Statistics of the columns that have at least one nonzero value.

    Attributes
    ----------
    moments : Moments
        The sums from which the other attributes are computed.
    columns : ndarray
        The sorted column indices, to which the other arrays correspond.
    nonzero_count, density : ndarray
        The number and the fraction of rows with a nonzero value.
    max_abs : ndarray
        The largest magnitude, in raw units.
    prescale : ndarray or scalar
        `UNDERFLOW_SCALE` for columns whose squares may underflow, and otherwise 1. The
        remaining attributes describe the values multiplied by `prescale`.
    nonzero_min, nonzero_max : ndarray
        The extremes of the nonzero values.
    mean, second_moment, variance : ndarray
        Taken over all rows, including zeros.
    """

    @np.errstate(all="ignore")
    def __init__(self, moments: Moments) -> None:
        n_rows, indices = moments.n_rows, moments.sums[COUNT].nonzero()[0]
        count, first, total, squares, scaled_squares, minimum, maximum = (
            moments.sums.take(indices, axis=1)
        )
        self.moments = moments
        self.columns, self.nonzero_count = moments.columns[indices], count
        self.max_abs = np.maximum(maximum, -minimum)
        self.prescale: Any = np.float64(1)
        if np.count_nonzero(is_tiny := self.max_abs <= UNDERFLOW_THRESHOLD):
            self.prescale = np.where(is_tiny, UNDERFLOW_SCALE, 1)
            first, total, minimum, maximum = (
                v * self.prescale for v in (first, total, minimum, maximum)
            )
            squares = np.where(is_tiny, scaled_squares, squares)
        # The mean of the nonzero values, and their squared deviations per row.
        nonzero_mean = first + total / count
        within_variance = np.maximum(squares - total * total / count, 0) / n_rows
        self.nonzero_min, self.nonzero_max, self.density = (
            minimum,
            maximum,
            count / n_rows,
        )
        self.mean = nonzero_mean * self.density
        self.second_moment = within_variance + nonzero_mean * self.mean
        self.variance = within_variance + nonzero_mean * self.mean * (1 - self.density)

    @cached_property
    @np.errstate(all="ignore")
    def spread(self) -> HostArray:
        """The standard deviation or, if mostly zero, the RMS of the nonzero values."""
        squares = np.where(
            self.density < 0.5, self.second_moment / self.density, self.variance
        )
        return np.asarray(np.sqrt(squares) / self.prescale)

    @np.errstate(all="ignore")
    def find_heavy_tailed_columns(self) -> HostArray:
        """Return a mask of the columns whose spread may be due to a few extremes.

        Rare extremes are many standard deviations from the mean. Frequent ones on one
        side are fewer, but leave the other side within a fraction of one.
        """
        center = self.mean * (self.density >= 0.5)
        below, above = abs(self.compute_extremes() - center)
        spread = self.spread * self.prescale
        limit = np.where(np.minimum(above, below) < 0.6 * spread, 4, 8)
        return np.asarray(np.maximum(above, below) > limit * spread)

    def find_tiny_columns(self) -> HostArray:
        """Return a mask of the dense columns that are near the others' rounding."""
        is_tiny = self.max_abs < _TINY_RATIO
        if np.count_nonzero(is_tiny):
            is_tiny &= (self.max_abs < _TINY_RATIO * np.median(self.max_abs)) & (
                self.density >= 0.5
            )
        return np.asarray(is_tiny)

    def compute_extremes(self) -> HostArray:
        """Return the minima and maxima over all rows, times `prescale`, as two rows."""
        extremes, has_zeros = (
            np.array([self.nonzero_min, self.nonzero_max]),
            self.density < 1,
        )
        np.minimum(extremes[0], 0, out=extremes[0], where=has_zeros)
        np.maximum(extremes[1], 0, out=extremes[1], where=has_zeros)
        return extremes

    def compute_min_max_mean(self, n_features: int) -> HostArray:
        """Return every column's minimum, maximum and mean: shape (3, n_features)."""
        result = np.zeros((3, n_features))
        statistics = *self.compute_extremes(), self.mean
        result[:, self.columns] = np.divide(statistics, self.prescale)
        return result

    @np.errstate(all="ignore")
    def compute_mean_squared_norm(
        self, shift: HostArray | float, scale: HostArray | float
    ) -> float:
        """Return the mean of ‖(x, 1)‖² after applying `shift` and `scale`.

        Raises FloatingPointError if the result is not finite.
        """
        gain, shifted_mean = scale / self.prescale, self.mean - shift * self.prescale
        result = 1 + _sum_sequentially(
            (self.variance + shifted_mean * shifted_mean) * gain * gain
        )
        if not result < np.inf:
            raise FloatingPointError
        return result

    @np.errstate(all="ignore")
    def propose_scaling(self, dtype: DType, with_centering: bool) -> ScalingProposal:
        """Choose a shift and a scale for each column, in `dtype`.

        A shift acts as an intercept, so `with_centering` must be False for a model that
        has none. All shifts are then 0.
        """
        density, mean, limits = self.density, self.mean, np.finfo(dtype)
        # Variation at the level of rounding error is constant, and isn't amplified.
        tolerance = max(limits.eps / 2, 2.0**-48) * mean
        is_constant = self.variance <= tolerance * tolerance
        is_binary, is_text = self._find_binary_columns(), self._find_text_columns()
        is_dense = density >= 0.5
        shift, divisor = mean, np.sqrt(self.variance)
        if not with_centering or np.count_nonzero(is_binary | is_constant | ~is_dense):
            is_centered = is_dense & with_centering
            shift = np.where(is_centered, mean, 0)
            squares = np.where(
                is_centered & ~is_constant, self.variance, self.second_moment
            )
            divisor = np.sqrt(np.where(is_dense, squares, squares / density))
            if np.count_nonzero(is_binary := is_binary & is_centered & ~is_constant):
                shift, divisor = np.where(
                    is_binary, self._compute_mode_and_range(), (shift, divisor)
                )
            is_infrequent = is_binary | ~is_dense
            self._pool_divisors(divisor)
            if is_text is not None:
                shift[is_text], divisor[is_text], is_infrequent[is_text] = 0, 1, True
            divisor[is_infrequent] /= self._compute_gains(
                is_infrequent, is_constant, shift, divisor
            )
        scale = 1 / np.maximum(divisor / self.prescale, 2 * limits.tiny)
        shift = (shift / self.prescale).astype(dtype)
        return ScalingProposal(
            shift, scale.astype(dtype), is_constant, is_text is not None
        )

    def _pool_divisors(self, divisor: HostArray) -> None:
        """Give many rare columns of similar magnitudes one `divisor`, in place.

        Such columns, like top-k activations or counts, share a unit. Their own divisors
        would rest on few values, and would erase which of them are the large ones.
        """
        if len(divisor) < _MIN_POOLED_COLUMNS:
            return
        is_indicator = (self.nonzero_min == 1) & (self.nonzero_max == 1)
        is_rare = (self.density < _MAX_POOLED_DENSITY) & (self.prescale == 1)
        if np.count_nonzero(is_rare & ~is_indicator) < _MIN_POOLED_COLUMNS:
            return
        pooled = np.median(divisor[is_rare & ~is_indicator])
        is_similar = (divisor < pooled * _MAX_POOLED_RATIO) & (
            divisor > pooled / _MAX_POOLED_RATIO
        )
        divisor[is_rare & ~is_indicator & is_similar] = pooled

    def _find_binary_columns(self) -> HostArray:
        """Return a mask of the columns with at most two distinct values.

        Only those attain the Bhatia–Davis bound on the variance.
        """
        max_variance = (self.mean - self.nonzero_min) * (self.nonzero_max - self.mean)
        attains_bound = self.variance >= _ROUNDING_FACTOR * max_variance
        return np.asarray(
            np.where(
                self.density < 1, self.nonzero_min == self.nonzero_max, attains_bound
            )
        )

    def _compute_mode_and_range(self) -> tuple[HostArray, HostArray]:
        """For two-valued columns, return the mode and the range of the values."""
        minimum, maximum, has_no_zeros = (
            self.nonzero_min,
            self.nonzero_max,
            self.density == 1,
        )
        nonzero_mode = np.where(
            _ROUNDING_FACTOR * (self.mean - minimum) > maximum - self.mean,
            maximum,
            minimum,
        )
        mode = np.where(
            has_no_zeros, nonzero_mode, np.where(self.density > 0.5, minimum, 0)
        )
        return mode, np.where(has_no_zeros, maximum - minimum, abs(minimum))

    def _find_text_columns(self) -> HostArray | None:
        """Return a mask of the columns of normalized text, or None if there are none.

        Their relative magnitudes are deliberate (TF-IDF weights), and are preserved.
        """
        if np.count_nonzero(self.density < 0.5) < _MIN_TEXT_COLUMNS:
            return None
        is_indicator = (self.nonzero_min == self.nonzero_max) & (self.max_abs == 1)
        is_candidate = (
            (self.max_abs <= 1)
            & (self.density < 0.9)
            & (self.prescale == 1)
            & ~is_indicator
        )
        if np.count_nonzero(is_candidate & (self.density < 0.5)) < _MIN_TEXT_COLUMNS:
            return None
        min_squared_norm, max_squared_norm = _TEXT_SQUARED_NORM_RANGE
        is_normalized = (
            min_squared_norm
            <= _sum_sequentially(self.second_moment[is_candidate])
            <= max_squared_norm
        )
        return np.asarray(is_candidate) if is_normalized else None

    def _compute_gains(
        self,
        is_infrequent: HostArray,
        is_constant: HostArray,
        shift: HostArray,
        divisor: HostArray,
    ) -> HostArray | float:
        """Return scale factors that keep infrequent columns from being dominated.

        Each lies between 1 and `_MAX_GAIN`.
        """
        n_other_columns = np.count_nonzero(~(is_infrequent | is_constant))
        squares = ((self.variance + (self.mean - shift) ** 2) / divisor**2)[
            is_infrequent
        ]
        gain = min(
            _MAX_GAIN, np.sqrt(n_other_columns / np.float64(_sum_sequentially(squares)))
        )
        return (
            np.minimum(np.maximum(1 / np.sqrt(squares), 1), gain) if gain > 1 else 1.0
        )


def make_scaling(
    columns: HostArray, shift: HostArray, scale: HostArray
) -> Scaling | None:
    """Return a `Scaling` without the identity columns, or None if none remains."""
    is_transformed = (shift != 0) | (scale != 1)
    if not (n_transformed := np.count_nonzero(is_transformed)):
        return None
    if n_transformed == len(columns):
        return Scaling(columns, shift, scale)
    return Scaling(
        columns[is_transformed], shift[is_transformed], scale[is_transformed]
    )


def _sum_sequentially(terms: HostArray) -> float:
    """Sum `terms` from left to right, which rounds identically on every platform."""
    return float(terms.cumsum()[-1]) if len(terms) else 0.0
