"""User code is compiled once, and never reused after what it reads has changed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhjax as fh
from tests.support.helpers import mark_slow, sweep


class Bandit:
    num_actions = 1

    def __init__(self, get_reward):
        self.get_reward = get_reward

    def reset(self, key):
        return jnp.int32(0), jnp.int32(0)

    def step(self, key, state, action):
        return fh.Step(state, state, self.get_reward(action), True)


def create_trial(get_reward):
    learner = fh.q_learning(fh.tabular(1, 1), step_size=1.0, discount=1.0)
    return fh.Trial(Bandit(get_reward), learner, fh.uniform_policy())


def learn_by_sweep(get_reward):
    results = sweep(lambda: create_trial(get_reward), seeds=1, steps=1, keep_params=True)
    return results["final_weights"].item()


def learn_by_run(get_reward):
    return fh.run(jax.random.key(0), create_trial(get_reward), steps=1).params.weights.item()


def create_aligned_array(value):
    """JAX reads an array in place if it is large, and aligned to 64 bytes."""
    buffer = np.full(1008, value)
    return buffer[-buffer.ctypes.data % 64 // 8 :][:1000]


@pytest.mark.parametrize("learn", [learn_by_sweep, mark_slow(learn_by_run)])
def test_equal_code_is_reused_until_an_array_of_the_compiled_program_changes(learn, compiles):
    first, second = create_aligned_array(3.0), create_aligned_array(3.0)
    assert learn(lambda action: jnp.asarray(first)[action]) == 3
    compiles.clear()
    assert learn(lambda action: jnp.asarray(second)[action]) == 3
    assert not compiles
    first[:] = 5
    assert learn(lambda action: jnp.asarray(second)[action]) == 3


@pytest.mark.slow
@pytest.mark.parametrize("learn", [learn_by_sweep, learn_by_run])
def test_each_call_has_its_own_side_effects(learn):
    def count_calls():
        actions = []
        learn(lambda action: jax.debug.callback(actions.append, action) or 1.0)
        jax.effects_barrier()
        return len(actions)

    assert (count_calls(), count_calls()) == (1, 1)


@pytest.mark.slow
def test_user_code_may_close_over_a_tracer():
    def learn(reward):
        return fh.run(jax.random.key(0), create_trial(lambda _: reward), steps=1).params.weights

    assert jax.vmap(learn)(jnp.array([2.0, 4.0])).ravel().tolist() == [2, 4]
