"""The operand access and multiply-add instruction of a matmul's register tiles."""

from ..compiler.graph import DType, Node
from .accumulators import MultiplyAdd, multiply_add
from .context import ColumnRange, MatrixView, StageContext
from .ir import Index, Pointer, Value
from .layout import make_panel_layout
from .rounding import round_up
from .transpose import transpose_square


class Operands:
    """Reads operands in place, except that a transposed right one is packed by column block.

    `depth_start` and `depth` count stored elements, each of which holds `packing_factor` values.
    """

    packing_factor = 1

    def __init__(self, ctx: StageContext, anchor: Node, max_depth: int, block_width: int) -> None:
        self._ctx, self._code, self._transposed = ctx, ctx.code, anchor.attribute
        self._left, self._right = (ctx.matrices[ctx.stage.loads[n]] for n in anchor.inputs)
        self.right_layout = self._right.layout  # of the results of `prepare_right`
        if self._transposed.right or self.packing_factor > 1:
            shape = (round_up(max_depth, ctx.tiling.lanes), block_width)
            self.right_layout = make_panel_layout(shape, ctx.tiling.panel)
            self._packed_right = ctx.allocate_matrix(self._dtype, self.right_layout)

    def prepare_left(self, depth_start: Index, depth: Index) -> MatrixView:
        """Return the left operand from `depth_start` on, transposed if the matmul's is."""
        if self._transposed.left:
            return self._left.row(depth_start)
        return self._left.from_column(depth_start)

    def prepare_right(
        self, block: ColumnRange, width: Index, depth_start: Index, depth: Index
    ) -> MatrixView:
        """Return `width` columns of `block` from `depth_start` on, never transposed."""
        if not self._transposed.right:
            return self._right.row(depth_start).span(block)
        ctx, lanes = self._ctx, self._ctx.tiling.lanes
        source = self._right.row(block.panel * ctx.tiling.panel)
        for k in self._code.loop(0, depth, lanes):
            term = (depth_start + k) * self.packing_factor
            for column in self._code.loop(0, width, lanes):
                square = source.row(column).from_column(term)
                destination = self._packed_right.row(k).from_column(column)
                transpose_square(ctx, square, destination, self._load_vector, ctx.depth - term)
        return self._packed_right

    def get_multiply_add(self) -> MultiplyAdd:
        return multiply_add

    @property
    def _dtype(self) -> DType:
        return self._right.start.dtype

    def _load_vector(self, start: Pointer, remaining_depth: Index) -> Value:
        """Load one vector of elements from contiguous values."""
        return start.load(self._ctx.tiling.lanes)
