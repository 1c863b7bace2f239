"""A user's own activation or loss object."""

import copy
import math
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn.base import clone

import ann
from ann.cli.main import main
from tests.datasets import SMALL_OPTIONS, assert_same_weights, make_blobs
from tests.new_formulas import LogCosh, Softsign
from tests.training.sources.test_streaming import make_disk_dataset
from tests.training.sources.windows import shrink_windows

OPTIONS = SMALL_OPTIONS | {"epochs": 2, "threads": 1}
EAGER_OPTIONS = OPTIONS | {"compile": False}
X, LABELS = make_blobs()
TARGETS = 1e6 + 1e4 * X[:, 0]


@dataclass  # mutable, and so unhashable
class Leaky:
    slope: float = 0.01
    init = "he"

    def value(self, xp, z):
        return xp.maximum(z, self.slope * z)

    def derivative(self, xp, z, a):
        return xp.where(z > 0, 1.0, self.slope)


class SquaredError:
    def __init__(self, shift=0.0):
        self.shift = shift

    def value(self, xp, z, targets):
        return 0.5 * (z - targets - self.shift) ** 2

    def delta(self, xp, z, targets):
        return z - targets - self.shift


class PoissonDeviance:
    def value(self, xp, z, targets):
        return z - targets + targets * xp.log(xp.maximum(targets, 1e-9) / z)

    def delta(self, xp, z, targets):
        return 1 - targets / z


class SigmoidSquaredError:
    def output(self, xp, z):
        return 1 / (1 + xp.exp(-z))

    def value(self, xp, z, targets):
        return 0.5 * (self.output(xp, z) - targets) ** 2

    def delta(self, xp, z, targets):
        p = self.output(xp, z)
        return (p - targets) * p * (1 - p)


def override(base, **methods):
    return type("Edited", (base,), {name: staticmethod(f) for name, f in methods.items()})()


def assert_close_predictions(actual, expected, **tolerances):
    method = "predict" if actual.classes is None else "predict_proba"
    np.testing.assert_allclose(
        *(getattr(each, method)(X) for each in (actual, expected)), **tolerances
    )


def test_compiled_objects_match_builtin_formulas(get_log_text):
    model = ann.train(X, LABELS, activation=Leaky(), loss=SigmoidSquaredError(), **OPTIONS)
    expected = ann.train(X, LABELS, activation="leaky-relu", loss="quadratic", **EAGER_OPTIONS)
    assert model.metrics["compiled"] and "derivative" not in get_log_text()
    assert_close_predictions(model, expected, atol=1e-5)


def test_regression_loss_is_in_target_units_with_scaled_gradients():
    options = OPTIONS | {"preprocess": "standard", "optimizer": "sgd"}
    model = ann.train(X, TARGETS, loss=SquaredError(), **options)
    assert_close_predictions(model, ann.train(X, TARGETS, compile=False, **options), atol=1)
    options = EAGER_OPTIONS | {"preprocess": "standard", "epochs": 20}
    shifted = ann.train(X, TARGETS, loss=SquaredError(shift=5000), **options)
    assert np.mean(shifted.predict(X) - TARGETS) == pytest.approx(5000, rel=0.1)


def test_log_transform_gives_positive_predictions_for_counts(get_log_text):
    rates = np.exp(X[:, 0] / X[:, 0].std())
    counts = np.random.default_rng(0).poisson(rates)
    options = EAGER_OPTIONS | {"preprocess": "standard", "epochs": 10, "target_transform": "log"}
    predictions = ann.train(X, counts, loss=PoissonDeviance(), **options).predict(X)
    assert predictions.min() > 0 and np.corrcoef(predictions, rates)[0, 1] > 0.9
    assert "derivative" not in get_log_text()


def test_edited_fields_and_code_are_compiled_again(monkeypatch):
    activation = Leaky()
    first = ann.train(X, LABELS, activation=activation, **OPTIONS)
    first_probabilities = first.predict_proba(X)
    activation.slope = 0.0
    relu = ann.train(X, LABELS, activation="relu", **EAGER_OPTIONS)
    assert_close_predictions(
        ann.train(X, LABELS, activation=activation, **OPTIONS), relu, atol=1e-5
    )
    np.testing.assert_array_equal(first.predict_proba(X), first_probabilities)
    monkeypatch.setattr(Leaky, "value", lambda self, xp, z: xp.tanh(z))
    monkeypatch.setattr(Leaky, "derivative", lambda self, xp, z, a: 1 - a * a)
    edited = ann.train(X, LABELS, activation=activation, init="xavier", **OPTIONS)
    tanh = ann.train(X, LABELS, activation="tanh", **EAGER_OPTIONS)
    assert_close_predictions(edited, tanh, atol=1e-5)


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (Leaky, r"an instance, not a class: Leaky\(\)"),
        (np.tanh, r"needs the methods value\(xp, z\) and derivative"),
        (override(Leaky, value=lambda xp, z: np.tanh(z)), "Edited.value cannot be compiled"),
        (override(Leaky, value=lambda xp, z: math.tanh(z)), "Edited.value cannot be compiled"),
        (override(Leaky, value=lambda xp, z: z if z > 0 else 0), "choose with xp.where"),
        (override(Leaky, value=lambda xp, z: xp.atan(z)), "xp.atan cannot be compiled"),
        (override(Leaky, value=lambda xp, z: z - xp.max(z)), "must be elementwise"),
        (override(Leaky, value=lambda xp, z: xp.log(z)), "not finite at z=-"),
        (override(Leaky, derivative=lambda xp, z, a: 1.0), "Edited.derivative returned 1.0"),
        (
            override(Leaky, derivative=lambda xp, z, a: xp.sum(z, axis=0)),
            r"Edited.derivative returned the shape \(5,\).*of shape \(7, 5\)",
        ),
    ],
)
def test_invalid_activation_raises(activation, message):
    with pytest.raises(ann.InputError, match=message):
        ann.train(X, LABELS, activation=activation, **EAGER_OPTIONS)


