"""Running CUDA source on the host, under AddressSanitizer. See runner.cpp for how."""

import hashlib
import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SOURCE_DIRECTORY = Path(__file__).parent
SANITIZERS = "-fsanitize=address,alignment,signed-integer-overflow,shift"
KERNEL_FLAGS = (
    *("-fPIC", "-fvisibility-inlines-hidden", "-fno-gnu-unique", "-fno-strict-aliasing"),
    *(SANITIZERS, "-fno-sanitize-recover=all", "-fsanitize-sections=block_memory"),
    # Checks that are calls compile much sooner than inline ones.
    "--param=asan-instrumentation-with-call-threshold=0",
)
HEADER = "cuda_on_host.h"
KERNEL = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\(.*?\) )?(\w+)\(([^)]*)\)')


class KernelFault(RuntimeError):
    """A bad address, a race, or threads that would wait for each other for ever."""


class Emulator:
    def __init__(self, directory):
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("running CUDA source on the host needs Linux and g++")
        self._directory = directory
        self._process = None
        # The runner switches stacks, which the sanitizer cannot follow, so only kernels get it.
        self._compile("-O1", "-c", SOURCE_DIRECTORY / "runner.cpp", "-o", "runner.o")
        try:
            self._compile(SANITIZERS, "-rdynamic", "runner.o", "-ldl", "-o", "runner")
        except RuntimeError as error:
            pytest.skip(f"g++ has no AddressSanitizer: {error}")
        # `-include` finds this precompiled header, which halves the time of a small build.
        shutil.copy(SOURCE_DIRECTORY / HEADER, directory)
        self._compile(*KERNEL_FLAGS, "-x", "c++-header", HEADER)

    def build(self, source):
        """Return the shared library of that source's kernels."""
        library = self._directory / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
        if not library.exists():
            exports = "".join(f"EXPORT({name})\n" for name, _ in KERNEL.findall(source))
            library.with_suffix(".cpp").write_text(f"{source}\n{exports}")
            flags = ("-shared", *KERNEL_FLAGS, "-include", HEADER)
            self._compile(*flags, library.with_suffix(".cpp"), "-o", library)
        return library

    def launch(self, library, name, grid, thread_count, arguments):
        """NumPy arrays are passed as pointers, and updated. NumPy scalars are passed by value."""
        message = [_pack_bytes(bytes(library)), _pack_bytes(name.encode())]
        message.append(_pack_numbers(*grid, thread_count, len(arguments)))
        for argument in arguments:
            is_pointer = isinstance(argument, np.ndarray)
            message.append(
                _pack_numbers(is_pointer, argument.ctypes.data % 16 if is_pointer else 0)
            )
            message.append(_pack_bytes(argument.tobytes()))
        process = self._start_runner()
        process.stdin.write(b"".join(message))
        process.stdin.flush()
        for argument in arguments:
            reply = process.stdout.read(argument.nbytes)
            if len(reply) < argument.nbytes:
                self.close()
                raise KernelFault((self._directory / "errors.txt").read_text().strip("=\n"))
            if isinstance(argument, np.ndarray) and argument.flags.writeable:
                argument[...] = np.frombuffer(reply, argument.dtype).reshape(argument.shape)

    def close(self):
        if self._process:
            self._process.communicate()
            self._process = None

    def _start_runner(self):
        if not self._process:
            options = "detect_leaks=0:detect_stack_use_after_return=0:symbolize=0"
            with open(self._directory / "errors.txt", "w") as errors:
                self._process = subprocess.Popen(
                    [self._directory / "runner"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    env=os.environ | {"ASAN_OPTIONS": f"{options}:quarantine_size_mb=8"},
                )
        return self._process

    def _compile(self, *arguments):
        command = ["g++", "-std=c++17", "-w", *arguments]
        completed = subprocess.run(command, cwd=self._directory, capture_output=True, text=True)
        if completed.returncode:
            raise RuntimeError(completed.stderr[:3000])


def _pack_numbers(*numbers):
    return struct.pack(f"{len(numbers)}Q", *numbers)


def _pack_bytes(data):
    return _pack_numbers(len(data)) + data
