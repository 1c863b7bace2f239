"""Compute the metrics of each epoch. Each rank predicts one shard of the rows."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann.backends import Backend, tree_map
from ann.core.network import Layer
from ann.core.step import DeviceInputs
from ann.inference.batch_predictor import BatchPredictor, get_max_logit_rows
from ann.inference.decisions import predict_class_indices
from ann.inference.forward import average_members
from ann.inference.metrics import MetricAccumulator, compute_mean_loss
from ann.training.distributed.process_group import ProcessGroup
from ann.training.feature_cache import attach_features, attach_statistics
from ann.training.metric_options import SelectionMetric
from ann.training.plan import TrainingPlan
from ann.training.sources.base import DataSource, EncodedRows, Indices
from ann.training.step_runner import copy_rows_to_device
from ann.utils.arrays import sample_indices

type Members = list[list[Layer]]


class PredictionChunk(NamedTuple):
    logits: NDArray[Any]  # (rows, outputs), averaged over the members
    y: NDArray[Any]
    weights: NDArray[Any] | None
    variant_logits: NDArray[Any] | None = None  # (rows, variants, outputs), of the validation split


def get_logit_sample(plan: TrainingPlan, split_name: str) -> EncodedRows:
    """Return the rows of `predict_samples`: the split's sample, thinned for a wide output layer."""
    source = (plan.splits.to_dict() | {"train": plan.train})[split_name]
    sample, max_rows = source.get_sample(), get_max_logit_rows(plan.architecture)
    if sample.row_count <= max_rows:
        return sample
    indices = np.arange(sample.row_count).reshape(_count_folds(plan, split_name), -1)
    columns = sample_indices(indices.shape[1], max(1, max_rows // len(indices)))
    return sample.select(indices[:, columns].ravel())


def _count_folds(plan: TrainingPlan, split_name: str) -> int:
    """With bagging, a validation row is predicted only by the members that did not train on it."""
    folds = plan.train.folds if split_name == "validation" else None
    return 1 if folds is None else len(folds)


class Evaluator:
    """Keeps the sample of each split on the device, and copies other chunks as they are read."""

    def __init__(
        self,
        backend: Backend,
        plan: TrainingPlan,
        train_inputs: DeviceInputs,
        process_group: ProcessGroup,
    ) -> None:
        self._backend, self._plan, self._process_group = backend, plan, process_group
        self._predictor: BatchPredictor | None = None
        self._member_shapes: list[list[tuple[int, ...]]] = []
        self._variant_count = 1  # of the loaded members
        self._sources = plan.splits.to_dict(train_key="train")
        if plan.settings.goal is None:  # only `goal` needs metrics of the training split
            del self._sources["train"]
        # Keyed by the id of a sample's matrix, which the plan keeps alive.
        copies = {id(plan.train.get_sample().matrix): train_inputs}
        self._device_inputs: dict[tuple[str, int], DeviceInputs] = {}
        for name, source in self._sources.items():
            sample, statistics = source.get_sample(), None
            if (key := id(sample.matrix)) not in copies:
                copies[key] = copy_rows_to_device(backend, plan, sample)
            if name == "validation" and plan.fold_statistics:
                statistics = plan.fold_statistics.validation
            copies[key] = attach_features(backend, plan, copies[key])
            self._device_inputs[name, key] = attach_statistics(backend, copies[key], statistics)

    def evaluate_splits(self, members: Members) -> tuple[dict[str, float], list[dict[str, float]]]:
        """Return the metrics for the history, and with `selection` those of each variant."""
        if not self._sources:
            return {}, []
        predictor = self._load_members(members)
        record: dict[str, float] = {}
        variants, settings = VariantErrors(self._plan), self._plan.settings
        for name, source in self._sources.items():
            chunks = self._predict(name, source, predictor)
            if name == "validation" and settings.selection and len(settings.get_variants()) > 1:
                chunks = variants.observe(chunks)
            metrics = self._compute_metrics(name, chunks)
            record |= {f"{name}_{key}": float(value) for key, value in metrics.items()}
        return record, variants.compute_records()

    def predict_samples(self, members: Members) -> dict[str, NDArray[Any]]:
        """Return the logits of each split's `get_logit_sample`."""
        return {name: self.predict_sample(name, members).logits for name in self._sources}

    def predict_sample(self, split_name: str, members: Members) -> PredictionChunk:
        rows = get_logit_sample(self._plan, split_name)
        shard = rows.select(
            self._select_shard(_count_folds(self._plan, split_name), rows.row_count)
        )
        inputs, predictor = self._get_device_inputs(split_name, rows), self._load_members(members)
        return self._predict_shard(predictor, inputs, shard, split_name)

    def iter_predictions(self, split_name: str, members: Members) -> Iterator[PredictionChunk]:
        """Yield the predictions for all rows of a split."""
        return self._predict(split_name, self._sources[split_name], self._load_members(members))

    def _predict(
        self, split_name: str, source: DataSource, predictor: BatchPredictor
    ) -> Iterator[PredictionChunk]:
        fold_count = _count_folds(self._plan, split_name)
        max_rows = get_max_logit_rows(self._plan.architecture)
        with closing(source.iter_chunks(partial(self._select_shard, fold_count))) as chunks:
            for rows in chunks:
                row_count = rows.row_count if rows else 0  # there may be more ranks than rows
                inputs = self._get_device_inputs(split_name, rows) if rows else None
                row_counts = self._process_group.all_gather(row_count)
                part_count = min(
                    math.ceil(sum(row_counts) / max_rows), max(row_counts) // fold_count
                )
                if part_count == 1:
                    yield self._predict_shard(predictor, inputs, rows, split_name)
                    continue
                by_fold = np.arange(row_count).reshape(fold_count, -1)
                for indices in np.array_split(by_fold, part_count, axis=1):
                    part = rows and rows.select(indices.ravel())
                    yield self._predict_shard(predictor, inputs, part, split_name)

    def _predict_shard(
        self,
        predictor: BatchPredictor,
        inputs: DeviceInputs | None,
        rows: EncodedRows | None,
        split_name: str,
    ) -> PredictionChunk:
        """Predict this rank's `rows`, and return the predictions of all ranks."""
        local_chunks, fold_count = [], _count_folds(self._plan, split_name)
        if inputs and rows and rows.row_count:
            if split_name == "validation":
                by_variant = predictor.run_variants(
                    inputs, rows.row_indices, fold_count, self._variant_count
                )
                logits = average_members(list(by_variant.swapaxes(0, 1)))
            else:
                logits, by_variant = predictor.run(inputs, rows.row_indices), None
            local_chunks.append(PredictionChunk(logits, rows.y, rows.weights, by_variant))
        return _merge_shards(self._process_group.all_gather_lists(local_chunks), fold_count)

    def _select_shard(self, fold_count: int, row_count: int) -> Indices:
        indices = np.arange(row_count).reshape(fold_count, -1)
        return indices[:, self._process_group.get_shard(indices.shape[1])].ravel()

    def _get_device_inputs(self, split_name: str, rows: EncodedRows) -> DeviceInputs:
        cached = self._device_inputs.get((split_name, id(rows.matrix)))
        return cached or copy_rows_to_device(self._backend, self._plan, rows)

    def _compute_metrics(
        self, split_name: str, chunks: Iterator[PredictionChunk]
    ) -> dict[str, float]:
        settings, loss = self._plan.settings, self._plan.architecture.loss
        threshold = settings.threshold if split_name == "train" else None
        accumulator = MetricAccumulator(self._plan.target_encoder, loss, threshold)
        weighted_sums: dict[str, float] = {}
        total_weight = 0.0
        selection = SelectionMetric(settings, self._plan.target_encoder, loss)
        for chunk in chunks:
            accumulator.add(chunk.logits, chunk.y)
            weight = len(chunk.y) if chunk.weights is None else chunk.weights.sum()
            if split_name == "validation" and weight:
                total_weight += weight
                selection.add(*chunk[:3])
                for key, mean in self._compute_validation_means(chunk).items():
                    weighted_sums[key] = weighted_sums.get(key, 0.0) + weight * mean
        metrics = accumulator.compute_metrics()
        if threshold is not None:
            metrics["accuracy"] = metrics["threshold_accuracy"]
        record = {key: metrics[key] for key in ("accuracy", "rmse", "r2") if key in metrics}
        means = {key: value / total_weight for key, value in weighted_sums.items()}
        return record | means | selection.compute_record()

    def _compute_validation_means(self, chunk: PredictionChunk) -> dict[str, float]:
        """Return the metrics that use the row weights, which `MetricAccumulator` ignores."""
        settings, loss = self._plan.settings, self._plan.architecture.loss
        logits, y, weights, _ = chunk
        means = {"loss": compute_mean_loss(loss, logits, y, settings.label_smoothing, weights)}
        if weights is not None and settings.task == "classification":
            means["accuracy"] = weights @ (predict_class_indices(logits) == y[:, 0]) / weights.sum()
        return means

    def _load_members(self, members: Members) -> BatchPredictor:
        settings = self._plan.settings  # selection keeps as many members of each variant
        self._variant_count = len(members) * len(settings.get_variants()) // settings.ensemble
        members = tree_map(self._backend.to_device, members)
        shapes = [[layer.weights.shape for layer in layers] for layers in members]
        if self._predictor is None or shapes != self._member_shapes:
            self._member_shapes = shapes
            self._predictor = BatchPredictor(self._backend, self._plan.architecture, members)
        else:
            self._predictor.set_members(members)
        return self._predictor


class VariantErrors:
    """Accumulates the validation loss, and the option `metric`, of each variant."""

    def __init__(self, plan: TrainingPlan) -> None:
        self._plan, self._total_weight = plan, 0.0
        self._loss_sums: defaultdict[int, float] = defaultdict(float)
        self._metrics: defaultdict[int, SelectionMetric] = defaultdict(
            partial(SelectionMetric, plan.settings, plan.target_encoder, plan.architecture.loss)
        )

    def observe(self, chunks: Iterator[PredictionChunk]) -> Iterator[PredictionChunk]:
        """Yield `chunks` unchanged."""
        loss, smoothing = self._plan.architecture.loss, self._plan.settings.label_smoothing
        for chunk in chunks:
            _, y, weights, variant_logits = chunk
            assert variant_logits is not None
            self._total_weight += (weight := len(y) if weights is None else float(weights.sum()))
            for index, logits in enumerate(variant_logits.swapaxes(0, 1) if weight else ()):
                self._loss_sums[index] += weight * compute_mean_loss(
                    loss, logits, y, smoothing, weights
                )
                self._metrics[index].add(logits, y, weights)
            yield chunk

    def compute_records(self) -> list[dict[str, float]]:
        records = (
            {"loss": total / self._total_weight} | self._metrics[index].compute_record()
            for index, total in self._loss_sums.items()
        )
        return [
            {f"validation_{key}": float(value) for key, value in each.items()} for each in records
        ]


def _merge_shards(shards: list[PredictionChunk], fold_count: int) -> PredictionChunk:
    """Restore the order of the rows from each rank's slice of every fold."""
    if len(shards) == 1:
        return shards[0]

    def merge_arrays(arrays: tuple[Any, ...]) -> Any:
        if arrays[0] is None:
            return None
        row_shape = arrays[0].shape[1:]
        by_fold = [array.reshape(fold_count, -1, *row_shape) for array in arrays]
        return np.concatenate(by_fold, axis=1).reshape(-1, *row_shape)

    return PredictionChunk(*map(merge_arrays, zip(*shards, strict=True)))
