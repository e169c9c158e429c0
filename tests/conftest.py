import os

import jax
import matplotlib
import pytest
from hypothesis import settings

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # test processes share a GPU
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:  # so that no command writes to the user's cache
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    jax.config.update("jax_enable_compilation_cache", False)
matplotlib.use("Agg")
jax.config.update("jax_enable_x64", True)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture
def compiles():
    """A list that grows by one with each program that XLA compiles."""
    events = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            events.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    with jax.default_device("cpu"):  # an accelerator also compiles the making of its zeros
        yield events
    jax.monitoring.unregister_event_duration_listener(listen)
