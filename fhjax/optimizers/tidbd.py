"""TIDBD: step sizes that adapt by meta-gradient descent."""

import itertools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from fhjax._core.array_ops import sum_last_axis
from fhjax._core.barriers import cpu_barrier
from fhjax._core.pytree import pytree_dataclass
from fhjax.optimizers.sgd import SGD
from fhjax.types import Index, Obs, Scalar, StepSize, Weights
from fhjax.values.base import Representation
from fhjax.values.linear_base import LinearRepresentation, get_row_indices

_CLIP = 6  # a tighter bound on meta-gradients biases step sizes where errors are skewed


class AdaptedWeights(NamedTuple):
    inner: Weights
    trace: Weights  # of each weight's recent changes
    log_gain: Weights  # of each step size over the learner's
    rms: Weights  # of its recent meta-gradients


@pytree_dataclass
class Tidbd(SGD):
    """Semi-gradient TIDBD (Kearney et al., 2018), with meta-gradients divided by their RMS."""

    takes_batches: ClassVar[bool] = False

    meta_step_size: Scalar
    per_weight: bool = jax.tree.static()  # or else a head's weights share a step size

    def init(self, values: Representation, weights: Array, step_size: StepSize) -> AdaptedWeights:
        zeros = jnp.zeros(weights.shape if self.per_weight else weights.shape[-1], weights.dtype)
        return AdaptedWeights(weights, jnp.zeros_like(weights), zeros, zeros)

    def get_weights(self, weights: AdaptedWeights) -> Weights:
        return weights.inner

    def apply(  # type: ignore[override]
        self,
        values: LinearRepresentation,
        weights: AdaptedWeights,
        obs: Obs,
        action: Index | None,
        td_error: Float[Array, " K"],
        step_size: Scalar,
        ratio: Scalar = 1.0,
    ) -> AdaptedWeights:
        features, indices = values.get_features(obs, action), get_row_indices(weights.inner, action)

        def read_rows(table: Array) -> Array:
            return features.read_rows(table, *indices) if table.ndim > 1 else table

        def add_rows(table: Array, change: Array) -> Array:
            return features.add_rows(table, change, *indices) if table.ndim > 1 else table + change

        def pool_rows(rows: Array) -> Array:
            return rows if self.per_weight else sum_last_axis(rows.T)

        delta, x = ratio * td_error, features.get_column(td_error.dtype)
        trace, log_gain, rms = map(read_rows, weights[1:])
        alpha, gradient = cpu_barrier((step_size * jnp.exp(log_gain), pool_rows(delta * x * trace)))
        is_visited = pool_rows(x**2) > 0
        decay = is_visited * (0.02 if self.per_weight else 0.001)
        scale = jnp.hypot(jnp.sqrt(1 - decay) * rms, jnp.sqrt(decay) * gradient)
        scale = cpu_barrier(jnp.maximum(scale, abs(gradient) / _CLIP))
        growth = cpu_barrier(self.meta_step_size * gradient / jnp.where(scale > 0, scale, 1))
        overshoot = sum_last_axis((alpha * jnp.exp(growth) * x**2).T)  # at most 1 is stable
        growth = cpu_barrier(growth - is_visited * jnp.log(jnp.maximum(overshoot, 1)))
        alpha = cpu_barrier(alpha * jnp.exp(growth))
        change = alpha * delta * x
        changes = cpu_barrier((change, change - alpha * x**2 * trace, growth, scale - rms))
        return AdaptedWeights(*itertools.starmap(add_rows, zip(weights, changes, strict=True)))
