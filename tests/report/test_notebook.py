"""Run notebooks in a Jupyter kernel."""

import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).resolve().parents[2]
SLOW_RUN = """
import sys, time
sys.modules["ipywidgets"] = None  # as if it were not installed
import ann
wait = lambda record: time.sleep(0.11)
model = ann.train([[0.0], [1.0]], [0, 1], epochs=4, compile=False, on_epoch=wait, progress={})
"""


class RecordingClient(NotebookClient):
    """Records every update of a display, not only the last."""

    def __init__(self, notebook):
        super().__init__(notebook, timeout=600, resources={"metadata": {"path": ROOT}})
        self.updates = []

    def process_message(self, message, *arguments):
        if message["msg_type"] in ("display_data", "update_display_data"):
            self.updates.append(message["content"]["data"].get("text/html", ""))
        return super().process_message(message, *arguments)


def test_progress_bar_updates_without_ipywidgets_then_clears():
    cells = [nbformat.v4.new_code_cell(SLOW_RUN.format(progress)) for progress in (True, False)]
    client = RecordingClient(nbformat.v4.new_notebook(cells=cells))
    with_bar, without_bar = client.execute().cells
    assert re.findall(r'value="(\d)" max="4"', "".join(client.updates))[-3:] == list("234")
    assert [output.get("data") for output in with_bar.outputs] == [{"text/plain": ""}]
    assert not without_bar.outputs


def run_notebook(name):
    """Return the outputs by each cell's last line. The cells assert the claims of the text."""
    notebook = nbformat.read(ROOT / "docs" / name, as_version=4)
    return {
        cell.source.splitlines()[-1]: [output.data for output in cell.outputs if "data" in output]
        for cell in RecordingClient(notebook).execute().cells
        if cell.cell_type == "code"
    }


def test_decision_notebook_runs_and_displays_explanation():
    outputs = run_notebook("decision.ipynb")
    [figure] = outputs['offer_model.plot_explanation(customer, label="yes")']
    assert "image/png" in figure
    [input_names] = outputs["[column.name for column in graph.input]"]
    assert "contract" in input_names["text/plain"] and "_id" not in input_names["text/plain"]


def test_tutorial_runs_and_displays_model_and_figures():
    outputs = run_notebook("tutorial.ipynb")
    assert re.search(r"9\d\.\d\d% accuracy.*<svg", outputs["model"][-1]["text/html"])
    assert ["image/png" in data for data in outputs['model.plot("weights")']] == [True]
