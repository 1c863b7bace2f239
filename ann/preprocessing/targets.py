"""Validate targets, and convert between labels or target units and network outputs."""

import math
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ann.config.validators import format_label
from ann.core.arrays import Array, Namespace
from ann.utils.arrays import are_one_hot_rows, fill_masked, is_sparse, to_numpy
from ann.utils.errors import InputError
from ann.utils.formatting import format_list

MAX_OBVIOUS_CLASSES = 20
MAX_CLASSES = 100_000
MAX_CLASS_SIZE_RATIO = 1.5  # largest to smallest, for integers that start above 1
MIN_DISTINCT_COUNTS = 5  # fewer values are as likely to be imbalanced classes


@dataclass(frozen=True, eq=False)
class LabelEncoder:
    task: ClassVar[str] = "classification"
    classes: NDArray[Any]

    @classmethod
    def fit(cls, y: NDArray[Any]) -> "LabelEncoder":
        if y.ndim > 1:
            raise InputError(
                f"y has {y.shape[1]} columns: pass 1-D labels or one-hot rows. "
                "For several labels per row, pass 0 and 1 and set task to multilabel."
            )
        uniques = np.unique(y)
        names = [format_label(value) for value in uniques]
        classes = uniques[np.sort(np.unique(names, return_index=True)[1])]
        if len(classes) < 2:
            raise InputError(f"y has only one class, {names[0]}. Training needs at least two.")
        if len(classes) > MAX_CLASSES:
            raise InputError(
                f"y has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. "
                "If it holds continuous values, set task to regression."
            )
        return cls(classes)

    @property
    def names(self) -> list[str]:
        return [format_label(value) for value in self.classes]

    def encode(self, y: NDArray[Any], name: str = "y") -> NDArray[np.int32]:
        """(rows,) labels -> (rows, 1) class indices."""
        if y.ndim > 1:
            raise InputError(f"{name} has {y.shape[1]} columns: pass one label per row.")
        uniques, inverse = np.unique(y, return_inverse=True)
        labels = [format_label(value) for value in uniques]
        indices = {label: index for index, label in enumerate(self.names)}
        folded = {label.casefold(): index for label, index in indices.items()}
        if len(folded) == len(indices):  # ignore case, unless two classes differ only in case
            codes = [folded.get(label.casefold()) for label in labels]
        else:
            codes = [indices.get(label) for label in labels]
        if unseen := [label for label, code in zip(labels, codes, strict=True) if code is None]:
            raise InputError(
                f"{name} has unseen labels: {format_list(map(repr, unseen))}. "
                f"The model's classes are {format_list(map(repr, self.names))}."
            )
        return np.array(codes, np.int32).reshape(-1, 1)[inverse]

    def to_json(self) -> dict[str, Any]:
        return {"classes": self.classes.tolist(), "dtype": self.classes.dtype.str}


@dataclass(frozen=True, eq=False)
class MultilabelEncoder:
    task: ClassVar[str] = "multilabel"
    classes: NDArray[Any]  # the names of the label columns, or else their indices

    @property
    def names(self) -> list[str]:
        return [format_label(value) for value in self.classes]

    def encode(self, y: NDArray[Any], name: str = "y") -> NDArray[np.float64]:
        """(rows, labels) of 0 and 1 -> the same as floats."""
        if not is_binary(y):
            raise InputError(
                f"task='multilabel' needs a column of 0 and 1 per label, but {name} has other "
                "values. sklearn.preprocessing.MultiLabelBinarizer converts sets of labels."
            )
        return _encode_columns(y, len(self.classes), name)

    def to_json(self) -> dict[str, Any]:
        return {"labels": self.classes.tolist()}


