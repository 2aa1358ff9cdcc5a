"""The loops that find and apply mistakes. They run as Python, or compiled by Numba.

They compute in float64. For a float32 model, `round_to_dtype` rounds every result to
float32. That reproduces float32 arithmetic exactly, because float64 has more than twice
the precision. So each loop is compiled once, for every dtype, layout and option.

The last four functions are vectorized with NumPy. `compiled_loops.py` overloads them.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._utils.array_api import HostArray

NOT_FINITE = -1
"""Returned instead of a count or a class index, if a reference score is not finite."""
SAFE_MAGNITUDE = 1e30
"""No score overflows while its terms' absolute values sum to less than this. It is
under half an ulp of the largest float32, so subtracting any margin is safe too."""
_ROUNDING_GROWTH = 1 + 2.0**-21
"""The maximum factor by which rounding an update increases a class's norm."""
_FIRST_WINDOW_SCORES = 640
"""The number of scores that `find_possible_mistake` checks in its first iteration."""


class LoopSettings(NamedTuple):
    """The `UpdateRule` and the model's dtype, as fields with fixed Numba types."""

    is_float32: bool
    fit_intercept: bool = True
    tie_is_mistake: bool = False
    margin: float = 0.0
    gap_factor: float = 0.0
    """The score gap above which a decision is certain, for row and weight norms 1."""


class DenseBlock(NamedTuple):
    """Consecutive visits to dense rows. Every field has one row per visit."""

    rows_float32: HostArray
    """The standardized rows, with a last column of ones."""
    norms: HostArray
    """Upper bounds on the norms of `rows_float32`."""
    gram: HostArray
    """float32. Element [i, j] is what a unit step on row i adds to a score of row j."""
    labels: HostArray
    step_sizes: HostArray
    raw_indices: HostArray
    """Each visit's index in `raw_rows`."""


class DenseWeights(NamedTuple):
    """The working copy of a dense model, with one row per class and the bias last."""

    exact: HostArray
    """The parameters, in float64."""
    approximate: HostArray
    """The same in float32."""
    offsets: HostArray
    """`WeightState.average_offset`, transposed. It has no rows without averaging."""
    norm_bounds: HostArray
    """For each class, its last computed norm plus the norms of its later updates."""
    scaling: HostArray
    """(2, n_features): the shifts and the scales."""
    scratch: HostArray
    """(2, n_features + 1): the current row, ending in 1, and the terms of one score."""


class SparseRows(NamedTuple):
    """Standardized rows in CSR form. Each ends with an entry of 1, for the bias."""

    indptr: HostArray
    values: HostArray
    slots: HostArray
    """Each entry's row in the working set."""
    merge_keys: HostArray
    """Each entry's column XOR the next entry's. The reference score's tree adds the
    neighbors with the smallest key first."""


