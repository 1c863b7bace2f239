"""Presets: named sets of options."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ann.config.table_presets import MIN_ROWS_TO_BAG, make_table_options
from ann.config.text_preset import make_text_options

type Options = dict[str, Any]


@dataclass(frozen=True)
class DatasetProfile:
    """The properties of the training data that a preset depends on."""

    row_count: int
    feature_count: int
    task: str
    image_shape: tuple[int, ...] | None
    is_handwriting: bool = False
    is_digits: bool = False  # handwriting in memory, whose classes are the digits 0 to 9
    size_in_strokes: float = 0  # of digits: their size divided by their stroke width
    tolerates_jitter: bool = False  # of images that are not handwriting
    has_plain_background: bool = False  # black or white
    is_table: bool = False  # its columns are neither pixels nor sparse
    has_validation_data: bool = False
    class_count: int = 0  # only of a table
    text_feature_count: int = 0  # those of `feature_count` that encode free text
    has_primary_text: bool = False


MIN_ROWS_TO_VALIDATE = 500  # a few dozen validation rows are too noisy to select an epoch
MIN_STEPS = 1000  # so that small data is not left underfitted
MIN_IMAGE_SIDE = 16  # in smaller images, one pixel is a large part of a shape
MIN_LARGE_ROWS = 20_000  # of images, from which the network is wider
JITTER = 0.3
MIN_GRID_SIDE, MAX_GRID_SIDE = 18, 40
GRID_POINTS_PER_STROKE = 2  # of the symbol's size; on a coarser grid, strokes would have gaps
MAX_FIRST_LAYER_WEIGHTS = 2**23  # so that large images get a narrower first layer


def make_auto_options(profile: DatasetProfile) -> Options:
    """More rows get a wider network and fewer epochs."""
    if profile.is_table and not profile.text_feature_count:
        return make_table_options(
            profile.row_count, profile.feature_count, profile.task, profile.class_count
        )
    if profile.image_shape:
        data_options = _make_image_options(profile)
    elif profile.text_feature_count:
        other_count = profile.feature_count - profile.text_feature_count
        data_options = make_text_options(
            profile.row_count, other_count, profile.task, profile.has_primary_text
        )
    else:
        data_options = _make_vector_options(profile)
    options: Options = {
        "optimizer": "adamw",
        "beta2": 0.99,
        "weight_decay": 0.1,
        "schedule": "linear",
        "warmup": 0.2,
        "batch_size": 128 if profile.row_count >= 2000 else 32,
        "preprocess": "auto",
    } | data_options
    if profile.row_count < (MIN_ROWS_TO_BAG if profile.is_table else MIN_ROWS_TO_VALIDATE):
        options["validation"] = 0
    first_width, *other_widths = options["hidden"]
    steps_per_epoch = math.ceil(profile.row_count / options["batch_size"])
    max_width = max(64, MAX_FIRST_LAYER_WEIGHTS // profile.feature_count)
    return options | {
        "hidden": (min(first_width, max_width), *other_widths),
        "epochs": max(round(options["epochs"]), math.ceil(MIN_STEPS / steps_per_epoch), 3),
    }


def make_best_options(profile: DatasetProfile) -> Options:
    """Train an ensemble for longer. Only handwriting gets a larger network."""
    if profile.is_table and not profile.text_feature_count:
        return make_table_options(
            profile.row_count,
            profile.feature_count,
            profile.task,
            profile.class_count,
            is_best=True,
        )
    options: Options = make_auto_options(profile)
    if profile.is_table:
        return options | {name: 2 * options[name] for name in ("ensemble", "epochs", "patience")}
    options["ensemble"] = 4
    if not profile.is_handwriting:
        return options | {"epochs": 2 * options["epochs"], "dropout": 0.2}
    first_width, second_width = options["hidden"]
    options |= {
        "batch_size": 2 * options["batch_size"],
        "learning_rate": options["learning_rate"] / 2,
        "warmup": 0.1,
    }
    if not (grid_side := options.get("moment_grid")):
        hidden = (2 * first_width, first_width, second_width)
        return options | {"hidden": hidden, "epochs": 9 * options["epochs"], "distortion": 1.45}
    return options | {
        "hidden": (2 * first_width, 256),
        "epochs": 8 * options["epochs"],
        "distortion": max(options["distortion"], 1.1),
        "synthetic_digits": min(options["synthetic_digits"], 3000),
        "moment_grid": grid_side + 2,
        "hard_fraction": 0.35,
    }


def is_greyscale_image(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` has one channel, and two sides of at least `MIN_IMAGE_SIDE`."""
    return len(shape) > 1 and min(shape[:2]) >= MIN_IMAGE_SIDE and math.prod(shape[2:]) == 1


