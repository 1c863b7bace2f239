"""`ann.train` as scikit-learn estimators."""

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets, is_multilabel
from sklearn.utils.validation import check_is_fitted, validate_data

from ann.config.settings import OPTION_PARSERS
from ann.core.activations import Activation
from ann.core.losses import Loss
from ann.estimators.interpretation import InterpretationMixin
from ann.estimators.parameters import MatrixLike
from ann.training.api import train
from ann.utils.arrays import fill_masked, wrap_strings

VALIDATE_DATA_OPTIONS = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}

DOCSTRING_TEMPLATE = """{summary}

Each parameter is the `ann.train` option of that name. One that is None takes the preset's value,
or else its base default. `device` also applies to prediction.

Parameters
----------
{parameters}
Attributes
----------
model_ : Model
    The trained model.
n_features_in_ : int
    Number of input columns.
feature_names_in_ : ndarray of shape (n_features_in_,)
    Column names, if `X` had string column names.
"""


# An option that an older pickle lacks reads its class default, None.
@dataclass(eq=False, repr=False, kw_only=True)
class BaseAutoEstimator(InterpretationMixin, BaseEstimator):  # type: ignore[misc]
    _task: ClassVar[str]

    preset: str | None = None
    hidden: int | Iterable[int] | str | None = None
    activation: str | Activation | Iterable[str | Activation] | None = None
    loss: str | Loss | None = None
    quantile: float | None = None
    huber_delta: float | None = None
    embedding: int | None = None
    periodic: int | None = None
    target_encoding: bool | None = None
    lookup_rate: float | None = None
    gates: bool | None = None
    gate_decay: float | None = None
    init: str | None = None
    optimizer: str | None = None
    learning_rate: float | Iterable[float] | None = None
    first_layer_rate: float | None = None
    momentum: float | None = None
    beta2: float | None = None
    epsilon: float | None = None
    schedule: str | None = None
    warmup: float | None = None
    averaging: float | None = None
    epochs: int | None = None
    batch_size: int | str | None = None
    shuffle: bool | None = None
    seed: int | Iterable[int] | None = None
    weight_decay: float | None = None
    dropout: float | None = None
    label_smoothing: float | None = None
    class_weight: str | Mapping[Any, float] | None = None
    augment: bool | None = None
    distortion: float | None = None
    jitter: float | None = None
    synthetic_digits: int | None = None
    hard_fraction: float | None = None
    ensemble: int | None = None
    variants: str | Iterable[Mapping[str, Any]] | None = None
    selection: bool | None = None
    bagging: bool | None = None
    validation: float | None = None
    patience: int | None = None
    time_limit: float | None = None
    metric: str | None = None
    decision_threshold: float | str | None = None
    threshold: float | None = None
    goal: float | None = None
    test_threshold: float | None = None
    target_transform: str | None = None
    extrapolate: bool | None = None
    preprocess: str | None = None
    moment_grid: int | None = None
    categorical_columns: str | Iterable[str] | None = None
    numeric_columns: str | Iterable[str] | None = None
    text_columns: str | Iterable[str] | None = None
    drop_columns: str | Iterable[str] | None = None
    day_first: bool | None = None
    date_format: str | None = None
    classes: Iterable[Any] | None = None
    limit: int | None = None
    group_column: str | None = None
    time_column: str | None = None
    device: str | None = None
    fallback: bool | None = None
    precision: str | None = None
    compile: bool | None = None
    threads: int | None = None
    progress: bool | None = None
    report: bool | None = None
    image_shape: tuple[int, ...] | None = None
    random_state: int | np.random.RandomState | None = None

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        validation: tuple[MatrixLike, ArrayLike] | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Train a new model.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Training inputs. A DataFrame may have text and date columns, and dense inputs may have
            NaN. Images have shape (n_samples, height, width[, channels]).
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Labels, regression targets, or for multilabel a column of 0 and 1 per label.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weight of each row in the loss. By default, all are equal.
        validation : tuple of (X, y), optional
            Validation data, which replaces the `validation` fraction.
        groups : array-like of shape (n_samples,), optional
            The group of each row, instead of `group_column`. No split divides a group.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        ValueError
            If the data or a parameter is invalid (`InputError`), or if the loss becomes NaN or
            infinite (`DivergedError`).
        KeyboardInterrupt
            After Ctrl-C, so that a search stops too. `model_` is then the model so far.
        """
        X, y, sample_weight = map(fill_masked, (wrap_strings(X), y, sample_weight))
        task = self._choose_task(y)
        is_regression, has_columns = task == "regression", task != "classification"
        if _is_table_or_images(X):
            validate_data(self, X, y, skip_check_array=True)
        else:
            target_options = {"multi_output": has_columns, "y_numeric": is_regression}
            X, y = validate_data(self, X, y, **target_options, **VALIDATE_DATA_OPTIONS)
            if not issparse(X) and np.isnan(X).any():  # only a table's NaN is imputed
                X = pd.DataFrame(X).add_prefix("x")
        if not has_columns:
            # scikit-learn would turn pandas' nullable integers and booleans into floats.
            y = column_or_1d(np.asarray(y) if isinstance(y, pd.Series) else y, warn=True)
            if not pd.isna(y).any():  # otherwise `train` reports the row index
                check_classification_targets(y)
        options = self.get_params() | {"task": task}
        options |= {} if validation is None else {"validation": validation}
        weights = None if sample_weight is None else np.asarray(sample_weight)
        # Under MPI, each rank fits its own estimator.
        self.model_ = train(X, y, sample_weight=weights, groups=groups, mpi=False, **options)
        if self.model_.metrics["stopped"] == "interrupted":
            raise KeyboardInterrupt
        return self

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Predict labels or regression targets.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Inputs in the form of the training data. A DataFrame's columns are matched by name.

        Returns
        -------
        predictions : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            Elements of `classes_`, or values in the units of `y`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or if `X` does not match the training data.
        """
        inputs = self._validate_inputs(X)
        return self.model_.predict(inputs, self._resolve_device())

    def _choose_task(self, y: Any) -> str:
        """As in scikit-learn, a classifier reads any matrix of 0 and 1 as multilabel."""
        is_multilabel_task = self._task == "classification" and is_multilabel(y)
        return "multilabel" if is_multilabel_task else self._task

    def _resolve_device(self) -> str:
        """After a fit that fell back to the CPU, predict there too, without a second warning."""
        requested: str = OPTION_PARSERS["device"](self.device or "auto")
        if requested != "auto" and requested == self.model_.settings.device:
            return str(self.model_.metrics["device"])
        return requested

    def _validate_inputs(self, X: Any) -> Any:
        check_is_fitted(self)
        # The model matches a table's columns by name, in any order.
        if _is_table_or_images(X) or self.model_.input_encoder.table:
            return X
        return validate_data(self, fill_masked(X), reset=False, **VALIDATE_DATA_OPTIONS)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def _make_docstring(summary: str) -> str:
    """Copy the description of each parameter from the docstring of `train`."""
    matches = re.finditer(r"(?m)^(\w+) : .*\n(?:    .*\n)+", inspect.getdoc(train) or "")
    entries = {match[1]: match[0] for match in matches}
    entries["validation"] = (  # `fit` takes validation data
        "validation : float, optional\n    Fraction of the rows to hold out for validation.\n"
    )
    parameters = "".join(entries.get(field.name, "") for field in fields(BaseAutoEstimator))
    return DOCSTRING_TEMPLATE.format(summary=summary, parameters=parameters)


