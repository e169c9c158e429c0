"""The probability, by step, that Sarsa's and Q-learning's policies fall off the cliff."""

from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import fhjax as fh
from experiments import cliff
from experiments.report import Result, open_figure, run_command_line

ENV, HORIZON, EDGE_STATE = fh.envs.cliff_walking(), 20, 25
FALL_SIGNAL = fh.first(lambda transition: transition.reward < -1)
LEARNERS = {"Sarsa": fh.sarsa, "Q-learning": fh.q_learning}


def train_policies(learner, seed_count: int) -> np.ndarray:
    """Return each run's epsilon-greedy policy after 500 episodes."""
    trial = cliff.make_trial(-1000.0, learner)
    results = fh.sweep(lambda: trial, seeds=seed_count, episodes=500, keep_params=True)
    return cliff.make_epsilon_greedy(
        results["final_weights"].values.reshape(seed_count, ENV.num_states, -1)
    )


def learn_fall_probability(policy: np.ndarray) -> np.ndarray:
    values, step_size = fh.tabular(ENV.num_states), fh.inverse_time(0.5, 500.0)
    learner = fh.fhtd(values, horizon=HORIZON, step_size=step_size)
    run = fh.run(
        jax.random.key(0), fh.Trial(ENV, learner, policy, signal=FALL_SIGNAL), steps=1_000_000
    )
    return np.asarray(learner.predict(run.params, cliff.START_STATE))


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Cliff: the probability of a fall within 20 steps of the start, on a 20th of the seeds"""
    steps = np.arange(HORIZON) + 1
    with open_figure(output_directory / "cliff_risk.png", 2) as (cumulative_ax, per_step_ax):
        for name, learner in LEARNERS.items():
            tables = train_policies(learner, max(seed_count // 20, 2))
            exact = [
                fh.dp.state_values(ENV, table, horizon=HORIZON, signal=FALL_SIGNAL)
                for table in tables
            ]
            risks = np.array(exact)[..., cliff.START_STATE]
            learned = learn_fall_probability(tables[0])
            (line,) = cumulative_ax.plot(steps, risks[0], label=f"{name}, exact")
            cumulative_ax.plot(
                steps, learned, ".", color=line.get_color(), label=f"{name}, learned"
            )
            yield Result(f"{name}'s policies, by DP", risks[:, -1].mean())
            yield Result("the first policy, by DP", risks[0, -1])
            yield Result("the first policy, learned", learned[-1])
        cumulative_ax.set(xlabel="steps from the start", ylabel="probability of a fall so far")
        cumulative_ax.legend()
        q = fh.dp.action_values(ENV, tables[0], horizon=HORIZON, signal=FALL_SIGNAL)
        fh.analysis.plot_futures(q[:, EDGE_STATE], {"up": 0, "right": 1}, per_step_ax)
        per_step_ax.set(
            ylabel="probability of the first fall", title="Q-learning's policy, at the edge"
        )


if __name__ == "__main__":
    run_command_line(run_experiment)
