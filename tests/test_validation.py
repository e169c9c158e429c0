"""Invalid arguments raise a ValueError that states the cause, before anything compiles."""

import jax
import numpy as np
import optax
import pytest
import xarray as xr

import fhjax as fh
from tests.support.helpers import MAZE, WALK, make_maze_trial

TRIAL, KEY, UNIFORM = make_maze_trial(), jax.random.key(0), fh.uniform_policy()
LEARNER, PARAMS = TRIAL.learner, fh.Params(np.zeros((34, 4, 4)), 0)
LOG = fh.logs.Log(np.zeros((500, 3)), np.zeros(500))
RESULTS = xr.Dataset(
    {
        "episode_length": (("horizon", "seed", "episode"), np.ones((2, 2, 2))),
        "diverged": (("horizon", "seed"), np.zeros((2, 2), bool)),
        "final_weights": (("horizon", "seed", "weight"), np.ones((2, 2, 1))),
    },
    {"horizon": [4, 8], "seed": [0, 1], "episode": [1, 2]},
)
SWEEP = {"horizon": 2, "step_size": 0.1, "sweeps": 1}
STEP = {"reward": 1.0, "terminated": False, "discount": 1.0}
INVALID_CALLS = {
    "no `reset`, as it is a FHQ": lambda: fh.Trial(LEARNER, MAZE, UNIFORM),
    r"call it, as in slippery_maze\(\)": lambda: fh.Trial(fh.envs.slippery_maze, LEARNER, UNIFORM),
    r"call it, as in MountainCar\(\)": lambda: fh.envs.check(fh.envs.MountainCar),
    "start must be Params": lambda: fh.Trial(MAZE, LEARNER, UNIFORM, start=0),
    "key must be a key": lambda: fh.run(0, TRIAL, steps=10),
    "params must be Params": lambda: LEARNER.predict(0, PARAMS),
    "must be a fhjax.Transition": lambda: LEARNER.update(PARAMS, (0, 0, 1.0, 1, False)),
    "pass the int 1000": lambda: fh.run(KEY, TRIAL, steps=1e3),
    r"\[2, 4\]: put several": lambda: make_maze_trial(horizon=[2, 4]),
    "optimiser goes to network": lambda: fh.fhq(LEARNER.values, horizon=3, step_size=optax.sgd(1)),
    r"from_gymnax\(\*gymnax.make": lambda: fh.envs.from_gymnax("CartPole-v1"),
    "results must be the Dataset.*'runs'": lambda: fh.final_params("runs", TRIAL),
    "action_values must be numbers": lambda: fh.analysis.plot_futures(PARAMS),
    "initial must be numbers": lambda: fh.tabular(3, 2, None),
    "transitions must be numbers": lambda: fh.envs.from_arrays([[[1]], [[1, 0]]], [[0]]),
    r"int64\[34\]: use jax.vmap": lambda: LEARNER.predict(PARAMS, np.arange(34)),
    "index, not 'a'": lambda: LEARNER.predict(PARAMS, "a"),
    "read a file": lambda: fh.envs.gridworld("maps/maze.txt"),
    "a key from": lambda: fh.rollout(0, MAZE, lambda key, obs: 0, 5),
    "act must be a function of a key": lambda: fh.rollout(KEY, MAZE, LEARNER.act, 5),
    "not <function fhq>": lambda: fh.with_replay(fh.fhq),
    "not a Trial": lambda: fh.with_base(TRIAL, np.zeros(34)),
    "horizons must be a list": lambda: fh.with_horizons(LEARNER, 2),
    "with_growth takes a schedule": lambda: fh.with_growth(LEARNER, schedule=3),
    "another learner's params": lambda: fh.extend(make_maze_trial(2).learner, PARAMS, 0, horizon=8),
    "a width for each layer": lambda: fh.MLP(64),
    "activation must be a function": lambda: fh.MLP((64,), "relu"),
    "learner must be a learner.*not Log": lambda: fh.logs.fit(LOG, LEARNER),
    "trial must be a Trial": lambda: fh.logs.record(KEY, MAZE, steps=3),
    "did you mean lags=2": lambda: fh.logs.from_series(np.zeros(9), 2),
    r"numpy.eye\(4\)": lambda: fh.dp.state_values(MAZE, np.zeros(34, int), horizon=2),
    "or 5 weights": lambda: fh.dp.linear_weights(WALK, UNIFORM, np.eye(5), initial=[1, 2], **SWEEP),
    "an action is 5": lambda: fh.errors.q_learning(np.ones(2), np.ones(2), action=5, **STEP),
    "as learner.predict": lambda: fh.per_step(PARAMS),
    "first argument must be Params": lambda: fh.save_params("agent.nc", PARAMS),
    "the Trial at the run's settings": lambda: fh.final_params(RESULTS, make_maze_trial, seed=0),
    "'horizn' is not an axis": lambda: fh.final_params(RESULTS, TRIAL, horizn=4),
    r"no horizon 5, only \[4, 8\]": lambda: fh.analysis.paired_difference(
        RESULTS, {"horizon": 4}, {"horizon": 5}
    ),
    "a setting must be a dict": lambda: fh.analysis.paired_difference(RESULTS, 4, 8),
    "Dataset that sweep or load": lambda: fh.analysis.summary("runs/maze"),
    "keep `diverged`": lambda: fh.analysis.summary(RESULTS[["episode_length"]]),
    "before any mean": lambda: fh.analysis.summary(RESULTS.mean("seed")),
    "a span within the run": lambda: fh.analysis.summary(RESULTS.sel(episode=slice(11, 20))),
    "pass it as over=": lambda: fh.analysis.best_setting(RESULTS, "horizon"),
    "horizons must be a list, such as .4, 32": lambda: fh.analysis.plot_grid(MAZE, [[0] * 34], 1),
    "actions must be a list": lambda: fh.analysis.plot_futures(np.ones((3, 2)), 1),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises(message):
    with pytest.raises(ValueError, match=message):
        INVALID_CALLS[message]()
