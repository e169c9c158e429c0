"""Optax optimisers, compared with an ordinary Flax training loop."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fhjax as fh
from tests.support import learner_cases
from tests.support.helpers import mark_slow
from tests.support.learner_cases import A, stack_episodes

KEY = jax.random.key(0)
ROWS = learner_cases.make_dense(A).observations
STEPS = stack_episodes(learner_cases.make_episodes(0), ROWS)


def make_flax_module(*shape):
    return nn.Sequential([nn.Dense(6), nn.tanh, nn.DenseGeneral(shape)])


def train(learner):
    def step(params, transition):
        return learner.update(params, transition), None

    return jax.lax.scan(step, learner.init(KEY, ROWS[0]), STEPS)[0]


def run_reference_fhq(module, optimizer, params, target_period=1):
    """An ordinary Flax loop, whose targets come from params that are not differentiated."""

    def step(carry, inputs):
        (params, target, state), (t, (obs, action, reward, next_obs, terminated, *_)) = (
            carry,
            inputs,
        )
        best = module.apply({"params": target}, next_obs).max(-1)
        targets = reward + ~terminated * jnp.append(0, best[:-1])

        def compute_loss(params):
            return optax.l2_loss(module.apply({"params": params}, obs)[:, action], targets).sum()

        updates, state = optimizer.update(jax.grad(compute_loss)(params), state, params)
        params = optax.apply_updates(params, updates)
        return (params, optax.tree.where(t % target_period == 0, params, target), state), None

    times = 1 + np.arange(len(STEPS.reward))
    return jax.lax.scan(step, (params, params, optimizer.init(params)), (times, STEPS))[0][0]


def make_clipped_sgd(rate):
    return optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(rate))


def make_stored_rate_sgd(rate):
    """Its state holds the learning rate, and the initial params that it decays toward."""

    def update(gradients, state, params):
        stored_rate, initial_params = state
        total = optax.tree.add(gradients, optax.tree.sub(params, initial_params))
        return optax.tree.scale(-stored_rate, total), state

    return optax.GradientTransformation(jax.jit(lambda params: (rate, params)), update)


MLP = fh.MLP((6,), value_shape=(4, A))
INJECTED_ADAM = optax.inject_hyperparams(optax.adam)
OPTIMIZERS = [
    optax.adam,
    optax.rmsprop,
    optax.novograd,
    optax.lamb,
    optax.rprop,
    INJECTED_ADAM,
    make_stored_rate_sgd,
    lambda rate: optax.chain(optax.add_decayed_weights(0.1), optax.sgd(rate)),
    lambda rate: optax.chain(optax.zero_nans(), optax.sgd(rate), optax.apply_every(3)),
    lambda rate: optax.MultiSteps(optax.adam(rate), 3),
]


@pytest.mark.parametrize(
    ("module", "optimizer", "target_period"),
    [
        mark_slow(make_flax_module(4, A), optax.adamw, None),
        (make_flax_module(4, A), optax.rmsprop, 7),
        mark_slow(fh.MLP((6, 5), output_scale=2.0, value_shape=(4, A)), make_clipped_sgd, None),
        (MLP, optax.sgd, 7),
        mark_slow(MLP, lambda rate: optax.flatten(optax.adam(rate)), None),
        *[mark_slow(MLP, optimizer, None) for optimizer in OPTIMIZERS],
    ],
)
def test_updates_match_a_flax_loop_with_no_gradient_through_targets(
    module, optimizer, target_period
):
    values = fh.network(module, optimizer, A, target_period=target_period)
    learner = fh.fhq(values, horizon=4, step_size=0.02)
    initial = learner.init(KEY, ROWS[0]).weights.params
    expected = run_reference_fhq(module, optimizer(0.02), initial, target_period or 1)
    assert optax.tree.norm(optax.tree.sub(expected, initial)) > 0.01
    chex.assert_trees_all_close(train(learner).weights.params, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("optimizer", "reference"),
    [
        (INJECTED_ADAM, optax.adam),
        mark_slow(lambda rate: optax.apply_if_finite(INJECTED_ADAM(rate), 1), optax.adam),
        mark_slow(
            make_stored_rate_sgd,
            lambda rate: optax.chain(make_stored_rate_sgd(-1.0), optax.sgd(rate)),
        ),
    ],
)
def test_a_stored_learning_rate_follows_a_schedule(optimizer, reference):
    schedule = optax.exponential_decay(0.02, 20, 0.5)
    learner = fh.fhq(fh.network(MLP, optimizer, A), horizon=4, step_size=schedule)
    expected = run_reference_fhq(
        MLP, reference(schedule), learner.init(KEY, ROWS[0]).weights.params
    )
    chex.assert_trees_all_close(train(learner).weights.params, expected, rtol=0, atol=1e-6)


def test_a_stored_learning_rate_is_replaced_by_the_current_step_size():
    values = fh.network(MLP, INJECTED_ADAM, A)
    params = fh.fhq(values, horizon=4, step_size=0.02).init(KEY, ROWS[0])
    frozen = fh.fhq(values, horizon=4, step_size=0.0)
    updated = frozen.update(params, fh.Transition(ROWS[0], 1, 1.0, ROWS[1], False))
    chex.assert_trees_all_equal(updated.weights.params, params.weights.params)


def test_a_schedule_raises_if_the_optimizer_adapts_its_rate():
    schedule = optax.linear_schedule(0.1, 0, 10)
    with pytest.raises(ValueError, match="pass a constant step_size"):
        fh.fhq(fh.network(MLP, optax.rprop, A), horizon=4, step_size=schedule).init(KEY, ROWS[0])


@pytest.mark.parametrize(
    ("module", "optimizer", "message"),
    [
        (make_flax_module(4, A), optax.adam, "per-action heads of fhjax.MLP"),
        (MLP, optax.novograd, "elementwise state"),
        (MLP, lambda rate: optax.flatten(optax.adam(rate)), "elementwise state"),
        (MLP, lambda rate: optax.MultiSteps(optax.sgd(rate), 2), "no gradient accumulation"),
    ],
)
def test_sparse_updates_raise_without_per_action_state(module, optimizer, message):
    def init_params():
        values = fh.network(module, optimizer, A, sparse_updates=True)
        return fh.fhq(values, horizon=4, step_size=0.1).init(KEY, ROWS[0])

    with pytest.raises(ValueError, match=message):
        init_params()


def test_the_lander_recipe_selects_sparse_updates():
    assert fh.recipes.lander_values().optimizer.sparse_updates


def test_a_sparse_update_skips_the_heads_of_other_actions():
    values = fh.network(fh.MLP((6,)), optax.adam, A, sparse_updates=True)
    learner = fh.fhq(values, horizon=4, step_size=0.02)
    before = train(learner)
    after = learner.update(before, fh.Transition(ROWS[0], 1, 1.0, ROWS[1], False))
    for get_tree in (lambda w: w.params, lambda w: w.optimizer[0].nu):
        changed = get_tree(before.weights)["head_kernel"] != get_tree(after.weights)["head_kernel"]
        assert changed.any((1, 2)).tolist() == [False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    "constructor",
    [
        functools.partial(fh.fhq_uncorrected, horizon=4, n=2),
        functools.partial(fh.fhq_lambda, horizon=4, trace_decay=0.5),
        functools.partial(fh.q_lambda, trace_decay=0.5),
    ],
    ids=["fhq_uncorrected", "fhq_lambda", "q_lambda"],
)
def test_an_inactive_update_changes_neither_the_network_nor_its_optimizer(constructor):
    values = fh.network(fh.MLP((6,)), optax.adam, A, target_period=1)
    learner = constructor(values, step_size=0.02, discount=0.9)
    before, step = train(learner), fh.Transition(ROWS[0], 1, 1.0, ROWS[1], True)
    after = jax.vmap(learner.update, (None, None, 0))(before, step, np.array([False, True]))
    inactive, active = (jax.tree.map(lambda x, i=i: x[i], after.weights) for i in range(2))
    chex.assert_trees_all_equal(inactive, before.weights)
    assert active.optimizer[0].count == before.weights.optimizer[0].count + 1
