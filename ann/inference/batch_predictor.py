"""Run the forward pass in batches, on any back end."""

from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array
from numpy.typing import NDArray

from ann.backends import Backend, SparseBatches, Tree, open_scan, tree_map
from ann.core.network import Layer
from ann.core.scaling import Scaling
from ann.core.step import Architecture, DeviceInputs, PredictionStep
from ann.inference.forward import average_members, scale_sparse_rows
from ann.preprocessing.inputs import FeatureMatrix
from ann.utils.arrays import concatenate_chunks, is_sparse

BATCH_ROWS = 240  # fixed, so that one compiled step serves any number of rows
MAX_RESULTS_PER_CALL = 2**22
MAX_LOGIT_COUNT = 2**21  # computing a loss takes several temporary arrays of this size


def get_max_logit_rows(architecture: Architecture) -> int:
    """Return how many rows' logits to hold at once, so that no array is (all rows, classes)."""
    return max(1, MAX_LOGIT_COUNT // architecture.widths[-1])


def copy_inputs_to_device(
    backend: Backend, matrix: FeatureMatrix, scaling: Scaling, precision: str
) -> DeviceInputs:
    """Copy the unscaled rows to the device, where the step scales each batch.

    Sparse rows are scaled here, and stay on the host.
    """
    # Scale float64 inputs in float64, to keep the precision of a large mean with a small range.
    dtype = np.result_type(matrix.values.dtype, precision)
    centre, factor = scaling.centre / matrix.scale, scaling.factor * matrix.scale
    raw_scaling = scaling._replace(centre=centre.astype(dtype), factor=factor.astype(dtype))
    if statistics := scaling.statistics:
        raw_scaling = raw_scaling._replace(
            statistics=statistics._replace(scale=statistics.scale * matrix.scale)
        )
    if is_sparse(matrix.values):
        return DeviceInputs(scale_sparse_rows(matrix, scaling, precision), raw_scaling)
    return DeviceInputs(backend.to_device(matrix.values), tree_map(backend.to_device, raw_scaling))


class BatchPredictor:
    """Compute ensemble logits. `members` holds the layers as back-end arrays."""

    def __init__(
        self, backend: Backend, architecture: Architecture, members: Sequence[list[Layer]]
    ) -> None:
        self._backend = backend
        self._output_count = architecture.widths[-1]
        self._member_count = len(members)
        self._scan = open_scan(backend, PredictionStep(architecture), members)

    def set_members(self, members: Sequence[list[Layer]]) -> None:
        self._scan.set_states(members)

    def run(self, inputs: DeviceInputs, indices: NDArray[Any], fold_count: int = 1) -> NDArray[Any]:
        """Return the logits of the rows at `indices`, averaged over the members: (rows, outputs).

        Rows and members are split into `fold_count` contiguous groups, and each group of members
        predicts only its own rows.
        """
        return self.run_variants(inputs, indices, fold_count, 1)[:, 0]

    def run_variants(
        self, inputs: DeviceInputs, indices: NDArray[Any], fold_count: int, variant_count: int
    ) -> NDArray[Any]:
        """As `run`, with a mean of every `variant_count`-th member: (rows, variants, outputs)."""
        fold_indices = indices.astype(np.int32, copy=False).reshape(fold_count, -1)
        fold_size, row_count = self._member_count // fold_count, fold_indices.shape[1]
        shape = (fold_count, fold_size, row_count)
        member_indices = np.broadcast_to(fold_indices[:, None], shape).reshape(-1, row_count)
        folds: list[list[NDArray[Any]]] = [[] for _ in range(fold_count)]
        for logits in self._iter_logits(inputs, member_indices):
            # Average after each call, so that memory does not grow with the member count.
            for index, chunks in enumerate(folds):
                members = logits[index * fold_size : (index + 1) * fold_size]
                means = [average_members(members[v::variant_count]) for v in range(variant_count)]
                chunks.append(np.stack(means, axis=1) if variant_count > 1 else means[0][:, None])
        return concatenate_chunks([concatenate_chunks(chunks)[:row_count] for chunks in folds])

    def _iter_logits(
        self, inputs: DeviceInputs, indices: NDArray[Any]
    ) -> Iterator[list[NDArray[Any]]]:
        """Yield each member's padded logits for each call. `indices` is (members, rows)."""
        batch_size = BATCH_ROWS if self._scan.compiled else min(indices.shape[1], 4 * BATCH_ROWS)
        for shared, feeds in self._iter_calls(inputs, indices, batch_size):
            results = map(self._backend.to_host, self._scan.run(shared, feeds))
            yield [logits.reshape(-1, self._output_count) for logits in results]

    def _iter_calls(
        self, inputs: DeviceInputs, indices: NDArray[Any], batch_size: int
    ) -> Iterator[tuple[Tree, list[Tree]]]:
        """Yield the `shared` and `feeds` arguments of each scan call."""
        results_per_step = batch_size * self._output_count * self._member_count
        step_count = max(1, MAX_RESULTS_PER_CALL // results_per_step)
        sparse = is_sparse(inputs.x) and SparseBatches(inputs.x, batch_size, inputs.x.dtype, False)
        step_count = min(step_count, sparse.get_max_steps()) if sparse else step_count
        for start in range(0, indices.shape[1], step_count * batch_size):
            batches = indices[:, start : start + step_count * batch_size]
            shape = (self._member_count, -batches.shape[1] % batch_size)
            padding = np.full(shape, -1 if sparse else 0, np.int32)
            batches = np.hstack([batches, padding]).reshape(self._member_count, -1, batch_size)
            yield ((), make_sparse_feeds(sparse, batches)) if sparse else (inputs, list(batches))


def make_sparse_feeds(sparse: SparseBatches, indices: NDArray[Any]) -> list[Tree]:
    """Return one feed per member, all of equal capacity. `indices` is (members, steps, batch)."""
    feed, step_count = sparse.make_feed(np.concatenate(indices)), indices.shape[1]
    shards = (slice(index * step_count, (index + 1) * step_count) for index in range(len(indices)))
    return [tree_map(itemgetter(shard), feed) for shard in shards]


def resolve_device(matrix: FeatureMatrix, requested: str) -> str:
    """Resolve "auto" to the GPU that holds `matrix`, if any."""
    on_gpu = requested == "auto" and is_cupy_array(matrix.values)
    return f"cuda:{matrix.values.device.id}" if on_gpu else requested
