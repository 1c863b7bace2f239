"""Arrays that are read in place have no padding, so no load may pass their ends."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from ann.backends.compiler.program import ArraySpec
from ann.backends.cpu.function import RowCall, RowFunction


def copy_before_guard_page(array):
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard_page = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard_page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def multiply_in_sequence(xp, matrices, row):
    for matrix in matrices:
        row = row @ matrix
    return (row,)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no mprotect")
@pytest.mark.parametrize("block_rows", [1, 12, 96])
def test_matmul_reads_stay_within_unpadded_arrays(block_rows):
    rng = np.random.default_rng(0)
    shapes = [(3, 37), (37, 2), (2, 29), (29, 101), (101, 1)]
    matrices = [copy_before_guard_page(rng.normal(size=shape)) for shape in shapes]
    rows = copy_before_guard_page(rng.normal(size=(401, 3)))
    calls = [RowCall(multiply_in_sequence, matrices)]
    [actual] = RowFunction(calls, ArraySpec.from_array(rows), block_rows).run(rows)
    np.testing.assert_allclose(actual, np.linalg.multi_dot([rows, *matrices]))
