"""Segment a stroke mask by the model's confidence in each candidate cut and merge.

A segmentation has a cost for each symbol that rises as its confidence falls, plus shape priors.
"""

import math
from itertools import combinations, product

import numpy as np
from scipy import ndimage

from ann.readers.images.binarize import EIGHT_CONNECTIVITY, Mask
from ann.readers.images.segment import (
    MIN_RELATIVE_HEIGHT,
    Symbol,
    compute_min_area,
    find_components,
    get_median_height,
    get_min_height,
    is_solid_blob,
    merge_fragments,
    merge_symbols,
    sort_in_reading_order,
)
from ann.readers.images.views import SymbolClassifier

# Lengths are fractions of a symbol's height.
MIN_ASPECT_TO_CUT, MAX_ASPECT_TO_CUT, MAX_PIECE_ASPECT = 0.65, 10, 1.4
MIN_PIECE_HEIGHT, CUT_SPACING = 0.55, 0.13
CUT_SLANTS = (0, 0.3)
MAX_CUT_LENGTH = 0.85
MAX_BREAK_GAP, MAX_MERGE_GAP, MAX_MERGED_ASPECT = 0.15, 0.3, 1.5
MAX_FRAGMENT_HEIGHT, FULL_HEIGHT = 0.6, 0.8

ERROR_WEIGHT = 10  # a symbol costs log(1 + ERROR_WEIGHT * (1 - confidence))
CUT_COST, CUT_LENGTH_COST = 0.3, 0.9
WIDTH_COST, FREE_ASPECT = 0.8, 1.0  # per unit of width / height above FREE_ASPECT
NARROW_BONUS, PAIR_ASPECT = 2.5, 1.35  # for no cut, per unit of width / height below PAIR_ASPECT
MERGE_GAP_COST = 5.0  # per unit of the gap that a merge spans
FRAGMENT_COST = 3.0  # per unit of height below FULL_HEIGHT

MIN_SMALL_CONFIDENCE, MIN_MERGED_CONFIDENCE = 0.9, 0.8
MAX_MERGED_HEIGHT = 1.3  # of the median height, on a page of several digits
MAX_CANDIDATES = 4000  # bounds the time for a page of many marks that are not digits
MAX_AREA_RATIO = 300  # of the median component to the smallest, on a page of mixed sizes


def find_symbols_by_confidence(
    mask: Mask, classifier: SymbolClassifier, name: str
) -> tuple[list[Symbol], list[Symbol]]:
    """Return the symbols in reading order, and the small curved marks that are not read."""
    components = find_components(mask, name, MAX_AREA_RATIO)
    symbols, omitted = _segment_by_size(components, get_min_height(mask), classifier)
    return sort_in_reading_order(symbols, mixed_sizes=True), omitted


def _segment_by_size(
    components: list[Symbol], min_height: float, classifier: SymbolClassifier
) -> tuple[list[Symbol], list[Symbol]]:
    """Extract lines of small writing first, or they would merge into the large as fragments."""
    max_height = max((component.height for component in components), default=0)
    if max_height < min_height / 4:
        return [], []
    small = [c for c in components if c.height < MAX_FRAGMENT_HEIGHT * max_height]
    lines: list[Symbol] = []
    if sum(component.height >= min_height for component in small) > 1:
        runs = _find_runs(_segment_by_size(small, min_height, classifier)[0])
        large = [component for component in components if component not in small]
        for run in runs:
            if run[1:] and _is_writing(run, classifier) and not _are_fragments(run, large):
                lines += run
    components = [c for c in components if not any(_overlaps(c, symbol) for symbol in lines)]
    symbols, omitted = _segment_one_size(components, min_height, classifier)
    return lines + symbols, omitted


def _segment_one_size(
    components: list[Symbol], min_height: float, classifier: SymbolClassifier
) -> tuple[list[Symbol], list[Symbol]]:
    areas = np.array([component.mask.sum() for component in components])
    min_area = compute_min_area(areas)
    components = [c for c, area in zip(components, areas, strict=True) if area > min_area]
    stroke_width = merge_symbols(components).stroke_width
    symbols = _merge_neighbours(merge_fragments(components, stroke_width), classifier)
    min_large_height = MIN_RELATIVE_HEIGHT * get_median_height(symbols)
    selected, omitted = [], []
    for symbol in symbols:
        is_rule = symbol.width > MAX_ASPECT_TO_CUT * symbol.height
        if symbol.height < min_height or is_rule or is_solid_blob(symbol):
            continue
        if symbol.height >= min_large_height:
            selected += _split_symbol(symbol, classifier)
        elif symbol.height > min_large_height / 2 and _is_writing([symbol], classifier):
            selected.append(symbol)
        elif _has_curve(symbol):
            omitted.append(symbol)
    return selected, omitted


