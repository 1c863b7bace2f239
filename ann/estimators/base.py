"""The fit and predict logic that `MLPClassifier` and `MLPRegressor` share."""

import operator
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from ann.config.settings import Settings
from ann.core.activations import ACTIVATIONS
from ann.core.losses import Loss
from ann.core.network import Layer
from ann.core.optimizers import OPTIMIZERS
from ann.core.scaling import make_identity_scaling
from ann.core.step import Architecture, TrainingStep
from ann.estimators.lbfgs import fit_lbfgs
from ann.estimators.parameters import MatrixLike, MLPAttributes
from ann.estimators.stochastic import OptimizerState, StochasticSolver
from ann.inference.dispatch import predict_chunks, predict_logits
from ann.inference.forward import ForwardSpec
from ann.model.migrations import rename_fields
from ann.preprocessing.inputs import FeatureMatrix, InputEncoder
from ann.preprocessing.targets import TargetScaler
from ann.training.plan import TrainingPlan
from ann.training.sources.base import DataSource, DataSplits, EncodedRows
from ann.training.sources.memory import MemorySource

FLOAT_DTYPES = (np.float64, np.float32)
INPUT_OPTIONS = {"accept_sparse": ["csr", "csc"], "dtype": FLOAT_DTYPES}
AUTO_BATCH_SIZE = 200
MAX_FAST_VALIDATION_SIZE = 1_000_000


