"""The public `Network` class: forward and backward passes without a training loop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from array_api_compat import array_namespace, is_array_api_obj

from ann.config.custom_formulas import bind_loss
from ann.config.settings import Settings, parse_options
from ann.core.activations import Activation
from ann.core.arrays import Array, Namespace
from ann.core.custom import CustomActivation, CustomLoss
from ann.core.initializers import init_layers
from ann.core.losses import LOSSES, Loss
from ann.core.network import Layer, forward
from ann.core.scaling import make_identity_scaling
from ann.inference.forward import ForwardSpec
from ann.inference.row_kernel import try_row_kernel
from ann.model.migrations import restore_dataclass
from ann.model.network_gradients import compute_gradients, compute_numpy_gradients
from ann.utils.errors import InputError


class Network:
    """A multilayer perceptron with no preprocessing and no training loop.

    Results are in the array library of `x`: float32 for float32 inputs, and otherwise float64.
    After repeated calls on NumPy arrays, compiled code may run, whose rounding differs.

    Parameters
    ----------
    sizes : sequence of int
        The layer widths, from the inputs to the outputs. At least two.
    activation : str or sequence of str, default="sigmoid"
        As in `ann.train`, for all hidden layers or for each.
    loss : str, default="quadratic"
        For classification, "quadratic" or "binary-cross-entropy" (sigmoid outputs),
        "cross-entropy" (softmax outputs) or "perceptron". For regression, "quadratic",
        "absolute", "huber" or "quantile" (linear outputs). Or a custom loss object.
    task : {"classification", "regression"}, default="classification"
        Selects the output activation, together with `loss`.
    init : {"auto", "xavier", "he", "lecun", "small", "normal"}, default="auto"
        The weight initializer. "auto" chooses by activation.
    seed : int, default=0
        The seed of the initial weights.

    Attributes
    ----------
    weights : list of ndarray of shape (fan_in, fan_out)
        The weights of each layer. They can be edited or replaced.
    biases : list of ndarray of shape (fan_out,)
        The biases of each layer. They can be edited or replaced.

    Raises
    ------
    InputError
        If an argument is invalid, if `loss` does not support `task`, or if "cross-entropy" is
        used with a single output.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str | Activation | Sequence[str | Activation] = "sigmoid",
        *,
        loss: str | Loss = "quadratic",
        task: str = "classification",
        init: str = "auto",
        seed: int = 0,
    ) -> None:
        if len(sizes) < 2 or not all(isinstance(n, int | np.integer) and n > 0 for n in sizes):
            raise InputError(f"sizes must be two or more positive integers, not {sizes!r}.")
        options = {"activation": activation, "loss": loss, "task": task, "init": init, "seed": seed}
        settings = Settings(**parse_options({"hidden": sizes[1:-1], **options}))
        if isinstance(settings.loss, CustomLoss) and settings.task in LOSSES:
            settings = replace(settings, loss=bind_loss(settings.loss, settings.task, sizes[-1]))
        elif settings.loss not in LOSSES.get(settings.task, ()):
            raise InputError(f"loss={loss!r} does not support task={task!r}.")
        if settings.loss == "cross-entropy" and sizes[-1] == 1:
            raise InputError(
                "cross-entropy applies a softmax, which is always 1 for a single output. "
                "Set loss to binary-cross-entropy, or use one output per class."
            )
        self.architecture = settings.build_architecture(int(sizes[0]), int(sizes[-1]))
        widths, activations = self.architecture.widths, self.architecture.activations
        rng = np.random.RandomState(settings.seed)
        layers = init_layers(rng, widths, activations, settings.init, "float64")
        self.weights = [layer.weights for layer in layers]
        self.biases = [layer.biases for layer in layers]

    def forward(self, x: Any) -> Array:
        """Compute the outputs.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_inputs) or (n_inputs,)
            The inputs, in any Array API library.

        Returns
        -------
        outputs : array of shape (n_samples, n_outputs), or (n_outputs,) if `x` is 1-D

        Raises
        ------
        InputError
            If `x` has the wrong shape.
        """
        xp, rows = self._validate_inputs(x)
        results = None
        if xp is np and self._is_compilable():
            key = [self.architecture, *self.weights, *self.biases]
            results = try_row_kernel(self, key, rows, needs_outputs=True)
        outputs = (
            results[1]
            if results
            else self.architecture.loss.output(xp, self._compute_logits(xp, rows))
        )
        return outputs[0, :] if np.ndim(x) == 1 else outputs

    def loss(self, x: Any, targets: Any) -> float:
        """Compute the loss.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_inputs) or (n_inputs,)
            The inputs, in any Array API library.
        targets : array-like of shape (n_samples, n_outputs)
            The expected outputs; one-hot rows for classification. It may be 1-D if there is one
            sample or one output.

        Returns
        -------
        loss : float
            The mean over the samples.

        Raises
        ------
        InputError
            If `x` or `targets` has the wrong shape.
        """
        xp, rows = self._validate_inputs(x)
        logits, targets = self._compute_logits(xp, rows), self._validate_targets(xp, rows, targets)
        return float(xp.mean(self.architecture.loss.value(xp, logits, targets)))

    def gradients(self, x: Any, targets: Any) -> list[Layer]:
        """Compute the gradient of `loss` by backpropagation.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_inputs) or (n_inputs,)
            The inputs, in any Array API library.
        targets : array-like of shape (n_samples, n_outputs)
            The expected outputs; one-hot rows for classification. It may be 1-D if there is one
            sample or one output.

        Returns
        -------
        gradients : list of Layer
            A named tuple `(weights, biases)` for each layer, with the shapes of the parameters.

        Raises
        ------
        InputError
            If `x` or `targets` has the wrong shape.
        """
        xp, rows = self._validate_inputs(x)
        layers, targets = self._cast_layers(xp, rows), self._validate_targets(xp, rows, targets)
        if xp is np and self._is_compilable():
            return compute_numpy_gradients(self.architecture, layers, rows, targets)
        return compute_gradients(xp, self.architecture, layers, rows, targets)

    def _validate_inputs(self, x: Any) -> tuple[Namespace, Array]:
        """Return the array library of `x`, and `x` as a float matrix."""
        x = x if type(x) is np.ndarray or is_array_api_obj(x) else np.asarray(x)
        xp: Namespace = np if type(x) is np.ndarray else array_namespace(x)
        input_count = self.architecture.widths[0]
        if x.ndim not in (1, 2) or x.shape[-1] != input_count or 0 in x.shape:
            raise InputError(f"x has the shape {x.shape}, expected (rows, {input_count}).")
        x = x if x.dtype == xp.float32 or x.dtype == xp.float64 else xp.astype(x, xp.float64)
        return xp, x if x.ndim == 2 else x[None, :]

    def _validate_targets(self, xp: Namespace, rows: Array, targets: Any) -> Array:
        targets = xp.astype(xp.asarray(targets), rows.dtype, copy=False)
        shape = (rows.shape[0], np.shape(self.weights[-1])[1])
        if targets.shape != shape and not (1 in shape and targets.shape == (max(shape),)):
            raise InputError(
                f"targets has the shape {targets.shape}, but the outputs have {shape}. "
                "Pass labels as one-hot rows."
            )
        return xp.reshape(targets, shape)

    def _cast_layers(self, xp: Namespace, rows: Array) -> list[Layer]:
        return [
            Layer(xp.asarray(weights, dtype=rows.dtype), xp.asarray(biases, dtype=rows.dtype))
            for weights, biases in zip(self.weights, self.biases, strict=True)
        ]

    def _compute_logits(self, xp: Namespace, rows: Array) -> Array:
        return forward(xp, self._cast_layers(xp, rows), self.architecture.activations, rows).z[-1]

    def _is_compilable(self) -> bool:
        """Compiled code would miss a later change to the fields of a custom object."""
        formulas = (self.architecture.loss, *self.architecture.activations)
        return {CustomLoss, CustomActivation}.isdisjoint(map(type, formulas))

    def _get_kernel_spec(self, dtype: Any) -> ForwardSpec:
        architecture = replace(self.architecture, precision=dtype.name)
        layers = list(map(Layer, self.weights, self.biases))
        return ForwardSpec(
            architecture, [layers], make_identity_scaling(np, architecture.widths[0])
        )

    def _get_thread_option(self) -> None:
        return None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        restore_dataclass(self.architecture, dict(vars(self.architecture)))

    def __repr__(self) -> str:
        return f"Network({list(self.architecture.widths)})"
