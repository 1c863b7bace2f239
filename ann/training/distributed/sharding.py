"""Shard the members and batches of a run among its ranks.

The ranks form groups, one per member if there are enough ranks. A group of one rank trains its
members without communication. A larger group has one member: each rank takes a slice of every
batch, and the step all-reduces the gradients.
"""

from typing import Any

import numpy as np

from ann.backends import AllReduceSum
from ann.config.settings import Settings
from ann.core.step import Batch
from ann.training.distributed.process_group import ProcessGroup, get_shard_slice


class Sharding:
    def __init__(self, process_group: ProcessGroup, sweep: list[Settings]) -> None:
        # A member is its settings and its index in its trial's ensemble.
        members = [
            (settings, index)
            for trial in sweep
            for index, settings in enumerate(trial.get_member_settings())
        ]
        self._process_group, rank_count = process_group, process_group.size
        self.group_count = min(rank_count, len(members))
        rank_groups = tuple(rank * self.group_count // rank_count for rank in range(rank_count))
        group = rank_groups[process_group.rank]
        self._group_rank = process_group.rank - rank_groups.index(group)
        self._group_size = rank_groups.count(group)
        self.local_members = get_shard_slice(len(members), group, self.group_count)
        self.members = members[self.local_members]
        self.all_reduce: AllReduceSum | None = None
        if self.group_count < rank_count:
            process_group.all_gather(None)  # raises if a rank has failed; `Split` would hang
            comm = _get_group_communicator(process_group.comm, rank_groups)
            self.all_reduce = AllReduceSum(comm) if self.splits_batches else None

    @property
    def splits_batches(self) -> bool:
        return self._group_size > 1

    def describe(self) -> str:
        """Return a phrase for the log, to follow "N ranks"."""
        if self.group_count == self._process_group.size:
            return "shard the members"
        return "shard each batch" if self.group_count == 1 else "shard the members and batches"

    def get_local_batch_size(self, batch_size: int) -> int:
        shard = self._get_batch_slice(batch_size)
        return max(1, shard.stop - shard.start)

    def shard_schedule(self, schedule: Batch) -> Batch:
        """Return this rank's slice of each batch. An empty slice becomes one row of weight 0."""
        if not self.splits_batches:
            return schedule
        shard = self._get_batch_slice(schedule.row_indices.shape[1])
        padded_shard = slice(shard.start, max(shard.stop, shard.start + 1))
        shard_rows = np.full(schedule.row_indices.shape, -1, np.int32)
        shard_rows[:, shard] = np.arange(shard.stop - shard.start)
        return schedule._replace(
            shard_rows=shard_rows,
            row_indices=schedule.row_indices[:, padded_shard].copy(),
            loss_weights=schedule.loss_weights[:, padded_shard] * (shard == padded_shard),
            row_offset=np.full(len(schedule.row_indices), shard.start, np.uint32),
        )

    def gather_members[Item](self, items: list[Item]) -> list[Item]:
        """Extend a list with one item per local member to the members of all ranks."""
        if self.group_count == 1:
            return items
        return self._process_group.all_gather_lists([] if self._group_rank else items)

    def _get_batch_slice(self, batch_size: int) -> slice:
        return get_shard_slice(batch_size, self._group_rank, self._group_size)


_GROUP_COMMUNICATORS: dict[tuple[int, ...], Any] = {}


def _get_group_communicator(world: Any, rank_groups: tuple[int, ...]) -> Any:
    """Cache the communicator, because a step is compiled for a specific one."""
    if rank_groups not in _GROUP_COMMUNICATORS:
        _GROUP_COMMUNICATORS[rank_groups] = world.Split(rank_groups[world.rank])
    return _GROUP_COMMUNICATORS[rank_groups]
