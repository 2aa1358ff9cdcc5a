"""The update rules as plain loops. They share no code with the package."""

from types import SimpleNamespace

import numpy as np


def compute_row_scores(x, weights, biases):
    """Return one row's reference score for each class, by pairwise summation."""
    terms = x[:, None] * weights
    while len(terms) > 1:
        sums = terms[::2].copy()  # an odd last term is carried over unchanged
        sums[: len(terms) // 2] += terms[1::2]
        terms = sums
    total = terms[0] + biases
    if not np.isfinite(total).all():
        raise OverflowError
    return total


@np.errstate(all="ignore")
def compute_scores(X, weights, biases):
    return np.array(
        [compute_row_scores(x, weights, biases) for x in X.astype(weights.dtype)]
    )


@np.errstate(all="ignore")
def train_multiclass(
    X, y, weights, biases, orders, step_sizes=None, fit_intercept=True, margin=0
):
    """Run the multiclass rule, one epoch for each list of row indices in `orders`."""
    weights, biases = weights.copy(), biases.copy()
    X = X.astype(weights.dtype)
    step_sizes = np.ones(len(X)) if step_sizes is None else step_sizes
    step_sizes = step_sizes.astype(weights.dtype)
    total, n_visits, mistakes = np.zeros((len(weights) + 1, len(biases))), 0, []
    for order in orders:
        mistakes.append(0)
        for i in order:
            if step_sizes[i] == 0:
                continue
            scores = compute_row_scores(X[i], weights, biases)
            scores[y[i]] -= weights.dtype.type(margin)
            if not np.isfinite(scores[y[i]]):
                raise OverflowError
            predicted = np.argmax(scores)
            if predicted != y[i]:
                mistakes[-1] += 1
                weights[:, predicted] -= step_sizes[i] * X[i]
                weights[:, y[i]] += step_sizes[i] * X[i]
                if fit_intercept:
                    biases[predicted] -= step_sizes[i]
                    biases[y[i]] += step_sizes[i]
            total[:-1] += weights
            total[-1] += biases
            n_visits += 1
        if not mistakes[-1]:
            break
    mean = total / max(n_visits, 1)
    return SimpleNamespace(weights=weights, biases=biases, mistakes=mistakes, mean=mean)


@np.errstate(all="ignore")
def train_sign(X, signs, w, b, orders, step_sizes=None, fit_intercept=True):
    """Run the binary rule on labels of +1 and -1, for every epoch in `orders`."""
    w, b, X = w.copy(), w.dtype.type(b), X.astype(w.dtype)
    signs = signs.astype(w.dtype)
    step_sizes = (np.ones(len(X)) if step_sizes is None else step_sizes).astype(w.dtype)
    losses, mistakes = [], []
    for order in orders:
        mistakes.append(0)
        for i in order:
            margin = signs[i] * compute_row_scores(X[i], w[:, None], b)[0]
            losses.append(max(0, -margin))
            if margin <= 0:
                mistakes[-1] += 1
                w += step_sizes[i] * signs[i] * X[i]
                if fit_intercept:
                    b += step_sizes[i] * signs[i]
    losses = np.array(losses, w.dtype)
    return SimpleNamespace(weights=w, bias=b, mistakes=mistakes, losses=losses)


def compute_scaling(X, fit_intercept=True):
    """Return each column's shift and scale, by the two-pass algorithm."""
    X = X.astype(np.longdouble)
    column_scalings, word_mask = [], find_text_columns(X)
    for column, is_word in zip(X.T, word_mask, strict=True):
        nonzero, values = column[column != 0], np.unique(column)
        shift, kind = 0, "sparse"
        if not len(nonzero):
            spread, kind = 1, "constant"
        elif is_word:
            spread = 1
        elif 2 * len(nonzero) < len(column):
            spread = np.sqrt(np.mean(nonzero**2))
        elif len(values) == 1:
            shift, spread, kind = values[0] * fit_intercept, abs(values[0]), "constant"
        elif not fit_intercept:
            spread, kind = np.sqrt(np.mean(column**2)), "continuous"
        elif len(values) == 2:
            low, high = sorted(values, key=lambda value: (value != 0, value))
            shift = high if 2 * np.sum(column == high) > len(column) else low
            spread = abs(high - low)
        else:
            shift, spread, kind = column.mean(), column.std(), "continuous"
        column_scalings.append((shift, spread, kind))
    shifts, spreads, kinds = map(np.array, zip(*column_scalings, strict=True))
    spreads = spreads.astype(X.dtype)
    if (is_sparse := kinds == "sparse").any():
        squares = np.mean(((X - shifts) / spreads)[:, is_sparse] ** 2, axis=0)
        gain = np.clip(np.sqrt(np.sum(kinds == "continuous") / squares.sum()), 1, 3)
        spreads[is_sparse] /= np.clip(1 / np.sqrt(squares), 1, gain)
    return np.array([shifts, 1 / spreads], np.float64)


def find_negligible_columns(X, y):
    """Return the mask of tiny dense columns that say little about the labels `y`."""
    X = X.astype(np.longdouble)
    magnitudes, is_dense = abs(X).max(axis=0), np.mean(X != 0, axis=0) >= 0.5
    if not is_dense.any():
        return is_dense
    is_tiny = magnitudes < 2.0**-19 * min(1, np.median(magnitudes[magnitudes > 0]))
    X = (X - X.mean(axis=0)) / np.where(is_dense, magnitudes, 1)
    groups = [X[y == label] for label in np.unique(y)]
    between = sum(len(group) * group.mean(axis=0) ** 2 for group in groups)
    degrees = len(groups) - 1
    chance = (degrees + 3 * np.sqrt(2 * degrees) + 4.5) / len(X)
    ratios = between / np.maximum(np.sum(X**2, axis=0), 1e-300)
    association = np.maximum(ratios - chance, 0) * is_dense
    return is_tiny & is_dense & (association <= 0.02 * association.sum())


TEXT_SQUARED_NORM_RANGE = 0.5, 8


def measure_word_columns(X):
    """Return the mask of candidate word columns, and the mean squared norm over it."""
    densities = np.mean(X != 0, axis=0)
    is_indicator = [set(column) - {0} in ({1}, {-1}) for column in X.T]
    is_candidate = (
        (abs(X).max(axis=0) <= 1)
        & (densities > 0)
        & (densities < 0.9)
        & ~np.array(is_indicator)
    )
    has_enough_candidates = np.sum(is_candidate & (densities < 0.5)) >= 32
    return is_candidate & has_enough_candidates, np.sum(
        X[:, is_candidate & has_enough_candidates] ** 2
    ) / len(X)


def find_text_columns(X):
    candidates, squared_norm = measure_word_columns(X)
    lower, upper = TEXT_SQUARED_NORM_RANGE
    return candidates & (lower <= squared_norm <= upper)
