import json
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
import xarray as xr

import fhjax as fh
from fhjax.execution.program import Program
from fhjax.execution.selection import create_executor
from fhjax.execution.vmap_executor import VmapExecutor
from fhjax.execution.xla_executor import make_argument_specs
from fhjax.loop.budget import Budget
from fhjax.sweeps.grid import Grid
from fhjax.sweeps.plan import Plan
from tests.support.helpers import BAIRD, WALK, limit_calls, make_maze_trial, make_walk_trial, sweep

GRID = {"horizon": [1, 4], "step_size": [0.1, 0.5]}


@pytest.fixture(scope="module")
def results():
    return sweep(make_maze_trial, GRID, seeds=3, episodes=4)


def test_the_result_is_labelled_and_carries_its_settings(results):
    assert results["episode_length"].dims == ("horizon", "step_size", "seed", "episode")
    assert results["episode"].values.tolist() == [1, 2, 3, 4]
    settings = json.loads(results.attrs["settings"])
    assert (settings["policy.epsilon"], settings["dtype"]) == (0.1, "float64")
    assert json.loads(results.attrs["versions"])["jax"] == jax.__version__


def test_run_k_uses_the_documented_key(results):
    run = fh.run(jax.random.fold_in(jax.random.key(0), 2), make_maze_trial(4, 0.5), episodes=4)
    np.testing.assert_array_equal(
        results["episode_length"].loc[4, 0.5, 2], run.records["episode_length"]
    )


def test_a_larger_grid_leaves_existing_runs_unchanged(results):
    grid = {"step_size": [0.3, 0.5, 0.1], "horizon": [4, 1], "slip": [0.0, 0.75]}
    larger = sweep(make_maze_trial, grid, seeds=5, episodes=4).sel(slip=0.75, drop=True)
    xr.testing.assert_equal(larger.reindex_like(results).transpose(*results.dims), results)


def test_seeds_and_base_seeds_differ(results):
    other = sweep(make_maze_trial, GRID, seeds=3, episodes=4, base_seed=1)
    lengths = xr.concat([results, other], "seed")["episode_length"].loc[4, 0.5]
    assert len(np.unique(lengths, axis=0)) == 6


def test_a_sweep_is_one_program_and_more_floats_compile_nothing(compiles):
    sweep(make_maze_trial, {"horizon": [2, 3], "step_size": [0.1], "slip": [0.1]}, seeds=2, steps=7)
    assert len(compiles) == 1
    grid = {"horizon": [2, 3], "step_size": [0.2, 0.3, 0.4], "slip": [0.2, 0.5]}
    sweep(make_maze_trial, grid, seeds=9, steps=7)
    assert len(compiles) == 1


def test_a_schedule_made_from_a_float_axis_adds_no_branch():
    def create_trial(start):
        return make_walk_trial(step_size=optax.linear_schedule(start, 0.0, 20))

    grid = {"start": [0.1, 0.2, 0.7]}
    plan = Plan(create_trial, Grid(grid, create_trial), Budget.create(30, None, None, 100), {})
    assert len(plan.structures) == 1
    run = fh.run(jax.random.fold_in(jax.random.key(0), 0), create_trial(0.7), steps=30)
    errors = sweep(create_trial, grid, seeds=1, steps=30)["value_error"]
    np.testing.assert_allclose(errors.loc[0.7, 0], run.records["value_error"], atol=1e-6)


