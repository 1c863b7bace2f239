"""The CPU back end."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from array_api_compat import is_cupy_array

from ..contract import Backend, Request, Scan, Step
from ..trees import Tree
from .threads import get_thread_limit

if TYPE_CHECKING:
    from .target import CpuTarget


class CpuBackend:
    device = "cpu"
    # NumPy implements the Array API; array_api_compat is slow to import
    xp: Any = np

    def __init__(self, request: Request) -> None:
        self._request = request

    @cached_property
    def target(self) -> "CpuTarget":
        from .target import detect_host_target  # loads LLVM, which eager steps do not need

        return detect_host_target(self._request.bfloat16)

    @property
    def bfloat16(self) -> bool:
        return self._request.compile and self.target.bfloat16

    def describe(self) -> str:
        if not self._request.compile:
            return "eager NumPy"
        count = get_thread_limit(self._request.threads)
        return f"compiled for {self.target.describe()}, {count} thread{'s' * (count > 1)}"

    def free_memory(self) -> int:
        import psutil  # lazy: most jobs do not need it

        return int(psutil.virtual_memory().available)

    def to_device(self, array: Any) -> Any:
        is_on_gpu = type(array) is not np.ndarray and is_cupy_array(array)
        return np.asarray(array.get() if is_on_gpu else array, order="C")

    def to_host(self, array: Any) -> Any:
        return array

    def scan(self, step: Step, states: Sequence[Tree]) -> Scan:
        if not self._request.compile:
            from .numpy_scan import NumpyScan

            return NumpyScan(self, step, states, self._request.threads)
        from .scan import CompiledScan

        return CompiledScan(step, states, self.target, get_thread_limit(self._request.threads))


def open_device(request: Request) -> Backend:
    return CpuBackend(request)
