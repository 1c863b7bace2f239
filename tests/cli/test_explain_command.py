"""`ann explain`, and `ann predict --interval`."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ann
from ann.cli.main import main
from tests.examples import get_digit_model
from tests.inference.test_explain import QUICK_OPTIONS, make_table


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main([*map(str, arguments), "--device", "cpu"])
        out, stderr = capsys.readouterr()
        return status, pd.read_csv(io.StringIO(out)) if out else None, stderr

    return run


@pytest.fixture
def save_model(tmp_path):
    """Return a function that trains on the named targets, and saves the model and 20 inputs."""

    def train(target, **options):
        x, y = make_table(200)
        x = x.rename(columns={"c": "=c", "noise": "label"})
        table = pd.concat([x, pd.DataFrame({"u": y, "v": -y, "high": y > 30})[target]], axis=1)
        model = ann.train(table, target=target, **QUICK_OPTIONS | {"validation": 0.3} | options)
        model.save(tmp_path / "model")
        x[:20].to_csv(tmp_path / "new.csv", index=False)
        return model, x[:20]

    return train


@pytest.mark.parametrize(
    ("target", "names"),
    [("u", ["lower", "upper"]), (["u", "v"], ["lower_u", "lower_v", "upper_u", "upper_v"])],
)
def test_interval_adds_the_bounds(target, names, run_command, save_model):
    model, x = save_model(target)
    status, table, _ = run_command("predict", "model", "new.csv", "--interval", 0.8)
    assert status == 0 and list(table)[-len(names) :] == names
    np.testing.assert_allclose(
        table[names], np.column_stack(model.predict_interval(x, 0.8)), rtol=1e-5
    )


def test_csv_has_the_contributions_and_escapes_names(run_command, save_model):
    model, x = save_model("u")
    _, table, _ = run_command(
        "explain", "model", "new.csv", "--background", "new.csv", "--samples", 3
    )
    assert list(table) == [
        "input",
        "a",
        "b",
        "'=c",
        "label",
        "color",
        "constant",
        "day",
        "baseline",
    ]
    assert table.input.tolist() == list(range(1, 21))
    np.testing.assert_allclose(
        table.iloc[:, 1:], model.explain(x, background=x, samples=3), atol=1e-4
    )


def test_csv_names_the_explained_class(run_command, save_model):
    model, x = save_model("high")
    assert run_command("explain", "model", "new.csv", "--out", "out.csv")[:2] == (0, None)
    table = pd.read_csv("out.csv")
    assert table.label.tolist() == model.predict(x).tolist() and "label (input)" in table
    table = run_command("explain", "model", "new.csv", "--label", True)[1]
    np.testing.assert_allclose(
        table.iloc[:, 2:].sum(axis=1), model.predict_proba(x)[:, 1], atol=1e-5
    )


def test_png_has_the_requested_row(run_command, save_model):
    model, x = save_model(["u", "v"])
    assert (
        run_command("explain", "model", "new.csv", "--label", "v", "--row", 4, "--out", "a.png")[0]
        == 0
    )
    model.plot_explanation(x, 3, target="v").savefig("expected.png")
    difference = np.asarray(Image.open("a.png"), int) - np.asarray(Image.open("expected.png"))
    assert np.abs(difference).mean() < 0.01


def test_images_give_heat_maps(run_command):
    get_digit_model().save("model")
    image = ann.load_data("sample").x_test[0].reshape(28, 28)
    Image.fromarray((255 * image).astype(np.uint8)).save("digit.png")
    assert "heat-maps.png" in run_command("explain", "model", "digit.png")[2]
    pixels = np.asarray(Image.open("heat-maps.png").convert("RGB"), int)
    assert np.any(pixels[..., 2] - pixels[..., 0] > 100)  # blue
    assert "heat-maps.png exists" in run_command("explain", "model", "digit.png")[2]
    assert run_command("explain", "model", "digit.png", "--out", "pixels.csv")[0] == 0
    assert pd.read_csv("pixels.csv").shape == (1, 2 + 784 + 1)


@pytest.mark.parametrize(
    ("target", "options", "arguments", "message"),
    [
        ("u", {"validation": 0}, ["predict", "--interval", 0.9], "no calibration"),
        ("u", {}, ["predict", "--interval", 0], "between 0 and 1"),
        ("high", {}, ["predict", "--interval", 0.9], "need a regression model"),
        (["u", "v"], {}, ["explain"], "as --label"),
        ("u", {}, ["explain", "--row", 2], "a .png file"),
        ("u", {}, ["explain", "--row", 21, "--out", "a.png"], "has 20 rows"),
        ("u", {}, ["explain", "--out", "new.csv"], "would be overwritten"),
    ],
)
def test_bad_input_fails_with_no_output(
    target, options, arguments, message, run_command, save_model
):
    save_model(target, **options)
    status, table, stderr = run_command(arguments[0], "model", "new.csv", *arguments[1:])
    assert (status, table) == (1, None) and message in stderr
