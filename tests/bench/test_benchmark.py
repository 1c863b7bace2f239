"""The benchmark's modes at tiny sizes, in this process. Timings are not asserted."""

import json
import sys
import timeit
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from scripts.bench import drop_in, measure, network, predict, speed, tables
from scripts.bench.compare import print_speedup
from scripts.bench.workloads import MAX_EPOCH_FLOPS, SPARSE, make_random_workloads
from scripts.benchmark import main


@pytest.fixture
def run_benchmark(tmp_path, monkeypatch):
    """Return a function that runs the benchmark and returns its first table's results."""
    for module in (drop_in, measure, network, predict, speed, tables):
        monkeypatch.setattr(
            module, "run_in_subprocess", lambda function, *arguments: function(*arguments)
        )
    monkeypatch.setattr(speed, "measure_matmul_peak", lambda device: (1e9, "a machine"))
    monkeypatch.setattr(
        "scripts.benchmark.BLAS_OVERRIDE_VARIABLES", ()
    )  # other tests may need them

    def run(*argv):
        main([*map(str, argv), "--data", "sample", "--json", str(tmp_path / "figures.json")])
        return json.loads((tmp_path / "figures.json").read_text())[0]["contenders"]

    return run


@pytest.mark.parametrize("feature", ["ensemble", "lbfgs"])
def test_feature_contenders_reach_min_accuracy(run_benchmark, feature):
    names = ["ann", "ann.MLPClassifier", "scikit-learn"]
    actual = run_benchmark(
        "--features", feature, "--rows", 500, "--epochs", 3, "--contenders", *names
    )
    assert len(actual) == 2 and all(result["accuracy"] > 0.75 for result in actual.values())


def test_sparse_workload_trains_peer(run_benchmark, monkeypatch):
    small = replace(SPARSE, widths=(50, 64, 2), density=0.1, row_count=4000)
    monkeypatch.setattr("scripts.benchmark.SPARSE", small)
    assert (
        run_benchmark("--sparse", "--contenders", "scikit-learn")["scikit-learn"]["accuracy"] > 0.75
    )


def test_predictors_have_equal_accuracy(run_benchmark, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr(timeit.Timer, "autorange", lambda self: (1, 0.0))
    monkeypatch.setattr(predict, "SCORED_ROW_COUNT", 200)
    accuracies = [
        result["accuracy"]
        for result in run_benchmark("--predict", "table", "--rows", 1000).values()
    ]
    assert len(accuracies) == 4 and len(set(accuracies)) == 1 and accuracies[0] > 0.75


def test_network_times_each_call_and_row_count(run_benchmark, monkeypatch):
    monkeypatch.setattr(timeit.Timer, "autorange", lambda self: (1, 0.0))
    monkeypatch.setattr(network, "WIDTHS", [(5, 4, 3)])
    monkeypatch.setattr(network, "ROW_COUNTS", [1])
    assert list(run_benchmark("--network")["ann"]) == ["forward 1", "gradients 1"]


def test_missing_onnx_runtime_names_install_command(run_benchmark, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert run_benchmark("--predict", "table", "--rows", 100, "--contenders", "ONNX-Runtime") == {}
    assert "pip install onnx onnxruntime" in capsys.readouterr().out


def test_drop_in_matches_sklearn_epochs_and_accuracy(run_benchmark, monkeypatch):
    monkeypatch.setitem(drop_in.MNIST_OPTIONS, "max_iter", 20)
    actual, expected = run_benchmark("--drop-in", "--rows", 400).values()
    assert actual["epochs"] == expected["epochs"] == 20
    assert 0.5 < actual["accuracy"] == pytest.approx(expected["accuracy"], abs=0.01)


def test_tables_are_scored_and_missing_peer_is_skipped(
    run_benchmark, tmp_path, monkeypatch, capsys
):
    from sklearn.dummy import DummyRegressor

    for split in ("train", "test"):
        rows = pd.DataFrame({"a": np.arange(40), "target": np.arange(40) * 3})
        rows.to_csv(tmp_path / f"line-{split}.csv", index=False)
    models = {
        "mean": lambda kind, x: ({"Regressor": DummyRegressor()}[kind], lambda table: table),
        "absent": lambda kind, x: __import__("no_such_peer"),
    }
    monkeypatch.setattr(tables, "MODELS", models)
    assert run_benchmark("--tables", tmp_path, "line")["mean"]["error"] == pytest.approx(1)
    assert "absent did not run" in capsys.readouterr().out


def test_speedup_is_relative_to_fastest_peer(capsys):
    print_speedup({"ann": 2.0, "ann-eager": 1.0, "slow": 9.0, "quick": 3.0})
    assert "ann runs at 1.50x the fastest peer, quick." in capsys.readouterr().out


def test_random_workloads_span_ranges_within_flop_limit():
    workloads = make_random_workloads(500, seed=0)
    widths = [width for workload in workloads for width in workload.widths]
    assert min(widths) == 3 and 4000 < max(widths) <= 4096
    assert any(w.batch_size == 1 for w in workloads) and any(
        w.batch_size == w.row_count for w in workloads
    )
    assert max(workload.flop_count for workload in workloads) < 1.01 * MAX_EPOCH_FLOPS
