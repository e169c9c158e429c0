"""The off-policy learners on Collision, Baird's counterexample and the 19-state walk.

Each problem's dynamics and ratios are written out, and each update rule is inlined. A fixed horizon
keeps the zeros of horizon 0 in column 0. Baird's features are stored sparse, as fhjax stores them,
and a step whose ratio is 0 skips the terms that it multiplies.
"""

from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np

from benchmarks import problems
from benchmarks.cases import Case
from benchmarks.problems import DENSE_FEATURES, FEATURE_COUNT, JUMP_REWARDS, WALK_TARGET
from benchmarks.with_numba.common import jit_parallel

# Numba's own inlining takes minutes on these nested functions, so LLVM inlines them.
jit_inline = numba.njit(forceinline=True, fastmath=True)

_WALK_RATIOS = 2 * np.array(WALK_TARGET)


def make_sweep(case: Case) -> Callable[[], np.ndarray]:
    if case.target == "retrace":
        return make_retrace_sweep(case)
    run_count, step_count = case.run_count, case.step_count
    reset, step, x, initial, exact_values = _make_problem(case)
    update = _UPDATE_FACTORIES[case.learner](case, make_features(x))
    size, width = x.shape[1], (case.horizon or 0) + 1
    first_head = int(width > 1 and case.learner != "chained_td")

    @jit_inline
    def run_once():
        w, h, z = np.zeros(size * width), np.zeros(max(size, width)), np.zeros(max(size, width))
        visited, state, t, carry = np.zeros(width, np.int64), reset(), 0, 0.0
        for i in range(size):
            w[i * width + first_head : (i + 1) * width] = initial[i]
        for _ in range(step_count):
            next_state, reward, terminated, rho = step(state)
            carry = update(w, h, z, visited, carry, t, state, reward, next_state, terminated, rho)
            state, t = (reset(), 0) if terminated else (next_state, t + 1)
        return np.sqrt(np.mean(((x * w[width - 1 :: width]).sum(1) - exact_values) ** 2))

    @jit_parallel
    def run_sweep():
        errors = np.zeros(run_count)
        for run in numba.prange(run_count):
            errors[run] = run_once()
        return errors

    return run_sweep


def _make_problem(case: Case) -> tuple:
    """Return `reset`, `step`, the features, the initial weights and the true values."""
    if case.problem == "baird":
        x, initial = problems.BAIRD_FEATURES, problems.BAIRD_INITIAL_WEIGHTS
        return reset_baird, step_baird, x, initial, np.zeros(7)
    if case.problem == "collision":
        values = case.discount ** np.arange(7.0, -1, -1)
        return reset_collision, step_collision, problems.COLLISION_FEATURES, np.zeros(6), values
    horizon = None if case.learner == "chained_td" else case.horizon
    values = problems.compute_walk_action_values(horizon) @ WALK_TARGET
    return reset_walk, step_walk, np.eye(19), np.zeros(19), values


class Features(NamedTuple):
    """A table of features, of which each state stores `count` of `size`."""

    size: int
    count: int
    get_entry: Callable  # (s, j) to the index and the value of the state's j-th stored feature
    dot: Callable  # (w, s) to w . x(s)
    add: Callable  # (w, scale, s) adds scale * x(s) to w


def make_features(x: np.ndarray) -> Features:
    max_nonzero = int((x != 0).sum(1).max())
    is_sparse, is_table = 4 * max_nonzero <= x.shape[1], np.array_equal(x, np.eye(len(x)))
    count = max_nonzero if is_sparse else x.shape[1]
    indices = np.argsort(x == 0, kind="stable")[:, :count].astype(np.uint32)
    entries = np.take_along_axis(x, indices, 1) if is_sparse else x

    @jit_inline
    def get_entry(s, j):
        if is_table:
            return np.uint64(s), 1.0
        return np.uint64(indices[s, j] if is_sparse else j), entries[s, j]

    @jit_inline
    def dot(w, s):
        total = 0.0
        for j in range(count):
            i, feature = get_entry(s, j)
            total += feature * w[i]
        return total

    @jit_inline
    def add(w, scale, s):
        for j in range(count):
            i, feature = get_entry(s, j)
            w[i] += scale * feature

    return Features(x.shape[1], count, get_entry, dot, add)


