"""Ensembles whose members differ: the option `variants`, their selection, and the table preset."""

from itertools import product

import numpy as np
import pytest

import ann
from ann.config.settings import Settings, parse_options
from ann.config.variants import format_variant
from ann.training.ensembling import fit_variant_weights
from ann.training.variant_tracking import VariantProgress, update_progress
from tests.datasets import assert_same_weights, make_blobs

VARIANTS = "hidden=8 dropout=0.2; hidden=12,6 dropout=0; hidden=4 learning_rate=1e-9"
OPTIONS = {"variants": VARIANTS, "ensemble": 6, "epochs": 12, "patience": 4, "report": False}


def get_hidden_widths(model):
    return [tuple(len(layer.biases) for layer in layers[:-1]) for layers in model.members]


def make_noisy_rows(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 4))
    return x, 3 * x[:, 0] + x[:, 1] ** 2 + rng.normal(size=row_count) / 2


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    options = OPTIONS | {"learning_rate": 0.02, "batch_size": 32, "selection": False}
    return ann.train(*make_noisy_rows(), **options, out=tmp_path_factory.mktemp("run"))


def test_members_of_different_shapes_are_saved(model):
    assert get_hidden_widths(model) == [(8,), (12, 6), (4,)] * 2
    x, y = make_noisy_rows(seed=1)
    loaded = ann.load(model.settings.out)
    np.testing.assert_array_equal(loaded.predict(x), model.predict(x))
    assert model.evaluate(x, y)["r2"] > 0.9


def test_row_kernel_matches_batch_prediction(model):
    x, _ = make_noisy_rows(40, seed=1)
    by_row = [model.predict(row[None])[0] for row in x]  # compiled after 30 calls
    np.testing.assert_allclose(by_row, model.predict(x), atol=1e-4)


def test_start_keeps_members_and_predictions(model):
    x, y = make_noisy_rows(seed=2)
    tuned = ann.train(x, y, start=model, learning_rate=1e-12, epochs=1, compile=False)
    assert get_hidden_widths(tuned) == get_hidden_widths(model)
    for before, after in zip(model.members, tuned.members, strict=True):
        np.testing.assert_allclose(after[0].weights, before[0].weights, atol=1e-6)


@pytest.mark.parametrize("stop_epoch", [1, 10, 20])
def test_resume_is_exact_before_and_after_variants_stop(stop_epoch, tmp_path):
    x, y = make_noisy_rows(200)
    variants = "hidden=16 learning_rate=0.2 dropout=0; hidden=4,4; hidden=2 gates=false"
    options = OPTIONS | {"variants": variants, "compile": False, "patience": 2, "epochs": 30}
    expected = ann.train(x, y, **options)
    epochs = [each["epochs"] for each in expected.metrics["variants"]]
    assert min(epochs) < 20 < max(epochs)
    ann.train(x, y, **options, out=tmp_path, on_epoch=lambda record: record["epoch"] == stop_epoch)
    resumed = ann.train(x, y, resume=tmp_path)
    assert_same_weights(resumed, expected)
    assert resumed.metrics["variants"] == expected.metrics["variants"]


def test_useless_variant_is_neither_saved_nor_scored(tmp_path):
    validation = make_noisy_rows(200, seed=1)
    model = ann.train(
        *make_noisy_rows(), validation=validation, **OPTIONS, compile=False, out=tmp_path
    )
    *useful, frozen = model.metrics["variants"]
    assert frozen["weight"] == 0 and sum(each["weight"] for each in useful) == pytest.approx(1)
    loaded = ann.load(tmp_path)
    assert (4,) not in get_hidden_widths(loaded)
    assert loaded.evaluate(*validation)["rmse"] == pytest.approx(
        model.metrics["validation"]["rmse"]
    )


def test_explicit_options_apply_to_every_member():
    options = {"hidden": (5, 3), "dropout": 0.4, "learning_rate": 0.01, "embedding": 0}
    model = ann.train(*make_blobs(), **options, epochs=3, compile=False)
    assert set(get_hidden_widths(model)) == {(5, 3)} and len(model.history) == 3
    for member in model.settings.get_member_settings():
        assert {name: getattr(member, name) for name in options} == options


@pytest.mark.parametrize("member_count", [1, 3, 4])
def test_explicit_ensemble_is_the_saved_member_count(member_count):
    model = ann.train(*make_blobs(), ensemble=member_count, epochs=2, compile=False)
    assert len(model.members) == member_count


def test_hidden_activations_use_members_that_have_the_layer(model):
    x, _ = make_noisy_rows(5)
    widths = [model.hidden_activations(x, layer).shape[1] for layer in (0, 1, -1, -2)]
    assert widths == [2 * (8 + 12 + 4), 2 * 6, 2 * (8 + 6 + 4), 2 * 12]


def test_call_that_drops_the_deepest_variant_can_be_repeated_with_start():
    options = OPTIONS | {"variants": "hidden=16; hidden=2,2 learning_rate=1e-9", "compile": False}
    first = ann.train(*make_noisy_rows(), **options, activation=["relu", "tanh"])
    second = ann.train(*make_noisy_rows(), **options, start=first)
    assert get_hidden_widths(first) == get_hidden_widths(second) == [(16,)] * 3


