"""The whole of `--device cuda`, as a user meets it."""

import json
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import scipy.sparse

import ann
from ann.backends import open_backend
from ann.backends.cuda import graphs
from ann.cli.main import main
from tests.conftest import ROOT
from tests.examples import assert_same_metrics
from tests.steps import assert_close, assert_identical

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(90, 6)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int) + (X[:, 1] > 0)
OPTIONS = {"hidden": (8,), "batch_size": 16, "epochs": 2, "preset": "plain", "fallback": False}
OPTIONS |= {"optimizer": "adam", "learning_rate": 0.02, "dropout": 0.1, "preprocess": "standard"}

parametrize_compile = pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])


def train(x=X, y=Y, **options):
    return ann.train(x[:70], y[:70], test_data=(x[70:], y[70:]), **OPTIONS | options)


def assert_same_weights(model, **options):
    reference = train(device="cpu", compile=False, **options)
    for actual, expected in zip(model.weights, reference.weights, strict=True):
        assert type(actual) is np.ndarray
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    return reference


@parametrize_compile
def test_cuda_trains_validates_and_predicts_as_the_cpu_does(gpu, monkeypatch, compile):
    monkeypatch.setattr("ann.inference.dispatch.MIN_FLOPS_TO_COMPILE", 0)
    model = train(device="cuda", compile=compile, validation=0.2)
    assert (model.metrics["device"], model.metrics["compiled"]) == ("cuda:0", compile)
    reference = assert_same_weights(model, validation=0.2)
    for key in ("loss", "validation_loss", "test_accuracy"):
        assert model.history[-1][key] == pytest.approx(reference.history[-1][key], rel=1e-3)
    actual = model.predict_proba(X, device="cuda")
    np.testing.assert_allclose(actual, reference.predict_proba(X), atol=1e-4)


@parametrize_compile
def test_cuda_reads_back_only_between_epochs(fake_gpu_host, monkeypatch, compile):
    monkeypatch.setattr("ann.training.loop.FIRST_CALL_FLOPS", 1)
    monkeypatch.setattr("ann.training.loop.SECONDS_PER_CALL", 0)  # so each step is a call
    epochs = []

    def record_epoch(_):
        epochs.append(fake_gpu_host.events.copy())
        fake_gpu_host.events.clear()

    ann.train(X[:70], Y[:70], device="cuda", compile=compile, on_epoch=record_epoch, **OPTIONS)
    first, second = epochs
    work = [i for i, event in enumerate(second) if event in ("graph", "cublas")]
    assert len(work) >= 4 and second.index("read") > work[-1]
    assert second.count("read") <= 2 and not {"compile", "capture"} & set(second)
    if compile:  # after the verification, the first step of the second epoch starts early
        assert (first.count("graph"), second.count("graph")) == (1 + 5 + 1, 4)


@pytest.mark.parametrize("ending", ["callback", "error", "interrupt"])
def test_cuda_checkpoint_has_none_of_the_epoch_that_started_early(gpu, tmp_path, ending):
    def stop_training(_):
        if ending == "callback":
            return True
        raise {"error": OSError, "interrupt": KeyboardInterrupt}[ending]

    options = {"device": "cuda", "epochs": 3, "validation": 0.2, "ensemble": 2}
    with suppress(OSError):
        train(**options, out=tmp_path, on_epoch=stop_training)
    resumed = ann.train(X[:70], Y[:70], test_data=(X[70:], Y[70:]), resume=tmp_path)
    expected = train(**options)
    assert_identical(resumed.members, expected.members)
    assert [epoch["loss"] for epoch in resumed.history] == [e["loss"] for e in expected.history]


@parametrize_compile
def test_cuda_number_keeps_all_its_work_on_that_gpu(fake_gpu_host, compile):
    devices = set()

    def record_epoch(_):
        devices.update(memory.device_id for memory in fake_gpu_host.allocations)

    model = train(device="cuda:1", compile=compile, on_epoch=record_epoch)
    assert (model.metrics["device"], devices, fake_gpu_host.device) == ("cuda:1", {1}, 0)
    assert_same_weights(model)


def test_cuda_trains_an_ensemble_on_distorted_cupy_images(gpu):
    options = {"ensemble": 2, "augment": True, "image_shape": (2, 3), "validation": 0.2}
    images = abs(X) / 5
    model = train(gpu.to_device(images), **options)
    assert (model.metrics["device"], model.metrics["compiled"]) == ("cuda:0", True)
    reference = train(images, device="cpu", compile=False, **options)
    assert_close(model.members, reference.members)


def test_cuda_takes_the_users_cupy_arrays(gpu):
    x, y = gpu.to_device(X), gpu.to_device(Y)
    model = train(x, y)
    assert model.metrics["device"] == "cuda:0" and model.metrics["compiled"]
    reference = assert_same_weights(model)
    np.testing.assert_array_equal(model.predict(x), reference.predict(X))
    assert_same_metrics(model.evaluate(x, y), reference.evaluate(X, Y))
    np.testing.assert_array_equal(x.get(), X)
    assert gpu.to_device(x) is x
    assert_same_weights(train(x, y, device="cpu", compile=False))


