"""The record of which rows a run held out, and checksums that detect changed data."""

import math
import zlib
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.presets import Options
from ann.config.settings import Settings
from ann.model.model import Model
from ann.preprocessing.inputs import FeatureMatrix
from ann.training.sources.base import DataSource, DataSplits
from ann.utils.arrays import is_sparse, sample_indices, to_numpy

VALUES_PER_CHUNK = 2**24
FINGERPRINT_SAMPLE_ROWS = 256


@dataclass(frozen=True)
class SplitRecord:
    """Saved as the metric `draw`. It omits test and validation data that the caller passed."""

    seed: int  # of the first run, if later runs start from its model
    row_count: int | None = None  # of the training and validation splits together
    fingerprints: dict[str, int] = field(default_factory=dict)  # by split name
    maybe_seen: list[str] = field(default_factory=list)  # splits that an earlier run may have used
    has_source_validation: bool = False  # whether the run used `Dataset.validation` as such
    is_constrained: bool = False  # by duplicates, groups and time; false in earlier versions
    sampled_row_count: int | None = None  # if `time_limit` allowed only a sample of the data

    def to_json(self) -> dict[str, Any]:
        optional = {
            "source_validation": self.has_source_validation,
            "constrained": self.is_constrained,
            "sampled_rows": self.sampled_row_count,
        }
        return {
            "seed": self.seed,
            "rows": self.row_count,
            "unseen": self.fingerprints,
            "maybe_seen": self.maybe_seen,
        } | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "SplitRecord":
        return cls(
            seed=stored["seed"],
            row_count=stored["rows"],
            fingerprints=stored["unseen"],
            maybe_seen=stored["maybe_seen"],
            has_source_validation=stored.get("source_validation", False),
            is_constrained=stored.get("constrained", False),
            sampled_row_count=stored.get("sampled_rows"),
        )


def make_split_record(
    splits: DataSplits[DataSource], seed: int, row_count: int, previous: SplitRecord | None
) -> SplitRecord:
    """A split counts as unseen only if the `previous` run, if any, held out the same rows."""
    fingerprints = {}
    if splits.validation:
        fingerprints["validation"] = compute_fingerprint(splits.validation, splits.train.folds)
    if splits.test:
        fingerprints["test"] = compute_fingerprint(splits.test)
    known = previous.fingerprints if previous else fingerprints
    maybe_seen = [name for name, value in fingerprints.items() if known.get(name) != value]
    for name in maybe_seen:
        del fingerprints[name]
    return SplitRecord(seed, row_count, fingerprints, maybe_seen)


def get_split_record(model: Model) -> SplitRecord:
    """Return the model's record. Without one, only the seed is known: a sweep uses its first."""
    if "draw" in model.metrics:
        return SplitRecord.from_json(model.metrics["draw"])
    sweep = model.metrics.get("sweep")
    return SplitRecord(sweep[0]["seed"] if sweep else model.settings.seed)


def inherit_validation_options(model: Model, options: Options) -> Options:
    """Add the model's `validation` and `bagging`, unless `options` sets `validation`."""
    fraction, bagging = model.settings.validation, model.settings.bagging
    if "validation" in options or not fraction:
        return options
    return {"validation": fraction, "bagging": bagging} | options


def repeats_unconstrained_split(
    record: SplitRecord | None, settings: Settings, row_count: int, has_weights: bool
) -> bool:
    """Return whether `record` is from an earlier version's run, on what may be the same rows."""
    if not record or record.is_constrained:
        return False
    if record.row_count is None or settings.limit or settings.classes or has_weights:
        return True
    return abs(row_count * (1 - settings.test_fraction) - record.row_count) <= 1


def compute_checksum(source: DataSource, skipped_matrix: FeatureMatrix | None) -> int:
    """Checksum the sample of `source`. `skipped_matrix` is in the checksum of another split."""
    sample = source.get_sample()
    arrays = [sample.row_indices.astype("<i8"), sample.y]
    arrays += [] if sample.weights is None else [sample.weights]
    arrays += [np.array([source.row_count], "<i8")] if source.is_streamed else []
    if sample.matrix is not skipped_matrix:
        arrays += _get_buffers(sample.matrix.values)
    return reduce(_update_checksum, arrays, 0)


def compute_fingerprint(source: DataSource, folds: NDArray[np.intp] | None = None) -> int:
    """Checksum the sample's targets and a few of its inputs, cheaply enough for every run."""
    sample = source.get_sample()
    indices = sample.row_indices[sample_indices(sample.row_count, FINGERPRINT_SAMPLE_ROWS)]
    sizes = np.array([source.row_count, 0 if folds is None else len(folds)], "<i8")
    return reduce(
        _update_checksum, [sizes, sample.y, *_get_buffers(sample.matrix.values[indices])], 0
    )


def _get_buffers(x: Any) -> list[Any]:
    return [x.indptr, x.indices, x.data] if is_sparse(x) else [x]


def _update_checksum(checksum: int, array: Any) -> int:
    chunk_rows = max(1, VALUES_PER_CHUNK // math.prod(array.shape[1:]))
    for start in range(0, len(array), chunk_rows):
        chunk = to_numpy(array[start : start + chunk_rows])
        checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
    return checksum
