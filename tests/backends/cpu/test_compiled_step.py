"""The compiled step, compared with the eager step."""

import numpy as np
import pytest

from ann.backends import open_backend, tree_map
from ann.backends.compiler.program import trace_step
from ann.backends.cpu.driver import emit_module
from ann.backends.cpu.scan import CompiledScan
from ann.backends.cpu.target import detect_host_target
from ann.backends.cpu.threads import ThreadCountTuner
from ann.core.activations import ACTIVATIONS
from ann.core.losses import LOSSES
from ann.core.optimizers import OPTIMIZERS
from tests.new_formulas import Lion, LogCosh, Softsign
from tests.steps import (
    StepCase,
    assert_close,
    assert_identical,
    make_random_case,
    make_training_case,
)

COMPILED = open_backend("cpu")

SHAPES = {
    "all of width one": dict(
        widths=[1, 1, 1], batch_size=7, regression=True, loss=LOSSES["regression"]["quadratic"]
    ),
    "sparse, prime widths": dict(widths=[251, 101, 7], batch_size=53, density=0.1),
    "sparse, narrow": dict(widths=[601, 40, 10], batch_size=20, density=0.15, precision="float32"),
    "deeper than one pass": dict(widths=[1301, 37, 1100], batch_size=13, density=0.05),
    "more rows than one block": dict(widths=[70, 33, 3], batch_size=1103, density=0.1),
    "several blocks, without split-K": dict(widths=[70, 33, 3], batch_size=601, density=0.1),
    "narrow": dict(widths=[283, 3, 41, 1], batch_size=277, precision="float32"),
    "tall and thin": dict(widths=[277, 19, 1], batch_size=2311, density=0.1, dropout=0.1),
    "one row": dict(widths=[9, 37, 131, 29], batch_size=1, density=0.3, precision="float32"),
    "columns split among threads": dict(widths=[530, 301, 449, 3], batch_size=20, density=0.4),
    "columns split, one row": dict(widths=[270, 503, 277], batch_size=1, precision="float32"),
    "columns split only for many threads": dict(widths=[29, 650, 600], batch_size=101, density=0.3),
    "one output, loss across rows": dict(widths=[31, 29, 1], batch_size=43, dropout=0.1),
    "three rows": dict(widths=[9, 101, 83, 3], batch_size=3),
    "distorted": dict(
        widths=[63, 9, 3], batch_size=11, augment_shape=(7, 9), pixels=True, precision="float32"
    ),
    "distorted in colour": dict(widths=[60, 3], batch_size=6, augment_shape=(4, 5, 3), dropout=0.2),
}


def run_on_threads(case, thread_count, monkeypatch):
    """Run on exactly `thread_count` threads, even if the machine has fewer cores."""
    monkeypatch.setattr(ThreadCountTuner, "plan_next_run", lambda _, count: (thread_count, count))
    scan = CompiledScan(case.step, [case.state], detect_host_target(), thread_count)
    [results] = scan.run(case.shared, [case.feed])
    return scan.states()[0], results


@pytest.mark.parametrize("seed", range(30))
def test_random_case_matches_eager(seed):
    case = make_random_case(seed)
    assert_close(case.run(COMPILED), case.run_eager())


@pytest.mark.parametrize("name", SHAPES)
def test_irregular_shape_matches_eager_for_any_thread_count(name, monkeypatch):
    case = make_training_case(**SHAPES[name])
    single_threaded = run_on_threads(case, 1, monkeypatch)
    assert_close(single_threaded, case.run_eager())
    for thread_count in (2, 3, 7):
        assert_identical(run_on_threads(case, thread_count, monkeypatch), single_threaded)


def test_full_batch_does_not_copy_inputs():
    case = make_training_case([30, 40, 3], batch_size=20_000, step_count=1)
    codegen = emit_module(trace_step(*case).plan, detect_host_target())
    assert sum(layout.size for layout in codegen.layouts.values()) < 20_000 * 15


def test_skipping_zeros_is_bit_exact(monkeypatch):
    from ann.backends.cpu import jit, matmul

    case = make_training_case(**SHAPES["sparse, prime widths"], precision="float32")
    assert "SparseKernel" in str(emit_module(trace_step(*case).plan, detect_host_target()).module)
    with_skipping = case.run(COMPILED)
    monkeypatch.setattr(matmul, "estimate_break_even_density", lambda *_: 0)
    monkeypatch.setenv("ANN_CACHE", "")
    monkeypatch.setattr("ann.backends.cpu.scan.compile_program", jit.compile_program.__wrapped__)
    assert_identical(case.run(COMPILED), with_skipping)


