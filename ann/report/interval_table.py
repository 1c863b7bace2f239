"""The measured coverage and width of a regression's prediction intervals."""

from collections.abc import Iterator

import numpy as np

from ann.inference.explain.outputs import get_output_names
from ann.inference.intervals import IntervalPredictor, get_max_coverage
from ann.inference.model import Predictions
from ann.report.charts import Plot, Table, format_number

COVERAGES = (0.5, 0.8, 0.9, 0.95)
MAX_TARGETS = 6


def plot_interval_coverage(predictions: Predictions) -> Iterator[Plot]:
    model, split_name = predictions.model, predictions.split_name
    # The validation rows calibrated the intervals, so their coverage would be exact.
    if not (calibration := model.interval_calibration) or split_name in ("training", "validation"):
        return
    names, actual, rows = get_output_names(model), predictions.actual, []
    for coverage in (each for each in COVERAGES if each <= get_max_coverage(calibration)):
        lower, upper = IntervalPredictor(
            model.target_encoder, calibration, coverage
        ).compute_bounds(predictions.matrix, predictions.logits, predictions.row_indices)
        measured = np.mean((lower <= actual) & (actual <= upper), axis=0)
        widths = np.quantile(upper - lower, [0.1, 0.5, 0.9], axis=0).T
        rows += [
            [name, f"{coverage:.0%}", f"{fraction:.1%}", *(format_number(each, 3) for each in row)]
            for name, fraction, row in zip(names[:MAX_TARGETS], measured, widths, strict=False)
        ]
    header = ["target", "requested", "covered", "narrow width", "median width", "wide width"]
    start = int(len(names) == 1)
    caption = (
        f"The fraction of {len(actual):,} {split_name} rows whose target is within "
        "predict_interval. The narrow and wide widths are the 10th and 90th percentiles."
    )
    rows.sort(key=lambda row: names.index(row[0]))
    yield Plot(
        "Prediction intervals", caption, Table(header[start:], [row[start:] for row in rows])
    )
