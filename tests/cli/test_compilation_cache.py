"""The command line's persistent compilation cache."""

import jax
import numpy as np
import pytest

from fhjax.cli.compilation_cache import use_compilation_cache
from tests.cli.test_cli import run_sweep

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def cache_root(tmp_path, monkeypatch):
    """Turn the cache on for every program, with `tmp_path` as the user's cache directory."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda *_, **__: tmp_path / "cache")
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    options = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": None,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    previous = {name: getattr(jax.config, name) for name in options}
    for name, value in options.items():
        jax.config.update(name, value)
    yield tmp_path / "cache"
    for name, value in previous.items():
        jax.config.update(name, value)


def count_cache_hits():
    """Compile a new function object, so that no cache in memory has it."""
    events = []
    jax.monitoring.register_event_listener(listen := lambda event, **_: events.append(event))
    try:
        with use_compilation_cache():
            assert jax.jit(lambda x: x + 1)(np.int32(1)).item() == 2
    finally:
        jax.monitoring.unregister_event_listener(listen)
    return events.count("/jax/compilation_cache/cache_hits")


def test_a_program_is_cached_and_a_damaged_entry_is_replaced(cache_root):
    assert (count_cache_hits(), count_cache_hits()) == (0, 1)
    (entry,) = cache_root.rglob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert (count_cache_hits(), count_cache_hits()) == (0, 1)
    assert jax.config.jax_compilation_cache_dir is None


def test_a_cache_that_cannot_be_written_is_skipped(cache_root):
    cache_root.touch()
    assert (count_cache_hits(), count_cache_hits()) == (0, 0)


@pytest.mark.parametrize("name", ["jax_compilation_cache_dir", "jax_enable_compilation_cache"])
def test_a_jax_setting_is_respected(cache_root, name):
    value = name.endswith("dir") and str(cache_root.with_name("own"))
    jax.config.update(name, value)
    with use_compilation_cache():
        assert jax.config.jax_compilation_cache_dir == (value or None)


@pytest.mark.slow
def test_the_sweep_command_writes_its_program_to_the_cache(cache_root):
    run_sweep("random-walk td --seeds 2 --steps 11")
    assert len(list(cache_root.rglob("jit_sweep-*-cache"))) == 1
