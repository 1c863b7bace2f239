"""The inputs of the network that predicts the size of a regression's residuals.

That network is small and trains briefly, so significance tests find the structure for it: the
columns that matter, the shape of each one's effect, and the pairs that interact.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.inference.background import list_dense_spans, read_features
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.preprocessing.linear_probe import standardize_columns
from ann.utils.arrays import is_sparse

MAX_INPUTS, MAX_PAIRS = 24, 4
MAX_CANDIDATE_FEATURES, MAX_CANDIDATE_CELLS = 256, 2**19
MAX_SEPARATE_TARGETS = 4
KNOT_COUNT = 17
INDICATORS_PER_COLUMN = 3
MIN_ROWS_PER_BIN, MAX_BINS = 30, 64
PRIOR_ROWS = 4  # shrinks the mean of a bin or category towards 0
TEST_BIN_EDGES = np.linspace(-1.2, 1.2, 5)  # in standard deviations
MIN_Z_SCORE = 3
INSIGNIFICANT_INPUT_SCALE = 0.15


class NoiseInputs(NamedTuple):
    """Piecewise-linear functions of one logit or encoded feature, then products of two of them."""

    sources: NDArray[np.int32]  # (functions,): an index into the logits followed by the features
    offsets: NDArray[np.int32]  # (functions + 1,): the range of each in `knots` and `levels`
    knots: NDArray[np.float64]
    levels: NDArray[np.float64]
    pairs: NDArray[np.int32]  # (products, 2): indices of functions


class _Candidate(NamedTuple):
    source: int
    knots: NDArray[np.float64]
    levels: NDArray[np.float64]
    values: NDArray[np.float64]  # for the calibration rows


def compute_noise_inputs(
    inputs: NoiseInputs, matrix: FeatureMatrix, row_indices: NDArray[Any], logits: NDArray[Any]
) -> NDArray[np.float64]:
    """Return (rows, inputs). `logits` is aligned with `row_indices`."""
    values = _read_sources(matrix, row_indices, logits, inputs.sources)
    for index, column in enumerate(values.T):
        span = slice(*inputs.offsets[index : index + 2])
        column[:] = np.interp(column, inputs.knots[span], inputs.levels[span])
    return _append_products(values, inputs.pairs)


def fit_noise_inputs(
    encoder: InputEncoder,
    matrix: FeatureMatrix,
    row_indices: NDArray[Any],
    logits: NDArray[Any],
    sizes: NDArray[np.float64],
    folds: NDArray[np.intp],
) -> tuple[NoiseInputs, NDArray[np.float64]]:
    """Select inputs that predict `sizes`, the (rows, targets) absolute residuals.

    Also return their values for these rows, in which a mean of `sizes` is over the other `folds`.
    """
    signals = standardize_columns(np.cbrt(sizes))  # the root is almost normally distributed
    if signals.shape[1] > MAX_SEPARATE_TARGETS:
        signals = standardize_columns(signals.mean(axis=1, keepdims=True))
    output_count = logits.shape[1]
    features = _preselect_features(encoder, matrix, row_indices, signals)
    sources = np.concatenate([np.arange(min(output_count, MAX_INPUTS)), output_count + features])
    columns = _read_sources(matrix, row_indices, logits, sources).T
    category_counts = encoder.category_counts
    candidates: list[_Candidate] = []
    for source, column in zip(sources.tolist(), columns, strict=True):
        if category_count := category_counts.get(source - output_count):
            candidates += _encode_categories(source, column, category_count, signals, folds)
        else:
            candidates += _encode_numbers(source, column, signals, folds)

    candidates, pairs = _select_candidates(candidates, signals)
    inputs = NoiseInputs(
        np.array([each.source for each in candidates], np.int32),
        np.cumsum([0] + [len(each.knots) for each in candidates], dtype=np.int32),
        np.concatenate([each.knots for each in candidates]),
        np.concatenate([each.levels for each in candidates]),
        pairs,
    )
    return inputs, _append_products(np.column_stack([each.values for each in candidates]), pairs)


def _read_sources(
    matrix: FeatureMatrix, row_indices: NDArray[Any], logits: NDArray[Any], sources: NDArray[Any]
) -> NDArray[np.float64]:
    is_logit = sources < logits.shape[1]
    values = np.empty((len(logits), len(sources)), order="F")
    values[:, is_logit] = logits[:, sources[is_logit]]
    values[:, ~is_logit] = read_features(matrix, row_indices, sources[~is_logit] - logits.shape[1])
    return values


def _append_products(values: NDArray[np.float64], pairs: NDArray[np.int32]) -> NDArray[np.float64]:
    return np.hstack([values, _compute_soft_signs(values[:, pairs]).prod(axis=2) * 2])


def _compute_soft_signs(values: NDArray[Any]) -> NDArray[Any]:
    """A product of the values themselves would be near 0 for most rows, and large for a few."""
    signs: NDArray[Any] = np.tanh(4 * values)
    return signs


def _preselect_features(
    encoder: InputEncoder, matrix: FeatureMatrix, row_indices: NDArray[Any], signals: NDArray[Any]
) -> NDArray[np.intp]:
    """Return the candidate features. Of wide inputs, these are the most correlated."""
    if is_sparse(matrix.values) and not encoder.table:
        rows = matrix.values[row_indices].astype(float)
        norms = np.sqrt(np.bincount(rows.indices, rows.data**2, rows.shape[1]))
        correlations = np.abs(rows.T @ signals).max(axis=1) / np.where(norms > 0, norms, 1)
        return np.sort(np.argsort(-correlations, kind="stable")[: 2 * MAX_INPUTS])
    features: NDArray[np.intp] = np.r_[0:0, *list_dense_spans(encoder)]
    max_count = min(MAX_CANDIDATE_FEATURES, MAX_CANDIDATE_CELLS // len(signals))
    if len(features) <= max_count:
        return features
    correlations = []
    for chunk in np.split(features, range(max_count, len(features), max_count)):
        x = standardize_columns(read_features(matrix, row_indices, chunk))
        correlations.append(np.hypot(x.T @ signals, np.abs(x).T @ signals).max(axis=1))
    order = np.argsort(-np.concatenate(correlations), kind="stable")
    return features[np.sort(order[:max_count])]


def _encode_numbers(
    source: int, column: NDArray[np.float64], signals: NDArray[np.float64], folds: NDArray[np.intp]
) -> Iterator[_Candidate]:
    """Yield the standardized column, then the mean signal by bin if it differs between bins."""
    ordered = np.sort(column)
    indices = np.linspace(0.005, 0.995, KNOT_COUNT) * len(column)
    knots, counts = np.unique(ordered[indices.astype(int)], return_counts=True)
    # The sum of the rank and the value resolves both the dense ranges and the tails.
    ranks = (np.cumsum(counts) - counts / 2) / KNOT_COUNT
    levels = ranks + (knots / 2 - knots[0] / 2) / (knots[-1] / 2 - knots[0] / 2 or 1)
    values = np.interp(column, knots, levels)
    mean, std = values.mean(), values.std() if len(knots) > 1 else 1
    yield _Candidate(source, knots, (levels - mean) / std, (values - mean) / std)

    bin_count = min(len(column) // MIN_ROWS_PER_BIN, MAX_BINS)
    edges = np.unique(ordered[np.arange(1, bin_count) * len(column) // bin_count])
    if len(edges) <= INDICATORS_PER_COLUMN:
        return
    bins = np.searchsorted(edges, column, "right")
    knots = np.column_stack([np.nextafter(edges, -np.inf), edges]).ravel()  # a step at each edge
    for signal in signals.T:
        if _score_dependence(bins, signal) > MIN_Z_SCORE:
            levels, values = _average_by_bin(bins, len(edges) + 1, signal, folds)
            yield _Candidate(source, knots, levels.repeat(2)[1:-1], values)


def _encode_categories(
    source: int,
    column: NDArray[np.float64],
    category_count: int,
    signals: NDArray[np.float64],
    folds: NDArray[np.intp],
) -> Iterator[_Candidate]:
    """Yield indicators of the most frequent categories, and each category's mean signal."""
    for code in range(min(category_count - 1, INDICATORS_PER_COLUMN)):
        values = 2.0 * (column == code)
        levels = np.array([0, 2, 0]) - values.mean()
        yield _Candidate(source, code + np.arange(-1.0, 2), levels, values - values.mean())
    if category_count > INDICATORS_PER_COLUMN + 1:
        knots = np.arange(-1.0, category_count)  # an unseen category has the code -1
        bins = column.astype(np.intp) + 1
        for signal in signals.T:
            yield _Candidate(source, knots, *_average_by_bin(bins, len(knots), signal, folds))


