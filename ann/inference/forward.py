"""The forward pass of a trained ensemble, from unscaled inputs to logits."""

from typing import Any, NamedTuple

import numpy as np

from ann.core.arrays import Array, Namespace
from ann.core.network import Layer, forward
from ann.core.scaling import Scaling
from ann.core.step import Architecture, add_trend, transform_inputs
from ann.preprocessing.input_scale import InputScale
from ann.preprocessing.inputs import FeatureMatrix


class ForwardSpec(NamedTuple):
    architecture: Architecture
    members: list[list[Layer]]
    scaling: Scaling
    input_scale: InputScale = InputScale()

    def cast_scaling(self, dtype: Any) -> Scaling:
        """Return `scaling` in the dtype in which inputs of `dtype` are scaled."""
        centre, factor, *_ = self.scaling
        dtype = np.result_type(dtype, self.architecture.precision)
        return self.scaling._replace(centre=centre.astype(dtype), factor=factor.astype(dtype))


def preserves_sparsity(architecture: Architecture, scaling: Scaling) -> bool:
    """Return whether preprocessing only multiplies each column, which keeps zeros at zero."""
    return not (
        architecture.scale_by_row
        or architecture.clip_outliers
        or architecture.take_sqrt
        or scaling.embedding
        or scaling.trend
        or scaling.grid
        or scaling.centre.any()
    )


def compute_ensemble_logits(xp: Namespace, spec: ForwardSpec, x: Array) -> Array:
    """Return the mean logits of unscaled `x`."""
    architecture, members, scaling, input_scale = spec
    x = input_scale.rescale(xp, x, scaling.centre.dtype)
    features = transform_inputs(xp, architecture, x, scaling)
    logits = [forward(xp, layers, architecture.activations, features).z[-1] for layers in members]
    return add_trend(xp, average_members(logits), x, scaling)


def average_members(logits: list[Array]) -> Array:
    return sum(logits[1:], logits[0]) / len(logits) if len(logits) > 1 else logits[0]


def scale_sparse_rows(matrix: FeatureMatrix, scaling: Scaling, precision: str) -> Any:
    """Return a scaled CSR copy of `matrix`. It requires `preserves_sparsity`."""
    factor = (scaling.factor * matrix.scale).astype(np.result_type(matrix.values.dtype, precision))
    values = matrix.values.tocsr().astype(precision)
    values.data *= factor[values.indices]
    return values
