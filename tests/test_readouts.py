"""Signals and readouts, compared with forward propagation of the state distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fhjax as fh
from fhjax import readouts
from tests.support import learner_cases
from tests.support.helpers import assert_mean_is, make_random_mdp, sweep
from tests.support.learner_cases import (
    LEARNERS,
    A,
    S,
    compute_predictions,
    parametrize_cases,
    stack_episodes,
)

H = 6
SEEDS = st.integers(0, 10**6)


def make_problem(seed):
    rng = np.random.default_rng(seed)
    return make_random_mdp(rng, S, A), rng.dirichlet(np.full(A, 10.0), S)


def propagate_forward(env, policy, cumulant, is_stopped=False):
    """Return the expected cumulant k steps after each initial state and action: [H, S, A]."""
    transitions = np.einsum(
        "sao,saot->sat", env.probs * ~(env.terminated | is_stopped), np.eye(S)[env.next_states]
    )
    occupancy, expected = np.eye(S * A).reshape(S, A, S, A), []
    for _ in range(H):
        expected.append(np.einsum("ijsa,sao->ij", occupancy, env.probs * cumulant))
        occupancy = np.einsum("ijsa,sat,tb->ijtb", occupancy, transitions, policy)
    return np.array(expected)


def assert_exact(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-9)


def reaches_two(step):
    return step.next_obs == 2


def compute_three_signals(step):
    return jnp.stack([step.reward, reaches_two(step), step.action])


@given(SEEDS, st.sampled_from([1.0, 0.8]))
def test_readouts_of_exact_values_match_forward_propagation(seed, discount):
    env, policy = make_problem(seed)
    q = fh.dp.action_values(env, policy, horizon=H, discount=discount)
    steps, k = propagate_forward(env, policy, env.rewards), np.arange(H)[:, None, None]

    def compute_readout(weights):
        return readouts.weighted(q, weights, discount=discount)

    assert_exact(fh.per_step(q, discount=discount), steps)
    assert_exact(compute_readout(readouts.window(2, 4)), steps[1] + steps[2] + steps[3])
    assert_exact(compute_readout(readouts.geometric(0.5, H)), (steps / 2**k).sum(0))
    assert_exact(compute_readout(readouts.hyperbolic(0.3, H)), (steps / (1 + 0.3 * k)).sum(0))
    assert_exact(compute_readout([[1, -1], [0, 2]]), [steps[0] - steps[1], 2 * steps[1]])
    assert_exact(jax.jit(compute_readout)(jnp.array([1.0, -1.0])), steps[0] - steps[1])


@given(SEEDS)
def test_first_passage_and_several_signals_are_exact(seed):
    env, policy = make_problem(seed)
    event = env.next_states == 2
    passage_values = fh.dp.action_values(env, policy, horizon=H, signal=fh.first(reaches_two))
    assert_exact(
        fh.per_step(passage_values), propagate_forward(env, policy, event, is_stopped=event)
    )
    signal_values = fh.dp.state_values(env, policy, horizon=H, signal=compute_three_signals)
    for c, cumulant in enumerate([env.rewards, event, np.arange(A)[:, None]]):
        expected = (policy * propagate_forward(env, policy, cumulant)).sum(-1)
        assert_exact(fh.per_step(signal_values)[..., c], expected)


def test_per_step_averages_over_skipped_horizons():
    assert_exact(fh.per_step(np.array([1.0, 7.0]), horizons=[1, 4]), [1, 2, 2, 2])
    constant = np.cumsum(3 * 0.5 ** np.arange(5))[[1, 4]]
    assert_exact(fh.per_step(constant, horizons=[2, 5], discount=0.5), [3] * 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal", "count"),
    [(compute_three_signals, 3), (fh.first(reaches_two), None)],
    ids=["many", "first"],
)
def test_learned_off_policy_readouts_converge_to_the_exact_ones(signal, count):
    env, target = make_problem(0)
    values, schedule = fh.tabular(S, num_signals=count), fh.inverse_time(0.1, 400.0)
    learner = fh.fhtd(values, horizon=H, step_size=schedule)
    trial = fh.Trial(env, learner, fh.uniform_policy(), target, signal=signal)

    def learn_readouts(key):
        run = fh.run(key, trial, steps=200_000)
        stack = jax.vmap(learner.predict, (None, 0), 1)(run.params, jnp.arange(S))
        return fh.per_step(stack), run.records["value_error"][-1]

    steps, errors = jax.vmap(learn_readouts)(jax.random.split(jax.random.key(0), 24))
    assert_mean_is(steps, fh.per_step(fh.dp.state_values(env, target, horizon=H, signal=signal)))
    assert errors.max() < 0.1


@pytest.mark.slow
@parametrize_cases(
    [
        case
        for case in LEARNERS
        if case.policy is not learner_cases.EPSILON or case.constructor is fh.fhtb_lambda
    ]
)
def test_joint_signals_match_separate_learners(case):
    steps, states = stack_episodes(learner_cases.make_episodes(0)), np.arange(S)
    rewards = np.stack([steps.reward, steps.next_obs == 2], -1)
    learner = case.make_learner(fh.tabular(S, case.num_actions, num_signals=2))
    joint = compute_predictions(learner, steps._replace(reward=rewards), states)
    single = case.make_learner(fh.tabular(S, case.num_actions))
    separate = jax.vmap(
        lambda r: compute_predictions(single, steps._replace(reward=r), states), -1, -1
    )(rewards)
    assert_exact(joint, separate)


@pytest.mark.parametrize(
    "values",
    [
        lambda **c: fh.linear(2, **c),
        pytest.param(lambda **c: fh.tile_coding([0, 0], [1, 1], **c), marks=pytest.mark.slow),
        pytest.param(
            lambda **c: fh.network(learner_cases.BiasFree(), optax.sgd, **c),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["linear", "tiles", "network"],
)
def test_every_representation_supports_several_signals(values):
    points = np.random.default_rng(0).random((S, 2))
    steps = stack_episodes(learner_cases.make_episodes(0), points)
    multiple, single = (
        fh.fhtd(v, horizon=4, n=2, step_size=0.05) for v in (values(num_signals=2), values())
    )
    joint = compute_predictions(
        multiple, steps._replace(reward=np.outer(steps.reward, [1, -2])), points
    )
    assert_exact(joint, compute_predictions(single, steps, points)[..., None] * np.array([1, -2]))


def test_value_error_uses_the_exact_values_of_the_signal():
    env, policy = make_problem(1)

    def make_trial(step_size):
        learner = fh.fhtd(fh.tabular(S), horizon=H, step_size=step_size)
        return fh.Trial(env, learner, policy, signal=fh.first(reaches_two))

    error = sweep(make_trial, {"step_size": [0.0, 0.01]}, seeds=2, steps=20_000)["value_error"]
    exact = fh.dp.state_values(env, policy, horizon=H, signal=fh.first(reaches_two))[-1]
    assert_exact(error[0], np.sqrt(np.mean(exact**2)))
    assert error[1, :, -1].max() < error[0].min() / 5


def test_plot_futures_shows_differences_between_horizons():
    q = np.array([[1.0, 0.0, 5.0], [1.0, 3.0, 5.0]])
    ax = fh.analysis.plot_futures(q, {"$now": 0, "_later": 1})
    assert [list(line.get_ydata()) for line in ax.lines] == [[1, 0], [0, 3]]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["$now", "_later"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: readouts.weighted(np.ones(3), np.ones(4)), "at most 3"),
        (lambda: fh.per_step(np.ones(3), horizons=[1, 2]), "3 increasing positive integers"),
        (
            lambda: fh.per_step(np.ones(2), horizons=[4, 2]),
            r"increasing positive integers, not \[4 2\]",
        ),
        (lambda: fh.per_step(np.ones(1), horizons=[None]), r"not \[None\]"),
        (lambda: fh.per_step(np.ones(3), discount=0), "discount must be positive"),
        (lambda: readouts.window(3, 2), "last"),
        (lambda: fh.signal("rain"), "function of a Transition"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
