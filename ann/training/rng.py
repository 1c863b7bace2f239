"""Host random number generators. Each purpose has its own stream, independent of call order."""

from enum import IntEnum
from typing import Any

import numpy as np

from ann.utils.errors import InputError


class RandomStream(IntEnum):
    TEST = 0
    VALIDATION = 1
    EPOCH = 2
    BLOCKS = 3
    TARGET_ENCODING = 4
    SYNTHETIC_DIGITS = 5


def make_rng(seed: int, stream: RandomStream, *indices: int) -> np.random.Generator:
    return np.random.default_rng([seed, stream, *indices])


def resolve_seed(seed: Any, random_state: Any) -> Any:
    """Return the option `seed`, which scikit-learn's `random_state` may set instead."""
    if random_state is None:
        return seed
    if isinstance(random_state, np.random.RandomState):
        random_state = int(random_state.randint(2**31 - 1))
    if not (isinstance(random_state, int | np.integer) and 0 <= int(random_state) < 2**32):
        raise InputError(
            "random_state must be an integer from 0 to 2**32 - 1 or a numpy.random.RandomState, "
            f"not {random_state!r}."
        )
    if seed is not None and not np.array_equal(seed, random_state):
        raise InputError(f"seed={seed!r} conflicts with random_state={random_state}. Omit seed.")
    return int(random_state)
