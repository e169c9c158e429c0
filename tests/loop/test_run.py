"""`run`: its records, budgets, order of actions and input checks."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhjax as fh
from tests.support.helpers import (
    BAIRD,
    MAZE,
    WALK,
    assert_mean_is,
    make_maze_trial,
    make_walk_trial,
)

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 3)


def assert_trees_close(first, second):
    chex.assert_trees_all_close(first, second, atol=1e-12)


def stack_trees(runs):
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *runs)


class Corridor(NamedTuple):
    """A user's own environment, with only `reset` and `step`: three steps of random reward."""

    num_actions: int = 2

    def reset(self, key):
        return 0, jnp.eye(4)[0]

    def step(self, key, state, action):
        return fh.Step(state + 1, jnp.eye(4)[state + 1], jax.random.uniform(key), state == 2)


@pytest.mark.slow
def test_nested_vmap_under_jit_matches_eager_runs():
    def run_one(key, step_size):
        return fh.run(key, make_maze_trial(step_size=step_size), episodes=3)

    step_sizes = jnp.array([0.1, 0.5])
    batched = jax.jit(jax.vmap(jax.vmap(run_one, (0, None)), (None, 0)))(KEYS, step_sizes)
    assert_trees_close(
        batched, stack_trees(stack_trees(run_one(k, float(a)) for k in KEYS) for a in step_sizes)
    )


@pytest.mark.slow
def test_a_traced_discount_gets_its_own_exact_values():
    def run_one(discount):
        return fh.run(KEY, make_walk_trial(discount=discount), episodes=4).records["value_error"]

    assert_trees_close(
        jax.jit(jax.vmap(run_one))(jnp.array([0.3, 0.9])), stack_trees([run_one(0.3), run_one(0.9)])
    )


def test_record_interval_and_budget_unit_do_not_change_the_params():
    dense = fh.run(KEY, make_maze_trial(), episodes=5)
    sparse = fh.run(KEY, make_maze_trial(), episodes=5, record_every=3)
    lengths = dense.records["episode_length"]
    assert_trees_close(sparse.params, dense.params)
    assert_trees_close(
        sparse.records["episode_length"], jnp.array([lengths[:3].mean(), lengths[3:].mean()])
    )
    assert_trees_close(dense.records["episode_return"], -lengths)
    by_steps = fh.run(KEY, make_maze_trial(), steps=int(lengths.sum()))
    assert_trees_close(by_steps.params, dense.params)
    assert by_steps.records["episodes"][-1] == 5


def test_one_step_is_one_update():
    run = fh.run(KEY, make_maze_trial(horizon=1), steps=1)
    assert run.params.steps == 1
    assert run.params.weights.sum() == -0.3


def test_value_error_is_the_longest_horizon_against_dp():
    run = fh.run(KEY, make_walk_trial(), episodes=4)
    exact = fh.dp.state_values(WALK, fh.uniform_policy(), horizon=3)[-1]
    expected = np.sqrt(np.mean((run.params.weights[:, -1] - exact) ** 2))
    assert run.records["value_error"][-1] == pytest.approx(expected)


def test_a_time_limit_truncates_and_keeps_the_bootstrap():
    env = fh.envs.from_outcomes(np.ones((1, 1, 1)), 0, 1.0)
    learner = fh.td(fh.tabular(1), step_size=1.0, discount=0.5)
    run = fh.run(KEY, fh.Trial(env, learner, fh.uniform_policy(), time_limit=2), episodes=30)
    assert (run.records["episode_length"] == 2).all()
    assert run.params.weights.item() == pytest.approx(2)


def test_any_object_with_reset_and_step_is_an_environment():
    learner = fh.fhtd(fh.linear(4), horizon=2, step_size=0.2)
    trial = fh.Trial(Corridor(), learner, fh.uniform_policy())
    runs = jax.vmap(lambda key: fh.run(key, trial, episodes=100))(jax.random.split(KEY, 200))
    assert_mean_is(runs.params.weights[:, :3], [[0.5, 1], [0.5, 1], [0.5, 0.5]], bias=1e-6)
    assert_mean_is(runs.records["episode_return"].ravel() ** 2, 1.5**2 + 3 / 12)  # independent


@pytest.mark.parametrize(("constructor", "lengths"), [(fh.sarsa, {1, 3}), (fh.q_learning, {1, 2})])
def test_only_sarsa_selects_its_next_action_before_the_update(constructor, lengths):
    """The self-loop gives reward -1, so it is not greedy after one update."""
    env = fh.envs.from_outcomes(np.ones((1, 2, 1)), 0, [[[-1.0], [0.0]]], [[[False], [True]]])
    values = fh.tabular(1, 2, initial=[[0.1, 0.0]])
    trial = fh.Trial(env, constructor(values, step_size=1.0, discount=1.0), fh.epsilon_greedy(0.0))
    assert set(fh.run(KEY, trial, episodes=2).records["episode_length"].tolist()) == lengths


