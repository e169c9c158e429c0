"""The workloads of `with_flax`, through the public API."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import fhjax as fh
from benchmarks.deep.with_flax import (
    ACTION_COUNT,
    EPSILON,
    HIDDEN_SIZE,
    HORIZON,
    LEARNING_RATE,
    NOISE,
)

LANDER = fh.envs.lunar_lander()


class NoiseEnvironment:
    num_actions = ACTION_COUNT

    def reset(self, key):
        return (), NOISE[0]

    def step(self, key, state, action):
        return self.step_from_bits(jax.random.bits(key), state, action)

    def step_from_bits(self, bits, state, action):
        return fh.Step((), jnp.asarray(NOISE)[bits % len(NOISE)], 1.0, False)


def _make_learner(n: int, optimizer: Callable, sparse_updates: bool) -> fh.Learner:
    values = fh.network(
        fh.MLP((HIDDEN_SIZE,)), optimizer, ACTION_COUNT, sparse_updates=sparse_updates
    )
    return fh.fhq_uncorrected(values, horizon=HORIZON, n=n, step_size=LEARNING_RATE)


def make_streaming_run(
    n: int, optimizer: Callable, run_count: int, step_count: int, sparse_updates: bool
) -> Callable[[], np.ndarray]:
    trial = fh.Trial(
        NoiseEnvironment(), _make_learner(n, optimizer, sparse_updates), fh.epsilon_greedy(EPSILON)
    )

    def run(key):
        params = fh.run(key, trial, steps=step_count).params
        return trial.learner.predict(params, jnp.full(8, 0.5))[0].max()

    run_batch = jax.jit(jax.vmap(run))
    return lambda: np.asarray(run_batch(jax.random.split(jax.random.key(0), run_count)))


def make_lander_training(n: int, step_count: int) -> Callable[[], None]:
    learner = _make_learner(n, optax.rmsprop, sparse_updates=True)
    trial = fh.Trial(LANDER, learner, fh.epsilon_greedy(EPSILON), time_limit=1000)
    run = jax.jit(lambda key: fh.run(key, trial, steps=step_count).records)
    return lambda: jax.block_until_ready(run(jax.random.key(0)))


def make_lander_simulation(env_count: int, step_count: int) -> Callable[[], None]:
    """Random actions. As is usual under vmap, every step computes a reset, used or not."""

    def step(state, keys):
        result = LANDER.step(keys[0], state, jax.random.randint(keys[1], (), 0, ACTION_COUNT))
        reset_state, _ = LANDER.reset(keys[2])
        state = jax.tree.map(
            lambda a, b: jnp.where(result.terminated, a, b), reset_state, result.state
        )
        return state, result.reward + result.obs.sum()

    @jax.jit
    def run(key):
        keys = jax.random.split(key, (step_count + 1, env_count, 3))
        return jax.lax.scan(jax.vmap(step), jax.vmap(LANDER.reset)(keys[0, :, 0])[0], keys[1:])

    return lambda: jax.block_until_ready(run(jax.random.key(0)))
