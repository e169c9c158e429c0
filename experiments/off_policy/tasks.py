"""The tasks, with the length of their runs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fhjax as fh


class Task(NamedTuple):
    env: Any
    step_count: int
    record_every: int
    tuning_seed_count: int  # at full size

    @property
    def features(self) -> np.ndarray | None:
        """The table of features, or None if each run draws its own."""
        return getattr(self.env, "features", None)

    def count_tuning_seeds(self, scoring_seed_count: int) -> int:
        """Below 500 scoring seeds, the tuning seeds are reduced in proportion."""
        return max(self.tuning_seed_count * min(scoring_seed_count, 500) // 500, 1)

    def create_problem(self) -> fh.dp.PredictionProblem:
        env = self.env
        policies = env.behaviour_policy, env.target_policy
        return fh.dp.PredictionProblem(env, *policies, discount=env.discount)

    def create_trial(self, create_learner: Callable[..., Any], /, **settings: float) -> fh.Trial:
        env, initial = self.env, self.env.initial_weights
        values = fh.linear(len(initial), features=self.features, initial=initial)
        learner = create_learner(values, discount=env.discount, **settings)
        if self.features is None:
            learner = fh.envs.with_random_features(learner, env.sample_features)
        return fh.Trial(env, learner, env.behaviour_policy, env.target_policy)

    def compute_initial_error(self) -> float:
        """Return the error before any step. Random features have initial weights of 0."""
        if self.features is None:
            return self.create_problem().compute_value_error(np.zeros(self.env.num_states))
        return self.create_problem().compute_value_error(self.features @ self.env.initial_weights)


_BAIRD = fh.envs.baird()
TASKS = {
    "Tabular walk": Task(fh.envs.off_policy_walk("tabular"), 3000, 30, 40),
    "Inverted walk": Task(fh.envs.off_policy_walk("inverted"), 3000, 30, 40),
    "Dependent walk": Task(fh.envs.off_policy_walk("dependent"), 3000, 30, 40),
    "Boyan": Task(fh.envs.boyan_chain(), 10_000, 25, 12),
    "Collision": Task(fh.envs.collision(), 20_000, 100, 30),
    "Baird": Task(_BAIRD, 20_000, 20, 12),
    "Theta": Task(fh.envs.theta_two_theta(), 300, 1, 400),  # its errors have heavy tails
}
# With rewards of 0, every horizon has the true value. In this control the later rewards matter.
_REWARDED_BAIRD = fh.envs.LinearTask(
    **vars(_BAIRD) | {"rewards": _BAIRD.rewards + 1}, discount=0.95
)
CONTROL_TASK = Task(_REWARDED_BAIRD, 20_000, 100, 12)
