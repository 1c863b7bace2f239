"""Read an image, a directory of images, or a directory with one subdirectory per class."""

import logging
import re
import unicodedata
import warnings
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ann.data.dataset import Dataset, Samples
from ann.data.image_stats import estimate_stroke_width, rescale_pixels
from ann.data.memory import MAX_PIXELS, check_byte_count
from ann.data.schema import MAX_PIXEL_VALUE, MNIST_STATS, ImageStats, InputSchema
from ann.readers.files import find_files, list_directory, read_first_bytes, wrap_read_errors
from ann.readers.formats import IMAGE_SUFFIXES, get_format_by_suffix, reject_unsupported_format
from ann.readers.images.normalize import (
    convert_image_to_rows,
    make_blank_error,
    require_image_stats,
)
from ann.readers.images.pixels import orient_images
from ann.readers.multi_file import detect_split, group_by_split, read_splits
from ann.readers.options import ReadOptions
from ann.utils.errors import InputError
from ann.utils.formatting import format_count, format_list, format_shape

log = logging.getLogger("ann")

MAX_UNSCALED_PIXELS = 64 * 64  # larger images are resized for training
SCALED_SIDE = 32
SAMPLE_IMAGE_COUNT = 12
MAX_CLASS_DEPTH = 2  # subdirectory levels searched below a class directory

type LabelsByPath = dict[Path, str | None]

MAX_IMAGE_SIDE = 2000  # enough for a page of small writing
HEIC_INSTALL = 'pillow-heif. In the clone: pip install ".[heic]"'
# Some of Pillow's other formats run external programs.
PILLOW_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "PPM", "WEBP", "AVIF"]
if find_spec("pillow_heif"):
    import_module("pillow_heif").register_heif_opener()
    PILLOW_FORMATS.append("HEIF")


def read(path: Path, options: ReadOptions) -> Dataset:
    return _read_images(path, {path: None}, options)


def read_directory(directory: Path, options: ReadOptions) -> Dataset | None:
    entries = list_directory(directory)
    unlabelled = _find_images(directory, 0)
    groups = {path.name: _find_images(path) for path in entries if path.is_dir()}
    groups = {name: paths for name, paths in groups.items() if paths}
    splits = group_by_split(name for name in groups if detect_split(name))
    if len(splits) > 1 and sum(map(len, splits.values())) == len(splits):
        split_directories = {split: directory / names[0] for split, names in splits.items()}
        if any(path.is_dir() for path in list_directory(next(iter(split_directories.values())))):
            return read_splits(directory, split_directories, _read_split, options)
    if len(groups) > 1 and sum(map(len, groups.values())) > len(unlabelled):
        if unlabelled:
            log.info("Skipped %s with no class directory.", format_count(len(unlabelled), "image"))
        labels: LabelsByPath = {path: name for name, paths in groups.items() for path in paths}
        return _read_images(directory, labels, options)
    if 2 * len(unlabelled) > sum(bool(get_format_by_suffix(path)) for path in entries):
        return _read_images(directory, dict.fromkeys(unlabelled), options)
    return None


def convert_image_to_samples(image: Image.Image, expected: InputSchema) -> Samples:
    image_stats = require_image_stats("The input", expected)
    image = normalize_image_mode(image.copy())
    rows = convert_image_to_rows(image, image_stats, "The image", False, expected.classify).pixels
    if not len(rows):
        raise make_blank_error("The image")
    return Samples(rescale_pixels(rows, image_stats))


def _read_split(directory: Path, options: ReadOptions) -> Dataset:
    """Images outside class directories, such as a competition's test set, have no labels."""
    paths = _find_images(directory)
    has_classes = all(path.parent != directory for path in paths)
    labels = {path: path.relative_to(directory).parts[0] if has_classes else None for path in paths}
    return _read_images(directory, labels, options)


def _find_images(directory: Path, depth: int = MAX_CLASS_DEPTH) -> list[Path]:
    return find_files(directory, depth, lambda name: name.lower().endswith(IMAGE_SUFFIXES))


def _read_images(source: Path, labels: LabelsByPath, options: ReadOptions) -> Dataset:
    has_labels = None not in labels.values()
    if options.expected:
        image_stats = require_image_stats(source, options.expected)
    else:
        image_stats = _choose_image_stats(list(labels))
    check_byte_count(source, len(labels) * int(np.prod(image_stats.shape)))

    rows, row_paths, blank_paths = [], [], []
    classify = options.expected.classify if options.expected else None
    for path in labels:
        image = open_image(path)
        image_rows = convert_image_to_rows(image, image_stats, str(path), has_labels, classify)[0]
        rows.append(image_rows)
        row_paths += [path] * len(image_rows)
        blank_paths += [] if len(image_rows) else [path]
    if not row_paths:
        raise make_blank_error(source)
    if blank_paths:
        log.warning("Skipped as blank: %s.", format_list(blank_paths))

    y = _make_label_array([str(labels[path]) for path in row_paths]) if has_labels else None
    x = rescale_pixels(np.concatenate(rows), image_stats)
    samples = Samples(x, y, np.array(row_paths, str))
    return orient_images(Dataset(samples, image_shape=image_stats.shape), Path(), options)


