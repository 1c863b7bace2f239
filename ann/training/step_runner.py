"""Copy the shared inputs of the training step to the device, and run steps on them."""

from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.backends import Backend, LookaheadScan, Scan, SparseBatches, Tree, tree_map
from ann.core.augmentation import make_warp
from ann.core.step import Batch, DeviceInputs, SharedInputs
from ann.inference.batch_predictor import copy_inputs_to_device, make_sparse_feeds
from ann.training.feature_cache import attach_features, attach_statistics
from ann.training.plan import TrainingPlan
from ann.training.sources.base import EncodedRows
from ann.utils.arrays import is_sparse

SCALAR_SETTINGS = ("momentum", "beta2", "epsilon", "label_smoothing", "distortion", "jitter")


def copy_rows_to_device(backend: Backend, plan: TrainingPlan, rows: EncodedRows) -> DeviceInputs:
    return copy_inputs_to_device(backend, rows.matrix, plan.scaling, plan.settings.dtype)


class StepRunner:
    def __init__(self, backend: Backend, plan: TrainingPlan, batch_size: int) -> None:
        self._backend, self._plan = backend, plan
        settings, image_shape = plan.settings, plan.step.augment_shape
        sample = plan.batch_source.get_sample()
        self.inputs = inputs = copy_rows_to_device(backend, plan, sample)
        if not plan.train.is_streamed:
            statistics = plan.fold_statistics and plan.fold_statistics.training
            self.inputs = attach_features(backend, plan, inputs)
            inputs = attach_statistics(backend, self.inputs, statistics)
        self._sparse = None
        if is_sparse(inputs.x):
            self._sparse = SparseBatches(inputs.x, batch_size, settings.dtype)

        dtype = settings.dtype
        scalars = {name: np.asarray(getattr(settings, name), dtype) for name in SCALAR_SETTINGS}
        if settings.first_layer_rate != 1:
            scalars["first_layer_rate"] = np.asarray(settings.first_layer_rate, dtype)
        warp_dtype = dtype if plan.scaling.grid else inputs.scaling.centre.dtype
        warp = make_warp(np, image_shape, warp_dtype) if image_shape else ()
        shared = SharedInputs((), self._scatter_targets(sample), warp=warp, **scalars)
        shared = tree_map(backend.to_device, shared)
        self.shared: SharedInputs = shared if self._sparse else shared._replace(inputs=inputs)

    def set_window(self, rows: EncodedRows) -> None:
        """Make later steps index into `rows`."""
        y = self._backend.to_device(self._scatter_targets(rows))
        inputs = copy_rows_to_device(self._backend, self._plan, rows)
        self.shared = self.shared._replace(inputs=inputs, y=y)

    def run(
        self, scan: Scan, feeds: list[Batch], next_feeds: list[Batch] | None = None
    ) -> list[Tree]:
        """Call `scan.run` on dense or sparse inputs. A GPU may then start on `next_feeds`."""
        if not self._sparse:
            if next_feeds and isinstance(scan, LookaheadScan):
                return scan.run_with_lookahead(self.shared, feeds, next_feeds)
            return scan.run(self.shared, feeds)
        xp, chunk_results = self._backend.xp, []
        max_steps = max(1, self._sparse.get_max_steps() // len(feeds))
        for start in range(0, len(feeds[0].row_indices), max_steps):
            chunk = tree_map(itemgetter(slice(start, start + max_steps)), feeds)
            row_indices = np.stack(
                [np.where(feed.loss_weights[..., 0], feed.row_indices, -1) for feed in chunk]
            )
            pairs = zip(chunk, make_sparse_feeds(self._sparse, row_indices), strict=True)
            chunk_results.append(
                scan.run(self.shared, [feed._replace(sparse=x) for feed, x in pairs])
            )
        results: list[Tree] = tree_map(lambda *arrays: xp.concat(arrays), *chunk_results)
        return results

    def _scatter_targets(self, rows: EncodedRows) -> NDArray[Any]:
        """Return one target per row of `rows.matrix`, with zeros outside `rows.row_indices`."""
        dtype = rows.y.dtype if rows.y.dtype.kind == "i" else self._plan.settings.dtype
        y = np.zeros((rows.matrix.values.shape[0], rows.y.shape[1]), dtype)
        y[rows.row_indices] = rows.y
        return y
