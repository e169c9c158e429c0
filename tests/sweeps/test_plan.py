"""A point's digest and its runs do not depend on the other points, although they share code."""

import dataclasses
import functools

import flax.struct
import jax
import numpy as np
import optax
import pytest
import xarray as xr

import fhjax as fh
from fhjax._core.barriers import KEEPS_CPU_BARRIERS
from fhjax.loop.budget import Budget
from fhjax.sweeps.grid import Grid
from fhjax.sweeps.plan import Plan
from tests.support.helpers import BAIRD, MAZE, make_maze_trial, make_walk_trial, mark_slow, sweep

MAZE_TABLE, EXPLORING = fh.tabular(34, 4), fh.epsilon_greedy(0.1)
requires_padding = pytest.mark.skipif(not KEEPS_CPU_BARRIERS, reason="JAX 0.11.2 is not padded")


def create_plan(create_trial, grid, steps=3000, **options):
    with jax.enable_x64(True):
        return Plan(create_trial, Grid(grid, create_trial), Budget.create(steps), {}, **options)


def create_recorded_trial(horizon, step_size=0.3):
    """Its recorders are closures, and their shapes and names depend on the horizon."""
    learner = fh.fh_expected_sarsa(MAZE_TABLE, horizon=horizon, step_size=step_size, discount=0.9)
    record = {
        "start": lambda params: learner.predict(params, 0),
        "total": lambda params, key: {horizon: params.weights.sum() + jax.random.uniform(key)},
    }
    return fh.Trial(MAZE, learner, fh.uniform_policy(), record=record)


def create_remaining_trial(horizon, step_size):
    learner = fh.fhq_lambda(MAZE_TABLE, horizon=horizon, step_size=step_size, trace_decay=0.8)
    return fh.Trial(MAZE, learner, EXPLORING, act_on="remaining", time_limit=9)


def create_tile_coded_trial(horizon, step_size):
    values = fh.tile_coding([-1.2, -0.07], [0.5, 0.07], 3)
    learner = fh.fhq(values, horizon=horizon, step_size=step_size / 10, discount=0.97)
    return fh.Trial(fh.envs.mountain_car(), learner, EXPLORING)


def create_overflowing_trial(horizon, step_size):
    """A sum of 4 rewards overflows, so only the longer horizon diverges."""
    env = fh.envs.from_arrays(np.ones((1, 1, 1)), np.full((1, 1), 5e307))
    learner = fh.fhq(fh.tabular(1, 1), horizon=horizon, step_size=step_size)
    return fh.Trial(env, learner, EXPLORING, eval_episodes=1, eval_time_limit=1)


@pytest.mark.filterwarnings("ignore:.* runs diverged")
@pytest.mark.parametrize(
    "create_trial",
    [
        create_recorded_trial,
        mark_slow(create_remaining_trial),
        mark_slow(create_tile_coded_trial),
        mark_slow(create_overflowing_trial),
    ],
)
@requires_padding
def test_a_padded_run_is_bit_identical_to_a_separate_sweep(create_trial):
    grid = {"horizon": [3, 12], "step_size": [0.3]}
    assert create_plan(create_trial, grid, steps=300).padded_horizons == [12, 12]
    options = {"seeds": 2, "steps": 300, "record_every": 100, "keep_params": True}
    expected = sweep(create_trial, grid | {"horizon": [3]}, **options)
    padded = sweep(create_trial, grid, **options).sel(horizon=[3])
    for name, values in padded.items():
        own_shape = expected[name].shape if name in expected else (0,) * values.ndim
        own_values = values[tuple(map(slice, own_shape))]
        assert own_values.count() == values.count(), name
        if name in expected:
            xr.testing.assert_equal(own_values, expected[name])
    assert set(expected) <= set(padded)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_trial", "horizons"),
    [
        (functools.partial(make_walk_trial, discount=0.97), [8, 17]),
        (make_maze_trial, [2, 8]),
        (make_maze_trial, [16, 30]),
    ],
    ids=["the discount's product", "the step size's product", "an unrolled loop's product"],
)
def test_the_rounding_of_a_product_does_not_depend_on_other_horizons(create_trial, horizons):
    alone, together = (
        sweep(create_trial, {"horizon": values}, seeds=1, steps=3000, keep_params=True)
        for values in (horizons[:1], horizons)
    )
    expected = alone["final_weights"][0]
    xr.testing.assert_equal(together["final_weights"][0, :, : expected.size], expected)