@jit_inline
def reset_baird():
    return int(7 * np.random.random())


@jit_inline
def step_baird(state):
    """Return the next state, the reward, whether the episode terminates, and the ratio."""
    next_state = int(7 * np.random.random())
    return next_state, 0.0, False, 7.0 * (next_state == 6)


@jit_inline
def reset_collision():
    return int(4 * np.random.random())


@jit_inline
def step_collision(state):
    rho = 1.0 if state < 4 else 2.0 * (np.random.random() < 0.5)
    return min(state + 1, 7), 1.0 * (state == 7 and rho > 0), state == 7 or rho == 0, rho


@jit_inline
def reset_walk():
    return 9


@jit_inline
def step_walk(state):
    is_right = np.random.random() < 0.5
    next_state, rho = state + 2 * is_right - 1, _WALK_RATIOS[int(is_right)]
    reward = 1.0 * (next_state == 19) - (next_state == -1)
    return min(max(next_state, 0), 18), reward, reward != 0, rho


def make_gradient_update(case: Case, features: Features) -> Callable[..., float]:
    """The carry is the trace's factor, so that z = rho * (the array `e`)."""
    alpha, gamma, lambda_ = case.step_size, case.discount, case.trace_decay or 0.0
    is_gtd2, is_regularized = case.learner == "gtd2", case.learner == "tdrc"
    size, _, _, dot, add = features

    @jit_inline
    def update(w, h, e, visited, decay, t, s, reward, next_s, terminated, rho):
        discount, h_x = 0.0 if terminated else gamma, dot(h, s)
        h_e = h_x
        if lambda_:
            for i in range(size):
                e[i] *= decay
                h_e += h[i] * e[i]
            add(e, 1.0, s)
        if is_regularized:
            for i in range(size):
                h[i] *= 1 - alpha
        scale = 0.0
        if rho:
            scale = alpha * rho * (reward + discount * dot(w, next_s) - dot(w, s))
            add(w, -alpha * discount * (1 - lambda_) * rho * h_e, next_s)
            if lambda_:
                for i in range(size):
                    h[i] += scale * e[i]
                    if not is_gtd2:
                        w[i] += scale * e[i]
            else:
                add(w, alpha * rho * h_x if is_gtd2 else scale, s)
        if is_gtd2 and lambda_:
            add(w, alpha * h_x, s)
        add(h, (0.0 if lambda_ else scale) - alpha * h_x, s)
        return discount * lambda_ * rho

    return update


def make_weighted_td_update(case: Case, features: Features) -> Callable[..., float]:
    """TD, V-trace and Emphatic TD, whose carry is F - 1."""
    alpha, gamma, lambda_ = case.step_size, case.discount, case.trace_decay or 0.0
    is_emphatic, is_clipped = case.learner == "emphatic_td", case.learner == "vtrace"
    size, _, _, dot, add = features

    @jit_inline
    def update(w, h, z, visited, carry, t, s, reward, next_s, terminated, rho):
        discount, rho = 0.0 if terminated else gamma, min(rho, 1.0) if is_clipped else rho
        weight = rho * (1 + (1 - lambda_) * carry) if is_emphatic else rho
        if lambda_:
            decay = gamma * lambda_ * rho if t else 0.0
            for i in range(size):
                z[i] *= decay
        if rho:
            scale = alpha * (reward + discount * dot(w, next_s) - dot(w, s))
            if lambda_:
                add(z, weight, s)
                for i in range(size):
                    w[i] += scale * z[i]
            else:
                add(w, scale * weight, s)
        return discount * rho * (carry + 1)

    return update


