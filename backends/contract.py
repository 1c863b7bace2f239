"""The protocols that a back end implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from .trees import Tree

# A pure, hashable function: (xp, state, shared, feed) -> (new state, results).
type Step = Callable[[Any, Tree, Tree, Tree], tuple[Tree, Tree]]


class DeviceError(ValueError):
    """A device cannot run the job. The message gives the cause and the remedy."""


@dataclass(frozen=True)
class Request:
    """The options with which a back end is opened.

    Parameters
    ----------
    index : int, default=0
        The N of "cuda:N".
    compile : bool, default=True
        Whether to compile steps. If False, they run eagerly.
    threads : int or None, default=None
        The maximum thread count. None lets the back end choose.
    bfloat16 : bool, default=False
        Whether float32 matmuls may round their operands to bfloat16. They accumulate in float32.
    """

    index: int = 0
    compile: bool = True
    threads: int | None = None
    bfloat16: bool = False


class Scan(Protocol):
    """Repeats one step, carrying a state, for one or more independent members.

    Attributes
    ----------
    compiled : bool
        Whether the step runs compiled. It is final after the first `run`.
    fallback : str or None
        Why the step runs eagerly, if compilation was requested.
    """

    compiled: bool
    fallback: str | None

    def run(self, shared: Tree, feeds: Sequence[Tree]) -> list[Tree]:
        """Run one step per row of each member's feed.

        A KeyboardInterrupt leaves each member's state at a step boundary, unless an eager step is
        updating a table in place: run that under `defer_interrupts`.

        Parameters
        ----------
        shared : tree of device arrays
            Read-only inputs of every step and member. Between calls, only the row count of a table
            that is read with `take` may change.
        feeds : sequence of trees of ndarray of shape (n_steps, ...)
            One tree per member. Between calls, only `n_steps` may change.

        Returns
        -------
        results : list of trees of device arrays of shape (n_steps, ...)
            One tree per member. Later calls do not overwrite the arrays.

        Raises
        ------
        ValueError
            In compiled code, if the arrays of `feeds` have inconsistent shapes or dtypes.
        IndexError
            In compiled code, if a row index in `feeds` is out of range for its table.
        """

    def states(self) -> list[Tree]:
        """Return a copy of each member's state, as a list of trees of device arrays."""

    def set_states(self, states: Sequence[Tree]) -> None:
        """Replace each member's state.

        Parameters
        ----------
        states : sequence of trees of device arrays
            One tree per member, with the shapes and dtypes of the initial states. It is copied.
        """


@runtime_checkable
class LookaheadScan(Protocol):
    """An optional extension of `Scan`, for a device that runs asynchronously to the host."""

    def run_with_lookahead(
        self, shared: Tree, feeds: Sequence[Tree], next_feeds: Sequence[Tree] | None
    ) -> list[Tree]:
        """Call `run`, and then let the device start on `next_feeds`.

        Parameters
        ----------
        shared, feeds
            As in `Scan.run`.
        next_feeds : sequence of trees of ndarray, or None
            The expected feeds of the next call. Their steps affect no result or state until a call
            passes the same `shared` and `next_feeds` objects. Any other call discards them.

        Returns
        -------
        results : list of trees of device arrays of shape (n_steps, ...)
            The results of `feeds`.
        """


class Backend(Protocol):
    """A device, with its array library and its implementation of `Scan`.

    Attributes
    ----------
    device : str
        Its name, such as "cpu" or "cuda:0".
    bfloat16 : bool, optional
        Whether `Request.bfloat16` took effect. Read it with `uses_bfloat16`.
    """

    device: str

    @property
    def xp(self) -> Any:
        """The Array API namespace of the device arrays."""

    def describe(self) -> str:
        """Return a one-line description of the hardware."""

    def free_memory(self) -> int:
        """Return the available device memory in bytes."""

    def to_device(self, array: Any) -> Any:
        """Return the NumPy or device `array` as a device array, copying only if necessary."""

    def to_host(self, array: Any) -> Any:
        """Return the device `array` as a NumPy array of the same shape and dtype."""

    def scan(self, step: Step, states: Sequence[Tree]) -> Scan:
        """Create a `Scan` that repeats `step`.

        Parameters
        ----------
        step : callable
            A pure, hashable function `(xp, state, shared, feed) -> (state, results)`.
        states : sequence of trees of device arrays
            Each member's initial state. It is copied.

        Returns
        -------
        scan : Scan
        """


class Collective(Protocol):
    """The interface through which compiled code sums over MPI ranks."""

    @property
    def comm(self) -> Any:
        """An mpi4py communicator."""

    def __hash__(self) -> int: ...

    def check_same_layout(self, layout: object) -> None:
        """Raise ValueError unless every rank passes an equal `layout` of its buffers."""

    def sum_in_place(self, vector: Any) -> None:
        """Replace a contiguous NumPy vector with its sum over the ranks."""


def uses_bfloat16(backend: Backend) -> bool:
    """Return whether large float32 matmuls on `backend` round their operands to bfloat16."""
    return getattr(backend, "bfloat16", False)
