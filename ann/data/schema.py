"""The schema of the training inputs, which new data is read to match. It imports no NumPy."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

MAX_PIXEL_VALUE = 255

type TargetNames = str | list[str] | None  # a list if there are several target columns
type Classifier = Callable[[Any], Any]  # rows of pixels -> (rows, classes) probabilities


def get_target_names(target: TargetNames) -> list[str]:
    return [target] if isinstance(target, str) else target or []


class StrokeStats(NamedTuple):
    """Median dimensions of size-normalized pen-drawn symbols, as in MNIST, in pixels."""

    size: float  # longer side of the bounding box
    stroke: float  # stroke width


class ImageStats(NamedTuple):
    shape: tuple[int, ...]
    low: float  # pixel value of black
    high: float  # pixel value of white
    background: int | None = None  # of grayscale images: 0 for black, 1 for white, None if mixed
    stroke_stats: StrokeStats | None = None
    refines_strokes: bool = False  # of a photo, in a model of file format 5 or later

    def to_json(self) -> list[Any]:
        strokes = self.stroke_stats and [self.stroke_stats.size, self.stroke_stats.stroke]
        return [list(self.shape), self.low, self.high, self.background, strokes]

    @classmethod
    def from_json(cls, stored: list[Any], refines_strokes: bool) -> "ImageStats":
        shape, low, high, background, strokes = stored
        stroke_stats = strokes and StrokeStats(size=strokes[0], stroke=strokes[1])
        return cls(tuple(shape), low, high, background, stroke_stats, refines_strokes)


MNIST_STATS = ImageStats((28, 28), 0.0, 255.0, 0, StrokeStats(20.0, 2.3), refines_strokes=True)


@dataclass(frozen=True)
class InputSchema:
    """The schema of the training data, which data for testing or prediction is read to match."""

    feature_count: int  # before encoding
    header: tuple[str, ...] = ()  # column names of a table, including the target
    target: TargetNames = None
    image_stats: ImageStats | None = None
    # Both by column name. Categories are normalized by `cells.normalize_category`.
    categories: Mapping[str, Collection[str]] = field(default_factory=dict, compare=False)
    decimal_separators: Mapping[str, str] = field(default_factory=dict, compare=False)
    has_string_labels: bool = False  # if so, `10%` and `none` are labels, not 0.1 and NaN
    labels: Collection[str] = field(default=(), compare=False)  # if `has_string_labels`
    # The explicit options of `load_data` in training, and the "format" that they apply to.
    read_options: Mapping[str, Any] = field(default_factory=dict, compare=False)
    # The model's own, if it chooses how a photo is segmented and normalized.
    classify: Classifier | None = field(default=None, compare=False, repr=False)


class ProbeTargets(NamedTuple):
    """The raw targets of a table, against which its free text is tested."""

    y: Any  # one for each row of the table
    row_indices: Any  # of the training rows
    is_classification: bool
