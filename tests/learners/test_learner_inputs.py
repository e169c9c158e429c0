"""Padding changes no params, and batched params are an error."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fhjax as fh
from tests.support.helpers import make_random_mdp, mark_slow
from tests.support.learner_cases import A

KEY, OBS = jax.random.key(0), np.array([0.3, 0.6])
TRANSITION = fh.Transition(OBS, 1, 1.0, OBS[::-1], False, next_action=0)
PADDING = fh.Transition(OBS * np.nan, -1, np.nan, OBS * np.inf, True, True, -1, np.nan)


@jax.tree_util.register_static
class CustomValues:
    num_actions = A

    def init(self, key, obs, num_heads):
        return jnp.zeros((A, num_heads, len(obs)))

    def read(self, weights, obs, action=None, head=None):
        rows = (weights @ obs).T
        return rows[... if head is None else head][..., slice(None) if action is None else action]

    def add(self, weights, obs, action, scales):
        return weights.at[action].add(jnp.outer(scales, obs))


VALUES = {
    "linear": fh.linear(2, A),
    "shared weights": fh.linear(2, A, lambda obs: jnp.outer(jnp.arange(1, A + 1), obs)),
    "tiles": fh.tile_coding([0, 0], [1, 1], A, num_tilings=2, tiles=2),
    "network": fh.network(fh.MLP((3,)), optax.adam, A, target_period=2),
    "custom": CustomValues(),
}
SETTINGS = {"step_size": 0.1, "discount": 0.9}
RULES = {
    "one step": lambda values: fh.fhq(values, horizon=2, **SETTINGS),
    "n steps": lambda values: fh.sarsa(values, n=2, **SETTINGS),
    "horizon trace": lambda values: fh.fhq_lambda(values, horizon=2, trace_decay=0.5, **SETTINGS),
    "classic trace": lambda values: fh.q_lambda(values, trace_decay=0.5, **SETTINGS),
}
LINEAR_FHQ = RULES["one step"](VALUES["linear"])
LEARNERS = {
    **{f"{rule}, {name}": RULES[rule](VALUES[name]) for rule in RULES for name in VALUES},
    "sparse updates": RULES["one step"](
        fh.network(fh.MLP((3,)), optax.adam, A, sparse_updates=True)
    ),
    "Monte Carlo": fh.monte_carlo(fh.linear(2), capacity=8, **SETTINGS),
    "TD(lambda)": fh.td_lambda(fh.linear(2), trace_decay=0.5, **SETTINGS),
    "replay": fh.with_replay(LINEAR_FHQ, capacity=4, batch_size=1),
    "TIDBD": fh.with_tidbd(LINEAR_FHQ),
    "deepening": fh.with_deepening(LINEAR_FHQ),
}
QUICK_NAMES = {"n steps, custom", "horizon trace, tiles", "one step, network"}


@pytest.mark.parametrize(
    "name", [name if name in QUICK_NAMES else mark_slow(name) for name in LEARNERS]
)
def test_nan_padding_changes_no_params_under_vmap(name):
    learner = LEARNERS[name]
    transitions = jax.tree.map(lambda *leaves: np.array(leaves), TRANSITION, PADDING)
    params = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), learner.init(KEY, OBS))
    update = jax.jit(jax.vmap(learner.update))
    for _ in range(2):
        params = update(params, jax.tree.map(lambda x: x[[0, 0]], transitions), np.ones(2, bool))
    updated = update(params, transitions, np.array([True, False]))
    assert updated.steps.tolist() == [3, 2]
    chex.assert_trees_all_equal(*jax.tree.map(lambda leaf: leaf[1], (updated, params)))


@pytest.mark.parametrize("name", ["classic trace, linear", mark_slow("classic trace, network")])
def test_nan_padding_changes_no_params_with_a_traced_integer_mask(name):
    params = LEARNERS[name].update(LEARNERS[name].init(KEY, OBS), TRANSITION)
    chex.assert_trees_all_equal(jax.jit(LEARNERS[name].update)(params, PADDING, 0), params)


TABULAR_FHQ = RULES["one step"](fh.tabular(3, A))
PARAMS, TABULAR_TRANSITION = TABULAR_FHQ.init(KEY, 0), fh.Transition(0, 0, 1.0, 1, False)
ENV = make_random_mdp(np.random.default_rng(0), 3, A)
BATCHED_PARAMS = jax.tree.map(lambda leaf: np.stack([leaf] * 3), PARAMS)


def test_padding_may_hold_indices_out_of_range():
    padding = fh.Transition(-1, -1, np.nan, -1, False)
    chex.assert_trees_all_equal(TABULAR_FHQ.update(PARAMS, padding, active=False), PARAMS)


def test_a_batched_mask_raises():
    with pytest.raises(ValueError, match="active must be one bool"):
        TABULAR_FHQ.update(PARAMS, TABULAR_TRANSITION, np.ones(2, bool))


@pytest.mark.parametrize(
    "call",
    [
        lambda params: TABULAR_FHQ.act(params, 0),
        lambda params: TABULAR_FHQ.predict(params, 0),
        lambda params: TABULAR_FHQ.update(params, TABULAR_TRANSITION),
        lambda params: fh.extend(TABULAR_FHQ, params, 0, horizon=3),
        lambda params: fh.Trial(ENV, TABULAR_FHQ, fh.uniform_policy(), start=params),
    ],
)
def test_batched_params_raise(call):
    with pytest.raises(ValueError, match=r"several runs, with batch shape \(3,\)"):
        call(BATCHED_PARAMS)


def test_batched_weights_raise():
    with pytest.raises(ValueError, match="at most 3 axes"):
        TABULAR_FHQ.act(PARAMS._replace(weights=BATCHED_PARAMS.weights), 0)
