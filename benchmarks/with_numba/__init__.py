"""The cases as parallel Numba loops: settings compiled in, horizons contiguous, fast math on."""

from collections.abc import Callable

import numpy as np

from benchmarks.cases import Case
from benchmarks.with_numba import jumps, linear, tabular

_FACTORIES = {
    "baird": linear.make_baird_sweep,
    "baird-dense": linear.make_baird_sweep,
    "car": linear.make_mountain_car_sweep,
    "dense": jumps.make_sweep,
    "sparse": jumps.make_sweep,
}


def make_sweep(case: Case) -> Callable[[], np.ndarray]:
    return _FACTORIES.get(case.problem, tabular.make_sweep)(case)
