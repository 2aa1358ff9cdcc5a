"""The per-column and step-size sums from which scaling and the margin are derived.

Every sum is accumulated in row order, in float64, and skips zeros. It is therefore
bit-identical on every backend, for dense and sparse input, and for any chunking.
"""

from typing import NamedTuple

import numpy as np

from .._utils.array_api import HostArray

COUNT, FIRST, SUM, SQUARES, SCALED_SQUARES, MINIMUM, MAXIMUM = MOMENT_FIELDS = range(7)
"""The row indices of `Moments.sums`. Each describes a column's nonzero values:

COUNT, FIRST
    Their number, and the first of them.
SUM, SQUARES
    The sums of their differences from FIRST, and of the squared differences. Using
    differences avoids cancellation in the variance when the mean is large.
SCALED_SQUARES
    SQUARES, with each difference first multiplied by `UNDERFLOW_SCALE`.
MINIMUM, MAXIMUM
    Their extremes."""

UNDERFLOW_SCALE = 2.0**600
UNDERFLOW_THRESHOLD = 2.0**-400
"""A column with no larger magnitude uses SCALED_SQUARES, as SQUARES may underflow."""


class StepSizeSums(NamedTuple):
    """Sums of step sizes and of their squares, in units of `first` to avoid overflow.

    `sums` and `squares` each have two elements: one for the rows of class index 0, and
    one for all other rows.
    """

    first: float = 0.0
    sums: tuple[float, ...] = (0.0, 0.0)
    squares: tuple[float, ...] = (0.0, 0.0)

    def add_rows(self, labels: HostArray, step_sizes: HostArray) -> "StepSizeSums":
        """Return the sums with more rows. `step_sizes` has one per row, or only one."""
        first = self.first or float(step_sizes[0])
        if (
            len(step_sizes) == 1
            and step_sizes[0] == first
            and self.sums == self.squares
        ):
            n_other_rows = int(np.count_nonzero(labels))
            sums = (
                self.sums[0] + (len(labels) - n_other_rows),
                self.sums[1] + n_other_rows,
            )
            return StepSizeSums(first, sums, sums)
        groups = np.concatenate([[0, 1], labels > 0])
        ratios = np.broadcast_to(step_sizes.astype(np.float64) / first, len(labels))
        totals = (
            tuple(np.bincount(groups, np.concatenate([previous, terms])).tolist())
            for previous, terms in (
                (self.sums, ratios),
                (self.squares, ratios * ratios),
            )
        )
        return StepSizeSums(first, *totals)

    def compute_weighted_mean(
        self, minority_class: "MinorityClass | None" = None
    ) -> float:
        """Return the self-weighted mean step size, Σs² / Σs.

        The step sizes of `minority_class` are first multiplied by its `factor`.
        """
        factors = [1.0, 1.0]
        if minority_class:
            factors[minority_class.class_index] = minority_class.factor
        (a, b), sums, squares = factors, self.sums, self.squares
        ratio = (a * a * squares[0] + b * b * squares[1]) / (a * sums[0] + b * sums[1])
        return self.first * ratio


class Moments(NamedTuple):
    """The sums accumulated over `n_rows` rows."""

    n_rows: int
    columns: HostArray
    """Sorted indices that include every column in which a nonzero value occurred."""
    sums: HostArray
    """Shape (len(MOMENT_FIELDS), len(columns)), float64."""
    step_size_sums: StepSizeSums = StepSizeSums()


EMPTY_MOMENTS = Moments(0, np.empty(0, np.int64), np.empty((len(MOMENT_FIELDS), 0)))


class MinorityClass(NamedTuple):
    """The minority class of a binary problem, and the multiplier of its step sizes."""

    class_index: int
    factor: float


class TrainingStatistics(NamedTuple):
    """The statistics of its training data that a model keeps besides its `Scaling`."""

    standardized: bool
    mean_squared_norm: float
    """The mean of ‖(x, 1)‖² over rows, after any standardization."""
    effective_sample_weight: float = 1.0
    """The self-weighted mean step size, divided by the learning rate."""
    has_text_features: bool = False
    """Whether many columns are term weights of normalized text, such as TF-IDF."""
    minority_class: MinorityClass | None = None
