"""Small datasets, images and models that several test modules share."""

import struct
from functools import cache

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ann
from ann.data.numbers import MARKS_KEY

# Explicit, so that the tests do not depend on the choices of the auto preset.
QUICK_OPTIONS = {
    "preset": "plain",
    "preprocess": "auto",
    "hidden": 64,
    "activation": "relu",
    "optimizer": "adam",
    "learning_rate": 0.01,
    "schedule": "linear",
    "batch_size": 64,
    "seed": 0,
    "compile": False,
    "device": "cpu",
}


def encode_idx(array, type_code=0x08):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, type_code, array.ndim, *array.shape)
    return header + array.tobytes()


@cache
def load_sample():
    return ann.load_data("sample")


def load_digits(count):
    """Return (count, 28, 28) images of the sample's test split, and their labels."""
    return load_sample().test.x[:count].reshape(-1, 28, 28), load_sample().test.y[:count]


@cache
def get_digit_model():
    return ann.train(load_sample(), epochs=8, **QUICK_OPTIONS)


@cache
def find_most_confident_digit(label):
    """Return the test image with the highest predicted probability of `label`."""
    index = get_digit_model().predict_proba(load_sample().test.x)[:, label].argmax()
    return load_sample().test.x[index].reshape(28, 28)


def render_digit_page(lines, cell=84, margin=70):
    """Return a foreground from 0 to 1, with one row of digits per string in `lines`."""
    foreground = np.zeros(
        (2 * margin + cell * len(lines), 2 * margin + cell * max(map(len, lines)))
    )
    for row, line in enumerate(lines):
        for column, label in enumerate(line):
            digit = Image.fromarray(find_most_confident_digit(int(label)))
            digit = digit.resize((cell, cell), Image.BICUBIC)
            top, left = margin + row * cell, margin + column * cell
            foreground[top : top + cell, left : left + cell] = np.asarray(digit) > 128
    return foreground


def simulate_photo(foreground, light=1.0):
    """Render dark strokes on a grey gradient, with sensor noise."""
    background = np.linspace(0.8, 0.55, foreground.shape[1]) * light
    noise = np.random.default_rng(0).normal(0, 0.01, foreground.shape)
    pixels = 255 * (background * (1 - 0.7 * foreground) + noise).clip(0, 1)
    return Image.fromarray(pixels.astype(np.uint8))


def train_on_flowers(directory):
    """Return the output directory of a run whose label is "large" if petal > 5."""
    rows = [
        f"{'large' if n % 10 > 5 else 'small'},{n % 10},{['red', 'blue'][n % 3 % 2]}"
        for n in range(60)
    ]
    (directory / "flowers.csv").write_text("\n".join(["kind,petal,colour", *rows]))
    data = ann.load_data(directory / "flowers.csv", target="kind")
    ann.train(data, epochs=150, out=directory / "run", **QUICK_OPTIONS)
    return directory / "run"


def assert_same_metrics(actual, expected):
    """Assert equal counts. The metrics of probabilities may differ by the logits' rounding."""
    continuous = {"log_loss", "roc_auc", "average_precision"} & expected.keys()
    assert actual == expected | {key: pytest.approx(expected[key], rel=1e-4) for key in continuous}


def assert_same_samples(streamed, expected):
    """Assert that the chunks and counts of `streamed` match the in-memory `expected`."""
    assert streamed.on_disk and not expected.on_disk and streamed.x.shape == expected.x.shape
    start = 0
    for chunk in streamed.chunks():
        rows = slice(start, start := start + len(chunk.x))
        if isinstance(expected.x, pd.DataFrame):
            pd.testing.assert_frame_equal(chunk.x, expected.x.iloc[rows], check_categorical=False)
            own_marks = {MARKS_KEY: None}  # each chunk lists the marks in its own rows
            assert chunk.x.attrs | own_marks == expected.x.attrs | own_marks
        else:
            np.testing.assert_array_equal(chunk.x, expected.x[rows], strict=True)
        np.testing.assert_array_equal(
            chunk.y, None if expected.y is None else expected.y[rows], strict=True
        )
        assert (chunk.ids is None) == (expected.ids is None)
        assert chunk.ids is None or list(map(str, chunk.ids)) == list(map(str, expected.ids[rows]))
    assert start == len(expected.x)
    np.testing.assert_equal(streamed.count_targets(), expected.count_targets())
