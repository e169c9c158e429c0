"""Evaluate a function as a kernel, and compare it with XLA on the CPU."""

import jax
import numpy as np
import pytest

from fhjax.execution import backends
from fhjax.execution.compiler.kernel import Role, build_kernel
from fhjax.execution.compiler.launch import call_kernel


def mark_slow_except(values, *quick_values):
    """Return `values` as test parameters, all marked slow but `quick_values`."""
    return [x if x in quick_values else pytest.param(x, marks=pytest.mark.slow) for x in values]


def trace_one_run(function, arguments):
    return jax.make_jaxpr(function)(
        *(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in arguments)
    )


def evaluate_kernel(function, arguments, group_size, state_count=0, backend=None):
    """Each argument has a leading axis of runs. The first `state_count` are updated in place."""
    backend = backend or backends.get_backend(jax.devices()[0])
    roles = [Role.STATE] * state_count + [Role.PER_RUN] * (len(arguments) - state_count)
    jaxpr = trace_one_run(function, arguments)
    kernel = build_kernel(jaxpr, roles, shared_limit=backend.shared_limit, group_size=group_size)
    launcher = backend.compile_kernel(kernel)

    def call(*arguments):
        states, inputs = arguments[:state_count], arguments[state_count:]
        return call_kernel(kernel, launcher, len(arguments[0]), inputs, states)

    return jax.device_get(jax.jit(call)(*arguments))


def evaluate_xla(function, arguments):
    with jax.default_device("cpu"):
        jitted = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
        runs = [jax.tree.leaves(jitted(*run)) for run in zip(*arguments, strict=True)]
    return [np.stack(outputs) for outputs in zip(*runs, strict=True)]


def assert_kernel_matches_xla(function, arguments, group_sizes, state_count=0):
    """Exactly, so floats must be such that the order of a sum cannot change it."""
    expected = evaluate_xla(function, arguments)
    for group_size in group_sizes:
        actual = evaluate_kernel(function, arguments, group_size, state_count)
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            np.testing.assert_array_equal(*pair, f"output {index}, {group_size=}", strict=True)
