"""The metrics equal scikit-learn's on the same predictions."""

import tracemalloc

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as reference

from ann.config.metric_names import RANKING_METRICS
from ann.core.losses import LOSSES
from ann.inference import score_store
from ann.inference.decisions import compute_probabilities, decide_labels, tune_threshold
from ann.inference.metrics import MetricAccumulator, compute_metric_error, get_metric_names
from ann.preprocessing.targets import LabelEncoder, MultilabelEncoder, TargetScaler

SOFTMAX = LOSSES["classification"]["cross-entropy"]
SIGMOID = LOSSES["multilabel"]["binary-cross-entropy"]
ROW_COUNT = 300
WEIGHTS = np.random.default_rng(1).integers(0, 4, ROW_COUNT) * 0.3

parametrize_weights = pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["equal", "weighted"])


@pytest.fixture(params=["memory", "file", "merge"])
def set_store_limits(request, monkeypatch):
    if request.param != "memory":
        monkeypatch.setattr(score_store, "MAX_BUFFER_BYTES", 640)
    if request.param == "merge":
        monkeypatch.setattr(score_store, "MAX_SORT_ROWS", 32)
        monkeypatch.setattr(score_store, "INDEX_STRIDE", 4)


def make_class_logits(class_count, row_count=ROW_COUNT):
    """Return integer logits, whose probabilities have many ties, and (rows, 1) labels."""
    rng = np.random.default_rng(0)
    y = (class_count * rng.random(row_count) ** 2).astype(np.int32)
    logits = rng.integers(-2, 2, (row_count, class_count)).astype(float)
    logits[np.arange(row_count), y] += 1
    return logits, y[:, None]


def make_multilabel_logits():
    rng = np.random.default_rng(0)
    y = (rng.random((ROW_COUNT, 11)) < 0.2).astype(float)
    return rng.integers(-3, 2, y.shape) + y, y


def accumulate_metrics(encoder, loss, logits, y, weights=None, chunk_count=3):
    accumulator = MetricAccumulator(encoder, loss, None, get_metric_names(encoder))
    for rows in np.array_split(np.arange(len(y)), chunk_count):
        accumulator.add(logits[rows], y[rows], None if weights is None else weights[rows])
    return accumulator.compute_values()


@parametrize_weights
@pytest.mark.usefixtures("set_store_limits")
@pytest.mark.parametrize("class_count", [2, 3, 12])
def test_classification_metrics_match_sklearn(class_count, weights):
    logits, y = make_class_logits(class_count)
    labels, predicted, options = y[:, 0], logits.argmax(1), {"sample_weight": weights}
    scores = SOFTMAX.output(np, logits)
    np.testing.assert_allclose(scores, softmax(logits, axis=1))
    scores /= scores.sum(axis=1, keepdims=True)  # as `predict_proba`, whose rounding decides ties
    ranked = scores[:, 1] if class_count == 2 else scores
    expected = {
        "accuracy": reference.accuracy_score(labels, predicted, **options),
        "balanced_accuracy": reference.balanced_accuracy_score(labels, predicted, **options),
        "f1": reference.f1_score(labels, predicted, average="macro", **options),
        "log_loss": reference.log_loss(labels, scores, **options),
        "roc_auc": reference.roc_auc_score(labels, ranked, multi_class="ovr", **options),
    }
    if class_count == 2:
        expected["average_precision"] = reference.average_precision_score(labels, ranked, **options)
    encoder = LabelEncoder(np.arange(class_count))
    assert accumulate_metrics(encoder, SOFTMAX, logits, y, weights) == pytest.approx(
        expected, 1e-12
    )


@parametrize_weights
@pytest.mark.usefixtures("set_store_limits")
def test_multilabel_metrics_match_sklearn(weights):
    logits, y = make_multilabel_logits()
    scores, predicted, options = expit(logits), logits > 0, {"sample_weight": weights}

    def average_labels(function, predictions):
        pairs = zip(y.T, predictions.T, strict=True)
        return np.mean([function(*pair, **options) for pair in pairs])

    expected = {
        "accuracy": reference.accuracy_score(y, predicted, **options),
        "balanced_accuracy": average_labels(reference.balanced_accuracy_score, predicted),
        "f1": reference.f1_score(y, predicted, average="macro", **options),
        "log_loss": average_labels(reference.log_loss, scores),
        "roc_auc": reference.roc_auc_score(y, scores, **options),
        "average_precision": reference.average_precision_score(y, scores, **options),
    }
    actual = accumulate_metrics(MultilabelEncoder(np.arange(11)), SIGMOID, logits, y, weights)
    assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_absent_classes_are_left_out_of_the_averages():
    logits, y = make_class_logits(3)
    noise = np.random.default_rng(2).normal(size=(ROW_COUNT, 5))
    logits = np.hstack([logits, np.full((ROW_COUNT, 2), [0, -20])]) + noise  # 4 is never predicted
    labels, predicted, scores = y[:, 0], logits.argmax(1), softmax(logits, axis=1)
    actual = accumulate_metrics(LabelEncoder(np.arange(5)), SOFTMAX, logits, y)
    assert set(predicted) == {0, 1, 2, 3}
    assert actual["f1"] == pytest.approx(reference.f1_score(labels, predicted, average="macro"))
    expected = reference.balanced_accuracy_score(labels, predicted)
    assert actual["balanced_accuracy"] == pytest.approx(expected)
    areas = [reference.roc_auc_score(labels == index, scores[:, index]) for index in range(3)]
    assert actual["roc_auc"] == pytest.approx(np.mean(areas))


