"""The start-up benchmark: the import, `--help`, and a small job including Python's start-up."""

import argparse
import compileall
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from scripts.bench.accuracy import run_command
from scripts.bench.compare import format_ratio, print_speedup, print_table, run_best_of_rounds
from scripts.bench.contenders import CPU_CONTENDERS, make_ann_options
from scripts.bench.data import save_splits
from scripts.bench.measure import measure_training, use_empty_cache
from scripts.bench.workloads import WORKLOADS

ROOT = Path(__file__).parents[2]
COMMANDS = {
    "python": ["-c", "pass"],
    "import ann": ["-c", "import ann"],
    "ann --help": ["-m", "ann", "--help"],
}
LAUNCH_COUNT = 5
SMALL_JOB, EPOCH_COUNT = replace(WORKLOADS["small"], row_count=4000), 10  # on the sample of digits
ANN_CONTENDERS = ("ann", "ann-cold", "ann-train", "ann-train-cold")  # the API and the command


def run_start_up(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    for package in ("ann", "backends"):  # as pip does; PYTHONDONTWRITEBYTECODE may be set
        compileall.compile_dir(ROOT / package, quiet=1)
    launches = {
        name: min(_time_launch(COMMANDS[name]) for _ in range(LAUNCH_COUNT)) for name in COMMANDS
    }
    print_table({name: {"seconds": f"{seconds:.3f}"} for name, seconds in launches.items()})
    print(f"\n{EPOCH_COUNT} epochs of {SMALL_JOB}\nCold: with no compiled code cached", flush=True)
    with save_splits(SMALL_JOB, "sample") as directory:

        def run(name: str) -> tuple[float, float]:
            with use_empty_cache():
                if name in ANN_CONTENDERS and not name.endswith("cold"):
                    _time_job(name, directory)
                return _time_job(name, directory)

        names = dict.fromkeys([*ANN_CONTENDERS, *CPU_CONTENDERS])
        best = run_best_of_rounds(names, run, lambda result: result[0], arguments)
    seconds = {name: result[0] for name, result in best.items()}
    rows = {
        name: {
            "whole job s": f"{job_seconds:.2f}",
            "/ ann": format_ratio(name, seconds),
            "accuracy": f"{accuracy:.2%}",
        }
        for name, (job_seconds, accuracy) in best.items()
    }
    print_table(rows)
    print_speedup(seconds)
    jobs = {name: {"seconds": result[0], "accuracy": result[1]} for name, result in best.items()}
    yield {"launches": launches, "contenders": jobs}


def _time_launch(argv: list[str]) -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, *argv], stdout=subprocess.DEVNULL, check=True, cwd=ROOT)
    return time.perf_counter() - start_time


def _time_job(name: str, directory: Path) -> tuple[float, float]:
    """Return (seconds, accuracy). The command also evaluates each epoch and writes its files."""
    if not name.startswith("ann-train"):
        contender = name.removesuffix("-cold")
        result = measure_training(SMALL_JOB, directory, EPOCH_COUNT, "cpu", contender)
        return result.job_seconds, result.accuracy
    options = make_ann_options(SMALL_JOB) | {
        "data": "sample",
        "epochs": EPOCH_COUNT,
        "device": "cpu",
    }
    options["hidden"] = ",".join(map(str, SMALL_JOB.widths[1:-1]))
    run = run_command([f"--{key.replace('_', '-')}={value}" for key, value in options.items()])
    return run.seconds, run.accuracy