class Classifier(ClassifierMixin, BaseAutoEstimator):  # type: ignore[misc]
    __doc__ = _make_docstring("A scikit-learn classifier that calls `ann.train`.")

    _task = "classification"

    @property
    def classes_(self) -> Any:
        """The sorted labels, an ndarray of shape (n_classes,)."""
        classes: Any = self.model_.classes
        if self.model_.settings.task == "multilabel":  # scikit-learn's scorers expect indices
            # They take two integers for a binary task, but leave an object array's task open.
            return np.arange(len(classes)).astype(object if len(classes) == 2 else int)
        return classes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict_proba(self, X: MatrixLike) -> NDArray[Any]:
        """Predict class probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Inputs, as for `predict`.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            Each row sums to 1, except for multilabel. Columns are in the order of `classes_`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or if `X` does not match the training data.
        """
        inputs = self._validate_inputs(X)
        return self.model_.predict_proba(inputs, self._resolve_device())


class Regressor(RegressorMixin, BaseAutoEstimator):  # type: ignore[misc]
    __doc__ = _make_docstring("A scikit-learn multi-output regressor that calls `ann.train`.")

    _task = "regression"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _is_table_or_images(X: Any) -> bool:
    return hasattr(X, "columns") or getattr(X, "ndim", 2) in (3, 4)
