"""One loop over steps, with the update rule inlined. `q` is [state, action, head].

A fixed horizon keeps the zeros of horizon 0 in column 0, and state values have one action.
"""

from collections.abc import Callable

import numba
import numpy as np

from benchmarks import problems
from benchmarks.cases import Case
from benchmarks.problems import EPSILON
from benchmarks.with_numba.common import jit_inline, jit_parallel, sample_epsilon_greedy


def make_sweep(case: Case) -> Callable[[], np.ndarray]:
    successor, reward, terminal, start, slip = tables = problems.make_tables(case)
    (state_count, move_count), successor = successor.shape, successor.astype(np.int32)
    run_count = case.run_count
    step_count = case.step_count
    is_prediction = case.target == "state"
    is_sarsa = case.target == "sarsa"
    last_head = case.head_count - (case.horizon is None)
    exact_values = (
        tables.compute_exact_values(case.horizon) if is_prediction else np.zeros(state_count)
    )
    update, buffer_size, width = _UPDATE_FACTORIES[case.update_rule](
        case, state_count, make_bootstrap(case, last_head)
    )
    action_count, head_count = 1 if is_prediction else move_count, case.head_count

    @jit_inline
    def select_action(q, state, ties):
        return 0 if is_prediction else sample_epsilon_greedy(q, state, last_head, move_count, ties)

    @jit_inline
    def sample_move(action):
        if is_prediction:
            return int(move_count * np.random.random())
        uniform = np.random.random()
        return int(uniform * (move_count / slip)) if uniform < slip else action

    @jit_inline
    def run_once():
        q = np.zeros((state_count, action_count, last_head + 1))
        bootstraps = np.zeros(head_count)
        tied_actions = np.zeros(5, np.int64)
        visited, buffer = np.zeros((buffer_size, 2), np.int64), np.zeros((buffer_size, width))
        state, t, episode_count = start, 0, 0
        action = next_action = select_action(q, state, tied_actions)
        for _ in range(step_count):
            next_state = successor[state, sample_move(action)]
            terminated = terminal[next_state]
            if is_sarsa:
                next_action = select_action(q, next_state, tied_actions)
            update(
                q,
                bootstraps,
                visited,
                buffer,
                t,
                state,
                action,
                reward[next_state],
                next_state,
                next_action,
                terminated,
            )
            state, t, episode_count = (
                (start, 0, episode_count + 1) if terminated else (next_state, t + 1, episode_count)
            )
            action = (
                next_action
                if is_sarsa and not terminated
                else select_action(q, state, tied_actions)
            )
        return (
            np.sqrt(np.mean((q[:, 0, last_head] - exact_values)[~terminal] ** 2))
            if is_prediction
            else episode_count
        )

    @jit_parallel
    def run_sweep():
        outcomes = np.zeros(run_count)
        for run in numba.prange(run_count):
            outcomes[run] = run_once()
        return outcomes

    return run_sweep


@jit_inline
def get_max_value(q, state, head):
    return max(max(q[state, 0, head], q[state, 1, head]), max(q[state, 2, head], q[state, 3, head]))


@jit_inline
def compute_action_probs(q, s, head):
    max_value = get_max_value(q, s, head)
    a = q[s, 0, head] == max_value
    b = q[s, 1, head] == max_value
    c = q[s, 2, head] == max_value
    d = q[s, 3, head] == max_value
    greedy_prob, min_prob = (1 - EPSILON) / (a + b + c + d), EPSILON / 4
    return (
        min_prob + a * greedy_prob,
        min_prob + b * greedy_prob,
        min_prob + c * greedy_prob,
        min_prob + d * greedy_prob,
    )


def make_bootstrap(case: Case, last_head: int) -> Callable[..., None]:
    """Return a function that writes each head's bootstrap value to `bootstraps`."""
    head_count = case.head_count
    is_greedy = case.target == "greedy"
    is_expected = case.target == "expected"
    has_policy_per_head = is_expected and case.update_rule == "horizon_trace"

    @jit_inline
    def fill_bootstraps(q, bootstraps, s, next_action):
        if has_policy_per_head:
            for h in range(head_count):
                mean = (q[s, 0, h] + q[s, 1, h] + q[s, 2, h] + q[s, 3, h]) / 4
                bootstraps[h] = EPSILON * mean + (1 - EPSILON) * get_max_value(q, s, h)
        elif is_expected:
            a, b, c, d = compute_action_probs(q, s, last_head)
            for h in range(head_count):
                bootstraps[h] = a * q[s, 0, h] + b * q[s, 1, h] + c * q[s, 2, h] + d * q[s, 3, h]
        else:
            for h in range(head_count):
                bootstraps[h] = get_max_value(q, s, h) if is_greedy else q[s, next_action, h]

    return fill_bootstraps


def _make_td_update(case: Case) -> Callable[..., None]:
    head_count, head_offset, step_size = case.head_count, int(bool(case.horizon)), case.step_size

    @jit_inline
    def apply_td_update(q, state, action, total, discount, bootstraps):
        for h in range(head_count):
            value = q[state, action, head_offset + h]
            q[state, action, head_offset + h] = value + step_size * (
                total + discount * bootstraps[h] - value
            )

    return apply_td_update


