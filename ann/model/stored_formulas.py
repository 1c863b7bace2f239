"""Store a custom activation or loss as its name and its values at a probe, never as code."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ann.config.settings import Settings, parse_options
from ann.core.custom import CustomFormula, CustomLoss
from ann.preprocessing.targets import TargetEncoder
from ann.utils.errors import FormulaError

type Formulas = dict[str, Any]  # the caller's values of the options `activation` and `loss`

PROBE_TOLERANCE = 1e-7


def encode_settings(settings: Settings) -> dict[str, Any]:
    stored = asdict(settings)  # its field names are the public option names
    stored["activation"] = tuple(map(_encode_formula, settings.activation))
    return stored | {"loss": _encode_formula(settings.loss)}


def get_formulas(settings: Settings) -> Formulas:
    """Return the objects with which `decode_settings` inverts `encode_settings`."""
    activations = [each.formula for each in settings.activation if isinstance(each, CustomFormula)]
    loss = settings.loss.formula if isinstance(settings.loss, CustomLoss) else None
    return {"activation": activations, "loss": loss} if activations or loss is not None else {}


def decode_settings(stored: dict[str, Any], encoder: TargetEncoder, formulas: Formulas) -> Settings:
    passed = parse_options({name: formulas.get(name) for name in ("activation", "loss")})
    activations = [
        _find_formula("activation", each, passed.get("activation", ()))
        if isinstance(each, dict)
        else each
        for each in stored["activation"]
    ]
    options = stored | {"activation": activations}
    if not isinstance(stored["loss"], dict):
        return Settings(**parse_options(options))
    loss = _decode_loss(stored["loss"], encoder, passed.get("loss"))
    return replace(Settings(**parse_options(options | {"loss": None})), loss=loss)


def _encode_formula(value: Any) -> Any:
    if not isinstance(value, CustomFormula):
        return value
    stored = {"name": value.name, "probe_values": value.probe_values}
    return stored | ({"has_output": value.has_output} if isinstance(value, CustomLoss) else {})


def _decode_loss(stored: dict[str, Any], encoder: TargetEncoder, passed: Any) -> CustomLoss:
    from ann.preprocessing.custom_loss import bind_loss_to_targets  # lazy: imports the tracer

    if isinstance(passed, CustomLoss) or stored["has_output"]:
        is_custom = isinstance(passed, CustomLoss)
        candidates = [bind_loss_to_targets(passed, encoder)] if is_custom else []
        loss: CustomLoss = _find_formula("loss", stored, candidates)
    else:  # prediction needs only the default output
        loss = CustomLoss(None, stored["name"], encoder.task)
        loss.probe_values = stored["probe_values"]
    return loss


def _find_formula(option: str, stored: dict[str, Any], passed: Any) -> Any:
    """Match by value, so that the object's class may be renamed or rewritten."""
    name, expected = stored["name"], np.array(stored["probe_values"], float)
    tolerance = PROBE_TOLERANCE * np.median(abs(expected[np.isfinite(expected)]))
    candidates = [each for each in passed if isinstance(each, CustomFormula)]
    for each in candidates:
        if np.allclose(each.probe_values, expected, PROBE_TOLERANCE, tolerance, equal_nan=True):
            return each
    if candidates:
        raise FormulaError(
            f"The model needs the custom {option} {name} as it was in training, but {option}="
            f"{', '.join(map(repr, candidates))} computes other values. Check its code and fields."
        )
    raise FormulaError(
        f"The model needs the custom {option} {name}, and a model file holds no code. "
        f"In Python, pass {option}={name}(...) to ann.load, or to ann.train with resume or start."
    )
