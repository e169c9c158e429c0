"""Decorators and the policy that all Numba baselines use."""

import numba
import numpy as np

from benchmarks.problems import EPSILON

jit_parallel = numba.njit(parallel=True, fastmath=True)
jit_inline = numba.njit(inline="always", fastmath=True)


@jit_inline
def sample_epsilon_greedy(q, state, head, action_count, tied_actions):
    if np.random.random() < EPSILON:
        return int(action_count * np.random.random())
    max_value, tie_count = q[state, 0, head], 0
    for action in range(1, action_count):
        max_value = max(max_value, q[state, action, head])
    for action in range(action_count):
        tied_actions[tie_count] = action
        tie_count += q[state, action, head] == max_value
    return tied_actions[0] if tie_count == 1 else tied_actions[int(tie_count * np.random.random())]
