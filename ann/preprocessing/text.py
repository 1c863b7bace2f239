"""The encoder of a free-text column: TF-IDF weights of hashed n-grams, for the embedding lookup."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ann.data import cells
from ann.data.numbers import factorize_column
from ann.preprocessing.ngrams import NgramCounts, iter_ngram_counts
from ann.utils.arrays import sample_indices

MAX_NGRAMS = 2**15  # each adds a row to the weights of the first layer
MIN_NGRAM_TEXTS = 2  # the weights of an n-gram in one text could only memorize it
MAX_FITTED_TEXTS = 30_000
MAX_ENTRIES, ENTRY_COUNT_QUANTILE, ENTRY_COUNT_MULTIPLE = 512, 0.99, 16


@dataclass(frozen=True)
class TextEncoder:
    """Encode a text as `entry_count` codes, padded with 0.

    The code of the n-gram `hashes[i]` is i + 2 minus its weight, which is in (0, 1].
    """

    kind: ClassVar[str] = "text"
    name: str
    hashes: list[int]  # sorted
    text_counts: list[int]  # by n-gram: how many of the distinct training texts have it
    total_text_count: int
    entry_count: int  # a text with more n-grams keeps those of the highest weight
    is_primary: bool = True  # whether it predicts the target far better than the other columns

    @classmethod
    def fit(cls, column: pd.Series) -> "TextEncoder | str":
        """Return the encoder, or the reason for dropping `column`."""
        texts = sorted({_format_text(cell) for cell in factorize_column(column)[1]} - {""})
        texts = [texts[index] for index in sample_indices(len(texts), MAX_FITTED_TEXTS)]
        if len(texts) < 2:
            return "constant" if texts else "empty"
        chunks = [
            (chunk.hashes, np.bincount(chunk.text_indices, minlength=chunk.text_count))
            for chunk in iter_ngram_counts(texts)
        ]
        hashes, counts = np.unique(np.concatenate([each for each, _ in chunks]), return_counts=True)
        # With few distinct texts, such as the answers to a survey, each one recurs.
        min_count = 1 if column.count() >= MIN_NGRAM_TEXTS * len(texts) else MIN_NGRAM_TEXTS
        ranked = np.argsort(-counts, kind="stable")[:MAX_NGRAMS]
        selected = np.sort(ranked[counts[ranked] >= min_count])
        if not len(selected):
            return "no n-gram occurs in two texts"
        hashes = hashes[selected]
        lengths = [
            np.bincount(
                np.arange(len(sizes)).repeat(sizes), _find_hashes(hashes, each)[1], len(sizes)
            )
            for each, sizes in chunks
        ]
        multiples = (
            np.quantile(np.concatenate(lengths), ENTRY_COUNT_QUANTILE) // ENTRY_COUNT_MULTIPLE + 1
        )
        entry_count = min(int(multiples) * ENTRY_COUNT_MULTIPLE, MAX_ENTRIES)
        name = str(column.name)
        return cls(name, hashes.tolist(), counts[selected].tolist(), len(texts), entry_count)

    @property
    def output_names(self) -> list[str]:
        return ["n-gram"] * self.entry_count

    @cached_property
    def _hash_array(self) -> NDArray[np.uint32]:
        return np.array(self.hashes, np.uint32)

    @cached_property
    def _idf(self) -> NDArray[np.float64]:
        return 1 + np.log((1 + self.total_text_count) / (1 + np.array(self.text_counts)))

    def encode_into(self, column: pd.Series, out: NDArray[Any]) -> None:
        codes, uniques = factorize_column(column)
        out[:] = self._encode_texts([_format_text(cell) for cell in uniques])[codes]

    def encode_cell(self, cell: Any) -> list[float] | None:
        return self._encode_texts([_format_text(cell)])[0].tolist() if type(cell) is str else None

    def compute_weights(self, column: pd.Series) -> Any:
        """Return the weights as a CSR array: (rows, n-grams)."""
        from scipy.sparse import csr_array

        self.encode_into(column, codes := np.zeros((len(column), self.entry_count)))
        row_indices, fractions, whole = np.nonzero(codes)[0], *np.modf(codes[codes > 0])
        entries = (1 - fractions, (row_indices, whole.astype(int) - 1))
        return csr_array(entries, shape=(len(column), len(self.hashes)))

    def _encode_texts(self, texts: list[str]) -> NDArray[np.float64]:
        encoded, start_index = np.zeros((len(texts), self.entry_count)), 0
        for chunk in iter_ngram_counts(texts):
            self._encode_ngrams(chunk, encoded[start_index : start_index + chunk.text_count])
            start_index += chunk.text_count
        return encoded

    def _encode_ngrams(self, ngrams: NgramCounts, out: NDArray[np.float64]) -> None:
        """Word and character n-grams are normalized separately, so that neither dominates."""
        indices, is_known = _find_hashes(self._hash_array, ngrams.hashes)
        indices, text_indices = indices[is_known], ngrams.text_indices[is_known]
        groups = 2 * text_indices + (ngrams.hashes[is_known] & 1)
        weights = (1 + np.log(ngrams.counts[is_known])) * self._idf[indices]
        weights /= np.sqrt(np.bincount(groups, weights**2))[groups]
        codes, sort_keys = indices + 2 - weights, -weights
        offsets = np.searchsorted(text_indices, np.arange(len(out) + 1)).tolist()
        for row, (start, stop) in zip(out, pairwise(offsets), strict=True):
            kept = sort_keys[start:stop].argsort(stable=True)[: self.entry_count]
            row[: len(kept)] = codes[start:stop][kept]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "hashes": self.hashes,
            "text_counts": self.text_counts,
            "total_text_count": self.total_text_count,
            "entry_count": self.entry_count,
            "primary": self.is_primary,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TextEncoder":
        name, hashes, counts = stored["name"], stored["hashes"], stored["text_counts"]
        if not 0 < len(hashes) == len(counts):
            raise ValueError(f"column {name!r} has {len(hashes)} hashes and {len(counts)} counts")
        total_count, entry_count = stored["total_text_count"], stored["entry_count"]
        return cls(name, hashes, counts, total_count, entry_count, stored["primary"])


def _format_text(cell: Any) -> str:
    return "" if cells.is_missing(cell) else cells.format_cell(cell)


def _find_hashes(known: NDArray[Any], hashes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the index of each of `hashes` in the sorted array `known`, and whether it is there."""
    indices = np.searchsorted(known, hashes)
    return indices, known.take(indices, mode="clip") == hashes
