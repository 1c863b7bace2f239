"""The prediction benchmark: every contender has the same weights, and returns the classes."""

import argparse
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scripts.bench.compare import (
    format_ratio,
    print_speedup,
    print_table,
    run_best_of_rounds,
    select_by_name,
)
from scripts.bench.contenders import train_ann_model
from scripts.bench.data import load_split, save_splits
from scripts.bench.estimators import ESTIMATOR_MODULES, make_estimator
from scripts.bench.measure import run_in_subprocess
from scripts.bench.workloads import WORKLOADS, Job, Predict, Workload

NETWORKS = {
    "image": (WORKLOADS["typical"], 60_000),
    "table": (WORKLOADS["table"], 1_000_000),
    "dense": (replace(WORKLOADS["table"], widths=(300, 200, 90, 30)), 100_000),
}
ROW_COUNTS, SCORED_ROW_COUNT = (1, 10, 100, 1000, 10_000), 1000
MAX_WARM_UP_CALLS, MAX_WARM_UP_SECONDS = 40, 3


class Timing(NamedTuple):
    seconds: dict[int, float]  # by row count
    accuracy: float

    @property
    def log_mean(self) -> float:
        return float(np.log(list(self.seconds.values())).mean())


def time_call(function: Callable[[], object]) -> float:
    """Return the seconds per call, after a warm-up in which a contender may compile."""
    deadline = time.perf_counter() + MAX_WARM_UP_SECONDS
    for _ in range(MAX_WARM_UP_CALLS):
        if time.perf_counter() < deadline:
            function()
    timer = timeit.Timer(function)
    call_count, _ = timer.autorange()
    return min(timer.repeat(3, call_count)) / call_count


def run_predict(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for workload, bulk_rows in select_by_name(NETWORKS, arguments.predict):
        workload = replace(workload, row_count=arguments.rows or 10_000)
        bulk_rows = arguments.rows or bulk_rows
        row_counts = [count for count in ROW_COUNTS if count < bulk_rows] + [bulk_rows]
        with save_splits(workload, arguments.data) as directory:
            run_in_subprocess(_save_model, workload, directory)
            run = partial(run_in_subprocess, _time_predictor, workload, directory, row_counts)
            print(f"\nPredicting with {'-'.join(map(str, workload.widths))}", flush=True)
            best = run_best_of_rounds(PREDICTORS, run, attrgetter("log_mean"), arguments)
        for row_count in row_counts:
            seconds = {name: result.seconds[row_count] for name, result in best.items()}
            digits = 4 if row_count < 10_000 else 1
            cells = {
                name: {
                    f"ms for {row_count:,}": f"{1000 * seconds[name]:,.{digits}f}",
                    "/ ann": format_ratio(name, seconds),
                    "accuracy": f"{result.accuracy:.2%}",
                }
                for name, result in best.items()
            }
            print_table(cells)
            print_speedup(seconds)
        measured = {name: result._asdict() for name, result in best.items()}
        yield {"widths": workload.widths, "bulk_rows": bulk_rows, "contenders": measured}


def _save_model(workload: Workload, directory: Path) -> None:
    model = train_ann_model(Job(workload, *load_split(directory, "train"), 3, "cpu", lambda: None))
    model.save(directory / "model.safetensors")
    np.savez(directory / "layers.npz", *model.weights, *model.biases)


def _time_predictor(
    workload: Workload, directory: Path, row_counts: list[int], name: str
) -> Timing:
    predict, (x, y) = PREDICTORS[name](workload, directory), load_split(directory, "test")
    inputs = [np.resize(x, (row_count, x.shape[1])) for row_count in row_counts]
    seconds = {len(rows): time_call(partial(predict, rows)) for rows in inputs}
    # Single rows and bulk inputs may run different code, so report the lower accuracy.
    by_row = np.concatenate([predict(row[None]) for row in x[:SCORED_ROW_COUNT]])
    in_bulk = predict(inputs[-1])[:SCORED_ROW_COUNT]
    accuracy = min(float(np.mean(result == y[: len(result)])) for result in (by_row, in_bulk))
    return Timing(seconds, accuracy)


def _load_layers(directory: Path) -> tuple[list[Any], list[Any]]:
    """Return the lists of weights and of biases."""
    with np.load(directory / "layers.npz") as archive:
        arrays = list(archive.values())
    return arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]


def _load_ann_predictor(workload: Workload, directory: Path) -> Predict:
    import ann

    return partial(ann.load(directory / "model.safetensors").predict, device="cpu")


def _load_estimator_predictor(name: str, workload: Workload, directory: Path) -> Predict:
    model, (x, y) = make_estimator(name, workload, 1), load_split(directory, "train")
    model.partial_fit(x[: workload.batch_size], y[: workload.batch_size], classes=np.unique(y))
    weights, biases = _load_layers(directory)
    if workload.widths[-1] == 2:  # a binary classifier has a single logistic output
        weights[-1], biases[-1] = np.diff(weights[-1]), np.diff(biases[-1])
    model.coefs_, model.intercepts_ = weights, biases
    predict: Predict = model.predict
    return predict


def _load_onnx_predictor(workload: Workload, directory: Path) -> Predict:
    """Run a minimal MatMul, Add and Relu graph, without the input validation of ann's export."""
    from joblib import cpu_count

    try:
        onnxruntime = import_module("onnxruntime")
        from onnx import TensorProto, helper, numpy_helper
    except ImportError as error:
        command = "pip install onnx onnxruntime (it has no wheel for Python 3.15)"
        raise ImportError(f"{error}. Install ONNX Runtime with: {command}") from None
    nodes, constants, name = [], [], "x"
    for i, (weights, biases) in enumerate(zip(*_load_layers(directory), strict=True)):
        constants += [
            numpy_helper.from_array(weights, f"w{i}"),
            numpy_helper.from_array(biases, f"b{i}"),
        ]
        nodes += [
            helper.make_node("MatMul", [name, f"w{i}"], [f"p{i}"]),
            helper.make_node("Add", [f"p{i}", f"b{i}"], [f"z{i}"]),
            helper.make_node("Relu", [f"z{i}"], [name := f"a{i}"]),
        ]
    nodes[-1] = helper.make_node("ArgMax", nodes[-1].input, ["class"], axis=1, keepdims=0)
    input_info = helper.make_tensor_value_info("x", TensorProto.FLOAT, [None, workload.widths[0]])
    output_info = helper.make_tensor_value_info("class", TensorProto.INT64, [None])
    graph = helper.make_graph(nodes, "network", [input_info], [output_info], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cpu_count(only_physical_cores=True)  # it ignores `taskset`
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {"x": x})[0]


PREDICTORS: dict[str, Callable[[Workload, Path], Predict]] = {
    "ann": _load_ann_predictor,
    **{name: partial(_load_estimator_predictor, name) for name in ESTIMATOR_MODULES},
    "ONNX-Runtime": _load_onnx_predictor,
}
