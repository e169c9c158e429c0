"""FHQ-learning against Q-learning with discount 1 - 1/H on mountain car, with tile coding.

Step sizes are chosen on one set of seeds and reported on another.
"""

import functools
from collections.abc import Iterator
from pathlib import Path

import fhjax as fh
from experiments.report import Result, open_figure, run_command_line

ENV = fh.envs.mountain_car()
LEARNERS, HORIZONS = ["FHQ-learning", "Q-learning"], [32, 64, 128, 256]
STEP_SIZES = [0.03, 0.06, 0.125, 0.25, 0.5, 1.0, 1.5]
EPISODES, TIME_LIMIT = 200, 2000


def make_trial(learner: str, horizon: int, step_size: float) -> fh.Trial:
    values, per_tile = fh.tile_coding(ENV.low, ENV.high, ENV.num_actions), step_size / 8
    learners = {
        "FHQ-learning": fh.fhq(values, horizon=horizon, step_size=per_tile),
        "Q-learning": fh.q_learning(values, discount=1 - 1 / horizon, step_size=per_tile),
    }
    return fh.Trial(ENV, learners[learner], fh.epsilon_greedy(0.0), time_limit=TIME_LIMIT)


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Mountain car: mean episode length over 200 episodes, on a hundredth of the seeds"""
    grid = {"learner": LEARNERS, "horizon": HORIZONS}
    total_seed_count = 2 * max(seed_count // 100, 2)
    sweep = functools.partial(fh.sweep, episodes=EPISODES, record_every=5)
    tuning_results = sweep(
        make_trial, grid | {"step_size": STEP_SIZES}, seeds=list(range(0, total_seed_count, 2))
    )
    best_step_sizes = (
        fh.analysis.summary(tuning_results)["mean"].unstack("step_size").idxmin(axis="columns")
    )

    def make_tuned_trial(learner: str, horizon: int) -> fh.Trial:
        return make_trial(learner, horizon, best_step_sizes[learner, horizon])

    test_results = sweep(make_tuned_trial, grid, seeds=list(range(1, total_seed_count, 2)))

    with open_figure(output_directory / "mountain_car.png", 2, sharey=True) as axes:
        for ax, learner in zip(axes, LEARNERS, strict=True):
            fh.analysis.plot_learning_curves(test_results.sel(learner=learner), ax=ax)
            ax.set(title=learner, yscale="log")
    for (learner, horizon), row in fh.analysis.summary(test_results).iterrows():
        step_size, error = best_step_sizes[learner, horizon], row["standard_error"]
        yield Result(
            f"{learner}, H = {horizon}, step size {step_size}/8 (+- {error:.1f})", row["mean"]
        )


if __name__ == "__main__":
    run_command_line(run_experiment)
