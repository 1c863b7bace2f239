"""The interfaces that hide from training whether the data is in memory or on disk."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.core.step import Batch
from ann.data.dataset import Samples
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.preprocessing.targets import TargetEncoder, validate_targets
from ann.training.distributed.sharding import Sharding
from ann.training.split_rules import SplitRules
from ann.utils.errors import InputError

type Indices = NDArray[np.int64]
# Maps the row count of a chunk to the indices in that chunk that this rank evaluates.
type ShardSelector = Callable[[int], Indices]


class DataSplits[Split](NamedTuple):
    train: Split
    validation: Split | None = None
    test: Split | None = None

    def to_dict(self, train_key: str = "training") -> dict[str, Split]:
        """Return the splits that exist. Checkpoints store "training", and the history "train"."""
        splits = {train_key: self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}


@dataclass(frozen=True)
class EncodedRows:
    """A subset of the rows of a matrix. Subsets share the matrix, so splitting copies no inputs."""

    matrix: FeatureMatrix
    row_indices: NDArray[Any]
    y: NDArray[Any]  # encoded, one for each of `row_indices`
    weights: NDArray[np.float64] | None = None  # one for each of `row_indices`
    frequencies: NDArray[np.float64] | None = None  # of sampling each, if they are not equal

    @property
    def row_count(self) -> int:
        return len(self.row_indices)

    def select(self, indices: NDArray[Any]) -> "EncodedRows":
        weights = None if self.weights is None else self.weights[indices]
        return EncodedRows(self.matrix, self.row_indices[indices], self.y[indices], weights)


class Window(NamedTuple):
    """Consecutive steps of an epoch, whose rows are in memory together."""

    first_step: int
    unpadded_row_counts: NDArray[Any]  # in each step's batch
    batch_schedules: list[Batch]  # one for each of this rank's members
    rows: EncodedRows | None = None  # None if they are those of the previous window
    next_schedules: Sequence[Batch] = ()  # of the next epoch, if they are ready


class BatchSampler(Protocol):
    """Splits the training rows into the batches of each epoch."""

    row_count: int  # per epoch and member
    batch_size: int
    steps_per_epoch: int

    def iter_windows(self, epoch: int, first_step: int, sharding: Sharding) -> Generator[Window]:
        """Yield the windows of `epoch` (from 1), starting with the one at `first_step`."""


class DataSource(Protocol):
    """The encoded rows of one split, in memory or on disk."""

    is_streamed: ClassVar[bool]

    @property
    def row_count(self) -> int: ...

    @property
    def has_weights(self) -> bool: ...

    @property
    def is_split_by_time(self) -> bool: ...

    @property
    def folds(self) -> NDArray[np.intp] | None:
        """With bagging, the indices that each member or pair holds out: (folds, rows per fold)."""

    def get_sample(self) -> EncodedRows:
        """Return all rows if they are in memory, or else a bounded, repeatable sample."""

    def iter_chunks(self, select_shard: ShardSelector) -> Generator[EncodedRows | None]:
        """Yield this rank's shard of each chunk, or None where that is empty."""

    def iter_targets(self) -> Iterator[tuple[NDArray[Any], NDArray[np.float64] | None]]:
        """Yield the encoded targets and the weights of all rows, chunk by chunk."""

    def scale_weights(self, factors: NDArray[np.float64], total: float) -> "DataSource":
        """Multiply the weights by one factor, or one per class, after which they sum to `total`."""

    def split_validation(self, settings: Settings, fraction: float) -> "DataSplits[DataSource]":
        """Hold out `fraction` of the rows, which is above 0."""

    def create_sampler(self, settings: Settings) -> BatchSampler: ...


class TrainingSelection(NamedTuple):
    """The rows that remain for training and validation, before any encoder is fitted."""

    sample: Samples  # the input encoder is fitted to it
    sample_indices: NDArray[Any]  # the rows of `sample` that the preset inspects
    y: NDArray[Any]  # the target encoder is fitted to it
    row_count: int
    # Takes the fitted encoders and the encoded `sample`. Returns the train and test splits.
    encode: Callable[[InputEncoder, FeatureMatrix, TargetEncoder], DataSplits[DataSource]]


class SampleScan(Protocol):
    """Unencoded samples, in memory or on disk, from which a `DataSource` is made."""

    @property
    def has_one_hot_targets(self) -> bool: ...

    def get_sample(self) -> Samples:
        """Return all rows, or a sample of those on disk, with validated targets."""

    def get_task_targets(self) -> NDArray[Any]:
        """Return enough of the targets to infer the task from."""

    def select_training_rows(
        self, settings: Settings, task: str, sample_weight: Any, rules: SplitRules
    ) -> TrainingSelection:
        """Apply `test_fraction`, `classes` and `limit`."""

    def encode(
        self,
        input_encoder: InputEncoder,
        target_encoder: TargetEncoder,
        classes: tuple[str, ...] | None,
    ) -> DataSource:
        """Encode the rows of `classes` as a validation or test split."""


def apply_weight_factors(
    factors: NDArray[np.float64], y: NDArray[Any], weights: NDArray[np.float64] | None
) -> NDArray[np.float64]:
    """`factors` has one value, or one per class of the encoded targets `y`."""
    row_factors: NDArray[np.float64] = factors[y[:, 0]] if len(factors) > 1 else factors
    return row_factors if weights is None else row_factors * weights


def validate_weights(sample_weight: Any, row_count: int) -> NDArray[np.float64]:
    weights = validate_targets(sample_weight, row_count, "regression", "sample_weight")
    if weights.ndim > 1 or weights.dtype.kind == "U" or weights.min() < 0:
        raise InputError("sample_weight must have one non-negative number per row.")
    return weights.astype(np.float64)
