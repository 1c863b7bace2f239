"""Estimate each column's Shapley value, relative to the rows of a background.

The exact value is a mean over all background rows. A row is compared with only a few of them, the
references. Adding each reference's own contributions, relative to the whole background, removes the
error of that sample wherever effects are additive, and makes the sum exact.
"""

import math
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.inference.background import expand_background
from ann.inference.explain.columns import ColumnLayout
from ann.inference.explain.design import make_column_orders, select_references
from ann.inference.explain.integrated_gradients import STEP_COUNT, compute_gradient_contributions
from ann.inference.explain.outputs import compute_outputs, select_predicted_outputs
from ann.inference.explain.permutation_walk import compute_walk_contributions
from ann.inference.model import InferenceModel
from ann.preprocessing.inputs import FeatureMatrix
from ann.preprocessing.linear_probe import read_dense_rows
from ann.utils.arrays import use_array_device
from ann.utils.errors import InputError

MAX_WALK_COLUMNS = 128  # a walk's cost grows with the square of the column count
EVALUATIONS_PER_ROW = 512
MIN_SAMPLES, MAX_SAMPLES = 4, 64
GRADIENT_SAMPLES = 8
CELLS_PER_CHUNK = 2**21


class Explanation(NamedTuple):
    contributions: NDArray[np.float64]  # (rows, columns), with the dropped columns
    baselines: NDArray[np.float64]  # (rows,)
    output_indices: NDArray[np.intp]  # (rows,): the explained target or label


class Explainer:
    """All rows use the same references and column orders, so none depends on the others.

    `background` holds encoded rows, and defaults to the model's. An `output_index` of None selects
    each row's predicted label.
    """

    def __init__(
        self,
        model: InferenceModel,
        output_index: int | None,
        background: NDArray[np.float64] | None = None,
        sample_count: int | None = None,
        device: str = "auto",
    ) -> None:
        if sample_count is not None and not (
            isinstance(sample_count, Integral) and sample_count > 0
        ):
            raise InputError(f"samples must be a positive integer, not {sample_count!r}.")
        self.model, self._output_index, self._device = model, output_index, device
        self.layout = ColumnLayout(encoder := model.input_encoder)
        if background is None:
            background = expand_background(encoder, model.scaling, model.background)
        self._background = background
        column_count = self.layout.used_count
        is_numeric = all(
            each.kind in ("number", "date") for each in getattr(encoder.table, "columns", ())
        )
        self._uses_gradients = is_numeric and column_count > MAX_WALK_COLUMNS
        if self._uses_gradients:
            sample_count = min(sample_count or GRADIENT_SAMPLES, len(background))
        elif sample_count is None:
            affordable = EVALUATIONS_PER_ROW / (2 * column_count)
            sample_count = int(np.clip(2 ** round(math.log2(affordable)), MIN_SAMPLES, MAX_SAMPLES))
        self._reference_indices = select_references(background, sample_count)
        self._orders = make_column_orders(column_count, sample_count)
        logits = model.compute_logits(FeatureMatrix(background), device=device)
        self._background_outputs = compute_outputs(model, logits)
        self._baselines = self._background_outputs.mean(axis=0)
        self._corrections: dict[int, NDArray[np.float64]] = {}

    def get_column_names(self, reserved_names: Sequence[str] = ()) -> list[str]:
        """Return the input columns, then "baseline". One that has a reserved name is renamed."""
        reserved = {"baseline", *reserved_names}
        names = [f"{name} (input)" if name in reserved else name for name in self.layout.names]
        return [*names, "baseline"]

    def iter_explanations(self, matrix: FeatureMatrix) -> Iterator[Explanation]:
        """Explain the rows of `matrix`, in consecutive parts of bounded size."""
        row_count, feature_count = matrix.values.shape
        step = max(1, CELLS_PER_CHUNK // (feature_count + self.model.architecture.widths[-1]))
        for start in range(0, row_count, step):
            indices = np.arange(start, min(start + step, row_count), dtype=np.int32)
            if self._output_index is None:
                logits = self.model.compute_logits(matrix, indices, self._device)
                output_indices = select_predicted_outputs(self.model, logits)
            else:
                output_indices = np.full(len(indices), self._output_index)
            with use_array_device(matrix.values):
                rows = read_dense_rows(matrix, indices)
            contributions = self._compare_with_references(rows, output_indices[:, None])[..., 0]
            contributions -= self._get_corrections(output_indices)
            contributions = self.layout.add_dropped_columns(contributions)
            yield Explanation(contributions, self._baselines[output_indices], output_indices)

    def _get_corrections(self, output_indices: NDArray[np.intp]) -> NDArray[np.float64] | float:
        """Return the mean contributions of the background's own rows, whose exact value is 0."""
        counts = np.bincount(self._reference_indices, minlength=len(self._background))
        if np.ptp(counts) == 0:  # every background row is a reference
            return 0.0
        if missing := sorted(set(output_indices.tolist()) - set(self._corrections)):
            indices = np.tile(missing, (len(self._background), 1))
            means = self._compare_with_references(self._background, indices).mean(axis=0)
            self._corrections |= zip(missing, means.T, strict=True)
        return np.array([self._corrections[index] for index in output_indices.tolist()])

    def _compare_with_references(
        self, rows: NDArray[np.float64], output_indices: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        """Return the mean contributions over the references: (rows, columns, outputs)."""
        model, layout, sample_count = self.model, self.layout, len(self._orders)
        widths = model.architecture.widths
        cell_count = 2 * layout.used_count * (rows.shape[1] + widths[-1])
        if self._uses_gradients:
            cell_count = widths[0] + STEP_COUNT * sum(widths[1:]) * len(model.members) // 4
        step = max(1, CELLS_PER_CHUNK // cell_count)
        sums = np.zeros((len(rows), layout.used_count, output_indices.shape[1]))
        row_outputs = self._predict(rows, output_indices)
        for start in range(0, len(rows) * sample_count, step):
            pairs = np.arange(start, min(start + step, len(rows) * sample_count))
            row_indices, samples = np.divmod(pairs, sample_count)
            references, outputs = self._reference_indices[samples], output_indices[row_indices]
            ends = rows[row_indices], self._background[references]
            changes = (
                row_outputs[row_indices] - self._background_outputs[references[:, None], outputs]
            )
            if self._uses_gradients:
                values = compute_gradient_contributions(model, layout, *ends, outputs, changes)
            else:
                orders = self._orders[samples]
                values = compute_walk_contributions(
                    self._predict, layout, *ends, orders, outputs, changes
                )
            unique_indices, offsets = np.unique(row_indices, return_index=True)
            for row_index, part in zip(unique_indices, np.split(values, offsets[1:]), strict=True):
                sums[row_index] += part.sum(axis=0)
        return sums / sample_count

    def _predict(
        self, rows: NDArray[np.float64], output_indices: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        if not len(rows):  # a walk over one column has no inner steps
            return np.zeros(output_indices.shape)
        logits = self.model.compute_logits(FeatureMatrix(rows), device=self._device)
        return np.take_along_axis(compute_outputs(self.model, logits), output_indices, axis=1)
