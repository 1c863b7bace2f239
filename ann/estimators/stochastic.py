"""The sgd and adam solvers: the training loop with scikit-learn's batches and stopping rule."""

import math
import warnings
from dataclasses import dataclass
from operator import itemgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ann.backends import Backend, Scan, tree_leaves, tree_map
from ann.config.settings import Settings
from ann.core.network import Layer
from ann.core.step import Batch, TrainState
from ann.estimators.parameters import MLPAttributes
from ann.inference.batch_predictor import BatchPredictor
from ann.model.migrations import restore_dataclass
from ann.training.device import choose_backend
from ann.training.loop import Trainer
from ann.training.members import init_train_state, make_member_options
from ann.training.memory_sampler import MemorySampler
from ann.training.plan import TrainingPlan
from ann.training.sources.base import EncodedRows
from ann.training.state import RunState, Trial
from ann.training.step_runner import StepRunner

FLOPS_PER_CALL = 1e10  # `partial_fit` sees Ctrl-C between calls of the back end
MIN_ADAPTIVE_LEARNING_RATE = 1e-6


@dataclass
class OptimizerState:
    """The state that persists across `partial_fit` calls."""

    name: str
    slots: Any
    step_count: int = 0
    lr_factor: float = 1.0  # multiplies learning_rate_init, which may change between calls

    __setstate__ = restore_dataclass


class SklearnSampler(MemorySampler):
    """Reshuffle the previous order, and divide the loss and L2 penalty by each batch's weight."""

    def __init__(self, mlp: MLPAttributes, plan: TrainingPlan, optimizer: OptimizerState) -> None:
        rows = plan.train.get_sample()
        super().__init__(rows, plan.settings)
        self._mlp, self._optimizer, self._sample_weights = mlp, optimizer, rows.weights
        self._order = np.arange(rows.row_count)

    def make_epoch_schedule(self, epoch: int, settings: Settings, member: int) -> Batch:
        mlp, optimizer, step_count = self._mlp, self._optimizer, self.steps_per_epoch
        if mlp.shuffle:
            self._order = self._order[mlp._rng.permutation(len(self._order))]
        order = self._split_into_batches(self._order)
        loss_weights, totals = self._loss_weights, self.unpadded_row_counts
        if self._sample_weights is not None:
            weights = self._sample_weights[order] * self._is_unpadded
            totals = np.where(weights.any(axis=1), weights.sum(axis=1), math.inf)
            loss_weights = weights / totals[:, None]
        key = np.zeros(step_count, np.uint32)
        if mlp.dropout:
            key = mlp._rng.randint(2**32, size=step_count, dtype=np.uint32)
        step_numbers = optimizer.step_count + np.arange(1, step_count + 1)
        optimizer.step_count += step_count
        return self._make_schedule(
            order,
            loss_weights,
            learning_rate=np.full(step_count, mlp.learning_rate_init * optimizer.lr_factor),
            weight_decay=mlp.alpha / totals,
            step_number=step_numbers,
            key=key,
        )


