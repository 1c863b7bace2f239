"""The training and prediction steps: the pure functions that a back end repeats.

Each is called as `step(xp, state, shared, batch)` and returns the new state and its results. A
step's fields are compile-time structure, and every numeric value is an array argument. An absent
optional argument is `()`, an empty tree, so a back end has nothing to transfer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

from ann.core.activations import Activation
from ann.core.arrays import Array, Namespace
from ann.core.augmentation import Warp, distort_images, sample_displaced_coordinates, shift_images
from ann.core.averaging import update_average
from ann.core.embedding import embed_columns
from ann.core.gates import Gates, update_gated_weights
from ann.core.indexed_rows import gather_sum
from ann.core.lookup import (
    LookupTable,
    TableGradient,
    add_lookup_features,
    pad_to_global_batch,
    update_table,
)
from ann.core.losses import Loss
from ann.core.moments import normalize_moments
from ann.core.network import Layer, compute_layer_gradients, forward, propagate_deltas
from ann.core.optimizers import Hyperparameters, Optimizer, OptimizerSlots
from ann.core.random import make_dropout_mask, make_row_seeds
from ann.core.scaling import Scaling, apply_signed_sqrt, minmax_scale_rows, scale_inputs, soft_clip
from ann.core.target_statistics import look_up_statistics
from ann.core.trend import clip_to_range, compute_trend_logits


@dataclass(frozen=True)
class Architecture:
    """If the members of an ensemble differ in shape, this describes the deepest one."""

    widths: tuple[int, ...]  # inputs, hidden layers, outputs
    activations: tuple[Activation, ...]  # one per hidden layer
    loss: Loss
    precision: str = "float32"
    scale_by_row: bool = False
    clip_outliers: bool = False
    take_sqrt: bool = False

    @property
    def parameter_count(self) -> int:
        return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(self.widths))

    def exclude_unused_rows(self, scaling: Scaling) -> "Architecture":
        """For cost estimates: of a lookup's table, count only the rows that one sample reads."""
        if not (scaling.embedding and (lookup := scaling.embedding.lookup)):
            return self
        feature_count = lookup.dense.column.shape[0] + lookup.column.shape[0]
        return replace(self, widths=(feature_count, *self.widths[1:]))


class DeviceInputs(NamedTuple):
    """All input rows, unscaled, and their scaling. They stay on the device."""

    x: Array  # (rows, columns)
    scaling: Scaling
    statistics: Array = ()  # out-of-fold target statistics by row, instead of those of `scaling`
    features: Array = ()  # the result of `compute_dense_features` by row, if it is cached


class SharedInputs(NamedTuple):
    """Device arrays that are constant across steps: inputs, targets and scalar hyperparameters."""

    inputs: DeviceInputs | tuple[()]  # empty for sparse inputs, which are in each Batch
    y: Array  # (rows, 1) class indices, or (rows, outputs) targets
    momentum: Array
    beta2: Array
    epsilon: Array
    label_smoothing: Array
    distortion: Array  # the augmentation strength
    warp: Warp | tuple[()] = ()
    jitter: Array = ()
    first_layer_rate: Array = ()


class Batch(NamedTuple):
    """The arrays that change on each step."""

    row_indices: Array  # (batch,)
    loss_weights: Array  # (batch, 1): each row's weight in the loss; 0 for padding
    learning_rate: Array
    weight_decay: Array
    step_number: Array
    key: Array  # seeds this step's random numbers
    sparse: Array = ()  # the scaled rows as a sparse matrix, if the inputs are sparse
    row_offset: Array = ()  # the first row's index in the global batch, if it is sharded
    shard_rows: Array = ()  # (global batch,): each row's index in the shard or -1, if it is sharded
    statistics_rows: Array = ()  # (batch,): indices into `statistics`, if each fold has its own


class MemberOptions(NamedTuple):
    """Scalars that differ between the members of an ensemble. No step changes them."""

    dropout: Array
    gate_lr_factor: Array
    gate_decay: Array
    averaging: Array
    lookup_rate: Array


