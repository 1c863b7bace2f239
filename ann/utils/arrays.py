"""Helpers for NumPy, CuPy and SciPy sparse arrays."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from array_api_compat import is_cupy_array
from numpy.typing import NDArray

FLOAT32_MAX = float(np.finfo(np.float32).max)


def to_numpy(array: Any) -> Any:
    """Copy a CuPy array to the host. Return any other value unchanged."""
    return array.get() if is_cupy_array(array) else array


def fill_masked(array: Any) -> Any:
    """Replace the masked elements of a masked array with NaN. Return any other value unchanged."""
    if not hasattr(type(array), "filled"):  # avoids importing numpy.ma
        return array
    if not array.mask.any():
        return array.data
    dtype = np.result_type(array.dtype, np.float32) if array.dtype.kind in "biuf" else object
    return array.astype(dtype).filled(np.nan)


def wrap_strings(x: Any) -> Any:
    """Return a vector of strings as a one-column DataFrame. Return any other value unchanged."""
    kind = getattr(getattr(x, "dtype", None), "kind", None)
    is_vector = isinstance(x, list) or kind in ("O", "U", "T")
    if not (is_vector and getattr(x, "ndim", 1) == 1 and any(isinstance(cell, str) for cell in x)):
        return x
    import pandas as pd

    column = pd.Series(x)
    return column.to_frame("text" if column.name is None else column.name)


def sample_indices(row_count: int, max_rows: int) -> NDArray[np.intp]:
    """Return a sorted, deterministic random sample of `range(row_count)`."""
    return np.sort(
        np.random.default_rng(0).choice(row_count, min(row_count, max_rows), replace=False)
    )


def are_integers(values: NDArray[Any]) -> bool:
    return bool(np.all((values == np.round(values)) & (np.abs(values) < 2.0**53)))


def is_sparse(x: Any) -> bool:
    return hasattr(x, "tocsr")  # avoids importing SciPy


def use_array_device(x: Any) -> AbstractContextManager[Any]:
    """Return a context that makes the GPU holding `x` current, since CuPy computes there."""
    return x.device if is_cupy_array(x) else nullcontext()


def concatenate_chunks(chunks: list[NDArray[Any]]) -> NDArray[Any]:
    return np.concatenate(chunks) if len(chunks) > 1 else chunks[0]


def are_one_hot_rows(rows: NDArray[Any], off_values: tuple[int, ...] = (0,)) -> bool:
    """Return whether each row of a matrix has exactly one 1, and `off_values` elsewhere."""
    if rows.dtype.kind not in "biuf" or not np.all((rows == 1).sum(axis=1) == 1):
        return False
    return bool(np.isin(rows, (1, *off_values)).all())