def scan_block(
    block: DenseBlock,
    raw_rows: HostArray,
    scores: HostArray,
    weights: DenseWeights,
    settings: LoopSettings,
    max_norm_bound: float,
    n_visits: int,
    losses: HostArray,
) -> tuple[int, float]:
    """Train on one block, updating `weights` and `scores` in place.

    Parameters
    ----------
    raw_rows
        The unstandardized rows in float64. Not read for a float32 model.
    scores
        The approximate scores against the weights at the start of the block.
    max_norm_bound
        The maximum of `weights.norm_bounds`.
    n_visits
        The number of visits before this block, for averaging.
    losses
        Receives the predicted class's reference score at each mistake, unless empty.

    Returns
    -------
    The number of mistakes or NOT_FINITE, and the new `max_norm_bound`.
    """
    rows_float32, norms, gram, labels, step_sizes, raw_indices = block
    exact, approximate, offsets, norm_bounds, scaling, scratch = weights
    is_float32, fit_intercept, _, margin, gap_factor = settings
    x, d, n_mistakes, row = scratch[0], scaling.shape[1], 0, -1
    while True:
        row = find_possible_mistake(
            scores, labels, norms, settings, max_norm_bound, row + 1
        )
        if row == len(labels):
            return n_mistakes, max_norm_bound
        if is_float32:
            for j in iter_indices(0, d):
                x[j] = rows_float32[row, j]
        else:
            for j in iter_indices(0, d):
                x[j] = (raw_rows[raw_indices[row], j] - scaling[0, j]) * scaling[1, j]

        label = labels[row]
        row_scores = scores[row]
        magnitude = norms[row] * max_norm_bound
        row_scores[label] -= margin
        predicted, n_candidates = find_top_class(row_scores, gap_factor * magnitude)
        is_safe = magnitude < SAFE_MAGNITUDE
        if n_candidates != 1 or not is_safe or len(losses):
            cutoff = (
                row_scores[predicted] - gap_factor * magnitude if is_safe else np.nan
            )
            predicted, best_score = resolve_near_tie(
                row_scores, cutoff, exact, scratch, label, settings
            )
            if predicted == NOT_FINITE:
                return NOT_FINITE, max_norm_bound
            if len(losses) and predicted != label:
                losses[row] = best_score
        if predicted == label:
            continue

        n_mistakes += 1
        for is_label in range(2):
            c, step = (
                (label, step_sizes[row]) if is_label else (predicted, -step_sizes[row])
            )
            for j in iter_indices(0, d + fit_intercept):
                new = round_to_dtype(
                    exact[c, j] + round_to_dtype(step * x[j], is_float32), is_float32
                )
                if len(offsets):
                    offsets[c, j] += (n_visits + row) * (new - exact[c, j])
                exact[c, j] = approximate[c, j] = new
            for later_row in iter_indices(row + 1, len(labels)):
                scores[later_row, c] += np.float32(step) * gram[row, later_row]
            norm_bounds[c] = (
                norm_bounds[c] + step_sizes[row] * norms[row]
            ) * _ROUNDING_GROWTH
            if not norm_bounds[c] <= max_norm_bound:
                max_norm_bound = norm_bounds[c]


def resolve_near_tie(
    approximate_scores: HostArray,
    cutoff: float,
    exact: HostArray,
    scratch: HostArray,
    label: int,
    settings: LoopSettings,
) -> tuple[int, float]:
    """Return the best class for the row in `scratch[0]`, and its reference score.

    Classes whose approximate score is less than `cutoff` are skipped, so a NaN `cutoff`
    skips none. The class is NOT_FINITE if a reference score is not finite.
    """
    is_float32 = settings.is_float32
    x = scratch[0]
    terms = scratch[1]
    d = exact.shape[1] - 1
    even_terms, odd_terms = terms[::2], terms[1::2]
    best_class, best_score = NOT_FINITE, -np.inf
    for c in range(len(approximate_scores)):
        if approximate_scores[c] < cutoff:
            continue
        for j in iter_indices(0, d):
            terms[j] = round_to_dtype(x[j] * exact[c, j], is_float32)
        n_terms = d
        while n_terms > 1:
            terms[n_terms] = -0.0  # the additive identity, for an unpaired last term
            n_terms = (n_terms + 1) >> 1
            for j in iter_indices(0, n_terms):
                terms[j] = round_to_dtype(even_terms[j] + odd_terms[j], is_float32)
        terms[0] = round_to_dtype(terms[0] + exact[c, d], is_float32)
        score = (
            round_to_dtype(terms[0] - settings.margin, is_float32)
            if c == label
            else terms[0]
        )
        if not -np.inf < score < np.inf:
            return NOT_FINITE, best_score
        if score > best_score or (
            settings.tie_is_mistake and score == best_score and best_class == label
        ):
            best_class, best_score = c, score
    return best_class, best_score