def _make_label_array(names: list[str]) -> np.ndarray:
    names = [unicodedata.normalize("NFC", name) for name in names]  # macOS decomposes accents
    are_numbers = all(re.fullmatch(r"0|[1-9][0-9]{0,17}", name) for name in set(names))
    return np.array(names).astype(np.int64) if are_numbers else np.array(names)


def _choose_image_stats(paths: list[Path]) -> ImageStats:
    """For a new model: keep small images, normalize handwriting like MNIST, and resize the rest."""
    step = max(1, len(paths) // SAMPLE_IMAGE_COUNT)
    images = [open_image(path) for path in paths[::step]]
    (width, height), modal_count = Counter(image.size for image in images).most_common(1)[0]
    if modal_count < 0.8 * len(images) or width * height > MAX_UNSCALED_PIXELS:
        if np.mean([_is_handwriting(image) for image in images]) >= 0.75:
            log.info("The images contain handwriting, so each is cropped and centred as in MNIST.")
            return MNIST_STATS
        width = height = SCALED_SIDE
        log.info("The images are resized to %s pixels.", format_shape((width, height)))
    is_colour = any(p.mode == "RGB" and np.ptp(np.asarray(p), axis=2).max() > 8 for p in images)
    return ImageStats((height, width, 3) if is_colour else (height, width), 0.0, 255.0)


def _is_handwriting(image: Image.Image) -> bool:
    """Return whether the image has thin strokes on an otherwise uniform background."""
    from ann.readers.images.binarize import estimate_foreground, extract_stroke_mask

    image.thumbnail((400, 400))
    foreground = estimate_foreground(image)
    mask = extract_stroke_mask(foreground)
    is_marked = foreground.contrast > 0.1 * foreground.contrast.max()
    if not 0 < mask.mean() < 0.3 or np.mean(is_marked[~mask]) > 0.15:
        return False
    size = max(np.ptp(indices) for indices in np.nonzero(mask))
    return bool(estimate_stroke_width(mask.astype(np.float32)) < size / 5)


def open_image(path: Path) -> Image.Image:
    # Pillow warns about malformed EXIF tags.
    with wrap_read_errors(path, "an image"), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(str(path), formats=PILLOW_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                if factor := max(image.size) // MAX_IMAGE_SIDE:  # JPEG can decode downscaled
                    image.draft(None, (image.width // factor or 1, image.height // factor or 1))
                return normalize_image_mode(image)
        except Image.DecompressionBombError:
            raise InputError(f"{path} has over {MAX_PIXELS:,} pixels. Downscale it.") from None
        except UnidentifiedImageError:
            reject_unsupported_format(path, head := read_first_bytes(path))
            if (
                head[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1")
                and "HEIF" not in PILLOW_FORMATS
            ):
                raise InputError(f"{path} is a HEIC image, which needs {HEIC_INSTALL}") from None
            raise InputError(f"{path} is damaged or not an image. Save it again.") from None


def normalize_image_mode(image: Image.Image) -> Image.Image:
    """Return `image` upright, in mode L or RGB and within `MAX_IMAGE_SIDE`. May modify it."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to 255
        pixels = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
        max_value = pixels.max()
        limits = (1, MAX_PIXEL_VALUE, 2**10, 2**12, 2**16 - 1, max_value)
        full_scale = next(limit for limit in limits if max_value <= limit)
        image = Image.fromarray((pixels * (MAX_PIXEL_VALUE / full_scale)).round().astype(np.uint8))
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    target_mode = mode + "A" * image.has_transparency_data
    image = image if image.mode == target_mode else image.convert(target_mode)
    if max(image.size) > MAX_IMAGE_SIDE:
        image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE), Image.Resampling.BOX)
    return image if target_mode == mode else _composite_alpha(image, mode)


def _composite_alpha(image: Image.Image, mode: str) -> Image.Image:
    """Composite `image` onto white or black, whichever gives a drawing more contrast."""
    alpha, colour = image.getchannel("A"), image.convert(mode)
    opacity = np.asarray(alpha) / MAX_PIXEL_VALUE
    brightness = np.average(np.asarray(colour.convert("L")), weights=opacity + 1e-9)
    is_drawing = opacity.mean() < 0.6
    is_light = brightness > (0.75 if is_drawing else 0.5) * MAX_PIXEL_VALUE
    background = Image.new(mode, image.size, "black" if is_light == is_drawing else "white")
    background.paste(colour, mask=alpha)
    return background
