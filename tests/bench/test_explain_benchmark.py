import json
from functools import partial

import numpy as np
import pytest

import ann
from scripts.bench import explain
from scripts.benchmark import main


def test_exact_values_of_a_product_and_a_sum():
    row, background = np.array([2.0, 3, 5, 7]), np.zeros((1, 4))
    actual = explain.compute_exact_values(lambda x: x[:, :3].prod(1) + x[:, 3], row, background)
    np.testing.assert_allclose(actual, [10, 10, 10, 7])


def test_matched_kernel_explainer_is_as_accurate(tmp_path, monkeypatch):
    pytest.importorskip("shap")
    sizes = {"TIMED_ROWS": 3, "EXACT_ROWS": 2, "BACKGROUND_ROWS": 4, "KERNEL_COALITIONS": (64,)}
    for name, value in (sizes | {"KERNEL_BACKGROUND_ROWS": (4,)}).items():
        monkeypatch.setattr(explain, name, value)
    monkeypatch.setattr("scripts.benchmark.BLAS_OVERRIDE_VARIABLES", ())
    monkeypatch.setattr(ann, "train", partial(ann.train, preset="plain", epochs=3, compile=False))
    main(["--explain", "--rows", "40", "--json", str(tmp_path / "figures.json")])
    results = json.loads((tmp_path / "figures.json").read_text())[0]["contenders"]
    own, matched, default = (result["error"] for result in results.values())
    assert default < 1e-3 and matched <= own < 0.1
