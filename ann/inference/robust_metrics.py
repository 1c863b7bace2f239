"""The metrics of a model that predicts a quantile, such as the median, which R² misjudges."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.core.losses import Loss, Quantile, RobustLoss
from ann.inference.metrics import MIN_IMPROVEMENT
from ann.preprocessing.targets import TargetEncoder, TargetScaler


class RobustAccumulator:
    """Accumulates the pinball loss over chunks of rows. It is empty unless `loss` is robust."""

    def __init__(self, target_encoder: TargetEncoder, loss: Loss) -> None:
        self._encoder, self._loss = target_encoder, loss
        self._row_count = 0
        self._sums: Any = 0

    def add(self, logits: NDArray[Any], y: NDArray[Any]) -> None:
        if not (isinstance(self._loss, RobustLoss) and isinstance(self._encoder, TargetScaler)):
            return
        pinball = Quantile(quantile=self._loss.quantile)
        if not self._row_count:
            self._best_constant = np.quantile(y, pinball.quantile, axis=0)
            # The gain is compared with a median, since one outlier can dominate a mean loss.
            baseline_losses = pinball.compute_error_loss(np, self._best_constant - y)
            self._typical_loss = np.median(baseline_losses, axis=0)
        errors = np.subtract(self._encoder.compute_encoded_values(logits), y, dtype=float)
        losses = pinball.compute_error_loss(np, errors)
        gains = pinball.compute_error_loss(np, self._best_constant - y) - losses
        terms = (losses * self._encoder.scale, errors >= 0, gains)
        self._sums = self._sums + np.array([term.sum(axis=0) for term in terms])
        self._row_count += len(y)

    def compute_metrics(self) -> dict[str, Any]:
        if not self._row_count:
            return {}
        pinball_loss, coverage, gain = self._sums / self._row_count
        metrics = {"informative": bool(np.any(gain > MIN_IMPROVEMENT * self._typical_loss))}
        if not isinstance(self._loss, Quantile):
            return metrics
        return metrics | {
            "quantile": self._loss.quantile,
            "pinball_loss": float(pinball_loss.mean()),
            "coverage": float(coverage.mean()),
        }
