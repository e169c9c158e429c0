"""One kernel for every setting, so that it compiles once."""

import numba
import numpy as np

from benchmarks import problems
from benchmarks.maze_figure import EPISODE_COUNT, HORIZONS, SEED_COUNT, STEP_SIZES, save_results
from benchmarks.with_numba.common import jit_parallel, sample_epsilon_greedy
from benchmarks.with_numba.tabular import get_max_value

SUCCESSOR, _, TERMINAL, START, SLIP = problems.make_maze()


@jit_parallel
def run_sweep(head_count, head_offset, discount, step_size):
    lengths, last_head = np.zeros(SEED_COUNT), head_count + head_offset - 1
    for run in numba.prange(SEED_COUNT):
        q = np.zeros((len(TERMINAL), 4, last_head + 1))
        bootstraps = np.zeros(head_count)
        tied_actions = np.zeros(5, np.int64)
        step_count = 0
        for _ in range(EPISODE_COUNT):
            state = START
            while not TERMINAL[state]:
                action = sample_epsilon_greedy(q, state, last_head, 4, tied_actions)
                uniform = np.random.random()
                next_state = SUCCESSOR[
                    state, int(uniform * (4 / SLIP)) if uniform < SLIP else action
                ]
                values = q[state, action, head_offset:]
                for h in range(head_count):
                    bootstraps[h] = get_max_value(q, next_state, h)
                for h in range(head_count):
                    values[h] += step_size * (discount * bootstraps[h] - 1 - values[h])
                state, step_count = next_state, step_count + 1
        lengths[run] = step_count / EPISODE_COUNT
    return lengths


if __name__ == "__main__":
    learners = [(H, 1, 1.0) for H in HORIZONS], [(1, 0, 1 - 1 / H) for H in HORIZONS]
    save_results(
        np.array(
            [
                [[run_sweep(*settings, step_size) for step_size in STEP_SIZES] for settings in row]
                for row in learners
            ]
        )
    )
