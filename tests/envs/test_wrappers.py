"""The adapters apply the wrappers of Gymnasium and gymnax, or raise an error that names them."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv
from gymnasium.spaces import Discrete

import fhjax as fh

KEY = jax.random.key(0)


def make_lake():
    return gymnasium.make("FrozenLake-v1", desc=["SFH", "FFG"], is_slippery=False)


class StateBonus(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + self.unwrapped.s


class CountBonus(gymnasium.RewardWrapper):
    step_count = 0

    def reward(self, reward):
        self.step_count += 1
        return reward + 1 / self.step_count


class StepPenalty(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward - 1, *rest


class PenaltyLake(FrozenLakeEnv):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward - 1, *rest


@pytest.mark.parametrize(
    "wrap",
    [
        wrappers.RecordEpisodeStatistics,
        StateBonus,
        lambda env: wrappers.ClipReward(wrappers.TransformReward(env, lambda r: 5 * r - 2), -1, 2),
        lambda env: wrappers.TransformAction(
            wrappers.TransformAction(env, lambda action: 3 - action, Discrete(4)),
            lambda action: action + 1,
            Discrete(2),
        ),
        lambda env: wrappers.TransformObservation(StateBonus(env), lambda s: (s + 2) % 6, None),
    ],
)
def test_from_gymnasium_reproduces_wrapped_episodes(wrap):
    wrapped, rng = wrap(make_lake()), np.random.default_rng(0)
    wrapped.reset(seed=0)
    env = fh.envs.from_gymnasium(wrapped)
    assert wrapped.unwrapped.s == 0
    assert env.num_actions == wrapped.action_space.n
    for _ in range(30):
        (state, _), terminated = wrapped.reset(), False
        assert env.start_states.tolist() == [state]
        for action in rng.integers(env.num_actions, size=20).tolist():
            outcome = state, action, 0
            state, reward, terminated, *_ = wrapped.step(action)
            actual = env.next_states[outcome], env.rewards[outcome], env.terminated[outcome]
            assert actual == (state, reward, terminated)
            if terminated:
                break


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (wrappers.NormalizeReward, "NormalizeReward overrides step"),
        (StepPenalty, "StepPenalty overrides step"),
        (lambda env: wrappers.StickyAction(env, 0.5), "StickyAction overrides reset"),
        (CountBonus, "CountBonus.* depends on earlier steps"),
        (wrappers.FlattenObservation, "FlattenObservation are not a permutation"),
        (lambda env: wrappers.TransformObservation(env, lambda s: s // 2, None), "permutation"),
        (lambda env: PenaltyLake(), "PenaltyLake overrides step"),
    ],
)
def test_from_gymnasium_rejects_dynamics_outside_the_table(wrap, message):
    with pytest.raises(ValueError, match=message):
        fh.envs.from_gymnasium(wrap(make_lake()))


@pytest.fixture
def gymnax():
    return pytest.importorskip("gymnax", reason="it does not support the newest JAX")


def test_gymnax_wrappers_apply_to_every_step_without_resets(gymnax):
    from gymnax.wrappers import purerl

    class Scaled(purerl.GymnaxWrapper):
        def reset(self, key, params=None):
            obs, state = self._env.reset(key, params)
            return 2 * obs, state

        def step(self, key, state, action, params=None):
            obs, state, reward, *rest = self._env.step(key, state, action, params)
            return 2 * obs, state, reward - 3, *rest

    inner, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=2)
    sticky = purerl.StickyActionWrapper(purerl.FlattenObservationWrapper(inner), 1.0)
    env = fh.envs.from_gymnax(purerl.LogWrapper(Scaled(sticky)), params)
    fh.envs.check(env, steps=20)

    (state, _), (_, inner_state), terminated = env.reset(KEY), inner.reset_env(KEY, params), False
    while not terminated:
        state, obs, reward, terminated = env.step(KEY, state, 1)  # the sticky action is 0
        expected_obs, inner_state, expected_reward, *_ = inner.step_env(KEY, inner_state, 0, params)
        np.testing.assert_allclose(obs, 2 * expected_obs, atol=1e-6)
        assert reward == expected_reward - 3
    assert inner_state.time > params.max_steps_in_episode

    learner = fh.fhq(fh.linear(4, 2), horizon=2, step_size=0.01)
    trial = fh.Trial(env, learner, fh.epsilon_greedy(0.1))
    assert (fh.sweep(lambda: trial, seeds=2, episodes=2)["episode_return"] < 0).all()


def test_from_gymnax_calls_the_step_of_a_subclass(gymnax):
    inner, params = gymnax.make("CartPole-v1")

    class Unrewarded(type(inner)):
        def step(self, key, state, action, params=None):
            obs, state, reward, *rest = super().step(key, state, action, params)
            return obs, state, jnp.zeros_like(reward), *rest

    env = fh.envs.from_gymnax(Unrewarded(), params.replace(max_steps_in_episode=1))
    step = env.step(KEY, env.reset(KEY)[0], 0)
    assert (step.reward, step.state.time) == (0, 1)


def test_from_gymnax_disables_custom_reset_logic(gymnax):
    inner, params = gymnax.make("DeepSea-bsuite")
    env = fh.envs.from_gymnax(inner, params.replace(max_steps_in_episode=1))
    state, _ = env.reset(KEY)
    expected_obs = inner.step_env(KEY, state, jnp.int32(0), params)[0]
    np.testing.assert_array_equal(env.step(KEY, state, 0).obs, expected_obs)
