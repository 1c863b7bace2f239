"""The code generation state of a module and of each stage: buffers, rows and scratch memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..compiler.fusion import Buffer, Stage
from ..compiler.graph import DType, Role
from .ir import BYTE, INT64, POINTER, Index, Module, Pointer, Value
from .layout import ALIGNMENT, MemoryLayout, Tiling, get_overread_size
from .rounding import round_up
from .split_k import SplitKPart
from .target import BLOCK_ROWS, CpuTarget

# Arguments: addresses, scratch, thread_local, barrier_state, yield_thread, thread_index,
# thread_count, first_step, end_step
ENTRY_FUNCTION = "run_steps"
PREFETCH_FUNCTION = "prefetch_rows"  # see prefetch.py


@dataclass
class CodegenContext:
    """The state that all stages of one step share during code generation."""

    target: CpuTarget
    tiling: Tiling
    layouts: dict[Buffer, MemoryLayout]  # in address table order
    multiply_add_count: int  # of the whole step
    module: Module = field(default_factory=Module)
    scratch_bytes: int = 0  # per thread, reused by every stage
    thread_local_bytes: int = 0  # per thread, preserved across steps
    # Buffer -> (offset in thread-local memory, layout)
    local_buffers: dict[Buffer, tuple[int, MemoryLayout]] = field(default_factory=dict)

    @cached_property
    def address_indices(self) -> dict[Buffer, int]:
        """Each buffer's index in the address table, once none is made thread-local any more."""
        return {buffer: index for index, buffer in enumerate(self.layouts)}

    def load_matrix(
        self, buffer: Buffer, addresses: Value, index: Index, step: Index
    ) -> "MatrixView":
        """Return the view of `buffer` in `step`, from entry `index` of the address table."""
        layout = self.layouts[buffer]
        start = Pointer((Pointer(addresses, POINTER) + index).load(), buffer.dtype)
        if buffer.slot.role in (Role.FEED, Role.RESULT):
            start += step * layout.size
        return MatrixView(start, layout)

    def make_thread_local(self, buffer: Buffer) -> None:
        """Replace `buffer` with one block of rows per thread."""
        layout = self.layouts.pop(buffer)
        size = (layout.size + get_overread_size(layout, self.tiling)) * buffer.dtype.itemsize
        self.local_buffers[buffer] = self.reserve_thread_local(size), layout

    def reserve_thread_local(self, size: int) -> int:
        """Return the offset of `size` zero-initialized bytes that persist across steps."""
        start = self.thread_local_bytes
        self.thread_local_bytes += round_up(size, ALIGNMENT)
        return start


@dataclass(frozen=True)
class ColumnRange:
    """A compile-time number of columns, starting at a panel boundary."""

    panel: Index
    width: int


@dataclass(frozen=True)
class Vector:
    """The columns in one register: `valid_lanes` lanes, from `offset` columns into a span."""

    span: ColumnRange
    offset: int
    valid_lanes: int


@dataclass(frozen=True)
class MatrixView:
    start: Pointer
    layout: MemoryLayout

    def row(self, row: Index) -> "MatrixView":
        """Return the view that starts at `row`."""
        return MatrixView(self.start + row * self.layout.row_stride, self.layout)

    def span(self, span: ColumnRange) -> "MatrixView":
        """Return the view that starts at `span`."""
        return MatrixView(self.start + span.panel * self.layout.panel_stride, self.layout)

    def from_column(self, column: Index) -> "MatrixView":
        """Return the view that starts at `column`. If unaligned, it ends with that panel."""
        return MatrixView(self.column(column), self.layout)

    def column(self, column: Index) -> Pointer:
        return self.start + self.layout.get_column_offset(column)

    def vector(self, vector: Vector) -> Pointer:
        return self.span(vector.span).column(vector.offset)

    def read(self, column: int, lanes: int, valid_lanes: int) -> Value:
        """Load a vector whose lanes from `valid_lanes` on have unspecified values."""
        if self.layout.padded or valid_lanes >= lanes:
            return self.column(column).load(lanes)
        tail = self.column(column).load(valid_lanes)
        indices = [lane % valid_lanes for lane in range(lanes)]
        return tail.splat(lanes) if valid_lanes == 1 else tail.shuffle(indices)


def emit_prefetch_call(thread_local: Value) -> None:
    """Emit the prefetch call that precedes each register tile."""
    if PREFETCH_FUNCTION in thread_local.code.module.symbols:
        thread_local.code.call(PREFETCH_FUNCTION, thread_local)


@dataclass(frozen=True)
class StageFunction:
    """The code of a stage. Stages that differ only in their buffers share one function."""

    name: str
    constants: str  # the global array that selects the buffers

    def emit_call(
        self,
        memory: list[Value],
        step: Index,
        rows: tuple[Index, Index],
        unpadded_depth: Index = 0,
        column_share: tuple[Index, Index] = (0, 1),
    ) -> None:
        """`memory` has the addresses, scratch and thread-local memory. See `StageContext`."""
        code = memory[0].code
        constants = Value(code, f"@{self.constants}", POINTER)
        code.call(self.name, *memory, step, *rows, constants, unpadded_depth, *column_share)


