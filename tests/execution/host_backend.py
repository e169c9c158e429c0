"""A back end that compiles generated kernels for the host, so that they are tested with no GPU."""

import ctypes
import dataclasses
import functools
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

RUNTIME = Path(__file__).with_name("host_runtime.h")
LOCK = threading.Lock()  # a library's emulated threads are its static state


@dataclasses.dataclass(frozen=True)
class HostBackend:
    shared_limit: int = 232_448  # an H100's
    platform: str = "cpu"

    def compile_kernel(self, kernel):
        arguments = "".join(f"({t})pointers[{i}], " for i, t in enumerate(kernel.pointer_types))
        source = f"""#define GROUP_SIZE {kernel.group_size}
#define SHARED_BYTES {kernel.shared_bytes}
#include "{RUNTIME}"
{kernel.source}
static void call_kernel_body() {{
  execute_run({arguments}shared_memory, current_run, current_lane);
}}
"""
        return functools.partial(launch, compile_library(source))


@functools.cache
def compile_library(source):
    """Undefined integer behaviour, which a GPU could resolve differently, is a trap."""
    checks = "-fsanitize=signed-integer-overflow,shift-exponent,float-cast-overflow"
    flags = ["-std=c++17", "-O0", "-w", "-ffp-contract=off", "-shared", "-fPIC"]
    flags += [checks, "-fno-sanitize-recover", "-fsanitize-undefined-trap-on-error"]
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernel.so")
        command = ["g++", *flags, "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=source, text=True, check=True)
        function = ctypes.CDLL(library).execute_runs
    function.restype, function.argtypes = ctypes.c_char_p, [ctypes.c_void_p, ctypes.c_longlong]
    return function


def launch(function, context, buffers, run_count):
    pointers = np.array([np.asarray(buffer).ctypes.data for buffer in buffers], np.uint64)
    with LOCK:
        if message := function(pointers.ctypes.data, run_count):
            raise AssertionError(message.decode())
