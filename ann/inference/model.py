"""A trained model that operates on encoded rows, and its predictions on labelled rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.core.network import ForwardCache, Layer, forward
from ann.core.scaling import Scaling
from ann.core.step import Architecture, transform_inputs
from ann.data.dataset import Samples, get_string_labels, iter_named_chunks
from ann.data.schema import InputSchema
from ann.inference import metrics
from ann.inference.background import Background
from ann.inference.batch_predictor import get_max_logit_rows
from ann.inference.decisions import (
    DecisionThreshold,
    apply_threshold,
    compute_scores,
    decide_labels,
    normalize_outputs,
    predict_likeliest_labels,
)
from ann.inference.dispatch import predict_logits
from ann.inference.forward import ForwardSpec, preserves_sparsity, scale_sparse_rows
from ann.inference.intervals import IntervalCalibration
from ann.inference.parameter_list import ParameterList
from ann.inference.robust_metrics import RobustAccumulator
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.preprocessing.targets import LabelEncoder, TargetEncoder, TargetScaler
from ann.utils.arrays import is_sparse, to_numpy, use_array_device
from ann.utils.errors import InputError


@dataclass(eq=False, repr=False)
class InferenceModel:
    """The trained parameters and encoders, with the operations on encoded rows."""

    settings: Settings
    input_encoder: InputEncoder
    scaling: Scaling
    members: list[list[Layer]]  # the layers of each ensemble member
    target_encoder: TargetEncoder
    metrics: dict[str, Any] = field(default_factory=dict)  # as in metrics.json
    background: Background | None = None
    interval_calibration: IntervalCalibration | None = None

    @property
    def weights(self) -> list[NDArray[Any]]:
        """The weight matrix of each layer, of shape (fan_in, fan_out).

        In-place edits and item assignment change the model. For an ensemble, these are read-only
        views of the first member: edit `members[m][layer].weights` instead.
        """
        return ParameterList((layer.weights for layer in self.members[0]), len(self.members))

    @property
    def biases(self) -> list[NDArray[Any]]:
        """The bias vector of each layer, of shape (fan_out,). See `weights` for edits."""
        return ParameterList((layer.biases for layer in self.members[0]), len(self.members))

    @property
    def history(self) -> list[dict[str, Any]]:
        """One dict per epoch, with its loss, learning rate, duration and metrics."""
        history: list[dict[str, Any]] = self.metrics.get("history", [])
        return history

    @property
    def maybe_seen(self) -> list[str]:
        """The splits, of "validation" and "test", that the `start` model may have trained on."""
        split_names: list[str] = self.metrics.get("draw", {}).get("maybe_seen", [])
        return split_names

    @property
    def classes(self) -> NDArray[Any] | None:
        """The labels, of shape (n_classes,), in `predict_proba` order. None for regression."""
        encoder = self.target_encoder
        return None if isinstance(encoder, TargetScaler) else encoder.classes

    @property
    def decision_threshold(self) -> DecisionThreshold | None:
        """The probability from which `predict` returns `classes[1]`, or a label of multilabel.

        A tuned multilabel model has a list, with one per label. None means the likeliest class.
        """
        threshold = self.metrics.get("decision_threshold", self.settings.decision_threshold)
        return None if isinstance(threshold, str) else threshold  # a checkpoint is not tuned yet

    @property
    def expected(self) -> InputSchema:
        """The schema to pass to `load_data`, so that it reads a file like the training data."""
        schema = self.get_input_schema()
        classes = self.classes if isinstance(self.target_encoder, LabelEncoder) else None
        labels = get_string_labels(classes)
        return replace(schema, labels=labels, has_string_labels=bool(labels))

    @property
    def architecture(self) -> Architecture:
        layers = self.members[0]
        return self.settings.build_architecture(len(layers[0].weights), len(layers[-1].biases))

    def get_input_schema(self) -> InputSchema:
        """Return the schema of unlabelled data."""
        schema = self.input_encoder.expected
        is_guided = self.input_encoder.guides_segmentation
        return replace(schema, classify=self.classify_rows) if is_guided else schema

    def classify_rows(self, x: Any) -> NDArray[Any]:
        """Return the class probabilities of unencoded rows, computed on the CPU."""
        logits = self.compute_logits(self.input_encoder.encode(x), device="cpu")
        return compute_scores(self.architecture.loss, logits, is_multilabel=False)

    def get_forward_spec(self) -> ForwardSpec:
        input_scale = self.input_encoder.input_scale
        return ForwardSpec(self.architecture, self.members, self.scaling, input_scale)

    def iter_encoded_chunks(
        self, samples: Samples, name: str
    ) -> Iterator[tuple[Samples, FeatureMatrix]]:
        """Yield each chunk with its encoded inputs. `name` identifies the data in errors."""
        for chunk_name, chunk in iter_named_chunks(samples, name):
            yield chunk, self.input_encoder.encode(chunk.x, chunk_name)

    def iter_row_slices(self, matrix: FeatureMatrix) -> Iterator[tuple[slice, FeatureMatrix]]:
        """Split `matrix` into consecutive parts, each with a bounded number of logits."""
        row_count, step = matrix.values.shape[0], get_max_logit_rows(self.architecture)
        for start in range(0, row_count, step):
            span = slice(start, min(start + step, row_count))
            values = matrix.values if row_count <= step else matrix.values[span]
            yield span, FeatureMatrix(values, matrix.scale)

    def iter_forward_caches(self, matrix: FeatureMatrix) -> Iterator[ForwardCache]:
        """Run the forward pass of each member in NumPy, and yield its activations."""
        architecture = self.architecture
        if is_sparse(matrix.values) and preserves_sparsity(architecture, self.scaling):
            x = scale_sparse_rows(matrix, self.scaling, architecture.precision)
        else:
            x = to_numpy(matrix.values) * matrix.scale
            x = transform_inputs(np, architecture, x.toarray() if is_sparse(x) else x, self.scaling)
        return (forward(np, layers, architecture.activations, x) for layers in self.members)

    def compute_logits(
        self, matrix: FeatureMatrix, indices: NDArray[Any] | None = None, device: str = "auto"
    ) -> NDArray[Any]:
        """Return the mean logits of the rows at `indices` (default: all): (rows, outputs)."""
        indices = np.arange(matrix.values.shape[0], dtype=np.int32) if indices is None else indices
        settings = replace(self.settings, device=device)
        logits = predict_logits(self.get_forward_spec(), matrix, indices, settings)
        if not np.isfinite(logits).all():
            row = indices[np.argwhere(~np.isfinite(logits))[0][0]]
            raise InputError(f"Row {row} (counted from 0) has values too large for this model.")
        return logits

    def decode_logits(
        self, logits: NDArray[Any], outputs: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Convert (rows, outputs) logits to labels, or to values in the units of the targets."""
        encoder = self.target_encoder
        if isinstance(encoder, TargetScaler):
            return encoder.decode(logits)
        labels = self.decide_labels(logits, outputs)
        return encoder.classes[labels] if isinstance(encoder, LabelEncoder) else labels

    def compute_probabilities(
        self, logits: NDArray[Any], outputs: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Return the result of `predict_proba`. The row kernel has computed `outputs` already."""
        if outputs is None:
            outputs = self.architecture.loss.output(np, logits)
        elif self.settings.loss == "cross-entropy":  # they sum to 1
            return outputs
        return outputs if self.settings.task == "multilabel" else normalize_outputs(outputs, logits)

    def decide_labels(
        self, logits: NDArray[Any], outputs: NDArray[Any] | None = None
    ) -> NDArray[Any]:
        """Return (rows,) class indices, or for multilabel (rows, labels) of 0 and 1."""
        threshold, is_multilabel = self.decision_threshold, self.settings.task == "multilabel"
        if threshold is None:  # building `architecture` would double the time of a single row
            return predict_likeliest_labels(logits, is_multilabel)
        if outputs is not None:
            scores = self.compute_probabilities(logits, outputs)
            return apply_threshold(scores, is_multilabel, threshold)
        return decide_labels(self.architecture.loss, logits, is_multilabel, threshold)

    def compute_metrics(self, logits: NDArray[Any], y: NDArray[Any]) -> dict[str, Any]:
        """Return the metrics of one split, as in metrics.json. `y` is encoded."""
        return self.compute_chunked_metrics([(logits, y)])

    def compute_chunked_metrics(
        self, chunks: Iterable[tuple[NDArray[Any], NDArray[Any]]]
    ) -> dict[str, Any]:
        """Return `compute_metrics` over all chunks of (logits, encoded targets)."""
        accumulator = metrics.MetricAccumulator(
            self.target_encoder,
            self.architecture.loss,
            self.settings.test_threshold,
            metrics.get_metric_names(self.target_encoder),
            self.decision_threshold,
        )
        robust = RobustAccumulator(self.target_encoder, self.architecture.loss)
        for logits, y in chunks:
            accumulator.add(logits, y)
            robust.add(logits, y)
        return accumulator.compute_metrics() | robust.compute_metrics()


@dataclass(frozen=True)
class Predictions:
    model: InferenceModel
    split_name: str  # test, validation, training or given
    matrix: FeatureMatrix
    row_indices: NDArray[Any]
    y: NDArray[Any]  # encoded; aligned with `row_indices`
    logits: NDArray[Any]  # aligned with `row_indices`
    # If `model` trained on these rows: the model of each fold, with the indices that it held out.
    fold_models: Sequence[tuple[InferenceModel, NDArray[np.intp]]] = ()

    @cached_property
    def metrics(self) -> dict[str, Any]:
        return self.model.compute_metrics(self.logits, self.y)

    @cached_property
    def class_names(self) -> list[str]:
        """The formatted labels. Empty unless the task is classification."""
        encoder = self.model.target_encoder
        return encoder.names if isinstance(encoder, LabelEncoder) else []

    @cached_property
    def actual(self) -> NDArray[Any]:
        """(rows,) class indices, or (rows, targets) in target units."""
        if isinstance(encoder := self.model.target_encoder, TargetScaler):
            return np.asarray(encoder.unscale(self.y))
        return self.y[:, 0] if self.class_names else self.y

    @cached_property
    def predicted(self) -> NDArray[Any]:
        """The predictions, in the form of `actual`."""
        if isinstance(encoder := self.model.target_encoder, TargetScaler):
            return encoder.decode(self.logits).reshape(self.logits.shape)
        return self.model.decide_labels(self.logits)

    @cached_property
    def probabilities(self) -> NDArray[Any]:
        """(rows, classes or labels), as `predict_proba` returns. Not for regression."""
        is_multilabel = self.model.settings.task == "multilabel"
        return compute_scores(self.model.architecture.loss, self.logits, is_multilabel)

    def take_inputs(self, indices: NDArray[Any]) -> FeatureMatrix:
        """Return a dense host copy of the inputs at `row_indices[indices]`."""
        with use_array_device(self.matrix.values):
            values = to_numpy(self.matrix.values[self.row_indices[indices]])
        return FeatureMatrix(values.toarray() if is_sparse(values) else values, self.matrix.scale)
