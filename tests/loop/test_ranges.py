"""An observation or action out of range is an error at the end of a run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fhjax as fh
from fhjax.loop.ranges import RangeCheck
from tests.support.helpers import WALK, make_maze_trial, mark_slow, sweep

KEY, UNIFORM = jax.random.key(0), fh.uniform_policy()


class Counter:
    """The observation goes from `first` in increments of `stride`, for four steps."""

    num_actions = 2

    def __init__(self, first=0, stride=1):
        self.first, self.stride = first, stride

    def reset(self, key):
        return jnp.int32(0), jnp.int32(self.first)

    def step(self, key, count, action):
        return fh.Step(count + 1, self.first + self.stride * (count + 1), 1.0, count == 3)


class ConstantPolicy:
    def __init__(self, action):
        self.action = action

    def probs(self, action_values, obs, count):
        return jnp.ones_like(action_values) / len(action_values)

    def sample(self, bits, action_values, obs, count):
        return jnp.int32(self.action)


def make_trial(values, env=None, policy=UNIFORM, **settings):
    learner = fh.td(values, step_size=1.0, discount=1.0)
    return fh.Trial(env or Counter(), learner, policy, **settings)


BIAS = fh.linear(1, features=lambda obs: jnp.ones(1))
SHORT_POLICY = np.full((3, 2), 0.5)
LOG = fh.logs.Log(np.arange(5), np.ones(5), action=np.zeros(5), behaviour_probs=np.ones(5))
ERRORS = {
    "table": (make_trial(fh.tabular(3)), "observation 3,"),
    "negative": (make_trial(fh.tabular(3), Counter(1, -1)), "observation -1,"),
    "reset": (make_trial(fh.tabular(4), Counter(4, -1)), "observation 4,"),
    "truncated": (make_trial(fh.tabular(3), time_limit=3), "observation 3,"),
    "features": (make_trial(fh.linear(3, features=np.eye(3))), "observation 3,"),
    "policy": (make_trial(BIAS, policy=SHORT_POLICY), "observation 3,"),
    "target policy": (make_trial(BIAS, target_policy=SHORT_POLICY), "observation 3,"),
    "log": (make_trial(BIAS, LOG, None, target_policy=SHORT_POLICY), "observation 3,"),
    "parallel": (make_trial(fh.tabular(3), num_envs=2), "observation 3,"),
    "action": (make_trial(fh.tabular(5), WALK, ConstantPolicy(2)), "action 2,"),
    "negative action": (make_trial(BIAS, policy=ConstantPolicy(-1)), "action -1,"),
}


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        case if name in ("table", "policy", "action") else mark_slow(*case)
        for name, case in ERRORS.items()
    ],
    ids=list(ERRORS),
)
def test_run_error_reports_the_index(trial, message):
    with pytest.raises(ValueError, match=message):
        fh.run(KEY, trial, episodes=2)


@pytest.mark.parametrize("executor", ["sequential", mark_slow("vmap")])
def test_sweep_error_reports_the_setting(executor):
    def build_trial(size):
        return make_trial(fh.tabular(size))

    with pytest.raises(ValueError, match=r"observation 3,.*size"):
        sweep(build_trial, {"size": [4, 3]}, seeds=2, steps=4, executor=executor, dtype="float32")


def test_a_traced_run_has_a_negative_stalled_code():
    trial = make_trial(fh.tabular(3))
    runs = jax.vmap(lambda key: fh.run(key, trial, episodes=3))(jax.random.split(KEY))
    assert (runs.stalled < 0).all()
    assert np.isnan(runs.records["episode_return"][:, -1]).all()


def test_record_and_rollout_raise_for_an_index_out_of_range():
    with pytest.raises(ValueError, match="observation 3,"):
        fh.logs.record(KEY, make_trial(fh.tabular(3)), steps=6)
    with pytest.raises(ValueError, match="act is 2, outside"):
        fh.rollout(KEY, Counter(), lambda key, obs: 2, 3)


def test_a_terminal_observation_needs_no_row():
    run = fh.run(KEY, make_trial(fh.tabular(4)), episodes=4)
    assert run.params.weights.ravel().tolist() == [4, 3, 2, 1]


def test_built_in_parts_need_no_check():
    assert RangeCheck(make_maze_trial().resolved).init() is None
