"""Prediction from dense or sparse features. A fixed horizon stores horizon 0 (zeros) as head 0.

Dense weights are [head, feature], so that a head is read and updated while it is in the cache.
Sparse ones are [feature, head].
"""

from collections.abc import Callable

import numba
import numpy as np

from benchmarks import problems
from benchmarks.cases import Case
from benchmarks.problems import ACTIVE_FEATURES, DENSE_FEATURES, FEATURE_COUNT, JUMP_REWARDS
from benchmarks.with_numba.common import jit_inline, jit_parallel


def make_sweep(case: Case) -> Callable[[], np.ndarray]:
    run_count, step_count, is_dense = case.run_count, case.step_count, case.problem == "dense"
    last_head = case.head_count - (case.horizon is None)
    buffer_size = max(case.return_length, case.head_count)
    make_update = {"trace": make_trace_update, "horizon_trace": make_horizon_trace_update}.get(
        case.update_rule, make_n_step_update
    )
    update = make_update(
        case, *(make_dense_operations if is_dense else make_sparse_operations)(case)
    )
    x, exact_values = problems.get_jump_features(case), problems.compute_jump_values(case)
    height, width = (last_head + 1, FEATURE_COUNT) if is_dense else (FEATURE_COUNT, last_head + 1)

    @jit_parallel
    def run_sweep():
        errors = np.zeros(run_count)
        for run in numba.prange(run_count):
            w = np.zeros((height, width))
            scaled_errors = np.zeros(last_head + 1)
            z = np.zeros(FEATURE_COUNT)
            visited, state = np.zeros(buffer_size, np.int64), 0
            for t in range(step_count):
                next_state = int(64 * np.random.random())
                update(w, scaled_errors, z, visited, t, state, next_state)
                state = next_state
            last_head_weights = w[last_head] if is_dense else w[:, last_head]
            errors[run] = np.sqrt(np.mean(((x * last_head_weights).sum(1) - exact_values) ** 2))
        return errors

    return run_sweep


def make_dense_operations(case: Case) -> tuple[Callable[..., None], ...]:
    x, head_count, head_offset = DENSE_FEATURES, case.head_count, int(bool(case.horizon))
    step_size, discount = case.step_size, case.discount

    @jit_inline
    def compute_scaled_error(w, h, state, reward, next_state):
        error = reward
        for i in range(FEATURE_COUNT):
            error += discount * x[next_state, i] * w[h, i] - x[state, i] * w[h + head_offset, i]
        return step_size * error

    @jit_inline
    def compute_scaled_errors(w, scaled_errors, state, reward, next_state):
        for h in range(head_count):
            scaled_errors[h] = compute_scaled_error(w, h, state, reward, next_state)

    @jit_inline
    def add_errors(w, scaled_errors, state, lag, scale):
        for h in range(head_count - lag):
            head, scaled_error = w[head_offset + lag + h], scale * scaled_errors[h]
            for i in range(FEATURE_COUNT):
                head[i] += scaled_error * x[state, i]

    @jit_inline
    def apply_td_update(w, scaled_errors, state, reward, next_state):
        for h in range(head_count - 1, -1, -1):
            scaled_error = compute_scaled_error(w, h, state, reward, next_state)
            for i in range(FEATURE_COUNT):
                w[h + head_offset, i] += scaled_error * x[state, i]

    @jit_inline
    def accumulate_trace(z, state):
        for i in range(FEATURE_COUNT):
            z[i] += x[state, i]

    return compute_scaled_errors, add_errors, apply_td_update, accumulate_trace


def make_sparse_operations(case: Case) -> tuple[Callable[..., None], ...]:
    active, head_count, head_offset = ACTIVE_FEATURES, case.head_count, int(bool(case.horizon))
    step_size, discount = case.step_size, case.discount

    @jit_inline
    def compute_scaled_errors(w, scaled_errors, state, reward, next_state):
        for h in range(head_count):
            scaled_errors[h] = step_size * reward
        for j in range(8):
            next_weights, weights = w[active[next_state, j]], w[active[state, j], head_offset:]
            for h in range(head_count):
                scaled_errors[h] += step_size * (discount * next_weights[h] - weights[h])

    @jit_inline
    def add_errors(w, scaled_errors, state, lag, scale):
        for j in range(8):
            values = w[active[state, j], head_offset + lag :]
            for h in range(head_count - lag):
                values[h] += scale * scaled_errors[h]

    @jit_inline
    def apply_td_update(w, scaled_errors, state, reward, next_state):
        compute_scaled_errors(w, scaled_errors, state, reward, next_state)
        add_errors(w, scaled_errors, state, 0, 1.0)

    @jit_inline
    def accumulate_trace(z, state):
        for j in range(8):
            z[active[state, j]] += 1

    return compute_scaled_errors, add_errors, apply_td_update, accumulate_trace


def make_n_step_update(
    case: Case, compute_scaled_errors, add_errors, apply_td_update, accumulate_trace
) -> Callable[..., None]:
    n = case.return_length

    @jit_inline
    def update(w, scaled_errors, z, visited, t, state, next_state):
        visited[t % n] = state
        z[0] += JUMP_REWARDS[state]  # the sum of the last n rewards
        if t >= n - 1:
            oldest_state = visited[(t + 1) % n]
            apply_td_update(w, scaled_errors, oldest_state, z[0], next_state)
            z[0] -= JUMP_REWARDS[oldest_state]

    return update


def make_trace_update(
    case: Case, compute_scaled_errors, add_errors, apply_td_update, accumulate_trace
) -> Callable[..., None]:
    decay = case.discount * case.trace_decay

    @jit_inline
    def update(w, scaled_errors, z, visited, t, state, next_state):
        compute_scaled_errors(w, scaled_errors, state, JUMP_REWARDS[state], next_state)
        accumulate_trace(z, state)
        flat_weights, scaled_error = w.reshape(FEATURE_COUNT), scaled_errors[0]
        for i in range(FEATURE_COUNT):
            flat_weights[i] += scaled_error * z[i]
            z[i] *= decay

    return update


def make_horizon_trace_update(
    case: Case, compute_scaled_errors, add_errors, apply_td_update, accumulate_trace
) -> Callable[..., None]:
    horizon, decay = case.horizon, case.discount * case.trace_decay

    @jit_inline
    def update(w, scaled_errors, z, visited, t, state, next_state):
        visited[t % horizon], trace_weight = state, 1.0
        compute_scaled_errors(w, scaled_errors, state, JUMP_REWARDS[state], next_state)
        for lag in range(min(t + 1, horizon)):
            add_errors(w, scaled_errors, visited[(t - lag) % horizon], lag, trace_weight)
            trace_weight *= decay

    return update
