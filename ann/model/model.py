"""The public `Model` class and `load`."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import parse_options
from ann.data.dataset import Samples, iter_named_chunks
from ann.inference.batch_predictor import get_max_logit_rows
from ann.inference.dispatch import predict_chunks
from ann.inference.forward import ForwardSpec
from ann.inference.model import Predictions
from ann.model.decision_threshold import replace_decision_threshold
from ann.model.interpretation import InterpretableModel
from ann.model.migrations import rename_fields
from ann.model.serialization import (
    CHECKPOINT_FILE,
    MODEL_FILE,
    VERSION,
    assemble_model,
    decode_model,
    encode_model,
    read_model_file,
    wrap_corruption_errors,
    write_model,
)
from ann.model.stored_formulas import get_formulas
from ann.preprocessing.inputs import FeatureMatrix
from ann.preprocessing.targets import find_class_rows, validate_targets
from ann.readers.load import load_samples
from ann.utils.arrays import concatenate_chunks, is_sparse, sample_indices, to_numpy
from ann.utils.errors import InputError
from ann.utils.formatting import format_list
from ann.utils.shell import format_command

if TYPE_CHECKING:
    from matplotlib.figure import Figure


log = logging.getLogger("ann")


class Model(InterpretableModel):
    """A trained network or ensemble, with its preprocessing.

    `train` and `load` create it. It holds only NumPy arrays, whichever device trained it, and it
    can be pickled and copied.

    Attributes
    ----------
    settings : Settings
        The resolved training options.
    members : list of list of Layer
        `members[m][layer]` has `weights` of shape (fan_in, fan_out) and `biases` of shape
        (fan_out,). The logits of the members are averaged.
    scaling : Scaling
        The fitted feature scaling. If there is an embedding, `scaling.embedding.column` gives
        the encoded column of each first-layer input.
    metrics : dict
        The contents of metrics.json.
    """

    def predict(self, x: Any, device: str = "auto") -> NDArray[Any]:
        """Predict labels or regression targets.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_features), DataFrame, Dataset, path or image
            Inputs in the form of the training data, or a single sample, or a list of paths or
            Pillow images. The columns of a DataFrame or dict are matched by name. Of a Dataset,
            the test split is used if it has one. A photo gives one row per digit, in reading order.
        device : str, default="auto"
            "auto", "cpu", "cuda" or "cuda:N".

        Returns
        -------
        predictions : ndarray of shape (n_samples,) or (n_samples, n_targets)
            Elements of `classes`, values in the units of the training targets, or for multilabel
            a column of 0 and 1 per label.

        Raises
        ------
        InputError
            If `x` lacks a column, has the wrong number of features or has an infinite value, or
            if a model trained on arrays is given NaN.
        """
        chunks = []
        for results in predict_chunks(self, x, device, self.decision_threshold is not None):
            chunks.append(self.decode_logits(*results))
        return concatenate_chunks(chunks)

    def predict_proba(self, x: Any, device: str = "auto") -> NDArray[Any]:
        """Predict class probabilities.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_features), DataFrame, Dataset, path or image
            Inputs, as for `predict`.
        device : str, default="auto"
            "auto", "cpu", "cuda" or "cuda:N".

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            Each row sums to 1, except for multilabel. Columns are in the order of `classes`.

        Raises
        ------
        InputError
            If this is a regression model, or if `x` is invalid.
        """
        if self.classes is None:
            raise InputError("A regression model has no probabilities. Use predict.")
        chunks = []
        for results in predict_chunks(self, x, device, needs_outputs=True):
            chunks.append(self.compute_probabilities(*results))
        return concatenate_chunks(chunks)

    def evaluate(self, x: Any, y: Any = None, device: str = "auto") -> dict[str, Any]:
        """Compute metrics on labelled rows.

        If training was restricted by the option `classes`, rows of other classes are skipped.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_features), DataFrame, Dataset, path or image
            Inputs, as for `predict`.
        y : array-like of shape (n_samples,) or (n_samples, n_targets), optional
            Labels or targets. By default, those of the Dataset or path `x`.
        device : str, default="auto"
            "auto", "cpu", "cuda" or "cuda:N".

        Returns
        -------
        metrics : dict
            For classification, `accuracy`, `balanced_accuracy`, `f1`, `log_loss`, `roc_auc`,
            `correct`, `total`, `per_class` and `informative`, and for two classes
            `average_precision`. Multilabel has that too, and `per_label` in place of `per_class`.
            `roc_auc` is None for rows of one class. For regression, `rmse`, `mae`, `r2` and
            `total`.

        Raises
        ------
        InputError
            If `x` is invalid, or if the targets are missing, differ from `x` in length or
            include a label that is not in `classes`.
        """
        samples = load_samples(x, y, self.expected, labelled=True)
        chunks = self._iter_predictions(iter_named_chunks(samples, "The data"), device)
        return self.compute_chunked_metrics((chunk.logits, chunk.y) for chunk in chunks)

    def with_decision_threshold(
        self, decision_threshold: float | str, x: Any = None, y: Any = None
    ) -> Self:
        """Return a model with the same weight arrays and another decision threshold.

        Its `metrics` have no "validation" or "test", as those depend on the threshold.

        Parameters
        ----------
        decision_threshold : float, "f1" or "balanced_accuracy"
            A probability, or the metric to maximize on `x` and `y`.
        x, y : optional
            Labelled rows that the model did not train on, as for `evaluate`. Only tuning uses
            them. Data that stays on disk is sampled.

        Returns
        -------
        model : Model

        Raises
        ------
        InputError
            If the model has neither two classes nor several labels, if `decision_threshold` is
            invalid, or if it names a metric and `x` is missing or invalid.
        """
        return replace_decision_threshold(self, decision_threshold, self._predict_sample(x, y))

    def _get_kernel_key(self, device: str, is_encoded: bool) -> list[Any] | None:
        # The row kernel takes a table after encoding, and an array as it was passed.
        is_eligible = is_encoded == (self.input_encoder.table is not None)
        if is_eligible and self.settings.compile and device in ("auto", "cpu"):
            key: list[Any] = [self.settings, self.scaling]
            for layers in self.members:  # measurably faster than itertools.chain
                key += layers
            return key
        return None

    def _get_kernel_spec(self, dtype: Any) -> ForwardSpec:
        return self.get_forward_spec()

    def _get_thread_option(self) -> int | None:
        return self.settings.threads

    def _iter_matrices(self, x: Any) -> Iterator[FeatureMatrix]:
        samples = self._load_inputs(x)
        for _, matrix in self.iter_encoded_chunks(samples, "x"):
            yield from (part for _, part in self.iter_row_slices(matrix))

    def _predict_matrix(self, matrix: FeatureMatrix, device: str) -> NDArray[Any]:
        return self.compute_logits(matrix, device=device)

    def _predict_sample(self, x: Any, y: Any) -> Predictions | None:
        """Return the predictions for plots, on a sample if the data is on disk."""
        if x is None:
            return None
        samples = load_samples(x, y, self.expected, labelled=True)
        chunks = [("The data", samples.sample())]
        [predictions] = self._iter_predictions(chunks, "auto", is_sampled=True)
        return predictions

    def _iter_predictions(
        self, chunks: Iterable[tuple[str, Samples]], device: str, is_sampled: bool = False
    ) -> Iterator[Predictions]:
        """Yield the predictions in bounded parts, or if `is_sampled`, one part per chunk."""
        max_rows = get_max_logit_rows(self.architecture)
        selected_classes, row_count = self.settings.classes, 0
        for name, chunk in chunks:
            matrix = self.input_encoder.encode(chunk.x, name)
            y = validate_targets(chunk.y, matrix.values.shape[0], self.target_encoder.task)
            indices = (
                find_class_rows(y, selected_classes) if selected_classes else np.arange(len(y))
            )
            row_count += len(indices)
            if is_sampled:
                indices = indices[sample_indices(len(indices), max_rows)]
            for start in range(0, len(indices), max_rows):
                part = indices[start : start + max_rows]
                encoded = self.target_encoder.encode(y[part], name)
                logits = self.compute_logits(matrix, part, device)
                yield Predictions(self, "given", matrix, part, encoded, logits)
        if selected_classes and not row_count:
            names = format_list(selected_classes)
            raise InputError(f"The data has no rows of the model's classes: {names}.")
        if selected_classes:
            log.info("Scored the %d rows of the selected classes.", row_count)

    def hidden_activations(self, x: Any, layer: int = -1) -> NDArray[Any]:
        """Compute the outputs of a hidden layer, for use as features.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_features), DataFrame, Dataset, path or image
            Inputs, as for `predict`.
        layer : int, default=-1
            Index of the hidden layer. A negative index counts from the last.

        Returns
        -------
        activations : ndarray of shape (n_samples, n_members * n_units)
            The members of an ensemble that have this layer are concatenated along axis 1.

        Raises
        ------
        InputError
            If `layer` is out of range, or if `x` is invalid.
        """
        layer_count = max(map(len, self.members)) - 1
        if layer not in range(-layer_count, layer_count):
            raise InputError(f"layer={layer} is out of range for {layer_count} hidden layers.")
        caches = self.iter_forward_caches(self._encode_inputs(x))
        hidden = (cache.inputs[1:] for cache in caches)
        return np.hstack([each[layer] for each in hidden if -len(each) <= layer < len(each)])

    def plot(self, name: str, x: Any = None, y: Any = None) -> "Figure":
        """Draw one of the plots of the report.

        Parameters
        ----------
        name : str
            "loss", "score", "speeds", "weights" and "columns" need no data. "confusion",
            "classes", "roc", "precision_recall", "threshold", "calibration", "mistakes",
            "samples", "predicted", "residuals", "intervals", "heat_maps" and "importance"
            need `x`. "photo" takes one image or its path as `x`, and shows each digit's box,
            network input and confidence.
        x, y : optional
            Labelled rows, as for `evaluate`. Data that stays on disk is sampled.

        Returns
        -------
        figure : matplotlib.figure.Figure

        Raises
        ------
        InputError
            If `name` is unknown or does not apply to this model, or if the plot needs `x` and it
            is missing or invalid.
        """
        if name == "photo":
            from ann.report.photo_plot import build_photo_figure

            return build_photo_figure(self, x)
        from ann.report.figures import build_figure

        return build_figure(name, self, self._predict_sample(x, y))

    def save_report(self, path: str | os.PathLike[str], x: Any = None, y: Any = None) -> None:
        """Write the HTML report.

        Parameters
        ----------
        path : str or path-like
            The output file.
        x, y : optional
            Labelled rows, as for `evaluate`. Data that stays on disk is sampled.
            Without them, the report omits the plots that need data.

        Raises
        ------
        InputError
            If `x` or `y` is invalid.
        OSError
            If the file cannot be written.
        """
        from ann.report.page import write_page

        write_page(Path(path), self, self._predict_sample(x, y))

    def export_onnx(self, path: str | os.PathLike[str], input_type: str | None = None) -> None:
        """Write the model, including its preprocessing, as ONNX.

        Parameters
        ----------
        path : str or path-like
            The output file.
        input_type : {"float32", "float64", "uint8"}, optional
            The input dtype of a model trained on arrays or images. The default is "float32".

        Raises
        ------
        InputError
            If the `onnx` package is not installed, or if `input_type` is invalid for this model.
        OSError
            If the file cannot be written.
        """
        if not find_spec("onnx"):
            raise InputError('Export needs the onnx extra. In the clone: pip install ".[onnx]"')
        from ann.export.onnx_file import write_onnx

        write_onnx(self, Path(path), input_type)
        if not find_spec("onnxruntime"):
            log.warning(
                "Running %s in Python needs ONNX Runtime: pip install onnxruntime. "
                "If it has no wheel for this Python version, use Python 3.14.",
                path,
            )

    def to_torch(self, logits: bool = False) -> Any:
        """Convert the model, including its scaling and embeddings, to a PyTorch module.

        Parameters
        ----------
        logits : bool, default=False
            Whether the module returns the mean logits, of shape (n_samples, n_outputs). Otherwise
            it returns the result of `predict_proba`, or for regression that of `predict`.

        Returns
        -------
        module : torch.nn.Module
            It takes a tensor of `encode(x)`. Its parameters, `members[m][layer].weights` and
            `.biases`, are trainable copies.

        Raises
        ------
        InputError
            If PyTorch is not installed.
        """
        if not find_spec("torch"):
            raise InputError('to_torch needs PyTorch. In the clone: pip install ".[torch]"')
        from ann.export.torch_module import TorchModel

        return TorchModel(self, logits)

    def encode(self, x: Any) -> NDArray[Any]:
        """Convert inputs to the numbers that the module of `to_torch` takes.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_features), DataFrame, Dataset, path or image
            Inputs, as for `predict`.

        Returns
        -------
        encoded : ndarray of shape (n_samples, n_encoded_columns)
            Dense and unscaled rows. Of a table, missing values are imputed, and categories and
            dates are numbers.

        Raises
        ------
        InputError
            If `x` is invalid.
        """
        values = self._encode_inputs(x).values
        return np.asarray(values.toarray() if is_sparse(values) else to_numpy(values))

    def seen(self, x: Any) -> NDArray[Any]:
        """Return the images that the network receives for `x`, such as the digits of a photo.

        Parameters
        ----------
        x : array-like of shape (n_samples, n_features), DataFrame, Dataset, path or image
            Inputs, as for `predict`.

        Returns
        -------
        images : ndarray of shape (n_images, height, width) or (n_images, height, width, channels)
            The images after segmentation and resizing, and before feature scaling.

        Raises
        ------
        InputError
            If the model was not trained on images, or if `x` is invalid.
        """
        if not (shape := self.input_encoder.image_shape):
            raise InputError("This model was not trained on images.")
        images: NDArray[Any] = self._encode_inputs(x).values.reshape(-1, *shape)
        return images

    def _encode_inputs(self, x: Any) -> FeatureMatrix:
        samples = self._load_inputs(x)
        return self.input_encoder.encode(samples.x)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model atomically to one safetensors file, which `load` opens.

        Parameters
        ----------
        path : str or path-like
            The output file. An existing file is replaced.

        Raises
        ------
        InputError
            If a weight is NaN or infinite.
        OSError
            If the file cannot be written.
        """
        write_model(self, path)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the contents of the model file, so that a pickle names no internal class."""
        metadata, arrays = encode_model(self)
        field_names = {entry.name for entry in fields(self)}
        attributes = {name: value for name, value in vars(self).items() if name not in field_names}
        return {
            "format_version": VERSION,
            "metadata": metadata,
            "arrays": arrays,
            "attributes": attributes,  # set by the user
            "formulas": get_formulas(self.settings),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "format_version" not in state:  # version 0.1.0 pickled the fields
            vars(self).update(rename_fields(type(self), state))
        elif state["format_version"] > VERSION:
            raise InputError(
                f"The pickled model has format version {state['format_version']}, and this ann "
                f"reads up to {VERSION}. Upgrade ann to open it."
            )
        else:
            model = decode_model(state["metadata"], state["arrays"], state.get("formulas", {}))
            vars(self).update(vars(model))
            vars(self).update(state["attributes"])

    def _repr_html_(self) -> str:
        from ann.report.summary import render_card

        return str(render_card(self))

    def __repr__(self) -> str:
        shape = "-".join(map(str, self.architecture.widths))
        prefix = f"{len(self.members)} x " if len(self.members) > 1 else ""
        return f"Model({prefix}{shape}, {self.target_encoder.task}, {len(self.history)} epochs)"


def load(path: str | os.PathLike[str], *, activation: Any = None, loss: Any = None) -> Model:
    """Load a saved model. No code in the file is executed.

    Parameters
    ----------
    path : str or path-like
        A model file, a checkpoint file, or the output directory of a finished run.
    activation : object or list of objects, optional
        The custom activations that the model was trained with.
    loss : object, optional
        The custom loss that the model was trained with. Prediction needs it only if it has the
        method `output`.

    Returns
    -------
    model : Model

    Raises
    ------
    InputError
        If there is no model at `path`, or if the file is truncated, corrupt, not written by ann
        or of a newer format version, or if a custom activation or loss is missing or has changed.
    """
    file = Path(path).expanduser()
    file = file / MODEL_FILE if file.is_dir() else file
    checkpoint = file.parent / CHECKPOINT_FILE
    if file.name == MODEL_FILE and not file.exists() and checkpoint.is_file():
        command = format_command("ann", "train", "--resume", str(file.parent))
        raise InputError(
            f"The run in {file.parent} has not finished, so it has no model file. Resume it with "
            f"{command}, or load {checkpoint} instead."
        )
    if not file.is_file():
        raise InputError(f"There is no model at {file}. Pass a model file or a run directory.")
    metadata, arrays = read_model_file(file)
    formulas = parse_options({"activation": activation, "loss": loss})
    with wrap_corruption_errors(file):
        return Model(**vars(assemble_model(metadata, arrays, formulas)))
