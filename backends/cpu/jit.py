"""JIT-compile a plan to machine code in this process."""

import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from ..compiler.fusion import Buffer
from ..compiler.plan import Plan
from ..compiler.program import Program
from .cache import load_or_build
from .context import ENTRY_FUNCTION, CodegenContext
from .ir import Module
from .layout import ALIGNMENT, MemoryLayout, Tiling, allocate_aligned
from .object_code import MachineSpec, compile_modules, create_target_machine
from .rounding import round_up
from .target import CpuTarget

MIN_LINES_PER_PROCESS = 1500  # of IR, which takes longer to compile than a process takes to start


@dataclass(frozen=True, eq=False)
class Executable:
    entry: int  # the address of the entry function
    engine: Any  # it owns the memory that `entry` points into
    tiling: Tiling
    layouts: dict[Buffer, MemoryLayout]
    literals: dict[int, NDArray[Any]]  # by leaf index
    scratch_bytes: int
    thread_local_bytes: int
    multiply_add_count: int


class Workspace:
    """The scratch and thread-local memory of each thread that may run `executable`."""

    def __init__(self, executable: Executable, thread_count: int) -> None:
        self._executable = executable
        offset = round_up(executable.scratch_bytes, ALIGNMENT)
        size = offset + executable.thread_local_bytes + ALIGNMENT
        self._blocks = [allocate_aligned(size) for _ in range(thread_count)]
        self.addresses = np.array([block.ctypes.data for block in self._blocks])[:, None] + [
            0,
            offset,
        ]

    def describe_call(self, addresses: NDArray[Any]) -> tuple[int, int, int]:
        """Return a task's fields ENTRY, ADDRESSES and MEMORY."""
        return self._executable.entry, addresses.ctypes.data, self.addresses.ctypes.data


@lru_cache(maxsize=64)
def compile_program(program: Program, target: CpuTarget, max_threads: int = 1) -> Executable:
    def emit() -> tuple[list[Plan], list[CodegenContext]]:
        from .driver import emit_module  # lazy: cached code needs no generator

        return [program.plan], [emit_module(program.plan, target)]

    return load_executables(("step", program.fingerprint), emit, target, max_threads)[0]


def load_executables(
    key: object,
    emit: Callable[[], tuple[list[Plan], list[CodegenContext]]],
    target: CpuTarget,
    max_threads: int,
) -> list[Executable]:
    """Return the executable of each plan from `emit`, whose contexts share one module."""

    def emit_with_fields() -> tuple[Module, list[dict[str, Any]]]:
        plans, contexts = emit()
        return contexts[0].module, [
            {
                "tiling": codegen.tiling,
                "layouts": codegen.layouts,
                "literals": {b.slot.leaf_index: array for b, array in plan.literals.items()},
                "scratch_bytes": max(other.scratch_bytes for other in contexts),
                "thread_local_bytes": max(other.thread_local_bytes for other in contexts),
                "multiply_add_count": codegen.multiply_add_count,
            }
            for plan, codegen in zip(plans, contexts, strict=True)
        ]

    engine, all_fields = load_module(key, emit_with_fields, target, max_threads)
    entry = engine.get_function_address(ENTRY_FUNCTION)
    return [Executable(entry, engine, **fields) for fields in all_fields]


def load_module[T](
    key: object, emit: Callable[[], tuple[Module, T]], target: CpuTarget, max_threads: int = 1
) -> tuple[Any, T]:
    """Return an engine with the machine code of the module from `emit`, and that module's metadata.

    `repr(key)` must describe every input of `emit`, which is not called if its result is cached.
    """
    spec = MachineSpec(target.triple, target.cpu, target.features)

    def build() -> bytes:
        module, metadata = emit()
        part_count = max(1, min(max_threads, module.line_count // MIN_LINES_PER_PROCESS))
        return pickle.dumps((compile_modules(module.split(part_count), spec), metadata))

    versions = sys.version, np.__version__, llvmlite.__version__
    objects, metadata = pickle.loads(load_or_build(repr((versions, target, key)), build))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine(spec))
    for code in objects:
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine, metadata
