"""A scan of 1,000 steps over every step size and seed, repeated until the last run has ended."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import rlax

from benchmarks import problems
from benchmarks.maze_figure import EPISODE_COUNT, HORIZONS, SEED_COUNT, STEP_SIZES, save_results

SUCCESSOR, _, TERMINAL, START, SLIP = problems.make_maze()
POLICY = rlax.epsilon_greedy(problems.EPSILON)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
@functools.partial(jax.vmap, in_axes=(None, None, 0, 0))
def advance_runs(head_count, discount, step_size, carry):
    def step(carry, _):
        q, state, episode_count, step_count, key = carry
        key, act_key, move_key = jax.random.split(key, 3)
        action, uniform = POLICY.sample(act_key, q[-1, state]), jax.random.uniform(move_key)
        move = jnp.where(uniform < SLIP, jnp.int32(uniform * (4 / SLIP)), action)
        next_state = jnp.asarray(SUCCESSOR)[state, move]
        terminated = jnp.asarray(TERMINAL)[next_state]
        compute_errors = jax.vmap(rlax.q_learning, (0, *[None] * 3, 0))
        delta = compute_errors(
            q[-head_count:, state], action, -1.0, discount * ~terminated, q[:head_count, next_state]
        )
        q = q.at[-head_count:, state, action].add(step_size * delta)
        step_count += episode_count < EPISODE_COUNT
        return (
            q,
            jnp.where(terminated, START, next_state),
            episode_count + terminated,
            step_count,
            key,
        ), None

    return jax.lax.scan(step, carry, length=1000)[0]


def run_sweep(head_count, head_offset, discount):
    step_sizes = STEP_SIZES.repeat(SEED_COUNT)
    run_count = len(step_sizes)
    q = jnp.zeros((run_count, head_count + head_offset, len(TERMINAL), 4))
    keys = jax.random.key(head_count)
    carry = (
        q,
        *(np.full(run_count, initial) for initial in (START, 0, 0)),
        jax.random.split(keys, run_count),
    )
    while carry[2].min() < EPISODE_COUNT:
        carry = advance_runs(head_count, discount, step_sizes, carry)
    return carry[3].reshape(-1, SEED_COUNT) / EPISODE_COUNT


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    learners = [(H, 1, 1.0) for H in HORIZONS], [(1, 0, 1 - 1 / H) for H in HORIZONS]
    save_results(np.array([[run_sweep(*settings) for settings in row] for row in learners]))
