"""Variants: the options in which the members of one ensemble differ."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ann.config.validators import OptionParser

type Variant = dict[str, Any]

FEATURE_OPTIONS = ("embedding", "periodic", "target_encoding")  # a variant can only disable them
# The others are the same for all members, because they share batches, features and a loss.
VARIANT_OPTIONS = (
    *("hidden", "learning_rate", "weight_decay", "dropout"),
    *(*FEATURE_OPTIONS, "lookup_rate", "gates", "gate_decay"),
)
FLAG_VALUES = {"true": True, "false": False}
MAX_VARIANTS = 100
SYNTAX = (
    "a list of dicts, or text such as 'hidden=64,64 dropout=0.1; hidden=32', with the options "
    + ", ".join(VARIANT_OPTIONS)
)


def parse_variants(value: Any, parsers: Mapping[str, OptionParser]) -> tuple[Variant, ...]:
    if isinstance(value, str):
        value = [] if value.strip().lower() in ("", "none") else map(_split_text, value.split(";"))
    variants = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(each, Mapping) and {*each} <= {*VARIANT_OPTIONS} for each in variants):
        raise ValueError(SYNTAX)
    if len(variants) > MAX_VARIANTS:
        raise ValueError(f"a list of at most {MAX_VARIANTS} items")
    parsed: list[Variant] = [{} for _ in variants]
    for variant, options in zip(parsed, variants, strict=True):
        for name, option in options.items():
            try:
                variant[name] = parsers[name](option)
            except ValueError as error:
                raise ValueError(f"a list in which each {name} is {error}") from None
        if isinstance(variant.get("learning_rate"), tuple):
            raise ValueError("a list in which each learning_rate is one number")
    return tuple(parsed)


def _split_text(text: str) -> Variant:
    pairs = (token.partition("=")[::2] for token in text.split())
    return {name.replace("-", "_"): FLAG_VALUES.get(value.lower(), value) for name, value in pairs}


def format_variant(variant: Variant) -> str:
    """Return the text that `parse_variants` reads as `variant`."""

    def format_value(value: Any) -> str:
        is_list = isinstance(value, tuple | list)
        return (",".join(map(str, value)) or "none") if is_list else str(value).lower()

    return " ".join(f"{name}={format_value(value)}" for name, value in variant.items())


def remove_options(variants: Iterable[Variant], names: Collection[str]) -> tuple[Variant, ...]:
    """Return `variants` without the options `names`, so that the run's own values apply."""
    return tuple(
        {name: value for name, value in variant.items() if name not in names}
        for variant in variants
    )
