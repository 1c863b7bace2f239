"""The preset `auto` on tables, and sparse inputs."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import ann
from ann.config.presets import DatasetProfile, make_auto_options
from ann.data.dataset import Samples
from tests.datasets import assert_same_weights, make_blobs, make_plan
from tests.examples import assert_same_metrics

QUICK_OPTIONS = {"hidden": (24, 24), "ensemble": 2, "epochs": 12, "batch_size": 32}


def make_shop_table(row_count, seed):
    """Return a table, labels and true probabilities.

    The label depends on a threshold of a skewed feature and on a high-cardinality category. Four
    columns are noise.
    """
    rng = np.random.default_rng(seed)
    shop, price = rng.integers(60, size=row_count), rng.lognormal(10, 2, row_count)
    table = pd.DataFrame(rng.normal(size=(row_count, 4))).add_prefix("noise")
    table["shop"], table["price"] = [f"shop {n}" for n in shop], price
    probabilities = 0.1 + 0.8 * ((price > np.exp(10)) ^ (shop % 3 == 0))
    return table, rng.random(row_count) < probabilities, probabilities


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ann.train(
        *make_shop_table(3000, 0)[:2], **QUICK_OPTIONS, out=tmp_path_factory.mktemp("run")
    )


def test_predicted_probabilities_match_true_probabilities(model):
    table, _, probabilities = make_shop_table(2000, 1)
    actual = model.predict_proba(table)
    assert np.mean((actual[:, 1] > 0.5) == (probabilities > 0.5)) > 0.95
    assert actual.max(axis=1).mean() == pytest.approx(0.9, abs=0.04)


def test_high_cardinality_category_uses_one_column_and_accepts_unseen_values(model):
    table = make_shop_table(2, 1)[0].iloc[[0, 0]].assign(shop=["a new one", "another"])
    assert model.input_encoder.feature_count == 6 and len(model.weights[0]) > 60
    first, second = model.predict_proba(table)
    np.testing.assert_allclose(first, second)


def test_gates_suppress_noise_columns(model):
    squared_norms = np.bincount(
        model.scaling.embedding.column, np.sum(model.weights[0] ** 2, axis=1)
    )
    assert squared_norms[:4].max() < squared_norms[4:].min() / 5


def test_table_model_saves_and_resumes_exactly(model, tmp_path):
    table, y, _ = make_shop_table(3000, 0)
    loaded = ann.load(model.settings.out)
    np.testing.assert_array_equal(loaded.predict_proba(table[:99]), model.predict_proba(table[:99]))
    ann.train(
        table, y, **QUICK_OPTIONS, out=tmp_path, report=False, on_epoch=lambda r: r["epoch"] == 3
    )
    assert_same_weights(ann.train(table, y, resume=tmp_path), model)


@pytest.mark.parametrize("member_count", [3, 6])
def test_bagged_members_never_train_on_their_validation_fold(member_count):
    x, y = make_blobs()
    plan = make_plan(ann.Dataset(Samples(x, y)), {"ensemble": member_count})
    sampler = plan.train.create_sampler(plan.settings)
    folds = plan.splits.validation.get_sample().row_indices.reshape(3, -1)
    assert len(np.unique(folds)) == folds.size
    for member, fold in enumerate(np.repeat(folds, member_count // 3, axis=0)):
        train_indices = np.unique(sampler.make_epoch_schedule(1, plan.settings, member).row_indices)
        assert sorted([*train_indices, *fold]) == list(range(len(y)))
        np.testing.assert_allclose(
            np.bincount(y[fold]) / len(fold), np.bincount(y) / 300, atol=0.05
        )


def test_bagged_validation_accuracy_reveals_overfitting():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 20)), rng.integers(2, size=200)
    history = ann.train(x, y, hidden=64, ensemble=6, epochs=40, compile=False).history
    assert history[-1]["loss"] < 0.3 and history[-1]["validation_accuracy"] < 0.65


@pytest.mark.parametrize("validation", [0.25, make_blobs(75, seed=1)])
def test_explicit_validation_is_shared_by_all_members(validation):
    model = ann.train(*make_blobs(), validation=validation, epochs=1, compile=False)
    assert len(model.members) > 1 and model.metrics["validation"]["total"] == 75


def test_flattened_images_are_not_treated_as_table():
    data = ann.load_data("sample")
    model = ann.train(data.x_train[:600], data.y_train[:600], epochs=1, compile=False)
    assert len(model.weights[0]) == 784 and len(model.members) == 1


@pytest.mark.parametrize("dtype", [float, object])
def test_classifier_imputes_missing_values_in_array(dtype):
    x, y = make_blobs()
    x = x.astype(dtype)
    x[::7, 3] = np.nan
    assert ann.Classifier(epochs=9, compile=False).fit(x, y).score(x, y) > 0.95


@pytest.mark.parametrize("compile", [True, False])
def test_sparse_training_matches_dense(compile, tmp_path):
    x, y = make_blobs()
    x = np.hstack([x * (x > 1), np.zeros((len(x), 30))])
    options = {"preset": "plain", "hidden": 9, "precision": "float64", "compile": compile}
    options |= {"ensemble": 2, "validation": 0.2, "dropout": 0.1, "test_fraction": 0.1}
    dense = ann.train(x, y, **options)
    sparse = ann.train(scipy.sparse.coo_array(x), y, **options, out=tmp_path)
    np.testing.assert_allclose(sparse.weights[0], dense.weights[0], atol=1e-12)
    assert sparse.metrics["test"] == dense.metrics["test"] and (tmp_path / "report.html").exists()


def test_sparse_inputs_are_scaled_and_accepted_by_any_model():
    x, y = make_blobs()
    x = x * (x > 1) * np.array([1e4, 1, 1e-4, 1])
    sparse = scipy.sparse.csr_matrix(x)
    for inputs in (sparse, x):
        model = ann.train(inputs, y, ensemble=2, epochs=30, compile=False)
        np.testing.assert_allclose(model.predict_proba(sparse), model.predict_proba(x), atol=1e-5)
        assert model.evaluate(sparse, y)["accuracy"] > 0.95
    with pytest.raises(ann.InputError, match="would make a sparse x dense"):
        ann.train(sparse, y, preprocess="standard")
    sparse.data[0] = np.inf
    with pytest.raises(ann.InputError, match="infinity in row 0"):
        ann.train(sparse, y)


def test_sparse_validation_with_dense_preprocessing_is_rejected():
    x, y = make_blobs()
    with pytest.raises(ann.InputError, match="validation data is sparse"):
        ann.train(x, y, validation=(scipy.sparse.csr_array(x), y))


def test_unsorted_sparse_input_is_not_modified():
    x = scipy.sparse.csr_array(([1.0, 2, 3, 4], [1, 0, 1, 0], [0, 2, 4]))
    ann.train(x, [0, 1], epochs=1, compile=False)
    assert x.indices.tolist() == [1, 0, 1, 0]


def test_sparse_batch_with_more_nonzeros_than_earlier_batches_matches_eager():
    x = scipy.sparse.csr_array(np.arange(2000)[:, None] >= np.full(64, 1950), dtype=float)
    y, options = np.arange(2000) % 2, {"preset": "plain", "hidden": 4, "shuffle": False}
    actual, eager = (ann.train(x, y, **options, batch_size=50, compile=c) for c in (True, False))
    np.testing.assert_allclose(actual.weights[0], eager.weights[0], atol=1e-5)


def test_embedding_member_gets_more_weight_on_step_function(model):
    embedding = model.scaling.embedding
    is_bin = (
        (embedding.column == 5) & (embedding.low > -1e30) & (model.scaling.periodic.amplitude == 0)
    )
    assert [layers[0].weights[is_bin].any() for layers in model.members] == [True, False]
    x = np.random.default_rng(0).normal(size=(1500, 1))
    step_model = ann.train(x, np.floor(3 * x[:, 0]) % 2 + 0.5, **QUICK_OPTIONS | {"compile": False})
    assert step_model.metrics["share_of_ramps"] > 0.75


def test_validation_metrics_match_blended_model():
    (table, y, _), validation = make_shop_table(400, 0), make_shop_table(200, 1)[:2]
    model = ann.train(table, y, validation=validation, **QUICK_OPTIONS, compile=False)
    assert model.metrics["share_of_ramps"] != 0.5
    assert_same_metrics(model.metrics["validation"], model.evaluate(*validation))


@pytest.mark.parametrize(("member_count", "bagged"), [(1, False), (2, False), (4, True)])
def test_late_epoch_discount_applies_only_with_folds(member_count, bagged, tmp_path):
    x, y = make_blobs()
    frozen_options = {"learning_rate": 1e-30, "hidden": 4, "compile": False, "report": False}
    first = ann.train(x, y, **frozen_options, ensemble=member_count, epochs=3, out=tmp_path)
    resumed = ann.train(x, y, resume=tmp_path, epochs=5)
    assert first.metrics["bagged"] == bagged
    kept_epochs = first.metrics["kept_epoch"], resumed.metrics["kept_epoch"]
    assert kept_epochs == ((3, 5) if bagged else (1, 1))


def test_read_options_require_path(tmp_path):
    table, y, _ = make_shop_table(80, 0)
    table.assign(sold=y).to_csv(path := tmp_path / "shops.csv", index=False)
    options = {"preset": "plain", "epochs": 1, "compile": False, "report": False}
    model = ann.train(path, test_data=path, target="sold", **options, out=tmp_path / "run")
    assert model.input_encoder.table.target == "sold"
    assert ann.train(resume=tmp_path / "run").metrics["test"] == model.metrics["test"]
    with pytest.raises(ann.InputError, match="target is an option for reading files"):
        ann.train(table.to_numpy(), y, target="sold")


def test_bagged_run_logs_split_sizes(caplog):
    with caplog.at_level("INFO", "ann"):
        ann.train(*make_blobs(300), test_fraction=0.2, hidden=4, epochs=1, compile=False)
    assert "240 training, 60 test. Validation uses 6 folds of 30 training rows" in caplog.text


@pytest.mark.parametrize("row_count", [1, 20, 64, 300, 1500, 4000, 10**5, 10**8])
def test_tables_of_any_size_get_enough_steps(row_count):
    options = make_auto_options(DatasetProfile(row_count, 4, "classification", None, is_table=True))
    steps_per_epoch = -(-row_count // options["batch_size"])
    assert options["epochs"] * steps_per_epoch >= 240 and options["epochs"] >= 3
