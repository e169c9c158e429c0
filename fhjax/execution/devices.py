"""The local devices, and the division of a batch of runs among them."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from fhjax._core.memory import get_available_memory
from fhjax.types import PyTree

type Devices = tuple[jax.Device, ...]

REPLICATED, BY_RUN = PartitionSpec(), PartitionSpec("runs")


def get_default_devices() -> Devices:
    """Return this process's devices, or those that `jax.default_device` names."""
    default = jax.default_device.value
    if default is None or isinstance(default, str):
        return tuple(jax.local_devices(backend=default))
    return (default,)


def get_memory_limit(devices: Devices) -> int:
    """Return the bytes that each device can allocate. Those with no limit divide the host's."""
    statistics = (None if device.platform == "cpu" else device.memory_stats() for device in devices)
    limits = [(counters or {}).get("bytes_limit") for counters in statistics]
    return min(limit or get_available_memory() // len(devices) for limit in limits)


@functools.cache
def get_sharding(devices: Devices, spec: PartitionSpec) -> NamedSharding:
    """Return `REPLICATED` or `BY_RUN` as a sharding over `devices`."""
    mesh = jax.sharding.Mesh(np.array(devices), ("runs",), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, spec)


def jit_over_devices(function: Callable, specs: PyTree, devices: Devices) -> jax.stages.Wrapped:
    """Jit `function` so that each device calls it on its shard of the runs.

    Args:
        specs: `REPLICATED` or `BY_RUN` for each part of the argument. Results are `BY_RUN`.
    """
    by_run = get_sharding(devices, BY_RUN)

    def call_on_each_device(argument: PyTree) -> PyTree:
        """Empty arrays are made on each device, as JAX 0.11.2 crashes on being passed one."""
        leaves, treedef = jax.tree.flatten(argument)
        leaf_specs = jax.tree.leaves(jax.tree.broadcast(specs, argument))

        def make_empty(x: jax.Array, spec: PartitionSpec) -> jax.Array:
            return jnp.zeros(get_sharding(devices, spec).shard_shape(x.shape), x.dtype)

        def call(*shards: PyTree) -> PyTree:
            triples = zip(leaves, leaf_specs, shards, strict=True)
            filled = [shard if x.size else make_empty(x, spec) for x, spec, shard in triples]
            return function(jax.tree.unflatten(treedef, filled))

        sharded = jax.shard_map(
            call, mesh=by_run.mesh, in_specs=tuple(leaf_specs), out_specs=BY_RUN, check_vma=False
        )
        return sharded(*(x if x.size else None for x in leaves))

    return jax.jit(
        function if len(devices) == 1 else call_on_each_device,
        in_shardings=(jax.tree.map(functools.partial(get_sharding, devices), specs),),
        out_shardings=by_run,
    )
