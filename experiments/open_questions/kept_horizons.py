"""The error and the policy loss, against exact DP, of learning only a subset of the horizons."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy import stats

import fhjax as fh
from experiments.report import Result, open_figure, run_command_line

ENV, HORIZON = fh.envs.slippery_maze(), 64
HORIZON_SUBSETS = {
    f"every {spacing}": range(spacing, HORIZON + 1, spacing) for spacing in (1, 2, 4, 8, 16, 32, 64)
}


def make_trial(horizons: range) -> fh.Trial:
    values, step_size = fh.tabular(ENV.num_states, 4), fh.inverse_time(0.5, 10_000.0)
    learner = fh.fhq(values, horizon=HORIZON, step_size=step_size)
    return fh.Trial(ENV, fh.with_horizons(learner, horizons), fh.epsilon_greedy(0.5))


def compute_start_value(policy: np.ndarray) -> float:
    return fh.dp.state_values(ENV, policy, horizon=None)[0, ENV.start_states] @ ENV.start_probs


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Keeping some of 64 horizons in the maze: the loss after 500,000 steps"""
    seed_count = max(seed_count // 50, 2)
    results = fh.sweep(
        make_trial, {"horizons": HORIZON_SUBSETS}, seeds=seed_count, steps=500_000, keep_params=True
    )
    exact = fh.dp.optimal_action_values(ENV, horizon=HORIZON)[-1]
    optimal_value, is_nonterminal = compute_start_value(fh.dp.greedy_policy(exact)), ~ENV.terminal
    losses = {"RMS error of horizon 64": [], "extra steps of the greedy policy": []}
    for name, horizons in HORIZON_SUBSETS.items():
        weights = results["final_weights"].loc[name].values[:, : exact.size * len(horizons)]
        longest = weights.reshape(seed_count, *exact.shape, -1)[..., -1]
        errors, extra_steps = losses.values()
        errors.append(np.sqrt(((longest - exact)[:, is_nonterminal] ** 2).mean((1, 2))))
        extra_steps.append(
            [optimal_value - compute_start_value(policy) for policy in fh.dp.greedy_policy(longest)]
        )

    head_counts = [len(horizons) for horizons in HORIZON_SUBSETS.values()]
    with open_figure(output_directory / "kept_horizons.png", 2) as axes:
        for ax, (quantity, runs) in zip(axes, losses.items(), strict=True):
            means, errors = np.mean(runs, 1), stats.sem(runs, 1)
            ax.errorbar(head_counts, means, errors, marker="o", label="mean and standard error")
            ax.set_xscale("log", base=2)
            ax.set(
                xlabel="horizons kept", ylabel=quantity, xticks=head_counts, xticklabels=head_counts
            )
            ax.legend()
            for count, mean, error in zip(head_counts, means, errors, strict=True):
                yield Result(f"{count} kept: {quantity} (+- {error:.2f})", mean)


if __name__ == "__main__":
    run_command_line(run_experiment)