@requires_padding
def test_a_list_of_configurations_shares_branches():
    def create_trial(step_size, horizon=None):
        if horizon:
            return make_maze_trial(horizon, step_size)
        return fh.Trial(
            MAZE, fh.q_learning(MAZE_TABLE, step_size=step_size, discount=0.9), EXPLORING
        )

    configs = [{"horizon": h, "step_size": 1 / h} for h in range(1, 31)] + [{"step_size": 0.5}]
    plan = create_plan(create_trial, configs, seed_count=10)
    assert (len(plan.structures), plan.padded_horizons) == (3, [15] * 15 + [30] * 15 + [0])
    assert plan.point_digests[3] == create_plan(create_trial, configs[3:4]).point_digests[0]
    assert [group.points.tolist() for group in plan.select([30]).groups] == [[30]]


@requires_padding
def test_long_runs_are_padded_only_to_a_near_horizon():
    plan = create_plan(make_maze_trial, {"horizon": [16, 47, 48]}, steps=10**5, seed_count=300)
    assert plan.padded_horizons == [0, 48, 48]


def create_maze_trial(constructor, horizon, trial_options=(), **options):
    learner = constructor(MAZE_TABLE, horizon=horizon, **{"step_size": 0.1} | options)
    return fh.Trial(MAZE, learner, EXPLORING, **dict(trial_options))


UNPADDED_TRIALS = {
    "n steps": functools.partial(create_maze_trial, fh.fh_sarsa, n=2),
    "a time limit of H": lambda horizon: create_maze_trial(
        fh.fhq, horizon, {"act_on": "remaining"}
    ),
    "dense features": lambda horizon: fh.Trial(
        BAIRD,
        fh.fhtd(fh.linear(8, features=np.ones((7, 8))), horizon=horizon, step_size=0.1),
        BAIRD.behaviour_policy,
    ),
    "a step size for each head": lambda horizon: create_maze_trial(
        fh.fhq, horizon, step_size=np.full(horizon, 0.1)
    ),
    "a schedule for each head": lambda horizon: create_maze_trial(
        fh.fhq, horizon, step_size=lambda count: np.full(horizon, 0.1)
    ),
    "a schedule that reads H": lambda horizon: create_maze_trial(
        fh.fhq, horizon, step_size=lambda count: 1 / horizon
    ),
    "a recorder of traces": lambda horizon: create_maze_trial(
        fh.fhq_lambda, horizon, {"record": {"slot": lambda p: p.memory.slot}}, trace_decay=0.5
    ),
}


@pytest.mark.parametrize("name", UNPADDED_TRIALS)
def test_a_trial_whose_runs_could_change_is_not_padded(name):
    assert create_plan(UNPADDED_TRIALS[name], {"horizon": [4, 6]}).padded_horizons == [0, 0]


@requires_padding
def test_the_kernel_pads_no_trial_with_a_sum():
    plans = [
        create_plan(create_trial, {"horizon": [4, 6]}, executor="kernel")
        for create_trial in (make_maze_trial, make_walk_trial)
    ]
    assert [plan.padded_horizons for plan in plans] == [[6, 6], [0, 0]]


@requires_padding
def test_a_point_digest_depends_on_neither_deferral_nor_padding():
    def create_trial(horizon, start):
        return make_walk_trial(horizon, optax.linear_schedule(start, 0.0, 20))

    plan = create_plan(create_trial, {"horizon": [2, 3], "start": [0.1, 0.2]})
    assert (len(plan.structures), len(set(plan.point_digests))) == (1, 4)
    alone = create_plan(create_trial, [{"start": 0.2, "horizon": 2}])
    assert alone.point_digests == [plan.point_digests[1]]


@flax.struct.dataclass
class StaticRewardBandit:
    reward: float = flax.struct.field(pytree_node=False)
    num_actions = 1

    def reset(self, key):
        return 0, 0

    def step(self, key, state, action):
        return fh.Step(state, state, self.reward, True)


def test_a_static_float_adds_no_branch():
    def create_trial(reward):
        return dataclasses.replace(make_walk_trial(), env=StaticRewardBandit(reward))

    assert len(create_plan(create_trial, {"reward": [1.0, 2.0]}).structures) == 1
