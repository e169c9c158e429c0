"""Find the kernel compiler's back end for a device."""

import jax

from fhjax.execution.compiler.ir import UnsupportedError
from fhjax.execution.compiler.launch import Backend


class MissingPackageError(UnsupportedError):
    """The device could run a kernel if the `cuda` extra were installed."""


def get_backend(device: jax.Device) -> Backend:
    """Return the back end for `device`, or raise `UnsupportedError` if it has none."""
    if "cuda" not in device.client.platform_version:
        raise UnsupportedError(f"it needs an NVIDIA GPU, and the device is {device.device_kind}")
    try:
        from fhjax.execution.compiler import cuda

        return cuda.get_backend(device)
    except (ImportError, RuntimeError) as error:  # the latter from loading a shared library
        advice = 'run `pip install ".[cuda]"` in the checkout of fhjax'
        raise MissingPackageError(f"it needs cuda-core and NVRTC ({error}): {advice}") from error