@pytest.mark.parametrize(
    ("loss", "y", "message"),
    [
        (Softsign(), LABELS, r"needs the methods value\(xp, z, targets\) and delta"),
        (override(SquaredError, value=lambda xp, z, t: xp.mean(z)), LABELS, r"the shape \(\)"),
        (
            override(SquaredError, delta=lambda xp, z, t: xp.sum(z, axis=1, keepdims=True)),
            LABELS,
            r"Edited.delta returned the shape \(13, 1\)",
        ),
        (LogCosh(), LABELS, "LogCosh.output must return probabilities"),
        (SigmoidSquaredError(), TARGETS, "output must return z in a regression"),
    ],
)
def test_invalid_loss_raises(loss, y, message):
    with pytest.raises(ann.InputError, match=message):
        ann.train(X, y, loss=loss, **EAGER_OPTIONS)


def test_wrong_derivatives_log_warnings(get_log_text):
    activation = override(Leaky, derivative=lambda xp, z, a: xp.ones_like(z))
    loss = override(SquaredError, delta=lambda xp, z, targets: 2 * (z - targets))
    ann.Network([2, 2, 1], activation, loss=loss, task="regression")
    assert "Edited.derivative is not the derivative" in get_log_text()
    assert "Edited.delta is not the derivative" in get_log_text()


def test_load_requires_equivalent_objects(tmp_path):
    formulas = {"activation": ["tanh", Leaky(0.2)], "loss": SigmoidSquaredError()}
    model = ann.train(X, LABELS, **EAGER_OPTIONS | formulas | {"hidden": (8, 8), "ensemble": 2})
    model.save(path := tmp_path / "model")
    assert __name__.encode() not in path.read_bytes()
    with pytest.raises(ann.InputError, match=r"^The model needs the custom activation Leaky, and"):
        ann.load(path)
    with pytest.raises(ann.InputError, match=r"pass loss=SigmoidSquaredError\(\.\.\.\)"):
        ann.load(path, activation=Leaky(0.2))
    with pytest.raises(ann.InputError, match=r"Leaky\(slope=0.3\) computes other values"):
        ann.load(path, activation=Leaky(0.3), loss=SigmoidSquaredError())
    rewritten = override(Leaky, value=lambda xp, z: 0.6 * z + 0.4 * xp.abs(z))
    for restored in (
        ann.load(path, **formulas),
        ann.load(path, activation=rewritten, loss=SigmoidSquaredError()),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):
        assert_close_predictions(restored, model, atol=1e-6)


def test_loss_without_output_is_needed_only_for_training(tmp_path):
    options = EAGER_OPTIONS | {"preprocess": "standard"}
    model = ann.train(X, TARGETS, loss=SquaredError(1), **options)
    model.save(tmp_path / "first")
    pickle.loads(pickle.dumps(ann.load(tmp_path / "first"))).save(path := tmp_path / "second")
    assert_close_predictions(ann.load(path), model)
    with pytest.raises(ann.InputError, match=r"Pass loss=SquaredError\(\.\.\.\)"):
        ann.train(X, TARGETS, start=path, **options)
    with pytest.raises(ann.InputError, match="computes other values"):
        ann.train(X, TARGETS, start=path, loss=SquaredError(500), **options)
    from_file = ann.train(X, TARGETS, start=path, loss=SquaredError(1), **options)
    assert_same_weights(from_file, ann.train(X, TARGETS, start=model, **options))


def test_resume_requires_objects_and_is_exact(tmp_path, capsys):
    formulas = {"activation": Softsign(), "loss": LogCosh()}
    options = EAGER_OPTIONS | formulas | {"preprocess": "standard"}
    ann.train(X, TARGETS, out=tmp_path, **options)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "activation=(Softsign(),)" in page and "loss=LogCosh()" in page
    assert main(["train", "--resume", str(tmp_path)]) == 1
    assert "needs the custom activation Softsign" in capsys.readouterr().err
    resumed = ann.train(X, TARGETS, resume=tmp_path, epochs=4, **formulas)
    assert_same_weights(resumed, ann.train(X, TARGETS, **options | {"epochs": 4}))


def test_streamed_regression_uses_objects(monkeypatch):
    shrink_windows(monkeypatch)
    data = make_disk_dataset(np.tile(X, (10, 1)), np.tile(TARGETS, 10))
    options = EAGER_OPTIONS | {"preprocess": "standard", "epochs": 4, "activation": Leaky()}
    model = ann.train(data, loss=SquaredError(shift=5000), **options)
    assert model.metrics["streamed"]
    assert np.mean(model.predict(X) - TARGETS) == pytest.approx(5000, rel=0.1)


def test_estimator_with_objects_clones_and_pickles():
    estimator = ann.Classifier(activation=Leaky(), loss=SigmoidSquaredError(), compile=False)
    estimator = clone(estimator).set_params(ensemble=2, epochs=10, hidden=16).fit(X, LABELS)
    assert estimator.model_.settings.label_smoothing == 0
    assert pickle.loads(pickle.dumps(estimator)).score(X, LABELS) > 0.9
