"""Arguments that several subcommands share: the model, the device and the reader options."""

import argparse
import glob
import os
from typing import TYPE_CHECKING

from ann.data.schema import InputSchema
from ann.readers.options import STRING_OPTIONS, USER_OPTIONS
from ann.utils.errors import InputError

if TYPE_CHECKING:
    from ann.data.dataset import Dataset
    from ann.model.model import Model


def add_data_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading data", "Each overrides automatic detection.")
    for name, metadata in USER_OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        if metadata["metavar"]:
            action = "append" if name == "target" else "store"
            group.add_argument(
                flag, action=action, metavar=metadata["metavar"], help=metadata["help"]
            )
        else:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=metadata["help"])


def expand_wildcards(pattern: str) -> list[str]:
    """Expand `pattern` as a POSIX shell does, since Windows shells do not. A real path is kept."""
    path = os.path.expanduser(pattern)
    return [pattern] if os.path.lexists(path) else sorted(glob.glob(path)) or [pattern]


def _expand_single_path(pattern: str) -> str:
    path, *others = expand_wildcards(pattern)
    if others:
        raise InputError(f"{pattern} matches {1 + len(others)} paths. Pass one file or directory.")
    return path


def load_dataset(
    source: str,
    arguments: argparse.Namespace,
    expected: InputSchema | None = None,
    labelled: bool = True,
) -> "Dataset":
    from ann.readers.load import load_data

    options = {name: getattr(arguments, name) for name in USER_OPTIONS}
    options |= {name: getattr(arguments, name, None) for name in STRING_OPTIONS}
    data = load_data(_expand_single_path(source), expected=expected, labelled=labelled, **options)
    if labelled and data.train.y is None:
        raise InputError(
            f"{source} has no labels. Images need one subdirectory per class, and arrays "
            "a label array. For unlabelled data, use ann predict."
        )
    return data


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model file, or a run's output directory")
    parser.add_argument(
        "--decision-threshold",
        type=float,
        metavar="PROBABILITY",
        help="replaces the model's threshold, for two classes or multilabel",
    )


def add_inference_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add_data_options(parser)


def load_model(arguments: argparse.Namespace) -> "Model":
    from ann.model.model import load

    model, threshold = load(arguments.model), arguments.decision_threshold
    return model if threshold is None else model.with_decision_threshold(threshold)
