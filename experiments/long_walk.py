"""n and lambda on the 19-state walk (Sutton and Barto, 2018, figures 7.2 and 12.6).

The fixed-horizon learners are scored against their own exact values, those of horizon 32.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

import fhjax as fh
from experiments.report import Result, compare_to_value, open_figure, run_command_line

ENV = fh.envs.random_walk(19, left_reward=-1)
N, TRACE_DECAY = {"n": [1, 2, 4, 8, 16, 32]}, {"trace_decay": [0.0, 0.4, 0.8, 0.9, 0.95, 1.0]}
STUDIES = {
    "n-step TD": (functools.partial(fh.td, discount=1.0), N),
    "TD(lambda)": (functools.partial(fh.td_lambda, discount=1.0), TRACE_DECAY),
    "n-step FHTD": (functools.partial(fh.fhtd, horizon=32), N),
    "FHTD(lambda)": (functools.partial(fh.fhtd_lambda, horizon=32), TRACE_DECAY),
}
PUBLISHED = {("n-step TD", 1): 0.347, ("n-step TD", 4): 0.268, ("TD(lambda)", 0.8): 0.261}


def make_trial(make_learner: functools.partial, **settings: float) -> fh.Trial:
    return fh.Trial(ENV, make_learner(fh.tabular(19), **settings), fh.uniform_policy())


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """19-state random walk: RMS error over the first 10 episodes, at the best step size"""
    step_sizes = {"step_size": [0.02, 0.05, 0.1, 0.15, 0.2, 0.25, *(i / 10 for i in range(3, 11))]}
    results = {
        name: fh.sweep(
            functools.partial(make_trial, make_learner),
            axis | step_sizes,
            seeds=seed_count,
            episodes=10,
        )
        for name, (make_learner, axis) in STUDIES.items()
    }

    for suffix, names in {"classic": list(STUDIES)[:2], "fixed_horizon": list(STUDIES)[2:]}.items():
        with open_figure(output_directory / f"long_walk_{suffix}.png", 2) as axes:
            for ax, name in zip(axes, names, strict=True):
                fh.analysis.plot_sensitivity(results[name], ax=ax)
                limits = (0.25, 0.55) if suffix == "classic" else (0.15, 0.5)
                ax.set(title=name, xscale="linear", yscale="linear", ylim=limits)

    for name, (_, axis) in STUDIES.items():
        min_errors = results[name]["value_error"].mean(["seed", "episode"]).min("step_size")
        [(setting, values)] = axis.items()
        for value in values:
            quantity, error = f"{name}, {setting} = {value}", float(min_errors.loc[value])
            if (name, value) in PUBLISHED:
                yield compare_to_value(quantity, error, PUBLISHED[name, value], 0.015)
            elif value == min_errors.idxmin():
                yield Result(f"{quantity}, the best", error)


if __name__ == "__main__":
    run_command_line(run_experiment)