def make_one_step_update(
    case: Case, state_count: int, fill_bootstraps: Callable[..., None]
) -> tuple:
    apply_td_update, discount = _make_td_update(case), case.discount

    @jit_inline
    def update(
        q,
        bootstraps,
        visited,
        buffer,
        t,
        state,
        action,
        reward,
        next_state,
        next_action,
        terminated,
    ):
        fill_bootstraps(q, bootstraps, next_state, next_action)
        apply_td_update(q, state, action, reward, discount, bootstraps)

    return update, 1, 1


def make_n_step_update(case: Case, state_count: int, fill_bootstraps: Callable[..., None]) -> tuple:
    """Undiscounted, so an n-step reward sum is the difference of two running totals."""
    apply_td_update, n = _make_td_update(case), case.return_length

    @jit_inline
    def update(
        q,
        bootstraps,
        visited,
        buffer,
        t,
        state,
        action,
        reward,
        next_state,
        next_action,
        terminated,
    ):
        previous_total = buffer[0, 1] if t else 0.0
        visited[t % n, 0], visited[t % n, 1], buffer[t % n, 0] = state, action, previous_total
        buffer[0, 1] = total = previous_total + reward
        fill_bootstraps(q, bootstraps, next_state, next_action)
        for time_index in range(max(t - n + 1, 0), t + 1 if terminated else t - n + 2):
            index = time_index % n
            apply_td_update(
                q, visited[index, 0], visited[index, 1], total - buffer[index, 0], 1.0, bootstraps
            )

    return update, n, 2


def make_monte_carlo_update(
    case: Case, state_count: int, fill_bootstraps: Callable[..., None]
) -> tuple:
    step_size, discount = case.step_size, case.discount

    @jit_inline
    def update(
        q,
        bootstraps,
        visited,
        buffer,
        t,
        state,
        action,
        reward,
        next_state,
        next_action,
        terminated,
    ):
        visited[t, 0], buffer[t, 0] = state, reward
        if terminated:
            for i in range(t - 1, -1, -1):
                buffer[i, 0] += discount * buffer[i + 1, 0]
            for i in range(t + 1):
                q[visited[i, 0], 0, 0] += step_size * (buffer[i, 0] - q[visited[i, 0], 0, 0])

    return update, case.step_count, 1


def make_trace_update(case: Case, state_count: int, fill_bootstraps: Callable[..., None]) -> tuple:
    step_size, discount, decay = case.step_size, case.discount, case.discount * case.trace_decay
    action_count, is_watkins = 1 if case.target == "state" else 4, case.target == "greedy"

    @jit_inline
    def update(
        q,
        bootstraps,
        visited,
        buffer,
        t,
        state,
        action,
        reward,
        next_state,
        next_action,
        terminated,
    ):
        fill_bootstraps(q, bootstraps, next_state, next_action)
        scaled_error = step_size * (reward + discount * bootstraps[0] - q[state, action, 0])
        is_cut = t == 0 or (is_watkins and q[state, action, 0] < get_max_value(q, state, 0))
        trace_scale, flat_q = 0.0 if is_cut else decay, q.reshape(state_count * action_count)
        for i in range(state_count * action_count):
            buffer[0, i] *= trace_scale
            flat_q[i] += scaled_error * buffer[0, i]
        buffer[0, state * action_count + action] += 1
        q[state, action, 0] += scaled_error

    return update, 1, state_count * action_count


def make_horizon_trace_update(
    case: Case, state_count: int, fill_bootstraps: Callable[..., None]
) -> tuple:
    horizon, step_size, discount = case.horizon, case.step_size, case.discount
    decay = discount * case.trace_decay
    is_prediction = case.target == "state"
    is_greedy = case.target == "greedy"

    @jit_inline
    def compute_trace_factor(q, s, action, h):
        max_value = get_max_value(q, s, h)
        if is_greedy:
            return 1.0 * (q[s, action, h] == max_value)
        tie_count = (
            (q[s, 0, h] == max_value)
            + (q[s, 1, h] == max_value)
            + (q[s, 2, h] == max_value)
            + (q[s, 3, h] == max_value)
        )
        return EPSILON / 4 + (q[s, action, h] == max_value) * (1 - EPSILON) / tie_count

    @jit_inline
    def update(
        q,
        bootstraps,
        visited,
        buffer,
        t,
        state,
        action,
        reward,
        next_state,
        next_action,
        terminated,
    ):
        visited[t % horizon, 0], visited[t % horizon, 1] = state, action
        fill_bootstraps(q, bootstraps, next_state, next_action)
        for h in range(horizon):
            bootstraps[h] = step_size * (
                reward + discount * bootstraps[h] - q[state, action, h + 1]
            )
            if not is_prediction:
                buffer[t % horizon, h] = decay * compute_trace_factor(q, state, action, h + 1)
        for lag in range(min(t + 1, horizon)):
            index = (t - lag) % horizon
            values = q[visited[index, 0], visited[index, 1], lag + 1 :]
            factors = buffer[index, lag:]
            for h in range(horizon - lag):
                values[h] += bootstraps[h]
                bootstraps[h] *= decay if is_prediction else factors[h]

    return update, horizon, horizon


_UPDATE_FACTORIES = {
    "one_step": make_one_step_update,
    "n_step": make_n_step_update,
    "monte_carlo": make_monte_carlo_update,
    "trace": make_trace_update,
    "horizon_trace": make_horizon_trace_update,
}