def make_nonterminating_trial():
    learner = fh.td(fh.tabular(2), step_size=0.1, discount=0.9)
    return fh.Trial(fh.envs.gridworld("SG"), learner, [[1.0, 0, 0, 0]] * 2)


def test_a_nonterminating_episode_raises_or_sets_stalled_under_jit():
    with pytest.raises(ValueError, match="had not ended after 1,000,000 steps"):
        fh.run(KEY, make_nonterminating_trial(), episodes=1)
    assert jax.jit(lambda key: fh.run(key, make_nonterminating_trial(), episodes=1))(KEY).stalled


def test_run_follows_the_callers_precision():
    with jax.enable_x64(False):
        assert fh.run(KEY, make_walk_trial(), episodes=2).params.weights.dtype == np.float32


V, Q = fh.tabular(34), fh.tabular(34, 4)
SETTINGS = {"horizon": 3, "step_size": 0.1}
UNIFORM = fh.uniform_policy()
MONTE_CARLO = fh.monte_carlo(fh.tabular(7), step_size=0.1, discount=0.9)
BAIRD_TD = fh.td(fh.tabular(7), step_size=0.1, discount=0.9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fh.Trial(WALK, fh.fhtd(V, **SETTINGS), fh.uniform_policy()), "num_states=34"),
        (lambda: fh.Trial(MAZE, fh.fhtd(V, **SETTINGS), fh.epsilon_greedy(0.1)), "action values"),
        (lambda: fh.Trial(MAZE, fh.fhq(Q, **SETTINGS), np.full((34, 4), 0.3)), "sums to 1.2"),
        (lambda: fh.Trial(MAZE, fh.fhq(Q, **SETTINGS), np.eye(4)), "a row per state"),
        (lambda: fh.Trial(BAIRD, BAIRD_TD, BAIRD.target_policy, fh.uniform_policy()), "biased"),
        (lambda: fh.run(KEY, fh.Trial(BAIRD, BAIRD_TD, fh.uniform_policy()), episodes=1), "ends"),
        (lambda: fh.Trial(BAIRD, MONTE_CARLO, fh.uniform_policy()), "never ends"),
        (
            lambda: fh.Trial(MAZE, fh.fh_sarsa(Q, **SETTINGS), UNIFORM, act_on="remaining"),
            "own policy",
        ),
        (lambda: fh.Trial(MAZE, fh.fhq(Q, **SETTINGS), UNIFORM, act_on="last"), "act_on must be"),
        (lambda: fh.Trial(MAZE, fh.fhq(Q, **SETTINGS), UNIFORM, UNIFORM), "its own target"),
        (lambda: fh.run(KEY, make_walk_trial()), "either steps or episodes"),
        (lambda: fh.run(KEY, make_walk_trial(), steps=0), "steps must be a whole number"),
        (lambda: fh.run(KEYS, make_walk_trial(), steps=1), "one key"),
        (lambda: fh.epsilon_greedy(1.5), "epsilon must be"),
    ],
)
def test_incompatible_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("act_on", "expected"), [("longest", 3), ("remaining", 7)])
def test_only_act_on_remaining_takes_the_terminal_reward_at_the_last_step(act_on, expected):
    """Action 0 gives reward 1, and action 1 gives reward 5 and terminates."""
    env = fh.envs.from_outcomes(np.ones((1, 2, 1)), 0, [[[1.0], [5.0]]], [[[False], [True]]])
    learner = fh.fhq(fh.tabular(1, 2, initial=20.0), horizon=3, step_size=1.0)
    trial = fh.Trial(env, learner, fh.epsilon_greedy(0.0), time_limit=3, act_on=act_on)
    assert fh.run(KEY, trial, episodes=20).records["episode_return"][-1] == expected


@pytest.mark.slow
def test_monte_carlo_raises_if_an_episode_exceeds_capacity():
    def make_trial(capacity):
        learner = fh.monte_carlo(fh.tabular(1), step_size=0.1, discount=0.9, capacity=capacity)
        env = fh.envs.from_outcomes(np.ones((1, 1, 1)), 0, 1.0)
        return fh.Trial(env, learner, fh.uniform_policy(), time_limit=5)

    assert not fh.run(KEY, make_trial(5), episodes=3).diverged
    for length in ({"episodes": 3}, {"steps": 30}):
        with pytest.raises(ValueError, match=r"after 4 steps.*Raise its capacity"):
            fh.run(KEY, make_trial(4), **length)