class TrainState(NamedTuple):
    layers: list[Layer]
    slots: list[tuple[OptimizerSlots, OptimizerSlots]]  # for each layer's weights and biases
    gates: Gates | tuple[()] = ()
    table: LookupTable | tuple[()] = ()  # `merge_table` appends it to the first layer's weights
    average: Sequence[Layer] = ()  # the running average of `layers`, if it is used
    options: MemberOptions | tuple[()] = ()


class StepMetrics(NamedTuple):
    loss: Array
    bias_gradient_norms: list[Array]  # one per layer


@dataclass(frozen=True)
class TrainingStep:
    architecture: Architecture
    optimizer: Optimizer
    use_dropout: bool = False
    augment_shape: tuple[int, ...] | None = None  # the image shape, if the inputs are distorted
    include_l2_in_loss: bool = False
    all_reduce: Callable[[Any], Any] | None = None  # sums over the ranks that shard a batch
    jitter_shape: tuple[int, ...] | None = None  # the image shape, if the inputs are shifted

    def __call__(
        self, xp: Namespace, state: TrainState, shared: SharedInputs, batch: Batch
    ) -> tuple[TrainState, StepMetrics]:
        loss, gradients, for_table = self.backpropagate(xp, state, shared, batch)
        if self.all_reduce:
            for_table = for_table and pad_to_global_batch(xp, for_table, batch.shard_rows)
            loss, gradients, for_table = self.all_reduce((loss, gradients, for_table))
        if self.include_l2_in_loss:
            loss += batch.weight_decay / 2 * sum(xp.sum(layer.weights**2) for layer in state.layers)
        norms = [xp.sqrt(xp.sum(gradient.biases**2)) for gradient in gradients]
        state = self.apply_gradients(xp, state, gradients, shared, batch, for_table)
        return state, StepMetrics(loss, norms)

    def compute_gradients(
        self, xp: Namespace, layers: list[Layer], shared: SharedInputs, batch: Batch
    ) -> tuple[Array, list[Layer]]:
        return self.backpropagate(xp, TrainState(layers, []), shared, batch)[:2]

    def backpropagate(
        self, xp: Namespace, state: TrainState, shared: SharedInputs, batch: Batch
    ) -> tuple[Array, list[Layer], TableGradient | tuple[()]]:
        architecture, rows = self.architecture, batch.row_indices
        layers, table, options, seeds = state.layers, state.table, state.options, None
        if self.use_dropout or self.augment_shape or self.jitter_shape:
            seeds = make_row_seeds(xp, batch.key, rows.shape[0], batch.row_offset)
        x = self.gather_dense_inputs(xp, shared, batch, seeds) if shared.inputs else batch.sparse
        if table:  # the sum of a sample's rows acts as its own bias
            x, sparse = x.dense, x.sparse
            biases = layers[0].biases + gather_sum(xp, table.weights, *sparse)
            layers = [layers[0]._replace(biases=biases), *layers[1:]]
        targets = xp.take(shared.y, rows, axis=0)
        if xp.isdtype(targets.dtype, "integral"):
            targets = encode_one_hot(xp, targets, architecture.widths[-1], shared.label_smoothing)
        masks = []
        if self.use_dropout:
            assert options
            for stream, layer in enumerate(layers[1:], start=1):
                width = layer.weights.shape[0]
                masks.append(make_dropout_mask(xp, seeds, stream, width, options.dropout))

        cache = forward(xp, layers, architecture.activations, x, masks)
        loss = xp.sum(architecture.loss.value(xp, cache.z[-1], targets) * batch.loss_weights)
        delta = architecture.loss.delta(xp, cache.z[-1], targets) * batch.loss_weights
        deltas = propagate_deltas(xp, layers, architecture.activations, cache, delta, masks)
        gradients = compute_layer_gradients(xp, cache, deltas)
        return loss, gradients, TableGradient(sparse, deltas[0]) if table else ()

    def gather_dense_inputs(
        self, xp: Namespace, shared: SharedInputs, batch: Batch, seeds: Array
    ) -> Array:
        assert shared.inputs
        x = gather_rows(xp, shared.inputs, batch.row_indices)
        if self.jitter_shape:
            x = shift_images(xp, x, self.jitter_shape, seeds, shared.jitter)
        scaling = shared.inputs.scaling._replace(trend=())  # it applies beyond the training rows
        if shared.warp and (grid := scaling.grid):  # one resampling normalizes and distorts
            ys, xs = sample_displaced_coordinates(xp, shared.warp, seeds, shared.distortion)
            scaling = scaling._replace(grid=grid._replace(rows=ys, columns=xs))
        elif self.augment_shape and shared.warp:
            x = distort_images(xp, x, self.augment_shape, shared.warp, seeds, shared.distortion)
        inputs = shared.inputs._replace(scaling=scaling)
        return gather_features(
            xp, self.architecture, inputs, x, batch.row_indices, batch.statistics_rows
        )

    def apply_gradients(
        self,
        xp: Namespace,
        state: TrainState,
        gradients: list[Layer],
        shared: SharedInputs,
        batch: Batch,
        table_gradient: TableGradient | tuple[()] = (),
    ) -> TrainState:
        for_weights = Hyperparameters(
            learning_rate=batch.learning_rate,
            step_number=batch.step_number,
            momentum=shared.momentum,
            beta2=shared.beta2,
            epsilon=shared.epsilon,
            weight_decay=batch.weight_decay,
        )
        for_first_layer = for_weights
        if not isinstance(factor := shared.first_layer_rate, tuple):
            for_first_layer = for_weights._replace(learning_rate=batch.learning_rate * factor)
        optimizer, gates, options = self.optimizer, state.gates, state.options
        for_hidden_weights = getattr(optimizer, "for_hidden_weights", optimizer)
        layers, new_slots = [], []
        for i, layer in enumerate(state.layers):
            gradient, slots = gradients[i], state.slots[i]
            for_layer = for_weights if i else for_first_layer
            for_biases = for_layer._replace(weight_decay=0.0)
            is_output = i == len(state.layers) - 1
            weight_optimizer = optimizer if is_output else for_hidden_weights
            if i == 0 and gates:
                assert options
                embedding = shared.inputs.scaling.embedding if shared.inputs else ()
                gates, weight_slots = update_gated_weights(
                    *(xp, weight_optimizer, gates, gradient.weights, slots[0], for_layer),
                    *(embedding, options.gate_lr_factor, options.gate_decay),
                )
                weights = gates.gated_weights
            else:
                weights, weight_slots = weight_optimizer.update(
                    xp, layer.weights, gradient.weights, slots[0], for_layer
                )
            biases, bias_slots = optimizer.update(
                xp, layer.biases, gradient.biases, slots[1], for_biases
            )
            layers.append(Layer(weights, biases))
            new_slots.append((weight_slots, bias_slots))
        table = state.table
        if table and table_gradient:
            rate = batch.learning_rate * options.lookup_rate if options else batch.learning_rate
            for_table = for_weights._replace(learning_rate=rate)
            table = update_table(xp, optimizer, table, table_gradient, for_table)
        average = state.average
        if average:
            assert options
            average = update_average(average, layers, options.averaging, batch.step_number)
        return TrainState(layers, new_slots, gates, table, average, options)


