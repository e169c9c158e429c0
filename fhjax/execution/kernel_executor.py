"""The executor for NVIDIA GPUs: one kernel, in which a group of threads runs each whole run."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int, UInt32

from fhjax._core.pytree import make_spec
from fhjax.execution import backends
from fhjax.execution.chunks import STEP_LOOP_DEPTH, advance_in_chunks
from fhjax.execution.compiler.kernel import Role, build_kernel
from fhjax.execution.compiler.launch import Backend, Launcher, call_kernel
from fhjax.execution.devices import BY_RUN, REPLICATED, Devices, get_sharding, jit_over_devices
from fhjax.execution.executor import Batch, Executor, States
from fhjax.execution.packing import Packed
from fhjax.execution.program import FINISHED, Program, Report

_MAX_CONCURRENT_GROUPS = 8  # the streams that CUDA runs at once by default
_STATE_COPY_COUNT = 4  # going in, coming out, packed for a save, and room for the allocator


class _Arguments(NamedTuple):
    states: list[Any] | None  # the leaves of each run's state
    arrays: list[Any]
    keys: UInt32[Any, "*B 2"]
    scalars: Float[Any, "*B n"]
    max_steps: Int[Any, "*B"]
    is_resumed: Bool[Any, "*B"]


type _Results = tuple[list[Array], Int[Array, "*B 4"], dict[str, Array]]  # state, flags, outputs


class BranchKernel:
    """The kernel of branch `index`, with `size` threads per run, and its jitted wrappers."""

    def __init__(
        self, program: Program, index: int, devices: Devices, backend: Backend, size: int | None
    ) -> None:
        self._branch = branch = program.branches[index]
        key, scalars, arrays = branch.input_specs
        flags = make_spec((), np.int32), make_spec((), bool)
        specs = _Arguments(branch.packing.leaf_specs, arrays, key, scalars, *flags)
        roles = _Arguments._make([Role.STATE, Role.COMMON, *[Role.PER_RUN] * 4])
        jaxpr, results = jax.make_jaxpr(self._advance_one_run, return_shape=True)(specs)
        self._result_tree = jax.tree.structure(results)
        leaf_roles = jax.tree.leaves(jax.tree.broadcast(roles, specs))
        self.kernel = build_kernel(jaxpr, leaf_roles, backend.shared_limit, STEP_LOOP_DEPTH, size)
        self.compile = functools.cache(lambda: backend.compile_kernel(self.kernel))
        sharding = _Arguments._make([BY_RUN, REPLICATED, *[BY_RUN] * 4])
        self.advance = jit_over_devices(self._advance_runs, sharding, devices)
        packing, by_run = branch.packing, get_sharding(devices, BY_RUN)
        self.pack = jax.jit(jax.vmap(functools.partial(packing.pack, sizes=program.state_sizes)))
        unpack = jax.vmap(lambda packed: packing.flatten(packing.unpack(packed)))
        self.unpack = jax.jit(unpack, in_shardings=by_run, out_shardings=by_run)

    def _advance_one_run(self, arguments: _Arguments) -> _Results:
        """Records are left out of the report, since the state holds them."""
        states, arrays, key, scalars, max_steps, is_resumed = arguments
        paused = self._branch.packing.unflatten(states or ())
        inputs = key, scalars, arrays
        state, _, report = self._branch.advance(
            advance_in_chunks, inputs, paused, is_resumed, max_steps
        )
        outputs = {name: x for name, x in report.outputs.items() if name not in state.records}
        # One array, as each transfer to the host has a fixed cost.
        flags = jnp.stack([flag.astype(np.int32) for flag in report[:-1]])
        return self._branch.packing.flatten(state), flags, outputs

    def get_records(self, states: list[Array]) -> dict[str, Array]:
        return jax.tree.unflatten(self._branch.packing.treedef, states).records

    def _advance_runs(self, arguments: _Arguments) -> _Results:
        inputs, run_count = jax.tree.leaves(arguments[1:]), len(arguments.keys)
        results = call_kernel(self.kernel, self.compile(), run_count, inputs, arguments.states)
        return jax.tree.unflatten(self._result_tree, results)


class KernelExecutor(Executor):
    """Each group of grid points has its own launches, which overlap with the other groups'.

    Attributes:
        group_size: The number of threads per run, if not the compiler's choice.
    """

    name, initial_steps = "kernel", 2**8
    group_size: int | None = None

    def __post_init__(self) -> None:
        self.worker_count = min(len(self.groups), _MAX_CONCURRENT_GROUPS)
        program, backend = self.program, backends.get_backend(self.devices[0])
        options = self.devices, backend, self.group_size
        kernels = program.compiled.get_or_build(
            (self.name, *options),
            lambda: [BranchKernel(program, i, *options) for i in range(len(program.branches))],
        )
        self.kernels: list[BranchKernel] = [kernels[group.branch] for group in self.groups]
        self.slot_counts = list(map(self._count_slots, self.kernels, self._count_runs()))

    def _count_slots(self, branch: BranchKernel, run_count: int) -> int:
        output_bytes = sum(x.size * x.dtype.itemsize for x in branch.kernel.outputs)
        state_bytes = _STATE_COPY_COUNT * max(output_bytes, self.program.run_bytes)
        return self._limit_slot_count(run_count, state_bytes + branch.kernel.scratch_bytes)

    def compile_group(self, group: int) -> Launcher:
        return self.kernels[group].compile()

    def advance(self, batch: Batch, states: States) -> tuple[Report, States]:
        max_steps = batch.is_live * np.int32(batch.max_steps)
        kernel, arrays = self.kernels[batch.group], self._get_arrays(batch.group)
        inputs = arrays, batch.keys, batch.scalars, max_steps, batch.is_resumed
        states, flags, outputs = kernel.advance(_Arguments(states, *inputs))
        status, diverged, stalled, elapsed = np.asarray(flags).T
        outputs |= kernel.get_records(states)
        outputs = jax.device_get(outputs) if (status == FINISHED).any() else {}
        for array in outputs.values():
            array.setflags(write=array.flags.owndata)  # so that the result can take it uncopied
        return Report(status, diverged > 0, stalled, elapsed, outputs), states

    def export_states(self, group: int, states: States) -> Packed:
        return jax.device_get(self.kernels[group].pack(states))

    def import_states(self, group: int, packed: Packed) -> States:
        return self.kernels[group].unpack(packed)
