"""What the ONNX and PyTorch exporters share: both translate a trace of the model."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann.backends.compiler.graph import Node, Op
from ann.backends.compiler.namespace import TracingNamespace
from ann.core.losses import Loss

xp = TracingNamespace()
# Tracing needs a static row count. No layer is this wide, so it marks the dynamic batch dimension.
DYNAMIC_ROW_COUNT = 2**31 - 1


def get_constant_array(node: Node) -> NDArray[Any] | None:
    """Return the value of a leaf that does not depend on the inputs, or else None."""
    match node.op:
        case Op.CONSTANT:
            return np.full((1, 1), node.attribute, node.dtype)
        case Op.LITERAL:
            return np.frombuffer(node.attribute, node.dtype).reshape(node.shape)
        case Op.COLUMN_INDEX:
            return np.arange(node.shape[1], dtype=node.dtype)[None]
    return None


def trace_probabilities(loss: Loss, logits: Any) -> Any:
    """The traceable form of `decisions.compute_probabilities`: (rows, classes)."""
    outputs, class_count = loss.output(xp, logits), max(logits.shape[1], 2)
    classes = xp.arange(class_count, dtype=logits.dtype)
    if logits.shape[1] == 1:  # a single output is the second of two classes
        logits, outputs = logits * classes, xp.where(classes > 0, outputs, 1 - outputs)
    is_largest = logits == xp.max(logits, axis=1, keepdims=True)
    predicted = xp.min(xp.where(is_largest, classes, class_count), axis=1, keepdims=True)
    is_all_zero = xp.max(outputs, axis=1, keepdims=True) == 0
    outputs = outputs + xp.astype(is_all_zero & (classes == predicted), logits.dtype)
    return outputs / xp.sum(outputs, axis=1, keepdims=True)