@dataclass(frozen=True)
class GradientStep:
    """Compute the loss and its gradients, for an optimizer that runs on the host."""

    training: TrainingStep

    def __call__(
        self, xp: Namespace, layers: list[Layer], shared: SharedInputs, batch: Batch
    ) -> tuple[list[Layer], tuple[Array, list[Layer]]]:
        return layers, self.training.compute_gradients(xp, layers, shared, batch)


@dataclass(frozen=True)
class PredictionStep:
    """Compute the logits (batch, outputs). `feed` holds row indices, or a sparse batch."""

    architecture: Architecture

    def __call__(
        self, xp: Namespace, layers: list[Layer], inputs: DeviceInputs | tuple[()], feed: Array
    ) -> tuple[list[Layer], Array]:
        architecture = self.architecture
        if not inputs:
            return layers, forward(xp, layers, architecture.activations, feed).z[-1]
        raw = gather_rows(xp, inputs, feed)
        x = gather_features(xp, architecture, inputs, raw, feed)
        logits = forward(xp, layers, architecture.activations, x).z[-1]
        return layers, add_trend(xp, logits, raw, inputs.scaling)


@dataclass(frozen=True)
class FeatureStep:
    """Compute `DeviceInputs.features` for the row indices in `feed`. It has no use for a state."""

    architecture: Architecture

    def __call__(
        self, xp: Namespace, state: Array, inputs: DeviceInputs, feed: Array
    ) -> tuple[Array, Array]:
        raw = gather_rows(xp, inputs, feed)
        return state, compute_dense_features(xp, self.architecture, raw, inputs.scaling)


