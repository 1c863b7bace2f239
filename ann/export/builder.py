"""Build an ONNX graph from ONNX operators and traced formulas."""

from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ann.backends.compiler.graph import Node, Op, find_ancestors
from ann.backends.compiler.tracer import Tracer
from ann.export.tracing import DYNAMIC_ROW_COUNT, get_constant_array, xp

OPERATORS = {
    Op.ADD: "Add",
    Op.SUBTRACT: "Sub",
    Op.MULTIPLY: "Mul",
    Op.DIVIDE: "Div",
    Op.NEGATIVE: "Neg",
    Op.ABS: "Abs",
    Op.MAXIMUM: "Max",
    Op.MINIMUM: "Min",
    Op.FLOOR: "Floor",
    Op.SQRT: "Sqrt",
    Op.EXP: "Exp",
    Op.LOG: "Log",
    Op.TANH: "Tanh",
    Op.SIN: "Sin",
    Op.COS: "Cos",
    Op.LESS: "Less",
    Op.LESS_EQUAL: "LessOrEqual",
    Op.EQUAL: "Equal",
    Op.WHERE: "Where",
    Op.TRANSPOSE: "Transpose",
    Op.MATMUL: "MatMul",
}
LOGICAL_OPERATORS = {Op.AND: "And", Op.OR: "Or", Op.XOR: "Xor"}
SHIFT_DIRECTIONS = {Op.SHIFT_LEFT: "LEFT", Op.SHIFT_RIGHT: "RIGHT"}
REDUCTIONS = {Op.ROW_SUM: "ReduceSum", Op.ROW_MAX: "ReduceMax"}


