"""Compile times, resources and instruction counts of generated kernels. No GPU is needed."""

import time
from collections.abc import Iterator

import jax
import numpy as np

from benchmarks import cases, sass, with_cuda, with_fhjax
from benchmarks.cases import Case
from benchmarks.timing import Row
from fhjax.execution.compiler import cuda
from fhjax.execution.compiler.kernel import Kernel
from fhjax.execution.kernel_executor import BranchKernel
from fhjax.execution.program import Program
from fhjax.loop.budget import Budget
from fhjax.sweeps.grid import Grid
from fhjax.sweeps.plan import Plan

A100, H100 = cuda.CudaBackend("sm_80", 166_912), cuda.CudaBackend("sm_90", 232_448)


def generate_kernel(case: Case, backend: cuda.CudaBackend, group_size: int | None = None) -> Kernel:
    """Return the kernel that `sweep` would launch for `case`."""
    trial, options = with_fhjax.make_trial(case), with_fhjax.get_budget(case)
    budget = Budget.create(options["steps"], None, options["record_every"], 1)
    with jax.enable_x64(True):
        plan = Plan(lambda: trial, Grid({}, lambda: trial), budget, {})
        program = Program(plan.structures, budget, np.dtype("float64"), False)
        devices = tuple(jax.devices()[:1])
        return BranchKernel(program, 0, devices, backend, group_size).kernel


def compile_kernel(kernel: Kernel, backend: cuda.CudaBackend) -> bytes:
    return cuda.compile_source(cuda.format_source(kernel), backend.architecture)


def measure_kernels(match: str) -> Iterator[Row]:
    """Generated kernels: seconds to trace, generate and compile, registers, and spills"""
    for case in (case for case in cases.GPU_CASES if match in case.name):
        row: Row = {"case": case.name}
        for backend in (A100, H100):
            jax.clear_caches()
            start_time, name = time.perf_counter(), backend.architecture
            cubin = compile_kernel(kernel := generate_kernel(case, backend), backend)
            row |= {"threads": kernel.group_size, f"{name} s": time.perf_counter() - start_time}
            registers, _, spill_count = sass.get_resource_usage(cubin)
            row |= {f"{name} registers": registers, f"{name} spills": spill_count}
        yield row | {
            "shared bytes": kernel.shared_bytes,
            "instructions": sass.count_step_instructions(cubin),
        }


def count_instructions(match: str) -> Iterator[Row]:
    """Instructions in the step loop for sm_90, at the hand-written kernel's threads per run"""
    for case in (case for case in cases.MAIN_CASES if match in case.name):
        for group_size in with_cuda.GROUP_SIZES[case.name]:
            cubins = {
                "generated": compile_kernel(generate_kernel(case, H100, group_size), H100),
                "hand-written": with_cuda.compile_case(case, "sm_90", group_size=group_size),
            }
            counts = {name: sass.count_step_instructions(cubin) for name, cubin in cubins.items()}
            yield {"case": case.name, "threads": group_size, **counts}
