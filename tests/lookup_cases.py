"""Inputs for the tests of the embedding lookup."""

import numpy as np
import pandas as pd

from ann.core.indexed_rows import gather_sum, scatter_add
from tests.steps import StepCase

LOOKUP_OPTIONS = {"preset": "plain", "hidden": (5,), "epochs": 2, "batch_size": 50}
LOOKUP_OPTIONS |= {"optimizer": "adamw", "weight_decay": 0.1, "gates": True, "embedding": 3}
LOOKUP_OPTIONS |= {"precision": "float64", "categorical_columns": ("user", "item")}


def make_rating_table(row_count=420, user_count=140):
    """Return a table with two columns for the lookup, and a binary target."""
    rng = np.random.default_rng(0)
    users, items = (rng.permutation(row_count) % count for count in (user_count, 130))
    table = pd.DataFrame(
        {
            "user": [f"user {index}" for index in users],
            "price": rng.normal(size=row_count),
            "item": [f"item {index}" for index in items],
            "shop": rng.choice(["north", "south", "web"], row_count),
        }
    )
    return table, (table["price"] + users % 2 > 0.5).to_numpy()


def run_indexed_rows_step(xp, table, shared, feed):
    indices, weights = feed
    sums = gather_sum(xp, table, indices, weights)
    table = scatter_add(xp, table, indices, weights, xp.tanh(sums))
    return scatter_add(xp, table, indices + 1, weights * weights, -0.1 * sums), sums


def make_indexed_rows_case(row_count, width, batch_size, entry_count, dtype="float64"):
    """Its indices repeat and exceed the table, and some of its weights are 0."""
    rng, shape = np.random.default_rng(0), (3, batch_size, entry_count)
    indices = rng.integers(-2, row_count + 2, shape, dtype=np.int32)
    weights = (rng.normal(0, 0.2, shape) * (rng.random(shape) < 0.7)).astype(dtype)
    table = rng.normal(size=(row_count, width)).astype(dtype)
    return StepCase(run_indexed_rows_step, table, (), (indices, weights))
