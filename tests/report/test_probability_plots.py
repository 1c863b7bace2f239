"""The probability curves against scikit-learn's, and the metric that leads a summary."""

import numpy as np
import pytest
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

import ann
from ann.cli.output import format_scores
from ann.config.settings import Settings
from ann.inference.headline import order_metrics
from tests.report.conftest import QUICK_OPTIONS
from tests.report.test_page import get_rows, get_sections, parse_html

rng = np.random.default_rng(0)
X = rng.integers(-3, 4, (1200, 2)).astype(np.float32)  # 49 distinct rows, so many scores are equal
Y = (X @ [1, 0.4] + rng.normal(size=1200) > 2).astype(int)


@pytest.fixture(scope="module")
def model():
    options = QUICK_OPTIONS | {"hidden": 8, "epochs": 20, "decision_threshold": 0.3}
    return ann.train(X[:600], Y[:600], test_data=(X[600:], Y[600:]), **options)


def test_roc_curve_has_sklearns_area_and_marks_the_threshold(model):
    axes = model.plot("roc", X[:150], Y[:150]).axes[0]
    expected = reference.roc_auc_score(Y[:150], model.predict_proba(X[:150])[:, 1])
    assert reference.auc(*axes.lines[0].get_data()) == pytest.approx(expected)
    rates = reference.confusion_matrix(Y[:150], model.predict(X[:150]), normalize="true")[:, 1]
    np.testing.assert_allclose(axes.collections[0].get_offsets()[0], rates)


def test_precision_recall_curve_has_sklearns_average_precision(model):
    curve, baseline = model.plot("precision_recall", X[:150], Y[:150]).axes[0].lines
    expected = reference.average_precision_score(Y[:150], model.predict_proba(X[:150])[:, 1])
    assert reference.auc(*curve.get_data()) == pytest.approx(expected)
    assert baseline.get_ydata()[0] == pytest.approx(Y[:150].mean())


def test_threshold_curves_match_the_predictions(model):
    precision, recall, _, marker = model.plot("threshold", X, Y).axes[0].lines
    assert marker.get_xdata()[0] == 0.3
    for line, function in (
        (precision, reference.precision_score),
        (recall, reference.recall_score),
    ):
        assert np.interp(0.3, *line.get_data()) == pytest.approx(function(Y, model.predict(X)))


def test_calibration_curve_matches_sklearn(model):
    x = X + np.random.default_rng(1).normal(0, 0.1, X.shape)
    scores = model.predict_proba(x)[:, 1]
    observed, predicted = calibration_curve(Y, scores, n_bins=10, strategy="quantile")
    line = model.plot("calibration", x, Y).axes[0].lines[0]
    np.testing.assert_allclose(line.get_data(), [predicted, observed], rtol=1e-4)


def test_imbalanced_summaries_lead_with_roc_auc_and_apply_the_threshold(model, tmp_path):
    model.save_report(path := tmp_path / "report.html", X[600:], Y[600:])
    scores = model.metrics["test"]
    assert parse_html(path).h1.text == f"ROC AUC {scores['roc_auc']:.4f}"
    assert "Decision threshold: 0.3." in parse_html(path).header.text
    _, *rows = get_rows(get_sections(path)["Confusion matrix"])
    expected = reference.confusion_matrix(Y[600:], model.predict_proba(X[600:])[:, 1] >= 0.3)
    assert [[int(cell or 0) for cell in row[1:]] for row in rows] == expected.tolist()
    lines = format_scores(model, scores, "Test").splitlines()
    assert lines[3].startswith(f"Test ROC AUC {scores['roc_auc']:.4f}, average precision")
    assert lines[4:] == [
        f"Test accuracy {scores['accuracy']:.2%} ({scores['correct']}/600)",
        "Decision threshold: 0.3",
    ]


def test_rows_of_one_class_have_a_report_without_roc_curve(model, tmp_path):
    model.save_report(path := tmp_path / "report.html", X[Y == 0], Y[Y == 0])
    assert "ROC" not in parse_html(path).body.text and "Calibration" in get_sections(path)


@pytest.mark.parametrize(
    ("class_counts", "options", "expected"),
    [
        ([55, 45], {}, "accuracy"),
        ([30, 70], {}, "roc_auc"),
        ([98, 2], {}, "average_precision"),
        ([2, 98], {}, "roc_auc"),
        ([35, 30, 0, 35], {}, "accuracy"),
        ([48, 48, 4], {}, "balanced_accuracy"),
        ([30, 70], {"decision_threshold": "f1"}, "f1"),
        ([30, 70], {"decision_threshold": "f1", "metric": "log_loss"}, "log_loss"),
    ],
)
def test_lead_metric_follows_the_options_and_class_counts(class_counts, options, expected, model):
    per_class = {str(index): {"total": count} for index, count in enumerate(class_counts)}
    scores = model.metrics["test"] | {"per_class": per_class}
    assert order_metrics(scores, Settings(**options))[0] == expected
