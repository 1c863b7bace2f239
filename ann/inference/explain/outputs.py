"""The quantity that an explanation sums to: one target's value, or one label's probability."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.validators import format_label
from ann.inference.decisions import compute_scores, decide_labels
from ann.inference.model import InferenceModel
from ann.preprocessing.targets import LabelEncoder, TargetScaler
from ann.utils.errors import InputError
from ann.utils.formatting import format_list


def compute_outputs(model: InferenceModel, logits: NDArray[Any]) -> NDArray[np.float64]:
    """Return the values of `predict` for regression, or else those of `predict_proba`."""
    encoder, logits = model.target_encoder, logits.astype(float)
    if isinstance(encoder, TargetScaler):
        return np.asarray(encoder.compute_values(np, logits))
    return compute_scores(model.architecture.loss, logits, encoder.task == "multilabel")


def get_output_names(model: InferenceModel) -> list[str]:
    """Return the formatted labels, or the names of the targets, or else their indices."""
    if not isinstance(encoder := model.target_encoder, TargetScaler):
        return encoder.names
    target = model.input_encoder.expected.target
    names = [target] if isinstance(target, str) else list(target or ())
    return names if len(names) == len(encoder.mean) else list(map(str, range(len(encoder.mean))))


def find_output_index(model: InferenceModel, label: Any, target: Any) -> int | None:
    """Return the index of the requested output, or None for each row's predicted label."""
    names = get_output_names(model)
    choices = format_list(map(repr, names))
    if model.classes is not None:
        if target is not None:
            raise InputError("target is for regression. To explain one class, pass label.")
        if label is not None and format_label(label) not in names:
            raise InputError(f"label={label!r} is not one of the model's classes: {choices}.")
        return None if label is None else names.index(format_label(label))
    if label is not None:
        raise InputError("label needs a classification model. To explain one target, pass target.")
    if target is None and len(names) > 1:
        raise InputError(f"The model has {len(names)} targets. Set target to one of {choices}.")
    if target is None:
        return 0
    if str(target) in names:
        return names.index(str(target))
    if isinstance(target, Integral) and 0 <= int(target) < len(names):
        return int(target)
    raise InputError(f"target={target!r} is not one of the model's targets: {choices}.")


def select_predicted_outputs(model: InferenceModel, logits: NDArray[Any]) -> NDArray[np.intp]:
    """Return the index of each row's predicted class, or of its likeliest label."""
    threshold = model.decision_threshold if isinstance(model.target_encoder, LabelEncoder) else None
    return decide_labels(model.architecture.loss, logits, False, threshold)
