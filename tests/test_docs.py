"""The manual's Python examples run, its links resolve, and the API reference is complete."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ann
from scripts import api_reference
from tests.examples import (
    QUICK_OPTIONS,
    get_digit_model,
    load_sample,
    render_digit_page,
    simulate_photo,
)

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC_OBJECTS = dict(api_reference.iter_public_objects())


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_examples(page, **namespace):
    """Run the Python blocks of `page` in order, and return their variables."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), namespace)
    return namespace


def make_passenger_table():
    sex = np.array(["female", "male"] * 30)
    return pd.DataFrame({"Sex": sex, "Age": np.arange(60) % 23 + 0.5, "Survived": sex == "female"})


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/training.md",
        "docs/tables.md",
        "docs/text.md",
        "docs/metrics.md",
        "docs/explain.md",
        "docs/scikit-learn.md",
    ],
)
def test_self_contained_examples_run(page):
    run_examples(page)


def test_data_examples_run():
    table = make_passenger_table()
    table.to_csv("titanic.csv", index=False)
    table.drop(columns="Survived").to_excel("new-passengers.xlsx", index=False)
    Path("runs/digits").mkdir(parents=True)
    get_digit_model().save("runs/digits/model.safetensors")
    simulate_photo(render_digit_page(["42"])).save("page.jpg")
    variables = run_examples("docs/data.md", ann=ann)
    assert list(variables["data"].x_train) == ["Sex", "Age"]


def test_report_examples_run():
    data = load_sample()
    run_examples("docs/report.md", model=get_digit_model(), x=data.x_test, y=data.y_test)
    assert sorted(path.name for path in Path().iterdir()) == ["confusion.pdf", "report.html"]


@pytest.mark.parametrize("is_text", [False, True])
def test_export_examples_run(is_text):
    pytest.importorskip("onnxruntime")
    table = make_passenger_table()
    labels = table.pop("Survived")
    if is_text:
        table = table.assign(member=labels == 1).astype("str").fillna(" ")
        table["fee"] = [" ", "NA", *map(str, np.arange(2, len(table)) / 4)]
    model = ann.train(table, labels, **QUICK_OPTIONS)
    model.export_onnx("table-model.onnx")
    get_digit_model().export_onnx("model.onnx")
    variables = run_examples("docs/export.md", data=load_sample(), table=table)
    np.testing.assert_allclose(variables["probabilities"], model.predict_proba(table), atol=2e-5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]


def test_ci_runs_test_command_of_readme():
    lines = (ROOT / "README.md").read_text("utf-8").splitlines()
    [command] = [line for line in lines if "/pytest" in line]
    assert command in (ROOT / ".ci" / "run").read_text().splitlines()


def test_api_reference_is_up_to_date():
    actual = api_reference.OUTPUT_PATH.read_text("utf-8")
    assert actual == api_reference.render_reference(), "Run: python -m scripts.api_reference"


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_parameters_are_explicit_typed_and_documented(name):
    sections = api_reference.parse_docstring(PUBLIC_OBJECTS[name]).parsed
    assert sections and sections[0].kind == "text"
    documented = [
        entry.name
        for section in sections
        if section.kind in ("parameters", "other parameters")
        for entry in section.value
        if entry.description
    ]
    parameters = api_reference.get_parameters(PUBLIC_OBJECTS[name])
    assert sorted(documented) == sorted(parameter.name for parameter in parameters)
    for parameter in parameters:
        assert parameter.annotation is not parameter.empty, parameter
        assert parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD), parameter
