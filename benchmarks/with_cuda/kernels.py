"""Specialize a kernel's source for a case and compile it with NVRTC, which needs no GPU."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import problems
from benchmarks.cases import Case

BLOCK_SIZE = 128
ENTRY_POINT = "simulate_runs"

type Macros = dict[str, int | float | np.ndarray]


class Kernel(NamedTuple):
    """A CUDA source file and its parameters.

    Attributes:
        file_name: The source file, in this package.
        group_sizes: The supported numbers of threads per run. The first is the default.
        fields: The names of the records, in the order of the source's `Field`.
        make_macros: Returns the macros that describe the problem.
    """

    file_name: str
    group_sizes: tuple[int, ...]
    fields: tuple[str, ...]
    make_macros: Callable[[Case], Macros]


def _make_maze_macros(case: Case) -> Macros:
    tables = problems.make_maze()
    return {
        "HORIZON": case.horizon,
        "STATE_COUNT": len(tables.successor),
        "START_STATE": tables.start,
        "GOAL_STATE": np.flatnonzero(tables.terminal).item(),
        "SUCCESSORS": tables.successor,
        "REWARD": np.unique(tables.reward).item(),
        "SLIP": tables.slip,
        "EPSILON": problems.EPSILON,
    }


def _make_baird_macros(case: Case) -> Macros:
    return {"HORIZON": case.horizon, "INITIAL_WEIGHTS": problems.BAIRD_INITIAL_WEIGHTS}


def _make_walk_macros(case: Case) -> Macros:
    tables = problems.make_walk()
    return {
        "STATE_COUNT": len(tables.successor),
        "START_STATE": tables.start,
        "LEFT_REWARD": tables.reward[0],
        "RIGHT_REWARD": tables.reward[-1],
        "EXACT_VALUES": tables.compute_exact_values(case.horizon),
    }


_EPISODE_FIELDS = "episodes", "episode_length", "episode_return"
_KERNELS = {
    "maze fhq H=48": Kernel("maze_fhq.cu", (16, 8, 32), _EPISODE_FIELDS, _make_maze_macros),
    "baird fhtd H=100": Kernel("baird_fhtd.cu", (32,), ("value_error",), _make_baird_macros),
    "walk td": Kernel("walk_td.cu", (1,), ("value_error", *_EPISODE_FIELDS), _make_walk_macros),
}
GROUP_SIZES: dict[str, tuple[int, ...]] = {
    name: kernel.group_sizes for name, kernel in _KERNELS.items()
}


def get_kernel(case: Case) -> Kernel:
    """Look up the kernel of a case.

    Args:
        case: An undiscounted case whose name is a key of `GROUP_SIZES`.

    Returns:
        The kernel's description.

    Raises:
        ValueError: If no kernel implements `case`.
    """
    if case.name not in _KERNELS:
        raise ValueError(f"case must be one of {list(_KERNELS)}, got {case.name!r}")
    if case.discount != 1:
        raise ValueError(f"case.discount must be 1, got {case.discount}")
    return _KERNELS[case.name]


def format_source(
    case: Case, record_every: int | None = None, group_size: int | None = None
) -> str:
    """Assemble the translation unit of a case.

    Args:
        case: The case, whose settings, run count and step count become macros.
        record_every: The steps between records, or None to write only the final outcome.
        group_size: The threads per run, or None for the first of `GROUP_SIZES[case.name]`.

    Returns:
        CUDA C++ source that includes no headers.

    Raises:
        ValueError: If `case`, `record_every` or `group_size` is unsupported.
    """
    kernel = get_kernel(case)
    if group_size not in (None, *kernel.group_sizes):
        raise ValueError(f"group_size must be one of {kernel.group_sizes}, got {group_size}")
    if record_every is not None and (record_every < 1 or case.step_count % record_every):
        raise ValueError(
            f"record_every must be a positive divisor of step_count={case.step_count}, "
            f"got {record_every}"
        )
    macros = kernel.make_macros(case) | {
        "BLOCK_SIZE": BLOCK_SIZE,
        "GROUP_SIZE": group_size or kernel.group_sizes[0],
        "RUN_COUNT": case.run_count,
        "STEP_COUNT": case.step_count,
        "STEP_SIZE": float(case.step_size),
        "RECORD_EVERY": record_every or case.step_count,
        "WRITES_ALL_FIELDS": int(record_every is not None),
    }
    definitions = [
        f"#define {name} {', '.join(map(repr, np.ravel(value).tolist()))}"
        for name, value in macros.items()
    ]
    paths = [Path(__file__).with_name(name) for name in ("common.cuh", kernel.file_name)]
    return "\n".join([*definitions, *(path.read_text() for path in paths)])


def compile_case(
    case: Case, architecture: str, record_every: int | None = None, group_size: int | None = None
) -> bytes:
    """Compile the kernel of a case, with fused multiply-add enabled.

    Args:
        case: The case, whose name is a key of `GROUP_SIZES`.
        architecture: The target, such as "sm_90".
        record_every: The steps between records, or None to write only the final outcome.
        group_size: The threads per run, or None for the first of `GROUP_SIZES[case.name]`.

    Returns:
        The cubin.

    Raises:
        ValueError: If `case`, `record_every` or `group_size` is unsupported.
    """
    from cuda.core import Program, ProgramOptions

    source = format_source(case, record_every, group_size)
    options = ProgramOptions(arch=architecture, std="c++17", fma=True)
    return bytes(Program(source, code_type="c++", options=options).compile("cubin").code)
