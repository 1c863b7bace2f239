"""Parity of the drop-in estimators with scikit-learn, and their documented differences."""

import inspect
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ann
from ann.backends.cpu.jit import compile_program
from tests.datasets import make_blobs

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, Y = make_blobs(230, spread=2)
X = X.astype(float)
WEIGHTS = np.random.default_rng(0).uniform(0.1, 2, len(Y))
SMALL_OPTIONS = {
    "hidden_layer_sizes": (7,),
    "random_state": 3,
    "batch_size": 32,
    "max_iter": 12,
    "alpha": 0.01,
}
SGD_OPTIONS = {"solver": "sgd", "learning_rate_init": 0.02}

CASES = {
    "adam": ("MLPClassifier", Y, {}),
    "binary, early stopping": (
        "MLPClassifier",
        Y == 1,
        {"early_stopping": True, "n_iter_no_change": 3},
    ),
    "multilabel": ("MLPClassifier", X[:, :3] > 1, {"activation": "logistic", **SGD_OPTIONS}),
    "invscaling": (
        "MLPClassifier",
        Y,
        {"learning_rate": "invscaling", "shuffle": False, **SGD_OPTIONS},
    ),
    "adaptive": (
        "MLPClassifier",
        Y,
        {
            "learning_rate": "adaptive",
            "tol": 0.1,
            "n_iter_no_change": 1,
            "max_iter": 99,
            **SGD_OPTIONS,
        },
    ),
    "lbfgs": ("MLPClassifier", Y, {"solver": "lbfgs", "activation": "tanh"}),
    "regression": (
        "MLPRegressor",
        X[:, :2] ** 2 / 9,
        {"nesterovs_momentum": False, "early_stopping": True, **SGD_OPTIONS},
    ),
    "poisson": (
        "MLPRegressor",
        Y,
        {"loss": "poisson", "hidden_layer_sizes": (), "batch_size": "auto"},
    ),
}


def assert_same_fit(actual, expected):
    for name in ("coefs_", "intercepts_"):
        for actual_array, expected_array in zip(
            getattr(actual, name), getattr(expected, name), strict=True
        ):
            np.testing.assert_allclose(actual_array, expected_array, atol=1e-9, strict=True)
    for name in (name for name in vars(expected) if name.endswith("_") and name[0] != "_"):
        if name == "out_activation_":
            assert actual.out_activation_ == expected.out_activation_
        elif name not in ("coefs_", "intercepts_"):
            assert getattr(actual, name) == pytest.approx(getattr(expected, name), abs=1e-9), name
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), atol=1e-8, strict=True)


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("case", CASES)
def test_same_seed_matches_sklearn(case, weights):
    class_name, y, options = CASES[case]
    fits = (
        getattr(module, class_name)(**SMALL_OPTIONS | options).fit(X, y, weights)
        for module in (ann, sklearn.neural_network)
    )
    assert_same_fit(*fits)


def test_warm_start_and_partial_fit_match_sklearn():
    def fit_in_stages(module):
        mlp = module.MLPClassifier(**SMALL_OPTIONS | {"random_state": np.random.RandomState(1)})
        mlp.partial_fit(X[:64], Y[:64], classes=[0, 1, 2]).partial_fit(X[64:128], Y[64:128])
        restored = pickle.loads(pickle.dumps(mlp))
        return restored.set_params(warm_start=True).fit(X, Y).partial_fit(X, Y)

    assert_same_fit(fit_in_stages(ann), fit_in_stages(sklearn.neural_network))


@pytest.mark.parametrize("class_name", ["MLPClassifier", "MLPRegressor"])
def test_constructor_signature_matches_sklearn(class_name):
    actual, expected = (
        inspect.signature(getattr(module, class_name)).parameters
        for module in (ann, sklearn.neural_network)
    )
    assert [(p.name, p.kind, p.default) for p in actual.values() if p.name in expected] == [
        (p.name, p.kind, p.default) for p in expected.values()
    ]


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sparse_input_matches_dense(solver, monkeypatch):
    monkeypatch.setattr("ann.backends.SparseBatches.get_max_steps", lambda _: 2)
    options, x = (
        SMALL_OPTIONS | {"solver": solver, "dropout": 0.2, "early_stopping": True},
        X * (X > 1),
    )
    dense, sparse = (
        ann.MLPClassifier(**options).fit(convert(x), Y)
        for convert in (np.array, scipy.sparse.csc_array)
    )
    np.testing.assert_array_equal(sparse.coefs_[0], dense.coefs_[0])
    np.testing.assert_allclose(
        sparse.predict_proba(scipy.sparse.coo_matrix(x)), dense.predict_proba(x)
    )