class StageContext:
    """Defines the function that computes the rows from `first_row` to `end_row` of a stage.

    `column_share` is an index and a count, if that many threads divide the columns of these rows.
    With `has_padding`, the matmul's `depth` is an argument too.
    """

    def __init__(
        self, codegen: CodegenContext, stage: Stage, name: str, has_padding: bool = False
    ) -> None:
        self.codegen, self.stage, self.tiling = codegen, stage, codegen.tiling
        parameters = [POINTER] * 3 + [INT64] * 3 + [POINTER] + [INT64] * 3
        self.code = codegen.module.define_function(name, parameters)
        addresses, self._scratch, thread_local, step, *rows = self.code.arguments[:6]
        constants, unpadded_depth, *self.column_share = self.code.arguments[6:]
        self.thread_local = Pointer(thread_local, BYTE)
        self.first_row, self.end_row = rows
        self.depth: Index = unpadded_depth if has_padding else stage.depth
        self._scratch_used = 0
        self._constants: list[int] = []
        self._constant_array = Pointer(constants, INT64)
        self.matrices: dict[Buffer, MatrixView] = {}
        for buffer in dict.fromkeys([*stage.loads.values(), *stage.stores]):
            if buffer in codegen.local_buffers:
                offset, layout = codegen.local_buffers[buffer]
                start = self._get_thread_local(offset, buffer.dtype)
                self.matrices[buffer] = MatrixView(start, layout).row(0 - self.first_row)
            else:
                index = self._load_constant(codegen.address_indices[buffer])
                self.matrices[buffer] = codegen.load_matrix(buffer, addresses, index, step)

    def finish(self) -> StageFunction:
        module, constants = self.codegen.module, f"{self.code.name}.constants"
        module.define_integers(constants, self._constants)
        return StageFunction(module.merge_duplicate(self.code), constants)

    def _load_constant(self, constant: int) -> Value:
        self._constants.append(constant)
        return (self._constant_array + (len(self._constants) - 1)).load()

    def _get_thread_local(self, offset: int, dtype: DType) -> Pointer:
        return Pointer((self.thread_local + self._load_constant(offset)).address, dtype)

    def select_split_k_part(self, part: SplitKPart) -> Iterator[None]:
        """Use the current rows as the matmul's depth, and loop over blocks of its output rows."""
        first, row_count = self.first_row, part.shape[0]
        self.depth = self.end_row - first
        for buffer, matrix in self.matrices.items():
            if buffer in part.stores:
                stride = matrix.layout.row_stride * (buffer.shape[0] // row_count)
                layout = replace(matrix.layout, row_stride=stride)
                start = matrix.row(first // part.block_rows).start
                self.matrices[buffer] = MatrixView(start, layout)
            else:
                is_row = buffer.shape[0] == 1
                self.matrices[buffer] = matrix.from_column(first) if is_row else matrix.row(first)
        for block_start in self.code.loop(0, row_count, BLOCK_ROWS):
            self.first_row = self.code.as_value(block_start)
            self.end_row = self.code.clamp_max(block_start + BLOCK_ROWS, row_count)
            yield

    def allocate_scratch(self, dtype: DType, element_count: int) -> Pointer:
        start = Pointer(self._scratch, BYTE) + self._scratch_used
        self._scratch_used += round_up(element_count * dtype.itemsize, ALIGNMENT)
        self.codegen.scratch_bytes = max(self.codegen.scratch_bytes, self._scratch_used)
        return Pointer(start.address, dtype)

    def allocate_matrix(self, dtype: DType, layout: MemoryLayout) -> MatrixView:
        size = layout.size + get_overread_size(layout, self.tiling)
        return MatrixView(self.allocate_scratch(dtype, size), layout)

    def allocate_counter(self) -> Pointer:
        return self._get_thread_local(self.codegen.reserve_thread_local(INT64.itemsize), INT64)

    def emit_prefetch(self) -> None:
        emit_prefetch_call(self.thread_local.address)

    def split_span(self, span: ColumnRange, width: int) -> Iterator[ColumnRange]:
        """Loop over sub-spans of `width` columns, then yield the remainder."""
        stride, (count, remainder) = width // self.tiling.panel, divmod(span.width, width)
        for panel in self.code.loop(0, count * stride, stride):
            yield ColumnRange(panel + span.panel, width)
        if remainder:
            yield ColumnRange(span.panel + count * stride, remainder)

    def get_vectors(self, span: ColumnRange) -> list[Vector]:
        lanes = self.tiling.lanes
        return [Vector(span, i, min(lanes, span.width - i)) for i in range(0, span.width, lanes)]
