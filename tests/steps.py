"""Training steps with seeded random arguments, for comparing one back end with another."""

from typing import NamedTuple

import numpy as np

from ann.backends import open_backend, tree_leaves, tree_map
from ann.core.activations import ACTIVATIONS
from ann.core.augmentation import make_warp
from ann.core.initializers import init_layers
from ann.core.losses import LOSSES
from ann.core.optimizers import OPTIMIZERS
from ann.core.scaling import Scaling
from ann.core.step import (
    Architecture,
    Batch,
    DeviceInputs,
    MemberOptions,
    SharedInputs,
    TrainingStep,
    TrainState,
)

IRREGULAR_WIDTHS = [1, 2, 3, 7, 10, 16, 17, 31, 40, 64, 65, 97, 131]


class StepCase(NamedTuple):
    """The arguments of a scan with one member, all in NumPy."""

    step: object
    state: object
    shared: object
    feed: object

    def run(self, backend):
        """Return the final state and the results, as NumPy arrays."""
        state, shared = tree_map(backend.to_device, (self.state, self.shared))
        scan = backend.scan(self.step, [state])
        [results] = scan.run(shared, [self.feed])
        return tree_map(backend.to_host, (scan.states()[0], results))

    def run_eager(self):
        return self.run(open_backend("cpu", compile=False))


def make_training_case(
    widths,
    batch_size,
    *,
    activation=ACTIVATIONS["relu"],
    loss=LOSSES["classification"]["cross-entropy"],
    optimizer=OPTIMIZERS["adam"],
    precision="float64",
    dropout=0.0,
    density=1.0,
    regression=False,
    scale_by_row=False,
    pixels=False,
    augment_shape=None,
    step_count=3,
    seed=0,
):
    rng = np.random.default_rng(seed)
    row_count = batch_size + 5
    activations = (activation,) * (len(widths) - 2)
    architecture = Architecture(
        tuple(widths), activations, loss, precision, scale_by_row, seed % 5 == 4
    )
    layers = init_layers(np.random.RandomState(seed), widths, activations, "xavier", precision)
    slots = [
        tuple((np.zeros_like(array),) * optimizer.slot_count for array in layer) for layer in layers
    ]

    def to_floats(values):
        return np.asarray(values, precision)

    x = rng.random((row_count, widths[0])) * (rng.random((row_count, widths[0])) < density)
    x = (x * 255).astype(np.uint8) if pixels else to_floats(x)
    factor = rng.uniform(0.5, 1.5, widths[0]) / (255 if pixels else 1)
    y = rng.integers(max(2, widths[-1]), size=(row_count, 1), dtype=np.int32)
    shared = SharedInputs(
        inputs=DeviceInputs(x, Scaling(to_floats(np.zeros(widths[0])), to_floats(factor))),
        y=to_floats(rng.normal(size=(row_count, widths[-1]))) if regression else y,
        momentum=to_floats(0.9),
        beta2=to_floats(0.99),
        epsilon=to_floats(1e-3),  # a smaller one would amplify rounding errors of small gradients
        label_smoothing=to_floats(0.1),
        distortion=to_floats(1.5),
        warp=make_warp(np, augment_shape, precision) if augment_shape else (),
    )
    loss_weights = rng.uniform(0.5, 1.5, (step_count, batch_size, 1)) / batch_size
    loss_weights[-1, batch_size // 2 + 1 :] = 0  # a short last batch
    feed = Batch(
        row_indices=rng.integers(row_count, size=(step_count, batch_size), dtype=np.int32),
        loss_weights=to_floats(loss_weights),
        learning_rate=to_floats(np.linspace(0.02, 0.01, step_count)),
        weight_decay=to_floats(np.full(step_count, 0.01)),
        step_number=to_floats(np.arange(1, step_count + 1)),
        key=rng.integers(2**32, size=step_count, dtype=np.uint32),
    )
    options = MemberOptions(*map(to_floats, (dropout, 30, 0.1, 0.2, 1)))
    step = TrainingStep(architecture, optimizer, dropout > 0, augment_shape)
    return StepCase(step, TrainState(layers, slots, options=options), shared, feed)


def make_random_case(seed, is_elementwise=False):
    """Return a case with a random depth, irregular shapes, and any registered components.

    With `is_elementwise`, AdamW replaces Muon, whose update has matmuls of its own.
    """
    rng = np.random.default_rng(seed)

    def choose(choices):
        choices = list(choices)
        return choices[rng.integers(len(choices))]

    optimizers = OPTIMIZERS | ({"muon": OPTIMIZERS["adamw"]} if is_elementwise else {})
    task = choose(["classification", "classification", "regression"])
    widths = [choose(IRREGULAR_WIDTHS) for _ in range(choose([2, 3, 3, 4]))]
    return make_training_case(
        widths,
        batch_size=choose([1, 2, 5, 6, 13, 20, 32, 67, 150]),
        activation=choose(ACTIVATIONS.values()),
        loss=choose(LOSSES[task].values()),
        optimizer=choose(optimizers.values()),
        precision=choose(["float32", "float64"]),
        dropout=choose([0, 0, 0.3]),
        density=choose([1, 1, 0.5, 0.1]),
        regression=task == "regression",
        scale_by_row=choose([False, False, False, True]),
        pixels=choose([False, True]),
        seed=seed,
    )


def assert_close(actual, expected):
    for actual_array, expected_array in zip(
        tree_leaves(actual), tree_leaves(expected), strict=True
    ):
        assert (actual_array.shape, actual_array.dtype) == (
            expected_array.shape,
            expected_array.dtype,
        )
        tolerance = 2e-4 if actual_array.dtype == np.float32 else 1e-10
        np.testing.assert_allclose(
            actual_array, expected_array, rtol=tolerance, atol=tolerance / 10
        )


def assert_identical(actual, expected):
    for actual_array, expected_array in zip(
        tree_leaves(actual), tree_leaves(expected), strict=True
    ):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)
