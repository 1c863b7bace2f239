"""A user's own activation or loss object, adapted to the protocols of the built-in ones."""

from copy import copy
from typing import Any, NamedTuple, Self

from ann.core.activations import Activation
from ann.core.arrays import Array, Namespace
from ann.core.losses import LOSSES, Loss


class CustomFormula:
    """The value of an option that was given an object. It is not modified once it is validated.

    Compiled steps are cached by equality, so `graph_hash` stands for the object: unlike the
    object's own hash, it changes with its code and fields. It is not a dataclass, so that
    `asdict(settings)` keeps it whole.
    """

    def __init__(self, formula: Any, name: str) -> None:
        self.formula, self.name = formula, name
        self.graph_hash = ""
        self.probe_values: list[float] = []  # identify the formula in a model file

    def __eq__(self, other: object) -> bool:
        is_same_type = isinstance(other, type(self))
        return is_same_type and all(vars(self)[k] == vars(other)[k] for k in ("name", "graph_hash"))

    def __hash__(self) -> int:
        return hash((self.name, self.graph_hash))

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        has_repr = "object at 0x" not in (text := repr(self.formula)) and self.formula is not None
        return text if has_repr else f"{self.name}(...)"


class CustomActivation(CustomFormula, Activation):
    @property
    def init(self) -> str:  # type: ignore[override]
        return getattr(self.formula, "init", Activation.init)

    def value(self, xp: Namespace, z: Array) -> Array:
        return xp.astype(self.formula.value(xp, z), z.dtype, copy=False)

    def derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        return xp.astype(self.formula.derivative(xp, z, a), z.dtype, copy=False)


class TargetUnits(NamedTuple):
    """The map from the scaled targets of a regression to their own units."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    has_log_link: bool
    loss_scale: float = 1.0  # divides the loss, so that learning rates suit any unit


class CustomLoss(CustomFormula, Loss):
    """With `units`, the object receives predictions and targets in the units of the targets.

    `formula` is None in a model that was loaded without it, which can only predict.
    """

    def __init__(
        self, formula: Any, name: str, task: str = "", units: TargetUnits | None = None
    ) -> None:
        super().__init__(formula, name)
        self.task, self.units = task, units

    @property
    def has_output(self) -> bool:
        method = getattr(self.formula, "output", None)
        return method is not None and getattr(method, "__func__", None) is not Loss.output

    def rescale(self, loss_scale: float) -> Self:
        """Return a copy of a loss with `units`, whose values are divided by `loss_scale`."""
        assert self.units
        loss = copy(self)
        loss.units = self.units._replace(loss_scale=loss_scale)
        loss.graph_hash += f"/{loss_scale!r}"
        return loss

    def output(self, xp: Namespace, z: Array) -> Array:
        if self.has_output and self.task != "regression":
            return xp.astype(self.formula.output(xp, z), z.dtype)
        return next(iter(LOSSES[self.task].values())).output(xp, z)

    def value(self, xp: Namespace, z: Array, targets: Array) -> Array:
        losses = self.formula.value(xp, *self.unscale(xp, z, targets))
        losses = losses / self.units.loss_scale if self.units else losses
        return xp.sum(xp.astype(losses, z.dtype, copy=False), axis=1, keepdims=True)

    def delta(self, xp: Namespace, z: Array, targets: Array) -> Array:
        predictions, targets = self.unscale(xp, z, targets)
        delta = self.formula.delta(xp, predictions, targets)
        if units := self.units:
            slope = predictions if units.has_log_link else xp.asarray(units.scale, dtype=xp.float64)
            delta = delta * slope / units.loss_scale
        return xp.astype(delta, z.dtype, copy=False)

    def unscale(self, xp: Namespace, z: Array, targets: Array) -> tuple[Array, Array]:
        """Return the object's arguments. Target units may need the range of float64."""
        if not self.units:
            return z, targets
        mean, scale = (xp.asarray(values, dtype=xp.float64) for values in self.units[:2])
        z, targets = xp.astype(z, xp.float64), xp.astype(targets, xp.float64)
        return (xp.exp(z) if self.units.has_log_link else z) * scale + mean, targets * scale + mean
