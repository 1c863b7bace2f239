"""Early stopping of each variant of an ensemble, by its own validation error."""

import math
from dataclasses import dataclass

from ann.config.settings import Settings

# A variant stops after a quarter of the patience, if its error exceeds the best by this fraction.
WEAK_ERROR_MARGIN, WEAK_PATIENCE_FRACTION = 0.03, 0.25


@dataclass(frozen=True)
class VariantProgress:
    best_error: float = math.inf
    best_epoch: int = 0
    last_epoch: int | None = None  # None while it trains


def update_progress(
    variants: list[VariantProgress], errors: list[float], epoch: int, settings: Settings
) -> list[VariantProgress]:
    """Return the progress after `epoch`. `errors` of variants that have stopped are ignored."""
    updated = [
        VariantProgress(error, epoch) if not old.last_epoch and error < old.best_error else old
        for old, error in zip(variants, errors, strict=True)
    ]
    if not settings.patience:
        return updated
    max_error = min(variant.best_error for variant in updated) * (1 + WEAK_ERROR_MARGIN)
    for index, variant in enumerate(updated):
        fraction = WEAK_PATIENCE_FRACTION if variant.best_error > max_error else 1
        patience = math.ceil(fraction * settings.patience)
        if not variant.last_epoch and epoch - variant.best_epoch >= patience:
            updated[index] = VariantProgress(variant.best_error, variant.best_epoch, epoch)
    return updated