@pytest.mark.slow
def test_a_mutated_closure_is_retraced():
    scale = 1.0
    record = {"scale": lambda params: scale}
    first = sweep(make_walk_trial, seeds=1, steps=1, record=record)
    scale = 2.0
    assert sweep(make_walk_trial, seeds=1, steps=1, record=record)["scale"] == 2 * first["scale"]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_program_lowers_for_accelerators_without_custom_calls(platform):
    budget = Budget.create(None, 4, None, 1000)
    plan = Plan(make_maze_trial, Grid(GRID, make_maze_trial), budget, {})
    program = Program(plan.structures, budget, np.dtype("float64"), False)
    function = jax.jit(VmapExecutor.build_function(program))
    exported = jax.export.export(function, platforms=[platform])(make_argument_specs(program, 8, 8))
    module = exported.mlir_module()
    assert "stablehlo.while" in module  # the loop over steps runs on the device
    assert re.findall(r"custom_call @(\w+)", module) == []  # no host callback or CPU-only routine


@pytest.mark.slow
def test_the_vmap_executor_gives_the_same_runs(results, monkeypatch):
    limit_calls(monkeypatch, 4, step_count=100)
    xr.testing.assert_equal(
        sweep(make_maze_trial, GRID, seeds=3, episodes=4, executor="vmap"), results
    )


def test_learners_can_be_an_axis_and_unequal_records_are_padded():
    values = fh.tabular(5)
    learners = {
        "fixed": fh.fhtd(values, horizon=2, step_size=0.5),
        "classic": fh.td(values, step_size=0.5, discount=1.0),
    }
    weights = sweep(
        lambda learner: fh.Trial(WALK, learner, fh.uniform_policy()),
        {"learner": learners},
        seeds=1,
        episodes=1,
        record={"weights": lambda params: params.weights},
    )["weights"]
    assert weights.count(weights.dims[1:]).to_series().to_dict() == {"fixed": 10, "classic": 5}


def test_a_diverged_run_is_flagged_and_does_not_affect_others():
    def create_trial(step_size):
        values = fh.linear(8, features=BAIRD.features, initial=BAIRD.initial_weights)
        learner = fh.td(values, step_size=step_size, discount=0.99)
        return fh.Trial(BAIRD, learner, BAIRD.behaviour_policy, BAIRD.target_policy)

    with pytest.warns(RuntimeWarning, match="3 of 6 runs diverged"):
        both = sweep(create_trial, {"step_size": [0.01, 50.0]}, seeds=3, steps=5000)
    alone = sweep(create_trial, {"step_size": [0.01]}, seeds=3, steps=5000)
    xr.testing.assert_equal(both.sel(step_size=[0.01]), alone)
    table = fh.analysis.summary(both)
    assert table["diverged"].tolist() == [0, 3]
    assert table["mean"].isna().tolist() == [False, True]


@pytest.mark.parametrize(("caller_x64", "dtype"), [(False, "float64"), (True, "float32")])
def test_dtype_is_independent_of_the_callers_x64_setting(caller_x64, dtype):
    record = {"bytes": lambda params: params.weights.dtype.itemsize}
    with jax.enable_x64(caller_x64):
        results = sweep(make_walk_trial, seeds=1, steps=1, record=record, dtype=dtype)
        assert jax.config.jax_enable_x64 == caller_x64
    assert results["bytes"] == np.dtype(dtype).itemsize


@pytest.mark.slow
def test_temporary_memory_is_independent_of_the_step_count():
    def measure_temporary_bytes(steps):
        budget = Budget.create(steps, None, None, 1000)
        plan = Plan(make_maze_trial, Grid({}, make_maze_trial), budget, {})
        program = Program(plan.structures, budget, np.dtype("float64"), False)
        executor = create_executor("sequential", program, plan.groups, 4)
        return executor.compile_group(0).memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(10**9) < 1.1 * measure_temporary_bytes(1000)


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({"horizon": [4, 0]}, {}, r"horizon must be a whole number.*\(at horizon=0\)"),
        ({"step_size": [0.1, float("nan")]}, {}, "step_size must be a finite number"),
        ({"step_size": [-0.1]}, {}, "at least 0"),
        ({"stepsize": [0.1]}, {}, "stepsize"),
        ({"horizon": 4}, {}, "must be a list"),
        ({"horizon": []}, {}, "is empty"),
        ({"horizon": [4, 4]}, {}, "repeats a value"),
        ({}, {"seeds": 0}, "seeds must be"),
        ({}, {"seeds": 10**9, "episodes": 10**6}, "the result would take"),
        ({"horizon": [2**31 - 1]}, {}, "weights would take"),
        ({}, {"executor": "gpu"}, "executor must be one of auto, sequential, kernel, vmap"),
        ({}, {"dtype": "float16"}, "float32 or float64"),
        ({}, {"record": {"seed": len}}, "which results use"),
    ],
)
def test_bad_input_is_rejected_before_anything_compiles(grid, options, message, compiles):
    with pytest.raises(ValueError, match=message):
        sweep(make_maze_trial, grid, **{"seeds": 2, "episodes": 2} | options)
    assert not compiles