@dataclass(frozen=True, eq=False)
class TargetScaler:
    """Each array is (targets,). A mask is None if it would select no target."""

    task: ClassVar[str] = "regression"
    mean: NDArray[np.float64]
    scale: NDArray[np.float64]
    has_log_link: bool = False  # the logits are the logarithms of the encoded targets
    is_nonnegative: NDArray[np.bool_] | None = None  # predictions are clipped at 0
    is_constant: NDArray[np.bool_] | None = None  # predictions equal `mean`

    @classmethod
    def fit(cls, columns: NDArray[np.float64], has_log_link: bool) -> "TargetScaler":
        # Dividing by a power of two is exact, and keeps the variance within float64's range.
        unit = np.ldexp(1.0, np.frexp(np.abs(columns).max(axis=0))[1] - 1)
        normalized = columns / unit
        mean, varies = normalized.mean(axis=0) * unit, np.ptp(normalized, axis=0) > 0
        if has_log_link:
            return cls(np.zeros_like(mean), np.where(mean > 0, mean, 1), has_log_link)
        std = normalized.std(axis=0) * unit
        return cls(np.where(varies, mean, columns[0]), np.where(varies, std, 1))

    def encode(self, y: NDArray[Any], name: str = "y") -> NDArray[np.float64]:
        """(rows,) or (rows, targets) -> (rows, targets)."""
        return (_encode_columns(y, len(self.mean), name) - self.mean) / self.scale

    def unscale(self, encoded: Array) -> Array:
        """Invert `encode`."""
        return encoded * self.scale + self.mean

    def compute_values(self, xp: Namespace, logits: Array) -> Array:
        """(rows, targets) logits -> predictions in the units of the targets."""
        if self.has_log_link:
            logits = xp.exp(xp.astype(logits, xp.float64))
        if self.is_constant is not None:
            logits = logits * np.where(self.is_constant, 0.0, 1.0)
        values = self.unscale(logits)
        if self.is_nonnegative is None:
            return values
        return xp.maximum(values, xp.asarray(np.where(self.is_nonnegative, 0, -np.inf)))

    def compute_encoded_values(self, logits: NDArray[Any]) -> NDArray[Any]:
        """Return the predictions in the units of `encode`."""
        if self.has_log_link or self.is_constant is not None or self.is_nonnegative is not None:
            return np.asarray((self.compute_values(np, logits) - self.mean) / self.scale)
        return logits

    def decode(self, logits: NDArray[Any]) -> NDArray[np.float64]:
        values: NDArray[np.float64] = self.compute_values(np, logits)
        return values[:, 0] if len(self.mean) == 1 else values

    def to_json(self) -> dict[str, Any]:
        masks = {"nonnegative": self.is_nonnegative, "constant": self.is_constant}
        stored = {key: mask.tolist() for key, mask in masks.items() if mask is not None}
        stored |= {"log_link": True} if self.has_log_link else {}
        return {"mean": self.mean.tolist(), "spread": self.scale.tolist()} | stored


type TargetEncoder = LabelEncoder | MultilabelEncoder | TargetScaler


def count_outputs(encoder: TargetEncoder) -> int:
    return len(encoder.mean if isinstance(encoder, TargetScaler) else encoder.classes)


def load_target_encoder(stored: dict[str, Any]) -> TargetEncoder:
    if "classes" in stored:
        return LabelEncoder(np.array(stored["classes"], stored["dtype"]))
    if "labels" in stored:
        return MultilabelEncoder(np.array(stored["labels"]))
    return TargetScaler(
        np.array(stored["mean"], float),
        np.array(stored["spread"], float),
        stored.get("log_link", False),
        *(np.array(stored[key]) if key in stored else None for key in ("nonnegative", "constant")),
    )


def validate_targets(y: Any, row_count: int, task: str, name: str = "y") -> NDArray[Any]:
    """Validate `y`. Return it as (rows,), or as (rows, targets) if it has several columns."""
    if y is None:
        raise InputError(f"{name} is missing: the data has no labels or targets.")
    try:
        values: NDArray[Any] = np.asarray(y.toarray() if is_sparse(y) else to_numpy(fill_masked(y)))
    except ValueError as error:
        raise InputError(f"{name} must have rows of one length: {error}") from None
    if values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise InputError(f"{name} has the shape {values.shape}, but needs one target per row.")
    if len(values) != row_count:
        raise InputError(f"There are {row_count:,} rows of inputs, but {name} has {len(values):,}.")
    is_temporal = _is_temporal(values)
    values = _convert_to_plain_dtype(values, name)
    if is_temporal and task != "classification":
        _check_temporal_labels(values, task, name)
    if values.ndim == 2 and values.shape[1] == 1:
        return values[:, 0]
    if values.ndim == 2 and task in ("auto", "classification") and are_one_hot_rows(values):
        return np.asarray(values.argmax(axis=1))
    return values


def infer_task(y: NDArray[Any], has_images: bool) -> str:
    """Strings imply classification and fractions regression. Integers depend on their counts."""
    if y.ndim > 1 and is_binary(y):
        return "multilabel"
    if y.dtype.kind not in "iuf":
        return "classification"
    if y.ndim > 1 or np.any(y != np.round(y)):
        return "regression"
    uniques, counts = np.unique(y, return_counts=True)
    uniques = uniques.astype(np.float64)  # differences overflow in a narrow integer dtype
    is_consecutive = uniques[-1] == uniques[0] + len(uniques) - 1
    are_indices = is_consecutive and uniques[0] in (0, 1)
    has_repeats = len(uniques) <= max(2, len(y) / 2)
    if has_images:
        is_classification = has_repeats or len(uniques) <= MAX_OBVIOUS_CLASSES
    elif _are_counts(uniques, counts):
        is_classification = False
    elif len(uniques) <= MAX_OBVIOUS_CLASSES:
        is_classification = has_repeats or are_indices
    elif are_indices:
        is_classification = has_repeats and bool(counts.min() >= counts.mean() / 10)
    else:  # ages and years are consecutive too, but their frequencies are rarely this even
        is_balanced = counts.max() <= MAX_CLASS_SIZE_RATIO * counts.min()
        is_classification = has_repeats and bool(is_consecutive and is_balanced)
    return "classification" if is_classification else "regression"


