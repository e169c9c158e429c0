"""The values of all horizons, read out with step, impulse and geometric time weights."""

from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from scipy import signal

import fhjax as fh
from experiments.report import Result, compare_to_value, open_figure, run_command_line
from fhjax import readouts

PERIOD, HORIZON, WIDTH = 120, 60, 15
TIMES = np.arange(PERIOD)
PULSE = 1.0 * (abs(TIMES - 80) <= 10)
WEIGHTS = {  # all have the same mean lead time
    "step": readouts.window(1, WIDTH) / WIDTH,
    "impulse": readouts.window(8, 8),
    "geometric": readouts.geometric(7 / 8, HORIZON) / 8,
}


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Time weightings: the spread of the lead over frequencies, in steps"""
    ring = fh.envs.from_arrays(np.roll(np.eye(PERIOD), 1, 1)[:, None], PULSE[:, None], start=0)
    learner = fh.fhtd(fh.tabular(PERIOD), horizon=HORIZON, step_size=1.0)
    trial = fh.Trial(ring, learner, fh.uniform_policy())
    params = fh.run(jax.random.key(0), trial, steps=PERIOD * HORIZON).params
    horizon_values = np.asarray(jax.vmap(learner.predict, (None, 0), 1)(params, TIMES))
    frequencies = np.linspace(0, 0.06, 50)  # below the step's first null

    with open_figure(output_directory / "time_shapes.png", 3) as (weights_ax, readout_ax, lead_ax):
        readout_ax.fill_between(TIMES, PULSE, color="0.85", step="mid", label="signal")
        for name, weights in WEIGHTS.items():
            lead = signal.group_delay((weights, 1), frequencies, fs=1)[1]
            weights_ax.stairs(
                weights / weights.max(), np.arange(len(weights) + 1) + 0.5, label=name
            )
            readout_ax.plot(TIMES, readouts.weighted(horizon_values, weights), label=name)
            lead_ax.plot(frequencies, lead, "--" if name == "impulse" else "-", label=name)
            yield Result(name, np.ptp(lead).round(6))
        weights_ax.set(xlabel="steps ahead", ylabel="relative weight", xlim=(0, 40))
        readout_ax.set(xlabel="time", ylabel="readout")
        lead_ax.set(xlabel="cycles per step", ylabel="lead (steps)")
        for ax in (weights_ax, readout_ax, lead_ax):
            ax.legend()
    error = abs(readouts.weighted(horizon_values, WEIGHTS["impulse"]) - np.roll(PULSE, -7)).max()
    yield compare_to_value("the learned impulse's largest error", error, 0, 1e-6)


if __name__ == "__main__":
    run_command_line(run_experiment)
