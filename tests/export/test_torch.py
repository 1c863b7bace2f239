import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import ann
from ann.core.activations import ACTIVATIONS
from ann.core.losses import LOSSES
from tests.datasets import make_blobs
from tests.examples import QUICK_OPTIONS, get_digit_model, load_sample
from tests.new_formulas import Softsign
from tests.test_docs import make_passenger_table, run_examples

torch = pytest.importorskip("torch")

OPTIONS = QUICK_OPTIONS | {"epochs": 1, "hidden": 8}
TABLE_OPTIONS = {"ensemble": 2, "epochs": 3, "hidden": (8, 8), "compile": False}
DEFAULT_TABLE_OPTIONS = {"epochs": 2, "selection": False, "compile": False}  # keeps every variant


def assert_torch_matches(model, x, tolerance=2e-5):
    expected = model.predict(x) if model.classes is None else model.predict_proba(x)
    actual = model.to_torch()(torch.tensor(model.encode(x))).detach().numpy()
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


def make_table(row_count=1500):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "size": rng.uniform(0, 10, row_count),
            "rating": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "colour": rng.choice(["red", "green", "blue"], row_count),
            "shop": pd.Categorical(np.char.add("s", rng.integers(200, size=row_count).astype(str))),
            "day": pd.Timestamp(2020, 1, 1)
            + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
        }
    )
    return table, 3 * table["size"].to_numpy() + (table["colour"] == "red").to_numpy()


@pytest.fixture(scope="module")
def table_model():
    table, values = make_table()
    return ann.train(table, np.where(values > 15, "high", "low"), **TABLE_OPTIONS)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, Softsign()], ids=str)
def test_activation_matches_model(activation):
    x, y = make_blobs()
    model = ann.train(x, y, **OPTIONS | {"activation": activation, "precision": "float64"})
    assert_torch_matches(model, x, tolerance=1e-12)


@pytest.mark.parametrize("loss", LOSSES["classification"])
@pytest.mark.parametrize("class_count", [2, 3])
def test_classification_loss_matches_model(loss, class_count):
    x, y = make_blobs(spread=3)
    assert_torch_matches(ann.train(x, y % class_count, loss=loss, **OPTIONS), x)


@pytest.mark.parametrize(
    ("make_targets", "options"),
    [
        (lambda x: x[:, :2] > 0, {}),
        (lambda x: np.maximum(x[:, :2], 0), {}),
        (lambda x: np.exp(x[:, 0] / 3), {"target_transform": "log", "quantile": 0.7}),
        (lambda x: x[:, 0], {"preprocess": "minmax-row"}),
    ],
    ids=["multilabel", "two-clipped-targets", "log", "minmax-row"],
)
def test_targets_match_model(make_targets, options):
    x, _ = make_blobs()
    assert_torch_matches(ann.train(x, make_targets(x), **OPTIONS | options), x)


def test_moment_grid_matches_model():
    data = ann.load_data("sample")
    assert_torch_matches(ann.train(data, **OPTIONS, moment_grid=12, limit=100), data.x_test[:20])


def test_table_ensemble_matches_model(table_model):
    table, values = make_table()
    unseen = table.assign(size=3 * table["size"] - 10)
    unseen["shop"] = unseen["shop"].astype(str).mask(unseen.index % 3 == 0, "new")
    regressor = ann.train(table, values, **TABLE_OPTIONS)
    assert regressor.scaling.trend and regressor.scaling.embedding.lookup
    for model in (table_model, regressor):
        assert_torch_matches(model, unseen, tolerance=1e-4)
        assert_torch_matches(model, unseen[:1], tolerance=1e-4)


def test_default_variants_with_target_encoding_match_model():
    table, values = make_table(600)
    table["shop"] = np.char.add("s", (table["shop"].cat.codes % 20).to_numpy(str))
    values += 20 * (table["shop"].str.endswith("1") ^ (table["colour"] == "red")).to_numpy()
    unseen = table.assign(colour=table["colour"].mask(table.index % 3 == 0, "new"))
    for targets in (values, np.digitize(values, [10, 20])):
        model = ann.train(table, targets, **DEFAULT_TABLE_OPTIONS)
        assert model.scaling.statistics and len({len(layers) for layers in model.members}) > 1
        assert_torch_matches(model, unseen, tolerance=1e-4)
        assert_torch_matches(model, unseen[:1], tolerance=1e-4)


