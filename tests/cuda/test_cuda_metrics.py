"""The options `metric` and `decision_threshold` on the CUDA path."""

import numpy as np
import pytest

from tests.cuda.test_cuda_training import X, Y, train
from tests.examples import assert_same_metrics


def test_metric_and_tuned_threshold_match_the_cpu(gpu):
    options = {"metric": "roc_auc", "decision_threshold": "f1", "validation": 0.3}
    y = (Y > 1).astype(int)
    model = train(X, y, device="cuda", **options)
    expected = train(X, y, device="cpu", compile=False, **options)
    assert model.metrics["device"] == "cuda:0"
    assert model.decision_threshold == pytest.approx(expected.decision_threshold, rel=1e-3)
    assert_same_metrics(model.metrics["test"], expected.metrics["test"])
    np.testing.assert_array_equal(model.predict(X, device="cuda"), expected.predict(X))