class StochasticSolver:
    def __init__(
        self,
        mlp: MLPAttributes,
        plan: TrainingPlan,
        validation: EncodedRows | None,
        incremental: bool,
    ) -> None:
        self._mlp, self._validation, self._incremental = mlp, validation, incremental
        settings, layers = plan.settings, mlp._get_layers(plan.settings.precision)
        optimizer = mlp._optimizer_state
        if not (incremental and optimizer and optimizer.name == settings.optimizer):
            optimizer = OptimizerState(settings.optimizer, init_train_state(layers, settings).slots)
        self._optimizer = mlp._optimizer_state = optimizer
        slots = tree_map(lambda array: np.asarray(array, settings.precision), optimizer.slots)
        self._plan, self._sampler = plan, SklearnSampler(mlp, plan, optimizer)
        self._initial_state = TrainState(layers, slots)
        if incremental:
            return
        backend, start = (
            choose_backend(plan),
            RunState([self._initial_state], [Trial(settings, [layers])]),
        )
        self._trainer = Trainer(backend, plan, start, self._sampler)
        self._best_members = self._trainer.trials[0].members
        if validation:
            self._predictor = BatchPredictor(backend, plan.architecture, self._best_members)

    def run(self) -> list[Layer]:
        mlp = self._mlp
        self._init_history()
        final_state, stop_reason = (
            self._run_one_epoch() if self._incremental else self._run_trainer()
        )
        self._optimizer.slots = final_state.slots
        if stop_reason == "diverged":
            return self._handle_divergence(final_state.layers)
        if stop_reason == "interrupted":
            warnings.warn("Training interrupted by user.", stacklevel=4)
        if stop_reason == "epochs" and not self._incremental:
            message = f"Stopped at max_iter={mlp.max_iter}, before the optimization had converged."
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return self._get_best_layers() if self._validation else final_state.layers

    def _run_trainer(self) -> tuple[TrainState, str]:
        trainer = self._trainer
        stop_reason = trainer.run(self._on_epoch_end, lambda: None)
        return trainer.get_run_state().states[0], trainer.trials[0].stopped or stop_reason

    def _run_one_epoch(self) -> tuple[TrainState, str]:
        """Setting up a `Trainer` would take longer than the few steps of a `partial_fit`."""
        plan, sampler, stop_reason = self._plan, self._sampler, "epochs"
        state = self._initial_state._replace(options=make_member_options(plan.settings))
        backend, scan = _load_cached_scan(self._mlp, plan, state)
        runner = StepRunner(backend, plan, sampler.batch_size)
        schedule, losses = sampler.make_epoch_schedule(1, plan.settings, 0), []
        flops_per_step = 6 * plan.architecture.parameter_count * sampler.batch_size
        steps_per_call = math.ceil(FLOPS_PER_CALL / flops_per_step)
        try:
            for start in range(0, sampler.steps_per_epoch, steps_per_call):
                feed = tree_map(itemgetter(slice(start, start + steps_per_call)), schedule)
                losses.append(backend.to_host(runner.run(scan, [feed])[0].loss))
        except KeyboardInterrupt:
            stop_reason = "interrupted"
        state = tree_map(backend.to_host, scan.states()[0])
        if stop_reason == "epochs":
            with np.errstate(all="ignore"):
                loss = float(
                    np.concatenate(losses) @ sampler.unpadded_row_counts / sampler.row_count
                )
            arrays = tree_leaves(state.layers)
            if not (math.isfinite(loss) and all(np.isfinite(array).all() for array in arrays)):
                return state, "diverged"
            self._on_epoch_end({"loss": loss})
        return state, stop_reason

    def _init_history(self) -> None:
        """Initialize the fitted attributes, also after a change of `solver` or `early_stopping`."""
        mlp = self._mlp
        if not hasattr(mlp, "loss_curve_"):
            mlp.loss_curve_, mlp._no_improvement_count = [], 0
            mlp.best_loss_ = mlp.validation_scores_ = mlp.best_validation_score_ = None
        if self._validation:
            # Earlier scores may come from other rows, so the current weights are the baseline.
            mlp.best_validation_score_ = self._score_validation() if mlp.t_ else -math.inf
            mlp.best_loss_, mlp.validation_scores_ = None, mlp.validation_scores_ or []
            mlp._no_improvement_count = 0
        elif mlp.best_loss_ is None:
            mlp.best_loss_, mlp._no_improvement_count = math.inf, 0
        mlp.n_iter_ = 0

    def _on_epoch_end(self, record: dict[str, Any]) -> bool:
        """Record the epoch and update the learning rate. Return True to stop."""
        mlp, optimizer = self._mlp, self._optimizer
        mlp.n_iter_, mlp.t_ = mlp.n_iter_ + 1, mlp.t_ + self._plan.train.row_count
        mlp.loss_ = record["loss"]
        mlp.loss_curve_.append(mlp.loss_)
        self._print_if_verbose(f"Iteration {mlp.n_iter_}, loss = {mlp.loss_:.8f}")
        is_stalled = self._update_best() < mlp.tol
        mlp._no_improvement_count = mlp._no_improvement_count + 1 if is_stalled else 0

        schedule = mlp.learning_rate if mlp.solver == "sgd" else "constant"
        if schedule == "invscaling":
            optimizer.lr_factor = 1 / (mlp.t_ + 1) ** mlp.power_t
        if mlp._no_improvement_count <= mlp.n_iter_no_change:
            return False
        learning_rate = mlp.learning_rate_init * optimizer.lr_factor
        message = f"No improvement of tol={mlp.tol:g} in over {mlp.n_iter_no_change} epochs."
        if schedule == "adaptive" and learning_rate > MIN_ADAPTIVE_LEARNING_RATE:
            optimizer.lr_factor, mlp._no_improvement_count = optimizer.lr_factor / 5, 0
            self._print_if_verbose(f"{message} The learning rate is now {learning_rate / 5:g}.")
            return False
        self._print_if_verbose(f"{message} Stopping.")
        return True

    def _update_best(self) -> float:
        """Update the best loss or validation score, and return this epoch's improvement on it."""
        mlp = self._mlp
        if mlp.best_loss_ is not None:
            improvement = mlp.best_loss_ - mlp.loss_
            mlp.best_loss_ = min(mlp.best_loss_, mlp.loss_)
            return float(improvement)
        assert mlp.validation_scores_ is not None and mlp.best_validation_score_ is not None
        mlp.validation_scores_.append(score := self._score_validation())
        self._print_if_verbose(f"Validation score: {score:f}")
        if (improvement := score - mlp.best_validation_score_) > 0:
            mlp.best_validation_score_, self._best_members = score, self._trainer.trials[0].members
        return float(improvement)

    def _score_validation(self) -> float:
        assert self._validation
        trainer, validation = self._trainer, self._validation
        self._predictor.set_members(trainer.trials[0].members)
        logits = self._predictor.run(trainer.step_runner.inputs, validation.row_indices)
        with np.errstate(all="ignore"):
            outputs = trainer.plan.architecture.loss.output(np, logits)
            if not np.isfinite(outputs).all():
                return math.nan
            return float(self._mlp._score_outputs(outputs, validation.y, validation.weights))

    def _handle_divergence(self, layers: list[Layer]) -> list[Layer]:
        mlp = self._mlp
        mlp.n_iter_, mlp.loss_, mlp._optimizer_state = mlp.n_iter_ + 1, math.nan, None
        mlp.loss_curve_.append(math.nan)
        if not self._validation or mlp.validation_scores_ is None:
            return [Layer(*(np.full_like(array, math.nan) for array in layer)) for layer in layers]
        mlp.validation_scores_.append(math.nan)
        message = (
            f"Training diverged in iteration {mlp.n_iter_}, and the best weights before it are "
            "kept. Lower learning_rate_init."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=5)
        return self._get_best_layers()

    def _get_best_layers(self) -> list[Layer]:
        layers: list[Layer] = tree_map(self._trainer.backend.to_host, self._best_members[0])
        return layers

    def _print_if_verbose(self, line: str) -> None:
        if self._mlp.verbose:
            print(line)


# Stored outside the estimators, so that they can be cloned and pickled.
_cached_scans: WeakKeyDictionary[Any, tuple[object, Backend, Scan]] = WeakKeyDictionary()


def _load_cached_scan(
    estimator: Any, plan: TrainingPlan, state: TrainState
) -> tuple[Backend, Scan]:
    """Return the scan of the last `partial_fit`, or a new one, with `state`."""
    key = (plan.step, plan.settings.device, type(plan.train.get_sample().matrix.values))
    if (cached := _cached_scans.get(estimator)) and cached[0] == key:
        _, backend, scan = cached
        scan.set_states([tree_map(backend.to_device, state)])
    else:
        backend = choose_backend(plan)
        scan = backend.scan(plan.step, [tree_map(backend.to_device, state)])
        _cached_scans[estimator] = key, backend, scan
    return backend, scan
