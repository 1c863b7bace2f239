"""`time_limit` on a GPU, which starts each epoch before its learning rates are final."""

import numpy as np
import pytest

import ann
from tests.datasets import SMALL_OPTIONS, make_blobs
from tests.training.fake_clock import FakeClock


def test_cuda_compressed_schedule_matches_cpu(gpu):
    options = SMALL_OPTIONS | {"schedule": "linear", "epochs": 12, "time_limit": 2}
    models = []
    for device in ("cuda", "cpu"):
        with pytest.MonkeyPatch.context() as patch:
            FakeClock(patch, step_seconds=0.1)
            models.append(ann.train(*make_blobs(64), **options, device=device, fallback=False))
    actual, expected = models
    assert actual.metrics["stopped"] == "time_limit" and actual.metrics["compiled"]
    for actual_weights, expected_weights in zip(actual.weights, expected.weights, strict=True):
        np.testing.assert_allclose(actual_weights, expected_weights, atol=1e-4)
