"""Options that change a learner's heads or step sizes, and runs that reuse learned values."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fhjax as fh
from fhjax.values.network import Network
from tests.support import learner_cases
from tests.support.helpers import assert_mean_is, make_random_mdp, mark_slow
from tests.support.learner_cases import (
    A,
    S,
    compute_final_values,
    compute_predictions,
    make_fhtd,
    stack_episodes,
)

KEY = jax.random.key(0)
STATES, STEPS = np.arange(S), stack_episodes(learner_cases.make_episodes(0))
ENV = make_random_mdp(np.random.default_rng(0), S, A)
UNIFORM = fh.uniform_policy()
assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-10)


def test_each_horizon_takes_its_own_step_size():
    actual = compute_predictions(make_fhtd(3, [0.5, 0.2, 0.0]), STEPS, STATES)
    weights = np.zeros((S, 3))
    for t, (s, _, reward, next_s, terminated, _, _, ratio) in enumerate(
        zip(*STEPS[:8], strict=True)
    ):
        target = reward + (not terminated) * np.r_[0, weights[next_s, :-1]]
        weights[s] += ratio * np.array([0.5, 0.2, 0.0]) * (target - weights[s])
        assert_close(actual[t], weights)


@pytest.mark.parametrize(
    "make_learner",
    [
        lambda h: fh.fhtd(fh.linear(5), horizon=h, n=2, step_size=0.2),
        mark_slow(lambda h: fh.fhq(fh.linear(5, A), horizon=h, step_size=0.2)),
        mark_slow(
            lambda h: fh.fhtd_lambda(fh.linear(5), horizon=h, trace_decay=0.5, step_size=0.2)
        ),
        mark_slow(
            lambda h: fh.fhq(fh.network(fh.MLP((7,)), optax.adam, A), horizon=h, step_size=0.01)
        ),
        mark_slow(lambda h: fh.with_tidbd(fh.fhtd(fh.linear(5), horizon=h, step_size=0.2))),
    ],
    ids=["n-step", "control", "trace", "network", "tidbd"],
)
def test_extend_preserves_old_heads_and_trains_new_ones(make_learner):
    rows, short = learner_cases.make_dense(None).observations, make_learner(4)
    steps = stack_episodes(learner_cases.make_episodes(0), rows)

    def train(learner, params):
        params = jax.lax.scan(lambda p, step: (learner.update(p, step), None), params, steps)[0]
        return params, learner.predict(params, rows[0])

    params, before = train(short, short.init(KEY, rows[0]))
    long, extended_params = fh.extend(short, params, rows[0], horizon=8)
    after, old_count = long.predict(extended_params, rows[0]), len(before)
    assert long.horizons == make_learner(8).horizons
    assert_close(after, [*before, *[before[-1]] * old_count])
    retrained = train(long, extended_params)[1]
    assert abs(retrained[-1] - retrained[old_count - 1]).max() > 1e-8
    if not isinstance(short.values, Network):  # no head depends on a longer one
        assert_close(retrained[:old_count], train(short, params)[1])


def test_a_run_can_start_from_learned_params():
    first = fh.run(KEY, fh.Trial(ENV, make_fhtd(), UNIFORM), steps=100).params
    second = fh.run(
        KEY, fh.Trial(ENV, make_fhtd(step_size=0.0), UNIFORM, start=first), steps=7
    ).params
    chex.assert_trees_all_equal(second.weights, first.weights)
    assert second.steps == 107


@pytest.mark.parametrize("n", [mark_slow(1), 2])
def test_base_of_horizon_k_offsets_every_horizon_by_k(n):
    exact = fh.dp.state_values(ENV, UNIFORM, horizon=7)
    learner = make_fhtd(3, fh.inverse_time(0.1, 400.0), n=n)
    learner = fh.with_base(learner, lambda state: jnp.asarray(exact[3])[state])
    assert_mean_is(
        compute_final_values(fh.Trial(ENV, learner, UNIFORM)), exact[3 + np.array(learner.horizons)]
    )


def test_next_value_as_signal_gives_differences_of_values():
    exact = fh.dp.state_values(ENV, UNIFORM, horizon=5)

    def get_next_value(step):
        return jnp.where(step.terminated, 0, jnp.asarray(exact[1])[step.next_obs])

    steps = fh.per_step(fh.dp.state_values(ENV, UNIFORM, horizon=3, signal=get_next_value))
    assert_close(steps, exact[2:] - exact[:3])


@pytest.mark.parametrize(
    ("weights", "expected_action"), [([1, 1, 1], 1), ([1, 0.2, 0.2], 0), ([0, -1], 0)]
)
def test_time_weights_select_the_immediate_or_the_delayed_reward(weights, expected_action):
    """Action 0 gives reward 1 immediately, and action 1 gives reward 3 one step later."""
    transitions = np.eye(3)[[[2, 1], [2, 2], [2, 2]]]
    env = fh.envs.from_arrays(transitions, [[1, 0], [3, 3], [0, 0]], terminal=[2], start=0)
    learner = fh.fh_expected_sarsa(fh.tabular(3, 2), horizon=3, step_size=0.5)
    trial = fh.Trial(env, fh.with_time_weights(learner, weights), fh.epsilon_greedy(0.2))
    run = fh.run(KEY, trial, episodes=1000)
    assert trial.learner.act(run.params, 0) == expected_action
    assert_mean_is(run.records["episode_length"][200:] == 1 + expected_action, 0.9)


def test_interpolated_horizons_are_exact_for_values_linear_in_the_horizon():
    env = fh.envs.from_arrays(np.ones((1, 2, 1)), [[1.0, 2.0]])
    learner = fh.with_horizons(fh.fhq(fh.tabular(1, 2), horizon=16, step_size=0.5), [1, 4])
    params = fh.run(KEY, fh.Trial(env, learner, UNIFORM), steps=5000).params
    assert learner.horizons == (1, 4, 16)
    assert_close(learner.predict(params, 0), [[1, 2], [7, 8], [31, 32]])


def test_with_all_horizons_matches_the_default_learner():
    learner = fh.with_horizons(make_fhtd(), [1, 2, 3])
    assert_close(
        compute_predictions(learner, STEPS, STATES), compute_predictions(make_fhtd(), STEPS, STATES)
    )


def test_closed_horizons_copy_the_last_open_one_until_they_open():
    growing = fh.with_growth(make_fhtd(), lambda count: jnp.where(count < 30, 2, 4))
    actual, expected = (
        compute_predictions(growing, STEPS, STATES),
        compute_predictions(make_fhtd(), STEPS, STATES),
    )
    assert_close(actual[:30], expected[:30, :, [0, 1, 1, 1]])
    assert_close(actual[..., :2], expected[..., :2])
    assert abs(actual[-1, :, 3] - actual[-1, :, 2]).max() > 1e-3


CLASSIC = fh.td(fh.tabular(S), step_size=0.1, discount=0.9)
TRACE_LEARNER = fh.fhtd_lambda(fh.tabular(S), horizon=4, trace_decay=0.5, step_size=0.1)
GREEDY = fh.fhq(fh.tabular(S, A), horizon=4, step_size=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_fhtd(3, [0.1, 0.2]), "step_size"),
        (lambda: make_fhtd(2, [0.1, -0.2]), "step_size"),
        (lambda: fh.with_deepening(CLASSIC), "fixed-horizon"),
        (lambda: fh.with_tidbd(TRACE_LEARNER), "no traces"),
        (lambda: fh.with_horizons(make_fhtd(), [5]), "kept horizon"),
        (lambda: fh.with_growth(make_fhtd(), 3), "schedule"),
        (lambda: fh.with_time_weights(GREEDY, [1.0]), "one policy"),
        (lambda: fh.with_base(make_fhtd(), np.ones(S + 1)), "row for each state"),
        (lambda: fh.extend(make_fhtd(n=2), None, 0, horizon=7), "multiple of 2"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
