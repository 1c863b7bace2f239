"""The default recipe for a table with free text."""

import math
from typing import Any


def make_text_options(
    row_count: int, other_feature_count: int, task: str, is_primary: bool
) -> dict[str, Any]:
    """Few and narrow members, since each unit of a first layer has a weight for every n-gram.

    Unless a text `is_primary`, the other columns need more layers and epochs.
    """
    epochs = (10 if is_primary else 30) * math.sqrt(10_000 / max(row_count, 10_000))
    return {
        "hidden": (32,) if is_primary else (64, 64),
        "ensemble": 4,
        "init": "small",
        "gates": True,
        "embedding": min(24, 1200 // max(other_feature_count, 1), row_count // 25),
        "bagging": True,
        "validation": min(0.125, 5000 / row_count),
        "epochs": epochs,
        "patience": 30,
        "batch_size": 32 if row_count < 1500 else 64 if row_count < 20_000 else 128,
        "learning_rate": 0.004,
        "weight_decay": 0.2,
        "label_smoothing": 0.1 if task == "classification" else 0,
        "extrapolate": task == "regression",
        "dropout": 0.03 if task == "regression" else 0.1,
    }
