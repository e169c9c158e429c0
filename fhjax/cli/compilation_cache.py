"""Keep compiled programs between commands, in JAX's persistent compilation cache."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache.compilation_cache import reset_cache

_DEFAULT_OPTIONS = {
    "jax_compilation_cache_max_size": 2**28,  # bytes; the least recently used are deleted
    "jax_persistent_cache_min_compile_time_secs": 0.1,
}
_ERROR_PATTERN = "Error (reading|writing) persistent compilation cache"


@contextlib.contextmanager
def use_compilation_cache() -> Iterator[None]:
    """Use the user's cache directory, unless JAX already has a directory or its cache is off."""
    if (
        jax.config.jax_compilation_cache_dir is not None
        or not jax.config.jax_enable_compilation_cache
    ):
        yield
        return
    cache_directory = platformdirs.user_cache_path("fhjax", appauthor=False) / "compiled"
    options = {k: v for k, v in _DEFAULT_OPTIONS.items() if k.upper() not in os.environ}
    options["jax_compilation_cache_dir"] = str(cache_directory)  # type: ignore[assignment]
    previous = {name: getattr(jax.config, name) for name in options}
    try:
        _update_config(options)
        with _handle_cache_errors(cache_directory):
            yield
    finally:
        _update_config(previous)


def _update_config(options: dict[str, Any]) -> None:
    for name, value in options.items():
        jax.config.update(name, value)
    reset_cache()


@contextlib.contextmanager
def _handle_cache_errors(cache_directory: Path) -> Iterator[None]:
    """JAX warns of a cache that it cannot use, and compiles. It never replaces a damaged entry."""
    show_other_warning = warnings.showwarning

    def show_warning(message: Warning | str, *arguments: Any) -> None:
        if not (match := re.match(_ERROR_PATTERN, str(message))):
            show_other_warning(message, *arguments)
        elif match[1] == "reading":  # the message does not name the entry's file
            with contextlib.suppress(OSError):
                for file in cache_directory.glob("jit_*"):
                    file.unlink()

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _ERROR_PATTERN)
        warnings.showwarning = show_warning  # type: ignore[assignment]
        yield
