"""Convert encoded rows back to images, singly or as a contact sheet."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont

from ann.data.schema import MAX_PIXEL_VALUE
from ann.preprocessing.inputs import InputEncoder
from ann.report.charts import BLUE, ORANGE

MAX_THUMBNAIL_SIZE = 96  # pixels
MAX_TILES, TILES_PER_ROW = 400, 10
TILE_SIZE, MARGIN, CAPTION_HEIGHT = 112, 8, 34  # pixels


def make_contact_sheet(
    rows: Sequence[Any], captions: Sequence[str], encoder: InputEncoder
) -> Image.Image:
    """Tile at most `MAX_TILES` rows, each above the first two lines of its caption."""
    x_pitch, y_pitch = TILE_SIZE + MARGIN, TILE_SIZE + CAPTION_HEIGHT + MARGIN
    width = MARGIN + min(len(rows), TILES_PER_ROW) * x_pitch
    height = MARGIN + -(-len(rows) // TILES_PER_ROW) * y_pitch
    sheet = Image.new("RGB", (width, height), "gainsboro")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    for index, (row, caption) in enumerate(zip(rows, captions, strict=True)):
        left = MARGIN + index % TILES_PER_ROW * x_pitch
        top = MARGIN + index // TILES_PER_ROW * y_pitch
        tile = convert_row_to_image(np.asarray(row), encoder)
        width, height = (max(1, TILE_SIZE * side // max(tile.size)) for side in tile.size)
        sheet.paste(tile.resize((width, height), Image.Resampling.NEAREST), (left, top))
        lines = [line if len(line) <= 18 else "..." + line[-15:] for line in caption.split("\n")]
        draw.multiline_text((left, top + TILE_SIZE + 2), "\n".join(lines[:2]), "black", font)
    return sheet


def convert_row_to_image(row: NDArray[Any], encoder: InputEncoder) -> Image.Image:
    image_stats = encoder.image_stats
    assert image_stats
    if row.dtype != np.uint8 or not encoder.rescales_pixels:
        low, high = (0, 1) if encoder.rescales_pixels else (image_stats.low, image_stats.high)
        fractions = (encoder.input_scale.rescale(np, row[None], float)[0] - low) / (high - low or 1)
        row = (fractions.clip(0, 1) * MAX_PIXEL_VALUE).round().astype(np.uint8)
    channels = row.reshape(image_stats.shape[0], -1, *image_stats.shape[2:3] or (1,))
    return Image.fromarray(channels[..., :3] if channels.shape[2] > 2 else channels[..., 0])


def render_signed_values(values: NDArray[Any], shape: tuple[int, ...]) -> Image.Image:
    """Draw one value per pixel and channel: positive in blue, negative in orange."""
    grid = values.reshape(shape[0], -1, *shape[2:3] or (1,)).mean(axis=2)  # over the channels
    levels = np.round(127.5 + 127.5 * grid / (np.abs(grid).max() or 1)).astype(np.uint8)
    image = make_thumbnail(Image.fromarray(levels))
    stops = [ImageColor.getrgb(color) for color in (ORANGE, "white", BLUE)]
    palette = [
        np.interp(range(256), (0, 127.5, 255), channel) for channel in zip(*stops, strict=True)
    ]
    image.putpalette(np.column_stack(palette).astype(np.uint8).tobytes())
    return image


def make_thumbnail(image: Image.Image) -> Image.Image:
    image.thumbnail((MAX_THUMBNAIL_SIZE, MAX_THUMBNAIL_SIZE))
    return image
