"""Write a model as one ONNX file: preprocessing, all ensemble members and target decoding."""

import json
from pathlib import Path
from typing import Any, cast

import numpy as np
from onnx import helper

from ann.backends import tree_map
from ann.backends.compiler.tracer import Tracer
from ann.export.builder import GraphBuilder
from ann.export.tracing import trace_probabilities, xp
from ann.inference.forward import compute_ensemble_logits
from ann.inference.model import InferenceModel
from ann.preprocessing.targets import LabelEncoder, MultilabelEncoder, TargetScaler
from ann.utils.atomic_write import write_atomic
from ann.utils.errors import InputError

OPSET = 20  # the first with RegexFullMatch and StringSplit
INPUT_TYPES = ("float32", "float64", "uint8")
MAX_WEIGHT_BYTES = 2**31 - 2**26  # protobuf's limit, minus 64 MiB for the rest of the graph


def write_onnx(model: InferenceModel, path: Path, input_type: str | None) -> None:
    _check_exportable(model, input_type)
    graph = GraphBuilder()
    if table := model.input_encoder.table:
        from ann.export.table import build_table_encoder

        x = build_table_encoder(graph, table)
    else:
        input_type, width = input_type or "float32", model.input_encoder.feature_count
        x = graph.make_tracer(graph.add_input("x", input_type, width), input_type, width)
    logits, threshold = _build_logits(graph, model, x), model.decision_threshold
    if isinstance(model.target_encoder, LabelEncoder):
        _add_classification_outputs(graph, model, model.target_encoder, logits)
    elif isinstance(model.target_encoder, MultilabelEncoder):
        probabilities, label_count = model.architecture.loss.output(xp, logits), logits.shape[1]
        graph.add_output("probabilities", probabilities, logits.dtype, label_count)
        is_predicted = _apply_threshold(model, probabilities) if threshold else logits > 0
        graph.add_output("prediction", xp.astype(is_predicted, xp.int64), np.int64, label_count)
    else:
        _add_regression_output(graph, model.target_encoder, logits)

    proto = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, "ann", graph.inputs, graph.outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="ann",
    )
    if model.classes is not None:
        properties = {"classes": json.dumps(model.classes.tolist())}
        properties |= {"decision_threshold": json.dumps(threshold)} if threshold else {}
        helper.set_model_props(proto, properties)
    write_atomic(path, proto.SerializeToString())


def _check_exportable(model: InferenceModel, input_type: str | None) -> None:
    if input_type not in (None, *INPUT_TYPES):
        raise InputError(f"input_type must be one of {', '.join(INPUT_TYPES)}, not {input_type!r}.")
    if input_type and model.input_encoder.table:
        raise InputError(f"input_type={input_type!r} applies only to array and image models.")
    weight_bytes = sum(
        array.nbytes for layers in model.members for layer in layers for array in layer
    )
    if weight_bytes > MAX_WEIGHT_BYTES:
        raise InputError(f"The weights take {weight_bytes / 1e9:.1f} GB. ONNX allows 2 GB.")


def _build_logits(graph: GraphBuilder, model: InferenceModel, x: Tracer) -> Tracer:
    spec = model.get_forward_spec()
    spec = spec._replace(scaling=tree_map(xp.asarray, spec.cast_scaling(x.dtype)))
    logits, scale = compute_ensemble_logits(xp, spec, x), spec.input_scale
    rescaled = scale.rescale(xp, x, spec.scaling.centre.dtype)
    zero = xp.sum(rescaled * 0, axis=1, keepdims=True)  # NaN unless the row is finite
    name = graph.add_assertion(zero, zero != 0, "The inputs must be finite")
    if scale.value_range:
        is_out_of_range = scale.detect_out_of_range_rows(xp, rescaled)
        name = graph.add_assertion(name, is_out_of_range, f"x must be {scale.describe_range()}")
    # The outputs depend on the assertions, so that a runtime cannot prune them.
    return cast(Tracer, logits + xp.astype(graph.make_tracer(name, zero.dtype), logits.dtype))


def _add_classification_outputs(
    graph: GraphBuilder, model: InferenceModel, encoder: LabelEncoder, logits: Tracer
) -> None:
    probabilities = trace_probabilities(model.architecture.loss, logits)
    class_count = len(encoder.classes)
    if logits.shape[1] == 1:  # a single output is the second of two classes
        logits = graph.concat_columns([xp.zeros_like(logits), logits], logits.dtype)
    class_index = graph.make_tracer(graph.add_op("ArgMax", logits, axis=1), np.int64)
    if model.decision_threshold:
        positive = graph.make_tracer(
            graph.add_op("Gather", probabilities, [1], axis=1), logits.dtype
        )
        class_index = xp.astype(_apply_threshold(model, positive), xp.int64)
    prediction = graph.add_op("Gather", encoder.classes, graph.add_op("Squeeze", class_index, [1]))
    graph.add_output("probabilities", probabilities, logits.dtype, class_count)
    graph.add_output("prediction", prediction, encoder.classes.dtype)


def _apply_threshold(model: InferenceModel, probabilities: Any) -> Any:
    return probabilities >= xp.asarray(
        np.array(model.decision_threshold, probabilities.dtype, ndmin=1)
    )


def _add_regression_output(graph: GraphBuilder, scaler: TargetScaler, logits: Any) -> None:
    values = scaler.compute_values(xp, logits)
    if (target_count := len(scaler.mean)) > 1:
        graph.add_output("prediction", values, values.dtype, target_count)
    else:
        graph.add_output("prediction", graph.add_op("Squeeze", values, [1]), values.dtype)
