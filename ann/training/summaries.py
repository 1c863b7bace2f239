"""Fit what a trained model needs for explanations and prediction intervals."""

from dataclasses import replace
from functools import partial
from typing import Any

from ann.inference.background import fit_background
from ann.inference.dispatch import predict_logits
from ann.inference.intervals import fit_interval_calibration
from ann.inference.model import InferenceModel
from ann.preprocessing.targets import TargetScaler
from ann.training.evaluator import get_logit_sample
from ann.training.plan import TrainingPlan


def attach_summaries(model: InferenceModel, plan: TrainingPlan, validation_logits: Any) -> None:
    """Set `background` and `interval_calibration`. `validation_logits` are held out, or None."""
    rows = (plan.refit_source or plan.train).get_sample()
    model.background = fit_background(model.input_encoder, rows.matrix, rows.row_indices)
    if not isinstance(scaler := model.target_encoder, TargetScaler) or validation_logits is None:
        return
    rows = get_logit_sample(plan, "validation")
    settings = replace(model.settings, compile=False, device="cpu")
    predict = partial(predict_logits, model.get_forward_spec(), rows.matrix, settings=settings)
    model.interval_calibration = fit_interval_calibration(
        model.input_encoder,
        scaler,
        rows.matrix,
        rows.row_indices,
        validation_logits,
        rows.y,
        predict if plan.has_folds else None,
    )
