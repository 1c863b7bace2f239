"""The gradients of a `Network`, compiled for repeated calls on many rows of narrow layers."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from ann.backends import Scan, Tree, open_backend, tree_leaves
from ann.core.arrays import Array, Namespace
from ann.core.network import Layer, backward, forward
from ann.core.step import Architecture
from ann.inference.row_kernel import CALLS_BEFORE_COMPILING

# Each call copies the parameters in and out, so it pays only if the activations outnumber them.
MIN_ACTIVATIONS_PER_PARAMETER = 2
MAX_SCANS = 4  # each keeps its last inputs and activations in memory

_call_counts: Counter[Any] = Counter()
_idle_scans: dict[Any, Scan] = {}  # the least recently used is first


def compute_gradients(
    xp: Namespace, architecture: Architecture, layers: list[Layer], x: Array, targets: Array
) -> list[Layer]:
    """Return the gradient of the mean loss."""
    cache = forward(xp, layers, architecture.activations, x)
    delta = architecture.loss.delta(xp, cache.z[-1], targets) / x.shape[0]
    return backward(xp, layers, architecture.activations, cache, delta)


def compute_numpy_gradients(
    architecture: Architecture, layers: list[Layer], x: Array, targets: Array
) -> list[Layer]:
    """As `compute_gradients`, in the fastest way for the shapes."""
    if len(x) == 1:  # NumPy's matmul is 5 times as slow at a depth of 1 as at 2
        x, targets = x.repeat(2, axis=0), targets.repeat(2, axis=0)
    activation_count = len(x) * sum(architecture.widths[1:])
    if activation_count < MIN_ACTIVATIONS_PER_PARAMETER * architecture.parameter_count:
        return compute_gradients(np, architecture, layers, x, targets)
    key = architecture, x.dtype, *(array.shape for array in (x, *tree_leaves(layers)))
    if _call_counts[key] < CALLS_BEFORE_COMPILING:
        gradients = compute_gradients(np, architecture, layers, x, targets)
        _call_counts[key] += 1
        return gradients
    if scan := _idle_scans.pop(key, None):  # a concurrent call then opens its own
        scan.set_states([layers])
    else:
        scan = open_backend("cpu").scan(_GradientStep(architecture), [layers])
    [results] = scan.run((x, targets), [np.arange(len(x), dtype=np.int32)[None]])
    _idle_scans[key] = scan
    for old_key in list(_idle_scans)[:-MAX_SCANS]:
        _idle_scans.pop(old_key, None)
        _call_counts[old_key] = 0
    return [Layer(weights[0], biases[0]) for weights, biases in results]


@dataclass(frozen=True)
class _GradientStep:
    architecture: Architecture

    def __call__(
        self, xp: Namespace, layers: list[Layer], shared: Tree, rows: Array
    ) -> tuple[list[Layer], list[Layer]]:
        x, targets = (xp.take(array, rows, axis=0) for array in shared)
        return layers, compute_gradients(xp, self.architecture, layers, x, targets)
