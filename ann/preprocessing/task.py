"""Choose the task, fit the target encoder and select rows by class."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.config.settings import Settings
from ann.config.validators import format_label
from ann.core.losses import LOSSES
from ann.data import cells
from ann.preprocessing.target_transform import ProbeInputs, fit_target_scaler
from ann.preprocessing.targets import (
    LabelEncoder,
    MultilabelEncoder,
    TargetEncoder,
    check_text_is_labels,
    find_class_rows,
    infer_task,
)
from ann.utils.errors import InputError
from ann.utils.formatting import format_list

log = logging.getLogger("ann")


def was_one_hot(original: Any, validated: NDArray[Any]) -> bool:
    """`validated` is the result of `validate_targets(original)`."""
    return validated.ndim == 1 and np.shape(original)[1:] not in ((), (1,))


def is_categorical(y: Any) -> bool:
    return getattr(getattr(y, "dtype", None), "name", None) == "category"


def choose_task(settings: Settings, y: NDArray[Any], has_images: bool, has_categories: bool) -> str:
    """`has_categories` is whether `y` had the pandas dtype `category`, which declares labels."""
    if settings.task != "auto":
        return settings.task
    is_named = isinstance(settings.loss, str)
    tasks = [task for task, losses in LOSSES.items() if not is_named or settings.loss in losses]
    if settings.target_transform == "log" or tasks == ["regression"]:
        return "regression"
    if settings.classes or has_categories or "regression" not in tasks:
        is_multilabel = "multilabel" in tasks and y.ndim > 1 and not settings.classes
        return "multilabel" if is_multilabel else "classification"
    check_text_is_labels(y, has_images)
    task = infer_task(y, has_images)
    if task == "multilabel":
        log.info("The targets are columns of 0 and 1, read as multilabel. Set task to change that.")
    elif not has_images and y.dtype.kind in "iuf":
        log.info("The targets are numbers, read as a %s. Set task to change that.", task)
    return task


def fit_target_encoder(
    settings: Settings, y: NDArray[Any], column_names: Sequence[str], inputs: ProbeInputs
) -> TargetEncoder:
    """`column_names` are those of `y`, if it had any."""
    if settings.task == "classification":
        labels = LabelEncoder.fit(y)  # ignores `limit`, so that every class has an output
        warn_similar_labels(labels.classes)
        return labels
    if settings.task == "multilabel":
        label_count = y.size // len(y)
        has_names = len(set(column_names)) == label_count
        return MultilabelEncoder(np.array(column_names) if has_names else np.arange(label_count))
    return fit_target_scaler(settings, y[: settings.limit], inputs)


def warn_similar_labels(classes: NDArray[Any]) -> None:
    """Readers merge `Yes` and `yes`, but labels passed from Python are kept as they are."""
    names = [name for name in classes.tolist() if isinstance(name, str)]
    if cells.is_alphabet(names):
        return
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(cells.make_label_key(name.strip()), []).append(repr(name))
    if similar := [" and ".join(group) for group in spellings.values() if group[1:]]:
        log.warning(
            "The labels %s are separate classes. To merge them, use one spelling in y.",
            format_list(similar, 4),
        )


def select_training_classes(y: NDArray[Any], settings: Settings) -> NDArray[np.intp]:
    if not settings.classes:
        return np.arange(len(y))
    if y.ndim > 1:
        raise InputError(f"classes needs one label per row, and y has {y.shape[1]} columns.")
    check_known_labels("classes", settings.classes, [format_label(value) for value in np.unique(y)])
    return find_class_rows(y, settings.classes)


def select_evaluation_classes(
    y: NDArray[Any], classes: tuple[str, ...] | None, name: str
) -> NDArray[np.intp]:
    """Return the indices of the rows in `classes`. Not every class needs to be present."""
    indices = find_class_rows(y, classes) if classes else np.arange(len(y))
    if not len(indices):
        raise InputError(f"There are no rows of the selected classes in {name}.")
    return indices


def check_known_labels(option: str, names: Any, known: list[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        invalid, labels = format_list(map(repr, unknown)), format_list(map(repr, known))
        raise InputError(f"{option} names {invalid}, but the labels are {labels}.")
