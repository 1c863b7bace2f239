"""One GPU. CuPy works on the thread's current one, so every call into it passes through here."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..contract import DeviceError
from .probe import load_cupy
from .target import Card, CudaTarget, MatmulMethod

MIN_MEMORY_BYTES_PER_SECOND = 5e10  # an integrated GPU may report no memory clock

_forced_method = ContextVar[MatmulMethod | None]("forced_matmul_method", default=None)


@contextmanager
def force_matmul_method(method: MatmulMethod | None) -> Iterator[None]:
    """Back ends that are opened within the block use `method` wherever it can apply."""
    token = _forced_method.set(method)
    try:
        yield
    finally:
        _forced_method.reset(token)


class Gpu:
    def __init__(self, index: int, bfloat16: bool) -> None:
        self.index = index
        self.cupy = load_cupy(index)
        self.properties: dict[str, Any] = self.cupy.cuda.runtime.getDeviceProperties(index)
        self.card = self._read_card()
        self.bfloat16 = bfloat16 and self.card.fma_rates.bfloat16 > 0
        self.forced_method = _forced_method.get()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this GPU current within the block."""
        with self.cupy.cuda.Device(self.index):
            try:
                yield
            except self.cupy.cuda.memory.OutOfMemoryError as error:
                raise DeviceError(
                    f"cuda:{self.index} ran out of memory. {error} "
                    "Choose a smaller hidden or batch_size, free the GPU, or use the cpu device."
                ) from None

    def get_free_bytes(self) -> int:
        with self.activate():
            free_bytes, _ = self.cupy.cuda.runtime.memGetInfo()
            return int(free_bytes + self.cupy.get_default_memory_pool().free_bytes())

    def synchronize(self) -> None:
        with self.activate():
            self.cupy.cuda.get_current_stream().synchronize()

    def get_target(self, member_count: int) -> CudaTarget:
        return CudaTarget(self.card, member_count, self.bfloat16, self.forced_method)

    def _read_card(self) -> Card:
        runtime, properties = self.cupy.cuda.runtime, self.properties
        clock_khz, memory_clock_khz = (
            runtime.deviceGetAttribute(attribute, self.index)
            for attribute in (runtime.cudaDevAttrClockRate, runtime.cudaDevAttrMemoryClockRate)
        )
        # Memory transfers twice per cycle.
        bandwidth = 2e3 * memory_clock_khz * properties["memoryBusWidth"] / 8
        return Card(
            capability=(properties["major"], properties["minor"]),
            sm_count=properties["multiProcessorCount"],
            clock_hz=1e3 * clock_khz,
            memory_bytes_per_second=max(bandwidth, MIN_MEMORY_BYTES_PER_SECOND),
            max_shared_bytes=properties["sharedMemPerBlockOptin"],
        )

    def map_from_host(self, array: NDArray[Any]) -> Any:
        """Return a CuPy array in pinned host memory, whose rows are transferred when read."""
        cuda = self.cupy.cuda
        try:
            flags = cuda.runtime.hostAllocPortable | cuda.runtime.hostAllocMapped
            pinned = cuda.PinnedMemory(array.nbytes, flags)
        except RuntimeError:
            raise DeviceError(
                f"{array.nbytes / 1e9:,.1f} GB of data fits neither in cuda:{self.index} nor in "
                "pinned host memory. Use fewer rows, or the cpu device."
            ) from None
        copy = np.frombuffer(cuda.PinnedMemoryPointer(pinned, 0), array.dtype, array.size)
        copy.reshape(array.shape)[...] = array
        memory = cuda.UnownedMemory(pinned.ptr, array.nbytes, pinned, self.index)
        return self.cupy.ndarray(array.shape, array.dtype, cuda.MemoryPointer(memory, 0))


class Namespace:
    """CuPy's Array API namespace, with each function run on one GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._namespace = import_module("array_api_compat.cupy")

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._namespace, name)
        if isinstance(attribute, type) or not callable(attribute):
            return attribute
        function = self._bind_to_gpu(attribute)
        if hasattr(attribute, "at"):  # a ufunc
            function.at = self._bind_to_gpu(attribute.at)
        return function

    def _bind_to_gpu(self, function: Any) -> Any:
        def call_on_gpu(*arguments: Any, **options: Any) -> Any:
            with self._gpu.activate():
                return function(*arguments, **options)

        return call_on_gpu
