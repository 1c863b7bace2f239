"""Validate a user's activation or loss object, by tracing it and by evaluating it on a probe."""

import logging
from collections.abc import Callable, Sequence
from copy import deepcopy
from hashlib import sha256
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.backends.compiler.graph import ELEMENTWISE, Graph, Node, Op
from ann.backends.compiler.namespace import TracingNamespace
from ann.backends.compiler.tracer import Tracer
from ann.core.custom import CustomActivation, CustomFormula, CustomLoss, TargetUnits
from ann.core.initializers import INITIALIZERS
from ann.utils.errors import FormulaError

# Model files hold values at these probes, so changing them changes the file format.
ACTIVATION_PROBE = np.sinh(np.linspace(-3.9, 4.1, 35)).reshape(7, 5)
LOSS_PROBE_ROWS = 13
DIFFERENCE_STEP, DERIVATIVE_TOLERANCE = 1e-6, 1e-3

log = logging.getLogger("ann")

xp = TracingNamespace()


def make_activation(formula: Any) -> CustomActivation:
    formula = _copy_formula(formula, "activation", ("value(xp, z)", "derivative(xp, z, a)"))
    activation = CustomActivation(formula, type(formula).__name__)
    if activation.init not in list(INITIALIZERS):
        names = ", ".join(INITIALIZERS)
        raise FormulaError(f"{activation}.init must be one of {names}, not {activation.init!r}.")
    z = _make_input(ACTIVATION_PROBE.shape)
    value = _trace_method(activation, "value", [z], [z.shape])
    derivative = _trace_method(activation, "derivative", [z, value], [z.shape])
    graph = Graph((), (value.get_node(), derivative.get_node()))
    if any(node.op not in {*ELEMENTWISE, Op.INPUT, Op.CONSTANT} for node in graph.nodes):
        raise FormulaError(
            f"The activation {activation} must be elementwise, but it has a reduction, a matmul, "
            "an index or an array of constants."
        )
    with np.errstate(all="ignore"):
        values = activation.value(np, ACTIVATION_PROBE)
        derivatives = activation.derivative(np, ACTIVATION_PROBE, values)
        expected = _differentiate(lambda z: activation.value(np, z), ACTIVATION_PROBE, 1)
    if not (is_finite := np.isfinite(values) & np.isfinite(derivatives)).all():
        z_value = ACTIVATION_PROBE[~is_finite][0]
        raise FormulaError(f"{activation}.value or derivative is not finite at z={z_value:.4g}.")
    _warn_wrong_derivative(activation, "derivative", derivatives, expected)
    activation.graph_hash, activation.probe_values = _hash_graph(graph), values.ravel().tolist()
    return activation


def make_loss(formula: Any) -> CustomLoss:
    """Return a loss that `bind_loss` completes, once the targets are known."""
    formula = _copy_formula(formula, "loss", ("value(xp, z, targets)", "delta(xp, z, targets)"))
    return CustomLoss(formula, type(formula).__name__)


def bind_loss(
    loss: CustomLoss, task: str, output_count: int, units: TargetUnits | None = None
) -> CustomLoss:
    """Return `loss` for `task`, validated at the width of the output layer."""
    if loss.formula is None:
        raise FormulaError(f"Training this model needs its custom loss. Pass loss={loss!r}.")
    bound = CustomLoss(loss.formula, loss.name, task, units)
    shape = (LOSS_PROBE_ROWS + (output_count == LOSS_PROBE_ROWS), output_count)
    z, targets = _make_input(shape), _make_input(shape)
    _trace_method(bound, "value", [z, targets], [shape, (shape[0], 1)])
    _trace_method(bound, "delta", [z, targets], [shape])
    if bound.has_output:
        _trace_method(bound, "output", [z], [shape])
    results = (bound.output(xp, z), bound.value(xp, z, targets), bound.delta(xp, z, targets))
    bound.graph_hash = _hash_graph(Graph((), tuple(map(Tracer.get_node, results))))
    with np.errstate(all="ignore"):  # a probe may be outside the loss's domain
        bound.probe_values = _probe_loss(bound, shape)
    return bound


