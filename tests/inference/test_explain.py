import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import logit

import ann
from ann.core.network import Layer
from ann.inference.explain import explainer
from scripts.bench.explain import compute_exact_values
from tests.examples import get_digit_model

QUICK_OPTIONS = {
    "preset": "plain",
    "preprocess": "auto",
    "hidden": 32,
    "learning_rate": 0.01,
    "schedule": "linear",
    "epochs": 3,
    "batch_size": 64,
    "compile": False,
}
COLOR_EFFECTS = {"red": 2.0, "green": 0.0, "blue": -1.0}


def make_table(row_count=1500):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(row_count, 4)), columns=["a", "b", "c", "noise"])
    x["a"] += 10
    x["color"] = rng.choice(list(COLOR_EFFECTS), row_count)
    x["constant"] = 1
    x["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=row_count), "D")
    return x, 3 * x.a + 2 * x.b * x.c + x.color.map(COLOR_EFFECTS)


@cache
def get_table_model():
    return ann.train(*make_table(), **QUICK_OPTIONS | {"epochs": 40})


def train_random_model(column_count, make_targets=lambda x: x[:, 0] * x[:, -1], **options):
    x = np.random.default_rng(0).normal(size=(600, column_count))
    return ann.train(x, make_targets(x), **QUICK_OPTIONS | options), x


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def test_contributions_match_a_known_function():
    (x, y), model = make_table(), get_table_model()
    actual = model.explain(x[100:300])
    assert list(actual) == [*x, "baseline"] and actual.index.equals(x.index[100:300])
    np.testing.assert_allclose(actual.sum(axis=1), model.predict(x[100:300]), rtol=1e-5)
    color = x.color.map(COLOR_EFFECTS)
    expected = {"a": 3 * (x.a - x.a.mean()), "color": color - color.mean()}
    for name, values in expected.items():
        assert compute_relative_error(actual[name], values[100:300]) < 0.08
    for name in "bc":  # an interaction is shared equally
        assert compute_relative_error(actual[name], (x.b * x.c)[100:300]) < 0.3
    assert actual[["noise", "day"]].abs().mean().max() < 0.1
    assert not actual.constant.any()
    np.testing.assert_allclose(actual.baseline, y.mean(), atol=0.1 * y.std())


@pytest.mark.parametrize(
    ("column_count", "samples", "max_error"),
    [(1, None, 1e-5), (2, None, 1e-5), (6, None, 0.08), (6, 2000, 0.01)],
)
def test_estimate_converges_to_exact_shapley_values(column_count, samples, max_error):
    model, x = train_random_model(column_count)
    expected = [compute_exact_values(model.predict, row, x[-16:]) for row in x[:5]]
    actual = model.explain(x[:5], background=x[-16:], samples=samples)
    assert compute_relative_error(actual.iloc[:, :-1], expected) < max_error
    np.testing.assert_allclose(actual.baseline, model.predict(x[-16:]).mean(), atol=1e-6)


@pytest.mark.parametrize("column_count", [20, 300])
def test_linear_model_is_exact_with_one_sample(column_count):
    model, x = train_random_model(column_count, hidden=(), preprocess="none")
    expected = (x[:9] - x[-50:].mean(axis=0)) * model.weights[0][:, 0]
    actual = model.explain(x[:9], background=x[-50:], samples=1)
    np.testing.assert_allclose(actual.iloc[:, :-1], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("make_targets", "options", "link"),
    [
        (lambda x: x[:, 0] * x[:, 1], {"ensemble": 2, "hidden": (16, 8)}, lambda value: value),
        (lambda x: np.exp(x[:, 0] / 4), {"target_transform": "log"}, np.log),
        (lambda x: x[:, :3].argmax(axis=1), {}, logit),
        (lambda x: x[:, 0] > 0, {"loss": "binary-cross-entropy"}, logit),
        (lambda x: x[:, :3] > 0, {}, logit),
    ],
)
def test_wide_rows_match_a_path_integral_of_finite_differences(make_targets, options, link):
    options = options | {"activation": "tanh", "preprocess": "standard", "precision": "float64"}
    model, x = train_random_model(150, make_targets, **options)
    row, reference, label = (
        0.3 * x[0],
        0.3 * x[1],
        None if model.classes is None else model.classes[0],
    )

    def predict(rows):
        return model.predict(rows) if label is None else model.predict_proba(rows)[:, 0]

    path = reference + (np.arange(20)[:, None, None] + 0.5) / 20 * (row - reference)
    steps = 1e-4 * np.diag(row - reference)
    above, below = (link(predict((path + sign * steps).reshape(-1, 150))) for sign in (1, -1))
    expected = (above - below).reshape(20, 150).mean(axis=0)
    expected *= np.diff(predict(np.array([reference, row]))) / expected.sum()
    actual = model.explain(row, label, background=reference)
    assert compute_relative_error(actual.iloc[0, :-1], expected) < 0.01


def test_wide_table_with_embedding_and_trend_matches_a_known_function():
    x = pd.DataFrame(np.random.default_rng(0).normal(size=(3000, 140))).add_prefix("x")
    x.loc[::9, "x1"] = np.nan  # its indicator shifts the later features
    options = QUICK_OPTIONS | {"embedding": 2, "extrapolate": True, "hidden": 8, "epochs": 6}
    model = ann.train(x, 5 * x.x70 - 2 * x.x139, **options)
    rows = x[:20].assign(x70=np.linspace(-12, 12, 20))
    actual = model.explain(rows)
    assert compute_relative_error(actual.x70, 5 * rows.x70) < 0.1
    assert compute_relative_error(actual.x139, -2 * rows.x139) < 0.3
    np.testing.assert_allclose(actual.sum(axis=1), model.predict(rows), atol=1e-3)


@pytest.mark.parametrize("column_count", [5, 200])
def test_members_may_differ_in_width(column_count):
    model, x = train_random_model(column_count, ensemble=2)
    (weights, biases), last = model.members[1]
    model.members[1] = [Layer(weights[:, :9], biases[:9]), Layer(last.weights[:9], last.biases)]
    np.testing.assert_allclose(model.explain(x[:3]).sum(axis=1), model.predict(x[:3]), atol=1e-5)


@pytest.mark.parametrize("column_count", [5, 200])
@pytest.mark.parametrize("loss", ["cross-entropy", "quadratic", "perceptron"])
def test_class_contributions_sum_to_the_probability(column_count, loss):
    labels = np.array(["x", "y", "z"])
    model, x = train_random_model(column_count, lambda x: labels[x[:, :3].argmax(1)], loss=loss)
    probabilities = model.predict_proba(x[:20])
    predicted = probabilities[labels == model.predict(x[:20])[:, None]]
    np.testing.assert_allclose(model.explain(x[:20]).sum(axis=1), predicted, atol=1e-5)
    actual = model.explain(x[:20], label="y").sum(axis=1)
    np.testing.assert_allclose(actual, probabilities[:, 1], atol=1e-5)


def test_predicted_class_follows_the_decision_threshold():
    model, x = train_random_model(3, lambda x: x[:, 0] > 0, decision_threshold=0.05)
    probabilities, is_positive = model.predict_proba(x[:99]), model.predict(x[:99])
    assert np.any(is_positive & (probabilities[:, 1] < 0.5))
    expected = np.where(is_positive, probabilities[:, 1], probabilities[:, 0])
    np.testing.assert_allclose(model.explain(x[:99]).sum(axis=1), expected, atol=1e-5)


def test_one_of_several_targets_is_selected_by_name_or_index():
    x, y = make_table(200)
    model = ann.train(x.assign(u=y, v=-x.b), target=["u", "v"], **QUICK_OPTIONS)
    for target in ("v", 1):
        actual = model.explain(x[:5], target=target).sum(axis=1)
        np.testing.assert_allclose(actual, model.predict(x[:5])[:, 1], atol=1e-5)
    with pytest.raises(ValueError, match="Set target to one of 'u'"):
        model.explain(x)


def test_row_does_not_depend_on_the_others_or_the_chunk_size(monkeypatch):
    x, model = make_table(30)[0], get_table_model()
    expected = model.explain(x)
    np.testing.assert_allclose(model.explain(x.iloc[7].to_dict()), expected[7:8], atol=1e-4)
    monkeypatch.setattr(explainer, "CELLS_PER_CHUNK", 200)
    np.testing.assert_allclose(
        model.explain(x[:20], samples=3), model.explain(x, samples=3)[:20], atol=1e-4
    )


@pytest.mark.parametrize("column_count", [40, 2000])
def test_zeros_of_sparse_rows_contribute_nothing(column_count):
    x = sparse.random_array((300, column_count), density=0.05, rng=0, format="csr")
    model = ann.train(x, x @ np.ones(column_count), **QUICK_OPTIONS)
    actual = model.explain(x[:20])
    np.testing.assert_array_equal(actual.iloc[:, :-1] != 0, x[:20].toarray() != 0)
    np.testing.assert_allclose(actual.sum(axis=1), model.predict(x[:20]), atol=1e-4)


def test_text_and_a_category_with_many_values_are_one_column_each():
    rng = np.random.default_rng(0)
    words = rng.choice([f"word{index}" for index in range(40)], (2000, 6))
    is_good, stores = rng.random(2000) < 0.5, rng.integers(300, size=2000)
    reviews = [
        " ".join([*row, "excellent" * good])
        for row, good in zip(words, is_good.tolist(), strict=True)
    ]
    x = pd.DataFrame({"review": reviews, "store": [f"s{index}" for index in stores]})
    y = 4.0 * is_good + 2 * (stores % 2) + rng.normal(0, 0.1, 2000)
    options = {"text_columns": "review", "categorical_columns": "store", "validation": 0.2}
    model = ann.train(x, y, **QUICK_OPTIONS | options | {"epochs": 12})
    actual = model.explain(x[:200])
    assert list(actual) == ["review", "store", "baseline"]
    np.testing.assert_allclose(actual.sum(axis=1), model.predict(x[:200]), atol=1e-4)
    for name, values, expected in [("review", is_good, 4), ("store", stores % 2, 2)]:
        assert np.polyfit(1.0 * values[:200], actual[name], 1)[0] == pytest.approx(
            expected, rel=0.15
        )
    assert model.explain(x[:1].assign(review="")).review.item() == 0
    assert model.compute_importance(x[:200], y[:200]).importance.is_monotonic_decreasing
    assert np.all(np.diff(model.predict_interval(x[:9]), axis=0) > 0)
    assert len(model.plot_explanation(x).axes[0].patches) == 2


def test_pixels_with_positive_contributions_support_the_prediction():
    model, images = get_digit_model(), ann.load_data("sample").x_test[:30].reshape(30, -1)
    actual, probabilities = model.explain(images), model.predict_proba(images)
    np.testing.assert_allclose(actual.sum(axis=1), probabilities.max(axis=1), atol=1e-5)
    top_pixels = np.argsort(-actual.iloc[:, :-1].to_numpy(), axis=1)[:, :40]
    erased = images.copy()
    np.put_along_axis(erased, top_pixels, 0, axis=1)
    assert np.mean(model.predict(erased) == model.predict(images)) < 0.5


def test_streamed_rows_equal_those_in_memory(load_streamed, tmp_path):
    x, model = make_table(400)[0], get_table_model()
    x.to_csv(tmp_path / "data.csv", index=False)
    data = load_streamed(tmp_path / "data.csv", expected=model.expected, labelled=False)
    np.testing.assert_allclose(
        model.explain(data, samples=2), model.explain(x, samples=2), atol=1e-4
    )


def test_background_keeps_correlations_but_no_training_row():
    rng = np.random.default_rng(0)
    x = rng.integers(10, size=(2000, 12)).astype(float)
    x[:, 1:4] += 3 * x[:, :1]
    background = ann.train(x, x[:, 0], **QUICK_OPTIONS).background.values
    assert not (background[:, None] == x).all(axis=2).any()
    np.testing.assert_allclose(background.mean(axis=0), x.mean(axis=0), atol=0.2)
    assert np.corrcoef(background[:, :2].T)[0, 1] > 0.7


def test_explanation_survives_saving_and_pickling(tmp_path):
    x, model = make_table(5)[0], get_table_model()
    model.save(tmp_path / "model.safetensors")
    for restored in (ann.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(restored.explain(x), model.explain(x))


def test_model_without_background_compares_with_the_medians():
    x, model = make_table()[0], replace(get_table_model(), background=None)
    actual = model.explain(x[:50])
    assert compute_relative_error(actual.a, 3 * (x.a[:50] - x.a.median())) < 0.1
    np.testing.assert_allclose(actual.sum(axis=1), model.predict(x[:50]), rtol=1e-5)


def test_input_named_baseline_is_renamed():
    x, y = make_table(100)
    x = x.rename(columns={"a": "baseline"})
    actual = ann.train(x, y, **QUICK_OPTIONS).explain(x[:1])
    assert actual.columns[0] == "baseline (input)" and actual.columns.is_unique


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "x"}, "label needs a classification model"),
        ({"target": 1}, "target=1 is not one of"),
        ({"samples": 0}, "samples must be a positive integer"),
        ({"background": pd.DataFrame({"a": [1]})}, "background lacks the columns"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        get_table_model().explain(make_table(5)[0], **options)


def test_unknown_label_raises():
    with pytest.raises(ValueError, match="label=11 is not one of the model's classes: '0'"):
        get_digit_model().explain(np.zeros((28, 28)), label=11)


def test_waterfall_leads_from_the_baseline_to_the_prediction():
    x, model = make_table(5)[0], get_table_model()
    expected = model.explain(x).iloc[3].drop(["baseline", "constant"]).abs()
    [axes] = model.plot_explanation(x, 3).axes
    np.testing.assert_allclose(
        [bar.get_width() for bar in axes.patches], sorted(expected)[::-1], atol=1e-4
    )
    assert f"color = {x.color[3]}" in [label.get_text() for label in axes.get_yticklabels()]
    assert axes.lines[-1].get_xdata()[0] == pytest.approx(model.predict(x)[3], rel=1e-5)
    with pytest.raises(ValueError, match="the input has 5 rows"):
        model.plot_explanation(x, 5)
