import numpy as np
import pytest
from scipy import sparse
from sklearn.inspection import permutation_importance

import ann
from tests.inference.test_explain import QUICK_OPTIONS, get_table_model, make_table


def test_importance_matches_a_known_function():
    x, y = make_table()
    actual = get_table_model().compute_importance(x, y)
    assert list(actual.index) == list(x) and list(actual) == ["importance", "std"]
    rmse = actual.importance + get_table_model().evaluate(x, y)["rmse"]
    # Shuffling a term gives an error with twice its variance.
    np.testing.assert_allclose(
        rmse[["a", "b", "c", "color"]], np.sqrt([18, 8, 8, 28 / 9]), rtol=0.1
    )
    assert actual.importance[["noise", "day"]].max() < 0.1
    assert not actual.loc["constant"].any() and 0 < actual["std"]["a"] < 0.3


@pytest.mark.parametrize(
    ("estimator_class", "make_targets", "metric", "scoring"),
    [
        (ann.Regressor, lambda x: 1e3 * x[:, :2], "mae", "neg_mean_absolute_error"),
        (ann.Classifier, lambda x: x[:, :3].argmax(axis=1), None, "neg_log_loss"),
        (ann.Classifier, lambda x: (x[:, :2] > 0).astype(int), "accuracy", "accuracy"),
    ],
)
def test_importance_matches_scikit_learn(estimator_class, make_targets, metric, scoring):
    x = np.random.default_rng(0).normal(size=(1500, 4))
    y = make_targets(x)
    estimator = estimator_class(**QUICK_OPTIONS).fit(x, y)
    expected = permutation_importance(estimator, x, y, scoring=scoring, random_state=0)
    actual = estimator.compute_importance(x, y, metric=metric).importance
    tolerance = 0.06 * expected.importances_mean.max()
    np.testing.assert_allclose(actual, expected.importances_mean, atol=tolerance)


def test_sparse_rows_equal_dense_ones():
    x = sparse.random_array((300, 50), density=0.1, rng=0, format="csr")
    y = x @ np.arange(50)
    model = ann.train(x, y, **QUICK_OPTIONS)
    expected = model.compute_importance(x.toarray(), y)
    np.testing.assert_allclose(model.compute_importance(x, y), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (9, {"metric": "accuracy"}, "metric must be rmse or mae"),
        (9, {"repeats": 0}, "repeats must be an integer"),
        (9, {"max_rows": 1}, "max_rows must be an integer"),
        (1, {}, "x has one row"),
    ],
)
def test_invalid_arguments_raise(row_count, options, message):
    with pytest.raises(ValueError, match=message):
        get_table_model().compute_importance(*make_table(row_count), **options)


def test_estimator_methods_equal_those_of_its_model():
    x, y = make_table(200)
    regressor = ann.Regressor(validation=0.3, **QUICK_OPTIONS).fit(x, y)
    assert regressor.explain(x[:3], background=x).equals(
        regressor.model_.explain(x[:3], background=x)
    )
    np.testing.assert_array_equal(
        regressor.predict_interval(x, 0.8), regressor.model_.predict_interval(x, 0.8)
    )
    with pytest.raises(ValueError, match="not fitted"):
        ann.Regressor().explain(x)
