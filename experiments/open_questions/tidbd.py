"""The sensitivity of TIDBD to its initial step size."""

import functools
from collections.abc import Iterator
from pathlib import Path

import fhjax as fh
from experiments.report import Result, open_figure, run_command_line

ENV = fh.envs.checkered_grid()
RULES = {
    "fixed": lambda learner: learner,
    "TIDBD per horizon": fh.with_tidbd,
    "TIDBD per weight": functools.partial(fh.with_tidbd, per_weight=True),
}


def make_trial(rule: str, step_size: float) -> fh.Trial:
    learner = fh.fhtd(fh.tabular(ENV.num_states), horizon=32, step_size=step_size)
    return fh.Trial(ENV, RULES[rule](learner), fh.uniform_policy())


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """TIDBD: the checkered grid's error after 200 episodes, from step sizes of 2^-9 to 2^-1"""
    grid = {"rule": list(RULES), "step_size": [2.0**power for power in range(-9, 0)]}
    results = fh.sweep(
        make_trial, grid, seeds=max(seed_count // 5, 4), episodes=200, record_every=200
    )
    with open_figure(output_directory / "tidbd.png") as ax:
        fh.analysis.plot_sensitivity(results, ax=ax)
        ax.set(xlabel="initial step size", ylabel="RMS error of horizon 32")
    errors = results["value_error"].mean(["seed", "episode"])
    yield Result("the best fixed step size", min_error := errors.loc["fixed"].min().item())
    for rule in RULES:
        yield Result(
            f"{rule}: worst error, relative to that", errors.loc[rule].max().item() / min_error
        )


if __name__ == "__main__":
    run_command_line(run_experiment)
