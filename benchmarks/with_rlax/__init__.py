"""The cases in the usual style: rlax's errors, a scan over steps and a vmap over runs."""

from collections.abc import Callable

import jax
import numpy as np

from benchmarks.cases import Case
from benchmarks.with_rlax import jumps, linear, tabular

_FACTORIES = {
    "baird": linear.make_baird_run,
    "baird-dense": linear.make_baird_run,
    "car": linear.make_mountain_car_run,
    "dense": jumps.make_run,
    "sparse": jumps.make_run,
}


def make_sweep(case: Case) -> Callable[[], np.ndarray]:
    with jax.enable_x64(True):
        run_once = _FACTORIES.get(case.problem, tabular.make_run)(case)
        run = jax.jit(jax.vmap(run_once))
        keys = jax.random.split(jax.random.key(0), case.run_count)

    def run_sweep() -> np.ndarray:
        with jax.enable_x64(True):
            return np.asarray(run(keys))

    return run_sweep
