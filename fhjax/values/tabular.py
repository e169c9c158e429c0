"""One value per state, action and head."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from fhjax._core.array_ops import add_at, take
from fhjax._core.pytree import pytree_dataclass
from fhjax._core.validation import check_index, validate_array, validate_int
from fhjax.types import Index, Key
from fhjax.values.base import validate_sizes
from fhjax.values.feature_vectors import Sparse
from fhjax.values.linear_base import LinearRepresentation, get_row_indices

type _Weights = Float[Array, "S *A K"]


@pytree_dataclass
class Table(LinearRepresentation):
    initial: Float[Array, "..."]
    num_states: int = jax.tree.static()
    num_actions: int | None = jax.tree.static()
    num_signals: int | None = jax.tree.static()

    @property
    def num_features(self) -> int:  # type: ignore[override]
        return self.num_states

    def init(self, key: Key, obs: Index, num_heads: int) -> _Weights:
        return self._init_weights(self.num_actions, num_heads)

    def read(
        self, weights: _Weights, obs: Index, action: Index | None = None, head: Index | None = None
    ) -> Float[Array, "..."]:
        """`weights[obs, action, head].T`."""
        check_index("a table's observation", obs, self.num_states)
        return take(weights, obs, *get_row_indices(weights, action, head)).T

    def add(
        self, weights: _Weights, obs: Index, action: Index | None, scales: Float[Array, " K"]
    ) -> _Weights:
        """`weights[obs, action] += scales`."""
        return add_at(weights, scales, obs, *get_row_indices(weights, action))

    def get_features(self, obs: Index, action: Index | None) -> Sparse:
        return Sparse(None, jnp.asarray(obs)[None])


def tabular(
    num_states: int,
    num_actions: int | None = None,
    initial: ArrayLike = 0.0,
    *,
    num_signals: int | None = None,
) -> Table:
    """Create a table of values, whose observations are state indices.

        v_k(s, a) = weights[s, a, k]

    A step costs one row, whatever the number of states.

    Args:
        num_states: S.
        num_actions: A, or None for state values.
        initial: The initial value: a number, or an array of shape [S] or [S, A].
        num_signals: C, to predict that many signals in place of one reward.

    Returns:
        The values, to pass to a learner. Their weights have shape [S, K] or [S, A, K].
    """
    initial, num_states = validate_array("initial", initial), validate_int("num_states", num_states)
    return Table(initial, num_states, *validate_sizes(num_actions, num_signals))  # type: ignore[arg-type]
