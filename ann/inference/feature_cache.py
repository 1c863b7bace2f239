"""Embed rows once, for all members and epochs. On a CPU, that costs as much as a small network."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.backends import Backend, Scan
from ann.core.step import Architecture, DeviceInputs, FeatureStep
from ann.utils.arrays import is_sparse

BATCH_ROWS = 120
VALUES_PER_CALL = 2**21


def count_cached_features(backend: Backend, inputs: DeviceInputs) -> int:
    """Return the width of `inputs.features`, or 0 if computing them ahead gains nothing."""
    embedding = inputs.scaling.embedding
    if not embedding or backend.device != "cpu" or is_sparse(inputs.x):
        return 0
    return len((embedding.lookup.dense if embedding.lookup else embedding).column)


def iter_features(
    backend: Backend, architecture: Architecture, inputs: DeviceInputs, indices: NDArray[Any]
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Yield consecutive chunks of `indices`, each with the features of those rows."""
    scan: Scan = backend.scan(FeatureStep(architecture), [np.zeros(1, architecture.precision)])
    batch_size = BATCH_ROWS if scan.compiled else min(BATCH_ROWS, len(indices))
    step_count = max(1, VALUES_PER_CALL // (batch_size * count_cached_features(backend, inputs)))
    for start in range(0, len(indices), step_count * batch_size):
        chunk = indices[start : start + step_count * batch_size]
        feed = np.pad(chunk, (0, -len(chunk) % batch_size)).astype(np.int32)
        with np.errstate(all="ignore"):  # as in compiled code
            [features] = scan.run(inputs, [feed.reshape(-1, batch_size)])
        yield chunk, features.reshape(len(feed), -1)[: len(chunk)]


def iter_embedded_chunks(
    backend: Backend,
    architecture: Architecture,
    inputs: DeviceInputs,
    indices: NDArray[Any],
    member_count: int,
) -> Iterator[tuple[DeviceInputs, NDArray[Any]]]:
    """Yield the arguments of `BatchPredictor.run`, with features that the members share."""
    if member_count == 1 or not (len(indices) and count_cached_features(backend, inputs)):
        yield inputs, indices
        return
    for chunk, features in iter_features(backend, architecture, inputs, indices):
        yield inputs._replace(x=inputs.x[chunk], features=features), np.arange(len(chunk))
