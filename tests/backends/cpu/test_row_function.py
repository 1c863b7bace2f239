"""Sequences of row-wise calls, over a run-time number of rows."""

from dataclasses import replace

import numpy as np
import pytest

from ann.backends.compiler.program import ArraySpec
from ann.backends.cpu import function, row_driver
from ann.backends.cpu.function import RowCall, RowFunction

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(500, 19))


def scale_rows(xp, factor, x):
    return x * factor


def apply_layers(xp, matrices, x):
    return xp.tanh(x @ matrices[0]) @ matrices[1]


def multiply_matrices(xp, matrix, x):
    return x @ matrix


def add_results(xp, _, *results):
    return [sum(results)]


def make_function(widths, block_rows, max_threads=1):
    factor = RNG.normal(size=19)
    members = [[RNG.normal(size=(19, n)), RNG.normal(size=(n, 2))] for n in widths]
    calls = [
        RowCall(scale_rows, factor),
        *(RowCall(apply_layers, matrices, (0,)) for matrices in members),
        RowCall(add_results, (), tuple(range(1, len(members) + 1))),
    ]
    return calls, RowFunction(calls, ArraySpec.from_array(ROWS), block_rows, max_threads)


@pytest.mark.parametrize("block_rows", [1, 48, 96])
def test_results_follow_edits_and_do_not_depend_on_threads(block_rows, monkeypatch):
    monkeypatch.setattr(function, "MIN_MULTIPLY_ADDS_PER_THREAD", 0)
    calls, single = make_function([40, 9, 40], block_rows)
    threaded = RowFunction(calls, ArraySpec.from_array(ROWS), block_rows, max_threads=5)
    for rows in (ROWS[:1], ROWS[:17], ROWS[::3], np.asfortranarray(ROWS)):
        calls[1].parameters[0] *= 0.5
        x = rows * calls[0].parameters
        expected = sum(apply_layers(np, call.parameters, x) for call in calls[1:-1])
        np.testing.assert_allclose(single.run(rows), [expected], atol=1e-12)
        np.testing.assert_array_equal(threaded.run(rows), single.run(rows))


@pytest.mark.parametrize(("vector_bytes", "register_count"), [(16, 32), (32, 16), (64, 32)])
def test_large_weights_are_read_in_passes(vector_bytes, register_count, monkeypatch):
    tiling = {"vector_bytes": vector_bytes, "register_count": register_count}
    target = replace(function.detect_host_target(), **tiling)
    monkeypatch.setattr(function, "detect_host_target", lambda: target)
    monkeypatch.setattr(function, "_compile", function._compile.__wrapped__)
    weights, dense = (RNG.normal(size=size).astype(np.float32) for size in [(147, 203), (60, 147)])
    kernel = RowFunction([RowCall(multiply_matrices, weights)], ArraySpec.from_array(dense), 48)
    for rows in (dense * (dense > 1.3), dense[:7], dense):  # sparse rows first, so they skip zeros
        np.testing.assert_allclose(kernel.run(rows), [rows @ weights], atol=1e-4)


def test_invalid_rows_give_none_and_leave_no_trace():
    _, kernel = make_function([40, 9, 40], 48)
    [expected] = kernel.run(ROWS[:2])
    for column in (0, 18):
        rows = ROWS[:60].copy()
        rows[51, column] = np.inf  # tanh makes the results finite
        assert kernel.run(rows) is None
    for rows in (ROWS[:0], ROWS[:, 1:], ROWS.astype(np.float32), np.vstack([ROWS, ROWS])):
        assert kernel.run(rows) is None
    np.testing.assert_array_equal(kernel.run(ROWS[:2]), [expected])


def test_calls_of_equal_shape_share_code(monkeypatch):
    plans = []
    monkeypatch.setenv("ANN_CACHE", "")
    monkeypatch.setattr(
        function, "plan_rows", lambda *args: plans.append(row_driver.plan_rows(*args)) or plans[-1]
    )
    make_function([5, 6] * 10, 1)
    assert len(plans) == 4