@pytest.mark.parametrize("member_count", [2, 3])
def test_members_are_independent(member_count):
    cases = [make_training_case([9, 6, 3], 8, seed=seed) for seed in range(member_count)]
    cases = [case._replace(shared=cases[0].shared) for case in cases]
    scan = CompiledScan(
        cases[0].step, [case.state for case in cases], detect_host_target(), max_threads=2
    )
    results = scan.run(cases[0].shared, [case.feed for case in cases])
    for case, state, result in zip(cases, scan.states(), results, strict=True):
        assert_identical((state, result), case.run(COMPILED))


def test_split_run_with_transferred_state_matches_single_run():
    case = make_training_case([9, 6, 3], 8, step_count=5)
    first, second = (COMPILED.scan(case.step, [case.state]) for _ in range(2))
    first.run(case.shared, [tree_map(lambda array: array[:2], case.feed)])
    second.run(case.shared, [case.feed])
    second.set_states(first.states())
    second.run(case.shared, [tree_map(lambda array: array[2:], case.feed)])
    assert_identical(second.states()[0], case.run(COMPILED)[0])


@pytest.mark.parametrize("row", [-1, 13])
def test_out_of_range_row_index_raises(row):
    case = make_training_case([9, 6, 3], 8)
    case.feed.row_indices[1, 2] = row
    with pytest.raises(IndexError, match="table of 13"):
        case.run(COMPILED)


def test_mismatched_feed_or_state_shape_raises():
    case = make_training_case([9, 6, 3], 8)
    short_feed = case.feed._replace(learning_rate=case.feed.learning_rate[:2])
    with pytest.raises(ValueError, match="A feed has"):
        case._replace(feed=short_feed).run(COMPILED)
    with pytest.raises(ValueError, match="Expected 1 states"):
        COMPILED.scan(case.step, [case.state]).set_states([make_training_case([9, 7, 3], 8).state])


def test_custom_formulas_compile_to_same_stage_count():
    shape = dict(widths=[11, 19, 5, 3], batch_size=14, regression=True)
    custom = make_training_case(**shape, activation=Softsign(), loss=LogCosh(), optimizer=Lion())
    built_in = make_training_case(
        **shape,
        activation=ACTIVATIONS["relu"],
        loss=LOSSES["regression"]["quadratic"],
        optimizer=OPTIMIZERS["adam"],
    )
    assert_close(custom.run(COMPILED), custom.run_eager())
    assert len(trace_step(*custom).plan.stages) == len(trace_step(*built_in).plan.stages)


def test_denormals_are_flushed_only_during_call():
    tiny = np.full((1, 4), 1e-30, np.float32)
    scan = COMPILED.scan(lambda xp, state, shared, feed: (state, feed * 1e-10), [()])
    assert not scan.run((), [tiny])[0].any()
    assert (tiny * np.float32(1e-10)).all()


def test_stages_of_one_shape_share_their_code():
    def make_case(iteration_count):
        def step(xp, state, x, feed):
            for _ in range(iteration_count):
                x = xp.tanh(x @ (x.mT @ x))
            return state, x

        return StepCase(step, (), np.random.default_rng(0).normal(size=(20, 20)) / 9, np.zeros(1))

    def count_functions(case):
        module = emit_module(trace_step(*case).plan, detect_host_target()).module
        return str(module).count("define ")

    assert count_functions(make_case(6)) == count_functions(make_case(2))
    assert_close(make_case(6).run(COMPILED), make_case(6).run_eager())


def test_wide_prediction_is_identical_for_any_thread_count(monkeypatch):
    """A step of one phase without state has no barrier apart from those of the column split."""

    def step(xp, state, weights, x):
        return state, xp.tanh(x @ weights[0]) @ weights[1]

    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape) / 20 for shape in [(301, 450), (450, 333)]]
    case = StepCase(step, (), weights, rng.normal(size=(9, 13, 301)))
    single_threaded = run_on_threads(case, 1, monkeypatch)
    assert_close(single_threaded, case.run_eager())
    assert_identical(run_on_threads(case, 5, monkeypatch), single_threaded)