def scan_sparse_rows(
    rows: SparseRows,
    labels: HostArray,
    step_sizes: HostArray,
    parameters: HostArray,
    offsets: HostArray,
    settings: LoopSettings,
    n_visits: int,
    sum_stack: HostArray,
    key_stack: HostArray,
    output: HostArray,
) -> int:
    """Train on sparse rows by their reference scores, or only score them.

    Parameters
    ----------
    labels
        If empty, the rows are only scored.
    parameters, offsets
        The working set, updated in place. `offsets` has no rows without averaging.
    n_visits
        The number of visits before these, for averaging.
    sum_stack, key_stack
        Scratch: a stack of partial sums, and the merge key that follows each.
    output
        Receives the scores if `labels` is empty. Otherwise, unless it is empty, its
        first column receives the predicted class's score at each mistake.

    Returns
    -------
    The number of mistakes, or NOT_FINITE.
    """
    indptr, values, slots, merge_keys = rows
    is_float32, fit_intercept, tie_is_mistake, margin, _ = settings
    scores, n_classes, n_mistakes = sum_stack[0], parameters.shape[1], 0
    for row in range(len(indptr) - 1):
        depth = 0
        for i in range(indptr[row], indptr[row + 1]):
            value, weights, top = values[i], parameters[slots[i]], sum_stack[depth]
            for c in iter_indices(0, n_classes):
                top[c] = round_to_dtype(value * weights[c], is_float32)
            while depth and key_stack[depth - 1] < merge_keys[i]:
                depth -= 1
                for c in iter_indices(0, n_classes):
                    sum_stack[depth, c] = round_to_dtype(
                        sum_stack[depth, c] + top[c], is_float32
                    )
                top = sum_stack[depth]
            key_stack[depth] = merge_keys[i]
            depth += 1
        if not len(labels):
            for c in iter_indices(0, n_classes):
                output[row, c] = scores[c]
            continue

        label = labels[row]
        scores[label] = round_to_dtype(scores[label] - margin, is_float32)
        predicted, n_tied = find_top_class(scores, 0.0)
        if not is_finite(scores):
            return NOT_FINITE
        if tie_is_mistake and n_tied > 1:
            predicted = 1 - label
        if predicted == label:
            continue

        n_mistakes += 1
        if len(output):
            output[row, 0] = scores[predicted]
        for is_label in range(2):
            c, step = (
                (label, step_sizes[row]) if is_label else (predicted, -step_sizes[row])
            )
            for i in iter_indices(indptr[row], indptr[row + 1] - 1 + fit_intercept):
                old = parameters[slots[i], c]
                new = round_to_dtype(
                    old + round_to_dtype(step * values[i], is_float32), is_float32
                )
                if len(offsets):
                    offsets[slots[i], c] += (n_visits + row) * (new - old)
                parameters[slots[i], c] = new
    return n_mistakes


def round_to_dtype(value: Any, is_float32: bool) -> Any:
    return np.float32(value) if is_float32 else value


def iter_indices(start: int, stop: int) -> Any:
    """Return `range(start, stop)` if compiled, and otherwise one slice over it all."""
    return (slice(start, stop),)


def find_possible_mistake(
    scores: HostArray,
    labels: HostArray,
    norms: HostArray,
    settings: LoopSettings,
    max_norm_bound: float,
    start: int,
) -> int:
    """Return the first row from `start` that is not provably correct, or `n_rows`."""
    n_rows, n_classes = scores.shape
    window_size = 1 + _FIRST_WINDOW_SCORES // n_classes
    while start < n_rows:
        window = slice(start, start + window_size)
        window_scores, magnitudes = scores[window], norms[window] * max_norm_bound
        label_scores = window_scores[np.arange(len(window_scores)), labels[window]]
        cutoffs = label_scores - (settings.gap_factor * magnitudes + settings.margin)
        is_correct = (window_scores >= cutoffs[:, None]).sum(axis=1) == 1
        is_correct &= magnitudes < SAFE_MAGNITUDE
        if not is_correct[first := is_correct.argmin()]:
            return start + int(first)
        start, window_size = start + window_size, 4 * window_size
    return int(n_rows)


def find_top_class(scores: HostArray, tolerance: float) -> tuple[int, int]:
    """Return the argmax, and the number of scores within `tolerance` of the maximum."""
    best_class = int(scores.argmax())
    return best_class, int(np.count_nonzero(scores >= scores[best_class] - tolerance))


def is_finite(scores: HostArray) -> bool:
    return bool(np.isfinite(scores).all())
