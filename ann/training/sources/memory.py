"""Training data in memory."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.data.dataset import Samples, take_rows
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.preprocessing.targets import TargetEncoder, validate_targets
from ann.preprocessing.task import (
    select_evaluation_classes,
    select_training_classes,
    was_one_hot,
)
from ann.training.memory_sampler import MemorySampler
from ann.training.rng import RandomStream, make_rng
from ann.training.sources.base import (
    BatchSampler,
    DataSource,
    DataSplits,
    EncodedRows,
    ShardSelector,
    TrainingSelection,
    apply_weight_factors,
    validate_weights,
)
from ann.training.split_rules import SplitRules, compute_split_keys
from ann.training.splitters import SplitKeys, get_strata, log_test_split, make_folds, split_rows
from ann.utils.arrays import is_sparse
from ann.utils.errors import InputError


@dataclass(frozen=True)
class MemorySource:
    """A `DataSource` whose rows are all in memory."""

    is_streamed: ClassVar[bool] = False
    rows: EncodedRows
    folds: NDArray[np.intp] | None = None
    keys: SplitKeys = field(default_factory=SplitKeys)

    @property
    def row_count(self) -> int:
        return self.rows.row_count

    @property
    def has_weights(self) -> bool:
        return self.rows.weights is not None

    @property
    def is_split_by_time(self) -> bool:
        return self.keys.times is not None

    def get_sample(self) -> EncodedRows:
        return self.rows

    def iter_chunks(self, select_shard: ShardSelector) -> Generator[EncodedRows | None]:
        indices = select_shard(self.row_count)
        if len(indices) == self.row_count:
            yield self.rows
        else:
            yield self.rows.select(indices) if len(indices) else None

    def iter_targets(self) -> Iterator[tuple[NDArray[Any], NDArray[np.float64] | None]]:
        yield self.rows.y, self.rows.weights

    def scale_weights(self, factors: NDArray[np.float64], total: float) -> DataSource:
        """Also drop the rows of weight 0. The sampler normalizes the rest."""
        weights = apply_weight_factors(factors, self.rows.y, self.rows.weights)
        indices = np.flatnonzero(weights)
        rows = replace(self.rows, weights=weights).select(indices)
        return MemorySource(rows, keys=self.keys.select(indices))

    def split_validation(self, settings: Settings, fraction: float) -> DataSplits[DataSource]:
        rows = self.rows
        strata = get_strata(rows.y[:, 0], settings.task)
        rng = make_rng(settings.seed, RandomStream.VALIDATION)
        fold_count = settings.ensemble // len(settings.get_variants())
        folds = make_folds(strata, self.keys, fraction, fold_count if settings.bagging else 1, rng)
        if folds is not None:
            return DataSplits(replace(self, folds=folds), MemorySource(rows.select(folds.ravel())))
        train_indices, validation_indices = split_rows(strata, self.keys, fraction, rng)
        validation = None
        if len(validation_indices):
            validation = MemorySource(rows.select(validation_indices))
        train = MemorySource(rows.select(train_indices), keys=self.keys.select(train_indices))
        return DataSplits(train, validation)

    def create_sampler(self, settings: Settings) -> BatchSampler:
        return MemorySampler(self.rows, settings, self.get_held_out_indices() or None)

    def get_held_out_indices(self) -> list[NDArray[np.intp]]:
        """Return the rows that each fold's members do not train on."""
        folds = [] if self.folds is None else list(self.folds)
        if (groups := self.keys.groups) is None:
            return folds
        # A fold may list only part of a group.
        return [np.flatnonzero(np.isin(groups, groups[fold])) for fold in folds]


class MemoryScan:
    """A `SampleScan` of samples in memory. `name` identifies them in error messages."""

    def __init__(self, samples: Samples, name: str, task: str) -> None:
        self._samples, self._name, self._task = samples, name, task

    @cached_property
    def _y(self) -> NDArray[Any]:
        return validate_targets(self._samples.y, _count_rows(self._samples.x), self._task)

    @property
    def has_one_hot_targets(self) -> bool:
        return was_one_hot(self._samples.y, self._y)

    def get_sample(self) -> Samples:
        return Samples(self._samples.x, self._y)

    def get_task_targets(self) -> NDArray[Any]:
        return self._y

    def select_training_rows(
        self, settings: Settings, task: str, sample_weight: Any, rules: SplitRules
    ) -> TrainingSelection:
        samples, test_scan = self.get_sample(), None
        keys = compute_split_keys(samples.x, rules)
        weights = None if sample_weight is None else validate_weights(sample_weight, len(self._y))
        if settings.test_fraction:
            rng = make_rng(settings.seed, RandomStream.TEST)
            strata = get_strata(samples.y, task)
            train_indices, test_indices = split_rows(strata, keys, settings.test_fraction, rng)
            if len(test_indices):
                log_test_split(len(test_indices), len(samples.y))
                test_scan = MemoryScan(take_rows(samples, test_indices), "the test data", task)
                samples, keys = take_rows(samples, train_indices), keys.select(train_indices)
                weights = None if weights is None else weights[train_indices]
        class_indices = select_training_classes(samples.y, settings)
        y, indices = samples.y[class_indices], class_indices[: settings.limit]
        if task == "classification" and keys.times is not None:  # a class may be in test rows only
            y = self._y[select_training_classes(self._y, settings)]
        weights = None if weights is None else weights[indices]
        if task == "regression" and weights is not None and weights.any():
            y = samples.y[indices[weights > 0]]  # rows of weight 0 may hold placeholders

        def encode(
            input_encoder: InputEncoder, matrix: FeatureMatrix, target_encoder: TargetEncoder
        ) -> DataSplits[DataSource]:
            rows = EncodedRows(matrix, indices, target_encoder.encode(samples.y[indices]), weights)
            test = None
            if test_scan:
                test = test_scan.encode(input_encoder, target_encoder, settings.classes)
            return DataSplits(MemorySource(rows, keys=keys.select(indices)), test=test)

        return TrainingSelection(samples, indices, y, len(indices), encode)

    def encode(
        self,
        input_encoder: InputEncoder,
        target_encoder: TargetEncoder,
        classes: tuple[str, ...] | None,
    ) -> DataSource:
        name = self._name
        matrix = input_encoder.encode(self._samples.x, name)
        y = validate_targets(self._samples.y, matrix.values.shape[0], self._task, f"{name}'s y")
        indices = select_evaluation_classes(y, classes, name)
        return MemorySource(EncodedRows(matrix, indices, target_encoder.encode(y[indices], name)))


def _count_rows(x: Any) -> int:
    try:
        row_count: int = x.shape[0] if is_sparse(x) else len(x)
    except TypeError:
        raise InputError(f"x must be rows of numbers, not {type(x).__name__}.") from None
    if not row_count:
        raise InputError("x has no rows.")
    return row_count
