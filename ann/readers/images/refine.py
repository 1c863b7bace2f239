"""Recover what illumination correction and one threshold lose: thick, faint and blurred strokes."""

import numpy as np
from PIL import Image
from scipy import ndimage

from ann.data.image_stats import estimate_stroke_width
from ann.readers.images.binarize import (
    EIGHT_CONNECTIVITY,
    MIN_CONTRAST,
    Foreground,
    Grayscale,
    Mask,
    estimate_foreground,
    extract_stroke_mask,
    get_border,
    smooth_pixels,
    upscale_small_image,
)

# Contrasts are fractions of the strokes' contrast.
MAX_FLAT_CONTRAST, MIN_FAINT_CONTRAST, MAX_VALLEY_CONTRAST = 0.08, 0.1, 0.8
MIN_PAGE_RECTANGULARITY, MIN_BLANK_RECTANGULARITY = 0.88, 0.75  # an ellipse has 0.79
# Writing is thin relative to the blank regions of its page, and its area is many squared radii.
MAX_WRITING_WIDTH, MIN_WRITING_AREA = 0.3, 20
MIN_BACKGROUND_FRACTION = 0.1
MIN_THICK_STROKE, MAX_FAINT_EXTENT = 0.15, 2.5  # of the height of the tallest component


def extract_refined_mask(image: Image.Image) -> Mask:
    foreground = _estimate_flat_foreground(image) or estimate_foreground(image)
    mask = extract_stroke_mask(foreground)
    if not mask.any():
        return mask
    stroke_width = float(estimate_stroke_width(mask.astype(np.float32)))
    boxes = ndimage.find_objects(ndimage.label(mask, EIGHT_CONNECTIVITY)[0])
    height = max(rows.stop - rows.start for rows, _ in boxes)
    mask = mask | _detect_faint_strokes(foreground.contrast, mask, stroke_width, height)
    if stroke_width > MIN_THICK_STROKE * height:
        mask &= ~_detect_valleys(foreground.contrast, stroke_width)
    return mask


def _estimate_flat_foreground(image: Image.Image) -> Foreground | None:
    """Return the difference from a uniform background, or None if the background varies.

    Unlike `estimate_foreground`, this cannot mistake a thick stroke for a shadow.
    """
    channels = [smooth_pixels(channel) for channel in upscale_small_image(image).split()]
    contrast = np.maximum.reduce([abs(each - np.median(get_border(each))) for each in channels])
    peak = float(contrast.max())
    if peak < 2 * MIN_CONTRAST or np.quantile(get_border(contrast), 0.9) > MAX_FLAT_CONTRAST * peak:
        return None
    is_strong = contrast > 0.4 * peak
    is_near = ndimage.maximum_filter(is_strong, max(contrast.shape) // 8)
    background = np.concatenate([contrast[~is_near], np.sort(get_border(contrast))[:1]])
    if np.quantile(background, 0.95) > MAX_FLAT_CONTRAST * peak or _is_page(is_strong):
        return None
    return Foreground(contrast, noise=float(np.median(get_border(contrast))))


def _is_page(mask: Mask) -> bool:
    """Return whether the largest component is a sheet on a uniform surface, and not a symbol."""
    labels, _ = ndimage.label(mask, EIGHT_CONNECTIVITY)
    label = np.bincount(labels[mask]).argmax()
    box = ndimage.find_objects(labels)[label - 1]
    component = labels[box] == label
    filled = ndimage.binary_fill_holes(component)
    holes = filled & ~mask[box]
    solid_radius, hole_radius = (
        ndimage.distance_transform_edt(np.pad(region, 1)).max() for region in (component, holes)
    )
    if hole_radius > MAX_WRITING_WIDTH * solid_radius:  # the loop of a thick symbol
        return False
    if holes.sum() > MIN_WRITING_AREA * hole_radius**2:
        return True
    height, width = (indices.std() for indices in np.nonzero(filled))
    is_bar = width < 0.55 * height and filled.sum() < 0.3 * mask.size  # such as a thick 1
    min_rectangularity = MIN_PAGE_RECTANGULARITY if holes.any() else MIN_BLANK_RECTANGULARITY
    return not is_bar and _measure_rectangularity(filled) > min_rectangularity


def _measure_rectangularity(mask: Mask) -> float:
    """Return the fraction of its smallest enclosing rectangle, at any angle, that `mask` fills."""
    edge = np.argwhere(mask & ~ndimage.binary_erosion(mask))
    angles = np.radians(np.arange(0, 180, 2))
    extents = np.ptp(edge @ [np.cos(angles), np.sin(angles)], axis=0) + 1
    return float(mask.sum() / np.multiply(*np.split(extents, 2)).min())


def _detect_faint_strokes(
    contrast: Grayscale, mask: Mask, stroke_width: float, height: int
) -> Mask:
    """Mask the hairlines and light pen strokes that continue a symbol of `mask`."""
    is_far = ~ndimage.maximum_filter(mask, height)
    if is_far.mean() < MIN_BACKGROUND_FRACTION:
        return np.zeros_like(mask)
    # They must be darker than the noise, grid or folds of the page.
    texture = np.quantile(contrast[is_far], 0.998)
    threshold = max(MIN_FAINT_CONTRAST * np.quantile(contrast[mask], 0.8), 1.5 * texture)
    labels, _ = ndimage.label(contrast > threshold, EIGHT_CONNECTIVITY)
    boxes, faint = ndimage.find_objects(labels), np.zeros_like(mask)
    for label in np.setdiff1d(labels[mask], [0]):
        region = contrast[box := boxes[label - 1]]
        if max(region.shape) < MAX_FAINT_EXTENT * height:
            # An opening removes ridges, and preserves the blurred edge of a strong stroke.
            base = ndimage.grey_opening(region, round(stroke_width) + 5, mode="constant")
            is_ridge = (base < 0.5 * region) & (region > 0.6 * ndimage.maximum_filter(region, 5))
            faint[box] |= (labels[box] == label) & is_ridge
    return faint


def _detect_valleys(contrast: Grayscale, stroke_width: float) -> Mask:
    """Mask the lighter pixels between strokes, such as a loop that blur has almost filled."""
    return np.asarray(
        contrast < MAX_VALLEY_CONTRAST * ndimage.grey_closing(contrast, round(stroke_width))
    )
