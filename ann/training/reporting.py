"""Write the report of a run, with the command that repeats it."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import DEFAULT_TEST_FRACTION, OPTION_PARSERS
from ann.config.variants import format_variant
from ann.core.custom import CustomFormula
from ann.inference.model import Predictions
from ann.model.model import Model
from ann.training.evaluator import get_logit_sample
from ann.training.plan import TrainingPlan
from ann.training.target_encoding import exclude_fold
from ann.utils.arrays import sample_indices
from ann.utils.shell import format_command

REPORT_FILE = "report.html"
# The plots use a sample of larger data, to bound the time of the report.
MAX_TRAINING_ROWS, MAX_HELD_OUT_ROWS = 2000, 200_000

log = logging.getLogger("ann")

DATA_FLAGS = {"x": "data", "test_data": "test_data", "validation": "validation"}


def write_report(
    directory: Path,
    model: Model,
    plan: TrainingPlan,
    split_logits: dict[str, NDArray[Any]],
    command: str,
    validated_model: Model,
) -> None:
    """Write report.html, and log any failure, because the model is already saved.

    `split_logits` has the logits of the sample of each evaluated split, by split name.
    `validated_model` made the validation logits. It is `model`, unless that was refitted.
    """
    path = directory / REPORT_FILE
    try:
        path.unlink(missing_ok=True)  # a resumed run must not keep the page of an earlier model
        if model.settings.report:
            _write_page(path, model, plan, split_logits, command, validated_model)
    except Exception as error:
        log.warning("The model is saved, but its report could not be written: %r", error)


def _write_page(
    path: Path,
    model: Model,
    plan: TrainingPlan,
    split_logits: dict[str, NDArray[Any]],
    command: str,
    validated_model: Model,
) -> None:
    from ann.report.page import write_page

    name, _ = plan.splits.to_dict().popitem()  # test, or else validation, or else training
    rows = get_logit_sample(plan, name)
    fold_models = []
    if (logits := split_logits.get(name)) is None:
        rows = rows.select(sample_indices(len(rows.row_indices), MAX_TRAINING_ROWS))
        logits = model.compute_logits(rows.matrix, rows.row_indices)
    else:
        indices = sample_indices(len(logits), MAX_HELD_OUT_ROWS)
        if name == "validation":
            fold_models = _get_fold_models(validated_model, plan, indices, len(logits))
        rows, logits = rows.select(indices), logits[indices]
    predictions = Predictions(
        model, name, rows.matrix, rows.row_indices, rows.y, logits, fold_models
    )
    write_page(path, model, predictions, command)
    log.info("Report: %s", path)


def _get_fold_models(
    model: Model, plan: TrainingPlan, indices: NDArray[np.intp], row_count: int
) -> list[tuple[Model, NDArray[np.intp]]]:
    """Pair the members of each fold with its entries of `indices`, which sample `row_count`."""
    if (folds := plan.train.folds) is None:
        return [(model, np.arange(len(indices)))]
    member_count, fold_indices = len(model.members) // len(folds), indices * len(folds) // row_count
    return [
        (
            replace(
                model,
                scaling=exclude_fold(
                    plan.settings, model.scaling, plan.target_encoder, plan.train, fold
                )
                if plan.fold_statistics
                else model.scaling,
                members=model.members[fold * member_count : (fold + 1) * member_count],
            ),
            np.flatnonzero(fold_indices == fold),
        )
        for fold in np.unique(fold_indices).tolist()
    ]


def get_start_origin(start: Any) -> dict[str, Any]:
    """Return the entry of the `start` argument in a run's origins."""
    if isinstance(start, str | os.PathLike):
        return {"start": {"arguments": {"source": str(Path(start).expanduser().resolve())}}}
    return {} if start is None else {"start": None}


def format_reproduction_command(options: dict[str, Any], origins: dict[str, Any]) -> str:
    """Return an `ann train` command, or a Python call if the CLI cannot express the run.

    `origins` has the `load_data` arguments of each data argument, or None for one in memory.
    """
    # A second run needs its own output directory, and validation data replaces the fraction.
    options = {name: value for name, value in options.items() if name not in ("out", *origins)}
    sources = {
        name: origin and _shorten_arguments(origin["arguments"]) for name, origin in origins.items()
    }
    if not (all(sources.values()) and all(_is_valid_as_flag(*item) for item in options.items())):
        return _format_python_call(options, sources)
    read_options, *other_read_options = (
        _shorten_arguments(sources[name] | {"source": None})
        for name in DATA_FLAGS
        if name in sources
    )
    if any(other not in ({}, read_options) for other in other_read_options):
        return _format_python_call(options, sources)  # the CLI has one set of read options
    paths = {DATA_FLAGS.get(name, name): source["source"] for name, source in sources.items()}
    if options.setdefault("test_fraction", 0) == DEFAULT_TEST_FRACTION and "start" not in sources:
        del options["test_fraction"]
    flags = (_format_flag(*item) for item in (paths | read_options | options).items())
    return format_command("ann", "train", *(token for tokens in flags for token in tokens))


def _shorten_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Drop the arguments that are None, and make a source in the working directory relative."""
    arguments = {name: value for name, value in arguments.items() if value is not None}
    if "source" in arguments and Path.cwd() in (path := Path(arguments["source"])).parents:
        # Without "./", a directory called mnist would name the built-in data set.
        arguments["source"] = f"./{path.relative_to(Path.cwd())}"
    return arguments


def _format_flag(name: str, value: Any) -> list[str]:
    if name == "target" and isinstance(value, list | tuple):
        return [token for column in value for token in _format_flag(name, column)]
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    text = _format_value(value)
    return [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]


def _format_value(value: Any) -> str:
    if isinstance(value, tuple) and value and isinstance(value[0], dict):
        return "; ".join(map(format_variant, value))
    if isinstance(value, dict):
        return ",".join(f"{label}={weight}" for label, weight in value.items())
    return (",".join(map(str, value)) or "none") if isinstance(value, tuple) else str(value)


def _is_valid_as_flag(name: str, value: Any) -> bool:
    """Return whether the flag parses back to `value`, which a label with a comma may prevent."""
    if not isinstance(value, tuple | dict):
        return not isinstance(value, CustomFormula)
    try:
        return bool(OPTION_PARSERS[name](_format_value(value)) == value)
    except ValueError:
        return False


def _format_python_call(options: dict[str, Any], sources: dict[str, Any]) -> str:
    arguments = []
    for name, source in sources.items():
        if not source:
            arguments.append("x, y" if name == "x" else f"{name}={name}")
            continue
        read_options = [f"{key}={value!r}" for key, value in source.items() if key != "source"]
        data = repr(source["source"])
        data = f"ann.load_data({', '.join([data, *read_options])})" if read_options else data
        arguments.append(data if name == "x" else f"{name}={data}")
    arguments.sort(key=lambda text: text.startswith("start="))
    arguments += [f"{name}={value!r}" for name, value in options.items()]
    return f"ann.train({', '.join(arguments)})"
