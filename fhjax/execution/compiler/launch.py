"""Call a kernel from JAX, on XLA's own buffers."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from fhjax.execution.compiler.kernel import Kernel

type Launcher = Callable[[Any, Sequence[Any], int], None]  # of XLA's context, buffers and run count


class Backend(Protocol):
    """What compiles and launches kernels on one kind of device."""

    @property
    def platform(self) -> str:
        """JAX's name for the devices."""

    @property
    def shared_limit(self) -> int:
        """The bytes of shared memory that one block may have."""

    def compile_kernel(self, kernel: Kernel) -> Launcher:
        """Compile `kernel`, and return the function that launches it."""


def call_kernel(
    kernel: Kernel,
    launcher: Launcher,
    run_count: int,
    inputs: Sequence[Array],
    states: Sequence[Array] | None = None,
) -> list[Array]:
    """Evaluate the kernel for `run_count` runs, and return the jaxpr's outputs for each.

    Args:
        inputs: The jaxpr's inputs that are not state.
        states: The others. If None, their contents are undefined.
    """
    types = [jax.ShapeDtypeStruct((run_count, *v.shape), v.dtype) for v in kernel.outputs]
    aliased = [x for x in states or () if x.size]
    # As bytes, since a constant of keys has 64 bits whatever JAX's precision.
    constants = [np.ascontiguousarray(x).view(np.uint8) for x in kernel.constants]

    def launch(context: Any, outputs: list[Any], *arguments: Any) -> None:
        launcher(context, [*arguments[len(aliased) :], *outputs], run_count)

    scratch = jax.ShapeDtypeStruct((run_count, max(kernel.scratch_bytes, 1)), np.uint8)
    call = buffer_callback(
        launch,
        [*(spec for spec in types if spec.size), scratch],
        input_output_aliases={i: i for i in range(len(aliased))},
    )
    results = iter(call(*aliased, *constants, *(x for x in inputs if x.size)))
    return [next(results) if spec.size else jnp.zeros(spec.shape, spec.dtype) for spec in types]