def _average_by_bin(
    bins: NDArray[np.intp], bin_count: int, signal: NDArray[np.float64], folds: NDArray[np.intp]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return a level for each bin, and each row's out-of-fold level."""
    shape, cells = (folds.max() + 1, bin_count), folds * bin_count + bins
    counts = np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)
    sums = np.bincount(cells, signal, counts.size).reshape(shape)
    levels = 2 * (sums.sum(axis=0) - sums) / (counts.sum(axis=0) - counts + PRIOR_ROWS)
    return levels.mean(axis=0), levels.take(cells)


def _select_candidates(
    candidates: list[_Candidate], signals: NDArray[np.float64]
) -> tuple[list[_Candidate], NDArray[np.int32]]:
    """Return at most `MAX_INPUTS` candidates, and the pairs among them that interact."""
    values = np.array([each.values for each in candidates])
    pairs = _find_pairs(values, signals)
    scores = np.array(
        [
            max(_score_dependence(bins, signal) for signal in signals.T)
            for bins in np.searchsorted(TEST_BIN_EDGES, values)
        ]
    )
    scores[pairs.ravel()] = np.inf
    is_significant = scores > MIN_Z_SCORE
    selected = np.arange(len(candidates))
    if len(candidates) > MAX_INPUTS:  # the best of many insignificant ones would overfit
        count = np.clip(is_significant.sum(), 1, MAX_INPUTS)
        selected = np.sort(np.argsort(-scores, kind="stable")[:count])
    scales = np.where(is_significant, 1, INSIGNIFICANT_INPUT_SCALE)
    return [
        candidates[index]._replace(
            levels=candidates[index].levels * scales[index], values=values[index] * scales[index]
        )
        for index in selected
    ], np.searchsorted(selected, pairs).astype(np.int32)


