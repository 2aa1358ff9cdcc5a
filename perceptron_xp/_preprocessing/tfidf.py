"""Tf-idf encoding of a free-text column, with word and character n-grams as terms."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress, count, pairwise
from typing import NamedTuple, Self

import numpy as np

from .._utils.array_api import HostArray
from .column_values import MISSING_MARKERS
from .vocabulary import NOT_FOUND, Vocabulary

# Chinese and Japanese have no spaces, so each character is a token, as is each emoji.
_SINGLE_CHARACTER_TOKENS = (
    "\u3040-\u30ff\u3400-\u9fff\u2600-\u27bf\U0001f300-\U0001faff"
)
_SEPARATORS = (
    r"\s\x00-/:-@\[-^`{-\xbf" "\u2000-\u206f\u3000-\u303f\uff01-\uff0f\uff1a-\uff20"
)
_TOKEN_PATTERN = re.compile(
    f"[^{_SEPARATORS}{_SINGLE_CHARACTER_TOKENS}]+|[{_SINGLE_CHARACTER_TOKENS}]"
)
_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
_UNSPACED_LETTERS = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
"""Thai, Lao, Tibetan, Burmese and Khmer, which have no spaces between words."""
_UNSPACED_PATTERN = re.compile(f"[{_IDEOGRAPHS}{_UNSPACED_LETTERS}]")
# In scripts without spaces, a run of a typical word's length counts as a word.
_ALPHABETIC_WORD_PATTERN = re.compile(
    rf"[{_SINGLE_CHARACTER_TOKENS}]{{1,2}}|[{_UNSPACED_LETTERS}]{{1,4}}"
    rf"|[^\W\d_][^\s{_SINGLE_CHARACTER_TOKENS}{_UNSPACED_LETTERS}]*"
)
_MIN_UNSPACED_FRACTION = 0.1
_MIN_LONG_WORD_LENGTH = 6.5
"""The mean word length from which inflections and compounds make most words rare."""
_MAX_SAMPLED_TEXTS = 200
_TEXTS_PER_BLOCK = 2**12


def extract_terms(text: str, has_character_ngrams: bool) -> list[str]:
    """Return the unigrams and bigrams of `text`, or `[""]` for a missing marker.

    With `has_character_ngrams`, add its character 2- and 3-grams, prefixed with "#".
    """
    if text in MISSING_MARKERS:
        return [""]
    tokens = _TOKEN_PATTERN.findall(text := text.casefold())
    terms = [*tokens, *map(" ".join, pairwise(tokens))]
    if has_character_ngrams:
        text = f" {' '.join(text.split())} "
        terms += [
            f"#{text[i - n : i]}" for n in (2, 3) for i in range(n, len(text) + 1)
        ]
    return terms


def sample_texts(texts: Sequence[str]) -> Sequence[str]:
    """Return an evenly spaced sample of `texts`."""
    return texts[:: max(1, -(-len(texts) // _MAX_SAMPLED_TEXTS))]


def estimate_mean_word_count(texts: Sequence[str]) -> float:
    """Estimate the mean number of words per text.

    Only whitespace-separated words that contain a letter count, so that IDs and dates
    have low counts.
    """
    sample = sample_texts(texts)
    return len(_ALPHABETIC_WORD_PATTERN.findall(" ".join(sample))) / len(sample)


def needs_character_ngrams(texts: Sequence[str]) -> bool:
    """Return whether the words of `texts` are unspaced, or too long to recur."""
    sample = " ".join(sample_texts(texts))
    if len(_UNSPACED_PATTERN.findall(sample)) > _MIN_UNSPACED_FRACTION * len(sample):
        return True
    tokens = _TOKEN_PATTERN.findall(sample)
    return sum(map(len, tokens)) > _MIN_LONG_WORD_LENGTH * len(tokens)


class TokenizedTexts(NamedTuple):
    """Tokenized texts, split into blocks that fit the CPU cache."""

    terms: list[str]
    blocks: list[tuple[HostArray, HostArray]]
    """Per block, the text index and the index in `terms` of each term occurrence."""

    @classmethod
    def from_texts(
        cls, texts: Sequence[str], has_character_ngrams: bool
    ) -> "TokenizedTexts":
        vocabulary, blocks = defaultdict[str, int](count().__next__), []
        for start in range(0, len(texts), _TEXTS_PER_BLOCK):
            term_indices: list[int] = []
            term_counts = []
            for text in texts[start : start + _TEXTS_PER_BLOCK]:
                terms = extract_terms(text, has_character_ngrams)
                term_indices += map(vocabulary.__getitem__, terms)
                term_counts.append(len(terms))
            text_indices = np.arange(start, start + len(term_counts)).repeat(
                term_counts
            )
            blocks.append((text_indices, np.array(term_indices, np.int32)))
        return cls(list(vocabulary), blocks)


class TokenizationCache(dict[tuple[tuple[str, ...], bool], TokenizedTexts]):
    """Memoized `TokenizedTexts.from_texts`, shared by schema inference and encoding."""

    def __missing__(self, arguments: tuple[tuple[str, ...], bool]) -> TokenizedTexts:
        self[arguments] = tokenized = TokenizedTexts.from_texts(*arguments)
        return tokenized


def _count_unique(keys: HostArray) -> tuple[HostArray, HostArray]:
    """Return the unique `keys` and their counts. Sorts `keys` in place.

    This has less overhead than `np.unique`, which matters for a single text.
    """
    keys.sort()
    is_boundary = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=is_boundary[1:-1])
    boundaries = is_boundary.nonzero()[0]
    return keys[boundaries[:-1]], boundaries[1:] - boundaries[:-1]


def _compute_rounded_log(values: HostArray) -> HostArray:
    """Return the log rounded to float32, as its last float64 bit differs by CPU."""
    return np.asarray(np.log(values).astype(np.float32), np.float64)


@dataclass(frozen=True, eq=False)
class TfidfEncoder:
    """The vocabulary and idf weights of a free-text column: one feature per term."""

    terms: Vocabulary
    """Each term, whose weight is its smoothed inverse document frequency."""
    has_character_ngrams: bool = False
    name = "text"

    @classmethod
    def from_counts(
        cls,
        counts: Mapping[str, int],
        has_character_ngrams: bool,
        cache: TokenizationCache,
    ) -> Self:
        """Fit the sorted vocabulary and idf from the number of rows with each text."""
        terms, blocks = cache[tuple(counts), has_character_ngrams]
        row_counts, frequencies = (
            np.array(list(counts.values())),
            np.zeros(len(terms), int),
        )
        for text_indices, term_indices in blocks:
            keys, _ = _count_unique(text_indices * len(terms) + term_indices)
            np.add.at(frequencies, keys % len(terms), row_counts[keys // len(terms)])
        order = sorted(range(len(terms)), key=terms.__getitem__)
        idf = 1 + _compute_rounded_log(
            (1 + row_counts.sum()) / (1 + frequencies[order])
        )
        return cls(Vocabulary(map(terms.__getitem__, order), idf), has_character_ngrams)

    def with_new_terms(
        self, counts: Mapping[str, int], cache: TokenizationCache
    ) -> "TfidfEncoder":
        """Return an encoder with the new terms of `counts` appended, or else `self`.

        Existing terms keep their indices and idf. A new term is treated as at least as
        rare as every existing term.
        """
        terms = cache[tuple(counts), self.has_character_ngrams].terms
        if NOT_FOUND not in self.terms.find_indices(terms):
            return self
        batch = self.from_counts(counts, self.has_character_ngrams, cache).terms
        is_new = self.terms.find_indices(batch) == NOT_FOUND
        # idf = 1 + log(n_rows / document frequency), and n_rows accumulates over
        # batches.
        max_ratio = np.exp(self._max_idf - 1).astype(np.float32)
        new_ratios = np.exp(batch.weights[is_new] - 1).astype(np.float32)
        new_idf = 1 + _compute_rounded_log(max_ratio + new_ratios / 2)
        terms = list(compress(batch, is_new.tolist()))
        extended = replace(self, terms=self.terms.with_strings(terms, new_idf))
        vars(extended)["_max_idf"] = new_idf.max(initial=self._max_idf)
        return extended

    @cached_property
    def _max_idf(self) -> np.float64:
        return np.float64(self.terms.weights.max(initial=0))

    @property
    def n_features(self) -> int:
        return len(self.terms)

    @property
    def feature_key(self) -> Hashable:
        """As `ColumnType.feature_key`."""
        return self.name, self.has_character_ngrams

    @property
    def suffixes(self) -> Sequence[str]:
        """The suffix that each feature's name appends to the column name."""
        return [f":{term}" if term else " is missing" for term in self.terms]

    def iter_entries(
        self, tokenized: TokenizedTexts
    ) -> Iterator[tuple[HostArray, HostArray, HostArray]]:
        """Yield (rows, features, values) per block, sorted by row and then feature.

        Values are sublinear term frequency times idf, L2-normalized per row. Terms
        outside the vocabulary are ignored.
        """
        n_terms, idf = len(self.terms), self.terms.weights
        term_features = self.terms.find_indices(tokenized.terms)
        for text_indices, term_indices in tokenized.blocks:
            features = term_features[term_indices]
            keys, counts = _count_unique(
                (text_indices * n_terms + features)[features >= 0]
            )
            rows, features = np.divmod(keys, n_terms)
            values = (1 + _compute_rounded_log(counts)) * idf[features]
            block_rows = rows % _TEXTS_PER_BLOCK
            values /= np.sqrt(np.bincount(block_rows, values * values))[block_rows]
            yield rows.astype(np.int32), features.astype(np.int32), values
