"""Prediction from dense or sparse features. Weights are [feature, head].

The states do not depend on the weights, so they and the n-step reward sums are precomputed.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import rlax

from benchmarks import problems
from benchmarks.cases import Case
from benchmarks.with_rlax.linear import compute_state_value_errors


def make_run(case: Case) -> Callable[[jax.Array], jax.Array]:
    x, active = jnp.asarray(problems.get_jump_features(case)), jnp.asarray(problems.ACTIVE_FEATURES)
    is_dense, n, lags = case.problem == "dense", case.return_length, jnp.arange(case.head_count)
    decay = case.discount * (case.trace_decay or 0)

    def read_values(w, state):
        return x[state] @ w if is_dense else w[active[state]].sum(0)

    def add_errors(w, states, scaled_errors):
        return (
            w + x[states].T @ scaled_errors
            if is_dense
            else w.at[active[states]].add(scaled_errors[:, None])
        )

    def compute_scaled_errors(w, state, reward_sum, next_state):
        values, next_values = read_values(w, state), read_values(w, next_state)
        if case.horizon:
            return case.step_size * compute_state_value_errors(values, reward_sum, next_values)
        return (
            case.step_size
            * rlax.td_learning(values[0], reward_sum, case.discount, next_values[0])[None]
        )

    def apply_n_step_update(carry, transition):
        w = carry[0]
        state = transition[0]
        scaled_errors = compute_scaled_errors(carry[0], *transition)
        w = (
            w + jnp.outer(x[state], scaled_errors)
            if is_dense
            else w.at[active[state]].add(scaled_errors)
        )
        return (w, None), None

    def apply_trace_update(carry, transition):
        w, z = carry
        z = decay * z + x[transition[0]]
        return (w + jnp.outer(z, compute_scaled_errors(w, *transition)), z), None

    def apply_horizon_trace_update(carry, transition):
        w, (states, trace_weights) = carry
        states, trace_weights = (
            jnp.append(transition[0], states[:-1]),
            jnp.append(1.0, decay * trace_weights[:-1]),
        )
        source_heads = (
            lags - lags[:, None]
        )  # [lag, head]: the index of the head whose error is applied
        lagged_errors = jnp.where(
            source_heads >= 0, compute_scaled_errors(w, *transition)[source_heads.clip(0)], 0
        )
        return (
            add_errors(w, states, trace_weights[:, None] * lagged_errors),
            (states, trace_weights),
        ), None

    step, trace_state = {
        "trace": (apply_trace_update, jnp.zeros(problems.FEATURE_COUNT)),
        "horizon_trace": (apply_horizon_trace_update, (0 * lags, 0.0 * lags)),
    }.get(case.update_rule, (apply_n_step_update, None))

    def run(key):
        states = jax.random.randint(key, (case.step_count + 1,), 0, 64).at[0].set(0)
        reward_sums = jnp.convolve(
            jnp.asarray(problems.JUMP_REWARDS)[states[:-1]], jnp.ones(n), "valid"
        )
        initial_carry = jnp.zeros((problems.FEATURE_COUNT, case.head_count)), trace_state
        w, _ = jax.lax.scan(step, initial_carry, (states[:-n], reward_sums, states[n:]))[0]
        return jnp.sqrt(jnp.mean((x @ w[:, -1] - problems.compute_jump_values(case)) ** 2))

    return run
