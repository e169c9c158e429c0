"""Mountain car (Moore, 1990), with the constants of Gymnasium's MountainCar-v0."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from fhjax._core.pytree import pytree_dataclass
from fhjax._core.validation import check_index
from fhjax.types import Bits, Index, Key, Step

FORCE, GRAVITY, GOAL_POSITION = 0.001, 0.0025, 0.5


@pytree_dataclass
class MountainCar:
    """Mountain car. The state and the observation are both [position, velocity].

    Attributes:
        num_actions: 3, for accelerate left, coast and accelerate right.
        low: Lower bounds of the observation.
        high: Upper bounds of the observation.
    """

    num_actions: ClassVar[int] = 3
    low: ClassVar[tuple[float, float]] = (-1.2, -0.07)
    high: ClassVar[tuple[float, float]] = (0.6, 0.07)

    def reset(self, key: Key) -> tuple[Float[Array, " 2"], Float[Array, " 2"]]:
        """Return `(state, obs)` with zero velocity and a position uniform in [-0.6, -0.4]."""
        return self.reset_from_bits(jax.random.bits(key, dtype=jnp.uint32))

    def reset_from_bits(self, bits: Bits) -> tuple[Float[Array, " 2"], Float[Array, " 2"]]:
        """Return what `reset` does, from 32 random bits instead of a key."""
        state = jnp.array([-0.6 + 0.2 * bits.astype(float) / 2.0**32, 0])
        return state, state

    def step(self, key: Key | Bits, state: Float[Array, " 2"], action: Index) -> Step:
        """Return the `Step` that follows `action` in `state`. `key` is unused."""
        check_index("action", action, self.num_actions)
        position, velocity = jnp.asarray(state, float)
        velocity += (jnp.asarray(action, float) - 1) * FORCE - GRAVITY * jnp.cos(3 * position)
        velocity = jnp.clip(velocity, self.low[1], self.high[1])
        position = jnp.clip(position + velocity, self.low[0], self.high[0])
        velocity = jnp.where((position == self.low[0]) & (velocity < 0), 0, velocity)
        next_state = jnp.array([position, velocity])
        return Step(
            next_state, next_state, -jnp.ones(()), (position >= GOAL_POSITION) & (velocity >= 0)
        )

    step_from_bits = step  # the dynamics are deterministic


def mountain_car() -> MountainCar:
    """Create the mountain car task (Sutton and Barto, 2018, example 10.1).

    With action a in {0, 1, 2}, and both variables clipped to their bounds:

        velocity <- velocity + 0.001 * (a - 1) - 0.0025 * cos(3 * position)
        position <- position + velocity

    Every reward is -1. The episode terminates at position 0.5, and there is no time limit.

    Returns:
        An environment with observations of shape [2].

    Examples:
        >>> import fhjax as fh
        >>> env = fh.envs.mountain_car()
        >>> env.low, env.high
        ((-1.2, -0.07), (0.6, 0.07))
    """
    return MountainCar()
