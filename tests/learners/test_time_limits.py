"""Truncation must not bias the fixed-horizon n-step learners."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhjax as fh
from fhjax.logs import Log
from tests.support.helpers import assert_mean_is, mark_slow, sweep

KEY, UNIFORM = jax.random.key(0), fh.uniform_policy()
# Each step gives reward 1 and terminates with probability 1/4.
GEOMETRIC = fh.envs.from_outcomes([[[0.75, 0.25]]], 0, 1.0, [[[False, True]]])
CHAIN = fh.envs.gridworld("S...G")
ALWAYS_RIGHT = np.eye(4)[[1] * 5]


class WithoutTables:
    def __init__(self, env):
        self.num_actions, self.reset, self.step = env.num_actions, env.reset, env.step


def compute_expected(learner):
    return 4 * (1 - 0.75 ** np.array(learner.horizons))


def make_learner(horizon=6, n=4):
    return fh.fhtd(fh.tabular(1), horizon=horizon, n=n, step_size=0.01)


SARSA = fh.fh_sarsa(fh.tabular(1, 1), horizon=6, n=4, step_size=0.01)
CONTINUING = fh.envs.from_outcomes([[[0.75, 0.25]]], 0, [[[0.0, 1.0]]])
UNTIL_REWARD = fh.signal(lambda step: 1.0, until=lambda step: step.reward > 0)
CASES = {
    "two spans": (GEOMETRIC, make_learner(), {}),
    "monte carlo": (GEOMETRIC, make_learner(5, 5), {}),
    "action values": (GEOMETRIC, SARSA, {}),
    "no tables": (WithoutTables(GEOMETRIC), make_learner(), {}),
    "parallel": (GEOMETRIC, make_learner(), {"num_envs": 2}),
    "replay": (GEOMETRIC, fh.with_replay(make_learner(), capacity=500, batch_size=2), {}),
    "until": (CONTINUING, make_learner(), {"signal": UNTIL_REWARD}),
}


@pytest.mark.parametrize(
    ("env", "learner", "settings"),
    [case if name == "two spans" else mark_slow(*case) for name, case in CASES.items()],
    ids=list(CASES),
)
def test_a_time_limit_adds_no_bias(env, learner, settings):
    trial = fh.Trial(env, learner, UNIFORM, time_limit=5, **settings)
    results = sweep(lambda: trial, seeds=16, steps=20_000, keep_params=True)
    assert_mean_is(results["final_weights"], compute_expected(learner), bias=0.01)


def make_censored_log(seed, draw_limits):
    rng = np.random.default_rng(seed)
    lengths, limits = rng.geometric(0.25, 3000), draw_limits(rng, 3000)
    stops = np.minimum(lengths, limits).cumsum()
    terminated, truncated = np.zeros((2, stops[-1]), bool)
    terminated[stops - 1], truncated[stops - 1] = lengths <= limits, lengths > limits
    obs = np.zeros(stops[-1], int)
    return Log(obs, obs + 1.0, terminated=terminated, truncated=truncated, next_obs=obs)


@pytest.mark.parametrize(
    "draw_limits",
    [
        mark_slow(lambda rng, count: np.full(count, 5)),
        lambda rng, count: rng.choice([2, 6], count),
        mark_slow(lambda rng, count: rng.geometric(0.2, count)),
    ],
    ids=["one limit", "two limits", "random gaps"],
)
def test_truncations_in_a_log_add_no_bias(draw_limits):
    learner, logs = make_learner(), [make_censored_log(seed, draw_limits) for seed in range(16)]
    learned = [fh.logs.learn(KEY, learner, log).weights[0] for log in logs]
    assert_mean_is(learned, compute_expected(learner), bias=0.01)
    run = fh.run(KEY, fh.Trial(logs[0], learner), steps=len(logs[0]))
    np.testing.assert_allclose(run.params.weights[0], learned[0], atol=1e-12)


def test_a_window_longer_than_the_remaining_steps_is_skipped_even_if_it_terminates():
    """Horizon 1 sums one reward and horizon 3 sums two, which needs one remaining step."""
    learner = fh.fhtd(fh.tabular(1), horizon=3, n=2, step_size=1.0)
    for remaining_steps, expected in [(0, [1, 0]), (1, [1, 1])]:
        step = fh.Transition(0, 0, 1.0, 0, True, remaining_steps=remaining_steps)
        assert learner.update(learner.init(KEY, 0), step).weights[0].tolist() == expected
        targets = fh.returns.n_step(
            jnp.ones(1), jnp.zeros((1, 2)), terminated=True, horizon=3, n=2,
            remaining_steps=remaining_steps,
        )  # fmt: skip
        assert targets.weights[0].tolist() == expected


@pytest.mark.parametrize(
    ("env", "n"), [mark_slow(CHAIN, 3), (CHAIN, 6), mark_slow(WithoutTables(CHAIN), 3)]
)
def test_a_limit_that_truncates_no_episode_changes_nothing(env, n):
    learner = fh.fhtd(fh.tabular(5), horizon=6, n=n, step_size=1.0)
    run = fh.run(KEY, fh.Trial(env, learner, ALWAYS_RIGHT, time_limit=4), episodes=3)
    assert run.params.weights[:, -1].tolist() == [-4, -3, -2, -1, 0]


def test_a_limit_below_n_is_an_error_only_for_a_fixed_horizon():
    with pytest.raises(ValueError, match="time_limit=3 is less than n=4"):
        fh.Trial(GEOMETRIC, make_learner(), UNIFORM, time_limit=3)
    with pytest.raises(ValueError, match="at most 3 consecutive steps"):
        fh.logs.learn(KEY, make_learner(), make_censored_log(0, lambda _, n: np.full(n, 3)))
    learner = fh.td(fh.tabular(1), n=4, step_size=0.01, discount=1.0)
    trial = fh.Trial(GEOMETRIC, learner, UNIFORM, time_limit=3)
    results = sweep(lambda: trial, seeds=16, steps=20_000, keep_params=True)
    assert_mean_is(results["final_weights"], 4, bias=0.01)
