"""Check the report's content against the model's predictions."""

import base64
import io
import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from bs4 import BeautifulSoup
from PIL import Image

import ann
from ann.cli.main import main
from ann.report import importance
from tests.datasets import assert_same_weights, make_blobs

QUICK_OPTIONS = {"preset": "plain", "hidden": 8, "epochs": 2, "compile": False}
AUTO_OPTIONS = QUICK_OPTIONS | {"preset": "auto"}


def parse_html(path):
    return BeautifulSoup(path.read_text("utf-8"), "html.parser")


def get_sections(path):
    return {section.h2.text: section for section in parse_html(path).select("section")}


def get_rows(section):
    return [[cell.text for cell in row.children] for row in section.select("tr")]


def get_command(directory):
    return parse_html(directory / "report.html").pre.text


def test_headline_is_test_accuracy_and_sections_are_ordered(runs):
    model, _, path = runs["digits"]
    assert parse_html(path).h1.text == f"{model.metrics['test']['accuracy']:.2%} accuracy"
    assert list(get_sections(path)) == [
        *("Loss", "Accuracy", "Confusion matrix", "Accuracy by class"),
        *("ROC curve", "Precision-recall curve", "Calibration", "Most confident errors"),
        *("Sample inputs", "Heat maps", "First-layer weights", "Gradient norm by layer"),
        *("Settings and device", "To reproduce this run"),
    ]


def test_confusion_matrix_matches_crosstab(runs):
    model, (x, y), path = runs["digits"]
    expected = pd.crosstab(y, model.predict(x))
    _, *rows = get_rows(get_sections(path)["Confusion matrix"])
    assert [[int(cell or 0) for cell in row[1:]] for row in rows] == expected.to_numpy().tolist()


def test_first_error_image_is_most_confident(runs):
    model, (x, y), path = runs["digits"]
    predictions = model.predict(x)
    confidence = model.predict_proba(x).max(axis=1) * (predictions != y)
    worst = confidence.argmax()
    figure = get_sections(path)["Most confident errors"].figure
    image = Image.open(io.BytesIO(base64.b64decode(figure.img["src"].split(",")[1])))
    np.testing.assert_allclose(np.ravel(image) / 255, x[worst], atol=1e-6)
    words = figure.text.replace("\N{LEFT-TO-RIGHT MARK}", "").split()
    assert words == [str(y[worst]), "→", str(predictions[worst]), f"{confidence[worst]:.0%}"]


def test_200_classes_show_most_confused_and_collapse_bars(runs):
    model, (x, y), path = runs["many_classes"]
    predictions = model.predict(x)
    max_count = pd.DataFrame({"y": y, "answer": predictions})[y != predictions].value_counts().max()
    _, *rows = get_rows(get_sections(path)["Confusion matrix"])
    assert (len(rows) <= 12, int(rows[0][2])) == (True, max_count)
    by_class = get_sections(path)["Accuracy by class"]
    assert (len(get_rows(by_class)), len(get_rows(by_class.details))) == (200, 185)


def test_table_report_has_encodings_importance_and_decoded_cells(runs):
    _, (x, _), path = runs["table"]
    sections = get_sections(path)
    encodings = {row[0]: row[1] for row in get_rows(sections["Column encodings"])[1:]}
    kinds = {name: encoding.split(":")[0] for name, encoding in encodings.items()}
    assert kinds == dict(zip(x, ["dropped", "category", "number", "number", "date"], strict=True))
    first, second, *_ = get_rows(sections["Permutation importance"])
    assert first[0] == "size"
    assert float(first[2]) > 25 > 8 > float(second[2])

    for _, _, size, weight, day in get_rows(sections["Sample inputs"])[1:]:
        row = x.loc[(x["size"] - float(size)).abs().idxmin()]
        assert day == f"{row['day']:%Y-%m-%d}"
        assert (weight == "missing") == np.isnan(row["weight"])


def test_auto_preset_reports_input_counts_and_decodes_categories(tmp_path):
    size = np.arange(120) + 0.25  # consecutive integers would be a row number
    x = pd.DataFrame({"colour": np.array(["red", "<i>", None])[np.arange(120) % 3], "size": size})
    model = ann.train(x, size > 60, **AUTO_OPTIONS, embedding=4, out=tmp_path)
    sections = get_sections(tmp_path / "report.html")
    assert [row[2] for row in get_rows(sections["Column encodings"])[1:]] == ["3", "9"]
    assert "It encodes 2 columns as 12 inputs" in model._repr_html_()
    for _, color, size in get_rows(sections["Sample inputs"])[1:]:
        assert color == ["red", "<i>", "missing"][int(float(size)) % 3]


