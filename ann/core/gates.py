"""Gates: learned scale factors on the first layer's weights, per feature and per input column.

Gates have a high learning rate and strong weight decay, so those of uninformative inputs go to
zero. This extends the scaling layer of Holzmüller et al. (2024). The network uses only the product
of gates and weights, so a trained model stores no gates.
"""

from typing import NamedTuple

from ann.core.arrays import Array, Namespace
from ann.core.embedding import Embedding
from ann.core.optimizers import Adam, Hyperparameters, Optimizer, OptimizerSlots

GATE_LR_FACTOR = 30  # relative to the learning rate of the weights
MAX_GATE_LEARNING_RATE = 1
COLUMN_DECAY_FACTOR = 3  # relative to the decay of the feature gates
# If columns * features exceeds this, each feature has a column gate of its own.
MAX_MEMBERSHIP_ELEMENTS = 4_000_000


class Gate(NamedTuple):
    value: Array  # (features, 1)
    slots: OptimizerSlots


class Gates(NamedTuple):
    feature_gate: Gate
    column_gate: Gate  # repeated for each of the column's features
    weights: Array  # (features, outputs): the first layer's, before the gates

    @property
    def gated_weights(self) -> Array:
        return self.feature_gate.value * self.column_gate.value * self.weights


def init_gates(xp: Namespace, weights: Array) -> Gates:
    """Return gates of 1, or of 0 for a feature with all-zero `weights`, which then stay zero."""
    is_used = xp.astype(xp.any(weights != 0, axis=1, keepdims=True), weights.dtype)
    slots = (xp.zeros_like(is_used),) * Adam.slot_count
    return Gates(Gate(is_used, slots), Gate(xp.ones_like(is_used), slots), weights)


def update_gated_weights(
    xp: Namespace,
    optimizer: Optimizer,
    gates: Gates,
    gradient: Array,
    slots: OptimizerSlots,
    hyperparameters: Hyperparameters,
    embedding: Embedding | tuple[()],
    lr_factor: Array,
    decay: Array,
) -> tuple[Gates, OptimizerSlots]:
    """Update both gates and the weights, given the `gradient` with respect to their product."""
    feature, column = gates.feature_gate.value, gates.column_gate.value
    weight_gradient = gradient * (feature * column)
    gate_gradient = xp.sum(gradient * gates.weights, axis=1, keepdims=True)
    column_gradient = _sum_by_column(xp, gate_gradient * feature, embedding)

    def update_gate(gate: Gate, factor_gradient: Array, decay: Array) -> Gate:
        rate = xp.minimum(lr_factor * hyperparameters.learning_rate, MAX_GATE_LEARNING_RATE)
        for_gate = hyperparameters._replace(learning_rate=rate, weight_decay=decay)
        adamw = Adam(decoupled=True)
        return Gate(*adamw.update(xp, gate.value, factor_gradient, gate.slots, for_gate))

    weights, slots = optimizer.update(xp, gates.weights, weight_gradient, slots, hyperparameters)
    feature_gate = update_gate(gates.feature_gate, gate_gradient * column, decay)
    column_gate = update_gate(gates.column_gate, column_gradient, COLUMN_DECAY_FACTOR * decay)
    return Gates(feature_gate, column_gate, weights), slots


def _sum_by_column(xp: Namespace, values: Array, embedding: Embedding | tuple[()]) -> Array:
    """Replace each of `values` (features, 1) with the sum over the features of its column."""
    embedding = embedding.lookup.dense if embedding and embedding.lookup else embedding
    column_count = embedding.holds_codes.shape[0] if embedding else 0
    if not embedding or column_count * values.shape[0] > MAX_MEMBERSHIP_ELEMENTS:
        return values
    column_indices = xp.reshape(xp.arange(column_count, dtype=xp.int32), (column_count, 1))
    totals = xp.astype(column_indices == embedding.column, values.dtype) @ values
    return xp.take(totals, embedding.column, axis=0)
