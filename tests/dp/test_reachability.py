"""Exact values and value errors ignore what no episode reaches."""

import flax.struct
import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import fhjax as fh
from fhjax.learners.heads import FixedHorizon
from fhjax.learners.n_step import NStep
from fhjax.learners.targets import NextAction, Target
from fhjax.loop.value_error import ErrorScorer, compute_exact_values
from tests.support.helpers import WALK, sweep

KEY = jax.random.key(0)
ADVANCE = np.tile([1.0, 0.0], (4, 1))
# Action 0 goes 0, 1, end. Action 1 goes from 0 to 2 and ends elsewhere. Nothing leads to 3.
REWARDS = np.array([[1.0, 2], [3, 4], [5, 6], [700, 800]])
FORK = fh.envs.from_outcomes(
    np.ones((4, 2, 1)),
    np.array([[1, 2], [1, 1], [2, 2], [3, 3]])[..., None],
    REWARDS[..., None],
    (np.arange(4) > 0)[:, None, None],
)


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def get_initial_error(trial):
    params, exact = trial.learner.init(KEY, 0), compute_exact_values(trial.resolved)
    scorer = ErrorScorer(trial.resolved, exact)
    error = scorer.compute_value_error(params)
    assert scorer.compute_horizon_errors(params)[-1] == error
    return error


def build_trial(policy, **options):
    return fh.Trial(FORK, fh.fhtd(fh.tabular(4), horizon=1, step_size=1.0), policy, **options)


def build_isolated_loop(loop_reward, start=0):
    """State 0 ends for -1, state 1 loops, state 2 leads to state 1, and state 3 to state 0."""
    next_states = np.array([0, 1, 1, 0])[:, None, None]
    rewards = np.array([-1.0, loop_reward, -1, -1])[:, None, None]
    terminated = (np.arange(4) == 0)[:, None, None]
    return fh.envs.from_outcomes(np.ones((4, 1, 1)), next_states, rewards, terminated, start=start)


@pytest.mark.parametrize(
    ("policy", "options", "expected"),
    [
        (fh.uniform_policy(), {}, [1.5, 3.5, 5.5]),
        (ADVANCE, {}, [1, 3]),
        (fh.uniform_policy(), {"time_limit": 1}, [1.5]),
        (fh.uniform_policy(), {"target_policy": ADVANCE}, [1, 3, 5]),
        (fh.uniform_policy(), {"signal": fh.first(lambda step: step.reward > 0)}, [1, 1, 1]),
    ],
)
def test_the_error_covers_the_states_that_the_behaviour_visits(policy, options, expected):
    assert get_initial_error(build_trial(policy, **options)) == pytest.approx(compute_rms(expected))


def test_the_error_omits_actions_that_the_behaviour_never_takes():
    learner = NStep(fh.tabular(4, 2), FixedHorizon(1), NextAction(), 1.0, 1.0)
    assert get_initial_error(fh.Trial(FORK, learner, ADVANCE)) == pytest.approx(compute_rms([1, 3]))


@pytest.mark.slow
def test_the_error_reaches_zero_in_sweeps_and_under_jit():
    results = sweep(lambda: build_trial(ADVANCE, time_limit=5), seeds=2, episodes=1)
    assert not results["value_error"].any()
    run = jax.jit(lambda trial: fh.run(KEY, trial, episodes=1))(build_trial(ADVANCE, time_limit=5))
    assert run.records["value_error"].item() == 0


SOLVERS = [
    lambda env: fh.dp.state_values(env, fh.uniform_policy(), horizon=None)[0],
    lambda env: fh.dp.action_values(env, fh.uniform_policy(), horizon=None)[0, :, 0],
    lambda env: fh.dp.optimal_action_values(env, horizon=None)[0, :, 0],
    lambda env: fh.dp.policy_evaluation(env, fh.uniform_policy()).values,
    lambda env: fh.dp.policy_iteration(env).values,
    lambda env: fh.dp.value_iteration(env, max_sweeps=100).values,
]


@pytest.mark.parametrize("solve", SOLVERS)
@pytest.mark.parametrize("loop_reward", [-1.0, 1.0])
def test_infinite_sum_raises_only_if_it_is_reachable(solve, loop_reward):
    np.testing.assert_allclose(solve(build_isolated_loop(loop_reward)), [-1, np.nan, np.nan, -2])
    with pytest.raises(ValueError, match="discount below 1"):
        solve(build_isolated_loop(loop_reward, start=2))


@pytest.mark.parametrize("solve", [fh.dp.policy_iteration, fh.dp.value_iteration])
def test_unreachable_infinite_optimum_does_not_affect_other_states(solve):
    rewards, terminated = [[[-1.0], [-2.0]], [[0.0], [1.0]]], [[[True], [True]], [[True], [False]]]
    env = fh.envs.from_outcomes(np.ones((2, 2, 1)), [[[0]], [[1]]], rewards, terminated)
    solution = solve(env)
    np.testing.assert_allclose(solution.values, [-1, np.nan])
    np.testing.assert_allclose(solution.policy[0], [1, 0])


def test_a_visited_state_without_a_value_is_an_error():
    terminated = [[[True], [False]], [[False], [True]]]
    env = fh.envs.from_outcomes(np.ones((2, 2, 1)), 1, -1.0, terminated)
    learner = fh.td(fh.tabular(2), step_size=0.1, discount=1.0)
    with pytest.raises(ValueError, match="visits state 1"):
        compute_exact_values(fh.Trial(env, learner, fh.uniform_policy(), ADVANCE[:2]).resolved)


def test_unreachable_cell_affects_neither_horizon_nor_plot():
    enclosed, plain = fh.envs.gridworld("S..#.\n..G##"), fh.envs.gridworld("S..##\n..G##")
    assert fh.dp.smallest_optimal_horizon(enclosed) == fh.dp.smallest_optimal_horizon(plain)
    values = fh.dp.optimal_action_values(enclosed, horizon=None)
    (ax,) = fh.analysis.plot_grid(enclosed, values, ax=Figure().subplots())
    assert ax.images[0].get_clim() == pytest.approx((-3, -1))


@pytest.mark.parametrize("base", [Target, NextAction])
@pytest.mark.parametrize("declaration", [{}, {"evaluates_policy": True}])
def test_a_custom_target_is_scored_only_if_it_evaluates_the_policy(base, declaration):
    members = {"value": lambda self, read_next, step, count: read_next().mean(-1), **declaration}
    target = flax.struct.dataclass(type("Custom", (base,), members))()
    learner = NStep(fh.tabular(4, 2), FixedHorizon(2), target, 0.5, 1.0)
    exact = compute_exact_values(fh.Trial(FORK, learner, fh.uniform_policy()).resolved)
    assert (exact is not None) == bool(declaration)


def test_tables_do_not_score_an_environment_that_overrides_step():
    class DoubledReward(fh.envs.FiniteMDP):
        def step(self, key, state, action):
            outcome = super().step(key, state, action)
            return outcome._replace(reward=2 * outcome.reward)

    learner = fh.fhtd(fh.tabular(5), horizon=2, step_size=0.1)
    trial = fh.Trial(DoubledReward(**vars(WALK)), learner, fh.uniform_policy())
    assert compute_exact_values(trial.resolved) is None
