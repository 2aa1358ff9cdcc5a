"""The approximate scores of one tile, as a program of the scan holds them.

`tile_scores` is a tuple in registers, in one of two forms:

- If `REGISTER_CLASSES` is positive, it is `(scores,)`, of shape (REGISTER_CLASSES,
  TILE_SIZE). The copy at `scores_ptr` is stale until `store_tile_scores` is called.
- If it is 0, the scores stay at `scores_ptr`, and the tuple is their `top_scores`.
"""

import triton.language as tl

from .layout import INFINITY, TILE_SIZE, KernelRule, jit
from .scoring import init_top_scores, merge_top_scores, update_top_scores

UNRESOLVED = tl.constexpr(2**20 - 1)
"""The predicted class of a near-tie. It exceeds every class index, and masks one."""
_BLOCK_CLASSES = tl.constexpr(32)


@jit
def load_tile_scores(
    scores_ptr: tl.tensor, rule: KernelRule, REGISTER_CLASSES: tl.constexpr
) -> tl.tuple:
    if REGISTER_CLASSES:
        tile_scores = (_load_scores(scores_ptr, tl.arange(0, REGISTER_CLASSES), rule),)
    else:
        tile_scores = init_top_scores(TILE_SIZE, tl.float32)
        for first_class in range(0, rule.n_classes.to(tl.int32), _BLOCK_CLASSES):
            classes = first_class + tl.arange(0, _BLOCK_CLASSES)
            tile_scores = merge_top_scores(
                tile_scores, _load_scores(scores_ptr, classes, rule), classes, 0
            )
    return tile_scores


@jit
def predict_certain_classes(
    tile_scores: tl.tuple, error_bound: tl.tensor, REGISTER_CLASSES: tl.constexpr
) -> tl.tensor:
    """Return each visit's best class, or UNRESOLVED if its gap is ≤ `error_bound`."""
    if REGISTER_CLASSES:
        best_class = _find_unique_top_class(tile_scores[0], error_bound)
    else:
        best_score, best_class, runner_up_bound = tile_scores
        best_class = tl.where(
            runner_up_bound < best_score - error_bound, best_class, UNRESOLVED
        )
    return tl.where(error_bound < INFINITY, best_class, UNRESOLVED)


@jit
def _find_unique_top_class(scores: tl.tensor, error_bound: tl.tensor) -> tl.tensor:
    """Return the only class within `error_bound` of the best score, or UNRESOLVED.

    One sum both counts such candidates and, if there is exactly one, identifies it:
    class c contributes (N_CLASSES + c) / 2, negated if it is a candidate. In a single
    warp, copying a sign bit has far lower latency than a comparison.
    """
    N_CLASSES: tl.constexpr = scores.shape[0]
    deficits = (tl.max(scores, 0) - error_bound)[None, :] - scores
    codes = (tl.arange(0, N_CLASSES)[:, None] + N_CLASSES) * 0.5
    signs = deficits.to(tl.uint32, bitcast=True) >> 31 << 31
    signed = (signs | codes.to(tl.uint32, bitcast=True)).to(tl.float32, bitcast=True)
    CODE_SUM: tl.constexpr = N_CLASSES * (3 * N_CLASSES - 1) / 4
    best_class = (-tl.sum(signed, 0) + (CODE_SUM - N_CLASSES)).to(tl.int32)
    return tl.where(best_class.to(tl.uint32) < N_CLASSES, best_class, UNRESOLVED)


@jit
def correct_tile_scores(
    tile_scores: tl.tuple,
    scores_ptr: tl.tensor,
    gram_row_ptr: tl.tensor,
    predicted: tl.tensor,
    label: tl.tensor,
    REGISTER_CLASSES: tl.constexpr,
) -> tl.tuple:
    """Add a mistake's Gram row to class `label`, and subtract it from `predicted`."""
    lanes = tl.arange(0, TILE_SIZE)
    if REGISTER_CLASSES:
        delta = tl.load(gram_row_ptr + lanes[None, :])
        tile_scores = (
            tl.fma(
                _make_doubled_signs(predicted, label, REGISTER_CLASSES),
                delta * 0.5,
                tile_scores[0],
            ),
        )
    else:
        delta = tl.load(gram_row_ptr + lanes)
        predicted_ptrs = scores_ptr + predicted * TILE_SIZE + lanes
        label_ptrs = scores_ptr + label * TILE_SIZE + lanes
        predicted_scores = tl.load(predicted_ptrs) - delta
        label_scores = tl.load(label_ptrs) + delta
        tl.store(predicted_ptrs, predicted_scores)
        tl.store(label_ptrs, label_scores)
        tile_scores = update_top_scores(
            update_top_scores(tile_scores, predicted_scores, predicted),
            label_scores,
            label,
        )
    return tile_scores


@jit
def _make_doubled_signs(
    predicted: tl.tensor, label: tl.tensor, N_CLASSES: tl.constexpr
) -> tl.tensor:
    """Return a column vector that is −2 at `predicted`, 2 at `label` and 0 elsewhere.

    Those floats use only their top two bits. One word holds those bits for every class,
    which takes far fewer instructions than comparing each class twice.
    """
    WORD: tl.constexpr = tl.uint64 if N_CLASSES > 16 else tl.uint32
    one = tl.cast(1, WORD)
    word = (3 * one << 2 * predicted.to(WORD)) | (one << 2 * label.to(WORD))
    bit_pairs = (word >> (2 * tl.arange(0, N_CLASSES)[:, None]).to(WORD)).to(tl.uint32)
    return (bit_pairs << 30).to(tl.float32, bitcast=True)


@jit
def store_tile_scores(
    tile_scores: tl.tuple,
    scores_ptr: tl.tensor,
    rule: KernelRule,
    REGISTER_CLASSES: tl.constexpr,
) -> None:
    """Make the current scores visible at `scores_ptr`, to all the program's threads."""
    if REGISTER_CLASSES:
        classes = tl.arange(0, REGISTER_CLASSES)
        tl.store(
            _get_score_ptrs(scores_ptr, classes),
            tile_scores[0],
            (classes < rule.n_classes)[:, None],
        )
    tl.debug_barrier()


@jit
def _load_scores(
    scores_ptr: tl.tensor, classes: tl.tensor, rule: KernelRule
) -> tl.tensor:
    return tl.load(
        _get_score_ptrs(scores_ptr, classes),
        (classes < rule.n_classes)[:, None],
        -INFINITY,
    )


@jit
def _get_score_ptrs(scores_ptr: tl.tensor, classes: tl.tensor) -> tl.tensor:
    return scores_ptr + classes[:, None] * TILE_SIZE + tl.arange(0, TILE_SIZE)[None, :]
