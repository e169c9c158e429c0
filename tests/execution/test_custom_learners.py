"""A plain init/update/predict object works wherever a built-in learner does."""

import dataclasses
import functools
import re
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax import lax

import fhjax as fh
from examples.custom_learners import DoubleFHQ, QuantileFHTD
from fhjax.execution.sequential_executor import SequentialExecutor
from fhjax.execution.vmap_executor import VmapExecutor
from fhjax.execution.xla_executor import XlaExecutor
from fhjax.learners.targets import NextAction
from tests.support.helpers import MAZE, WALK, assert_mean_is, limit_calls, sweep

KEY = jax.random.key(0)
ROOM = fh.envs.gridworld("S..\n..G", slip=0.3)
TRIALS = {
    "double": lambda step_size=0.3: fh.Trial(
        MAZE, DoubleFHQ(step_size, (34, 4, 5)), fh.epsilon_greedy(0.2)
    ),
    "quantile": lambda step_size=0.3: fh.Trial(
        WALK, QuantileFHTD(step_size, (5, 3, 4)), fh.uniform_policy()
    ),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PlainSarsa:
    """Equal to `fh.fh_sarsa` with a table and H = 4."""

    step_size: float = 0.3
    spec = fh.LearnerSpec(horizons=range(1, 5), needs_next_action=True, discount=1.0)

    def init(self, key, obs):
        return {"q": jnp.zeros((6, 4, 4)), "count": 0, "was_rewarded": False}

    def predict(self, params, obs):
        return params["q"][obs].T

    def update(self, params, transition):
        q, (s, a, r, next_s, terminated, _, next_a, *_) = params["q"], transition
        delta = fh.errors.fhtd(q[s, a], q[next_s, next_a], reward=r, terminated=terminated)
        q = q.at[s, a].add(self.step_size * delta)
        return {"q": q, "count": params["count"] - 100_001, "was_rewarded": r != 0}


def unwrap_keys(params):
    return params[0], jax.random.key_data(params[1])


@pytest.mark.parametrize("name", ["double", pytest.param("quantile", marks=pytest.mark.slow)])
def test_sweeps_agree_on_every_executor_across_a_resume(name, monkeypatch, tmp_path):
    study = functools.partial(
        sweep, TRIALS[name], {"step_size": [0.25, 0.5]}, seeds=2, steps=200, keep_params=True
    )
    expected = study(executor="sequential")
    assert len(np.unique(expected["final_weights"].values.reshape(4, -1), axis=0)) == 4
    limit_calls(monkeypatch, 3, step_count=37)
    calls = iter([VmapExecutor.advance] * 3 + [mock.Mock(side_effect=KeyboardInterrupt)])
    monkeypatch.setattr(VmapExecutor, "advance", lambda *arguments: next(calls)(*arguments))
    with pytest.raises(KeyboardInterrupt):
        study(executor="vmap", out=tmp_path)
    resumed = study(executor="kernel", out=tmp_path)
    assert resumed.attrs["executor"] == "kernel,vmap"
    xr.testing.assert_allclose(resumed, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_final_params_and_files_hold_keys_exactly(dtype, tmp_path):
    trial = TRIALS["double"]()
    results = sweep(lambda: trial, seeds=[3], steps=50, keep_params=True, dtype=dtype)
    params = fh.final_params(results, trial, seed=3)
    expected = fh.run(jax.random.fold_in(KEY, 3), trial, steps=50, dtype=dtype).params
    chex.assert_trees_all_equal(unwrap_keys(params), unwrap_keys(expected))
    fh.save_params(params, tmp_path / "agent.nc")
    loaded = fh.load_params(tmp_path / "agent.nc", trial)
    chex.assert_trees_all_equal(unwrap_keys(loaded), unwrap_keys(params))


@pytest.mark.slow
def test_a_sweep_starts_from_params_that_hold_a_key():
    trial = TRIALS["double"](step_size=0.0)
    start = jnp.ones((2, 34, 4, 5)), jax.random.key(7)
    results = sweep(
        lambda: dataclasses.replace(trial, start=start), seeds=1, steps=1, keep_params=True
    )
    expected = start[0], jax.random.split(start[1])[0]
    chex.assert_trees_all_equal(unwrap_keys(fh.final_params(results, trial)), unwrap_keys(expected))


def test_a_spec_gives_the_runs_and_records_of_the_built_in_learner():
    learners = PlainSarsa(), fh.fh_sarsa(fh.tabular(6, 4), horizon=4, step_size=0.3)
    trials = [fh.Trial(ROOM, learner, fh.uniform_policy()) for learner in learners]
    custom, built_in = (sweep(lambda t=t: t, seeds=1, steps=300, keep_params=True) for t in trials)
    records = ["value_error", "horizon_error", "episode_length"]
    xr.testing.assert_allclose(custom[records], built_in[records], atol=1e-12)
    params = fh.final_params(custom, trials[0])
    np.testing.assert_allclose(
        params["q"], fh.final_params(built_in, trials[1]).weights, atol=1e-12
    )
    assert params["count"] == -300 * 100_001
    assert params["was_rewarded"].dtype == bool


def test_learning_from_a_log_repeats_the_run_that_made_it():
    trial = fh.Trial(ROOM, PlainSarsa(), fh.epsilon_greedy(fh.inverse_time(1.0, 50.0)))
    learned = fh.logs.learn(KEY, trial.learner, fh.logs.record(KEY, trial, steps=200))
    chex.assert_trees_all_close(learned, fh.run(KEY, trial, steps=200).params, atol=1e-12)


@pytest.mark.slow
def test_double_fhq_converges_to_the_optimal_values():
    trial = fh.Trial(ROOM, DoubleFHQ(0.002, (6, 4, 3)), fh.uniform_policy())
    run = jax.vmap(lambda key: fh.run(key, trial, steps=1_000_000).params)
    learned = jax.vmap(trial.learner.predict, (0, None))(run(jax.random.split(KEY, 16)), 1)
    assert_mean_is(learned, fh.dp.optimal_action_values(ROOM, horizon=3)[:, 1], bias=1e-3)


@pytest.mark.slow
def test_quantile_fhtd_converges_to_the_quantiles_of_the_return():
    trial = fh.Trial(WALK, QuantileFHTD(0.001, (5, 2, 4)), fh.uniform_policy())
    quantiles = fh.run(KEY, trial, steps=1_000_000).params
    # One step from the rewarded end pays 1 with probability 1/2. Two steps from it, 1/4.
    np.testing.assert_allclose(quantiles[4, 0], [0, 0, 1, 1], atol=0.02)
    np.testing.assert_allclose(quantiles[3, 1], [0, 0, 0, 1], atol=0.05)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="speed is tuned for the newest XLA")
@pytest.mark.parametrize("executor", [SequentialExecutor, VmapExecutor])
def test_no_step_copies_or_selects_over_a_table(executor, monkeypatch):
    compiled, compile_group = [], XlaExecutor.compile_group
    monkeypatch.setattr(
        XlaExecutor, "compile_group", lambda *a: compiled.append(compile_group(*a)) or compiled[-1]
    )
    with jax.default_device("cpu"):
        sweep(TRIALS["double"], seeds=3, steps=20, executor=executor.name)
    lines = [
        line for line in compiled[0].as_text().splitlines() if "2,34,4,5]" in line.split("(")[0]
    ]
    in_steps = [
        line for line in lines if line.count("while/body") >= 2 + (executor is SequentialExecutor)
    ]
    assert in_steps
    assert not [line for line in in_steps if " select(" in line]
    assert not [line for line in lines if re.search(r" copy\(", line)]


class Ensemble:
    """A plain class, whose update has a nested `vmap` of a loop within a branch."""

    member = fh.fhtd(fh.tabular(5), horizon=4, n=2, step_size=0.5)

    def init(self, key, obs):
        return jax.vmap(self.member.init, (0, None))(jax.random.split(key), obs)

    def predict(self, params, obs):
        return params.weights[:, obs].mean(0)

    def update(self, params, transition):
        update = jax.vmap(self.member.update, (0, None))
        return lax.cond(transition.obs != 1, lambda: update(params, transition), lambda: params)


class Counter:
    """Counts by `count(total, transition, key)`."""

    def __init__(self, count):
        self.count = count

    def init(self, key, obs):
        return jnp.zeros(3), key

    def predict(self, params, obs):
        return params[0]

    def update(self, params, transition):
        key, count_key = jax.random.split(params[1])
        return self.count(params[0], transition, count_key), key


def count_with_batched_loop(total, transition, key):
    increment = jax.vmap(lambda x, n: lax.fori_loop(0, n, lambda _, x: x + 1, x))
    return increment(total, transition.obs + jnp.arange(3))


@pytest.mark.parametrize(
    "learner",
    [
        Counter(lambda total, _, key: total + jax.random.uniform(key, (3,)).argmax()),
        pytest.param(Counter(count_with_batched_loop), marks=pytest.mark.slow),
        pytest.param(Ensemble(), marks=pytest.mark.slow),
    ],
    ids=["random argmax", "batched loop", "ensemble"],
)
def test_executors_agree_under_a_callers_float32_jit(learner):
    trial, keys = fh.Trial(WALK, learner, fh.uniform_policy()), jax.random.split(KEY, 3)

    def run(executor, key):
        return learner.predict(fh.run(key, trial, steps=50, executor=executor).params, 4)

    with jax.enable_x64(False):
        runs = (jax.vmap(functools.partial(run, name)) for name in ("sequential", "vmap"))
        expected, actual = (jax.jit(function)(keys) for function in runs)
    assert np.ptp(expected, axis=0).any()
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.slow
def test_an_ensembles_params_are_kept_whole():
    trial = fh.Trial(WALK, Ensemble(), fh.uniform_policy())
    params = fh.final_params(sweep(lambda: trial, seeds=1, steps=30, keep_params=True), trial)
    chex.assert_trees_all_close(params, fh.run(jax.random.fold_in(KEY, 0), trial, steps=30).params)


def test_truncated_can_be_inverted_in_a_kernel_with_no_float_settings():
    learner = Counter(lambda total, transition, key: total + ~transition.truncated)
    trial = fh.Trial(WALK, learner, fh.uniform_policy())
    results = sweep(lambda: trial, seeds=1, steps=50, keep_params=True, executor="kernel")
    np.testing.assert_array_equal(fh.final_params(results, trial)[0], 50)


def test_fhq_refuses_a_target_that_it_would_ignore():
    learner = fh.fhq(fh.tabular(6, 4), horizon=2, step_size=0.1)
    with pytest.raises(ValueError, match="use NStep"):
        dataclasses.replace(learner, target=NextAction())


def test_a_user_learner_cannot_take_parallel_environments():
    with pytest.raises(ValueError, match="num_envs"):
        fh.Trial(ROOM, PlainSarsa(), fh.uniform_policy(), num_envs=2)


def test_a_trial_keeps_its_arguments_so_that_replace_resolves_them_again():
    learner, table = (
        fh.expected_sarsa(fh.tabular(6, 4), step_size=0.1, discount=1.0),
        np.eye(4)[[1] * 6],
    )
    trial = fh.Trial(ROOM, learner, table, num_envs=2)
    assert trial.learner is learner and trial.policy is table
    policy = fh.epsilon_greedy(0.1)
    assert dataclasses.replace(trial, policy=policy).resolved.evaluated_policy is policy
    assert jax.jit(lambda trial: trial.learner.step_size)(trial) == 0.1


@pytest.mark.parametrize(
    "learner", [PlainSarsa(), DoubleFHQ(0.3, (6, 4, 3))], ids=["sarsa", "double"]
)
def test_check_learner_accepts_a_conforming_learner(learner):
    assert fh.check_learner(learner, ROOM, steps=20) is None


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (
            {"predict": lambda self, params, obs: params["q"][obs, 0, 0]},
            r"predict returned shape \(\)",
        ),
        ({"predict": lambda self, params, obs: params["q"][obs, :3].T}, "3 actions"),
        ({"predict": lambda self, params, obs: params["q"][obs] / 0}, "NaN"),
        ({"update": lambda self, params, transition: params}, "changed nothing"),
        ({"update": lambda self, params, transition: params["q"]}, "keep their structure"),
        ({"update": lambda self, params, t: params if t.terminated else None}, "jax.jit"),
        (
            {"update": lambda self, p, t: p | {"q": p["q"] + np.random.default_rng().random()}},
            "same key",
        ),
        ({"spec": fh.LearnerSpec(horizons=[1])}, "spec.horizons has 1"),
        ({"spec": fh.LearnerSpec(discount=1.0)}, "needs spec.horizons"),
        ({"spec": {"horizons": [1]}}, "LearnerSpec"),
        ({"predict": lambda self, params, obs: params["q"][:5][obs]}, "out-of-bounds"),
        ({"predict": None}, "init, update and predict"),
    ],
)
def test_check_learner_names_each_fault(members, message):
    with pytest.raises(ValueError, match=message):
        fh.check_learner(type("Faulty", (PlainSarsa,), members)(), ROOM, steps=5)
