"""The classic presets match independently computed reference values."""

import numpy as np
import pytest

import ann
from ann.inference.decisions import compute_class_outputs

GATE_INPUTS = [[0, 0], [0, 1], [1, 0], [1, 1]]
XOR = [0, 1, 1, 0]


@pytest.fixture(scope="module")
def mnist(shared_data):
    return ann.load_data(shared_data / "mnist")


@pytest.mark.parametrize("compile", [True, False])
def test_classic_matches_reference_after_ten_batches(mnist, compile):
    model = ann.train(
        mnist, preset="classic", precision="float64", limit=200, epochs=1, compile=compile
    )
    norms = [
        np.linalg.norm(np.vstack(layer)) for layer in zip(model.weights, model.biases, strict=True)
    ]
    assert norms == pytest.approx([8.774348656441052, 4.256093084341808], rel=1e-13)
    logits = model.compute_logits(model.input_encoder.encode(mnist.test.x[:1]))
    expected = [0.11287797, 0.12399397, 0.13664632, 0.12991428, 0.10029544]
    expected += [0.08498108, 0.09462352, 0.16203327, 0.09757379, 0.15491823]
    assert compute_class_outputs(model.architecture.loss, logits)[0] == pytest.approx(
        expected, abs=6e-9
    )


@pytest.mark.parametrize("compile", [True, False])
def test_classic_matches_reference_after_ten_epochs(mnist, compile):
    model = ann.train(mnist, preset="classic", precision="float64", compile=compile, device="cpu")
    assert model.metrics["compiled"] is compile
    correct_counts = [round(10_000 * record["test_accuracy"]) for record in model.history]
    assert correct_counts == [9219, 9379, 9464, 9508, 9539, 9567, 9588, 9597, 9607, 9614]
    per_class = [
        f"{counts['correct']}/{counts['total']}"
        for counts in model.metrics["test"]["per_class"].values()
    ]
    assert " ".join(per_class) == (
        "966/980 1122/1135 983/1032 967/1010 949/982 845/892 928/958 978/1028 927/974 949/1009"
    )


def test_textbook_stops_at_goal(mnist):
    model = ann.train(mnist.x_train, mnist.y_train, preset="textbook", precision="float64")
    assert model.metrics["stopped"] == "goal"
    assert 1000 < len(model.history) < 4000
    assert model.history[-1]["train_accuracy"] > 0.95 >= model.history[-2]["train_accuracy"]
    scores = model.evaluate(mnist)
    assert 0.55 < scores["threshold_accuracy"] < 0.7 < scores["accuracy"] < 0.83


@pytest.mark.parametrize(
    "gate", [[0, 0, 0, 1], [0, 1, 1, 1], [1, 1, 1, 0]], ids=["and", "or", "nand"]
)
def test_perceptron_learns_logic_gate(gate):
    model = ann.train(GATE_INPUTS, gate, preset="perceptron")
    assert (GATE_INPUTS @ model.weights[0] + model.biases[0] > 0).ravel().tolist() == gate
    assert model.predict(GATE_INPUTS).tolist() == gate


def test_perceptron_follows_learning_rule():
    network = ann.Network([2, 1], seed=0)
    weights, bias = network.weights[0][:, 0], network.biases[0]
    for x, target in list(zip(np.array(GATE_INPUTS), XOR, strict=True)) * 3:
        error = target - int((x @ weights + bias > 0)[0])
        weights, bias = weights + 0.1 * error * x, bias + 0.1 * error
    options = {"epochs": 3, "shuffle": False, "precision": "float64"}
    model = ann.train(GATE_INPUTS, XOR, preset="perceptron", **options)
    assert [*model.weights[0][:, 0], *model.biases[0]] == pytest.approx([*weights, *bias])


def test_xor_requires_hidden_layer():
    perceptron = ann.train(GATE_INPUTS, XOR, preset="perceptron")
    assert perceptron.evaluate(GATE_INPUTS, XOR)["accuracy"] < 1
    model = ann.train(GATE_INPUTS, XOR, preset="classic", hidden=4, learning_rate=5, epochs=700)
    assert model.predict(GATE_INPUTS).tolist() == XOR


def test_sigmoid_gradients_vanish_and_relu_gradients_do_not():
    data = ann.load_data("sample")
    options = {"preset": "textbook", "hidden": [30] * 4, "epochs": 1, "compile": False}
    sigmoid_norms = ann.train(data, **options, init="xavier").history[0]["learning_speeds"][:4]
    assert sigmoid_norms == sorted(sigmoid_norms)
    assert sigmoid_norms[3] > 30 * sigmoid_norms[0]
    relu_norms = ann.train(data, **options, activation="relu", init="he").history[0][
        "learning_speeds"
    ][:4]
    assert max(relu_norms) < 4 * min(relu_norms)


def test_learning_speeds_are_bias_gradient_norms():
    x, y = np.random.default_rng(0).random((9, 5)), np.arange(9) % 3
    model = ann.train(x, y, preset="classic", hidden=4, epochs=1, precision="float64")
    gradients = ann.Network([5, 4, 3], seed=2).gradients(x, np.eye(3)[y])
    norms = [np.linalg.norm(gradient.biases) for gradient in gradients]
    assert model.history[0]["learning_speeds"] == pytest.approx(norms)
