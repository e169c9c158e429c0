"""Baird's counterexample: fixed-horizon methods converge where TD(0) diverges."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

import fhjax as fh
from experiments.report import Result, compare_to_value, open_figure, run_command_line

ENV = fh.envs.baird()
HORIZON = 100
# De Asis (2019) states the first initial weights, but its plots match the second.
INITIAL_WEIGHTS = {"stated": ENV.initial_weights, "plotted": np.array([1.0] * 7 + [10.0])}
LIMITS = {
    "stated": [1.6923] * 6 + [6.7692, -3.3846],
    "plotted": [-5 / 13] * 6 + [-20 / 13, 10 / 13],
}


def make_trial(learner: str, start: np.ndarray) -> fh.Trial:
    values = fh.linear(8, features=ENV.features, initial=start)
    learners = {
        "fhtd": fh.fhtd(values, horizon=HORIZON, step_size=0.2 / 7),
        "td": fh.td(values, step_size=0.01, discount=0.99),
    }
    return fh.Trial(ENV, learners[learner], ENV.behaviour_policy, ENV.target_policy)


def compute_dp_weights(start: str, **options: object) -> np.ndarray:
    """Return the longest horizon's weights after each sweep of DP."""
    arguments = ENV, ENV.target_policy, ENV.features
    return fh.dp.linear_weights(*arguments, initial=INITIAL_WEIGHTS[start], **options)[..., -1]


def plot_weights(
    ax: Axes, title: str, unit: str, weights: np.ndarray, times: object = None
) -> None:
    times = np.arange(len(weights)) if times is None else times
    ax.plot(times, weights, label=[f"$w_{i}$" for i in range(1, 9)])
    ax.set(title=title, xlabel=unit, ylabel="weight")
    if abs(weights).max() > 1e3:
        ax.set_yscale("symlog", linthresh=1, linscale=2)
        ax.yaxis.get_major_locator().set_params(numticks=9)
    ax.legend(ncols=2, fontsize="small")


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Baird's counterexample, H = 100"""
    grid = {"learner": ["fhtd", "td"], "start": INITIAL_WEIGHTS}
    record = {"weights": lambda params: params.weights[:, -1]}
    results = fh.sweep(make_trial, grid, seeds=seed_count, steps=10_000, record=record)
    sampled_weights = results["weights"]
    fixed_horizon_options = {"horizon": HORIZON, "step_size": 0.5}
    synchronous = {
        start: compute_dp_weights(start, sweeps=400, **fixed_horizon_options)
        for start in INITIAL_WEIGHTS
    }
    deepening = {
        start: compute_dp_weights(start, sweeps=100, deepening=True, **fixed_horizon_options)
        for start in INITIAL_WEIGHTS
    }
    td = {
        start: compute_dp_weights(start, horizon=None, discount=0.99, step_size=0.01, sweeps=1000)
        for start in INITIAL_WEIGHTS
    }

    for name, weights in (("synchronous", synchronous), ("deepening", deepening)):
        with open_figure(output_directory / f"baird_{name}.png", 2) as (left, right):
            plot_weights(
                left, f"Fixed-horizon DP, {name}: horizon 100", "sweep", weights["plotted"]
            )
            plot_weights(right, "Semi-gradient TD(0) by DP", "sweep", td["plotted"])
    with open_figure(output_directory / "baird_sampled.png", 2) as axes:
        titles = {"fhtd": "FHTD: horizon 100", "td": "Semi-gradient TD(0)"}
        for ax, (learner, title) in zip(axes, titles.items(), strict=True):
            mean = sampled_weights.sel(learner=learner, start="plotted").mean("seed")
            plot_weights(
                ax, f"{title}, mean of {seed_count} runs", "step", mean.values, mean["step"]
            )

    for start, limit in LIMITS.items():
        final_weights = {
            "synchronous DP": synchronous[start][-1],
            "iterative deepening": deepening[start][-1],
            "FHTD, worst run": sampled_weights.sel(learner="fhtd", start=start).values[:, -1],
        }
        for name, final in final_weights.items():
            yield compare_to_value(
                f"{name}, {start} start: distance from limit", abs(final - limit).max(), 0, 1e-3
            )
    yield compare_to_value("TD(0) by DP: w8 after 1,000 sweeps", td["stated"][-1, 7], 335, 5)


if __name__ == "__main__":
    run_command_line(run_experiment)
