"""Arrays, Gymnasium, gymnax and plain objects as environments."""

import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhjax as fh
from tests.support.helpers import assert_mean_is, sweep

RNG = np.random.default_rng(0)
TRANSITIONS, REWARDS = RNG.dirichlet(np.ones(4), (4, 2)), RNG.normal(size=(4, 2, 4))
TERMINAL_VALUE = np.array([5.0, -3.0, 2.0, 0.0])


@pytest.mark.parametrize("rewards", [REWARDS, REWARDS[..., 0]])
def test_from_arrays_matches_backward_induction(rewards):
    env = fh.envs.from_arrays(TRANSITIONS, rewards, terminal=[3], terminal_value=TERMINAL_VALUE)
    expected, values = [], TERMINAL_VALUE
    for _ in range(5):
        q = (TRANSITIONS * (rewards.reshape(4, 2, -1) + 0.9 * values)).sum(-1) * [
            [1],
            [1],
            [1],
            [0],
        ]
        expected.append(q)
        values = q.max(-1)
    np.testing.assert_allclose(fh.dp.optimal_action_values(env, horizon=5, discount=0.9), expected)


@pytest.mark.parametrize(
    ("make_learner", "settings"),
    [
        pytest.param(fh.fhtd, {}, marks=pytest.mark.slow),
        (fh.fhtd, {"n": 2}),
        pytest.param(fh.fhmc, {}, marks=pytest.mark.slow),
        pytest.param(fh.fhtd_lambda, {"trace_decay": 0.6}, marks=pytest.mark.slow),
    ],
)
def test_learners_bootstrap_from_the_terminal_value(make_learner, settings):
    def make_trial():
        learner = make_learner(fh.tabular(3), horizon=3, step_size=0.5, discount=0.9, **settings)
        return fh.Trial(env, learner, fh.uniform_policy())

    cycle = np.roll(np.eye(3), 1, 1)[:, None]
    env = fh.envs.from_arrays(cycle, [[1.0], [2.0], [4.0]], terminal_value=TERMINAL_VALUE[:3])
    results = sweep(make_trial, seeds=1, steps=600)
    assert results["horizon_error"].max() < 1e-9
    assert fh.dp.state_values(env, fh.uniform_policy(), horizon=1, discount=0.9)[0, 0] == 1 - 2.7


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"transitions": TRANSITIONS.swapaxes(0, 1)}, "swapaxes"),
        ({"transitions": TRANSITIONS / 2}, r"transitions\[0\]\[0\] sums to 0.5"),
        ({"rewards": np.ones(4)}, "rewards must be"),
        ({"rewards": REWARDS * np.nan}, "NaN"),
        ({"terminal": [4]}, "a terminal state must be"),
        ({"terminal": [0, 0, 0, 1]}, "mask of booleans"),
        ({"terminal_value": [1.0]}, "each of the 4 states"),
    ],
)
def test_from_arrays_rejects_invalid_arrays(overrides, message):
    with pytest.raises(ValueError, match=message):
        fh.envs.from_arrays(**{"transitions": TRANSITIONS, "rewards": REWARDS} | overrides)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FrozenLake-v1", {}),
        pytest.param("FrozenLake-v1", {"map_name": "8x8"}, marks=pytest.mark.slow),
        pytest.param("Taxi", {}, marks=pytest.mark.slow),
        pytest.param("CliffWalking-v1", {}, marks=pytest.mark.slow),
        pytest.param("CliffWalking-v1", {"is_slippery": True}, marks=pytest.mark.slow),
    ],
)
def test_from_gymnasium_matches_sampled_returns(name, options):
    reference, rng, horizon = (
        gymnasium.make(name, **options).unwrapped,
        np.random.default_rng(0),
        60,
    )
    env = fh.envs.from_gymnasium(reference)
    greedy = fh.dp.greedy_policy(fh.dp.optimal_action_values(env, horizon=None, discount=0.99)[0])
    policy = 0.9 * greedy + 0.1 / env.num_actions
    cumulative_probs = policy.cumsum(-1)

    def sample_return(seed):
        state, total = reference.reset(seed=seed)[0], 0.0
        for uniform in rng.random(horizon):
            state, reward, terminated, *_ = reference.step(
                int(cumulative_probs[state].searchsorted(uniform))
            )
            total += reward
            if terminated:
                break
        return total

    values = fh.dp.state_values(env, policy, horizon=horizon)[-1]
    assert_mean_is(
        list(map(sample_return, range(2000))), values[env.start_states] @ env.start_probs
    )
    assert env.terminal.any()
    fh.envs.check(env, steps=50)


