"""Load the data arguments of `ann.train`, which are arrays, Datasets or paths."""

import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ann.config.validators import make_list_parser, parse_count
from ann.data import memory
from ann.data.dataset import Dataset, Samples, take_rows
from ann.data.disk_array import as_disk_array
from ann.data.disk_samples import (
    DiskTableSamples,
    concatenate_samples,
    make_samples,
    sample_spaced_indices,
)
from ann.data.schema import InputSchema
from ann.model.model import Model
from ann.readers.load import load_data
from ann.readers.options import STRING_OPTIONS
from ann.training.distributed.process_group import ProcessGroup
from ann.training.resume import RunStart
from ann.training.sources.base import DataSplits
from ann.utils.arrays import to_numpy, wrap_strings
from ann.utils.errors import InputError


@dataclass(frozen=True)
class DataLoaderSpec:
    """A path bound to its read options."""

    read: Callable[..., Dataset]  # takes `expected`


@dataclass(frozen=True)
class LoadedData:
    data: Dataset
    validation: Samples | None
    origins: dict[str, Any]  # by argument name: how to read it again, or None for arrays

    @property
    def splits(self) -> dict[str, Samples]:
        return DataSplits(self.data.train, self.validation, self.data.test).to_dict()

    @property
    def streamed(self) -> list[str]:
        return [name for name, samples in self.splits.items() if samples.on_disk]


def is_data(value: Any) -> bool:
    has_rows = bool(getattr(value, "shape", ()))
    return has_rows or isinstance(value, tuple | list | Dataset) or _is_file(value)


def _is_file(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | DataLoaderSpec)


def wrap_paths(sources: dict[str, Any], read_options: dict[str, Any]) -> dict[str, Any]:
    """Replace each path in `sources` with a loader that passes `read_options` to `load_data`."""
    options = {name: value for name, value in read_options.items() if value is not None}
    loaders = {
        name: DataLoaderSpec(partial(load_data, source, **options))
        for name, source in sources.items()
        if isinstance(source, str | os.PathLike)
    }
    if "target" in options and (frames := _split_frames(sources, options["target"])):
        sources = sources | frames
        options = {name: value for name, value in options.items() if name != "target"}
    file_options = [name for name in options if name not in STRING_OPTIONS]
    if file_options and not loaders:
        raise InputError(
            f"{file_options[0]} is an option for reading files, but no path was passed. "
            "Pass the targets of arrays as y."
        )
    return sources | loaders


def _split_frames(sources: dict[str, Any], target: Any) -> dict[str, Dataset]:
    if not (names := [name for name, source in sources.items() if hasattr(source, "columns")]):
        return {}
    from ann.readers.tables.labelled_frame import split_frame  # imports pandas

    return {name: Dataset(split_frame(sources[name], target)) for name in names}


def load_datasets(
    sources: dict[str, Any],
    y: Any,
    image_shape: tuple[int, ...] | None,
    model: Model | None,
    previous_origins: dict[str, Any],
) -> LoadedData:
    """Load the `sources` x, test_data and validation. Files must match the schema of `model`.

    A source that is None is read again from its entry in `previous_origins`, if it has one.
    """
    # The rows must not depend on the weights, or a resumed run would find them changed.
    expected = replace(model.expected, classify=None) if model else None

    def load_source(name: str, expected: InputSchema | None) -> Dataset:
        source = sources[name]
        if source is None and not previous_origins.get(name):
            if previous_origins:
                raise InputError(f"{name} is missing. The run used arrays, so pass them again.")
            raise InputError(f"{name} is missing. Pass the training data.")
        if (origin := previous_origins.get(name)) and not origin["matched"]:
            expected = None  # as in the original run
        if source is None:
            return load_data(**previous_origins[name]["arguments"], expected=expected)
        if isinstance(source, DataLoaderSpec):
            return source.read(expected=expected)
        if isinstance(source, Dataset):
            return source
        if name != "x" and not (isinstance(source, tuple | list) and len(source) == 2):
            raise InputError(f"{name} must be (x, y), a Dataset or a path.")
        inputs, targets = (source, y) if name == "x" else source
        return Dataset(make_samples(wrap_strings(inputs), targets))

    if y is not None and isinstance(sources["x"], Dataset | DataLoaderSpec):
        raise InputError(
            "Pass y only with arrays, and without target: this data has its own targets."
        )
    data = load_source("x", expected)
    if image_shape is not None:
        data = replace(data, image_shape=_parse_image_shape(image_shape))
    held_out: dict[str, Dataset] = {}
    for name in ("test_data", "validation"):
        if sources[name] is not None or name in previous_origins:
            is_file = sources[name] is None or _is_file(sources[name])
            held_out[name] = load_source(name, expected or (data.expected if is_file else None))
    origins = {name: dataset.origin for name, dataset in {"x": data, **held_out}.items()}
    if "test_data" in held_out:
        data = replace(data, test=held_out["test_data"].evaluation_samples)
    validation = held_out["validation"].evaluation_samples if "validation" in held_out else None
    return LoadedData(data, validation, origins)


