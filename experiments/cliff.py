"""Sarsa against Q-learning on the cliff, with penalties of -1000 and -100."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import fhjax as fh
from experiments.report import Result, compare_to_value, open_figure, run_command_line

EPSILON, START_STATE = 0.1, 36
# Exact returns at this epsilon: acting on q*, and of the best epsilon-greedy policy.
PUBLISHED = {-1000.0: (-358.58, -48.47), -100.0: (-50.80, -20.71)}


def make_trial(penalty: float, learner: Callable[..., fh.Learner]) -> fh.Trial:
    configured_learner = learner(fh.tabular(48, 4), step_size=0.5, discount=1.0)
    return fh.Trial(fh.envs.cliff_walking(penalty), configured_learner, fh.epsilon_greedy(EPSILON))


def make_epsilon_greedy(action_values: np.ndarray) -> np.ndarray:
    return EPSILON / 4 + (1 - EPSILON) * fh.dp.greedy_policy(action_values)


def compute_exact_returns(env: fh.envs.FiniteMDP) -> tuple[float, float]:
    policy = on_optimal = make_epsilon_greedy(fh.dp.optimal_action_values(env, horizon=None)[0])
    for _ in range(env.num_states):  # policy iteration among the epsilon-greedy policies
        policy = make_epsilon_greedy(fh.dp.action_values(env, policy, horizon=None)[0])
    optimal_values, best_values = (
        fh.dp.state_values(env, table, horizon=None) for table in (on_optimal, policy)
    )
    return optimal_values[0, START_STATE], best_values[0, START_STATE]


def run_experiment(output_directory: Path, seed_count: int) -> Iterator[Result]:
    """Cliff: return per episode at epsilon 0.1"""
    grid = {"penalty": list(PUBLISHED), "learner": [fh.sarsa, fh.q_learning]}
    results = fh.sweep(make_trial, grid, seeds=seed_count, episodes=500, record_every=10)

    with open_figure(output_directory / "cliff.png", 2) as axes:
        for ax, (penalty, (on_optimal, _)) in zip(axes, PUBLISHED.items(), strict=True):
            fh.analysis.plot_learning_curves(results.sel(penalty=penalty), ax=ax)
            ax.set(title=f"Cliff reward {penalty:g}", ylim=(2 * on_optimal, 0))

    final_returns = results["episode_return"].sel(episode=slice(401, None)).mean("episode")
    for penalty, (on_optimal, best) in PUBLISHED.items():
        name, exact = f"fall {penalty:g}", compute_exact_returns(fh.envs.cliff_walking(penalty))
        yield compare_to_value(f"{name}: acting on q*, by DP", exact[0], on_optimal, 0.01)
        yield compare_to_value(f"{name}: best epsilon-greedy policy, by DP", exact[1], best, 0.01)
        q_learning = final_returns.loc[penalty, "q_learning"]
        sarsa = final_returns.loc[penalty, "sarsa"].mean()
        tolerance = float(f"{4 * q_learning.std() / seed_count**0.5:.2g}")
        yield compare_to_value(
            f"{name}: Q-learning, episodes 401-500", q_learning.mean(), on_optimal, tolerance
        )
        published = "between the two"
        yield Result(f"{name}: Sarsa, episodes 401-500", float(sarsa), published, on_optimal, best)
    yield compare_to_value(
        "the optimum",
        fh.dp.policy_iteration(fh.envs.cliff_walking()).values[START_STATE],
        -13,
        1e-9,
    )


if __name__ == "__main__":
    run_command_line(run_experiment)
