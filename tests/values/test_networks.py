"""Networks as values. tests/learners compares a linear module with each reference."""

from unittest.mock import Mock

import chex
import flax.linen as nn
import gymnasium
import jax
import numpy as np
import optax
import pytest

import fhjax as fh
from fhjax.execution import program
from tests.support import learner_cases
from tests.support.helpers import sweep
from tests.support.learner_cases import A

KEY = jax.random.key(0)
ROWS = learner_cases.make_dense(A).observations
CORRIDOR = fh.envs.gridworld("S...G")


def make_flax_module(*shape):
    return nn.Sequential([nn.Dense(6), nn.tanh, nn.DenseGeneral(shape)])


class OneHot(nn.Module):
    value_shape: tuple = ()

    @nn.compact
    def __call__(self, state):
        return fh.MLP((16,), value_shape=self.value_shape)(jax.nn.one_hot(state, 5))


def make_corridor_trial(step_size=0.01):
    learner = fh.fhq(fh.network(OneHot(), optax.adam, 4), horizon=6, step_size=step_size)
    return fh.Trial(CORRIDOR, learner, fh.epsilon_greedy(0.2))


@pytest.fixture(scope="module")
def results():
    return sweep(
        make_corridor_trial, {"step_size": [0.0, 0.01]}, seeds=4, steps=3000, keep_params=True
    )


@pytest.mark.slow
def test_a_network_learns_the_corridor_in_float32(results):
    lengths = results["episode_length"].isel(step=slice(-20, None)).mean(["seed", "step"])
    assert lengths.dtype == np.float32
    assert lengths[1] < 6 < 15 < lengths[0]


def test_learning_rates_share_one_compiled_branch(compiles, monkeypatch):
    monkeypatch.setattr("fhjax.execution.program.Branch", branch := Mock(wraps=program.Branch))
    sweep(make_corridor_trial, {"step_size": [0.01, 0.02, 0.03]}, seeds=1, steps=1)
    assert (branch.call_count, len(compiles)) == (1, 1)


@pytest.mark.slow
def test_an_agent_is_saved_loaded_and_stepped_in_gymnasium(results, tmp_path):
    trial, file = make_corridor_trial(), tmp_path / "new" / "agent.nc"
    params = fh.final_params(results, trial, step_size=0.01, seed=2)
    fh.save_params(params, file)
    with pytest.raises(FileExistsError, match="exists"):
        fh.save_params(params, file)
    chex.assert_trees_all_equal(loaded := fh.load_params(file, trial), params)

    lake = gymnasium.make("FrozenLake-v1", desc=["SFFFG"], is_slippery=False)
    obs, _ = lake.reset(seed=0)
    for _ in range(4):  # Gymnasium numbers the actions in reverse order
        obs, reward, *_ = lake.step(3 - trial.learner.act(loaded, obs).item())
    assert reward == 1
    episode = fh.rollout(KEY, CORRIDOR, lambda key, obs: trial.learner.act(loaded, obs), 10)
    assert (episode.length, episode.rewards.sum(), episode.terminated) == (4, -4, True)


@pytest.mark.parametrize(
    ("module", "optimizer", "message"),
    [
        (fh.MLP, optax.adam, "must be a Flax linen module"),
        (fh.MLP(), optax.adam(1e-3), r"optax.adam and not optax.adam\(1e-3\)"),
        (
            make_flax_module(A, 4),
            optax.adam,
            r"gives shape \(3, 4\), and the learner needs \(4, 3\)",
        ),
        (nn.BatchNorm(use_running_average=True), optax.adam, "keeps batch_stats"),
        (fh.MLP((0,)), optax.adam, "width must be"),
    ],
)
def test_invalid_module_or_optimizer_raises(module, optimizer, message):
    with pytest.raises(ValueError, match=message):
        fh.fhq(fh.network(module, optimizer, A), horizon=4, step_size=0.1).init(KEY, ROWS[0])
