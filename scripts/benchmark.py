"""Benchmark ann and its peers: by default, a training epoch. Needs `pip install ".[bench]"`."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.bench.accuracy import COMMANDS, run_accuracy
from scripts.bench.compare import select_by_name
from scripts.bench.drop_in import run_drop_in
from scripts.bench.explain import run_explain
from scripts.bench.gpu_jobs import PRESETS, run_gpu_jobs
from scripts.bench.network import run_network
from scripts.bench.predict import NETWORKS, run_predict
from scripts.bench.sharing import run_sharing
from scripts.bench.speed import run_speed
from scripts.bench.start_up import run_start_up
from scripts.bench.tables import run_tables
from scripts.bench.workloads import (
    FEATURES,
    GPU_WORKLOADS,
    SPARSE,
    WORKLOADS,
    Workload,
    make_random_workloads,
)

# If set, these slow NumPy and scikit-learn, which would bias the comparison towards ann.
BLAS_OVERRIDE_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def main(argv: list[str] | None = None) -> None:
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    if arguments.epochs is None:
        arguments.epochs = 4 if arguments.device == "cpu" else 12
    if arguments.epochs < 2:
        parser.error("--epochs must be 2 or more")
    for name in BLAS_OVERRIDE_VARIABLES:
        os.environ.pop(name, None)
    results = list(_run_benchmark(arguments))
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", default="mnist", help="MNIST directory (default: download it)")
    add("--contenders", nargs="+", metavar="NAME", help="names to run (default: all)")
    add("--rounds", type=int, default=1, help="runs per contender; the fastest counts")
    add("--rows", type=int, metavar="N", help="maximum number of training rows")
    add("--json", type=Path, metavar="FILE", help="also write the results to FILE")

    epoch = parser.add_argument_group("an epoch of training")
    add = epoch.add_mutually_exclusive_group().add_argument
    add("--workloads", nargs="+", choices=GPU_WORKLOADS, help="default: all (on a CPU, five)")
    add("--random", type=int, metavar="N", help="run N random workloads")
    add("--features", nargs="*", choices=FEATURES, help="feature workloads (default: all)")
    add("--sparse", action="store_true", help="run the SciPy sparse workload")
    add = epoch.add_argument
    add("--seed", type=int, default=0, help="seed of --random")
    add("--device", default="cpu", help="cpu or cuda")
    add("--precision", choices=["float32", "bfloat16"], help="for ann and PyTorch-bfloat16")
    add("--epochs", type=int, help="epoch count (default: 4 on a CPU, 12 on a GPU)")

    others = parser.add_argument_group("other benchmarks")
    add = others.add_mutually_exclusive_group().add_argument
    add("--accuracy", nargs="*", choices=COMMANDS, help="time to accuracy (default: all but best)")
    add("--tables", nargs="+", metavar=("DIR", "NAME"), help="NAME-train.csv and NAME-test.csv")
    add("--predict", nargs="*", choices=NETWORKS, help="prediction time (default: all)")
    add("--explain", nargs="*", metavar="DIR NAME", help="explain against shap.KernelExplainer")
    add("--jobs", nargs="*", choices=PRESETS, help="end-to-end ann.train on MNIST, on a GPU")
    add("--drop-in", action="store_true", help="MLPClassifier.fit in ann and scikit-learn")
    add("--network", action="store_true", help="Network.forward and .gradients against PyTorch")
    add("--start-up", action="store_true", help="import, --help and a small end-to-end job")
    add("--sharing", action="store_true", help="two concurrent jobs against one alone")
    add = others.add_argument
    add("--fashion", default="fashion-mnist", help="Fashion-MNIST directory for --accuracy")
    add("--plot", type=Path, metavar="FILE", help="plot --accuracy against time to FILE")
    return parser


def _run_benchmark(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    if arguments.accuracy is not None:
        return run_accuracy(arguments)
    if arguments.tables:
        return run_tables(arguments)
    if arguments.predict is not None:
        return run_predict(arguments)
    if arguments.explain is not None:
        return run_explain(arguments)
    if arguments.jobs is not None:
        return run_gpu_jobs(arguments)
    if arguments.drop_in:
        return run_drop_in(arguments)
    if arguments.network:
        return run_network(arguments)
    if arguments.start_up:
        return run_start_up(arguments)
    run = run_sharing if arguments.sharing else run_speed
    return run(_select_workloads(arguments), arguments)


def _select_workloads(arguments: argparse.Namespace) -> list[Workload]:
    if arguments.random:
        workloads = make_random_workloads(arguments.random, arguments.seed)
    elif arguments.features is not None:
        workloads = select_by_name(FEATURES, arguments.features)
    else:
        defaults = WORKLOADS if arguments.device == "cpu" else GPU_WORKLOADS
        names = arguments.workloads or list(defaults)
        workloads = [SPARSE] if arguments.sparse else select_by_name(GPU_WORKLOADS, names)
    return [
        replace(workload, precision=arguments.precision or workload.precision).limit_rows(
            arguments.rows
        )
        for workload in workloads
    ]


if __name__ == "__main__":
    main()
