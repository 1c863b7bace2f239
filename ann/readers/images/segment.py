"""Segment a stroke mask into symbols, and render each like a training image."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import ndimage

from ann.data.image_stats import estimate_stroke_width
from ann.data.schema import StrokeStats
from ann.readers.images.binarize import EIGHT_CONNECTIVITY, Grayscale, Mask, resize_array
from ann.utils.errors import InputError

MAX_COMPONENTS, MAX_AREA_RATIO = 3000, 60
MIN_SYMBOL_HEIGHT, MIN_COMPONENT_AREA = 8, 12  # in pixels
MIN_RELATIVE_HEIGHT = 0.4  # of the median height

WORKING_SIZE = 120  # the longer side, in pixels, at which stroke width is adjusted


@dataclass(eq=False)
class Symbol:
    top: int
    left: int
    mask: Mask

    @property
    def height(self) -> int:
        return len(self.mask)

    @property
    def width(self) -> int:
        return int(self.mask.shape[1])

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.top, self.left, self.top + self.height, self.left + self.width

    @property
    def centre_y(self) -> float:
        return self.top + self.height / 2

    @cached_property
    def stroke_width(self) -> float:
        return float(estimate_stroke_width(self.mask.astype(np.float32)))


def find_symbols(mask: Mask, single_symbol: bool, name: str) -> list[Symbol]:
    """Return the symbols in reading order. With `single_symbol`, merge them into one."""
    if not (components := find_components(mask, name)):
        return []
    symbols = merge_fragments(components, float(estimate_stroke_width(mask.astype(np.float32))))
    if single_symbol:
        max_area = max(symbol.mask.sum() for symbol in symbols)
        return [merge_symbols([symbol for symbol in symbols if symbol.mask.sum() > max_area / 15])]
    min_height = max(MIN_RELATIVE_HEIGHT * get_median_height(symbols), get_min_height(mask))
    symbols = [s for s in symbols if s.height >= min_height and not is_solid_blob(s)]
    return sort_in_reading_order(_split_touching(symbols)) if symbols else []


def get_min_height(page_mask: Mask) -> float:
    return max(MIN_SYMBOL_HEIGHT, max(page_mask.shape) / 150)


def find_components(mask: Mask, name: str, max_area_ratio: float = MAX_AREA_RATIO) -> list[Symbol]:
    """Return the connected components, without those `max_area_ratio` times below the median."""
    labels, _ = ndimage.label(mask, EIGHT_CONNECTIVITY)
    areas = np.bincount(labels[mask])
    if not areas.size:
        return []
    is_kept = areas > compute_min_area(areas, max_area_ratio)
    if is_kept.sum() > MAX_COMPONENTS:
        raise InputError(f"{name} has too many regions to be handwriting. Crop it to the digits.")
    return [
        Symbol(box[0].start, box[1].start, labels[box] == label)
        for label, box in enumerate(ndimage.find_objects(labels), start=1)
        if is_kept[label]
    ]


def compute_min_area(areas: np.ndarray, max_area_ratio: float = MAX_AREA_RATIO) -> float:
    median_area = np.quantile(areas, 0.5, weights=areas, method="inverted_cdf")
    return float(max(median_area / max_area_ratio, MIN_COMPONENT_AREA))


def is_solid_blob(symbol: Symbol) -> bool:
    is_round = 0.6 < symbol.width / symbol.height < 1.6
    return is_round and symbol.stroke_width > 0.4 * symbol.height


def get_median_height(symbols: list[Symbol]) -> float:
    heights, areas = [s.height for s in symbols], [s.mask.sum() for s in symbols]
    return float(np.quantile(heights, 0.5, weights=areas, method="inverted_cdf"))


def merge_symbols(symbols: list[Symbol]) -> Symbol:
    boxes = np.array([symbol.box for symbol in symbols])
    corner = boxes[:, :2].min(axis=0)
    mask = np.zeros(boxes[:, 2:].max(axis=0) - corner, bool)
    for symbol, (top, left, bottom, right) in zip(symbols, boxes - np.tile(corner, 2), strict=True):
        mask[top:bottom, left:right] |= symbol.mask
    return Symbol(int(corner[0]), int(corner[1]), mask)


def merge_fragments(components: list[Symbol], stroke_width: float) -> list[Symbol]:
    """Merge each component, shortest first, into its nearest match, until none has a match."""
    # Among complete symbols, a merge must not produce one much taller than the others.
    median_height = get_median_height(components)
    tall = [component for component in components if component.height > 0.7 * median_height]
    complete_count = sum(_is_curved(component, stroke_width) for component in tall)
    are_dashes = not complete_count and len(components) > 3 and median_height < 4.5 * stroke_width
    if are_dashes and _is_dashed_symbol(components, stroke_width):
        return [merge_symbols(components)]
    max_height = 1.5 * median_height if complete_count >= 3 else np.inf
    previous_count = 0
    while previous_count != len(components):
        previous_count = len(components)
        components = sorted(components, key=lambda component: component.height)
        boxes, unmerged = np.array([component.box for component in components]), []
        median_height = get_median_height(components)
        for index, component in enumerate(components):
            merge_index = _find_merge_index(
                component, boxes[index + 1 :], stroke_width, median_height, max_height
            )
            if merge_index is None:
                unmerged.append(component)
            else:
                merge_index += index + 1
                components[merge_index] = merge_symbols([component, components[merge_index]])
                boxes[merge_index] = components[merge_index].box
        components = unmerged
    return components


def _is_curved(component: Symbol, stroke_width: float) -> bool:
    """Return whether the stroke is much longer than the diagonal, as in most complete symbols."""
    stroke_length = component.mask.sum() / stroke_width
    return bool(stroke_length > 1.5 * np.hypot(component.height, component.width))


def _is_dashed_symbol(components: list[Symbol], stroke_width: float) -> bool:
    """Return whether the components are close enough to be one symbol with gaps in its stroke."""
    merged = merge_symbols(components)
    dilated = ndimage.distance_transform_edt(~merged.mask) <= 1.5 * stroke_width
    return bool(merged.width < 1.3 * merged.height and ndimage.label(dilated)[1] == 1)


def _find_merge_index(
    component: Symbol,
    boxes: np.ndarray,
    stroke_width: float,
    median_height: float,
    max_height: float,
) -> int | None:
    """Return the index of the box of the same symbol (such as the bar of a 5), or None."""
    top, left, bottom, right = component.box
    tops, lefts, bottoms, rights = boxes.T
    x_gap = np.maximum(lefts, left) - np.minimum(rights, right)  # negative for overlap
    y_gap = np.maximum(tops, top) - np.minimum(bottoms, bottom)
    gap = np.hypot(x_gap.clip(0), y_gap.clip(0))
    larger_height = np.maximum(bottoms - tops, component.height)
    height = np.maximum(bottoms, bottom) - np.minimum(tops, top)
    width = np.maximum(rights, right) - np.minimum(lefts, left)

    is_aligned = -x_gap > 0.6 * np.minimum(rights - lefts, component.width)
    is_fragment = np.minimum(bottoms - tops, component.height) < 0.55 * larger_height
    max_gap = np.where(is_fragment, np.where(is_aligned, 0.3, 0.15), 0.08) * larger_height
    is_offset = -y_gap < 0.7 * larger_height  # adjacent symbols overlap in most of their height
    may_merge = is_aligned | is_fragment | (is_offset & (width < 0.9 * height))
    # Two symbols on consecutive lines form a box that is much taller than wide.
    is_tall = (height > 1.8 * median_height) & (height > 2.2 * width)
    are_two_rows = ~is_fragment & is_tall & (gap > stroke_width)
    is_match = may_merge & ~are_two_rows & (height <= np.maximum(max_height, larger_height))
    is_match &= gap <= np.maximum(max_gap, 1.5 * stroke_width)
    is_match &= (width < 1.6 * height) | (height < 0.7 * median_height) | (gap == 0)
    return int(np.where(is_match, gap + x_gap / 1000, np.inf).argmin()) if is_match.any() else None


def _split_touching(symbols: list[Symbol]) -> list[Symbol]:
    """Split each symbol that is too wide at its columns with the fewest foreground pixels."""
    median_aspect = np.median([symbol.width / symbol.height for symbol in symbols])
    max_aspect = np.clip(1.8 * median_aspect, 1.25, 1.8) if len(symbols) > 2 else 1.8
    median_height, separated = get_median_height(symbols), []
    for symbol in symbols:
        aspect = symbol.width / max(symbol.height, median_height)
        symbol_count = max(2, round(aspect / 0.75)) if aspect > max_aspect else 1
        if symbol_count > 12:  # a ruled line
            continue
        column_sums, pitch = symbol.mask.sum(axis=0), symbol.width / symbol_count
        starts = [round((index - 0.3) * pitch) for index in range(1, symbol_count)]
        window = round(0.6 * pitch) + 1
        cuts = [start + int(column_sums[start : start + window].argmin()) for start in starts]
        for left, right in pairwise([0, *cuts, symbol.width]):
            rows = np.flatnonzero(symbol.mask[:, left:right].any(axis=1))
            if len(rows):
                mask = symbol.mask[rows[0] : rows[-1] + 1, left:right]
                separated.append(Symbol(symbol.top + int(rows[0]), symbol.left + left, mask))
    return separated


def sort_in_reading_order(symbols: list[Symbol], mixed_sizes: bool = False) -> list[Symbol]:
    """Assign symbols to lines from left to right, each by its neighbour, so lines may slope.

    With `mixed_sizes`, a tall symbol does not capture the small ones of the next line.
    """

    def compute_offset(first: Symbol, second: Symbol) -> float:
        height = max(first.height, second.height)
        height_excess = 0.3 * abs(first.height - second.height) * mixed_sizes
        return abs(first.centre_y - second.centre_y) / (height - height_excess)

    lines: list[list[Symbol]] = []
    for symbol in sorted(symbols, key=lambda symbol: symbol.left):
        offsets = [compute_offset(line[-1], symbol) for line in lines]
        if offsets and min(offsets) < 0.7:
            lines[int(np.argmin(offsets))].append(symbol)
        else:
            lines.append([symbol])
    lines.sort(key=lambda line: line[0].centre_y)
    return [symbol for line in lines for symbol in line]


def render_symbol(
    mask: Grayscale | Mask, stroke_stats: StrokeStats, shape: tuple[int, ...]
) -> Grayscale:
    """Render the cropped `mask` into an array of `shape`, with foreground 1 and background 0."""
    mask = _set_stroke_width(mask, stroke_stats.stroke / stroke_stats.size)
    foreground = _resize_longer_side(mask, min(stroke_stats.size, *shape))
    canvas = np.zeros(shape, np.float32)
    centre = ndimage.center_of_mass(foreground)
    top, left = (
        int(np.clip(round(side / 2 - coordinate), 0, side - length))
        for side, coordinate, length in zip(shape, centre, foreground.shape, strict=True)
    )
    height, width = foreground.shape
    canvas[top : top + height, left : left + width] = foreground / foreground.max()
    return canvas


def _resize_longer_side(foreground: Grayscale | Mask, size: float) -> Grayscale:
    scale = size / max(foreground.shape)
    height, width = foreground.shape
    return resize_array(foreground, round(height * scale), round(width * scale))


def _set_stroke_width(mask: Grayscale | Mask, fraction: float) -> Mask:
    """Dilate or erode the strokes, so that their width is `fraction` of the symbol size."""
    foreground = _resize_longer_side(mask, WORKING_SIZE)
    # Dilation also enlarges the symbol: (stroke + growth) / (size + growth) = fraction.
    growth = (fraction * WORKING_SIZE - estimate_stroke_width(foreground)) / (1 - fraction)
    mask = np.pad(foreground >= 0.35 * foreground.max(), round(fraction * WORKING_SIZE) + 1)
    if growth > 0:
        mask = ndimage.distance_transform_edt(~mask) <= growth / 2
    else:  # limit the erosion, which would erase the thin parts of a brush stroke
        distance = ndimage.distance_transform_edt(mask)
        mask = distance > min(-growth / 2, distance.max() / 3)
    cropped: Mask = mask[ndimage.find_objects(mask.astype(np.int8))[0]]
    return cropped
