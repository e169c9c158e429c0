"""One scan over steps, with the update rule inside. `q` is [head, state, action].

A fixed horizon keeps the zeros of horizon 0 in row 0, and state values have one action.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import rlax

from benchmarks import problems
from benchmarks.cases import Case
from benchmarks.problems import EPSILON

POLICY = rlax.epsilon_greedy(EPSILON)


class Transition(NamedTuple):
    state: jax.Array
    action: jax.Array
    reward: jax.Array
    discount: jax.Array  # 0 at an episode's end
    next_state: jax.Array
    next_action: jax.Array


def make_run(case: Case) -> Callable[[jax.Array], jax.Array]:
    tables = problems.make_tables(case)
    successor, reward, terminal = map(jnp.asarray, tables[:3])
    state_count, move_count = successor.shape
    slip = tables.slip
    is_prediction = case.target == "state"
    shape = (case.head_count + bool(case.horizon), state_count, 1 if is_prediction else move_count)
    update, update_state = _UPDATE_FACTORIES[case.update_rule](case, shape)

    def select_action(key, q, state):
        return 0 if is_prediction else POLICY.sample(key, q[-1, state])

    def run_step(carry, _):
        q, update_state, state, action, episode_count, key = carry
        key, move_key, *act_key = jax.random.split(key, 2 if is_prediction else 3)
        uniform = jax.random.uniform(move_key)
        if is_prediction:
            next_state = successor[state, jnp.int32(uniform * move_count)]
        else:
            next_state = successor[
                state, jnp.where(uniform < slip, jnp.int32(uniform * (move_count / slip)), action)
            ]
        terminated = terminal[next_state]
        continuation_state = jnp.where(terminated, tables.start, next_state)
        next_action = (
            select_action(*act_key, q, continuation_state) if case.target == "sarsa" else 0
        )
        transition = Transition(
            state, action, reward[next_state], case.discount * ~terminated, next_state, next_action
        )
        q, update_state = update(q, update_state, transition)
        if case.target in ("greedy", "expected"):
            next_action = select_action(*act_key, q, continuation_state)
        output = transition if case.update_rule == "monte_carlo" else None
        return (
            q,
            update_state,
            continuation_state,
            next_action,
            episode_count + terminated,
            key,
        ), output

    def run(key):
        q = jnp.zeros(shape)
        initial_carry = q, update_state, tables.start, select_action(key, q, tables.start), 0, key
        (q, *_, episode_count, _), trajectory = jax.lax.scan(
            run_step, initial_carry, length=case.step_count
        )
        if not is_prediction:
            return episode_count
        values = (
            q[-1, :, 0]
            if trajectory is None
            else _apply_monte_carlo_updates(case, q[-1, :, 0], trajectory)
        )
        value_errors = values - tables.compute_exact_values(case.horizon)
        return jnp.sqrt(jnp.mean(value_errors**2, where=~terminal))

    return run


def compute_errors(case: Case, q: jax.Array, transition: Transition) -> jax.Array:
    _, action, reward, discount, next_state, next_action = transition

    def compute_error(values, next_values):
        if case.target == "greedy":
            return rlax.q_learning(values, action, reward, discount, next_values)
        if case.target == "expected":
            probs = POLICY.probs(
                next_values if case.update_rule == "horizon_trace" else q[-1, next_state]
            )
            return rlax.expected_sarsa(values, action, reward, discount, next_values, probs)
        if case.target == "sarsa":
            return rlax.sarsa(values, action, reward, discount, next_values, next_action)
        return rlax.td_learning(values[0], reward, discount, next_values[0])

    return jax.vmap(compute_error)(
        q[-case.head_count :, transition.state], q[: case.head_count, next_state]
    )


def apply_td_update(case: Case, q: jax.Array, transition: Transition) -> jax.Array:
    return q.at[-case.head_count :, transition.state, transition.action].add(
        case.step_size * compute_errors(case, q, transition)
    )


def make_one_step_update(case: Case, shape: tuple[int, ...]) -> tuple:
    return lambda q, update_state, transition: (
        apply_td_update(case, q, transition),
        update_state,
    ), None


def make_n_step_update(case: Case, shape: tuple[int, ...]) -> tuple:
    """The window spans episode boundaries, so that each step makes exactly one update."""

    def update(q, window, transition):
        window = jax.tree.map(lambda old, new: jnp.append(old[1:], new), window, transition[:4])
        states, actions, rewards, discounts = window
        cumulative_discounts = jnp.cumprod(discounts)
        total = rewards[0] + rewards[1:] @ cumulative_discounts[:-1]
        return apply_td_update(
            case,
            q,
            Transition(states[0], actions[0], total, cumulative_discounts[-1], *transition[4:]),
        ), window

    return update, (*jnp.zeros((2, case.return_length), int), *jnp.zeros((2, case.return_length)))


def make_monte_carlo_update(case: Case, shape: tuple[int, ...]) -> tuple:
    """The policy is fixed, so the updates are applied after the whole run is recorded."""
    return lambda q, update_state, transition: (q, update_state), None


def _apply_monte_carlo_updates(case: Case, values: jax.Array, trajectory: Transition) -> jax.Array:
    def update(values, visit):
        state, total = visit
        error = jnp.nan_to_num(total - values[state])  # the last episode is unfinished
        return values.at[state].add(case.step_size * error), None

    is_complete = jax.lax.cummax(jnp.int32(trajectory.discount == 0), reverse=True) > 0
    returns = jnp.where(
        is_complete, rlax.discounted_returns(trajectory.reward, trajectory.discount, 0.0), jnp.nan
    )
    return jax.lax.scan(update, values, (trajectory.state, returns))[0]


def compute_trace_factors(case: Case, q: jax.Array, transition: Transition) -> jax.Array:
    values = q[-case.head_count :, transition.state]
    if case.target == "greedy":
        return values[:, transition.action] == values.max(-1)
    if case.target == "expected":
        return jax.vmap(POLICY.probs)(values)[:, transition.action]
    return jnp.ones(1)


def make_trace_update(case: Case, shape: tuple[int, ...]) -> tuple:
    def update(q, update_state, transition):
        z, discount = update_state
        z = discount * case.trace_decay * compute_trace_factors(case, q, transition) * z
        z = z.at[0, transition.state, transition.action].add(1)
        return q + case.step_size * compute_errors(case, q, transition) * z, (
            z,
            transition.discount,
        )

    return update, (jnp.zeros(shape), 0.0)


def make_horizon_trace_update(case: Case, shape: tuple[int, ...]) -> tuple:
    horizon, lags = case.horizon, jnp.arange(case.horizon)
    source_heads = lags - lags[:, None]  # [lag, head]: the index of the head whose error is applied

    def shift_by_lag(by_head):
        return (
            jnp.where(source_heads >= 0, by_head[source_heads.clip(0)], 0)
            if len(by_head) > 1
            else by_head
        )

    def update(q, update_state, transition):
        states, actions, trace_weights, discount = update_state
        states, actions = (
            jnp.append(transition.state, states[:-1]),
            jnp.append(transition.action, actions[:-1]),
        )
        decay = (
            discount * case.trace_decay * shift_by_lag(compute_trace_factors(case, q, transition))
        )
        trace_weights = (decay * jnp.roll(trace_weights, 1, 0)).at[0].set(1)
        scaled_errors = (
            case.step_size * trace_weights * shift_by_lag(compute_errors(case, q, transition))
        )
        return q.at[1:, states, actions].add(scaled_errors.T), (
            states,
            actions,
            trace_weights,
            transition.discount,
        )

    trace_weights = jnp.zeros((horizon, 1 if case.target == "state" else horizon))
    return update, (0 * lags, 0 * lags, trace_weights, 0.0)


_UPDATE_FACTORIES = {
    "one_step": make_one_step_update,
    "n_step": make_n_step_update,
    "monte_carlo": make_monte_carlo_update,
    "trace": make_trace_update,
    "horizon_trace": make_horizon_trace_update,
}
