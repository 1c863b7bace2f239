"""Small networks, one per fold, that predict the logarithm of the size of a residual.

They train in NumPy for a few hundred steps, which takes less time than compiling a step would.
The folds are a leading axis of every array, so that they share the overhead of each call.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.core.optimizers import Adam, Hyperparameters, OptimizerSlots

FOLD_COUNT = 4
HIDDEN_UNITS = 24
BATCH_SIZE = 96
STEP_COUNT = 250
STEPS_PER_EVALUATION = 25
LEARNING_RATE = 0.07
L1_PENALTY = 0.05
MAX_RELATIVE_SIZE = 8  # bounds the gradient of an outlier
MAX_LOG_SCALE = 7


class NoiseNetworks(NamedTuple):
    first_weights: NDArray[Any]  # (folds, inputs + 1, hidden units); the last row is the biases
    second_weights: NDArray[Any]  # (folds, hidden units, targets)
    biases: NDArray[Any]  # (folds, 1, targets)


def predict_log_scales(networks: NoiseNetworks, x: NDArray[Any]) -> NDArray[Any]:
    """(rows, inputs) or (folds, rows, inputs) -> (folds, rows, targets)."""
    return _run_networks(networks, _append_ones(x))[1]


def fit_noise_networks(
    x: NDArray[Any], sizes: NDArray[Any], rng: np.random.Generator
) -> NoiseNetworks:
    """Maximize the Laplace likelihood of `sizes`, and keep the step with the best held-out one.

    `x` is (folds, rows, inputs), and `sizes` is (folds, rows, targets) with a mean near 1.
    Network `k` does not train on fold `k`.
    """
    fold_count, fold_size, input_count = x.shape
    x, sizes = _append_ones(x), sizes.astype(np.float32)
    shapes = [(input_count + 1, HIDDEN_UNITS), (HIDDEN_UNITS, sizes.shape[2]), (1, sizes.shape[2])]
    offsets = np.cumsum([fold_count * rows * columns for rows, columns in shapes])

    def view_networks(flat: NDArray[Any]) -> NoiseNetworks:
        arrays = zip(np.split(flat, offsets[:-1]), shapes, strict=True)
        return NoiseNetworks(*(array.reshape(fold_count, *shape) for array, shape in arrays))

    parameters, gradient, penalty = np.zeros((3, offsets[-1]), np.float32)
    slots: OptimizerSlots = (np.zeros_like(parameters),) * Adam.slot_count
    networks, gradients = view_networks(parameters), view_networks(gradient)
    networks.first_weights[:] = rng.normal(0, input_count**-0.5, networks.first_weights.shape)
    networks.first_weights[:, -1] = rng.normal(0, 1, (fold_count, HIDDEN_UNITS))
    view_networks(penalty).first_weights[:, :-1] = L1_PENALTY / np.sqrt(fold_count * fold_size)
    train_count = (fold_count - 1) * fold_size
    batches = rng.integers(train_count, size=(STEP_COUNT, fold_count, BATCH_SIZE))
    batches += fold_size * np.arange(1, fold_count + 1)[:, None]  # start after the held-out fold
    batches %= fold_count * fold_size
    flat_x, flat_sizes = x.reshape(-1, input_count + 1), sizes.reshape(-1, sizes.shape[2])

    best_loss, best = _compute_loss(networks, x, sizes), parameters.copy()
    for step, indices in enumerate(batches, 1):
        _compute_gradients(
            networks, flat_x.take(indices, 0), flat_sizes.take(indices, 0), gradients
        )
        gradient += penalty * np.sign(parameters)
        learning_rate = LEARNING_RATE * min(1, 2 * (1 - step / STEP_COUNT))
        scalars = np.array([learning_rate, step, 0.9, 0.98, 1e-6, 0], np.float32)
        parameters[:], slots = Adam().update(
            np, parameters, gradient, slots, Hyperparameters(*scalars)
        )
        if (
            step % STEPS_PER_EVALUATION == 0
            and (loss := _compute_loss(networks, x, sizes)) < best_loss
        ):
            best_loss, best = loss, parameters.copy()
    return view_networks(best)


def _append_ones(x: NDArray[Any]) -> NDArray[np.float32]:
    return np.concatenate([x, np.ones((*x.shape[:-1], 1))], axis=-1, dtype=np.float32)


def _run_networks(networks: NoiseNetworks, x: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    hidden = np.tanh(x @ networks.first_weights)
    log_scales = hidden @ networks.second_weights + networks.biases
    return hidden, np.minimum(np.maximum(log_scales, -MAX_LOG_SCALE), MAX_LOG_SCALE)


def _compute_loss(networks: NoiseNetworks, x: NDArray[Any], sizes: NDArray[Any]) -> float:
    log_scales = _run_networks(networks, x)[1]
    relative = sizes * np.exp(-log_scales)
    bounded = np.minimum(relative, MAX_RELATIVE_SIZE)
    excess = MAX_RELATIVE_SIZE * np.log(np.maximum(relative / MAX_RELATIVE_SIZE, 1))
    return float(np.mean(log_scales + bounded + excess))


def _compute_gradients(
    networks: NoiseNetworks, x: NDArray[Any], sizes: NDArray[Any], out: NoiseNetworks
) -> None:
    hidden, log_scales = _run_networks(networks, x)
    delta = (1 - np.minimum(sizes * np.exp(-log_scales), MAX_RELATIVE_SIZE)) / BATCH_SIZE
    np.sum(delta, axis=1, keepdims=True, out=out.biases)
    np.matmul(hidden.mT, delta, out=out.second_weights)
    delta = (delta @ networks.second_weights.mT) * (1 - hidden * hidden)
    np.matmul(x.mT, delta, out=out.first_weights)
