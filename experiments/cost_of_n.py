"""The measured cost of an n-step FHTD update, against the operation count n - 1 + H/n.

That count (De Asis, 2019) assumes that adding a reward costs as much as updating a head. This holds
for a table. With m features a head costs m times more, which moves the best n from sqrt(H)
toward H.
"""

import functools
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import fhjax as fh
from experiments.report import Result, open_figure, run_command_line

HORIZON, N = 1024, [1, 4, 16, 32, 64, 256, 1024]
RNG = np.random.default_rng(0)
ENV = fh.envs.from_outcomes(
    RNG.dirichlet(np.ones(4), (16, 1)),
    RNG.integers(16, size=(16, 1, 4)),
    RNG.normal(size=(16, 1, 4)),
)
VALUES = {
    "table": fh.tabular(16),
    "256 dense features": fh.linear(256, features=RNG.normal(size=(16, 256)) / 16),
}


def compile_sweep(values: object, n: int) -> tuple[Callable[[], object], int]:
    """Return a compiled sweep of one run, and its step count."""
    learner = fh.fhtd(values, horizon=HORIZON, n=n, step_size=0.01)
    weight_count = (HORIZON // n) * getattr(values, "num_features", 1)
    steps = 2 * 10**8 // (weight_count + n + 100)  # so that each takes about as long
    trial = functools.partial(fh.Trial, ENV, learner, fh.uniform_policy())
    run = functools.partial(fh.sweep, trial, seeds=1, steps=steps, progress=False)
    run()
    return run, steps


def measure_nanoseconds_per_step(values: object) -> list[float]:
    """Time `sweep` on one core for each n in `N`."""
    with ThreadPoolExecutor(2) as pool:
        sweeps = list(pool.map(functools.partial(compile_sweep, values), N))
    return [min(timeit.repeat(run, number=1, repeat=2)) / steps * 1e9 for run, steps in sweeps]


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """The cost of a step against n, at H = 1024"""
    costs = {name: measure_nanoseconds_per_step(values) for name, values in VALUES.items()}
    with open_figure(output_directory / "cost_of_n.png", 2) as axes:
        for ax, (name, cost) in zip(axes, costs.items(), strict=True):
            ax.plot(N, cost, "o-", label="measured")
            predicted = [(n - 1 + HORIZON / n) * cost[0] / HORIZON for n in N]
            ax.plot(N, predicted, "--", label="n - 1 + H/n, scaled")
            ax.set(title=name, xlabel="n", ylabel="nanoseconds per step", yscale="log")
            ax.set_xscale("log", base=2)
            ax.legend()
    for name, cost in costs.items():
        speedup = cost[0] / cost[N.index(32)]
        yield Result(f"{name}: speed of n = 32 over n = 1", speedup, "16.3 by count")
        yield Result(f"{name}: fastest n", N[np.argmin(cost)], "32 by count")


if __name__ == "__main__":
    run_command_line(run_experiment)
