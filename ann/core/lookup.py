"""The embedding lookup, whose cost does not depend on the number of categories or n-grams.

The last rows of the first layer's weights are its table. A batch reads only the rows that its codes
select, which equals multiplying by one-hot features, and training updates those rows in place.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ann.core.arrays import Array, Namespace
from ann.core.embedding import Embedding
from ann.core.indexed_rows import gather_sum, scatter_add
from ann.core.network import Layer
from ann.core.optimizers import Adam, Hyperparameters, Momentum, Optimizer

DECAYED_ROWS_PER_STEP = 128


class LookupFeatures(NamedTuple):
    """Entry j of sample i is the feature `indices[i, j]` of the table, with `weights[i, j]`."""

    indices: Array  # (batch, entries) int32
    weights: Array  # (batch, entries); 0 for padding and unknown codes


@dataclass(frozen=True)
class MixedFeatures:
    """The dense features, followed by those of the table. It supports `x @ weights`."""

    xp: Namespace
    dense: Array  # (batch, dense features)
    sparse: LookupFeatures

    def __matmul__(self, weights: Array) -> Array:
        xp, dense_count = self.xp, self.dense.shape[1]
        weights = xp.asarray(weights)
        dense_weights = xp.take(weights, xp.arange(dense_count, dtype=xp.int32), axis=0)
        sums = gather_sum(xp, weights, self.sparse.indices + dense_count, self.sparse.weights)
        return self.dense @ dense_weights + sums


class LookupTable(NamedTuple):
    """The table during training, when the first `Layer` holds only the dense features' weights."""

    weights: Array  # (rows, outputs)
    squared_gradients: Array  # (rows, 1): summed over the steps, and averaged over the outputs


class TableGradient(NamedTuple):
    """The gradient of the table, as the factors of `features.mT @ delta`."""

    features: LookupFeatures
    delta: Array  # (batch, outputs)


def add_lookup_features(
    xp: Namespace, raw: Array, dense: Array, embedding: Embedding | tuple[()]
) -> Array | MixedFeatures:
    """The integer part of a code selects a row, whose weight is 1 minus the fractional part."""
    if not (embedding and (lookup := embedding.lookup)):
        return dense
    dtype = embedding.low.dtype
    codes = xp.take(raw, lookup.column, axis=1) - xp.astype(lookup.first_code, raw.dtype)
    whole = xp.floor(codes)
    is_known = (whole >= 0) & (whole < xp.astype(lookup.row_count, whole.dtype))
    indices = xp.astype(xp.where(is_known, whole, 0.0), xp.int32) + lookup.first_row
    weights = xp.astype(xp.where(is_known, 1 - (codes - whole), 0.0), dtype) * lookup.scale
    return MixedFeatures(xp, dense, LookupFeatures(indices, weights))


def split_table(
    xp: Namespace, layers: list[Layer], embedding: Embedding | tuple[()]
) -> tuple[list[Layer], LookupTable | tuple[()]]:
    """Move the table, if there is one, out of the first layer."""
    if not (embedding and embedding.lookup):
        return layers, ()
    (weights, biases), dense_count = layers[0], embedding.lookup.dense.column.shape[0]
    table = LookupTable(weights[dense_count:], xp.zeros_like(weights[dense_count:, :1]))
    return [Layer(weights[:dense_count], biases), *layers[1:]], table


def merge_table(xp: Namespace, layers: list[Layer], table: LookupTable | tuple[()]) -> list[Layer]:
    """Invert `split_table`."""
    if not table:
        return layers
    return [Layer(xp.concat([layers[0].weights, table.weights]), layers[0].biases), *layers[1:]]


def pad_to_global_batch(xp: Namespace, gradient: TableGradient, shard_rows: Array) -> TableGradient:
    """Put zeros in the rows of the other ranks, so that an all-reduce concatenates the shards."""
    is_local, local_rows = xp.reshape(shard_rows >= 0, (-1, 1)), xp.maximum(shard_rows, 0)

    def pad_rows(array: Array) -> Array:
        return xp.where(is_local, xp.take(array, local_rows, axis=0), 0)

    features = LookupFeatures(*map(pad_rows, gradient.features))
    return TableGradient(features, pad_rows(gradient.delta))


def update_table(
    xp: Namespace,
    optimizer: Optimizer,
    table: LookupTable,
    gradient: TableGradient,
    hyperparameters: Hyperparameters,
) -> LookupTable:
    """Move each row of the batch at once by the sum of the steps that `optimizer` would take.

    Momentum spreads one gradient over many steps, which would all have to visit the row. Adam's
    second moment becomes one mean over all steps per row, as in row-wise Adagrad, plus the term
    that this gradient would add to it.
    """
    (indices, weights), delta = gradient
    rate, step_number, momentum, beta2, epsilon, weight_decay = hyperparameters
    squared_gradients = table.squared_gradients
    if isinstance(optimizer, Momentum):
        rate = rate / (1 - momentum)
    step_sizes = rate * weights
    if isinstance(optimizer, Adam):
        mean_square = xp.mean(delta * delta, axis=1, keepdims=True)
        sums = xp.take_along_axis(squared_gradients, indices, axis=0)
        newest = (1 - beta2) / (1 - beta2**step_number) * mean_square * (weights * weights)
        step_sizes = step_sizes / (xp.sqrt(sums / step_number + newest) + epsilon)
        squared_gradients = scatter_add(
            xp, squared_gradients, indices, weights * weights, mean_square
        )
    decayed = _decay_rows(xp, table.weights, 1 - rate * weight_decay, step_number)
    return LookupTable(scatter_add(xp, decayed, indices, -step_sizes, delta), squared_gradients)


def _decay_rows(xp: Namespace, table: Array, factor: Array, step_number: Array) -> Array:
    """Decay one block of rows per step, in rotation, by the `factor` of a whole rotation.

    Decaying a row only when a batch uses it would shrink rare categories least, not most.
    """
    row_count = table.shape[0]
    block_rows = min(row_count, DECAYED_ROWS_PER_STEP)
    block_count = -(-row_count // block_rows)
    block = step_number - xp.floor(step_number / block_count) * block_count
    rows = xp.astype(block, xp.int32) * block_rows + xp.arange(block_rows, dtype=xp.int32)
    indices = xp.reshape(rows, (block_rows, 1))
    changes = xp.where(indices < row_count, factor**block_count - 1, 0.0)
    old_rows = xp.take(table, xp.minimum(rows, row_count - 1), axis=0)
    return scatter_add(xp, table, indices, changes, old_rows)