def _make_image_options(profile: DatasetProfile) -> Options:
    row_count, shape = profile.row_count, profile.image_shape or ()
    is_large, size_ratio = row_count >= MIN_LARGE_ROWS, 60_000 / row_count
    options: Options = {
        "hidden": (512, 256) if is_large else (256, 128),
        "init": "gabor" if is_greyscale_image(shape) else "auto",
        "epochs": min(15 * size_ratio**0.4, 200),
        "learning_rate": 0.0015,
        "label_smoothing": 0.05 if profile.task == "classification" else 0,
        "validation": min(0.05, 1500 / row_count),
    }
    if profile.tolerates_jitter:
        options["jitter"] = JITTER
    if profile.tolerates_jitter and profile.has_plain_background:
        return options | {
            "hidden": (1024, 256) if is_large else (512, 128),
            "epochs": 1.4 * options["epochs"],
            "batch_size": 256 if is_large else 32 if row_count < 2000 else 128,
            "learning_rate": 0.0018,
            "first_layer_rate": 0.15,
            "preprocess": "sqrt",
        }
    if not profile.is_handwriting:
        return options
    options |= {
        "hidden": (512, 256) if is_large else (384, 128),
        "epochs": min(12 * size_ratio**0.52, 200),
        "learning_rate": 0.003 if is_large else 0.006,
        "distortion": 1.2,
        "augment": True,
    }
    return options | _make_digit_options(profile) if profile.is_digits else options


def _make_digit_options(profile: DatasetProfile) -> Options:
    """Other symbols may differ only in slant, size or position, which `moment_grid` removes."""
    synthetic_count = min(max(profile.row_count // 4, 1000), 6000)
    size_ratio = 60_000 / (profile.row_count + synthetic_count)
    grid_side = max(MIN_GRID_SIDE, round(GRID_POINTS_PER_STROKE * profile.size_in_strokes))
    is_large = profile.row_count >= MIN_LARGE_ROWS
    return {
        "hidden": (512, 256 if is_large else 128),
        "init": "gabor",
        "epochs": min(9.5 * size_ratio**0.67, 200),
        "learning_rate": 0.005,
        "first_layer_rate": 0.6,
        "momentum": 0.95,
        "warmup": 0.08,
        "weight_decay": 0.1 if is_large else 0.25,
        "distortion": 0.85 if is_large else 1.3,
        "synthetic_digits": synthetic_count,
        "moment_grid": grid_side if grid_side <= MAX_GRID_SIDE else 0,
        "hard_fraction": 0.5,
    }


def _make_vector_options(profile: DatasetProfile) -> Options:
    """For many features of one type, such as flattened pixels or word counts."""
    is_small = profile.row_count < MIN_ROWS_TO_VALIDATE  # no early stopping, so regularize more
    return {
        "hidden": (256, 128) if profile.row_count >= 2000 else (128, 64),
        "epochs": 30 * math.sqrt(20_000 / max(profile.row_count, 5000)),
        "learning_rate": 0.003,
        "dropout": 0.25 if is_small else 0.1,
        "weight_decay": 0.5 if is_small else 0.1,
        "validation": min(0.1, 5000 / profile.row_count),
    }


_SIGMOID_SGD = {"activation": "sigmoid", "loss": "quadratic", "optimizer": "sgd"}

CLASSIC = _SIGMOID_SGD | {
    "hidden": 40,
    "learning_rate": 1.0,
    "batch_size": 20,
    "shuffle": False,
    "seed": 2,
}

TEXTBOOK = _SIGMOID_SGD | {
    "hidden": 15,
    "init": "normal",
    "learning_rate": 8.0,
    "batch_size": "full",
    "shuffle": False,
    "epochs": 8000,
    "limit": 1000,
    "threshold": 0.6,
    "goal": 0.95,
    "test_threshold": 0.8,
}

PERCEPTRON = {
    "hidden": (),
    "loss": "perceptron",
    "optimizer": "sgd",
    "learning_rate": 0.1,
    "batch_size": 1,
    "epochs": 100,
}

# A preset is fixed options, or a function that computes them from the profile.
PRESETS: dict[str, Options | Callable[[DatasetProfile], Options]] = {
    "auto": make_auto_options,
    "best": make_best_options,
    "plain": {},
    "classic": CLASSIC,
    "textbook": TEXTBOOK,
    "perceptron": PERCEPTRON,
}
