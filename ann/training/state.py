"""The state of a run: its trials, a resumable snapshot, and the running sums of an epoch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.backends import Backend, defer_interrupts, tree_leaves, tree_map
from ann.config.settings import Settings
from ann.core.network import Layer
from ann.core.step import StepMetrics, TrainState
from ann.model.model import Model
from ann.training.members import init_members, init_train_state
from ann.training.metric_options import get_selection_error
from ann.training.plan import TrainingPlan
from ann.training.variant_tracking import VariantProgress, update_progress

LATE_EPOCH_DISCOUNT = 0.035  # with bagging, the relative discount on the last epoch's loss
AUGMENTED_EPOCH_DISCOUNT = 0.2


@dataclass
class Trial:
    """A run has one, and a sweep has one for each learning rate and seed."""

    settings: Settings
    members: list[list[Layer]]  # of the best epoch if there is validation data, else the latest
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0  # by validation loss, or else by training loss
    stopped: str | None = None  # "goal", "patience" or "diverged"
    has_folds: bool = False  # bagging needs several folds, and rows in memory
    # With `selection` and validation data, each variant keeps the members of its own best epoch.
    variants: list[VariantProgress] = field(default_factory=list)
    diverged_variants: dict[int, int] = field(default_factory=dict)  # variant index -> epoch

    @property
    def best_loss(self) -> float:
        if not self.history:
            return math.inf
        return self._get_selection_loss(self.history[self.best_epoch - 1])

    def get_active_members(self) -> list[bool]:
        variants = self.variants or [VariantProgress()] * self.variant_count
        is_active = [
            not (self.stopped or variant.last_epoch or index in self.diverged_variants)
            for index, variant in enumerate(variants)
        ]
        return is_active * (len(self.members) // len(is_active))

    @property
    def variant_count(self) -> int:
        return len(self.settings.get_variants())

    def exclude_diverged[Item](self, items: Sequence[Item]) -> list[Item]:
        """Return those of `items`, one per member or per variant, whose variant is not dropped."""
        pairs = zip(items, cycle(range(self.variant_count)))
        return [item for item, variant in pairs if variant not in self.diverged_variants]

    def drop_diverged_variants(self, is_finite: Sequence[bool], epoch: int) -> bool:
        """Drop each variant with an active member that is not finite, and return True.

        If no variant would remain, drop none and return False.
        """
        has_diverged = np.logical_not(is_finite) & self.get_active_members()
        indices = np.flatnonzero(has_diverged.reshape(-1, self.variant_count).any(axis=0))
        diverged = self.diverged_variants | dict.fromkeys(indices.tolist(), epoch)
        if len(diverged) == self.variant_count:
            return False
        self.diverged_variants = diverged
        return True

    @property
    def kept_epoch(self) -> int:
        has_validation = self.history and "validation_loss" in self.history[0]
        return self.best_epoch if has_validation else len(self.history)

    def add_epoch(
        self,
        record: dict[str, Any],
        members: list[list[Layer]],
        variant_records: list[dict[str, Any]],
    ) -> None:
        """`variant_records` has each finite variant's validation metrics, under `selection`."""
        epoch, goal, patience = record["epoch"], self.settings.goal, self.settings.patience
        if self._get_selection_loss(record) < self.best_loss:
            self.best_epoch = epoch
        self.history.append(record)
        if variant_records:
            errors = [math.inf] * self.variant_count
            indices = self.exclude_diverged(range(self.variant_count))
            for index, each in zip(indices, variant_records, strict=True):
                errors[index] = self._get_selection_loss(record | each)
            variants = [
                VariantProgress(last_epoch=self.diverged_variants[index])
                if index in self.diverged_variants
                else variant
                for index, variant in enumerate(self.variants or [VariantProgress()] * len(errors))
            ]
            self.variants = update_progress(variants, errors, epoch, self.settings)
            pairs = zip(members, self.members, cycle(self.variants))
            self.members = [new if each.best_epoch == epoch else old for new, old, each in pairs]
            is_stalled = all(variant.last_epoch for variant in self.variants)
        else:
            self.members = members if self.kept_epoch == epoch else self.members
            is_stalled = bool(patience and epoch - self.best_epoch >= patience)
        if goal is not None and record["train_accuracy"] > goal:
            self.stopped = "goal"
        elif is_stalled:
            self.stopped = "patience"

    def _get_selection_loss(self, record: dict[str, Any]) -> float:
        loss = float(record.get("validation_loss", record["loss"]))
        loss = get_selection_error(self.settings.metric, record, loss)
        if self.has_folds:
            # A fold is predicted by a subset of the members, which overfits before the ensemble.
            loss *= 1 - LATE_EPOCH_DISCOUNT * int(record["epoch"]) / self.settings.epochs
        elif (
            self.settings.augment or self.settings.jitter
        ) and self.settings.schedule != "constant":
            # Augmented images seldom overfit, so a slightly lower early loss is sampling noise.
            loss *= 1 - AUGMENTED_EPOCH_DISCOUNT * int(record["epoch"]) / self.settings.epochs
        return loss

    def map_arrays(self, transfer: Callable[[Any], Any]) -> "Trial":
        """Return a copy with `transfer` applied to each weight array."""
        return replace(self, members=tree_map(transfer, self.members), history=list(self.history))

    def get_summary(self) -> dict[str, Any]:
        """Return this trial's entry in the metric `sweep`."""
        kept_record = self.history[self.kept_epoch - 1] if self.history else {}
        return {
            "learning_rate": self.settings.learning_rate,
            "seed": self.settings.seed,
            "stopped": self.stopped,
            "kept_epoch": self.kept_epoch,
        } | {name: value for name, value in kept_record.items() if name.startswith("validation")}


