"""Choose the backend for a training plan, and check that the plan fits in its memory."""

import math

import numpy as np

from ann.backends import Backend, JobSize, is_faster_on_gpu, open_backend
from ann.core.optimizers import OPTIMIZERS
from ann.data.memory import get_usable_memory
from ann.inference.batch_predictor import resolve_device
from ann.training.distributed.process_group import ProcessGroup
from ann.training.distributed.setup import get_local_rank
from ann.training.memory_sampler import resolve_batch_size
from ann.training.plan import TrainingPlan
from ann.utils.arrays import is_sparse
from ann.utils.errors import InputError

MAX_GPU_MEMORY_FRACTION = 0.7  # of the free GPU memory; larger inputs are streamed
MIN_BYTES_TO_CHECK = 2**24  # reading the free memory would slow a small job


def choose_backend(plan: TrainingPlan, process_group: ProcessGroup | None = None) -> Backend:
    """Open the backend. Raise `InputError` if the network cannot fit in its free memory."""
    settings, architecture = plan.settings, plan.architecture
    process_group = process_group or ProcessGroup()
    row_count, matrix = plan.train.row_count, plan.train.get_sample().matrix
    member_count = len(plan.sweep) * settings.ensemble
    parameter_count = member_count * architecture.parameter_count
    batch_size = resolve_batch_size(row_count, settings)
    upload_count = settings.epochs if plan.train.is_streamed else 1
    active = architecture.exclude_unused_rows(plan.scaling)
    job = JobSize(
        flop_count=6 * member_count * active.parameter_count * row_count * settings.epochs,
        step_count=settings.epochs * math.ceil(row_count / batch_size),
        input_bytes=row_count * matrix.row_bytes * upload_count,
    )
    local_rank = get_local_rank(process_group)
    device = resolve_device(matrix, settings.device)
    thread_count = local_rank.get_thread_count(settings.threads)
    if device == "cuda" or (device == "auto" and is_faster_on_gpu(job, thread_count)):
        device = local_rank.assign_gpu(device)
    backend = open_backend(
        device,
        compile=settings.compile,
        threads=thread_count,
        bfloat16=settings.precision == "bfloat16",
        fallback=settings.fallback,
        job=job,
    )
    device_types = sorted(set(process_group.all_gather(backend.device.split(":")[0])))
    if len(device_types) > 1:
        raise InputError(
            f"The ranks would run on different devices: {' and '.join(device_types)}. "
            "Set device to cpu, or give each rank a working GPU."
        )

    # The state and one copy of it, the best weights, and the weights being validated.
    copy_count = 2 * (1 + OPTIMIZERS[settings.optimizer].slot_count) + 2
    dense_widths = active.widths[1:] if is_sparse(matrix.values) else active.widths
    activation_count = 3 * member_count * batch_size * sum(dense_widths)
    item_bytes = np.dtype(architecture.precision).itemsize
    required_bytes = (copy_count * parameter_count + activation_count) * item_bytes
    if required_bytes < MIN_BYTES_TO_CHECK:
        return backend
    free_bytes = backend.free_memory()
    if backend.device == "cpu":  # a cgroup or ulimit may allow less than the machine has
        free_bytes = min(free_bytes, get_usable_memory())
    if required_bytes > free_bytes:
        raise InputError(
            f"Training {parameter_count:,} parameters needs about {required_bytes / 1e9:,.1f} GB "
            f"of memory, and this process can use {free_bytes / 1e9:,.1f} GB on {backend.device}. "
            "Reduce hidden, batch_size or ensemble."
        )
    return backend


def exceeds_device_memory(plan: TrainingPlan, backend: Backend) -> bool:
    """Return whether in-memory inputs are too large for the GPU, and must be streamed."""
    if backend.device == "cpu":
        return False
    samples = [source.get_sample() for source in plan.splits.to_dict().values()]
    matrices = {id(sample.matrix): sample.matrix.values for sample in samples}
    if not all(isinstance(values, np.ndarray) for values in matrices.values()):
        return False  # sparse rows are fed batch by batch, and CuPy arrays are on the GPU already
    input_bytes = sum(values.nbytes for values in matrices.values())
    return input_bytes > MAX_GPU_MEMORY_FRACTION * backend.free_memory()
