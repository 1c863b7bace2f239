"""Train a network, and save it with its metrics."""

import argparse
import logging
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from ann.cli.data_options import add_data_options, load_dataset
from ann.cli.output import discard_output, format_score, format_scores, format_sweep, write_output
from ann.config.metric_names import METRICS
from ann.config.settings import COLUMN_TYPE_OPTIONS, OPTION_PARSERS, Settings
from ann.config.validators import parse_flag
from ann.utils.errors import InputError
from ann.utils.launcher import is_non_root_rank

if TYPE_CHECKING:
    from ann.model.model import Model

# Suffixes of history keys. A regression records R² in every run, and it only mirrors the RMSE.
PRINTED_METRICS = tuple(f"_{name}" for name in METRICS if name != "r2")
EPOCH_PRINT_INTERVAL = 100

log = logging.getLogger("ann")


class JoinValues(argparse.Action):
    """Join the values of a repeated flag with commas."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        previous = getattr(namespace, self.dest)
        setattr(namespace, self.dest, f"{previous},{values}" if previous else values)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ann train [--data DATA] [options] [--out DIR]"
    parser.add_argument(
        "--data",
        help="a file, a directory, sample (the default: 5,000 digits), mnist or fashion-mnist",
    )
    parser.add_argument("--test-data", metavar="DATA", help="test data; it never affects training")
    parser.add_argument("--resume", metavar="DIR", help="continue the run in this directory")
    parser.add_argument("--start", metavar="MODEL", help="initialize from this trained model")
    parser.add_argument(
        "--mpi",
        action=argparse.BooleanOptionalAction,
        help="train one model across MPI ranks (default: on under mpiexec and srun)",
    )
    add_data_options(parser)
    for option in fields(Settings):
        name, help = "--" + option.name.replace("_", "-"), option.metadata["help"]
        if option.metadata["parser"] is parse_flag:
            parser.add_argument(name, action=argparse.BooleanOptionalAction, help=help)
        elif option.name in COLUMN_TYPE_OPTIONS:
            parser.add_argument(name, action=JoinValues, metavar="A,B", help=help)
        else:
            parser.add_argument(name, metavar=option.name.split("_")[-1].upper(), help=help)


def run(arguments: argparse.Namespace) -> None:
    from ann.training.api import train
    from ann.training.datasets import DataLoaderSpec

    options = _parse_options(arguments)
    sources = {"x": arguments.data, "test_data": arguments.test_data}
    if arguments.data is None and arguments.resume is None:
        sources["x"] = "sample"
    if "validation" not in options:
        sources["validation"] = arguments.validation
    for name, source in sources.items():
        if source is not None:
            options[name] = DataLoaderSpec(partial(load_dataset, source, arguments))
    start = arguments.start or None
    with _print_epochs() as on_epoch:
        model = train(
            start=start, resume=arguments.resume, mpi=arguments.mpi, on_epoch=on_epoch, **options
        )
    if not is_non_root_rank(arguments.mpi):
        _print_results(model)
    if model.metrics["stopped"] == "interrupted":
        raise KeyboardInterrupt


def _print_results(model: "Model") -> None:
    if "sweep" in model.metrics:
        write_output(format_sweep(model.metrics["sweep"]) + "\n")
    if "test" in model.metrics:
        write_output(format_scores(model, model.metrics["test"], "Test") + "\n")
    if "test" in model.maybe_seen:
        write_output("Possible data leakage: the starting model may have trained on these rows.\n")
    log.info("Trained in %.1f s, and saved in %s", model.metrics["seconds"], model.settings.out)


def _parse_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if arguments.resume is None:
        options["out"] = time.strftime("runs/%Y%m%d-%H%M%S-") + secrets.token_hex(2)
    for name, parse in OPTION_PARSERS.items():
        value = getattr(arguments, name)
        if value is None or (name == "validation" and not _is_number(value)):
            continue
        try:
            options[name] = parse(value)
        except ValueError as error:
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} must be {error}, not {value!r}.") from None
    return options


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


@contextmanager
def _print_epochs() -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a callback that prints the first 100 epochs, every 100th, and the last on exit."""
    skipped: dict[str, Any] | None = None

    def on_epoch(record: dict[str, Any]) -> None:
        nonlocal skipped
        epoch, skipped = record["epoch"], record
        if epoch <= EPOCH_PRINT_INTERVAL or epoch % EPOCH_PRINT_INTERVAL == 0:
            skipped = None
            _print_epoch(record)

    try:
        yield on_epoch
    finally:
        if skipped:
            _print_epoch(skipped)


def _print_epoch(record: dict[str, Any]) -> None:
    cells = [f"epoch {record['epoch']:>3}", f"loss {record['loss']:.4f}"]
    for name, value in record.items():
        if name.endswith(PRINTED_METRICS):
            cells.append(f"{name.replace('_', ' ')} {format_score(name, value)}")
    if sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr, flush=True)  # clear the progress bar
    try:
        write_output("  ".join([*cells, f"{record['seconds']:.2f} s\n"]))
    except BrokenPipeError:  # continue training, so that the model is saved
        discard_output()
