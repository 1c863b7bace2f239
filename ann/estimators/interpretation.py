"""The estimators' methods for prediction intervals, explanations and importance."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from ann.estimators.parameters import MatrixLike
from ann.model.model import Model


class InterpretationMixin:
    """Each method validates `X` as `predict` does, and calls the method of `model_`."""

    if TYPE_CHECKING:
        model_: Model

        def _validate_inputs(self, X: Any) -> Any: ...
        def _resolve_device(self) -> str: ...

    def predict_interval(
        self, X: MatrixLike, coverage: float = 0.9
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Predict a conformal interval for each regression target.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Inputs, as for `predict`.
        coverage : float, default=0.9
            The fraction of new rows whose target is in its interval, between 0 and 1.

        Returns
        -------
        lower, upper : ndarray of shape (n_samples,) or (n_samples, n_outputs)

        Raises
        ------
        ValueError
            If the estimator is not fitted, or as for `Model.predict_interval`.
        """
        inputs = self._validate_inputs(X)
        return self.model_.predict_interval(inputs, coverage, self._resolve_device())

    def explain(
        self,
        X: MatrixLike,
        label: Any = None,
        *,
        target: str | int | None = None,
        background: MatrixLike | None = None,
        samples: int | None = None,
    ) -> pd.DataFrame:
        """Split each prediction into a contribution per input column.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Inputs, as for `predict`.
        label, target, background, samples : optional
            As for `Model.explain`.

        Returns
        -------
        contributions : DataFrame of shape (n_samples, n_features + 1)
            One column per input column, then "baseline". Each row sums to the prediction.

        Raises
        ------
        ValueError
            If the estimator is not fitted, or as for `Model.explain`.
        """
        inputs = self._validate_inputs(X)
        return self.model_.explain(
            inputs,
            label,
            target=target,
            background=None if background is None else self._validate_inputs(background),
            samples=samples,
            device=self._resolve_device(),
        )

    def compute_importance(
        self,
        X: MatrixLike,
        y: ArrayLike,
        *,
        metric: str | None = None,
        repeats: int = 5,
        max_rows: int | None = None,
    ) -> pd.DataFrame:
        """Measure how much worse the predictions get when each column is shuffled across rows.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Inputs that the estimator was not fitted on.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their labels or targets.
        metric, repeats, max_rows : optional
            As for `Model.compute_importance`.

        Returns
        -------
        importance : DataFrame of shape (n_features, 2)
            Indexed by input column, with the columns "importance" and "std".

        Raises
        ------
        ValueError
            If the estimator is not fitted, or as for `Model.compute_importance`.
        """
        inputs = self._validate_inputs(X)
        return self.model_.compute_importance(
            inputs,
            y,
            metric=metric,
            repeats=repeats,
            max_rows=max_rows,
            device=self._resolve_device(),
        )
