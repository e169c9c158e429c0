"""Whether control learns faster if H starts at 1 and grows."""

from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
from jax.tree_util import Partial

import fhjax as fh
from experiments.report import Result, open_figure, run_command_line

ENV, HORIZON = fh.envs.slippery_maze(), 48


def compute_horizon(growing_steps: float, count: jnp.ndarray) -> jnp.ndarray:
    return HORIZON * (count + 1) / growing_steps


def make_trial(growing_steps: float, step_size: float) -> fh.Trial:
    learner = fh.fhq(fh.tabular(ENV.num_states, 4), horizon=HORIZON, step_size=step_size)
    growing_learner = fh.with_growth(learner, Partial(compute_horizon, growing_steps))
    return fh.Trial(ENV, growing_learner, fh.epsilon_greedy(0.1))


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Growing H to 48 in the maze: mean length of 100 episodes"""
    grid = {"growing_steps": [1.0, 3e3, 1e4, 3e4], "step_size": [0.1, 0.2, 0.3, 0.5, 0.7]}
    results = fh.sweep(
        make_trial, grid, seeds=max(seed_count // 3, 4), episodes=100, record_every=5
    )
    selected = fh.analysis.held_out_best(results, over="step_size")
    with open_figure(output_directory / "growth.png") as ax:
        fh.analysis.plot_learning_curves(selected, ax=ax)
    for steps, row in fh.analysis.summary(selected).iterrows():
        step_size, error = selected["step_size"].loc[steps].item(), row["standard_error"]
        yield Result(f"over {steps:g} steps, step size {step_size} (+- {error:.1f})", row["mean"])


if __name__ == "__main__":
    run_command_line(run_experiment)
