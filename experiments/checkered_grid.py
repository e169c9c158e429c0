"""n-step FHTD on the checkered grid: the best n decreases with the number of episodes."""

from collections.abc import Iterator
from pathlib import Path

import fhjax as fh
from experiments.report import Result, compare_to_value, open_figure, run_command_line

ENV = fh.envs.checkered_grid()
COLUMNS = [
    (20, -5),
    (20, -3),
    (20, -1),
    (200, -7),
    (200, -5),
    (200, -3),
]  # episodes, log2 step size
PUBLISHED = {
    1: [5.90, 5.14, 2.89, 5.49, 3.70, 0.39],
    2: [5.64, 4.27, 1.45, 4.87, 1.87, 0.51],
    4: [5.15, 2.91, 1.63, 3.77, 0.45, 0.74],
    8: [4.37, 1.64, 2.15, 2.30, 0.50, 1.08],
    16: [3.42, 1.58, 2.86, 1.23, 0.72, 1.46],
    32: [2.74, 2.06, 3.44, 0.94, 1.08, 1.92],
}


def make_trial(n: int, step_size: float) -> fh.Trial:
    learner = fh.fhtd(fh.tabular(ENV.num_states), horizon=32, n=n, step_size=step_size)
    return fh.Trial(ENV, learner, fh.uniform_policy())


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Checkered grid: RMS error of horizon 32"""
    grid = {"n": list(PUBLISHED), "step_size": [2.0**power for power in range(-9, 1)]}
    results = fh.sweep(make_trial, grid, seeds=seed_count, episodes=200, record_every=20)

    with open_figure(output_directory / "checkered_grid.png", 2, sharey=True) as axes:
        for ax, episodes in zip(axes, (20, 200), strict=True):
            fh.analysis.plot_sensitivity(results.sel(episode=[episodes]), ax=ax)
            ax.set(title=f"After {episodes} episodes", ylabel="RMS error", ylim=(0, 6.5))
            ax.set_xscale("log", base=2)

    errors = results["value_error"].mean("seed")
    for n, row in PUBLISHED.items():
        for (episodes, power), published in zip(COLUMNS, row, strict=True):
            # An independent implementation is also 0.1 to 0.2 below these two published points.
            tolerance = 0.35 if (n, episodes) == (32, 20) and power >= -3 else 0.15
            name = f"n = {n}, step size 2^{power}, {episodes} episodes"
            yield compare_to_value(name, errors.loc[n, 2.0**power, episodes], published, tolerance)
    exact = fh.dp.state_values(ENV, fh.uniform_policy(), horizon=32)[-1]
    yield compare_to_value("exact value of the centre", exact[12], 5.275, 1e-3)


if __name__ == "__main__":
    run_command_line(run_experiment)
