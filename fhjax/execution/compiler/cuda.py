"""The back end for NVIDIA GPUs: compile with NVRTC, and launch through the CUDA driver."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from cuda.bindings import driver, nvrtc
from cuda.core import Program, ProgramOptions

from fhjax.execution.compiler.builder import WARP_SIZE
from fhjax.execution.compiler.ir import UnsupportedError
from fhjax.execution.compiler.kernel import Kernel
from fhjax.execution.compiler.launch import Launcher

_ENTRY_POINT = "execute_runs"
_TEMPLATE = """\
#define GROUP_MASK {mask}
#define DEVICE __device__ __forceinline__
#define BUFFER(type, name, address, size) type* const name = address
#define LOAD(buffer, offset) buffer[offset]
#define STORE(buffer, offset, value) buffer[offset] = value
#define BARRIER() {barrier}
#define SHUFFLE(value, distance) __shfl_xor_sync(GROUP_MASK, +value, distance)
#define PREVENT_HOISTING(lane) asm volatile("" : "+r"(lane)); lane &= {group_size} - 1
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(count) PRAGMA(unroll count)
template <class To, class From> DEVICE To cast_bits(From from) {{
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}}
template <class T> DEVICE T choose(bool condition, T a, T b) {{ return condition ? a : b; }}
template <class T> DEVICE T* keep_in_register(T* pointer) {{
  asm("" : "+l"(pointer));  // or it is computed again for every access
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}}
{source}
extern "C" __global__ void __launch_bounds__({launch_bounds})
{name}({parameters}long long run_count) {{
  extern __shared__ __align__(16) unsigned char shared[];
  const unsigned group = {runs_per_block} > 1 ? threadIdx.x / {group_size} : 0;
  const long long run = (long long)blockIdx.x * {runs_per_block} + group;
  if (run < run_count)
    execute_run({arguments}shared + group * {shared_bytes}, run, threadIdx.x % {group_size});
}}
"""


def format_source(kernel: Kernel) -> str:
    """Return the CUDA source of `kernel`, with the macros it needs and an entry point."""
    size, types = kernel.group_size, kernel.pointer_types
    group_mask = f"({2**size - 1}u << (threadIdx.x & {WARP_SIZE - size}))"
    return _TEMPLATE.format(
        mask=group_mask if size < WARP_SIZE else "0xffffffffu",
        barrier="__syncthreads()" if size > WARP_SIZE else "__syncwarp(GROUP_MASK)",
        source=kernel.source,
        name=_ENTRY_POINT,
        # Only read-only memory is restricted, or a load could be moved across a barrier.
        parameters="".join(
            f"{c_type} {'__restrict__' * c_type.startswith('const')} pointer{i}, "
            for i, c_type in enumerate(types)
        ),
        arguments="".join(f"pointer{i}, " for i in range(len(types))),
        # With few threads a run, few warps are resident, so the compiler need not save registers.
        launch_bounds=f"{size * kernel.runs_per_block}{', 1' * (size <= 4)}",
        group_size=size,
        runs_per_block=kernel.runs_per_block,
        shared_bytes=kernel.shared_bytes,
    )


@functools.lru_cache(maxsize=256)
def compile_source(source: str, architecture: str) -> bytes:
    """Return the cubin for an `architecture` such as "sm_90". It needs no GPU and no driver."""
    options = ProgramOptions(arch=architecture, std="c++17", fma=False, disable_warnings=True)
    return bytes(Program(source, code_type="c++", options=options).compile("cubin").code)


@dataclasses.dataclass(frozen=True)
class CudaBackend:
    """A `Backend` for GPUs of one `architecture`, such as "sm_90"."""

    architecture: str
    shared_limit: int
    platform: str = "cuda"

    def compile_kernel(self, kernel: Kernel) -> Launcher:
        cubin = compile_source(format_source(kernel), self.architecture)
        return functools.partial(_launch, kernel, cubin)


@functools.cache
def get_backend(device: jax.Device) -> CudaBackend:
    """Return the back end for a JAX device."""
    capability = device.compute_capability.replace(".", "")
    if _call(driver.cuDriverGetVersion) // 1000 < nvrtc.nvrtcVersion()[1]:
        raise UnsupportedError("the NVIDIA driver is older than the installed NVRTC")
    if int(capability) not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise UnsupportedError(f"the installed NVRTC cannot compile for sm_{capability}")
    _call(driver.cuInit, 0)
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    handle = _call(driver.cuDeviceGet, device.local_hardware_id)
    shared_limit = _call(driver.cuDeviceGetAttribute, attribute, handle)
    return CudaBackend(f"sm_{capability}", shared_limit)


def _launch(
    kernel: Kernel, cubin: bytes, context: Any, buffers: Sequence[Any], run_count: int
) -> None:
    """Run on the calling thread's own stream, so that other threads' kernels overlap with this one.

    XLA's stream is drained first and the kernel is awaited, which keeps XLA's order of operations.
    """
    pointers = [buffer.__cuda_array_interface__["data"][0] for buffer in buffers]
    values = np.array([*pointers, run_count], np.uint64)
    addresses = values.ctypes.data + values.itemsize * np.arange(len(values), dtype=np.uint64)
    xla_stream = driver.CUstream(context.stream)
    stream = driver.CUstream(driver.CU_STREAM_PER_THREAD)
    cuda_context = _call(driver.cuStreamGetCtx, xla_stream)
    _call(driver.cuCtxPushCurrent, cuda_context)
    try:
        shared_bytes = kernel.shared_bytes * kernel.runs_per_block
        function = _load_function(cubin, shared_bytes, int(cuda_context))
        grid = -(-run_count // kernel.runs_per_block), 1, 1
        block = kernel.group_size * kernel.runs_per_block, 1, 1
        configuration = *grid, *block, shared_bytes, stream
        _call(driver.cuStreamSynchronize, xla_stream)
        _call(driver.cuLaunchKernel, function, *configuration, addresses.ctypes.data, 0)
        _call(driver.cuStreamSynchronize, stream)
    finally:
        _call(driver.cuCtxPopCurrent)


@functools.cache
def _load_function(cubin: bytes, shared_bytes: int, context_handle: int) -> driver.CUfunction:
    """Load into the current context, which `context_handle` identifies in the cache."""
    module = _call(driver.cuModuleLoadData, cubin)
    function = _call(driver.cuModuleGetFunction, module, _ENTRY_POINT.encode())
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _call(driver.cuFuncSetAttribute, function, attribute, shared_bytes)
    return function


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None
