"""The log and error messages at the start and end of a run."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ann.backends import uses_bfloat16
from ann.config.variants import format_variant
from ann.inference import metrics
from ann.model.model import Model
from ann.training.loop import Trainer
from ann.training.memory_sampler import resolve_batch_size
from ann.training.plan import TrainingPlan
from ann.training.state import RunState, Trial, select_best_trial
from ann.utils.formatting import format_count
from ann.utils.shell import format_command

BASELINE_SAMPLE_ROWS = 500

log = logging.getLogger("ann")


def log_run_start(trainer: Trainer, resume_state: RunState | None) -> None:
    plan, backend, process_group = trainer.plan, trainer.backend, trainer.process_group
    settings, architecture = plan.settings, plan.architecture
    widths = "-".join(map(str, architecture.widths))
    network = " ".join([widths, *map(str, settings.activation if settings.hidden else ())])
    learning_rates = " or ".join(dict.fromkeys(f"{trial.learning_rate:g}" for trial in plan.sweep))
    extras = {
        f"dropout {settings.dropout:g}": settings.dropout,
        f"label smoothing {settings.label_smoothing:g}": settings.label_smoothing,
        f"{settings.hard_fraction:.0%} hard rows": settings.hard_fraction,
        "moment normalization": settings.moment_grid,
        f"jitter {settings.jitter:g}": settings.jitter,
        "image augmentation": settings.augment,
        f"{settings.embedding} embedding bins per column": settings.embedding,
        f"{settings.periodic} cosines per column": settings.periodic,
        "gates": settings.gates,
        "weight averaging": settings.averaging,
        f"an ensemble of {settings.ensemble}": settings.ensemble > 1,
        f"{len(settings.variants)} variants of these settings": len(settings.variants) > 1,
        "bagging": plan.has_folds,
        f"a sweep of {len(plan.sweep)} trials": len(plan.sweep) > 1,
    }
    details = [
        f"{settings.loss} loss",
        f"{settings.optimizer} at {learning_rates} ({settings.schedule})",
        f"batches of {resolve_batch_size(plan.train.row_count, settings):,}",
        f"{settings.epochs:,} epochs",
        *(text for text, is_enabled in extras.items() if is_enabled),
    ]
    log.info("Rows: %s.", _describe_rows(plan))
    log.info("Preset %s: %s, %s.", settings.preset, network, ", ".join(details))
    if settings.synthetic_digits:
        log.info(
            "The images are the digits 0 to 9, so %s in regional forms are added to the batches. "
            "To disable this, set synthetic_digits to 0.",
            format_count(settings.synthetic_digits, "synthetic digit"),
        )
    log.info("Device: %s (%s).", backend.device, backend.describe())
    if process_group.size > 1:
        log.info("%d ranks %s.", process_group.size, trainer.sharding.describe())
    if settings.precision == "bfloat16" and not uses_bfloat16(backend):
        log.warning("The device has no usable bfloat16 instructions, so training uses float32.")
    if resume_state:
        log.info(
            "Resuming with %d of %d epochs done.", resume_state.completed_epochs, settings.epochs
        )


def _describe_rows(plan: TrainingPlan) -> str:
    sizes = {name: f"{split.row_count:,} {name}" for name, split in plan.splits.to_dict().items()}
    if plan.train.folds is None:
        return ", ".join(sizes.values())
    del sizes["validation"]  # they are training rows too
    fold_count, fold_size = plan.train.folds.shape
    folds = f"{fold_count} folds of {format_count(fold_size, 'training row')}"
    return f"{', '.join(sizes.values())}. Validation uses {folds}"


def log_run_summary(trial: Trial, model: Model, plan: TrainingPlan) -> None:
    epoch_count, patience = len(trial.history), trial.settings.patience
    stopped = model.metrics["stopped"]
    if stopped == "interrupted":
        log.warning("Interrupted after %d complete epochs. The model so far is kept.", epoch_count)
        if out := plan.settings.out:
            log.warning("To resume: %s", format_command("ann", "train", "--resume", out))
    elif stopped == "patience":
        criterion = f"better {trial.settings.metric}" if trial.settings.metric else "lower loss"
        log.info("Stopped after epoch %d: no %s in %d epochs.", epoch_count, criterion, patience)
    elif stopped == "time_limit":
        log.info("Stopped in epoch %d of %d, for time_limit.", epoch_count, trial.settings.epochs)
    elif stopped == "goal":
        log.info("Reached the goal in epoch %d.", epoch_count)
    for index, epoch in trial.diverged_variants.items():
        options = format_variant(trial.settings.get_variants()[index]) or "the settings above"
        log.warning("The variant with %s diverged in epoch %d, and is dropped.", options, epoch)
    if trial.variants:
        log.info("Kept %d members, each variant at its best epoch:", len(model.members))
        for summary in model.metrics["variants"]:
            if weight := summary["weight"]:
                options = summary["options"] or "the settings above"
                log.info("  %3.0f%%  epoch %3d  %s", 100 * weight, summary["kept_epoch"], options)
    elif plan.splits.validation and epoch_count:
        log.info(
            "Kept the weights of epoch %d, the best on the validation split.", trial.kept_epoch
        )
    for split_name in model.maybe_seen:
        log.warning(metrics.LEAKAGE_WARNINGS[split_name])
    if stopped not in ("interrupted", "diverged") and _is_at_baseline(model, plan):
        log.warning(
            "This model is no better than a constant prediction. "
            "Try another learning_rate, more epochs or hidden units, or preprocess standard."
        )


def log_time_limit(model: Model, seconds: float) -> None:
    """Warn if the call, which took `seconds`, exceeded `time_limit`."""
    if (time_limit := model.settings.time_limit) and seconds > time_limit:
        log.warning(
            "The fit took %.1f s, more than time_limit=%g. "
            "Loading, encoding, compilation and the final evaluation cannot be shortened.",
            seconds,
            time_limit,
        )


def format_divergence_message(trainer: Trainer, directory: Path | None) -> str:
    trial = select_best_trial(trainer.trials)
    learning_rate = max(each.learning_rate or 0 for each in trial.settings.get_member_settings())
    message = (
        f"Training diverged in epoch {len(trial.history) + 1}: the loss is no longer finite. "
        f"Lower the learning rate from {learning_rate:g}: try {min(learning_rate / 10, 0.01):g}."
    )
    if not trial.history:
        return message
    location = f"are saved in {directory}" if directory else "are in this error's `model`"
    return f"{message} The weights of epoch {trial.kept_epoch} {location}."


def _is_at_baseline(model: Model, plan: TrainingPlan) -> bool:
    scores: dict[str, Any] | None = model.metrics.get("validation") or model.metrics.get("test")
    if scores is None:
        sample = plan.train.get_sample()
        row_count = min(sample.row_count, BASELINE_SAMPLE_ROWS)
        rows = sample.select(np.linspace(0, sample.row_count - 1, row_count).astype(int))
        scores = model.compute_metrics(model.compute_logits(rows.matrix, rows.row_indices), rows.y)
    return metrics.is_at_baseline(scores)
