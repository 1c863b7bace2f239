"""The embedding lookup on a GPU."""

import pytest

import ann
from tests.cuda.cases import generate_case, run_unverified, set_cuda_target
from tests.cuda.nvrtc import assert_compiles_without_spills
from tests.lookup_cases import LOOKUP_OPTIONS, make_indexed_rows_case, make_rating_table
from tests.steps import assert_close


def test_cuda_indexed_rows_match_eager(gpu):
    set_cuda_target(gpu, sm_count=1)  # so that a thread takes several elements
    case = make_indexed_rows_case(150, 37, 19, 5)
    assert_close(run_unverified(gpu, case), case.run_eager())


def test_cuda_indexed_rows_compile_without_spills():
    case = make_indexed_rows_case(5000, 128, 128, 9, "float32")
    assert_compiles_without_spills("sm_75", *generate_case(case))


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_cuda_trains_a_lookup_as_the_cpu_does(gpu, compile):
    data, options = make_rating_table(), LOOKUP_OPTIONS | {"ensemble": 2, "epochs": 1}
    options |= {"batch_size": 150, "validation": 0.05}
    model = ann.train(*data, device="cuda", compile=compile, fallback=False, **options)
    expected = ann.train(*data, device="cpu", compile=False, **options)
    assert model.scaling.embedding.lookup and model.metrics["compiled"] == compile
    assert_close(model.members, expected.members)
    actual_loss, expected_loss = (it.history[-1]["validation_loss"] for it in (model, expected))
    assert actual_loss == pytest.approx(expected_loss)
