"""Random programs with loops, branches and aliased updates, and the barriers that they need."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from fhjax.execution.compiler import barriers
from fhjax.execution.compiler.kernel import Role, build_kernel
from tests.execution.comparison import assert_kernel_matches_xla, evaluate_kernel, mark_slow_except
from tests.execution.host_backend import HostBackend

SHAPES = (2, 2), (3, 4), (4, 12), (6, 33), (2, 64)


def apply_statement(rng, arrays, depth):
    """Return `arrays` with some replaced. They have one shape, and integers make results exact."""
    x, y = (arrays[i] for i in rng.integers(len(arrays), size=2))
    row_count, column_count = x.shape
    i, j = (arrays[rng.integers(len(arrays))][0, k] % row_count for k in range(2))
    kind, seed = rng.integers(14 if depth else 11), rng.integers(2**32)

    def make_block(offset):
        return lambda arrays: apply_block(seed + offset, arrays, depth - 1)

    if kind == 11:
        return lax.cond(
            x[1, 1] % 2 == 0, make_block(0), make_block(1) if seed % 2 else list, arrays
        )
    if kind == 12:
        return lax.fori_loop(0, x[1, 0] % 3, lambda _, arrays: make_block(0)(arrays), arrays)
    if kind == 13:  # a loop that also reads an array from outside
        part = lax.fori_loop(0, 2, lambda _, part: make_block(0)([*part, y])[:-1], arrays[:-1])
        return [*part, x]
    result = [
        lambda: x,
        lambda: 3 * x + y,
        lambda: x + jnp.roll(y, 1, seed % 2),
        lambda: (x + 1).T.reshape(x.shape),
        lambda: lax.dynamic_update_index_in_dim(x, x[j] + y[i], i, 0),
        lambda: lax.dynamic_update_index_in_dim(x, x[j, ::-1] + 1, i, 0),
        lambda: lax.dynamic_update_slice(x, y[:-1, 1:] * 5, (i, j)),
        lambda: x.at[jnp.stack([i, j, i])].add(y[0] + x[1]),
        lambda: x.at[y[0] % row_count, x[1] % column_count].add(y[1]),
        lambda: x - y.sum(seed % 2, keepdims=True, dtype=x.dtype) + x.max(),
        lambda: jnp.where(y[0, 0] % 2 == 0, x + jnp.outer(y @ x[0], x[1]), y),
    ][kind]()
    target = rng.integers(len(arrays)) if seed % 3 == 0 else [a is x for a in arrays].index(True)
    return [result if index == target else array for index, array in enumerate(arrays)]


def apply_block(seed, arrays, depth):
    rng = np.random.default_rng(seed)
    for _ in range(2 + 2 * depth):
        arrays = apply_statement(rng, list(arrays), depth)
    return arrays


def run_program(seed, *arrays):
    return apply_block(seed, arrays, depth=2)


@pytest.mark.parametrize("seed", mark_slow_except(range(30), 1, 2))
def test_a_random_program_matches_xla(seed):
    shape, group_size = SHAPES[seed % len(SHAPES)], (1, 4, 8, 32, 64, 4)[seed % 6]
    arrays = list(np.random.default_rng(seed).integers(0, 1000, (3, 6, *shape), np.int32))
    function = functools.partial(run_program, seed)
    assert_kernel_matches_xla(function, arrays, [group_size], state_count=seed % 4)


def reverse_repeatedly(table):
    return lax.fori_loop(0, table[0], lambda _, table: table[::-1] + 1, table)


@pytest.mark.parametrize("dropped", [0, 1])
def test_the_host_harness_catches_a_missing_barrier(dropped, monkeypatch):
    """The loop needs one barrier between its loads and stores, and one between iterations."""
    insert_barriers = barriers.insert_barriers

    def insert_all_but_one(statements):
        insert_barriers(statements)
        (loop,) = (statement for statement in statements if statement.repeat_count is None)
        inserted = [statement for statement in loop.body if statement.kind is barriers.Kind.BARRIER]
        assert len(inserted) == 2
        loop.body.remove(inserted[dropped])

    tables = [np.arange(3, 19)[None]]
    evaluate = functools.partial(
        evaluate_kernel, reverse_repeatedly, tables, 4, backend=HostBackend()
    )
    with jax.default_device("cpu"):
        np.testing.assert_array_equal(evaluate()[0], tables[0][:, ::-1] + 3)
        monkeypatch.setattr(barriers, "insert_barriers", insert_all_but_one)
        with pytest.raises(jax.errors.JaxRuntimeError, match="data race"):
            evaluate()


def test_the_profile_counts_each_iteration_of_a_scan():
    def count_statements(length):
        jaxpr = jax.make_jaxpr(lambda x: lax.fori_loop(0, length, lambda _, x: jnp.sin(x), x))(1.0)
        return build_kernel(jaxpr, [Role.PER_RUN], shared_limit=0).profile.count_statements(1)

    assert count_statements(10_000) > 100 * count_statements(10)