def _find_pairs(values: NDArray[np.float64], signals: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the (pairs, 2) rows of `values` whose product correlates with a signal."""
    x = _compute_soft_signs(values.astype(np.float32))
    norms = np.sqrt((x * x) @ (x * x).T) + 1e-6
    z_scores = np.max([abs((x * signal) @ x.T) for signal in signals.T.astype(x.dtype)], 0) / norms
    z_scores = np.triu(z_scores, 1).ravel()
    threshold = np.sqrt(2 * np.log(z_scores.size)) + 1  # above the maximum of pure noise
    best = np.argsort(-z_scores, kind="stable")[:MAX_PAIRS]
    significant: NDArray[np.intp] = best[z_scores[best] > threshold]
    return np.column_stack(divmod(significant, len(x)))


def _score_dependence(bins: NDArray[np.intp], signal: NDArray[np.float64]) -> float:
    """Return a z-score of the differences between the means of a standardized `signal` by bin."""
    counts = np.bincount(bins)
    chi_square = (np.bincount(bins, signal) ** 2 / np.maximum(counts, 1)).sum()
    degrees = max(int(np.count_nonzero(counts)) - 1, 1)
    return float(np.sqrt(2 * chi_square) - np.sqrt(2 * degrees - 1))  # Fisher's approximation