def test_cuda_explains_and_calibrates_cupy_arrays(gpu):
    x, y = gpu.to_device(X), X[:, 0] + np.sin(9 * X[:, 1])
    model = train(x, y, task="regression", validation=0.3)
    np.testing.assert_allclose(
        model.predict_interval(x), model.predict_interval(X, device="cpu"), atol=1e-3
    )
    np.testing.assert_allclose(
        model.explain(x[:2], samples=1), model.explain(X[:2], samples=1, device="cpu"), atol=1e-4
    )
    actual = model.compute_importance(x, y, repeats=1, max_rows=20, device="cuda")
    np.testing.assert_allclose(
        actual, model.compute_importance(X, y, repeats=1, max_rows=20, device="cpu"), atol=1e-4
    )


def test_cuda_uses_cupy_arrays_on_the_gpu_where_they_are(fake_gpu_host):
    x = open_backend("cuda:1").to_device(X)
    model = train(x)
    assert (model.metrics["device"], fake_gpu_host.device) == ("cuda:1", 0)
    np.testing.assert_array_equal(model.predict(x), model.predict(X))


def test_cuda_network_answers_in_cupy(gpu):
    net, targets = ann.Network([6, 4, 3], seed=2), np.eye(3, dtype=np.float32)[Y]
    x = gpu.to_device(X)
    np.testing.assert_allclose(net.forward(x).get(), net.forward(X), atol=1e-5)
    pairs = zip(net.gradients(x, gpu.to_device(targets)), net.gradients(X, targets), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual.weights.get(), expected.weights, atol=1e-5)


def test_cuda_streams_data_that_outgrows_the_gpu(fake_gpu_host):
    fake_gpu_host.memory_bytes = 300_000
    x = np.tile(X[:70], (200, 1))
    assert x.nbytes > fake_gpu_host.memory_bytes
    model = ann.train(x, np.resize(Y[:70], len(x)), device="cuda", limit=70, **OPTIONS)
    assert model.metrics["compiled"]
    assert_same_weights(model)


def test_cuda_records_a_fallback_in_the_metrics(gpu, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(graphs, "generate", fail)
    model = train(device="cuda")
    assert (model.metrics["device"], model.metrics["compiled"]) == ("cuda:0", False)
    assert "no compiler" in model.metrics["compile_fallback"]
    assert_same_weights(model)


def test_cuda_command_writes_a_model_that_opens_without_cupy(gpu, tmp_path):
    options = "--preset plain --hidden 4 --limit 40 --batch-size 20 --epochs 1 --classes 0,1"
    assert main(["train", "--device", "cuda", "--out", str(tmp_path), *options.split()]) == 0
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["device"], metrics["compiled"]) == ("cuda:0", True)

    script = (
        "import sys, ann\n"
        "print(ann.load(sys.argv[1]).evaluate(ann.load_data('sample'))['accuracy'])\n"
        "assert 'cupy' not in sys.modules"
    )
    command = [sys.executable, "-c", script, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert float(done.stdout) == pytest.approx(metrics["test"]["accuracy"], abs=0.01)


@pytest.mark.gpu
def test_cuda_default_run_learns_the_digits(real_gpu):
    model = ann.train("sample", device="cuda", fallback=False)
    assert model.metrics["compiled"] and model.metrics["test"]["accuracy"] > 0.94


def test_cuda_resumes_a_cpu_run_and_hands_it_back(gpu, tmp_path):
    train(device="cpu", validation=0.2, out=tmp_path)
    rows = {"x": X[:70], "y": Y[:70], "test_data": (X[70:], Y[70:]), "resume": tmp_path}
    assert ann.train(**rows, device="cuda", epochs=3).metrics["device"] == "cuda:0"
    assert_same_weights(ann.train(**rows, device="cpu", epochs=4), validation=0.2, epochs=4)


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_cuda_arrays_get_a_checkpoint_and_a_report(gpu, shape, tmp_path):
    x = gpu.to_device(X.reshape(-1, *shape))
    train(x, gpu.to_device(Y), out=tmp_path, preset="auto", augment=len(shape) > 1)
    assert {"checkpoint.safetensors", "report.html"} < {path.name for path in tmp_path.iterdir()}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_cuda_fits_a_drop_in_on_sparse_rows(gpu, solver):
    x = scipy.sparse.csr_array(X * (X > 0))
    options = {"solver": solver, "max_iter": 3, "early_stopping": True, "random_state": 0}
    actual, on_cpu = (ann.MLPClassifier(5, device=d, **options).fit(x, Y) for d in ("cuda", "cpu"))
    assert type(actual.coefs_[0]) is np.ndarray
    np.testing.assert_allclose(actual.coefs_[0], on_cpu.coefs_[0], atol=1e-3)
