"""Weight initializers. They sample on the host, so every device starts from the same weights."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from ann.core.activations import Activation
from ann.core.embedding import Embedding
from ann.core.network import Layer

if TYPE_CHECKING:
    from numpy.random import RandomState


def init_xavier(rng: "RandomState", fan_in: int, fan_out: int) -> Layer:
    """Glorot and Bengio (2010), with the bias counted as one more input."""
    bound = math.sqrt(6 / (fan_in + 1 + fan_out))
    # The `classic` reference run depends on this sampling order: unit by unit.
    sample = rng.uniform(-bound, bound, (fan_out, fan_in + 1))
    return Layer(sample[:, :-1].T, sample[:, -1])


def init_he(rng: "RandomState", fan_in: int, fan_out: int) -> Layer:
    """He et al. (2015): preserves the variance through relu layers. Biases are zero."""
    weights = rng.normal(0, math.sqrt(2 / fan_in), (fan_in, fan_out))
    return Layer(weights, rng.normal(0, 0, fan_out))  # zeros, with no need to import NumPy


def init_small(rng: "RandomState", fan_in: int, fan_out: int) -> Layer:
    """He weights times 0.5. The initial function is smoother, which suits noisy tables."""
    weights, biases = init_he(rng, fan_in, fan_out)
    return Layer(weights / 2, biases)


def init_lecun(rng: "RandomState", fan_in: int, fan_out: int) -> Layer:
    """Weights of variance 1 / fan_in, which selu assumes. Biases are zero."""
    weights, biases = init_he(rng, fan_in, fan_out)
    return Layer(weights / math.sqrt(2), biases)


def init_normal(rng: "RandomState", fan_in: int, fan_out: int) -> Layer:
    return Layer(rng.normal(size=(fan_in, fan_out)), rng.normal(size=fan_out))


INITIALIZERS: dict[str, Callable[["RandomState", int, int], Layer]] = {
    "xavier": init_xavier,
    "he": init_he,
    "lecun": init_lecun,
    "small": init_small,
    "normal": init_normal,
}


def init_layers(
    rng: "RandomState",
    widths: Sequence[int],
    activations: Sequence[Activation],
    init: str,
    dtype: str,
    embedding: Embedding | tuple[()] = (),
) -> list[Layer]:
    """Sample all layers. `init="auto"` uses each activation's default, and Xavier for the last."""
    default_names = [*(activation.init for activation in activations), "xavier"]
    initializers = [INITIALIZERS[name if init == "auto" else init] for name in default_names]
    layers = [
        initialize(rng, fan_in, fan_out)
        for initialize, (fan_in, fan_out) in zip(initializers, pairwise(widths), strict=True)
    ]
    if embedding and embedding.lookup:  # its table must not count in the other features' fan-in
        dense_count = embedding.lookup.dense.column.shape[0]
        layers[0].weights[:dense_count] = initializers[0](rng, dense_count, widths[1]).weights
    return [Layer(*(array.astype(dtype, order="C") for array in layer)) for layer in layers]
