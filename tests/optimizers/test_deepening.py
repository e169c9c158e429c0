"""`with_deepening`, which starts to learn a horizon once the previous one has converged."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhjax as fh
from tests.support.helpers import BAIRD, assert_mean_is, make_random_mdp, mark_slow, sweep
from tests.support.learner_cases import (
    A,
    S,
    compute_final_values,
    make_fhtd,
)


@pytest.mark.parametrize("dtype", [mark_slow("float64"), "float32"])
def test_deepening_converges_on_baird_with_bounded_values(dtype):
    def make_trial(deepen):
        values = fh.linear(8, features=BAIRD.features, initial=BAIRD.initial_weights)
        learner = fh.fhtd(values, horizon=100, step_size=0.2 / 7, discount=0.99)
        learner = fh.with_deepening(learner) if deepen else learner

        def compute_max_value(params):
            return abs(jax.vmap(learner.predict, (None, 0))(params, jnp.arange(7))).max()

        policies = BAIRD.behaviour_policy, BAIRD.target_policy
        return fh.Trial(BAIRD, learner, *policies, record={"max_value": compute_max_value})

    grid = {"deepen": [False, True]}
    results = sweep(make_trial, grid, seeds=10, steps=10_000, record_every=10, dtype=dtype)
    baseline, deepened = results["max_value"].values
    assert deepened.max() < 100 and baseline.max() > 1e8
    assert deepened[:, 250:].max() < 0.05 < baseline[:, 500].min()


@pytest.mark.slow
def test_deepening_opens_every_horizon_on_a_noisy_problem():
    learner = fh.with_deepening(make_fhtd(6, fh.inverse_time(0.1, 400.0)))
    env, policy = make_random_mdp(np.random.default_rng(0), S, A), fh.uniform_policy()
    exact = fh.dp.state_values(env, policy, horizon=6)
    assert_mean_is(compute_final_values(fh.Trial(env, learner, policy)), exact)
