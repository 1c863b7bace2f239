"""Custom objects and robust losses, compiled for CUDA."""

import numpy as np
import pytest

import ann
from tests.new_formulas import LogCosh, Softsign

X = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
Y = 5 + X[:, :2] * [1, 3]
OPTIONS = {"preset": "plain", "batch_size": 16, "epochs": 2, "learning_rate": 0.02}
OPTIONS |= {"hidden": (4, 4), "preprocess": "standard", "validation": 0.3, "fallback": False}


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "formulas",
    [
        {"activation": [Softsign(), "selu"], "loss": LogCosh()},
        {"activation": ["gelu", "mish"], "quantile": 0.8},
    ],
    ids=["custom", "quantile"],
)
def test_cuda_formulas_match_cpu(gpu, formulas, compile):
    model = ann.train(X, Y, device="cuda", compile=compile, **OPTIONS | formulas)
    expected = ann.train(X, Y, device="cpu", compile=False, **OPTIONS | formulas)
    assert (model.metrics["device"], model.metrics["compiled"]) == ("cuda:0", compile)
    np.testing.assert_allclose(model.predict(X), expected.predict(X), atol=1e-3)
