"""A run's custom records, and the names that a result reserves."""

import inspect
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from fhjax._core.formatting import describe_value
from fhjax._core.pytree import StaticCallable
from fhjax.types import Key, PyTree

type RecordValue = ArrayLike | Mapping[str, RecordValue]
type Recorder = Callable[[PyTree], RecordValue] | Callable[[PyTree, Key], RecordValue]
type Recorders = Mapping[str, Recorder]

# Names that only some results use, such as "eval_return", are refused only in those results.
RESERVED_NAMES = frozenset(
    (
        "seed",
        "step",
        "episode",
        "episodes",
        "episode_length",
        "episode_return",
        "value_error",
        "diverged",
        "horizon_error",
        "final_weights",
        "final_steps",
        "h",
        "weight",
        "run",
    )
)


def convert_recorders(record: Recorders | None) -> dict[str, StaticCallable]:
    record = {} if record is None else record
    if not isinstance(record, Mapping) or not all(map(callable, record.values())):
        raise ValueError('record takes functions by name, as in {"weights": lambda p: p.weights}')
    for name, function in record.items():
        check_name("a record", name)
        _needs_key(name, function)
    return {name: StaticCallable(function) for name, function in record.items()}


def check_name(description: str, name: object, used_names: Collection[str] = ()) -> None:
    """Raise ValueError unless `name` is an identifier, and is not reserved or in `used_names`."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(
            f"{description} cannot be called {name!r}: use letters, digits and underscores"
        )
    if name in RESERVED_NAMES or name in used_names:
        raise ValueError(f"{description} cannot be called {name!r}, which results use: rename it")


def call_recorders(
    recorders: Mapping[str, StaticCallable],
    params: PyTree,
    make_key: Callable[[int], Key],
    used_names: Collection[str],
) -> dict[str, Array]:
    """Return the recorders' values by name, with a variable `name_key` for each entry of a dict.

    Args:
        recorders: The functions, by name.
        params: Their first argument.
        make_key: Maps the 32-bit hash of a name to the key of a recorder that takes one.
        used_names: The names of the run's other records.
    """
    values: dict[str, Array] = {}
    for name, function in recorders.items():
        keys = [make_key(zlib.crc32(name.encode()))] if _needs_key(name, function) else []
        for variable, value in _flatten_record(name, function(params, *keys)):
            description = "a record" if variable == name else f"an entry of the record {name!r}"
            check_name(description, variable, used_names)
            if variable in values:
                raise ValueError(
                    f"two records are called {variable!r}, as a dict's entry is stored as "
                    "<record name>_<key>: rename one"
                )
            values[variable] = value
    return values


def _flatten_record(name: str, value: RecordValue) -> Iterator[tuple[str, Array]]:
    if isinstance(value, Mapping):
        for key, entry in value.items():
            yield from _flatten_record(f"{name}_{key}", entry)
        return
    try:
        yield name, jnp.asarray(jnp.asarray(value), float)  # the first call rejects None and str
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the record {name!r} must be a number, an array or a dict of them, not "
            f"{describe_value(value)}"
        ) from error


def _needs_key(name: str, function: Callable[..., object]) -> bool:
    """Whether a recorder has a second required parameter. Raises ValueError if it has a third."""
    while isinstance(function, StaticCallable):
        function = function.function
    try:
        function = inspect.unwrap(function, stop=_has_fixed_parameters)
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # a built-in function with no signature
        return False
    for arguments in (["params"], ["params", "key"]):
        try:
            signature.bind(*arguments)
        except TypeError:
            continue
        return "key" in arguments
    raise ValueError(
        f"the function of the record {name!r} must take (params) or (params, key), not {signature}"
    )


def _has_fixed_parameters(wrapper: Callable[..., object]) -> bool:
    """False for a decorator such as `jax.jit`, which forwards `*args` to the wrapped function."""
    return inspect.isfunction(wrapper) and not wrapper.__code__.co_flags & inspect.CO_VARARGS