def test_sparse_input_is_not_fully_densified():
    x = scipy.sparse.random_array((20_000, 4000), density=0.001, format="csr", rng=0)
    tracemalloc.start()
    ann.MLPRegressor(hidden_layer_sizes=2, max_iter=1).fit(x, x.sum(axis=1)).predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 4000 * 8 / 4


def test_grid_search_compiles_once_and_runs_in_parallel():
    pipeline = make_pipeline(StandardScaler(), ann.MLPClassifier((5,), random_state=0))
    grid = {"mlpclassifier__alpha": [1e-4, 1e3], "mlpclassifier__learning_rate_init": [0.01, 0.02]}
    before = compile_program.cache_info().misses
    serial = GridSearchCV(pipeline, grid, cv=3, refit=False).fit(X, Y)
    assert compile_program.cache_info().misses == before + 1
    parallel = GridSearchCV(pipeline, grid, cv=3, n_jobs=2).fit(X, Y)
    assert parallel.best_score_ == serial.best_score_ > 0.8
    assert parallel.best_params_["mlpclassifier__alpha"] == 1e-4


def test_warm_start_reuses_validation_split():
    mlp = ann.MLPClassifier(
        **SMALL_OPTIONS | {"random_state": None}, warm_start=True, early_stopping=True
    )
    validation_indices = mlp.fit(X, Y)._split_indices[1]
    mlp.best_validation_score_ = 2.0  # a stale score that no epoch can exceed
    mlp.fit(X, Y)
    assert mlp.best_validation_score_ == mlp.score(X[validation_indices], Y[validation_indices])


def test_partial_fit_reshuffles_follows_learning_rate_and_allows_absent_class():
    def fit_three_batches(random_state):
        mlp = ann.MLPClassifier(**SMALL_OPTIONS | {"random_state": random_state}, warm_start=True)
        mlp.partial_fit(X, Y, classes=[0, 1, 2]).partial_fit(X, Y)
        return mlp.partial_fit(X[Y > 0], Y[Y > 0])

    mlp = fit_three_batches(3)
    before = mlp.coefs_[0]
    np.testing.assert_array_equal(before, fit_three_batches(np.random.RandomState(3)).coefs_[0])
    mlp.set_params(learning_rate_init=1e-12).partial_fit(X, Y)
    np.testing.assert_allclose(mlp.coefs_[0], before, atol=1e-9)


def test_early_stopping_and_solver_can_change_between_calls():
    mlp = ann.MLPClassifier(**SMALL_OPTIONS, warm_start=True, solver="lbfgs").fit(X, Y)
    for early_stopping in (True, False, True):
        mlp.set_params(solver="adam", early_stopping=early_stopping).fit(X, Y)
    assert mlp.score(X, Y) > 0.8


def test_zero_weights_are_accepted_and_negative_values_raise():
    weights = (np.arange(len(Y)) >= 64).astype(float)
    assert np.isfinite(ann.MLPClassifier(**SMALL_OPTIONS, shuffle=False).fit(X, Y, weights).loss_)
    with pytest.raises(ValueError, match="Negative values"):
        ann.MLPClassifier().fit(X, Y, weights - 0.5)
    with pytest.raises(ValueError, match="negative values"):
        ann.MLPRegressor("poisson").fit(X, Y - 1)


def test_class_weight_equals_sample_weight():
    by_class = ann.MLPClassifier(**SMALL_OPTIONS, class_weight={1: 4}).fit(X, Y)
    by_row = ann.MLPClassifier(**SMALL_OPTIONS).fit(X, Y, np.where(Y == 1, 4, 1))
    np.testing.assert_array_equal(by_class.coefs_[0], by_row.coefs_[0])


def test_divergence_under_early_stopping_warns():
    mlp = ann.MLPRegressor(
        **SMALL_OPTIONS,
        activation="identity",
        solver="sgd",
        learning_rate_init=9,
        early_stopping=True,
    )
    with pytest.warns(ConvergenceWarning, match="diverged"):
        mlp.fit(X, X[:, 0])
    assert np.isfinite(mlp.coefs_[0]).all()


def test_automatic_estimators_accept_raw_dataframe():
    color = np.array(["red", "Green", None], object)[Y]
    table = pd.DataFrame({"colour": color, "size": np.where(Y == 2, np.nan, X[:, 3] * 1e6)})
    labels = np.array(["a", "b", "c"])[Y]
    classifier = ann.Classifier(epochs=20, ensemble=4, compile=False).fit(
        table, labels, validation=(table, labels)
    )
    assert pickle.loads(pickle.dumps(classifier)).score(table[["size", "colour"]], labels) == 1
    regressor = ann.Regressor(epochs=40, ensemble=4, compile=False).fit(table, Y * 1e5)
    assert regressor.score(table, Y * 1e5) > 0.95