@pytest.mark.parametrize("options", [{}, {"validation": 0.2}, {"ensemble": 1}])
def test_bagging_note_appears_only_for_out_of_bag_scores(options, tmp_path):
    model = ann.train(*make_blobs(), **AUTO_OPTIONS | options, out=tmp_path)
    page, sections = parse_html(tmp_path / "report.html"), get_sections(tmp_path / "report.html")
    for text in (page.header.text, sections["Accuracy"].text, model._repr_html_()):
        assert ("only by the members" in text) == (not options)
    assert ("members that held it out" in sections["Permutation importance"].text) == (not options)


def test_sparse_rows_show_nonzero_values(tmp_path):
    x = scipy.sparse.csr_array(([2.5] * 8, (range(8), range(9000, 9008))))
    ann.train(x, np.arange(8) % 2, **AUTO_OPTIONS, out=tmp_path)
    _, *rows = get_rows(get_sections(tmp_path / "report.html")["Sample inputs"])
    assert rows == [[str(row % 2), f"x[{9000 + row}] = 2.5"] for row in range(8)]


def test_embedded_pixels_have_no_weight_plot(tmp_path):
    x = np.random.default_rng(0).random((40, 6, 6))
    ann.train(x, np.arange(40) % 2, **QUICK_OPTIONS, embedding=3, out=tmp_path)
    assert "First-layer weights" not in get_sections(tmp_path / "report.html")


def test_settings_show_effective_precision(tmp_path):
    ann.train(*make_blobs(), **QUICK_OPTIONS, precision="bfloat16", device="cpu", out=tmp_path)
    term = parse_html(tmp_path / "report.html").find("dt", string="precision")
    assert term.next_sibling.text == "float32"


def test_importance_of_wide_table_ranks_informative_column_first(tmp_path, monkeypatch):
    monkeypatch.setattr(importance, "MAX_FLOPS", 2e7)
    x = np.random.default_rng(0).normal(size=(2000, 150))
    options = QUICK_OPTIONS | {"epochs": 10, "validation": 0.1}
    ann.train(x, 2 * x[:, 140], **options, learning_rate=0.01, out=tmp_path)
    section = get_sections(tmp_path / "report.html")["Permutation importance"]
    assert "Of 150 columns, the 5 that" in section.p.text
    assert get_rows(section)[0][0] == "x[140]"


def test_large_test_split_is_sampled_only_for_plots(tmp_path, monkeypatch):
    monkeypatch.setattr("ann.training.reporting.MAX_HELD_OUT_ROWS", 100)
    ann.train(*make_blobs(), test_data=make_blobs(900, seed=1), **QUICK_OPTIONS, out=tmp_path)
    page = parse_html(tmp_path / "report.html")
    assert "of 900 test rows" in page.header.text
    assert "The plots use 100 of these rows" in page.header.text
    _, *rows = get_rows(get_sections(tmp_path / "report.html")["Confusion matrix"])
    assert sum(int(cell or 0) for row in rows for cell in row[1:]) == 100


def test_regression_plots_use_target_units(runs):
    model, (x, y), path = runs["regression"]
    sections = get_sections(path)
    assert f"RMSE {model.metrics['test']['rmse']:,.4g}" in parse_html(path).h1.text
    for title in ("Predicted vs. actual, target 1 of 2", "Residuals, target 2 of 2"):
        assert len(sections[title].select("g g path")) == len(y)
        assert "200,000" in sections[title].svg.text
    worst = (np.abs(model.predict(x) - y) / model.target_encoder.scale).sum(axis=1).argmax()
    assert get_rows(sections["Largest errors"])[1][0].startswith(f"{y[worst, 0]:,.0f}")


