"""Off-policy prediction on Baird's counterexample, with a network on its features."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

import fhjax as fh
from experiments.deep.scale import Scale, run_command_line
from experiments.report import Result, open_figure

ENV = fh.envs.baird()
STEP_SIZES = [3e-4, 1e-3, 3e-3]


class Network(nn.Module):
    """An MLP whose last layer is initialised randomly, because the exact values are 0."""

    value_shape: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, state):
        hidden = nn.relu(nn.Dense(32)(jnp.asarray(ENV.features)[state]))
        return nn.DenseGeneral(self.value_shape)(hidden)


def make_trial(learner: str, step_size: float) -> fh.Trial:
    values, settings = fh.network(Network(), optax.sgd), {"step_size": step_size, "discount": 0.99}
    configured_learner = (
        fh.td(values, **settings) if learner == "TD" else fh.fhtd(values, horizon=100, **settings)
    )
    return fh.Trial(ENV, configured_learner, ENV.behaviour_policy, ENV.target_policy)


def run_experiment(output_directory: Path, scale: Scale) -> Iterator[Result]:
    """Baird with 32 hidden units and SGD: TD against FHTD at H = 100, both with discount 0.99"""
    grid = {"learner": ["TD", "FHTD"], "step_size": STEP_SIZES}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* runs diverged")  # they are counted below
        results = fh.sweep(
            make_trial, grid, seeds=10 * scale.seed_count, steps=scale.scale_length(100_000)
        )
    errors = results["value_error"].fillna(np.inf)

    with open_figure(output_directory / "baird_network.png", 2, sharey=True) as axes:
        for ax, learner in zip(axes, grid["learner"], strict=True):
            runs = errors.loc[learner, STEP_SIZES[1]].clip(1e-9, 1e12)
            ax.plot(runs["step"], runs.T, color="C0", linewidth=0.6, alpha=0.5)
            ax.set(yscale="log", ylim=(1e-6, 1e8), xlabel="step", ylabel="RMS error")
            ax.set_title(f"{learner}: each run at step size {STEP_SIZES[1]:g}")
    for learner in grid["learner"]:
        for step_size in STEP_SIZES:
            name = f"{learner}, step size {step_size:g}"
            final = errors.loc[learner, step_size][:, -1]
            yield Result(
                f"{name}: fraction of runs with an error over 100", float((final > 100).mean())
            )
            yield Result(f"{name}: median error", float(final.median()))


if __name__ == "__main__":
    run_command_line(run_experiment)
