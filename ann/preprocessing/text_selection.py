"""Find the free-text columns of a table, and use those that predict the target.

A network can memorize any text, so an uninformative one is worse than none.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ann.data.numbers import parse_numbers
from ann.data.schema import ProbeTargets
from ann.preprocessing.column_types import COMMENTS, FREE_TEXT
from ann.preprocessing.columns import CategoricalEncoder, ColumnEncoder, NumericEncoder
from ann.preprocessing.ngrams import CJK_CHARACTER
from ann.preprocessing.text import TextEncoder
from ann.utils.arrays import sample_indices

MIN_DISTINCT_TEXTS, WORD_COUNT_SAMPLE_SIZE = 50, 200
MIN_MEAN_WORDS, MIN_MEAN_CAPITALIZED_WORDS = 3, 5  # capitalized words suggest names
CJK_CHARACTERS_PER_WORD = 1.5
MAX_PROBE_ROWS = 4000
MAX_PROBE_CLASSES = 16  # of the target, and of each categorical column
FOLD_COUNT, TEXT_PENALTY, COLUMN_PENALTY = 3, 3.0, 1.0
MIN_Z_SCORE, MIN_SIGNAL = 3.0, 0.01
MIN_PRIMARY_RATIO = 2  # of the variance that a text explains to what the other columns do
UNINFORMATIVE = "text that does not predict the target"

type Results = Mapping[str, ColumnEncoder | str]


def select_text_columns(
    table: pd.DataFrame, results: Results, targets: ProbeTargets | None
) -> Results:
    """Return the changes to `results`, which has each column's encoder or reason for dropping."""
    encoders = {name: it for name, it in results.items() if isinstance(it, TextEncoder)}
    required = set(encoders)
    candidates = [name for name, it in results.items() if _is_free_text(table[name], it)]
    if not candidates and all(isinstance(result, str) for result in results.values()):
        candidates = [name for name, it in results.items() if it in (FREE_TEXT, COMMENTS)]
    for name in candidates:
        if isinstance(encoder := TextEncoder.fit(table[name]), TextEncoder):
            encoders[name] = encoder
    others = [it for name, it in results.items() if not (name in encoders or isinstance(it, str))]
    if not (encoders and others and targets and len(targets.row_indices) >= FOLD_COUNT):
        return encoders

    indices = targets.row_indices[sample_indices(len(targets.row_indices), MAX_PROBE_ROWS)]
    sample = table.iloc[indices]
    y = _encode_targets(targets.y[indices], targets.is_classification)
    residuals = _compute_residuals(sample, others, y)
    unexplained = np.sum(residuals**2) / (np.sum(y**2) or 1)
    changes: dict[str, ColumnEncoder | str] = {}
    for name, encoder in encoders.items():
        signal, z_score = _measure_signal(encoder, sample[name], residuals)
        if name in required or (signal >= MIN_SIGNAL and z_score >= MIN_Z_SCORE):
            is_primary = signal * unexplained > MIN_PRIMARY_RATIO * (1 - unexplained)
            changes[name] = replace(encoder, is_primary=bool(is_primary))
        elif isinstance(results[name], str):
            changes[name] = UNINFORMATIVE
    return changes


def _is_free_text(column: pd.Series, result: ColumnEncoder | str) -> bool:
    """Return whether `column` has several words per cell, and no code for most of its cells."""
    if isinstance(result, CategoricalEncoder):
        column = column.iloc[sample_indices(len(column), MAX_PROBE_ROWS)].dropna()
        if not len(column) or np.mean(result.compute_codes(column) < 0) < 0.5:
            return False
    elif result not in (FREE_TEXT, COMMENTS):
        return False
    uniques = column.dropna().unique()
    return len(uniques) >= MIN_DISTINCT_TEXTS and has_several_words(uniques)


def has_several_words(uniques: Any) -> bool:
    """Return whether the distinct cells of a column have as many words as free text does."""
    texts = [str(uniques[index]) for index in sample_indices(len(uniques), WORD_COUNT_SAMPLE_SIZE)]
    spaced_text, cjk_count = CJK_CHARACTER.subn(" ", " ".join(texts))
    words = spaced_text.split()
    is_capitalized = 2 * sum(not word.islower() for word in words) > len(words)
    min_words = MIN_MEAN_CAPITALIZED_WORDS if is_capitalized else MIN_MEAN_WORDS
    return len(words) + cjk_count / CJK_CHARACTERS_PER_WORD >= min_words * len(texts)


def _encode_targets(y: NDArray[Any], is_classification: bool) -> NDArray[np.float64]:
    """Return centred columns: indicators of the most frequent classes, or else ranks."""
    if is_classification and y.size == len(y):
        classes = pd.Series(y.ravel()).value_counts().index[:MAX_PROBE_CLASSES]
        y = y.reshape(-1, 1) == classes.to_numpy()
    else:
        y = pd.DataFrame(y.reshape(len(y), -1)[:, :MAX_PROBE_CLASSES]).rank(pct=True).to_numpy()
    return np.asarray(y - y.mean(axis=0))


def _compute_residuals(
    table: pd.DataFrame, encoders: list[ColumnEncoder], y: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return what a linear model of the numeric and categorical columns leaves of `y`."""
    blocks: list[NDArray[Any]] = [np.zeros(len(y))]
    for encoder in encoders:
        if isinstance(encoder, CategoricalEncoder):
            codes = encoder.compute_codes(table[encoder.name])
            blocks.append(codes[:, None] == np.arange(min(len(encoder.values), MAX_PROBE_CLASSES)))
        elif isinstance(encoder, NumericEncoder):
            ranks = pd.Series(parse_numbers(table[encoder.name]).values).rank(pct=True)
            blocks.append(ranks.fillna(0.5).to_numpy())
    x = np.column_stack(blocks)
    return y - _predict_out_of_fold(x - x.mean(axis=0), y, COLUMN_PENALTY)


def _measure_signal(
    encoder: TextEncoder, column: pd.Series, residuals: NDArray[np.float64]
) -> tuple[float, float]:
    """Return the fraction of the variance that the text explains out of fold, and its z-score."""
    is_kept = (column.isna() | ~column.duplicated()).to_numpy()  # a duplicate would leak
    column, residuals = column[is_kept], residuals[is_kept]
    if (row_count := len(column)) < FOLD_COUNT:
        return 0, 0
    predictions = _predict_out_of_fold(encoder.compute_weights(column), residuals, TEXT_PENALTY)
    norms = np.linalg.norm(predictions) * np.linalg.norm(residuals)
    correlation = max(float(np.vdot(predictions, residuals) / (norms or 1)), 0)
    return correlation**2, correlation * math.sqrt(row_count)


def _predict_out_of_fold(x: Any, y: NDArray[np.float64], penalty: float) -> NDArray[np.float64]:
    """`y` is centred: a fold's intercept would correlate negatively with the held-out rows."""
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import KFold, cross_val_predict

    ridge = Ridge(penalty, fit_intercept=False, solver="sparse_cg", tol=0.01)
    folds = KFold(FOLD_COUNT, shuffle=True, random_state=0)
    return np.reshape(cross_val_predict(ridge, x, y, cv=folds), y.shape)
