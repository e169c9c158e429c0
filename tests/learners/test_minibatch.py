"""Replay and parallel environments."""

import jax
import numpy as np
import optax
import pytest
import xarray as xr

import fhjax as fh
from fhjax.execution.program import Program
from fhjax.execution.vmap_executor import VmapExecutor
from fhjax.execution.xla_executor import make_argument_specs
from fhjax.loop.budget import Budget
from fhjax.sweeps.grid import Grid
from fhjax.sweeps.plan import Plan
from tests.support import learner_cases, reference
from tests.support.helpers import MAZE, WALK, limit_calls, mark_slow, sweep
from tests.support.learner_cases import (
    CONFORMANCE_LEARNERS,
    compute_predictions,
    parametrize_cases,
    stack_episodes,
)

KEY = jax.random.key(0)
STEPS, STATES = stack_episodes(learner_cases.make_episodes(0)), np.arange(learner_cases.S)
N_STEP = [
    case
    for case in CONFORMANCE_LEARNERS
    if case.run_reference in (reference.run_fixed_horizon_n_step, reference.run_classic_n_step)
]


@parametrize_cases(N_STEP, quick=["fhq-horizon=4", "fhtd-horizon=8-n=3"])
def test_replay_with_capacity_one_matches_the_online_learner(case):
    learner = case.make_learner(learner_cases.make_table(case.num_actions).values)
    replay_learner = fh.with_replay(learner, capacity=1, batch_size=3, warm_up=1)
    actual = compute_predictions(replay_learner, STEPS, STATES)
    expected = compute_predictions(learner, STEPS, STATES)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


def test_replay_samples_the_newest_transitions_uniformly_at_each_period():
    """State t is visited once, at step t, so its value measures how often it was sampled."""
    learner = fh.td(fh.tabular(10), step_size=1e-9, discount=0.0)
    learner = fh.with_replay(learner, capacity=4, batch_size=4000, every=3, warm_up=2)
    steps = fh.Transition(np.arange(10), *[np.ones(10, int)] * 3, *[np.zeros(10, bool)] * 2)
    values = (
        compute_predictions(learner, steps._replace(ratio=np.ones(10)), np.arange(10))[..., 0] * 1e9
    )
    frequencies = np.diff(values, axis=0, prepend=0)
    assert np.flatnonzero(frequencies.any(1)).tolist() == [3, 6, 9]
    for t in (3, 6, 9):
        expected = np.where((t - 4 < np.arange(10)) & (np.arange(10) <= t), 0.25, 0)
        np.testing.assert_allclose(frequencies[t], expected, atol=5 * (0.25 * 0.75 / 4000) ** 0.5)


@pytest.mark.parametrize(
    "values", [fh.tabular(4, 4), mark_slow(fh.network(fh.MLP((5,)), optax.sgd, 4))]
)
def test_identical_parallel_environments_match_a_single_environment(values):
    always_right = np.eye(4)[[1] * 4]
    learner = fh.fh_sarsa(values, horizon=5, n=2, step_size=0.02)
    single, parallel = (
        fh.run(
            KEY,
            fh.Trial(fh.envs.gridworld("S..G"), learner, always_right, num_envs=n),
            episodes=6 * n,
        )
        for n in (1, 3)
    )
    assert parallel.params.steps == 3 * single.params.steps == 54
    assert (parallel.records["episode_length"] == 3).all()
    expected = learner.predict(single.params, 0)
    assert expected.min() < -0.1
    np.testing.assert_allclose(learner.predict(parallel.params, 0), expected, atol=1e-12)


def make_parallel_trial(num_envs, replay=False):
    learner = fh.fhtd(fh.tabular(5), horizon=7, n=3, step_size=fh.inverse_time(0.2, 200))
    learner = fh.with_replay(learner, capacity=5000, batch_size=2, every=2) if replay else learner
    return fh.Trial(WALK, learner, fh.uniform_policy(), num_envs=num_envs)


@pytest.mark.slow
def test_parallel_environments_and_replay_learn_the_exact_values():
    results = sweep(
        make_parallel_trial, {"num_envs": [1, 4], "replay": [False, True]}, seeds=8, steps=40_001
    )
    assert (results["value_error"][..., -1].mean("seed") < 0.03).all()
    steps = (results["episode_length"] * results["episodes"].diff("step")).sum("step")
    assert (abs(steps / (40_001 * 0.99) - 1) < 0.01).all()


@pytest.mark.slow
@pytest.mark.parametrize("record_every", [1, 8])
def test_episodes_are_recorded_in_the_order_in_which_they_start(record_every):
    """Under a fixed policy, episode k depends on the seed and k alone."""
    options = {"seeds": 5, "episodes": 20, "record_every": record_every, "keep_params": True}
    results = sweep(make_parallel_trial, {"num_envs": [1, 4, 32]}, **options)
    for name in ("episode_length", "episode_return", "final_steps"):
        single, *parallel = results[name].values
        np.testing.assert_array_equal(parallel, [single] * 2)
    assert results["value_error"].notnull().all()


def make_dqn_trial(num_envs):
    values = fh.network(fh.MLP((8,), input_scale=1 / 34), optax.adam, 4, target_period=5)
    learner = fh.fhq_uncorrected(values, horizon=6, n=2, step_size=0.01)
    learner = fh.with_replay(learner, capacity=50, batch_size=4, every=2)
    return fh.Trial(MAZE, learner, fh.epsilon_greedy(1.0), time_limit=30, num_envs=num_envs)


@pytest.mark.slow
def test_vmap_executor_with_pauses_matches_sequential_executor(monkeypatch):
    def run_sweep(executor):
        options = {"seeds": 3, "episodes": 12, "keep_params": True, "dtype": "float64"}
        return sweep(make_dqn_trial, {"num_envs": [1, 3]}, executor=executor, **options)

    expected = run_sweep("sequential")
    limit_calls(monkeypatch, 2, step_count=16)
    xr.testing.assert_allclose(run_sweep("vmap"), expected, atol=1e-9)


@pytest.mark.slow
def test_a_deep_agent_on_the_lander_lowers_for_accelerators():
    def make_trial():
        learner = make_dqn_trial(1).learner
        return fh.Trial(fh.envs.lunar_lander(), learner, fh.epsilon_greedy(0.1), num_envs=2)

    with jax.enable_x64(False):
        plan = Plan(
            make_trial, Grid({}, make_trial), budget := Budget.create(10, None, None, 10), {}
        )
        program = Program(plan.structures, budget, np.dtype("float32"), False)
        export = jax.export.export(
            jax.jit(VmapExecutor.build_function(program)), platforms=["cuda", "tpu"]
        )
        assert "callback" not in export(make_argument_specs(program, 2, 2)).mlir_module()


TD = fh.td(fh.tabular(5), step_size=0.1, discount=1.0)
TRACE = fh.td_lambda(fh.tabular(5), step_size=0.1, discount=1.0, trace_decay=0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fh.with_replay(TRACE), "replay needs a one-step or n-step learner"),
        (lambda: fh.Trial(WALK, TRACE, fh.uniform_policy(), num_envs=2), "num_envs needs"),
        (lambda: fh.Trial(WALK, TD, fh.uniform_policy(), num_envs=0), "num_envs must be"),
        (lambda: fh.with_replay(TD, capacity=10), "raise capacity or lower warm_up"),
        (lambda: fh.with_replay(TD, every=0.5), "every must be a whole number"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
