"""What the sequential and vmap executors share: XLA programs that each hold many branches."""

import abc
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from fhjax._core.pytree import make_spec
from fhjax.execution.compiler_options import get_compiler_options
from fhjax.execution.devices import BY_RUN, REPLICATED, get_sharding, jit_over_devices
from fhjax.execution.executor import Batch, Executor, States
from fhjax.execution.packing import Packed
from fhjax.execution.program import FLAG_COUNT, Program, Report

STATE_COPY_COUNT = 6  # packed and unpacked, going in and coming out, and scratch
_MIN_ACTIVE_FRACTION = 0.75  # a vmapped batch pauses for new runs when fewer than this are active


class Arguments(NamedTuple):
    """A `Batch` and its states, as the program takes them. No shape depends on the grid's size."""

    branch: Int[Any, ""]  # among those of the compiled program
    arrays: tuple[list[Any], ...]  # per branch
    max_steps: Int[Any, ""]
    min_active: Int[Any, ""]
    is_live: Bool[Any, " B"]
    keys: UInt32[Any, "B 2"]
    scalars: Float[Any, "B n"]
    is_resumed: Bool[Any, " L"]
    states: Packed


type Result = tuple[Float[Any, "B width"], Packed]  # each slot's report as one row, and the states


class XlaExecutor(Executor):
    """An executor whose program selects a branch by `lax.switch`, so that it compiles once.

    XLA's options decide which operations are fused and rounded once. So each branch has the options
    that it would have alone, and the branches with equal options are one compiled program.
    """

    def __post_init__(self) -> None:
        self.row_bytes = self.program.report_size * self.program.dtype.itemsize
        self._group_by_branch = {group.branch: index for index, group in enumerate(self.groups)}
        platform, branches = self.devices[0].platform, self.program.branches
        options = self._options = [get_compiler_options(platform, b.row_lengths) for b in branches]
        self._peers = [tuple(i for i, x in enumerate(options) if x == own) for own in options]
        self._compile_lock = threading.Lock()
        self.slot_counts = [self._count_slots()] * len(self.groups)

    @abc.abstractmethod
    def _count_slots(self) -> int:
        """Return the number of slots on each device, which is the same for all groups."""

    @staticmethod
    @abc.abstractmethod
    def advance_branch(program: Program, index: int, arguments: Arguments) -> Result:
        """Advance one device's slots with branch `index`."""

    @classmethod
    def build_function(
        cls, program: Program, indices: Sequence[int] = ()
    ) -> Callable[[Arguments], Result]:
        """Return the function that advances one device's slots, with `indices` or all branches."""

        def sweep(arguments: Arguments) -> Result:
            selected = indices or range(len(program.branches))
            branches = [functools.partial(cls.advance_branch, program, i) for i in selected]
            return lax.switch(arguments.branch, branches, arguments)

        return sweep

    def compile_group(self, group: int) -> jax.stages.Compiled:
        key = self.name, self.slot_counts[group], self.devices
        with self._compile_lock:
            compiled = self.program.compiled.get_or_build(key, self._compile_branches)
        return compiled[self._peers[self.groups[group].branch]]

    def _compile_branches(self) -> dict[tuple[int, ...], jax.stages.Compiled]:
        program, devices = self.program, self.devices
        sharding = Arguments._make([REPLICATED] * 4 + [BY_RUN] * 5)
        slot_count = self.slot_counts[0] * len(devices)
        state_count = slot_count if self.is_parallel else len(devices)
        specs = make_argument_specs(program, slot_count, state_count)
        lowered = {
            peers: jit_over_devices(self.build_function(program, peers), sharding, devices).lower(
                specs
            )
            for peers in dict.fromkeys(self._peers)
        }
        return {peers: x.compile(self._options[peers[0]]) for peers, x in lowered.items()}

    def advance(self, batch: Batch, states: States) -> tuple[Report, States]:
        branch = self.groups[batch.group].branch
        by_branch = self._group_by_branch | {branch: batch.group}  # others' arrays are unread
        live_count = batch.is_live.reshape(len(self.devices), -1).sum(-1).min()
        arguments = Arguments(
            branch=np.int32(self._peers[branch].index(branch)),
            arrays=tuple(self._get_arrays(by_branch[i]) for i in range(len(by_branch))),
            max_steps=np.int32(batch.max_steps),
            min_active=np.int32(_MIN_ACTIVE_FRACTION * live_count * batch.has_waiting_runs),
            is_live=batch.is_live,
            keys=batch.keys,
            scalars=batch.scalars,
            is_resumed=batch.is_resumed,
            states=states or self._allocate_states(len(batch.is_resumed)),
        )
        rows, states = self.compile_group(batch.group)(arguments)
        return _split_rows(np.asarray(rows), self.program.branches[branch].output_shapes), states

    def export_states(self, group: int, states: States) -> Packed:
        return jax.device_get(states)

    def import_states(self, group: int, packed: Packed) -> States:
        return packed

    def _allocate_states(self, count: int) -> Packed:
        """An accelerator allocates them itself, as they can be gigabytes."""
        on_devices = functools.partial(jnp.zeros, device=get_sharding(self.devices, BY_RUN))
        zeros: Any = np.zeros if self.devices[0].platform == "cpu" else on_devices
        return {name: zeros((count, size), name) for name, size in self.program.state_sizes.items()}


def make_argument_specs(program: Program, slot_count: int, state_count: int) -> Arguments:
    """Return the types of the program's arguments, with slots and states over all devices."""
    integer = make_spec((), np.int32)
    return Arguments(
        branch=integer,
        arrays=tuple(branch.input_specs[-1] for branch in program.branches),
        max_steps=integer,
        min_active=integer,
        is_live=make_spec((slot_count,), bool),
        keys=make_spec((slot_count, 2), np.uint32),
        scalars=make_spec((slot_count, program.num_scalars), program.dtype),
        is_resumed=make_spec((state_count,), bool),
        states={name: make_spec((state_count, n), name) for name, n in program.state_sizes.items()},
    )


def join_row(program: Program, report: Report) -> Float[Array, " width"]:
    """Flatten and pad a report, so that all branches return the same shape."""
    row = jnp.concatenate([jnp.ravel(x).astype(program.dtype) for x in jax.tree.leaves(report)])
    return jnp.pad(row, (0, program.report_size - len(row)))


def _split_rows(rows: Float[np.ndarray, "B width"], shapes: dict[str, tuple[int, ...]]) -> Report:
    outputs, end = {}, FLAG_COUNT
    for name, shape in shapes.items():
        outputs[name] = rows[:, end : (end := end + math.prod(shape))].reshape(len(rows), *shape)
    return Report(rows[:, 0], rows[:, 1] > 0, rows[:, 2], rows[:, 3], outputs)
