"""The executor for any device: all runs take each step together, under `jax.vmap`."""

import functools

import jax
import jax.numpy as jnp

from fhjax.execution.lockstep import advance_in_lockstep
from fhjax.execution.program import Program
from fhjax.execution.xla_executor import STATE_COPY_COUNT, Arguments, Result, XlaExecutor, join_row


class VmapExecutor(XlaExecutor):
    """Each call advances as many runs as fit in a device's memory."""

    name, call_seconds = "vmap", 1.0

    def _count_slots(self) -> int:
        slot_bytes = STATE_COPY_COUNT * (self.program.run_bytes + self.row_bytes)
        return self._limit_slot_count(max(self._count_runs()), slot_bytes)

    @staticmethod
    def advance_branch(program: Program, index: int, arguments: Arguments) -> Result:
        branch = program.branches[index]
        method = functools.partial(advance_in_lockstep, min_active_runs=arguments.min_active)

        def advance_slot(slot: Arguments) -> Result:
            inputs = slot.keys, slot.scalars, slot.arrays[index]
            paused = branch.packing.unpack(slot.states)
            max_steps = jnp.where(slot.is_live, slot.max_steps, 0)
            state, _, report = branch.advance(method, inputs, paused, slot.is_resumed, max_steps)
            return join_row(program, report), branch.packing.pack(state, program.state_sizes)

        return jax.vmap(advance_slot, (Arguments._make([None] * 4 + [0] * 5),))(arguments)
