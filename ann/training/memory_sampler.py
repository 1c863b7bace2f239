"""Split in-memory training rows into batches. An epoch's schedule has one row per step."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.core.random import GOLDEN_RATIO_INCREMENT
from ann.core.schedules import compute_lr_factor
from ann.core.step import Batch
from ann.training.distributed.sharding import Sharding
from ann.training.rng import RandomStream, make_rng
from ann.training.sources.base import EncodedRows, Window

MAX_ROWS_TO_ROUND_UP = 256


def resolve_batch_size(row_count: int, settings: Settings) -> int:
    batch_size = settings.batch_size
    return row_count if isinstance(batch_size, str) else min(batch_size, row_count)


class MemorySampler:
    """A `BatchSampler` for rows in memory, where an epoch is one window."""

    def __init__(
        self,
        rows: EncodedRows,
        settings: Settings,
        folds: Sequence[NDArray[Any]] | None = None,
    ) -> None:
        """`folds` has the indices into `rows` that each member, or pair of members, holds out."""
        self._row_indices, self._folds = rows.row_indices.astype(np.int32), folds
        self._frequencies = rows.frequencies
        self._weights = None if rows.weights is None else rows.weights / rows.weights.mean()
        self.row_count = row_count = len(rows.row_indices) - (
            0 if folds is None else min(map(len, folds))
        )
        self.batch_size = resolve_batch_size(row_count, settings)
        self.steps_per_epoch = -(-row_count // self.batch_size)
        self.unpadded_row_counts = np.minimum(
            self.batch_size, row_count - self.batch_size * np.arange(self.steps_per_epoch)
        )
        if self.batch_size == row_count <= MAX_ROWS_TO_ROUND_UP:
            # So that the nearly equal folds of a cross-validation share their compiled step.
            granularity = 2 ** max(0, row_count.bit_length() - 3)
            self.batch_size = -(-row_count // granularity) * granularity

        # A short last batch is padded with rows whose loss weight is 0.
        row_counts = self.unpadded_row_counts[:, None]
        self._is_unpadded = np.arange(self.batch_size) < row_counts
        self._loss_weights = (self._is_unpadded / row_counts).astype(settings.dtype)

    def iter_windows(self, epoch: int, first_step: int, sharding: Sharding) -> Generator[Window]:
        schedules = [self.make_epoch_schedule(epoch, *member) for member in sharding.members]
        yield Window(0, self.unpadded_row_counts, list(map(sharding.shard_schedule, schedules)))

    def make_epoch_schedule(self, epoch: int, settings: Settings, member: int) -> Batch:
        """`epoch` counts from 1. Each member of an ensemble has its own row order."""
        rng = make_rng(settings.seed, RandomStream.EPOCH, epoch, member)
        indices = np.arange(len(self._row_indices))
        if self._folds is not None:
            fold = self._folds[member * len(self._folds) // settings.ensemble]
            indices = np.delete(indices, fold)
        if self._frequencies is not None:
            indices = indices[_resample_systematically(self._frequencies[indices], epoch + member)]
        if settings.shuffle:
            rng.shuffle(indices)
        if len(indices) < self.row_count:  # all members take the same number of steps
            indices = np.resize(indices, self.row_count)
        order, loss_weights = self._split_into_batches(indices), self._loss_weights
        if self._weights is not None:
            loss_weights = loss_weights * self._weights[order]
        steps = range((epoch - 1) * self.steps_per_epoch, epoch * self.steps_per_epoch)
        scalars = make_step_scalars(settings, steps, self.steps_per_epoch, rng)
        return self._make_schedule(order, loss_weights, **scalars)

    def _split_into_batches(self, order: NDArray[Any]) -> NDArray[Any]:
        """(row_count,) -> (steps_per_epoch, batch_size), padded with the last index."""
        padded = np.full(self.steps_per_epoch * self.batch_size, order[-1])
        padded[: len(order)] = order
        return padded.reshape(self.steps_per_epoch, self.batch_size)

    def _make_schedule(
        self, order: NDArray[Any], loss_weights: NDArray[Any], **scalars: NDArray[Any]
    ) -> Batch:
        dtype = self._loss_weights.dtype
        return make_batch_schedule(self._row_indices[order], loss_weights, dtype, **scalars)


def _resample_systematically(frequencies: NDArray[Any], epoch: int) -> NDArray[np.intp]:
    """Return `len(frequencies)` indices. Consecutive epochs select different rare ones."""
    ends = np.cumsum(frequencies) / frequencies.mean()
    offset = epoch * GOLDEN_RATIO_INCREMENT / 2**32 % 1
    return np.searchsorted(ends[:-1], np.arange(len(ends)) + offset)


def make_step_scalars(
    settings: Settings, steps: range, steps_per_epoch: int, rng: np.random.Generator
) -> dict[str, NDArray[Any]]:
    """Return the scalar inputs of `steps`, which count from 0 at the start of the run."""
    step = np.arange(steps.start, steps.stop, dtype=float)
    total_steps = settings.epochs * steps_per_epoch
    lr_factor = compute_lr_factor(np, settings.schedule, step, total_steps, settings.warmup)
    return {
        "learning_rate": settings.learning_rate * lr_factor,
        "weight_decay": np.full(len(steps), settings.weight_decay),
        "step_number": step + 1,
        "key": rng.integers(2**32, size=len(steps), dtype=np.uint32),
    }


def make_batch_schedule(
    row_indices: NDArray[Any],
    loss_weights: NDArray[Any],
    dtype: Any,
    key: NDArray[Any],
    **scalars: NDArray[Any],
) -> Batch:
    floats = {name: values.astype(dtype) for name, values in scalars.items()}
    loss_weights = loss_weights[..., None].astype(dtype, copy=False)
    return Batch(row_indices, loss_weights, key=key, **floats)