def select_best_trial(trials: list[Trial]) -> Trial:
    return min(trials, key=lambda trial: (trial.stopped == "diverged", trial.best_loss))


@dataclass(frozen=True)
class RunState:
    """A resumable snapshot. Shuffles, schedules and random keys derive from the step number."""

    states: list[TrainState]  # one per member, trial by trial
    trials: list[Trial]
    completed_epochs: int = 0
    window_metrics: NDArray[Any] | None = None  # unfinished window: (members, metrics, steps)
    window_start_step: int = 0  # within the epoch
    previous_window_sums: NDArray[Any] | None = None  # over their rows: (members, metrics)

    @property
    def member_slices(self) -> list[slice]:
        """The slice of `states` that belongs to each trial."""
        member_count = len(self.states) // len(self.trials)
        starts = range(0, len(self.states), member_count)
        return [slice(start, start + member_count) for start in starts]

    @property
    def started_epochs(self) -> int:
        is_mid_epoch = self.window_metrics is not None or self.window_start_step > 0
        return self.completed_epochs + is_mid_epoch

    @property
    def has_diverged(self) -> bool:
        """Whether every trial has diverged."""
        return all(
            trial.stopped == "diverged"
            or not all(
                np.isfinite(array).all()
                for array in tree_leaves(trial.exclude_diverged(self.states[member_slice]))
            )
            for trial, member_slice in zip(self.trials, self.member_slices, strict=True)
        )


def init_run_state(plan: TrainingPlan, start: Model | None) -> RunState:
    """Initialize the weights randomly, or from those of `start`."""
    trials = [
        Trial(settings, init_members(plan, settings, start), has_folds=plan.has_folds)
        for settings in plan.sweep
    ]
    states = [
        init_train_state(layers, trial.settings, plan.scaling.embedding)
        for trial in trials
        for layers in trial.members
    ]
    return RunState(states, trials)


class EpochAccumulator:
    """Accumulates the loss and bias gradient norms of one epoch.

    Per-step values of the current window stay on the device. Earlier windows are summed on the
    host.
    """

    def __init__(self, backend: Backend, start: RunState, local_members: slice) -> None:
        self._member_count = len(start.states[local_members])
        self._dtype = getattr(backend.xp, start.trials[0].settings.dtype)
        self._layer_count = max(len(state.layers) for state in start.states)
        self._backend, self.window_start_step = backend, start.window_start_step
        metrics, sums = start.window_metrics, start.previous_window_sums
        self._chunks = [] if metrics is None else [backend.to_device(metrics[local_members])]
        self._sums = None if sums is None else sums[local_members]

    @property
    def step_count(self) -> int:
        return self.window_start_step + sum(int(chunk.shape[2]) for chunk in self._chunks)

    def add(self, results: dict[int, StepMetrics], step_count: int) -> None:
        """`results` is keyed by member. A stopped member or a missing hidden layer gets zeros."""
        xp = self._backend.xp
        zeros = xp.zeros(step_count, dtype=self._dtype)
        metrics = []
        for member in range(self._member_count):
            loss, (*hidden, last) = results.get(member, (zeros, [zeros]))
            metrics += [loss, *hidden, *[zeros] * (self._layer_count - 1 - len(hidden)), last]
        self._chunks.append(xp.reshape(xp.concat(metrics), (self._member_count, -1, step_count)))

    def compute_sums(self, unpadded_row_counts: NDArray[Any]) -> NDArray[Any]:
        """Return (members, metrics) sums over the epoch, given the current window's row counts."""
        with np.errstate(all="ignore"):
            sums: NDArray[Any] = self._fetch_window_metrics() @ unpadded_row_counts
            return sums if self._sums is None else self._sums + sums

    def close_window(self, unpadded_row_counts: NDArray[Any]) -> None:
        with defer_interrupts():
            self._sums = self.compute_sums(unpadded_row_counts)
            self.window_start_step, self._chunks = self.step_count, []

    def clear(self) -> None:
        self._sums, self.window_start_step, self._chunks = None, 0, []

    def add_to_run_state(
        self, run_state: RunState, gather: Callable[[list[Any]], list[Any]]
    ) -> RunState:
        """`gather` extends a list over the local members to the members of all ranks."""
        metrics, sums = (
            None if array is None else np.array(gather(list(array)))
            for array in (self._fetch_window_metrics() if self._chunks else None, self._sums)
        )
        run_state = replace(run_state, window_start_step=self.window_start_step)
        return replace(run_state, window_metrics=metrics, previous_window_sums=sums)

    def _fetch_window_metrics(self) -> Any:
        return self._backend.to_host(self._backend.xp.concat(self._chunks, axis=2))
