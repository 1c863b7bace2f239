import numpy as np
import pytest

from ann.backends.compiler.graph import Op, Role
from ann.backends.compiler.program import trace_step
from ann.backends.compiler.tracer import TraceError
from tests.steps import make_random_case, make_training_case

X = np.ones((4, 3), np.float32)


def trace_function(function):
    return trace_step(
        lambda xp, state, shared, feed: (state, function(xp, shared)), (), X, np.zeros(1)
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda xp, x: x if xp.sum(x) > 0 else -x, "xp.where"),
        (lambda xp, x: float(xp.sum(x)), "has no value"),
        (lambda xp, x: np.asarray(x), "has no value"),
        (lambda xp, x: xp.argsort(x), "xp.argsort cannot be compiled"),
        (lambda xp, x: x[1:], "xp.take"),
        (lambda xp, x: xp.reshape(x, (2, 6)), "cannot be reshaped"),
        (lambda xp, x: x @ x, "Cannot multiply"),
        (lambda xp, x: xp.astype(x, np.float16), "float16 cannot be compiled"),
    ],
)
def test_unsupported_operation_raises_trace_error(function, message):
    with pytest.raises(TraceError, match=message):
        trace_function(function)


def test_changed_state_dtype_raises():
    with pytest.raises(TraceError, match="must preserve the state's types"):
        trace_step(lambda xp, state, shared, feed: (state * feed, ()), X, (), np.zeros(1))


def test_common_subexpressions_and_dead_code_are_eliminated():
    graph = trace_function(lambda xp, x: [xp.tanh(x), xp.exp(x) * 1 + xp.exp(x)][1]).graph
    assert [node.op for node in graph.nodes] == [Op.INPUT, Op.EXP, Op.ADD]


def test_program_key_ignores_values_and_row_count():
    case = make_training_case([5, 4, 3], 8, dropout=0.1)
    other = make_training_case([5, 4, 3], 8, dropout=0.5, step_count=7, seed=1)
    inputs = other.shared.inputs._replace(x=np.zeros((999, 5)))
    other = other._replace(shared=other.shared._replace(inputs=inputs, y=np.zeros((999, 1), "i4")))
    assert trace_step(*case) == trace_step(*other)
    assert trace_step(*case) != trace_step(*make_training_case([5, 4, 3], 9, dropout=0.1))


@pytest.mark.parametrize("seed", range(40))
def test_training_step_has_two_phases_and_stores_no_weight_gradient(seed):
    case = make_random_case(seed, is_elementwise=True)
    plan = trace_step(*case).plan
    # With one row, a bias would be updated before its last use.
    if case.feed.row_indices.shape[1] > 1:
        assert len(plan.phases) == 2
        assert [chain.row_count for chain in plan.phases[0]] == [case.feed.row_indices.shape[1]]
    for stage in plan.stages:
        if stage.depth and stage.anchor.attribute.left and 1 not in stage.shape:
            assert {buffer.slot.role for buffer in stage.stores} == {Role.STATE}
