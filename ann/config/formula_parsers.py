"""The parsers of `activation` and `loss`, which take a name or the user's own object."""

from collections.abc import Iterable
from typing import Any

from ann.config.validators import make_choice_parser, make_list_parser
from ann.core.activations import ACTIVATIONS
from ann.core.custom import CustomActivation, CustomLoss
from ann.core.losses import LOSSES

LOSS_NAMES = list(dict.fromkeys(name for losses in LOSSES.values() for name in losses))


def parse_activations(value: Any) -> tuple[str | CustomActivation, ...]:
    is_list = isinstance(value, Iterable) and not (isinstance(value, str) or _is_formula(value))
    items = list(value) if is_list else [value]
    if not any(map(_is_formula, items)):
        names = make_list_parser(make_choice_parser(ACTIVATIONS))(items if is_list else value)
        return tuple(names)
    return tuple(map(_parse_activation, items))


def _parse_activation(value: Any) -> str | CustomActivation:
    from ann.config.custom_formulas import make_activation  # lazy: imports NumPy

    if not _is_formula(value):
        return str(make_choice_parser(ACTIVATIONS)(value))
    return value if isinstance(value, CustomActivation) else make_activation(value)


def parse_loss(value: Any) -> str | CustomLoss:
    if not _is_formula(value):
        return str(make_choice_parser(LOSS_NAMES)(value))
    if isinstance(value, CustomLoss):  # of an earlier run, whose targets may have differed
        return CustomLoss(value.formula, value.name)
    from ann.config.custom_formulas import make_loss  # lazy: imports NumPy

    return make_loss(value)


def _is_formula(value: Any) -> bool:
    """Return whether `value` is meant as one, even if it is incomplete."""
    methods = (getattr(value, name, None) for name in ("value", "derivative", "delta", "forward"))
    return callable(value) or any(map(callable, methods))