def test_from_gymnasium_rejects_an_env_without_a_table():
    with pytest.raises(ValueError, match="toy-text"):
        fh.envs.from_gymnasium(gymnasium.make("CartPole-v1"))


@pytest.mark.slow
def test_fhq_learns_gymnax_four_rooms():
    gymnax = pytest.importorskip("gymnax", reason="it does not support the newest JAX")
    reference, params = gymnax.make("FourRooms-misc")
    env = fh.envs.from_gymnax(reference, params.replace(max_steps_in_episode=5))
    fh.envs.check(env, steps=50)

    def encode_cell(obs):
        return jax.nn.one_hot(13 * obs[0] + obs[1], 169)

    def make_trial():
        learner = fh.fhq(fh.linear(169, 4, encode_cell), horizon=40, step_size=0.5, discount=0.9)
        return fh.Trial(env, learner, fh.epsilon_greedy(0.1))

    results = sweep(make_trial, seeds=5, episodes=150)
    assert (results["episode_return"] == 1).all()  # gymnax's time limit ended none
    lengths = results["episode_length"].mean("seed")
    assert lengths[-20:].mean() < 50 < 200 < lengths[:5].mean()

    state, _ = env.reset(key := jax.random.key(0))
    deterministic = fh.envs.from_gymnax(reference, params.replace(fail_prob=0.0))
    step = deterministic.step(key, state.replace(pos=jnp.array([8, 8])), 1)
    assert step.terminated
    assert step.obs[:2].tolist() == [8, 9]  # the goal, and not the next episode's start


def make_corridor(**overrides):
    def step(key, state, action):
        next_state = jnp.clip(state + 2 * action - 1, 0, 3)
        return fh.Step(next_state, next_state, -1.0, next_state == 3)

    members = {"reset": lambda key: (0, 0), "step": step, "num_actions": 2, "num_states": 4}
    return types.SimpleNamespace(**members | overrides)


def test_sweep_accepts_any_object_with_reset_and_step():
    def make_trial():
        learner = fh.fhq(fh.tabular(4, 2), horizon=5, step_size=1.0)
        return fh.Trial(make_corridor(), learner, fh.epsilon_greedy(0.0))

    fh.envs.check(make_corridor())
    assert (sweep(make_trial, seeds=2, episodes=30)["episode_length"][:, -1] == 3).all()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"reset": lambda key: 0}, "the pair"),
        ({"step": lambda k, s, a: (s, s, 0.0, False, False)}, "must return fhjax.Step"),
        ({"step": lambda k, s, a: (s, s, 0.0, False) if a else None}, "jnp.where for `if`"),
        ({"step": lambda k, s, a: (s + 0.5, s, 0.0, False)}, "same structure, shapes and kind"),
        ({"step": lambda k, s, a: (s, s, jnp.ones((1, 1)), False)}, "reward must be"),
        ({"step": lambda k, s, a: (s, s, 0.0, 0)}, "terminated must be a bool scalar"),
        ({"step": lambda k, s, a: (s, s, jnp.nan, False)}, "NaN"),
        ({"step": lambda k, s, a: (s, s, RNG.random(), False)}, "same key gave different"),
        ({"num_states": 3}, "obs was 3"),
    ],
)
def test_check_reports_each_protocol_violation(overrides, message):
    with pytest.raises(ValueError, match=message):
        fh.envs.check(make_corridor(**overrides))


@pytest.mark.slow
def test_float64_sweep_accepts_a_float32_state():
    def step(key, state, action):
        state = state + jax.random.uniform(key)
        return fh.Step(state, state, 1, state[0] > 2)

    start = np.zeros(1, np.float32)
    env = types.SimpleNamespace(num_actions=1, step=step, reset=lambda key: (start, start))
    learner = fh.fhtd(fh.linear(1), horizon=2, n=2, step_size=0.1)
    results = sweep(lambda: fh.Trial(env, learner, fh.uniform_policy()), seeds=500, episodes=1)
    expected = np.e**2 - np.e  # the mean number of uniform samples whose sum exceeds 2
    assert_mean_is(results["episode_length"].values.ravel(), expected)
