"""`gather_sum` and `scatter_add`, compared with dense matmuls."""

import numpy as np
import pytest

from ann.backends import open_backend
from ann.backends.compiler.program import trace_step
from ann.backends.compiler.tracer import TraceError
from tests.backends.cpu.test_compiled_step import run_on_threads
from tests.lookup_cases import make_indexed_rows_case
from tests.steps import assert_close, assert_identical


def run_dense_equivalent(case):
    table, results = case.state, []

    def densify(indices, weights):
        one_hot = np.eye(len(table), dtype=table.dtype)[indices.clip(0, len(table) - 1)]
        return (one_hot * weights[..., None]).sum(axis=1)

    for indices, weights in zip(*case.feed, strict=True):
        x = densify(indices, weights)
        results.append(sums := x @ table)
        table = table + x.T @ np.tanh(sums) - 0.1 * densify(indices + 1, weights**2).T @ sums
    return table, np.stack(results)


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1), (70, 1, 9, 3), (64, 17, 64, 1), (200, 131, 300, 70), (9, 40, 7, 2, "float32")],
)
def test_indexed_rows_match_dense_matmuls(sizes, compile):
    case = make_indexed_rows_case(*sizes)
    assert_close(case.run(open_backend("cpu", compile=compile)), run_dense_equivalent(case))


def test_scatter_add_is_independent_of_thread_count(monkeypatch):
    case = make_indexed_rows_case(150, 40, 90, 6, "float32")
    expected = run_on_threads(case, 1, monkeypatch)
    for thread_count in (2, 7):
        assert_identical(run_on_threads(case, thread_count, monkeypatch), expected)


def test_no_stage_is_as_large_as_the_table():
    plan = trace_step(*make_indexed_rows_case(100_000, 8, 16, 2)).plan
    assert max(stage.shape[0] for stage in plan.stages) < 100


@pytest.mark.parametrize(
    "step",
    [
        lambda xp, table, _, feed: (xp.scatter_add(2 * table, *feed, feed[1]), ()),
        lambda xp, table, _, feed: (2 * xp.scatter_add(table, *feed, feed[1]), ()),
        lambda xp, table, _, feed: (table, xp.scatter_add(table, *feed, feed[1])),
        lambda xp, table, _, feed: (new := xp.scatter_add(table, *feed, feed[1]), new + 1),
        lambda xp, table, _, feed: (xp.scatter_add(table, *feed, feed[1] @ table), ()),
    ],
)
def test_scatter_add_that_cannot_be_in_place_raises(step):
    with pytest.raises(TraceError, match="works in place"):
        trace_step(*make_indexed_rows_case(4, 4, 6, 4)._replace(step=step))
