"""Lock the output directory of a run, and write the model and metrics to it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ann.model.model import Model
from ann.model.serialization import CHECKPOINT_FILE, MODEL_FILE
from ann.utils.atomic_write import remove_partial_files, write_atomic
from ann.utils.errors import InputError

METRICS_FILE = "metrics.json"


@contextmanager
def lock_output_directory(path: str, resuming: bool = False) -> Iterator[Path]:
    """Create and lock the directory before training. If it is new and stays empty, remove it."""
    directory = Path(path).expanduser()
    if resuming and not directory.is_dir():
        raise InputError(f"Cannot resume: {directory} is not a directory. Pass the out of a run.")
    new_directories = [entry for entry in (directory, *directory.parents) if not entry.exists()]
    from filelock import FileLock, Timeout  # lazy: a run may have no output directory

    lock = FileLock(directory / ".lock", blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {directory}. Choose another out.") from None
    except OSError as error:
        raise InputError(
            f"Cannot write to {directory}: {error.strerror}. Choose another out."
        ) from None
    try:
        names = (MODEL_FILE, METRICS_FILE, CHECKPOINT_FILE)
        if not resuming and any((directory / name).exists() for name in names):
            raise InputError(f"{directory} already holds a run. Choose another out, or resume it.")
        remove_partial_files(directory)
        yield directory
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)
        for entry in new_directories:
            with suppress(OSError):  # it is not empty
                entry.rmdir()


def write_run(directory: Path, model: Model) -> None:
    try:
        model.save(directory / MODEL_FILE)
        write_atomic(directory / METRICS_FILE, json.dumps(model.metrics, indent=1).encode() + b"\n")
    except OSError as error:
        error.model = model  # type: ignore[attr-defined]
        error.add_note("The trained model is this error's `model`.")
        raise
