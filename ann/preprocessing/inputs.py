"""Validate inputs and encode them as a numeric matrix, for training and prediction."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from array_api_compat import is_cupy_array

from ann.config.settings import COLUMN_TYPE_OPTIONS, Settings
from ann.data.image_stats import compute_image_stats
from ann.data.schema import ImageStats, InputSchema, ProbeTargets
from ann.preprocessing.input_scale import InputScale, fit_input_scale
from ann.utils.arrays import is_sparse, use_array_device
from ann.utils.errors import InputError

if TYPE_CHECKING:
    from ann.preprocessing.table import TableEncoder


class FeatureMatrix(NamedTuple):
    """The inputs are `values * scale`, so that uint8 pixels need no float copy."""

    values: Any  # (rows, features) of uint8, float32 or float64; NumPy, CuPy or SciPy CSR
    scale: float = 1.0

    @property
    def row_bytes(self) -> int:
        """Bytes per row; the mean for a sparse matrix."""
        return int(self.values.size * self.values.dtype.itemsize // max(self.values.shape[0], 1))


@dataclass(frozen=True)
class InputEncoder:
    """The fitted encoding of a model's inputs. It is saved with the model."""

    feature_count: int  # after encoding
    image_stats: ImageStats | None = None
    rescales_pixels: bool = (
        False  # this and the two fields after `read_options` are those of `InputScale`
    )
    table: "TableEncoder | None" = None
    read_options: dict[str, Any] | None = None  # as in `InputSchema`
    assumes_8_bit: bool = False
    value_range: tuple[float, float] | None = None
    guides_segmentation: bool = False  # the model's confidence decides how a photo is read

    @property
    def input_scale(self) -> InputScale:
        return InputScale(self.rescales_pixels, self.assumes_8_bit, self.value_range)

    @property
    def image_shape(self) -> tuple[int, ...] | None:
        return self.image_stats.shape if self.image_stats else None

    @property
    def category_counts(self) -> dict[int, int]:
        return self.table.category_counts if self.table else {}

    @property
    def text_features(self) -> list[int]:
        """The indices of the features that hold the codes of n-grams."""
        spans = self.table.text_spans if self.table else []
        return [index for span in spans for index in span.columns]

    @property
    def expected(self) -> InputSchema:
        """The schema to pass to `load_data`, so that it reads a file like the training data."""
        if table := self.table:
            return InputSchema(
                len(table.input_names),
                tuple(table.header),
                table.target,
                categories=table.categories,
                decimal_separators=table.decimal_separators or {},
                read_options=self.read_options or {},
            )
        return InputSchema(
            self.feature_count, image_stats=self.image_stats, read_options=self.read_options or {}
        )

    def encode(self, x: Any, name: str = "x") -> FeatureMatrix:
        """Validate and encode a batch or a single sample. `name` identifies `x` in errors."""
        if self.table:
            return FeatureMatrix(self.table.encode(x, name))
        with use_array_device(x):
            return self._encode_array(x, name)

    def _encode_array(self, x: Any, name: str) -> FeatureMatrix:
        values = _convert_to_numeric(x, name)
        if values.shape in ((self.feature_count,), self.image_shape) and not is_sparse(values):
            values = values[None, ...]
        values = _flatten_rows(values, name)
        if values.shape[1] != self.feature_count:
            raise InputError(
                f"{name} has {values.shape[1]} features per row, but the model expects "
                f"{self.feature_count}."
            )
        return FeatureMatrix(
            *self.input_scale.apply(values, *_compute_extremes(values, name), name)
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "features": self.feature_count,
            "style": self.image_stats and self.image_stats.to_json(),
            "pixel_levels": self.rescales_pixels,
            "assumes_8_bit": self.assumes_8_bit,
            "value_range": self.value_range,
            "table": self.table and self.table.to_json(),
            "read_options": self.read_options,
            "guides_segmentation": self.guides_segmentation,
            "refines_strokes": bool(self.image_stats and self.image_stats.refines_strokes),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "InputEncoder":
        refines_strokes = stored.get("refines_strokes", False)
        image_stats = stored["style"] and ImageStats.from_json(stored["style"], refines_strokes)
        if table := stored["table"]:
            from ann.preprocessing.table import TableEncoder

            table = TableEncoder.from_json(table)
        assumes_8_bit, value_range = stored.get("assumes_8_bit", False), stored.get("value_range")
        scale = InputScale(
            stored["pixel_levels"], assumes_8_bit, value_range and tuple(value_range)
        )
        return cls(
            stored["features"],
            image_stats,
            table=table,
            read_options=stored.get("read_options"),
            guides_segmentation=stored.get("guides_segmentation", False),
            **scale._asdict(),
        )


def fit_input_encoder(
    x: Any,
    image_shape: tuple[int, ...] | None,
    preprocess: str = "auto",
    settings: Settings | None = None,
    excluded: dict[str, str] | None = None,
    targets: ProbeTargets | None = None,
) -> tuple[InputEncoder, FeatureMatrix]:
    """Return the fitted encoder and the encoded `x`. A 3-D or 4-D array holds images."""
    if hasattr(x, "columns") and not image_shape:
        from ann.preprocessing.table import TableEncoder

        table = TableEncoder.fit(x, settings, excluded, targets)
        encoder = InputEncoder(table.feature_count, table=table)
        return encoder, encoder.encode(x)
    if options := [name for name in COLUMN_TYPE_OPTIONS if getattr(settings, name, None)]:
        raise InputError(f"{options[0]} needs a table, but x holds an array or images.")
    values = _convert_to_numeric(x, "x")
    if image_shape and is_sparse(values):
        raise InputError("Images must be dense. Pass x.toarray(), or omit image_shape.")
    if values.ndim in (3, 4):
        image_shape = tuple(values.shape[1:])
    values = _flatten_rows(values, "x")
    if image_shape and math.prod(image_shape) != values.shape[1]:
        raise InputError(f"image_shape={image_shape} does not match {values.shape[1]} features.")
    low, high = _compute_extremes(values, "x")
    scale = fit_input_scale(values, bool(image_shape), low, high)
    if preprocess == "minmax-row":  # it is invariant to the range
        scale = scale._replace(value_range=None)
    image_stats = compute_image_stats(values, image_shape) if image_shape else None
    encoder = InputEncoder(values.shape[1], image_stats, **scale._asdict())
    return encoder, FeatureMatrix(*scale.apply(values, low, high, "x"))


def convert_to_matrix(x: Any, name: str) -> Any:
    """Return `x` as unscaled (rows, features) of NumPy, CuPy or canonical CSR."""
    return _flatten_rows(_convert_to_numeric(x, name), name)


def _convert_to_numeric(x: Any, name: str) -> Any:
    try:
        values = _convert_to_csr(x) if is_sparse(x) else x if is_cupy_array(x) else np.asarray(x)
        if values.dtype.kind == "c":
            raise TypeError("it holds complex numbers")
        is_supported = values.dtype in (np.uint8, np.float32, np.float64)
        return values if is_supported else values.astype(float)
    except (OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{name} must be rows of numbers, all of one length: {error}") from None


def _convert_to_csr(sparse: Any) -> Any:
    """Return canonical CSR. Copy first, since SciPy would sort the caller's arrays in place."""
    rows = sparse.tocsr()
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return rows


def _flatten_rows(values: Any, name: str) -> Any:
    if values.ndim < 2 and 0 not in values.shape:
        raise InputError(
            f"{name} has the shape {values.shape}, but needs one row per sample. "
            f"For a single feature, pass {name}.reshape(-1, 1)."
        )
    if 0 in values.shape:
        raise InputError(f"{name} has no {'columns' if values.shape[0] else 'rows'}.")
    return values.reshape(values.shape[0], -1)


def _compute_extremes(values: Any, name: str) -> tuple[float, float]:
    """Return the minimum and maximum. Raise InputError for NaN or infinity."""
    low, high = float(values.min()), float(values.max())
    if math.isfinite(low) and math.isfinite(high):
        return low, high
    with np.errstate(invalid="ignore"):
        is_invalid = values * 0 != 0  # unlike np.isfinite, this supports sparse matrices
    row, column = (int(axis[0]) for axis in is_invalid.nonzero())
    kind = "NaN" if math.isnan(float(values[row, column])) else "infinity"
    raise InputError(
        f"{name} has {kind} in row {row}, column {column} (counted from 0). "
        "Impute the value or drop the row."
    )
