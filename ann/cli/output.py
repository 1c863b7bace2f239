"""Format results, and write them to standard output."""

import errno
import io
import os
import sys
from typing import TYPE_CHECKING, Any

from ann.inference.headline import format_decision_threshold, format_label_metrics, order_metrics

if TYPE_CHECKING:
    from ann.model.model import Model


def use_utf8_streams() -> None:
    """Before Python 3.15, redirected streams on Windows use a code page that lacks most scripts."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)


def write_output(text: str) -> None:
    """Write and flush `text`. Raise BrokenPipeError if the reader has closed the pipe."""
    try:
        print(text, end="", flush=True)
    except OSError as error:
        if error.errno == errno.EINVAL:  # how Windows reports a closed pipe
            raise BrokenPipeError from error
        raise


def discard_output() -> None:
    """Redirect stdout to the null device, after a reader such as `head` has closed the pipe."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def format_scores(model: "Model", scores: dict[str, Any], title: str) -> str:
    """Format the counts of each class or label, then the metrics, the most relevant first."""
    if "pinball_loss" in scores:
        errors = f"pinball loss {scores['pinball_loss']:.5g}, coverage {scores['coverage']:.1%}"
        return f"{title} {errors} of quantile {scores['quantile']:g} on {scores['total']:,} rows"
    names = order_metrics(scores, model.settings)
    if "rmse" in scores:
        errors = ", ".join(
            f"R2 {scores[name]:.4f}" if name == "r2" else f"{name.upper()} {scores[name]:.5g}"
            for name in names
        )
        return f"{title} {errors} on {scores['total']:,} rows"
    is_multilabel = "per_label" in scores
    lines = _format_label_table(scores) if is_multilabel else _format_class_table(scores)
    accuracy = f"{scores['accuracy']:.2%} ({scores['correct']}/{scores['total']})"
    summaries = [
        f"{title} {'subset accuracy' if is_multilabel else 'accuracy'} {accuracy}",
        f"{title} {format_label_metrics(scores, [name for name in names if name != 'accuracy'])}",
    ]
    lines += summaries if names[0] == "accuracy" else summaries[::-1]
    if "threshold" in scores:
        lines.append(f"At threshold {scores['threshold']:g}: {scores['threshold_accuracy']:.2%}")
    if threshold := model.decision_threshold:
        lines.append(format_decision_threshold(threshold))
    return "\n".join(lines)


def _format_class_table(scores: dict[str, Any]) -> list[str]:
    counts = {
        _escape_unprintable(name): f"{count['correct']}/{count['total']}"
        for name, count in scores["per_class"].items()
    }
    width = max(len("class"), *map(len, counts))
    lines = [f"{name:>{width}}  {count}" for name, count in counts.items()]
    return [f"{'class':>{width}}  correct/total", *lines]


def _format_label_table(scores: dict[str, Any]) -> list[str]:
    labels = {_escape_unprintable(name): each for name, each in scores["per_label"].items()}
    width = max(len("label"), *map(len, labels))
    lines = [f"{'label':>{width}}     F1  correct/total"]
    for name, each in labels.items():
        lines.append(f"{name:>{width}}  {each['f1']:.3f}  {each['correct']}/{each['total']}")
    return lines


def format_sweep(trials: list[dict[str, Any]]) -> str:
    """Format a table with the validation metrics of each trial."""
    names = [name for name in max(trials, key=len) if name.startswith("validation_")]
    rows = [["learning rate", "seed", "epoch", *(name.replace("_", " ") for name in names), ""]]
    for trial in trials:
        note = "chosen" if trial["chosen"] else ""
        if trial["stopped"] == "diverged":
            note = "diverged"
        scores = (format_score(name, trial[name]) if name in trial else "" for name in names)
        learning_rate = f"{trial['learning_rate']:g}"
        rows.append([learning_rate, trial["seed"], trial["kept_epoch"], *scores, note])
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, map(str, row), widths)).rstrip() for row in rows)


def format_score(name: str, value: float) -> str:
    return f"{value:.2%}" if name.endswith("accuracy") else f"{value:.5g}"


def _escape_unprintable(name: str) -> str:
    return name if name.isprintable() else repr(name)
