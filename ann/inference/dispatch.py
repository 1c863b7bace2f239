"""Choose between the row kernel, the compiled batch step and eager code."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ann.backends import JobSize, open_backend, tree_map
from ann.config.settings import Settings
from ann.core.step import Architecture
from ann.inference.batch_predictor import (
    BATCH_ROWS,
    MAX_RESULTS_PER_CALL,
    BatchPredictor,
    copy_inputs_to_device,
    resolve_device,
)
from ann.inference.feature_cache import iter_embedded_chunks
from ann.inference.forward import ForwardSpec, preserves_sparsity
from ann.inference.row_kernel import try_row_kernel
from ann.preprocessing.inputs import FeatureMatrix
from ann.utils.arrays import concatenate_chunks, is_sparse

# Eager code executes about this many FLOPs in the time that compilation takes. An architecture is
# compiled once its cumulative FLOPs, over all calls, reach this value.
MIN_FLOPS_TO_COMPILE = 5e9
EAGER_FLOPS_PER_UNIT = 100  # cost of the eager elementwise passes over one activation
MIN_ROWS_TO_COMPILE = 200  # fewer rows do not amortize packing the weights

_cumulative_flops: Counter[Architecture] = Counter()


class Predictable(Protocol):
    """What `predict_chunks` needs of a model or an estimator."""

    def _get_kernel_key(self, device: str, is_encoded: bool) -> list[Any] | None:
        """Return the objects that a row kernel reads, or None if it must not take these rows.

        `is_encoded` is false for the caller's `x`, and true for a result of `_iter_matrices`.
        """

    def _get_kernel_spec(self, dtype: Any) -> ForwardSpec:
        """Return the forward pass for rows of `dtype`, over the original weight arrays."""

    def _get_thread_option(self) -> int | None:
        """Return the option `threads`."""

    def _iter_matrices(self, x: Any) -> Iterator[FeatureMatrix]:
        """Load, validate and encode `x`, chunk by chunk."""

    def _predict_matrix(self, matrix: FeatureMatrix, device: str) -> NDArray[Any]:
        """Return the logits from `predict_logits`."""


def predict_chunks(
    model: Predictable, x: Any, device: str, needs_outputs: bool = False
) -> Iterable[list[NDArray[Any]]]:
    """Return `[logits]` for each chunk of `x`. The row kernel appends the outputs, if needed."""
    # Tried first, because loading and validating `x` costs far more than one row's arithmetic.
    if (key := model._get_kernel_key(device, False)) and (
        results := try_row_kernel(model, key, x, needs_outputs)
    ):
        return (results,)
    return _predict_matrices(model, x, device, needs_outputs)


def _predict_matrices(
    model: Predictable, x: Any, device: str, needs_outputs: bool
) -> Iterator[list[NDArray[Any]]]:
    for matrix in model._iter_matrices(x):
        key = model._get_kernel_key(device, True)
        results = try_row_kernel(model, key, matrix.values, needs_outputs) if key else None
        yield results or [model._predict_matrix(matrix, device)]


def predict_logits(
    spec: ForwardSpec, matrix: FeatureMatrix, indices: NDArray[Any], settings: Settings
) -> NDArray[Any]:
    """Return the mean logits of the rows at `indices`, compiling large jobs: (rows, outputs)."""
    architecture, members, scaling, _ = spec
    active = architecture.exclude_unused_rows(scaling)
    flops = 2 * len(indices) * active.parameter_count * len(members)
    unit_count = len(indices) * len(members) * sum(active.widths)
    _cumulative_flops[architecture] += flops + EAGER_FLOPS_PER_UNIT * unit_count
    is_amortized = _cumulative_flops[architecture] >= MIN_FLOPS_TO_COMPILE
    backend = open_backend(
        resolve_device(matrix, settings.device),
        compile=settings.compile and is_amortized and len(indices) >= MIN_ROWS_TO_COMPILE,
        threads=settings.threads,
        job=JobSize(flops, len(indices) // BATCH_ROWS, len(indices) * matrix.row_bytes),
    )
    predictor = BatchPredictor(backend, architecture, tree_map(backend.to_device, members))
    chunks: Iterable[tuple[FeatureMatrix, NDArray[Any]]] = [(matrix, indices)]
    if is_sparse(matrix.values) and not preserves_sparsity(architecture, scaling):
        chunks = _iter_dense_chunks(matrix, indices)
    logits: list[NDArray[Any]] = []
    for chunk, chunk_indices in chunks:
        inputs = copy_inputs_to_device(backend, chunk, scaling, architecture.precision)
        embedded = iter_embedded_chunks(backend, architecture, inputs, chunk_indices, len(members))
        logits += starmap(predictor.run, embedded)
        del inputs  # free this chunk before the next is copied
    return concatenate_chunks(logits)


def _iter_dense_chunks(
    matrix: FeatureMatrix, indices: NDArray[Any]
) -> Iterator[tuple[FeatureMatrix, NDArray[Any]]]:
    max_rows = max(1, MAX_RESULTS_PER_CALL // matrix.values.shape[1])
    for start in range(0, len(indices), max_rows):
        dense = matrix.values[indices[start : start + max_rows]].toarray()
        yield FeatureMatrix(dense, matrix.scale), np.arange(len(dense))
