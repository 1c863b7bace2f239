"""The option `time_limit`: measure the speed of a run, and compress its schedule to a deadline.

Every rank reads the same times, so all ranks make the same decisions.
"""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.core.schedules import compute_lr_factor
from ann.core.step import Batch
from ann.training.distributed.process_group import ProcessGroup
from ann.training.plan import TrainingPlan
from ann.training.sources.base import BatchSampler

# Fractions of `time_limit`.
MARGIN_FRACTION = 0.05  # for calibration, the last checkpoint and errors of the estimates
MIN_TRAINING_FRACTION = 0.2  # even if loading and compilation have exceeded the limit
SPEED_AVERAGING_FRACTION = 0.2  # the time constant of the mean step time

# Fractions of the training time. A slow start, or an early stop, must not cause a compression. So
# it begins late, unless the fastest speed so far overruns the time by `EARLY_OVERRUN_RATIO`.
EARLY_COMPRESSION_FRACTION, LATE_COMPRESSION_FRACTION = 0.05, 0.5
EARLY_OVERRUN_RATIO = 2
REFIT_FRACTION = 0.5

FIRST_RELIABLE_CALL = 3  # the first backend call compiles, and the second is often slow
FINAL_EVALUATION_COUNT = 3  # of the last epoch, of the variants, and of the final model
PREDICTION_COST_RATIO = 1 / 3  # to a training step on as many rows

log = logging.getLogger("ann")


@dataclass(frozen=True)
class Deadline:
    time_limit: float
    start_time: float  # of the call, by this rank's `perf_counter`
    process_group: ProcessGroup
    reserved_seconds: float = 0.0  # for later work that the plan does not show
    min_training_seconds: float | None = None  # by default, `MIN_TRAINING_FRACTION` of the limit

    def get_remaining_seconds(self) -> float:
        """Return the minimum over the ranks. Every rank must call this."""
        elapsed = max(self.process_group.all_gather(time.perf_counter() - self.start_time))
        return self.time_limit - self.reserved_seconds - elapsed


