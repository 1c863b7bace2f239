"""Evaluate a model on labelled data."""

import argparse
import json

from ann.cli.data_options import add_inference_options, add_model_argument, load_dataset, load_model
from ann.cli.output import format_scores, write_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument("data", metavar="DATA", help="labelled data; its test split, if it has one")
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")
    add_inference_options(parser)


def run(arguments: argparse.Namespace) -> None:
    model = load_model(arguments)
    data = load_dataset(arguments.data, arguments, model.expected)
    scores = model.evaluate(data, device=arguments.device)
    text = json.dumps(scores) if arguments.json else format_scores(model, scores, "Overall")
    write_output(text + "\n")
