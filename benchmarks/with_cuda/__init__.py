"""Three cases as hand-written CUDA kernels in float64: the reference for speed on a GPU."""

from benchmarks.with_cuda.kernels import GROUP_SIZES, compile_case
from benchmarks.with_cuda.launch import make_sweep

__all__ = ["GROUP_SIZES", "compile_case", "make_sweep"]