def gather_rows(xp: Namespace, inputs: DeviceInputs, row_indices: Array) -> Array:
    return xp.astype(xp.take(inputs.x, row_indices, axis=0), inputs.scaling.centre.dtype)


def gather_features(
    xp: Namespace,
    architecture: Architecture,
    inputs: DeviceInputs,
    raw: Array,
    rows: Array,
    statistics_rows: Array = (),
) -> Array:
    """As `transform_inputs`, with whatever `inputs` has precomputed for `rows`."""
    statistics_rows = rows if isinstance(statistics_rows, tuple) else statistics_rows
    statistics, features = (
        None if isinstance(array, tuple) else xp.take(array, indices, axis=0)
        for array, indices in ((inputs.statistics, statistics_rows), (inputs.features, rows))
    )
    if features is None:
        features = compute_dense_features(xp, architecture, raw, inputs.scaling, statistics)
    elif statistics is not None:  # they replace the first features
        width = statistics.shape[1]
        columns = xp.arange(features.shape[1], dtype=xp.int32)
        identity = xp.reshape(xp.arange(width, dtype=xp.int32), (width, 1)) == columns
        padded = statistics @ xp.astype(identity, statistics.dtype)  # faster than a gather
        features = xp.where(columns < width, padded, features)
    return add_lookup_features(xp, raw, features, inputs.scaling.embedding)


def transform_inputs(
    xp: Namespace, architecture: Architecture, raw: Array, scaling: Scaling
) -> Array:
    """(batch, columns) -> the input of the first layer."""
    features = compute_dense_features(xp, architecture, raw, scaling)
    return add_lookup_features(xp, raw, features, scaling.embedding)


def compute_dense_features(
    xp: Namespace,
    architecture: Architecture,
    raw: Array,
    scaling: Scaling,
    statistics: Array = None,
) -> Array:
    """(batch, columns) -> (batch, features). `statistics` replace those of the fitted table."""
    x = scale_inputs(xp, raw, scaling)
    x = clip_to_range(xp, x, scaling.trend) if scaling.trend else x
    x = normalize_moments(xp, x, scaling.grid) if scaling.grid else x
    x = minmax_scale_rows(xp, x) if architecture.scale_by_row else x
    x = apply_signed_sqrt(xp, x) if architecture.take_sqrt else x
    x = soft_clip(xp, x) if architecture.clip_outliers else x
    if statistics is None and scaling.statistics:
        statistics = look_up_statistics(xp, raw, scaling.statistics)
    if embedding := scaling.embedding:
        dense = embedding.lookup.dense if embedding.lookup else embedding
        x = embed_columns(xp, raw, x, dense, statistics, scaling.periodic)
    return xp.astype(x, getattr(xp, architecture.precision))


def add_trend(xp: Namespace, logits: Array, raw: Array, scaling: Scaling) -> Array:
    """Add the linear extrapolation of `raw` beyond the range that `transform_inputs` clips to."""
    if not scaling.trend:
        return logits
    return logits + compute_trend_logits(xp, scale_inputs(xp, raw, scaling), scaling.trend)


def encode_one_hot(xp: Namespace, labels: Array, output_count: int, smoothing: Array) -> Array:
    """(batch, 1) class indices -> (batch, output_count). A single output represents class 1."""
    class_count = max(output_count, 2)
    is_target = labels == xp.arange(class_count - output_count, class_count, dtype=labels.dtype)
    return xp.astype(is_target, smoothing.dtype) * (1 - smoothing) + smoothing / class_count
