"""The presets for tables: an ensemble of different networks, selected on validation folds."""

import math
from typing import Any

from ann.config.variants import Variant

MIN_ROWS_TO_BAG = 60
MIN_STEPS = 240
MIN_BINS, MAX_BINS, MAX_TOTAL_BINS, MIN_ROWS_PER_BIN = 12, 32, 600, 25
VALIDATION_FRACTION, MAX_FOLD_ROWS = 0.125, 5000
WIDE_ROW_COUNT, CLASSES_PER_WIDTH = 50_000, 4  # many rows, or many classes, double the widths

NARROW: Variant = {"hidden": (32, 32, 32), "learning_rate": 0.015, "dropout": 0, "gate_decay": 0.3}
REGULARIZED: Variant = {"dropout": 0.05, "gate_decay": 0.6, "weight_decay": 0.8}
NO_FEATURES: Variant = {"embedding": 0, "periodic": 0, "target_encoding": False}
# Each distinct `hidden` is one more step to compile. A lookup memorizes rare categories in a few
# epochs, so it learns slowly, or not at all, where the target encoding stands in for it.
AUTO_VARIANTS: tuple[Variant, ...] = (
    {"lookup_rate": 0},
    NARROW | {"lookup_rate": 0.02},
    NARROW | REGULARIZED | {"target_encoding": False},
    NO_FEATURES | {"learning_rate": 0.012, "dropout": 0.02, "gate_decay": 0.02},
)
BEST_VARIANTS: tuple[Variant, ...] = (
    *AUTO_VARIANTS,
    {"hidden": (128, 128), "dropout": 0.15, "lookup_rate": 0},
    {"hidden": (32,), "learning_rate": 0.008, "weight_decay": 1.0, "gate_decay": 0.2},
    {"learning_rate": 0.004, "dropout": 0.4, "weight_decay": 1.0, "gates": False},
    NARROW | {"periodic": 0, "gate_decay": 0.15, "lookup_rate": 0},
)


def make_table_options(
    row_count: int, column_count: int, task: str, class_count: int, is_best: bool = False
) -> dict[str, Any]:
    width_factor = 1 + (row_count * max(1, class_count / CLASSES_PER_WIDTH) >= WIDE_ROW_COUNT)
    variants = tuple(
        each | {"hidden": tuple(width_factor * width for width in each["hidden"])}
        if "hidden" in each
        else each
        for each in (BEST_VARIANTS if is_best else AUTO_VARIANTS)
    )
    fold_count = 6 if row_count < 10_000 else 4 if row_count < WIDE_ROW_COUNT else 2
    fold_count = min(8, 2 * fold_count) if is_best else fold_count
    bin_count = min(max(round(math.sqrt(row_count) / 6), MIN_BINS), MAX_BINS)
    bin_count = min(bin_count, MAX_TOTAL_BINS // column_count, row_count // MIN_ROWS_PER_BIN)
    fraction = min(VALIDATION_FRACTION, MAX_FOLD_ROWS / row_count)
    training_row_count = math.ceil(row_count * (1 - fraction))
    batch_size = _choose_batch_size(training_row_count)
    epochs = round(40 * min(2, (4000 / row_count) ** 0.35))
    epochs = max(epochs, math.ceil(MIN_STEPS / math.ceil(training_row_count / batch_size)), 3)
    return {
        "hidden": (64 * width_factor,) * 2,
        "init": "small",
        "embedding": bin_count,
        "periodic": bin_count,
        "target_encoding": True,
        "lookup_rate": 0.15,
        "gates": True,
        "optimizer": "muon",
        "learning_rate": 0.006,
        "beta2": 0.99,
        "warmup": 0.1,
        "averaging": 0.2,
        "epochs": epochs,
        "batch_size": batch_size,
        "weight_decay": 0.2,
        "dropout": 0.1,
        "ensemble": fold_count * len(variants),
        "variants": variants,
        "selection": True,
        "bagging": True,
        "validation": fraction if row_count >= MIN_ROWS_TO_BAG else 0,
        "patience": max(round(0.3 * epochs), 4),
        "extrapolate": task == "regression",
        "preprocess": "auto",
    }


def _choose_batch_size(row_count: int) -> int:
    """With few steps per epoch, avoid a nearly empty last batch, whose gradient is only noise."""
    if row_count >= WIDE_ROW_COUNT:  # Muon's cost per step grows with the square of the width
        return 512
    target = 32 if row_count < 200 else 128 if row_count < 1400 else 256
    step_count = max(1, round(row_count / target))
    return target if step_count > 16 else 8 * math.ceil(row_count / step_count / 8)
