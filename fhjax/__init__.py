"""Fixed-horizon and classic temporal-difference learning in JAX."""

import lazy_loader

# The names in __init__.pyi load on first use, so `fhjax --help` does not wait for JAX.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        from importlib import metadata

        return metadata.version("fhjax")
    return _load(name)
