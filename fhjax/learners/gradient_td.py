"""GTD2, TDC and TDRC, with traces: gradient descent on the projected Bellman error."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from fhjax._core.barriers import cpu_barrier
from fhjax._core.pytree import pytree_dataclass, select_tree
from fhjax._core.validation import validate_float
from fhjax.learners.base import update_if
from fhjax.learners.eligibility_traces import LambdaLearner, needs_trace
from fhjax.optimizers.sgd import SGD
from fhjax.types import Key, Obs, Params, Scalar, StepSize, Transition, Weights
from fhjax.values.base import Representation
from fhjax.values.feature_vectors import Dense
from fhjax.values.linear_base import LinearRepresentation


class GradientWeights(NamedTuple):
    inner: Float[Array, "m C"]  # w, which gives the values
    secondary: Float[Array, "m C"]  # h, which estimates the expected TD error


class GradientTraceState(NamedTuple):
    trace: Float[Array, "m 1"]  # e, where the printed z is rho * e
    decay: Float[Array, ""]  # discount * lambda * rho, or 0 after an episode's end


@pytree_dataclass
class SecondaryWeights(SGD):
    """Stores h with w, so that it is saved and restored with them."""

    takes_batches: ClassVar[bool] = False

    def init(self, values: Representation, weights: Array, step_size: StepSize) -> GradientWeights:
        return GradientWeights(weights, jnp.zeros_like(weights))

    def get_weights(self, weights: GradientWeights) -> Weights:
        return weights.inner


@pytree_dataclass
class GradientTD(LambdaLearner):
    """The learner that `gtd2`, `tdc` and `tdrc` return. Both w and h move from their old values."""

    secondary_step_ratio: Scalar
    regularization: Scalar | None = None  # TDRC's beta
    is_gtd2: bool = jax.tree.static(default=False)
    has_trace: bool = jax.tree.static(default=True)  # set from `trace_decay`

    def _learn(self, params: Params, transition: Transition) -> Params:
        (w, h), count, memory = params
        s, _, _, next_s, terminated, truncated, *_ = transition
        x = self.values.get_features(s, None)
        rho, gamma, lambda_ = transition.ratio, self.discount, self.trace_decay
        alpha = self._get_step_size(count)
        alpha_h = self.secondary_step_ratio * alpha

        # z <- rho * (gamma * lambda * z + x), computed as z = rho * e
        e = x
        if self.has_trace:
            trace = x.add_to(memory.decay * memory.trace, jnp.ones(1), None)
            has_ended = jnp.logical_or(terminated, truncated)
            memory = GradientTraceState(trace, jnp.where(has_ended, 0, gamma * lambda_ * rho))
            e = Dense(trace[:, 0])

        def add_ratio_terms() -> tuple[Array, Array]:  # which are 0 if rho is 0
            # delta <- r + gamma * w . x' - w . x
            rho_delta = self._compute_td_error(params.weights, transition, gamma, count) * rho
            # A truncation ends the trace and keeps the bootstrap, as lambda = 0 at s' would.
            next_weight = jnp.where(terminated, 0, gamma * jnp.where(truncated, 1, 1 - lambda_))
            rho_delta, correction = cpu_barrier((rho_delta, next_weight * rho * e.dot(h, None)))
            # w <- w - alpha * gamma * (1 - lambda) * (h . z) * x'
            next_x = select_tree(terminated, x, self.values.get_features(next_s, None))
            updated = next_x.add_to(w, -alpha * correction, None)
            if not self.is_gtd2:  # w <- w + alpha * delta * z
                updated = e.add_to(updated, alpha * rho_delta, None)
            return updated, rho_delta

        h_x = cpu_barrier(x.dot(h, None))
        w, rho_delta = update_if(rho != 0, add_ratio_terms, (w, jnp.zeros_like(h_x)))
        if self.is_gtd2:  # w <- w + alpha * (h . x) * x, times rho in the one-step algorithm
            w = x.add_to(w, alpha * jnp.where(lambda_ == 0, rho, 1) * h_x, None)

        # h <- h + alpha_h * (delta * z - (h . x) * x - beta * h)
        if self.regularization is not None:
            if not self.has_trace:  # scaling h after its last read is faster
                h, rho_delta, h_x = cpu_barrier((h, rho_delta, h_x))
            h = (1 - alpha_h * self.regularization) * h
        if self.has_trace:
            h = x.add_to(e.add_to(h, alpha_h * rho_delta, None), -alpha_h * h_x, None)
        else:
            h = x.add_to(h, alpha_h * (rho_delta - h_x), None)
        return Params(GradientWeights(w, h), count, memory)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.values, LinearRepresentation):
            raise ValueError(
                "gtd2, tdc and tdrc need values from tabular, linear or tile_coding: their "
                "updates are gradients only where the values are linear in the weights"
            )
        ratio, beta = self.secondary_step_ratio, self.regularization
        vars(self).update(
            optimizer=SecondaryWeights(),
            secondary_step_ratio=validate_float("secondary_step_ratio", ratio, 0),
            regularization=None if beta is None else validate_float("regularization", beta, 0),
            has_trace=needs_trace(self.trace_decay),
        )

    def _init_memory(self, key: Key, weights: Weights, obs: Obs) -> GradientTraceState | None:
        state = GradientTraceState(jnp.zeros_like(weights[:, :1]), jnp.zeros(()))
        return state if self.has_trace else None
