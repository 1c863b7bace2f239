"""Connect a user's loss to the encoding of the targets."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.custom_formulas import bind_loss
from ann.core.custom import CustomLoss, TargetUnits
from ann.preprocessing.linear_probe import MAX_PROBE_ROWS
from ann.preprocessing.targets import TargetEncoder, TargetScaler, count_outputs
from ann.utils.arrays import sample_indices


def bind_loss_to_targets(
    loss: CustomLoss, encoder: TargetEncoder, y: NDArray[Any] | None = None
) -> CustomLoss:
    """With the training targets `y`, a scaled regression gets initial gradients of RMS 1."""
    task, output_count = encoder.task, count_outputs(encoder)
    if not isinstance(encoder, TargetScaler):
        return bind_loss(loss, task, output_count)
    mean, scale = tuple(encoder.mean.tolist()), tuple(encoder.scale.tolist())
    units = TargetUnits(mean, scale, encoder.has_log_link)
    if not (encoder.has_log_link or encoder.mean.any() or (encoder.scale != 1).any()):
        return bind_loss(loss, task, output_count)
    loss = bind_loss(loss, task, output_count, units)
    if y is None:
        return loss
    targets = encoder.encode(y[sample_indices(len(y), MAX_PROBE_ROWS)])
    with np.errstate(all="ignore"):
        loss_scale = float(np.sqrt(np.mean(loss.delta(np, np.zeros_like(targets), targets) ** 2)))
    return loss.rescale(loss_scale) if 0 < loss_scale < np.inf else loss
