"""The forward pass and backpropagation. A minibatch is a matrix with one row per sample."""

from collections.abc import Sequence
from typing import NamedTuple

from ann.core.activations import Activation
from ann.core.arrays import Array, Namespace


class Layer(NamedTuple):
    weights: Array  # (inputs, outputs)
    biases: Array  # (outputs,)


class ForwardCache(NamedTuple):
    """Each layer's input and pre-activation `z`. The last `z` is the input of the loss."""

    inputs: list[Array]  # (batch, inputs) for each layer
    z: list[Array]  # (batch, outputs) for each layer


def forward(
    xp: Namespace,
    layers: Sequence[Layer],
    activations: Sequence[Activation],
    x: Array,
    masks: Sequence[Array] = (),
) -> ForwardCache:
    """Pass `x` through `layers`. Hidden layer `i` has `activations[i]` and an optional mask."""
    inputs = [x]
    z = [x @ layers[0].weights + layers[0].biases]
    for i, layer in enumerate(layers[1:]):
        a = activations[i].value(xp, z[i])
        inputs.append(a * masks[i] if masks else a)
        z.append(inputs[-1] @ layer.weights + layer.biases)
    return ForwardCache(inputs, z)


def backward(
    xp: Namespace,
    layers: Sequence[Layer],
    activations: Sequence[Activation],
    cache: ForwardCache,
    delta: Array,
    masks: Sequence[Array] = (),
) -> list[Layer]:
    """Return the gradient of every layer, by the four equations of backpropagation.

    `delta` is the first of them: the derivative of the loss with respect to the last `z`.
    """
    deltas = propagate_deltas(xp, layers, activations, cache, delta, masks)
    return compute_layer_gradients(xp, cache, deltas)


def propagate_deltas(
    xp: Namespace,
    layers: Sequence[Layer],
    activations: Sequence[Activation],
    cache: ForwardCache,
    delta: Array,
    masks: Sequence[Array] = (),
) -> list[Array]:
    """Return the derivative of the loss with respect to each layer's `z`."""
    deltas = [delta]
    for i in reversed(range(len(layers) - 1)):
        z = cache.z[i]
        derivative = activations[i].derivative(xp, z, activations[i].value(xp, z))
        delta = (delta @ layers[i + 1].weights.mT) * derivative  # 2: propagate the error
        delta = delta * masks[i] if masks else delta
        deltas.insert(0, delta)
    return deltas


def compute_layer_gradients(xp: Namespace, cache: ForwardCache, deltas: list[Array]) -> list[Layer]:
    return [
        Layer(
            biases=xp.sum(delta, axis=0),  # 3: the unit's error
            weights=inputs.mT @ delta,  # 4: the weight's input times that error
        )
        for inputs, delta in zip(cache.inputs, deltas, strict=True)
    ]