def _are_fragments(run: list[Symbol], components: list[Symbol]) -> bool:
    """Return whether a short `run` may be the parts of broken strokes, rather than a line."""
    if len(run) > 3:
        return False
    if len(run) == 2 and not all(map(_has_curve, run)):
        return True
    return any(
        _measure_gap(symbol, component) < MAX_BREAK_GAP * component.height
        for symbol, component in product(run, components)
        if abs(component.centre_y - symbol.centre_y) < component.height
        and abs(component.left - symbol.left) < 2 * component.height
    )


def _overlaps(component: Symbol, symbol: Symbol) -> bool:
    """Return whether the two share a foreground pixel."""
    top, left = max(component.top, symbol.top), max(component.left, symbol.left)
    bottom, right = map(min, component.box[2:], symbol.box[2:])
    if top >= bottom or left >= right:
        return False
    first, second = (
        each.mask[top - each.top : bottom - each.top, left - each.left : right - each.left]
        for each in (component, symbol)
    )
    return bool((first & second).any())


def _compute_costs(symbols: list[Symbol], classifier: SymbolClassifier) -> list[float]:
    confidences = classifier.compute_confidences(symbols)
    return [
        math.log1p(ERROR_WEIGHT * (1 - confidence))
        + WIDTH_COST * max(0, symbol.width / symbol.height - FREE_ASPECT)
        for symbol, confidence in zip(symbols, confidences, strict=True)
    ]


def _has_curve(symbol: Symbol) -> bool:
    """Return whether the symbol is more than a speck or a straight line."""
    path_length = symbol.mask.sum() / symbol.stroke_width
    is_bent = path_length > 1.25 * math.hypot(symbol.height, symbol.width)
    return bool(is_bent and symbol.height > 4 * symbol.stroke_width)


def _merge_neighbours(symbols: list[Symbol], classifier: SymbolClassifier) -> list[Symbol]:
    """Merge the pairs that cost less as one symbol, best first, until none does."""
    rejected: set[tuple[Symbol, Symbol]] = set()
    has_context = sum(map(_has_curve, symbols)) >= 3
    max_height = MAX_MERGED_HEIGHT * get_median_height(symbols) if has_context else math.inf
    while True:
        merges = []
        for pair in _find_close_pairs(symbols, max_height):
            if pair not in rejected and classifier.symbol_count < MAX_CANDIDATES:
                merged = merge_symbols(list(pair))
                if (gain := _compute_merge_gain(*pair, merged, classifier)) > 0:
                    merges.append((gain, pair, merged))
                else:
                    rejected.add(pair)
        if not merges:
            return symbols
        for _, pair, merged in sorted(merges, key=lambda merge: -merge[0]):
            if all(symbol in symbols for symbol in pair):
                symbols = [*(symbol for symbol in symbols if symbol not in pair), merged]


def _find_close_pairs(symbols: list[Symbol], max_height: float) -> list[tuple[Symbol, Symbol]]:
    boxes, pairs = np.array([symbol.box for symbol in symbols]), []
    for index, box in enumerate(boxes):
        others = boxes[index + 1 :]
        low, high = np.minimum(others, box), np.maximum(others, box)
        gap = np.hypot(*(high[:, :2] - low[:, 2:]).clip(0).T)
        height, width = (high[:, 2:] - low[:, :2]).T
        is_close = (gap < MAX_MERGE_GAP * height) & (width < MAX_MERGED_ASPECT * height)
        heights = others[:, 2] - others[:, 0], box[2] - box[0]
        are_two_rows = (height > np.add(*heights)) & (np.minimum(*heights) > 0.7 * width)
        is_close &= ~are_two_rows & (height <= np.maximum(max_height, np.maximum(*heights)))
        pairs += [(symbols[index], symbols[index + 1 + i]) for i in np.flatnonzero(is_close)]
    return pairs


def _compute_merge_gain(
    first: Symbol, second: Symbol, merged: Symbol, classifier: SymbolClassifier
) -> float:
    gain = -MERGE_GAP_COST * _measure_gap(first, second) / merged.height
    for symbol in (first, second):
        if (height := symbol.height / merged.height) > MIN_RELATIVE_HEIGHT:  # or it is dropped
            gain += _compute_costs([symbol], classifier)[0]
            gain += 0 if _has_curve(symbol) else FRAGMENT_COST * max(0, FULL_HEIGHT - height)
    if gain <= 0 or classifier.compute_confidences([merged])[0] < MIN_MERGED_CONFIDENCE:
        return 0
    return gain - _compute_costs([merged], classifier)[0]


