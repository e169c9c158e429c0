"""A learner that is written against the public protocol, beside the built-in one."""

from collections.abc import Callable, Iterator

import jax

import fhjax as fh
from benchmarks.timing import Row, time_calls
from examples.custom_learners import DoubleFHQ

_RUN_COUNT, _STEP_COUNT = 200, 20_000


def _make_runs(learner: fh.OnlineLearner) -> Callable[[], object]:
    """`run` is jitted once, whereas `sweep` would compile a user's code at every call."""
    trial = fh.Trial(fh.envs.slippery_maze(), learner, fh.epsilon_greedy(0.1))
    run = jax.jit(jax.vmap(lambda key: fh.run(key, trial, steps=_STEP_COUNT).records))
    keys = jax.random.split(jax.random.key(0), _RUN_COUNT)
    return lambda: jax.block_until_ready(run(keys))


def time_double_fhq(match: str) -> Iterator[Row]:
    """Double FHQ from examples/ and `fhq` on the maze, under jit and vmap: nanoseconds a step"""
    for horizon in (4, 8, 20, 48, 200):
        if match in (name := f"maze H={horizon}"):
            learners = {
                "double": DoubleFHQ(0.3, (34, 4, horizon)),
                "fhq": fh.fhq(fh.tabular(34, 4), horizon=horizon, step_size=0.3),
            }
            times, _ = time_calls({key: _make_runs(learner) for key, learner in learners.items()})
            row = {key: 1e9 * seconds / _RUN_COUNT / _STEP_COUNT for key, seconds in times.items()}
            yield {"case": name, **row, "double / 2 fhq": times["double"] / times["fhq"] / 2}
