"""Hash the word and character n-grams of texts, with scikit-learn's analyzers."""

import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

# Kana and Han. These scripts have no spaces, so each character is a word.
CJK_RANGES = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
CJK_CHARACTER = re.compile(f"[{CJK_RANGES}]")
TOKEN_PATTERN = rf"[^\W{CJK_RANGES}]+|\S"  # punctuation and emoji are tokens too
WORD_NGRAM_RANGE, CHARACTER_NGRAM_RANGE = (1, 2), (2, 4)
MAX_CACHED_WORDS = NGRAMS_PER_CHUNK = 2**16


class NgramCounts(NamedTuple):
    """The distinct n-grams of consecutive texts, sorted by text and then by hash."""

    text_count: int
    text_indices: NDArray[np.int64]  # from 0 to `text_count` - 1
    hashes: NDArray[np.uint32]  # even for words, and odd for characters
    counts: NDArray[np.intp]


def iter_ngram_counts(texts: Iterable[str]) -> Iterator[NgramCounts]:
    """Yield the n-grams of `texts` in chunks. Saved models depend on the hashes."""
    analyze_words, _, hash_ngram = _load_analyzers()
    hashes, lengths = array("I"), []
    for text in texts:
        normalized = unicodedata.normalize("NFKC", text).casefold()
        normalized = normalized.encode(errors="replace").decode()  # without lone surrogates
        start_index = len(hashes)
        hashes.extend([hash_ngram(ngram, 0, True) & ~1 for ngram in analyze_words(normalized)])
        hashes.frombytes(
            b"".join(map(_hash_characters, CJK_CHARACTER.sub(" ", normalized).split()))
        )
        lengths.append(len(hashes) - start_index)
        if len(hashes) >= NGRAMS_PER_CHUNK:
            yield _count_ngrams(hashes, lengths)
            hashes, lengths = array("I"), []
    if lengths:
        yield _count_ngrams(hashes, lengths)


def _count_ngrams(hashes: "array[int]", lengths: list[int]) -> NgramCounts:
    keys = (np.arange(len(lengths)) << 32).repeat(lengths) | np.frombuffer(hashes, np.uint32)
    keys, counts = np.unique(keys, return_counts=True)
    return NgramCounts(len(lengths), keys >> 32, keys.astype(np.uint32), counts)


@lru_cache(MAX_CACHED_WORDS)  # character n-grams lie within a word, and words repeat
def _hash_characters(word: str) -> bytes:
    _, analyze_characters, hash_ngram = _load_analyzers()
    hashes = [hash_ngram(ngram, 0, True) | 1 for ngram in analyze_characters(word)]
    return array("I", hashes).tobytes()


@cache
def _load_analyzers() -> tuple[Callable[..., Any], ...]:
    # Imported here, since it takes a second and most tables have no text.
    from sklearn.feature_extraction.text import HashingVectorizer
    from sklearn.utils import murmurhash3_32

    words = HashingVectorizer(token_pattern=TOKEN_PATTERN, ngram_range=WORD_NGRAM_RANGE)
    characters = HashingVectorizer(analyzer="char_wb", ngram_range=CHARACTER_NGRAM_RANGE)
    return words.build_analyzer(), characters.build_analyzer(), murmurhash3_32
