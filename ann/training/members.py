"""The initial weights and optimizer state of the members of an ensemble."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.config.variants import FEATURE_OPTIONS
from ann.core.embedding import Embedding
from ann.core.gabor import STROKE_FILTERS, TEXTURE_FILTERS, init_gabor
from ann.core.gates import GATE_LR_FACTOR, init_gates
from ann.core.initializers import init_layers
from ann.core.lookup import split_table
from ann.core.network import Layer
from ann.core.optimizers import OPTIMIZERS
from ann.core.scaling import Scaling
from ann.core.step import MemberOptions, TrainState
from ann.model.model import Model
from ann.preprocessing.scaling import get_layer_image_shape
from ann.training.calibration import apply_temperature
from ann.training.ensembling import remove_variant_weights
from ann.training.plan import TrainingPlan
from ann.utils.arrays import FLOAT32_MAX


def init_members(plan: TrainingPlan, settings: Settings, start: Model | None) -> list[list[Layer]]:
    """Return random weights, or those of `start` without its weighting and calibration."""
    if start:
        members = remove_variant_weights(start.members, get_variant_weights(start))
        inverse_temperature = 1 / start.metrics.get("temperature", 1)
        return [apply_temperature(layers, inverse_temperature) for layers in members]
    architecture, members = plan.architecture, []
    style = TEXTURE_FILTERS if architecture.take_sqrt else STROKE_FILTERS
    for index, member in enumerate(settings.get_member_settings()):
        rng = np.random.RandomState([settings.seed, index] if index else settings.seed)
        layers = init_layers(
            rng,
            (architecture.widths[0], *member.hidden, architecture.widths[-1]),
            architecture.activations[: len(member.hidden)],
            "auto" if settings.init == "gabor" else settings.init,
            architecture.precision,
            plan.scaling.embedding,
        )
        shape = get_layer_image_shape(plan.input_encoder, plan.scaling)
        if settings.init == "gabor" and member.hidden and shape:
            layers[0].weights[:], layers[0].biases[:] = init_gabor(
                np, rng, shape, member.hidden[0], style
            )
        _zero_disabled_features(layers[0].weights, plan.scaling, member)
        members.append(layers)
    return members


def _zero_disabled_features(weights: NDArray[Any], scaling: Scaling, member: Settings) -> None:
    """A feature whose first-layer `weights` start at zero gets a gate of zero, and stays unused."""
    if not (embedding := scaling.embedding):
        return
    waves = np.flatnonzero(scaling.periodic.amplitude if scaling.periodic else ())
    if not member.periodic:
        weights[waves] = 0
    if not member.embedding:
        is_bin = (embedding.low > -FLOAT32_MAX) & (embedding.low < embedding.high)
        is_bin[waves] = False
        weights[is_bin] = 0
    if scaling.statistics and not member.target_encoding:
        weights[: len(scaling.statistics.stride)] = 0


def get_variant_weights(model: Model) -> list[float]:
    """Return the weight of each variant that `model` has."""
    if summaries := model.metrics.get("variants"):
        return [summary["weight"] for summary in summaries if summary["weight"]]
    variant_count = len(model.settings.get_variants())
    if variant_count == 2 and (weight := model.metrics.get("share_of_ramps")):  # before format 4
        return [weight, 1 - weight]
    return [1 / variant_count] * variant_count


def init_train_state(
    layers: list[Layer], settings: Settings, embedding: Embedding | tuple[()] = ()
) -> TrainState:
    """`settings` are those of the whole ensemble, whose states have the same structure."""
    layers, table = split_table(np, layers, embedding)
    slot_count = OPTIMIZERS[settings.optimizer].slot_count
    slots = [
        ((np.zeros_like(weights),) * slot_count, (np.zeros_like(biases),) * slot_count)
        for weights, biases in layers
    ]
    has_gates = settings.gates or any(
        {"gates", *FEATURE_OPTIONS} & {*each} for each in settings.variants
    )
    gates = init_gates(np, layers[0].weights) if has_gates else ()
    return TrainState(layers, slots, gates, table, layers if settings.averaging else ())


def make_member_options(settings: Settings) -> MemberOptions:
    def to_scalar(value: float) -> Any:
        return np.asarray(value, settings.dtype)

    return MemberOptions(
        dropout=to_scalar(settings.dropout),
        gate_lr_factor=to_scalar(GATE_LR_FACTOR * settings.gates),
        gate_decay=to_scalar(settings.gate_decay),
        averaging=to_scalar(settings.averaging),
        lookup_rate=to_scalar(settings.lookup_rate),
    )
