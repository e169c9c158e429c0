"""Short descriptions of values, for error messages and for printing parts."""

import dataclasses
import inspect

import jax
import numpy as np

_MAX_ITEMS, _MAX_CHARACTERS = 8, 80


def format_value(value: object) -> str:
    """Like `repr`, on one line, with an array as its type and shape."""
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        is_plain = not isinstance(value, jax.core.Tracer) and isinstance(value.dtype, np.dtype)
        if is_plain and not value.ndim:
            return repr(value.item())
        return f"{value.dtype}{list(value.shape)}"
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"<{'class' if inspect.isclass(value) else 'function'} {value.__name__}>"
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.repr]
        return _format_call(value, {name: getattr(value, name, None) for name in names})
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return _format_call(value, value._asdict())
    if isinstance(value, list) and len(value) > _MAX_ITEMS:
        return f"<list of {len(value):,}>"
    text = " ".join(repr(value).split())
    return text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "..."


def describe_value(value: object) -> str:
    """Return `format_value(value)` for an error message, or the type's name if that is long."""
    text = format_value(value)
    return text if len(text) <= _MAX_CHARACTERS else f"a {type(value).__name__}"


def _format_call(value: object, fields: dict[str, object]) -> str:
    arguments = (f"{name}={format_value(x)}" for name, x in fields.items() if x is not None)
    return f"{type(value).__name__}({', '.join(arguments)})"
