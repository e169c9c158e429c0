"""`with_tidbd`, which adapts step sizes by meta-gradient descent."""

import numpy as np
import pytest

import fhjax as fh
from tests.support.helpers import sweep
from tests.support.learner_cases import (
    S,
    compute_predictions,
    make_episodes,
    make_fhtd,
    stack_episodes,
)


@pytest.mark.slow
@pytest.mark.parametrize("per_weight", [False, True])
def test_tidbd_error_is_near_that_of_the_best_constant_step_size(per_weight):
    env = fh.envs.checkered_grid()

    def make_trial(adapts, step_size):
        learner = fh.fhtd(fh.tabular(env.num_states), horizon=32, step_size=step_size)
        learner = fh.with_tidbd(learner, per_weight=per_weight) if adapts else learner
        return fh.Trial(env, learner, fh.uniform_policy())

    grid = {"adapts": [False, True], "step_size": [2.0**-p for p in (9, 5, 3, 1)]}
    errors = sweep(make_trial, grid, seeds=200, episodes=200)["value_error"][..., -1].mean("seed")
    assert errors[1].max() < 1.5 * errors[0].min() < errors[0, 0] / 5


def test_tidbd_with_zero_meta_step_size_matches_sgd():
    steps, states = stack_episodes(make_episodes(0)), np.arange(S)
    learner = fh.with_tidbd(make_fhtd(n=2), meta_step_size=0.0)
    actual = compute_predictions(learner, steps, states)
    expected = compute_predictions(make_fhtd(n=2), steps, states)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10)
