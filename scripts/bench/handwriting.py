"""Score a digit model on fonts and images: python -m scripts.bench.handwriting MODEL DIRECTORY...

An image's name starts with its digits, as in 7-alice.png. A font gives one image per digit. An
image counts as correct only if the model returns exactly its digits.
"""

import argparse
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

import ann
from ann.utils.errors import BlankImageError

FONT_SUFFIXES = (".ttf", ".otf", ".woff")
FONT_SIZE, CANVAS_SIDE = 110, 180


def iter_labelled_images(directory: Path) -> Iterator[tuple[str, Path | Image.Image]]:
    for path in sorted(directory.iterdir()):
        if path.suffix in FONT_SUFFIXES:
            font = ImageFont.truetype(path, FONT_SIZE)
            yield from ((digit, render_glyph(digit, font)) for digit in "0123456789")
        elif match := re.match(r"\d+", path.name):
            yield match[0], path


def render_glyph(character: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    left, top, right, bottom = font.getbbox(character)
    image = Image.new("L", (CANVAS_SIDE, CANVAS_SIDE), "white")
    origin = (CANVAS_SIDE - left - right) // 2, (CANVAS_SIDE - top - bottom) // 2
    ImageDraw.Draw(image).text(origin, character, "black", font)
    return image


def predict_text(model: ann.Model, image: Path | Image.Image) -> str:
    try:
        return "".join(map(str, model.predict(image)))
    except BlankImageError:
        return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("directories", nargs="+", type=Path)
    arguments = parser.parse_args()
    logging.getLogger("ann").setLevel(logging.ERROR)
    model = ann.load(arguments.model)
    for directory in arguments.directories:
        results = [predict_text(model, x) == text for text, x in iter_labelled_images(directory)]
        print(f"{directory}: {sum(results)} of {len(results)}", flush=True)


if __name__ == "__main__":
    main()
