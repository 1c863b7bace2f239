import io
import warnings

import numpy as np
import pytest
from matplotlib.figure import Figure

import ann
from ann.report.plots import MODEL_PLOTS, PLOT_NAMES, PREDICTION_PLOTS
from tests.datasets import make_blobs

COMMON_PLOTS = {"loss", "score", "speeds", "mistakes", "samples"}
CLASS_PLOTS = COMMON_PLOTS | {"confusion", "classes", "roc", "precision_recall", "calibration"}
EXPECTED_PLOTS = {
    "digits": CLASS_PLOTS | {"weights", "heat_maps"},
    "table": CLASS_PLOTS | {"threshold", "importance", "columns"},
    "many_classes": CLASS_PLOTS | {"importance"},
    "regression": COMMON_PLOTS | {"predicted", "residuals", "intervals", "importance"},
}


def test_plot_names_match_registries_and_test_cases():
    assert (
        set(PLOT_NAMES)
        == {*MODEL_PLOTS, *PREDICTION_PLOTS}
        == set().union(*EXPECTED_PLOTS.values())
    )


@pytest.mark.parametrize("run", EXPECTED_PLOTS)
def test_applicable_plots_render_and_others_raise(run, runs):
    model, test, _ = runs[run]
    for name in PLOT_NAMES:
        if name not in EXPECTED_PLOTS[run]:
            with pytest.raises(ValueError, match="does not apply to this model"):
                model.plot(name, *test)
            continue
        figure = model.plot(name, *test)
        assert isinstance(figure, Figure)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # such as a layout that does not fit
            warnings.filterwarnings("ignore", "Glyph")  # which depends on the machine's fonts
            figure.savefig(io.BytesIO(), dpi=30)


def test_figure_data_matches_model(runs):
    model, (x, y), _ = runs["regression"]
    [line] = model.plot("loss").axes[0].lines
    assert line.get_ydata().tolist() == [record["loss"] for record in model.history]
    points = model.plot("residuals", x, y).axes[1].collections[0].get_offsets()
    predicted = model.predict(x)[:, 1]
    np.testing.assert_allclose(points, np.column_stack([predicted, y[:, 1] - predicted]), atol=1e-6)


@pytest.mark.parametrize(("name", "message"), [("los", "Choose from loss"), ("classes", "x, y")])
def test_unknown_plot_or_missing_data_raises(name, message, runs):
    with pytest.raises(ValueError, match=message):
        runs["digits"][0].plot(name)


def test_hidden_activations_equal_next_layer_inputs(runs):
    model, (x, _), _ = runs["digits"]
    first = np.maximum(x @ model.weights[0] + model.biases[0], 0)
    pixels = np.round(255 * x).astype(np.uint8)
    np.testing.assert_allclose(model.hidden_activations(pixels, layer=0), first, atol=1e-4)

    model, (x, _), _ = runs["table"]
    odds = np.exp(model.hidden_activations(x) @ model.weights[-1] + model.biases[-1])
    np.testing.assert_allclose(odds / odds.sum(1, keepdims=True), model.predict_proba(x), atol=1e-5)
    with pytest.raises(ValueError, match="2 hidden layers"):
        model.hidden_activations(x, layer=2)


def test_ensemble_activations_are_concatenated():
    x, y = make_blobs()
    model = ann.train(x, y, preset="plain", hidden=5, ensemble=3, epochs=1, compile=False)
    assert model.hidden_activations(x).shape == (300, 15)
