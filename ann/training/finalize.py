"""Build the final model of a run: select the trial and its variants, calibrate and evaluate it."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import compress
from typing import Any

from ann.backends import tree_map, uses_bfloat16
from ann.config.settings import Settings
from ann.config.variants import format_variant
from ann.inference.metrics import compute_metric_error
from ann.model.model import Model
from ann.training.calibration import apply_temperature, compute_smoothed_loss, fit_temperature
from ann.training.ensembling import apply_variant_weights, fit_variant_weights
from ann.training.evaluator import PredictionChunk, get_logit_sample
from ann.training.loop import Trainer
from ann.training.messages import format_divergence_message, log_run_summary
from ann.training.metric_options import fit_decision_threshold
from ann.training.plan import TrainingPlan
from ann.training.quantile_calibration import calibrate_quantile
from ann.training.state import Trial, select_best_trial
from ann.training.summaries import attach_summaries
from ann.training.variant_tracking import VariantProgress
from ann.utils.errors import DivergedError


def finalize_model(trainer: Trainer, stop_reason: str) -> tuple[Model, dict[str, Any]]:
    """Return the best trial's model, and its logits for the sample of each evaluated split."""
    plan = trainer.plan
    trials = [replace(trial, stopped=trial.stopped or stop_reason) for trial in trainer.trials]
    trial = select_best_trial(trials)
    if trial.stopped == "diverged" and not trial.history:
        raise DivergedError(format_divergence_message(trainer, None))
    stopped = stop_reason if stop_reason == "interrupted" else trial.stopped
    if stopped in ("epochs", "patience") and (
        trainer.is_time_limited or plan.split_record.sampled_row_count
    ):
        stopped = "time_limit"
    weights = [0.0] * trial.variant_count
    indices = trial.exclude_diverged(range(trial.variant_count))
    for index, weight in zip(indices, _fit_weights(trainer, trial), strict=True):
        weights[index] = weight
    blended = apply_variant_weights(tree_map(trainer.backend.to_host, trial.members), weights)
    blended = calibrate_quantile(trainer, blended)
    logits = trainer.evaluator.predict_samples(blended)
    temperature = _choose_temperature(plan, trial, logits.get("validation"))
    members = [apply_temperature(layers, temperature) for layers in blended]

    settings = _keep_selected_variants(trial.settings, weights)
    model = Model(settings, plan.input_encoder, plan.scaling, members, plan.target_encoder)
    model.metrics = {
        "device": trainer.backend.device,
        "compiled": trainer.scan.compiled,
        "compile_fallback": trainer.scan.fallback,
        "bfloat16": uses_bfloat16(trainer.backend) and trainer.scan.compiled,
        "ranks": trainer.process_group.size,
        "streamed": plan.train.is_streamed,
        "seconds": None,
        "stopped": stopped,
        "kept_epoch": trial.kept_epoch,
        "bagged": plan.has_folds,
        "draw": plan.split_record.to_json(),
        "temperature": temperature,
    } | _summarize_variants(trial, weights)
    if plan.splits.validation:
        held_out = get_logit_sample(plan, "validation")
        model.metrics |= fit_decision_threshold(plan, logits["validation"] / temperature, held_out)
    attach_summaries(model, plan, logits.get("validation"))
    for name, source in plan.splits.to_dict().items():
        if name == "training":
            continue
        sample = get_logit_sample(plan, name)
        chunks: Iterable[PredictionChunk] = [PredictionChunk(logits[name], sample.y, None)]
        # After Ctrl-C, the sample's metrics avoid another pass over the data.
        if sample.row_count < source.row_count and stopped != "interrupted":
            chunks = trainer.evaluator.iter_predictions(name, blended)
        model.metrics[name] = model.compute_chunked_metrics(
            (chunk.logits / temperature, chunk.y) for chunk in chunks
        )
    if len(trials) > 1:
        model.metrics["sweep"] = [each.get_summary() | {"chosen": each is trial} for each in trials]
    model.metrics["history"] = trial.history
    log_run_summary(trial, model, plan)
    return model, {name: values / temperature for name, values in logits.items()}


def _fit_weights(trainer: Trainer, trial: Trial) -> list[float]:
    """Return the weight of each variant that has not diverged: 0 if it is dropped."""
    plan, settings = trainer.plan, trial.settings
    variant_count = trial.variant_count - len(trial.diverged_variants)
    if variant_count == 1 or not plan.splits.validation:
        return [1 / variant_count] * variant_count
    chunk = trainer.evaluator.predict_sample("validation", trial.exclude_diverged(trial.members))
    assert chunk.variant_logits is not None
    loss, rows = plan.architecture.loss, get_logit_sample(plan, "validation")
    temperature = _choose_temperature(plan, trial, chunk.logits)

    def compute_error(logits: Any) -> float:
        if not settings.metric:
            return compute_smoothed_loss(loss, logits, rows)
        arguments = (logits, rows.y, rows.weights, settings.decision_threshold)
        return compute_metric_error(settings.metric, plan.target_encoder, loss, *arguments)

    logits = chunk.variant_logits.swapaxes(0, 1) / temperature
    weights = fit_variant_weights(logits, compute_error, may_drop=settings.selection)
    return trainer.process_group.broadcast(weights)


def _keep_selected_variants(settings: Settings, weights: list[float]) -> Settings:
    if all(weights):
        return settings
    variants = tuple(compress(settings.get_variants(), weights))
    member_count = settings.ensemble // len(weights) * len(variants)
    depth = max(len(variant.get("hidden", settings.hidden)) for variant in variants)
    activation = settings.activation[: max(depth, 1)]
    return replace(settings, variants=variants, ensemble=member_count, activation=activation)


def _summarize_variants(trial: Trial, weights: list[float]) -> dict[str, Any]:
    """Return the entries of metrics.json that describe the weighting."""
    if len(weights) == 1:
        return {"share_of_ramps": 0.5}
    members = trial.settings.get_member_settings()
    ramp_weight = sum(w for w, member in zip(weights, members, strict=False) if member.embedding)
    progress = trial.variants or [VariantProgress(best_epoch=trial.kept_epoch)] * len(weights)
    progress = [
        VariantProgress(last_epoch=epoch) if (epoch := trial.diverged_variants.get(index)) else each
        for index, each in enumerate(progress)
    ]
    summaries = [
        {
            "options": format_variant(variant),
            "weight": weight,
            "kept_epoch": each.best_epoch,
            "epochs": each.last_epoch or len(trial.history),
        }
        for variant, weight, each in zip(
            trial.settings.get_variants(), weights, progress, strict=True
        )
    ]
    kept_epoch = round(sum(w * each.best_epoch for w, each in zip(weights, progress, strict=True)))
    return {"share_of_ramps": ramp_weight, "kept_epoch": kept_epoch, "variants": summaries}


def _choose_temperature(plan: TrainingPlan, trial: Trial, validation_logits: Any) -> float:
    settings, validation = trial.settings, plan.splits.validation
    if validation and settings.label_smoothing and settings.loss != "perceptron":
        rows = get_logit_sample(plan, "validation")
        return fit_temperature(plan.architecture.loss, validation_logits, rows)
    return 1.0
