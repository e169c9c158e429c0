"""The built-in environments, and the validation of maps and outcome tables."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhjax as fh
from tests.support.helpers import BAIRD, MAZE, assert_mean_is, make_random_mdp

KEYS = jax.random.split(jax.random.key(0), 20_000)
MAP = "#####\n#S..#\n#.#G#\n#####"


def test_step_and_reset_sample_the_outcome_tables():
    env = make_random_mdp(np.random.default_rng(0))
    steps = jax.vmap(env.step, (0, None, None))(KEYS, 2, 1)
    probs = env.probs[2, 1]
    assert_mean_is(np.eye(4)[steps.obs], probs @ np.eye(4)[env.next_states[2, 1]])
    assert_mean_is(steps.reward, probs @ env.rewards[2, 1])
    assert_mean_is(steps.terminated, 0.2)
    assert_mean_is(np.eye(4)[jax.vmap(env.reset)(KEYS)[1]], 0.25)


def test_maze_transitions_include_slips_and_walls():
    assert MAZE.num_states == 34
    corner, right, below = MAZE.layout[1, 1], MAZE.layout[1, 2], MAZE.layout[2, 1]
    next_state = jax.vmap(MAZE.step, (0, None, None))(KEYS, corner, 1).obs
    assert_mean_is(
        next_state[:, None] == jnp.array([right, below, corner]), np.array([7, 3, 6]) / 16
    )


def test_goal_terminates_without_reset():
    env = fh.envs.gridworld("SG")
    assert tuple(env.step(KEYS[0], 0, 1)) == (1, 1, -1, True)
    assert tuple(env.step(KEYS[0], 0, 3)) == (0, 0, -1, False)


def test_baird_has_the_textbook_features():
    np.testing.assert_array_equal(BAIRD.features @ BAIRD.initial_weights, [3] * 6 + [12])
    assert BAIRD.step(KEYS[0], 3, 1).obs == 6


@pytest.mark.parametrize(
    "text", ["\ufeff" + MAP, MAP.replace("\n", "\r\n"), MAP.lower(), f"\n \n{MAP}  \n\n"]
)
def test_map_ignores_bom_line_endings_case_and_blank_lines(text):
    jax.tree.map(np.testing.assert_array_equal, fh.envs.gridworld(text), fh.envs.gridworld(MAP))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("S..\n.G", "ragged: line 2 has 2 cells"),
        ("S#G", "no goal is reachable"),
        ("S.#\n.#G", "no goal is reachable"),
        ("S..", "no goal"),
        ("..G", "no start"),
        ("S?G", "line 1 of the map has '\\?'"),
        ("\n", "empty"),
    ],
)
def test_gridworld_rejects_invalid_maps(text, message):
    with pytest.raises(ValueError, match=message):
        fh.envs.gridworld(text)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"probs": [[[0.5, 0.4]]]}, r"probs\[0\]\[0\] sums to 0.9"),
        ({"probs": [[[1.5, -0.5]]]}, "cannot be negative"),
        ({"next_states": 1}, "integers from 0 to 0"),
        ({"rewards": np.nan}, "NaN"),
        ({"rewards": [[1.0]]}, "the shape of probs"),
        ({"start": 3}, "start must be"),
    ],
)
def test_from_outcomes_rejects_invalid_tables(overrides, message):
    tables = {"probs": [[[0.5, 0.5]]], "next_states": 0, "rewards": 0.0}
    with pytest.raises(ValueError, match=message):
        fh.envs.from_outcomes(**tables | overrides)


def test_mountain_car_matches_gymnasium():
    env, reference = fh.envs.mountain_car(), gymnasium.make("MountainCar-v0").unwrapped
    rng = np.random.default_rng(0)
    states = rng.uniform(env.low, env.high, (3000, 2))
    actions = rng.integers(3, size=len(states))
    steps = jax.vmap(env.step, (None, 0, 0))(KEYS[0], states, actions)
    assert steps.terminated.any()
    assert (steps.obs[:, 0] == -1.2).any()
    for state, action, *step in zip(states, actions, *map(np.asarray, steps[1:]), strict=True):
        reference.state = state
        _, reward, terminated, *_ = reference.step(action)
        np.testing.assert_allclose(step[0], reference.state, atol=1e-14)
        assert step[1:] == [reward, terminated]
    starts, _ = jax.vmap(env.reset)(KEYS)
    assert_mean_is(starts, [-0.5, 0])
    assert_mean_is((starts[:, 0] + 0.5) ** 2, 0.2**2 / 12)


def test_cliff_walking_matches_gymnasium():
    env, reference = fh.envs.cliff_walking(-100), gymnasium.make("CliffWalking-v1").unwrapped.P
    for state, action in np.ndindex(37, 4):
        [(_, next_state, reward, terminated)] = reference[state][action]
        assert tuple(env.step(KEYS[0], state, action))[1:] == (next_state, reward, terminated)
    assert fh.envs.cliff_walking().step(KEYS[0], 36, 1).reward == -1000
    with pytest.raises(ValueError, match="at most 0"):
        fh.envs.cliff_walking(100)


def test_wind_depends_on_the_column_before_the_step():
    env = fh.envs.windy_gridworld()
    assert env.step(KEYS[0], env.layout[3, 2], 1).obs == env.layout[3, 3]
    assert env.step(KEYS[0], env.layout[3, 6], 1).obs == env.layout[1, 7]
    assert fh.dp.value_iteration(env).values[env.layout[3, 0]] == -15


def test_checkered_grid_has_the_reference_values():
    env = fh.envs.checkered_grid()
    values = fh.dp.state_values(env, fh.uniform_policy(), horizon=32)[-1]
    assert values[12] == pytest.approx(5.275, abs=1e-3)
    assert np.sqrt(np.mean(values[~env.terminal] ** 2)) == pytest.approx(6.202, abs=1e-3)
