"""Photos read by a default digit model, whose confidence guides the segmentation."""

import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import ann
from ann.cli.main import main
from tests.examples import find_most_confident_digit, render_digit_page, simulate_photo
from tests.readers.test_images import DEGRADATIONS


@cache
def get_model():
    return ann.train("sample", device="cpu", threads=1)


def predict_digits(source, model=None):
    return "".join(map(str, (model or get_model()).predict(source)))


def draw_strokes(lines=(), ellipses=(), size=(200, 200), width=7):
    image = Image.new("L", size, "white")
    draw = ImageDraw.Draw(image)
    for points in lines:
        draw.line(points, "black", width, joint="curve")
    for box in ellipses:
        draw.ellipse(box, outline="black", width=width)
    return image


def paste_digits(placements, size):
    """Return a photo with each (digit, left, top, height) of `placements`."""
    foreground = np.zeros(size[::-1])
    for digit, left, top, height in placements:
        glyph = Image.fromarray(find_most_confident_digit(digit))
        glyph = glyph.crop(glyph.getbbox())
        glyph = glyph.resize((height * glyph.width // glyph.height, height), Image.BICUBIC)
        region = foreground[top : top + height, left : left + glyph.width]
        region[np.asarray(glyph) > 128] = 1
    return simulate_photo(foreground)


WIDE_ZERO = draw_strokes(
    [[(40, 40), (38, 120)], [(300, 42), (352, 42), (320, 120)]], [(90, 42, 250, 118)], (400, 160), 5
)


@pytest.mark.parametrize(
    ("expected", "lines", "ellipses"),
    [
        ("1", [[(45, 90), (112, 28), (100, 170)]], []),
        ("1", [[(68, 62), (102, 30), (102, 168)], [(62, 168), (142, 168)]], []),
        ("7", [[(55, 35), (140, 33), (85, 170)], [(72, 104), (150, 100)]], []),
        ("6", [[(138, 32), (82, 34), (62, 62), (58, 130)]], [(55, 96, 132, 170)]),
    ],
)
def test_regional_forms_are_recognized(expected, lines, ellipses):
    assert predict_digits(draw_strokes(lines, ellipses)) == expected


def test_wide_digit_is_not_cut():
    assert predict_digits(WIDE_ZERO) == "107"


def test_touching_digits_are_cut():
    two_zeros = draw_strokes(ellipses=[(40, 40, 112, 160), (108, 42, 180, 162)], size=(220, 200))
    assert predict_digits(two_zeros) == "00"


def test_distant_bar_is_merged_with_its_digit():
    body = [(72, 52), (66, 98), (104, 92), (128, 116), (124, 152), (94, 168), (60, 156)]
    assert predict_digits(draw_strokes([body, [(100, 40), (160, 30)]])) == "5"


def test_small_line_is_read_beside_large_digits():
    large = [(3, 30, 30, 170), (0, 220, 30, 170)]
    small = [(digit, 40 + 55 * index, 225, 40) for index, digit in enumerate([6, 2, 7, 4])]
    assert predict_digits(paste_digits(large + small, (420, 300))) == "306274"


def test_digits_of_consecutive_lines_are_not_merged():
    lines = ["1302", "1571", "7161"]
    assert predict_digits(simulate_photo(render_digit_page(lines))) == "".join(lines)


def test_very_thick_stroke_is_not_mistaken_for_a_shadow():
    image = draw_strokes(ellipses=[(58, 48, 142, 152)], width=32)
    assert predict_digits(image) == "0"


@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_degradation_neither_changes_nor_adds_digits(degradation):
    foreground = render_digit_page(["3726"])
    assert predict_digits(DEGRADATIONS[degradation](foreground)) == "3726"
    with pytest.raises(ann.InputError, match="blank"):
        predict_digits(DEGRADATIONS[degradation](0 * foreground))


SCRIBBLE = draw_strokes([[(40, 40), (150, 170), (45, 165), (160, 45), (100, 175), (35, 100)]])


def test_low_confidence_is_reported(caplog):
    get_model().predict(WIDE_ZERO.crop((0, 0, 70, 160)))
    assert not caplog.text
    confidences = get_model().predict_proba(SCRIBBLE).max(axis=1)
    assert f"({confidences.min():.0%})" in caplog.text and "low confidence" in caplog.text


def test_seen_images_predict_like_the_photo():
    model = get_model()
    np.testing.assert_allclose(
        model.predict_proba(model.seen(SCRIBBLE)), model.predict_proba(SCRIBBLE), atol=1e-5
    )


def test_saved_model_and_command_read_photos_alike(tmp_path, capsys):
    get_model().save(tmp_path / "model.safetensors")
    WIDE_ZERO.save(tmp_path / "photo.png")
    main(["predict", str(tmp_path / "model.safetensors"), str(tmp_path / "photo.png")])
    assert [line.split(",")[1] for line in capsys.readouterr().out.splitlines()[1:]] == [*"107"]
    assert predict_digits(WIDE_ZERO, pickle.loads(pickle.dumps(get_model()))) == "107"


def test_model_without_the_stored_key_keeps_cutting_by_width():
    stored = get_model().input_encoder.to_json()
    del stored["guides_segmentation"]
    old_model = replace(get_model(), input_encoder=get_model().input_encoder.from_json(stored))
    assert len(old_model.predict(WIDE_ZERO)) == 5


def test_photo_plot_shows_boxes_inputs_and_confidence():
    photo_axes, *tiles = get_model().plot("photo", WIDE_ZERO).axes
    assert [text.get_text() for text in photo_axes.texts] == [*"107"]
    assert photo_axes.patches[1].get_bbox().extents == pytest.approx([90, 42, 250, 118], abs=3)
    np.testing.assert_array_equal(
        [tile.images[0].get_array()[..., 0] for tile in tiles], get_model().seen(WIDE_ZERO)
    )
    assert tiles[1].get_title() == f"#2\n0 ({get_model().predict_proba(WIDE_ZERO)[1, 0]:.0%})"


@pytest.mark.parametrize("source", [None, "missing.png", np.zeros((28, 28))])
def test_photo_plot_needs_one_image(source):
    with pytest.raises(ann.InputError, match="needs x to be an image"):
        get_model().plot("photo", source)


def test_thick_light_strokes_are_not_mistaken_for_a_page():
    eight = draw_strokes(ellipses=[(58, 25, 142, 109), (52, 85, 148, 178)], width=24)
    assert predict_digits(ImageOps.invert(eight)) == "8"


def test_faint_stroke_continues_a_dark_one():
    image = Image.new("L", (200, 200), "white")
    ImageDraw.Draw(image).ellipse((60, 35, 140, 165), outline=205, width=3)
    ImageDraw.Draw(image).arc((60, 35, 140, 165), 110, 250, "black", 6)
    assert predict_digits(image) == "0"


@pytest.mark.parametrize("angle", [0, 8])
def test_page_on_a_uniform_surface_is_not_a_symbol(angle):
    page = ImageOps.expand(WIDE_ZERO, 60, "white").rotate(angle, expand=True, fillcolor=60)
    assert predict_digits(ImageOps.expand(page, 40, 60)) == "107"
