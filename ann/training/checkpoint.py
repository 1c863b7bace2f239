"""The checkpoint file (the best model so far plus the run state), and when to write it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ann.backends import tree_map
from ann.core.network import Layer
from ann.core.step import TrainState
from ann.model.model import Model
from ann.model.serialization import (
    CHECKPOINT_FILE,
    assemble_model,
    read_model_file,
    wrap_corruption_errors,
    write_model,
)
from ann.model.stored_formulas import Formulas
from ann.training.loop import Trainer
from ann.training.members import init_train_state
from ann.training.state import RunState, Trial, select_best_trial
from ann.training.variant_tracking import VariantProgress
from ann.utils.errors import InputError

VERSION = 1  # of the run state; the model format has its own version

MIN_CHECKPOINT_INTERVAL_SECONDS, MAX_CHECKPOINT_INTERVAL_SECONDS = 1.0, 600.0
CHECKPOINT_INTERVAL_FRACTION = 0.1  # of the elapsed time: the most that a crash can lose
MAX_CHECKPOINT_TIME_FRACTION = 0.02  # of the elapsed time

log = logging.getLogger("ann")


@dataclass(frozen=True)
class Checkpoint:
    model: Model  # for its preprocessing and settings
    run_state: RunState
    checksums: dict[str, int]  # by split name
    origins: dict[str, Any]  # by argument of `train`: how to read it again, or None for arrays
    seconds: float
    streamed: list[str]  # the names of the streamed splits


def write_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    run_state = checkpoint.run_state
    best = select_best_trial(run_state.trials)
    other_members = [trial.members for trial in run_state.trials if trial is not best]
    leaves = _flatten_run(run_state.states, other_members)
    arrays = {f"run.{index}": array for index, array in enumerate(leaves)}
    epoch_metrics = {
        "run.progress": run_state.window_metrics,
        "run.sums_before": run_state.previous_window_sums,
    }
    arrays |= {name: array for name, array in epoch_metrics.items() if array is not None}
    run = {
        "version": VERSION,
        "epochs_done": run_state.completed_epochs,
        "steps_before": run_state.window_start_step,
        "trials": [
            {
                "learning_rate": trial.settings.learning_rate,
                "seed": trial.settings.seed,
                "history": trial.history,
                "best_epoch": trial.best_epoch,
                "stopped": trial.stopped,
                "variants": [
                    [each.best_error, each.best_epoch, each.last_epoch] for each in trial.variants
                ],
                "diverged_variants": list(trial.diverged_variants.items()),
                "is_the_model": trial is best,
            }
            for trial in run_state.trials
        ],
        "checksums": checkpoint.checksums,
        "origins": checkpoint.origins,
        "seconds": checkpoint.seconds,
        "streamed": checkpoint.streamed,
    }
    model = replace(checkpoint.model, settings=best.settings, members=best.members)
    write_model(model, directory / CHECKPOINT_FILE, arrays, {"run": run})


def read_checkpoint(directory: Path, formulas: Formulas | None = None) -> Checkpoint:
    path = directory / CHECKPOINT_FILE
    if not path.is_file():
        raise InputError(f"{directory} has no checkpoint. Start the run again.")
    metadata, arrays = read_model_file(path)
    if "run" not in metadata:
        raise InputError(f"{path} is a model, not a checkpoint. Pass it as start, not resume.")
    with wrap_corruption_errors(path):
        run = metadata["run"]
        if run["version"] == VERSION:
            model = Model(**vars(assemble_model(metadata, arrays, formulas or {})))
            run_state = _assemble_run_state(run, model, arrays)
            checksums, origins, streamed = run["checksums"], run["origins"], run.get("streamed", [])
            return Checkpoint(model, run_state, checksums, origins, run["seconds"], streamed)
    raise InputError(
        f"{path} has checkpoint version {run['version']}, and this ann reads version {VERSION}. "
        "Upgrade ann to open a newer file."
    )


def _flatten_run(states: list[TrainState], other_trials: list[list[list[Layer]]]) -> list[Any]:
    """List the arrays in the order of the keys `run.{index}`, which is part of the file format."""
    arrays = []
    for state in states:
        for layer in state.layers:
            arrays += [layer.weights, layer.biases]
        for weight_slots, bias_slots in state.slots:
            arrays += [*weight_slots, *bias_slots]
        if state.gates:
            for gate in (state.gates.feature_gate, state.gates.column_gate):
                arrays += [gate.value, *gate.slots]
            arrays.append(state.gates.weights)
        if state.table:
            arrays += [state.table.weights, state.table.squared_gradients]
        for layer in state.average:
            arrays += [layer.weights, layer.biases]
    for members in other_trials:
        for layer in chain(*members):
            arrays += [layer.weights, layer.biases]
    return arrays


def _assemble_run_state(run: dict[str, Any], model: Model, arrays: dict[str, Any]) -> RunState:
    trial_count = len(run["trials"])
    embedding = model.scaling.embedding
    states = [init_train_state(layers, model.settings, embedding) for layers in model.members]
    # Each leaf is a distinct copy, so that the stored values can be written into it.
    states, other_members = tree_map(
        np.copy, [states * trial_count, [model.members] * (trial_count - 1)]
    )
    for index, destination in enumerate(_flatten_run(states, other_members)):
        stored = arrays[f"run.{index}"]
        if (stored.shape, stored.dtype) != (destination.shape, destination.dtype):
            raise ValueError(f"run.{index} has the shape {stored.shape}, not {destination.shape}")
        destination[...] = stored
    trials = [
        Trial(
            replace(model.settings, learning_rate=trial["learning_rate"], seed=trial["seed"]),
            members=model.members if trial["is_the_model"] else other_members.pop(0),
            history=trial["history"],
            best_epoch=trial["best_epoch"],
            stopped=trial["stopped"],
            variants=[VariantProgress(*each) for each in trial.get("variants", ())],
            diverged_variants=dict(trial.get("diverged_variants", ())),
        )
        for trial in run["trials"]
    ]
    window = arrays.get("run.progress"), run.get("steps_before", 0), arrays.get("run.sums_before")
    return RunState(states, trials, run["epochs_done"], *window)


class CheckpointManager:
    """Schedules checkpoints if `directory` is set. Every rank calls it, and the root writes."""

    def __init__(
        self,
        directory: Path | None,
        trainer: Trainer,
        origins: dict[str, Any],
        streamed: list[str],
        start_time: float,
    ) -> None:
        self._directory, self._trainer, self._start_time = directory, trainer, start_time
        self._origins, self._streamed = origins, streamed
        # If one rank dies, the launcher kills the rest, so an MPI run saves before its first step.
        delay = MIN_CHECKPOINT_INTERVAL_SECONDS if trainer.process_group.size == 1 else 0
        self._due_time = time.perf_counter() + delay

    def save_if_due(self) -> None:
        save_start_time = time.perf_counter()
        is_due = save_start_time >= self._due_time
        if self._directory is None or not self._trainer.process_group.broadcast(is_due):
            return
        self.save()
        now = time.perf_counter()
        interval = np.clip(
            CHECKPOINT_INTERVAL_FRACTION * (now - self._start_time),
            MIN_CHECKPOINT_INTERVAL_SECONDS,
            MAX_CHECKPOINT_INTERVAL_SECONDS,
        )
        min_interval = (now - save_start_time) / MAX_CHECKPOINT_TIME_FRACTION
        self._due_time = now + max(float(interval), min_interval)

    @contextmanager
    def save_on_error(self) -> Iterator[None]:
        """Write a checkpoint if the block raises, such as in a callback or on a bad row."""
        process_group = self._trainer.process_group
        try:
            with process_group.propagate_errors():
                yield
        except Exception:
            # Ignore a failed checkpoint write, so that the original exception propagates.
            with suppress(Exception), process_group.propagate_errors():
                if self._trainer.is_resumable():
                    self.save()
            raise

    def save(self) -> None:
        """Write a checkpoint. A run that has diverged keeps its previous one."""
        if self._directory is None:
            return
        plan, run_state = self._trainer.plan, self._trainer.get_run_state()
        if not self._trainer.process_group.is_root or run_state.has_diverged:
            return
        model = Model(plan.settings, plan.input_encoder, plan.scaling, [], plan.target_encoder)
        model.metrics["draw"] = plan.split_record.to_json()
        seconds = time.perf_counter() - self._start_time
        checkpoint = Checkpoint(
            model, run_state, plan.checksums, self._origins, seconds, self._streamed
        )
        try:
            write_checkpoint(self._directory, checkpoint)
        except OSError as error:  # disk space may be freed later, and the model file is smaller
            log.warning("Could not write a checkpoint in %s: %s.", self._directory, error.strerror)
