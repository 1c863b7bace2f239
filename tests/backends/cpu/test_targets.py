"""Code for other CPUs: their tilings run on the host, and their assembly is inspected."""

import re
from dataclasses import replace

import llvmlite.binding as llvm
import pytest

from ann.backends.compiler.program import trace_step
from ann.backends.cpu.driver import emit_module
from ann.backends.cpu.object_code import MachineSpec, create_target_machine, optimize_module
from ann.backends.cpu.scan import CompiledScan
from ann.backends.cpu.target import CpuTarget, detect_host_target
from tests.steps import assert_close, make_random_case, make_training_case

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {  # name -> (target, pattern of a vector multiply-add, pattern of a stack access)
    "AVX-512": (CpuTarget(X86, "skylake-avx512", "", 64, 32), r"vfmadd\w+ps.*zmm", r"mm.*\(%rsp"),
    "AVX2": (CpuTarget(X86, "haswell", "", 32, 16), r"vfmadd\w+ps.*ymm", r"mm.*\(%rsp"),
    "NEON": (
        CpuTarget("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16, 32),
        r"fmla\s.*\.4s",
        r"q\d+, \[sp",
    ),
}
SPARSE = make_training_case([211, 256, 10], 66, density=0.1, precision="float32")
TALL = make_training_case([70, 2], 2051, precision="float32")
DISTORTED = make_training_case([81, 3], 7, augment_shape=(9, 9), precision="float32")


ZEN_4 = CpuTarget(X86, "znver4", "+avx512bf16,+sse4a", 64, 32, bfloat16=True)
INSPECTED_TARGETS = {
    **TARGETS,
    "AVX-512, bfloat16": (ZEN_4, r"vdpbf16ps.*zmm", TARGETS["AVX-512"][2]),
    "NEON, bfloat16": (
        replace(TARGETS["NEON"][0], cpu="neoverse-v1", bfloat16=True),
        r"bfdot\s.*\.4s",
        TARGETS["NEON"][2],
    ),
}


def run_for_target(target, case):
    scan = CompiledScan(case.step, [case.state], target, max_threads=2)
    [results] = scan.run(case.shared, [case.feed])
    return scan.states()[0], results


@pytest.mark.parametrize("case", [SPARSE, TALL, DISTORTED, *map(make_random_case, range(100, 104))])
@pytest.mark.parametrize("name", TARGETS)
def test_each_tiling_matches_eager(name, case):
    """LLVM maps vectors of any width onto the host's."""
    other = TARGETS[name][0]
    target = replace(
        detect_host_target(), vector_bytes=other.vector_bytes, register_count=other.register_count
    )
    assert_close(run_for_target(target, case), case.run_eager())


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_baseline_cpu_matches_eager(precision):
    case = make_training_case([211, 256, 10], 36, density=0.1, precision=precision)
    host = detect_host_target()
    baseline = CpuTarget(host.triple, "x86-64" if host.is_x86 else "generic", "", 16, 16)
    assert_close(run_for_target(baseline, case), case.run_eager())


@pytest.mark.parametrize("name", INSPECTED_TARGETS)
def test_matmul_loops_use_full_vectors_without_spills(name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target, multiply_add, stack = INSPECTED_TARGETS[name]
    machine = create_target_machine(MachineSpec(target.triple, target.cpu, target.features))
    assembly = machine.emit_assembly(
        optimize_module(str(emit_module(trace_step(*SPARSE).plan, target).module), machine)
    )
    blocks = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+)", assembly, re.MULTILINE)
    loops = [body[: body.index(label + "\n")] for label, body in blocks if label + "\n" in body]
    matmul_loops = [
        loop
        for loop in loops
        if len(re.findall(multiply_add, loop)) >= 8  # the smallest sparse tile
        and not re.search("mulps|fmul", loop)
    ]
    assert len(matmul_loops) >= 4  # forward and gradient, each dense and sparse
    assert not [loop for loop in matmul_loops if re.search(stack, loop)]
