"""Resolve what a run starts from: random weights, a trained model or a checkpoint."""

import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ann.config.presets import Options
from ann.config.resolve import SWEEP_OPTIONS, get_unsuited_options
from ann.config.settings import (
    COLUMN_TYPE_OPTIONS,
    DEFAULT_TEST_FRACTION,
    OPTION_PARSERS,
    parse_options,
)
from ann.config.variants import format_variant, remove_options
from ann.model.model import Model, load
from ann.training.checkpoint import Checkpoint, read_checkpoint
from ann.training.distributed.process_group import ProcessGroup
from ann.training.plan import TrainingPlan
from ann.training.split_record import SplitRecord, get_split_record
from ann.training.state import RunState
from ann.utils.errors import InputError

MUTABLE_ON_RESUME = {
    *("epochs", "time_limit", "device", "fallback", "compile"),
    *("threads", "progress", "report", "out", "decision_threshold"),
}
MODEL_OPTIONS = {
    *(*COLUMN_TYPE_OPTIONS, "day_first", "date_format"),
    *("hidden", "activation", "loss", "quantile", "huber_delta", "task", "ensemble"),
    *("variants", "periodic", "target_encoding"),
    *("preprocess", "moment_grid", "embedding", "precision", "target_transform"),
}
# (option, requested value, a value that a run may resolve it to)
RESOLVED_VALUES = [
    ("optimizer", "sgd", "momentum"),
    ("preprocess", "auto", "robust"),
    ("task", "auto", "classification"),
    ("task", "auto", "regression"),
    ("task", "auto", "multilabel"),
    ("target_transform", "auto", "none"),
    ("target_transform", "auto", "log"),
]


@dataclass(frozen=True)
class RunStart:
    """The options of a run, and the model or checkpoint that it continues, if any."""

    options: Options
    model: Model | None = None  # its preprocessing is reused
    checkpoint: Checkpoint | None = None

    @property
    def origins(self) -> dict[str, Any]:
        return self.checkpoint.origins if self.checkpoint else {}

    @property
    def seconds(self) -> float:
        return self.checkpoint.seconds if self.checkpoint else 0

    @property
    def split_record(self) -> SplitRecord | None:
        """The rows that earlier training held out. If None, the options determine the splits."""
        if self.checkpoint and "draw" not in self.checkpoint.model.metrics:
            first_trial = self.checkpoint.run_state.trials[0]
            return SplitRecord(first_trial.settings.seed) if "start" in self.origins else None
        return get_split_record(self.model) if self.model else None

    def add_default_test_fraction(self) -> "RunStart":
        """Apply the CLI's default `test_fraction`, or that of the model's run."""
        model_fraction = self.model.settings.test_fraction if self.model else 0
        default = {"test_fraction": model_fraction or DEFAULT_TEST_FRACTION}
        return replace(self, options=default | self.options)

    def get_resume_state(self, plan: TrainingPlan) -> RunState | None:
        if not self.checkpoint:
            return None
        saved, actual = self.checkpoint.checksums, plan.checksums
        for name in dict.fromkeys([*saved, *actual]):
            if actual.get(name) != saved.get(name):
                raise InputError(
                    f"The {name} data has changed since the checkpoint, so the run cannot resume. "
                    "Pass the same data, or pass the run as start to train its model on new data."
                )
        pairs = zip(self.checkpoint.run_state.trials, plan.sweep, strict=True)
        trials = [
            replace(trial, settings=settings, has_folds=plan.has_folds) for trial, settings in pairs
        ]
        return replace(self.checkpoint.run_state, trials=trials)


def resolve_run_start(
    options: Options, start: Any, resume_directory: Path | None, process_group: ProcessGroup
) -> RunStart:
    """`start` is a model, its path, or None. Only the root rank reads files."""
    if resume_directory:
        checkpoint = process_group.run_on_root(lambda: read_checkpoint(resume_directory, options))
        return RunStart(_merge_resume_options(checkpoint, options), checkpoint.model, checkpoint)
    if start is None:
        return RunStart(options)
    model = process_group.run_on_root(lambda: _load_start_model(start, options))
    return RunStart(_merge_start_options(model, options), model)


def _load_start_model(start: Any, options: Options) -> Model:
    if isinstance(start, Model):
        return start
    if isinstance(start, str | os.PathLike):
        return load(start, activation=options.get("activation"), loss=options.get("loss"))
    hint = " Pass its model_." if hasattr(start, "model_") else ""
    raise InputError(f"start must be an ann.Model or a path, not {type(start).__name__}.{hint}")


def _merge_resume_options(checkpoint: Checkpoint, requested: Options) -> Options:
    trials = checkpoint.run_state.trials
    swept = {name: [getattr(trial.settings, name) for trial in trials] for name in SWEEP_OPTIONS}
    saved = parse_options(asdict(checkpoint.model.settings) | swept)
    requested = _apply_resolved_values(requested, saved)
    _check_unchanged(saved, requested, OPTION_PARSERS.keys() - MUTABLE_ON_RESUME, "a resumed run")
    started_epochs = checkpoint.run_state.started_epochs
    if requested.get("epochs", started_epochs) < started_epochs:
        raise InputError(
            f"epochs={requested['epochs']} is below the {started_epochs} epochs that the "
            f"checkpoint has started. epochs is the total: pass at least {started_epochs}."
        )
    return saved | requested


def _merge_start_options(model: Model, requested: Options) -> Options:
    """Keep the model's architecture and preset. The preset is then applied to the new data."""
    saved = parse_options(asdict(model.settings))
    requested = _apply_resolved_values(requested, {name: saved.get(name) for name in MODEL_OPTIONS})
    trained = [summary["options"] for summary in model.metrics.get("variants", ())]
    if trained and trained == [*map(format_variant, requested.get("variants", ()))]:
        # A repeated call names the variants and the member count from before the selection.
        requested = {k: v for k, v in requested.items() if k not in ("variants", "ensemble")}
    _check_unchanged(saved, requested, MODEL_OPTIONS, "a trained model")
    inherited = MODEL_OPTIONS | {"preset", "classes", "decision_threshold"}
    options = {name: value for name, value in saved.items() if name in inherited}
    # A requested option, such as a low learning_rate, applies to every member. None is dropped.
    unsuited = get_unsuited_options(saved["optimizer"], requested.get("optimizer"))
    variants = model.settings.get_variants()  # default pairs too, whatever the new run's gates
    variants = variants if len(variants) > 1 else saved["variants"]
    variants = remove_options(variants, {*requested, *unsuited} - MODEL_OPTIONS)
    return options | {"variants": variants, "selection": False} | requested


def _apply_resolved_values(requested: Options, saved: Options) -> Options:
    """Replace values such as "auto" with the saved result, so that a call can be repeated."""
    return requested | {
        name: resolved
        for name, unresolved, resolved in RESOLVED_VALUES
        if (requested.get(name), saved.get(name)) == (unresolved, resolved)
    }


def _check_unchanged(
    saved: Options, requested: Options, names: Collection[str], context: str
) -> None:
    for name, value in requested.items():
        if name in names and value != saved.get(name):
            raise InputError(
                f"{name} is {saved.get(name)} in {context}, and cannot be changed to {value}."
            )
