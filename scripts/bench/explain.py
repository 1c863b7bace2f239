"""The explanation benchmark: the time for 1,000 rows, and the error against exact Shapley values.

All methods explain the same model, and the exact values are relative to the same background.
KernelExplainer runs over a grid of background sizes and coalition counts, so that it is compared at
the cheapest setting that is as accurate as `explain`.
"""

import argparse
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scripts.bench.compare import print_table

TIMED_ROWS, EXACT_ROWS, MAX_TRAINING_ROWS = 1000, 20, 5000
BACKGROUND_ROWS, MAX_COLUMNS = 64, 12  # an exact value takes 2**columns predictions for each row
KERNEL_BACKGROUND_ROWS = (64, 32, 16)
KERNEL_COALITIONS = (32, 48, 64, 80, 96, 128, 192, 256, 512)

type Function = Callable[[NDArray[Any]], NDArray[Any]]


class Result(NamedTuple):
    seconds: float  # of CPU time on one thread, per `TIMED_ROWS`
    error: float  # the RMS error, divided by the RMS of the exact values


def run_explain(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    from threadpoolctl import threadpool_limits

    logging.getLogger("shap").setLevel(logging.WARNING)
    for name, x, y in _iter_tables(arguments.explain):
        print(f"\n{name}: {x.shape[1]} columns", flush=True)
        with threadpool_limits(1):
            results = _compare_explainers(x, y, arguments.rows or MAX_TRAINING_ROWS)
        rows = {
            method: {
                "error": f"{result.error:.1%}",
                "seconds": f"{result.seconds:.1f}",
                "seconds / ann": f"{result.seconds / results['ann'].seconds:.1f}",
            }
            for method, result in results.items()
        }
        print_table(rows)
        yield {"table": name, "contenders": {key: each._asdict() for key, each in results.items()}}


def compute_exact_values(
    function: Function, row: NDArray[Any], background: NDArray[Any]
) -> NDArray[np.float64]:
    """Return the Shapley values of `row` from their definition, by evaluating every coalition."""
    count = len(row)
    masks = np.arange(2**count)[:, None] >> np.arange(count) & 1 == 1
    blends = np.where(masks[:, None], row, background).reshape(-1, count)
    means = function(blends).reshape(len(masks), -1).mean(axis=1, dtype=float)
    weights = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)])
    values = np.zeros(count)
    for column in range(count):
        without = np.flatnonzero(~masks[:, column])
        gains = means[without + 2**column] - means[without]
        values[column] = weights[masks[without].sum(axis=1)] @ gains
    return values


def _iter_tables(requested: list[str]) -> Iterator[tuple[str, NDArray[Any], NDArray[Any]]]:
    """Yield generated data, or the first numeric columns of the tables in a directory."""
    import pandas as pd
    from sklearn.datasets import make_friedman1

    if not requested:
        x, y = make_friedman1(TIMED_ROWS + MAX_TRAINING_ROWS, noise=1, random_state=0)
        yield "friedman1", x, y
    for name in requested[1:]:
        table = pd.read_csv(Path(requested[0], f"{name}-train.csv"))
        x = table.drop(columns="target").select_dtypes("number").iloc[:, :MAX_COLUMNS]
        yield name, x.fillna(x.median()).to_numpy(float), table["target"].to_numpy()


def _compare_explainers(x: NDArray[Any], y: NDArray[Any], max_rows: int) -> dict[str, Result]:
    import shap

    import ann

    rows, training = x[:TIMED_ROWS], slice(TIMED_ROWS, TIMED_ROWS + max_rows)
    model = ann.train(x[training], y[training], threads=1, progress=False)
    background, label = (
        x[training][:BACKGROUND_ROWS],
        None if model.classes is None else model.classes[0],
    )

    def predict(inputs: NDArray[Any]) -> NDArray[Any]:
        return model.predict(inputs) if label is None else model.predict_proba(inputs)[:, 0]

    # This also compiles the prediction step, so that no method is timed with the compilation.
    exact = np.array([compute_exact_values(predict, row, background) for row in rows[:EXACT_ROWS]])

    def measure(explain: Function, timed_rows: NDArray[Any]) -> Result:
        start = time.process_time()
        errors = explain(timed_rows)[:EXACT_ROWS] - exact
        seconds = (time.process_time() - start) * TIMED_ROWS / len(timed_rows)
        return Result(seconds, float(np.linalg.norm(errors) / np.linalg.norm(exact)))

    def measure_kernel(background_rows: int, coalitions: int | str) -> Result:
        """Its time is linear in the rows, so it is extrapolated from `EXACT_ROWS`."""
        summary = shap.kmeans(background, background_rows)
        explainer = shap.KernelExplainer(
            predict, summary if background_rows < len(background) else background
        )
        np.random.seed(0)
        options = {"nsamples": coalitions, "l1_reg": False, "silent": True}
        return measure(lambda inputs: explainer.shap_values(inputs, **options), rows[:EXACT_ROWS])

    own = measure(
        lambda inputs: model.explain(inputs, label, background=background).to_numpy()[:, :-1], rows
    )
    default = matched = measure_kernel(BACKGROUND_ROWS, "auto")
    setting = "default"
    for background_rows in KERNEL_BACKGROUND_ROWS:
        for coalitions in KERNEL_COALITIONS:
            result = measure_kernel(background_rows, coalitions)
            if result.seconds > matched.seconds:
                break
            if result.error <= own.error:
                matched, setting = result, f"{background_rows} rows x {coalitions} coalitions"
        if not setting.startswith(f"{background_rows} "):  # a smaller background has more error
            break
    print(f"  The cheapest KernelExplainer that is as accurate as ann: {setting}.", flush=True)
    return {"ann": own, "KernelExplainer, matched": matched, "KernelExplainer, default": default}
