"""The training loop.

An ensemble or a sweep is the same loop with several members. In-memory data has one window per
epoch, and a single process is a group of one rank.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import compress
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.backends import Backend, LookaheadScan, Scan, defer_interrupts, tree_leaves, tree_map
from ann.core.lookup import merge_table
from ann.core.network import Layer
from ann.core.step import Batch
from ann.training.distributed.process_group import ProcessGroup
from ann.training.distributed.sharding import Sharding
from ann.training.divergence import evaluate_trial
from ann.training.evaluator import Evaluator
from ann.training.member_scan import MemberScan
from ann.training.members import make_member_options
from ann.training.plan import TrainingPlan
from ann.training.prefetch import prefetch_epochs
from ann.training.progress import ProgressCallback, open_progress_bar
from ann.training.sources.base import BatchSampler, Window
from ann.training.state import EpochAccumulator, RunState, Trial, select_best_trial
from ann.training.step_runner import StepRunner
from ann.training.time_limit import Deadline, ScheduleFitter

SECONDS_PER_CALL = 0.1  # how often the backend returns, for Ctrl-C and the progress bar
FIRST_CALL_FLOPS = 1e9

# Takes the history record of an epoch. Returning True stops the run.
type EpochCallback = Callable[[dict[str, Any]], object]


class Trainer:
    """Runs the epochs of a plan. Every rank must make the same calls.

    A rank steps only its own members, but tracks every trial. Ctrl-C is deferred while the state
    changes, so `get_run_state` is consistent however `run` exits.
    """

    def __init__(
        self,
        backend: Backend,
        plan: TrainingPlan,
        start: RunState,
        sampler: BatchSampler | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        self.backend, self.plan = backend, plan
        self.process_group = process_group or ProcessGroup()
        self.sharding = sharding = Sharding(self.process_group, plan.sweep)
        step = replace(plan.step, all_reduce=sharding.all_reduce)
        pairs = zip(start.states[sharding.local_members], sharding.members, strict=True)
        states = [state._replace(options=make_member_options(each)) for state, (each, _) in pairs]
        self._members = MemberScan(backend, step, tree_map(backend.to_device, states))
        self.trials = [trial.map_arrays(backend.to_device) for trial in start.trials]
        self._member_slices, self._completed_epochs = start.member_slices, start.completed_epochs
        self._accumulator = EpochAccumulator(backend, start, sharding.local_members)
        self.schedule_fitter: ScheduleFitter | None = None  # with a time limit
        self._state_at_deadline: RunState | None = None
        self._is_between_calls = True
        self._next_feeds: list[Batch] | None = None  # the scan may have started on them
        self._sampler = sampler or plan.batch_source.create_sampler(plan.settings)
        batch_size = self._sampler.batch_size
        self.step_runner = StepRunner(backend, plan, sharding.get_local_batch_size(batch_size))
        self.evaluator = Evaluator(backend, plan, self.step_runner.inputs, self.process_group)
        flops_per_step = 6 * step.architecture.parameter_count * batch_size * len(states)
        self._steps_per_call = math.ceil(FIRST_CALL_FLOPS / flops_per_step)

    @property
    def scan(self) -> Scan:
        return self._members.scan

    @property
    def is_time_limited(self) -> bool:
        """Whether the deadline has ended the run, or changed a learning rate."""
        return bool(self.schedule_fitter and self.schedule_fitter.has_changed_result)

    def run(
        self,
        on_epoch: EpochCallback | None,
        between_calls: Callable[[], None],
        deadline: Deadline | None = None,
    ) -> str:
        """Train, and return the stop reason. A trial that stopped earlier has its own."""
        settings, process_group = self.plan.settings, self.process_group
        steps_per_epoch = self._sampler.steps_per_epoch
        first_step = self._completed_epochs * steps_per_epoch + self._accumulator.step_count
        remaining_steps = settings.epochs * steps_per_epoch - first_step
        show_progress = settings.progress and process_group.is_root
        try:
            with (
                process_group.propagate_errors(),
                open_progress_bar(show_progress, remaining_steps) as advance,
                prefetch_epochs(self._sampler, settings.epochs)
                if isinstance(self.scan, LookaheadScan)
                else nullcontext(self._sampler) as sampler,
            ):
                if deadline:
                    self.schedule_fitter = ScheduleFitter(deadline, self.plan, sampler, first_step)
                fitter = self.schedule_fitter
                while self._completed_epochs < settings.epochs and self._get_active_trials():
                    trials = self._run_epoch(sampler, between_calls, advance)
                    if process_group.run_on_root(partial(_run_callback, on_epoch, trials)):
                        return "callback"
                    if fitter and not fitter.is_expired and self._get_active_trials():
                        fitter.record_evaluation()
                    if self._is_expired():
                        return "time_limit"
        except KeyboardInterrupt:
            self._keep_partial_epoch()
            return "interrupted"
        return "epochs"

    def get_run_state(self) -> RunState:
        if self._state_at_deadline:
            return self._state_at_deadline
        to_host, gather = self.backend.to_host, self.sharding.gather_members
        states = gather(tree_map(to_host, self._members.get_states()))
        trials = [trial.map_arrays(to_host) for trial in self.trials]
        run_state = RunState(states, trials, self._completed_epochs)
        return self._accumulator.add_to_run_state(run_state, gather)

    def is_resumable(self) -> bool:
        """After an error, return whether all ranks are between calls at the same nonzero step."""
        accumulator = self._accumulator
        position = self._completed_epochs, accumulator.window_start_step, accumulator.step_count
        is_valid = self._is_between_calls and any(position)
        positions = self.process_group.all_gather(position if is_valid else None)
        return all(other == position for other in positions)

    def _is_expired(self) -> bool:
        return bool(self.schedule_fitter and self.schedule_fitter.is_expired)

    def _get_active_trials(self) -> list[tuple[Trial, slice]]:
        pairs = zip(self.trials, self._member_slices, strict=True)
        return [(trial, member_slice) for trial, member_slice in pairs if not trial.stopped]

    def _run_epoch(
        self, sampler: BatchSampler, between_calls: Callable[[], None], advance: ProgressCallback
    ) -> list[Trial]:
        epoch, start_time = self._completed_epochs + 1, time.perf_counter()
        caption, fitter = f"epoch {epoch}/{self.plan.settings.epochs}", self.schedule_fitter
        is_active = [each for trial in self.trials for each in trial.get_active_members()]
        with defer_interrupts():
            self._members.remove_stopped(is_active[self.sharding.local_members])
        windows = sampler.iter_windows(epoch, self._accumulator.window_start_step, self.sharding)
        with closing(windows):
            for window in windows:
                if window.rows:
                    self.step_runner.set_window(window.rows)
                end_step = window.first_step + len(window.unpadded_row_counts)
                while self._accumulator.step_count < end_step and not self._is_expired():
                    between_calls()
                    step_count = self._run_steps(window)
                    advance(fitter.record_steps(step_count) if fitter else step_count, caption)
                if self._is_expired():
                    break
                if end_step < self._sampler.steps_per_epoch:
                    self._accumulator.close_window(window.unpadded_row_counts)
        if self._accumulator.step_count < self._sampler.steps_per_epoch:
            return self._close_partial_epoch(window, start_time)
        return self._close_epoch(window, start_time, self._sampler.row_count)

    def _run_steps(self, window: Window) -> int:
        """Make one backend call, size the next to `SECONDS_PER_CALL`, and return the step count."""
        offset = self._accumulator.step_count - window.first_step
        remaining_steps = len(window.unpadded_row_counts) - offset
        step_count = self.process_group.sync_step_count(min(self._steps_per_call, remaining_steps))
        if (fitter := self.schedule_fitter) and fitter.is_compressed:
            # The scan may have started with the original learning rates.
            step_count, self._next_feeds = fitter.limit_step_count(step_count), None
        feeds = self._next_feeds or self._slice_steps(window.batch_schedules, offset, step_count)
        step_count, self._next_feeds = len(feeds[0].row_indices), None
        if fitter and fitter.is_compressed:
            # `feeds` are views, so the history gets these learning rates too.
            fitter.set_learning_rates(feeds, self.sharding.members)
        elif (
            step_count == remaining_steps and window.next_schedules and self.process_group.size == 1
        ):
            # The GPU starts the next epoch while the host evaluates this one.
            self._next_feeds = self._slice_steps(window.next_schedules, 0, self._steps_per_call)
        start_time, indices = time.perf_counter(), self._members.indices
        if len(indices) < len(feeds):
            feeds, self._next_feeds = self._members.select(feeds), None
        with defer_interrupts():
            self._is_between_calls = False
            results = self.step_runner.run(self.scan, feeds, self._next_feeds) if feeds else []
            self._accumulator.add(dict(zip(indices, results, strict=True)), step_count)
            self._is_between_calls = True
        target_steps = step_count * SECONDS_PER_CALL / max(time.perf_counter() - start_time, 1e-6)
        self._steps_per_call = max(1, int(min(target_steps, 4 * self._steps_per_call)))
        return step_count

    def _slice_steps(self, schedules: Sequence[Batch], start: int, step_count: int) -> list[Batch]:
        feeds: list[Batch] = tree_map(itemgetter(slice(start, start + step_count)), list(schedules))
        if not (statistics := self.plan.fold_statistics):
            return feeds
        return [
            feed._replace(statistics_rows=feed.row_indices + statistics.get_first_row(*member))
            for feed, member in zip(feeds, self.sharding.members, strict=True)
        ]

    def _close_partial_epoch(self, window: Window, start_time: float) -> list[Trial]:
        """Evaluate the steps so far as an epoch. A checkpoint still resumes within that epoch."""
        self._keep_partial_epoch()
        self._state_at_deadline = self.get_run_state()
        step_count = self._accumulator.step_count - window.first_step
        window = window._replace(
            unpadded_row_counts=window.unpadded_row_counts[:step_count],
            batch_schedules=self._slice_steps(window.batch_schedules, 0, step_count),
        )
        row_count = window.first_step * self._sampler.batch_size + window.unpadded_row_counts.sum()
        return self._close_epoch(window, start_time, row_count)

    def _close_epoch(self, last_window: Window, start_time: float, row_count: int) -> list[Trial]:
        """Evaluate the epoch, add it to each active trial, and return those that are finite."""
        epoch, gather = self._completed_epochs + 1, self.sharding.gather_members
        active_trials = self._get_active_trials()
        records: list[tuple[dict[str, Any], list[dict[str, Any]]] | None] = []
        with np.errstate(all="ignore"):  # divergence is reported below
            sums = self._accumulator.compute_sums(last_window.unpadded_row_counts)
            means = np.array(gather(list(sums / row_count)))
            learning_rates = gather(
                [float(schedule.learning_rate[-1]) for schedule in last_window.batch_schedules]
            )
            members, is_finite = self._gather_members()
            seconds = time.perf_counter() - start_time
            is_finite &= np.isfinite(means).all(axis=1)
            for trial, member_slice in active_trials:
                members[member_slice], evaluation = evaluate_trial(
                    self.evaluator, trial, members[member_slice], is_finite[member_slice], epoch
                )
                if not evaluation:
                    records.append(None)
                    continue
                is_active, (metrics, variant_records) = trial.get_active_members(), evaluation
                depths = [len(layers) for layers in compress(trial.members, is_active)]
                loss, *bias_gradient_norms = _average_metrics(
                    means[member_slice][is_active], depths
                )
                record = {
                    "epoch": epoch,
                    "loss": loss,
                    "seconds": seconds,
                    "learning_rate": learning_rates[member_slice.start],
                    "learning_speeds": bias_gradient_norms,
                } | metrics
                records.append((record, variant_records))
        # All ranks use the root's records, so that rounding cannot make them stop differently.
        records = self.process_group.broadcast(records)
        with defer_interrupts():
            for (trial, member_slice), root_record in zip(active_trials, records, strict=True):
                if root_record:
                    trial.add_epoch(root_record[0], members[member_slice], root_record[1])
                else:  # without active members, only variants that stopped early remain
                    trial.stopped = "diverged" if any(trial.get_active_members()) else "patience"
            # Older weights may be views, which would keep that epoch's whole state in memory.
            copy_array = partial(self.backend.xp.asarray, copy=True)
            for trial in self.trials:
                if trial.history and trial.kept_epoch == epoch - 1:
                    trial.members = tree_map(copy_array, trial.members)
            self._completed_epochs = epoch
            self._accumulator.clear()
        return [trial for trial, _ in compress(active_trials, records)]

    def _gather_members(self) -> tuple[list[list[Layer]], NDArray[np.bool_]]:
        """Return the layers of every rank's members, and whether each member is finite."""
        backend = self.backend
        members = [
            merge_table(backend.xp, list(state.average or state.layers), state.table)
            for state in self._members.get_states()
        ]
        if self.sharding.group_count > 1:
            members = self.sharding.gather_members(tree_map(backend.to_host, members))
            members = tree_map(backend.to_device, members)
        xp = backend.xp
        if backend.to_host(xp.all(xp.isfinite(xp.concat(tree_leaves(members), axis=None)))):
            return members, np.ones(len(members), bool)
        hosted = tree_map(backend.to_host, members)
        return members, np.array(
            [all(np.isfinite(a).all() for a in tree_leaves(m)) for m in hosted]
        )

    def _keep_partial_epoch(self) -> None:
        """Give the current weights to each trial that has not completed an epoch."""
        members, is_finite = self._gather_members()
        for trial, member_slice in zip(self.trials, self._member_slices, strict=True):
            if not trial.history and is_finite[member_slice].all():
                trial.members = members[member_slice]


def _average_metrics(metrics: NDArray[Any], layer_counts: list[int]) -> list[float]:
    """Average (members, loss and layers). A hidden layer counts the members that have it."""
    counts = (np.arange(metrics.shape[1]) < np.array(layer_counts)[:, None]).sum(axis=0)
    counts[-1] = len(metrics)
    return list(map(float, metrics.sum(axis=0) / np.maximum(counts, 1)))


def _run_callback(on_epoch: EpochCallback | None, trials: list[Trial]) -> bool:
    """Return whether `on_epoch` returned True. Other truthy values, as of `write`, are ignored."""
    result = on_epoch(dict(select_best_trial(trials).history[-1])) if on_epoch and trials else None
    return isinstance(result, bool | np.bool_) and bool(result)
