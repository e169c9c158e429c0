"""Sarsa on the windy gridworld (Sutton and Barto, 2018, example 6.5)."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fhjax as fh
from experiments.report import Result, compare_to_value, open_figure, run_command_line

ENV = fh.envs.windy_gridworld()


def make_trial() -> fh.Trial:
    learner = fh.sarsa(fh.tabular(ENV.num_states, ENV.num_actions), step_size=0.5, discount=1.0)
    return fh.Trial(ENV, learner, fh.epsilon_greedy(0.1))


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Windy gridworld: Sarsa"""
    results = fh.sweep(make_trial, seeds=seed_count, steps=8000)
    with open_figure(output_directory / "windy_gridworld.png") as ax:
        fh.analysis.plot_learning_curves(results, "episodes", ax=ax)
        ax.set(title="Sarsa, epsilon 0.1, step size 0.5", ylabel="episodes ended", yscale="linear")

    episode_counts = results["episodes"].sel(step=8000)
    # The published curves are single runs, so their noise is the spread of runs.
    low, high = np.percentile(episode_counts, [2.5, 97.5])
    yield Result("episodes in 8,000 steps: mean", float(episode_counts.mean()))
    yield Result("2.5th percentile of runs", low, "one run: 160 to 170", high=170)
    yield Result("97.5th percentile of runs", high, "one run: 160 to 170", low=160)
    optimal = fh.dp.value_iteration(ENV).values[ENV.start_states[0]]
    yield compare_to_value("the shortest path, by value iteration", -optimal, 15, 1e-9)


if __name__ == "__main__":
    run_command_line(run_experiment)
