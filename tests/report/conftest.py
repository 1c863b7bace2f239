import numpy as np
import pandas as pd
import pytest

import ann

QUICK_OPTIONS = {"preset": "plain", "preprocess": "auto", "learning_rate": 0.01, "compile": False}
SPECIAL_LABELS = [
    "<b>",
    "<img src=x onerror=alert(1)>",
    "$a_$",
    "猫",
    "قطة",
    "Собака",
    "long " * 30 + "end",
]


def make_digits():
    data = ann.load_data("sample")
    return (data.x_train.reshape(-1, 28, 28), data.y_train), (data.x_test, data.y_test)


def split_train_test(x, y):
    return (x[::2], y[::2]), (x[1::2], y[1::2])


def make_table():
    """Return two classes that depend only on the column `size`."""
    rng = np.random.default_rng(0)
    size = rng.normal(size=400)
    columns = {
        "id": range(400),
        "</table><script>": rng.choice(SPECIAL_LABELS, 400),
        "size": size,
        "weight": np.where(rng.random(400) < 0.5, np.nan, rng.normal(size=400)),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(400, size=400), "D"),
    }
    return split_train_test(
        pd.DataFrame(columns), np.where(size + rng.normal(0, 0.3, 400) > 0, "<b>", "猫")
    )


def make_many_classes():
    rng = np.random.default_rng(0)
    y = np.arange(2400) // 12
    x = rng.normal(size=(200, 12))[y] + 0.5 * rng.normal(size=(2400, 12))
    return split_train_test(
        x, np.array([f"{SPECIAL_LABELS[number % len(SPECIAL_LABELS)]}{number}" for number in y])
    )


def make_regression():
    x = np.random.default_rng(0).normal(size=(400, 3))
    return split_train_test(x, 2e5 + 1e4 * np.column_stack([x[:, 1], x[:, 1] + x[:, 0] / 3]))


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Map each run's name to (model, test data, report path)."""
    results = {}
    epoch_counts = {make_digits: 2, make_table: 30, make_many_classes: 10, make_regression: 30}
    for make_data, epochs in epoch_counts.items():
        name = make_data.__name__.removeprefix("make_")
        train, test = make_data()
        output_directory = tmp_path_factory.mktemp(name)
        model = ann.train(
            *train,
            test_data=test,
            **QUICK_OPTIONS,
            hidden=(32, 16),
            epochs=epochs,
            out=output_directory,
        )
        if model.classes is None:
            model.calibrate_intervals(*test)
        results[name] = model, test, output_directory / "report.html"
    return results
