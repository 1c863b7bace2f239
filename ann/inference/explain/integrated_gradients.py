"""Integrated gradients (Sundararajan et al., 2017), for many numeric columns.

They equal Shapley values where effects are additive or products of two columns, at a cost that is
linear in the number of columns. The path is a straight line between the first layer's inputs, so
that layer is evaluated only at its ends.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.core.moments import MomentGrid, locate_grid_points
from ann.core.network import Layer, forward, propagate_deltas
from ann.core.scaling import scale_inputs
from ann.core.step import add_trend
from ann.core.trend import clip_to_range
from ann.inference.explain.columns import ColumnLayout
from ann.inference.explain.outputs import compute_outputs
from ann.inference.forward import average_members
from ann.inference.model import InferenceModel
from ann.preprocessing.inputs import FeatureMatrix

STEP_COUNT = 16
MAX_SIGMOID_SLOPE = 0.25


def compute_gradient_contributions(
    model: InferenceModel,
    layout: ColumnLayout,
    rows: NDArray[Any],
    references: NDArray[Any],
    output_indices: NDArray[np.intp],
    total_changes: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Split `total_changes`, from `references` to `rows`: (rows, columns, outputs).

    A saturated probability has almost no gradient. So this splits the change of a margin, which
    is the log-odds or the regression logit, and rescales the result.
    """
    ends = np.concatenate([references, rows])
    caches = list(model.iter_forward_caches(FeatureMatrix(ends)))
    logits = add_trend(np, average_members([cache.z[-1] for cache in caches]), ends, model.scaling)
    feature_changes = _subtract_halves(caches[0].inputs[0])
    fractions = ((np.arange(STEP_COUNT) + 0.5) / STEP_COUNT).astype(feature_changes.dtype)
    activations, path_caches = model.architecture.activations, []
    for layers, cache in zip(model.members, caches, strict=True):
        z = cache.z[0][: len(rows)] + fractions[:, None, None] * _subtract_halves(cache.z[0])
        z = z.reshape(-1, z.shape[2])
        # A first layer with no inputs, whose biases are its pre-activations along the path.
        path_layers = [Layer(layers[0].weights[:0], z), *layers[1:]]
        path_caches.append(forward(np, path_layers, activations, z[:, :0]))
    path_logits = average_members([cache.z[-1] for cache in path_caches])

    contributions = []
    for indices, output_change in zip(output_indices.T, total_changes.T, strict=True):
        delta = _compute_margins(model, path_logits, np.tile(indices, STEP_COUNT))[1]
        gradients = np.zeros_like(feature_changes)
        for layers, cache in zip(model.members, path_caches, strict=True):
            deltas = propagate_deltas(np, layers, activations[: len(layers) - 1], cache, delta)
            gradients += deltas[0].reshape(STEP_COUNT, len(rows), -1).mean(0) @ layers[0].weights.T
        if grid := model.scaling.grid:
            scaled = scale_inputs(np, ends, model.scaling)
            products = _pull_back(gradients, scaled[len(rows) :], grid) * _subtract_halves(scaled)
        else:
            products = gradients * feature_changes
        shares = _sum_by_column(model, layout, products) / len(model.members)
        if trend := model.scaling.trend:
            scaled = scale_inputs(np, ends, model.scaling)
            excess = _subtract_halves(scaled - clip_to_range(np, scaled, trend))
            shares += np.add.reduceat(excess * trend.slopes.T[indices], layout.starts, axis=1)
        slopes = _compute_output_slopes(model, logits.astype(float), np.tile(indices, 2))
        contributions.append(_spread_remainder(slopes[:, None] * shares, output_change))
    return np.stack(contributions, axis=2)


def _subtract_halves(array: NDArray[Any]) -> NDArray[Any]:
    references, rows = np.split(array, 2)
    return np.asarray(rows - references)


def _pull_back(gradients: NDArray[Any], images: NDArray[Any], grid: MomentGrid) -> NDArray[Any]:
    """Spread each grid point's gradient over the pixels of `images` that the point interpolates."""
    rows, columns = locate_grid_points(np, images.clip(0), grid)

    def compute_weights(coordinates: NDArray[Any], size: NDArray[Any]) -> Any:
        return np.maximum(1 - np.abs(coordinates[:, None] - np.arange(size[0])), 0)

    sums = [
        (gradient * compute_weights(ys, grid.height).T) @ compute_weights(xs, grid.width)
        for gradient, ys, xs in zip(gradients, rows, columns, strict=True)
    ]
    return np.reshape(sums, images.shape)


def _compute_margins(
    model: InferenceModel, logits: NDArray[Any], indices: NDArray[np.intp]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the margin of each row's output, and its gradient with respect to `logits`."""
    is_selected = np.arange(logits.shape[1]) == indices[:, None]
    if model.settings.task != "classification":
        return logits[is_selected], is_selected.astype(logits.dtype)
    if logits.shape[1] == 1:  # the logit of the second class
        signs = (2 * indices - 1).astype(logits.dtype)
        return signs * logits[:, 0], signs[:, None]
    others = np.where(is_selected, -np.inf, logits)
    log_total = np.logaddexp.reduce(others, axis=1, keepdims=True)
    return logits[is_selected] - log_total[:, 0], is_selected - np.exp(others - log_total)


def _sum_by_column(
    model: InferenceModel, layout: ColumnLayout, values: NDArray[Any]
) -> NDArray[np.float64]:
    """(rows, first-layer inputs) -> (rows, columns). A column's inputs are adjacent."""
    embedding = model.scaling.embedding
    starts = np.searchsorted(embedding.column, layout.starts) if embedding else layout.starts
    if len(starts) < values.shape[1]:
        values = np.add.reduceat(values, starts, axis=1)
    return values.astype(float)


def _compute_output_slopes(
    model: InferenceModel, logits: NDArray[np.float64], indices: NDArray[np.intp]
) -> NDArray[np.float64]:
    """Return the change of the output per unit of margin, between the two halves of `logits`."""
    margin_changes = _subtract_halves(_compute_margins(model, logits, indices)[0])
    output_changes = _subtract_halves(
        compute_outputs(model, logits)[np.arange(len(logits)), indices]
    )
    slopes = output_changes / np.where(margin_changes == 0, np.inf, margin_changes)
    return np.asarray(slopes.clip(0, np.inf if model.classes is None else MAX_SIGMOID_SLOPE))


def _spread_remainder(
    shares: NDArray[np.float64], totals: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Make each row sum to its total, by spreading the error of the integral by magnitude."""
    magnitudes = np.abs(shares)
    magnitudes[~magnitudes.any(axis=1)] = 1
    factors = (totals - shares.sum(axis=1)) / magnitudes.sum(axis=1)
    return np.asarray(shares + factors[:, None] * magnitudes)
