"""The model file: safetensors, with everything but the arrays as JSON in one more tensor."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ann.core.embedding import Embedding, add_lookup
from ann.core.moments import make_moment_grid
from ann.core.network import Layer
from ann.core.periodic import Periodic
from ann.core.scaling import Scaling
from ann.core.target_statistics import TargetStatistics
from ann.core.trend import Trend
from ann.inference.model import InferenceModel
from ann.model.stored_formulas import Formulas, decode_settings, encode_settings
from ann.model.summary_arrays import decode_summaries, encode_summaries
from ann.preprocessing.inputs import InputEncoder
from ann.preprocessing.lookup import check_lookup
from ann.preprocessing.periodic import check_periodic
from ann.preprocessing.target_statistics import check_statistics
from ann.preprocessing.targets import LabelEncoder, count_outputs, load_target_encoder
from ann.utils.atomic_write import write_atomic
from ann.utils.errors import FormulaError, InputError

FORMAT = "ann-model"
VERSION = 5  # versions 1 and 2 have no checksum, and keep the JSON in the safetensors header
READABLE_VERSIONS = [str(version) for version in range(1, VERSION + 1)]
METADATA_TENSOR = "metadata"  # UTF-8 JSON; safetensors limits its header to 100 MB
MODEL_FILE = "model.safetensors"
CHECKPOINT_FILE = "checkpoint.safetensors"
# In the order of the fields of `Periodic` and `TargetStatistics`.
PERIODIC_KEYS = ("periodic.low", "periodic.grid_factor", "periodic.ranks", "periodic.amplitude")
STATISTICS_KEYS = (
    *("statistics.scale", "statistics.offset", "statistics.max_code"),
    *("statistics.first_column", "statistics.second_column", "statistics.stride"),
    *("statistics.slot_count", "statistics.first_slot", "statistics.table"),
    "statistics.row_count",
)


def encode_model(model: InferenceModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the metadata and the arrays. Keys are literals, so a field can be renamed freely."""
    scaling = model.scaling
    arrays = {"scaling.centre": scaling.centre, "scaling.factor": scaling.factor}
    if embedding := scaling.embedding:
        arrays |= {
            "embedding.holds_codes": embedding.holds_codes,
            "embedding.column": embedding.column,
            "embedding.low": embedding.low,
            "embedding.high": embedding.high,
            "embedding.steepness": embedding.steepness,
        }
        if lookup := embedding.lookup:
            arrays |= {
                "lookup.column": lookup.column,
                "lookup.first_code": lookup.first_code,
                "lookup.first_row": lookup.first_row,
                "lookup.row_count": lookup.row_count,
                "lookup.scale": lookup.scale,
            }
    if trend := scaling.trend:
        arrays |= {"trend.low": trend.low, "trend.high": trend.high, "trend.slopes": trend.slopes}
    if scaling.periodic:
        arrays |= zip(PERIODIC_KEYS, scaling.periodic, strict=True)
    if scaling.statistics:
        arrays |= zip(STATISTICS_KEYS, scaling.statistics, strict=True)
    for member_index, layers in enumerate(model.members):
        for layer_index, layer in enumerate(layers):
            prefix = f"member{member_index}.layer{layer_index}"
            arrays |= {f"{prefix}.weights": layer.weights, f"{prefix}.biases": layer.biases}
    metadata = {
        "settings": encode_settings(model.settings),
        "inputs": model.input_encoder.to_json(),
        "targets": model.target_encoder.to_json(),
        "members": len(model.members),
        "metrics": model.metrics,
    }
    return metadata, arrays | encode_summaries(model)


def decode_model(
    metadata: dict[str, Any], arrays: dict[str, Any], formulas: Formulas
) -> InferenceModel:
    """Invert `encode_model`."""
    target_encoder = load_target_encoder(metadata["targets"])
    settings = decode_settings(metadata["settings"], target_encoder, formulas)
    variants = settings.get_member_settings()
    members = [
        [
            Layer(
                weights=arrays[f"member{member_index}.layer{layer_index}.weights"],
                biases=arrays[f"member{member_index}.layer{layer_index}.biases"],
            )
            for layer_index in range(len(variants[member_index % len(variants)].hidden) + 1)
        ]
        for member_index in range(metadata["members"])
    ]
    scaling = Scaling(centre=arrays["scaling.centre"], factor=arrays["scaling.factor"])
    if "embedding.column" in arrays:
        embedding = Embedding(
            holds_codes=arrays["embedding.holds_codes"],
            column=arrays["embedding.column"],
            low=arrays["embedding.low"],
            high=arrays["embedding.high"],
            steepness=arrays["embedding.steepness"],
        )
        if "lookup.column" in arrays:
            names = ("column", "first_code", "first_row", "row_count", "scale")
            embedding = add_lookup(embedding, *(arrays[f"lookup.{name}"] for name in names))
        scaling = scaling._replace(embedding=embedding)
    if "trend.slopes" in arrays:
        trend = Trend(arrays["trend.low"], arrays["trend.high"], arrays["trend.slopes"])
        scaling = scaling._replace(trend=trend)
    if PERIODIC_KEYS[0] in arrays:
        scaling = scaling._replace(periodic=Periodic(*(arrays[key] for key in PERIODIC_KEYS)))
    if STATISTICS_KEYS[0] in arrays:
        statistics = TargetStatistics(*(arrays[key] for key in STATISTICS_KEYS))
        scaling = scaling._replace(statistics=statistics)
    input_encoder = InputEncoder.from_json(metadata["inputs"])
    if side := settings.moment_grid:
        grid = make_moment_grid(np, input_encoder.image_shape or (), side, settings.dtype)
        scaling = scaling._replace(grid=grid)
    return InferenceModel(
        settings=settings,
        input_encoder=input_encoder,
        scaling=scaling,
        members=members,
        target_encoder=target_encoder,
        metrics=metadata["metrics"],
        **decode_summaries(arrays),
    )


