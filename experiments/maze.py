"""The slippery maze: FHQ-learning against Q-learning with discount 1 - 1/H."""

from collections.abc import Iterator
from pathlib import Path

import xarray as xr

import fhjax as fh
from experiments.report import Result, compare_to_value, open_figure, run_command_line

ENV = fh.envs.slippery_maze()
HORIZONS = [8, 16, 32, 48]
STEP_SIZES = [i / 10 for i in range(1, 11)]
PUBLISHED_STEP_SIZES = [0.3, 0.4, 0.5, 0.7]
PUBLISHED = {  # mean episode length by horizon and step size; None is above the plot's limit, 260
    "FHQ-learning": [
        [208.6, 209.1, 218.5, None],
        [196.8, 189.3, 188.7, 203.6],
        [209.8, 197.6, 193.3, 203.6],
        [218.3, 202.4, 198.5, 209.0],
    ],
    "Q-learning": [
        [208.1, 196.5, 195.5, 207.5],
        [213.4, 200.8, 197.8, 206.3],
        [220.0, 205.9, 199.4, 208.6],
        [222.6, 205.8, 198.9, 209.0],
    ],
}


def make_trial(learner: str, horizon: int, step_size: float) -> fh.Trial:
    values = fh.tabular(ENV.num_states, ENV.num_actions)
    learners = {
        "FHQ-learning": fh.fhq(values, horizon=horizon, step_size=step_size),
        "Q-learning": fh.q_learning(values, discount=1 - 1 / horizon, step_size=step_size),
    }
    return fh.Trial(ENV, learners[learner], fh.epsilon_greedy(0.1))


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Slippery maze: mean episode length over the first 100 episodes"""
    grid = {"learner": list(PUBLISHED), "horizon": HORIZONS, "step_size": STEP_SIZES}
    results = fh.sweep(make_trial, grid, seeds=seed_count, episodes=100)

    with open_figure(output_directory / "maze_sensitivity.png", 2, sharey=True) as axes:
        for ax, learner in zip(axes, PUBLISHED, strict=True):
            fh.analysis.plot_sensitivity(results.sel(learner=learner), ax=ax)
            ax.set(title=learner, ylim=(180, 300))
    with open_figure(output_directory / "maze_learning_curves.png", 2, sharey=True) as axes:
        for ax, learner in zip(axes, PUBLISHED, strict=True):
            fh.analysis.plot_learning_curves(results.sel(learner=learner, step_size=0.4), ax=ax)
            ax.set(title=f"{learner}, step size 0.4")

    yield from compare_with_published(results)
    optimal_value = fh.dp.optimal_action_values(ENV, horizon=None)[0, ENV.start_states[0]].max()
    yield compare_to_value("the optimal policy, by DP", -optimal_value, 61.770, 1e-3)


def compare_with_published(results: xr.Dataset) -> Iterator[Result]:
    means = results["episode_length"].mean(["seed", "episode"])
    for learner, table in PUBLISHED.items():
        for horizon, row in zip(HORIZONS, table, strict=True):
            for step_size, published in zip(PUBLISHED_STEP_SIZES, row, strict=True):
                name = f"{learner}, H = {horizon}, step size {step_size}"
                mean = float(means.loc[learner, horizon, step_size])
                yield (
                    compare_to_value(name, mean, published, 5)
                    if published
                    else Result(name, mean, "> 260", 260)
                )


if __name__ == "__main__":
    run_command_line(run_experiment)
