"""Group stages into chains that run in parallel, and phases that barriers separate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .fusion import Buffer, Stage, fuse_stages, get_indexed_operands
from .graph import ROW_REDUCTIONS, Graph, Node, Op, Role, Slot


@dataclass(frozen=True)
class Chain:
    """A sequence of stages with one row count, where row i depends only on earlier rows i.

    Workers can therefore run any rows through the whole chain without synchronizing.
    """

    stages: tuple[Stage, ...]

    @property
    def row_count(self) -> int:
        return self.stages[0].shape[0]

    @property
    def buffers(self) -> list[Buffer]:
        used = ([*stage.loads.values(), *stage.stores] for stage in self.stages)
        return list(dict.fromkeys(buffer for buffers in used for buffer in buffers))


@dataclass(frozen=True)
class Plan:
    """The chains of a phase are independent, and a barrier ends each phase."""

    phases: tuple[tuple[Chain, ...], ...]

    @cached_property
    def chains(self) -> list[Chain]:
        return [chain for phase in self.phases for chain in phase]

    @cached_property
    def stages(self) -> list[Stage]:
        return [stage for chain in self.chains for stage in chain.stages]

    @cached_property
    def buffers(self) -> list[Buffer]:
        """All the buffers that the stages load or store. Unused inputs are omitted."""
        return list(dict.fromkeys(buffer for chain in self.chains for buffer in chain.buffers))

    @cached_property
    def all_reduce_buffers(self) -> list[Buffer]:
        """The buffers to sum over the ranks, in an order on which the ranks agree."""
        buffers = (buffer for buffer in self.buffers if buffer.slot.role is Role.ALL_REDUCE)
        return sorted(buffers, key=lambda buffer: buffer.slot)

    @cached_property
    def all_reduce_phase(self) -> int | None:
        """The index of the phase after which `all_reduce_buffers` are summed, if there are any."""
        storing_phases = (
            index
            for index, phase in enumerate(self.phases)
            if any(_has_all_reduce(stage.stores) for chain in phase for stage in chain.stages)
        )
        return max(storing_phases, default=None)

    @cached_property
    def literals(self) -> dict[Buffer, np.ndarray[Any, Any]]:
        return {
            buffer: np.frombuffer(node.attribute, node.dtype).reshape(node.shape)
            for stage in self.stages
            for node, buffer in stage.loads.items()
            if node.op is Op.LITERAL
        }

    def __str__(self) -> str:
        return "\n".join(
            f"phase {p} chain {c}: {stage.anchor.op.name if stage.anchor else 'map'} {stage.shape}"
            f" -> {', '.join(f'{b.slot.role.name} {b.slot.leaf_index}' for b in stage.stores)}"
            for p, phase in enumerate(self.phases)
            for c, chain in enumerate(phase)
            for stage in chain.stages
        )


def make_plan(graph: Graph) -> Plan:
    stages = fuse_stages(graph)
    phase_indices = _assign_phases(stages)
    phases = [
        _group_into_chains([stage for stage in stages if phase_indices[stage] == phase])
        for phase in range(max(phase_indices.values(), default=-1) + 1)
    ]
    if late_copies := list(_defer_unsafe_updates(stages, phase_indices)):
        phases.append(tuple(Chain((stage,)) for stage in late_copies))
    return Plan(tuple(phases))


def find_cross_row_reads(stage: Stage) -> set[Buffer]:
    """Return the buffers from which row i of `stage` reads rows other than i."""
    nodes = {node for node in stage.loads if node.shape[0] != stage.shape[0]}
    for node in stage.get_computed_nodes():
        if node.op is Op.MATMUL:
            nodes.update(node.inputs if node.attribute.left else node.inputs[1:])
        elif node.op in (Op.SPARSE_MATMUL, Op.SCATTER_ADD):
            nodes.update(node.inputs)
        elif node.op is Op.GATHER_SUM or (
            node.op is Op.GATHER and node.inputs[1].op is not Op.ROW_INDEX and stage.shape[0] > 1
        ):
            nodes.add(node.inputs[0])
    return {stage.loads[node] for node in nodes}


def _map_writers(stages: list[Stage]) -> dict[Buffer, Stage]:
    return {b: stage for stage in stages for b in stage.stores if b.slot.role is Role.TEMPORARY}


def _has_all_reduce(buffers: Iterable[Buffer]) -> bool:
    return any(buffer.slot.role is Role.ALL_REDUCE for buffer in buffers)


def _assign_phases(stages: list[Stage]) -> dict[Stage, int]:
    writers = _map_writers(stages)
    phase_indices: dict[Stage, int] = {}
    # A scatter must follow every reader of its table.
    for stage in sorted(stages, key=lambda stage: stage.is_scatter):
        cross_row_reads = find_cross_row_reads(stage)
        lower_bounds = [
            phase_indices[writers[b]] + (b in cross_row_reads)
            for b in stage.loads.values()
            if b in writers
        ]
        if _has_all_reduce(stage.loads.values()):
            lower_bounds += [
                phase + 1 for other, phase in phase_indices.items() if _has_all_reduce(other.stores)
            ]
        if stage.is_scatter:
            [table] = stage.stores
            lower_bounds += [
                phase + 1 for other, phase in phase_indices.items() if table in other.loads.values()
            ]
        phase_indices[stage] = max(lower_bounds, default=0)
    return phase_indices


def _group_into_chains(stages: list[Stage]) -> tuple[Chain, ...]:
    """Put stages of one phase in the same chain if one reads what the other writes."""
    writers = _map_writers(stages)
    groups: list[set[Stage]] = []
    for stage in stages:
        sources = {writers[buffer] for buffer in stage.loads.values() if buffer in writers}
        merged = {stage}.union(*(group for group in groups if group & sources))
        groups = [group for group in groups if not group & sources] + [merged]
    return tuple(Chain(tuple(stage for stage in stages if stage in group)) for group in groups)


def _defer_unsafe_updates(stages: list[Stage], phase_indices: dict[Stage, int]) -> Iterator[Stage]:
    """Redirect in-place updates of state that is still read, and yield the final copy stages."""
    for stage in (stage for stage in stages if not stage.is_scatter):
        indexed = {n for node in stage.get_computed_nodes() for n in get_indexed_operands(node)}
        reduces = stage.anchor is not None and stage.anchor.op in ROW_REDUCTIONS
        still_needed = {stage.loads[node] for node in indexed if node in stage.loads}
        for other in stages:
            if phase_indices[other] >= phase_indices[stage] and (other is not stage or reduces):
                still_needed.update(other.loads.values())
        for buffer in [b for b in stage.stores if b.slot.role is Role.STATE and b in still_needed]:
            temporary = replace(buffer, slot=Slot(Role.TEMPORARY, -1 - buffer.slot.leaf_index))
            node: Node = stage.stores.pop(buffer)
            stage.stores[temporary] = node
            yield Stage(buffer.shape, None, {node: temporary}, {buffer: node})
