"""Schedules for a step size or epsilon. Any Optax schedule works too."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from fhjax._core.pytree import pytree_dataclass
from fhjax._core.validation import validate_float
from fhjax.types import Index, Scalar


@pytree_dataclass
class InverseTime:
    start: Scalar
    half_life: Scalar

    def __call__(self, count: Index) -> Float[Array, ""]:
        return jnp.divide(self.start, 1 + jnp.asarray(count, float) / self.half_life)


def inverse_time(start: Scalar = 1.0, half_life: Scalar = 1.0) -> InverseTime:
    """Create a schedule that falls with the number of transitions t, counted from 0.

        value = start / (1 + t / half_life)

    Args:
        start: The first value.
        half_life: The transitions after which it is half of `start`.

    Returns:
        A schedule for a step size or an epsilon.
    """
    return InverseTime(validate_float("start", start, 0), validate_float("half_life", half_life, 1))
