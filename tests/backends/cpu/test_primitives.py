"""Every function that compiles, compared with NumPy."""

import numpy as np
import pytest

from ann.backends import open_backend
from ann.backends.compiler import graph
from ann.backends.cpu.expressions import ELEMENTWISE
from tests.steps import StepCase, assert_close

COMPILED = open_backend("cpu")
SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 1e30, -1e30, np.inf, -np.inf, np.nan]


def make_case(function, *arrays):
    return StepCase(
        lambda xp, state, shared, feed: (state, function(xp, *shared)), (), arrays, np.zeros(1)
    )


def test_every_elementwise_op_has_emitter():
    assert set(ELEMENTWISE) == graph.ELEMENTWISE


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("exp", np.linspace(-85, 88.7, 20001)),
        ("log", np.concatenate([np.geomspace(1e-37, 1e38, 10001), np.linspace(0.5, 2, 10001)])),
        ("tanh", np.concatenate([np.linspace(-25, 25, 10001), np.geomspace(1e-30, 1, 10001)])),
        ("sin", np.linspace(-1000, 1000, 20001)),
        ("cos", np.linspace(-1000, 1000, 20001)),
        ("log1p", np.concatenate([np.linspace(-0.99, 9, 1001), np.geomspace(1e-30, 1, 1001)])),
        ("expm1", np.concatenate([np.linspace(-9, 9, 1001), np.geomspace(1e-30, 1, 1001)])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_vector_math_is_within_5_ulp_and_keeps_special_values(name, arguments, dtype):
    special = [
        value for value in SPECIAL_VALUES if name not in ("sin", "cos") or abs(value) != 1e30
    ]
    x = np.concatenate([arguments, special]).astype(dtype)
    _, [actual] = make_case(lambda xp, x: getattr(xp, name)(x), x).run(COMPILED)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(actual, expected, rtol=5 * np.finfo(dtype).eps)


def apply_float_functions(xp, a, b, *_):
    row, column = xp.max(a, axis=0), xp.min(b, axis=1, keepdims=True)
    return [
        *(a + row, a - column, a * b, a / b, -a, a**3, a**-2, xp.abs(a) ** b, 2.0**a),
        *(xp.maximum(a, b), xp.minimum(a, 0.5), xp.floor(a), xp.ceil(a), xp.sqrt(xp.abs(a))),
        *(a < b, a <= 0, a > row, a >= column, a == b, a != b, ~(a < b) & (a > 0) | (b > 1)),
        *(xp.sign(a), xp.clip(a, -0.5, 0.5), xp.sinh(a), xp.cosh(a), xp.logaddexp(a, b)),
        *(xp.isnan(a), xp.isfinite(a), xp.where(a > 0, a, column), xp.zeros_like(a)),
    ]


def apply_integer_functions(xp, a, b, i):
    bits = xp.astype(i, xp.uint32) * 0x9E3779B9
    return [
        *(i + 3, i * i, -i, xp.abs(i - 2), xp.maximum(i, 2), i << 3, (i - 3) >> 1, ~i, i ^ 5),
        *(
            bits >> 7,
            bits << xp.astype(i * 9, xp.uint32),
            bits > 2**31,
            xp.astype(bits, xp.float64),
        ),
        *(xp.astype(a * 9, xp.int32), xp.astype(i, xp.int64) * 2**40, xp.astype(i, xp.uint8)),
        *(
            xp.astype(i, xp.bool),
            xp.astype(a > 0, xp.float32),
            xp.sum(i, axis=0),
            xp.min(i, axis=1),
        ),
    ]


def apply_structural_functions(xp, a, b, i):
    return [
        *(a.mT, a.mT @ b, a @ b.mT, (a.mT @ b).mT @ a.mT, a.mT @ (a @ b.mT).mT),
        *(xp.sum(a), xp.sum(a, axis=0), xp.mean(a, axis=1), xp.max(a), xp.sum(a > 0, axis=1)),
        *(xp.take_along_axis(a, i, axis=1), xp.take_along_axis(a + b, i, axis=0)),
        *(xp.take(a, xp.max(i, axis=1), axis=0), xp.take(a, xp.min(i, axis=0), axis=1)),
        *(xp.take(xp.sum(a, axis=0), xp.max(i, axis=1)), xp.sum(a, axis=1)[:, None] * b),
        *(a * xp.arange(2, 2 + a.shape[1], dtype=a.dtype), xp.asarray([1.0, 2.0]), a),
    ]


@pytest.mark.parametrize("shape", [(1, 1), (7, 1), (1, 9), (13, 75)])
@pytest.mark.parametrize(
    "function", [apply_float_functions, apply_integer_functions, apply_structural_functions]
)
def test_functions_match_numpy(function, shape):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, *shape))
    if function is apply_float_functions and a.size > 100:
        a[0, : len(SPECIAL_VALUES)] = b[1, : len(SPECIAL_VALUES)] = SPECIAL_VALUES
    case = make_case(function, a, b, rng.integers(min(*shape, 5), size=shape, dtype=np.int32))
    assert_close(case.run(COMPILED), case.run_eager())


def test_column_gather_spans_several_row_groups():
    rng = np.random.default_rng(0)
    x, columns = rng.normal(size=(75, 9)), rng.integers(9, size=37, dtype=np.int32)
    case = make_case(
        lambda xp, x, i: xp.take(x, i, axis=1) * xp.max(x, axis=1)[:, None], x, columns
    )
    assert_close(case.run(COMPILED), case.run_eager())


def test_computed_index_is_clamped():
    table, indices = np.arange(6.0).reshape(2, 3), np.array([[-9, 10**9], [1, 3]], np.int32)
    case = make_case(lambda xp, t, i: xp.take_along_axis(t, i, axis=1), table, indices)
    _, [actual] = case.run(COMPILED)
    np.testing.assert_array_equal(actual, [[0, 2], [4, 5]])


def test_live_state_is_not_overwritten_in_place():
    def step(xp, state, shared, feed):
        a, b, c, d, untouched = state
        return (b, a + feed, c @ c.mT / 9, d.mT, untouched), (xp.sum(a), c)

    rng = np.random.default_rng(0)
    case = StepCase(step, tuple(rng.normal(size=(5, 20, 20))), (), rng.normal(size=(3, 20)))
    assert_close(case.run(COMPILED), case.run_eager())