def test_roc_auc_of_one_class_is_none_and_selection_uses_the_log_loss():
    logits, y = make_class_logits(2)
    arguments = LabelEncoder(np.arange(2)), SOFTMAX, logits, y * 0
    values = accumulate_metrics(*arguments)
    assert values["roc_auc"] is None and values["average_precision"] == 0
    assert compute_metric_error("roc_auc", *arguments) == pytest.approx(values["log_loss"])


def test_saturated_float32_probabilities_are_clipped_as_in_sklearn():
    logits, y = make_class_logits(2)
    logits = (100 * logits).astype(np.float32)
    expected = reference.log_loss(y, softmax(logits, axis=1))
    actual = compute_metric_error("log_loss", LabelEncoder(np.arange(2)), SOFTMAX, logits, y)
    assert actual == pytest.approx(expected, rel=1e-6)


@parametrize_weights
def test_regression_errors_match_sklearn(weights):
    rng = np.random.default_rng(0)
    targets = rng.normal(50, 7, (ROW_COUNT, 1))
    scaler = TargetScaler.fit(targets, has_log_link=False)
    y = scaler.encode(targets)
    logits = y + rng.normal(size=y.shape)
    pair, loss = (targets, scaler.decode(logits)), LOSSES["regression"]["quadratic"]
    expected = {
        "rmse": reference.root_mean_squared_error(*pair, sample_weight=weights),
        "mae": reference.mean_absolute_error(*pair, sample_weight=weights),
        "r2": 1 - reference.r2_score(*pair, sample_weight=weights),
    }
    actual = {
        name: compute_metric_error(name, scaler, loss, logits, y, weights) for name in expected
    }
    assert actual == pytest.approx(expected)


def test_memory_of_roc_auc_does_not_grow_with_the_class_count(monkeypatch):
    monkeypatch.setattr(score_store, "MAX_BUFFER_BYTES", 2**17)
    logits, y = make_class_logits(400, row_count=4000)
    tracemalloc.start()
    accumulate_metrics(LabelEncoder(np.arange(400)), SOFTMAX, logits, y, chunk_count=80)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < logits.nbytes / 8


def test_merged_ranking_of_sorted_rows_is_exact_in_bounded_memory(monkeypatch):
    for name, value in {
        "MAX_BUFFER_BYTES": 2**12,
        "MAX_SORT_ROWS": 2**12,
        "INDEX_STRIDE": 64,
    }.items():
        monkeypatch.setattr(score_store, name, value)
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(2, dtype=np.int32), 100_000)[:, None]
    logits = (8 * (rng.normal(size=y.shape) + y)).astype(np.float32)  # a tenth saturate at 1
    accumulator = MetricAccumulator(LabelEncoder(np.arange(2)), SIGMOID, None, RANKING_METRICS)
    tracemalloc.start()
    for start in range(0, len(y), 1000):
        accumulator.add(logits[start : start + 1000], y[start : start + 1000])
    values = accumulator.compute_values()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    scores = compute_probabilities(SIGMOID, logits)[:, 1].astype(
        float
    )  # sklearn sums in this dtype
    assert values["roc_auc"] == pytest.approx(reference.roc_auc_score(y, scores), rel=1e-12)
    expected = reference.average_precision_score(y, scores)
    assert values["average_precision"] == pytest.approx(expected, rel=1e-12)
    assert peak_bytes < logits.nbytes


def test_roc_auc_is_none_above_the_score_limit(monkeypatch):
    monkeypatch.setattr(score_store, "MAX_SCORE_COUNT", 2 * ROW_COUNT)
    values = accumulate_metrics(LabelEncoder(np.arange(3)), SOFTMAX, *make_class_logits(3))
    assert values["roc_auc"] is None and values["log_loss"] > 0


@parametrize_weights
@pytest.mark.parametrize("metric", ["f1", "balanced_accuracy"])
@pytest.mark.parametrize("is_multilabel", [False, True])
def test_tuned_threshold_matches_exhaustive_search(is_multilabel, metric, weights):
    logits, y = make_multilabel_logits() if is_multilabel else make_class_logits(2)
    loss = SIGMOID if is_multilabel else SOFTMAX
    scores = loss.output(np, logits)[:, -1]

    def compute_score(predicted):
        if metric == "f1":
            average = "binary" if is_multilabel else "macro"
            return reference.f1_score(y[:, -1], predicted, average=average, sample_weight=weights)
        return reference.balanced_accuracy_score(y[:, -1], predicted, sample_weight=weights)

    threshold = tune_threshold(metric, loss, logits, y, weights)
    predicted = decide_labels(loss, logits, is_multilabel, threshold).reshape(y.shape)[:, -1]
    expected = max(compute_score(scores >= value) for value in np.unique(scores))
    assert compute_score(predicted) == pytest.approx(expected)
