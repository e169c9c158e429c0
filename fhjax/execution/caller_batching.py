"""The batching rule of a run: a loop over runs, one kernel, or runs in lockstep."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from fhjax._core.jaxprs import (
    Closure,
    call_with_precision,
    override_jvp,
    override_vmap,
    trace_closure,
)
from fhjax.execution import backends
from fhjax.execution.chunks import STEP_LOOP_DEPTH, advance_in_chunks
from fhjax.execution.compiler.ir import UnsupportedError
from fhjax.execution.compiler.kernel import Role, build_kernel
from fhjax.execution.compiler.launch import Backend, call_kernel
from fhjax.execution.cpu import rewrite_for_cpu
from fhjax.execution.devices import get_default_devices
from fhjax.execution.lockstep import advance_in_lockstep
from fhjax.execution.packing import Packing
from fhjax.execution.selection import ExecutorName, check_kernel_is_efficient, try_kernel
from fhjax.loop.run_loop import Run, RunLoop, RunState
from fhjax.types import PyTree

type _Forms = tuple[Closure[Run], Closure[Run] | None]  # a run in chunks, and in lockstep


def run_with_batching_rule(loop: RunLoop, executor: ExecutorName) -> Run:
    """Return `loop.run()`, computed as `executor` would. The loop may hold traced arrays."""

    def trace_run(advance: Callable[[RunLoop, RunState], RunState]) -> Closure[Run]:
        return trace_closure(lambda: loop.get_result(advance(loop, loop.start())))

    is_sequential = executor == "sequential" or jax.default_backend() == "cpu"
    needs_lockstep = executor == "vmap" or not is_sequential
    forms = trace_run(advance_in_chunks), trace_run(advance_in_lockstep) if needs_lockstep else None
    call = functools.partial(_call_on_device, executor)
    return override_jvp(call, lambda forms: forms[0]())(forms)  # a kernel has no derivative


def _call_on_device(executor: ExecutorName, forms: _Forms) -> Run:
    devices, default = get_default_devices(), functools.partial(_call_with_xla, executor, forms)

    def call_kernel_on_its_platform() -> Run:
        if executor == "auto" and len(devices) > 1:
            raise UnsupportedError("XLA would run all of a sharded batch on every device")
        backend = backends.get_backend(devices[0])
        branch = functools.partial(_call_as_kernel, executor, backend, forms[0])
        return lax.platform_dependent(default=default, **{backend.platform: branch})

    return try_kernel(executor, devices, call_kernel_on_its_platform) or default()


def _call_with_xla(executor: ExecutorName, forms: _Forms) -> Run:
    """By default a CPU runs a batch one run at a time, which is faster than all together."""

    def call_batch(size: int, in_axes: PyTree, forms: _Forms) -> Run:
        def call_one(i: Array) -> Run:
            run = jax.tree.map(lambda x, axis: x if axis is None else x[i], forms, in_axes)
            return _call_with_xla(executor, run)

        def call_in_turn() -> Run:
            return lax.map(call_one, jnp.arange(size))

        def call_together() -> Run:
            return _call_vmapped(lambda forms: forms[1](), size, in_axes, forms)

        if executor == "vmap" or forms[1] is None:
            return call_together() if executor == "vmap" else call_in_turn()
        return lax.platform_dependent(cpu=call_in_turn, default=call_together)

    def call(forms: _Forms) -> Run:
        return call_with_precision(lambda: forms[0](rewrite_for_cpu))

    return override_vmap(call, call_batch)(forms)


def _call_vmapped(
    function: Callable[[PyTree], Run], size: int, in_axes: PyTree, forms: _Forms
) -> Run:
    vmapped = jax.vmap(function, (in_axes,))
    call_nested = functools.partial(_call_vmapped, vmapped)
    return override_vmap(lambda x: call_with_precision(lambda: vmapped(x)), call_nested)(forms)


def _call_as_kernel(executor: ExecutorName, backend: Backend, run: Closure[Run]) -> Run:
    inputs, outputs = Packing(jax.tree.map(jax.typeof, run)), Packing(jax.eval_shape(lambda: run()))
    trace = jax.make_jaxpr(lambda leaves: outputs.flatten(inputs.unflatten(leaves)()))
    jaxpr = trace(inputs.leaf_specs)

    def launch_batch(size: int, is_batched: list[bool], arguments: list[Array]) -> list[Array]:
        """Launch `size` runs. Each further `vmap` is folded into the one axis of runs."""

        def launch(arguments: list[Array]) -> list[Array]:
            roles = [Role.PER_RUN if flag else Role.COMMON for flag in is_batched]
            kernel = build_kernel(jaxpr, roles, backend.shared_limit, STEP_LOOP_DEPTH)
            check_kernel_is_efficient(executor, kernel)
            # Compiled at its first launch, since an enclosing `vmap` discards this kernel.
            get_launcher = functools.cache(lambda: backend.compile_kernel(kernel))
            return call_kernel(kernel, lambda *call: get_launcher()(*call), size, arguments)

        def launch_nested(outer_size: int, in_axes: PyTree, arguments: list[Array]) -> list[Array]:
            axes = [(axis == 0, flag) for axis, flag in zip(in_axes, is_batched, strict=True)]
            merged = list(map(functools.partial(_merge_axes, (outer_size, size)), arguments, axes))
            results = launch_batch(outer_size * size, list(map(any, axes)), merged)
            return [x.reshape(outer_size, size, *x.shape[1:]) for x in results]

        return override_vmap(launch, launch_nested)(arguments)

    results = launch_batch(1, [False] * len(run.constants), inputs.flatten(run))
    return outputs.unflatten(result[0] for result in results)


def _merge_axes(sizes: tuple[int, int], x: Array, has_axis: tuple[bool, bool]) -> Array:
    """Merge two leading batch axes of `sizes`. If `x` has only one, the other is broadcast."""
    if not any(has_axis):
        return x
    x = jnp.expand_dims(x, [axis for axis in range(2) if not has_axis[axis]])
    return jnp.broadcast_to(x, sizes + x.shape[2:]).reshape(sizes[0] * sizes[1], *x.shape[2:])
