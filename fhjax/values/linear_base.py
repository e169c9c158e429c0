"""What tables and linear values share: one array of weights, [rows, K] or [rows, A, K]."""

import abc

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from fhjax._core.array_ops import add_outer
from fhjax.types import Index, Obs
from fhjax.values.base import GetTerm, Representation, get_term_or_zero, stack_terms
from fhjax.values.feature_vectors import Dense, Sparse

_TERMS_PER_PASS = 4


class LinearRepresentation(Representation):
    """The base class of tables and linear values.

    Attributes:
        initial: A scalar, or one head's weights.
        num_features: The number of rows of the weights.
    """

    initial: Float[Array, "..."]
    num_features: int

    @property
    def max_weight_rank(self) -> int:  # type: ignore[override]
        return 2 if self.num_actions is None else 3

    @abc.abstractmethod
    def get_features(self, obs: Obs, action: Index | None) -> Dense | Sparse:
        """Return x(obs, action)."""

    def add_terms(self, weights: Array, get_term: GetTerm, count: Index, max_count: int) -> Array:
        """An accelerator takes one scatter or product, as a loop would launch a kernel a term."""

        def add_at_once(weights: Array) -> Array:
            obs, actions, scales = stack_terms(get_term, count, max_count)
            features = jax.vmap(self.get_features)(obs, actions)
            return features.add_batch_to(weights, scales, *get_row_indices(weights, actions))

        def add_on_cpu(weights: Array) -> Array:
            features = jax.eval_shape(lambda: self.get_features(*get_term(jnp.int32(0))[:2]))
            if isinstance(features, Dense) and weights.ndim == 2:
                return self._add_dense_terms(weights, get_term, count)
            return Representation.add_terms(self, weights, get_term, count, max_count)

        return lax.platform_dependent(weights, cpu=add_on_cpu, default=add_at_once)

    def _add_dense_terms(self, weights: Array, get_term: GetTerm, count: Index) -> Array:
        """Several terms share each pass over the weights, whose cost is that of writing them."""

        def add_group(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            weights, start = carry
            terms = [get_term_or_zero(get_term, count, start + i) for i in range(_TERMS_PER_PASS)]
            factors = [(self.get_features(s, a).entries, scales) for s, a, scales in terms]
            return add_outer(weights, factors), start + _TERMS_PER_PASS  # type: ignore[arg-type]

        return lax.while_loop(lambda carry: carry[1] < count, add_group, (weights, jnp.int32(0)))[0]

    def _init_weights(self, num_actions: int | None, num_heads: int) -> Float[Array, "rows *A K"]:
        shape = (self.num_features, *filter(None, [num_actions]), num_heads)
        if (actual := self.initial.shape) not in ((), shape[:1], shape[:-1]):
            raise ValueError(f"initial must be a number or of shape {shape[:-1]}, not {actual}")
        padded_shape = actual + (1,) * (len(shape) - len(actual))
        return jnp.broadcast_to(jnp.asarray(self.initial, float).reshape(padded_shape), shape)


def get_row_indices(
    weights: Float[Array, "rows *A K"], action: Index | None, head: Index | None = None
) -> tuple[Index | None, ...]:
    """The indices within a row of `weights`. None takes a whole axis."""
    return (action, head) if weights.ndim == 3 else (head,)
