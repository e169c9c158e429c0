"""Allocate a kernel's buffers, launch it and copy its records to the host, through CuPy."""

import math
import timeit
from collections.abc import Callable

import numpy as np

from benchmarks import problems
from benchmarks.cases import Case
from benchmarks.with_cuda.kernels import BLOCK_SIZE, ENTRY_POINT, compile_case, get_kernel

# Candidates for the maze's persistent grid. More blocks hide latency, and fewer fit the caches.
_BLOCKS_PER_MULTIPROCESSOR = 1, 2, 3, 4, 6, 8


def make_sweep(
    case: Case, *, record_every: int | None = None, group_size: int | None = None
) -> Callable[[], np.ndarray]:
    """Compile a case for the current GPU and allocate its device buffers.

    For the maze, this also times the kernel at up to six grid sizes and selects the fastest. The
    results do not depend on the grid size.

    Args:
        case: The case, whose name is a key of `GROUP_SIZES`.
        record_every: The steps between records, which every call writes and copies to the host.
            With None, it writes and copies only the final outcome.
        group_size: The threads per run, or None for the first of `GROUP_SIZES[case.name]`.

    Returns:
        A function that executes all runs and returns one float64 per run: the episode count for
        the maze, and the final root-mean-square value error for the other problems.

    Raises:
        ValueError: If `case`, `record_every` or `group_size` is unsupported.
    """
    import cupy

    kernel, device = get_kernel(case), cupy.cuda.Device()
    cubin = compile_case(case, f"sm_{device.compute_capability}", record_every, group_size)
    shape = (len(kernel.fields), case.step_count // record_every) if record_every else (1, 1)
    records = cupy.empty((*shape, case.run_count), np.float64)
    module = cupy.cuda.Module()
    module.load(cubin)
    function = module.get_function(ENTRY_POINT)

    runs_per_block = BLOCK_SIZE // (group_size or kernel.group_sizes[0])
    block_count = math.ceil(case.run_count / runs_per_block)
    arguments = (records,)

    def launch_grid(grid_size: int) -> None:
        function((grid_size, 1, 1), (BLOCK_SIZE, 1, 1), arguments)
        device.synchronize()

    if case.problem == "maze":
        multiprocessor_count = device.attributes["MultiProcessorCount"]
        grid_sizes = {
            min(block_count, multiprocessor_count * count) for count in _BLOCKS_PER_MULTIPROCESSOR
        }
        table_size = problems.make_maze().successor.size * case.horizon
        arguments += (cupy.empty((max(grid_sizes) * runs_per_block, table_size), np.float64),)
        block_count = _find_fastest_grid_size(launch_grid, grid_sizes)

    def run_sweep() -> np.ndarray:
        launch_grid(block_count)
        return records.get()[0, -1]

    return run_sweep


def _find_fastest_grid_size(launch_grid: Callable[[int], None], grid_sizes: set[int]) -> int:
    def measure_seconds(grid_size: int) -> float:
        return min(timeit.repeat(lambda: launch_grid(grid_size), repeat=2, number=1))

    return min(grid_sizes, key=measure_seconds)
