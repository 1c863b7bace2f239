"""Chart data, independent of the renderer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL.Image import Image

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
BLUE, ORANGE = COLORS[:2]
SPLIT_NAMES = {"train": "training", "validation": "validation", "test": "test"}  # by history key


@dataclass(frozen=True)
class Axis:
    label: str
    kind: str = "number"  # or count, percent or log

    def format(self, value: float) -> str:
        return f"{100 * value:.6g}%" if self.kind == "percent" else format_number(value, digits=7)


@dataclass(frozen=True)
class Curves:
    """Values by epoch. NaN values are not drawn."""

    axis: Axis
    epochs: NDArray[Any]
    series: dict[str, NDArray[Any]]
    kept_epoch: int | None = None

    @property
    def colors(self) -> dict[str, str]:
        """The color of each series. A split has the same color in every plot."""
        split_colors = dict(zip(SPLIT_NAMES.values(), COLORS, strict=False))
        return {
            name: split_colors.get(name, COLORS[index]) for index, name in enumerate(self.series)
        }


@dataclass(frozen=True)
class Scatter:
    x_axis: Axis
    y_axis: Axis
    x: NDArray[Any]
    y: NDArray[Any]
    ideal_slope: int  # exact predictions lie on the line y = ideal_slope * x


type Points = tuple[NDArray[Any], NDArray[Any]]  # x and y


@dataclass(frozen=True)
class Line:
    name: str
    x: NDArray[Any]
    y: NDArray[Any]
    markers: Points | None = None


@dataclass(frozen=True)
class Lines:
    """Curves that each have their own x values."""

    x_axis: Axis
    y_axis: Axis
    lines: list[Line]
    reference: Points | None = None  # a dashed line


@dataclass(frozen=True)
class Bars:
    labels: list[str]
    lengths: list[float]  # from 0 to 1
    notes: list[str]


@dataclass(frozen=True)
class ConfusionMatrix:
    labels: list[str]
    counts: NDArray[Any]  # (actual, predicted)
    opacities: NDArray[Any]  # (actual, predicted), of each cell's background


@dataclass(frozen=True)
class ImageGrid:
    images: list["Image"]
    captions: list[str]


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


type Chart = Curves | Lines | Scatter | Bars | ConfusionMatrix | ImageGrid | Table
EPOCH_AXIS = Axis("epoch", "count")


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    chart: Chart
    warning: str = ""


def format_number(value: float, digits: int = 4) -> str:
    """Use scientific notation only for extreme magnitudes: 206,856 rather than 2.069e+05."""
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e9 else f"{value + 0.0:,.{digits}g}"


def capitalize_first(text: str) -> str:
    """Unlike `str.capitalize`, keep the case of the other letters."""
    return text[:1].upper() + text[1:]


def truncate_text(text: str, max_length: int) -> str:
    """Elide the middle, because long labels often differ only in their suffix."""
    text = " ".join(text.split())
    half = (max_length - 1) // 2
    return text if len(text) <= max_length else f"{text[:half]}…{text[-half:]}"


def select_spaced_indices(count: int, max_count: int) -> NDArray[np.intp]:
    """Return at most `max_count` evenly spaced indices below `count`, including both ends."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(np.intp)
