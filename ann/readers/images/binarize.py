"""Separate handwriting from its background, under uneven light and in either polarity."""

from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from ann.data.image_stats import CORNER_INDICES, estimate_stroke_width
from ann.data.schema import MAX_PIXEL_VALUE

type Grayscale = NDArray[np.float32]  # (height, width), from 0 to 1
type Mask = NDArray[np.bool_]

MIN_IMAGE_SIDE = 160  # smaller images are upscaled, so that strokes are several pixels wide
THUMBNAIL_SIDE = 64
MIN_CONTRAST = 0.08  # as a fraction of the background brightness
EIGHT_CONNECTIVITY = np.ones((3, 3), bool)  # diagonal neighbours are connected

MIN_RULED_LINE_COUNT = 3  # long lines that count as ruling without spanning the image


class Foreground(NamedTuple):
    contrast: Grayscale  # each pixel's difference from the background
    noise: float  # standard deviation of the contrast on the background

    @property
    def min_contrast(self) -> float:
        return max(MIN_CONTRAST, 7 * self.noise)


def resize_array(values: NDArray[Any], height: int, width: int) -> Grayscale:
    image = Image.fromarray(values.astype(np.float32, copy=False))
    return np.array(image.resize((max(1, width), max(1, height)), Image.Resampling.BILINEAR))


def upscale_small_image(image: Image.Image) -> Image.Image:
    if (scale := MIN_IMAGE_SIDE / max(image.size)) <= 1:
        return image
    size = round(image.width * scale), round(image.height * scale)
    return image.resize(size, Image.Resampling.BICUBIC)