def resolve_source_validation(loaded: LoadedData, run_start: RunStart) -> LoadedData:
    """Validate on `Dataset.validation`, or else append it to the training rows."""
    data = loaded.data
    if not data.validation:
        return loaded
    if _uses_source_validation(run_start, len(data.train.x) + len(data.validation.x)):
        return replace(loaded, validation=data.validation)
    train = concatenate_samples([data.train, data.validation])
    return replace(loaded, data=replace(data, train=train, validation=None))


def _uses_source_validation(run_start: RunStart, combined_row_count: int) -> bool:
    record, model = run_start.split_record, run_start.model
    if run_start.checkpoint:
        return bool(record and record.has_source_validation)
    if "validation" in run_start.options:  # validation data sets it to 0
        return False
    if not (model and record) or record.has_source_validation:
        return True
    # A start model that trained on the combined rows keeps its split.
    is_subset = model.settings.limit or model.settings.classes
    return not (is_subset or record.row_count in (None, combined_row_count))


def _parse_image_shape(image_shape: Any) -> tuple[int, ...]:
    with suppress(ValueError):
        shape: tuple[int, ...] = make_list_parser(parse_count)(image_shape)
        if len(shape) in (2, 3):
            return shape
    raise InputError(
        f"image_shape must be (height, width) or (height, width, channels), not {image_shape!r}."
    )


def sync_streamed_splits(loaded: LoadedData, process_group: ProcessGroup) -> LoadedData:
    """Stream a split on all ranks if any rank streams it."""
    streamed_by_rank = process_group.all_gather(loaded.streamed)
    if all(names == loaded.streamed for names in streamed_by_rank):
        return loaded
    loaded = set_streamed_splits(loaded, {name for names in streamed_by_rank for name in names})
    table = loaded.data.train
    if isinstance(table, DiskTableSamples):  # each rank has its own sample of it
        table = replace(table, cached_sample=process_group.broadcast(table.cached_sample))
    return replace(loaded, data=replace(loaded.data, train=table))


def set_streamed_splits(loaded: LoadedData, streamed: Collection[str]) -> LoadedData:
    splits = {
        name: _to_streamed(samples) if name in streamed else _to_in_memory(samples)
        for name, samples in loaded.splits.items()
    }
    data = replace(loaded.data, train=splits["training"], test=splits.get("test"))
    return replace(loaded, data=data, validation=splits.get("validation"))


def _to_in_memory(samples: Samples) -> Samples:
    return Samples(samples.load_all("x"), samples.load_all("y"))


def _to_streamed(samples: Samples) -> Samples:
    if samples.on_disk:
        return samples
    y: Any = None if samples.y is None else np.asarray(to_numpy(samples.y))
    if not hasattr(samples.x, "columns"):
        return make_samples(as_disk_array(samples.x), y)
    table, row_bytes = Samples(samples.x, y), 8 * samples.x.shape[1]
    row_count, chunk_rows = len(table.x), memory.get_chunk_row_count(row_bytes)

    def iter_chunks() -> Iterator[Samples]:
        for start in range(0, row_count, chunk_rows):
            yield take_rows(table, np.arange(start, min(start + chunk_rows, row_count)))

    sample = take_rows(
        table, sample_spaced_indices(row_count, memory.get_sample_row_count(row_bytes))
    )
    return DiskTableSamples.from_chunks(iter_chunks, row_count, sample, table.count_targets())
