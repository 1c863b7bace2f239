"""The public entry point for training, `ann.train`."""

import inspect
import logging
import os
import re
import textwrap
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np

from ann.config.presets import Options
from ann.config.settings import OPTION_PARSERS, Settings, check_option_names, parse_options
from ann.core.activations import Activation
from ann.core.losses import Loss
from ann.data.dataset import Samples
from ann.model.model import Model
from ann.model.serialization import CHECKPOINT_FILE
from ann.readers.options import STRING_OPTIONS, USER_OPTIONS
from ann.training.checkpoint import CheckpointManager
from ann.training.datasets import (
    DataLoaderSpec,
    LoadedData,
    is_data,
    load_datasets,
    resolve_source_validation,
    set_streamed_splits,
    sync_streamed_splits,
    wrap_paths,
)
from ann.training.device import choose_backend, exceeds_device_memory
from ann.training.distributed.process_group import ProcessGroup
from ann.training.distributed.setup import (
    check_equal_across_ranks,
    init_process_group,
    sync_options,
)
from ann.training.finalize import finalize_model
from ann.training.loop import EpochCallback, Trainer
from ann.training.messages import format_divergence_message, log_run_start, log_time_limit
from ann.training.metric_options import check_metric_options
from ann.training.output_directory import lock_output_directory, write_run
from ann.training.plan import TrainingPlan, build_training_plan, fit_preprocessing
from ann.training.refit import refit_model
from ann.training.reporting import format_reproduction_command, get_start_origin, write_report
from ann.training.resume import RunStart, resolve_run_start
from ann.training.rng import resolve_seed
from ann.training.state import init_run_state
from ann.training.time_limit import Deadline
from ann.utils.arrays import use_array_device
from ann.utils.errors import DivergedError, InputError

MODULE_PREFIX = r"(collections\.abc|ann\.core\.\w+)\."

log = logging.getLogger("ann")


def _document_options[**P](function: Callable[P, Model]) -> Callable[P, Model]:
    """Add the help text of each option to the docstring, and reject misspelled options."""
    parameters = inspect.signature(function).parameters

    @wraps(function)
    def call_with_known_options(*args: P.args, **kwargs: P.kwargs) -> Model:
        check_option_names(kwargs, parameters)
        return function(*args, **kwargs)

    descriptions = {
        name: f"For {'paths and DataFrames' if name == 'target' else 'paths'}: {option['help']}."
        for name, option in USER_OPTIONS.items()
    }
    for entry in fields(Settings):
        text = entry.metadata["help"]
        descriptions[entry.name] = f"{text[0].upper()}{text[1:]}."
        if entry.default is not None:
            descriptions[entry.name] += f" Base default: ``{entry.default!r}``."
    lines = ["Other Parameters", "----------------"]
    for name, parameter in parameters.items():
        if name in descriptions and name != "validation":  # it also takes data: see Parameters
            annotation = inspect.formatannotation(parameter.annotation).removesuffix(" | None")
            lines.append(f"{name} : {re.sub(MODULE_PREFIX, '', annotation)}, optional")
            lines += [f"    {line}" for line in textwrap.wrap(descriptions[name], 84)]
    docstring = inspect.getdoc(function) or ""  # python -OO strips docstrings
    section = "\n".join([*lines, "", "Raises\n"])
    call_with_known_options.__doc__ = docstring.replace("Raises\n", section)
    return call_with_known_options


