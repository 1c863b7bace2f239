"""The importance chart scores each row only with members that did not train on it."""

import numpy as np
import pandas as pd

import ann
from tests.report.test_page import get_rows, get_sections


def make_table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 6)), columns=["signal", *"abcde"])
    return frame, 0.5 * frame.signal + rng.normal(size=300)


def read_importances(output_directory):
    rows = get_rows(get_sections(output_directory / "report.html")["Permutation importance"])
    return {row[0]: float(row[-1].replace("\N{MINUS SIGN}", "-")) for row in rows}


def test_memorized_noise_columns_are_not_important(tmp_path):
    model = ann.train(*make_table(), out=tmp_path)
    importances = read_importances(tmp_path)
    signal = importances.pop("signal")
    memorized = model.compute_importance(*make_table())["importance"].drop("signal").mean()
    assert np.mean(list(importances.values())) < min(0.4 * memorized, 0.2 * signal)


def test_extrapolated_date_is_important_in_latest_rows(tmp_path):
    noise = np.random.default_rng(0).normal(size=250)
    frame = pd.DataFrame({"date": pd.date_range("2022-01-01", periods=250), "noise": noise})
    options = {"ensemble": 2, "epochs": 30, "compile": False, "test_fraction": 0.2}
    ann.train(frame, 0.5 * np.arange(250), out=tmp_path, **options)
    assert read_importances(tmp_path)["date"] > 5  # permuting 50 days gives an RMSE of 10
    assert "before the refit" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_run_without_held_out_rows_has_no_chart(tmp_path):
    ann.train(*make_table(), validation=0, epochs=1, compile=False, out=tmp_path)
    sections = get_sections(tmp_path / "report.html")
    assert "Column encodings" in sections and "Permutation importance" not in sections


def test_column_that_ranks_rare_class_is_important(tmp_path):
    frame = make_table()[0]
    y = np.random.default_rng(1).random(300) < np.where(frame.signal > 0.5, 0.4, 0.01)
    options = {"preset": "plain", "hidden": "none", "learning_rate": 0.03, "weight_decay": 0.1}
    ann.train(frame, y, test_data=(frame, y), **options, epochs=40, compile=False, out=tmp_path)
    importances = read_importances(tmp_path)
    assert importances.pop("signal") > max(0.02, 4 * max(importances.values()))
