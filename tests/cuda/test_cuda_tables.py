"""The default recipe for a table: embeddings, gates, and bagged members."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ann
from ann.backends.cuda import graphs
from ann.core.optimizers import NEWTON_SCHULZ_STEPS
from tests.cuda.cases import T4
from tests.cuda.nvrtc import assert_compiles_without_spills
from tests.steps import assert_close, assert_identical


def make_table(rows, towns):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=list("abc"))
    frame["town"] = [f"town {number % towns}" for number in random.permutation(rows)]
    return frame, (frame["a"] > 0).to_numpy()


def test_cuda_trains_on_a_table_as_the_cpu_does(gpu):
    frame, y = make_table(400, towns=40)
    options = {"hidden": (6,), "epochs": 1, "embedding": 4, "gates": True, "fallback": False}
    options |= {"ensemble": 4, "bagging": True}
    model = ann.train(frame, y, device="cuda", **options)
    reference = ann.train(frame, y, device="cpu", compile=False, **options)
    assert model.metrics["compiled"]
    assert_close(model.members, reference.members)
    actual, expected = (it.history[-1]["validation_loss"] for it in (model, reference))
    assert actual == pytest.approx(expected, rel=1e-4)


def test_cuda_trains_and_resumes_variants_as_the_cpu_does(gpu, tmp_path):
    frame, y = make_table(240, towns=12)
    options = {"variants": "hidden=4; hidden=3,2 dropout=0.2 periodic=0", "ensemble": 4}
    options |= {"embedding": 2, "periodic": 2, "epochs": 2, "fallback": False, "report": False}
    model = ann.train(frame, y, device="cuda", **options)
    reference = ann.train(frame, y, device="cpu", compile=False, **options)
    assert model.metrics["compiled"] and model.scaling.statistics
    assert_close(model.members, reference.members)
    ann.train(frame, y, device="cuda", **options, out=tmp_path, on_epoch=lambda record: True)
    assert_identical(ann.train(frame, y, resume=tmp_path).members, model.members)


def test_cuda_default_recipe_for_a_table_is_few_kernels_without_spills(fake_gpu_host, monkeypatch):
    generate, programs = graphs.generate, []

    def record_and_fall_back(program, target):
        programs.append(program)
        raise RuntimeError("too large to emulate")

    monkeypatch.setattr(graphs, "generate", record_and_fall_back)
    settings = ann.train(*make_table(1000, towns=100), device="cuda", epochs=1).settings
    assert settings.embedding and settings.gates and settings.bagging
    training, prediction = programs[0], programs[-1]
    # Each of Muon's iterations is three dependent matmuls.
    for program, kernels in [(training, 5 + 3 * NEWTON_SCHULZ_STEPS), (prediction, 2)]:
        # Few SMs give each block the most rows, and the most need of registers.
        schedule, source, _ = generate(program, replace(T4, member_count=settings.ensemble))
        assert len(schedule.step) <= kernels
        assert_compiles_without_spills("sm_75", schedule, source)
