"""Primitives that are rewritten, in JAX, in terms of simpler ones."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.extend.random import threefry_prng_impl

from fhjax._core.jaxprs import split_scan_inputs
from fhjax._core.random import is_key, threefry
from fhjax.execution.compiler.ir import UnsupportedError

KEY_STORAGE = np.dtype("uint64")  # with one element for a key, shape operations need no key rule


def decompose(equation: JaxprEqn) -> Jaxpr:
    """Return a closed jaxpr that computes what `equation` does."""
    name, avals = equation.primitive.name, [atom.aval for atom in equation.invars]
    function = functools.partial(DECOMPOSITIONS[name], equation)
    if name == "random_bits" and len(equation.outvars) > 1:
        raise UnsupportedError("random_bits with num_streams above 1 is not supported")
    if not name.startswith("random_"):
        return jax.make_jaxpr(function)(*avals)
    with jax.enable_x64(True):
        return jax.make_jaxpr(function)(*map(_get_storage_type, avals))


def _get_storage_type(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, KEY_STORAGE if is_key(aval) else aval.dtype)


def _decompose_scan(equation: JaxprEqn, *operands: Array) -> list[Array]:
    body, length = equation.params["jaxpr"], equation.params["length"]
    constants, start, stacked = split_scan_inputs(equation, list(operands))
    carry_count = len(start)

    def run_iteration(state: tuple) -> tuple:
        count, carry, stacks = state
        index = (length - 1 - count if equation.params["reverse"] else count).astype(np.uint32)
        slices = [lax.dynamic_index_in_dim(x, index, keepdims=False) for x in stacked]
        outputs = jaxpr_as_fun(body)(*constants, *carry, *slices)
        pairs = zip(stacks, outputs[carry_count:], strict=True)
        stacks = [lax.dynamic_update_index_in_dim(stack, new, index, 0) for stack, new in pairs]
        return count + 1, outputs[:carry_count], stacks

    stacks = [jnp.zeros_like(v.aval) for v in equation.outvars[carry_count:]]  # type: ignore[arg-type]
    state = np.int32(0), start, stacks
    if length:
        state = lax.while_loop(lambda state: state[0] < length, run_iteration, state)
    return state[1] + state[2]


def _decompose_cumulative(combine: Callable[..., Array], equation: JaxprEqn, x: Array) -> Array:
    axis, reverse = equation.params["axis"], equation.params["reverse"]
    if not (length := x.shape[axis]):
        return x

    def accumulate(count: Array, x: Array) -> Array:
        indices = (length - count, length - 1 - count) if reverse else (count - 1, count)
        previous, current = (lax.dynamic_index_in_dim(x, i, axis) for i in indices)
        return lax.dynamic_update_index_in_dim(x, combine(previous, current), indices[1], axis)

    return lax.fori_loop(np.uint32(1), np.uint32(length), accumulate, x)


def _decompose_arg_reduce(reduce: Callable[..., Array], equation: JaxprEqn, x: Array) -> Array:
    """The first NaN or, if there is none, the first extreme element."""
    (axis,), dtype = equation.params["axes"], equation.params["index_dtype"]
    is_extreme = (x == reduce(x, axis, keepdims=True)) | (x != x)
    indices = lax.broadcasted_iota(dtype, x.shape, axis)
    return jnp.where(is_extreme, indices, x.shape[axis] - 1).min(axis)


def _decompose_counters(equation: JaxprEqn) -> tuple[Array, Array]:
    shape = equation.params["shape"]
    return jnp.zeros(shape, np.uint32), lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def _wrap_key(words: Array) -> Array:
    return words[..., 0].astype(KEY_STORAGE) << 32 | words[..., 1].astype(KEY_STORAGE)


def _unwrap_key(key: Array) -> Array:
    return jnp.stack([(key >> 32).astype(np.uint32), key.astype(np.uint32)], -1)


def _map_scalars(function: Callable[..., Array], *operands: Array) -> Array:
    operands = tuple(jnp.broadcast_arrays(*operands))
    for _ in operands[0].shape:
        function = jax.vmap(function)
    return function(*operands)


def _decompose_bits(equation: JaxprEqn, keys: Array) -> Array:
    params = equation.params["bit_width"], equation.params["shape"]
    return _map_scalars(lambda key: threefry_prng_impl.random_bits(_unwrap_key(key), *params), keys)


def _decompose_split(equation: JaxprEqn, keys: Array) -> Array:
    shape = equation.params["shape"]
    return _wrap_key(_map_scalars(lambda k: threefry_prng_impl.split(_unwrap_key(k), shape), keys))


def _decompose_fold_in(equation: JaxprEqn, keys: Array, data: Array) -> Array:
    fold_in = threefry_prng_impl.fold_in
    return _wrap_key(_map_scalars(lambda key, x: fold_in(_unwrap_key(key), x), keys, data))


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "scan": _decompose_scan,
    "argmax": functools.partial(_decompose_arg_reduce, jnp.max),
    "argmin": functools.partial(_decompose_arg_reduce, jnp.min),
    "cumsum": functools.partial(_decompose_cumulative, lax.add),
    "cumprod": functools.partial(_decompose_cumulative, lax.mul),
    "cummax": functools.partial(_decompose_cumulative, lax.max),
    "cummin": functools.partial(_decompose_cumulative, lax.min),
    "clamp": lambda _, low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "one_minus_square": lambda _, x: (1 + x) * (1 - x),
    "logistic": lambda _, x: 1 / (1 + jnp.exp(-x)),
    "empty": lambda equation: jnp.zeros(equation.params["shape"], equation.params["dtype"]),
    "iota_2x32_shape": _decompose_counters,
    "threefry2x32": lambda _, *words: threefry(words[:2], words[2:]),
    "random_wrap": lambda _, words: _wrap_key(words),
    "random_unwrap": lambda _, keys: _unwrap_key(keys),
    "random_seed": lambda _, seeds: _wrap_key(_map_scalars(threefry_prng_impl.seed, seeds)),
    "random_bits": _decompose_bits,
    "random_split": _decompose_split,
    "random_fold_in": _decompose_fold_in,
}
