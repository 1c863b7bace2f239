"""A model as a PyTorch module, which evaluates the traced forward pass with PyTorch's operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from ann.backends import tree_map
from ann.backends.compiler.graph import Node, Op, Shape, find_ancestors, get_node_signature
from ann.backends.compiler.tracer import Tracer, get_matrix_shape
from ann.core.network import Layer
from ann.export.tracing import DYNAMIC_ROW_COUNT, get_constant_array, trace_probabilities, xp
from ann.inference.forward import compute_ensemble_logits
from ann.inference.model import InferenceModel
from ann.preprocessing.targets import LabelEncoder, TargetScaler
from ann.utils.errors import InputError

INPUT_DTYPE = np.dtype(np.float64)  # a column's mean may be far larger than its deviation


def gather_elements(table: Any, rows: Any, columns: Any) -> Any:
    return table[rows.clamp(0, table.shape[0] - 1), columns.clamp(0, table.shape[1] - 1)]


def select_lines(table: Any, indices: Any, dim: int) -> Any:
    return table.index_select(dim, indices.flatten().clamp(0, table.shape[dim] - 1))


def sum_rows(table: Any, indices: Any, weights: Any) -> Any:
    indices = indices.clamp(0, table.shape[0] - 1)
    return torch.nn.functional.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)


def copy_as(x: Any, like: Any, batch: Any, shape: Shape) -> Any:
    sizes = [batch.shape[0] if size == DYNAMIC_ROW_COUNT else size for size in shape]
    return x.to(like.dtype).expand(sizes)


def index_batch_rows(batch: Any) -> Any:
    return torch.arange(batch.shape[0], dtype=torch.int32, device=batch.device)[:, None]


SPECIAL_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    Op.EQUAL: torch.eq,
    Op.AND: torch.bitwise_and,
    Op.OR: torch.bitwise_or,
    Op.XOR: torch.bitwise_xor,
    Op.SHIFT_LEFT: torch.bitwise_left_shift,
    Op.SHIFT_RIGHT: torch.bitwise_right_shift,
    Op.TRANSPOSE: torch.t,
    Op.ROW_SUM: partial(torch.sum, dim=1, keepdim=True),
    Op.ROW_MAX: partial(torch.amax, dim=1, keepdim=True),
    Op.GATHER: gather_elements,
    Op.GATHER_SUM: sum_rows,
}  # any other operation has the name of its PyTorch function


class Instruction(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[str, ...]  # the names of earlier results, parameters, buffers or the input
    result: str
    last_uses: tuple[str, ...] = ()  # the operands that can then be freed


class TorchLayer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor(layer.weights))
        self.biases = torch.nn.Parameter(torch.tensor(layer.biases))

    def extra_repr(self) -> str:
        return "fan_in={}, fan_out={}".format(*self.weights.shape)


class TorchModel(torch.nn.Module):  # type: ignore[misc]
    """`members[m][layer]` has the parameters, and the fitted preprocessing is in buffers."""

    def __init__(self, model: InferenceModel, returns_logits: bool) -> None:
        super().__init__()
        self.members = torch.nn.ModuleList(
            torch.nn.ModuleList(map(TorchLayer, layers)) for layers in model.members
        )
        self.column_count = model.input_encoder.feature_count
        output = _trace_model(model, returns_logits)
        self.has_single_target = (
            not returns_logits and output.shape[1] == 1 and model.classes is None
        )
        self.instructions = _mark_last_uses(self._translate(output.get_node()))

    def forward(self, x: Any) -> Any:
        """(rows, columns) of `Model.encode`, or (rows, height, width[, channels]) -> outputs."""
        if x.ndim < 2 or (rows := x.flatten(1)).shape[1] != self.column_count:
            raise InputError(
                f"x has the shape {tuple(x.shape)}, expected (rows, {self.column_count}). "
                "Model.encode converts a table."
            )
        values = {"x": rows.to(self.get_buffer(_get_dtype_name(INPUT_DTYPE)).dtype)}
        values |= self.named_buffers(remove_duplicate=False)
        for name, parameter in self.named_parameters(remove_duplicate=False):
            values[name] = torch.atleast_2d(parameter)
        for function, operands, result, last_uses in self.instructions:
            values[result] = function(*[values[name] for name in operands])
            for name in last_uses:
                del values[name]
        output = values[self.instructions[-1].result]
        return output[:, 0] if self.has_single_target else output

    def _translate(self, output: Node) -> list[Instruction]:
        instructions: list[Instruction] = []
        names: dict[Node, str] = {}
        names_by_signature: dict[Any, str] = {}
        self._add_dtype_buffer(INPUT_DTYPE)
        for node in find_ancestors([output]):
            if node.op is Op.INPUT:
                names[node] = node.attribute
                continue
            operands = tuple(names[operand] for operand in node.inputs)
            name = f"value{len(names_by_signature)}"
            names[node] = names_by_signature.setdefault(get_node_signature(node, operands), name)
            if names[node] != name:  # a common subexpression
                continue
            if (array := get_constant_array(node)) is not None:
                self.register_buffer(name, torch.tensor(array))
            else:
                instructions.append(Instruction(*self._select_function(node, operands), name))
        return instructions

    def _select_function(self, node: Node, operands: tuple[str, ...]) -> tuple[Any, Any]:
        match node.op, node.inputs:
            case Op.COPY, _:
                like = self._add_dtype_buffer(node.dtype)
                return partial(copy_as, shape=node.shape), (*operands, like, "x")
            case Op.ROW_INDEX, _:
                return index_batch_rows, ("x",)
            case Op.GATHER, (table, Node(Op.ROW_INDEX), Node(shape=(1, _))) if (
                table.shape[0] == node.shape[0]
            ):
                return partial(select_lines, dim=1), operands[::2]
            case Op.GATHER, (table, Node(shape=(_, 1)), Node(Op.COLUMN_INDEX)) if (
                table.shape[1] == node.shape[1]
            ):
                return partial(select_lines, dim=0), operands[:2]
        return SPECIAL_FUNCTIONS.get(node.op) or getattr(torch, node.op.name.lower()), operands

    def _add_dtype_buffer(self, dtype: np.dtype[Any]) -> str:
        """A cast takes the dtype of this empty buffer, so it follows `float()` and `double()`."""
        name = _get_dtype_name(dtype)
        self.register_buffer(name, torch.tensor(np.empty(0, dtype)), persistent=False)
        return name


def _get_dtype_name(dtype: np.dtype[Any]) -> str:
    return f"like_{dtype.name}"


def _trace_model(model: InferenceModel, returns_logits: bool) -> Any:
    def make_input(name: str, shape: tuple[int, ...], dtype: Any) -> Tracer:
        return Tracer(Node(Op.INPUT, (), get_matrix_shape(shape), dtype, name), shape)

    def make_layer(prefix: str, layer: Layer) -> Layer:
        arrays = layer._asdict().items()
        return Layer(*(make_input(f"{prefix}.{name}", a.shape, a.dtype) for name, a in arrays))

    spec, encoder = model.get_forward_spec(), model.target_encoder
    members = [
        [make_layer(f"members.{member}.{index}", layer) for index, layer in enumerate(layers)]
        for member, layers in enumerate(spec.members)
    ]
    scaling = tree_map(xp.asarray, spec.cast_scaling(INPUT_DTYPE))
    x = make_input("x", (DYNAMIC_ROW_COUNT, model.input_encoder.feature_count), INPUT_DTYPE)
    logits = compute_ensemble_logits(xp, spec._replace(members=members, scaling=scaling), x)
    if returns_logits:
        return logits
    if isinstance(encoder, TargetScaler):
        return encoder.compute_values(xp, logits)
    if isinstance(encoder, LabelEncoder):
        return trace_probabilities(spec.architecture.loss, logits)
    return spec.architecture.loss.output(xp, logits)


def _mark_last_uses(instructions: Sequence[Instruction]) -> list[Instruction]:
    last_users = {name: each.result for each in instructions for name in each.operands}
    return [
        each._replace(last_uses=tuple({n for n in each.operands if last_users[n] == each.result}))
        for each in instructions
    ]