class GraphBuilder:
    """An ONNX graph. Each `value` argument is a tensor name, a `Tracer` or an array-like."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []
        self._names: dict[Node, str] = {}
        self._used_names = {""}
        self._counter = count()

    def add_input(self, name: str, dtype: Any, *row_shape: int) -> str:
        self.inputs.append(self._make_value_info(name, dtype, row_shape))
        return self.inputs[-1].name

    def add_output(self, name: str, value: Any, dtype: Any, *row_shape: int) -> None:
        self.outputs.append(self._make_value_info(name, dtype, row_shape))
        output_name = self.outputs[-1].name
        self.nodes.append(helper.make_node("Identity", [self.get_name(value)], [output_name]))

    def add_op(self, operator: str, *values: Any, **attributes: Any) -> str:
        return self.add_multi_output_op(1, operator, *values, **attributes)[0]

    def add_multi_output_op(
        self, output_count: int, operator: str, *values: Any, **attributes: Any
    ) -> list[str]:
        inputs = [self.get_name(value) for value in values]
        outputs = [self._generate_name(operator) for _ in range(output_count)]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def add_assertion(self, value: Any, is_violated: Any, message: str) -> str:
        """Return `value`, which is (rows, 1), or fail the run in a row where `is_violated`.

        ONNX cannot raise, so this uses an out-of-range index in a node named by `message`.
        """
        index = self.cast(is_violated, np.int64)
        return self.add_op("GatherElements", value, index, axis=1, name=message)

    def cast(self, value: Any, dtype: Any) -> str:
        return self.add_op("Cast", value, to=_get_element_type(dtype))

    def make_tracer(
        self, name: str, dtype: Any, column_count: int = 1, row_count: int = DYNAMIC_ROW_COUNT
    ) -> Tracer:
        """Wrap the 2-D tensor `name` as an array for `xp`."""
        node = Node(Op.INPUT, (), (row_count, column_count), np.dtype(dtype))
        self._names[node] = name
        return Tracer(node, node.shape)

    def concat_columns(self, matrices: Iterable[Tracer], dtype: Any) -> Tracer:
        blocks = [xp.astype(matrix, dtype) for matrix in matrices]
        if len(blocks) == 1:
            return blocks[0]
        width = sum(block.shape[1] for block in blocks)
        return self.make_tracer(self.add_op("Concat", *blocks, axis=1), dtype, width)

    def get_name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, Tracer):
            root = value.get_node()
            for node in find_ancestors([root]):
                if node not in self._names:
                    self._names[node] = self._translate(node)
            return self._names[root]
        array = np.asarray(value)
        array = array.astype(object) if array.dtype.kind == "U" else array
        name = self._generate_name("constant")
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def _translate(self, node: Node) -> str:
        operands = [self._names[operand] for operand in node.inputs]
        if (array := get_constant_array(node)) is not None:
            return self.get_name(array)
        match node.op:
            case Op.ROW_INDEX:
                row_count = self.add_op("Squeeze", self._get_dimension(node.shape[0]))
                indices = self.add_op("Range", 0, row_count, 1)
                return self.cast(self.add_op("Unsqueeze", indices, [1]), node.dtype)
            case Op.COPY:
                copy = self.cast(operands[0], node.dtype)
                if node.shape == node.inputs[0].shape:
                    return copy
                shape = self.add_op("Concat", *map(self._get_dimension, node.shape), axis=0)
                return self.add_op("Expand", copy, shape)
            case Op.NOT_EQUAL:
                return self.add_op("Not", self.add_op("Equal", *operands))
            case Op.COS if node.dtype == np.float64:  # older runtimes have no float64 Cos
                return self.add_op("Sin", self.add_op("Add", *operands, np.pi / 2))
            case Op.GATHER:
                return self._translate_gather(node)
            case Op.GATHER_SUM:
                table, indices, weights = operands
                indices = self._clamp_index(indices, node.inputs[0].shape[0])
                rows = self.add_op("Gather", table, indices)
                sums = self.add_op("MatMul", self.add_op("Unsqueeze", weights, [1]), rows)
                return self.add_op("Squeeze", sums, [1])
            case op if op in LOGICAL_OPERATORS:
                prefix = "" if node.dtype.kind == "b" else "Bitwise"
                return self.add_op(prefix + LOGICAL_OPERATORS[op], *operands)
            case op if op in SHIFT_DIRECTIONS:
                return self.add_op("BitShift", *operands, direction=SHIFT_DIRECTIONS[op])
            case op if op in REDUCTIONS:
                return self.add_op(REDUCTIONS[op], *operands, [1])
        return self.add_op(OPERATORS[node.op], *operands)

    def _translate_gather(self, node: Node) -> str:
        """Indices are clamped to the bounds of the source, as in compiled code."""
        source, row, column = (self._names[operand] for operand in node.inputs)
        row_count, column_count = node.inputs[0].shape
        selects_columns = node.inputs[1].op is Op.ROW_INDEX and node.inputs[2].shape[0] == 1
        if selects_columns:
            columns = self.add_op("Squeeze", self._clamp_index(column, column_count), [0])
            return self.add_op("Gather", source, columns, axis=1)
        row, column = self._clamp_index(row, row_count), self._clamp_index(column, column_count)
        row_offset = self.add_op("Mul", row, self._get_dimension(column_count))
        flat_index = self.add_op("Add", row_offset, column)
        return self.add_op("Gather", self.add_op("Reshape", source, [-1]), flat_index)

    def _clamp_index(self, index: str, size: int) -> str:
        last = self.add_op("Sub", self._get_dimension(size), [1])
        return self.add_op("Min", self.add_op("Max", self.cast(index, np.int64), [0]), last)

    def _get_dimension(self, size: int) -> str:
        """Return a tensor of shape (1,) with the run-time value of the traced dimension `size`."""
        if size == DYNAMIC_ROW_COUNT:
            return self.add_op("Shape", self.inputs[0].name, end=1)
        return self.get_name([size])

    def _make_value_info(
        self, name: str, dtype: Any, row_shape: tuple[int, ...]
    ) -> onnx.ValueInfoProto:
        name, element_type = self._make_unique_name(name), _get_element_type(dtype)
        return helper.make_tensor_value_info(name, element_type, ["rows", *row_shape])

    def _generate_name(self, prefix: str) -> str:
        return self._make_unique_name(f"{prefix}:{next(self._counter)}")

    def _make_unique_name(self, name: str) -> str:
        """Append underscores on a collision, such as a column named `prediction`."""
        while name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name


def _get_element_type(dtype: Any) -> int:
    is_text = np.dtype(dtype).kind == "U"
    return helper.np_dtype_to_tensor_dtype(np.dtype(object if is_text else dtype))
