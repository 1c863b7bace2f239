"""The `Scan` that runs a compiled step on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..compiler.graph import Role
from ..compiler.program import ArraySpec, Program, check_states, trace_step
from ..contract import Step
from ..interrupts import defer_interrupts
from ..trees import Tree, tree_leaves, tree_map, tree_unflatten
from .all_reduce import AllReduceCall, find_common_target
from .jit import Executable, Workspace, compile_program
from .memory import COMMON_ROLES, AddressTables, Arena
from .target import CpuTarget
from .thread_team import Member, ThreadTeam

_get_array_type = attrgetter("shape", "dtype")


@dataclass
class Binding:
    """The memory of a call, reused while the types of `shared` and of the feeds are unchanged."""

    types: Tree
    program: Program
    common: Arena  # the literals, and the shared arrays that are not read in place
    streams: Arena  # the feeds and results
    addresses: AddressTables
    members: list[Member]
    shared: Tree = None
    shared_arrays: Sequence[NDArray[Any]] = ()  # keeps those that are read in place alive

    def set_shared(self, shared: Tree) -> None:
        self.shared = None  # in case of an interrupt
        self.shared_arrays = [np.asarray(array, order="C") for array in tree_leaves(shared)]
        self.common.write(Role.SHARED, self.shared_arrays)
        self.addresses.set_shared(self.shared_arrays)
        self.shared = shared


class CompiledScan:
    """Compiles in the first `run`, when the shapes of all arguments are known."""

    compiled = True
    fallback: str | None = None

    def __init__(
        self, step: Step, states: Sequence[Tree], target: CpuTarget, max_threads: int
    ) -> None:
        self._step, self._target, self._max_threads = step, target, max_threads
        self._spec = tree_map(ArraySpec.from_array, states[0])
        self._member_count, self._team = len(states), ThreadTeam(max_threads)
        self._executable: Executable | None = None
        self._binding: Binding | None = None
        self._arena: Arena | None = None  # the states and temporaries, once compiled
        self._in_arena: set[int] = set()  # the indices of the leaves that the code touches
        self.set_states(states)

    def states(self) -> list[Tree]:
        arrays = {index: array.copy() for index, array in self._unused_leaves.items()}
        arrays.update(self._arena.read(Role.STATE) if self._arena else {})
        return _unstack_trees(self._spec, arrays, self._member_count)

    def set_states(self, states: Sequence[Tree]) -> None:
        check_states(states, self._spec, self._member_count)
        arrays = _stack_leaves(states)
        if self._arena:
            self._arena.write(Role.STATE, arrays)
        self._unused_leaves = {
            index: array.copy() for index, array in enumerate(arrays) if index not in self._in_arena
        }

    def run(self, shared: Tree, feeds: Sequence[Tree]) -> list[Tree]:
        return self.run_together([self], shared, [feeds])[0]

    def run_together(
        self, scans: Sequence[Self], shared: Tree, feeds: Sequence[Sequence[Tree]]
    ) -> list[list[Tree]]:
        """Call `run` of each of `scans` on its `feeds`, with one queue of all their members."""
        bindings = [scan._load(shared, each) for scan, each in zip(scans, feeds, strict=True)]
        step_count = len(tree_leaves(feeds[0][0])[0])
        if any(len(tree_leaves(each[0])[0]) != step_count for each in feeds[1:]):
            raise ValueError(f"Expected {step_count} steps in the feeds of every member.")
        self._team.run([member for binding in bindings for member in binding.members], step_count)
        return [
            _unstack_trees(
                b.program.result_specs, b.streams.read(Role.RESULT), len(b.members), step_count
            )
            for b in bindings
        ]

    def _load(self, shared: Tree, feeds: Sequence[Tree]) -> Binding:
        """Validate the arguments of `run`, and copy them to the memory of a binding."""
        if len(feeds) != self._member_count:
            raise ValueError(f"Expected {self._member_count} feeds, got {len(feeds)}.")
        binding, shapes = self._binding, [array.shape for array in tree_leaves(feeds[0])]
        is_loaded = binding and binding.shared is shared
        types = (
            binding.types[0] if binding and is_loaded else tree_map(_get_array_type, shared),
            shapes,
        )
        if not binding or binding.types != types:
            self._binding = binding = self._bind(shared, feeds[0], types)
        if binding.shared is not shared:
            binding.set_shared(shared)
        binding.program.check_feeds(feeds)
        binding.streams.write(Role.FEED, _stack_leaves(feeds))
        return binding

    def _bind(self, shared: Tree, feed: Tree, types: Tree) -> Binding:
        program, step_count = trace_step(self._step, self._spec, shared, feed), types[1][0][0]
        collective = program.all_reduce
        if collective and not self._executable:  # only the first call is collective
            self._target = find_common_target(collective, program.plan, self._target)
        executable = compile_program(program, self._target, self._max_threads)
        if executable is not self._executable:
            self._switch_executable(executable)
        assert self._arena
        previous = self._binding  # None after a switch of the executable
        common = previous.common if previous else Arena(executable, COMMON_ROLES)
        common.write(Role.LITERAL, executable.literals)
        streams = Arena(executable, [Role.FEED, Role.RESULT], step_count, self._member_count)
        arenas = [common, streams, self._arena, self._buckets]
        addresses = AddressTables(executable, arenas, self._member_count)
        members = [
            Member(
                self._workspace.describe_call(table),
                AllReduceCall(collective, self._buckets.get_blocks(index)) if collective else None,
            )
            for index, table in enumerate(addresses.tables)
        ]
        binding = Binding(types, program, common, streams, addresses, members)
        if previous and previous.shared is shared:  # only the step count has changed
            binding.shared, binding.shared_arrays = shared, previous.shared_arrays
            addresses.set_shared(binding.shared_arrays)
        return binding

    def _switch_executable(self, executable: Executable) -> None:
        states, count = self.states(), self._member_count
        arena = Arena(executable, [Role.STATE, Role.TEMPORARY], member_count=count)
        with defer_interrupts():  # the new arena holds no state until set_states
            self._workspace = Workspace(executable, self._max_threads)
            self._buckets = Arena(executable, [Role.ALL_REDUCE], member_count=count)
            self._executable, self._arena, self._binding = executable, arena, None
            self._in_arena = {buffer.slot.leaf_index for buffer, _ in arena.views[Role.STATE]}
            self.set_states(states)


def _stack_leaves(trees: Sequence[Tree]) -> list[NDArray[Any]]:
    """Return each leaf of all members as one array. That of a single member is not copied."""
    if len(trees) == 1:
        return list(map(np.asarray, tree_leaves(trees[0])))
    return [np.array(arrays) for arrays in zip(*map(tree_leaves, trees), strict=True)]


def _unstack_trees(
    specs: Tree, arrays: dict[int, NDArray[Any]], member_count: int, *leading_shape: int
) -> list[Tree]:
    stacks = [
        arrays[index].reshape(member_count, *leading_shape, *spec.shape)
        for index, spec in enumerate(tree_leaves(specs))
    ]
    return [
        tree_unflatten(specs, [stack[member, ...] for stack in stacks])
        for member in range(member_count)
    ]
