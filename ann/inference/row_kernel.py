"""Low-latency prediction for repeated calls on small arrays.

Validating and transferring one row takes about 100 times as long as its arithmetic. After enough
calls, a model's preprocessing, forward pass and validation are compiled into a single function.
"""

import math
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ann.backends import Tree, tree_leaves, tree_map
from ann.backends.cpu.threads import get_thread_limit
from ann.core.activations import Activation
from ann.core.arrays import Array, Namespace
from ann.core.lookup import MixedFeatures
from ann.core.losses import Loss
from ann.core.network import Layer, forward
from ann.core.scaling import Scaling
from ann.core.step import Architecture, add_trend, transform_inputs
from ann.inference.batch_predictor import get_max_logit_rows
from ann.inference.forward import ForwardSpec, average_members
from ann.preprocessing.input_scale import InputScale

CALLS_BEFORE_COMPILING = 30
# Up to 2 rows run one at a time, and up to 48 in one block. More rows amortize packing the weights.
MAX_UNBLOCKED_ROWS, SMALL_BLOCK_ROWS, LARGE_BLOCK_ROWS = 2, 48, 96
# Above these, the batch path amortizes its setup, and may choose a GPU.
MAX_ROWS, MAX_MULTIPLY_ADDS = 2**15, 2 * 10**10
ROW_DTYPES = frozenset(map(np.dtype, ("float32", "float64", "uint8")))

type Kernel = Callable[[NDArray[Any]], list[NDArray[Any]] | None]


@dataclass(frozen=True)
class _Preprocess:
    architecture: Architecture
    input_scale: InputScale

    def __call__(self, xp: Namespace, scaling: Scaling, x: Array) -> tuple[Tree, list[Array]]:
        """Return the features, and terms to add to the logits."""
        scale, offsets = self.input_scale, []
        x = scale.rescale(xp, x, scaling.centre.dtype)
        if scaling.trend:
            offsets.append(add_trend(xp, 0.0, x, scaling))
        if scale.value_range:
            nan = xp.asarray(math.nan, dtype=getattr(xp, self.architecture.precision))
            offsets.append(xp.where(scale.detect_out_of_range_rows(xp, x), nan, 0.0))
        features = transform_inputs(xp, self.architecture, x, scaling)
        if isinstance(features, MixedFeatures):
            features = features.dense, features.sparse
        return features, offsets


@dataclass(frozen=True)
class _Forward:
    activations: tuple[Activation, ...]
    precision: str

    def __call__(self, xp: Namespace, layers: list[Layer], preprocessed: Tree) -> Array:
        x, dtype = preprocessed[0], getattr(xp, self.precision)
        if isinstance(x, tuple):
            x = MixedFeatures(xp, *x)
        elif x.shape[0] > 1:  # for one row, narrowing the weights costs more than it saves
            layers = tree_map(lambda array: xp.astype(array, dtype), layers)
        return xp.astype(forward(xp, layers, self.activations, x).z[-1], dtype)


@dataclass(frozen=True)
class _Postprocess:
    loss: Loss | None  # None omits the outputs

    def __call__(self, xp: Namespace, _: Tree, preprocessed: Tree, *by_member: Array) -> Tree:
        logits = sum(preprocessed[1], average_members(list(by_member)))
        return logits, self.loss.output(xp, logits) if self.loss else ()


def _compile_kernel(
    model: Any, dtype: np.dtype[Any], block_rows: int, needs_outputs: bool
) -> Kernel | None:
    """Members of equal shape share their code. The kernel returns None for invalid rows."""
    # lazy: these import llvmlite
    from ann.backends.compiler.program import ArraySpec
    from ann.backends.cpu.function import RowCall, RowFunction

    spec: ForwardSpec = model._get_kernel_spec(dtype)
    architecture, members, scaling, input_scale = spec
    if not all(map(is_readable_in_place, tree_leaves(members))):
        return None
    multiply_adds = architecture.exclude_unused_rows(scaling).parameter_count * len(members)
    max_rows = min(MAX_MULTIPLY_ADDS // multiply_adds, get_max_logit_rows(architecture), MAX_ROWS)
    forward_pass = _Forward(architecture.activations, architecture.precision)
    postprocess = _Postprocess(architecture.loss if needs_outputs else None)
    calls = [
        RowCall(_Preprocess(architecture, input_scale), spec.cast_scaling(dtype)),
        *(RowCall(forward_pass, layers, (0,)) for layers in members),
        RowCall(postprocess, (), tuple(range(1 + len(members)))),
    ]
    max_threads = get_thread_limit(model._get_thread_option()) if block_rows > 1 else 1
    max_input = ArraySpec((max_rows, len(scaling.centre)), dtype)
    return RowFunction(calls, max_input, block_rows, max_threads).run


@dataclass
class _KernelCache:
    dependencies: list[Any]  # referenced here, so that their ids are not reused
    ids: list[int]
    # Both are keyed by (dtype, block size, needs_outputs).
    call_counts: Counter[Any] = field(default_factory=Counter)
    kernels: dict[Any, Kernel] = field(default_factory=dict)


# Stored outside the models, so that they can be copied and pickled.
_caches: WeakKeyDictionary[Any, _KernelCache] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):  # a child may inherit a lock that another thread held
    os.register_at_fork(after_in_child=_caches.clear)


def try_row_kernel(
    model: Any, dependencies: list[Any], x: Any, needs_outputs: bool
) -> list[NDArray[Any]] | None:
    """Return `[logits]` and any outputs from the row kernel, or None if `x` is not eligible.

    The caller then uses the batch path, which validates `x`. `dependencies` are the objects that
    `model._get_kernel_spec` reads: replacing one invalidates the compiled kernels.
    """
    if type(x) is not np.ndarray or x.ndim != 2:
        return None
    cache, ids = _caches.get(model), [*map(id, dependencies)]
    if cache is None or cache.ids != ids:
        cache = _caches[model] = _KernelCache(dependencies, ids)
    row_count = len(x)
    block_rows = SMALL_BLOCK_ROWS if row_count <= SMALL_BLOCK_ROWS else LARGE_BLOCK_ROWS
    key = (x.dtype, 1 if row_count <= MAX_UNBLOCKED_ROWS else block_rows, needs_outputs)
    if kernel := cache.kernels.get(key):
        return kernel(x)
    cache.call_counts[key] += x.dtype in ROW_DTYPES and row_count <= MAX_ROWS
    if cache.call_counts[key] > CALLS_BEFORE_COMPILING and (kernel := _compile_kernel(model, *key)):
        cache.kernels[key] = kernel
        return kernel(x)
    return None


def is_readable_in_place(array: Any) -> bool:
    is_supported = isinstance(array, np.ndarray) and array.dtype in ROW_DTYPES
    return is_supported and array.flags.c_contiguous and array.flags.aligned