def test_an_episode_that_never_ends_is_an_error():
    learner = fh.td(fh.tabular(2), step_size=0.1, discount=0.9)
    always_up = [[1.0, 0, 0, 0]] * 2
    trial = fh.Trial(fh.envs.gridworld("SG"), learner, always_up)
    with pytest.raises(ValueError, match="may never end"):
        sweep(lambda: trial, seeds=10_000, episodes=100)


def test_importing_changes_no_jax_config_and_defers_slow_imports():
    code = (
        "import sys, fhjax as fh, jax; fh.fhq, fh.run, fh.sweep, fh.envs.slippery_maze();"
        "assert not jax.config.jax_enable_x64;"
        "assert not jax._src.xla_bridge.backends_are_initialized();"
        "assert not {'matplotlib', 'xarray', 'flax'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_listed_seeds_are_those_runs_of_a_larger_sweep(results):
    subset = sweep(make_maze_trial, GRID, seeds=[2, 0], episodes=4)
    xr.testing.assert_equal(subset, results.sel(seed=[2, 0]))


def test_final_params_equal_those_of_the_same_run(results):
    with_params = sweep(make_maze_trial, GRID, seeds=3, episodes=4, keep_params=True)
    trial, where = make_maze_trial(1, 0.5), {"horizon": 1, "step_size": 0.5, "seed": 2}
    run = fh.run(jax.random.fold_in(jax.random.key(0), 2), trial, episodes=4)
    jax.tree.map(
        np.testing.assert_array_equal, fh.final_params(with_params, trial, **where), run.params
    )
    with pytest.raises(ValueError, match="keep_params=True"):
        fh.final_params(results, trial, **where)
    with pytest.raises(ValueError, match="give step_size, seed too"):
        fh.final_params(with_params, trial, horizon=1)
    with pytest.raises(ValueError, match="another size"):
        fh.final_params(with_params, make_maze_trial(4), **where)


def test_errors_by_horizon_are_aligned_across_settings():
    errors = sweep(make_walk_trial, {"horizon": [2, 3]}, seeds=2, episodes=5)
    by_horizon = errors["horizon_error"]
    np.testing.assert_allclose(by_horizon.loc[2, :, :2], by_horizon.loc[3, :, :2])
    np.testing.assert_allclose(by_horizon.loc[2, :, 2], errors["value_error"].loc[2, :, 5])
    assert by_horizon.loc[2, :, 3].isnull().all()


def test_huge_final_weights_are_reported_without_a_record_of_them():
    def make_trial(step_size):
        env = fh.envs.from_arrays(np.ones((1, 1, 1)), np.full((1, 1), 1.0))
        learner = fh.q_learning(fh.tabular(1, 1), step_size=step_size, discount=0.0)
        return fh.Trial(env, learner, fh.uniform_policy(), time_limit=1)

    results = sweep(make_trial, {"step_size": [1.0, 11.0]}, seeds=2, episodes=44)
    np.testing.assert_allclose(results["final_max_weight"], [[1, 1], [1e44, 1e44]])
    assert fh.analysis.summary(results)["exploded"].tolist() == [0, 2]