def test_high_cardinality_category_matches_model():
    table, values = make_table()
    values += 20 * (table["shop"].cat.codes % 2)
    model = ann.train(table, values > 25, **DEFAULT_TABLE_OPTIONS)
    assert model.scaling.embedding.lookup and model.scaling.statistics
    shops = table["shop"].astype(str).mask(table.index % 3 == 0, "new").mask(table.index % 7 == 0)
    assert_torch_matches(model, table.assign(shop=shops), tolerance=1e-4)


@pytest.mark.parametrize(
    "columns", [["review"], ["review", "size", "colour"]], ids=["alone", "mixed"]
)
def test_free_text_matches_model(columns):
    table, _ = make_table(300)
    words = np.random.default_rng(1).choice(["good", "bad", "late", "crew", "seat"], (300, 6))
    table = table.assign(review=list(map(" ".join, words)))[columns]
    labels = (words == "good").any(axis=1)
    model = ann.train(table, labels, text_columns="review", epochs=2, compile=False)
    table.loc[:2, "review"] = ["", None, "unseen words 很好"]
    assert_torch_matches(model, table)
    assert_torch_matches(model, table[:1])


def test_sparse_model_matches_on_dense_rows():
    x = scipy.sparse.random_array((100, 30), density=0.2, format="csr", rng=0)
    assert_torch_matches(ann.train(x, np.arange(100) % 3, **OPTIONS), x)


def test_images_in_both_pixel_ranges_match_model():
    model, x = get_digit_model(), load_sample().x_test[:20]
    pixels = np.round(x * 255).astype(np.uint8).reshape(-1, 28, 28)
    for inputs in (x, pixels):
        actual = model.to_torch()(torch.tensor(inputs)).detach()
        np.testing.assert_allclose(actual, model.predict_proba(x), atol=2e-5)
    with pytest.raises(ann.InputError, match=r"shape \(20, 28\), expected \(rows, 784\)"):
        model.to_torch()(torch.tensor(pixels[:, 0]))


def test_autograd_matches_backpropagation():
    x, y = make_blobs()
    options = {"activation": "mish", "precision": "float64", "preprocess": "none"}
    model = ann.train(x, y, **OPTIONS | options)
    network = ann.Network(model.architecture.widths, "mish", loss="cross-entropy")
    network.weights, network.biases = model.weights, model.biases
    module = model.to_torch(logits=True)
    torch.nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(y)).backward()
    gradients = network.gradients(x.astype(float), np.eye(3)[y])
    for layer, expected in zip(module.members[0], gradients, strict=True):
        np.testing.assert_allclose(layer.weights.grad, expected.weights, atol=1e-12)
        np.testing.assert_allclose(layer.biases.grad, expected.biases, atol=1e-12)


def test_module_converts_dtype_and_serializes(table_model):
    table, _ = make_table(20)
    x, expected = torch.tensor(table_model.encode(table)), table_model.predict_proba(table)
    torch.save(table_model.to_torch(), file := io.BytesIO())
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    np.testing.assert_allclose(restored(x).detach(), expected, atol=2e-5)
    for dtype in (torch.float32, torch.float64):
        actual = table_model.to_torch().to(dtype)(x).detach()
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_documented_training_changes_only_the_module():
    table = make_passenger_table()
    labels = table.pop("Survived")
    model = ann.train(table, labels, **TABLE_OPTIONS)
    variables = run_examples("docs/pytorch.md", model=model, table=table, labels=labels)
    before = variables["probabilities"].detach()
    np.testing.assert_allclose(model.predict_proba(table), before, atol=2e-5)
    after = variables["module"](variables["x"]).softmax(dim=1)
    correct = (range(len(table)), variables["targets"])
    assert after[correct].log().mean() > before[correct].log().mean() + 0.01
    assert all(parameter.grad is not None for parameter in variables["module"].parameters())
