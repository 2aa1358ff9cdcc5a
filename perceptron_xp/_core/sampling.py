"""Row orders for epochs, validation splits and folds, all drawn on the host.

Orders are derived from the raw output of PCG64, which is stable across NumPy releases.
A saved model therefore continues training with the same orders as if it had not been
saved.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._utils.array_api import HostArray

# Independent substreams of one seed. Changing a value changes every seeded result.
_EPOCH_SUBSTREAM = 1
_SPLIT_SUBSTREAM = 2
_CHUNK_SUBSTREAM = 3
_SHUFFLE_ONCE_SUBSTREAM = 4
MINIBATCH_SUBSTREAM = 5

_MAX_CACHED_PERMUTATION_SIZE = 2**8
_VISITS_PER_DRAW = 2**14
"""The number of row visits drawn at once. Larger arrays cause page faults."""


class RandomStream(NamedTuple):
    """A seed, and the number of random words that epoch orders have consumed."""

    seed: int | None = None
    n_draws: int = 0

    def with_seed(self, random_state: Any) -> "RandomStream":
        """Return this stream with a seed.

        An integer `random_state` becomes the seed. Otherwise an existing seed is kept,
        or a new one is drawn from `random_state` (NumPy's global state for None).
        """
        if isinstance(random_state, int | np.integer):
            return RandomStream(int(random_state), self.n_draws)
        if self.seed is not None:
            return self
        source = np.random if random_state is None else random_state
        return RandomStream(int.from_bytes(source.bytes(8)) >> 1, self.n_draws)

    def create_bit_generator(self, substream: int) -> "np.random.PCG64":
        """Return a generator at the start of `substream`, regardless of `n_draws`."""
        assert self.seed is not None
        return np.random.PCG64([self.seed, substream])


def to_permutations(random_words: HostArray) -> HostArray:
    """Convert each row of random uint64 words to a permutation, in place.

    The low bits of each word are replaced by its index. A plain sort, which is much
    faster than an argsort, then permutes the indices and has no ties.
    """
    size = random_words.shape[-1]
    low_bits = np.uint64((1 << size.bit_length()) - 1)
    random_words &= ~low_bits
    random_words |= np.arange(size, dtype=np.uint64)
    random_words.sort()
    random_words &= low_bits
    return random_words.view(np.int64)


def get_fixed_shuffle(
    row_indices: HostArray | None, size: int, seed: int | None, first_row: int = 0
) -> HostArray:
    """Return the row order that `shuffle="once"` uses in every epoch.

    Parameters
    ----------
    row_indices : ndarray or None
        The rows to permute. None means `range(size)`.
    size : int
        The number of rows to permute.
    seed : int
    first_row : int
        The number of preceding rows, if these rows are a chunk of a larger dataset.
    """
    order = (
        _draw_cached_permutation
        if size <= _MAX_CACHED_PERMUTATION_SIZE
        else _draw_permutation
    )(size, seed, first_row)
    return order if row_indices is None else row_indices[order]


def _draw_permutation(size: int, seed: int | None, first_row: int) -> HostArray:
    order = to_permutations(
        RandomStream(seed)
        .create_bit_generator(_SHUFFLE_ONCE_SUBSTREAM)
        .advance(first_row)
        .random_raw(size)
    )
    order.setflags(write=False)
    return order


_draw_cached_permutation = lru_cache(8)(_draw_permutation)
"""Equal-sized batches share one order, and seeding is slow relative to a small batch.
"""


class EpochSchedule:
    """The order in which each epoch visits the rows.

    Parameters
    ----------
    sampling : str
        "cyclic" for a fixed order, "shuffle" for a new permutation per epoch, or
        "random" for sampling with replacement.
    row_indices : ndarray or None
        The rows to visit. None means `range(size)`.
    size : int
        The number of visits in a full epoch.
    random_stream : RandomStream
        The initial stream. `advance_epochs` updates the attribute of this name.
    """

    def __init__(
        self,
        sampling: str,
        row_indices: HostArray | None,
        size: int,
        random_stream: RandomStream,
    ) -> None:
        self.sampling = sampling
        self.row_indices = row_indices
        self.size = size
        self.random_stream = random_stream
        self._pending_orders = np.empty((0, size), np.int64)
        """Orders that are drawn but not yet run, one row per epoch."""
        if sampling != "cyclic":
            self._bit_generator = random_stream.create_bit_generator(
                _EPOCH_SUBSTREAM
            ).advance(random_stream.n_draws)

    def get_next_orders(
        self, n_epochs: int, n_visits: int
    ) -> tuple[int, HostArray | None]:
        """Return the next epochs to run, without consuming them.

        Parameters
        ----------
        n_epochs : int
            The maximum number of epochs to return.
        n_visits : int
            The number of visits per epoch, at most `size`.

        Returns
        -------
        count : int
            The number of epochs to run next.
        orders : ndarray of shape (count, n_visits) or None
            The row indices of each epoch, or None for full cyclic epochs.
        """
        if self.sampling == "cyclic":
            if n_visits == self.size:
                return n_epochs, None
            return 1, self._to_row_indices(np.arange(n_visits, dtype=np.int64)[None, :])
        if not len(self._pending_orders):
            self._draw_orders(min(n_epochs, max(1, _VISITS_PER_DRAW // self.size)))
        order = np.ascontiguousarray(self._pending_orders[:n_epochs, :n_visits])
        return len(order), order

    def _draw_orders(self, n_epochs: int) -> None:
        random_words = self._bit_generator.random_raw((n_epochs, self.size))
        if self.sampling == "shuffle":
            order = to_permutations(random_words)
        else:
            order = (random_words % np.uint64(self.size)).view(np.int64)
        self._pending_orders = self._to_row_indices(order)

    def _to_row_indices(self, order: HostArray) -> HostArray:
        return order if self.row_indices is None else self.row_indices[order]

    def advance_epochs(self, n_epochs: int) -> None:
        """Record that `n_epochs` of the epochs from `get_next_orders` were run."""
        if self.sampling != "cyclic":
            n_draws = self.random_stream.n_draws + n_epochs * self.size
            self.random_stream = RandomStream(self.random_stream.seed, n_draws)
        self._pending_orders = self._pending_orders[n_epochs:]


class ChunkSchedule(EpochSchedule):
    """The epoch order for chunked data, with one chunk in memory at a time.

    A randomized epoch permutes the chunks, and orders the rows within each chunk by a
    separate `EpochSchedule`. An order therefore holds no row indices. It has one triple
    per chunk: the chunk index, the number of visits, and the `n_draws` at which the
    chunk's random stream starts.
    """

    def __init__(
        self, sampling: str, chunk_sizes: HostArray, random_stream: RandomStream
    ) -> None:
        super().__init__(sampling, None, int(chunk_sizes.sum()), random_stream)
        self._sizes = chunk_sizes

    def get_next_orders(self, n_epochs: int, n_visits: int) -> tuple[int, HostArray]:
        chunk_sizes, n_draws = self._sizes, self.random_stream.n_draws
        chunk_indices = np.flatnonzero(chunk_sizes)
        if self.sampling != "cyclic":
            random_words = (
                self.random_stream.create_bit_generator(_CHUNK_SUBSTREAM)
                .advance(n_draws)
                .random_raw(len(chunk_indices))
            )
            chunk_indices = chunk_indices[to_permutations(random_words)]
        visit_counts = np.diff(
            np.minimum(chunk_sizes[chunk_indices].cumsum(), n_visits), prepend=0
        )
        first_draws = (
            n_draws * (self.sampling != "once")
            + (chunk_sizes.cumsum() - chunk_sizes)[chunk_indices]
        )
        return 1, np.column_stack([chunk_indices, visit_counts, first_draws])[
            None, visit_counts > 0
        ]


def make_validation_split(
    labels: HostArray,
    row_indices: HostArray | None,
    fraction: float,
    random_stream: RandomStream,
) -> tuple[HostArray, HostArray]:
    """Return sorted `(training_rows, validation_rows)`, stratified by class.

    `fraction` of `row_indices`, or of all rows if that is None, is held out.

    Raises
    ------
    ValueError
        If no row would be held out.
    """
    sorted_rows = _shuffle_within_classes(labels, row_indices, random_stream)
    # Evenly spaced rows, sorted by class, form a stratified sample. The first row of
    # each class is never held out, so that every class occurs in the training set.
    is_held_out = np.diff(np.floor(np.arange(len(sorted_rows) + 1) * fraction)) > 0
    is_held_out &= np.diff(labels[sorted_rows], prepend=-1) == 0
    if not is_held_out.any():
        raise ValueError(
            f"validation_fraction={fraction} of {len(sorted_rows)} rows leaves no "
            "validation rows for early_stopping. Increase it, or pass more rows."
        )
    return np.sort(sorted_rows[~is_held_out]), np.sort(sorted_rows[is_held_out])


def make_stratified_folds(
    labels: HostArray,
    row_indices: HostArray | None,
    n_folds: int,
    n_requested: int,
    random_stream: RandomStream,
) -> list[tuple[HostArray, HostArray]]:
    """Return `(training_rows, held_out_rows)` for the first `n_requested` folds.

    `row_indices`, or all rows if that is None, are split into `n_folds` stratified
    folds of equal size.
    """
    fold_indices = np.full(len(labels), -1)
    sorted_rows = _shuffle_within_classes(labels, row_indices, random_stream)
    fold_indices[sorted_rows] = np.arange(len(sorted_rows)) % n_folds
    return [
        (
            np.flatnonzero((fold_indices != fold) & (fold_indices >= 0)),
            np.flatnonzero(fold_indices == fold),
        )
        for fold in range(n_requested)
    ]


def _shuffle_within_classes(
    labels: HostArray, row_indices: HostArray | None, random_stream: RandomStream
) -> HostArray:
    """Return the row indices sorted by class, in random order within each class."""
    row_indices = (
        np.arange(len(labels), dtype=np.int64) if row_indices is None else row_indices
    )
    shuffled = row_indices[
        to_permutations(
            random_stream.create_bit_generator(_SPLIT_SUBSTREAM).random_raw(
                len(row_indices)
            )
        )
    ]
    return np.asarray(shuffled[np.argsort(labels[shuffled], kind="stable")])
