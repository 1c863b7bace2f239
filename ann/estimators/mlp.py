"""Drop-in replacements for scikit-learn's `MLPClassifier` and `MLPRegressor`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import issparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import column_or_1d
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from ann.core.losses import BinaryLogLoss, LogLoss, Loss, Poisson, SquaredError
from ann.estimators.base import BaseMLP
from ann.estimators.parameters import SHARED_ATTRIBUTES_DOC, SHARED_PARAMETERS_DOC, MatrixLike
from ann.inference.decisions import predict_class_indices
from ann.preprocessing.task import warn_similar_labels


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    __doc__ = f"""scikit-learn's `MLPClassifier`, with `device`, `dropout` and `class_weight` added.

    Parameters
    ----------
    {SHARED_PARAMETERS_DOC}
    class_weight : dict or "balanced", optional
        Loss weight of each label, which multiplies `sample_weight`. "balanced" is inversely
        proportional to the class frequencies. By default, all are 1.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    {SHARED_ATTRIBUTES_DOC}
    """

    hidden_layer_sizes: ArrayLike = (100,)
    activation: str = "relu"
    _: KW_ONLY
    class_weight: dict[Any, float] | str | None = None

    loss = "log_loss"  # as in scikit-learn, an attribute but not a parameter

    _parameter_constraints = BaseMLP._parameter_constraints | {
        "class_weight": [dict, StrOptions({"balanced"}), None]
    }

    @available_if(BaseMLP._is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        classes: ArrayLike | None = None,
    ) -> Self:
        """Train for one epoch, keeping the optimizer state. Not available with lbfgs.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training inputs, all finite.
        y : array-like of shape (n_samples,) or (n_samples, n_classes)
            Labels or multilabel indicators. A class may be absent.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weight of each row in the loss. By default, all are equal.
        classes : array-like of shape (n_classes,), optional
            All labels across all calls. Required in the first call.

        Returns
        -------
        self : MLPClassifier
            The updated estimator.

        Raises
        ------
        ValueError
            As in `fit`, and if `classes` is missing or has changed, if `y` has an unknown label,
            or if `early_stopping` is True.
        """
        if classes is None and not hasattr(self, "classes_"):
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if classes is not None and not hasattr(self, "classes_"):
            self._fit_classes(y if type_of_target(y).startswith("multilabel") else classes)
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes!r} differs from classes_={self.classes_!r}.")
        return self._fit(X, y, sample_weight, incremental=True)

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Predict labels.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Inputs, all finite.

        Returns
        -------
        labels : ndarray of shape (n_samples,) or (n_samples, n_classes)
            Elements of `classes_`, or multilabel indicators.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or if `X` does not match the training data.
        """
        logits = self._predict_logits(X)[0]
        if self._binarizer.y_type_.startswith("multilabel") or len(self.classes_) == 1:
            labels: NDArray[Any] = self._binarizer.inverse_transform(logits, threshold=0)
        else:
            labels = self.classes_[predict_class_indices(logits)]
        return labels

    def predict_proba(self, X: MatrixLike) -> NDArray[Any]:
        """Predict class probabilities.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Inputs, all finite.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            Columns are in the order of `classes_`. Each row sums to 1, unless `y` was multilabel.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or if `X` does not match the training data.
        """
        outputs = self._predict_outputs(X)
        return np.hstack([1 - outputs, outputs]) if self.n_outputs_ == 1 else outputs

    def predict_log_proba(self, X: MatrixLike) -> NDArray[Any]:
        """Return the natural logarithm of `predict_proba`, which raises the same errors.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Inputs, all finite.

        Returns
        -------
        log_probabilities : ndarray of shape (n_samples, n_classes)
            Columns are in the order of `classes_`.
        """
        with np.errstate(divide="ignore"):
            log_probabilities: NDArray[Any] = np.log(self.predict_proba(X))
        return log_probabilities

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _fit_classes(self, y: Any) -> None:
        self._binarizer = LabelBinarizer().fit(y)
        self.classes_ = self._binarizer.classes_
        warn_similar_labels(self.classes_)

    def _encode_targets(self, y: Any, reset: bool, incremental: bool) -> NDArray[Any]:
        """Return a boolean matrix of shape (n_samples, n_outputs)."""
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        if incremental and (encoded_labels := self._encode_known_labels(y)) is not None:
            return encoded_labels
        if reset and not incremental:
            self._fit_classes(y)
        elif incremental and len(unknown := np.setdiff1d(unique_labels(y), self.classes_)):
            raise ValueError(f"`y` has classes not in `self.classes_`: {unknown}.")
        elif not incremental and not np.array_equal(unique_labels(y), self.classes_):
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.classes_}, `y` has {unique_labels(y)}"
            )
        targets = self._binarizer.transform(y)
        encoded: NDArray[Any] = (targets.toarray() if issparse(targets) else targets).astype(bool)
        return encoded

    def _encode_known_labels(self, y: Any) -> NDArray[Any] | None:
        """A fast path for `partial_fit`, about 100 times faster than `LabelBinarizer`."""
        classes = self.classes_
        is_single_label = len(classes) > 1 and self._binarizer.y_type_ in ("binary", "multiclass")
        if not (is_single_label and y.ndim == 1 and y.dtype.kind == classes.dtype.kind):
            return None
        one_hot: NDArray[Any] = y[:, None] == classes
        if np.count_nonzero(one_hot) != len(y):
            return None
        return one_hot[:, 1:] if len(classes) == 2 else one_hot  # binary: a single output

    def _compute_class_weights(self, y: Any) -> NDArray[Any] | None:
        if isinstance(self.class_weight, dict) and y.ndim == 1:  # a batch may lack some classes
            if unknown := set(self.class_weight) - set(self.classes_):
                raise ValueError(f"class_weight has labels that are not in classes_: {unknown}.")
            labels, inverse = np.unique(y, return_inverse=True)
            return np.array([self.class_weight.get(label, 1.0) for label in labels])[inverse]
        return None if self.class_weight is None else compute_sample_weight(self.class_weight, y)

    def _get_output_layer(self) -> tuple[str, Loss]:
        if self._binarizer.y_type_ == "multiclass":
            return "softmax", LogLoss()
        return "logistic", BinaryLogLoss()

    def _get_strata(self, targets: NDArray[Any]) -> NDArray[Any] | None:
        return targets if targets.shape[1] == 1 else None

    def _score_outputs(self, outputs: NDArray[Any], targets: NDArray[Any], weights: Any) -> float:
        if self.out_activation_ == "softmax":
            actual, predicted = targets.argmax(1), outputs.argmax(1)
        else:
            actual, predicted = targets, outputs > 0.5
        return float(accuracy_score(actual, predicted, sample_weight=weights))


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP):  # type: ignore[misc]
    __doc__ = f"""scikit-learn's `MLPRegressor`, with `device` and `dropout` added.

    Parameters
    ----------
    loss : str, default="squared_error"
        "squared_error", or "poisson" for non-negative targets, with an exponential output.
    {SHARED_PARAMETERS_DOC}

    Attributes
    ----------
    {SHARED_ATTRIBUTES_DOC}
    """

    loss: str = "squared_error"
    hidden_layer_sizes: ArrayLike = (100,)
    activation: str = "relu"

    _parameter_constraints = BaseMLP._parameter_constraints | {
        "loss": [StrOptions({"squared_error", "poisson"})]
    }

    @available_if(BaseMLP._is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Train for one epoch, keeping the optimizer state. Not available with lbfgs.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training inputs, all finite.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Regression targets.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weight of each row in the loss. By default, all are equal.

        Returns
        -------
        self : MLPRegressor
            The updated estimator.

        Raises
        ------
        ValueError
            As in `fit`, and if `early_stopping` is True.
        """
        return self._fit(X, y, sample_weight, incremental=True)

    def predict(self, X: MatrixLike) -> NDArray[Any]:
        """Predict regression targets.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Inputs, all finite.

        Returns
        -------
        predictions : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            Values in the units of `y`.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or if `X` does not match the training data.
        """
        outputs = self._predict_outputs(X)
        return outputs[:, 0] if self.n_outputs_ == 1 else outputs

    def _encode_targets(self, y: Any, reset: bool, incremental: bool) -> NDArray[Any]:
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y, warn=True)
        targets: NDArray[Any] = np.asarray(y, float).reshape(len(y), -1)
        if self.loss == "poisson" and targets.min() < 0:
            raise ValueError("loss='poisson' needs y >= 0, but y has negative values.")
        return targets

    def _get_output_layer(self) -> tuple[str, Loss]:
        return ("exp", Poisson()) if self.loss == "poisson" else ("identity", SquaredError())

    def _score_outputs(self, outputs: NDArray[Any], targets: NDArray[Any], weights: Any) -> float:
        return float(r2_score(targets, outputs, sample_weight=weights))
