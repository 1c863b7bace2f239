"""An in-register transpose of a square of elements."""

from collections.abc import Callable

from .context import MatrixView, StageContext
from .ir import INT64, POINTER, Index, Pointer, Value

# (row pointer, remaining column count) -> a vector
type RowLoader = Callable[[Pointer, Index], Value]


def transpose_square(
    ctx: StageContext,
    source: MatrixView,
    output: MatrixView,
    load_row: RowLoader | None = None,
    width: Index = 0,
) -> None:
    """Transpose lanes x lanes elements. `load_row` converts a row if the dtypes differ."""
    name = f"transpose_{source.start.dtype}_{output.start.dtype}_{output.layout.row_stride}"
    if name not in ctx.codegen.module.symbols:  # all the stages share one function
        _define_transpose(ctx, name, source, output, load_row)
    ctx.code.call(name, source.start.address, source.layout.row_stride, width, output.start.address)


def swap_quarters(a: Value, b: Value, size: int) -> tuple[Value, Value]:
    """For rows `size` apart, swap the off-diagonal quarters of every square of twice `size`."""
    upper = [a.lanes + i - size if i & size else i for i in range(a.lanes)]
    return a.shuffle(upper, b), a.shuffle([i + size for i in upper], b)


def _define_transpose(
    ctx: StageContext,
    name: str,
    source: MatrixView,
    output: MatrixView,
    load_row: RowLoader | None,
) -> None:
    lanes = ctx.tiling.lanes
    code = ctx.codegen.module.define_function(name, [POINTER, INT64, INT64, POINTER])
    start, stride, width, output_start = code.arguments
    starts = [Pointer(start, source.start.dtype) + stride * i for i in range(lanes)]
    rows = [load_row(row, width) if load_row else row.load(lanes) for row in starts]
    size = lanes // 2
    while size:
        for i in (i for i in range(lanes) if not i & size):
            rows[i], rows[i + size] = swap_quarters(rows[i], rows[i + size], size)
        size //= 2
    for i, row in enumerate(rows):
        (Pointer(output_start, output.start.dtype) + i * output.layout.row_stride).store(row)
