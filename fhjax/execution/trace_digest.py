"""Hash what a function computes, from its jaxpr and the constants that it closes over.

Each value is hashed from its primitive and its operands' hashes. Names, calls, barriers, the order
of independent equations and dead code do not affect it, so it is stable across most JAX versions.
"""

import contextlib
import dataclasses
import enum
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn

from fhjax._core.jaxprs import CALLS, split_while_inputs
from fhjax._core.random import is_key
from fhjax.execution.compiler.decompositions import decompose
from fhjax.execution.compiler.flatten import IDENTITIES, interpret_jaxpr

# These repeat the operands' and results' types, or are constant and exist in only some versions.
_IGNORED_PARAMS = frozenset({"impl", "num_streams", "weak_type"})

type _Constant = tuple[Any, ShapedArray, str]


@dataclasses.dataclass(frozen=True)
class TraceDigest:
    """The hash of a traced function.

    Attributes:
        text: The hash, in hexadecimal.
        has_callbacks: Whether the function calls back to Python, which the hash does not cover.
        is_complete: Whether the hash covers all that it does, so that its compiled code can be
            reused. It does not cover callbacks, side effects or parameters of unknown types.
        constants: The arrays that it closes over, each with its type and its hash.
    """

    text: str
    has_callbacks: bool
    is_complete: bool
    constants: list[_Constant] = dataclasses.field(compare=False)

    def has_changed_constants(self) -> bool:
        """Whether an array was mutated or deleted. Compiled code may read it in place."""
        return any(
            (isinstance(value, jax.Array) and value.is_deleted())
            or _hash_array(value, aval) != text
            for value, aval, text in self.constants
        )


def digest_function(function: Callable[..., Any], *arguments: Any) -> TraceDigest:
    """Trace and hash a function, bypassing JAX's trace cache.

    Args:
        function: A traceable function.
        *arguments: Its arguments, of which only the shapes and dtypes are used.

    Returns:
        The hash of its jaxpr and constants.
    """
    return digest_jaxpr(jax.make_jaxpr(lambda *args: function(*args))(*arguments))


def digest_jaxpr(jaxpr: Jaxpr) -> TraceDigest:
    """Hash a jaxpr whose constants are all concrete."""
    hasher = _Hasher()
    text = hasher.hash_param(jaxpr)
    is_complete = not (hasher.has_unknown_params or jaxpr.effects)
    arrays = [constant for constant in hasher.constants.values() if constant[1].ndim]
    return TraceDigest(text, hasher.has_callbacks, is_complete, arrays)


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _describe_type(aval: object) -> str:
    return f"{aval.dtype}{aval.shape}" if isinstance(aval, ShapedArray) else str(aval)


def _hash_array(value: Any, aval: ShapedArray) -> str:
    with jax.ensure_compile_time_eval():
        data = jax.random.key_data(value) if is_key(aval) else np.asarray(value, aval.dtype)
    return _hash(_describe_type(aval), hashlib.sha256(np.asarray(data).tobytes()).hexdigest())


class _Hasher:
    def __init__(self) -> None:
        self.has_callbacks, self.has_unknown_params, self._depth = False, False, 0
        self.constants: dict[tuple[int, ShapedArray], _Constant] = {}

    def hash_param(self, value: object) -> str:
        if isinstance(value, Jaxpr):
            types = [_describe_type(variable.aval) for variable in value.invars]
            with self._enter_body() as placeholders:
                return _hash(types, self._hash_jaxpr(value, [next(placeholders) for _ in types]))
        if isinstance(value, tuple | list):
            return _hash(*map(self.hash_param, value))
        if isinstance(value, np.generic | np.ndarray):
            value = value.tolist()
        if isinstance(value, enum.Enum | np.dtype | type):
            return _hash(np.dtype(value).name if isinstance(value, type) else value.name)
        if value is None or isinstance(value, int | float | str | list):
            return _hash(value)
        self.has_callbacks |= callable(value)
        self.has_unknown_params = True
        return _hash(type(value).__name__)

    def _hash_constant(self, value: Any, aval: ShapedArray) -> str:
        if (key := (id(value), aval)) not in self.constants:  # a loop is hashed several times
            self.constants[key] = value, aval, _hash_array(value, aval)
        return self.constants[key][-1]

    @contextlib.contextmanager
    def _enter_body(self) -> Iterator[Iterator[str]]:
        """Yield placeholder hashes for a body's inputs, identified by nesting depth and index."""
        self._depth += 1
        yield (_hash(self._depth, index) for index in itertools.count())
        self._depth -= 1

    def _hash_while(self, equation: JaxprEqn, inputs: list[str]) -> list[str]:
        """Hash a loop. An invariant carry is hashed as a constant, as JAX may hoist it."""
        cond_constants, body_constants, initial = split_while_inputs(equation, inputs)
        changing = list(range(len(initial)))
        while True:
            with self._enter_body() as placeholders:
                carry = [next(placeholders) if i in changing else x for i, x in enumerate(initial)]
                predicate = self._hash_jaxpr(equation.params["cond_jaxpr"], cond_constants + carry)
                body = self._hash_jaxpr(equation.params["body_jaxpr"], body_constants + carry)
            if all(body[i] != carry[i] for i in changing):
                break
            changing = [i for i in changing if body[i] != carry[i]]
        loop = _hash(predicate, [(initial[i], body[i]) for i in changing])
        return [_hash(loop, carry[i]) if i in changing else x for i, x in enumerate(initial)]

    def _hash_jaxpr(self, jaxpr: Jaxpr, inputs: list[str]) -> list[str]:
        return interpret_jaxpr(jaxpr, inputs, self._hash_constant, self._hash_equation)

    def _hash_equation(self, equation: JaxprEqn, inputs: list[str]) -> list[str]:
        name, params = equation.primitive.name, equation.params
        if name in IDENTITIES or not equation.outvars:
            return inputs[: len(equation.outvars)]
        if name in CALLS:
            return self._hash_jaxpr(params[CALLS[name]], inputs)
        if name == "scan":
            return self._hash_jaxpr(decompose(equation), inputs)
        if name == "cond":
            branches = [self._hash_jaxpr(branch, inputs[1:]) for branch in params["branches"]]
            outputs = zip(*branches, strict=True)
            return [x[0] if len(set(x)) == 1 else _hash(inputs[0], x) for x in outputs]
        if name == "while":
            return self._hash_while(equation, inputs)
        relevant = (k for k in sorted(params) if k not in _IGNORED_PARAMS and params[k] is not None)
        operation = _hash(name, inputs, [(k, self.hash_param(params[k])) for k in relevant])
        return [_hash(operation, i, _describe_type(v.aval)) for i, v in enumerate(equation.outvars)]
