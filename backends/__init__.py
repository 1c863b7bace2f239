"""Back ends that run a pure array function, eagerly or compiled, on a CPU or a GPU.

This package is independent of neural networks.
"""

if __name__ != "ann.backends":
    raise ImportError("Import this package as ann.backends.")

from . import load_time  # noqa: F401
from .all_reduce import AllReduceSum
from .contract import Backend, DeviceError, LookaheadScan, Request, Scan, Step, uses_bfloat16
from .device_choice import JobSize, is_faster_on_gpu
from .grouped_scan import open_scan
from .interrupts import defer_interrupts
from .registry import describe_devices, open_backend, register
from .sparse import SparseMatrix
from .sparse_batches import SparseBatches
from .trees import Tree, tree_leaves, tree_map, tree_unflatten

__all__ = [
    "AllReduceSum",
    "Backend",
    "DeviceError",
    "JobSize",
    "LookaheadScan",
    "Request",
    "Scan",
    "SparseBatches",
    "SparseMatrix",
    "Step",
    "Tree",
    "defer_interrupts",
    "describe_devices",
    "is_faster_on_gpu",
    "open_backend",
    "open_scan",
    "register",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
    "uses_bfloat16",
]
