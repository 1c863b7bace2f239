"""The CPU to compile for, and its register tile."""

from dataclasses import dataclass, replace
from functools import cache

import llvmlite.binding as llvm

TILE_ROWS = 6
BLOCK_ROWS = 44 * TILE_ROWS  # the maximum row count of one call of a stage
BLOCK_VECTORS = 12  # the maximum width of a matmul's column block, and of a tile of one row
ARM_BFLOAT16_CPUS = {f"neoverse-{core}" for core in ("v1", "v2", "v3", "n2", "n3")}


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    register_count: int
    bfloat16: bool = False  # whether large float32 matmuls round their operands to bfloat16

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def tile_vectors(self) -> int:
        """The tile's width in vectors. Accumulators use three quarters of the registers."""
        return self.register_count * 3 // 4 // TILE_ROWS

    @property
    def has_fast_gather(self) -> bool:
        """Before AVX-512, loading lane by lane is as fast or faster."""
        return self.vector_bytes == 64

    @property
    def has_bfloat16(self) -> bool:
        """Whether it has a bfloat16 dot product instruction that is faster than float32.

        Intel's is slower than float32, so on x86 this also requires SSE4a, which only AMD has.
        """
        features = set(self.features.split(","))
        if self.is_arm:
            return self.cpu in ARM_BFLOAT16_CPUS and "-bf16" not in features
        return {"+avx512bf16", "+sse4a"} <= features

    def describe(self) -> str:
        return f"{self.cpu}, {8 * self.vector_bytes}-bit vectors" + ", bfloat16" * self.bfloat16


@cache
def detect_host_target(bfloat16: bool = False) -> CpuTarget:
    """Return this CPU's target. `bfloat16` takes effect only if `has_bfloat16` is true."""
    features = llvm.get_host_cpu_features()
    triple = llvm.get_process_triple()
    vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    register_count = 16 if triple.startswith("x86_64") and vector_bytes < 64 else 32
    cpu = llvm.get_host_cpu_name()
    host = CpuTarget(triple, cpu, features.flatten(), vector_bytes, register_count)
    return replace(host, bfloat16=bfloat16 and host.has_bfloat16)
