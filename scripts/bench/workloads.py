"""The benchmark workloads. All use softmax cross-entropy and reshuffle on each epoch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

ROW_COUNT = 60_000
MOMENTUM, BETA2, EPSILON = 0.9, 0.999, 1e-8
LBFGS_ITERATIONS = 20  # per fit, which is timed as one epoch

# Limits on a random workload's epoch. The per-step and per-weight terms are a peer's overhead.
MAX_EPOCH_FLOPS, MAX_INPUT_ELEMENTS = 2e11, 5e7
FLOPS_PER_STEP, FLOPS_PER_UPDATE = 2e7, 200


@dataclass(frozen=True)
class Workload:
    name: str
    widths: tuple[int, ...]
    activation: str  # sigmoid, tanh or relu
    optimizer: str  # sgd, momentum, adam or lbfgs
    batch_size: int
    density: float | None = None  # of random inputs; None means MNIST
    row_count: int = ROW_COUNT
    precision: str = "float32"  # with bfloat16, the usual peers stay in float32
    dropout: float = 0.0
    member_count: int = 1
    is_sparse: bool = False  # given as a SciPy matrix
    is_partial: bool = False  # each batch is a call of `partial_fit`

    @property
    def learning_rate(self) -> float:
        return {"sgd": 0.1, "momentum": 0.02}.get(self.optimizer, 0.001)

    @property
    def dtype(self) -> str:
        return self.precision.replace("bfloat16", "float32")

    @property
    def needs_estimator(self) -> bool:
        return self.is_partial or self.optimizer == "lbfgs"

    @property
    def is_comparable_to_peak(self) -> bool:
        """Whether `flop_count` is comparable to the float32 matmul peak."""
        return not (self.is_sparse or self.optimizer == "lbfgs" or self.precision == "float64")

    @property
    def weight_counts(self) -> list[int]:
        return [fan_in * fan_out for fan_in, fan_out in pairwise(self.widths)]

    @property
    def flop_count(self) -> float:
        """The FLOPs of an epoch's dense matmuls. The first layer has no input gradient."""
        counts = self.weight_counts
        return 2.0 * self.member_count * self.row_count * (3 * sum(counts) - counts[0])

    def limit_rows(self, max_rows: int | None) -> "Workload":
        row_count = min(self.row_count, max_rows or self.row_count)
        return replace(self, row_count=row_count, batch_size=min(self.batch_size, row_count))

    def __str__(self) -> str:
        data = (
            "MNIST" if self.density is None else f"random inputs, {100 * self.density:g}% nonzero"
        )
        parts = ["-".join(map(str, self.widths)), self.activation, self.optimizer]
        parts += [f"batch {self.batch_size:,}", f"{self.row_count:,} rows of {data}"]
        options = {
            self.precision: self.precision != "float32",
            f"dropout {self.dropout}": self.dropout,
            f"{self.member_count} members (JAX: vmap; other peers: one, scaled)": self.member_count
            > 1,
            "one call per batch": self.is_partial,
            f"{LBFGS_ITERATIONS} iterations per epoch": self.optimizer == "lbfgs",
        }
        return ", ".join(parts + [text for text, is_set in options.items() if is_set])


def _index_by_name(*workloads: Workload) -> dict[str, Workload]:
    return {workload.name: workload for workload in workloads}


WORKLOADS = _index_by_name(
    Workload("classic", (784, 40, 10), "sigmoid", "sgd", 20),
    SMALL := Workload("small", (784, 50, 50, 10), "relu", "momentum", 200),
    TYPICAL := Workload("typical", (784, 256, 128, 10), "relu", "adam", 128),
    Workload("wide", (784, 1024, 1024, 10), "relu", "adam", 512),
    TABLE := Workload("table", (16, 64, 64, 2), "relu", "adam", 32, density=1.0),
)
GPU_WORKLOADS = WORKLOADS | _index_by_name(
    Workload("large-batch", (64, 128, 128, 128, 10), "relu", "adam", 4096, density=1.0),
    Workload("huge", (784, 4096, 4096, 10), "relu", "adam", 2048),
    replace(TABLE, name="members", member_count=32),
)
FEATURES = _index_by_name(
    replace(TYPICAL, name="dropout", dropout=0.2),
    replace(TYPICAL, name="float64", precision="float64"),
    Workload("classes", (64, 256, 1000), "relu", "adam", 128, density=1.0),
    Workload("dense", (1000, 1500, 700, 20), "tanh", "adam", 400, 1.0, row_count=8000),
    Workload("small-batch", (900, 1200, 600, 10), "relu", "adam", 24, 1.0, row_count=4800),
    Workload("tiny", (8, 12, 3), "relu", "adam", 2000, density=1.0),
    replace(TYPICAL, name="half-dense", density=0.5),
    replace(TYPICAL, name="full-batch", batch_size=ROW_COUNT),
    replace(TABLE, name="batch-1", batch_size=1, row_count=10_000),
    replace(TABLE, name="ensemble", member_count=8),
    replace(SMALL, name="partial-fit", is_partial=True),
    replace(SMALL, name="lbfgs", optimizer="lbfgs", batch_size=10_000, row_count=10_000),
)
SPARSE = Workload("sparse", (100_000, 64, 2), "relu", "adam", 200, 0.001, 20_000, is_sparse=True)


@dataclass(frozen=True)
class Job:
    """A contender's inputs. It calls `on_epoch_end` once each epoch's computation is complete."""

    workload: Workload
    x: Any  # an array, or a sparse matrix
    y: NDArray[np.int64]
    epoch_count: int
    device: str
    on_epoch_end: Callable[..., None]  # may receive the current Predict function


# A contender trains, and returns a function from rows to their predicted classes.
type Predict = Callable[[NDArray[np.float32]], Any]


def make_random_workloads(count: int, seed: int) -> list[Workload]:
    rng = np.random.default_rng(seed)

    def sample_size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def sample_workload(index: int) -> Workload:
        widths = [sample_size(3, 4096) for _ in range(1 + sample_size(1, 4))]
        workload = Workload(
            name=f"random{index}",
            widths=(*widths, sample_size(3, 100)),
            activation=str(rng.choice(["sigmoid", "tanh", "relu", "relu"])),
            optimizer=str(rng.choice(["sgd", "momentum", "adam", "adam"])),
            batch_size=ROW_COUNT if rng.random() < 0.15 else sample_size(1, 4096),
            density=float(rng.choice([1.0, 1.0, 0.5, 0.1])),
        )
        step_flops = FLOPS_PER_STEP + FLOPS_PER_UPDATE * sum(workload.weight_counts)
        row_flops = workload.flop_count / workload.row_count + step_flops / workload.batch_size
        max_rows = min(MAX_EPOCH_FLOPS / row_flops, MAX_INPUT_ELEMENTS / max(workload.widths))
        return workload.limit_rows(math.ceil(max_rows))

    return [sample_workload(index) for index in range(count)]


def init_parameters(workload: Workload) -> list[NDArray[Any]]:
    """Return alternating weights and biases, for the peers that have no initializer."""
    rng = np.random.default_rng(0)
    arrays = []
    for fan_in, fan_out in pairwise(workload.widths):
        bound = np.sqrt(6 / (fan_in + fan_out))
        arrays += [rng.uniform(-bound, bound, (fan_in, fan_out)), np.zeros(fan_out)]
    return [array.astype(workload.dtype) for array in arrays]
