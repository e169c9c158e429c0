import jax
import pytest

from fhjax.execution import backends, caller_batching, kernel_executor
from tests.execution.host_backend import HostBackend


@pytest.fixture(autouse=True, scope="package")
def kernel_backend():
    """Kernels run on the GPU if there is one, and otherwise on the host."""
    with pytest.MonkeyPatch.context() as patch:
        if jax.default_backend() == "cpu":
            patch.setattr(backends, "get_backend", lambda _: HostBackend())
        yield


@pytest.fixture
def kernels(monkeypatch):
    """A list of the kernels that are generated."""
    generated, build_kernel = [], kernel_executor.build_kernel

    def record_kernel(*arguments, **options):
        generated.append(build_kernel(*arguments, **options))
        return generated[-1]

    for module in (kernel_executor, caller_batching):
        monkeypatch.setattr(module, "build_kernel", record_kernel)
    return generated
