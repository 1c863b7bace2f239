"""Inputs of the fixtures in `formats/4`. The checkpoint holds their checksums: never edit them."""

import numpy as np
import pandas as pd

from tests.model.format_data import make_rows


def make_table(row_count, start_index=0):
    """Return a table and numeric targets. `client` has enough categories for the lookup."""
    x, y = make_rows(row_count, start_index)
    indices = np.arange(start_index, start_index + row_count)
    table = pd.DataFrame({"size": x[:, 0], "client": [f"c{index % 131}" for index in indices]})
    return table.assign(month=indices % 12), y + x[:, 0] + indices % 131 / 50


def make_reviews(row_count, start_index=0):
    indices = np.arange(start_index, start_index + row_count)
    reviews = [f"a {('fine', 'poor')[index % 2]} item number {index % 9}" for index in indices]
    return pd.DataFrame({"review": reviews}), indices % 2


def compute_outputs(model, case_name):
    if case_name == "text":
        table, _ = make_reviews(6, start_index=900)
        return {"probabilities": model.predict_proba(table), "labels": model.predict(table)}
    table, _ = make_table(6, start_index=900)
    return {
        "predictions": model.predict(table),
        "interval": np.array(model.predict_interval(table)),
        "baseline": model.explain(table)["baseline"].to_numpy(),
    }
