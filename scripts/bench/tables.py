"""The tables benchmark: each library's default model, its test error, and its time to fit."""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np

from scripts.bench.compare import format_ratio, print_table, run_best_of_rounds, select_by_name
from scripts.bench.measure import run_in_subprocess, use_empty_cache

MAX_NUMERIC_CLASSES = 20  # a numeric target with more distinct values is a regression
MIN_ERROR = 1e-4  # a perfect score would make a geometric mean zero


class Score(NamedTuple):
    error: (
        float  # 1 - ROC AUC, the log loss for over two classes, or the RMSE over the targets' std
    )
    seconds: float  # of `fit`, after imports, and with no compiled code cached


def run_tables(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    directory, *requested = arguments.tables
    paths = Path(directory).glob("*-train.csv")
    names = sorted(path.name.removesuffix("-train.csv") for path in paths)
    if not names:
        raise SystemExit(f"{directory} contains no NAME-train.csv and NAME-test.csv.")
    models = [name for name in MODELS if arguments.contenders or name not in OPTIONAL_MODELS]
    tables = []
    for name in select_by_name({name: name for name in names}, requested):
        print(f"\n{name}", flush=True)
        run = partial(run_in_subprocess, _score_model, Path(directory), name, arguments.rows)
        tables.append(run_best_of_rounds(models, run, lambda score: score.seconds, arguments))
        _print_scores(tables[-1])
        yield {"table": name, "contenders": {n: score._asdict() for n, score in tables[-1].items()}}
    print("\nGeometric means", flush=True)
    means = {
        name: Score(
            geometric_mean(max(table[name].error, MIN_ERROR) for table in tables),
            geometric_mean(table[name].seconds for table in tables),
        )
        for name in MODELS
        if all(name in table for table in tables)
    }
    _print_scores(means)


def _print_scores(scores: dict[str, Score]) -> None:
    errors, seconds = ({name: score[i] for name, score in scores.items()} for i in range(2))
    rows = {
        name: {
            "error": f"{score.error:.4f}",
            "error / ann": format_ratio(name, errors),
            "seconds": f"{score.seconds:.2f}",
            "seconds / ann": format_ratio(name, seconds),
        }
        for name, score in scores.items()
    }
    print_table(rows)


def _score_model(directory: Path, table: str, max_rows: int | None, name: str) -> Score:
    import pandas as pd
    from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

    x = pd.read_csv(directory / f"{table}-train.csv", nrows=max_rows)
    x_test = pd.read_csv(directory / f"{table}-test.csv")
    y, y_test = x.pop("target").to_numpy(), x_test.pop("target").to_numpy()
    is_regression = y.dtype.kind in "if" and len(set(y)) > MAX_NUMERIC_CLASSES
    with use_empty_cache(), warnings.catch_warnings(action="ignore"):
        model, preprocess = MODELS[name]("Regressor" if is_regression else "Classifier", x)
        start_time = time.perf_counter()
        model.fit(preprocess(x), y)
        seconds = time.perf_counter() - start_time
        predicted = (model.predict if is_regression else model.predict_proba)(preprocess(x_test))
    if is_regression:
        error = root_mean_squared_error(y_test, predicted) / y_test.std()
    elif len(classes := np.unique(y)) == 2:
        error = 1 - roc_auc_score(y_test == classes[1], predicted[:, 1])
    else:
        error = log_loss(y_test, predicted, labels=classes)
    return Score(float(error), seconds)


type ModelAndPreprocessor = tuple[Any, Callable[[Any], Any]]


def _make_ann(kind: str, x: Any, preset: str = "auto") -> ModelAndPreprocessor:
    import ann

    return getattr(ann, kind)(preset=preset), lambda table: table


def _make_catboost(kind: str, x: Any) -> ModelAndPreprocessor:
    string_columns = list(x.select_dtypes(exclude=["number", "bool"]))
    model = getattr(import_module("catboost"), f"CatBoost{kind}")(
        cat_features=string_columns, random_seed=0, verbose=False, allow_writing_files=False
    )
    return model, lambda table: table.fillna(dict.fromkeys(string_columns, ""))


def _make_lightgbm(kind: str, x: Any) -> ModelAndPreprocessor:
    dtypes = {name: "category" for name in x.select_dtypes(exclude=["number", "bool"])}
    model = getattr(import_module("lightgbm"), f"LGBM{kind}")(random_state=0, verbose=-1)
    names = [f"x{index}" for index in range(x.shape[1])]  # LightGBM rejects some punctuation
    return model, lambda table: table.astype(dtypes).set_axis(names, axis=1)


def _make_realmlp(kind: str, x: Any) -> ModelAndPreprocessor:
    """Impute medians, because RealMLP rejects missing numeric values."""
    medians = x.median(numeric_only=True)
    dtypes = {name: "category" for name in x if name not in medians}
    model = getattr(import_module("pytabkit"), f"RealMLP_TD_{kind}")(device="cpu", random_state=0)
    return model, lambda table: table.fillna(medians).astype(dtypes)


MODELS: dict[str, Callable[[str, Any], ModelAndPreprocessor]] = {
    "ann": _make_ann,
    "ann-best": partial(_make_ann, preset="best"),
    "CatBoost": _make_catboost,
    "LightGBM": _make_lightgbm,
    "RealMLP": _make_realmlp,
}
OPTIONAL_MODELS = ("ann-best",)  # run only if --contenders names them
