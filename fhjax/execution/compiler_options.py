"""XLA's options for a sweep, on each platform."""

from collections.abc import Iterable

from fhjax._core.array_ops import UNROLL_LIMIT

type _Options = dict[str, str | int]


# A step is a few short kernels. A chunk of steps is launched as one graph, and they may overlap.
_GPU_OPTIONS: _Options = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE,CONDITIONAL"
    ),
    "xla_gpu_graph_min_graph_size": 1,
    "xla_gpu_command_buffer_unroll_loops": True,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


def get_compiler_options(platform: str, row_lengths: Iterable[int]) -> _Options:
    """Return the options for a sweep whose params have last axes of `row_lengths`."""
    if platform != "cpu":
        return _GPU_OPTIONS if platform == "gpu" else {}
    # Level 3 would unroll the loop that writes such a row into scalar code.
    has_short_rows = any(UNROLL_LIMIT <= length < 64 for length in row_lengths)
    return {
        "xla_backend_optimization_level": 2 if has_short_rows else 3,
        "xla_cpu_prefer_vector_width": 512,  # where the processor has it; the default is 256
        "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # each core has its own runs
    }
