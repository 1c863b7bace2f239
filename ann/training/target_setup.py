"""Fit the parts of a training plan that depend on the targets."""

from dataclasses import replace

from ann.config.settings import Settings
from ann.core.custom import CustomLoss
from ann.core.scaling import Scaling
from ann.data.dataset import Samples, get_table_origin
from ann.data.schema import get_target_names
from ann.model.model import Model
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.preprocessing.target_transform import ProbeInputs, adapt_target_scaler
from ann.preprocessing.targets import TargetEncoder, TargetScaler
from ann.preprocessing.task import fit_target_encoder
from ann.preprocessing.trend import fit_trend
from ann.training.sources.base import DataSource, TrainingSelection
from ann.utils.arrays import is_sparse


def fit_targets(
    sweep: list[Settings],
    samples: Samples,
    selection: TrainingSelection,
    matrix: FeatureMatrix,
    start_model: Model | None,
) -> tuple[list[Settings], TargetEncoder]:
    """Return the settings with `target_transform` resolved, and the target encoder."""
    settings = sweep[0]
    if not start_model:
        inputs = ProbeInputs(matrix, selection.sample_indices, selection.sample.y)
        encoder = fit_target_encoder(settings, selection.y, _get_column_names(samples), inputs)
    elif isinstance(encoder := start_model.target_encoder, TargetScaler):
        encoder = adapt_target_scaler(encoder, settings, selection.y)
    if isinstance(settings.loss, CustomLoss):
        from ann.preprocessing.custom_loss import bind_loss_to_targets  # lazy: imports the tracer

        loss = bind_loss_to_targets(settings.loss, encoder, selection.y)
        sweep = [replace(trial, loss=loss) for trial in sweep]
    if not isinstance(encoder, TargetScaler):
        return sweep, encoder
    transform = "log" if encoder.has_log_link else "none"
    return [replace(trial, target_transform=transform) for trial in sweep], encoder


def _get_column_names(samples: Samples) -> list[str]:
    if hasattr(samples.y, "columns"):
        return [str(name) for name in samples.y.columns]
    x = samples.sample().x
    return get_target_names(get_table_origin(x)[1]) if hasattr(x, "attrs") else []


def fit_extrapolation(
    settings: Settings,
    input_encoder: InputEncoder,
    scaling: Scaling,
    target_encoder: TargetEncoder,
    source: DataSource,
) -> Scaling:
    """Return `scaling` with the linear trend of the training rows in `source`, if any."""
    # On a log scale, a trend would grow exponentially with an outlier.
    has_linear_scale = isinstance(target_encoder, TargetScaler) and not target_encoder.has_log_link
    # The slopes under a custom loss are unknown.
    if not (settings.extrapolate and has_linear_scale) or isinstance(settings.loss, CustomLoss):
        return scaling._replace(trend=())
    rows = source.get_sample()
    if is_sparse(rows.matrix.values):
        return scaling._replace(trend=())
    dtype, loss = settings.dtype, settings.build_loss()
    trend = fit_trend(input_encoder, scaling, rows.matrix, rows.row_indices, rows.y, dtype, loss)
    return scaling._replace(trend=trend)