class BaseMLP(MLPAttributes):
    _validated_parameters: Sequence[Any] = (object(),)  # matches no parameter at first

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train from new weights or, with `warm_start`, from the current ones.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training inputs, all finite.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Labels, multilabel indicators or regression targets.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weight of each row in the loss. By default, all are equal.

        Returns
        -------
        self : object
            The fitted estimator.

        Raises
        ------
        ValueError
            If the data or a parameter is invalid, or if the weights become NaN or infinite.

        Warns
        -----
        ConvergenceWarning
            If training reaches `max_iter`, or diverges with `early_stopping`.
        """
        return self._fit(X, y, sample_weight, incremental=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_fields(type(self), state))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any, incremental: bool) -> Self:
        parameters = [getattr(self, name) for name in self._parameter_constraints]
        if not (incremental and all(map(operator.is_, parameters, self._validated_parameters))):
            self._validate_params()
            self._validated_parameters = parameters
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        reset = not hasattr(self, "coefs_") or not (self.warm_start or incremental)
        if reset or not (self._can_skip_validation(X) and _is_finite_array(y, (len(X),), "biuf")):
            X, y = validate_data(self, X, y, multi_output=True, reset=reset, **INPUT_OPTIONS)
        targets = self._encode_targets(y, reset, incremental)
        weights = self._compute_class_weights(y)
        if sample_weight is not None:
            row_weights = _check_sample_weight(
                sample_weight, X, dtype=np.float64, ensure_non_negative=True
            )
            weights = row_weights if weights is None else row_weights * weights
        if reset or not incremental:  # partial_fit continues the random stream
            self._rng = check_random_state(self.random_state)
        if reset:
            self._initialize(X.shape[1], targets.shape[1], X.dtype)
        elif targets.shape[1] != self.n_outputs_:
            raise ValueError(f"y has {targets.shape[1]} outputs, but n_outputs_={self.n_outputs_}.")

        precision = np.result_type(X.dtype, self.coefs_[0].dtype).name
        rows = EncodedRows(FeatureMatrix(X), np.arange(len(targets)), targets, weights)
        if self.solver == "lbfgs":
            layers = fit_lbfgs(self, self._make_plan(rows, precision, len(targets), 1))
        else:
            train, validation = self._split_validation(rows)
            epochs = 1 if incremental else self.max_iter
            batch_size = self._resolve_batch_size(train.row_count)
            plan = self._make_plan(train, precision, batch_size, epochs)
            layers = StochasticSolver(self, plan, validation, incremental).run()
        if not all(np.isfinite(array).all() for layer in layers for array in layer):
            raise ValueError(
                "Solver produced non-finite parameter weights. The input data may contain large "
                "values and need to be preprocessed, or learning_rate_init may be too high."
            )
        self.coefs_, self.intercepts_ = (list(arrays) for arrays in zip(*layers, strict=True))
        return self

    def _can_skip_validation(self, X: Any) -> bool:
        """Whether `validate_data`, which has a high fixed cost, would return `X` unchanged."""
        return (
            type(X) is np.ndarray
            and X.dtype in FLOAT_DTYPES
            and X.ndim == 2
            and 0 < X.size < MAX_FAST_VALIDATION_SIZE
            and not hasattr(self, "feature_names_in_")
            and _is_finite_array(X, (len(X), self.n_features_in_), "f")
        )

    def _initialize(self, feature_count: int, output_count: int, dtype: Any) -> None:
        hidden = np.ravel(self.hidden_layer_sizes).tolist()
        if not all(isinstance(width, int) and width > 0 for width in hidden):
            raise ValueError(f"hidden_layer_sizes must be > 0, got {hidden}.")
        self.coefs_, self.intercepts_ = [], []
        for shape in pairwise([feature_count, *hidden, output_count]):
            bound = np.sqrt((2 if self.activation == "logistic" else 6) / sum(shape))
            self.coefs_.append(self._rng.uniform(-bound, bound, shape).astype(dtype))
            self.intercepts_.append(self._rng.uniform(-bound, bound, shape[1]).astype(dtype))
        self.n_layers_, self.n_outputs_ = len(hidden) + 2, output_count
        self.n_iter_ = self.t_ = 0
        self.out_activation_ = self._get_output_layer()[0]
        self._optimizer_state: OptimizerState | None = None
        self._split_indices: tuple[NDArray[Any], NDArray[Any]] | None = None
        for name in ("loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"):
            self.__dict__.pop(name, None)

    def _split_validation(self, rows: EncodedRows) -> tuple[EncodedRows, EncodedRows | None]:
        """Return (train, validation). A warm start on as many rows reuses the previous split."""
        if not self.early_stopping:
            return rows, None
        if self._split_indices is None or sum(map(len, self._split_indices)) != rows.row_count:
            self._split_indices = train_test_split(
                rows.row_indices,
                test_size=self.validation_fraction,
                random_state=self._rng,
                stratify=self._get_strata(rows.y),
            )
        train_indices, validation_indices = self._split_indices
        if len(validation_indices) < 2:
            raise ValueError("The validation set is too small. Increase validation_fraction.")
        return rows.select(train_indices), rows.select(validation_indices)

    def _resolve_batch_size(self, row_count: int) -> int:
        if isinstance(self.batch_size, str):
            return min(AUTO_BATCH_SIZE, row_count)
        if self.batch_size > row_count:
            message = f"batch_size={self.batch_size} is clipped to the row count, {row_count}."
            warnings.warn(message, stacklevel=4)
        return int(min(self.batch_size, row_count))

    def _make_plan(
        self, train: EncodedRows, precision: str, batch_size: int, epochs: int
    ) -> TrainingPlan:
        settings = self._make_settings(precision, batch_size, epochs)
        use_dropout = self.dropout > 0 and self.solver != "lbfgs"
        architecture = self._build_architecture(precision)
        optimizer = OPTIMIZERS[settings.optimizer]
        step = TrainingStep(architecture, optimizer, use_dropout, include_l2_in_loss=True)
        input_encoder = InputEncoder(self.n_features_in_)
        scaling = make_identity_scaling(np, self.n_features_in_)
        target_scaler = TargetScaler(np.zeros(self.n_outputs_), np.ones(self.n_outputs_))
        splits = DataSplits[DataSource](MemorySource(train))
        return TrainingPlan([settings], step, input_encoder, scaling, target_scaler, splits)

    def _build_architecture(self, precision: str) -> Architecture:
        widths = (len(self.coefs_[0]), *(len(biases) for biases in self.intercepts_))
        activation = ACTIVATIONS[self.activation.replace("logistic", "sigmoid")]
        activations = (activation,) * (len(widths) - 2)
        return Architecture(widths, activations, self._get_output_layer()[1], precision)

    def _get_layers(self, precision: str) -> list[Layer]:
        pairs = zip(self.coefs_, self.intercepts_, strict=True)
        return [Layer(np.asarray(w, precision), np.asarray(b, precision)) for w, b in pairs]

    def _predict_logits(self, X: Any, needs_outputs: bool = False) -> list[NDArray[Any]]:
        """Return `[logits]`, or `[logits, outputs]` if the row kernel computed both."""
        # The training device may be absent now, so "auto" chooses by job size.
        device = "cpu" if self.device == "cpu" else "auto"
        [results] = predict_chunks(self, X, device, needs_outputs)
        return results

    def _get_kernel_key(self, device: str, is_encoded: bool) -> list[Any] | None:
        if is_encoded or not hasattr(self, "coefs_") or hasattr(self, "feature_names_in_"):
            return None
        return [self.activation, self.out_activation_, *self.coefs_, *self.intercepts_]

    def _get_thread_option(self) -> None:
        return None

    def _iter_matrices(self, X: Any) -> Iterator[FeatureMatrix]:
        if not hasattr(self, "coefs_"):
            check_is_fitted(self, "coefs_")
        if not self._can_skip_validation(X):
            X = validate_data(self, X, reset=False, **INPUT_OPTIONS)
        yield FeatureMatrix(X)

    def _predict_matrix(self, matrix: FeatureMatrix, device: str) -> NDArray[Any]:
        spec = self._get_kernel_spec(matrix.values.dtype)
        spec = spec._replace(members=[self._get_layers(spec.architecture.precision)])
        row_indices = np.arange(matrix.values.shape[0], dtype=np.int32)
        return predict_logits(spec, matrix, row_indices, Settings(device=device))

    def _predict_outputs(self, X: Any) -> NDArray[Any]:
        logits, *outputs = self._predict_logits(X, needs_outputs=True)
        return outputs[0] if outputs else np.asarray(self._get_output_layer()[1].output(np, logits))

    def _get_kernel_spec(self, dtype: Any) -> ForwardSpec:
        dtype = np.float32 if dtype == np.float32 else np.float64
        architecture = self._build_architecture(np.result_type(dtype, self.coefs_[0].dtype).name)
        layers = list(map(Layer, self.coefs_, self.intercepts_))
        scaling = make_identity_scaling(np, architecture.widths[0])
        return ForwardSpec(architecture, [layers], scaling)

    # Hooks for the classifier and the regressor

    def _encode_targets(self, y: Any, reset: bool, incremental: bool) -> NDArray[Any]:
        raise NotImplementedError

    def _get_output_layer(self) -> tuple[str, Loss]:
        raise NotImplementedError

    def _score_outputs(self, outputs: NDArray[Any], targets: NDArray[Any], weights: Any) -> float:
        raise NotImplementedError

    def _compute_class_weights(self, y: Any) -> NDArray[Any] | None:
        return None

    def _get_strata(self, targets: NDArray[Any]) -> NDArray[Any] | None:
        return None


def _is_finite_array(array: Any, shape: tuple[int, ...], kinds: str) -> bool:
    is_compatible = type(array) is np.ndarray and array.shape == shape and array.dtype.kind in kinds
    return is_compatible and bool(np.isfinite(array).all())
