"""The trajectory functions, against their definitions and against the learners."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhjax as fh
from tests.support import learner_cases
from tests.support.learner_cases import A, S, compute_predictions, stack_episodes

EPISODES = learner_cases.make_episodes(3)
STEPS, STATES = stack_episodes(EPISODES), np.arange(S)
SETTINGS = {"terminated": STEPS.terminated, "truncated": STEPS.truncated, "discount": 0.9}
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("horizon", "n"), [(1, 1), (4, 1), (6, 3), (8, 3), (4, 4), (90, 80)])
def test_n_step_targets_follow_their_definition(horizon, n):
    horizons = range(horizon, 0, -n)[::-1]
    values = RNG.normal(size=(S, len(horizons)))
    targets, weights = fh.returns.n_step(
        STEPS.reward, values[STEPS.next_obs], horizon=horizon, n=n, ratios=STEPS.ratio, **SETTINGS
    )
    suffixes = [episode[t:] for episode in EPISODES for t in range(len(episode))]
    for t, suffix in enumerate(suffixes):
        for k, h in enumerate(horizons):
            steps = suffix[: min(h, n)]
            if len(steps) < min(h, n) and not steps[-1].terminated:
                assert weights[t, k] == 0
                continue
            total = sum(0.9**i * step.reward for i, step in enumerate(steps))
            if k and not steps[-1].terminated:
                total += 0.9**n * values[steps[-1].next_obs, k - 1]
            assert targets[t, k] == pytest.approx(total, abs=1e-12)
            assert weights[t, k] == pytest.approx(np.prod([step.ratio for step in steps]))


@pytest.mark.parametrize("kind", ["state", "greedy", "tree"])
def test_lambda_returns_match_the_total_update_of_the_traces(kind):
    """With a tiny step size, a learner's backward view adds up to the forward view."""
    initial = RNG.normal(size=S if kind == "state" else (S, A))
    values = fh.tabular(S, None if kind == "state" else A, initial)
    settings = {"horizon": 4, "step_size": 1e-8, "trace_decay": 0.7, "discount": 0.9}
    next_q, next_index, weights, options = (
        initial[STEPS.next_obs],
        (STEPS.next_obs, STEPS.next_action),
        1,
        {},
    )
    if kind == "state":
        learner, weights = fh.fhtd_lambda(values, **settings), STEPS.ratio
        next_values, factor = next_q, np.roll(STEPS.ratio, -1)
    elif kind == "greedy":
        learner = fh.fhq_lambda(values, **settings)
        next_values, factor = next_q.max(-1), initial[next_index] == next_q.max(-1)
    else:
        learner = fh.fhtb_lambda(values, policy=learner_cases.POLICY, **settings)
        next_values, factor = (
            (learner_cases.POLICY[STEPS.next_obs] * next_q).sum(-1),
            learner_cases.POLICY[next_index],
        )
        options = {"next_taken": np.tile(initial[next_index][:, None], 4)}
    returns = fh.returns.lambda_returns(
        STEPS.reward, np.tile(next_values[:, None], 4), trace_decay=0.7 * factor[:, None],
        **SETTINGS, **options,
    )  # fmt: skip
    visited, expected = (STEPS.obs, STEPS.action)[: initial.ndim], np.zeros((*initial.shape, 4))
    np.add.at(expected, visited, ((returns.T - initial[visited]) * weights).T)
    change = (
        np.moveaxis(compute_predictions(learner, STEPS, STATES)[-1], 1, -1) - initial[..., None]
    )
    np.testing.assert_allclose(change / 1e-8, expected, atol=1e-4)


@pytest.mark.parametrize("length", [1, 7])
@pytest.mark.parametrize(
    "returns",
    [
        lambda r, v, terminated: (
            fh.returns.n_step(r, v, terminated=terminated, horizon=5, n=2).targets
        ),
        lambda r, v, terminated: fh.returns.lambda_returns(
            r, v, terminated=terminated, trace_decay=0.5
        ),
    ],
)
def test_batch_axes_are_independent_and_pass_no_gradient(returns, length):
    rewards, values = RNG.normal(size=(length, 2)), RNG.normal(size=(length, 2, 3))
    terminated = RNG.random((length, 2)) < 0.3
    expected = [returns(rewards[:, b], values[:, b], terminated[:, b]) for b in range(2)]
    np.testing.assert_allclose(
        jax.jit(returns)(rewards, values, terminated), jnp.stack(expected, 1)
    )
    assert not jax.grad(lambda v: returns(rewards, v, terminated).sum())(values).any()
