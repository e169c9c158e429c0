"""The accumulating eligibility trace: TD(lambda), Sarsa(lambda) and Watkins's Q(lambda)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from fhjax._core.barriers import cpu_barrier
from fhjax._core.pytree import pytree_dataclass
from fhjax._core.validation import is_traced, validate_float
from fhjax.learners.base import Learner, update_if
from fhjax.learners.targets import ClippedStateValue
from fhjax.optimizers.sgd import SGD
from fhjax.types import Key, Obs, Params, Scalar, Transition, Weights


@pytree_dataclass
class LambdaLearner(Learner):
    """What both kinds of trace share."""

    trace_decay: Scalar

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(trace_decay=validate_float("trace_decay", self.trace_decay, 0, 1))

    def _compute_decay(self, params: Params, transition: Transition) -> Float[Array, "#K"]:
        """`discount * lambda * target.trace_factor`, which scales each head's trace."""
        read = self._get_reader(params.weights, transition.obs)
        factor = self.target.trace_factor(read, transition, params.steps)
        return jnp.atleast_1d(jnp.asarray(self.discount * self.trace_decay * factor, float))

    @property
    def _skips_zero_ratios(self) -> bool:
        """Not for `td_lambda` or `fhtd_lambda`, whose rounding a branch in XLA could change."""
        return isinstance(self.target, ClippedStateValue)

    def _skip_zero_ratio(
        self, transition: Transition, learn: Callable[[], Params], cleared: Params
    ) -> Params:
        """A ratio of 0 only clears a state value's trace, unless the optimiser has momentum."""
        if not self._skips_zero_ratios or type(self.optimizer) is not SGD:
            return learn()
        return update_if(self.target.first_step_ratio(transition) != 0, learn, cleared)


def needs_trace(trace_decay: Scalar) -> bool:
    """False for a constant lambda of 0, with which a step can touch only its own features."""
    return is_traced(trace_decay) or validate_float("trace_decay", trace_decay, 0, 1) > 0


class EligibilityState(NamedTuple):
    trace: Weights
    is_stale: Bool[Array, ""]  # its episode has ended; clearing it at once would cost a pass


@pytree_dataclass
class EligibilityTrace(LambdaLearner):
    """The trace is as large as the weights, and a step touches all of both."""

    def _learn(self, params: Params, transition: Transition) -> Params:
        return self._learn_with_trace(params, transition, self.target.first_step_ratio(transition))

    def _learn_with_trace(self, params: Params, transition: Transition, rho: Scalar) -> Params:
        """`rho` is the factor on the gradient that this step adds to the trace."""
        cleared = params._replace(memory=params.memory._replace(is_stale=jnp.bool(True)))
        return self._skip_zero_ratio(
            transition, lambda: self._update_trace(params, transition, rho), cleared
        )

    def _update_trace(self, params: Params, transition: Transition, rho: Scalar) -> Params:
        weights, count, (trace, is_stale) = params
        alpha = self._get_step_size(count)
        delta = self._compute_td_error(weights, transition, self.discount, count)
        decay = jnp.where(is_stale, 0, self._compute_decay(params, transition))
        rhos = jnp.full(self.heads.width, rho, float)
        scale = self.optimizer.get_error_scale(alpha) * delta
        decay, scale, rhos = cpu_barrier((decay, scale, rhos))

        # z <- discount * lambda * z + rho * grad v(s, a)
        trace = jax.tree.map(lambda z: decay.squeeze() * z, trace)
        term = transition.obs, transition.action, rhos
        trace = self.values.add_gradient(self.optimizer.get_weights(weights), trace, term)

        # w <- w + alpha * delta * z
        direction = jax.tree.map(lambda z: scale.squeeze() * z, trace)
        weights = self.optimizer.apply_direction(weights, direction, alpha)
        has_ended = jnp.logical_or(transition.terminated, transition.truncated)
        return Params(weights, count, EligibilityState(trace, has_ended))

    def _init_memory(self, key: Key, weights: Weights, obs: Obs) -> EligibilityState:
        if self.heads.num_signals > 1 and not self.optimizer.takes_step_size_per_head:
            raise ValueError("with a network, a classic trace can learn only one signal")
        return EligibilityState(jax.tree.map(jnp.zeros_like, weights), jnp.bool(False))
