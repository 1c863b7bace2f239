"""Evaluate a trial after an epoch, and drop the variants that have diverged."""

import math

import numpy as np
from numpy.typing import NDArray

from ann.training.evaluator import Evaluator, Members
from ann.training.state import Trial

type Evaluation = tuple[dict[str, float], list[dict[str, float]]]  # as from `evaluate_splits`


def evaluate_trial(
    evaluator: Evaluator, trial: Trial, members: Members, is_finite: NDArray[np.bool_], epoch: int
) -> tuple[Members, Evaluation | None]:
    """Return `members` with the kept weights of inactive ones, and the finite variants' metrics.

    The metrics are None if every active member has diverged.
    """
    if not trial.drop_diverged_variants(is_finite.tolist(), epoch):
        return members, None
    if not any(is_active := trial.get_active_members()):
        return members, None
    pairs = zip(members, trial.members, is_active, strict=True)
    members = [new if is_new else kept for new, kept, is_new in pairs]
    if _is_finite(evaluation := evaluator.evaluate_splits(trial.exclude_diverged(members))):
        return members, evaluation
    # Finite weights can overflow the validation loss.
    count = trial.variant_count
    by_variant = [_is_finite(evaluator.evaluate_splits(members[v::count])) for v in range(count)]
    is_finite = np.resize(by_variant, len(members))
    if is_finite[is_active].all():  # only their mean overflows
        is_finite[:] = False
    return evaluate_trial(evaluator, trial, members, is_finite, epoch)


def _is_finite(evaluation: Evaluation) -> bool:
    return math.isfinite(evaluation[0].get("validation_loss", 0))