@_document_options
def train(
    x: Any = None,
    y: Any = None,
    *,
    test_data: Any = None,
    validation: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    image_shape: tuple[int, ...] | None = None,
    on_epoch: EpochCallback | None = None,
    start: Model | str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    mpi: bool | None = None,
    random_state: int | np.random.RandomState | None = None,
    # The fields of `Settings`, which defines their defaults, validation and help text.
    preset: str | None = None,
    hidden: int | Iterable[int] | str | None = None,
    activation: str | Activation | Iterable[str | Activation] | None = None,
    loss: str | Loss | None = None,
    quantile: float | None = None,
    huber_delta: float | None = None,
    embedding: int | None = None,
    periodic: int | None = None,
    target_encoding: bool | None = None,
    lookup_rate: float | None = None,
    gates: bool | None = None,
    gate_decay: float | None = None,
    init: str | None = None,
    optimizer: str | None = None,
    learning_rate: float | Iterable[float] | None = None,
    first_layer_rate: float | None = None,
    momentum: float | None = None,
    beta2: float | None = None,
    epsilon: float | None = None,
    schedule: str | None = None,
    warmup: float | None = None,
    averaging: float | None = None,
    epochs: int | None = None,
    batch_size: int | str | None = None,
    shuffle: bool | None = None,
    seed: int | Iterable[int] | None = None,
    weight_decay: float | None = None,
    dropout: float | None = None,
    label_smoothing: float | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    augment: bool | None = None,
    distortion: float | None = None,
    jitter: float | None = None,
    synthetic_digits: int | None = None,
    hard_fraction: float | None = None,
    ensemble: int | None = None,
    variants: str | Iterable[Mapping[str, Any]] | None = None,
    selection: bool | None = None,
    bagging: bool | None = None,
    patience: int | None = None,
    time_limit: float | None = None,
    metric: str | None = None,
    decision_threshold: float | str | None = None,
    threshold: float | None = None,
    goal: float | None = None,
    test_threshold: float | None = None,
    task: str | None = None,
    target_transform: str | None = None,
    extrapolate: bool | None = None,
    preprocess: str | None = None,
    moment_grid: int | None = None,
    categorical_columns: str | Iterable[str] | None = None,
    numeric_columns: str | Iterable[str] | None = None,
    text_columns: str | Iterable[str] | None = None,
    drop_columns: str | Iterable[str] | None = None,
    day_first: bool | None = None,
    date_format: str | None = None,
    classes: Iterable[Any] | None = None,
    limit: int | None = None,
    test_fraction: float | None = None,
    group_column: str | None = None,
    time_column: str | None = None,
    device: str | None = None,
    fallback: bool | None = None,
    precision: str | None = None,
    compile: bool | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    report: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    # The user options of `ReadOptions`.
    target: str | int | Sequence[str | int] | None = None,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    x_variable: str | None = None,
    y_variable: str | None = None,
    samples_in: str | None = None,
    transpose_images: bool | None = None,
) -> Model:
    """Train a fully connected network.

    The keywords from `preset` on are also the flags of ``ann train``. One that is None takes the
    preset's value, or else its base default. Those from `target` on are passed to `load_data` for
    every path.

    Parameters
    ----------
    x : array-like, sparse matrix, DataFrame, Dataset or path, optional
        Training inputs, of shape (n_samples, n_features), or (n_samples, height, width[, channels])
        for images. A string may also name a built-in data set, such as "sample". It may be omitted
        only with `resume`, if that run read it from a file.
    y : array-like of shape (n_samples,) or (n_samples, n_outputs), optional
        Labels, one-hot rows or regression targets. Required unless `x` is a Dataset or a path,
        or a DataFrame with a `target` column. A matrix of 0 and 1 is multilabel.
    test_data : tuple of (x, y), Dataset or path, optional
        Evaluated after each epoch. It never affects the weights.
    validation : float, tuple of (x, y), Dataset or path, optional
        Validation data, or the fraction of the training rows to hold out for it. It selects the
        epoch whose weights are kept. By default, the preset decides.
    sample_weight : array-like of shape (n_samples,), optional
        Non-negative weight of each training row in the loss. By default, all are equal.
    groups : array-like of shape (n_samples,), optional
        The group of each training row, instead of `group_column`. No split divides a group.
    image_shape : tuple of int, optional
        (height, width) or (height, width, channels), if the rows of `x` are flattened images.
    on_epoch : callable, optional
        Called with each new record of `Model.history`. Returning True stops training.
    start : Model or path, optional
        A model to train further. Its architecture and preprocessing are kept, and it is not
        modified.
    resume : path, optional
        The output directory of a run to continue from its checkpoint.
    mpi : bool, optional
        Whether all MPI ranks train one model, which each returns. Only rank 0 then calls
        `on_epoch` and writes files. By default, True under mpiexec or srun.
    random_state : int or RandomState, optional
        scikit-learn's name for `seed`. A RandomState draws a new seed for each run.

    Returns
    -------
    model : Model
        The trained model. After Ctrl-C, the model so far.

    Raises
    ------
    InputError
        If the data or an option is invalid, if the network does not fit in memory, or if `out`
        is not writable or already holds a run.
    DivergedError
        If the loss becomes NaN or infinite. Its `model` has the last finite weights, if any.
    OSError
        If the model cannot be written to `out`. Its `model` is the trained model.

    Examples
    --------
    >>> model = ann.train("sample", hidden=(256, 128), epochs=5)
    >>> accuracy = model.metrics["test"]["accuracy"]
    """
    arguments = dict(locals())
    start_time = time.perf_counter()
    if on_epoch is not None and not callable(on_epoch):
        raise InputError(f"on_epoch must be callable, not {type(on_epoch).__name__}.")
    if isinstance(resume, str | os.PathLike) and Path(resume).name == CHECKPOINT_FILE:
        resume = Path(resume).parent
    options = {name: arguments[name] for name in OPTION_PARSERS}
    options["seed"] = resolve_seed(seed, random_state)
    sources = {"x": x, "test_data": test_data, "validation": None}
    if is_data(validation):
        sources["validation"], options["validation"] = validation, 0
    with init_process_group(mpi) as process_group, ExitStack() as stack:
        options = sync_options(_parse_run_options(options, start, resume), process_group)
        directory = None
        if out := options.get("out"):
            lock = lock_output_directory(out, resuming=resume is not None)
            directory = stack.enter_context(lock) if process_group.is_root else Path(out)
        resume_directory = None if resume is None else directory
        run_start = resolve_run_start(options, start, resume_directory, process_group)
        if isinstance(x, DataLoaderSpec):  # only the CLI passes one
            run_start = run_start.add_default_test_fraction()

        read_options = {name: arguments[name] for name in USER_OPTIONS}
        read_options |= {name: options.get(name) for name in STRING_OPTIONS}
        sources = wrap_paths(sources, read_options)
        loaded = load_datasets(sources, y, image_shape, run_start.model, run_start.origins)
        loaded = resolve_source_validation(loaded, run_start)
        time_limit = run_start.options.get("time_limit")
        deadline = Deadline(time_limit, start_time, process_group) if time_limit else None
        loaded, trainer = _create_trainer(
            loaded, sample_weight, groups, run_start, process_group, deadline
        )

        start_time -= run_start.seconds
        origins = run_start.origins | get_start_origin(start) | loaded.origins
        checkpoints = CheckpointManager(directory, trainer, origins, loaded.streamed, start_time)
        stack.enter_context(process_group.defer_signals(saves_files=directory is not None))
        with checkpoints.save_on_error():
            stop_reason = trainer.run(on_epoch, checkpoints.save_if_due, deadline)
        checkpoints.save()
        validated_model, logits = finalize_model(trainer, stop_reason)
        model, logits = refit_model(trainer, validated_model, logits, "start" in origins)
        model.metrics["seconds"] = process_group.broadcast(time.perf_counter() - start_time)
        log_time_limit(model, model.metrics["seconds"] - run_start.seconds)
        if directory and process_group.is_root:
            write_run(directory, model)
            arrays = {"sample_weight": sample_weight, "groups": groups, "image_shape": image_shape}
            origins |= {name: None for name, value in arrays.items() if value is not None}
            command = format_reproduction_command(run_start.options, origins)
            write_report(directory, model, trainer.plan, logits, command, validated_model)
    if model.metrics["stopped"] == "diverged":
        raise DivergedError(format_divergence_message(trainer, directory), model)
    return model


