"""The lunar lander, compared with data recorded from Gymnasium's LunarLander-v3."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import fhjax as fh
from fhjax.envs.lander.dynamics import Kinematics
from fhjax.envs.lander.task import LanderState
from fhjax.envs.lander.vector2d import Vec
from tests.support import lander_reference
from tests.support.helpers import assert_mean_is
from tests.support.lander_reference import POLICIES, classify_outcome

ENV, REFERENCE = fh.envs.lunar_lander(), dict(np.load(lander_reference.FILE))
KEYS = jax.random.split(jax.random.key(0), 2000)


@pytest.fixture(autouse=True)
def use_float32():
    with jax.enable_x64(False):
        yield


def select_heuristic_action(obs):
    """Gymnasium's controller: tilt toward the pad, and hover higher the farther away it is."""
    x, y, dx, dy, angle, spin, *legs = obs
    is_flying = sum(legs) == 0
    turn = is_flying * ((jnp.clip(x / 2 + dx, -0.4, 0.4) - angle) / 2 - spin)
    lift = (is_flying * (0.55 * abs(x) - y) - dy) / 2
    return jnp.select([lift > jnp.maximum(abs(turn), 0.05), turn < -0.05, turn > 0.05], [2, 3, 1])


@jax.jit
def run_episode(key, policy):
    def select_action(key, obs):
        return jnp.array([select_heuristic_action(obs), jax.random.randint(key, (), 0, 4), 0])[
            policy
        ]

    return fh.rollout(key, ENV, select_action, 1000)


@jax.jit
def evaluate_policy(keys, policy):
    def evaluate_episode(key):
        episode = run_episode(key, policy)
        last = episode.terminated, episode.rewards[episode.length - 1], episode.obs[-1]
        return episode.rewards.sum(), episode.length, classify_outcome(jnp, *last)

    return jax.vmap(evaluate_episode)(keys)


def test_free_flight_matches_box2d():
    def simulate(bodies, noise, actions):
        def step(state, inputs):
            result = ENV.step_with_noise(inputs[0], state, inputs[1])
            return result.state, (result.obs, result.reward)

        velocities = [Vec(*velocity) for velocity in bodies[:, 3:5]]
        motion = Kinematics(Vec(*bodies[0, :2]), list(bodies[:, 2]), velocities, list(bodies[:, 5]))
        return jax.lax.scan(step, LanderState.create(motion, jnp.zeros(11)), (noise, actions))[1]

    inputs = (
        REFERENCE["flight_bodies"],
        REFERENCE["flight_noise"],
        REFERENCE["flight_actions"].astype(int),
    )
    obs, rewards = jax.jit(jax.vmap(simulate))(*inputs)
    np.testing.assert_allclose(obs, REFERENCE["flight_obs"], rtol=0, atol=1e-3)
    np.testing.assert_allclose(rewards, REFERENCE["flight_rewards"], rtol=0, atol=0.01)


def test_start_distribution_matches_gymnasium():
    actual, expected = jax.jit(jax.vmap(ENV.reset))(KEYS)[1], REFERENCE["first"]
    assert_mean_is(expected[:, 2:4], [0, -0.2 * 2 / 15])
    assert all(stats.ks_2samp(np.array(actual[:, i]), expected[:, i]).pvalue > 1e-6 for i in (2, 3))
    # The initial force sets the two velocities, and the other components are linear in them.
    fit, *_ = np.linalg.lstsq(np.c_[expected[:, 2:4], np.ones(len(expected))], expected)
    np.testing.assert_allclose(np.c_[actual[:, 2:4], np.ones(len(actual))] @ fit, actual, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
def test_returns_lengths_and_outcomes_match_gymnasium(policy):
    returns, lengths, outcomes = jax.device_get(evaluate_policy(KEYS, POLICIES.index(policy)))
    expected_returns = REFERENCE[f"{policy}_return"]
    standard_error = np.hypot(returns.std(), expected_returns.std()) / 1000**0.5  # n = 1000
    assert abs(returns.mean() - expected_returns.mean()) < 3 * standard_error
    assert np.median(lengths) == pytest.approx(np.median(REFERENCE[f"{policy}_length"]), rel=0.1)
    for index in range(4):
        expected = np.mean(REFERENCE[f"{policy}_outcome"] == index)
        assert np.mean(outcomes == index) == pytest.approx(expected, abs=0.04)


@pytest.mark.slow
def test_lander_passes_the_conformance_check_in_float64():
    with jax.enable_x64(True):
        fh.envs.check(ENV)


def test_step_rejects_an_action_out_of_range():
    with pytest.raises(ValueError, match="action is 4"):
        ENV.step(KEYS[0], jax.eval_shape(ENV.reset, KEYS[0])[0], 4)


@pytest.mark.slow
def test_animation_has_one_frame_per_interval(tmp_path):
    episode = run_episode(KEYS[0], POLICIES.index("no_op"))
    fh.analysis.animate_lander(episode, every=20).save(tmp_path / "fall.gif", writer="pillow")
    with Image.open(tmp_path / "fall.gif") as gif:
        assert gif.n_frames == -(-episode.length // 20)
