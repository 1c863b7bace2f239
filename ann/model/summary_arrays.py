"""The stored arrays of a model's background and interval calibration."""

from typing import Any

from ann.inference.background import Background
from ann.inference.intervals import IntervalCalibration
from ann.inference.model import InferenceModel
from ann.inference.noise_inputs import NoiseInputs
from ann.inference.noise_network import NoiseNetworks

# Each tuple is in the order of the fields.
BACKGROUND_KEYS = ("background.features", "background.values")
INPUT_KEYS = (
    "interval.sources",
    "interval.offsets",
    "interval.knots",
    "interval.levels",
    "interval.pairs",
)
NETWORK_KEYS = ("interval.weights0", "interval.weights1", "interval.biases")
SCORE_KEYS = ("interval.relative", "interval.side_scales", "interval.scores")


def encode_summaries(model: InferenceModel) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    if model.background:
        arrays |= zip(BACKGROUND_KEYS, model.background, strict=True)
    if model.interval_calibration:
        inputs, networks, *scores = model.interval_calibration
        keys = INPUT_KEYS + NETWORK_KEYS + SCORE_KEYS
        arrays |= zip(keys, [*inputs, *networks, *scores], strict=True)
    return arrays


def decode_summaries(arrays: dict[str, Any]) -> dict[str, Any]:
    """Return keyword arguments of `InferenceModel`. Formats 1 to 3 and checkpoints have none."""
    summaries: dict[str, Any] = {}
    if BACKGROUND_KEYS[0] in arrays:
        summaries["background"] = Background(*(arrays[key] for key in BACKGROUND_KEYS))
    if SCORE_KEYS[0] in arrays:
        summaries["interval_calibration"] = IntervalCalibration(
            NoiseInputs(*(arrays[key] for key in INPUT_KEYS)),
            NoiseNetworks(*(arrays[key] for key in NETWORK_KEYS)),
            *(arrays[key] for key in SCORE_KEYS),
        )
    return summaries