def _are_counts(uniques: NDArray[Any], frequencies: NDArray[Any]) -> bool:
    """Detect adjacent integers whose frequency falls from one mode to a long, thin tail."""
    if len(uniques) < MIN_DISTINCT_COUNTS or uniques[0] < 0 or np.median(np.diff(uniques)) > 1:
        return False
    mode, peak = frequencies.argmax(), frequencies.max()
    for side in (frequencies[mode:], frequencies[mode::-1]):
        lowest = np.minimum.accumulate(side)
        if np.any(side - lowest > 3 * np.sqrt(side + lowest)):  # a rise beyond sampling noise
            return False
    tail = frequencies[-math.ceil(len(frequencies) / 3) :]
    return bool(tail.max() <= peak / 2 and tail[-1] <= min(peak / 5, max(peak / 15, 3)))


def is_binary(y: NDArray[Any]) -> bool:
    return y.dtype.kind in "biuf" and bool(np.all((y == 0) | (y == 1)))


def check_text_is_labels(y: NDArray[Any], has_images: bool) -> None:
    """Reject numeric strings with many unique values, for which the task is ambiguous."""
    if y.dtype.kind != "U":
        return
    try:
        numbers = y.astype(np.float64)
    except ValueError:
        return
    unique_count = len(np.unique(numbers))
    if unique_count > MAX_OBVIOUS_CLASSES and infer_task(numbers, has_images) == "regression":
        raise InputError(
            f"y has {unique_count:,} different numbers that are stored as text. Set task to "
            "regression if they are continuous, or to classification if they are labels."
        )


def find_class_rows(y: NDArray[Any], names: tuple[str, ...]) -> NDArray[np.intp]:
    uniques, inverse = np.unique(y, return_inverse=True)
    return np.flatnonzero(np.array([format_label(value) in names for value in uniques])[inverse])


def _is_temporal(values: NDArray[Any]) -> bool:
    types = date | timedelta | np.datetime64 | np.timedelta64
    return bool(values.size) and isinstance(values.flat[0], types)


def _check_temporal_labels(values: NDArray[Any], task: str, name: str) -> None:
    """Reject dates and durations as regression targets, since their unit is unknown."""
    if task == "regression" or len(np.unique(values)) > MAX_OBVIOUS_CLASSES:
        raise InputError(
            f"{name} holds durations or dates. For regression, pass numbers, such "
            "as y.dt.total_seconds(). If they are labels, set task to classification."
        )


def _convert_to_plain_dtype(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Convert to a numeric, boolean or string dtype. Raise InputError for a missing value."""
    if values.dtype == object:
        # Compare as strings, because a comparison with pd.NA raises.
        is_missing = np.isin(values.astype(str), ["nan", "None", "<NA>", "NaT"])
        is_missing[is_missing] = [not isinstance(value, str) for value in values[is_missing]]
        values = values if is_missing.any() else np.array(values.tolist())
    else:
        is_missing = ~np.isfinite(values) if values.dtype.kind in "fM" else np.zeros(0, bool)
    if is_missing.any():
        row = np.argwhere(is_missing)[0][0]
        raise InputError(
            f"{name} has a missing value (NaN) or infinity in row {row} (counted from 0). "
            "Drop the row."
        )
    return values if values.dtype.kind in "biufU" else values.astype(str)


def _encode_columns(y: NDArray[Any], expected_count: int, name: str) -> NDArray[np.float64]:
    columns = convert_to_float_columns(y, name)
    if columns.shape[1] != expected_count:
        raise InputError(
            f"{name} has {columns.shape[1]} targets per row, expected {expected_count}."
        )
    return columns


def convert_to_float_columns(y: NDArray[Any], name: str) -> NDArray[np.float64]:
    try:
        columns = y.astype(np.float64).reshape(len(y), -1)
    except ValueError as error:
        raise InputError(f"Regression needs numbers in {name}: {error}.") from None
    return _convert_to_plain_dtype(columns, name)