def _probe_loss(loss: CustomLoss, shape: tuple[int, int]) -> list[float]:
    angles = np.arange(1, shape[0] * shape[1] + 1).reshape(shape)
    z, direction, targets = 3 * np.sin(angles), np.cos(2.3 * angles), 1.1 + np.sin(1.7 * angles)
    if loss.task != "regression":
        targets = (np.arange(shape[0])[:, None] % max(2, shape[1]) == np.arange(shape[1])) * 1.0
    outputs = loss.formula.output(np, z) if loss.has_output else loss.output(np, z)
    if loss.task == "regression" and not np.array_equal(outputs, z):
        raise FormulaError(
            f"{loss}.output must return z in a regression, where z is the prediction itself. "
            "For positive predictions, set target_transform to log."
        )
    if loss.task != "regression" and not (outputs >= 0).all():
        raise FormulaError(f"{loss}.output must return probabilities, not {outputs.min():.4g}.")
    slopes = (loss.delta(np, z, targets) * direction).sum(axis=1, keepdims=True)
    expected = _differentiate(lambda z: loss.value(np, z, targets), z, direction)
    _warn_wrong_derivative(loss, "delta", slopes, expected)
    values = loss.value(np, z, targets)[:, 0]
    return [*values.tolist(), *(outputs * direction).sum(axis=1).tolist()]


def _copy_formula(formula: Any, option: str, signatures: Sequence[str]) -> Any:
    """Copy the object, so that a later edit of its fields does not change a trained model."""
    if isinstance(formula, type):
        raise FormulaError(f"{option} must be an instance, not a class: {formula.__name__}().")
    if not all(callable(getattr(formula, text.partition("(")[0], None)) for text in signatures):
        methods = " and ".join(signatures)
        raise FormulaError(f"A custom {option} needs the methods {methods}, unlike {formula!r}.")
    return deepcopy(formula)


def _make_input(shape: tuple[int, ...]) -> Tracer:
    return Tracer(Node(Op.INPUT, (), (shape[0], shape[1]), np.dtype(np.float64)), shape)


def _trace_method(
    custom: CustomFormula, name: str, arguments: list[Tracer], shapes: list[tuple[int, ...]]
) -> Tracer:
    try:
        result = getattr(custom.formula, name)(xp, *arguments)
    except Exception as error:
        raise FormulaError(
            f"{custom}.{name} cannot be compiled. Use only operators and the functions of xp, not "
            f"NumPy, math, array methods or `if` on an array. {type(error).__name__}: {error}"
        ) from error
    if not (isinstance(result, Tracer) and result.shape in shapes):
        actual = f"the shape {result.shape}" if isinstance(result, Tracer) else repr(result)
        expected = " or ".join(map(str, dict.fromkeys(shapes)))
        raise FormulaError(
            f"{custom}.{name} returned {actual} for z of shape {arguments[0].shape}. "
            f"It must return an xp array of shape {expected}."
        )
    return result


def _hash_graph(graph: Graph) -> str:
    return sha256(repr(graph.compute_fingerprint()).encode()).hexdigest()


def _differentiate(function: Callable[[Any], Any], z: NDArray[Any], direction: Any) -> Any:
    step = DIFFERENCE_STEP * direction
    return (function(z + step) - function(z - step)) / (2 * DIFFERENCE_STEP)


def _warn_wrong_derivative(custom: CustomFormula, name: str, actual: Any, expected: Any) -> None:
    """This is not an error, because a surrogate gradient differs on purpose."""
    is_finite = np.isfinite(expected)
    errors = np.abs(actual - expected)[is_finite]
    if errors.size and errors.max() > DERIVATIVE_TOLERANCE * np.abs(expected[is_finite]).max():
        log.warning(
            "%s.%s is not the derivative of its value: it gives %.4g where finite differences "
            "give %.4g.",
            *(custom, name, *(each[is_finite][errors.argmax()] for each in (actual, expected))),
        )
