"""Select a method's settings on some seeds, and measure its error on others."""

import time
import warnings
from typing import NamedTuple

import numpy as np
import xarray as xr

import fhjax as fh
from experiments.off_policy.methods import Method
from experiments.off_policy.tasks import Task

type Settings = dict[str, float]
type Outcomes = dict[tuple[str, str], Outcome]  # by the names of the task and the method

_TUNING_BASE_SEED, _SCORING_BASE_SEED = 1, 2

warnings.filterwarnings("ignore", r"\d+ of \d+ runs diverged")  # they get an infinite error


class Outcome(NamedTuple):
    """One method on one task."""

    tuning_errors: xr.DataArray  # the mean error of each setting, on the tuning seeds
    settings: Settings
    curve: xr.DataArray  # the mean error at each step, on the scoring seeds
    errors: xr.DataArray  # the mean error of each scoring seed

    @property
    def mean_error(self) -> float:
        return self.errors.mean().item()


def run_sweep(
    task: Task, method: Method, grid: object, seed_count: int, base_seed: int
) -> xr.DataArray:
    """Return the weighted value error of each run at step 0 and at each record."""

    def create_trial(**settings: float) -> fh.Trial:
        return task.create_trial(method.create_learner, **settings)

    # No setting changes `predict`, so one recorder serves the whole grid.
    learner = create_trial(**{name: values[0] for name, values in method.grid.items()}).learner
    errors = fh.sweep(
        create_trial,
        grid,
        seeds=seed_count,
        base_seed=base_seed,
        steps=task.step_count,
        record={"rmsve": task.create_problem().create_recorders(learner)["rmsve"]},
        record_every=task.record_every,
        dtype="float64",
        progress=False,
    )["rmsve"].fillna(np.inf)
    return errors.reindex(step=[0, *errors["step"].values], fill_value=task.compute_initial_error())


def average_over_steps(curves: xr.DataArray) -> xr.DataArray:
    return curves.integrate("step") / curves["step"].values[-1]


def tune_method(task: Task, method: Method, seed_count: int) -> xr.DataArray:
    """Return the mean error of each setting of the method's grid."""
    curves = run_sweep(task, method, method.grid, seed_count, _TUNING_BASE_SEED)
    return average_over_steps(curves).mean("seed")


def select_settings(tuning_errors: xr.DataArray) -> Settings:
    best = tuning_errors.isel(tuning_errors.argmin(...))
    return {str(name): value.item() for name, value in best.coords.items()}


def score_settings(
    task: Task, method: Method, settings: list[Settings], seed_count: int
) -> xr.DataArray:
    """Return the curves [config, seed, step] of the scoring seeds."""
    return run_sweep(task, method, settings, seed_count, _SCORING_BASE_SEED)


def evaluate_method(task: Task, method: Method, tuning_seed_count: int, seed_count: int) -> Outcome:
    tuning_errors = tune_method(task, method, tuning_seed_count)
    settings = select_settings(tuning_errors)
    curves = score_settings(task, method, [settings], seed_count).isel(config=0)
    return Outcome(tuning_errors, settings, curves.mean("seed"), average_over_steps(curves))


def measure_step_time(task: Task, method: Method, settings: Settings, seed_count: int) -> float:
    """Return the CPU nanoseconds of a step, from the difference between two numbers of runs."""
    seconds = []
    for count in (2, 2, 2 + seed_count):  # the first call may compile
        start = time.process_time()
        score_settings(task, method, [settings], count)
        seconds.append(time.process_time() - start)
    return 1e9 * (seconds[2] - seconds[1]) / (seed_count * task.step_count)
