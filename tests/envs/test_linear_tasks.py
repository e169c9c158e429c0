"""The prediction tasks, and features that each run draws."""

import jax
import numpy as np
import pytest
import xarray as xr

import fhjax as fh
from fhjax.execution import backends
from tests.execution.host_backend import HostBackend
from tests.support.helpers import assert_mean_is, sweep

COLLISION = fh.envs.collision()
POLICIES = COLLISION.behaviour_policy, COLLISION.target_policy
PROBLEM = fh.dp.PredictionProblem(COLLISION, *POLICIES, discount=0.9)


def get_true_values(env):
    return fh.dp.state_values(env, env.target_policy, horizon=None, discount=env.discount)[0]


def test_true_values_match_their_closed_forms():
    np.testing.assert_allclose(get_true_values(COLLISION), 0.9 ** np.arange(7, -1, -1))
    right_exit_probs = (1 - (2 / 3) ** np.arange(1, 6)) / (1 - (2 / 3) ** 6)
    np.testing.assert_allclose(get_true_values(fh.envs.off_policy_walk()), 2 * right_exit_probs - 1)
    values = get_true_values(fh.envs.boyan_chain())
    np.testing.assert_allclose(values[10:], [-5, -2, 0])
    np.testing.assert_allclose(values[:10], -3 + (values[1:11] + values[2:12]) / 2)


def test_expected_td_update_diverges_on_theta_two_theta():
    env = fh.envs.theta_two_theta()
    options = {"step_size": 0.5, "sweeps": 1, "discount": env.discount, "initial": 1.0}
    weights = fh.dp.linear_weights(env, env.target_policy, env.features, horizon=None, **options)
    assert weights[1].item() == pytest.approx(1 + 0.5 * (0.8 - 0.4) / 2)


def test_collision_features_are_independent_and_uniform():
    keys = jax.random.split(jax.random.key(0), 2000)
    features = np.asarray(jax.vmap(COLLISION.sample_features)(keys))
    assert (features.sum(-1) == 3).all()
    assert_mean_is(features, 0.5)
    assert_mean_is(features[:, 1:] * features[:, :-1], 0.25)


def create_trial(method, step_size=0.03):
    learner = {
        "td": fh.td(fh.linear(6), step_size=step_size, discount=0.9),
        "fhtd": fh.recipes.off_policy_fhtd(
            fh.linear(6), horizon=3, step_size=step_size, discount=0.9
        ),
    }[method]
    learner = fh.envs.with_random_features(learner, COLLISION.sample_features)
    record = PROBLEM.create_recorders(learner) | {
        "features": lambda params: params.features,
        "weights": lambda params: jax.tree.leaves(params.inner.weights)[0][:, -1],
        "fixed_point": lambda params: PROBLEM.compute_td_fixed_point(params.features),
    }
    return fh.Trial(COLLISION, learner, *POLICIES, record=record)


@pytest.mark.slow
def test_each_seed_has_its_own_features_for_every_method():
    results = sweep(create_trial, {"method": ["td", "fhtd"]}, seeds=3, steps=200, record_every=200)
    results = results.isel(step=-1)
    td_features, fhtd_features = results["features"].values
    np.testing.assert_array_equal(td_features, fhtd_features)
    assert len(np.unique(td_features, axis=0)) == 3

    run = results.sel({"method": "td", "seed": 1})
    x = run["features"].values
    values = x @ run["weights"].values
    assert run["rmsve"] == pytest.approx(PROBLEM.compute_value_error(values))
    assert run["rmspbe"] == pytest.approx(PROBLEM.compute_projected_bellman_error(values, x))
    np.testing.assert_allclose(run["fixed_point"], PROBLEM.compute_td_fixed_point(x), atol=1e-6)

    learner = fh.td(fh.linear(6, features=x), step_size=0.03, discount=0.9)
    trial = fh.Trial(COLLISION, learner, *POLICIES, PROBLEM.create_recorders(learner, x))
    expected = sweep(lambda: trial, seeds=[1], steps=200, record_every=200).squeeze()
    for name in ("rmsve", "rmspbe", "value_error"):
        assert run[name] == pytest.approx(expected[name].item())


@pytest.mark.slow
def test_random_features_and_records_agree_on_every_executor(monkeypatch):
    if jax.default_backend() == "cpu":
        monkeypatch.setattr(backends, "get_backend", lambda _: HostBackend())
    expected, *others = (
        sweep(create_trial, {"method": ["fhtd"]}, seeds=3, steps=100, executor=executor)
        for executor in ("sequential", "vmap", "kernel")
    )
    for results in others:
        xr.testing.assert_allclose(results, expected, atol=1e-6)


def test_bad_arguments_raise_errors():
    with pytest.raises(ValueError, match="features must be one of"):
        fh.envs.off_policy_walk("table")
    learner = fh.td(fh.linear(6), step_size=0.1, discount=0.9)
    with pytest.raises(ValueError, match="a function of a key"):
        fh.envs.with_random_features(learner, np.ones((8, 6)))
    with pytest.raises(ValueError, match=r"an \[S, m\] table"):
        fh.envs.with_random_features(learner, lambda key: jax.random.normal(key, (6,)))
    learner = fh.td(fh.tabular(8), step_size=0.1, discount=0.9)
    with pytest.raises(ValueError, match="must read feature vectors"):
        fh.envs.with_random_features(learner, COLLISION.sample_features)
    learner = fh.expected_sarsa(fh.linear(6, 2), step_size=0.1, discount=0.9)
    with pytest.raises(ValueError, match="evaluates a policy's action values"):
        fh.envs.with_random_features(learner, COLLISION.sample_features)
