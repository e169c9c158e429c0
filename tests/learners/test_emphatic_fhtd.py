"""The off-policy recipe, against a NumPy transcription and exact values."""

import jax
import numpy as np
import pytest

import fhjax as fh
from tests.support.helpers import BAIRD, assert_mean_is, sweep

HORIZON, STEP_SIZE, DISCOUNT = 7, 0.2, 0.9


def compute_reference_weights(features, transitions, open_counts):
    """Return the weights [H, m] after each step. The closed heads copy the last open one."""
    w, followon, earlier, history = np.zeros((HORIZON + 1, 3)), 1.0, [], []
    for t, open_count in zip(transitions, open_counts, strict=True):
        x, next_x = features[t.obs], features[t.next_obs] * (not t.terminated)
        delta = [0] + [t.reward + DISCOUNT * w[h] @ next_x - w[h + 1] @ x for h in range(HORIZON)]
        weight = min(t.ratio * (0.6 + 0.4 * followon), 1 / (STEP_SIZE * x @ x))
        earlier = [(weight, x)] + [(DISCOUNT * 0.6 * t.ratio * e, old) for e, old in earlier[:4]]
        for h in range(1, open_count + 1):
            for lag, (e, old_x) in enumerate(earlier[:h]):
                w[h] += STEP_SIZE * e * delta[h - lag] * old_x
        w[open_count:] = w[open_count]
        followon = 0.05 + 0.95 * t.ratio * followon
        if t.terminated or t.truncated:
            followon, earlier = 1.0, []
        history.append(w[1:].copy())
    return np.array(history)


def test_updates_match_a_numpy_transcription():
    rng, count = np.random.default_rng(0), 1300
    features, states = rng.normal(size=(5, 3)), rng.integers(5, size=count + 1, dtype=np.int32)
    transitions = fh.Transition(
        states[:-1],
        np.zeros(count, np.int32),
        rng.normal(size=count),
        states[1:],
        *(rng.random((2, count)) < 0.05),
        ratio=rng.choice([0, 0.5, 1, 3], count, p=[0.1, 0.4, 0.3, 0.2]),
    )
    learner = fh.recipes.off_policy_fhtd(
        fh.linear(3, features=features), step_size=STEP_SIZE, discount=DISCOUNT, horizon=HORIZON
    )

    def step(params, transition):
        updated = learner.update(params, transition)
        return updated, (params.weights.depth.num_open, updated.weights.inner.T)

    _, (open_counts, actual) = jax.lax.scan(step, learner.init(jax.random.key(0), 0), transitions)
    assert (open_counts[0], open_counts[-1]) == (1, HORIZON)
    rows = [jax.tree.map(lambda column, i=i: column[i], transitions) for i in range(count)]
    expected = compute_reference_weights(features, rows, np.asarray(open_counts))
    np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.slow
def test_table_converges_to_the_target_policys_values():
    env = fh.envs.off_policy_walk()
    learner = fh.recipes.off_policy_fhtd(fh.tabular(5), step_size=0.004, discount=1.0, horizon=6)
    record = {"weights": lambda params: params.weights.inner}
    trial = fh.Trial(env, learner, env.behaviour_policy, env.target_policy, record)
    results = sweep(lambda: trial, seeds=100, steps=60_000, record_every=60_000)
    expected = fh.dp.state_values(env, env.target_policy, horizon=6).T
    assert_mean_is(results["weights"].isel(step=-1), expected, bias=0.004)


@pytest.mark.slow
def test_baird_converges_at_any_step_size():
    values = fh.linear(8, features=BAIRD.features, initial=BAIRD.initial_weights)

    def create_trial(step_size):
        learner = fh.recipes.off_policy_fhtd(values, step_size=step_size, discount=0.99)
        return fh.Trial(BAIRD, learner, BAIRD.behaviour_policy, BAIRD.target_policy)

    errors = sweep(create_trial, {"step_size": [0.03, 1.0, 100.0]}, seeds=20, steps=20_000)
    assert errors["value_error"][0].median("seed").max() < 5.3  # the initial error
    assert errors["value_error"].isel(step=-1).max() < 1e-3


def test_every_horizon_opens_when_the_errors_are_periodic():
    learner = fh.recipes.off_policy_fhtd(fh.tabular(1), step_size=0.01, discount=1.0, horizon=3)

    def step(params, reward):
        return learner.update(params, fh.Transition(0, 0, reward, 0, False)), None

    rewards = np.tile([9.0, -9.0, 1.0, -1.0], 110)
    params, _ = jax.lax.scan(step, learner.init(jax.random.key(0), 0), rewards)
    assert params.weights.depth.num_open == 3


def test_bad_arguments_raise_errors():
    options = {"discount": 0.9, "horizon": 2}
    with pytest.raises(ValueError, match="a number or a schedule"):
        fh.recipes.off_policy_fhtd(fh.tabular(3), step_size=np.ones(2), **options)
    with pytest.raises(ValueError, match="tabular, linear or tile_coding"):
        fh.recipes.off_policy_fhtd(fh.recipes.lander_values(None), step_size=0.1, **options)
