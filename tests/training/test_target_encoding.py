"""Target encoding: its values, the absence of leakage, and the paths that read its table."""

import numpy as np
import pandas as pd
import pytest

import ann
from ann.core.target_statistics import look_up_statistics
from ann.data.dataset import Samples
from ann.preprocessing.target_keys import PRIOR_ROW_COUNT
from ann.preprocessing.target_statistics import MEAN_FACTOR
from ann.training import feature_cache
from tests.datasets import assert_same_weights, make_plan

OPTIONS = {
    "hidden": (8,),
    "periodic": 0,
    "ensemble": 4,
    "epochs": 8,
    "batch_size": 64,
    "report": False,
}
EFFECTS = np.random.default_rng(99).normal(size=(30, 12))


def make_pair_table(row_count, seed):
    """The label depends only on the pair of a category and an integer."""
    rng = np.random.default_rng(seed)
    shop, month = rng.integers(30, size=row_count), rng.integers(12, size=row_count)
    table = pd.DataFrame({"shop": [f"s{n}" for n in shop], "month": month + 1})
    return table.assign(noise=rng.normal(size=row_count)), EFFECTS[shop, month] > 0


def make_table_plan(table, y, **options):
    return make_plan(ann.Dataset(Samples(table, y)), OPTIONS | options)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ann.train(*make_pair_table(3000, 0), **OPTIONS, out=tmp_path_factory.mktemp("run"))


def test_pair_encoding_learns_what_small_network_cannot(model):
    test = make_pair_table(1000, 1)
    without = ann.train(*make_pair_table(3000, 0), **OPTIONS, target_encoding=False, compile=False)
    assert model.evaluate(*test)["accuracy"] > 0.97 > 0.85 > without.evaluate(*test)["accuracy"]


def test_table_holds_shrunk_group_means():
    table, y = make_pair_table(3000, 0)
    plan = make_table_plan(table, y)
    statistics = plan.scaling.statistics
    actual = look_up_statistics(np, plan.input_encoder.encode(table).values, statistics)
    scores = pd.Series((y - y.mean()) / y.std())
    for index in range(0, actual.shape[1], 2):
        key = {statistics.first_column[index], statistics.second_column[index]}
        groups = scores.groupby([table.iloc[:, column] for column in key])
        expected = groups.transform("sum") / (groups.transform("size") + PRIOR_ROW_COUNT)
        np.testing.assert_allclose(actual[:, index], MEAN_FACTOR * expected, atol=1e-5)
    assert len(key) == 2


def test_validation_targets_change_no_statistic_of_their_members():
    table, y = make_pair_table(3000, 0)
    targets = y + np.random.default_rng(0).normal(size=len(y)) / 10
    plan = make_table_plan(table, targets, target_transform="none")
    fold = plan.train.folds[0]
    targets[fold] = targets[fold[::-1]]
    changed = make_table_plan(table, targets, target_transform="none")
    before, after = plan.fold_statistics, changed.fold_statistics
    np.testing.assert_allclose(after.training[0], before.training[0], atol=1e-5)
    np.testing.assert_allclose(after.validation[0, fold], before.validation[0, fold], atol=1e-5)
    assert np.abs(after.training[1] - before.training[1]).max() > 0.05


@pytest.mark.parametrize("options", [{}, {"validation": 0.5}])
def test_random_labels_get_chance_validation_score(options):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(400, size=(4000, 3))).map("c{}".format)
    y = rng.integers(2, size=4000)
    model = ann.train(table, y, **OPTIONS | options, compile=False)
    assert model.scaling.statistics
    assert model.metrics["validation"]["roc_auc"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("options", [{}, {"validation": 0.2}])
def test_cached_features_match_those_of_the_step(options, monkeypatch):
    table, y = make_pair_table(1500, 0)
    table["client"] = [f"c{index % 150}" for index in range(1500)]  # it uses the lookup
    options = OPTIONS | options | {"periodic": 3, "epochs": 2, "precision": "float64"}
    cached = ann.train(table, y, **options, test_fraction=0.1, compile=False)
    monkeypatch.setattr(feature_cache, "MAX_CACHE_BYTES", 0)
    actual = ann.train(
        table, y, **options, test_fraction=0.1, compile=bool(cached.metrics["bagged"])
    )
    assert cached.scaling.statistics and cached.scaling.embedding.lookup
    np.testing.assert_allclose(actual.weights[0], cached.weights[0], atol=1e-6)
    for name in ("validation", "test"):
        assert actual.metrics[name]["log_loss"] == pytest.approx(cached.metrics[name]["log_loss"])


def test_unseen_values_get_the_global_mean(model):
    rows = pd.DataFrame({"shop": ["new", "s1", "s1"], "month": [3, 13, -1e9], "noise": 0.0})
    statistics = model.scaling.statistics
    values = look_up_statistics(np, model.encode(rows), statistics)
    is_pair = statistics.first_column != statistics.second_column
    assert is_pair.any() and not values[:, is_pair][:, ::2].any()


def test_saved_model_row_kernel_and_resume_agree(model, tmp_path):
    table, y = make_pair_table(3000, 0)
    expected, loaded = model.predict_proba(table[:40]), ann.load(model.settings.out)
    by_row = [loaded.predict_proba(row)[0] for row in table[:40].to_dict("records")]
    np.testing.assert_allclose(by_row, expected, atol=1e-5)
    ann.train(table, y, **OPTIONS, out=tmp_path, on_epoch=lambda record: record["epoch"] == 3)
    assert_same_weights(ann.train(table, y, resume=tmp_path), model)


def test_onnx_export_matches(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    table, _ = make_pair_table(50, 1)
    model.export_onnx(path := tmp_path / "model.onnx")
    session = runtime.InferenceSession(path)
    dtypes = {"tensor(string)": object, "tensor(double)": float, "tensor(float)": np.float32}
    feed = {
        each.name: table[each.name].to_numpy(dtypes[each.type]) for each in session.get_inputs()
    }
    [actual] = session.run(["probabilities"], feed)
    np.testing.assert_allclose(actual, model.predict_proba(table), atol=1e-5)


def test_start_on_few_rows_keeps_statistics_also_when_resumed(model, tmp_path):
    data = make_pair_table(300, 2)
    ann.train(*data, start=model, epochs=1, compile=False, report=False, out=tmp_path)
    tuned = ann.train(*data, resume=tmp_path, epochs=2)
    np.testing.assert_array_equal(tuned.scaling.statistics.table, model.scaling.statistics.table)


def test_time_split_validates_without_latest_targets_and_refits_with_them():
    table, y = make_pair_table(3000, 0)
    table["time"] = np.linspace(0, 1, 3000)
    is_late = table["time"] > 0.9
    table.loc[is_late, "shop"] = "late " + table["shop"].str[-1]  # never in the first training rows
    y[is_late] = table["month"][is_late] % 2 == table["shop"][is_late].str[-1].astype(int) // 5
    model = ann.train(table, y, **OPTIONS, time_column="time", compile=False)
    assert model.metrics["validation"]["accuracy"] < 0.75
    assert model.evaluate(table[is_late], y[is_late])["accuracy"] > 0.85
