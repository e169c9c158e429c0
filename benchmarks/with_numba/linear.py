"""Baird's counterexample and mountain car. Weights keep the zeros of horizon 0 in column 0."""

from collections.abc import Callable

import numba
import numpy as np

from benchmarks.cases import Case
from benchmarks.problems import BAIRD_FEATURES, BAIRD_INITIAL_WEIGHTS, TILE_COUNT, TILING_COUNT
from benchmarks.with_numba.common import jit_inline, jit_parallel, sample_epsilon_greedy


def make_baird_sweep(case: Case) -> Callable[[], np.ndarray]:
    run_count = case.run_count
    step_count = case.step_count
    step_size = case.step_size
    horizon = case.horizon

    @jit_parallel
    def run_sweep():
        errors = np.zeros(run_count)
        for run in numba.prange(run_count):
            x, w, delta = BAIRD_FEATURES, np.zeros((8, horizon + 1)), np.zeros(horizon)
            for i in range(8):
                w[i, 1:] = BAIRD_INITIAL_WEIGHTS[i]
            state = np.random.randint(7)
            for _ in range(step_count):
                next_state = int(7 * np.random.random())
                if next_state == 6:  # the solid action; the other has importance ratio 0
                    for h in range(horizon):
                        error = 0.0
                        for i in range(8):
                            error += x[next_state, i] * w[i, h] - x[state, i] * w[i, h + 1]
                        delta[h] = 7 * step_size * error
                    for i in range(8):
                        feature = x[state, i]
                        for h in range(horizon):
                            w[i, h + 1] += feature * delta[h]
                state = next_state
            errors[run] = np.sqrt(np.mean((x * w[:, horizon]).sum(1) ** 2))
        return errors

    return run_sweep


@jit_inline
def encode_state(w, position, velocity, active, q):
    """Write the active tiles to `active`, and the longest horizon's action values to `q`."""
    position_index = int((position + 1.2) / 1.8 * TILE_COUNT * TILING_COUNT)
    velocity_index = int((velocity + 0.07) / 0.14 * TILE_COUNT * TILING_COUNT)
    for j in range(TILING_COUNT):
        column = (position_index + j) // TILING_COUNT
        row = (velocity_index + 3 * j % TILING_COUNT) // TILING_COUNT
        active[j] = (j * (TILE_COUNT + 1) + column) * (TILE_COUNT + 1) + row
    for action in range(3):
        value = 0.0
        for j in range(TILING_COUNT):
            value += w[active[j], action, -1]
        q[0, action, 0] = value


def make_mountain_car_sweep(case: Case) -> Callable[[], np.ndarray]:
    run_count = case.run_count
    step_count = case.step_count
    step_size = case.step_size
    horizon = case.horizon

    @jit_parallel
    def run_sweep():
        episode_count = np.zeros(run_count)
        for run in numba.prange(run_count):
            w = np.zeros((TILING_COUNT * (TILE_COUNT + 1) ** 2, 3, horizon + 1))
            q = np.zeros((1, 3, 1))
            tiles, next_tiles = np.zeros(TILING_COUNT, np.int64), np.zeros(TILING_COUNT, np.int64)
            sums, tied_actions = np.zeros((4, horizon)), np.zeros(4, np.int64)
            position, velocity = -0.6 + 0.2 * np.random.random(), 0.0
            for _ in range(step_count):
                encode_state(w, position, velocity, tiles, q)
                action = sample_epsilon_greedy(q, 0, 0, 3, tied_actions)
                velocity += (action - 1) * 0.001 - 0.0025 * np.cos(3 * position)
                velocity = min(max(velocity, -0.07), 0.07)
                position = min(max(position + velocity, -1.2), 0.6)
                velocity = max(velocity, 0.0) if position == -1.2 else velocity
                terminated = position >= 0.5
                encode_state(w, position, velocity, next_tiles, q)
                for h in range(horizon):
                    sums[0, h] = sums[1, h] = sums[2, h] = sums[3, h] = 0.0
                for j in range(TILING_COUNT):
                    weights, next_weights = w[tiles[j], action], w[next_tiles[j]]
                    for a in range(3):
                        for h in range(horizon):
                            sums[a, h] += next_weights[a, h]
                    for h in range(horizon):
                        sums[3, h] += weights[h + 1]
                for h in range(horizon):
                    max_value = (not terminated) * max(sums[0, h], sums[1, h], sums[2, h])
                    sums[3, h] = step_size * (max_value - 1 - sums[3, h])
                for j in range(TILING_COUNT):
                    weights = w[tiles[j], action]
                    for h in range(horizon):
                        weights[h + 1] += sums[3, h]
                if terminated:
                    position, velocity = -0.6 + 0.2 * np.random.random(), 0.0
                    episode_count[run] += 1
        return episode_count

    return run_sweep
