"""Sweeps that add runs to an output directory, or ask for part of it."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import fhjax as fh
from fhjax.execution.scheduler import Scheduler
from fhjax.sweeps.checkpoint import CheckpointManager
from tests.support.helpers import limit_calls, make_maze_trial, make_walk_trial, sweep

SMALL = {"horizon": [3], "step_size": [0.1, 0.2]}
LARGE = {"horizon": [2, 3], "step_size": [0.2, 0.3, 0.1]}


def run_sweep(grid, seeds, out=None, trial_fn=make_walk_trial, **options):
    """Return the result, and the number of runs that were computed for it."""
    batches = []
    options = {"steps": 40, "keep_params": True, "callback": batches.append} | options
    results = sweep(trial_fn, grid, seeds=seeds, out=out, **options)
    return results, sum(batch.sizes["run"] for batch in batches)


def interrupt_sweep(grid, seeds, out, call_count, **options):
    """Stop after `call_count` executor calls of 15 steps, each followed by a checkpoint."""
    save_if_due, calls = CheckpointManager.save_if_due, iter(range(call_count - 1))

    def save_and_stop(*arguments):
        save_if_due(*arguments)
        next(calls)

    with pytest.MonkeyPatch.context() as patch:
        limit_calls(patch, 1024, step_count=15)
        patch.setattr("joblib.cpu_count", lambda: 1)
        patch.setattr(CheckpointManager, "save_if_due", save_and_stop)
        with pytest.raises(StopIteration):
            run_sweep(grid, seeds, out, save_every=0, **options)


def read_files(out):
    return {file: file.read_bytes() for file in out.rglob("*.nc")}


def test_an_extension_computes_only_the_missing_runs_and_equals_a_fresh_sweep(tmp_path):
    run_sweep(SMALL, 2, tmp_path)
    for grid, seeds, expected_count in [(SMALL, [4, 1, 0], 2), (LARGE, 5, 30 - 6)]:
        results, run_count = run_sweep(grid, seeds, tmp_path)
        assert run_count == expected_count
        xr.testing.assert_identical(results, run_sweep(grid, seeds)[0])
        xr.testing.assert_identical(fh.load(tmp_path), results)
    assert {path.name for path in tmp_path.iterdir()} <= {"results.nc", ".lock"}


@pytest.mark.parametrize(
    "grid",
    [
        SMALL,
        {"step_size": [0.3], "horizon": [2]},
        {"step_size": [0.3, 0.1]},  # at the default horizon
        [{"horizon": 2, "step_size": 0.1}, {"step_size": 0.3}],
    ],
)
def test_a_subset_is_returned_with_no_run_and_no_write(tmp_path, grid):
    run_sweep(LARGE, 3, tmp_path)
    before = read_files(tmp_path)
    results, run_count = run_sweep(grid, [2, 0], tmp_path)
    assert (run_count, read_files(tmp_path)) == (0, before)
    xr.testing.assert_identical(results, run_sweep(grid, [2, 0])[0])


@pytest.mark.parametrize(
    ("grid", "seeds", "options", "cause"),
    [
        (SMALL, [1, 2], {}, "it has seed 0, which this sweep lacks"),
        ({"horizon": [3], "step_size": [0.2, 0.3]}, 2, {}, "horizon=3, step_size=0.1, which"),
        ({"horizon": [3], "discount": [1.0]}, 2, {}, "which this sweep lacks"),
        (LARGE, 3, {"base_seed": 1}, "base_seed was 0, is now 1"),
        (SMALL, 3, {"trial_fn": lambda **x: make_walk_trial(**x, discount=0.9)}, "was 1.0, is now"),
        (
            LARGE,
            2,
            {"trial_fn": lambda horizon, step_size: make_walk_trial(horizon, step_size / 2)},
            r"functions differ \(at horizon=3, step_size=0.2\)",
        ),
    ],
)
def test_any_other_change_is_rejected(tmp_path, grid, seeds, options, cause):
    run_sweep(SMALL, 2, tmp_path)
    before = read_files(tmp_path)
    with pytest.raises(FileExistsError, match=cause):
        run_sweep(grid, seeds, tmp_path, **options)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("selection", [{"seed": [1, 0]}, {"step": slice(20, None)}])
def test_a_result_with_edited_axes_is_not_extended(tmp_path, selection):
    results, _ = run_sweep(SMALL, 2, tmp_path)
    results.isel(selection).to_netcdf(tmp_path / "results.nc")
    with pytest.raises(FileExistsError, match="have been edited"):
        run_sweep(SMALL, 3, tmp_path)


def test_runs_of_another_results_revision_are_not_reused_unchecked(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fhjax.sweeps.identity.RESULTS_REVISION", -1)
        patch.setattr("fhjax.sweeps.identity._get_versions", lambda: '{"fhjax": "earlier"}')
        results, _ = run_sweep(SMALL, 2, tmp_path)
    results.assign(value_error=results["value_error"] + 1).to_netcdf(tmp_path / "results.nc")
    with pytest.raises(FileExistsError, match="value_error differs when it is recomputed"):
        run_sweep(SMALL, 3, tmp_path)


@pytest.mark.slow
def test_a_paused_run_restarts_if_its_trial_calls_back_to_python(tmp_path):
    def read_constant(params):
        return jax.pure_callback(lambda: np.float32(constant), np.float32(0))

    options, constant = {"record": {"constant": read_constant}}, 1
    interrupt_sweep({}, 1, tmp_path, call_count=1, **options)
    assert list(tmp_path.glob("results.partial/paused-*"))
    constant = 2
    assert (run_sweep({}, 1, tmp_path, **options)[0]["constant"] == 2).all()


def test_an_unfinished_sweep_is_extended_with_its_finished_and_paused_runs(tmp_path, monkeypatch):
    interrupt_sweep(SMALL, 2, tmp_path, call_count=7)  # 105 steps: two runs, and part of a third
    execute, paused_runs = Scheduler.execute, []
    monkeypatch.setattr(
        Scheduler, "execute", lambda s, *args: (paused_runs.extend(s.paused), execute(s, *args))
    )
    grid = SMALL | {"step_size": [0.3, 0.1, 0.2]}
    results, run_count = run_sweep(grid, 3, tmp_path)
    assert (run_count, paused_runs) == (9 - 2, [6])
    xr.testing.assert_identical(results, run_sweep(grid, 3)[0])
    assert not (tmp_path / "results.partial").exists()


def test_an_unfinished_extension_loses_no_run_to_other_sweeps(tmp_path):
    small, _ = run_sweep(SMALL, 2, tmp_path)
    interrupt_sweep(LARGE, 2, tmp_path, call_count=9)
    expected, _ = run_sweep(LARGE, 2)
    partial = fh.load(tmp_path, partial=True)
    assert partial["completed"].sum() == 4 + 3
    masked = expected.where(partial["completed"]).assign(diverged=expected["diverged"])
    xr.testing.assert_identical(partial.drop_vars("completed"), masked)

    with pytest.raises(FileExistsError, match="to discard the unfinished sweep"):
        run_sweep(SMALL, 3, tmp_path)
    assert run_sweep({"horizon": [2], "step_size": [0.2, 0.3]}, 2, tmp_path)[1] == 1
    xr.testing.assert_identical(fh.load(tmp_path), small)
    assert fh.load(tmp_path, partial=True)["completed"].sum() == 8
    results, run_count = run_sweep(LARGE, 2, tmp_path)
    assert run_count == 4
    xr.testing.assert_identical(results, expected)
    assert fh.load(tmp_path, partial=True)["completed"].all()


def test_a_partial_result_has_no_run_of_the_result_that_it_will_overwrite(tmp_path):
    run_sweep(SMALL, 2, tmp_path)
    interrupt_sweep(SMALL, 2, tmp_path, call_count=1, base_seed=1, overwrite=True)
    partial = fh.load(tmp_path, partial=True)
    assert partial["completed"].shape == (1, 2, 2)
    assert not partial["completed"].any()
    assert partial["value_error"].isnull().all()
    with pytest.raises(ValueError, match="the run has not finished"):
        fh.final_params(partial, make_walk_trial(), seed=0, step_size=0.1)


@pytest.mark.slow
def test_a_sweep_of_closures_and_several_learners_is_extended(tmp_path):
    def make_trial(step_size, horizon=None):
        trial = make_walk_trial(horizon or 1, step_size)
        learner = (
            trial.learner if horizon else fh.td(fh.tabular(5), step_size=step_size, discount=1)
        )
        record = {"scaled": lambda params: step_size * jnp.ravel(params.weights)}
        return fh.Trial(trial.env, learner, trial.policy, record=record)

    configs = [{"step_size": 0.1}, {"step_size": 0.2}, {"step_size": 0.1, "horizon": 2}]
    first, _ = run_sweep(configs[:1], 2, tmp_path, make_trial)
    results, run_count = run_sweep(configs, 2, tmp_path, make_trial)
    assert run_count == 4
    xr.testing.assert_identical(results, run_sweep(configs, 2, None, make_trial)[0])
    xr.testing.assert_identical(run_sweep(configs[:1], 2, tmp_path, make_trial)[0], first)


def test_released_sweeps_load_partially_and_are_extended(tmp_path):
    released = shutil.copytree(Path(__file__).parents[1] / "data" / "7e596c3", tmp_path / "copy")
    expected = np.load(released / "expected.npz")
    partial = fh.load(released / "interrupted", partial=True)
    completed = partial["completed"].values
    assert completed.sum() == 400
    np.testing.assert_array_equal(
        partial["episode_length"].values[completed], expected["interrupted"][completed]
    )

    grid = {"horizon": [4, 8], "step_size": [0.1, 0.3, 0.5]}
    options = {"trial_fn": make_maze_trial, "steps": None, "episodes": 5}
    results, run_count = run_sweep(grid, 5, released / "finished", **options)
    assert run_count == 30 - 16
    fresh = run_sweep(grid, 5, **options)[0]
    xr.testing.assert_equal(*(x.drop_vars("final_max_weight") for x in (results, fresh)))