def make_horizon_update(case: Case, features: Features) -> Callable[..., float]:
    """Chained TD, whose column 0 is learned, and fixed-horizon V-trace."""
    alpha, gamma, horizon = case.step_size, case.discount, case.horizon
    is_chained, decay = case.learner == "chained_td", gamma * (case.trace_decay or 0.0)
    size, count, get_entry, _, _ = features

    @jit_inline
    def update(flat_w, scales, ratios, visited, carry, t, s, reward, next_s, terminated, rho):
        w, discount = flat_w.reshape(size, horizon + 1), 0.0 if terminated else gamma
        rho, base_error = rho if is_chained else min(rho, 1.0), reward
        if is_chained:
            for j in range(count):
                (i, feature), (next_i, next_feature) = get_entry(s, j), get_entry(next_s, j)
                base_error += discount * next_feature * w[next_i, 0] - feature * w[i, 0]
        if decay:
            visited[t % horizon], ratios[t % horizon] = s, rho
        if rho:
            for h in range(horizon):
                scales[h] = reward
            for j in range(count):
                (i, feature), (next_i, next_feature) = get_entry(s, j), get_entry(next_s, j)
                for h in range(horizon):
                    scales[h] += discount * next_feature * w[next_i, h] - feature * w[i, h + 1]
            weight = alpha * rho
            for lag in range(min(t + 1, horizon) if decay else 1):
                slot = (t - lag) % horizon
                weight *= decay * ratios[slot] if lag else 1.0
                if weight == 0:
                    break
                for j in range(count):
                    i, feature = get_entry(visited[slot] if lag else s, j)
                    row = w[i, lag + 1 :]
                    for h in range(horizon - lag):
                        row[h] += weight * feature * scales[h]
        if is_chained:
            for j in range(count):
                i, feature = get_entry(s, j)
                w[i, 0] += alpha * base_error * feature
        return 0.0

    return update


