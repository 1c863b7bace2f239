"""Time each feature on a generated table, and with ten times its rows, columns or categories."""

import argparse
import io
import logging
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import ann
from ann.cli.main import main as run_cli
from scripts.bench.compare import print_table, select_by_name

SHAPES = {  # rows, columns, and categories in each fourth column
    "base": (5000, 12, 50),
    "10x rows": (50_000, 12, 50),
    "10x columns": (5000, 120, 50),
    "10x categories": (5000, 12, 500),
}
OPTIONS: dict[str, Any] = {"epochs": 1, "threads": 1, "progress": False}
WORDS_PER_TEXT, EXPLAINED_ROWS = 20, 100

type Case = Callable[[], Callable[[], object]]  # prepares its inputs, and returns the timed call


def make_table(row_count: int, column_count: int, category_count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, column_count)).round(4)).add_prefix("x")
    target = table.x1 + table.x2 * table.x3 + rng.normal(size=row_count)
    for name in table.columns[::4]:
        codes = rng.integers(category_count, size=row_count)
        table[name], target = np.char.add("c", codes.astype(str)), target + np.sin(codes)
    return table.assign(target=target)


def make_cases(table: pd.DataFrame, directory: Path) -> dict[str, Case]:
    x, y, row_indices = table.drop(columns="target"), table.target, np.arange(len(table))
    train, labels = partial(ann.train, **OPTIONS), y > y.median()
    get_regressor, get_classifier = cache(partial(train, x, y)), cache(partial(train, x, labels))
    model_path, record = directory / "model.safetensors", x.iloc[0].to_dict()

    def make_texts() -> list[str]:
        words = np.random.default_rng(0).zipf(1.3, (len(x), WORDS_PER_TEXT))
        return [" ".join(f"word{each % 20_000}" for each in row) for row in words]

    def write_table(suffix: str, write: Callable[[Path], object]) -> Path:
        write(path := directory / f"data.{suffix}")
        return path

    def prepare_command(text: str) -> Callable[[], object]:
        write_table("csv", partial(table.to_csv, index=False))
        x[:EXPLAINED_ROWS].to_csv(directory / "head.csv", index=False)
        get_regressor().save(model_path)

        def run_command() -> None:
            paths = {
                "model": model_path,
                "inputs": directory,
                "out": tempfile.mkdtemp(dir=directory),
            }
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
                status = run_cli([token.format(**paths) for token in text.split()])
            if status:
                raise RuntimeError(errors.getvalue())

        return run_command

    def prepare_reader(suffix: str, write: Callable[[Path], object]) -> Callable[[], object]:
        return partial(ann.load_data, write_table(suffix, write))

    def predict_records(model: ann.Model) -> None:
        for _ in range(1000):
            model.predict(record)

    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(row_indices, "h")
    commands = {
        "train": "--data {inputs}/data.csv --epochs 1 --threads 1 --out {out}",
        "predict": "{model} {inputs}/data.csv --interval 0.9",
        "evaluate": "{model} {inputs}/data.csv",
        "explain": "{model} {inputs}/head.csv",
        "export": "{model} --onnx {out}/model.onnx",
    }
    writers: dict[str, Callable[[Path], object]] = {
        "csv": partial(table.to_csv, index=False),
        "parquet": table.to_parquet,
        "feather": table.to_feather,
        "jsonl": partial(table.to_json, orient="records", lines=True),
        "dta": partial(table.to_stata, write_index=False),
    }
    return {
        "train": lambda: partial(train, x, y),
        "train-groups": lambda: partial(train, x.assign(patient_id=row_indices // 5), y),
        "train-time": lambda: partial(train, x.assign(date=dates), y),
        "train-text": lambda: partial(train, make_texts(), labels),
        "predict": lambda: partial(get_regressor().predict, x),
        "1000-records": lambda: partial(predict_records, get_regressor()),
        "interval": lambda: partial(get_regressor().predict_interval, x),
        "explain": lambda: partial(get_regressor().explain, x[:EXPLAINED_ROWS]),
        "importance": lambda: partial(get_regressor().compute_importance, x, y, repeats=1),
        "metrics": lambda: partial(get_classifier().evaluate, x, labels),
        "threshold": lambda: partial(get_classifier().with_decision_threshold, "f1", x, labels),
        "report": lambda: partial(get_classifier().save_report, directory / "r.html", x, labels),
        **{f"ann-{k}": partial(prepare_command, f"{k} {text}") for k, text in commands.items()},
        **{f"read-{k}": partial(prepare_reader, k, write) for k, write in writers.items()},
    }


def measure_call(call: Callable[[], object], measures_memory: bool) -> float:
    """Return the CPU seconds or the peak MB of a second call, so without imports or compilation."""
    call()
    if measures_memory:
        tracemalloc.start()
    start_time = time.process_time()
    call()
    seconds, peak_bytes = time.process_time() - start_time, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6 if measures_memory else seconds


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="features to measure (default: all)")
    parser.add_argument("--memory", action="store_true", help="report the peak MB, not seconds")
    arguments = parser.parse_args(argv)
    results: dict[str, dict[str, str]] = {}
    for heading, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as directory:
            cases = make_cases(make_table(*shape), Path(directory))
            for name in select_by_name({name: name for name in cases}, arguments.names):
                value = measure_call(cases[name](), arguments.memory)
                results.setdefault(name, {})[heading] = f"{value:.3f}"
    print_table(results)


if __name__ == "__main__":
    logging.disable()
    main()
