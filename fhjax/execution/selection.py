"""Choose among the executors, for a sweep and for a caller's own runs."""

import warnings
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import jax

from fhjax.execution.backends import MissingPackageError
from fhjax.execution.compiler.ir import UnsupportedError
from fhjax.execution.compiler.kernel import Kernel
from fhjax.execution.devices import Devices, get_default_devices
from fhjax.execution.executor import Executor
from fhjax.execution.kernel_executor import KernelExecutor
from fhjax.execution.program import Group, Program
from fhjax.execution.sequential_executor import SequentialExecutor
from fhjax.execution.vmap_executor import VmapExecutor

ExecutorName = Literal["auto", "sequential", "kernel", "vmap"]

# The platforms on which "auto" tries the kernel. "gpu" belongs here once `make gpu` has passed.
AUTO_KERNEL_PLATFORMS: tuple[str, ...] = ()


def check_executor_name(name: object) -> None:
    """Raise ValueError unless `name` is an `ExecutorName`."""
    if name not in (names := get_args(ExecutorName)):
        raise ValueError(f"executor must be one of {', '.join(names)}, not {name!r}")


def create_executor(
    name: ExecutorName, program: Program, groups: Sequence[Group], seed_count: int
) -> Executor:
    """Create the executor `name` on the default devices, resolving "auto" by their platform."""
    devices = get_default_devices()

    def create_kernel_executor() -> Executor:
        executor = KernelExecutor(program, groups, seed_count, devices)
        for branch in executor.kernels:
            check_kernel_is_efficient(name, branch.kernel)
        return executor

    if executor := try_kernel(name, devices, create_kernel_executor):
        return executor
    is_cpu = devices[0].platform == "cpu"
    if name == "sequential" or (name == "auto" and is_cpu):
        cpus = devices if is_cpu else tuple(jax.local_devices(backend="cpu"))
        return SequentialExecutor(program, groups, seed_count, cpus)
    return VmapExecutor(program, groups, seed_count, devices)


def try_kernel[T](name: ExecutorName, devices: Devices, build: Callable[[], T]) -> T | None:
    """Return `build()` if `name` selects the kernel, or None if "auto" falls back from it."""
    if name != "kernel" and not (name == "auto" and devices[0].platform in AUTO_KERNEL_PLATFORMS):
        return None
    try:
        return build()
    except UnsupportedError as error:
        if name == "kernel":
            message = f'executor="kernel" cannot run this trial: {error}. Use executor="vmap"'
            raise ValueError(message) from error
        if isinstance(error, MissingPackageError):
            warnings.warn(f"the kernel executor is not used, as {error}", stacklevel=2)
        return None


def check_kernel_is_efficient(name: ExecutorName, kernel: Kernel) -> None:
    """Raise `UnsupportedError` if `name` is "auto" and XLA should be faster than `kernel`."""
    if name == "auto" and not kernel.profile.suits_one_multiprocessor:
        raise UnsupportedError("a step has too much work for one multiprocessor")
