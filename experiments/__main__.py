"""Run the experiments, and print each result beside the published one."""

from experiments import (
    baird,
    checkered_grid,
    cliff,
    cliff_risk,
    cost_of_n,
    horizon_agreement,
    long_walk,
    maze,
    mountain_car,
    rain,
    random_walk,
    time_shapes,
    windy_gridworld,
)
from experiments.off_policy import benchmark
from experiments.open_questions import deepening, growth, kept_horizons, step_size_by_horizon, tidbd
from experiments.report import run_command_line

EXPERIMENTS = (
    baird,
    maze,
    checkered_grid,
    horizon_agreement,
    random_walk,
    long_walk,
    windy_gridworld,
    cliff,
    mountain_car,
    rain,
    time_shapes,
    cliff_risk,
    step_size_by_horizon,
    tidbd,
    deepening,
    growth,
    kept_horizons,
)

if __name__ == "__main__":
    run_command_line(
        *(experiment.run_experiment for experiment in EXPERIMENTS),
        serial=[cost_of_n.run_experiment, benchmark.run_experiment],
    )
