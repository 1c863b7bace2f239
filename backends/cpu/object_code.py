"""Compile LLVM IR to object files, on several cores.

llvmlite holds a global lock in each call, so other cores need other processes. Each runs this file
as a script, which therefore imports nothing of its package.
"""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm

# The loops are already tiled and vectorized, so a few fast passes suffice.
PASSES = ("sroa", "instruction_combine", "simplify_cfg", "loop_rotate")


class MachineSpec(NamedTuple):
    triple: str
    cpu: str
    features: str


def create_target_machine(spec: MachineSpec) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    options = {"cpu": spec.cpu, "features": spec.features, "opt": 2, "jit": True}
    return llvm.Target.from_triple(spec.triple).create_target_machine(**options)


def optimize_module(text: str, machine: Any) -> Any:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    for name in PASSES:
        getattr(passes, f"add_{name}_pass")()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_modules(texts: Sequence[str], spec: MachineSpec) -> list[bytes]:
    """Return each module's object file. This process compiles the first, and any that fail."""
    from concurrent.futures import ThreadPoolExecutor  # lazy: the script does not need it

    with ThreadPoolExecutor(len(texts)) as threads:
        futures = [threads.submit(_compile_in_subprocess, text, spec) for text in texts[1:]]
        objects = [_compile_module(texts[0], spec), *(future.result() for future in futures)]
    return [code or _compile_module(text, spec) for code, text in zip(objects, texts, strict=True)]


def _compile_module(text: str, spec: MachineSpec) -> bytes:
    machine = create_target_machine(spec)
    return bytes(machine.emit_object(optimize_module(text, machine)))


def _compile_in_subprocess(text: str, spec: MachineSpec) -> bytes | None:
    import subprocess  # lazy: the script does not need it

    # In a frozen or an embedding application, `sys.executable` would start that application.
    if hasattr(sys, "frozen") or "python" not in os.path.basename(sys.executable or "").lower():
        return None
    environment = os.environ | {"PYTHONPATH": os.path.dirname(llvmlite.__path__[0])}
    command = [sys.executable, "-S", "-P", __file__, *spec]
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(
            command, input=text.encode(), stderr=subprocess.DEVNULL, env=environment
        )
    return None


if __name__ == "__main__":
    sys.stdout.buffer.write(_compile_module(sys.stdin.read(), MachineSpec(*sys.argv[1:])))
