"""An immutable sequence of strings that is extended in time proportional to the gain.

A vocabulary shares its storage with its extensions, and ignores the entries beyond its
own length. Only extending one that has already been extended copies the storage.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import count, islice, repeat
from typing import Any

import numpy as np

from .._utils.array_api import HostArray

NOT_FOUND = -1
_LOCK = threading.Lock()


class _Storage:
    """Append-only entries, and indices over them that are brought up to date on use."""

    def __init__(self, strings: Iterable[str], weights: HostArray) -> None:
        self.strings, self.weights = list(strings), weights
        self.indices: dict[str, int] = {}
        self.alias_indices: dict[Hashable, list[int]] = {}
        self.n_indexed = self.n_aliased = 0


class Vocabulary:
    """Unique strings, each with an index and optionally a float64 weight."""

    def __init__(
        self, strings: Iterable[str], weights: HostArray | None = None
    ) -> None:
        self._storage = _Storage(strings, np.empty(0) if weights is None else weights)
        self._size = len(self._storage.strings)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[str]:
        return islice(self._storage.strings, self._size)

    def __reduce__(self) -> tuple[Any, ...]:
        return Vocabulary, (list(self), self.weights)

    @property
    def weights(self) -> HostArray:
        """The weight of each string, or an empty array."""
        return self._storage.weights[: self._size]

    def find_index(self, string: str) -> int:
        """Return the index of `string`, or `NOT_FOUND`."""
        index = self._get_indices().get(string, NOT_FOUND)
        return index if index < self._size else NOT_FOUND

    def find_indices(self, strings: Iterable[str]) -> HostArray:
        """Return `find_index` of each of `strings`, as int64."""
        lookups = map(self._get_indices().get, strings, repeat(NOT_FOUND))
        indices = np.fromiter(lookups, np.int64)
        indices[indices >= self._size] = NOT_FOUND
        return indices

    def find_by_alias(
        self,
        alias: Hashable,
        get_aliases: Callable[[str], Iterable[Hashable]],
        max_count: int = 2,
    ) -> list[int]:
        """Return the first `max_count` indices of the strings that have `alias`.

        `get_aliases` must be the same function in every call.
        """
        storage = self._storage
        if storage.n_aliased < self._size:
            with _LOCK:
                for i in range(storage.n_aliased, self._size):
                    for key in get_aliases(storage.strings[i]):
                        storage.alias_indices.setdefault(key, []).append(i)
                    storage.n_aliased = i + 1
        indices = storage.alias_indices.get(alias, [])[:max_count]
        return [i for i in indices if i < self._size]

    def with_strings(
        self, strings: Sequence[str], weights: HostArray | None = None
    ) -> "Vocabulary":
        """Return a vocabulary with `strings`, which must be new, appended."""
        extended, size = Vocabulary(()), self._size + len(strings)
        with _LOCK:
            storage = self._storage
            if len(storage.strings) > self._size:
                storage = _Storage(self, self.weights.copy())
            if weights is not None:
                if len(storage.weights) < size:
                    storage.weights = np.concatenate([self.weights, np.empty(size)])
                storage.weights[self._size : size] = weights
            storage.strings += strings
        extended._storage, extended._size = storage, size
        return extended

    def _get_indices(self) -> dict[str, int]:
        storage = self._storage
        if storage.n_indexed < self._size:
            with _LOCK:
                start = storage.n_indexed
                storage.indices.update(zip(storage.strings[start:], count(start)))
                storage.n_indexed = len(storage.strings)
        return storage.indices
