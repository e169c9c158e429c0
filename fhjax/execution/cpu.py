"""Rewrite plain JAX so that XLA compiles a whole run into one native CPU function.

XLA does so if the loop holds no scatter, sort or library call. A step then costs tens of
nanoseconds, and not hundreds.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from fhjax._core import jaxprs
from fhjax._core.barriers import KEEPS_CPU_BARRIERS
from fhjax.execution.cpu_primitives import apply_cpu_rule

_MIN_LARGE_BYTES = 2**17
_NATIVE_PRIMITIVES = frozenset(
    """abs add and broadcast_in_dim clamp concatenate cond convert_element_type cos custom_jvp_call
    custom_vmap_call div dynamic_slice dynamic_update_slice eq exp floor gather ge gt integer_pow
    iota is_finite jit le log lt max min mul ne neg not optimization_barrier or pad platform_index
    pow random_bits random_seed random_split random_unwrap random_wrap reduce_and reduce_or rem
    reshape rev round scan select_n shift_left shift_right_logical sign sin slice split sqrt square
    squeeze stack stop_gradient sub tanh tile transpose unstack while xla_metadata_value xor
    bitcast_convert_type iota_2x32_shape""".split()  # noqa: SIM905
)


def call_for_cpu[T](function: Callable[[], T]) -> T:
    """Return `function()`, rewritten for a CPU. It remains correct on any platform."""
    return jaxprs.trace_closure(function)(rewrite_for_cpu)


def rewrite_for_cpu(equation: JaxprEqn, inputs: list[Array]) -> Sequence[Array]:
    name, params = equation.primitive.name, equation.params
    if name in jaxprs.CALLS and jaxprs.has_primitive([equation], ("while", "cond")):
        return jaxprs.evaluate_jaxpr(params[jaxprs.CALLS[name]], inputs, rewrite_for_cpu)
    if jaxprs.is_plain_loop(equation):
        predicate_constants, constants, start = jaxprs.split_while_inputs(equation, inputs)
        return lax.while_loop(
            lambda x: jaxprs.evaluate_jaxpr(params["cond_jaxpr"], predicate_constants + x)[0],
            lambda x: _call_on_one_thread(params["body_jaxpr"], constants + x),
            start,
        )
    if name == "cond" and not jaxprs.get_platforms(equation):
        branches = [functools.partial(_call_on_one_thread, jaxpr) for jaxpr in params["branches"]]
        return lax.switch(inputs[0], branches, inputs[1:])
    return apply_cpu_rule(equation, inputs)


def _call_on_one_thread(jaxpr: Jaxpr, inputs: list[Array]) -> list[Array]:
    """Evaluate the body of a loop or a branch, as part of one native function if it can be.

    XLA would otherwise split it up, to read two large arrays at once on two threads. That costs a
    microsecond a step, even to read one row of each.
    """
    body = functools.partial(jaxprs.evaluate_jaxpr, jaxpr, inputs, rewrite_for_cpu)
    arrays = (
        jaxprs.get_type(atom) for e in _iterate_cpu_equations(jaxpr.eqns) for atom in e.invars
    )
    if not KEEPS_CPU_BARRIERS or all(x.size * x.dtype.itemsize < _MIN_LARGE_BYTES for x in arrays):
        return body()
    closure, call = jaxprs.trace_closure(body), jax.jit(lambda closure: closure())
    if not all(map(_is_native, _iterate_cpu_equations(closure.jaxpr.eqns))):
        return closure()

    def call_with_hint(closure: jaxprs.Closure[list[Array]]) -> list[Array]:
        return set_xla_metadata(call(closure), xla_cpu_small_call="true", inlineable="false")

    return lax.platform_dependent(closure, cpu=call_with_hint, default=call)


def _iterate_cpu_equations(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for equation in equations:
        yield equation
        inners = list(jaxprs_in_params(equation.params))
        if ("cpu",) in (platforms := jaxprs.get_platforms(equation)):
            inners = [inners[platforms.index(("cpu",))]]
        for inner in inners:
            yield from _iterate_cpu_equations(inner.eqns)


def _is_native(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name in ("dot_general", "reduce_sum", "reduce_max", "reduce_min", "argmax"):
        return all(jaxprs.get_type(x).size < 4096 for x in equation.invars)  # else a library call
    return name in _NATIVE_PRIMITIVES
