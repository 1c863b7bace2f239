"""A `Scan` over members whose states differ in shape. Members of equal shape share one scan."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from .contract import Backend, LookaheadScan, Scan, Step
from .trees import Tree, tree_leaves


def open_scan(backend: Backend, step: Step, states: Sequence[Tree]) -> Scan:
    """Return `backend.scan(step, states)`, also for `states` of several shapes."""
    groups = defaultdict(list)
    for index, state in enumerate(states):
        groups[tuple(array.shape for array in tree_leaves(state))].append(index)
    scans = [backend.scan(step, [states[index] for index in group]) for group in groups.values()]
    if len(scans) == 1:
        return scans[0]
    cls = GroupedLookaheadScan if isinstance(scans[0], LookaheadScan) else GroupedScan
    return cls(scans, list(groups.values()))


class GroupedScan:
    def __init__(self, scans: list[Any], groups: list[list[int]]) -> None:
        self._scans, self._groups = scans, groups
        self.compiled: bool = scans[0].compiled
        self.fallback: str | None = None

    def run(self, shared: Tree, feeds: Sequence[Tree]) -> list[Tree]:
        if run_together := getattr(self._scans[0], "run_together", None):  # shares the CPU's cores
            return self._merge(run_together(self._scans, shared, self._split(feeds)))
        pairs = zip(self._scans, self._split(feeds), strict=True)
        return self._merge(scan.run(shared, group_feeds) for scan, group_feeds in pairs)

    def states(self) -> list[Tree]:
        return self._merge(scan.states() for scan in self._scans)

    def set_states(self, states: Sequence[Tree]) -> None:
        for scan, group_states in zip(self._scans, self._split(states), strict=True):
            scan.set_states(group_states)

    def _split(self, items: Sequence[Tree]) -> list[list[Tree]]:
        return [[items[index] for index in group] for group in self._groups]

    def _merge(self, items_by_group: Iterable[list[Tree]]) -> list[Tree]:
        merged: dict[int, Tree] = {}
        for group, items in zip(self._groups, items_by_group, strict=True):
            merged.update(zip(group, items, strict=True))
        # A scan may fall back to eager code in any call.
        self.compiled = all(scan.compiled for scan in self._scans)
        self.fallback = next((scan.fallback for scan in self._scans if scan.fallback), None)
        return [merged[index] for index in range(len(merged))]


class GroupedLookaheadScan(GroupedScan):
    # The last `next_feeds` and their split. A scan recognizes a lookahead by the list's identity.
    _expected: tuple[object, list[Any]] = (None, [])

    def run(self, shared: Tree, feeds: Sequence[Tree]) -> list[Tree]:
        return self.run_with_lookahead(shared, feeds, None)

    def run_with_lookahead(
        self, shared: Tree, feeds: Sequence[Tree], next_feeds: Sequence[Tree] | None
    ) -> list[Tree]:
        current = self._expected[1] if self._expected[0] is feeds else self._split(feeds)
        following: list[Any] = self._split(next_feeds) if next_feeds else [None] * len(current)
        self._expected = next_feeds, following
        calls = zip(self._scans, current, following, strict=True)
        return self._merge(scan.run_with_lookahead(shared, *each) for scan, *each in calls)
