"""Step sizes that depend on the horizon: horizon h uses step_size * (h / H)^power."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fhjax as fh
from experiments.report import Result, open_figure, run_command_line

ENV, HORIZON = fh.envs.checkered_grid(), 32


def make_trial(power: float, step_size: float) -> fh.Trial:
    step_sizes = np.minimum(step_size * (np.arange(1, HORIZON + 1) / HORIZON) ** power, 1)
    learner = fh.fhtd(fh.tabular(ENV.num_states), horizon=HORIZON, step_size=step_sizes)
    return fh.Trial(ENV, learner, fh.uniform_policy())


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """A step size per horizon: the checkered grid's error after 200 episodes"""
    grid = {"power": [-1.0, -0.5, 0.0, 0.5], "step_size": list(2 ** np.arange(-5, 0.5, 0.5))}
    results = fh.sweep(
        make_trial, grid, seeds=max(seed_count // 5, 4), episodes=200, record_every=200
    )
    with open_figure(output_directory / "step_size_by_horizon.png") as ax:
        fh.analysis.plot_sensitivity(results, ax=ax)
        ax.set(xlabel="step size of horizon 32", ylabel="RMS error of horizon 32", ylim=(0, 3))
    selected = fh.analysis.held_out_best(results, over="step_size")
    for power, row in fh.analysis.summary(selected).iterrows():
        step_size, error = selected["step_size"].loc[power].item(), row["standard_error"]
        yield Result(f"power {power:g}, step size {step_size:.2g} (+- {error:.3f})", row["mean"])


if __name__ == "__main__":
    run_command_line(run_experiment)