@pytest.mark.parametrize("options", [{"ensemble": 2}, {"validation": 0}])
def test_start_with_another_optimizer_keeps_variants_but_not_their_rates(options):
    x, y = make_noisy_rows(300)
    first = ann.train(x, y, **options, epochs=3, compile=False)
    second = ann.train(x, y, **options, start=first, optimizer="sgd", epochs=1, compile=False)
    assert len(second.settings.get_variants()) == len(first.settings.get_variants())
    members = second.settings.get_member_settings()
    assert {(each.learning_rate, each.weight_decay) for each in members} == {(0.1, 0)}
    assert not second.maybe_seen


def test_metric_sets_variant_weights():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 2))
    y = x[:, 0] + 30 * (rng.random(800) < 0.1)  # the mean is far above the median
    options = {"variants": "hidden=8; hidden=8 learning_rate=1e-9", "compile": False, "epochs": 9}
    for metric in ("mae", "rmse"):
        model = ann.train(x, y, validation=(x, y), **options, metric=metric)
        alone = [
            ann.train(x, y, validation=(x, y), **options | {"variants": text}, metric=metric)
            for text in options["variants"].split(";")
        ]
        best_alone = min(each.evaluate(x, y)[metric] for each in alone)
        assert model.evaluate(x, y)[metric] <= 1.01 * best_alone


@pytest.mark.parametrize("seed", range(5))
def test_variant_weights_are_near_best_on_grid(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=(300, 1))
    logits = y + rng.normal(size=(4, 300, 1)) * rng.uniform(0.1, 2, (4, 1, 1))

    def compute_error(blended):
        return np.mean((blended - y) ** 2)

    grid = [(*units, 20 - sum(units)) for units in product(range(21), repeat=3) if sum(units) <= 20]
    best = min(compute_error(np.tensordot(units, logits, 1) / 20) for units in grid)
    weights = fit_variant_weights(logits, compute_error, may_drop=True)
    assert compute_error(np.tensordot(weights, logits, 1)) <= 1.02 * best
    assert min(fit_variant_weights(logits, compute_error, may_drop=False)) > 0


def test_weak_variant_stops_sooner_than_strong_one():
    variants, settings = [VariantProgress()] * 2, Settings(patience=8)
    for epoch in range(1, 12):
        variants = update_progress(variants, [1.0, 2.0], epoch, settings)
    assert [(each.best_epoch, each.last_epoch) for each in variants] == [(1, 9), (1, 3)]


def test_variant_text_round_trips():
    variants = parse_options({"variants": "hidden=none gates=False; ; gate-decay=.3"})["variants"]
    assert variants == ({"hidden": (), "gates": False}, {}, {"gate_decay": 0.3})
    assert parse_options({"variants": "; ".join(map(format_variant, variants))}) == {
        "variants": variants
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": "epochs=3"}, "with the options hidden"),
        ({"variants": [{"dropout": 2}]}, "each dropout is a fraction"),
        ({"variants": "hidden=3; hidden=4", "ensemble": 3}, "not a multiple of 2 variants"),
        ({"variants": "learning_rate=1; hidden=4", "learning_rate": [1, 2]}, "cannot be swept"),
        ({"variants": "embedding=7; hidden=4"}, "can only switch it off"),
    ],
)
def test_invalid_variants_are_rejected(options, message):
    with pytest.raises(ann.InputError, match=message):
        ann.train(*make_blobs(), **options)


DIVERGING_OPTIONS = {"hidden": 8, "optimizer": "sgd", "learning_rate": 0.02, "epochs": 6}
DIVERGING_OPTIONS |= {"compile": False, "report": False, "ensemble": 4, "batch_size": 100}


@pytest.mark.parametrize("learning_rate", [1e3, 1e30])
@pytest.mark.parametrize("options", [{}, {"selection": False}, {"validation": 0}])
def test_diverged_variant_is_dropped(options, learning_rate, tmp_path, get_log_text):
    x, y = make_noisy_rows(200)
    options = DIVERGING_OPTIONS | options
    model = ann.train(x, y, **options, variants=[{}, {"learning_rate": learning_rate}])
    kept, dropped = model.metrics["variants"]
    assert (kept["weight"], dropped["weight"], len(model.members)) == (1, 0, 2)
    assert f"diverged in epoch {dropped['epochs']}, and is dropped" in get_log_text()
    expected = ann.train(x, y, **options, variants=[{}, {"learning_rate": 0.01}])
    assert model.history[-1]["epoch"] == expected.history[-1]["epoch"]
    assert model.evaluate(x, y)["rmse"] < 1.1 * expected.evaluate(x, y)["rmse"]

    options |= {"variants": [{}, {"learning_rate": learning_rate}], "out": tmp_path}
    ann.train(x, y, **options, on_epoch=lambda record: record["epoch"] == 5)
    assert_same_weights(ann.train(x, y, resume=tmp_path), model)


def test_divergence_of_all_variants_raises():
    with pytest.raises(ann.DivergedError, match="diverged in epoch"):
        variants = "learning_rate=1e3; learning_rate=1e30"
        ann.train(*make_noisy_rows(200), **DIVERGING_OPTIONS, variants=variants)