class ScheduleFitter:
    """Decides how many steps a run takes, and at which learning rates.

    `position` is the step of the original schedule that gives the next learning rate. It is the
    step number until the schedule is compressed, and then reaches the end by the deadline.
    """

    def __init__(
        self, deadline: Deadline, plan: TrainingPlan, sampler: BatchSampler, first_step: int
    ) -> None:
        self.deadline, self.position = deadline, float(first_step)
        self.is_compressed = self.is_expired = False
        self._step, self._steps_per_epoch = first_step, sampler.steps_per_epoch
        self._settings, self._has_refit = plan.settings, plan.refit_source is not None
        self._total_steps = plan.settings.epochs * sampler.steps_per_epoch
        self._evaluation_batch_count = _count_evaluated_rows(plan) / sampler.batch_size
        self._has_changed_learning_rate = False
        self._remaining_seconds = deadline.get_remaining_seconds()
        # The first call compiles the step, so the measurements start after it.
        self._call_count, self._startup_seconds = 0, 0.0
        self._initial_seconds = self._remaining_seconds
        self._weighted_seconds = self._weighted_steps = 0.0
        self._min_step_seconds = math.inf
        self._evaluation_times: list[float] = []

    @property
    def has_changed_result(self) -> bool:
        return self._has_changed_learning_rate or self.is_expired

    @property
    def step_seconds(self) -> float:
        """The recent mean, with sampling and checkpoints. It is 0 until the second call ends."""
        return self._weighted_seconds / self._weighted_steps if self._weighted_steps else 0.0

    @property
    def evaluation_seconds(self) -> float:
        """The first evaluation compiles, so the estimate uses row counts until there are two."""
        if len(self._evaluation_times) > 1:
            return min(self._evaluation_times[-2:])
        estimate = PREDICTION_COST_RATIO * self._evaluation_batch_count * self.step_seconds
        return min([estimate, *self._evaluation_times])

    def estimate_seconds(self, epoch_count: int) -> float:
        """Return the time of the steps that this run took in its first `epoch_count` epochs."""
        return min(epoch_count * self._steps_per_epoch, self._step) * self.step_seconds

    def limit_step_count(self, step_count: int) -> int:
        return max(1, int(min(step_count, self._count_affordable_steps())))

    def set_learning_rates(
        self, feeds: Sequence[Batch], members: Sequence[tuple[Settings, int]]
    ) -> None:
        """Overwrite the learning rates of the next call's `feeds`, one for each of `members`."""
        offsets = np.arange(len(feeds[0].row_indices))

        def compute_factors(settings: Settings, steps: NDArray[Any]) -> NDArray[Any]:
            arguments = (settings.schedule, steps, self._total_steps, settings.warmup)
            return np.asarray(compute_lr_factor(np, *arguments))

        positions = self.position + self._get_stride() * offsets
        original = compute_factors(self._settings, self._step + offsets)
        if not np.array_equal(compute_factors(self._settings, positions), original):
            self._has_changed_learning_rate = True
        for feed, (settings, _) in zip(feeds, members, strict=True):
            feed.learning_rate[:] = settings.learning_rate * compute_factors(settings, positions)

    def record_steps(self, step_count: int) -> int:
        """Record a backend call, and return the number of original steps that it stands for."""
        previous_position = self.position
        self.position += step_count * self._get_stride()
        self._step += step_count
        seconds = self._measure_interval()
        self._call_count += 1
        if self._call_count == 1:
            self._startup_seconds, self._initial_seconds = seconds, self._remaining_seconds
        else:
            decay = math.exp(-seconds / (SPEED_AVERAGING_FRACTION * self.deadline.time_limit))
            decay *= self._call_count > FIRST_RELIABLE_CALL
            self._weighted_seconds = decay * self._weighted_seconds + seconds
            self._weighted_steps = decay * self._weighted_steps + step_count
            self._min_step_seconds = min(self._min_step_seconds, seconds / step_count)
        self._update_decisions()
        return round(self.position) - round(previous_position)

    def record_evaluation(self) -> None:
        self._evaluation_times.append(self._measure_interval())
        self._update_decisions()

    def _measure_interval(self) -> float:
        """Return the seconds since the previous measurement."""
        previous = self._remaining_seconds
        self._remaining_seconds = self.deadline.get_remaining_seconds()
        return previous - self._remaining_seconds

    def _update_decisions(self) -> None:
        if not (remaining_steps := self._total_steps - self._step):
            return
        affordable_steps = self._count_affordable_steps()
        is_at_end = math.isclose(self.position, self._total_steps, rel_tol=1e-12)
        self.is_expired = affordable_steps < 1 or is_at_end
        if self.is_compressed or self.is_expired or affordable_steps >= remaining_steps:
            return
        if self._call_count < FIRST_RELIABLE_CALL:
            return
        used_seconds, training_seconds = self._get_training_times()
        min_seconds = remaining_steps * (self._min_step_seconds + self._get_evaluation_overhead())
        if used_seconds >= LATE_COMPRESSION_FRACTION * training_seconds or (
            used_seconds >= EARLY_COMPRESSION_FRACTION * training_seconds
            and min_seconds > EARLY_OVERRUN_RATIO * training_seconds
        ):
            self.is_compressed = True
            log.info(
                "time_limit=%g allows about %.1f of %d epochs. The schedule is fitted to them.",
                self.deadline.time_limit,
                (self._step + affordable_steps) / self._steps_per_epoch,
                self._settings.epochs,
            )

    def _get_training_times(self) -> tuple[float, float]:
        """Return the used and the available seconds, both from the end of the first call."""
        time_limit = self.deadline.time_limit
        reserve = FINAL_EVALUATION_COUNT * self.evaluation_seconds
        if not self._evaluation_times and self._evaluation_batch_count:
            # Prediction is not compiled yet. These are rough estimates, so they are capped.
            reserve = min(reserve + self._startup_seconds, self._initial_seconds / 2)
        available = self._initial_seconds - reserve - MARGIN_FRACTION * time_limit
        available *= 1 - REFIT_FRACTION * self._has_refit
        used = self._initial_seconds - self._remaining_seconds
        minimum = self.deadline.min_training_seconds or MIN_TRAINING_FRACTION * time_limit
        return used, max(available, minimum)

    def _get_evaluation_overhead(self) -> float:
        return self.evaluation_seconds / self._steps_per_epoch

    def _count_affordable_steps(self) -> float:
        if not self.step_seconds:
            return math.inf
        used_seconds, training_seconds = self._get_training_times()
        step_seconds = self.step_seconds + self._get_evaluation_overhead()
        return (training_seconds - used_seconds) // step_seconds

    def _get_stride(self) -> float:
        """Return the increment of `position` per step."""
        if not self.is_compressed:
            return 1.0
        step_count = min(self._count_affordable_steps(), self._total_steps - self._step)
        return (self._total_steps - self.position) / step_count


def _count_evaluated_rows(plan: TrainingPlan) -> float:
    """Return the rows that each member predicts after an epoch."""
    train, validation, test = (split.row_count if split else 0 for split in plan.splits)
    fold_count = 1 if plan.train.folds is None else len(plan.train.folds)
    return validation / fold_count + test + (0 if plan.settings.goal is None else train)