@pytest.mark.parametrize("activation", ["sigmoid", "relu"])
def test_vanishing_gradient_warning_appears_only_for_sigmoid(activation, tmp_path):
    deep = {"hidden": (30, 30, 30, 30), "activation": activation, "limit": 500}
    ann.train("sample", **QUICK_OPTIONS | deep, out=tmp_path)
    text = get_sections(tmp_path / "report.html")["Gradient norm by layer"].text
    assert ("Gradients vanish" in text) == (activation == "sigmoid")


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (np.zeros((4, 2)), [0, 1, 0, 1], {"epochs": 1}),
        (np.ones((1, 1)), [2.5], {"hidden": ()}),
        (np.eye(2), [0, 1], {"preset": "perceptron", "hidden": (), "epochs": 500}),
        (np.eye(4), [1e-20, 2e-20, 1e20, 0.5], {"preprocess": "auto", "hidden": (3,) * 12}),
        (np.random.default_rng(0).random((6, 200, 120, 3)), [0, 1] * 3, {"hidden": ()}),
        (np.random.default_rng(0).normal(size=(6, 1, 9)), np.arange(6) / 7, {"ensemble": 2}),
        (*make_blobs(), {"seed": (1, 2), "class_weight": {0: 2}}),
    ],
    ids=["constant", "one row", "no loss", "extremes", "colour", "signals", "sweep"],
)
def test_edge_case_run_has_finite_report(x, y, options, tmp_path):
    ann.train(x, y, **QUICK_OPTIONS | options, out=tmp_path)
    page = parse_html(tmp_path / "report.html")
    assert "nan" not in "".join(map(str, page.select("svg")))
    assert ("No rows were held out" in page.text) == ("seed" not in options)


def test_loaded_model_saves_report_with_or_without_data(runs, tmp_path):
    _, test, path = runs["table"]
    model = ann.load(path.parent)
    model.save_report(tmp_path / "full.html", *test)
    assert list(get_sections(tmp_path / "full.html")) == list(get_sections(path))[:-1]
    model.save_report(tmp_path / "bare.html")
    assert parse_html(tmp_path / "bare.html").h1 == parse_html(path).h1
    replace(model, metrics={}).save_report(tmp_path / "untrained.html")
    assert "Loss" not in get_sections(tmp_path / "untrained.html")


def test_resume_with_no_report_removes_stale_report(tmp_path):
    run = ["train", "--preset=classic", "--limit=100", "--no-compile", "--epochs=1"]
    assert main([*run, f"--out={tmp_path}"]) == 0
    assert (tmp_path / "report.html").exists()
    assert main(["train", f"--resume={tmp_path}", "--epochs=2", "--no-report"]) == 0
    assert not (tmp_path / "report.html").exists()


def test_report_failure_warns_and_keeps_model(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("ann.report.page.render_section", lambda plot: 1 / 0)
    model = ann.train(*make_blobs(), **QUICK_OPTIONS, out=tmp_path)
    assert "its report could not be written" in caplog.text
    assert_same_weights(model, ann.load(tmp_path))


def test_reported_command_reproduces_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = make_blobs()
    path = "it's $HOME; <b>.csv"
    pd.DataFrame(x).add_prefix("c").assign(**{"-kind": y}).to_csv(path, index=False)
    data = ann.load_data(path, target="-kind")
    options = QUICK_OPTIONS | {"hidden": (5, 4), "class_weight": {1: 2.5}, "shuffle": False}
    ann.train(data, validation=data, **options, out="first")
    ann.train(resume="first", epochs=3)
    ann.train(data, start="first", epochs=1, compile=False, out="further")
    ann.train(resume="further", epochs=2)
    for directory in ("first", "further"):
        program, *arguments = shlex.split(get_command(tmp_path / directory))
        assert (program, main([*arguments, f"--out={directory}-again"])) == ("ann", 0)
        assert_same_weights(ann.load(directory), ann.load(f"{directory}-again"))


def test_reported_python_call_reproduces_weights(tmp_path):
    x, y = make_blobs()
    keywords = {"sample_weight": np.arange(300), "validation": make_blobs(50)}
    namespace = {"ann": ann, "x": x, "y": y, **keywords}
    model = ann.train(x, y, **keywords, **QUICK_OPTIONS, out=tmp_path)
    assert_same_weights(model, eval(get_command(tmp_path), namespace))


def test_variants_are_listed_with_their_weights(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 2))
    options = {"variants": "hidden=4; hidden=3,2 dropout=0", "ensemble": 2, "compile": False}
    model = ann.train(x, x[:, 0] > 0, **options, epochs=2, out=tmp_path)
    rows = get_rows(get_sections(tmp_path / "report.html")["Variants"])[-2:]
    assert [row[-1] for row in rows] == ["hidden=4", "hidden=3,2 dropout=0.0"]
    assert [row[0] for row in rows] == [f"{it['weight']:.0%}" for it in model.metrics["variants"]]
