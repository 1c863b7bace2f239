"""Write docs/api.md from the docstrings of the public API: `python -m scripts.api_reference`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import griffe2md

import ann
from ann.data.dataset import Samples

OUTPUT_PATH = Path(__file__).resolve().parents[1] / "docs" / "api.md"
HEADER = """# API reference

Generated from the docstrings by `python -m scripts.api_reference`, which needs the `dev` extra.
To change this page, edit a docstring and run that command. The estimators also inherit
scikit-learn's `score`, `get_params` and `set_params`.
"""
# These classes also have members without an underscore that only other packages call.
PUBLIC_MEMBERS = {
    "Dataset": ["x_train", "y_train", "x_test", "y_test"],
    "Model": [
        *(name for name in vars(ann.Model) if not name.startswith("_")),
        *("predict_interval", "calibrate_intervals"),
        *("explain", "plot_explanation", "compute_importance"),
        *("weights", "biases", "classes", "history", "maybe_seen", "expected"),
    ],
    "Samples": ["chunks", "sample"],
}
RENDER_OPTIONS: Any = {"show_root_heading": False}


def iter_public_objects() -> Iterator[tuple[str, Any]]:
    """Yield (dotted name, object) for each public function, class, method and property."""
    roots = {name: getattr(ann, name) for name in ann.__all__} | {"Samples": Samples}
    for name in sorted(roots, key=lambda name: (inspect.isclass(roots[name]), name)):
        yield name, roots[name]
        if inspect.isclass(roots[name]):
            members = {
                member_name: getattr(roots[name], member_name)
                for base in roots[name].__mro__
                if base.__module__.startswith("ann.")
                for member_name, value in vars(base).items()
                if hasattr(value, "__get__") and not member_name.startswith(("_", "set_"))
            }
            for member_name in PUBLIC_MEMBERS.get(name, sorted(members)):
                yield f"{name}.{member_name}", members[member_name]


def get_parameters(value: Any) -> list[inspect.Parameter]:
    """Return the parameters that a user passes. Only the library constructs a Model or Samples."""
    function = value.__init__ if inspect.isclass(value) else value
    if value in (ann.Model, Samples) or not inspect.isfunction(function):
        return []
    parameters = inspect.signature(function).parameters
    return [parameter for name, parameter in parameters.items() if name != "self"]


def parse_docstring(value: Any) -> griffe.Docstring:
    # The run-time docstring, because several are assembled from the options' help texts.
    return griffe.Docstring(value.__doc__ or "", parser="numpy", parser_options={"warnings": False})


def render_object(name: str, value: Any) -> str:
    blocks = [f"{'###' if '.' in name else '##'} `{name}`"]
    if parameters := get_parameters(value):
        # The docstring has the types. Annotations print differently in each Python version.
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        call = textwrap.fill(f"{name}{signature}", 96, subsequent_indent="    ")
        blocks.append(f"```text\n{call}\n```")
    function = griffe.Function(name, docstring=parse_docstring(value))
    text = griffe2md.render_object_docs(function, RENDER_OPTIONS, format_md=True)
    # griffe2md links each name in a type to an anchor that this page does not have.
    blocks.append(re.sub(r"\[([^][]+)\]\(#[\w.]+\)", r"\1", text).strip())
    return "\n\n".join(blocks) + "\n"


def render_reference() -> str:
    return "\n".join([HEADER, *(render_object(*item) for item in iter_public_objects())])


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), "utf-8", newline="\n")
