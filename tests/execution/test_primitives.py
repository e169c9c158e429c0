"""Each primitive that the kernel compiler takes gives XLA's result."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fhjax._core.jaxprs import iterate_equations
from fhjax.execution.compiler.generate import PRIMITIVES
from fhjax.execution.compiler.ir import UnsupportedError
from fhjax.execution.compiler.kernel import Role, build_kernel
from fhjax.execution.compiler.scalars import C_TYPES, MATH_FUNCTIONS
from tests.execution.comparison import (
    assert_kernel_matches_xla,
    evaluate_kernel,
    evaluate_xla,
    mark_slow_except,
    trace_one_run,
)
from tests.execution.primitive_cases import CASES, POOL_SIZE, Sampler

POOL = np.random.default_rng(0).integers(-4, 5, (3, POOL_SIZE))


def draw_operands(dtype):
    """Every pair of edge cases, and random pairs. XLA's CPU flushes subnormals, so none is one."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        edges = [0, 0.5, 1, 1.5, 2.5, 3, 127.5, 256, 2.0**31, 2.0**32, 2.0**63, 2.0**64, np.inf]
        edges, others = [*edges, *(-x for x in edges), -0.0, np.nan], rng.normal(0, 3, (2, 200))
    else:
        bits = 8 * dtype.itemsize
        limit = 2 ** (bits - 1)
        edges = [0, 1, 2, 7, -1, -2, bits - 1, bits, bits + 1, limit - 1, -limit]
        others = rng.integers(-(2**63), 2**63, (2, 200))
    pairs = np.concatenate([np.array(list(itertools.product(edges, repeat=2))).T, others], 1)
    return list(pairs.astype(dtype)[:, None])


def apply_exact_operations(x, y):
    names = "eq ne lt le gt ge max min"
    names += " bitwise_and bitwise_or bitwise_xor" * (x.dtype.kind != "f")
    names += " add sub mul div rem" * (x.dtype.kind != "b")
    names += " shift_left shift_right_logical shift_right_arithmetic" * (x.dtype.kind in "iu")
    results = {name: getattr(lax, name)(x, y) for name in names.split()}
    names = {
        "f": "abs neg sign square floor ceil round is_finite",
        "i": "abs neg sign square bitwise_not",
        "u": "neg sign square bitwise_not",
        "b": "bitwise_not",
    }[x.dtype.kind]
    results |= {name: getattr(lax, name)(x) for name in names.split()}
    results |= {f"to {name}": lax.convert_element_type(x, name) for name in C_TYPES}
    results["select_n"] = lax.select_n((x > y).astype("int32") + (x >= y), x, y, x[::-1])
    if x.dtype.kind != "b":
        results["clamp"] = lax.clamp(y, x, y[::-1])
        results["bitcast"] = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
        results |= {f"power {n}": lax.integer_pow(x, n) for n in (0, 3, 6)}
    if x.dtype.kind == "f":
        results["round even"] = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
        results["nextafter"] = lax.nextafter(jnp.where(x == 0, 1, x), y)
    return results


def apply_math_functions(x, y):
    names = (name for name in (*MATH_FUNCTIONS, "logistic") if name != "log2")
    results = {name: getattr(lax, name)(x) for name in names}
    results |= {
        "log2": jnp.log2(x),
        "tanh derivative": jax.jvp(jnp.tanh, [x], [jnp.ones_like(x)])[1],
    }
    integers = jnp.clip(y, -3, 3).astype("int32")
    results |= {"integer exponent": lax.pow(x, integers), "reciprocal": lax.integer_pow(x, -2)}
    return results | {"pow": lax.pow(x, y), "atan2": lax.atan2(x, y)}


def evaluate_both(function, operands):
    names = sorted(jax.eval_shape(function, *(x[0] for x in operands)))
    actual = evaluate_kernel(function, operands, group_size=32)
    return zip(names, actual, evaluate_xla(function, operands), strict=True)


@pytest.mark.parametrize("dtype", mark_slow_except(C_TYPES, "int32", "float64"))
def test_exact_operations_match_xla_at_every_edge_case(dtype):
    for name, actual, expected in evaluate_both(apply_exact_operations, draw_operands(dtype)):
        is_normal = ~((abs(actual) > 0) & (abs(actual) < 1.2e-38)) if dtype == "float32" else True
        np.testing.assert_array_equal(actual[is_normal], expected[is_normal], name, strict=True)
        if actual.dtype.kind == "f":
            signs = (np.signbit(x[expected == 0]) for x in (actual, expected))
            np.testing.assert_array_equal(*signs, f"the sign of zero in {name}")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 2e-5)])
def test_math_functions_match_xla_to_rounding(dtype, tolerance):
    for name, actual, expected in evaluate_both(apply_math_functions, draw_operands(dtype)):
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=name)


def apply_case(case, seeds, pool):
    return [case(Sampler(seed, pool)) for seed in seeds]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize("group_size", mark_slow_except([1, 4, 64], 4))
def test_array_primitives_match_xla_on_random_shapes(case, group_size):
    function = functools.partial(apply_case, case, range(group_size, group_size + 3))
    assert_kernel_matches_xla(function, [POOL], [group_size])


@functools.cache
def trace_all_cases():
    jaxprs = [trace_one_run(functools.partial(apply_case, case, [1]), [POOL]) for case in CASES]
    for dtype in ("float32", "float64", "int8", "int64", "uint32", "bool"):
        jaxprs.append(
            trace_one_run(apply_exact_operations, [x[:, :9] for x in draw_operands(dtype)])
        )
    for dtype in ("float32", "float64"):
        jaxprs.append(trace_one_run(apply_math_functions, [x[:, :9] for x in draw_operands(dtype)]))
    return jaxprs


def test_the_cases_cover_every_primitive():
    equations = iterate_equations(eqn for jaxpr in trace_all_cases() for eqn in jaxpr.eqns)
    covered = {equation.primitive.name for equation in equations}
    covered.add("iota_2x32_shape")  # within the decomposition of keys
    if jax.__version_info__ < (0, 12):
        covered |= {"log2", "one_minus_square"}  # which it lacks
    assert PRIMITIVES - covered == set()


@pytest.mark.slow
def test_every_primitive_compiles_for_a_gpu():
    pytest.importorskip("cuda.core")
    from fhjax.execution.compiler import cuda

    for jaxpr in trace_all_cases():
        kernel = build_kernel(
            jaxpr, [Role.PER_RUN] * len(jaxpr.invars), shared_limit=0, group_size=16
        )
        assert cuda.compile_source(cuda.format_source(kernel), "sm_80").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jnp.sort, "primitive sort"),
        (lambda x: x.at[2].apply(jnp.negative), "scatter with a function"),
        (lambda x: x.astype("bfloat16"), "type bfloat16"),
        (lambda x: jax.debug.print("{}", x), "debug_.* has a side effect"),
        (lambda x: lax.bitcast_convert_type(x, "uint8"), "different widths"),
        (
            jax.vmap(lambda x: lax.while_loop(lambda x: x < 3, lambda x: x + 1, x)),
            "batched predicate",
        ),
        (lambda x: jax.random.bits(jax.random.key(x[0], impl="rbg")), "type key<rbg>"),
    ],
)
def test_an_unsupported_primitive_or_dtype_is_named_in_the_error(function, message):
    with pytest.raises(UnsupportedError, match=message):
        evaluate_kernel(function, [POOL], group_size=1)
