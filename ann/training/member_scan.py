"""The scan over a rank's members, which no longer steps those that have stopped."""

from collections.abc import Sequence

from ann.backends import Backend, Scan, Step, Tree, open_scan
from ann.core.step import TrainState


class MemberScan:
    def __init__(self, backend: Backend, step: Step, states: Sequence[TrainState]) -> None:
        self._backend, self._step = backend, step
        self.scan: Scan = open_scan(backend, step, states)
        self.indices = list(range(len(states)))  # of the members in `scan`
        self._removed_states: dict[int, TrainState] = {}

    def get_states(self) -> list[TrainState]:
        states = self._removed_states
        if self.indices:
            states = states | dict(zip(self.indices, self.scan.states(), strict=True))
        return [states[index] for index in range(len(states))]

    def select[Item](self, items: Sequence[Item]) -> list[Item]:
        """Return those of `items`, one per member, that belong to the members in `scan`."""
        return [items[index] for index in self.indices]

    def remove_stopped(self, is_active: Sequence[bool]) -> None:
        """A GPU keeps them: members share its launches, and fewer would need new kernels."""
        indices = [index for index in self.indices if is_active[index]]
        if indices == self.indices or self._backend.device != "cpu":
            return
        states: list[Tree] = self.get_states()
        self._removed_states, self.indices = dict(enumerate(states)), indices
        if indices:
            self.scan = open_scan(self._backend, self._step, self.select(states))