def write_model(
    model: InferenceModel,
    path: str | os.PathLike[str],
    extra_arrays: dict[str, Any] | None = None,
    extra_metadata: dict[str, Any] | None = None,
) -> None:
    metadata, arrays = encode_model(model)
    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise InputError("The model has weights that are not finite, so it was not saved.")
    metadata["settings"]["out"] = None  # the path could reveal a user name
    json_bytes = json.dumps(metadata | (extra_metadata or {})).encode()
    arrays |= (extra_arrays or {}) | {METADATA_TENSOR: np.frombuffer(json_bytes, np.uint8)}
    # safetensors writes an array's buffer and ignores its strides.
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    header = {"format": FORMAT, "format_version": str(VERSION), "crc32": compute_checksum(arrays)}
    write_atomic(Path(path), safetensors.numpy.save(arrays, header))


def compute_checksum(arrays: dict[str, Any]) -> str:
    """Return the CRC-32 of the name, dtype, shape and bytes of each contiguous array, in hex."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        description = json.dumps([name, array.dtype.name, array.shape]).encode()
        checksum = zlib.crc32(array, zlib.crc32(description, checksum))
    return f"{checksum:08x}"


def read_model_file(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the metadata and the arrays of a model or checkpoint of any readable version."""
    try:
        with safe_open(file, "numpy") as reader:
            header = reader.metadata() or {}
            _check_format(file, header)
            names = reader.keys()
            arrays = {name: reader.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise InputError(f"{file} is not a model file, or is truncated ({error}).") from None
    if int(header["format_version"]) < 3:
        with wrap_corruption_errors(file):
            return {
                key: json.loads(text) for key, text in header.items() if key != "format"
            }, arrays
    if (checksum := compute_checksum(arrays)) != header.get("crc32"):
        raise InputError(
            f"{file} is corrupt: checksum mismatch (stored {header.get('crc32')}, computed "
            f"{checksum}). Restore it from another copy, or train again."
        )
    with wrap_corruption_errors(file):
        return json.loads(arrays.pop(METADATA_TENSOR).tobytes()), arrays


@contextmanager
def wrap_corruption_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except FormulaError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is corrupt ({type(error).__name__}: {error}).") from None


def _check_format(file: Path, header: dict[str, str]) -> None:
    if header.get("format") != FORMAT:
        raise InputError(f"{file} is a safetensors file, but not a model that ann saved.")
    if (version := header.get("format_version")) not in READABLE_VERSIONS:
        raise InputError(
            f"{file} has format version {version}, and this ann reads up to {VERSION}. "
            "Upgrade ann to open a newer file."
        )


def assemble_model(
    metadata: dict[str, Any], arrays: dict[str, Any], formulas: Formulas
) -> InferenceModel:
    """Decode and validate the result of `read_model_file`."""
    model = decode_model(metadata, arrays, formulas)
    _check_arrays(model)
    return model


def _check_arrays(model: InferenceModel) -> None:
    widths, dtype = model.architecture.widths, model.settings.dtype
    centre, factor, embedding, trend, statistics, periodic, grid = model.scaling
    column_count = input_count = model.input_encoder.feature_count
    expected_shapes: list[tuple[int, ...]] = [(column_count,)] * 2
    if embedding:
        input_count = len(embedding.column)
        expected_shapes += [(column_count,)] + [(input_count,)] * 4
        if not np.isin(embedding.column, np.arange(column_count, dtype=np.int32)).all():
            raise ValueError(f"embedding.column has an index outside range({column_count})")
        if embedding.lookup:
            check_lookup(embedding)
    if grid:
        input_count = len(grid.rows)
    if trend:
        expected_shapes += [(column_count,)] * 2 + [(column_count, widths[-1])]
    if periodic:
        check_periodic(periodic, embedding)
    if statistics:
        check_statistics(statistics, column_count)
    min_outputs = 2 if isinstance(model.target_encoder, LabelEncoder) else 1
    if (
        [array.shape for array in (centre, factor, *embedding[:5], *trend)] != expected_shapes
        or input_count != widths[0]
        or count_outputs(model.target_encoder) != max(widths[-1], min_outputs)
    ):
        raise ValueError("the layer shapes do not match the inputs and targets")
    for layers, member in zip(model.members, cycle(model.settings.get_member_settings())):
        shapes = pairwise((widths[0], *member.hidden, widths[-1]))
        for index, (layer, shape) in enumerate(zip(layers, shapes, strict=True)):
            actual = [(array.shape, array.dtype.name) for array in layer]
            expected = [(shape, dtype), (shape[1:], dtype)]
            if actual != expected:
                raise ValueError(f"layer {index} has {actual}, expected {expected}")
