"""Attach the cached features and the out-of-fold target statistics to in-memory rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.backends import Backend, open_backend
from ann.core.step import DeviceInputs
from ann.inference.feature_cache import count_cached_features, iter_features
from ann.training.plan import TrainingPlan

MAX_CACHE_BYTES = 384 * 2**20  # of one matrix; larger data is embedded in each step
MIN_VALUES_TO_COMPILE = 2**22  # NumPy computes fewer in the time that compilation takes


def attach_features(backend: Backend, plan: TrainingPlan, inputs: DeviceInputs) -> DeviceInputs:
    """Return `inputs` with the features of all its rows, if they are worth their memory."""
    if not isinstance(inputs.features, tuple) or plan.step.augment_shape or plan.step.jitter_shape:
        return inputs
    shape = inputs.x.shape[0], count_cached_features(backend, inputs)
    value_count, dtype = shape[0] * shape[1], np.dtype(plan.settings.dtype)
    if not 0 < value_count * dtype.itemsize <= MAX_CACHE_BYTES:
        return inputs
    if value_count < MIN_VALUES_TO_COMPILE:
        backend = open_backend("cpu", compile=False, threads=1)
    features = np.empty(shape, dtype)
    for indices, chunk in iter_features(backend, plan.architecture, inputs, np.arange(shape[0])):
        features[indices] = chunk
    return inputs._replace(features=features)


def attach_statistics(
    backend: Backend, inputs: DeviceInputs, statistics: NDArray[Any] | None
) -> DeviceInputs:
    """`statistics` is (versions, rows, statistics), and each version gets its own rows."""
    if statistics is None:
        return inputs
    flat = statistics.reshape(-1, statistics.shape[2])
    return inputs._replace(statistics=backend.to_device(flat))
