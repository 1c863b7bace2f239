"""The accumulators of a matmul's register tile, each of which is one vector register."""

from collections.abc import Callable
from functools import cache
from itertools import product

from ..compiler.graph import DType
from .context import MatrixView, StageContext
from .ir import Pointer, Value, Variable

type FactorLoader = Callable[[int], Value]
type MultiplyAdd = Callable[[Value, Value, Value], Value]


def multiply_add(left: Value, right: Value, total: Value) -> Value:
    return total.code.call_intrinsic("fmuladd", left, right, total)


class Accumulators:
    def __init__(self, initial_values: list[list[Value]]) -> None:
        self.height, self.width = len(initial_values), len(initial_values[0])
        self._lanes = initial_values[0][0].lanes
        self._cells = [[Variable(value) for value in row] for row in initial_values]

    @classmethod
    def zeros(cls, ctx: StageContext, dtype: DType, height: int, width: int) -> "Accumulators":
        return cls([[ctx.code.constant(0, dtype).splat(ctx.tiling.lanes)] * width] * height)

    def add(
        self,
        factors: list[Pointer],
        row: MatrixView,
        column_count: int,
        operation: MultiplyAdd = multiply_add,
    ) -> None:
        """To accumulator row i, add the scalar at `factors[i]` times `column_count` of `row`."""
        self.add_outer_product(
            lambda i: factors[i].load().splat(self._lanes),
            lambda j: row.read(j * self._lanes, self._lanes, column_count - j * self._lanes),
            operation,
        )

    def add_outer_product(
        self,
        load_left: FactorLoader,
        load_right: FactorLoader,
        operation: MultiplyAdd = multiply_add,
    ) -> None:
        """Add row factor i times column factor j to each cell, loading each on first use."""
        load_left, load_right = cache(load_left), cache(load_right)
        cells = list(product(range(self.height), range(self.width)))
        if self.height < self.width:  # keep the smaller set of factors in registers
            cells.sort(key=lambda cell: cell[1])
        for i, j in cells:
            total = self._cells[i][j]
            total.set(operation(load_left(i), load_right(j), total.get()))

    def get_values(self) -> list[Value]:
        """Return the accumulators in row-major order."""
        return [total.get() for row in self._cells for total in row]

    def load(self, source: MatrixView) -> None:
        for i, row in enumerate(self._cells):
            start = source.row(i)
            for j, total in enumerate(row):
                total.set(start.column(j * self._lanes).load(self._lanes))

    def store(self, destination: MatrixView) -> None:
        for i, row in enumerate(self._cells):
            start = destination.row(i)
            for j, total in enumerate(row):
                start.column(j * self._lanes).store(total.get())
