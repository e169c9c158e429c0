"""Algorithms 4, 5 and 6 of De Asis (2019): FHTD(lambda), FHTB(lambda) and FHQ(lambda).

The error of horizon h is also an error of horizon h + i for the step taken i steps ago.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from fhjax._core.array_ops import pad_left, shift_right, take, take_row
from fhjax._core.pytree import pytree_dataclass
from fhjax.learners.eligibility_traces import LambdaLearner
from fhjax.learners.ring_buffer import History, get_lags, get_next_slot
from fhjax.types import Key, Obs, Params, Transition, Weights
from fhjax.values.base import Term


class HorizonTraceState(NamedTuple):
    """A ring of the episode's last H steps."""

    history: History  # the printed X
    traces: Float[Array, "slots #H"]  # the printed e, at [the slot of lag i, horizon h + i]
    slot: Int[Array, ""]  # t mod H
    size: Int[Array, ""]


@pytree_dataclass
class HorizonTrace(LambdaLearner):
    """The update rule of traces through horizons.

    It is made as `HorizonTrace(values, heads, target, step_size, discount, trace_decay)`. The three
    algorithms differ only in their target:

        Algorithm   target.value at s'           target.trace_factor, the printed Pi
        4           w[h-1] . x(s')               1, or the ratio off-policy
        5           w[h-1] . E_pi[x(s', .)]      pi^h(a | s)
        6           max_a' w[h-1] . x(s', a')    1 if a is greedy for Q^h(s, .), else 0
    """

    def _learn(self, params: Params, transition: Transition) -> Params:
        cleared = params._replace(memory=params.memory._replace(size=jnp.int32(0)))
        return self._skip_zero_ratio(
            transition, lambda: self._update_horizons(params, transition), cleared
        )

    def _update_horizons(self, params: Params, transition: Transition) -> Params:
        weights, count, (history, traces, slot, size) = params
        horizon, num_signals = self.num_heads, self.heads.num_signals

        # delta^h <- r + (target.value at s') - w[h] . x(s, a)
        delta = self._compute_td_error(weights, transition, self.discount, count)
        alpha = self._get_step_size(count)
        scale = self.optimizer.get_error_scale(alpha)
        scale, scale_by_head = (1.0, scale) if jnp.ndim(scale) else (scale, 1.0)  # of horizon h + i
        padded_delta = pad_left(scale * delta)

        # e <- 1 at lag i = 0, and e <- e * lambda * Pi for each further lag
        lags, decay = get_lags(slot, horizon), self._compute_decay(params, transition)
        if len(decay) > 1:  # each horizon has its own policy
            decay = jax.vmap(shift_right, (None, 0))(pad_left(decay), lags * num_signals)
        traces = jnp.where(
            lags[:, None] == 0, self.target.first_step_ratio(transition), decay * traces
        )

        # X[t mod H] <- x(s, a)
        history = history.write(slot, transition)

        # w[h+i] <- w[h+i] + alpha * e * delta^h * X[(t - i) mod H], for each lag i
        def get_term(i: Int[Array, ""]) -> Term:
            index = jnp.where(i > slot, slot - i + horizon, slot - i)
            obs, action = take_row(history, index)
            shifted_delta = shift_right(padded_delta, i * num_signals)  # from h to h + i
            return obs, action, scale_by_head * take(traces, index) * shifted_delta

        size = jnp.minimum(size + 1, horizon)
        weights = self.optimizer.apply_terms(self.values, weights, get_term, size, horizon, alpha)

        size = jnp.where(jnp.logical_or(transition.terminated, transition.truncated), 0, size)
        memory = HorizonTraceState(history, traces, get_next_slot(slot, horizon), size)
        return Params(weights, count, memory)

    def _init_memory(self, key: Key, weights: Weights, obs: Obs) -> HorizonTraceState:
        horizon, zero = self.num_heads, jnp.int32(0)
        traces = jnp.zeros((horizon, self.heads.width if self.target.has_policy_per_head else 1))
        history = History.create(obs, horizon, self.values.num_actions is not None)
        return HorizonTraceState(history, traces, zero, zero)
