"""Dynamic programming, compared with the Bellman equations and with known values."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fhjax as fh
from tests.support.helpers import BAIRD, MAZE, WALK, make_random_mdp


def compute_backup(env, next_values, discount):
    bootstrap = np.where(env.terminated, 0, discount * next_values[env.next_states])
    return (env.probs * (env.rewards + bootstrap)).sum(-1)


@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from([0.0, 0.9, 1.0]))
def test_values_satisfy_the_recursion_and_converge_with_horizon(seed, state_count, discount):
    rng = np.random.default_rng(seed)
    env, policy = make_random_mdp(rng, state_count), rng.dirichlet([1, 1], state_count)
    v = fh.dp.state_values(env, policy, horizon=150, discount=discount)
    q = fh.dp.optimal_action_values(env, horizon=150, discount=discount)
    previous_v = previous_q = np.zeros(state_count)
    for h in range(4):
        np.testing.assert_allclose(
            v[h], (policy * compute_backup(env, previous_v, discount)).sum(-1)
        )
        np.testing.assert_allclose(q[h], compute_backup(env, previous_q, discount))
        previous_v, previous_q = v[h], q[h].max(-1)
    infinite = {"horizon": None, "discount": discount}
    np.testing.assert_allclose(fh.dp.state_values(env, policy, **infinite), v[-1:], atol=1e-10)
    np.testing.assert_allclose(fh.dp.optimal_action_values(env, **infinite), q[-1:], atol=1e-10)


def test_optimal_values_are_those_of_the_best_deterministic_policy():
    env = make_random_mdp(np.random.default_rng(1))
    policies = itertools.product(np.eye(2), repeat=4)
    expected = np.max([fh.dp.state_values(env, table, horizon=None) for table in policies], 0)
    np.testing.assert_allclose(fh.dp.optimal_action_values(env, horizon=None).max(-1), expected)


def test_random_walk_and_maze_have_the_published_values():
    walk = fh.dp.state_values(WALK, fh.uniform_policy(), horizon=None)
    np.testing.assert_allclose(walk, [np.arange(1, 6) / 6])
    maze = fh.dp.optimal_action_values(MAZE, horizon=None)[0, MAZE.start_states[0]]
    assert maze.max() == pytest.approx(-61.770, abs=1e-3)


def make_loop_or_exit_env(loop_reward):
    rewards, terminated = [[[loop_reward], [-1.0]]], [[[False], [True]]]
    return fh.envs.from_outcomes(np.ones((1, 2, 1)), 0, rewards, terminated)


def test_zero_reward_cycle_can_be_optimal():
    assert fh.dp.optimal_action_values(make_loop_or_exit_env(0.0), horizon=None).tolist() == [
        [[0, -1]]
    ]


def test_infinite_optimal_value_raises():
    with pytest.raises(ValueError, match="optimal value is infinite"):
        fh.dp.optimal_action_values(make_loop_or_exit_env(1.0), horizon=None)


def test_undiscounted_evaluation_of_a_nonterminating_policy_raises():
    with pytest.raises(ValueError, match="never ends"):
        fh.dp.state_values(make_loop_or_exit_env(-1.0), [[1.0, 0.0]], horizon=None)


@pytest.mark.parametrize("deepening", [False, True])
def test_one_hot_linear_dp_finds_the_exact_values(deepening):
    policy, settings = fh.uniform_policy(), {"horizon": 4, "discount": 0.9}
    history = fh.dp.linear_weights(
        WALK, policy, np.eye(5), step_size=4.0, sweeps=60, deepening=deepening, **settings
    )
    exact = fh.dp.state_values(WALK, policy, **settings)
    np.testing.assert_allclose(history[-1].T, exact, atol=1e-12)


def test_deepening_avoids_the_transient_growth_on_baird():
    def compute_history(**options):
        arguments = BAIRD, BAIRD.target_policy, BAIRD.features
        settings = {"horizon": 100, "step_size": 0.5, "initial": BAIRD.initial_weights}
        return fh.dp.linear_weights(*arguments, sweeps=400, **settings, **options)

    assert abs(compute_history()).max() > 1e6
    assert abs(compute_history(deepening=True)).max() < 20


@given(st.integers(0, 10**6), st.integers(1, 5), st.sampled_from([0.9, 1.0]))
def test_iterative_methods_match_the_linear_solves(seed, state_count, discount):
    rng = np.random.default_rng(seed)
    env, policy = make_random_mdp(rng, state_count), rng.dirichlet([1, 1], state_count)

    def evaluate(policy):
        return fh.dp.state_values(env, policy, horizon=None, discount=discount)[0]

    evaluated = fh.dp.policy_evaluation(env, policy, discount=discount)
    np.testing.assert_allclose(evaluated.values, evaluate(policy), atol=1e-8)
    expected = np.max(
        [evaluate(table) for table in itertools.product(np.eye(2), repeat=state_count)], 0
    )
    for solve in (fh.dp.value_iteration, fh.dp.policy_iteration):
        solution = solve(env, discount=discount)
        np.testing.assert_allclose(
            [solution.values, evaluate(solution.policy)], [expected] * 2, atol=1e-8
        )


def test_value_iteration_does_not_overestimate_a_zero_reward_cycle():
    """State 0 can loop with reward 0, or take reward 1 followed by reward -2."""
    next_states, rewards = [[[0], [1]], [[1], [1]]], [[[0.0], [1.0]], [[-2.0], [-2.0]]]
    env = fh.envs.from_outcomes(np.ones((2, 2, 1)), next_states, rewards, [[[False]], [[True]]])
    assert fh.dp.value_iteration(env).values.tolist() == [0, -2]


def test_iterative_methods_reject_nonterminating_problems():
    with pytest.raises(ValueError, match="never ends"):
        fh.dp.policy_evaluation(make_loop_or_exit_env(-1.0), [[1.0, 0.0]])
    with pytest.raises(ValueError, match="use a discount below 1"):
        fh.dp.value_iteration(make_loop_or_exit_env(1.0), max_sweeps=100)


def test_greedy_policies_by_horizon_attain_the_optimal_values():
    optimal = fh.dp.optimal_action_values(MAZE, horizon=20)
    policies = fh.dp.greedy_policy(optimal)
    np.testing.assert_allclose(fh.dp.action_values(MAZE, policies, horizon=20), optimal)
    np.testing.assert_allclose(fh.dp.state_values(MAZE, policies, horizon=20), optimal.max(-1))
