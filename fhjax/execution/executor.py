"""The interface between the scheduler and a way of running a program."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, UInt32

from fhjax.execution.devices import REPLICATED, Devices, get_memory_limit, get_sharding
from fhjax.execution.packing import Packed
from fhjax.execution.program import Group, Program, Report
from fhjax.types import PyTree

type States = (
    PyTree  # on the devices, in the executor's own layout. None before a group's first call
)


class Batch(NamedTuple):
    """The runs of one call, all of one group. The B slots are each device's, one after another."""

    group: int
    max_steps: int  # for each run, or for each device if its runs are sequential
    has_waiting_runs: bool  # which could take the slots of those that finish
    is_live: Bool[np.ndarray, " B"]
    keys: UInt32[np.ndarray, "B 2"]
    scalars: Float[np.ndarray, "B n"]
    is_resumed: Bool[np.ndarray, " L"]  # one for each of the L states


@dataclasses.dataclass(eq=False)
class Executor(abc.ABC):
    """Advances batches of runs. Its methods may be called from `worker_count` threads at once.

    Attributes:
        program: The code of each branch.
        groups: The grid points, grouped by branch and arrays.
        seed_count: The number of runs at each grid point.
        devices: The local devices, among which each call's slots are divided.
        slot_counts: For each group, the number of slots on each device.
        is_parallel: Whether each slot has its own state. Otherwise a device's runs use one state
            in turn, and only the run in its first slot can be resumed.
        call_seconds: The target duration of a call: long enough to amortise its overhead, and
            short enough for prompt checkpoints and interrupts.
        initial_steps: The `max_steps` of a call before any has been timed.
        max_slot_count: The upper limit of `slot_counts`, whatever a device's memory.
    """

    program: Program
    groups: Sequence[Group]
    seed_count: int
    devices: Devices
    slot_counts: list[int] = dataclasses.field(init=False)
    _arrays: dict[int, list[ArrayLike]] = dataclasses.field(init=False, default_factory=dict)

    name: ClassVar[str]
    is_parallel, worker_count, max_slot_count = True, 1, 2**18
    call_seconds, initial_steps = 0.5, 2**12

    @abc.abstractmethod
    def __post_init__(self) -> None:
        """Set `slot_counts`, and any other attribute that depends on the program."""

    @abc.abstractmethod
    def compile_group(self, group: int) -> Callable:
        """Compile what `advance` needs, unless that is done, so that no call's time includes it."""

    @abc.abstractmethod
    def advance(self, batch: Batch, states: States) -> tuple[Report, States]:
        """Return the report as NumPy arrays, and the new states. `states` remains valid."""

    @abc.abstractmethod
    def export_states(self, group: int, states: States) -> Packed:
        """Return NumPy arrays with a row for each state, which any executor can import."""

    @abc.abstractmethod
    def import_states(self, group: int, packed: Packed) -> States:
        """The inverse of `export_states`."""

    def _get_arrays(self, group: int) -> list[ArrayLike]:
        if group not in self._arrays:
            sharding = get_sharding(self.devices, REPLICATED)
            self._arrays[group] = [
                x if _is_small_host_array(x) else jax.device_put(x, sharding)
                for x in self.groups[group].arrays
            ]
        return self._arrays[group]

    def _count_runs(self) -> list[int]:
        return [len(group.points) * self.seed_count for group in self.groups]

    def _limit_slot_count(self, run_count: int, slot_bytes: int) -> int:
        """Return the slots of each device for `run_count` runs, limited by its memory."""
        if slot_bytes > self._memory_limit:
            raise ValueError(
                f"one run's weights would take {slot_bytes:,} bytes with their copies, and the "
                f"device has {self._memory_limit:,}: use a shorter horizon or fewer states"
            )
        capacity = max(self._memory_limit // (slot_bytes * self.worker_count), 1)
        return min(-(-run_count // len(self.devices)), capacity, self.max_slot_count)

    @functools.cached_property
    def _memory_limit(self) -> int:
        return get_memory_limit(self.devices)


def _is_small_host_array(array: object) -> bool:
    """A call transfers such an argument in less time than `device_put` takes."""
    return isinstance(array, np.ndarray) and array.nbytes < 2**16
