"""Device functions for scores, which training and prediction share.

- Approximate scores are float64 matrix products, summed in any order.
- A `top_scores` tuple tracks, for each row, the best score, its class, and an upper
  bound on the scores of all other classes.
- Reference scores use a fixed tree of pairwise sums, over any number of features.
"""

import triton.language as tl

from .layout import INFINITY, NO_INDEX, Matrix, jit, load_features


@jit
def compute_dot_products(
    left: Matrix,
    left_rows: tl.tensor,
    right: Matrix,
    right_rows: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return `left[left_rows] @ right[right_rows].T` and the left rows' squared norms.

    The products are accumulated in float64, and the squared norms in `DTYPE`.
    """
    sums = tl.zeros((left_rows.shape[0], right_rows.shape[0]), tl.float64)
    squares = tl.zeros((left_rows.shape[0], BLOCK_FEATURES), DTYPE)
    for start in range(0, left.width, BLOCK_FEATURES):
        features = start + tl.arange(0, BLOCK_FEATURES)
        a = load_features(left, left_rows[:, None], features[None, :], DTYPE)
        b = load_features(right, right_rows[None, :], features[:, None], DTYPE)
        squares = tl.fma(a, a, squares)
        sums = tl.dot(
            _to_float64(a, left),
            _to_float64(b, right),
            sums,
            input_precision="ieee",
            out_dtype=tl.float64,
        )
    return sums, tl.sum(squares, 1).to(tl.float64)


@jit
def _to_float64(operand: tl.tensor, source: Matrix) -> tl.tensor:
    converted = operand.to(tl.float64)
    if source.base_ptr.dtype.element_ty.primitive_bitwidth < 32:
        # Triton can't compile a float64 `tl.dot` whose operands it traces to loads of
        # under 32 bits. A reduction over an axis of length 1 stops that tracing.
        converted = tl.sum(converted[:, :, None], 2)
    return converted


@jit
def compute_row_norms(
    matrix: Matrix,
    rows: tl.tensor,
    last_element: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK_FEATURES: tl.constexpr,
) -> tl.tensor:
    """Return ‖(row, last_element)‖ for each row, with NaN replaced by infinity."""
    squares = tl.zeros((rows.shape[0], BLOCK_FEATURES), tl.float64)
    for start in range(0, matrix.width, BLOCK_FEATURES):
        features = start + tl.arange(0, BLOCK_FEATURES)
        x = load_features(matrix, rows[:, None], features[None, :], DTYPE).to(
            tl.float64
        )
        squares = tl.fma(x, x, squares)
    norms = tl.sqrt(tl.sum(squares, 1) + last_element * last_element)
    return tl.where(norms < INFINITY, norms, INFINITY)


@jit
def init_top_scores(BLOCK_ROWS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Return (best_score, best_class, runner_up_bound), before any class is merged."""
    minus_infinity = tl.full((BLOCK_ROWS,), -INFINITY, DTYPE)
    return minus_infinity, tl.zeros((BLOCK_ROWS,), tl.int32), minus_infinity


@jit
def merge_top_scores(
    top_scores: tl.tuple, scores: tl.tensor, classes: tl.tensor, AXIS: tl.constexpr
) -> tl.tuple:
    """Merge the `scores` of further `classes`, which lie along `AXIS`."""
    best_score, best_class, runner_up_bound = top_scores
    classes = tl.expand_dims(classes, 1 - AXIS)
    max_score = tl.max(scores, AXIS)
    max_class = tl.min(
        tl.where(scores == tl.expand_dims(max_score, AXIS), classes, NO_INDEX), AXIS
    )
    others = tl.where(classes == tl.expand_dims(max_class, AXIS), -INFINITY, scores)
    runner_up_bound = tl.maximum(
        tl.maximum(runner_up_bound, tl.max(others, AXIS)),
        tl.minimum(best_score, max_score),
    )
    return (
        tl.maximum(best_score, max_score),
        tl.where(max_score > best_score, max_class, best_class),
        runner_up_bound,
    )


@jit
def update_top_scores(
    top_scores: tl.tuple, scores: tl.tensor, class_index: tl.tensor
) -> tl.tuple:
    """Account for new `scores` of one class. The runner-up bound never decreases."""
    best_score, best_class, runner_up_bound = top_scores
    is_best = best_class == class_index
    runner_up_bound = tl.where(
        is_best,
        runner_up_bound,
        tl.maximum(runner_up_bound, tl.minimum(best_score, scores)),
    )
    is_best |= scores > best_score
    return (
        tl.where(is_best, scores, best_score),
        tl.where(is_best, class_index, best_class),
        runner_up_bound,
    )


@jit
def sum_pairwise(
    COMPUTE_TERMS: tl.constexpr,
    operands: tl.tuple,
    start: tl.tensor,
    width: tl.tensor,
    like: tl.tensor,
    LEAF_SIZE: tl.constexpr,
    TREE_DEPTH: tl.constexpr,
) -> tl.tensor:
    """Sum `COMPUTE_TERMS(operands, features)` in the order of the reference score.

    The sum covers `LEAF_SIZE · 2^TREE_DEPTH` features from `start`, and has the shape
    and dtype of `like`. `COMPUTE_TERMS` returns one row of terms per element of `like`.
    Terms from `width` on are replaced by −0, the additive identity, so an unpaired term
    moves up the tree unchanged.
    """
    identity = _make_negative_zeros(like)
    if TREE_DEPTH == 0:
        features = (start + tl.arange(0, LEAF_SIZE))[None, :]
        terms = tl.where(
            features < width, COMPUTE_TERMS(operands, features), identity[:, None]
        )
        total = _sum_leaf_pairwise(terms)
    else:
        total = identity
        stop = tl.minimum(start + (LEAF_SIZE << TREE_DEPTH), width)
        for half_start in range(start, stop, LEAF_SIZE << (TREE_DEPTH - 1)):
            offset = tl.cast(half_start, tl.int64)
            total += sum_pairwise(
                COMPUTE_TERMS, operands, offset, width, like, LEAF_SIZE, TREE_DEPTH - 1
            )
    return total


@jit
def _sum_leaf_pairwise(terms: tl.tensor) -> tl.tensor:
    """Sum each row by adding adjacent pairs, recursively.

    `tl.sum` has no fixed order, but the sum of two terms doesn't depend on order.
    """
    if terms.shape[1] == 1:
        total = tl.reshape(terms, (terms.shape[0],))
    else:
        pairs = tl.reshape(terms, (terms.shape[0], terms.shape[1] // 2, 2))
        total = _sum_leaf_pairwise(tl.sum(pairs, 2))
    return total


@jit
def _make_negative_zeros(like: tl.tensor) -> tl.tensor:
    # Triton compiles the literal -0.0 as +0.0.
    return tl.zeros(like.shape, like.dtype) * -1.0


@jit
def is_finite(scores: tl.tensor) -> tl.tensor:
    return tl.abs(scores) < INFINITY