def _parse_run_options(options: Options, start: Any, resume: Any) -> Options:
    options = parse_options(options)
    if resume is not None:
        options = parse_options({"out": resume}) | options
        if start is not None or Path(options["out"]) != Path(resume):
            raise InputError("resume writes to the run's own directory. Do not pass out or start.")
    return options


def _choose_sampled_row_count(
    samples: Samples, run_start: RunStart, deadline: Deadline | None
) -> int | None:
    """A resumed run repeats its sample. A start model needs all rows, to repeat its split."""
    if run_start.checkpoint and (record := run_start.split_record):
        return record.sampled_row_count
    if not deadline or run_start.model or samples.on_disk or not hasattr(samples.x, "columns"):
        return None
    from ann.training.text_budget import count_affordable_rows  # imports pandas

    return count_affordable_rows(samples.x, run_start.options.get("drop_columns", ()), deadline)


def _create_trainer(
    loaded: LoadedData,
    sample_weight: Any,
    groups: Any,
    run_start: RunStart,
    process_group: ProcessGroup,
    deadline: Deadline | None,
) -> tuple[LoadedData, Trainer]:
    """Return `loaded`, in which more splits may now be streamed, and the trainer."""
    model, split_record = run_start.model, run_start.split_record
    options, checkpoint = run_start.options, run_start.checkpoint

    def make_plan(loaded: LoadedData) -> TrainingPlan:
        with use_array_device(loaded.data.train.x):
            preprocessing = fit_preprocessing(
                loaded.data,
                options,
                loaded.validation,
                sample_weight,
                model,
                split_record,
                groups,
                is_resumed=bool(checkpoint),
            )
            plan = build_training_plan(preprocessing, model, split_record)
            record = replace(plan.split_record, sampled_row_count=sampled_row_count)
            plan = replace(plan, split_record=record)
            if process_group.size > 1:
                check_equal_across_ranks(process_group, plan.checksums, "data")
            return plan

    if checkpoint:
        loaded = set_streamed_splits(loaded, checkpoint.streamed)
    else:
        loaded = sync_streamed_splits(loaded, process_group)
    sampled_row_count = _choose_sampled_row_count(loaded.data.train, run_start, deadline)
    if sampled_row_count:
        from ann.training.text_budget import sample_rows

        rows, sample_weight, groups = sample_rows(
            loaded.data.train, sample_weight, groups, sampled_row_count
        )
        loaded = replace(loaded, data=replace(loaded.data, train=rows))
    plan = make_plan(loaded)
    check_metric_options(plan)
    with use_array_device(loaded.data.train.x):
        resume_state = run_start.get_resume_state(plan)
    backend = choose_backend(plan, process_group)
    if not checkpoint and any(process_group.all_gather(exceeds_device_memory(plan, backend))):
        log.info("The data is too large for %s, so it is streamed.", backend.device)
        plan = make_plan(loaded := set_streamed_splits(loaded, loaded.splits))
    start = resume_state or init_run_state(plan, model)
    trainer = Trainer(backend, plan, start, process_group=process_group)
    log_run_start(trainer, resume_state)
    return loaded, trainer
