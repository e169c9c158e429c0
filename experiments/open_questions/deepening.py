"""Whether enabling horizons one by one avoids the large transient on Baird's counterexample."""

from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import fhjax as fh
from experiments.report import Result, open_figure, run_command_line

ENV = fh.envs.baird()


def make_trial(learner: str) -> fh.Trial:
    values = fh.linear(8, features=ENV.features, initial=ENV.initial_weights)
    base_learner = fh.fhtd(values, horizon=100, step_size=0.2 / 7)
    configured_learner = base_learner if learner == "FHTD" else fh.with_deepening(base_learner)

    def compute_max_value(params: fh.Params) -> jax.Array:
        return abs(jax.vmap(configured_learner.predict, (None, 0))(params, jnp.arange(7))).max()

    return fh.Trial(
        ENV,
        configured_learner,
        ENV.behaviour_policy,
        ENV.target_policy,
        {"max_value": compute_max_value},
    )


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Online deepening on Baird, H = 100"""
    grid, seed_count = {"learner": ["FHTD", "deepening"]}, max(seed_count // 5, 4)
    with open_figure(output_directory / "deepening.png", 2, sharey=True) as axes:
        for ax, dtype in zip(axes, ("float64", "float32"), strict=True):
            results = fh.sweep(
                make_trial, grid, seeds=seed_count, steps=12_000, record_every=10, dtype=dtype
            )
            for name in grid["learner"]:
                max_values, error = (
                    results[record].loc[name] for record in ("max_value", "value_error")
                )
                ax.semilogy(results["step"], max_values.median("seed"), label=name)
                convergence_steps = (results["step"] * (error >= 0.01)).max("step")
                yield Result(f"{dtype}, {name}: the largest value", max_values.max().item())
                yield Result(
                    "  median step of the last error over 0.01", np.median(convergence_steps)
                )
            ax.set(title=dtype, xlabel="step", ylabel="largest value, median of runs")
            ax.set_ylim(1e-6, 1e11)
            ax.legend()


if __name__ == "__main__":
    run_command_line(run_experiment)
