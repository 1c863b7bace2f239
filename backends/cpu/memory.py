"""Memory for compiled code, and copying between NumPy arrays and its layouts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..compiler.graph import DType, Role
from .jit import Executable
from .layout import ALIGNMENT, allocate_aligned, get_overread_size
from .rounding import round_up

COMMON_ROLES = (Role.SHARED, Role.LITERAL)  # all members read one copy
MIN_ROW_COPY_SIZE = 4096  # elements, which amortize making the views


class Arena:
    """One allocation for `copy_count` copies of each buffer that has one of `roles`.

    Each of `member_count` members has its own part, and `addresses` are those of the first.
    """

    def __init__(
        self,
        executable: Executable,
        roles: Collection[Role],
        copy_count: int = 1,
        member_count: int = 1,
    ) -> None:
        layouts = {
            buffer: layout
            for buffer, layout in executable.layouts.items()
            if buffer.slot.role in roles and layout.padded
        }
        offsets, end, padding = {}, 0, 0
        self._extents: dict[DType, slice] = {}
        for buffer in sorted(layouts, key=lambda buffer: (buffer.dtype.str, buffer.slot)):
            layout, offsets[buffer] = layouts[buffer], end
            first = self._extents[buffer.dtype].start if buffer.dtype in self._extents else end
            end += round_up(copy_count * layout.size * buffer.dtype.itemsize, ALIGNMENT)
            self._extents[buffer.dtype] = slice(first, end)
            overread = get_overread_size(layout, executable.tiling)
            padding = max(padding, overread * buffer.dtype.itemsize)
        self.member_stride = round_up(end + padding, ALIGNMENT)
        self._block = allocate_aligned(member_count * self.member_stride)
        base = self._block.ctypes.data
        self.addresses = {buffer: base + start for buffer, start in offsets.items()}
        self._leading_shape = (member_count, copy_count)
        self.views: dict[Role, list[Any]] = {role: [] for role in roles}
        for buffer, layout in layouts.items():
            shape, itemsize = (*self._leading_shape, layout.size), buffer.dtype.itemsize
            strides = (self.member_stride, layout.size * itemsize, itemsize)
            memory = np.ndarray(shape, buffer.dtype, self._block, offsets[buffer], strides)
            views = [pair for pair in layout.make_views(memory, buffer.shape) if pair[0].size]
            self.views[buffer.slot.role].append((buffer, views))

    def get_blocks(self, member: int) -> list[NDArray[Any]]:
        """Return one vector per dtype, which spans the member's buffers and their padding."""
        block = self._block[member * self.member_stride :]
        return [block[extent].view(dtype) for dtype, extent in self._extents.items()]

    def write(
        self, role: Role, arrays: Sequence[NDArray[Any]] | Mapping[int, NDArray[Any]]
    ) -> None:
        """Copy `arrays`, indexed by leaf index, into the buffers of `role` of all members."""
        for buffer, views in self.views[role]:
            array = arrays[buffer.slot.leaf_index]
            for view, columns in views:
                source = (
                    array if len(views) == 1 else array.reshape(-1, buffer.shape[1])[:, columns]
                )
                _copy_array(source.reshape(view.shape), view)

    def read(self, role: Role) -> dict[int, NDArray[Any]]:
        """Return an array of member_count * copy_count matrices for each leaf index of `role`."""
        arrays = {}
        for buffer, views in self.views[role]:
            if len(views) == 1 and views[0][0].size < MIN_ROW_COPY_SIZE:
                arrays[buffer.slot.leaf_index] = views[0][0].copy()
                continue
            array = np.empty((*self._leading_shape, *buffer.shape), buffer.dtype)
            for view, columns in views:  # splitting an axis never copies, so this writes to array
                _copy_array(view, array[..., columns].reshape(view.shape))
            arrays[buffer.slot.leaf_index] = array
        return arrays


def _copy_array(source: NDArray[Any], destination: NDArray[Any]) -> None:
    """NumPy copies short rows twice as fast if each is a single element."""
    is_large = source.size >= MIN_ROW_COPY_SIZE and source.dtype == destination.dtype
    if is_large and source.strides[-1] == source.itemsize:
        row_type = np.dtype((np.void, source.shape[-1] * source.itemsize))
        source, destination = source.view(row_type), destination.view(row_type)
    destination[...] = source


class AddressTables:
    """Each member's table of buffer addresses. A buffer in no arena is read in place."""

    def __init__(self, executable: Executable, arenas: Sequence[Arena], member_count: int) -> None:
        entries = {
            buffer: (address, arena.member_stride * (buffer.slot.role not in COMMON_ROLES))
            for arena in arenas
            for buffer, address in arena.addresses.items()
        }
        pairs = np.array([entries.get(b, (0, 0)) for b in executable.layouts]).reshape(-1, 2)
        self.tables = pairs[:, 0] + np.arange(member_count)[:, None] * pairs[:, 1]
        self._in_place = {
            index: buffer.slot.leaf_index
            for index, buffer in enumerate(executable.layouts)
            if buffer not in entries
        }

    def set_shared(self, shared: Sequence[NDArray[Any]]) -> None:
        for index, leaf_index in self._in_place.items():
            self.tables[:, index] = shared[leaf_index].ctypes.data
