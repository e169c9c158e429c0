"""`run` under a caller's own transformations, on each executor."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhjax as fh
from tests.execution.comparison import mark_slow_except
from tests.support.helpers import WALK, make_walk_trial

KEYS = jax.random.split(jax.random.key(0), 3)


def run_walk(executor, key, step_size):
    learner = fh.fhtd(fh.tabular(5), horizon=7, n=2, step_size=step_size)
    trial = fh.Trial(WALK, learner, fh.uniform_policy())
    return fh.run(key, trial, steps=61, record_every=10, executor=executor)


def map_keys(run):
    return jax.vmap(run, (0, None))


TRANSFORMATIONS = {
    "one run": lambda run: run(KEYS[0], 0.1),
    "vmap": lambda run: jax.jit(map_keys(run))(KEYS, 0.1),
    "nested vmap": lambda run: jax.vmap(map_keys(run), (None, 0))(KEYS, np.array([0.1, 0.2])),
    "derivative": lambda run: jax.jacfwd(lambda x: map_keys(run)(KEYS, x).params.weights)(0.1),
}


@pytest.mark.parametrize("name", mark_slow_except(TRANSFORMATIONS, "vmap"))
def test_every_executor_gives_the_same_runs(name, kernels):
    def evaluate(executor):
        return jax.device_get(TRANSFORMATIONS[name](functools.partial(run_walk, executor)))

    jax.clear_caches()
    with jax.default_device("cpu"):
        expected = evaluate("sequential")
    chex.assert_trees_all_close(evaluate("vmap"), expected, atol=1e-12)
    assert not kernels
    chex.assert_trees_all_close(evaluate("kernel"), expected, atol=1e-12)
    assert kernels


@pytest.mark.slow
def test_the_kernel_keeps_its_precision_under_a_callers_float32():
    with jax.enable_x64(False):
        jitted = (jax.jit(functools.partial(run_walk, name)) for name in ("kernel", "vmap"))
        runs = [map_keys(run)(KEYS, 0.1) for run in jitted]
    chex.assert_trees_all_close(*runs, atol=1e-7)


def test_an_unsupported_primitive_is_named():
    record = {"median": lambda params: jnp.median(params.weights)}
    with pytest.raises(ValueError, match="primitive sort"):
        fh.run(KEYS[0], make_walk_trial(), steps=3, record=record, executor="kernel")
