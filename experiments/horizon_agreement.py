"""How often each horizon's optimal policy agrees with the last one's, by exact DP.

Short horizons tie all actions wherever no goal is in reach, so agreement is the probability that a
greedy choice, with ties split evenly, is also optimal for the last horizon.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import fhjax as fh
from experiments.report import Result, open_figure, run_command_line

MAX_HORIZON = 64
ENVIRONMENTS = {
    "slippery maze": fh.envs.slippery_maze(),
    "checkered grid": fh.envs.checkered_grid(),
    "windy gridworld": fh.envs.windy_gridworld(),
    "cliff": fh.envs.cliff_walking(),
}


def compute_agreement(env: fh.envs.FiniteMDP) -> np.ndarray:
    """Return the agreement of each horizon, averaged over non-terminal states."""
    policies = fh.dp.greedy_policy(fh.dp.optimal_action_values(env, horizon=MAX_HORIZON))
    return (policies * (policies[-1] > 0)).sum(-1)[:, ~env.terminal].mean(-1)


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """The horizon from which every optimal policy is optimal for horizon 64 too"""
    curves = {name: compute_agreement(env) for name, env in ENVIRONMENTS.items()}
    with open_figure(output_directory / "horizon_agreement.png") as ax:
        for name, curve in curves.items():
            ax.plot(np.arange(1, MAX_HORIZON + 1), curve, label=name)
        ax.set(xlabel="horizon", ylabel=f"fraction of choices optimal for horizon {MAX_HORIZON}")
        ax.legend()
    for name, curve in curves.items():
        yield Result(name, np.flatnonzero(curve < 1 - 1e-9).max(initial=-1) + 2)


if __name__ == "__main__":
    run_command_line(run_experiment)