def make_recipe_update(case: Case, features: Features) -> Callable[..., float]:
    """`recipes.off_policy_fhtd`, whose carry is F - 1.

    After the trace's four lags, `reals` holds deepening's sums of squared errors. After their
    states, `counts` holds the last open head, the updates in deepening's window, and the steps.
    """
    alpha, gamma, horizon, lambda_, beta = case.step_size, case.discount, case.horizon, 0.6, 0.95
    size, count, get_entry, _, _ = features

    @jit_inline
    def update(flat_w, deltas, reals, counts, carry, t, s, reward, next_s, terminated, rho):
        w, discount, weight = flat_w.reshape(size, horizon + 1), 0.0 if terminated else gamma, 0.0
        for lag in range(4):
            reals[lag] *= gamma * lambda_ * rho if t else 0.0
        if rho:
            last, squared_norm = counts[4], 0.0
            for h in range(horizon):
                deltas[h] = reward
            for j in range(count):
                (i, feature), (next_i, next_feature) = get_entry(s, j), get_entry(next_s, j)
                squared_norm += feature**2
                row, next_row, scale = w[i, 1:], w[next_i], discount * next_feature
                for h in range(last + 1):
                    deltas[h] += scale * next_row[h] - feature * row[h]
                for h in range(last + 1, horizon):
                    deltas[h] += scale * next_row[last] - feature * row[h]
            weight = min(rho * (1 + (1 - lambda_) * carry), 1 / (alpha * squared_norm))
            for j in range(count):
                i, feature = get_entry(s, j)
                row = w[i, 1:]
                for h in range(horizon):
                    row[h] += alpha * weight * feature * deltas[h]
            for lag in range(1, min(last, 4) + 1):
                if reals[lag - 1] == 0:
                    break
                for j in range(count):
                    i, feature = get_entry(counts[lag - 1], j)
                    row, scale = w[i, lag + 1 :], alpha * reals[lag - 1] * feature
                    for h in range(last + 1 - lag):
                        row[h] += scale * deltas[h]
                    for h in range(last + 1 - lag, horizon - lag):
                        row[h] += scale * deltas[last - lag]
            reals[4] += (weight * deltas[last]) ** 2
            if counts[5]:
                last += reals[4] <= 2e-6 or abs(reals[4] - reals[5]) <= 0.1 * reals[5]
                reals[4], reals[5] = 0.0, reals[4]
            counts[4], counts[5] = min(max(last, counts[6] // 200), horizon - 1), 1 - counts[5]
        for lag in range(3, 0, -1):
            reals[lag], counts[lag] = reals[lag - 1], counts[lag - 1]
        reals[0], counts[0], counts[6] = weight, s, counts[6] + 1
        return 0.0 if terminated else beta * (rho * (carry + 1) - 1)

    return update


_UPDATE_FACTORIES = {
    "off_policy_fhtd": make_recipe_update,
    "gtd2": make_gradient_update,
    "tdc": make_gradient_update,
    "tdrc": make_gradient_update,
    "td": make_weighted_td_update,
    "emphatic_td": make_weighted_td_update,
    "vtrace": make_weighted_td_update,
    "fh_vtrace": make_horizon_update,
    "chained_td": make_horizon_update,
}


def make_retrace_sweep(case: Case) -> Callable[[], np.ndarray]:
    """The behaviour is uniform. The terminal states 0 and 20 keep the value 0."""
    run_count, step_count, alpha = case.run_count, case.step_count, case.step_size
    horizon, (left, right) = case.horizon or 0, WALK_TARGET
    decays = case.trace_decay * np.minimum(_WALK_RATIOS, 1)
    exact_values = problems.compute_walk_action_values(case.horizon)

    @jit_inline
    def update_classic(q, z, scales, visited, t, s, action, reward, next_s):
        next_value = left * q[next_s, 0, 0] + right * q[next_s, 1, 0]
        scale, decay = alpha * (reward + next_value - q[s, action, 0]), decays[action] if t else 0.0
        flat_q = q.reshape(42)
        for i in range(42):
            z[i] *= decay
            flat_q[i] += scale * z[i]
        z[2 * s + action] += 1
        q[s, action, 0] += scale

    @jit_inline
    def update_horizons(q, z, scales, visited, t, s, action, reward, next_s):
        visited[t % horizon, 0], visited[t % horizon, 1], weight = s, action, 1.0
        for h in range(horizon):
            next_value = left * q[next_s, 0, h] + right * q[next_s, 1, h]
            scales[h] = alpha * (reward + next_value - q[s, action, h + 1])
        for lag in range(min(t + 1, horizon)):
            slot = (t - lag) % horizon
            values = q[visited[slot, 0], visited[slot, 1], lag + 1 :]
            for h in range(horizon - lag):
                values[h] += weight * scales[h]
            weight *= decays[visited[slot, 1]]

    update = update_horizons if horizon else update_classic

    @jit_inline
    def run_once():
        q, z, scales = np.zeros((21, 2, horizon + 1)), np.zeros(42), np.zeros(horizon)
        visited, state, t = np.zeros((horizon, 2), np.int64), 10, 0
        for _ in range(step_count):
            action = int(2 * np.random.random())
            next_state = state + 2 * action - 1
            reward = 1.0 * (next_state == 20) - (next_state == 0)
            update(q, z, scales, visited, t, state, action, reward, next_state)
            state, t = (10, 0) if reward else (next_state, t + 1)
        return np.sqrt(np.mean((q[1:20, :, horizon] - exact_values) ** 2))

    @jit_parallel
    def run_sweep():
        errors = np.zeros(run_count)
        for run in numba.prange(run_count):
            errors[run] = run_once()
        return errors

    return run_sweep


def fit_lstd(path: np.ndarray, discount: float, trace_decay: float) -> np.ndarray:
    """Return LSTD's weights for a path through the states of the dense problem."""
    return np.linalg.lstsq(*_sum_lstd_terms(path, discount, trace_decay))[0]


@jit_parallel
def _sum_lstd_terms(path, discount, trace_decay):
    """A block's differences stay in the cache while each row of A adds them, four at a time."""
    x, size, block_size = DENSE_FEATURES, FEATURE_COUNT, 200
    a, b, z = np.zeros((size, size)), np.zeros(size), np.zeros(size)
    traces, d = np.zeros((block_size, size)), np.zeros((block_size, size))
    for start in range(0, len(path) - 1, block_size):  # which divides the number of rows
        for t in range(block_size):
            s, next_s = path[start + t], path[start + t + 1]
            for i in range(size):
                traces[t, i] = z[i] = discount * trace_decay * z[i] + x[s, i]
                d[t, i] = x[s, i] - discount * x[next_s, i]
                b[i] += JUMP_REWARDS[s] * z[i]
        for i in numba.prange(size):
            for t in range(0, block_size, 4):
                p, q, r, u = traces[t, i], traces[t + 1, i], traces[t + 2, i], traces[t + 3, i]
                for j in range(size):
                    a[i, j] += p * d[t, j] + q * d[t + 1, j] + r * d[t + 2, j] + u * d[t + 3, j]
    return a, b