def _measure_gap(first: Symbol, second: Symbol) -> float:
    """Return the shortest distance between the strokes, from a sample of their pixels."""
    first_points, second_points = (
        np.argwhere(symbol.mask)[:: 1 + symbol.mask.sum() // 300] + np.array(symbol.box[:2])
        for symbol in (first, second)
    )
    return float(np.hypot(*(first_points[:, None] - second_points).T).min())


def _split_symbol(symbol: Symbol, classifier: SymbolClassifier) -> list[Symbol]:
    """Return the cheapest sequence of pieces, which may be the whole `symbol`."""
    if symbol.width < MIN_ASPECT_TO_CUT * symbol.height or classifier.symbol_count > MAX_CANDIDATES:
        return [symbol]
    bonus = NARROW_BONUS * max(0, PAIR_ASPECT - symbol.width / symbol.height)
    candidates = [(_compute_costs([symbol], classifier)[0] - bonus, [symbol])]
    if candidates[0][0] > CUT_COST:
        candidates += [_find_best_cuts(symbol, slant, classifier) for slant in CUT_SLANTS]
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _find_best_cuts(
    symbol: Symbol, slant: float, classifier: SymbolClassifier
) -> tuple[float, list[Symbol]]:
    """Return the cost and the pieces of the shortest path through parallel cuts."""
    rows, columns = np.nonzero(symbol.mask)
    offsets = np.round(columns + slant * rows).astype(int)
    offsets -= offsets.min()
    profile = _measure_cut_lengths(offsets, rows) / symbol.height
    cuts = [0, *_propose_cuts(profile, max(1, round(CUT_SPACING * symbol.height))), len(profile)]
    pieces = {}
    for start, stop in combinations(cuts, 2):
        if stop - start <= MAX_PIECE_ASPECT * symbol.height:
            is_inside = (offsets >= start) & (offsets < stop)
            piece = _make_piece(rows[is_inside] + symbol.top, columns[is_inside] + symbol.left)
            if piece and piece.height >= MIN_PIECE_HEIGHT * symbol.height:
                pieces[start, stop] = piece
    paths: dict[int, tuple[float, list[Symbol]]] = {0: (0.0, [])}
    costs = _compute_costs(list(pieces.values()), classifier)
    for ((start, stop), piece), cost in zip(pieces.items(), costs, strict=True):  # ordered by start
        if start in paths:
            cost += paths[start][0] + FRAGMENT_COST * max(
                0, FULL_HEIGHT - piece.height / symbol.height
            )
            cost += CUT_COST + CUT_LENGTH_COST * profile[start] if start else 0
            if stop not in paths or cost < paths[stop][0]:
                paths[stop] = cost, [*paths[start][1], piece]
    return paths.get(len(profile), (math.inf, []))


def _measure_cut_lengths(offsets: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the span of the foreground at each offset. It is short where two symbols touch."""
    tops, bottoms = np.full(offsets.max() + 1, rows.max() + 1), np.zeros(offsets.max() + 1)
    np.minimum.at(tops, offsets, rows)
    np.maximum.at(bottoms, offsets, rows + 1)
    return np.asarray((bottoms - tops).clip(0))


def _propose_cuts(profile: np.ndarray, spacing: int) -> list[int]:
    """Return offsets at least `spacing` apart, choosing the shortest cuts first."""
    smoothed = ndimage.uniform_filter1d(profile, 1 + spacing // 3)
    is_free, cuts = np.ones(len(profile), bool), []
    is_free[: 1 + spacing // 2] = is_free[-1 - spacing // 2 :] = False
    for offset in np.argsort(smoothed, kind="stable").tolist():
        if is_free[offset] and smoothed[offset] < MAX_CUT_LENGTH:
            cuts.append(offset)
            is_free[max(0, offset - spacing) : offset + spacing + 1] = False
    return sorted(cuts)


def _make_piece(rows: np.ndarray, columns: np.ndarray) -> Symbol | None:
    """Return the symbol of these pixels, without the slivers that a cut leaves of its neighbour."""
    if not len(rows):
        return None
    top, left = rows.min(), columns.min()
    mask = np.zeros((rows.max() - top + 1, columns.max() - left + 1), bool)
    mask[rows - top, columns - left] = True
    labels, _ = ndimage.label(mask, EIGHT_CONNECTIVITY)
    areas = np.bincount(labels[mask])
    mask = (areas > areas.max() / 8)[labels]
    [box] = ndimage.find_objects(mask.astype(np.int8))
    return Symbol(int(top + box[0].start), int(left + box[1].start), mask[box])


def _find_runs(symbols: list[Symbol]) -> list[list[Symbol]]:
    """Group the symbols into sequences of adjacent ones with similar heights."""
    runs: list[list[Symbol]] = []
    for symbol in sort_in_reading_order(symbols, mixed_sizes=True):
        if runs and _continues_run(runs[-1][-1], symbol):
            runs[-1].append(symbol)
        else:
            runs.append([symbol])
    return runs


def _is_writing(run: list[Symbol], classifier: SymbolClassifier) -> bool:
    """A stray straight mark is a confident 1, so a third of the run must have curves."""
    confidence = np.median(classifier.compute_confidences(run))
    return bool(confidence >= MIN_SMALL_CONFIDENCE and 3 * sum(map(_has_curve, run)) >= len(run))


def _continues_run(previous: Symbol, symbol: Symbol) -> bool:
    low, high = sorted([previous.height, symbol.height])
    is_level = abs(previous.centre_y - symbol.centre_y) < 0.7 * high
    return is_level and low > 0.55 * high and symbol.left - previous.box[3] < 4 * high
