"""After validation on the latest rows, train again with those rows, as they matter the most."""

import logging
import math
from dataclasses import replace
from typing import Any

from ann.backends import tree_map
from ann.config.presets import MIN_STEPS
from ann.model.model import Model
from ann.training.calibration import apply_temperature
from ann.training.ensembling import apply_variant_weights
from ann.training.evaluator import Evaluator
from ann.training.loop import Trainer
from ann.training.members import get_variant_weights
from ann.training.memory_sampler import resolve_batch_size
from ann.training.sources.base import DataSplits
from ann.training.state import init_run_state
from ann.training.target_encoding import fit_statistics

SHIFT_LOSS_RATIO = 2  # of validation to training loss, above which the latest rows differ
# Of the remaining time to that of the kept epochs. A shorter refit would give a worse model.
MIN_REFIT_TIME_RATIO = 0.5

log = logging.getLogger("ann")


def refit_model(
    trainer: Trainer, model: Model, logits: dict[str, Any], is_pretrained: bool
) -> tuple[Model, dict[str, Any]]:
    """Return the final model and its logits by split. Only a split by time needs a refit.

    It starts from random weights, unless the run `is_pretrained`: then from those of `model`.
    The history, the calibration and the validation metrics stay those of `model`. The refit has
    no checkpoint: if it is interrupted, `model` is returned, and resuming repeats it.
    """
    plan, metrics = trainer.plan, model.metrics
    if not (source := plan.refit_source) or metrics["stopped"] in ("interrupted", "diverged"):
        return model, logits
    epochs = _choose_epochs(model, source.row_count)
    deadline = None
    if fitter := trainer.schedule_fitter:
        required_seconds = MIN_REFIT_TIME_RATIO * fitter.estimate_seconds(metrics["kept_epoch"])
        deadline = replace(
            fitter.deadline,
            reserved_seconds=2 * fitter.evaluation_seconds,  # the test split is predicted twice
            min_training_seconds=required_seconds,
        )
        if deadline.get_remaining_seconds() <= required_seconds:
            log.warning(
                "time_limit allows no refit, so the model has not trained on the latest rows."
            )
            metrics["stopped"] = "time_limit"
            return model, logits
    log.info("Refitting for %d epochs on all %d rows, with the latest.", epochs, source.row_count)
    settings = replace(model.settings, epochs=epochs, patience=None, goal=None)
    scaling, statistics = plan.scaling, None
    if plan.fold_statistics:
        scaling, statistics = fit_statistics(settings, scaling, plan.target_encoder, source)
    refit_plan = replace(plan, sweep=[settings], scaling=scaling, fold_statistics=statistics)
    refit_plan = replace(refit_plan, splits=DataSplits(source), refit_source=None)
    backend, process_group = trainer.backend, trainer.process_group
    state = init_run_state(refit_plan, model if is_pretrained else None)
    refit_trainer = Trainer(backend, refit_plan, state, process_group=process_group)
    stop_reason = refit_trainer.run(None, lambda: None, deadline)
    [trial] = refit_trainer.trials
    if stop_reason == "interrupted" or trial.stopped == "diverged" or trial.diverged_variants:
        log.warning("The refit did not finish, so the model has not trained on the latest rows.")
        metrics["stopped"] = trial.stopped or stop_reason
        return model, logits

    blended = apply_variant_weights(
        tree_map(backend.to_host, trial.members), get_variant_weights(model)
    )
    members = [apply_temperature(layers, metrics["temperature"]) for layers in blended]
    record = plan.split_record
    unseen = {name: value for name, value in record.fingerprints.items() if name != "validation"}
    metrics = metrics | {
        "draw": replace(record, fingerprints=unseen).to_json(),
        "refit_epochs": len(trial.history),
        "stopped": "time_limit" if refit_trainer.is_time_limited else metrics["stopped"],
    }
    model = replace(model, scaling=scaling, members=members, metrics=metrics)
    if plan.splits.test:
        splits, inputs = DataSplits(source, test=plan.splits.test), refit_trainer.step_runner.inputs
        evaluator = Evaluator(backend, replace(refit_plan, splits=splits), inputs, process_group)
        chunks = evaluator.iter_predictions("test", members)
        metrics["test"] = model.compute_chunked_metrics((chunk.logits, chunk.y) for chunk in chunks)
        logits = logits | {"test": evaluator.predict_samples(members)["test"]}
    return model, logits


def _choose_epochs(model: Model, row_count: int) -> int:
    """Return the best epoch, unless the latest rows differ: then it is too early to fit them."""
    kept_epoch: int = model.metrics["kept_epoch"]
    record = model.history[kept_epoch - 1]
    if record["validation_loss"] <= SHIFT_LOSS_RATIO * record["loss"]:
        return kept_epoch
    steps_per_epoch = row_count / resolve_batch_size(row_count, model.settings)
    return max(kept_epoch, min(len(model.history), math.ceil(MIN_STEPS / steps_per_epoch)))
