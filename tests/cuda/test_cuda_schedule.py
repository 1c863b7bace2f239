"""The cost model picks sensible schedules."""

from dataclasses import replace

import pytest

from ann.backends.compiler.program import trace_step
from ann.backends.cuda.launches import CublasMatmul
from ann.backends.cuda.schedule import create_schedule
from ann.backends.cuda.target import MatmulMethod
from tests.cuda.cases import H100, RTX_4090, T4, count_launches, generate_case, make_workload_case
from tests.new_formulas import Lion, Softsign
from tests.steps import make_random_case, make_training_case


def list_large_network_methods(target, precision="float32"):
    case = make_training_case([512, 2048, 2048, 10], 2048, precision=precision, step_count=1)
    calls = (it for it in generate_case(case, target)[0].step if isinstance(it, CublasMatmul))
    return [call.method for call in calls if min(call.output.shape) >= 512]


@pytest.mark.parametrize("name", ["classic", "small", "table"])
def test_cuda_small_workloads_take_two_kernels(name):
    assert count_launches(make_workload_case(name)) == (2, 0)


@pytest.mark.parametrize("seed", range(20))
def test_cuda_small_networks_take_at_most_three_kernels(seed):
    kernel_count, library_call_count = count_launches(make_random_case(seed, is_elementwise=True))
    assert kernel_count <= 3 and not library_call_count


@pytest.mark.parametrize(
    ("target", "precision", "expected"),
    [
        (H100, "float32", MatmulMethod.SPLIT_TF32),
        (H100, "float64", MatmulMethod.CUBLAS),
        (replace(H100, bfloat16=True), "float32", MatmulMethod.BFLOAT16),
        (RTX_4090, "float32", MatmulMethod.CUBLAS),  # its TF32 rate equals its float32 rate
        (T4, "float32", MatmulMethod.CUBLAS),
    ],
)
def test_cuda_large_matmuls_use_the_cards_fastest_units(target, precision, expected):
    assert list_large_network_methods(target, precision) == [expected] * 5


def test_cuda_members_share_each_cublas_call():
    assert len(list_large_network_methods(replace(H100, member_count=8))) == 5


def test_cuda_schedule_is_deterministic():
    def describe_schedule():
        schedule = create_schedule(trace_step(*make_workload_case("wide")).plan, H100)
        return [[(t.tile, t.split_count) for t in kernel.tasks] for kernel in schedule.kernels]

    assert describe_schedule() == describe_schedule()


@pytest.mark.parametrize("name", ["small", "typical"])
def test_cuda_distortion_and_dropout_cost_no_launch(name):
    case = make_workload_case(name, augment_shape=(28, 28), dropout=0.1, pixels=True)
    assert count_launches(case) == count_launches(make_workload_case(name))


def test_cuda_fuses_formulas_that_it_has_never_seen():
    new = make_workload_case("typical", activation=Softsign(), optimizer=Lion())
    assert count_launches(new) == count_launches(make_workload_case("typical"))


def test_cuda_parameters_of_a_deep_network_fit_in_a_launch():
    schedule, _ = generate_case(make_training_case([3] * 70, 2))
    sizes = [16 + 8 * len(kernel.buffers) for kernel in schedule.kernels]
    assert max(sizes) <= 4096 < sum(sizes) / 2
