"""TD(0) against Monte Carlo on the 5-state walk (Sutton and Barto, 2018, example 6.2)."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fhjax as fh
from experiments.report import (
    Result,
    compare_to_range,
    compare_to_value,
    open_figure,
    run_command_line,
)

ENV = fh.envs.random_walk(5)
PUBLISHED_TD = {0.05: 0.037, 0.1: 0.05, 0.15: 0.07}  # RMS error at episode 100, by step size
SETTINGS = {
    **{f"TD {step_size}": (fh.td, step_size) for step_size in PUBLISHED_TD},
    **{f"MC {step_size}": (fh.monte_carlo, step_size) for step_size in (0.01, 0.02, 0.03, 0.04)},
}


def make_trial(learner: tuple) -> fh.Trial:
    make_learner, step_size = learner
    values = fh.tabular(5, initial=0.5)
    return fh.Trial(
        ENV, make_learner(values, step_size=step_size, discount=1.0), fh.uniform_policy()
    )


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """5-state random walk: RMS error at episode 100"""
    record = {"estimates": lambda params: params.weights[:, 0]}
    results = fh.sweep(
        make_trial, {"learner": SETTINGS}, seeds=seed_count, episodes=100, record=record
    )
    exact = fh.dp.state_values(ENV, fh.uniform_policy(), horizon=None)[0]

    with open_figure(output_directory / "random_walk.png", 2) as (left, right):
        one_run = results["estimates"].sel(learner="TD 0.1", seed=0)
        for episode in (1, 10, 100):
            left.plot(list("ABCDE"), one_run.sel(episode=episode), "o-", label=f"episode {episode}")
        left.plot(list("ABCDE"), exact, "k--", label="exact")
        left.set(title="One run of TD(0), step size 0.1", xlabel="state", ylabel="value")
        left.legend()
        fh.analysis.plot_learning_curves(results, ax=right)
        right.set(title="TD(0) and every-visit Monte Carlo, by step size")

    yield compare_to_value(
        "exact values, from 1/6 .. 5/6", abs(exact - np.arange(1, 6) / 6).max(), 0, 1e-9
    )
    errors = results["value_error"].sel(episode=100).mean("seed")
    for name, (make_learner, step_size) in SETTINGS.items():
        if make_learner is fh.td:
            yield compare_to_value(name, errors.loc[name], PUBLISHED_TD[step_size], 0.01)
        else:
            yield compare_to_range(name, errors.loc[name], 0.085, 0.11, tolerance=0.01)


if __name__ == "__main__":
    run_command_line(run_experiment)