def estimate_foreground(image: Image.Image) -> Foreground:
    image = upscale_small_image(image)
    grey = smooth_pixels(image.convert("L"))
    is_close_up, is_inverted = _classify_image(grey)
    if is_inverted:
        grey = 1 - grey
    elif image.mode == "RGB":  # yellow differs from white only in its darkest channel
        darkest = np.minimum.reduce([np.asarray(channel) for channel in image.split()])
        grey = (grey + smooth_pixels(darkest)) / 2

    # Morphological closing removes narrow dark features and preserves shadow edges.
    if is_close_up:
        background = _apply_closing(grey, max(grey.shape) // 2, float(np.quantile(grey, 0.8)))
    else:
        window = max(15, min(grey.shape) // 4, min(min(grey.shape), max(grey.shape) // 8))
        background = ndimage.minimum_filter(_apply_closing(grey, window), window // 5)
    max_background = max(float(background.max()), 0.1)
    # Shadow scales the signal but not the noise, so the square root compensates only partly.
    contrast = (background - grey) / np.sqrt(max_background * background.clip(0.01))
    is_surround = _detect_surround(background / max_background, contrast) & (not is_close_up)
    # For Gaussian noise, these quantiles are about one standard deviation apart.
    low_quantile, baseline = np.quantile(contrast[~is_surround][::7], [0.05, 0.25])
    contrast[is_surround] = 0
    baseline = max(baseline, 0)
    return Foreground((contrast - baseline).clip(0), float(baseline - max(low_quantile, 0)))


def _detect_surround(background: Grayscale, contrast: Grayscale) -> Mask:
    """Mask the surface around the page, which is much darker or, unlike a shadow, textured."""
    is_dim = background < 0.7
    if is_dim.any() and not is_dim.all():
        texture = np.median(contrast[is_dim][::7]) - np.median(contrast[~is_dim][::7])
        if texture > MIN_CONTRAST / 2:
            return is_dim
    is_dark: Mask = (background < 0.4) & (background < background.max())
    return is_dark


def smooth_pixels(pixels: Any) -> Grayscale:
    grey = np.asarray(pixels, np.float32) / MAX_PIXEL_VALUE
    return cast(Grayscale, ndimage.gaussian_filter(grey, 0.8))


def _apply_closing(grey: Grayscale, window: int, pad_value: float | None = None) -> Grayscale:
    """Apply greyscale closing, padding with `pad_value` or by default with the edge values."""
    margin = window // 2 + 1
    if pad_value is None:
        padded = np.pad(grey, margin, mode="edge")
    else:
        padded = np.pad(grey, margin, constant_values=pad_value)
    return cast(Grayscale, ndimage.grey_closing(padded, window)[margin:-margin, margin:-margin])


def _downscale(grey: Grayscale, max_side: int) -> Grayscale:
    scale = min(1.0, max_side / max(grey.shape))
    return resize_array(grey, round(grey.shape[0] * scale), round(grey.shape[1] * scale))


def _classify_image(grey: Grayscale) -> tuple[bool, bool]:
    """Return whether one symbol fills the image, and whether it is light on dark."""
    thumbnail = _downscale(grey, THUMBNAIL_SIDE)
    is_bright = thumbnail > np.mean(np.quantile(thumbnail, [0.03, 0.97]))
    is_inverted = bool(get_border(is_bright).mean() + is_bright[CORNER_INDICES].mean() < 0.75)
    if _is_one_large_symbol(is_bright == is_inverted):
        return True, is_inverted
    height, width = thumbnail.shape
    centre = thumbnail[height // 4 : height - height // 4, width // 4 : width - width // 4]
    if np.median(centre) > np.median(get_border(thumbnail)) + 0.2:  # a page on a darker surface
        return False, False
    grey = _downscale(grey, 500)
    return False, _score_dark_strokes(1 - grey) > 1.5 * _score_dark_strokes(grey)


def get_border(values: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def _is_one_large_symbol(mask: Mask) -> bool:
    """Distinguish a symbol from a shadow, a page or its surround, which are thick or framing."""
    labels, component_count = ndimage.label(mask, EIGHT_CONNECTIVITY)
    if not 0 < component_count <= 3:
        return False
    height, width = (np.ptp(indices) + 1 for indices in np.nonzero(labels))
    max_thickness = 2 * ndimage.distance_transform_edt(mask).max()
    hole_count = ndimage.label(~np.pad(mask, 1))[1] - 1
    is_framed = mask[CORNER_INDICES].all()
    is_large = height > 0.6 * max(mask.shape) and height > 0.7 * width
    return bool(is_large and max_thickness < 0.4 * height and hole_count <= 3 and not is_framed)


def _score_dark_strokes(grey: Grayscale) -> float:
    """Score the narrow features that are darker than the local median and outside dark regions."""
    window = max(grey.shape) // 10
    below_closing = ndimage.minimum_filter(_apply_closing(grey, window), window) - grey
    coarse = ndimage.median_filter(_downscale(grey, 70), 13, mode="nearest")
    below_median = resize_array(coarse, *grey.shape) - grey
    return float(np.sum(np.minimum(below_closing, below_median).clip(0) ** 3))


def threshold_foreground(foreground: Foreground) -> Mask:
    """Apply a hysteresis threshold: keep strong pixels, and weak ones connected to them."""
    contrast, min_contrast = foreground.contrast, foreground.min_contrast
    contrasts = np.sort(contrast[contrast > min_contrast])
    if not contrasts.size:
        return np.zeros(contrast.shape, bool)
    # Faint ruled lines can have more pixels than the strokes, so weight by contrast.
    weights = np.cumsum(contrasts.astype(np.float64) ** 3)
    stroke_contrast = float(contrasts[np.searchsorted(weights, 0.7 * weights[-1])])
    is_weak = contrast > max(0.33 * stroke_contrast, 0.6 * min_contrast)
    is_strong = contrast > max(0.55 * stroke_contrast, min_contrast)
    labels, component_count = ndimage.label(is_weak, EIGHT_CONNECTIVITY)
    is_kept = np.zeros(component_count + 1, bool)
    is_kept[labels[is_strong]] = True
    return cast(Mask, is_kept[labels])


def threshold_flat_background(image: Image.Image, shape: tuple[int, ...]) -> Mask | None:
    """Threshold the difference from a uniform border, or return None if it is not uniform.

    Unlike `estimate_foreground`, this cannot mistake a very thick stroke for a shadow.
    """
    grey = np.asarray(image.convert("L"), np.float32) / MAX_PIXEL_VALUE
    difference = np.abs(grey - np.median(get_border(grey)))
    peak = float(difference.max())
    if peak < 2 * MIN_CONTRAST or np.quantile(get_border(difference), 0.9) > 0.15 * peak:
        return None
    return resize_array(difference, *shape) > 0.5 * peak


def extract_stroke_mask(foreground: Foreground) -> Mask:
    """Return the thresholded strokes, without ruled lines and border artifacts."""
    mask = threshold_foreground(foreground)
    if not mask.any():
        return mask
    stroke_width = float(estimate_stroke_width(mask.astype(np.float32)))
    artifacts = np.zeros_like(mask)
    # A faint line is continuous only at a low threshold, and a dark one thin only at a high one.
    contrast = foreground.contrast
    for candidate in (mask, contrast > max(foreground.min_contrast, float(contrast.max() / 6))):
        artifacts |= _detect_ruled_lines(candidate, stroke_width)
        artifacts |= _detect_ruled_lines(candidate.T, stroke_width).T
    artifacts |= _detect_border_artifacts(mask & ~artifacts)
    if not artifacts.any():
        return mask
    # Artifacts darker than the strokes raise the threshold, so threshold again without them.
    is_excluded = ndimage.maximum_filter(artifacts, 7) & (artifacts | ~mask)
    mask = threshold_foreground(Foreground(np.where(is_excluded, 0, contrast), foreground.noise))
    return mask & ~_detect_border_artifacts(mask)


def _detect_ruled_lines(mask: Mask, stroke_width: float) -> Mask:
    """Mask the near-horizontal lines, except where a stroke crosses them."""
    width = mask.shape[1]
    min_length = max(width // 14, round(6 * stroke_width))
    tolerance = 2 * max(1, min_length // 24) + 1  # for a tilt of about five degrees
    horizontal = ndimage.grey_opening(ndimage.maximum_filter(mask, (tolerance, 3)), (1, min_length))
    labels, _ = ndimage.label(horizontal, EIGHT_CONNECTIVITY)
    thin, long, spanning = [], [], []
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        length = box[1].stop - box[1].start
        if length < width / 4:
            continue
        thickness = np.median((mask[box] & (labels[box] == label)).sum(axis=0))
        if length >= 0.95 * width and length > 30 * thickness:
            spanning.append(label)
        if length > 60 * thickness:
            thin.append(label)
            long += [label] * (length > width / 2)
    is_ruled = len(long) >= MIN_RULED_LINE_COUNT or len(spanning) > 1
    line_labels = {*spanning, *thin} if is_ruled else {*spanning}
    if not line_labels:
        return np.zeros_like(mask)
    lines = np.isin(labels, list(line_labels)) & mask
    thickness = float(estimate_stroke_width(lines.astype(np.float32)))
    strokes = ndimage.grey_opening(mask, (round(1.4 * thickness) + 2, 1))
    return cast(Mask, lines & ~strokes)


def _detect_border_artifacts(mask: Mask) -> Mask:
    """Mask the components along the image border, if there is also a symbol in the interior."""
    labels, component_count = ndimage.label(mask, EIGHT_CONNECTIVITY)
    rows, columns = np.nonzero(mask)
    if not component_count:
        return mask
    height, width = mask.shape
    border_distance = np.minimum.reduce([rows, columns, height - 1 - rows, width - 1 - columns])
    pixel_labels = labels[rows, columns]
    areas = np.bincount(pixel_labels)
    touches_border = np.bincount(pixel_labels, border_distance <= 1) > 0
    near_border_areas = np.bincount(pixel_labels, border_distance < min(height, width) / 10)
    follows_border = touches_border & (near_border_areas > 0.75 * areas)
    heights = np.array([0, *(box[0].stop - box[0].start for box in ndimage.find_objects(labels))])
    # A tightly cropped digit also follows the border, but then the interior is empty.
    is_interior = ~touches_border & (heights > max(8, height / 40)) & (areas > areas.max() / 100)
    return cast(Mask, (follows_border & is_interior.any())[labels])
