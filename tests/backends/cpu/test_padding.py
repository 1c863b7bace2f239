"""The rows after the last nonzero loss weight are skipped, without changing a result."""

import numpy as np
import pytest

from ann.backends import open_backend, tree_leaves
from ann.backends.cpu import driver, jit
from ann.backends.cpu.target import TILE_ROWS
from tests.steps import StepCase, assert_close, assert_identical, make_training_case

COMPILED = open_backend("cpu")
SHAPES = {
    "one block": dict(widths=[37, 29, 3], batch_size=50, dropout=0.1),
    "several blocks and passes": dict(widths=[90, 101, 1], batch_size=700, density=0.2),
    "split-K": dict(widths=[5, 9, 3], batch_size=1500, precision="float32"),
}


def make_padded_case(name, row_counts):
    case = make_training_case(**SHAPES[name], step_count=len(row_counts))
    case.feed.loss_weights[...] = 1 / SHAPES[name]["batch_size"]
    for weights, row_count in zip(case.feed.loss_weights, row_counts, strict=True):
        weights[row_count:] = 0
    return case


@pytest.mark.parametrize("name", SHAPES)
def test_skipping_padding_is_bit_exact(name, monkeypatch):
    batch_size = SHAPES[name]["batch_size"]
    case = make_padded_case(name, [batch_size, 7, batch_size - 1, 0, batch_size // 2, 1])
    with_skipping = case.run(COMPILED)
    assert_close(with_skipping, case.run_eager())
    monkeypatch.setattr(driver, "find_padding", lambda _: None)
    monkeypatch.setenv("ANN_CACHE", "")
    monkeypatch.setattr("ann.backends.cpu.scan.compile_program", jit.compile_program.__wrapped__)
    assert_identical(case.run(COMPILED), with_skipping)


@pytest.mark.parametrize("name", SHAPES)
def test_padding_rows_are_not_read(name):
    row_count = 2 * TILE_ROWS
    case = make_padded_case(name, [row_count] * 2)
    case.shared.inputs.x[0] = np.nan
    case.feed.row_indices[:, :row_count] = np.arange(1, row_count + 1)
    case.feed.row_indices[:, row_count:] = 0
    assert all(np.isfinite(array).all() for array in tree_leaves(case.run(COMPILED)))


@pytest.mark.parametrize(
    "compute_other_result",
    [
        lambda xp, hidden, weighted: hidden,
        lambda xp, hidden, weighted: xp.sum(hidden, axis=0),
        lambda xp, hidden, weighted: xp.sum(weighted + 1, axis=0),
        lambda xp, hidden, weighted: hidden @ weighted,
        lambda xp, hidden, weighted: hidden.mT @ weighted + hidden,
    ],
    ids=["result", "unweighted sum", "shifted sum", "left operand", "epilogue"],
)
def test_rows_with_other_readers_are_computed(compute_other_result):
    def step(xp, state, x, weights):
        hidden = xp.tanh(x @ x)
        weighted = hidden * weights
        return state, (hidden.mT @ weighted, compute_other_result(xp, hidden, weighted))

    weights = (np.arange(20) < 5).astype(float).reshape(1, 20, 1)
    case = StepCase(step, (), np.random.default_rng(0).normal(size=(20, 20)), weights)
    assert_close(case.run(COMPILED), case.run_eager())
