"""The public methods for prediction intervals, explanations and importance."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ann.data.dataset import Samples
from ann.data.memory import check_byte_count
from ann.inference.explain.columns import ColumnLayout
from ann.inference.explain.explainer import Explainer
from ann.inference.explain.importance import compute_error_increases, resolve_importance_metric
from ann.inference.explain.outputs import find_output_index
from ann.inference.intervals import IntervalPredictor, fit_interval_calibration
from ann.inference.model import InferenceModel
from ann.preprocessing.inputs import FeatureMatrix
from ann.preprocessing.linear_probe import read_dense_rows
from ann.preprocessing.targets import TargetScaler, find_class_rows, validate_targets
from ann.readers.load import load_samples
from ann.utils.arrays import (
    concatenate_chunks,
    sample_indices,
    to_numpy,
    use_array_device,
)
from ann.utils.errors import InputError
from ann.utils.formatting import format_list

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

MAX_BACKGROUND_ROWS = 256
IMPORTANCE_CELLS, MIN_IMPORTANCE_ROWS, MAX_IMPORTANCE_ROWS = 50_000, 500, 5000


class InterpretableModel(InferenceModel):
    """The part of `Model` that describes its predictions."""

    def predict_interval(
        self, x: Any, coverage: float = 0.9, device: str = "auto"
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Predict a conformal interval for each regression target. Its width depends on the row.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_features), DataFrame, Dataset, path or image
            Inputs, as for `predict`.
        coverage : float, default=0.9
            The fraction of new rows whose target is in its interval, between 0 and 1.
        device : str, default="auto"
            "auto", "cpu", "cuda" or "cuda:N".

        Returns
        -------
        lower, upper : ndarray of shape (n_samples,) or (n_samples, n_targets)
            The bounds, in the units of the targets. The prediction is between them.

        Raises
        ------
        InputError
            If this is not a regression model, if it has too few held-out rows for `coverage` or
            none, or if `x` is invalid.
        """
        predictor = IntervalPredictor(self.target_encoder, self.interval_calibration, coverage)
        chunks = [
            predictor.compute_bounds(part, self.compute_logits(part, device=device))
            for _, matrix in self.iter_encoded_chunks(self._load_inputs(x), "x")
            for _, part in self.iter_row_slices(matrix)
        ]
        bounds = np.concatenate(chunks, axis=1)
        lower, upper = bounds[..., 0] if bounds.shape[2] == 1 else bounds
        return lower, upper

    def calibrate_intervals(self, x: Any, y: Any = None, device: str = "auto") -> None:
        """Replace the calibration of `predict_interval`, which training fits on validation rows.

        Parameters
        ----------
        x, y
            Labelled rows that the model did not train on, as for `evaluate`.
        device : str, default="auto"
            "auto", "cpu", "cuda" or "cuda:N".

        Raises
        ------
        InputError
            If this is not a regression model, or if `x` or `y` is invalid or has under 4 rows.
        """
        if not isinstance(scaler := self.target_encoder, TargetScaler):
            raise InputError("calibrate_intervals needs a regression model.")
        matrix, indices, y = self._encode_labelled_sample(x, y)
        logits = self.compute_logits(matrix, indices, device)
        calibration = fit_interval_calibration(
            self.input_encoder, scaler, matrix, indices, logits, y
        )
        if not calibration:
            raise InputError(f"x has too few rows to calibrate intervals: {len(indices)}.")
        self.interval_calibration = calibration

    def explain(
        self,
        x: Any,
        label: Any = None,
        *,
        target: str | int | None = None,
        background: Any = None,
        samples: int | None = None,
        device: str = "auto",
    ) -> "pd.DataFrame":
        """Split each prediction into a contribution per input column: estimated Shapley values.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_features), DataFrame, Dataset, path or image
            Inputs, as for `predict`.
        label : optional
            The element of `classes` whose probability is explained. By default, each row's
            predicted class, or for multilabel its likeliest label.
        target : str or int, optional
            The name or index of the target to explain. Required if there are several.
        background : optional
            The rows to compare with, in the form of `x`. At most 256 are used. By default, the
            model's summary of its training inputs.
        samples : int, optional
            The number of background rows that each row is compared with. More take longer and
            have less sampling error. By default 4 to 64, and fewer for more columns.
        device : str, default="auto"
            "auto", "cpu", "cuda" or "cuda:N".

        Returns
        -------
        contributions : DataFrame of shape (n_samples, n_columns + 1)
            One column per input column or pixel, then "baseline", the mean prediction for the
            background. Each row sums to the prediction, in target units or as a probability.

        Raises
        ------
        InputError
            If `x`, `background`, `label`, `target` or `samples` is invalid.
        """
        import pandas as pd

        explainer = self.create_explainer(label, target, background, samples, device)
        names, chunks, cell_count = explainer.get_column_names(), [], 0
        for _, matrix in self.iter_encoded_chunks(self._load_inputs(x), "x"):
            cell_count += matrix.values.shape[0] * len(names)
            check_byte_count("The explanation of x", 8 * cell_count)
            chunks.append(_collect_explanations(explainer, matrix, len(names)))
        index = x.index if isinstance(x, pd.DataFrame) else None
        return pd.DataFrame(concatenate_chunks(chunks), index, names, copy=False)

    def plot_explanation(
        self,
        x: Any,
        row: int | None = None,
        *,
        label: Any = None,
        target: str | int | None = None,
        background: Any = None,
        samples: int | None = None,
        device: str = "auto",
    ) -> "Figure":
        """Draw the contributions of one row as a waterfall, or those of images as heat maps.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_features), DataFrame, Dataset, path or image
            Inputs, as for `predict`.
        row : int, optional
            The position of the row in `x`, from 0. By default the first row, or the first 24
            images.
        label, target, background, samples, device : optional
            As for `explain`.

        Returns
        -------
        figure : matplotlib.figure.Figure

        Raises
        ------
        InputError
            If `row` is out of range, or as for `explain`.
        """
        from ann.report.explanation_figure import build_explanation_figure

        if row is not None and not (isinstance(row, Integral) and row >= 0):
            raise InputError(f"row must be a position in x, counted from 0, not {row!r}.")
        explainer = self.create_explainer(label, target, background, samples, device)
        return build_explanation_figure(explainer, self._load_inputs(x), row)

    def compute_importance(
        self,
        x: Any,
        y: Any = None,
        *,
        metric: str | None = None,
        repeats: int = 5,
        max_rows: int | None = None,
        device: str = "auto",
    ) -> "pd.DataFrame":
        """Measure how much worse the predictions get when each column is shuffled across rows.

        Parameters
        ----------
        x, y
            Labelled rows that the model did not train on, as for `evaluate`.
        metric : str, optional
            "rmse" (the default) or "mae" for regression, and otherwise "log_loss" (the default)
            or "accuracy".
        repeats : int, default=5
            The number of shuffles of each column.
        max_rows : int, optional
            More rows are sampled. By default 500 to 5,000, and fewer for more columns.
        device : str, default="auto"
            "auto", "cpu", "cuda" or "cuda:N".

        Returns
        -------
        importance : DataFrame of shape (n_columns, 2)
            Indexed by input column, in their order. "importance" is the mean increase of the
            error or decrease of the accuracy, and "std" its standard deviation over the shuffles.

        Raises
        ------
        InputError
            If `x`, `y` or an option is invalid, or if there is only one row.
        """
        import pandas as pd

        metric, layout = resolve_importance_metric(self, metric), ColumnLayout(self.input_encoder)
        for name, value, minimum in (("repeats", repeats, 1), ("max_rows", max_rows, 2)):
            if value is not None and not (isinstance(value, Integral) and value >= minimum):
                raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
        matrix, indices, y = self._encode_labelled_sample(x, y)
        if len(indices) < 2:
            raise InputError("compute_importance shuffles columns across rows, but x has one row.")
        affordable = IMPORTANCE_CELLS // layout.used_count
        max_rows = max_rows or int(np.clip(affordable, MIN_IMPORTANCE_ROWS, MAX_IMPORTANCE_ROWS))
        sampled = sample_indices(len(indices), max_rows)
        with use_array_device(matrix.values):
            values = to_numpy(matrix.values[indices[sampled]])

        def predict(rows: Any, _: Any) -> NDArray[Any]:
            return self.compute_logits(FeatureMatrix(rows, matrix.scale), device=device)

        increases = compute_error_increases(self, predict, values, y[sampled], metric, repeats)
        increases = layout.add_dropped_columns(increases)
        columns = {"importance": increases.mean(axis=0), "std": increases.std(axis=0)}
        return pd.DataFrame(columns, pd.Index(layout.names, name="column"))

    def create_explainer(
        self, label: Any, target: Any, background: Any, sample_count: int | None, device: str
    ) -> Explainer:
        """Validate the arguments of `explain`."""
        output_index = find_output_index(self, label, target)
        if background is not None:
            matrix = self.input_encoder.encode(
                self._load_inputs(background).sample().x, "background"
            )
            indices = sample_indices(matrix.values.shape[0], MAX_BACKGROUND_ROWS)
            background = read_dense_rows(matrix, indices)
        return Explainer(self, output_index, background, sample_count, device)

    def _load_inputs(self, x: Any) -> Samples:
        return load_samples(x, None, self.get_input_schema(), labelled=False)

    def _encode_labelled_sample(
        self, x: Any, y: Any
    ) -> tuple[FeatureMatrix, NDArray[np.intp], NDArray[Any]]:
        """Return the inputs, the indices of the rows of the model's classes, and their targets."""
        samples = load_samples(x, y, self.expected, labelled=True).sample()
        matrix, classes = self.input_encoder.encode(samples.x), self.settings.classes
        y = validate_targets(samples.y, matrix.values.shape[0], self.target_encoder.task)
        indices = find_class_rows(y, classes) if classes else np.arange(len(y))
        if not len(indices):
            raise InputError(f"x has no rows of the model's classes: {format_list(classes or ())}.")
        return matrix, indices, self.target_encoder.encode(y[indices])


def _collect_explanations(
    explainer: Explainer, matrix: FeatureMatrix, column_count: int
) -> NDArray[np.float64]:
    """Fill one array, since the explanation of wide inputs may be too large to copy."""
    values, start = np.empty((matrix.values.shape[0], column_count)), 0
    for contributions, baselines, _ in explainer.iter_explanations(matrix):
        span = slice(start, start := start + len(baselines))
        values[span, :-1], values[span, -1] = contributions, baselines
    return values
