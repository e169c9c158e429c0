"""Baird's counterexample and mountain car."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import rlax

from benchmarks.cases import Case
from benchmarks.problems import (
    BAIRD_FEATURES,
    BAIRD_INITIAL_WEIGHTS,
    EPSILON,
    TILE_COUNT,
    TILING_COUNT,
)


def compute_state_value_errors(values, reward, next_values):
    bootstraps = jnp.concatenate([jnp.zeros(1), next_values[:-1]])
    return jax.vmap(rlax.td_learning, (0, None, None, 0))(values, reward, 1.0, bootstraps)


def make_baird_run(case: Case) -> Callable[[jax.Array], jax.Array]:
    x = jnp.asarray(BAIRD_FEATURES)

    def step(carry, next_state):
        w, state = carry
        delta = (
            7 * (next_state == 6) * compute_state_value_errors(x[state] @ w, 0.0, x[next_state] @ w)
        )
        return (w + case.step_size * jnp.outer(x[state], delta), next_state), None

    def run(key):
        states = jax.random.randint(
            key, (case.step_count + 1,), 0, 7
        )  # as under the behaviour policy
        initial_carry = jnp.tile(BAIRD_INITIAL_WEIGHTS[:, None], case.horizon), states[0]
        w, _ = jax.lax.scan(step, initial_carry, states[1:])[0]
        return jnp.sqrt(jnp.mean((x @ w[:, -1]) ** 2))

    return run


def make_mountain_car_run(case: Case) -> Callable[[jax.Array], jax.Array]:
    compute_errors = jax.vmap(rlax.q_learning, (1, None, None, None, 1))
    tilings = jnp.arange(TILING_COUNT)

    def find_active_tiles(position, velocity):
        position_index = jnp.int32((position + 1.2) / 1.8 * TILE_COUNT * TILING_COUNT)
        velocity_index = jnp.int32((velocity + 0.07) / 0.14 * TILE_COUNT * TILING_COUNT)
        column = (position_index + tilings) // TILING_COUNT
        row = (velocity_index + 3 * tilings % TILING_COUNT) // TILING_COUNT
        return (tilings * (TILE_COUNT + 1) + column) * (TILE_COUNT + 1) + row

    def step(carry, _):
        w, position, velocity, episode_count, key = carry
        key, act_key, reset_key = jax.random.split(key, 3)
        tiles = find_active_tiles(position, velocity)
        q = w[tiles].sum(0)
        action = rlax.epsilon_greedy(EPSILON).sample(act_key, q[:, -1])
        velocity = (velocity + (action - 1) * 0.001 - 0.0025 * jnp.cos(3 * position)).clip(
            -0.07, 0.07
        )
        position = (position + velocity).clip(-1.2, 0.6)
        velocity = jnp.where(position == -1.2, velocity.clip(0), velocity)
        terminated = position >= 0.5
        next_q = w[find_active_tiles(position, velocity)].sum(0)
        delta = compute_errors(q[:, 1:], action, -1.0, 1.0 * ~terminated, next_q[:, :-1])
        w = w.at[tiles, action, 1:].add(case.step_size * delta)
        position = jnp.where(terminated, sample_start_position(reset_key), position)
        return (w, position, velocity * ~terminated, episode_count + terminated, key), None

    def sample_start_position(key):
        return jax.random.uniform(key, minval=-0.6, maxval=-0.4)

    def run(key):
        w = jnp.zeros((TILING_COUNT * (TILE_COUNT + 1) ** 2, 3, case.horizon + 1))
        return jax.lax.scan(
            step, (w, sample_start_position(key), 0.0, 0, key), length=case.step_count
        )[0][3]

    return run
