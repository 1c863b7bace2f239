"""Shift a quantile model, so that it covers the requested fraction of the validation targets.

Overfitting lowers the coverage. Where the targets have little noise, that of dropout raises it.
"""

import math

import numpy as np

from ann.core.losses import Quantile
from ann.core.network import Layer
from ann.training.evaluator import get_logit_sample
from ann.training.loop import Trainer


def calibrate_quantile(trainer: Trainer, members: list[list[Layer]]) -> list[list[Layer]]:
    """Return `members` with shifted output biases, if the loss is `Quantile`."""
    plan, loss = trainer.plan, trainer.plan.architecture.loss
    if not (isinstance(loss, Quantile) and plan.splits.validation) or plan.refit_source:
        return members
    rows = get_logit_sample(plan, "validation")
    weights = np.ones(rows.row_count) if rows.weights is None else rows.weights
    if not weights.any():
        return members
    logits = trainer.evaluator.predict_samples(members)["validation"]
    residuals = -loss.compute_error(np, logits, rows.y)
    # The least shift that brings the coverage within one standard error of the quantile.
    margin = math.sqrt(loss.quantile * (1 - loss.quantile) * (weights @ weights)) / weights.sum()
    levels = np.clip([loss.quantile - margin, loss.quantile + margin], 0, 1)
    low, high = np.quantile(residuals, levels, axis=0, weights=weights, method="inverted_cdf")
    shift = np.clip(0, low, high).astype(plan.architecture.precision)
    return [[*hidden, last._replace(biases=last.biases + shift)] for *hidden, last in members]
